"""Any kernel as plain loops, with vectors along the axis that makes it fastest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from nnx.compiler.loops import Access, Kernel
from nnx.compiler.ops import REDUCTIONS, is_float
from nnx_numpy.ir import Function, Int, Reg
from nnx_numpy.maps import CYCLES
from nnx_numpy.points import UNROLLED_TERMS, Body, Point
from nnx_numpy.sharing import Work
from nnx_numpy.spans import Cuts, share_of, share_shape
from nnx_numpy.target import Target
from nnx_numpy.vectors import ITEM_BYTES, WIDEST_SHUFFLE, Lanes

ROWS_AHEAD = 2
"""How far a gather prefetches."""


@dataclass(frozen=True)
class PlainLoops:
    kernel: Kernel
    axis: int | None
    """The vectorised axis, which is the innermost loop. None for scalar code."""
    width: int
    """The lanes of a vector, which may span several registers."""
    work: Work
    cuts: Cuts
    scratch_bytes = 0

    def write(self, fn: Function, args: Sequence[Reg], part: Int) -> None:
        shape = self.kernel.shape
        if self.axis is not None and self.axis >= len(shape):  # vectors run along a reduction
            body = Body(fn, self.kernel, args, self.axis, self.width)
        else:
            body = Body(fn, self.kernel, args)
        order = sorted(range(len(shape)), key=lambda axis: axis == self.axis)

        def loops(depth: int, point: Point) -> None:
            if depth == len(order):
                self._prefetch_rows(body, point)
                return body.finish(point)
            body.hoist(point, frozenset(order[:depth]))
            axis = order[depth]
            size = self.width if axis == self.axis else 1

            def step(start: Int, count: int) -> None:
                here = point.at(axis, start)
                loops(depth + 1, here.along(axis, Lanes.holding(count)) if size > 1 else here)

            share_of(fn, part, self.cuts, axis, shape[axis]).steps(fn, size, step)

        loops(0, Point.origin(self.kernel))

    def _prefetch_rows(self, body: Body, point: Point) -> None:
        """While one row of a table is read, ask for a later one, which hardware cannot predict."""
        kernel = self.kernel
        for value in kernel.values:
            if value.access and value.access.indirect and not kernel.reduced:
                axes = kernel.axes[value.access.indirect[0]]
                if len(axes) == 1 and self.axis not in (None, *axes):
                    (axis,) = axes
                    ahead = point.counters[axis] + (point.shifts[axis] + ROWS_AHEAD)
                    later = point.at(axis, body.fn.minimum(ahead, kernel.shape[axis] - 1))
                    body.prefetch_at(value.access, later)


def plan_loops(kernel: Kernel, target: Target, cuts: Cuts) -> PlainLoops:
    dtypes = {value.dtype for value in kernel.values}
    floats = [dtype for dtype in dtypes if is_float(dtype)]
    native = target.vector_bytes // max(ITEM_BYTES[dtype] for dtype in floats or dtypes)
    # Points of a scatter that differ in its leading axes may collide, so those stay serial.
    independent = range(kernel.scattered or 0, len(kernel.loops))
    options = [(_cycles(kernel, axis, native), axis) for axis in [*reversed(independent), None]]
    cycles, axis = min(options, key=lambda option: option[0])
    width = 1
    if axis is not None:
        length = share_shape(kernel.loops, cuts)[axis]
        registers = _registers(kernel, target, axis, length // native, cycles)
        width = min(native * registers, Lanes.holding(length).width)
    units = {a: native if a == axis else 1 for a in independent if a < len(kernel.shape)}
    return PlainLoops(kernel, axis, width, Work(cycles, units), cuts)


def _registers(kernel: Kernel, target: Target, axis: int, vectors: int, cycles: float) -> int:
    """How many vectors go side by side, to hide the latency of each operation.

    `vectors` is the number that fit along `axis`.
    """
    if axis >= len(kernel.shape):
        return min(4, Lanes.holding(max(1, vectors // 4)).width)
    cycles_per_point = sum(CYCLES.get(value.op, 0.5) for value in kernel.values)
    if math.prod(kernel.reduced) > 2 * UNROLLED_TERMS:
        return target.registers // 4 if cycles_per_point <= 4 else 2
    return 2 if cycles_per_point > 7 and cycles > 3000 else 1


def _cycles(kernel: Kernel, axis: int | None, native: int) -> float:
    """A rough time for the kernel with vectors along `axis`."""
    lanes = 1 if axis is None else min(native, Lanes.holding(kernel.loops[axis]).width)
    points = frozenset(range(len(kernel.shape)))
    terms = frozenset(range(len(kernel.shape), len(kernel.loops)))

    def iterations(axes: frozenset[int]) -> int:
        return math.prod(math.ceil(kernel.loops[a] / (lanes if a == axis else 1)) for a in axes)

    def access_cycles(access: Access, storing: bool) -> float:
        if axis is not None and access.indirect and axis in kernel.axes[access.indirect[0]]:
            return 2.0 * lanes
        stride = 0 if axis is None else access.strides[axis]
        if stride == 0:
            return 0.5
        if stride == 1:
            return 1.0
        if abs(stride) <= WIDEST_SHUFFLE and not storing:
            return 1.0 + abs(stride)
        return 2.0 * lanes  # a gather or a scatter

    total = sum(
        iterations(points) * access_cycles(item.access, storing=True) for item in kernel.stores
    )
    for value, axes in zip(kernel.values, kernel.axes, strict=True):
        if value.op in REDUCTIONS:
            combining = iterations(axes) * math.log2(lanes) if axis in terms else 0  # the lanes
            total += iterations(axes | terms) + combining
            continue
        each = CYCLES.get(value.op, 0.5)
        if value.op == "load" and value.access:
            each = access_cycles(value.access, storing=False)
        # Only what is the same for all of the innermost loop is hoisted out of it.
        if axes & terms:
            innermost, enclosing = max(terms), points | terms
        else:
            innermost, enclosing = axis if axis in points else len(points) - 1, points
        total += each * iterations(enclosing if innermost in axes else axes)
    return total
