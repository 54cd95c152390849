"""Steps through one thread's share of a loop."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from nnx_numpy.ir import Function, Int, Reg


class Cut(NamedTuple):
    """An axis in so many `shares` of `size`. The last has what is left, which may be less."""

    shares: int
    size: int


Cuts: TypeAlias = dict[int, Cut]
"""The axes of a kernel that are shared between threads."""


def parts_of(cuts: Cuts) -> int:
    """The number of threads that work on the kernel."""
    return math.prod(cut.shares for cut in cuts.values())


def share_shape(shape: tuple[int, ...], cuts: Cuts) -> tuple[int, ...]:
    """The loops of the largest share."""
    return tuple(cuts[axis].size if axis in cuts else length for axis, length in enumerate(shape))


class Span(NamedTuple):
    """A range whose ends may be known only at run time. Its length is one of `lengths`."""

    start: Int
    stop: Int
    lengths: frozenset[int]

    def blocks(self, fn: Function, size: int, body: Callable[["Span"], None]) -> None:
        """`body(span)` for each block of `size`. The last may be shorter."""
        if size >= max(self.lengths):
            return body(self)
        lengths = frozenset({size, *(n % size for n in self.lengths)} - {0})

        def block(start: Int) -> None:
            body(Span(start, fn.minimum(start + size, self.stop), lengths))

        fn.loop(self.start, self.stop, size, block)

    def steps(self, fn: Function, size: int, body: Callable[[Int, int], None]) -> None:
        """`body(start, count)` for each step of `size`, and for a shorter one at the end."""
        if len(self.lengths) == 1 and size >= max(self.lengths):
            return body(self.start, max(self.lengths))
        remainders = {length % size for length in self.lengths}
        remainder = min(remainders) if len(remainders) == 1 else (self.stop - self.start) % size
        whole = self.stop - remainder if remainder else self.stop
        if size <= max(self.lengths):
            fn.loop(self.start, whole, size, lambda start: body(start, size))
        for count in sorted(remainders - {0}):
            if isinstance(remainder, Reg):
                with fn.when(remainder.equals(count)):
                    body(whole, count)
            else:
                body(whole, count)


def share_of(fn: Function, part: Int, cuts: Cuts, axis: int, length: int) -> Span:
    """Thread `part`'s span of an axis."""
    if axis not in cuts:
        return Span(0, length, frozenset({length}))
    shares, size = cuts[axis]
    # Parts are numbered in row-major order over the axes that are cut.
    inner_parts = parts_of({other: cuts[other] for other in cuts if other > axis})
    share = part // inner_parts % shares
    start = share * size
    lengths = frozenset({size, length - (shares - 1) * size})
    return Span(start, fn.minimum(start + size, length), lengths)
