"""Drawing a class from logits, with no sort and no running sum."""

import math

from nnx.arrays import Array, Namespace
from nnx.kernels import random
from nnx.kernels.primitives import Several, scan


def keep_top(xp: Namespace, logits: Array, k: int) -> Array:
    """logits (rows, classes), with -inf in place of those below their row's k-th largest."""

    def lower(carry: Several, _: Several) -> tuple[Several, Several]:
        (threshold,) = carry
        kept = xp.sum(
            xp.astype(logits >= threshold, xp.int32), axis=1, keepdims=True, dtype=xp.int32
        )
        below = xp.max(xp.where(logits < threshold, logits, -math.inf), axis=1, keepdims=True)
        return (xp.where(kept < k, below, threshold),), ()

    top = xp.max(logits, axis=1, keepdims=True)
    (threshold,), _ = scan(xp, lower, (top,), (xp.arange(k, dtype=xp.int32, device=logits.device),))
    return xp.where(logits < threshold, -math.inf, logits)


def add_gumbel_noise(xp: Namespace, logits: Array, temperature: Array, key: Array) -> Array:
    """Scores whose largest is each class with the chance softmax(logits / temperature)."""
    u = random.uniform(xp, key, logits.shape, logits.dtype)
    return logits - temperature * xp.log(-xp.log(xp.where(u == 0, 2.0**-25, u)))


def choose(xp: Namespace, scores: Array) -> Array:
    """The place of each row's largest score, as int32; -1 if that score is not finite."""
    best = xp.astype(xp.argmax(scores, axis=1), xp.int32)
    return xp.where(xp.isfinite(xp.max(scores, axis=1)), best, -1)
