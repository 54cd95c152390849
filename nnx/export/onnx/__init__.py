"""Export to ONNX. The onnx package is imported only when a model is exported."""

from nnx.arrays import Array, Arrays, Namespace, Shape, Spec
from nnx.checkpoint.file import PathLike, replace_file
from nnx.errors import InputError
from nnx.runtime.network import Network, predict
from nnx.runtime.structure import Structure
from nnx.runtime.targets import dtype_for
from nnx.runtime.variables import WEIGHTS, Groups

MOST_BYTES = 2 * 10**9
"""Of weights: one ONNX file holds 2 GiB in all."""


def write_onnx(network: Network, path: PathLike, row_shape: Shape | None) -> None:
    """Write the raw outputs for any number of rows of `row_shape`, by default the network's own."""
    from nnx.export.onnx.translate import to_onnx

    structure = network.need_built() if row_shape is None else network.structure(row_shape)
    network.build(structure)
    with network.variables.reading() as arrays:
        weights = {name: network.backend.to_numpy(x) for name, x in arrays.flat(WEIGHTS).items()}
    size = sum(x.nbytes for x in weights.values())
    if size > MOST_BYTES:
        raise InputError(
            f"export_onnx: the weights take {size:,} bytes, and one file holds {MOST_BYTES:,}; "
            "export the model in parts"
        )

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        return {}, (predict(xp, structure.forward, Groups.from_flat(state), inputs["x"]).y,)

    row = Spec(structure.row_shape, _input_dtype(network, structure, weights))
    replace_file(path, [to_onnx(step, weights, row).SerializeToString()])


def _input_dtype(network: Network, structure: Structure, weights: Arrays) -> str:
    """The model's dtype, unless the input is ids, or is scaled from values that it cannot hold."""
    if structure.ids is not None:
        return "int64"
    state = Groups.from_flat(weights).state
    for path in structure.scalings:
        needed = dtype_for(
            state[f"{path}.mean"], state[f"{path}.scale"], network.dtype, network.wide
        )
        if needed != network.dtype:
            return structure.input_dtype(needed)
    return network.dtype
