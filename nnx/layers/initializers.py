"""First values for variables, drawn on the host so that a seed means the same on every backend."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnx.arrays import Shape
from nnx.errors import InputError
from nnx.layers.base import Initializer
from nnx.validate import check_number


def fans(shape: Shape) -> tuple[int, int]:
    """The inputs that reach one unit, and the units that one input reaches.

    The shape is (*window, inputs, units), with no window for a dense weight.
    """
    *window, inputs, units = shape if len(shape) > 1 else shape * 2
    return math.prod(window) * inputs, math.prod(window) * units


def zeros(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    return np.zeros(shape)


def ones(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    return np.ones(shape)


def he(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Normal with variance 2 / fan-in, which keeps the signal's size through ReLU layers."""
    return rng.normal(0, math.sqrt(2 / fans(shape)[0]), shape)


def xavier(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    """Uniform with variance 2 / (fan-in + fan-out), which balances signal and gradient."""
    limit = math.sqrt(6 / sum(fans(shape)))
    return rng.uniform(-limit, limit, shape)


def orthogonal(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    """A random matrix with orthonormal rows or columns, whichever are fewer."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    normal = rng.normal(size=(max(rows, columns), min(rows, columns)))
    # QR makes many small BLAS calls, and on a busy machine each waits for its slowest thread.
    with _thread_pools().limit(limits=1, user_api="blas"):
        q, r = np.linalg.qr(normal)
    q *= np.sign(np.diag(r))  # QR's own choice of signs is biased
    return (q if rows >= columns else q.T).reshape(shape)


@functools.cache
def _thread_pools() -> Any:
    """Made once, since finding the loaded libraries takes longer than a small QR."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@dataclass(frozen=True)
class Normal:
    """An initialiser that draws from a normal distribution, as in `Dense(8, init=Normal(0.02))`."""

    std: float = 1.0

    def __post_init__(self) -> None:
        check_number(self, "std", "[0, inf)")

    def __call__(self, rng: "np.random.Generator", shape: Shape) -> np.ndarray:
        return rng.normal(0, self.std, shape)


NAMED: dict[str, Initializer] = {f.__name__: f for f in (he, xavier, orthogonal, zeros, ones)}


def find_initializer(init: str | Initializer) -> Initializer:
    """The initialiser that a layer's `init` setting stands for."""
    if callable(init):
        return init
    if not isinstance(init, str) or init not in NAMED:
        raise InputError(
            f"init: expected one of {list(NAMED)} or a function (rng, shape) -> array, got {init!r}"
        )
    return NAMED[init]
