"""The area under the ROC curve, from histograms of the logits, which add up across batches.

Only a positive and a negative item in one bin are misjudged: they count as a tie. So the error is
at most half the share of such pairs, and far less where they fall in either order.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnx.arrays import Array, Namespace
from nnx.kernels.losses import one_hot
from nnx.kernels.primitives import scatter_add

BINS = 8192

LARGEST, KNEE = 200.0, 0.25
"""The bins reach to ±LARGEST. The width of the one at z is in proportion to |z| + KNEE."""


def histograms(xp: Namespace, logits: Array, positive: Array, weights: Array) -> list[Array]:
    """The weight of the positive items in each bin, and of the negative ones, output by output.

    All arguments are (items, outputs). A logit that is NaN makes its histograms NaN.
    """
    outputs, unknown = logits.shape[1], xp.isnan(logits)
    weights = xp.where(unknown & (weights > 0), math.nan, weights)
    logits = xp.where(unknown, 0.0, logits)
    place = xp.sign(logits) * xp.log1p(xp.abs(logits) / KNEE) / math.log1p(LARGEST / KNEE)
    bins = xp.astype(xp.clip((place + 1) * (BINS / 2), 0.0, BINS - 1.0), xp.int32)
    bins = bins + BINS * xp.arange(outputs, dtype=xp.int32, device=logits.device)
    by_class = xp.stack(
        [xp.where(positive, weights, 0.0), xp.where(positive, 0.0, weights)], axis=2
    )
    sums = scatter_add(xp, xp.reshape(bins, (-1,)), xp.reshape(by_class, (-1, 2)), BINS * outputs)
    return [sums[:, 0], sums[:, 1]]


def area(totals: Sequence[Sequence[float]]) -> float:
    """The mean area of the outputs that have both kinds of item. NaN if none has."""
    positives, negatives = np.reshape(totals, (2, -1, BINS))
    beaten = np.cumsum(negatives, axis=1) - negatives / 2
    pairs = positives.sum(axis=1) * negatives.sum(axis=1)
    areas = (positives * beaten).sum(axis=1)[pairs != 0] / pairs[pairs != 0]
    return float(areas.mean()) if areas.size else math.nan


def against_the_rest(xp: Namespace, logits: Array) -> Array:
    """logits (..., classes) -> log(p / (1 - p)) of their softmax, even where p rounds to 1."""
    logits = xp.clip(logits, -1e30, 1e30)  # a class may be ruled out by -inf
    is_top = one_hot(xp, xp.argmax(logits, axis=-1), logits.shape[-1])
    top, others = xp.max(logits, axis=-1, keepdims=True), xp.where(is_top, -math.inf, logits)
    second = xp.max(others, axis=-1, keepdims=True)
    log_others = second + xp.log(xp.sum(xp.exp(others - second), axis=-1, keepdims=True))
    log_rest = top + xp.log1p(xp.exp(log_others - top) - xp.exp(others - top))
    return logits - xp.where(is_top, log_others, log_rest)
