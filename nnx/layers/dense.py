"""The fully connected layer."""

from dataclasses import KW_ONLY, dataclass

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels.dense import dense, dense_backward
from nnx.layers.base import Backward, Initializer, Layer, Scope, features
from nnx.layers.initializers import find_initializer, zeros
from nnx.validate import check_count, check_flag, refuse


@dataclass(frozen=True)
class Dense(Layer):
    """`y = x @ weight + bias` on the last axis: (rows, ..., inputs) -> (rows, ..., units).

    `init` draws the weight (inputs, units): `"xavier"`, `"he"`, `"orthogonal"`, `"zeros"` or a
    function `(rng, shape) -> array`. The bias starts at zero. With `tied_to`, the path of an
    earlier layer's weight such as `"0.weight"`, the layer uses that weight, transposed, and has
    none of its own.
    """

    units: int
    bias: bool = True
    _: KW_ONLY
    init: str | Initializer = "xavier"
    tied_to: str | None = None

    def __post_init__(self) -> None:
        check_count(self, "units")
        check_flag(self, "bias")
        find_initializer(self.init)
        if not isinstance(self.tied_to, str | None):
            raise refuse(self, "tied_to", "the path of a weight, such as '0.weight'")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp = scope.xp
        x = features(scope, x)
        w = self._weight(scope, x.shape[-1])
        b = scope.param("bias", (self.units,), zeros) if self.bias else None

        def backward(dy: Array) -> Array:
            dx, dw, db = dense_backward(xp, x, w, dy)
            if self.tied_to is None:
                scope.add_grad("weight", dw)
            else:
                scope.add_grad(f"/{self.tied_to}", dw.T)
            if self.bias:
                scope.add_grad("bias", db)
            return dx

        y = dense(xp, x, w, b)
        # If the features are flattened steps, each has weights of its own, and the mask ends here.
        return (scope.with_mask(y, None) if x.ndim == 2 else y), backward

    def _weight(self, scope: Scope, inputs: int) -> Array:
        if self.tied_to is None:
            return scope.param("weight", (inputs, self.units), find_initializer(self.init))
        if scope.root + self.tied_to not in scope.shared.params:
            raise InputError(
                f"tied_to={self.tied_to!r} names no weight of an earlier layer; "
                f"use one of {list(scope.shared.params)}"
            )
        return scope.param(f"/{self.tied_to}", (self.units, inputs), zeros).T
