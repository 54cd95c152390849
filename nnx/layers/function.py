"""The layer that applies a function."""

from collections.abc import Callable
from dataclasses import dataclass

from nnx.arrays import Array
from nnx.layers.base import Layer, Scope
from nnx.validate import refuse


@dataclass(frozen=True)
class Lambda(Layer):
    """`function(xp, x)`, with a derived backward pass.

    A checkpoint holds no code, so `nnx.load` needs the function: give it a name, and decorate it
    with `@nnx.register`.
    """

    function: Callable[..., Array]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise refuse(self, "function", "a function (xp, x)")

    def forward(self, scope: Scope, x: Array, *more: Array) -> Array:
        return self.function(scope.xp, x, *more)
