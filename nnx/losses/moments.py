"""Weighted means and deviations that neither cancel nor overflow, and that merge across batches.

No sum of squares is ever kept: values are scaled to size 1 before they are squared, and parts are
merged by their roots.
"""

import math
from typing import NamedTuple

from nnx.arrays import Array, Namespace
from nnx.kernels.sums import sum_rows


class Moments(NamedTuple):
    """For each column: the total weight of its values, their mean, and their standard deviation."""

    weight: Array
    mean: Array
    deviation: Array


def moments(xp: Namespace, values: Array, weights: Array) -> Moments:
    """Of `values` (items, columns), which have `weights` of the same shape."""
    counts, weight = weights > 0, sum_rows(xp, weights)
    high = xp.max(xp.where(counts, values, -math.inf), axis=0)
    low = xp.min(xp.where(counts, values, math.inf), axis=0)
    # From here on the values lie between -1 and 0, and a constant column is exactly 0.
    origin, unit = xp.where(weight > 0, high, 0.0), _unit(xp, high - low)
    scaled = xp.where(counts, (values - origin) * (1 / unit), 0.0)
    mean = share(xp, sum_rows(xp, weights * scaled), weight)
    variance = share(xp, sum_rows(xp, weights * scaled * scaled), weight) - mean * mean
    deviation = xp.sqrt(xp.where(variance < 0, 0.0, variance))
    return Moments(weight, origin + unit * mean, unit * deviation)


def root_mean_square(xp: Namespace, values: Array, weights: Array) -> Array:
    """Of each column of `values` (items, columns)."""
    values = xp.where(weights > 0, values, 0.0)
    unit = _unit(xp, xp.max(xp.abs(values), axis=0))
    squares = sum_rows(xp, weights * xp.square(values * (1 / unit)))
    return unit * xp.sqrt(share(xp, squares, sum_rows(xp, weights)))


def _unit(xp: Namespace, size: Array) -> Array:
    """`size`, where it can be divided by, and otherwise 1."""
    return xp.where(
        xp.isfinite(size) & (size > float(xp.finfo(size.dtype).smallest_normal)), size, 1.0
    )


def merged(xp: Namespace, a: Moments, b: Moments) -> Moments:
    """The moments of two sets of values together, by Chan's formula."""
    weight, gap = a.weight + b.weight, b.mean - a.mean
    share_a, share_b = share(xp, a.weight, weight), share(xp, b.weight, weight)
    within = pooled(xp, a.weight, a.deviation, b.weight, b.deviation)
    between = xp.sqrt(share_a * share_b) * gap
    return Moments(weight, a.mean + share_b * gap, xp.hypot(within, between))


def pooled(xp: Namespace, weight_a: Array, a: Array, weight_b: Array, b: Array) -> Array:
    """The root mean square of two sets of values together, from that of each."""
    weight = weight_a + weight_b
    share_a, share_b = share(xp, weight_a, weight), share(xp, weight_b, weight)
    return xp.hypot(xp.sqrt(share_a) * a, xp.sqrt(share_b) * b)


def share(xp: Namespace, part: Array, whole: Array) -> Array:
    """`part / whole`, or 0 where both are 0."""
    return part / xp.where(whole > 0, whole, 1.0)
