"""Traced gathers and scatters. Generated code trusts its indices, so they are made safe here.

An index that is out of range gives NaN, or an IndexError for a dtype that has none. The check
costs nothing where `nnx.compiler.bounds` proves that it would pass, as it does after `xp.clip`,
`%` or an `xp.where` on the range, and for a table of `ANY_ROWS`.
"""

import math
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from nnx.arrays import ANY_ROWS
from nnx.compiler import build
from nnx.compiler.bounds import bounds
from nnx.compiler.graph import node
from nnx.compiler.namespace.creation import arange, asarray
from nnx.compiler.namespace.manipulation import reshape
from nnx.compiler.traced import Traced, as_node, namespace
from nnx.kernels.primitives import nan_or_raise, resolve_indices


def _resolve(indices: Any, length: int) -> tuple[Traced, Traced | None]:
    """Int64 indices that are in range, and whether each given one was. None if all must be."""
    indices = asarray(indices)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    if length == ANY_ROWS:
        return asarray(indices, dtype="int64"), None
    known = bounds(indices.node)
    if known.within(0, length - 1):
        return asarray(indices, dtype="int64"), None
    safe, valid = resolve_indices(namespace(), indices, length)
    return asarray(safe, dtype="int64"), None if known.within(-length, length - 1) else valid


def _checked(values: Traced, valid: Traced | None, later_axes: int = 0) -> Traced:
    """`values`, in which `later_axes` follow the axes of the indices."""
    if valid is None or values.size == 0:
        return values
    return nan_or_raise(namespace(), values, reshape(valid, valid.shape + (1,) * later_axes))


def _gather(x: Traced, safe: Traced, axis: int) -> Traced:
    shape = (*x.shape[:axis], *safe.shape, *x.shape[axis + 1 :])
    if 0 in shape:
        return Traced(build.full(0, shape, x.node.dtype))
    if x.shape[axis] == 0:
        raise IndexError("cannot take from an empty axis")
    return Traced(node("take", (x.node, safe.node), shape, x.node.dtype, axis))


def take(x: Traced, indices: Traced, /, *, axis: int | None = None) -> Traced:
    if axis is None:
        return take(reshape(x, (-1,)), indices, axis=0)
    axis = normalize_axis_index(axis, x.ndim)
    safe, valid = _resolve(indices, x.shape[axis])
    return _checked(_gather(asarray(x), safe, axis), valid, x.ndim - 1 - axis)


def take_along_axis(x: Traced, indices: Traced, /, *, axis: int = -1) -> Traced:
    axis = normalize_axis_index(axis, x.ndim)
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis: indices {indices.shape} do not fit shape {x.shape}")
    safe, valid = _resolve(indices, x.shape[axis])
    flat = asarray(0)
    for a, length in enumerate(x.shape):
        position = safe if a == axis else reshape(arange(length), (-1,) + (1,) * (x.ndim - a - 1))
        flat = flat + position * math.prod(x.shape[a + 1 :])
    return _checked(_gather(reshape(x, (-1,)), flat, 0), valid)


def take_at(x: Traced, indices: Sequence[Any]) -> Traced:
    """`x[i, j, ...]`, where integers or arrays of them index the leading axes."""
    leading, rest = x.shape[: len(indices)], x.shape[len(indices) :]
    row, all_valid = asarray(0), None
    for index, length in zip(indices, leading, strict=True):
        safe, valid = _resolve(index, length)
        row = row * length + safe
        if valid is not None:
            all_valid = valid if all_valid is None else all_valid & valid
    rows = reshape(x, (math.prod(leading), *rest))
    return _checked(_gather(rows, row, 0), all_valid, len(rest))


def nnx_scatter_add(indices: Traced, values: Traced, length: int) -> Traced:
    if values.ndim != 2 or indices.shape != values.shape[:1]:
        raise ValueError(f"scatter_add: indices {indices.shape} do not fit values {values.shape}")
    shape, dtype = (int(length), values.shape[1]), values.dtype.name
    if values.size == 0 or length == 0:
        return Traced(build.full(0, shape, dtype))
    safe, valid = _resolve(indices, shape[0])
    operands = safe.node, as_node(_checked(values, valid, later_axes=1))
    return Traced(node("scatter_add", operands, shape, dtype))


def nnx_guard(x: Traced, in_range: Traced) -> Traced:
    return Traced(node("guard", (x.node, in_range.node), x.shape, x.node.dtype))
