"""Losses whose outputs describe a distribution. Each returns its values and their gradient."""

import math

from nnx.arrays import Array, Namespace


def gaussian(
    xp: Namespace, mean: Array, log_std: Array, target: Array
) -> tuple[Array, Array, Array]:
    """-log of the normal density at each target, and its gradients dmean and dlog_std."""
    inverse_std = xp.exp(-log_std)
    z = (mean - target) * inverse_std
    return 0.5 * z * z + log_std + 0.5 * math.log(2 * math.pi), z * inverse_std, 1 - z * z


def poisson(xp: Namespace, log_mean: Array, target: Array) -> tuple[Array, Array]:
    """Half the deviance: -log of each count's probability, less its least possible value."""
    mean, log_target = xp.exp(log_mean), xp.log(xp.where(target > 0, target, 1.0))
    return target * (log_target - log_mean) + (mean - target), mean - target
