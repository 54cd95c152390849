"""The slopes of the operations that are not linear, which both modes multiply by.

At a kink, the slope is the mean of the two sides: 0 for `abs`, and equal shares for tied maxima.
"""

import math
from collections.abc import Callable
from typing import Any

from nnx.arrays import Array
from nnx.compiler import namespace
from nnx.compiler.graph import Node
from nnx.compiler.ops import ROUNDINGS, is_float
from nnx.compiler.traced import Traced
from nnx.kernels.primitives import pad

xp: Any = namespace


def _share(wins: Array, ties: Array, like: Array) -> Array:
    return xp.where(wins, 1.0, xp.where(ties, 0.5, xp.zeros_like(like)))


def _pow_base(y: Array, a: Array, b: Array) -> Array:
    return b * xp.pow(a, xp.where((a == 0) & (b == 0), 1.0, b - 1))  # 0 * 0⁻¹ would be NaN


SLOPES: dict[str, tuple[Callable[..., Array], ...]] = {
    "multiply": (lambda y, a, b: b, lambda y, a, b: a),
    "divide": (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "maximum": (lambda y, a, b: _share(a > b, a == b, y), lambda y, a, b: _share(b > a, a == b, y)),
    "minimum": (lambda y, a, b: _share(a < b, a == b, y), lambda y, a, b: _share(b < a, a == b, y)),
    "pow": (_pow_base, lambda y, a, b: y * xp.log(xp.where(a == 0, 1.0, a))),
    "atan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "copysign": (lambda y, a, b: xp.sign(a) * xp.sign(y),),
    "fmod": (lambda y, a, b: xp.ones_like(y), lambda y, a, b: xp.round((y - a) / b)),
    "abs": (lambda y, a: xp.sign(a),),
    "sqrt": (lambda y, a: 0.5 / y,),
    "exp": (lambda y, a: y,),
    "expm1": (lambda y, a: xp.exp(a),),
    "log": (lambda y, a: 1 / a,),
    "log1p": (lambda y, a: 1 / (1 + a),),
    "log2": (lambda y, a: (1 / math.log(2)) / a,),
    "log10": (lambda y, a: (1 / math.log(10)) / a,),
    "tanh": (lambda y, a: 1 - y * y,),
    "sin": (lambda y, a: xp.cos(a),),
    "cos": (lambda y, a: -xp.sin(a),),
    "tan": (lambda y, a: 1 + y * y,),
    "asin": (lambda y, a: 1 / xp.sqrt((1 - a) * (1 + a)),),
    "acos": (lambda y, a: -1 / xp.sqrt((1 - a) * (1 + a)),),
    "atan": (lambda y, a: 1 / (1 + a * a),),
    "sinh": (lambda y, a: xp.cosh(a),),
    "cosh": (lambda y, a: xp.sinh(a),),
    **dict.fromkeys(ROUNDINGS, ()),
}
"""For each operand, `(result, *operands) -> slope`. The result is flat in any that is left out."""

SLOPED_REDUCTIONS = ("prod", "max", "min")


def varying_operands(x: Node) -> list[int]:
    """The places of the operands through which `x` has a derivative."""
    if x.op != "scan" and not is_float(x.dtype):
        return []
    if x.op in SLOPES:
        return list(range(len(SLOPES[x.op])))
    if x.op == "sloped":
        return list(range(1, len(x.inputs)))
    if x.op in ("item", "tagged"):
        return [0]
    return [i for i, operand in enumerate(x.inputs) if is_float(operand.dtype)]


def has_slopes(x: Node) -> bool:
    return x.op in SLOPES or x.op == "sloped" or x.op in SLOPED_REDUCTIONS


def slope(x: Node, i: int) -> Array:
    """For each element of operand `i`, the slope of the element of `x` that it goes into."""
    y, operands = Traced(x), [Traced(operand) for operand in x.inputs]
    if x.op == "sloped":
        return x.attr[i - 1](xp, y, *operands[1:])
    if x.op in SLOPES:
        return SLOPES[x.op][i](y, *operands)
    (source,) = operands
    if x.op == "prod":
        last = range(-len(x.attr), 0)
        moved = xp.moveaxis(source, x.attr, last)
        others = _product_of_others(xp.reshape(moved, (x.size, -1)))
        return xp.moveaxis(xp.reshape(others, moved.shape), last, x.attr)
    is_extreme = xp.astype(source == xp.expand_dims(y, x.attr), y.dtype)
    return is_extreme / xp.sum(is_extreme, axis=x.attr, keepdims=True)


def finite_unless(used: Array, factor: Array) -> Array:
    """A branch that is not taken has gradient 0, which a factor of NaN or infinity would spoil.

    Finite factors stay, since a gradient that merely happens to be 0 still has a derivative.
    """
    if factor.node.op == "full" and math.isfinite(factor.node.value):
        return factor
    return xp.where(used | xp.isfinite(factor), factor, 0.0)


def _product_of_others(x: Array) -> Array:
    """Along each row of a matrix. It goes by halves, since dividing the product fails at zeros."""
    count = x.shape[1]
    if count == 1:
        return xp.ones_like(x)
    even, half = pad(xp, x, [(0, 0), (0, count % 2)], 1), (count + 1) // 2
    left, right = even[:, :half], even[:, half:]
    other_pairs = _product_of_others(left * right)
    return xp.concat([other_pairs * right, other_pairs * left], axis=1)[:, :count]
