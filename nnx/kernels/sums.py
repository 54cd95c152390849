"""Sums over rows that stay accurate in float32 however many rows there are."""

import math

from nnx.arrays import Array, Namespace
from nnx.kernels.primitives import primitive

BLOCK = 4096
"""The most rows that are added in one run. NumPy adds rows one by one, and stalls at 2²⁴."""


def as_rows(xp: Namespace, x: Array) -> Array:
    """(..., width) -> (rows, width)."""
    return x if x.ndim == 2 else xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


def sum_rows(xp: Namespace, x: Array) -> Array:
    """The sum over every axis but the last: (..., width) -> (width,)."""
    return column_sums(xp, as_rows(xp, x))


@primitive
def column_sums(xp: Namespace, x: Array) -> Array:
    """(rows, width) -> (width,), in blocks when run eagerly."""
    rows, width = x.shape
    if rows <= BLOCK:
        return xp.sum(x, axis=0)
    # A block size that divides the rows leaves no tail, which would be one more sum.
    size = next((size for size in range(512, 127, -1) if rows % size == 0), 512)
    whole = rows - rows % size
    blocks = xp.reshape(x[:whole, :], (whole // size, size, width))
    total = column_sums(xp, xp.sum(blocks, axis=1))
    return total if whole == rows else total + xp.sum(x[whole:, :], axis=0)
