"""Runs a traced backward pass the other way, and on many vectors at once.

A backward pass is linear in `dy`: it multiplies by the transpose of the Jacobian. Transposing
each of its operations, last to first, multiplies by the Jacobian itself.
"""

import itertools
from collections.abc import Callable

from nnx.arrays import Array
from nnx.compiler import build
from nnx.compiler import namespace as xp
from nnx.compiler.graph import Node, dependents
from nnx.compiler.traced import Traced
from nnx.kernels.primitives import pad


class NoTranspose(Exception):
    """The function is not traced, is not linear, or has an operation with no rule here."""


def transposed(function: Callable[[Array], Array | None], like: Array, vector: Array) -> Array:
    """`A.T @ vector`, where `function(u)` is `A @ u` for arrays `u` such as `like`.

    `vector` may have further axes in front, which stack several vectors.
    """
    if not isinstance(like, Traced):
        raise NoTranspose
    argument = build.placeholder("to transpose", like.shape, like.node.dtype)
    image = function(Traced(argument))
    if not isinstance(image, Traced):
        raise NoTranspose
    result = image.node
    steps = dependents([result], {argument})
    linear = {argument, *steps}
    if result not in linear:
        raise NoTranspose
    totals = {result: vector}
    for x in reversed(steps):
        positions = [i for i, operand in enumerate(x.inputs) if operand in linear]
        if not _is_linear(x, positions):
            raise NoTranspose
        for i in positions:
            operand, term = x.inputs[i], _rule(x, i, totals[x])
            totals[operand] = totals[operand] + term if operand in totals else term
    return totals[argument]


def _is_linear(x: Node, positions: list[int]) -> bool:
    """Whether `x` can be linear in its operands at these `positions`, taken together."""
    if x.op in ("multiply", "matmul"):
        return len(positions) == 1
    if x.op == "divide":
        return 1 not in positions  # the divisor
    if x.op == "where":
        return 0 not in positions  # the condition
    return True


def _rule(x: Node, i: int, vector: Array) -> Array:
    """The transpose of `x`, as a function of its operand `i`, times `vector`."""
    operands, shape = [Traced(operand) for operand in x.inputs], x.inputs[i].shape
    front = vector.ndim - len(x.shape)  # the axes that stack several vectors
    stack = vector.shape[:front]
    match x.op:
        case "add":
            return vector
        case "subtract":
            return vector if i == 0 else -vector
        case "negative":
            return -vector
        case "multiply":
            return vector * operands[1 - i]
        case "divide":
            return vector / operands[1]
        case "where":
            condition = operands[0]
            return xp.where(condition, vector, 0.0) if i == 1 else xp.where(condition, 0.0, vector)
        case "matmul" if i == 1:
            return operands[0].mT @ vector
        case "matmul":
            if vector.node.op == "broadcast" and vector.node.inputs[0].shape[-1] > 1:
                vector = Traced(vector.node.inputs[0])  # equal rows need only one product
            return xp.broadcast_to(vector @ operands[1].mT, stack + shape)
        case "reshape":
            return xp.reshape(vector, stack + shape)
        case "permute":
            inverse = [front + x.attr.index(axis) for axis in range(len(shape))]
            return xp.permute_dims(vector, [*range(front), *inverse])
        case "broadcast":
            broadcast_axes = tuple(
                front + axis for axis, n in enumerate(shape) if n != x.shape[axis]
            )
            return xp.sum(vector, axis=broadcast_axes, keepdims=True)
        case "sum":
            kept = tuple(1 if axis in x.attr else n for axis, n in enumerate(shape))
            return xp.broadcast_to(xp.reshape(vector, stack + kept), stack + shape)
        case "concat":
            edges = [0, *itertools.accumulate(piece.shape[x.attr] for piece in x.inputs)]
            earlier_axes = [slice(None)] * (front + x.attr)
            return vector[(*earlier_axes, slice(edges[i], edges[i + 1]))]
        case "slice" if all(step == 1 for _, step in x.attr):
            axes = zip(x.attr, x.shape, shape, strict=True)
            widths = [(start, n - start - taken) for (start, _), taken, n in axes]
            return pad(xp, vector, [(0, 0)] * front + widths)
    raise NoTranspose
