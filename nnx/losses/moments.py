"""Weighted means and deviations that neither cancel nor overflow, and that merge across batches.

No sum of squares is ever kept: values are scaled to size 1 before they are squared, and batches
are merged by their roots.
"""

from typing import NamedTuple

from nnx.arrays import Array, Namespace
from nnx.kernels.sums import sum_rows


class Moments(NamedTuple):
    """For each column: the total weight of its values, their mean, and their standard deviation."""

    weight: Array
    mean: Array
    deviation: Array


def moments(xp: Namespace, values: Array, weights: Array, rescale: bool = True) -> Moments:
    """Of finite `values` (items, columns), which have `weights` of the same shape.

    Values that came from a narrower dtype need no `rescale`, since their squares fit.
    """
    weight = sum_rows(xp, weights)
    # Distances from the rounded mean are small, so a second pass corrects it without cancelling.
    origin = share(xp, sum_rows(xp, weights * values), weight)
    distances, unit = _near_one(xp, values - origin, weights) if rescale else (values - origin, 1.0)
    mean = share(xp, sum_rows(xp, weights * distances), weight)
    variance = share(xp, sum_rows(xp, weights * xp.square(distances)), weight) - mean * mean
    deviation = xp.sqrt(xp.where(variance < 0, 0.0, variance))
    return Moments(weight, origin + unit * mean, unit * deviation)


def root_mean_square(xp: Namespace, values: Array, weights: Array, rescale: bool = True) -> Array:
    """Of each column of `values` (items, columns)."""
    values, unit = _near_one(xp, values, weights) if rescale else (values, 1.0)
    squares = sum_rows(xp, weights * xp.square(values))
    return unit * xp.sqrt(share(xp, squares, sum_rows(xp, weights)))


def _near_one(xp: Namespace, values: Array, weights: Array) -> tuple[Array, Array]:
    """The values that count, in units of each column's largest, and those units."""
    values = xp.where(weights > 0, values, 0.0)
    size = xp.max(xp.abs(values), axis=0)
    usable = xp.isfinite(size) & (size > float(xp.finfo(size.dtype).smallest_normal))
    unit = xp.where(usable, size, 1.0)
    return values * (1 / unit), unit


def is_constant(mean: Array, deviation: Array) -> Array:
    """Whether a deviation in float64 is no more than the rounding of the mean."""
    return deviation <= 1e-15 * abs(mean)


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
