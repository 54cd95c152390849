"""Recurrent layers."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from nnx.arrays import Array, Shape
from nnx.errors import InputError
from nnx.kernels.dense import dense, dense_backward
from nnx.kernels.primitives import Several
from nnx.kernels.recurrent import GRU_CELL, LSTM_CELL, RNN_CELL, Cell, recur, recur_backward
from nnx.kernels.sums import sum_rows
from nnx.layers.base import Backward, Layer, Scope, floating
from nnx.layers.containers import Parallel
from nnx.layers.initializers import orthogonal, xavier, zeros
from nnx.layers.sequences import blank, refuse_stream, sequence
from nnx.validate import check_count, check_flag, refuse


@dataclass(frozen=True)
class Recurrent(Layer):
    """Runs a cell along (rows, time, features)."""

    cell: ClassVar[Cell]

    units: int
    return_sequences: bool = False
    _: KW_ONLY
    reverse: bool = False

    def __post_init__(self) -> None:
        check_count(self, "units")
        check_flag(self, "return_sequences", "reverse")

    def forward(self, scope: Scope, x: Array, *given: Array) -> tuple[Array, Backward]:
        xp, cell, width = scope.xp, self.cell, self.cell.gates * self.units
        x = sequence(scope, x)
        mask = scope.mask(x)
        w = scope.param("weight", (x.shape[-1], width), xavier)
        u = scope.param("recurrent_weight", (self.units, width), orthogonal)
        b = scope.param("bias", (width,), _lstm_bias if cell is LSTM_CELL else zeros)
        # Only the GRU tells its two projections apart; the others would just add the two biases.
        b_h = scope.param("recurrent_bias", (width,), zeros) if cell is GRU_CELL else None
        if self.reverse:
            refuse_stream(scope, "use a layer that reads forwards only")

        def time_first(values: Array) -> Array:
            steps = xp.permute_dims(values, (1, 0, 2))
            return xp.flip(steps, axis=0) if self.reverse else steps

        def rows_first(steps: Array) -> Array:
            return xp.permute_dims(xp.flip(steps, axis=0) if self.reverse else steps, (1, 0, 2))

        first, first_backward = self._first_state(scope, x, given)
        xs, real = time_first(x), None if mask is None else time_first(mask[..., None])
        last, hs, saved = recur(xp, cell, dense(xp, xs, w, b), u, b_h, first, real)
        for name, value in zip(cell.states, last, strict=True):
            scope.carry(name, value)

        def backward(dy: Array) -> Array | Several:
            dh = time_first(blank(scope, dy, mask)) if self.return_sequences else dy
            dfrom_x, dfrom_h, du, dfirst = recur_backward(xp, cell, u, first, real, hs, saved, dh)
            dxs, dw, db = dense_backward(xp, xs, w, dfrom_x)
            scope.add_grad("weight", dw)
            scope.add_grad("recurrent_weight", du)
            scope.add_grad("bias", db)
            if b_h is not None:
                scope.add_grad("recurrent_bias", sum_rows(xp, dfrom_h))
            return (rows_first(dxs), *first_backward(dfirst)) if given else rows_first(dxs)

        if self.return_sequences:
            return scope.with_mask(blank(scope, rows_first(hs), mask), mask), backward
        return scope.with_mask(last[0], None), backward

    def _first_state(
        self, scope: Scope, x: Array, given: Several
    ) -> tuple[Several, Callable[[Several], Several]]:
        """Zeros, or what was given, or in a stream's later pieces what was carried."""
        xp, names, shape = scope.xp, self.cell.states, (x.shape[0], self.units)
        if len(given) > len(names) or any(tuple(part.shape) != shape for part in given):
            raise InputError(
                f"expected a first state {' and '.join(names)} of shape {shape}, got "
                f"{[tuple(part.shape) for part in given]}; project it with Dense({self.units})"
            )
        no_state = xp.zeros(shape, dtype=x.dtype, device=x.device)
        carried = tuple(scope.carried(name, no_state) for name in names)
        count, given = len(given), tuple(floating(scope, part) for part in given)
        if not (given and scope.streaming):
            return (*given, *carried[count:]), lambda dfirst: dfirst[:count]
        started = scope.carried("started", xp.zeros((), dtype=xp.bool, device=x.device))
        scope.carry("started", xp.ones_like(started))
        chosen = (xp.where(started, old, new) for old, new in zip(carried, given, strict=False))
        return (
            (*chosen, *carried[count:]),
            lambda dfirst: tuple(xp.where(started, 0.0, d) for d in dfirst[:count]),
        )


def _lstm_bias(rng: "np.random.Generator", shape: Shape) -> np.ndarray:
    """An LSTM's first bias: 1 for the forget gate, so that early gradients reach far back."""
    return np.repeat([0.0, 1.0, 0.0, 0.0], shape[0] // 4)


@dataclass(frozen=True)
class RNN(Recurrent):
    """`h = tanh(x @ weight + h @ recurrent_weight + bias)`, with the settings of `LSTM`."""

    cell = RNN_CELL


@dataclass(frozen=True)
class GRU(Recurrent):
    """The gated recurrent unit, with the settings of `LSTM`.

    The gates are reset, update and new. As in PyTorch, the reset gate multiplies
    `h @ recurrent_weight + recurrent_bias`.
    """

    cell = GRU_CELL


@dataclass(frozen=True)
class LSTM(Recurrent):
    """Long short-term memory over (rows, time, features).

    Gives the last output (rows, units), or with `return_sequences` every step's (rows, time,
    units). `reverse` reads from the end; outputs stay at their steps. Padded steps are skipped,
    and give zeros. The weights' columns are the gates input, forget, cell and output.

    The first state is zeros, unless it is given as in `scope.call(name, layer, x, h, c)`. Each
    part is (rows, units). Only an LSTM has `c`, which may be left out.
    """

    cell = LSTM_CELL


@dataclass(frozen=True)
class Bidirectional(Layer):
    """Runs a recurrent layer in both directions, with separate weights, and joins the outputs.

    The forward half comes first on the last axis. Weights are under `0` and, in reverse, `1`.
    """

    layer: Recurrent

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Recurrent) or self.layer.reverse:
            raise refuse(self, "layer", "an RNN, GRU or LSTM that reads forwards")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        both = (self.layer, dataclasses.replace(self.layer, reverse=True))
        return Parallel(both, join="concat").forward(scope, x)
