"""cuBLAS through ctypes, because CuPy refuses its own cuBLAS calls while a graph is captured."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

import numpy as np

from nnx.errors import BackendError
from nnx_cupy.products import Gemm, Matrix

WORKSPACE_BYTES = 32 << 20
"""What the cuBLAS manual recommends for Hopper; earlier GPUs need less."""

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2}
COMPUTE_TYPES = {"float32": 68, "float64": 70, "tf32": 77}
DEFAULT_ALGORITHM = -1

ALLOC_FAILED = 3
VAGUE_FAILURES = (1, 13, 14)
"""NOT_INITIALIZED, EXECUTION_FAILED and INTERNAL_ERROR, which a lack of memory can also cause."""


class CublasError(BackendError):
    status: int


SIZES = [c_int] * 5  # two transpose flags, m, n, k
MATRIX = [c_void_p, c_int, c_int]  # address, type, leading dimension
MATRICES = [*MATRIX, c_longlong]  # and the stride of the batch
SCALAR = c_void_p

SIGNATURES = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [c_void_p, *SIZES, SCALAR, *MATRIX, *MATRIX, SCALAR, *MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [
        *(c_void_p, *SIZES, SCALAR, *MATRICES, *MATRICES, SCALAR, *MATRICES),
        *(c_int, c_int, c_int),  # batch count, compute type, algorithm
    ],
}


def library_path() -> str:
    from cuda import pathfinder  # which CuPy requires, and finds its own cuBLAS with

    try:
        return pathfinder.load_nvidia_dynamic_lib("cublas").abs_path
    except pathfinder.DynamicLibNotFoundError as error:
        raise BackendError(
            "backend: 'cupy' found no cuBLAS; install nnx's extra [cuda13] or [cuda12], which "
            "brings it, or a CUDA toolkit"
        ) from error


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_path())
    for name, signature in SIGNATURES.items():
        getattr(library, name).argtypes = signature
    library.cublasGetStatusString.restype = ctypes.c_char_p
    return library


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), name)(*args):
        error = CublasError(f"{name} failed: {_library().cublasGetStatusString(status).decode()}")
        error.status = status
        raise error


class Cublas:
    """A handle of our own on the current device, which lasts as long as the process.

    With a workspace to use, cuBLAS needs memory only to load each kernel, on its first use.
    """

    def __init__(self, workspace: Any) -> None:
        self._workspace, self._handle, self._stream = workspace, c_void_p(), -1
        _call("cublasCreate_v2", ctypes.byref(self._handle))

    def gemm(self, gemm: Gemm, addresses: Sequence[int], precision: str, stream: int) -> None:
        """Queue a product on `stream`. `addresses` are the arguments of its kernel."""
        if stream != self._stream:
            self._stream = -1
            _call("cublasSetStream_v2", self._handle, stream)  # which forgets the workspace
            _call("cublasSetWorkspace_v2", self._handle, self._workspace.data.ptr, WORKSPACE_BYTES)
            self._stream = stream
        batched, itemsize = gemm.batch > 1, np.dtype(gemm.dtype).itemsize

        def operand(matrix: Matrix) -> list[int]:
            address = addresses[matrix.arg] + matrix.offset * itemsize
            arguments = [address, DATA_TYPES[gemm.dtype], matrix.leading]
            return [*arguments, matrix.batch_stride] if batched else arguments

        batch_count = [gemm.batch] if batched else []
        compute = {"float16": "float32", "float32": precision, "float64": "float64"}[gemm.dtype]
        scalar = ctypes.c_double if compute == "float64" else ctypes.c_float
        one, zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
        _call(
            "cublasGemmStridedBatchedEx" if batched else "cublasGemmEx",
            *(self._handle, gemm.a.transposed, gemm.b.transposed, gemm.m, gemm.n, gemm.k),
            *(one, *operand(gemm.a), *operand(gemm.b), zero, *operand(gemm.c)),
            *(*batch_count, COMPUTE_TYPES[compute], DEFAULT_ALGORITHM),
        )
