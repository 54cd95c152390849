"""Packs a plan's scratch buffers into one block, reusing memory after a buffer's last reader."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from nnx.compiler.plan import Buffer, Loop


class Layout(NamedTuple):
    offsets: dict[Buffer, int]
    nbytes: int


def pack(
    actions: Sequence[Any], given: Collection[Buffer], alignment: int, smallest_reused: int = 0
) -> Layout:
    """A byte offset for each buffer not `given`. The `refs` of one action never overlap.

    A buffer only takes the place of one of its own size. So two buffers coincide or are apart,
    and threads that cut both by rows find the same memory in their own caches.
    """
    uses = list(_uses(actions))
    given = set(given)
    last_use = {buffer: time for time, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    free: dict[int, list[int]] = defaultdict(list)  # offsets, by size
    end = 0
    for time, buffers in enumerate(uses):
        sizes = {b: _rounded_up(b.nbytes, alignment) for b in buffers if b not in given}
        for buffer, size in sizes.items():
            if buffer in offsets:
                continue
            if free[size]:
                offsets[buffer] = free[size].pop()  # the latest is the likeliest to be cached
            else:
                offsets[buffer] = end
                end += size
        for buffer, size in sizes.items():
            if last_use[buffer] == time and size >= smallest_reused:
                free[size].append(offsets[buffer])
    return Layout(offsets, end)


def _rounded_up(nbytes: int, alignment: int) -> int:
    return (nbytes + alignment - 1) // alignment * alignment


def _uses(actions: Sequence[Any]) -> Iterator[list[Buffer]]:
    """The buffers in use at each moment. A loop's own are in use before and after its body."""
    for action in actions:
        buffers = [ref.buffer for ref in action.refs]
        yield buffers
        if isinstance(action, Loop):
            yield from _uses(action.body)
            yield buffers
