"""Chooses which loops of each kernel to share between threads.

Moving an array from one core's cache to another's can take longer than the arithmetic on it. So
the choice follows each array through the step, and prefers to leave its parts where they are.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from nnx.compiler.loops import Access, Kernel
from nnx.compiler.ownership import Touch, touches
from nnx.compiler.plan import Buffer, Call, Plan, flatten
from nnx_numpy.arrays import CACHE_LINE, floor_power_of_two
from nnx_numpy.spans import Cut, Cuts, parts_of
from nnx_numpy.vectors import ITEM_BYTES

CYCLES_PER_THREAD = 10_000
"""What each thread adds to a step, in waiting and in moving data."""

THREADED_CALL_CYCLES = 60_000
"""A shorter call is over before the workers are awake."""

BARRIER_CYCLES = 3000
"""For a barrier, which must come before one thread reads what another wrote."""

SHARE_CYCLES = 20
"""For handing one share to a thread."""

LOCAL_CYCLES_PER_BYTE = 1 / 128
REMOTE_CYCLES_PER_BYTE = 1 / 8
"""For reading from a core's own cache, and the extra for reading from another's."""

OVERSHOOT_BYTES = 256
"""How far past the end of its piece of a row a core prefetches, taking another's cache lines."""


class Work(NamedTuple):
    cycles: float
    units: Mapping[int, int]
    """For each axis that may be cut, the number that a share's size should be a multiple of."""


Placement: TypeAlias = tuple[Cut, ...] | None
"""How an array's elements are cut between the cores, smallest pieces first.

With no cuts, the calling thread has it all. None means that every core has a copy.
"""


def choose_cuts(
    plan: Plan, work: Mapping[Kernel, Work], cycles: float, threads: int
) -> dict[Kernel, Cuts]:
    """The cuts for a step that would take one core so many `cycles`."""
    calls = [(action, times) for action, times in flatten(plan.actions) if isinstance(action, Call)]
    written = {touch.ref.buffer for call, _ in calls for touch in touches(call) if touch.writes}
    repeats = not written.isdisjoint(plan.state)  # only such a step is run many times in a call
    # This number n minimises cycles / n + n × CYCLES_PER_THREAD.
    useful = max(1, int(math.sqrt(cycles / CYCLES_PER_THREAD)))
    if threads > useful:
        threads = floor_power_of_two(useful)
    if threads == 1 or (cycles < THREADED_CALL_CYCLES and not repeats):
        return {}
    caches = _Caches(written, set(plan.state))
    chosen: dict[Kernel, Cuts] = {}
    for call, times in calls:
        kernel, accesses = call.kernel, list(touches(call))
        if kernel not in chosen:
            chosen[kernel] = _CutSearch(kernel, work[kernel], accesses, times, caches).best(threads)
        caches.record(accesses, chosen[kernel], times)
    return chosen


@dataclass
class _Caches:
    """Where the arrays that a step writes were last used."""

    written: set[Buffer]
    state: set[Buffer]
    placements: dict[Buffer, Placement] = field(default_factory=dict)
    write_counts: dict[Buffer, int] = field(default_factory=dict)
    """How often in a step each is written."""

    def record(self, accesses: list[Touch], cuts: Cuts, times: int) -> None:
        for ref, access, writes in accesses:
            placement = _placement(access, cuts)
            if writes:
                self.write_counts[ref.buffer] = times
            if writes or placement is None or ref.buffer not in self.placements:
                self.placements[ref.buffer] = placement

    def remote_fraction(self, touch: Touch, cuts: Cuts) -> float:
        """How much of what a thread touches is in other cores' caches."""
        buffer, new = touch.ref.buffer, _placement(touch.access, cuts)
        if buffer not in self.written:
            return 0
        if buffer not in self.placements:
            if buffer in self.state:  # its update can follow whichever cut comes first
                return 1 - 1 / parts_of(cuts) if new is None else 0
            # Most readers will want a share of whole rows.
            suits_readers = not _cuts_rows(new, buffer) and (cuts or buffer.nbytes < 4096)
            return 0 if suits_readers else 0.5
        old = self.placements[buffer]
        if old is None:
            return 0.5 if touch.writes else 0  # a write must invalidate the other cores' copies
        if new is not None and len(old) == len(new) and all(map(_similar, old, new)):
            return 0
        return 1 - 1 / max(parts_of(cuts), math.prod(cut.shares for cut in old))


@dataclass(frozen=True)
class _CutSearch:
    kernel: Kernel
    work: Work
    accesses: list[Touch]
    times: int
    caches: _Caches

    def best(self, threads: int) -> Cuts:
        """For several numbers of threads, give each prime factor to the axis where it does best."""
        best: Cuts = {}
        for total in sorted({threads, *(2**i for i in range(1, threads.bit_length()))}):
            counts: dict[int, int] = {}
            for factor in _prime_factors(total):
                options = [
                    counts | {axis: counts.get(axis, 1) * factor} for axis in self.work.units
                ]
                counts = min(options, key=lambda n: self._cycles(self._cuts(n)), default=counts)
            best = min(best, self._cuts(counts), key=self._cycles)
        return best

    def _cuts(self, counts: Mapping[int, int]) -> Cuts:
        cuts = {axis: self._cut(axis, count) for axis, count in counts.items()}
        return {axis: cut for axis, cut in cuts.items() if cut.shares > 1}

    def _cut(self, axis: int, count: int) -> Cut:
        """Up to `count` shares, which end where those of an operand do if that is about right."""
        length, unit = self.kernel.shape[axis], self.work.units[axis]
        for ref, access, _ in self.accesses:
            for shares, elements in self.caches.placements.get(ref.buffer) or ():
                stride = access.strides[axis]
                if stride == 0 or elements % stride:
                    continue
                size = elements // stride
                fits = size >= unit and math.ceil(length / size) == shares == count
                if fits and size <= 1.1 * math.ceil(length / count):
                    return Cut(shares, size)
        size = math.ceil(length / (count * unit)) * unit
        return Cut(math.ceil(length / size), size)

    def _cycles(self, cuts: Cuts) -> float:
        """The time of the slowest thread: its work, moving its data, and a barrier before it."""
        shape, caches = self.kernel.shape, self.caches
        total = self.work.cycles * math.prod(cut.size / shape[axis] for axis, cut in cuts.items())
        barrier = 0.0
        for touch in self.accesses:
            buffer, placement = touch.ref.buffer, _placement(touch.access, cuts)
            remote = caches.remote_fraction(touch, cuts)
            if not touch.ref.moves and not touch.writes:  # what a loop does not change moves once
                remote *= min(1, caches.write_counts.get(buffer, 1) / self.times)
            barrier = max(barrier, remote)
            if placement and buffer in caches.written and _cuts_rows(placement, buffer):
                piece = placement[0].size * ITEM_BYTES[buffer.dtype]
                remote += OVERSHOOT_BYTES / (piece + OVERSHOOT_BYTES)
            shares = parts_of({axis: cuts[axis] for axis in cuts if touch.access.strides[axis]})
            cost = LOCAL_CYCLES_PER_BYTE + remote * REMOTE_CYCLES_PER_BYTE
            total += cost * _touched_bytes(self.kernel, touch) / shares
        return total + barrier * BARRIER_CYCLES + SHARE_CYCLES * parts_of(cuts)


def _placement(access: Access, cuts: Cuts) -> Placement:
    sizes = sorted((abs(access.strides[axis]) * size, n) for axis, (n, size) in cuts.items())
    if any(size == 0 for size, _ in sizes):  # threads that differ on that axis share elements
        return None
    return tuple(Cut(n, size) for size, n in sizes)


def _similar(a: Cut, b: Cut) -> bool:
    return a.shares == b.shares and 0.8 < a.size / b.size < 1.25


def _cuts_rows(placement: Placement, buffer: Buffer) -> bool:
    """Whether an inner axis is cut, which leaves each thread many short pieces."""
    return any(2 * shares * size <= math.prod(buffer.shape) for shares, size in placement or ())


def _touched_bytes(kernel: Kernel, touch: Touch) -> int:
    """Elements that lie apart bring the rest of their cache lines with them."""
    strides, buffer = touch.access.strides, touch.ref.buffer
    count = math.prod(n for n, stride in zip(kernel.loops, strides, strict=True) if stride)
    step = min((abs(stride) for stride in strides if stride), default=1)
    return min(buffer.nbytes, count * min(CACHE_LINE, step * ITEM_BYTES[buffer.dtype]))


def _prime_factors(n: int) -> list[int]:
    """Largest first."""
    factor = next((f for f in range(2, n) if n % f == 0), None)
    return [*_prime_factors(n // factor), factor] if factor else [n]
