"""Losses. Each returns its values, one for each item, and their gradient at the output."""

from nnx.arrays import Array, Namespace
from nnx.kernels.activations import sigmoid
from nnx.kernels.slopes import stop_gradient, with_slopes


def cross_entropy(xp: Namespace, logits: Array, labels: Array) -> tuple[Array, Array]:
    """logits (..., classes), labels (...) -> -log softmax(logits)[label] (...), dlogits."""
    shifted, log_total, chances = _softmax_parts(xp, logits)
    hit = one_hot(xp, labels, logits.shape[-1])
    values = log_total - xp.sum(xp.where(hit, shifted, 0.0), axis=-1, keepdims=True)
    return values[..., 0], xp.where(hit, chances - 1, chances)


def soft_cross_entropy(xp: Namespace, logits: Array, target: Array) -> tuple[Array, Array]:
    """logits, target (..., classes) -> -sum(target * log softmax(logits)) (...), dlogits."""
    shifted, log_total, chances = _softmax_parts(xp, logits)
    surprise = xp.where(target > 0, log_total - shifted, 0.0)  # 0 * inf would be NaN
    mass = xp.sum(target, axis=-1, keepdims=True)
    return xp.sum(target * surprise, axis=-1), chances * mass - target


def one_hot(xp: Namespace, labels: Array, classes: int) -> Array:
    """labels (...) -> booleans (..., classes)."""
    return labels[..., None] == xp.arange(classes, dtype=labels.dtype, device=labels.device)


def _softmax_parts(xp: Namespace, logits: Array) -> tuple[Array, Array, Array]:
    largest = stop_gradient(xp.max(logits, axis=-1, keepdims=True))
    shifted = logits - largest  # so that exp cannot overflow
    exps = xp.exp(shifted)
    total = xp.sum(exps, axis=-1, keepdims=True)
    return shifted, xp.log(total), exps * (1 / total)


def binary_cross_entropy(xp: Namespace, logits: Array, target: Array) -> tuple[Array, Array]:
    return _surprise(xp, logits, target), sigmoid(xp, logits) - target


@with_slopes(lambda xp, y, z, t: sigmoid(xp, z) - t, lambda xp, y, z, t: -z)
def _surprise(xp: Namespace, logits: Array, target: Array) -> Array:
    """-t log sigmoid(z) - (1 - t) log sigmoid(-z), in a form that is exact for any logit z."""
    size, wrong = xp.abs(logits), xp.where(logits < 0, target, 1 - target)
    return wrong * xp.where(wrong > 0, size, 0.0) + xp.log1p(xp.exp(-size))


def squared_error(xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
    error = output - target
    return error * error, 2 * error


def absolute_error(xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
    error = output - target
    return xp.abs(error), xp.sign(error)


def huber(xp: Namespace, output: Array, target: Array, delta: float) -> tuple[Array, Array]:
    """error² / 2 within `delta` of the target, and a straight line beyond."""
    error = output - target
    slope = xp.where(error > delta, delta, xp.where(error < -delta, -delta, error))
    return slope * (error - 0.5 * slope), slope


def pinball(xp: Namespace, output: Array, target: Array, quantile: Array) -> tuple[Array, Array]:
    """Costs `quantile` for each unit too low, and `1 - quantile` for each unit too high."""
    error = output - target
    slope = xp.astype(error > 0, error.dtype) - quantile
    return slope * error, slope
