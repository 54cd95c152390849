"""What a trace shows about a model's output: its range, and whether it is like an image."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnx.compiler import namespace as tracing
from nnx.compiler.graph import Node, dependents, walk
from nnx.compiler.traced import Traced, as_node
from nnx.kernels.activations import sigmoid, softmax
from nnx.runtime.analysis.recording import Recording

SQUASHING = {"Softmax": softmax, "Sigmoid": sigmoid}


def squashed_by(recording: Recording) -> str | None:
    """The layer whose softmax or sigmoid the output is. Equal nodes are one, so `is` finds it."""
    y = as_node(recording.y)
    while y.kind == "view":
        y = y.inputs[0]
    # In both formulas, the argument is two operands down from the exponential.
    exponential = next((x for x in reversed(walk([y])) if x.op == "exp"), None)
    if exponential is None:
        return None
    near = [x for operand in exponential.inputs[0].inputs for x in (operand, *operand.inputs)]
    for name, kernel in SQUASHING.items():
        if any(x.shape == y.shape and as_node(kernel(tracing, Traced(x))) is y for x in near):
            return f"layers.{recording.maker(y).path} ({name})"
    return None


class _Range(NamedTuple):
    """What a node depends on, back to the nearest weights, products and lookups."""

    sources: frozenset[Node] = frozenset()
    drivers: frozenset[Node] = frozenset()
    """Those sources by which it can be made to take any real value. Empty if it may be bounded."""


def bounded_by(recording: Recording) -> str | None:
    """The layer that bounds the output, unless the graph proves that it can take any value."""
    y = as_node(recording.y)
    ranges = _ranges([y], {})
    if ranges[y].drivers:
        return None
    while y.kind in ("view", "reduce", "assemble") or _only_rescales(y, ranges):
        varying = [x for x in y.inputs if ranges[x].sources] or y.inputs
        y = next(x for x in varying if not ranges[x].drivers)
    return str(recording.maker(y))


def _only_rescales(x: Node, ranges: dict[Node, _Range]) -> bool:
    return x.op == "multiply" and x.inputs[1].op == "full" and bool(ranges[x].sources)


def _ranges(results: Iterable[Node], given: dict[Node, _Range]) -> dict[Node, _Range]:
    ranges = dict(given)
    for x in walk(results, stop=given):
        if x in given:
            continue
        operands = [ranges[operand] for operand in x.inputs]
        if x.op in ("input", "matmul", "take", "item"):
            itself = frozenset([x])
            ranges[x] = _Range(itself, itself if _is_free(x, ranges) else frozenset())
        else:
            sources = frozenset().union(*(operand.sources for operand in operands))
            ranges[x] = _Range(sources, _drivers(x, operands))
    return ranges


def _is_free(x: Node, ranges: dict[Node, _Range]) -> bool:
    if x.op == "matmul":
        return any(ranges[operand].drivers for operand in x.inputs)
    if x.op == "take":
        return bool(ranges[x.inputs[0]].drivers)
    if x.op == "item":
        (scan,), body = x.inputs, x.inputs[0].attr.body
        pairs = zip((*body.state, *body.inputs), scan.inputs, strict=True)
        result = (*body.updates, *body.outputs)[x.attr]
        inner = _ranges([result], {inside: ranges[outside] for inside, outside in pairs})
        return bool(inner[result].drivers)
    return True


def _drivers(x: Node, operands: list[_Range]) -> frozenset[Node]:
    if x.op == "concat":  # constant pieces are the padding of windows
        operands = [piece for piece in operands if piece.sources]
    if x.op in ("add", "subtract") and all(operand.drivers for operand in operands):
        return operands[0].drivers | operands[1].drivers
    if x.op in ("add", "subtract", "multiply"):
        # One operand must be free to vary while the other stays put, as it is not in x * x.
        a, b = operands
        return (a.drivers - b.sources) | (b.drivers - a.sources)
    if x.op == "divide":
        return operands[0].drivers - operands[1].sources
    if x.op == "where":
        condition, a, b = operands
        either = a.drivers | b.drivers
        return either if a.drivers and b.drivers else either - condition.sources
    keeps_range = ("negative", "astype", "sinh", "maximum", "minimum", "concat")
    if (x.op in keeps_range or x.kind in ("view", "reduce")) and all(o.drivers for o in operands):
        return frozenset().union(*(operand.drivers for operand in operands))
    return frozenset()


def augmentation_faults(recording: Recording) -> Iterator[str]:
    """The layers that move pixels, in a training pass whose output has a place for each."""
    for path, image in recording.shared.declared.augmented:
        pixels, row = tuple(image.shape[1:3]), tuple(recording.y.shape[1:])
        like_image = row[:2] == pixels or (len(row) == 2 and row[0] == math.prod(pixels))
        if isinstance(image, Traced):
            y = as_node(recording.y)
            reached = y is image.node or y in dependents([y], {image.node})
            like_image = reached and (like_image or _keeps_places(y, image.node))
        if like_image:
            yield (
                f"{recording.name(path)}: moves the pixels of x, but the output has a value for "
                "each place in the image, and y would stay put; remove the layer, and move x and "
                "y together before they are passed to fit"
            )


def _keeps_places(y: Node, image: Node) -> bool:
    """Whether some path from `image` to `y` never sums it up into one vector for each row."""
    rows, spatial = image.shape[0], {image}
    for x in dependents([y], {image}):
        combines = x.kind in ("matmul", "reduce") or x.op in ("item", "slice")
        is_vector = x.size <= rows * (x.shape[-1] if x.shape else 1)
        if not spatial.isdisjoint(x.inputs) and not (combines and is_vector):
            spatial.add(x)
    return y in spatial
