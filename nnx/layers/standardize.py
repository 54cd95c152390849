"""The layer that brings raw inputs to a common scale."""

from dataclasses import dataclass

from nnx.arrays import Array, Shape
from nnx.layers.base import Backward, Layer, Scope, features
from nnx.layers.declarations import Masked
from nnx.layers.initializers import ones, zeros


@dataclass(frozen=True)
class Standardize(Layer):
    """`(x - mean) / scale` for each feature (the last axis).

    The first `fit` measures the mean and the standard deviation on its training rows. They are
    saved with the model and never trained. A constant feature gets the scale 1. The mean comes off
    before the input is rounded to the model's dtype, so values such as Unix times lose nothing.
    """

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, features(scope, x)
        mean, scale = scaling(scope, x.shape[-1:])
        inverse = 1 / scale
        exact = scope.exact(x)
        scope.shared.declared.scalings.setdefault(scope.path, Masked(exact, scope.mask(x)))
        if exact.dtype == scope.dtype and mean.dtype != scope.dtype:
            # Splitting the mean in two keeps its precision, with no wide arithmetic on `x`.
            high = xp.astype(mean, scope.dtype)
            low = xp.astype(mean - xp.astype(high, mean.dtype), scope.dtype)
            y = (exact - high) * inverse - low * inverse
        else:
            centred = xp.astype(exact, mean.dtype, copy=False) - mean
            y = xp.astype(centred, scope.dtype, copy=False) * inverse
        # In (rows, time), each step has a mean of its own, which makes it no sequence.
        return (scope.with_mask(y, scope.mask(x)) if x.ndim > 2 else y), lambda dy: dy * inverse


def scaling(scope: Scope, shape: Shape) -> tuple[Array, Array]:
    """The variables `mean`, in the wide dtype, and `scale`. `measured` is 0 until they are set."""
    scope.state("measured", (1,), zeros)
    mean = scope.state("mean", shape, zeros, scope.shared.wide)
    return mean, scope.state("scale", shape, ones)
