"""Layers that add randomness in training, and do nothing in evaluation."""

from dataclasses import dataclass

from nnx.arrays import Array
from nnx.kernels import random
from nnx.layers.base import Backward, Layer, Scope, floating
from nnx.validate import check_number


def random_key(scope: Scope) -> Array:
    """The key for `nnx.kernels.random` that belongs to this call and this training step."""
    return scope.random_key()


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each value with probability `rate`, and scales the rest to keep the mean.

    A seed gives the same masks on every backend.
    """

    rate: float

    def __post_init__(self) -> None:
        check_number(self, "rate", "[0, 1)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, floating(scope, x)
        if not scope.training or self.rate == 0:
            return x, lambda dy: dy
        chance = 1 - self.rate
        keep = random.bernoulli(xp, random_key(scope), x.shape, chance, scope.shared.first_row)

        def drop(values: Array) -> Array:
            return xp.where(keep, values * (1 / chance), 0.0)

        return drop(x), drop


@dataclass(frozen=True)
class GaussianNoise(Layer):
    """In training, adds normal noise with standard deviation `std`."""

    std: float

    def __post_init__(self) -> None:
        check_number(self, "std", "[0, inf)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        x = floating(scope, x)
        if scope.training and self.std > 0:
            key, first_row = random_key(scope), scope.shared.first_row
            x = x + self.std * random.normal(scope.xp, key, x.shape, x.dtype, first_row)
        return x, lambda dy: dy
