"""Rebuilds a graph by a rule for each node. Passes from graph to graph are written with this."""

from collections.abc import Callable, Mapping, Sequence

from nnx.compiler import build
from nnx.compiler.graph import Graph, Node, interpret, walk
from nnx.compiler.validator import validate_in_tests

Rule = Callable[[Node], Node]


def rewrite(graph: Graph, rule: Rule, *, scan_bodies: bool = True) -> Graph:
    """`graph` with each node `x` replaced by `rule(x)`, which has the same shape and dtype.

    The rule gets a node whose operands are already rewritten, and returns it to leave it as it
    is. It sees neither the graph's state and inputs nor the nodes that it made itself. The users
    of a new node are simplified again, and what no longer varies in a loop moves out of it.
    With `scan_bodies=False`, the rule skips the nodes inside loops.
    """
    validate_in_tests(graph)
    body_rule = rule if scan_bodies else _keep
    updates, outputs = _rewrite(graph, (*graph.state, *graph.inputs), rule, body_rule)
    return validate_in_tests(graph._replace(updates=updates, outputs=outputs))


def substitute(
    results: Sequence[Node], replacements: Mapping[Node, Node], rule: Rule | None = None
) -> tuple[Node, ...]:
    """`results`, computed from the replacements of some nodes. Any `rule` is as in `rewrite`."""
    values = dict(replacements)
    for x in walk(results, stop=replacements):
        if x in replacements:
            continue
        operands = [values[operand] for operand in x.inputs]
        if x.op != "scan":
            rebuilt = build.with_operands(x, operands)
        elif rule is None and tuple(operands) == x.inputs:
            rebuilt = x
        else:
            rebuilt = _rewrite_scan(x, operands, rule or _keep)
        values[x] = rule(rebuilt) if rule else rebuilt
    return tuple(values[x] for x in results)


def _keep(x: Node) -> Node:
    return x


def _rewrite(
    graph: Graph, arguments: Sequence[Node], rule: Rule, body_rule: Rule
) -> tuple[tuple[Node, ...], tuple[Node, ...]]:
    def apply(x: Node, operands: list[Node]) -> Node:
        if x.op == "scan":
            return rule(_rewrite_scan(x, operands, body_rule))
        return rule(build.with_operands(x, operands))

    return interpret(graph, arguments, apply)


def _rewrite_scan(x: Node, operands: Sequence[Node], rule: Rule) -> Node:
    loop = x.attr
    carry, xs, captured = loop.split_operands(operands)

    def body(state: Sequence[Node], slices: Sequence[Node]) -> tuple[Sequence[Node], ...]:
        return _rewrite(loop.body, (*state, *slices, *captured), rule, rule)

    return build.scan(body, carry, xs, loop.reverse)
