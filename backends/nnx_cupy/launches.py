"""Turns a plan's actions into few launches.

Kernels that need each other's results become a chain, where that should be quicker than another
launch. Kernels and chains that are independent run side by side.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnx.compiler.plan import Action, AllReduce, Buffer, Call, Loop, Plan, Ref, calls_in, flatten
from nnx.errors import BackendError
from nnx_cupy import limits
from nnx_cupy.chains import Chain, Member, as_member
from nnx_cupy.products import Gemm, as_gemm, in_batches
from nnx_cupy.tiling import tile

MOST_POINTERS = 4096 // 8
"""A launch has 4 KiB for its arguments."""

MOST_MEMBERS = 32
MOST_CHAINED = 96
"""In kernels. These two bound the size of an entry point, and so the time to compile it."""


@dataclass(frozen=True, eq=False)
class Launch:
    """Generated code for members of which none needs another's result."""

    members: tuple[Member, ...]
    refs: tuple[Ref, ...]
    """The arguments: each distinct pointer to global memory."""
    depth: int
    """How many loops are around the launch. Those within it are its own to run."""

    @property
    def blocks(self) -> int:
        return sum(member.blocks for member in self.members)


def argument_for(ref: Ref, depth: int) -> Ref:
    """Where `ref` points as a launch within `depth` loops starts."""
    return ref._replace(moves=tuple(move for move in ref.moves if move[0] < depth))


class Product(NamedTuple):
    """A call of cuBLAS."""

    gemm: Gemm
    refs: tuple[Ref, ...]


def schedule(plan: Plan, library_work: int, fuses_rows: bool) -> tuple[Any, ...]:
    """The plan's work as `Launch`es, `Product`s, `AllReduce`s and `Loop`s of these."""
    uses = Counter(ref.buffer for action, _ in flatten(plan.actions) for ref in action.refs)
    for buffer in plan.given:
        del uses[buffer]
    # One block can take all of a tiny step. If it takes only part, the rest may lose its chain.
    allowances = [limits.LAUNCH_CYCLES / 8]
    if fuses_rows and len(plan.actions) <= MOST_CHAINED:
        allowances.append(limits.LAUNCH_CYCLES)
    schedulers = (_Scheduler(library_work, fuses_rows, uses, cycles) for cycles in allowances)
    return min((each.actions(plan.actions, depth=0) for each in schedulers), key=_estimated_cycles)


def _estimated_cycles(actions: Sequence[Any]) -> float:
    """The time of a schedule, apart from the arithmetic that cuBLAS does."""
    total = 0.0
    for action, times in flatten(actions):
        members: Sequence[Member] = action.members if isinstance(action, Launch) else ()
        total += times * (limits.LAUNCH_CYCLES + max((m.cycles for m in members), default=0))
    return total


@dataclass(frozen=True)
class _Scheduler:
    library_work: int
    fuses_rows: bool
    scratch_uses: Mapping[Buffer, int]
    one_block_allowance: float
    """How much time a kernel may lose by running in a chain of a single block."""

    def actions(self, actions: Sequence[Action], depth: int) -> tuple[Any, ...]:
        """Work that cannot share a launch goes first, so that each launch finds the most ready."""
        waiting = dict(enumerate(_needs(actions)))
        singles = {i: Chain((), action) for i, action in enumerate(actions)}
        generated = {i: chain for i, chain in singles.items() if self._is_generated(chain)}
        order = [i for i in _longest_paths_first(waiting) if i in generated]
        scheduled: list[Any] = []
        while waiting:
            # Large results are made in the plan's order, since early ones would take up memory.
            next_large = next((i for i in waiting if not _is_small(actions[i])), None)
            ready = [i for i, needs in waiting.items() if not needs]
            ready = [i for i in ready if i == next_large or _is_small(actions[i])]
            done = [i for i in ready if i not in generated][:1]
            if done:
                scheduled += self._alone(actions[done[0]], depth)
            else:
                builder = _LaunchBuilder(generated, waiting)
                builder.start(ready)
                if self.fuses_rows:
                    builder.extend(order, self.one_block_allowance)
                scheduled += self._launches(builder.chains(), depth)
                done = list(builder.chain_of)
            for i in done:
                del waiting[i]
            for needs in waiting.values():
                needs.difference_update(done)
        return tuple(scheduled)

    def _is_generated(self, single: Chain) -> bool:
        """Whether an action can be part of a launch. A loop can, if its blocks never meet."""
        inner = list(flatten([single.last]))
        if any(not isinstance(action, Call) or action.kernel.library for action, _ in inner):
            return False
        if single.is_single:
            return True
        if not self.fuses_rows or not single.calls or not _fits([single]):
            return False
        one_by_one = sum(
            times * (limits.LAUNCH_CYCLES + tile(call.kernel).cycles)
            for call, (_, times) in zip(single.calls, inner, strict=True)
        )
        return single.cycles <= one_by_one * limits.CACHE_ADVANTAGE

    def _alone(self, action: Action, depth: int) -> list[Any]:
        if isinstance(action, Loop):
            return [action._replace(body=self.actions(action.body, depth + 1))]
        if isinstance(action, AllReduce):
            return [action]
        gemm = as_gemm(action.kernel)
        assert gemm
        return [Product(part, action.refs) for part in in_batches(gemm)]

    def _launches(self, chains: Sequence[Chain], depth: int) -> list[Any]:
        if len(chains) == 1 and chains[0].is_single:
            # A product that was kept for fusion, and has found nothing to fuse with.
            (call,) = chains[0].calls
            if math.prod(call.kernel.loops) >= self.library_work and as_gemm(call.kernel):
                return self._alone(call, depth)
        members = [as_member(chain, self.scratch_uses) for chain in chains]
        streaming = [m for m in members if m.cycles > limits.STREAMING_CYCLES and not m.tile_bytes]
        if streaming and any(member.tile_bytes for member in members):
            others = [member for member in members if member not in streaming]
            return [_launch(streaming, depth), _launch(others, depth)]
        return [_launch(members, depth)]


def _launch(members: Sequence[Member], depth: int) -> Launch:
    refs = (
        argument_for(ref, depth)
        for member in members
        for call in calls_in(member.actions)
        for ref in call.refs
        if ref.buffer not in member.shared.offsets
    )
    return Launch(tuple(members), tuple(dict.fromkeys(refs)), depth)


class _LaunchBuilder:
    """Chooses the actions of one launch."""

    def __init__(self, singles: Mapping[int, Chain], waiting: Mapping[int, set[int]]) -> None:
        self._singles, self._waiting = singles, waiting
        self.chain_of: dict[int, Chain] = {}
        self._unfused_cycles: dict[int, float] = {}
        """When each action would end, if it had to wait for a launch after those that it needs."""

    def chains(self) -> list[Chain]:
        """Longest first, since blocks start in order."""
        return sorted(dict.fromkeys(self.chain_of.values()), key=lambda chain: -chain.cycles)

    def start(self, ready: Sequence[int]) -> None:
        for i in ready[:MOST_MEMBERS]:
            if _pointers([*self.chain_of.values(), self._singles[i]]) <= MOST_POINTERS:
                self.chain_of[i] = self._singles[i]
                self._unfused_cycles[i] = self._singles[i].cycles
        if not self.chain_of:
            raise BackendError(
                f"one fused expression uses {_pointers([self._singles[ready[0]]])} arrays, and a "
                f"GPU kernel takes at most {MOST_POINTERS}; stack them into fewer, or pass "
                "compile=False"
            )

    def extend(self, order: Sequence[int], one_block_allowance: float) -> None:
        """Chain on what needs only this launch's results, trying the actions in `order`.

        What keeps many blocks goes first. Otherwise an early sum over all rows could take a chain
        down to one block, before it is known how much work the rest of the chain has.
        """
        for fewest_blocks, allowance in ((2, limits.LAUNCH_CYCLES), (1, one_block_allowance)):
            for i in order:
                needs = self._waiting.get(i)
                if needs and needs <= self.chain_of.keys() and i not in self.chain_of:
                    self._try_to_chain(i, fewest_blocks, allowance)

    def _try_to_chain(self, i: int, fewest_blocks: int, allowance: float) -> None:
        """`allowance` is how much longer it may take in a chain than on its own."""
        needs, single = sorted(self._waiting[i]), self._singles[i]
        earlier = tuple(dict.fromkeys(self.chain_of[j] for j in needs))
        chain = Chain(earlier, single.last)
        others = [other for other in self.chains() if other not in earlier]
        if not _fits([chain, *others]) or (chain.blocks or 0) < fewest_blocks:
            return
        # The chain must beat a new launch from here on, and a launch for each of its kernels.
        own_cycles = single.cycles * limits.CACHE_ADVANTAGE
        with_new_launch = max(part.cycles for part in earlier) + allowance + own_cycles
        unfused = max(self._unfused_cycles[j] for j in needs) + limits.LAUNCH_CYCLES + own_cycles
        members = [j for j, other in self.chain_of.items() if other in earlier]
        all_unfused = max(unfused, *(self._unfused_cycles[j] for j in members))
        if chain.cycles <= min(with_new_launch, all_unfused):
            self.chain_of.update(dict.fromkeys([*members, i], chain))
            self._unfused_cycles[i] = unfused


def _fits(chains: Sequence[Chain]) -> bool:
    return len(chains[0].calls) <= MOST_CHAINED and _pointers(chains) <= MOST_POINTERS


def _pointers(chains: Iterable[Chain]) -> int:
    return len({ref for chain in chains for call in chain.calls for ref in call.refs})


def _is_small(action: Action) -> bool:
    return isinstance(action, Call) and math.prod(action.kernel.shape) <= limits.SMALL_POINTS


def _longest_paths_first(needs: Mapping[int, set[int]]) -> list[int]:
    """The actions, ordered by how many others must follow each one in turn."""
    followers = dict.fromkeys(needs, 0)
    for i in sorted(needs, reverse=True):
        for earlier in needs[i]:
            followers[earlier] = max(followers[earlier], followers[i] + 1)
    return sorted(needs, key=lambda i: -followers[i])


def _needs(actions: Sequence[Action]) -> Iterator[set[int]]:
    """For each action, the earlier ones that must finish first."""
    readers: dict[Hashable, set[int]] = defaultdict(set)
    writers: dict[Hashable, set[int]] = defaultdict(set)
    for i, action in enumerate(actions):
        reads, writes = _touched(action)
        # Two writers need no order: unless one also reads, they fill different pieces of a buffer.
        yield set().union(*(writers[x] for x in reads), *(readers[x] for x in writes))
        for x in reads:
            readers[x].add(i)
        for x in writes:
            writers[x].add(i)


def _touched(action: Action) -> tuple[set[Hashable], set[Hashable]]:
    """The buffers that an action reads, and those that it writes."""
    if isinstance(action, AllReduce):  # every process must make these calls in the same order
        both: set[Hashable] = {action.refs[0].buffer, AllReduce}
        return both, both
    if isinstance(action, Loop):
        inner = [_touched(action) for action, _ in flatten([action])]
        written = {x for _, writes in inner for x in writes}
        return {x for reads, _ in inner for x in reads} | written, written
    kernel, refs = action
    loaded = [v.access.arg for v in kernel.values if v.access and v.op == "load"]
    stored = [store.access.arg for store in kernel.stores]
    if kernel.scattered is not None:
        loaded += stored
    return {refs[arg].buffer for arg in loaded}, {refs[arg].buffer for arg in stored}
