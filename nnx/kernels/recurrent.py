"""Recurrent cells, and the loop over time that they share.

A cell sees two projections, `from_x = x @ w + b` and `from_h = h @ u`, and the state, a tuple
that starts with the output `h`. All products are left to the loop, which does those that do not
depend on the previous step for all steps at once. Gates are in PyTorch's order.
"""

from collections.abc import Callable
from typing import NamedTuple

from nnx.arrays import Array, Namespace
from nnx.kernels.activations import sigmoid, sigmoid_backward, tanh_backward
from nnx.kernels.primitives import Several, scan
from nnx.kernels.sums import as_rows


class Cell(NamedTuple):
    """One step of a recurrence, and its backward pass."""

    gates: int
    """The projections are this many times as wide as `h`."""
    states: tuple[str, ...]
    forward: Callable[[Namespace, Array, Array, Several], tuple[Several, Several]]
    """`(xp, from_x, from_h, state) -> (new state, saved arrays)`."""
    backward: Callable[[Namespace, Several, Several], tuple[Several, Several]]
    """`(xp, saved arrays, d new state) -> ((dfrom_x, dfrom_h), dstate)`.

    The first tuple has one entry if the two are equal. `dstate` leaves out the path through
    `from_h`, and starts with None if `h` has no other.
    """


def rnn_step(
    xp: Namespace, from_x: Array, from_h: Array, state: Several
) -> tuple[Several, Several]:
    h = xp.tanh(from_x + from_h)
    return (h,), (h,)


def rnn_step_backward(xp: Namespace, saved: Several, dstate: Several) -> tuple[Several, Several]:
    (h,), (dh,) = saved, dstate
    return (tanh_backward(xp, h, dh),), (None,)


def gru_step(
    xp: Namespace, from_x: Array, from_h: Array, state: Several
) -> tuple[Several, Several]:
    (h,) = state
    x_reset, x_update, x_new = _split(from_x, 3)
    h_reset, h_update, h_new = _split(from_h, 3)
    reset = sigmoid(xp, x_reset + h_reset)
    update = sigmoid(xp, x_update + h_update)
    new = xp.tanh(x_new + reset * h_new)
    change = h - new
    return (new + update * change,), (reset, update, new, h_new, change)


def gru_step_backward(xp: Namespace, saved: Several, dstate: Several) -> tuple[Several, Several]:
    (reset, update, new, h_new, change), (dh,) = saved, dstate
    dnew = tanh_backward(xp, new, dh * (1 - update))
    dreset = sigmoid_backward(xp, reset, dnew * h_new)
    dupdate = sigmoid_backward(xp, update, dh * change)
    dfrom_x = xp.concat([dreset, dupdate, dnew], axis=1)
    dfrom_h = xp.concat([dreset, dupdate, dnew * reset], axis=1)
    return (dfrom_x, dfrom_h), (dh * update,)


def lstm_step(
    xp: Namespace, from_x: Array, from_h: Array, state: Several
) -> tuple[Several, Several]:
    """`i`, `f` and `o` are the input, forget and output gates, and `g` is the new cell value."""
    _, old_c = state
    i, f, g, o = _split(from_x + from_h, 4)
    i, f, g, o = sigmoid(xp, i), sigmoid(xp, f), xp.tanh(g), sigmoid(xp, o)
    c = f * old_c + i * g
    return (o * xp.tanh(c), c), (i, f, g, o, old_c)


def lstm_step_backward(xp: Namespace, saved: Several, dstate: Several) -> tuple[Several, Several]:
    (i, f, g, o, old_c), (dh, dc) = saved, dstate
    tanh_c = xp.tanh(f * old_c + i * g)  # cheaper to redo than to store and load
    dc = dc + tanh_backward(xp, tanh_c, dh * o)
    dgates = [
        sigmoid_backward(xp, i, dc * g),
        sigmoid_backward(xp, f, dc * old_c),
        tanh_backward(xp, g, dc * i),
        sigmoid_backward(xp, o, dh * tanh_c),
    ]
    return (xp.concat(dgates, axis=1),), (None, dc * f)


RNN_CELL = Cell(1, ("h",), rnn_step, rnn_step_backward)
GRU_CELL = Cell(3, ("h",), gru_step, gru_step_backward)
LSTM_CELL = Cell(4, ("h", "c"), lstm_step, lstm_step_backward)


def recur(
    xp: Namespace,
    cell: Cell,
    from_x: Array,
    u: Array,
    b: Array | None,
    first: Several,
    mask: Array | None,
) -> tuple[Several, Array, Several]:
    """Run `cell` over from_x (time, rows, gates × units), starting from the state `first`.

    `from_h` is `h @ u + b`. Where mask (time, rows, 1) is False, the state passes unchanged.
    Returns the last state, every step's h (time, rows, units), and the saved arrays.
    """

    def step(state: Several, inputs: Several) -> tuple[Several, Several]:
        from_h = state[0] @ u
        new, saved = cell.forward(xp, inputs[0], from_h if b is None else from_h + b, state)
        if mask is not None:
            new = _choose(xp, inputs[1], new, state)
        return new, (new[0], *saved)

    last, (hs, *saved) = scan(xp, step, first, (from_x,) if mask is None else (from_x, mask))
    return last, hs, tuple(saved)


def recur_backward(
    xp: Namespace,
    cell: Cell,
    u: Array,
    first: Several,
    mask: Array | None,
    hs: Array,
    saved: Several,
    dh: Array,
) -> tuple[Array, Array, Array, Several]:
    """Backpropagation through time. `dh` is the gradient of `hs`, or of the last h alone.

    Returns dfrom_x and dfrom_h (time, rows, gates × units), du, and the gradient of `first`.
    """
    every_step = dh.ndim == 3

    def step(dnew: Several, inputs: Several) -> tuple[Several, Several]:
        if every_step:
            dnew = (dnew[0] + inputs[len(saved)], *dnew[1:])
        # At padding the gradient goes round the cell, whose own results are then all zero.
        dcell = dnew if mask is None else tuple(xp.where(inputs[-1], d, 0.0) for d in dnew)
        dprojections, (direct, *others) = cell.backward(xp, inputs[: len(saved)], dcell)
        through_u = dprojections[-1] @ u.T
        dstate = (through_u if direct is None else through_u + direct, *others)
        return dstate if mask is None else _choose(xp, inputs[-1], dstate, dnew), dprojections

    zeros = tuple(xp.zeros_like(part) for part in first)
    dlast = zeros if every_step else (dh, *zeros[1:])
    inputs = saved + ((dh,) if every_step else ()) + (() if mask is None else (mask,))
    dfirst, dprojections = scan(xp, step, dlast, inputs, reverse=True)

    dfrom_h = dprojections[-1]
    du = first[0].T @ dfrom_h[0, ...]
    if hs.shape[0] > 1:  # every later step multiplied the h of the step before it
        du = du + as_rows(xp, hs[:-1, ...]).T @ as_rows(xp, dfrom_h[1:, ...])
    return dprojections[0], dfrom_h, du, dfirst


def _split(x: Array, parts: int) -> Several:
    width = x.shape[1] // parts
    return tuple(x[:, part * width : (part + 1) * width] for part in range(parts))


def _choose(xp: Namespace, real: Array, new: Several, old: Several) -> Several:
    return tuple(xp.where(real, a, b) for a, b in zip(new, old, strict=True))
