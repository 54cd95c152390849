"""The scaling of regression targets. It is kept with the layers' state, under `PATH`."""

import numpy as np

from nnx.arrays import Array, Arrays, Namespace

PATH = "targets"
MEAN, SCALE = f"{PATH}.mean", f"{PATH}.scale"

MOST_ROUNDING = 1e-3
"""The largest error, as a share of the targets' deviation, that rounding may add to an output."""


def identity(outputs: int, dtype: str) -> dict[str, np.ndarray]:
    """The variables before any targets have been measured."""
    measured = np.zeros(1, dtype)
    return {
        f"{PATH}.measured": measured,
        MEAN: np.zeros(outputs, dtype),
        SCALE: np.ones(outputs, dtype),
    }


def dtype_for(mean: np.ndarray, scale: np.ndarray, dtype: str, wide: str) -> str:
    """The dtype for values of this mean and deviation: the model's own, if that can hold them."""
    limits, mean, scale = np.finfo(dtype), np.abs(mean), np.abs(scale)
    precise = np.all(mean * limits.eps <= MOST_ROUNDING * scale)
    in_range = np.all((scale > limits.tiny / limits.eps) & (scale < limits.max * limits.eps))
    return dtype if precise and in_range else wide


def scale(xp: Namespace, state: Arrays, target: Array) -> Array:
    """Targets as the loss sees them, still in their own floating-point dtype."""
    mean, deviation = (xp.astype(state[path], target.dtype) for path in (MEAN, SCALE))
    return (target - mean) * (1 / deviation)


def unscale(xp: Namespace, state: Arrays, y: Array) -> Array:
    """The last layer's output in the targets' own units."""
    if MEAN not in state:
        return y
    return xp.astype(y, state[SCALE].dtype) * state[SCALE] + state[MEAN]


def unscale_backward(xp: Namespace, state: Arrays, dy: Array, y: Array) -> Array:
    if MEAN not in state:
        return dy
    return xp.astype(dy, y.dtype) * xp.astype(state[SCALE], y.dtype)
