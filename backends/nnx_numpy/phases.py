"""Gathers calls into phases, through which each thread runs without waiting for the others."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from nnx.compiler.indexing import stays_within
from nnx.compiler.loops import Kernel
from nnx.compiler.ownership import Claim, Touch, touches
from nnx.compiler.plan import Action, Buffer, Loop, calls_in, flatten
from nnx_numpy.nests import PlainLoops
from nnx_numpy.spans import parts_of, share_shape
from nnx_numpy.tiling import Tiling
from nnx_numpy.vectors import ITEM_BYTES

Form: TypeAlias = PlainLoops | Tiling


class Phase(NamedTuple):
    """Thread `part` runs its share of each action in turn. One part needs no other thread."""

    actions: list[Action]
    parts: int


def phases(
    actions: Sequence[Action], forms: Mapping[Kernel, Form], offsets: Mapping[Buffer, int]
) -> list[Phase]:
    """Each action in the earliest phase that it can join. `offsets` tells what shares memory."""
    members: dict[int, list[Action]] = defaultdict(list)
    last_phase: dict[Hashable, dict[Claim, int]] = defaultdict(dict)
    first_open, alone = 0, set()
    for action in actions:
        claims = _claims(action, forms, offsets)
        if claims is None:
            number = max(members, default=-1) + 1
            alone.add(number)
            first_open = number + 1
        else:
            number = max([first_open, *_earliest_phases(claims, last_phase)])
            for place, claim in claims:
                last_phase[place][claim] = max(number, last_phase[place].get(claim, 0))
        members[number].append(action)

    def parts(actions: Sequence[Action]) -> int:
        return max(parts_of(forms[call.kernel].cuts) for call in calls_in(actions))

    return [Phase(members[n], 1 if n in alone else parts(members[n])) for n in sorted(members)]


def _earliest_phases(
    claims: Sequence[tuple[Hashable, Claim]], last_phase: Mapping[Hashable, Mapping[Claim, int]]
) -> Iterator[int]:
    """For each earlier access that one of `claims` must follow, the first phase that does."""
    for place, claim in claims:
        for earlier, number in last_phase[place].items():
            if claim.conflicts(earlier):
                yield number + 1
            elif claim.orders(earlier):
                yield number


def _claims(
    action: Action, forms: Mapping[Kernel, Form], offsets: Mapping[Buffer, int]
) -> list[tuple[Hashable, Claim]] | None:
    """Each access with its place in memory, or None if the action needs barriers of its own."""
    calls = list(calls_in([action]))
    if not calls or len(calls) < len(list(flatten([action]))):
        return None
    claims: list[tuple[Hashable, Claim]] = []
    for call in calls:
        for touch in touches(call):
            place = offsets.get(touch.ref.buffer, touch.ref.buffer)
            claims.append((place, Claim(_owners(forms[call.kernel], touch), touch.writes)))
    if isinstance(action, Loop):
        written = {place: claim for place, claim in claims if claim.writes}
        if any(claim.conflicts(written[place]) for place, claim in claims if place in written):
            return None
    return claims


def _owners(form: Form, touch: Touch) -> Hashable:
    """A description of which thread touches what. None if that is unclear."""
    if not form.cuts:
        return "the caller"
    ref, access, _ = touch
    if len(form.cuts) > 1 or access.indirect:
        return None
    (axis,) = form.cuts
    loops = share_shape(form.kernel.loops, form.cuts)
    run = access.strides[axis] * loops[axis]
    if not stays_within(run, access.offset, access.strides, loops):
        return None
    return run, ITEM_BYTES[ref.buffer.dtype], ref.offset, ref.moves
