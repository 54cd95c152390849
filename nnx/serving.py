"""A trained model inside other programs: quick calls on one row, and Jacobians."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape, Spec, Step
from nnx.backend import Run
from nnx.compiler.transpose import NoTranspose, transposed
from nnx.data import as_array, check_columns, is_sparse
from nnx.errors import InputError
from nnx.inference import MakeStep, Way, outputs
from nnx.network import Forward, Network, Probe
from nnx.state import ModelState, export_state, restore
from nnx.step import output_step

if TYPE_CHECKING:
    from nnx.model import Model

MOST_JACOBIAN_VALUES = 1 << 28
"""The most passes times values in the widest layer, which one row's Jacobian holds at once."""

Runs = dict[tuple[Shape, np.dtype], Run]


def _units(xp: Namespace, like: Array) -> Array:
    """All the unit vectors that a row has room for, in every row: (vectors, *like.shape)."""
    count = math.prod(like.shape[1:])
    eye = xp.eye(count, dtype=like.dtype, device=like.device)
    return xp.broadcast_to(xp.reshape(eye, (count, 1, *like.shape[1:])), (count, *like.shape))


def step_by_copies(forward: Forward) -> Step:
    """Each row goes through once for each output, and gets that output's unit vector as `dy`."""

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        x = inputs["x"]
        row, once = x.shape[1:], forward(xp, state, x)[0]
        units = xp.moveaxis(_units(xp, once), 0, 1)
        copies = xp.broadcast_to(x[:, None, ...], (*units.shape[:2], *row))
        y, backward, _ = forward(xp, state, xp.reshape(copies, (-1, *row)))
        dx = backward(xp.reshape(units, y.shape))
        if dx is None:
            raise InputError(
                "jacobian: the input is used as ids, which have no derivative; "
                "make a model of the layers that come after the Embedding"
            )
        return {}, (xp.reshape(dx, (*once.shape, *row)),)

    return step


def step_by_transposing(forward: Forward) -> Step:
    """One forward pass, and then unit vectors from whichever end has fewer."""

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        x = xp.astype(inputs["x"], getattr(xp, forward.dtype))
        y, backward, _ = forward(xp, state, x)
        tangents = partial(transposed, backward, y)
        if math.prod(x.shape) < math.prod(y.shape):
            found = xp.moveaxis(tangents(_units(xp, x)), 0, -1)
        else:  # transposing twice gives the backward pass again, now for a stack of vectors
            found = xp.moveaxis(transposed(tangents, x, _units(xp, y)), 0, 1)
        return {}, (xp.reshape(found, (*y.shape, *x.shape[1:])),)

    return step


def _in_one_pass(network: Network, row: Shape, use: Callable[[Way], Array]) -> Array:
    return use(Way(output_step, network.probe(row).widest))


def _in_fewest_passes(network: Network, row: Shape, use: Callable[[Way], Array]) -> Array:
    """Call `use` with the step that transposes or, if the network has none, the other one."""
    probe = network.probe(row)
    count = math.prod(probe.output_shape)
    if row not in network.without_transpose:
        try:
            return use(_way(step_by_transposing, min(math.prod(row), count), probe))
        except NoTranspose:
            network.without_transpose.add(row)
    return use(_way(step_by_copies, count, probe))


def _way(make_step: MakeStep, passes: int, probe: Probe) -> Way:
    values = passes * probe.widest
    if values > MOST_JACOBIAN_VALUES:
        raise InputError(
            f"jacobian: one row needs {values:,} values at once ({passes:,} passes through the "
            f"widest layer), and the limit is {MOST_JACOBIAN_VALUES:,}; "
            "end the model with fewer outputs"
        )
    return Way(make_step, values)


def jacobian(model: "Model", x: Any) -> Array:
    x, single = _as_rows(model, x)
    x, network = model._read(x), model.network
    found = _in_fewest_passes(network, tuple(x.shape[1:]), partial(outputs, network, x))
    return found[0, ...] if single else found


def _as_rows(model: "Model", x: Any) -> tuple[Array, bool]:
    """`x` as a batch, and whether it was one row with no batch axis."""
    named = hasattr(x, "to_frame") and x.index.dtype.kind not in "iu"  # a DataFrame's row
    check_columns("x", x.to_frame().T if named else x, model.schema.columns)
    x = as_array("x", x, model.backend)
    if x.ndim != (1 if model.input_shape is None else len(model.input_shape)):
        return x, False
    return (x.reshape(1, -1).tocsr() if is_sparse(x) else x[None, ...]), True


def _for_one_row(step: Step) -> Step:
    """`step` with no batch axis in or out, so that its caller has nothing to reshape."""

    def bare(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        return {}, (step(xp, state, {"x": inputs["x"][None, ...]})[1][0][0, ...],)

    return bare


def _without_training(model: "Model") -> "Model":
    """A copy that leaves out the optimizer, the loss and the metrics, which may not pickle."""
    settings, progress, arrays = export_state(model)
    settings |= dict.fromkeys(("loss", "optimizer", "penalty", "metrics"))
    state = ModelState(settings, progress, {name: arrays[name] for name in model.network.weights()})
    copy = restore(type(model), state, backend=model.backend, compile=model.network.compile)
    copy._where = model._where
    return copy


class Predictor:
    """A frozen copy of a model, for calls in a tight loop. Made by `model.predictor()`.

    Many threads may call it at once, and it can be pickled. It does not search its input for NaN
    or infinity, which pass through as they do in NumPy.
    """

    def __init__(self, model: "Model") -> None:
        model.network.weights()  # refuses a model that has none yet
        self._model = _without_training(model)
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
            y = self._in_general(x, self._output_runs, _in_one_pass)
        return y if out is None else self._fill(out, y)

    def jacobian(self, x: Any) -> Array:
        """As `Model.jacobian`, at the predictor's weights and with its low cost for each call."""
        run = self._jacobian_runs.get((x.shape, x.dtype)) if type(x) is np.ndarray else None
        if run and x.flags.c_contiguous:
            return run(x)[0]
        return self._in_general(x, self._jacobian_runs, _in_fewest_passes)

    def _in_general(self, x: Any, runs: Runs, choose_way: Callable[..., Array]) -> Array:
        """Any input. One row on the host gets a program in `runs`, which later calls go to."""
        model, network = self._model, self._model.network
        rows, single = _as_rows(model, x)
        if network.forward.takes_ids:
            rows = model._read(rows)
        elif (
            model.backend.name == "numpy"
            and isinstance(rows, np.ndarray)
            and rows.shape == (1, *(model.input_shape or ()))
            and rows.dtype.char in "fd"
        ):
            row = np.ascontiguousarray(rows[0] if single else rows)
            return choose_way(network, rows.shape[1:], partial(self._one_row, row, single, runs))
        y = choose_way(network, tuple(rows.shape[1:]), partial(outputs, network, rows))
        return y[0, ...] if single else y

    def _one_row(self, row: np.ndarray, single: bool, runs: Runs, way: Way) -> Array:
        network, run = self._model.network, runs.get((row.shape, row.dtype))
        if run is None:
            step, inputs = way.make_step(network.forward), {"x": Spec(row.shape, row.dtype.name)}
            program = network.program(
                _for_one_row(step) if single else step, inputs, network.weights()
            )
            run = program.bind(network.variables, {})
        y = run(row)[0]
        runs[row.shape, row.dtype] = run  # only now is an eager step known to work
        return y

    def _fill(self, out: np.ndarray, y: Array) -> np.ndarray:
        if not isinstance(out, np.ndarray) or out.shape != y.shape or out.dtype.kind != "f":
            got = f"{out.dtype} {out.shape}" if isinstance(out, np.ndarray) else type(out).__name__
            raise InputError(
                f"out: expected a floating-point NumPy array of shape {tuple(y.shape)}, got {got}"
            )
        out[...] = y if type(y) is np.ndarray else self._model.backend.to_numpy(y)
        return out

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)
