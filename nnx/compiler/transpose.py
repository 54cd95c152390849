"""Runs a traced backward pass the other way, and on many vectors at once.

A backward pass is linear in `dy`: it multiplies by the transpose of the Jacobian. Transposing
each of its operations, last to first, multiplies by the Jacobian itself.
"""

import itertools
from collections.abc import Callable

import numpy as np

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
    sums = {result: vector}
    for x in reversed(steps):
        places = [i for i, operand in enumerate(x.inputs) if operand in linear]
        if not _is_linear(x, places):
            raise NoTranspose
        for i in places:
            operand, term = x.inputs[i], _rule(x, i, sums[x])
            sums[operand] = sums[operand] + term if operand in sums else term
    return sums[argument]


def _is_linear(x: Node, places: list[int]) -> bool:
    if x.op in ("multiply", "matmul"):
        return len(places) == 1
    return {"divide": 1, "where": 0}.get(x.op) not in places


def _rule(x: Node, i: int, vector: Array) -> Array:
    """The transpose of `x`, as a function of its operand `i`, times `vector`."""
    operands, shape = [Traced(operand) for operand in x.inputs], x.inputs[i].shape
    front = vector.ndim - len(x.shape)
    stack = vector.shape[:front]
    match x.op:
        case "add" | "subtract" | "negative":
            return vector if (x.op, i) == ("subtract", 0) or x.op == "add" else -vector
        case "multiply":
            return vector * operands[1 - i]
        case "divide":
            return vector / operands[1]
        case "where":
            return xp.where(operands[0], *((vector, 0.0) if i == 1 else (0.0, vector)))
        case "matmul" if i == 1:
            return operands[0].mT @ vector
        case "matmul":
            if vector.node.op == "broadcast" and vector.node.inputs[0].shape[-1] > 1:
                vector = Traced(vector.node.inputs[0])  # equal rows need only one product
            return xp.broadcast_to(vector @ operands[1].mT, stack + shape)
        case "reshape":
            return xp.reshape(vector, stack + shape)
        case "permute":
            return xp.permute_dims(vector, [*range(front), *(front + np.argsort(x.attr)).tolist()])
        case "broadcast":
            stretched = tuple(front + axis for axis, n in enumerate(shape) if n != x.shape[axis])
            return xp.sum(vector, axis=stretched, keepdims=True)
        case "sum":
            kept = tuple(1 if axis in x.attr else n for axis, n in enumerate(shape))
            return xp.broadcast_to(xp.reshape(vector, stack + kept), stack + shape)
        case "concat":
            edges = [0, *itertools.accumulate(piece.shape[x.attr] for piece in x.inputs)]
            return vector[(*[slice(None)] * (front + x.attr), slice(edges[i], edges[i + 1]))]
        case "slice" if all(step == 1 for _, step in x.attr):
            axes = zip(x.attr, x.shape, shape, strict=True)
            widths = [(start, n - start - taken) for (start, _), taken, n in axes]
            return pad(xp, vector, [(0, 0)] * front + widths)
    raise NoTranspose
