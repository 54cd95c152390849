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
    weight = sum_rows(xp, weights)
    # Distances from one of the values are small, and exactly 0 in a constant column.
    origin = xp.max(xp.where(weights > 0, values, -math.inf), axis=0)
    origin = xp.where(weight > 0, origin, 0.0)
    distances = xp.where(weights > 0, values - origin, 0.0)
    mean = share(xp, sum_rows(xp, weights * distances), weight)
    return Moments(weight, origin + mean, root_mean_square(xp, distances - mean, weights))


def root_mean_square(xp: Namespace, values: Array, weights: Array) -> Array:
    """Of each column of `values` (items, columns)."""
    values = xp.where(weights > 0, values, 0.0)
    size = xp.max(xp.abs(values), axis=0)
    size = xp.where(xp.isfinite(size) & (size > 0), size, 1.0)
    squares = sum_rows(xp, weights * xp.square(values / size))
    return size * xp.sqrt(share(xp, squares, sum_rows(xp, weights)))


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
