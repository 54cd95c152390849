"""Row-block fusion: each block runs a whole chain of kernels and loops on its own rows."""

import functools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from nnx.compiler import rows
from nnx.compiler.caching import cached_property
from nnx.compiler.loops import Access, Kernel
from nnx.compiler.memory import Layout, pack
from nnx.compiler.ownership import Claim
from nnx.compiler.plan import Action, Buffer, Call, Loop, calls_in
from nnx_cupy import limits
from nnx_cupy.tiling import ProductTile, tile

SHARED_ALIGNMENT = 16


class Division(NamedTuple):
    """Actions whose kernels are all divided between the same blocks, with no conflict."""

    actions: tuple[Action, ...]
    claims: Mapping[Buffer, frozenset[Claim]]
    cycles: float

    def beside(self, other: "Division") -> "Division":
        """Both in turn. Neither may need the other's results."""
        claims = dict(self.claims)
        for buffer, theirs in other.claims.items():
            claims[buffer] = claims.get(buffer, frozenset()) | theirs
        return Division(self.actions + other.actions, claims, self.cycles + other.cycles)

    def then(self, action: Action, blocks: int) -> "Division | None":
        """With `action` at the end, if each block can do its share from what it owns."""
        if isinstance(action, Loop):
            return self._then_loop(action, blocks)
        assert isinstance(action, Call)
        for kernel in rows.divisions(action.kernel, blocks):
            call = Call(kernel, action.refs)
            claims: dict[Buffer, frozenset[Claim]] = {}
            for buffer, claim in rows.claims(call):
                claims[buffer] = claims.get(buffer, frozenset()) | {claim}
            if not any(self._conflicts(buffer, own) for buffer, own in claims.items()):
                return self.beside(Division((call,), claims, tile(kernel).cycles))
        return None

    def _then_loop(self, loop: Loop, blocks: int) -> "Division | None":
        # Conflicts are symmetric, so checking one pass also checks each pass against the next.
        body: Division | None = Division((), self.claims, 0)
        for action in loop.body:
            body = body.then(action, blocks) if body else None
        if body is None:
            return None
        actions = (*self.actions, loop._replace(body=body.actions))
        return Division(actions, body.claims, self.cycles + loop.length * body.cycles)

    def _conflicts(self, buffer: Buffer, claims: Collection[Claim]) -> bool:
        return any(new.conflicts(old) for old in self.claims.get(buffer, ()) for new in claims)


@dataclass(frozen=True, eq=False)
class Chain:
    """The action `last`, after the chains that it needs, which do not need each other."""

    earlier: tuple["Chain", ...]
    last: Action
    _divisions: dict[int, Division | None] = field(default_factory=dict)

    @cached_property
    def is_single(self) -> bool:
        """Whether it is one kernel, which is free to spread over any number of blocks."""
        return not self.earlier and isinstance(self.last, Call)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        return (*(call for chain in self.earlier for call in chain.calls), *calls_in([self.last]))

    @cached_property
    def blocks(self) -> int | None:
        """The number of blocks that should be quickest. None if no number will do."""
        points = math.gcd(*(math.prod(call.kernel.shape) for call in self.calls))
        options = {blocks: self.divided(blocks) for blocks in _divisors(points)}
        times = {blocks: division.cycles for blocks, division in options.items() if division}
        return min(times, key=times.__getitem__, default=None)

    @cached_property
    def cycles(self) -> float:
        if self.is_single:
            return tile(self.calls[0].kernel).cycles
        division = self.divided(self.blocks) if self.blocks else None
        return division.cycles if division else math.inf

    def divided(self, blocks: int) -> Division | None:
        if blocks not in self._divisions:
            self._divisions[blocks] = self._divide(blocks)
        return self._divisions[blocks]

    def _divide(self, blocks: int) -> Division | None:
        division = Division((), {}, 0)
        for chain in self.earlier:
            part = chain.divided(blocks)
            if part is None:
                return None
            division = division.beside(part)
        return division.then(self.last, blocks)


@functools.lru_cache(1024)
def _divisors(number: int) -> list[int]:
    """Largest first, so that a tie goes to the blocks that need the least shared memory."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)}, reverse=True)


class Member(NamedTuple):
    """What one range of a launch's blocks does: a single kernel, or a divided chain."""

    actions: tuple[Action, ...]
    kernels: tuple[Kernel, ...]
    """Their kernels as the plan has them, before they were divided."""
    blocks: int
    cycles: float
    shared: Layout
    """The buffers of which each block keeps its own rows in shared memory, and nowhere else."""

    @property
    def tile_bytes(self) -> int:
        """The shared memory of its largest tiled product, which follows those buffers."""
        tilings = (tile(call.kernel) for call in calls_in(self.actions))
        return max((t.shared_bytes for t in tilings if isinstance(t, ProductTile)), default=0)

    @property
    def shared_bytes(self) -> int:
        return self.shared.nbytes + self.tile_bytes


def as_member(chain: Chain, scratch_uses: Mapping[Buffer, int]) -> Member:
    """`scratch_uses` counts the arguments, in the whole plan, that point to each scratch buffer."""
    kernels = tuple(call.kernel for call in chain.calls)
    if chain.is_single:
        return Member(chain.calls, kernels, tile(kernels[0]).tiles, chain.cycles, Layout({}, 0))
    assert chain.blocks
    division = chain.divided(chain.blocks)
    assert division
    uses = Counter(ref.buffer for call in chain.calls for ref in call.refs)
    runs = {}
    for buffer, count in uses.items():
        run = math.prod(buffer.shape) // chain.blocks
        in_one_piece = all(claim.owners == run for claim in division.claims[buffer])
        if count == scratch_uses.get(buffer) and in_one_piece:
            runs[buffer] = Buffer((run,), buffer.dtype, run * np.dtype(buffer.dtype).itemsize)
    runs = {buffer: run for buffer, run in runs.items() if run.nbytes <= limits.ROW_BYTES}
    while True:
        actions = tuple(_in_shared_memory(division.actions, runs))
        layout = pack(
            actions, {*uses, *_loop_buffers(actions)} - {*runs.values()}, SHARED_ALIGNMENT
        )
        if layout.nbytes <= limits.ROW_BYTES:
            return Member(actions, kernels, chain.blocks, chain.cycles, layout)
        del runs[max(runs, key=lambda buffer: buffer.nbytes)]


def _loop_buffers(actions: Sequence[Action]) -> Iterator[Buffer]:
    for action in actions:
        if isinstance(action, Loop):
            yield from (ref.buffer for ref in action.refs)
            yield from _loop_buffers(action.body)


def _in_shared_memory(actions: Sequence[Action], runs: Mapping[Buffer, Buffer]) -> Iterator[Action]:
    """The actions, with some buffers each replaced by one block's run of it."""
    for action in actions:
        refs = tuple(ref._replace(buffer=runs.get(ref.buffer, ref.buffer)) for ref in action.refs)
        if isinstance(action, Loop):
            yield Loop(action.length, tuple(_in_shared_memory(action.body, runs)), refs)
        else:
            assert isinstance(action, Call)
            local = {arg for arg, ref in enumerate(action.refs) if ref.buffer in runs}
            move = functools.partial(_within_block, local, action.kernel.block_axes)
            yield Call(action.kernel.reindexed(move), refs)


def _within_block(local: Collection[int], block_axes: int, access: Access) -> Access:
    if access.arg not in local:
        return access
    return access._replace(strides=(0,) * block_axes + access.strides[block_axes:])
