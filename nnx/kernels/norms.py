"""Normalisation. Variances are taken after centring, since mean(x²) - mean(x)² cancels."""

import math
from collections.abc import Callable
from typing import NamedTuple

from nnx.arrays import Array, Namespace
from nnx.kernels.sums import sum_rows

AllReduce = Callable[[Array], Array] | None
"""Sums an array over the processes that share a batch."""

Mean = Callable[[Namespace, Array], Array]
"""Averages the values that are normalised together, in a shape that broadcasts against them."""


def _inverse_std(xp: Namespace, variance: Array, eps: float) -> Array:
    """NaN if the variance overflowed, where 1 / inf would turn the inputs into plausible zeros."""
    return xp.where(variance < math.inf, 1 / xp.sqrt(variance + eps), math.nan)


def last_axis_mean(xp: Namespace, x: Array) -> Array:
    """(..., width) -> (..., 1)."""
    return xp.mean(x, axis=-1, keepdims=True)


def group_mean(xp: Namespace, x: Array, groups: int, real: Array | None) -> Array:
    """x (rows, positions, channels) -> the mean of each channel's group, (rows, 1, channels).

    Only the positions where real (rows, positions) holds are counted.
    """
    rows, count, channels = x.shape
    if real is not None:
        x = xp.where(real[..., None], x, 0.0)
        count = xp.sum(xp.astype(real, x.dtype), axis=1)[:, None, None]
        count = xp.where(count == 0, 1.0, count)
    by_group = xp.reshape(xp.sum(x, axis=1), (rows, groups, channels // groups))
    means = xp.broadcast_to(last_axis_mean(xp, by_group) / count, by_group.shape)
    return xp.reshape(means, (rows, 1, channels))


def rms_norm(
    xp: Namespace, x: Array, eps: float, mean: Mean = last_axis_mean
) -> tuple[Array, Array]:
    """`unit`, which is `x` over its root mean square, and 1 over that root."""
    inverse_rms = _inverse_std(xp, mean(xp, x * x), eps)
    return x * inverse_rms, inverse_rms


def rms_norm_backward(xp: Namespace, unit: Array, inverse_rms: Array, dunit: Array) -> Array:
    """Stretching a row changes nothing, so that part of the gradient comes off."""
    return (dunit - unit * last_axis_mean(xp, dunit * unit)) * inverse_rms


def layer_norm(
    xp: Namespace, x: Array, eps: float, mean: Mean = last_axis_mean
) -> tuple[Array, Array]:
    """`unit`, which is `x` with mean 0 and variance 1, and 1 / std."""
    return rms_norm(xp, x - mean(xp, x), eps, mean)


def layer_norm_backward(
    xp: Namespace, unit: Array, inverse_std: Array, dunit: Array, mean: Mean = last_axis_mean
) -> Array:
    """Shifting or stretching a row changes nothing, so those parts of the gradient come off."""
    shift = mean(xp, dunit)
    stretch = mean(xp, dunit * unit)
    return (dunit - shift - unit * stretch) * inverse_std


class Moments(NamedTuple):
    """Each channel's mean and variance, (channels,), and how many values each was taken over."""

    mean: Array
    variance: Array
    count: Array


def batch_moments(
    xp: Namespace, x: Array, all_reduce: AllReduce = None, real: Array | None = None
) -> Moments:
    """The moments of x (..., channels) over every axis but the last, where real (...) holds."""

    def summed(values: Array) -> Array:
        return sum_rows(xp, values if real is None else xp.where(real[..., None], values, 0.0))

    sums = summed(x)
    count: Array = math.prod(x.shape[:-1]) if real is None else summed(xp.ones_like(x[..., :1]))
    if all_reduce:  # processes may hold unequal shares, so they add up their counts too
        both = all_reduce(xp.concat([sums, xp.zeros_like(sums[:1]) + count]))
        sums, count = both[:-1], both[-1:]
    if real is not None:  # a batch may be all padding
        count = xp.where(count == 0, 1.0, count)
    mean = sums / count
    centred = x - mean
    squares = summed(centred * centred)
    return Moments(mean, (all_reduce(squares) if all_reduce else squares) / count, count)


def batch_norm(
    xp: Namespace, x: Array, mean: Array, variance: Array, eps: float
) -> tuple[Array, Array]:
    """x (..., channels) -> `unit` = (x - mean) / std, and 1 / std (channels,)."""
    inverse_std = _inverse_std(xp, variance, eps)
    return (x - mean) * inverse_std, inverse_std


def batch_norm_backward(
    xp: Namespace,
    unit: Array,
    dy: Array,
    dw: Array,
    db: Array,
    count: Array,
    all_reduce: AllReduce = None,
) -> Array:
    """`dy` less the parts that the batch's own mean and variance cancel; times w / std it is dx.

    Those parts are the sums that `scale_shift_backward` has already taken.
    """
    if all_reduce:
        dw, db = xp.unstack(all_reduce(xp.stack([dw, db])))
    return dy - db / count - unit * (dw / count)


def scale_shift(xp: Namespace, unit: Array, w: Array, b: Array | None) -> Array:
    """unit (..., width) * w (width,) + b (width,)."""
    return unit * w if b is None else unit * w + b


def scale_shift_backward(xp: Namespace, unit: Array, dy: Array) -> tuple[Array, Array]:
    """dw and db, both (width,). The gradient of `unit` is dy * w."""
    return sum_rows(xp, dy * unit), sum_rows(xp, dy)
