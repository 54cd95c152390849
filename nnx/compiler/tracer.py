"""Turns a step into a graph by running it on traced arrays."""

from collections.abc import Mapping

from nnx.arrays import Spec, Step
from nnx.compiler import build, namespace
from nnx.compiler.graph import Graph
from nnx.compiler.namespace.primitives import check_unchanged
from nnx.compiler.traced import Traced, as_node
from nnx.compiler.validator import validate_in_tests


def trace(step: Step, state: Mapping[str, Spec], inputs: Mapping[str, Spec]) -> Graph:
    """The graph of `step`. Its `state` and `inputs` are in the order of the two mappings."""
    old, given = _placeholders("state", state), _placeholders("input", inputs)
    changed, outputs = step(namespace, dict(old), dict(given))
    for name, value in changed.items():
        check_unchanged(f"state {name!r}", old[name].node, as_node(value))
    graph = Graph(
        state=tuple(x.node for x in old.values()),
        inputs=tuple(x.node for x in given.values()),
        updates=tuple(as_node(changed.get(name, x)) for name, x in old.items()),
        outputs=tuple(map(as_node, outputs)),
    )
    return validate_in_tests(graph)


def _placeholders(role: str, specs: Mapping[str, Spec]) -> dict[str, Traced]:
    return {
        name: Traced(build.placeholder(f"{role} {name}", tuple(shape), dtype))
        for name, (shape, dtype) in specs.items()
    }
