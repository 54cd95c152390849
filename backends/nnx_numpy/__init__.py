"""The CPU backend: NumPy arrays, and steps compiled to machine code through LLVM."""

from collections.abc import Mapping
from typing import Any

import llvmlite
import numpy as np

from nnx.arrays import Array, Arrays, Spec, Step
from nnx.backend import Backend, Program
from nnx.compiler.graph import Graph
from nnx.compiler.guards import compile_guarded
from nnx.compiler.program import check_argument
from nnx.compiler.tracer import trace
from nnx.errors import BackendError
from nnx_numpy import namespace
from nnx_numpy.arrays import aligned_empty
from nnx_numpy.program import NativeProgram, compile_graph
from nnx_numpy.target import current_target
from nnx_numpy.threads import available_threads

OPTIONS = "its one option is threads, and a device or precision is for backend='cupy'"


class NumpyBackend(Backend):
    on_host = True

    def __init__(self, threads: int | None = None) -> None:
        super().__init__(namespace, "cpu", "numpy")
        self.threads = threads
        """The most threads that compiled code uses. None is all the cores that are available."""

    def asarray(self, values: Array) -> np.ndarray:
        array = np.asarray(values, order="C")
        return array if array.flags.aligned else array.copy()

    def variable(self, values: Array) -> np.ndarray:
        values = np.asarray(values)
        array = aligned_empty(values.shape, values.dtype)
        array[...] = values
        return array

    def copy(self, array: Array) -> np.ndarray:
        return np.array(array, order="C")

    def assign(self, arrays: Arrays, name: str, values: Array) -> None:
        values, target = self.asarray(values), arrays[name]
        if values.shape != target.shape or values.dtype != target.dtype:  # quicker than `spec`
            check_argument(name, values, self.spec(target))
        target[...] = values

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.array(array, order="C")

    def owns(self, values: Any) -> bool:
        return False

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.dtype.name)

    def for_rank(self, local_rank: int, local_size: int) -> "NumpyBackend":
        return NumpyBackend(self.threads or available_threads(processes=local_size))

    def describe(self) -> str:
        target = current_target()
        return (
            f"{target.cpu}, {8 * target.vector_bytes}-bit vectors, "
            f"{self.threads or available_threads()} thread(s); "
            f"NumPy {np.__version__}, llvmlite {llvmlite.__version__}"
        )

    def compile(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        def program(graph: Graph) -> Program:
            compiled = compile_graph(graph, current_target(), self.threads or available_threads())
            return NativeProgram(compiled, dict(state), dict(inputs))

        return compile_guarded(self, trace(step, state, inputs), program)


def create(device: str | None, threads: int | None = None, **options: Any) -> NumpyBackend:
    if device or options:
        given = f"device {device!r}" if device else ", ".join(options)
        raise BackendError(f"backend: 'numpy' takes no {given}; {OPTIONS}")
    if threads is None:
        return NumpyBackend()
    if not isinstance(threads, int | np.integer) or not 0 < threads <= 1024:
        raise BackendError(f"threads: expected a whole number from 1 to 1024, got {threads!r}")
    return NumpyBackend(int(threads))
