"""Checks from shapes alone that a file's arrays fit its model, before either takes any memory."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx.arrays import Array, Shape, Spec
from nnx.errors import CheckpointError, InputError
from nnx.layers.base import Backward, Layer, Scope, Variable
from nnx.layers.containers import as_layers
from nnx.network import Forward, prefixed
from nnx.state import best_weights, row_shape
from nnx.training.learner import first_memory
from nnx.validate import is_built_in


def check_sizes(settings: dict[str, Any], stored: Mapping[str, Spec], max_values: int) -> None:
    built = settings.get("input_shape") is not None
    wanted = _wanted_shapes(settings, stored, max_values) if built else {}
    for name, spec in stored.items():
        if wanted is not None and wanted.get(name) != spec.shape:
            fault = f"should have shape {wanted[name]}" if name in wanted else "belongs to nothing"
            raise CheckpointError(f"the array {name!r:.200}, of shape {spec.shape}, {fault}")


def _wanted_shapes(
    settings: dict[str, Any], stored: Mapping[str, Spec], max_values: int
) -> dict[str, Shape] | None:
    """The shape of each array that the model can have, by tracing it. None if it cannot be."""
    from nnx.compiler import namespace as xp
    from nnx.compiler.graph import Node, node, walk
    from nnx.compiler.traced import Traced

    dtype = settings["dtype"]
    limit = max([max_values, *(math.prod(spec.shape) for spec in stored.values())])
    checked: set[Node] = set()

    def placeholder(name: str, shape: Shape, dtype: str = dtype) -> Array:
        return Traced(node("input", (), shape, dtype, name))

    def create(path: str, variable: Variable) -> Array:
        shape = variable.shape
        found = stored.get(f"params/{path}") or stored.get(f"state/{path}")
        if found is None or found.shape != shape:
            got = "nothing" if found is None else found.shape
            raise InputError(f"expected {path!r} to have shape {shape}, but the file has {got}")
        return placeholder(path, shape)

    def check(array: Array) -> None:
        for result in walk([array.node], stop=checked):
            if result.size > limit:
                raise CheckpointError(
                    f"two rows need an array of shape {result.shape}, over the limit of {limit:,} "
                    "values; if that is as it should be, pass a larger max_values to nnx.load"
                )
            checked.add(result)

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        check(y)
        return backward

    forward = Forward(as_layers(settings["layers"]), dtype, bool(settings["standardize_targets"]))
    x = placeholder("x", (2, *row_shape(settings["input_shape"])))
    key = placeholder("key", (2,), "int32")
    check(x)
    try:
        _, _, shared = forward(xp, {}, x, training=True, key=key, create=create, observe=observe)
    except Exception as error:
        if isinstance(error, InputError | CheckpointError) or not _has_custom(forward.layers):
            raise
        return None  # a custom layer may only run eagerly; `restore` still checks every shape
    arrays = prefixed("params", shared.params) | prefixed("state", shared.state)
    arrays |= best_weights(arrays, stored)
    if settings["optimizer"] is not None and any(name.startswith("optimizer/") for name in stored):
        zero = np.zeros((), dtype)
        params = {path: np.broadcast_to(zero, p.shape) for path, p in shared.params.items()}
        arrays |= first_memory(settings["optimizer"], params, stored)
    return {name: tuple(array.shape) for name, array in arrays.items()}


def _has_custom(value: Any) -> bool:
    if isinstance(value, Layer):
        return not is_built_in(value) or _has_custom(tuple(vars(value).values()))
    return isinstance(value, tuple) and any(map(_has_custom, value))
