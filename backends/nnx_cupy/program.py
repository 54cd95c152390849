"""A compiled step: its launches and source, and its runs on given arrays."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from nnx.arrays import ANY_ROWS, Array, Arrays, Spec
from nnx.backend import Backend
from nnx.compiler.plan import AllReduce, Buffer, Loop, Ref
from nnx.compiler.program import check_argument
from nnx.compiler.scratch import Block, Scratch
from nnx_cupy.code import Code
from nnx_cupy.codegen import OPTIONS
from nnx_cupy.gpu import Gpu
from nnx_cupy.launches import Product
from nnx_cupy.limits import THREADS
from nnx_cupy.memory import with_room
from nnx_cupy.replay import Replay, Work

CACHED_REPLAYS = 4


@dataclass(frozen=True)
class CudaProgram:
    backend: Backend
    gpu: Gpu
    precision: str
    code: Code
    state: Mapping[str, Spec]
    inputs: Mapping[str, Spec]

    def bind(self, state: Arrays, fixed: Arrays) -> "CudaRun":
        with self.backend.active():
            return CudaRun(self, state, fixed)

    def explain(self) -> str:
        return str(self.code)


class CudaRun:
    """Owns every array, other than state, inputs and scratch, that its graphs point to.

    A graph holds bare addresses. So each call looks up the graph for the addresses that its
    arrays have now, and small arrays are staged in buffers of our own to keep those the same.
    """

    def __init__(self, program: CudaProgram, state: Arrays, fixed: Arrays) -> None:
        self._program, self._state, self._fixed = program, state, fixed
        self._backend, self._code = backend, code = program.backend, program.code
        self._names = [name for name in program.inputs if name not in fixed]
        self._scratch = Scratch(program.gpu.scratch, code.layout.nbytes)
        # Graphs point into a block of scratch memory, so they go when it does.
        self._replays: WeakKeyDictionary[Block, dict[tuple[int, ...], Replay]] = WeakKeyDictionary()

        module = cupy.RawModule(code=code.source, options=OPTIONS)
        names = dict.fromkeys(code.entries.values())
        self._functions = {name: with_room(module.get_function, name) for name in names}
        self._own = {buffer: backend.variable(x) for buffer, x in code.plan.constants.items()}
        # A single launch works on the caller's arrays, unless it updates state. Such a step is
        # repeated, and a graph saves Python from passing all its arguments each time.
        self._captures = code.launch_count > 1 or code.graph.updates != code.graph.state
        if self._captures:
            inputs = zip(program.inputs, code.plan.inputs, strict=True)
            staged = [x for name, x in inputs if name not in fixed and x.shape[:1] != (ANY_ROWS,)]
            self._own |= {buffer: _allocate(buffer) for buffer in (*staged, *code.plan.outputs)}
        self._warmed_up = not self._captures
        program.gpu.wait_before_freeing(self)

    def __call__(self, *inputs: Array, repeat: int = 1) -> tuple[Array, ...]:
        plan = self._code.plan
        inputs = tuple(map(self._backend.asarray, inputs))  # held until the work is queued
        with self._backend.active():
            # Whatever can run out of memory comes first, while the state is untouched.
            arrays = self._arguments(dict(zip(self._names, inputs, strict=True)))
            outputs = tuple(map(_allocate, plan.outputs))
            if not self._captures:
                arrays.update(zip(plan.outputs, outputs, strict=True))
            block = self._scratch.borrow()  # this name keeps it alive, should its owner go
            block.lock.release()  # `Gpu.active` already lets only one program run at a time
            replay = self._replay(arrays, block)
            for _ in range(repeat):
                replay()
            if self._captures:
                for output, buffer in zip(outputs, plan.outputs, strict=True):
                    cupy.copyto(output, self._own[buffer])
        return outputs

    def _arguments(self, given: Arrays) -> dict[Buffer, Array]:
        """The arrays of the state and the inputs, apart from those that it copies into ours."""
        plan, program, arrays = self._code.plan, self._program, {}
        for buffer, (name, spec) in zip(plan.state, program.state.items(), strict=True):
            arrays[buffer] = self._state[name]
            check_argument(name, arrays[buffer], spec)
        for buffer, (name, spec) in zip(plan.inputs, program.inputs.items(), strict=True):
            values = self._backend.asarray(given[name] if name in given else self._fixed[name])
            check_argument(name, values, spec)
            if buffer in self._own:
                cupy.copyto(self._own[buffer], values)
            else:
                arrays[buffer] = values
        return arrays

    def _replay(self, arrays: dict[Buffer, Array], block: Block) -> Replay:
        replays = self._replays.setdefault(block, {})
        key = tuple(array.data.ptr for array in arrays.values())
        replay = replays.pop(key, None)
        if replay is None:
            scratch = {
                buffer: block.memory[start : start + buffer.nbytes].view(buffer.dtype)
                for buffer, start in self._code.layout.offsets.items()
            }
            work = list(self._work(self._code.actions, self._own | scratch | arrays, ()))
            self._warm_up(work)
            replay = Replay(work, self._program.gpu.capture if self._captures else None)
        replays[key] = replay
        if len(replays) > CACHED_REPLAYS:
            del replays[next(iter(replays))]
        return replay

    def _warm_up(self, work: Sequence[Work]) -> None:
        """Have cuBLAS load its kernels now, or memory could run out halfway through a step."""
        if not self._warmed_up:
            for piece in work:
                if piece.spare_product:
                    piece.enqueue()
            self._warmed_up = True

    def _work(
        self, actions: Sequence[Any], arrays: Mapping[Buffer, Array], passes: tuple[int, ...]
    ) -> Iterator[Work]:
        """Each launch with its addresses, loops unrolled. `passes` count the enclosing loops."""
        for action in actions:
            if isinstance(action, Loop):
                for count in range(action.length):
                    yield from self._work(action.body, arrays, (*passes, count))
            elif isinstance(action, AllReduce):
                flat = arrays[action.refs[0].buffer].reshape(-1)
                yield Work(functools.partial(action.group, flat), collective=True)
            else:
                addresses = tuple(_address(ref, arrays, passes) for ref in action.refs)
                spare = isinstance(action, Product) and self._writes_scratch(action)
                yield Work(self._launcher(action, addresses), spare_product=spare)

    def _writes_scratch(self, product: Product) -> bool:
        """Whether its result goes to a buffer that holds nothing between steps."""
        result = product.refs[product.gemm.c.arg].buffer
        return result in self._own or result in self._code.layout.offsets

    def _launcher(self, action: Any, addresses: tuple[int, ...]) -> Callable[[], None]:
        if isinstance(action, Product):
            gemm = self._program.gpu.cublas.gemm
            precision = self._program.precision
            return lambda: with_room(
                gemm, action.gemm, addresses, precision, cupy.cuda.get_current_stream().ptr
            )
        # CuPy passes a Python int as 64 bits, which the kernel takes as a pointer.
        function = self._functions[self._code.entries[action]]
        return functools.partial(function, (action.blocks,), (THREADS,), addresses)


def _allocate(buffer: Buffer) -> Array:
    return cupy.empty(buffer.shape, buffer.dtype)


def _address(ref: Ref, arrays: Mapping[Buffer, Array], passes: tuple[int, ...]) -> int:
    element = ref.offset + sum(stride * passes[depth] for depth, stride in ref.moves)
    return arrays[ref.buffer].data.ptr + element * np.dtype(ref.buffer.dtype).itemsize
