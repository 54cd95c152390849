"""A plan as one LLVM module: a function for each kernel, and `run`, which calls them in turn."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnx.compiler.caching import cached_property
from nnx.compiler.loops import Kernel
from nnx.compiler.memory import Layout, pack
from nnx.compiler.plan import Action, AllReduce, Buffer, Call, Loop, Plan, Ref, flatten
from nnx.errors import BackendError
from nnx_numpy.arrays import CACHE_LINE, round_up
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
"""With threads, reusing a smaller buffer is not worth the barriers that it may bring."""

SCRATCH, MAILBOXES, ALL_REDUCE = range(3)
"""The arguments of a call that follow its inputs and outputs."""


class Code(NamedTuple):
    """`run(bound, per_call, repeat)` takes two tuples of NumPy arrays, and reads their addresses.

    `bound` is the state and then the constants. `per_call` is the inputs, the outputs, a block
    of `scratch_bytes` and the workers' mailboxes; then, if there are all-reduces, an array that
    holds the address of a callback `all_reduce(number, address)`.
    """

    source: str
    scratch_bytes: int
    threaded: bool
    cycles: float
    all_reduces: list[AllReduce]


def generate(plan: Plan, target: Target, threads: int) -> Code:
    _refuse_float16_arithmetic(plan)
    forms, cycles = _choose_forms(plan, target, threads)
    parts = max((parts_of(form.cuts) for form in forms.values()), default=1)
    module = Module(fast_masked_stores=target.has_avx512)
    module.parts["nnx_share"] = "declare void @nnx_share(ptr, ptr, ptr, i64)"
    for kernel, i in plan.kernels.items():
        form = forms[kernel]
        with module.function(f"kernel{i}", *["pointer"] * (len(kernel.dtypes) + 1), "int64") as fn:
            *args, packing, part = fn.params
            if isinstance(form, PlainLoops):
                form.write(fn, args, part)
            else:
                write_product(form, fn, args, packing, part)

    # Scratch holds the plan's buffers, and then each thread's room for packing a product.
    largest = max((form.scratch_bytes for form in forms.values()), default=0)
    packing_bytes = round_up(largest, CACHE_LINE)
    threaded = parts > 1
    layout = pack(plan.actions, plan.given, CACHE_LINE, SMALLEST_REUSED if threaded else 0)
    all_reduces = [action for action, _ in flatten(plan.actions) if isinstance(action, AllReduce)]
    driver = _Driver(plan, forms, layout, packing_bytes, all_reduces)
    with module.function("run", "pointer", "pointer", "int64") as fn:
        bound, per_call, repeat = fn.params
        caller = _Caller(fn, bound, per_call)
        fn.loop(0, repeat, 1, lambda _: driver.write_phases(caller, plan.actions))
    return Code(str(module), layout.nbytes + parts * packing_bytes, threaded, cycles, all_reduces)


def _refuse_float16_arithmetic(plan: Plan) -> None:
    for kernel in plan.kernels:
        ops = [value.op for value in kernel.values if value.dtype == "float16"]
        if kernel.scattered is not None and kernel.dtypes[kernel.stores[0].access.arg] == "float16":
            ops.append("add")
        arithmetic = [op for op in ops if op not in ("load", "constant", "where")]
        if arithmetic:
            raise BackendError(
                f"the CPU does not compute {arithmetic[0]} in float16; "
                "convert to float32 with xp.astype first"
            )


def _choose_forms(plan: Plan, target: Target, threads: int) -> tuple[dict[Kernel, Form], float]:
    """How each kernel is to run, and a rough time for a step on one core."""

    def form(kernel: Kernel, cuts: Cuts) -> Form:
        return plan_tiles(kernel, target, cuts) or plan_loops(kernel, target, cuts)

    serial = {kernel: form(kernel, {}) for kernel in plan.kernels}
    calls = ((action, times) for action, times in flatten(plan.actions) if isinstance(action, Call))
    cycles = sum(serial[call.kernel].work.cycles * times for call, times in calls)
    chosen = choose_cuts(plan, {kernel: serial[kernel].work for kernel in serial}, cycles, threads)
    threaded = {kernel: form(kernel, cuts) for kernel, cuts in chosen.items() if cuts}
    return serial | threaded, cycles


class _Caller(NamedTuple):
    """Where calls are being written: in `run`, or in a phase for thread `part`."""

    fn: Function
    bound: Reg
    per_call: Reg
    counters: tuple[Int, ...] = ()
    part: Reg | None = None


@dataclass(frozen=True)
class _Driver:
    """Writes `run`: the calls of the kernels, and the loops and phases around them."""

    plan: Plan
    forms: dict[Kernel, Form]
    layout: Layout
    packing_bytes: int
    all_reduces: list[AllReduce]

    def write_phases(self, caller: _Caller, actions: Sequence[Action]) -> None:
        """Write `actions` for the calling thread, which hands out the shares of each phase."""
        if not any(form.cuts for form in self.forms.values()):
            return self._write_in_order(caller, actions)
        for phase in phases(actions, self.forms, self.layout.offsets):
            if phase.parts == 1:
                self._write_in_order(caller, phase.actions)
            else:
                self._write_parallel(caller, phase)

    def _write_parallel(self, caller: _Caller, phase: Phase) -> None:
        """A phase's function finds its arrays, and the counters of loops around it, in a frame."""
        outer, depth = caller.fn, len(caller.counters)
        name = f"phase{len(outer.module.parts)}"
        with outer.module.function(name, "pointer", "int64") as fn:
            frame, part = fn.params
            dtypes = ["pointer", "pointer", *["int64"] * depth]
            words = [load(fn.at(frame, "int64", i), dtype) for i, dtype in enumerate(dtypes)]
            bound, per_call, *counters = words
            worker = _Caller(fn, bound, per_call, tuple(counters), part)
            self._write_in_order(worker, phase.actions, phase.parts)
        key = "frame", caller.counters
        if key not in outer.known:  # each store makes the workers fetch the frame again
            outer.known[key] = outer.stack(2 * CACHE_LINE + 8 * depth)
            for i, word in enumerate([caller.bound, caller.per_call, *caller.counters]):
                store(outer.at(outer.known[key], "int64", i), outer.constant(word, "int64"))
        function = Reg(outer, f"@{name}", "pointer")
        mailboxes = self._runtime_argument(caller, MAILBOXES)
        outer.call("@nnx_share", mailboxes, function, outer.known[key], phase.parts)

    def _write_in_order(self, caller: _Caller, actions: Sequence[Action], parts: int = 1) -> None:
        fn, part = caller.fn, caller.part or 0
        for action in actions:
            if isinstance(action, Loop):
                body = functools.partial(self._write_loop_body, caller, action, parts)
                fn.loop(0, action.length, 1, body)
                continue
            args = [self._pointer(caller, ref) for ref in action.refs]
            if isinstance(action, AllReduce):
                all_reduce = load(self._runtime_argument(caller, ALL_REDUCE), "pointer")
                fn.call(all_reduce.name, self.all_reduces.index(action), *args)
                continue
            start = self._runtime_argument(caller, SCRATCH)
            packing = fn.at(start, "uint8", self.layout.nbytes, part * self.packing_bytes)
            name = f"@kernel{self.plan.kernels[action.kernel]}"
            kernel_parts = parts_of(self.forms[action.kernel].cuts)
            if caller.part and kernel_parts < parts:  # some of the phase's threads skip it
                with fn.when(caller.part < kernel_parts):
                    fn.call(name, *args, packing, part)
            else:
                fn.call(name, *args, packing, part)

    def _write_loop_body(self, caller: _Caller, loop: Loop, parts: int, counter: Int) -> None:
        inside = caller._replace(counters=(*caller.counters, counter))
        if caller.part:
            self._write_in_order(inside, loop.body, parts)
        else:
            self.write_phases(inside, loop.body)

    def _runtime_argument(self, caller: _Caller, i: int) -> Reg:
        return _data(caller.per_call, len(self.plan.inputs + self.plan.outputs) + i)

    @cached_property
    def _positions(self) -> dict[Buffer, tuple[bool, int]]:
        """For each buffer that is not scratch, whether it is bound, and its index in that tuple."""
        plan = self.plan
        bound = {buffer: (True, i) for i, buffer in enumerate((*plan.state, *plan.constants))}
        return bound | {buffer: (False, i) for i, buffer in enumerate(plan.inputs + plan.outputs)}

    def _pointer(self, caller: _Caller, ref: Ref) -> Reg:
        fn, buffer = caller.fn, ref.buffer
        if buffer in self._positions:
            is_bound, i = self._positions[buffer]
            start = _data(caller.bound if is_bound else caller.per_call, i)
        else:
            scratch = self._runtime_argument(caller, SCRATCH)
            start = fn.at(scratch, "uint8", self.layout.offsets[buffer])
        counters = [caller.counters[depth] for depth, _ in ref.moves]
        return fn.at(start, buffer.dtype, fn.dot(counters, [s for _, s in ref.moves]), ref.offset)


def _data(arrays: Reg, i: int) -> Reg:
    """The address of the elements of `arrays[i]`. It is the first field of a NumPy array."""
    fn = arrays.fn
    if (arrays, i) not in fn.known:
        item = fn.at(arrays, "uint8", tuple.__basicsize__ + i * ITEM_BYTES["pointer"])
        field = fn.at(load(item, "pointer"), "uint8", object.__basicsize__)
        fn.known[arrays, i] = load(field, "pointer")
    return fn.known[arrays, i]
