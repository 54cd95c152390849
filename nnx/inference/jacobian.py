"""The derivative of each output by each input, from the layers' backward passes."""

import math

from nnx.arrays import Array, Namespace
from nnx.compiler.derivatives.reverse import vjp
from nnx.compiler.derivatives.stacking import vmap
from nnx.errors import InputError
from nnx.inference.outputs import RowFunction
from nnx.runtime.forward import Forward, Output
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


def _input_gradient(output: Output, dy: Array) -> Array:
    dx = output.backward(dy)
    if dx is None:
        raise InputError(
            "jacobian: the input is used as ids, which have no derivative; "
            "make a model of the layers that come after the Embedding"
        )
    return dx


def _traced(xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    """One forward pass, and then unit vectors from whichever end has fewer."""
    output, dtype = predict(xp, forward, variables, x), getattr(xp, forward.dtype)
    x, y = xp.astype(x, dtype), xp.astype(output.y, dtype)

    def backward(dy: Array) -> list[Array]:
        return [_input_gradient(output, dy)]

    def push(dx: Array) -> list[Array]:
        """`backward` multiplies by the Jacobian's transpose, so its gradient by the Jacobian."""
        return vjp(xp, backward, [xp.zeros_like(y)], [dx], guard="none")[1]

    if x.size < y.size:
        stacked = xp.moveaxis(vmap(push, [_units(xp, x)])[0], 0, -1)
    else:
        stacked = xp.moveaxis(vmap(backward, [_units(xp, y)])[0], 0, 1)
    return xp.reshape(stacked, (*y.shape, *x.shape[1:]))


def _eager(xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    """With no graph, each row goes through once for each output, with that output's unit vector."""
    row, once = x.shape[1:], predict(xp, forward, variables, x).y
    units = xp.moveaxis(_units(xp, once), 0, 1)
    copies = xp.broadcast_to(x[:, None, ...], (*units.shape[:2], *row))
    output = predict(xp, forward, variables, xp.reshape(copies, (-1, *row)))
    dx = _input_gradient(output, xp.reshape(units, output.y.shape))
    return xp.reshape(dx, (*once.shape, *row))


def jacobian_function(network: Network) -> RowFunction:
    is_traced = network.compile and network.backend.compiles

    def passes(structure: Structure) -> int:
        inputs, outputs = math.prod(structure.row_shape), math.prod(structure.output_shape)
        count = min(inputs, outputs) if is_traced else outputs
        if count * structure.widest > MOST_VALUES:
            raise InputError(
                f"jacobian: one row needs {count * structure.widest:,} values at once ({count:,} "
                f"passes through the widest layer), and the limit is {MOST_VALUES:,}; "
                "end the model with fewer outputs"
            )
        return count

    return RowFunction(network, _traced if is_traced else _eager, passes)
