"""Layers that rearrange each row without changing its values."""

import math
from dataclasses import dataclass
from numbers import Integral

from nnx.arrays import Array, Shape
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Scope
from nnx.layers.sequences import refuse_stream
from nnx.validate import refuse


@dataclass(frozen=True)
class Flatten(Layer):
    """(rows, ...) -> (rows, features), with the last axis running fastest."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        return Reshape((-1,)).forward(scope, x)


@dataclass(frozen=True)
class Reshape(Layer):
    """Gives each row the shape `shape`. One entry may be -1, which takes what is left."""

    shape: Shape

    def __post_init__(self) -> None:
        shape = self.shape if isinstance(self.shape, list | tuple) else (self.shape,)
        whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in shape)
        if not whole or shape.count(-1) > 1 or any(n < 1 and n != -1 for n in shape):
            raise refuse(self, "shape", "a tuple of positive whole numbers, with at most one -1")
        object.__setattr__(self, "shape", tuple(map(int, shape)))

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        keeps_steps = self.shape[:1] == (-1,) and math.prod(self.shape[1:]) == math.prod(
            x.shape[2:]
        )
        if not keeps_steps:
            refuse_stream(scope, "keep the time axis, with -1 as the shape's first entry")
        size = math.prod(x.shape[1:])
        rest = size // math.prod(n for n in self.shape if n != -1)
        shape = tuple(rest if n == -1 else n for n in self.shape)
        if math.prod(shape) != size:
            raise InputError(
                f"cannot reshape rows of shape {tuple(x.shape[1:])} to {self.shape}; "
                f"give a shape of {size} values, without the axis of rows"
            )
        y = scope.xp.reshape(x, (x.shape[0], *shape))
        return y, lambda dy: scope.xp.reshape(dy, x.shape)
