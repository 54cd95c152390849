"""Vectors for symbols and for positions."""

import math
from typing import Any

from nnx.arrays import Array, Namespace
from nnx.kernels.primitives import scatter_add, take_in_range
from nnx.kernels.sums import as_rows


def embed(xp: Namespace, table: Array, ids: Array) -> Array:
    """table (length, width), ids (...) -> y (..., width).

    An id that names no row gives NaN on every backend. Unlike an index, it may not be negative.
    """
    rows, known = _rows(xp, ids, table.shape[0])
    y = xp.where(known[:, None], take_in_range(xp, table, rows, axis=0), math.nan)
    return xp.reshape(y, (*ids.shape, table.shape[1]))


def embed_backward(xp: Namespace, table: Array, ids: Array, dy: Array) -> Array:
    """dy (..., width) -> dtable. An id that occurs several times gets the sum of its gradients."""
    rows, _ = _rows(xp, ids, table.shape[0])
    return scatter_add(xp, rows, as_rows(xp, dy), table.shape[0])


def sinusoids(xp: Namespace, positions: Array, width: int, dtype: Any) -> Array:
    """positions (...) -> (..., width). Columns 2i, 2i + 1 are sin, cos of p / 10000^(2i/width)."""
    columns = xp.arange(width, dtype=xp.int32, device=positions.device)
    odd = columns & 1
    rates = xp.exp(xp.astype(columns - odd, dtype) * (-math.log(10_000) / width))
    angles = xp.astype(positions, dtype)[..., None] * rates
    return xp.sin(angles + xp.astype(odd, dtype) * (math.pi / 2))  # cos(a) is sin(a + π / 2)


def widen(xp: Namespace, ids: Array) -> Array:
    """`ids` in a dtype that holds any table's length. Beside uint8, 256 raises or wraps to 0."""
    if ids.dtype == xp.bool or (
        xp.isdtype(ids.dtype, "integral") and xp.iinfo(ids.dtype).bits < 32
    ):
        return xp.astype(ids, xp.int32)
    return ids


def _rows(xp: Namespace, ids: Array, length: int) -> tuple[Array, Array]:
    """The ids as flat indices that are safe to use, and which of them were valid."""
    ids = xp.reshape(widen(xp, ids), (math.prod(ids.shape),))
    known = (ids >= 0) & (ids < length)
    if xp.isdtype(ids.dtype, "real floating"):
        known = known & (ids == xp.floor(ids))
        ids = xp.astype(xp.where(known, ids, -1), xp.int32)
        known = (ids >= 0) & (ids < length)  # of integers, from which the compiler proves the range
    return xp.astype(xp.where(known, ids, 0), xp.int32), known
