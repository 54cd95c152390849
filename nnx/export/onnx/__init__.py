"""Export to ONNX. The onnx package is imported only when a model is exported."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from nnx.arrays import Shape, Spec, Step
from nnx.checkpoint.file import PathLike, replace_file
from nnx.errors import InputError
from nnx.state import row_shape
from nnx.step import output_step

if TYPE_CHECKING:
    from nnx.model import Model

MOST_BYTES = 2 * 10**9
"""Of weights: one ONNX file holds 2 GiB in all."""


def write_onnx(path: PathLike, step: Step, weights: Mapping[str, np.ndarray], row: Spec) -> None:
    """Write the first output of `step`, whose state is `weights`, as an ONNX file.

    The step's one input, `"x"`, has any number of rows like `row`.
    """
    from nnx.export.onnx.translate import to_onnx

    size = sum(x.nbytes for x in weights.values())
    if size > MOST_BYTES:
        raise InputError(
            f"export_onnx: the weights take {size:,} bytes, and one file holds {MOST_BYTES:,}; "
            "export the model in parts"
        )
    replace_file(path, to_onnx(step, weights, row).SerializeToString())


def export_onnx(model: "Model", path: PathLike, *, input_shape: Shape | int | None = None) -> None:
    """Write `model(x)`, the raw outputs in evaluation mode, as an ONNX file. Needs `onnx`.

    The file's `"input"` has any number of rows of `input_shape`, by default the model's own. It is
    int64 for ids, and otherwise has the model's dtype, as `"output"` does. Custom layers need
    nothing extra.
    """
    network = model.network
    shape = model.input_shape if input_shape is None else row_shape(input_shape)
    if shape is not None:
        network.probe(shape)
    weights = {name: model.backend.to_numpy(x) for name, x in network.weights().items()}
    row = Spec(shape or (), "int64" if network.forward.takes_ids else model.dtype)
    write_onnx(path, output_step(network.forward), weights, row)
