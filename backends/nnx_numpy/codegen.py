"""A plan as one LLVM module: a function for each kernel, and `run`, which calls them in turn."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnx.compiler.caching import cached_property
from nnx.compiler.loops import Kernel
from nnx.compiler.memory import Layout, pack
from nnx.compiler.plan import Action, AllReduce, Buffer, Call, Loop, Plan, Ref, flatten
from nnx.errors import BackendError
from nnx_numpy.arrays import CACHE_LINE
from nnx_numpy.ir import Function, Int, Module, Reg
from nnx_numpy.nests import PlainLoops, plan_loops
from nnx_numpy.phases import Form, Phase, phases
from nnx_numpy.products import write_product
from nnx_numpy.sharing import choose_cuts
from nnx_numpy.spans import Cuts, parts_of
from nnx_numpy.target import Target
from nnx_numpy.tiling import plan_tiles
from nnx_numpy.vectors import ITEM_BYTES, load, store

SMALLEST_REUSED = 64 << 10
"""With threads, reusing a smaller buffer is not worth the waits that it may bring."""


class Code(NamedTuple):
    """`run(kept, passed, repeat)` takes two tuples of NumPy arrays, and reads their addresses.

    `kept` is the state and then the constants. `passed` is the inputs, the outputs, a block of
    `arena_bytes` and the workers' mailboxes; then, if there are exchanges, an array that holds
    the address of a function `exchange(number, address)`.
    """

    source: str
    arena_bytes: int
    threaded: bool
    cycles: float
    exchanges: list[AllReduce]


def generate(plan: Plan, target: Target, threads: int) -> Code:
    _refuse_half_arithmetic(plan)
    forms, cycles = _choose_forms(plan, target, threads)
    parts = max((parts_of(form.cuts) for form in forms.values()), default=1)
    module = Module(quick_masks=target.has_avx512)
    module.parts["nnx_share"] = "declare void @nnx_share(ptr, ptr, ptr, i64)"
    for kernel, i in plan.kernels.items():
        form = forms[kernel]
        write = (
            form.write if isinstance(form, PlainLoops) else functools.partial(write_product, form)
        )
        with module.function(f"kernel{i}", *["pointer"] * (len(kernel.dtypes) + 1), "int64") as fn:
            *args, scratch, part = fn.params
            write(fn, args, scratch, part)

    scratch_bytes = max((form.scratch_bytes for form in forms.values()), default=0)
    scratch_bytes += -scratch_bytes % CACHE_LINE
    layout = pack(plan.actions, plan.given, CACHE_LINE, SMALLEST_REUSED * (parts > 1))
    exchanges = [action for action, _ in flatten(plan.actions) if isinstance(action, AllReduce)]
    driver = _Driver(plan, forms, layout, scratch_bytes, exchanges)
    with module.function("run", "pointer", "pointer", "int64") as fn:
        kept, passed, repeat = fn.params
        fn.loop(0, repeat, 1, lambda _: driver.in_phases(_Place(fn, kept, passed), plan.actions))
    return Code(str(module), layout.nbytes + parts * scratch_bytes, parts > 1, cycles, exchanges)


def _refuse_half_arithmetic(plan: Plan) -> None:
    for kernel in plan.kernels:
        ops = [value.op for value in kernel.values if value.dtype == "float16"]
        if kernel.scattered is not None and kernel.dtypes[kernel.stores[0].access.arg] == "float16":
            ops.append("add")
        if op := next((op for op in ops if op not in ("load", "constant", "where")), None):
            raise BackendError(
                f"the CPU does not compute {op} in float16; convert to float32 with xp.astype first"
            )


def _choose_forms(plan: Plan, target: Target, threads: int) -> tuple[dict[Kernel, Form], float]:
    """How each kernel is to run, and a rough time for a step on one core."""

    def form(kernel: Kernel, cuts: Cuts) -> Form:
        return plan_tiles(kernel, target, cuts) or plan_loops(kernel, target, cuts)

    whole = {kernel: form(kernel, {}) for kernel in plan.kernels}
    calls = ((action, times) for action, times in flatten(plan.actions) if isinstance(action, Call))
    cycles = sum(whole[call.kernel].work.cycles * times for call, times in calls)
    chosen = choose_cuts(plan, {kernel: whole[kernel].work for kernel in whole}, cycles, threads)
    return whole | {kernel: form(kernel, cuts) for kernel, cuts in chosen.items() if cuts}, cycles


class _Place(NamedTuple):
    """Where calls are being written: in `run`, or in a phase for thread `part`."""

    fn: Function
    kept: Reg
    passed: Reg
    counters: tuple[Int, ...] = ()
    part: Reg | None = None


@dataclass(frozen=True)
class _Driver:
    plan: Plan
    forms: dict[Kernel, Form]
    layout: Layout
    scratch_bytes: int
    exchanges: list[AllReduce]

    def in_phases(self, place: _Place, actions: Sequence[Action]) -> None:
        """Write `actions` for the calling thread, which hands out the shares of each phase."""
        if not any(form.cuts for form in self.forms.values()):
            return self._in_turn(place, actions)
        for phase in phases(actions, self.forms, self.layout.offsets):
            if phase.parts == 1:
                self._in_turn(place, phase.actions)
            else:
                self._share(place, phase)

    def _share(self, place: _Place, phase: Phase) -> None:
        """A phase's function finds its arrays, and the counters of loops around it, in a frame."""
        caller, depth = place.fn, len(place.counters)
        name = f"phase{len(caller.module.parts)}"
        with caller.module.function(name, "pointer", "int64") as fn:
            frame, part = fn.params
            dtypes = ["pointer", "pointer", *["int64"] * depth]
            kept, passed, *counters = (
                load(fn.at(frame, "int64", i), t) for i, t in enumerate(dtypes)
            )
            self._in_turn(
                _Place(fn, kept, passed, tuple(counters), part), phase.actions, phase.parts
            )
        key = "frame", place.counters
        if key not in caller.known:  # each store makes the workers fetch the frame again
            caller.known[key] = caller.stack(2 * CACHE_LINE + 8 * depth)
            for i, word in enumerate([place.kept, place.passed, *place.counters]):
                store(caller.at(caller.known[key], "int64", i), caller.constant(word, "int64"))
        function, mailboxes = Reg(caller, f"@{name}", "pointer"), self._extra(place, 1)
        caller.call("@nnx_share", mailboxes, function, caller.known[key], phase.parts)

    def _in_turn(self, place: _Place, actions: Sequence[Action], parts: int = 1) -> None:
        fn, part = place.fn, place.part or 0
        for action in actions:
            if isinstance(action, Loop):
                fn.loop(0, action.length, 1, functools.partial(self._pass, place, action, parts))
                continue
            args = [self._pointer(place, ref) for ref in action.refs]
            if isinstance(action, AllReduce):
                exchange = load(self._extra(place, 2), "pointer")
                fn.call(exchange.name, self.exchanges.index(action), *args)
                continue
            own = parts_of(self.forms[action.kernel].cuts)
            scratch = fn.at(
                self._extra(place, 0), "uint8", self.layout.nbytes, part * self.scratch_bytes
            )
            with (
                fn.when(place.part < own)
                if place.part and own < parts
                else contextlib.nullcontext()
            ):
                fn.call(f"@kernel{self.plan.kernels[action.kernel]}", *args, scratch, part)

    def _pass(self, place: _Place, loop: Loop, parts: int, counter: Int) -> None:
        inside = place._replace(counters=(*place.counters, counter))
        if place.part:
            self._in_turn(inside, loop.body, parts)
        else:
            self.in_phases(inside, loop.body)

    def _extra(self, place: _Place, i: int) -> Reg:
        """The arena, the mailboxes or the exchange."""
        return _data(place.passed, len(self.plan.inputs + self.plan.outputs) + i)

    @cached_property
    def _positions(self) -> dict[Buffer, tuple[bool, int]]:
        """Whether each given buffer is kept, and where in its tuple."""
        plan = self.plan
        tuples = {True: (*plan.state, *plan.constants), False: plan.inputs + plan.outputs}
        return {b: (kept, i) for kept, buffers in tuples.items() for i, b in enumerate(buffers)}

    def _pointer(self, place: _Place, ref: Ref) -> Reg:
        fn, buffer = place.fn, ref.buffer
        if buffer in self._positions:
            kept, i = self._positions[buffer]
            start = _data(place.kept if kept else place.passed, i)
        else:
            start = fn.at(self._extra(place, 0), "uint8", self.layout.offsets[buffer])
        counters = [place.counters[depth] for depth, _ in ref.moves]
        return fn.at(start, buffer.dtype, fn.dot(counters, [s for _, s in ref.moves]), ref.offset)


def _data(arrays: Reg, i: int) -> Reg:
    """The address of the elements of `arrays[i]`. It is the first field of a NumPy array."""
    fn = arrays.fn
    if (arrays, i) not in fn.known:
        item = fn.at(arrays, "uint8", tuple.__basicsize__ + i * ITEM_BYTES["pointer"])
        field = fn.at(load(item, "pointer"), "uint8", object.__basicsize__)
        fn.known[arrays, i] = load(field, "pointer")
    return fn.known[arrays, i]
