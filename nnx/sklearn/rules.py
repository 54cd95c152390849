"""The losses and update rules in which scikit-learn differs from PyTorch, and so from nnx."""

import copy
from dataclasses import dataclass

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape
from nnx.checkpoint.description import register
from nnx.losses.base import Loss
from nnx.losses.regression import MeanSquaredError, Poisson
from nnx.optim.optimizers import SGD, Adam


@register
@dataclass(frozen=True)
class PoissonDeviance(Poisson):
    """`Poisson`, under the name that the estimators' saved models give it."""


@dataclass(frozen=True)
class RowLoss(Loss):
    """`loss` summed over each row's outputs, where nnx would average them."""

    loss: Loss

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        values, gradient = self.loss.forward(xp, output, target)
        if type(self.loss) is MeanSquaredError:
            # scikit-learn reports half the mean over the outputs, but descends half their sum.
            values, gradient = values * (0.5 / output.shape[1]), 0.5 * gradient
        return values if values.ndim == 1 else xp.sum(values, axis=1), gradient

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        return self.loss.check(y, shape)

    def target(self, xp: Namespace, output: Array, y: Array) -> Array:
        return self.loss.target(xp, output, y)

    def counted(self, xp: Namespace, output: Array, target: Array) -> Array | None:
        return self.loss.counted(xp, output, target)


@dataclass(frozen=True)
class ScikitAdam(Adam):
    """Adds `eps` to the root of the average square before that is corrected for its bias."""

    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        # That is Adam's own rule with an `eps` that is corrected too, and so varies by step.
        square_bias = self.beta2 * state["square_bias"] + (1 - self.beta2)
        corrected = copy.copy(self)
        object.__setattr__(corrected, "eps", self.eps / xp.sqrt(square_bias))
        return Adam.update(corrected, xp, grads, state, params)


@dataclass(frozen=True)
class ScikitSGD(SGD):
    """Puts the rate inside the velocity, so that a new rate does not rescale earlier steps."""

    def __post_init__(self) -> None:
        """The estimator has checked the settings, and allows a momentum of 0 or 1."""

    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        steps = {path: state["lr"] * grad for path, grad in grads.items()}
        return super().update(xp, steps, state | {"lr": 1.0}, params)
