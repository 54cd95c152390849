"""The backend object: arrays on one GPU, and the programs that run there."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from nnx.arrays import DTYPES, Array, Arrays, Spec, Step
from nnx.backend import Backend, Program, Run
from nnx.compiler.graph import Graph
from nnx.compiler.guards import compile_guarded
from nnx.compiler.program import check_argument
from nnx.compiler.tracer import trace
from nnx.errors import InputError
from nnx_cupy import memory, namespace, nccl
from nnx_cupy.code import generate
from nnx_cupy.gpu import Gpu, find_gpu
from nnx_cupy.limits import LIBRARY_WORK
from nnx_cupy.program import CudaProgram

DLPACK_ON_GPU = (2, 13)  # kDLCUDA and kDLCUDAManaged
REAL_DTYPES = frozenset(map(np.dtype, DTYPES))


class CupyBackend(Backend):
    chunk_values = 1 << 24
    library_work = LIBRARY_WORK
    fuses_rows = True
    """Whether chains of kernels over the same rows become one launch. Set it before compiling."""

    def __init__(self, number: int | None, precision: str) -> None:
        name = "cupy" if number is None else f"cupy:{number}"
        super().__init__(namespace, cupy.cuda.Device(number), name)
        self.precision = precision

    @property
    def gpu(self) -> Gpu:
        # Lazy, so that a rank creates no CUDA context before `for_rank` has chosen its GPU.
        return find_gpu(self.device.id)

    @property
    def table_bytes(self) -> int:  # type: ignore[override]
        with self.active():
            return memory.free_bytes() // 2

    def active(self) -> AbstractContextManager[Any]:
        return self.gpu.active()

    def owns(self, values: Any) -> bool:
        if isinstance(values, cupy.ndarray):  # whose `__dlpack_device__` would ask the driver
            return True
        if hasattr(values, "__dlpack_device__"):
            device_type, _ = values.__dlpack_device__()
            return device_type in DLPACK_ON_GPU
        return _is_cupy_sparse(values)  # so that `asarray` gets to refuse it

    def asarray(self, values: Array) -> Array:
        if not self.owns(values):
            return self.variable(values)
        if _is_cupy_sparse(values):
            raise InputError(
                f"a sparse {type(values).__name__} on the GPU is not supported; pass x.get(), a "
                "SciPy matrix that stays sparse on the host, or the dense x.toarray()"
            )
        array = values if isinstance(values, cupy.ndarray) else self._from_dlpack(values)
        if array.device.id != self.device.id:
            raise InputError(
                f"an array is on GPU {array.device.id}, but the model is on GPU "
                f"{self.device.id}; move the array, or use backend='cupy:{array.device.id}'"
            )
        if array.dtype not in REAL_DTYPES:
            raise InputError(
                f"an array on the GPU is {array.dtype}, but nnx takes booleans, integers, "
                "float16, float32 and float64; convert it to float32"
            )
        if array.flags.c_contiguous:
            return array
        with self.active():
            return cupy.asarray(array, order="C")

    def _from_dlpack(self, tensor: Any) -> Array:
        """A view of another library's tensor. DLPack makes our stream wait for its producer."""
        with self.active():
            try:
                array = cupy.from_dlpack(tensor)
            except (BufferError, NotImplementedError, TypeError) as error:
                raise InputError(
                    f"a {type(tensor).__name__} on the GPU cannot be read ({error}); pass a dense "
                    "float32 or integer tensor that needs no gradient"
                ) from None
        self.gpu.wait_before_freeing(array)
        return array

    def variable(self, values: Array) -> Array:
        values = self._contiguous(values)
        with self.active():
            array = cupy.empty(values.shape, values.dtype)
        self._write(array, values)
        return array

    def assign(self, arrays: Arrays, name: str, values: Array) -> None:
        values = self._contiguous(values)
        check_argument(name, values, self.spec(arrays[name]))
        self._write(arrays[name], values)

    def _contiguous(self, values: Array) -> Array:
        """`values` in C order and native byte order, on the host if that is where they are."""
        if self.owns(values):
            return self.asarray(values)
        values = np.asarray(values)
        return np.asarray(values, values.dtype.newbyteorder("="), order="C")

    def _write(self, target: Array, values: Array) -> None:
        with self.active() as stream:
            if isinstance(values, np.ndarray):
                self.gpu.upload(target, values, stream)
            else:
                cupy.copyto(target, values)

    def to_numpy(self, array: Array) -> np.ndarray:
        with self.active():
            return self.asarray(array).get() if self.owns(array) else np.array(array)

    def spec(self, array: Array) -> Spec:
        return Spec(array.shape, array.dtype.name)

    def synchronize(self) -> None:
        with self.active() as stream:
            stream.synchronize()

    def describe(self) -> str:
        runtime = cupy.cuda.runtime
        card = runtime.getDeviceProperties(self.device.id)
        driver = runtime.driverGetVersion()
        return (
            f"GPU {self.device.id} of {runtime.getDeviceCount()}: {card['name'].decode()}, "
            f"sm_{card['major']}{card['minor']}, {card['totalGlobalMem'] / 2**30:.0f} GiB; "
            f"CuPy {cupy.__version__}, driver for CUDA {driver // 1000}.{driver % 1000 // 10}"
        )

    def for_rank(self, local_rank: int, local_size: int) -> Backend:
        # A launcher may show each rank only its own GPU.
        number = local_rank % cupy.cuda.runtime.getDeviceCount()
        backend = CupyBackend(number, self.precision) if self.name == "cupy" else self
        # Stay on this device: each switch back to GPU 0 would create a CUDA context there.
        with memory.report_out_of_memory(backend.device.id):
            backend.device.use()
        return backend

    def process_group(self, comm: Any) -> Callable[[Array], None]:
        with self.active():
            return nccl.connect(comm)

    def eager(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        return _OnDevice(self, super().eager(step, state, inputs))

    def compile(self, step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Program:
        def program(graph: Graph) -> Program:
            code = generate(graph, self.library_work, self.fuses_rows)
            return CudaProgram(self, self.gpu, self.precision, code, dict(state), dict(inputs))

        return compile_guarded(self, trace(step, state, inputs), program)


def _is_cupy_sparse(values: Any) -> bool:
    """Told by the class's module, because importing cupyx is slow."""
    return type(values).__module__.startswith("cupyx.scipy.sparse")


@dataclass(frozen=True)
class _OnDevice:
    """An eager program that runs with its GPU current, since CuPy ignores `device=`."""

    backend: CupyBackend
    program: Program

    def bind(self, state: Arrays, fixed: Arrays) -> Run:
        run = self.program.bind(state, fixed)

        def on_device(*inputs: Array, repeat: int = 1) -> tuple[Array, ...]:
            inputs = tuple(map(self.backend.asarray, inputs))  # held until the work is queued
            with self.backend.active():
                return run(*inputs, repeat=repeat)

        return on_device

    def explain(self) -> str:
        return self.program.explain()
