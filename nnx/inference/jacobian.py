"""The derivative of each output by each input, from the layers' backward passes."""

import math
from collections.abc import Callable
from functools import partial

from nnx.arrays import Array, Namespace, Shape
from nnx.compiler.transpose import NoTranspose, transposed
from nnx.errors import InputError
from nnx.inference.outputs import RowFunction
from nnx.runtime.forward import Forward
from nnx.runtime.network import Network, predict
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups

MOST_VALUES = 1 << 28
"""The most passes times values in the widest layer, which one row's Jacobian holds at once."""


def _units(xp: Namespace, like: Array) -> Array:
    """All the unit vectors that a row has room for, in every row: (vectors, *like.shape)."""
    count = math.prod(like.shape[1:])
    eye = xp.eye(count, dtype=like.dtype, device=like.device)
    return xp.broadcast_to(xp.reshape(eye, (count, 1, *like.shape[1:])), (count, *like.shape))


def by_copies(xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    """Each row goes through once for each output, and gets that output's unit vector as `dy`."""
    row, once = x.shape[1:], predict(xp, forward, variables, x).y
    units = xp.moveaxis(_units(xp, once), 0, 1)
    copies = xp.broadcast_to(x[:, None, ...], (*units.shape[:2], *row))
    output = predict(xp, forward, variables, xp.reshape(copies, (-1, *row)))
    dx = output.backward(xp.reshape(units, output.y.shape))
    if dx is None:
        raise InputError(
            "jacobian: the input is used as ids, which have no derivative; "
            "make a model of the layers that come after the Embedding"
        )
    return xp.reshape(dx, (*once.shape, *row))


def by_transposing(xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    """One forward pass, and then unit vectors from whichever end has fewer."""
    output, dtype = predict(xp, forward, variables, x), getattr(xp, forward.dtype)
    x, y = xp.astype(x, dtype), xp.astype(output.y, dtype)
    tangents = partial(transposed, output.backward, y)
    if math.prod(x.shape) < math.prod(y.shape):
        stacked = xp.moveaxis(tangents(_units(xp, x)), 0, -1)
    else:  # transposing twice gives the backward pass again, now for a stack of vectors
        stacked = xp.moveaxis(transposed(tangents, x, _units(xp, y)), 0, 1)
    return xp.reshape(stacked, (*y.shape, *x.shape[1:]))


def _checked(passes: int, structure: Structure) -> int:
    if passes * structure.widest > MOST_VALUES:
        raise InputError(
            f"jacobian: one row needs {passes * structure.widest:,} values at once ({passes:,} "
            f"passes through the widest layer), and the limit is {MOST_VALUES:,}; "
            "end the model with fewer outputs"
        )
    return passes


def _one_for_each_output(structure: Structure) -> int:
    return _checked(math.prod(structure.output_shape), structure)


def _fewest(structure: Structure) -> int:
    ends = structure.row_shape, structure.output_shape
    return _checked(min(map(math.prod, ends)), structure)


class Jacobian:
    """The two ways to a network's Jacobian, and which rows need the slower one."""

    def __init__(self, network: Network) -> None:
        self._transposing = RowFunction(network, by_transposing, _fewest)
        self._copying = RowFunction(network, by_copies, _one_for_each_output)
        self.not_transposable: set[Shape] = set()

    def apply(self, row_shape: Shape, use: Callable[[RowFunction], Array]) -> Array:
        """Call `use` with the function that takes the fewest passes for such rows."""
        if row_shape not in self.not_transposable:
            try:
                return use(self._transposing)
            except NoTranspose:
                self.not_transposable.add(row_shape)
        return use(self._copying)
