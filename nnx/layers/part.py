"""The layer that a model becomes when it is put among the layers of another."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.layers.base import Backward, Scope, Variable
from nnx.layers.containers import Sequential, chain
from nnx.layers.standardize import scaling
from nnx.validate import check_flag


@dataclass(frozen=True)
class Part(Sequential):
    """A model's layers inside another model. Made by `model.as_layer()`, which a list implies.

    Its variables start as copies of the model's. `Shared` names and `tied_to` paths count from
    the part, so two parts never share a weight. With `scales_targets`, the output is in the units
    of the model's targets.
    """

    scales_targets: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_flag(self, "scales_targets")

    @property
    def first_values(self) -> Mapping[str, np.ndarray]:
        """By path within the part. These are no setting, since a built model saves its own."""
        return vars(self).get("_first_values", {})

    def starting_from(self, weights: Mapping[str, np.ndarray]) -> "Part":
        part = replace(self)
        object.__setattr__(part, "_first_values", weights)
        return part

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        shared, inner = scope.shared, replace(scope, root=f"{scope.path}.")
        create = shared.create
        if create is not None and self.first_values:
            shared.create = lambda path, variable: self._create(create, inner.root, path, variable)
        try:
            y, backward = chain(inner, self.layers, x)
            return _in_target_units(inner, y, backward) if self.scales_targets else (y, backward)
        finally:
            shared.create = create

    def _create(
        self, create: Callable[[str, Variable], Array], root: str, path: str, variable: Variable
    ) -> Array:
        name = path.removeprefix(root)
        values = self.first_values.get(name)
        if values is None or values.shape != variable.shape:
            has = "no such variable" if values is None else f"shape {values.shape}"
            raise InputError(
                f"this input needs {name!r} of shape {variable.shape}, but the model that it is "
                f"copied from has {has}; give that model rows like those it was built for"
            )
        return create(path, variable._replace(init=lambda rng, shape: values))


def _in_target_units(scope: Scope, y: Array, backward: Backward) -> tuple[Array, Backward]:
    mean, scale = scaling(scope.child("targets"), y.shape[1:][-1:] or (1,))
    return y * scale + scope.xp.astype(mean, y.dtype), lambda dy: backward(dy * scale)
