"""The optimizers, with PyTorch's update rules."""

import functools
from dataclasses import KW_ONLY, dataclass

import numpy as np

from nnx.arrays import Array, Arrays, Namespace
from nnx.optim.base import Optimizer
from nnx.validate import check_flag, check_number, refuse


def moments(params: Arrays, *names: str) -> Arrays:
    """Zeros like each parameter, under `"name/path"`."""
    return {
        f"{name}/{path}": np.zeros(p.shape, p.dtype) for name in names for path, p in params.items()
    }


# With no gradient, an average decays into the subnormal numbers, which CPUs handle very slowly.
# These set it to zero first, early enough that its product with a rate is still normal.
def flushed(xp: Namespace, average: Array) -> Array:
    tiny = float(xp.finfo(average.dtype).smallest_normal) * 2**24
    return xp.where(xp.abs(average) < tiny, 0.0, average)


def average_square(xp: Namespace, average: Array, grad: Array, decay: float) -> Array:
    average = decay * average + (1 - decay) * grad * grad
    return xp.where(average < float(xp.finfo(grad.dtype).smallest_normal) * 16, 0.0, average)


@dataclass(frozen=True)
class SGD(Optimizer):
    """Steps against the gradient, or with `momentum` against a decaying sum of gradients."""

    momentum: float = 0.0
    _: KW_ONLY
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "momentum", "[0, 1)")
        check_flag(self, "nesterov")
        if self.nesterov and not self.momentum:
            raise refuse(self, "momentum", "above 0 for nesterov=True")

    def init(self, params: Arrays) -> Arrays:
        return moments(params, "velocity") if self.momentum else {}

    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        new_params, new_state = {}, {}
        for path, direction in grads.items():
            if self.momentum:
                velocity = flushed(xp, self.momentum * state[f"velocity/{path}"] + direction)
                new_state[f"velocity/{path}"] = velocity
                direction = direction + self.momentum * velocity if self.nesterov else velocity
            new_params[path] = params[path] - state["lr"] * direction
        return new_params, new_state


@dataclass(frozen=True)
class Adam(Optimizer):
    """Steps by the average gradient over the root of its average square, for each weight."""

    counters = ("mean_bias", "square_bias")

    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "beta1", "[0, 1)")
        check_number(self, "beta2", "[0, 1)")
        check_number(self, "eps", "[1e-30, inf)")

    def init(self, params: Arrays) -> Arrays:
        zero = np.zeros((), np.result_type(*{param.dtype for param in params.values()}))
        return moments(params, "mean", "square") | {"mean_bias": zero, "square_bias": zero}

    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        new_params, new_state = {}, {}

        @functools.cache
        def corrected(owner: str) -> tuple[Array, Array]:
            # Averages that start at 0 are too small by 1 - beta^t: the same average of ones.
            mean_bias = self.beta1 * state[f"mean_bias{owner}"] + (1 - self.beta1)
            square_bias = self.beta2 * state[f"square_bias{owner}"] + (1 - self.beta2)
            new_state.update({f"mean_bias{owner}": mean_bias, f"square_bias{owner}": square_bias})
            # Folding both into the rate and eps leaves one root and one division per weight.
            root = xp.sqrt(square_bias)
            return state["lr"] * root / mean_bias, self.eps * root

        for path, grad in grads.items():
            rate, eps = corrected(f"/{path}" if f"mean_bias/{path}" in state else "")
            mean = flushed(xp, self.beta1 * state[f"mean/{path}"] + (1 - self.beta1) * grad)
            square = average_square(xp, state[f"square/{path}"], grad, self.beta2)
            new_params[path] = params[path] - rate * (mean / (xp.sqrt(square) + eps))
            new_state |= {f"mean/{path}": mean, f"square/{path}": square}
        return new_params, new_state


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay switched on."""

    _: KW_ONLY
    weight_decay: float = 0.01


@dataclass(frozen=True)
class RMSprop(Optimizer):
    """Steps by the gradient over the root of its average square, which decays by `alpha`."""

    lr: float = 1e-2
    _: KW_ONLY
    alpha: float = 0.99
    momentum: float = 0.0
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, "alpha", "[0, 1)")
        check_number(self, "momentum", "[0, 1)")
        check_number(self, "eps", "[1e-30, inf)")

    def init(self, params: Arrays) -> Arrays:
        return moments(params, "square", "velocity") if self.momentum else moments(params, "square")

    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        new_params, new_state = {}, {}
        for path, grad in grads.items():
            square = average_square(xp, state[f"square/{path}"], grad, self.alpha)
            new_state[f"square/{path}"] = square
            direction = grad / (xp.sqrt(square) + self.eps)
            if self.momentum:
                direction = flushed(xp, self.momentum * state[f"velocity/{path}"] + direction)
                new_state[f"velocity/{path}"] = direction
            new_params[path] = params[path] - state["lr"] * direction
        return new_params, new_state
