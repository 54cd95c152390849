"""Scaled dot-product attention: each query takes a softmax-weighted mean of the values."""

import math
from typing import Any, NamedTuple

from nnx.arrays import Array, Namespace


class Weights(NamedTuple):
    """The softmax as `exps * scale`. Scaling the outputs instead saves a pass over `exps`."""

    exps: Array
    """(..., queries, keys)."""
    scale: Array
    """(..., queries, 1)."""


def attention(
    xp: Namespace, q: Array, k: Array, v: Array, allowed: Array | None
) -> tuple[Array, Weights]:
    """q (..., queries, width), k and v (..., keys, width), allowed (..., queries, keys).

    Returns y (..., queries, width) and the weights. A query that is allowed no key gets zeros for
    both, where a plain softmax would give NaN.
    """
    scores = (q @ k.mT) * (1 / math.sqrt(q.shape[-1]))
    if allowed is not None:
        scores = xp.where(allowed, scores, -math.inf)
    top = xp.max(scores, axis=-1, keepdims=True)
    exps = xp.exp(scores - xp.where(top == -math.inf, 0.0, top))
    total = xp.sum(exps, axis=-1, keepdims=True)
    scale = 1 / xp.where(total == 0, 1.0, total)
    return (exps @ v) * scale, Weights(exps, scale)


def attention_backward(
    xp: Namespace, q: Array, k: Array, v: Array, weights: Weights, y: Array, dy: Array
) -> tuple[Array, Array, Array]:
    """dy (..., queries, width) -> dq, dk, dv."""
    exps, dy = weights.exps, dy * weights.scale
    # Softmax's backward pass takes off sum(weights * dweights), which is the shorter sum(y * dy).
    centred = dy @ v.mT - xp.sum(y * dy, axis=-1, keepdims=True)
    dproducts = exps * centred * (1 / math.sqrt(q.shape[-1]))
    return dproducts @ k, dproducts.mT @ q, exps.mT @ dy


def rotary_waves(
    xp: Namespace, positions: Array, width: int, base: float, dtype: Any
) -> tuple[Array, Array]:
    """positions (...) -> cos and sin of `position / base ** (2i / width)`, (..., width / 2)."""
    rates = [base ** (-column / width) for column in range(0, width, 2)]
    angles = xp.astype(positions, dtype)[..., None] * xp.asarray(
        rates, dtype=dtype, device=positions.device
    )
    return xp.cos(angles), xp.sin(angles)


def rotate(xp: Namespace, x: Array, cos: Array, sin: Array) -> Array:
    """Turn each pair of columns i and i + width / 2 of x (..., width) by its angle.

    The backward pass turns them back, with `-sin`.
    """
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return xp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def split_heads(xp: Namespace, x: Array, heads: int) -> Array:
    """(rows, time, heads × width) -> (rows, heads, time, width)."""
    rows, time, width = x.shape
    return xp.permute_dims(xp.reshape(x, (rows, time, heads, width // heads)), (0, 2, 1, 3))


def merge_heads(xp: Namespace, x: Array) -> Array:
    """The inverse of `split_heads`, and so its backward pass."""
    rows, heads, time, width = x.shape
    return xp.reshape(xp.permute_dims(x, (0, 2, 1, 3)), (rows, time, heads * width))
