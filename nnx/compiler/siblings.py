"""The pass that makes one wide matrix product of several that share an operand.

`x @ a` and `x @ b` become slices of `x @ concat(a, b)`. That copies `a` and `b`, and saves a call.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from nnx.compiler import build
from nnx.compiler.graph import Graph, Node, walk
from nnx.compiler.rewrite import rewrite

LEFT, RIGHT = 0, 1


def merge_siblings(graph: Graph, worth_copying: Callable[[Node, Node], bool]) -> Graph:
    """Merge products outside loops. `worth_copying(product, operand)` says which may take part."""
    levels = _levels(graph)
    # Latest first, so that the nodes of the levels still to come are left as they are.
    for level in sorted(levels, reverse=True):
        merged: dict[Node, Node] = {}
        for shared in (LEFT, RIGHT):
            families = defaultdict(list)
            for x in levels[level]:
                if x not in merged and worth_copying(x, x.inputs[1 - shared]):
                    families[x.inputs[shared]].append(x)
            for siblings in families.values():
                if len(siblings) > 1:
                    merged.update(zip(siblings, _as_slices(siblings, shared), strict=True))
        if merged:
            graph = _replaced(graph, merged)
    return graph


def _replaced(graph: Graph, replacements: dict[Node, Node]) -> Graph:
    return rewrite(graph, lambda x: replacements.get(x, x), scan_bodies=False)


def _levels(graph: Graph) -> dict[float, list[Node]]:
    """The products, grouped so that each needs only those of lower levels.

    Those that no other product needs, such as weight gradients, all share the last level.
    """
    nodes = graph.nodes()
    depth: dict[Node, int] = {}
    for x in nodes:
        depth[x] = max((depth[operand] for operand in x.inputs), default=0)
        if x.op == "matmul":
            depth[x] += 1
    products = [x for x in nodes if x.op == "matmul"]
    needed = set(walk(operand for x in products for operand in x.inputs))
    levels: dict[float, list[Node]] = defaultdict(list)
    for x in products:
        levels[depth[x] if x in needed else math.inf].append(x)
    return levels


def _as_slices(siblings: Sequence[Node], shared: int) -> Iterator[Node]:
    first = siblings[0]
    axis = len(first.shape) - (1 if shared == LEFT else 2)
    operands = list(first.inputs)
    operands[1 - shared] = build.concat([x.inputs[1 - shared] for x in siblings], axis)
    product, start = build.matmul(*operands), 0
    for x in siblings:
        ranges = [range(length) for length in x.shape]
        ranges[axis] = range(start, start + x.shape[axis])
        yield build.select(product, ranges)
        start += x.shape[axis]
