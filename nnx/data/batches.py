"""Which rows make up each batch.

An order is a vector of row numbers. In it, `~row` marks a filler: a row that only brings a batch
up to the size of its program, and counts for nothing.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnx.runtime.ranks import Ranks


class Segment(NamedTuple):
    """Consecutive steps whose batches have the same size."""

    steps: int
    batch_size: int
    """The entries of the epoch's order that one step uses up."""
    skip: int
    """How many of them come before this process's."""
    share: int
    """How many of them are this process's."""
    first_row: int
    """The place of this process's first row in the whole batch."""


class Batching(NamedTuple):
    """Consecutive steps that run one program."""

    segments: tuple[Segment, ...]
    rows: int
    """The batch size of the program."""

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    @property
    def has_fillers(self) -> bool:
        return any(segment.share < self.rows for segment in self.segments)

    def first_rows(self) -> list[tuple[int, int]]:
        """Each count of consecutive steps that have the same `first_row`, with that row."""
        groups = itertools.groupby(self.segments, lambda segment: segment.first_row)
        return [(sum(segment.steps for segment in group), row) for row, group in groups]


def plan(
    counts: list[int],
    batch_size: int,
    ranks: Ranks,
    has_statistics: bool,
    allows_fillers: Callable[[], bool],
) -> list[Batching]:
    """An epoch over rows that all ranks see or, with several `counts`, over a shard for each."""
    steps, tail = divmod(sum(counts), batch_size)
    sizes = [(steps, batch_size), (1, tail)]
    if tail == 1 and steps and has_statistics:  # one row has no variance
        sizes = [(steps - 1, batch_size), (1, batch_size + 1)]
    sizes = [(steps, size) for steps, size in sizes if steps and size]
    if len(counts) == 1:
        segments = [_shared(steps, size, ranks) for steps, size in sizes]
    else:
        segments = _sharded(sum(steps for steps, _ in sizes), counts, ranks.rank)
    if len(segments) > 1 and allows_fillers():  # then one program serves the whole epoch
        return [Batching(tuple(segments), max(1, *(segment.share for segment in segments)))]
    return [Batching((segment,), max(segment.share, 1)) for segment in segments]


def _shared(steps: int, batch_size: int, ranks: Ranks) -> Segment:
    share, extra = divmod(batch_size, ranks.size)
    skip = share * ranks.rank + min(extra, ranks.rank)
    return Segment(steps, batch_size, skip, share + 1 if ranks.rank < extra else share, skip)


def _sharded(steps: int, counts: list[int], rank: int) -> list[Segment]:
    """Each shard is spread evenly over the steps, so that all end together."""
    steps = min(steps, max(counts))
    share, extra = divmod(counts[rank], steps)
    first_row = sum(ceil_divide(count, steps) for count in counts[:rank])
    sizes = ((extra, share + 1), (steps - extra, share))
    return [Segment(repeats, size, 0, size, first_row) for repeats, size in sizes if repeats]


def arrange(order: np.ndarray, batchings: list[Batching]) -> list[np.ndarray]:
    """For each batching, this process's rows of an epoch's `order`, with fillers."""
    arranged, filler = [], ~order[0]
    for batching in batchings:
        pieces = []
        for steps, batch_size, skip, share, _ in batching.segments:
            batches, order = order[: steps * batch_size], order[steps * batch_size :]
            if not batching.rows == share == batch_size:
                mine = batches.reshape(steps, batch_size)[:, skip : skip + share]
                batches = np.full((steps, batching.rows), filler, order.dtype)
                batches[:, :share] = mine
            pieces.append(batches.reshape(-1))
        arranged.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))
    return arranged


def shuffled(rows: np.ndarray, seed: list[int]) -> np.ndarray:
    """Sorts the rows under random high bits, since NumPy sorts faster than it shuffles."""
    bits = int(rows.max(initial=0)).bit_length()
    keys = np.random.SFC64(seed).random_raw(len(rows)).view(np.int64)
    keys <<= bits
    keys |= rows
    keys.sort()
    return keys.astype(rows.dtype) & ((1 << bits) - 1)


def all_rows(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32 if count < 2**31 else np.int64)


def ceil_divide(count: int, size: int) -> int:
    return (count + size - 1) // size


@functools.lru_cache(maxsize=256)
def bucket(rows: int, most: int) -> int:
    """The batch size, out of a few up to `most`, that takes `rows` with few fillers and calls."""
    largest = 1 << (most.bit_length() - 1)
    powers = [1 << shift for shift in range(largest.bit_length())]
    between = [n for p in powers for n in range(p, min(2 * p, largest), max(p // 4, 8))]
    call = largest / 16  # about what a call costs, in rows
    return min(powers + between, key=lambda size: ceil_divide(rows, size) * (size + call))
