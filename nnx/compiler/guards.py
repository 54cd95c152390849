"""Raises an IndexError from compiled code, for an index out of range where no NaN can show it.

Kernels cannot raise. So a step with `guard` nodes gets one more output, which says whether all of
them held, and leaves its state alone if not. Its repeats then fail in the same way, so the last
one's output speaks for all. A step without guards is left as it is.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnx.arrays import Array, Arrays
from nnx.backend import Backend, Program, Run
from nnx.compiler import build
from nnx.compiler.graph import Graph, Node, interpret
from nnx.compiler.validator import validate_in_tests
from nnx.kernels.primitives import OUT_OF_RANGE

Nodes = tuple[Node, ...]


def compile_guarded(
    backend: Backend, graph: Graph, compile_graph: Callable[[Graph], Program]
) -> Program:
    """`compile_graph(graph)`, for a function that knows nothing of guards."""
    if not _has_guards(graph):
        return compile_graph(graph)
    return _GuardedProgram(backend, compile_graph(without_guards(graph)))


def without_guards(graph: Graph) -> Graph:
    """`graph` with a last output in place of its guards, if it has any."""
    if not _has_guards(graph):
        return graph
    updates, (*outputs, held) = _collect(graph, (*graph.state, *graph.inputs))
    updates = tuple(
        old
        if new is old
        else build.elementwise("where", build.broadcast(held, old.shape), new, old)
        for old, new in zip(graph.state, updates, strict=True)
    )
    return validate_in_tests(graph._replace(updates=updates, outputs=(*outputs, held)))


def _has_guards(graph: Graph) -> bool:
    return any(
        x.op == "guard" or (x.op == "scan" and _has_guards(x.attr.body)) for x in graph.nodes()
    )


def _collect(graph: Graph, arguments: Sequence[Node]) -> tuple[Nodes, Nodes]:
    """The updates and outputs with no guards. One more output is true if all of those held."""
    conditions = []

    def apply(x: Node, operands: list[Node]) -> Node:
        if x.op == "guard":
            value, condition = operands
            conditions.append(condition)
            return value
        if x.op != "scan":
            return build.with_operands(x, operands)
        carry, xs, captured = x.attr.split_operands(operands)

        def body(state: Sequence[Node], slices: Sequence[Node]) -> tuple[Nodes, Nodes]:
            return _collect(x.attr.body, (*state, *slices, *captured))

        loop = build.scan(body, carry, xs, x.attr.reverse)
        if _has_guards(x.attr.body):
            conditions.append(build.reduce("min", build.scan_results(loop)[-1], [0]))
        return loop

    updates, outputs = interpret(graph, arguments, apply)
    both = functools.partial(build.elementwise, "bitwise_and")
    return updates, (*outputs, functools.reduce(both, conditions, build.full(True, (), "bool")))


@dataclass(frozen=True)
class _GuardedProgram:
    backend: Backend
    program: Program

    def bind(self, state: Arrays, fixed: Arrays) -> Run:
        run = self.program.bind(state, fixed)

        def guarded(*inputs: Array, repeat: int = 1) -> tuple[Array, ...]:
            outputs = run(*inputs, repeat=repeat)
            if repeat >= 1 and not self.backend.to_numpy(outputs[-1]):
                raise IndexError(f"{OUT_OF_RANGE}; compile=False shows where")
            return outputs[:-1]

        return guarded

    def explain(self) -> str:
        return self.program.explain()
