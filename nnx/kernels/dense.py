"""The affine map `y = x @ w + b` on the last axis."""

from nnx.arrays import Array, Namespace
from nnx.kernels.sums import as_rows, sum_rows


def dense(xp: Namespace, x: Array, w: Array, b: Array | None = None) -> Array:
    """x (..., inputs), w (inputs, units), b (units,) -> y (..., units)."""
    y = as_rows(xp, x) @ w  # one large product is faster than a stack of small ones
    y = y if b is None else y + b
    return y if x.ndim == 2 else xp.reshape(y, (*x.shape[:-1], w.shape[1]))


def dense_backward(xp: Namespace, x: Array, w: Array, dy: Array) -> tuple[Array, Array, Array]:
    """dy (..., units) -> dx (..., inputs), dw (inputs, units), db (units,)."""
    dy = as_rows(xp, dy)
    dx = dy @ w.T if x.ndim == 2 else xp.reshape(dy @ w.T, x.shape)
    dw = as_rows(xp, x).T @ dy
    db = sum_rows(xp, dy)
    return dx, dw, db
