"""How much memory the current GPU has left, and what happens when it runs out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from nnx.errors import BackendError
from nnx_cupy.cublas import ALLOC_FAILED, VAGUE_FAILURES

OUT_OF_MEMORY = 2
"""The error code, which is the same in CUDA's runtime and driver APIs."""

NEARLY_FULL_BYTES = 128 << 20


def free_bytes() -> int:
    """How much more CuPy can allocate."""
    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    limit = pool.get_limit()  # 0 if there is none
    if limit:
        return min(free, limit - pool.used_bytes())
    return free


def is_full(error: Any) -> bool:
    """Whether CuPy's pool, CUDA or cuBLAS failed for lack of memory."""
    cuda = cupy.cuda
    if isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError):
        return error.status == OUT_OF_MEMORY
    if type(error).__name__ in ("CublasError", "CUBLASError"):  # ours, or CuPy's when eager
        if error.status in VAGUE_FAILURES:
            free, _ = cuda.runtime.memGetInfo()
            return free < NEARLY_FULL_BYTES
        return error.status == ALLOC_FAILED
    return isinstance(error, cuda.memory.OutOfMemoryError)


def with_room(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`. If the GPU is full, release CuPy's cached blocks and retry once.

    This is for calls in which the driver allocates, since it cannot use CuPy's memory pool.
    """
    try:
        return function(*args)
    except RuntimeError as error:
        if not is_full(error):
            raise
    cupy.get_default_memory_pool().free_all_blocks()
    return function(*args)


@contextmanager
def report_out_of_memory(number: int) -> Iterator[None]:
    """Turn the out-of-memory errors of CuPy, CUDA and cuBLAS into one `BackendError`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_full(error):
            raise
        raise BackendError(
            f"GPU {number} is full ({str(error).rstrip('.')}); use a smaller batch_size or model, "
            "or free other arrays and programs on this GPU"
        ) from None
