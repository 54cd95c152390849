"""The check of shapes."""

from typing import Any

import numpy as np

from nnx.arrays import Array
from nnx.check.findings import Finding, check, failure, verdict
from nnx.check.sample import key_for, sample_of
from nnx.data.convert import as_array
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Scope, Variable
from nnx.model import Model
from nnx.runtime.forward import Forward

ROWS = 11
"""Unlike most widths, so that axes which are mixed up cannot match by chance."""


@check
def shapes(model: Model, x: Any, y: Any = None) -> Finding:
    """Follow a batch forward and backward, and list each layer's shapes up to the first fault.

    Every layer must keep the rows and the dtype, and give a gradient shaped like its input. The
    data must be finite, and `y` must suit the output.
    """
    network, backend = model.network, model.backend
    zeros = np.zeros((ROWS, *as_array("x", x, backend).shape[1:]))
    built, rng = model.input_shape is not None, np.random.default_rng(0)
    arrays = network.variables.arrays()
    params, state = ({k: backend.to_numpy(v) for k, v in x.items()} for x in arrays[:2])
    table: list[tuple[str, str]] = []

    def create(path: str, variable: Variable) -> Array:
        return np.asarray(variable.init(rng, variable.shape), variable.dtype)

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        table.append((f"{scope.path} {type(layer).__name__}", f"{x.shape} -> {y.shape}"))
        if x.shape[:1] == (ROWS,) != y.shape[:1] or y.dtype not in (model.dtype, x.dtype):
            error = InputError(
                f"layers.{scope.path} ({type(layer).__name__}): turned {x.dtype} {x.shape} into "
                f"{y.dtype} {y.shape}; keep the dtype, and give one row for each row of input"
            )
            error.layer_path = scope.path  # type: ignore[attr-defined]
            raise error

        def checked(dy: Array) -> Array:
            gradients = backward(dy)
            dx = gradients[0] if scope.more else gradients
            if dx is not None and (dx.shape, dx.dtype) != (x.shape, np.dtype(model.dtype)):
                raise InputError(
                    f"the input is {model.dtype} {x.shape}, but its gradient is {dx.dtype} "
                    f"{dx.shape}; backward must return an array like the input"
                )
            return gradients

        return checked

    def details() -> str:
        width = max((len(name) for name, _ in table), default=0)
        return "\n".join(f"{name:<{width}}  {change}" for name, change in table)

    try:
        output, _, backward, _ = Forward(model.layers, model.dtype, network.wide)(
            np,
            params,
            state,
            zeros,
            training=True,
            key=key_for(0),
            create=None if built else create,
            observe=observe,
        )
        backward(np.ones_like(output))
        sample_of(model, x, y, 2)  # the model's own checks of the data
    except Exception as error:
        return failure("shapes", error, details())
    return verdict("shapes", [], f"{ROWS} rows go forward and backward", details())
