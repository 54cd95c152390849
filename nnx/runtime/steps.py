"""Proofs about the steps of sequences: that padding changes nothing, and that pieces can stream."""

from collections.abc import Iterator

from nnx.compiler.axes import MIXED, Axes, axis_of, follow
from nnx.compiler.graph import Node, dependents, walk, without_reshape
from nnx.compiler.traced import as_node
from nnx.errors import InputError
from nnx.layers.base import is_within
from nnx.layers.declarations import Inheritance
from nnx.runtime.provenance import Copies, without_broadcast
from nnx.runtime.recording import LayerCall, Recording, with_reshaped
from nnx.runtime.rows import constants

MIXES_PADDING = (
    "mixes or moves the steps of a padded sequence, or depends on their positions, so the padding "
    "would count as data; pool or convolve it with a built-in layer, or in a layer of your own "
    "read scope.mask(x) and return scope.with_mask(y, mask)"
)
HIDES_PADDING = (
    "hides the padded steps from the loss or from later layers; remove it, as targets "
    "(rows, time) also suit an output (rows, time, 1), or follow it with a Dense"
)


def padding_faults(recording: Recording) -> Iterator[str]:
    """The ways in which padding could count as data in a trace, which may have ended early."""
    declared = recording.shared.declared
    copies = Copies(recording)
    for path, x in declared.searched_for_padding:
        if not copies.only_copies(as_node(x)):
            yield (
                f"{recording.name(path)}: follows a layer that changes the values, and with them "
                "the padding's; put the Masking first"
            )
    for inheritance in declared.inheritances:
        fault = _inheritance_fault(recording, inheritance)
        if fault is not None:
            yield f"{recording.name(inheritance.path)}: {fault}"
    if recording.mask is not None and recording.y.ndim == 2:
        yield f"{_flattener(recording.calls)}: {HIDES_PADDING}"


def _flattener(calls: list[LayerCall]) -> LayerCall:
    """The last layer that turned a padded sequence into (rows, time)."""
    flattening = (c for c in reversed(calls) if c.mask is not None and c.x.ndim > c.y.ndim == 2)
    return next(flattening, calls[-1])


def _inheritance_fault(recording: Recording, inheritance: Inheritance) -> str | None:
    value = as_node(inheritance.value)
    sources: Axes = {}
    for source, mask in inheritance.sources:
        sources[as_node(source)] = None if mask is None else axis_of(source.shape, 1)
        if mask is not None:
            sources[as_node(mask)] = axis_of(mask.shape, 1)
    if all(axis is None or axis.length == 1 for axis in sources.values()):
        return None  # a single step has none to be mixed with
    sources = with_reshaped(sources)
    delays = _delays(value, sources)
    # In training, random numbers differ from step to step. Evaluation is checked without them.
    axis = follow([value], sources, allow_positions=recording.shared.training, copies=delays)[value]
    if axis is None:
        return None
    if inheritance.mask is not None:
        return None if axis == axis_of(value.shape, 1) else MIXES_PADDING
    if axis == MIXED or len(value.shape) != 2 or value.shape[0] != recording.x.shape[0]:
        return MIXES_PADDING
    return None if _ends_in_weights(recording, value) else HIDES_PADDING


def _delays(value: Node, sources: Axes) -> dict[Node, Node]:
    """The nodes that move a source along time over zeros, if that source is zero at its padding.

    They read zeros beyond the ends of a row, however it is padded, as a convolution does.
    """
    delays = {}
    for x in walk([value], stop=sources):
        moved = x
        while moved not in sources and (inner := _slides_along_time(moved)) is not None:
            moved = inner
        if x is not moved and x.shape == moved.shape and _is_blanked(moved, sources):
            delays[x] = moved
    return delays


def _slides_along_time(x: Node) -> Node | None:
    """The one sequence that `x` crops or pads with zeros, by amounts that keep its steps' order."""
    if x.op == "slice" and all(step == 1 for _, step in x.attr):
        return x.inputs[0] if x.shape[2:] == x.inputs[0].shape[2:] else None
    pieces = [piece for piece in x.inputs if not _is_zeros(piece)]
    return pieces[0] if x.op == "concat" and x.attr == 1 and len(pieces) == 1 else None


def _is_blanked(x: Node, sources: Axes) -> bool:
    if x.op != "where" or sources.get(x) is None:
        return False
    return sources.get(without_broadcast(x.inputs[0])) is not None and _is_zeros(x.inputs[2])


def _is_zeros(x: Node) -> bool:
    return x.op == "full" and bool(x.value == 0)


def _ends_in_weights(recording: Recording, flattened: Node) -> bool:
    """Whether flattened steps go only into a product, whose weights then fix their number."""
    unweighted = {flattened}
    for x in dependents([as_node(call.y) for call in recording.calls], {flattened}):
        if x.op != "matmul" and not unweighted.isdisjoint(x.inputs):
            unweighted.add(x)
    for call in recording.calls:
        x, y = as_node(call.x), as_node(call.y)
        keeps_steps = y in unweighted or without_reshape(y) is without_reshape(x)
        if x in unweighted and keeps_steps and len(y.shape) > 2:
            return False
    return recording.error is not None or as_node(recording.y) not in unweighted


def length_faults(recording: Recording, other: Recording) -> Iterator[str]:
    """The layers that use the padded length as a number, given traces at two lengths."""
    pairs = zip(
        recording.shared.declared.inheritances, other.shared.declared.inheritances, strict=False
    )
    for first, second in pairs:
        if first.path != second.path:
            return
        if first.mask is not None and _constants_of(first) != _constants_of(second):
            yield f"{recording.name(first.path)}: {MIXES_PADDING}"


def _constants_of(inheritance: Inheritance) -> set:
    sources = {as_node(x) for source in inheritance.sources for x in source if x is not None}
    return constants([as_node(inheritance.value)], stop=with_reshaped(dict.fromkeys(sources)))


def check_streams(longer: Recording, shorter: Recording) -> None:
    """Refuse a layer that needs other steps but carries nothing, given traces of two pieces.

    A layer that carries its past is trusted, with all the layers inside it.
    """
    x = as_node(longer.x)
    carrying = tuple(longer.shared.declared.carrying)
    axes: Axes = {x: axis_of(x.shape, 1)}
    done: tuple[set[Node], set[Node]] = (set(), set())
    latest: set[Node] = set()  # values that stand for all steps so far, such as a last state
    for call, other in zip(longer.calls, shorter.calls, strict=False):
        y, has_steps = as_node(call.y), call.y.shape != other.y.shape
        if is_within(call.path, carrying):
            axes |= with_reshaped({y: axis_of(y.shape, 1) if has_steps else None})
            if not has_steps:
                latest.add(without_reshape(y))
        else:
            axes = _follow_steps(y, axes, latest)
            same_numbers = constants([y], done[0]) == constants([as_node(other.y)], done[1])
            if has_steps:
                is_right = axes[y] not in (None, MIXED) and latest.isdisjoint(walk([y]))
            else:
                is_right = axes[y] is None
            if not (is_right and same_numbers):
                raise stream_refusal(str(call))
        done[0].update(walk([y], done[0]))
        done[1].update(walk([as_node(other.y)], done[1]))


def stream_refusal(layer: str) -> InputError:
    return InputError(
        f"{layer}: looks at other steps, and streams and generate would show it only a piece at "
        "a time; keep its past with scope.carried and scope.carry, or call the model on whole "
        "sequences"
    )


def _follow_steps(y: Node, known: Axes, latest: set[Node]) -> Axes:
    """`follow`, but the last step may be picked out, since a piece ends where the whole does."""
    axes = follow([y], known)
    picks = [x for x in axes if x not in known and _is_last_step(x, axes)]
    latest.update(picks)
    return follow([y], known | dict.fromkeys(picks)) if picks else axes


def _is_last_step(x: Node, axes: Axes) -> bool:
    if x.op != "slice":
        return False
    shape, steps = x.inputs[0].shape, axes[x.inputs[0]]
    return any(
        axis_of(shape, dim) == steps and x.shape[dim] == 1 and start == shape[dim] - 1
        for dim, (start, _) in enumerate(x.attr)
    )
