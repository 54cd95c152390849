"""Activation functions as layers."""

from dataclasses import dataclass

from nnx.arrays import Array
from nnx.kernels import activations as kernels
from nnx.layers.base import Backward, Layer, Scope, features, floating
from nnx.validate import check_flag, check_number


@dataclass(frozen=True)
class Step(Layer):
    """The perceptron's activation: 1 above zero, otherwise 0.

    Its slope is zero, which would teach nothing, so the backward pass hands the error on unchanged.
    After a `Dense` layer, with `MeanSquaredError()` and `SGD(0.5)`, that is the perceptron rule:
    `weight += (target - output) * x`.
    """

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        return kernels.step(scope.xp, floating(scope, x)), lambda dy: dy


@dataclass(frozen=True)
class ReLU(Layer):
    """`max(x, 0)`."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        y = kernels.relu(scope.xp, floating(scope, x))
        return y, lambda dy: kernels.relu_backward(scope.xp, y, dy)


@dataclass(frozen=True)
class LeakyReLU(Layer):
    """`x` above zero and `slope * x` below, so that no unit stops learning."""

    slope: float = 0.01

    def __post_init__(self) -> None:
        check_number(self, "slope", "[0, inf)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        y = kernels.leaky_relu(scope.xp, floating(scope, x), self.slope)
        return y, lambda dy: kernels.leaky_relu_backward(scope.xp, y, dy, self.slope)


@dataclass(frozen=True)
class Tanh(Layer):
    """The hyperbolic tangent, between -1 and 1."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        y = kernels.tanh(scope.xp, floating(scope, x))
        return y, lambda dy: kernels.tanh_backward(scope.xp, y, dy)


@dataclass(frozen=True)
class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`, between 0 and 1."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        y = kernels.sigmoid(scope.xp, floating(scope, x))
        return y, lambda dy: kernels.sigmoid_backward(scope.xp, y, dy)


@dataclass(frozen=True)
class SiLU(Layer):
    """`x * sigmoid(x)`, also called swish."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, floating(scope, x)
        return kernels.silu(xp, x), lambda dy: kernels.silu_backward(xp, x, dy)


@dataclass(frozen=True)
class GELU(Layer):
    """`x * Φ(x)`, with Φ the normal distribution function. `approximate` is GPT-2's tanh form."""

    approximate: bool = False

    def __post_init__(self) -> None:
        check_flag(self, "approximate")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, floating(scope, x)
        if self.approximate:
            return kernels.gelu_tanh(xp, x), lambda dy: kernels.gelu_tanh_backward(xp, x, dy)
        return kernels.gelu(xp, x), lambda dy: kernels.gelu_backward(xp, x, dy)


@dataclass(frozen=True)
class Softplus(Layer):
    """`log(1 + exp(x))`: a smooth ReLU, always above zero."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, floating(scope, x)
        return kernels.softplus(xp, x), lambda dy: kernels.softplus_backward(xp, x, dy)


@dataclass(frozen=True)
class Softmax(Layer):
    """Turns the last axis into probabilities. Cross-entropy takes logits, so it needs none."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        y = kernels.softmax(scope.xp, features(scope, x))
        return y, lambda dy: kernels.softmax_backward(scope.xp, y, dy)
