"""Chooses which nodes get a loop of their own. The rest are inlined into their one user."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

from nnx.compiler.graph import Graph, Node, without_reshape
from nnx.compiler.ops import COMPARISONS

DEEPEST_EXPRESSION = 100
"""Later passes recurse through an expression, so a deeper one is stored in stages."""

CHEAP = ("add", "subtract", "astype", *COMPARISONS)
"""Quicker to recompute than to store. Not products, which may round differently in each user."""


class Use(NamedTuple):
    """The loop that needs a node, and the views through which it looks."""

    loop: Hashable
    """A stored node, or `(node, i)` for the copy of operand `i` of a concat or a control node."""
    views: tuple[Node, ...] = ()
    repeats: bool = False
    """Whether the loop needs some element more than once."""


def stored_nodes(graph: Graph, forced: Collection[Node]) -> set[Node]:
    """The nodes whose values are kept in memory, unless fusion keeps them in a register."""
    given, nodes = {*graph.state, *graph.inputs}, graph.nodes()
    required = {*given, *forced, *map(without_reshape, (*graph.updates, *graph.outputs))}
    uses: dict[Node, set[Use]] = defaultdict(set)
    depth: dict[Node, int] = defaultdict(int)
    stored = set(given)
    for x in reversed(nodes):
        if x in given:
            continue
        if x in required or depth[x] > DEEPEST_EXPRESSION or not _can_inline(x, uses[x]):
            stored.add(x)
        own_uses = {Use(x)} if x in stored else uses[x]
        for i, operand in enumerate(x.inputs):
            uses[operand] |= {_use_of_operand(x, i, use) for use in own_uses}
            depth[operand] = max(depth[operand], 0 if x in stored else depth[x] + 1)
        required.update(_read_from_memory(x, required))
    early = set(_worth_doing_early(nodes, given, stored))
    stored, required = stored | early, required | early
    for x in nodes:
        if x in stored and x not in required and _cheaper_to_recompute(x, uses[x], stored):
            stored.remove(x)
    return stored


def _can_inline(x: Node, uses: set[Use]) -> bool:
    """Whether `x` can be inlined, with no work done twice."""
    if x.kind == "view" or x.op in ("full", "arange"):
        return True
    if len(uses) != 1:
        return False
    (use,) = uses
    if x.op == "concat":  # its pieces can go straight into the larger array
        return isinstance(use.loop, tuple) and use.loop[0].inputs[use.loop[1]] is x
    return x.kind in ("map", "gather") and not use.repeats


def _use_of_operand(x: Node, i: int, use: Use) -> Use:
    """How operand `i` is used when `x` is."""
    if x.op in ("concat", "all_reduce", "scan"):
        return Use((x, i))
    if x.op in ("reshape", "scatter_add") or x.kind in ("map", "reduce"):
        return use
    return Use(use.loop, (*use.views, x), use.repeats or x.size > x.inputs[i].size)


def _read_from_memory(x: Node, required: set[Node]) -> list[Node]:
    """The operands of `x` that must be read from memory, and so cannot be inlined."""
    if x.op == "matmul":
        return [_under_views(operand, required) for operand in x.inputs]
    if x.op == "scan":
        return list(map(without_reshape, x.inputs[len(x.attr.body.state) :]))
    return [without_reshape(x.inputs[0])] if x.op == "take" else []


def _under_views(x: Node, stop: Collection[Node]) -> Node:
    while x.kind == "view" and x not in stop:
        x = x.inputs[0]
    return x


def _worth_doing_early(
    nodes: Sequence[Node], given: set[Node], stored: set[Node]
) -> Iterator[Node]:
    """Maps that combine several results of one kernel into one array, for a later kernel.

    An activation's slope is such a map. Stored, it joins the forward pass, and only it is kept.
    """
    # A node's stage is the longest chain of products and reductions that leads to it. Its sources
    # are the stored nodes of that same stage which it reads element by element.
    stage: dict[Node, int] = defaultdict(int)
    sources: dict[Node, set[Node]] = defaultdict(set)
    for x in nodes:
        if x in given or not x.inputs:
            continue
        stage[x] = max(stage[a] for a in x.inputs)
        if x.kind not in ("map", "view"):
            stage[x] += 1
        if x in stored:
            sources[x] = {x} if x.kind == "map" or x.op == "matmul" else set()
        elif x.kind == "map" or x.op == "reshape":
            sources[x] = set().union(*(sources[a] for a in x.inputs if stage[a] == stage[x]))
        if x.kind == "map":
            for operand in map(without_reshape, x.inputs):
                if 0 < stage[operand] < stage[x] and len(sources[operand]) > 1:
                    yield operand


def _cheaper_to_recompute(x: Node, uses: set[Use], stored: set[Node]) -> bool:
    """Whether `x` is one cheap operation away from a single array that is stored anyway."""
    if x.op not in CHEAP:
        return False
    sources = [_under_views(operand, stored) for operand in x.inputs]
    sources = [source for source in sources if source.op != "full"]
    if all(source.op == "arange" for source in sources):
        return True
    large = [source for source in sources if source.size >= x.size]
    return (
        len(large) == 1
        and not any(use.repeats for use in uses)
        and all(source in stored and source.op != "matmul" for source in sources)
    )
