"""Traced creation and dtype functions. `device` and `copy` mean nothing in a pure graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nnx.arrays import Shape
from nnx.compiler import build
from nnx.compiler.graph import check_size, node
from nnx.compiler.traced import Traced, as_node, common_dtype

result_type = common_dtype


def asarray(x: Any, /, *, dtype: Any = None, device: Any = None, copy: Any = None) -> Traced:
    return Traced(as_node(x, dtype))


def astype(x: Traced, dtype: Any, /, *, copy: Any = None, device: Any = None) -> Traced:
    return asarray(x, dtype=dtype)


def full(shape: int | Shape, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    check_size(tuple(shape) if isinstance(shape, Iterable) else (shape,))  # before NumPy fails
    return Traced(build.broadcast(as_node(fill_value, dtype), np.broadcast_shapes(shape)))


def zeros(shape: int | Shape, *, dtype: Any = None, device: Any = None) -> Traced:
    return full(shape, 0.0, dtype=dtype)


def ones(shape: int | Shape, *, dtype: Any = None, device: Any = None) -> Traced:
    return full(shape, 1.0, dtype=dtype)


def full_like(x: Traced, /, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Traced:
    return full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)


def zeros_like(x: Traced, /, *, dtype: Any = None, device: Any = None) -> Traced:
    return full_like(x, 0, dtype=dtype)


def ones_like(x: Traced, /, *, dtype: Any = None, device: Any = None) -> Traced:
    return full_like(x, 1, dtype=dtype)


empty, empty_like = zeros, zeros_like


def arange(
    start: Any, /, stop: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Traced:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all(isinstance(n, int) for n in (start, stop, step)):
        return asarray(np.arange(start, stop, step, dtype=dtype))
    count = len(range(start, stop, step))
    if count <= 1:
        return full(count, start, dtype=dtype)
    positions = Traced(node("arange", (), (count,), "int32" if count < 2**31 else "int64"))
    return asarray(positions, dtype="int64" if dtype is None else dtype) * step + start


def linspace(
    start: float, stop: float, /, num: int, *, device: Any = None, **options: Any
) -> Traced:
    return asarray(np.linspace(start, stop, num, **options))


def eye(
    rows: int, columns: int | None = None, /, *, k: int = 0, dtype: Any = None, device: Any = None
) -> Traced:
    diagonal = arange(rows)[:, None] + k == arange(rows if columns is None else columns)
    return asarray(diagonal, dtype="float64" if dtype is None else dtype)


def can_cast(x: Any, to: Any, /) -> bool:
    return np.can_cast(common_dtype(x), to)


def finfo(x: Any, /) -> np.finfo:
    return np.finfo(common_dtype(x))


def iinfo(x: Any, /) -> np.iinfo:
    return np.iinfo(common_dtype(x))
