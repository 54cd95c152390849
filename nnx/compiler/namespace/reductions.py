"""Traced reductions and matrix products."""

import builtins
import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nnx.arrays import Shape
from nnx.compiler import build
from nnx.compiler.namespace.creation import arange, asarray
from nnx.compiler.namespace.elementwise import isnan, sqrt, square, where
from nnx.compiler.namespace.manipulation import concat, moveaxis, permute_dims, reshape, squeeze
from nnx.compiler.traced import Traced, as_node, common_dtype

Axis = int | Shape | None


def _axes(x: Traced, axis: Axis) -> Shape:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _count(x: Traced, axis: Axis) -> int:
    return math.prod(x.shape[a] for a in _axes(x, axis))


def _reduce(op: str, x: Traced, axis: Axis, keepdims: bool) -> Traced:
    axes = _axes(x, axis)
    if op in ("max", "min") and _count(x, axis) == 0:
        raise ValueError(f"an empty axis has no {op}")
    if op == "sum" and x.dtype.kind == "b":  # as in NumPy, True + True is True
        return any(x, axis=axis, keepdims=keepdims)
    result = Traced(build.reduce(op, as_node(x), axes))
    kept = tuple(1 if a in axes else n for a, n in enumerate(x.shape))
    return reshape(result, kept) if keepdims else result


def _widened(x: Traced, dtype: Any) -> Traced:
    """`x` in the dtype in which NumPy would sum it."""
    return asarray(x, dtype=np.zeros(0, x.dtype).sum(dtype=dtype).dtype)


def sum(x: Traced, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Traced:
    return _reduce("sum", _widened(x, dtype), axis, keepdims)


def prod(x: Traced, /, *, axis: Axis = None, dtype: Any = None, keepdims: bool = False) -> Traced:
    return _reduce("prod", _widened(x, dtype), axis, keepdims)


def max(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    return _reduce("max", x, axis, keepdims)


def min(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    return _reduce("min", x, axis, keepdims)


def count_nonzero(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    return sum(asarray(x, dtype=bool), axis=axis, keepdims=keepdims)


def any(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    return count_nonzero(x, axis=axis, keepdims=keepdims) > 0


def all(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    return ~any(~asarray(x, dtype=bool), axis=axis, keepdims=keepdims)


def mean(x: Traced, /, *, axis: Axis = None, keepdims: bool = False) -> Traced:
    dtype = "float64" if x.dtype in ("int64", "uint64") else None  # their sum could wrap around
    return sum(x, axis=axis, dtype=dtype, keepdims=keepdims) / _count(x, axis)


def var(
    x: Traced, /, *, axis: Axis = None, correction: float = 0, keepdims: bool = False
) -> Traced:
    squares = square(x - mean(x, axis=axis, keepdims=True))
    degrees_of_freedom = builtins.max(_count(x, axis) - correction, 0)
    return sum(squares, axis=axis, keepdims=keepdims) / degrees_of_freedom


def std(x: Traced, /, **options: Any) -> Traced:
    return sqrt(var(x, **options))


def _arg_extreme(extreme: str, x: Traced, axis: int | None, keepdims: bool) -> Traced:
    """Where the maximum or minimum first occurs. As in NumPy, NaN counts as both."""
    count = _count(x, axis)
    shape = tuple(n if a in _axes(x, axis) else 1 for a, n in enumerate(x.shape))
    position = reshape(arange(count, dtype="int32" if count < 2**31 else "int64"), shape)
    is_extreme = (x == _reduce(extreme, x, axis, True)) | isnan(x)
    candidates = where(is_extreme, position, count - 1)  # all in range, so `take` need not check
    return asarray(min(candidates, axis=axis, keepdims=keepdims), dtype="int64")


def argmax(x: Traced, /, *, axis: int | None = None, keepdims: bool = False) -> Traced:
    return _arg_extreme("max", x, axis, keepdims)


def argmin(x: Traced, /, *, axis: int | None = None, keepdims: bool = False) -> Traced:
    return _arg_extreme("min", x, axis, keepdims)


def _cumulative(
    op: str, x: Traced, /, *, axis: int = -1, dtype: Any = None, include_initial: bool = False
) -> Traced:
    """As masked reductions, so the work is quadratic in the length of the axis."""
    x = moveaxis(_widened(x, dtype), axis, -1)
    ends = arange(0 if include_initial else 1, x.shape[-1] + 1)
    neutral = asarray(build.identity(op, x.dtype.name), dtype=x.dtype)
    prefixes = where(arange(x.shape[-1]) < ends[:, None], x[..., None, :], neutral)
    return moveaxis(_reduce(op, prefixes, -1, False), -1, axis)


cumulative_sum, cumulative_prod = partial(_cumulative, "sum"), partial(_cumulative, "prod")


def diff(
    x: Traced, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Traced:
    pieces = [piece for piece in (prepend, x, append) if piece is not None]
    x = moveaxis(concat(pieces, axis=axis), axis, 0)
    for _ in range(n):
        x = x[1:] - x[:-1]
    return moveaxis(x, 0, axis)


def searchsorted(edges: Traced, x: Traced, /, *, side: str = "left") -> Traced:
    """By counting, so each value is compared with every edge. As in NumPy, NaN comes last."""
    edges, x = asarray(edges), asarray(x)[..., None]
    before = {"left": (edges < x) | (isnan(x) & ~isnan(edges)), "right": (edges <= x) | isnan(x)}
    return count_nonzero(before[side], axis=-1)


def vecdot(a: Traced, b: Traced, /, *, axis: int = -1) -> Traced:
    return sum(a * b, axis=axis, dtype=common_dtype(a, b))


def matmul(a: Traced, b: Traced, /) -> Traced:
    dtype = common_dtype(a, b)
    a, b = asarray(a, dtype=dtype), asarray(b, dtype=dtype)
    summed_axis = -2 if b.ndim > 1 else -1
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[summed_axis] or dtype.kind == "b":
        raise ValueError(f"matmul: cannot multiply {dtype} shapes {a.shape} and {b.shape}")
    if a.ndim == 1:
        return squeeze(a[None] @ b, axis=summed_axis)
    if b.ndim == 1:
        return squeeze(a @ b[:, None], axis=-1)
    if b.ndim == 2 and a.ndim > 2:  # one large product beats a batch of small ones
        rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
        return reshape(rows @ b, (*a.shape[:-1], b.shape[-1]))
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (build.broadcast(x.node, batch + x.shape[-2:]) for x in (a, b))
    return Traced(build.matmul(left, right))


def tensordot(a: Traced, b: Traced, /, *, axes: Any = 2) -> Traced:
    pairs: Any = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = _axes(a, pairs[0]), _axes(b, pairs[1])
    if [a.shape[axis] for axis in left] != [b.shape[axis] for axis in right]:
        raise ValueError(f"tensordot: axes {axes} do not match in shapes {a.shape} and {b.shape}")

    def as_rows(x: Traced, summed: Shape) -> tuple[Traced, Shape]:
        kept = tuple(axis for axis in range(x.ndim) if axis not in summed)
        rows = reshape(permute_dims(x, kept + summed), (_count(x, kept), _count(x, summed)))
        return rows, tuple(x.shape[axis] for axis in kept)

    (a, rows), (b, columns) = as_rows(a, left), as_rows(b, right)
    return reshape(a @ b.T, rows + columns)
