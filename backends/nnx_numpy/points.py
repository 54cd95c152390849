"""Writes the IR for a kernel's values and stores at one point of its loops, or a vector of them."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnx.compiler.build import identity
from nnx.compiler.loops import Access, Kernel
from nnx.compiler.ops import REDUCTIONS
from nnx_numpy import maps
from nnx_numpy.ir import Carried, Function, Int, Reg
from nnx_numpy.vectors import SCALAR, Lanes, load, store

UNROLLED_TERMS = 4


class Point(NamedTuple):
    """Each axis is at its counter plus its shift. Along `axis`, `lanes` points go together.

    Shifts are kept apart so that a tile's addresses are constant distances from one pointer.
    """

    counters: tuple[Int, ...]
    shifts: tuple[int, ...]
    axis: int | None = None
    lanes: Lanes = SCALAR

    @staticmethod
    def origin(kernel: Kernel) -> "Point":
        return Point((0,) * len(kernel.loops), (0,) * len(kernel.loops))

    def at(self, axis: int, counter: Int = 0, shift: int = 0) -> "Point":
        if isinstance(counter, int):
            counter, shift = 0, shift + counter
        counters = (*self.counters[:axis], counter, *self.counters[axis + 1 :])
        shifts = (*self.shifts[:axis], shift, *self.shifts[axis + 1 :])
        return Point(counters, shifts, self.axis, self.lanes)

    def moved(self, axis: int, by: Int) -> "Point":
        counter, shift = self.counters[axis], self.shifts[axis]
        if isinstance(by, int):
            return self.at(axis, counter, shift + by)
        return self.at(axis, counter + by if counter else by, shift)

    def along(self, axis: int, lanes: Lanes) -> "Point":
        return Point(self.counters, self.shifts, axis, lanes)

    def offsets(self, fn: Function, strides: Sequence[int], start: int = 0) -> tuple[Int, int]:
        """The part of an index that changes between iterations, and the part that does not."""
        shift = sum(n * stride for n, stride in zip(self.shifts, strides, strict=True))
        return fn.dot(self.counters, strides), start + shift


@dataclass(frozen=True)
class Body:
    """A kernel's operations inside a function whose pointers `args` are its arguments."""

    fn: Function
    kernel: Kernel
    args: Sequence[Reg]
    reduction_axis: int | None = None
    """A reduced axis along which reductions run on vectors of `reduction_width` lanes."""
    reduction_width: int = 1

    def finish(self, *points: Point) -> None:
        """Make the stores. All values come first, since a store may replace what they read.

        The points' operations are interleaved, which hides their latency.
        """
        for i, axes in enumerate(self.kernel.axes):
            if all(axis < len(self.kernel.shape) for axis in axes):
                for point in points:
                    self.value(i, point)
        for point, (access, i) in itertools.product(points, self.kernel.stores):
            value, stride = self.value(i, point), self._stride(access, point)
            pointer = self.address(access, point)
            if self.kernel.scattered is not None:
                value = value + load(pointer, value.dtype, point.lanes, stride)
            store(pointer, value, point.lanes, stride)

    def prefetch(self, point: Point) -> None:
        """Ask the cache for the elements that this point alone will load."""
        rank = len(self.kernel.shape)
        for access in (value.access for value in self.kernel.values if value.op == "load"):
            if access and all(access.strides[:rank]) and not access.indirect:
                self.prefetch_at(access, point)

    def prefetch_at(self, access: Access, point: Point) -> None:
        pointer = self.address(access, point)
        self.fn.lines.append(f"call void @llvm.prefetch({pointer}, i32 0, i32 3, i32 1)")

    def hoist(self, point: Point, bound: frozenset[int], before: int | None = None) -> None:
        """Work out the values that vary only along the `bound` axes, for inner loops to find."""
        for i, axes in enumerate(self.kernel.axes[:before]):
            if axes <= bound:
                self.value(i, point)

    def define(self, i: int, point: Point, value: Reg) -> None:
        """Supply value `i`, as a product's tile does for its sums."""
        self.fn.known[self._key(i, point)] = value

    def value(self, i: int, point: Point) -> Reg:
        key = self._key(i, point)
        if key not in self.fn.known:
            value = self._compute(i, point)
            self.fn.known[key] = value
        return self.fn.known[key]

    def address(self, access: Access, point: Point) -> Reg:
        dtype = self.kernel.dtypes[access.arg]
        offsets = [*point.offsets(self.fn, access.strides, access.offset)]
        if access.indirect:
            row, stride = access.indirect
            offsets.insert(0, self.value(row, point) * stride)
        return self.fn.at(self.args[access.arg], dtype, *offsets)

    def over_terms(
        self,
        point: Point,
        add: Callable[..., Carried | None],
        totals: Carried = (),
        unroll: int = 1,
    ) -> Carried:
        """`totals = add(point, *totals)` over the reduced axes, unrolling so many terms at most."""
        loops = self.kernel.loops

        def nest(axis: int, point: Point, *totals: Reg) -> Carried | None:
            if axis == len(loops):
                return add(point, *totals)
            width = self.reduction_width if axis == self.reduction_axis else 1
            whole = loops[axis] - loops[axis] % width

            def step(counter: Int, *totals: Reg, used: int = width) -> Carried | None:
                here = point.at(axis, counter)
                if width > 1:
                    here = here.along(axis, Lanes(width, used))
                return nest(axis + 1, here, *totals)

            unrolled = math.prod(loops[axis:]) <= unroll * width
            result = self.fn.loop(0, whole, width, step, totals, unrolled)
            if whole < loops[axis]:
                return step(whole, *result, used=loops[axis] - whole)
            return result

        return nest(len(self.kernel.shape), point, *totals) or ()

    def _key(self, i: int, point: Point) -> Hashable:
        axes = self.kernel.axes[i]
        place = tuple((point.counters[axis], point.shifts[axis]) for axis in axes)
        return i, place, point.lanes if point.axis in axes else SCALAR

    def _stride(self, access: Access, point: Point) -> int:
        return 1 if point.axis is None else access.strides[point.axis]

    def _compute(self, i: int, point: Point) -> Reg:
        fn, value = self.fn, self.kernel.values[i]
        lanes = point.lanes if point.axis in self.kernel.axes[i] else SCALAR
        if value.op == "constant":
            return fn.constant(value.constant, value.dtype)
        if value.op in REDUCTIONS:
            return self._reduce(i, point, lanes)
        if value.access is None:
            return maps.apply(value.op, value.dtype, *(self.value(a, point) for a in value.args))
        stride = self._stride(value.access, point)
        if value.op == "load":
            return load(self.address(value.access, point), value.dtype, lanes, stride)
        # What is left is a counter: its index is its value.
        moving, fixed = point.offsets(fn, value.access.strides, value.access.offset)
        first = maps.astype(fn.constant(moving + fixed, "int64"), value.dtype)
        if lanes.width == 1:
            return first
        return first + fn.vector([lane * stride for lane in range(lanes.width)], value.dtype)

    def _reduce(self, i: int, point: Point, lanes: Lanes) -> Reg:
        fn, value = self.fn, self.kernel.values[i]
        combine = functools.partial(maps.apply, REDUCTIONS[value.op], value.dtype)
        start = fn.constant(identity(value.op, value.dtype), value.dtype)

        def add(point: Point, total: Reg) -> Carried:
            term = self.value(value.args[0], point)
            if self.reduction_axis is not None and point.lanes.used < point.lanes.width:
                term = fn.select(point.lanes.mask(fn), term, start)
            if total is first:  # when unrolled, the first term replaces the identity
                return [term.splat(total.lanes)]
            return [combine(term, total)]

        self.hoist(point, self.kernel.axes[i], before=i)
        first = start.splat(lanes.width * self.reduction_width)
        (total,) = self.over_terms(point, add, [first], UNROLLED_TERMS)
        while total.lanes > lanes.width:  # combine the lanes, by halves
            half = total.lanes // 2
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total
