"""A step as machine code, and the Python side of calling it."""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import ANY_ROWS, Arrays, Spec
from nnx.backend import Run
from nnx.compiler.graph import Graph
from nnx.compiler.lower import lower
from nnx.compiler.plan import AllReduce, Plan
from nnx.compiler.program import CACHED_PROGRAMS, check_argument, check_arguments, describe
from nnx.compiler.scratch import Scratch
from nnx_numpy import scratch, threads
from nnx_numpy.calls import native_call
from nnx_numpy.codegen import Code, generate
from nnx_numpy.dispatch import ThreadDispatcher
from nnx_numpy.jit import MachineCode, compile_ir
from nnx_numpy.locality import BLOCKING, with_partial_sums
from nnx_numpy.target import Target

RUN = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.py_object, ctypes.c_int64)
ALL_REDUCE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)


class Compiled(NamedTuple):
    graph: Graph
    plan: Plan
    code: Code
    threads: int
    run: Callable[[tuple[np.ndarray, ...], tuple[np.ndarray, ...], int], None]
    machine_code: MachineCode
    """Keeps `run` valid."""


@functools.lru_cache(CACHED_PROGRAMS)
def compile_graph(graph: Graph, target: Target, thread_count: int) -> Compiled:
    plan = lower(with_partial_sums(BLOCKING.apply(graph)))
    code = generate(plan, target, thread_count)
    if code.threaded:
        threads.link()
    machine_code = compile_ir(code.source, target, ["run"])
    run = RUN(machine_code.addresses["run"])
    return Compiled(graph, plan, code, thread_count, run, machine_code)


@dataclass(frozen=True)
class NativeProgram:
    compiled: Compiled
    state: Mapping[str, Spec]
    inputs: Mapping[str, Spec]

    def bind(self, state: Arrays, fixed: Arrays) -> Run:
        check_arguments(state, self.state)
        check_arguments(fixed, self.inputs)
        compiled = self.compiled
        plan, code, native = compiled.plan, compiled.code, compiled.run
        if code.all_reduces:
            native = functools.partial(_run_with_all_reduces, native, code.all_reduces)
        bound = (*(state[name] for name in self.state), *plan.constants.values())
        slots: list[Any] = [fixed.get(name) for name in self.inputs]
        unfixed = []
        for i, (name, spec) in enumerate(self.inputs.items()):
            if name not in fixed:
                fixed_axes = slice(1 if spec.shape[:1] == (ANY_ROWS,) else 0, None)
                shape = tuple(spec.shape)[fixed_axes]
                unfixed.append((i, name, np.dtype(spec.dtype), len(spec.shape), fixed_axes, shape))
        output_types = [(buffer.shape, np.dtype(buffer.dtype)) for buffer in plan.outputs]
        scratch_memory = Scratch(scratch.POOL, code.scratch_bytes)
        dispatch = ThreadDispatcher(native, compiled.threads, code.cycles)

        def run(*inputs: np.ndarray, repeat: int = 1) -> tuple[np.ndarray, ...]:
            # By referring to `self`, this function keeps the machine code alive.
            given = slots.copy()
            for (i, name, dtype, ndim, fixed_axes, shape), x in zip(unfixed, inputs, strict=True):
                same_type = type(x) is np.ndarray and x.dtype is dtype and x.ndim == ndim
                if not (same_type and x.shape[fixed_axes] == shape and x.flags.c_contiguous):
                    check_argument(name, x, self.inputs[name])
                given[i] = x
            if repeat < 1:
                return ()
            outputs = [np.empty(shape, dtype) for shape, dtype in output_types]
            block = scratch_memory.borrow()
            try:
                if code.threaded:
                    dispatch(bound, (*given, *outputs, block.memory), repeat)
                else:
                    native(bound, (*given, *outputs, block.memory, threads.NO_WORKERS), repeat)
            finally:
                block.lock.release()
            return tuple(outputs)

        # Anything but a plain call of a small step goes through Python.
        has_tables = any(spec.shape[:1] == (ANY_ROWS,) for spec in self.inputs.values())
        if code.threaded or code.all_reduces or fixed or has_tables:
            return run
        block = scratch.native_block(code.scratch_bytes)
        if block is None:
            return run
        inputs = [(shape, dtype) for _, _, dtype, _, _, shape in unfixed]
        return native_call(run, native, bound, inputs, output_types, block)

    def explain(self) -> str:
        compiled = self.compiled
        return describe(compiled.graph, compiled.plan, "LLVM IR", compiled.code.source)


def _run_with_all_reduces(
    native: Callable[..., None],
    all_reduces: Sequence[AllReduce],
    bound: Any,
    per_call: Any,
    repeat: int,
) -> None:
    """Run code that calls back for each all-reduce. An error waits until the code has returned."""
    errors: list[BaseException] = []

    @ALL_REDUCE
    def all_reduce(number: int, address: int) -> None:
        try:
            group, (ref,) = all_reduces[number]
            memory = (ctypes.c_char * ref.buffer.nbytes).from_address(address)
            if not errors:
                group(np.frombuffer(memoryview(memory), ref.buffer.dtype))
        except BaseException as error:
            errors.append(error)

    native(bound, (*per_call, np.frombuffer(all_reduce, np.intp)), repeat)  # type: ignore[call-overload]
    if errors:
        raise errors[0]
