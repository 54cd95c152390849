"""The pass that makes a floating-point `scatter_add` give the same bits in any order.

A GPU's atomic additions come in no fixed order, which matters only because they round. So each
value is first rounded, in float64, to a grid that is coarse enough for every partial sum to be
exact. What that takes off is summed in the same way on a finer grid, until the rest is less than
one rounding of the largest term. The sums are therefore also accurate, however long they are.
"""

import math
from typing import Any

import numpy as np

from nnx.compiler import namespace
from nnx.compiler.graph import Graph, Node, node
from nnx.compiler.ops import is_float
from nnx.compiler.rewrite import rewrite
from nnx.compiler.traced import Traced

xp: Any = namespace

FLOAT64_EPS = 2.0**-52


def with_repeatable_scatters(graph: Graph) -> Graph:
    """Run this pass last. Only lowering knows the scatters of maxima that it makes."""
    return rewrite(graph, _repeatable)


def _repeatable(x: Node) -> Node:
    if x.op != "scatter_add" or not is_float(x.dtype):
        return x
    ids, values = map(Traced, x.inputs)
    count, length = ids.shape[0], x.shape[0]
    if length <= count:
        return _exact_sums(ids, values, length).node
    # Most rows of the table get nothing. So sum in a small one, at the place of each id's last use.
    places = xp.arange(1, count + 1, dtype=xp.int64)
    last_use = _scatter("maximum", ids, places[:, None], length)[:, 0] - 1
    sums = _exact_sums(_clamped(xp.take(last_use, ids), count), values, count)
    rows = xp.take(sums, _clamped(last_use, count), axis=0)
    return xp.where(last_use[:, None] >= 0, rows, 0.0).node


def _clamped(indices: Any, length: int) -> Any:
    """Indices that are provably in range, and so need no guard."""
    return xp.minimum(xp.maximum(indices, 0), length - 1)


def _exact_sums(ids: Any, values: Any, length: int) -> Any:
    count, dtype = ids.shape[0], values.dtype
    finite = xp.abs(values) < math.inf
    magnitudes = xp.astype(xp.where(finite, xp.abs(values), 0.0), xp.result_type(dtype, xp.float32))
    largest = xp.take(_scatter("maximum", ids, magnitudes, length), ids, axis=0)

    # Adding a larger number and taking it off again rounds to the spacing of floats around it.
    headroom = 4 * count
    offset = xp.astype(largest, xp.float64) * headroom
    offset = xp.where(offset < math.inf, offset, 0.0)  # no grid is that coarse: add as they come
    rest, total = xp.astype(values, xp.float64), 0.0
    shrinkage = headroom * FLOAT64_EPS
    grids = math.ceil(math.log(np.finfo(dtype).eps / count, shrinkage))
    for _ in range(grids):
        rounded = (rest + offset) - offset
        total = total + _scatter("add", ids, rounded, length)
        rest = xp.where(finite, rest - rounded, 0.0)
        offset = offset * shrinkage
    return xp.astype(total, dtype)


def _scatter(combine: str, ids: Traced, values: Traced, length: int) -> Any:
    """Each row of `values` combined into row `ids[i]` of zeros."""
    shape, attr = (length, values.shape[1]), None if combine == "add" else combine
    return Traced(node("scatter_add", (ids.node, values.node), shape, values.node.dtype, attr))
