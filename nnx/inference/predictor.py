"""A trained network inside other programs: quick calls on one row."""

from typing import Any

import numpy as np

from nnx.arrays import Array, Shape, Spec
from nnx.backend import Run
from nnx.data.reader import Reader, Schema
from nnx.errors import InputError
from nnx.inference.jacobian import jacobian_function
from nnx.inference.outputs import RowFunction, raw_outputs
from nnx.runtime.compiled import Signature
from nnx.runtime.network import Network
from nnx.runtime.structure import Structure

Runs = dict[tuple[Shape, np.dtype], Run]


class NetworkPredictor:
    """Calls a network that nothing else changes."""

    def __init__(self, network: Network, schema: Schema) -> None:
        self._network, self._reader = network, Reader(network, None, schema)
        self._outputs, self._jacobian = (
            RowFunction(network, raw_outputs),
            jacobian_function(network),
        )
        self._output_runs: Runs = {}
        self._jacobian_runs: Runs = {}

    def __call__(self, x: Any, out: np.ndarray | None = None) -> Array:
        """The raw outputs of a batch, or of one row with no batch axis, which then gives none.

        The result is a fresh array, unless `out`, a NumPy array of its shape, is there to hold it.
        """
        try:
            run = self._output_runs[x.shape, x.dtype] if type(x) is np.ndarray else None
        except KeyError:
            run = None
        if run and x.flags.c_contiguous:
            y = run(x)[0]
        else:
            y = self._any_input(x, self._output_runs, self._outputs)
        return y if out is None else self._fill(out, y)

    def jacobian(self, x: Any) -> Array:
        """As `Model.jacobian`, at the predictor's weights and with its low cost for each call."""
        run = self._jacobian_runs.get((x.shape, x.dtype)) if type(x) is np.ndarray else None
        if run and x.flags.c_contiguous:
            return run(x)[0]
        return self._any_input(x, self._jacobian_runs, self._jacobian)

    def _any_input(self, x: Any, runs: Runs, function: RowFunction) -> Array:
        """One row on the host gets a run in `runs`, which later calls go straight to."""
        network, built = self._network, self._network.need_built()
        rows, single = self._reader.row_or_rows(x)
        if built.ids is not None or built.id_columns:
            rows, structure = self._reader.inputs(rows)
        else:
            structure = network.structure(tuple(rows.shape[1:]))
            on_host = network.backend.on_host and isinstance(rows, np.ndarray)
            if on_host and rows.shape == (1, *built.row_shape) and rows.dtype.char in "fd":
                row = np.ascontiguousarray(rows[0] if single else rows)
                return _one_row(row, structure, single, runs, function)
        y = function(rows, structure)
        return y[0, ...] if single else y

    def _fill(self, out: np.ndarray, y: Array) -> np.ndarray:
        if not isinstance(out, np.ndarray) or out.shape != y.shape or out.dtype.kind != "f":
            got = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
            raise InputError(
                f"out: expected a floating-point NumPy array of shape {tuple(y.shape)}, got {got}"
            )
        out[...] = y if type(y) is np.ndarray else self._network.backend.to_numpy(y)
        return out

    def __getstate__(self) -> tuple[Network, Schema]:
        return self._network, self._reader.schema

    def __setstate__(self, state: tuple[Network, Schema]) -> None:
        NetworkPredictor.__init__(self, *state)


def _one_row(
    row: np.ndarray, structure: Structure, single: bool, runs: Runs, function: RowFunction
) -> Array:
    function.passes(structure)  # refuses a row that would take too much memory
    run = function.compiled.run_for(Signature({"x": Spec(row.shape, row.dtype.name)}, not single))
    y = run(row)[0]
    runs[row.shape, row.dtype] = run  # only now is an eager step known to work
    return y
