"""Host arrays that start on a cache line, so that no vector straddles two, and their sizes."""

import math

import numpy as np
from numpy.typing import DTypeLike

from nnx.arrays import Shape

CACHE_LINE = 64


def aligned_empty(shape: Shape, dtype: DTypeLike, alignment: int = CACHE_LINE) -> np.ndarray:
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + alignment, np.uint8)
    address = memory.ctypes.data
    start = round_up(address, alignment) - address
    return np.ndarray(shape, dtype, memory, start)


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def floor_power_of_two(n: int) -> int:
    """The largest power of two that is at most `n`."""
    return 1 << (n.bit_length() - 1)
