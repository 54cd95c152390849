"""Activation functions. A backward pass reads the output `y` where it can, since it is kept."""

import math

from nnx.arrays import Array, Namespace
from nnx.kernels.slopes import stop_gradient, with_slopes
from nnx.kernels.special import normal_cdf, normal_pdf

GELU_CUBIC = 0.044715
GELU_SCALE = 2 * math.sqrt(2 / math.pi)


def step(xp: Namespace, x: Array) -> Array:
    """1 above zero, otherwise 0. NaN stays NaN."""
    return xp.where(x > 0, 1.0, relu(xp, x))


@with_slopes(lambda xp, y, x: xp.astype(y > 0, y.dtype))
def relu(xp: Namespace, x: Array) -> Array:
    """max(x, 0). NaN stays NaN."""
    return xp.maximum(x, xp.zeros((), dtype=x.dtype, device=x.device))


def relu_backward(xp: Namespace, y: Array, dy: Array) -> Array:
    return xp.where(y > 0, dy, 0.0)


def leaky_relu(xp: Namespace, x: Array, slope: float) -> Array:
    """x above zero, slope * x below. The slope is not negative, so y has the sign of x."""
    return xp.where(x > 0, x, slope * x)


def leaky_relu_backward(xp: Namespace, y: Array, dy: Array, slope: float) -> Array:
    return xp.where(y > 0, dy, slope * dy)


def tanh(xp: Namespace, x: Array) -> Array:
    return xp.tanh(x)


def tanh_backward(xp: Namespace, y: Array, dy: Array) -> Array:
    return dy * (1 - y * y)


@with_slopes(lambda xp, y, x: y * (1 - y))
def sigmoid(xp: Namespace, x: Array) -> Array:
    """1 / (1 + exp(-x)), arranged so that exp never overflows."""
    small = xp.exp(-xp.abs(x))
    return xp.where(x < 0, small, 1.0) / (1 + small)


def sigmoid_backward(xp: Namespace, y: Array, dy: Array) -> Array:
    return dy * y * (1 - y)


def silu(xp: Namespace, x: Array) -> Array:
    """x sigmoid(x)."""
    return x * sigmoid(xp, x)


def silu_backward(xp: Namespace, x: Array, dy: Array) -> Array:
    gate = sigmoid(xp, x)
    return dy * (gate * (1 + x * (1 - gate)))


def gelu(xp: Namespace, x: Array) -> Array:
    """x Φ(x), where Φ is the standard normal distribution function."""
    return x * normal_cdf(xp, x)


def gelu_backward(xp: Namespace, x: Array, dy: Array) -> Array:
    return dy * (normal_cdf(xp, x) + x * normal_pdf(xp, x))


def gelu_tanh(xp: Namespace, x: Array) -> Array:
    """GELU with Φ(x) ≈ (1 + tanh(u)) / 2 = sigmoid(2u), where u = √(2/π) (x + 0.044715 x³)."""
    return x * _gelu_gate(xp, x)


def gelu_tanh_backward(xp: Namespace, x: Array, dy: Array) -> Array:
    gate = _gelu_gate(xp, x)
    # Multiplying from the left keeps a saturated gate's 0 from meeting an overflowed x³.
    slope_x = gate * (1 - gate) * x
    return dy * (gate + GELU_SCALE * (slope_x + 3 * GELU_CUBIC * slope_x * x * x))


def _gelu_gate(xp: Namespace, x: Array) -> Array:
    return sigmoid(xp, x * (GELU_SCALE + GELU_SCALE * GELU_CUBIC * x * x))


@with_slopes(lambda xp, y, x: sigmoid(xp, x))
def softplus(xp: Namespace, x: Array) -> Array:
    """log(1 + exp(x)), arranged so that exp never overflows."""
    return relu(xp, x) + xp.log1p(xp.exp(-xp.abs(x)))


def softplus_backward(xp: Namespace, x: Array, dy: Array) -> Array:
    return dy * sigmoid(xp, x)


def softmax(xp: Namespace, x: Array) -> Array:
    """exp(x) / sum(exp(x)) over the last axis. Taking off the maximum prevents overflow."""
    exps = xp.exp(x - stop_gradient(xp.max(x, axis=-1, keepdims=True)))
    return exps * (1 / xp.sum(exps, axis=-1, keepdims=True))


def softmax_backward(xp: Namespace, y: Array, dy: Array) -> Array:
    return y * (dy - xp.sum(dy * y, axis=-1, keepdims=True))
