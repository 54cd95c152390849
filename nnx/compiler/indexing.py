"""Affine indices: where a loop's counters point in an array, followed through any view."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from nnx.arrays import Shape
from nnx.compiler.graph import Node


class Index(NamedTuple):
    """The row-major position `offset + sum(strides[axis] * counter[axis])`."""

    offset: int
    strides: tuple[int, ...]

    def plus(self, other: "Index", times: int = 1) -> "Index":
        strides = tuple(a + b * times for a, b in zip(self.strides, other.strides, strict=True))
        return Index(self.offset + other.offset * times, strides)


class View(NamedTuple):
    """An array of `shape` whose elements lie at `strides` from `offset` in a flat array."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int = 0


class NeedsSplit(Exception):
    """An index would be affine if a loop were two nested ones, the inner of length `inner`."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


class NotAffine(Exception):
    """No splitting of loops makes an index affine."""


def row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def contiguous(shape: Shape) -> View:
    return View(shape, row_major(shape))


def view_of(x: Node) -> View:
    """Where the elements of a view node lie in its operand."""
    source = x.inputs[0].shape
    strides = row_major(source)
    match x.op:
        case "broadcast":
            axes = zip(strides, source, strict=True)
            return View(x.shape, tuple(stride if length > 1 else 0 for stride, length in axes))
        case "permute":
            return View(x.shape, tuple(strides[axis] for axis in x.attr))
        case "slice":
            starts, steps = zip(*x.attr, strict=True)
            return View(x.shape, _scaled(strides, steps), sum(_scaled(strides, starts)))
        case "windows":
            moves, taps = (_scaled(strides[1:-1], factors) for factors in x.attr)
            return View(x.shape, (strides[0], *moves, *taps, 1))
    return contiguous(x.shape)


def _scaled(strides: Iterable[int], factors: Iterable[int]) -> tuple[int, ...]:
    return tuple(stride * factor for stride, factor in zip(strides, factors, strict=True))


def follow(view: View, index: Index, loops: Shape) -> Index:
    """Turn a position in `view` into one in the array under it. `loops` are the loops' lengths."""
    runs: list[tuple[int, int]] = []  # innermost first, with axes that lie end to end joined
    for length, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = (runs[-1][0] * length, runs[-1][1])
        elif length > 1:
            runs.append((length, stride))
    result = Index(view.offset, (0,) * len(loops))
    for length, stride in runs[:-1]:
        index, position = _divmod(index, length, loops)
        result = result.plus(position, stride)
    return result.plus(index, runs[-1][1]) if runs else result


def stays_within(size: int, offset: int, strides: Iterable[int], loops: Shape) -> bool:
    """Whether loops that start at element `offset` keep to the first `size` elements."""
    reach = _scaled(strides, (length - 1 for length in loops))
    lowest = offset + sum(distance for distance in reach if distance < 0)
    highest = offset + sum(distance for distance in reach if distance > 0)
    return lowest >= 0 and highest < size


def _divmod(index: Index, divisor: int, loops: Shape) -> tuple[Index, Index]:
    """The quotient and the remainder as affine indices.

    Both are worked out from one step of each loop, which is right if the remainder never wraps.
    """
    high, low = divmod(index.offset, divisor)
    quotient = tuple((low + stride) // divisor for stride in index.strides)
    remainder = tuple((low + stride) % divisor - low for stride in index.strides)
    if stays_within(divisor, low, remainder, loops):
        return Index(high, quotient), Index(low, remainder)
    for axis, (stride, length) in enumerate(zip(index.strides, loops, strict=True)):
        inner = divisor // math.gcd(divisor, stride)
        if 1 < inner < length and length % inner == 0:
            raise NeedsSplit(axis, inner)
    raise NotAffine


class Nest(NamedTuple):
    """A way to count to `size` with nested loops, which meet at the strides in `cuts`."""

    size: int
    cuts: frozenset[int] = frozenset()

    @property
    def shape(self) -> Shape:
        return tuple(outer // inner for outer, inner in self._bounds())

    def split(self, axis: int, inner: int) -> "Nest":
        return Nest(self.size, self.cuts | {row_major(self.shape)[axis] * inner})

    def join(self, other: "Nest") -> "Nest | None":
        """The loops that serve both, if there are any."""
        both = Nest(self.size, self.cuts | other.cuts)
        nested = all(outer % inner == 0 for outer, inner in both._bounds())
        return both if nested and self.size == other.size else None

    def _bounds(self) -> Iterable[tuple[int, int]]:
        return pairwise(sorted({1, self.size, *self.cuts}, reverse=True))


def cuts_along(x: Node, axis: int) -> frozenset[int]:
    """Where a loop along one axis of `x` must be split to follow the views that `x` is made of."""
    nest = Nest(x.shape[axis])
    while True:
        strides = tuple(stride * row_major(x.shape)[axis] for stride in row_major(nest.shape))
        under, index = x, Index(0, strides)
        try:
            while under.kind == "view":
                under, index = under.inputs[0], follow(view_of(under), index, nest.shape)
            return nest.cuts
        except NeedsSplit as split:
            nest = nest.split(split.axis, split.inner)
        except NotAffine:
            return nest.cuts
