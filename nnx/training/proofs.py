"""What the traced code of a loss shows about it. Built-in and custom losses are treated alike."""

from collections.abc import Sequence

from nnx.arrays import Array, Namespace, Spec
from nnx.compiler import build, namespace
from nnx.compiler.graph import Node, walk
from nnx.compiler.ops import COMPARISONS
from nnx.compiler.traced import Traced, as_node
from nnx.losses.base import Loss, values_and_gradient
from nnx.losses.metrics import Metric
from nnx.runtime.structure import keeps_rows_apart


def scores_rows_apart(loss: Loss, metrics: Sequence[Metric], output: Spec, y: Spec) -> bool:
    """Whether each row is scored on its own, so a batch may have fillers. Specs are of one row."""
    functions = [metric.function for metric in metrics if metric.function]

    def scores(xp: Namespace, output: Array, y: Array) -> tuple[Array, ...]:
        target = loss.target(xp, output, y)
        results = [function(xp, output, target) for function in functions]
        if not loss.separate_rows:
            results += values_and_gradient(xp, loss, output, target)
            results.append(loss.counted(xp, output, target))
        return tuple(result for result in results if result is not None)

    return (loss.separate_rows and not functions) or keeps_rows_apart(scores, [output, y])


def fits_differences(loss: Loss, output: Spec, y: Spec) -> bool:
    """Whether the loss depends only on `output - target`, and predicts the output itself.

    Only then does it mean the same on targets that have been shifted and scaled.
    """
    if loss.shift_invariant:
        return True
    outputs, targets = (
        Traced(build.placeholder(name, (2, *spec.shape), output.dtype))
        for name, spec in (("output", output), ("target", y))
    )
    try:
        results = [as_node(x) for x in values_and_gradient(namespace, loss, outputs, targets)]
        predicted = as_node(loss.predict(namespace, outputs))
    except Exception:  # code that only runs eagerly may fail in any way, and proves nothing
        return False
    return predicted is outputs.node and _only_subtracts(results, outputs.node, targets.node)


def _only_subtracts(results: list[Node], output: Node, target: Node) -> bool:
    shifted = {output, target}  # the nodes that move when both are moved by a constant
    for x in walk(results):
        moved = [operand in shifted for operand in x.inputs]
        if not any(moved):
            continue
        if x.kind == "view" or (all(moved) and x.op in ("maximum", "minimum", "astype")):
            shifted.add(x)
        elif not (all(moved) and x.op in ("subtract", *COMPARISONS)):
            return False
    used = {operand for x in walk(results) for operand in x.inputs}
    return shifted.isdisjoint(results) and output in used
