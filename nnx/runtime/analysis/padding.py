"""Finds the stacks of layers in which the padding of a sequence could count as data."""

from collections.abc import Iterator

from nnx.compiler.axes import MIXED, Axes, axis_of, follow
from nnx.compiler.graph import Node, dependents, walk, without_reshape
from nnx.compiler.traced import as_node
from nnx.layers.declarations import Inheritance
from nnx.runtime.analysis.provenance import Copies, without_broadcast
from nnx.runtime.analysis.recording import LayerCall, Recording, with_reshaped
from nnx.runtime.analysis.rows import constants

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
    sources = _time_axes(recording, inheritance)
    if all(axis is None or axis.length == 1 for axis in sources.values()):
        return None  # a single step has none to be mixed with
    delays = _delays(value, sources)
    # In training, random numbers differ from step to step. Evaluation is checked without them.
    axis = follow([value], sources, allow_positions=recording.shared.training, copies=delays)[value]
    if axis is None or (inheritance.mask is not None and axis == axis_of(value.shape, 1)):
        return None
    was_flat = all(source.ndim == 2 for source, mask in inheritance.sources if mask is not None)
    is_flat = len(value.shape) == 2 and value.shape[0] == recording.x.shape[0]
    if not is_flat or (axis == MIXED and not was_flat):
        return MIXES_PADDING
    return None if _ends_in_weights(recording, value) else HIDES_PADDING


def _time_axes(recording: Recording, inheritance: Inheritance) -> Axes:
    """Where the sources of a value, and their masks, have their steps."""
    masks = [as_node(mask) for _, mask in inheritance.sources if mask is not None]
    axes: Axes = {mask: axis_of(mask.shape, 1) for mask in masks}
    for place, (value, mask) in enumerate(inheritance.sources):
        source = as_node(value)
        # Data with no mask may be joined step by step to a padded sequence, as features are to
        # embedded ids. Of values (rows, n), only the layer's own input can be such data.
        has_steps = mask is not None or (
            (len(source.shape) > 2 or place == 0)
            and any(source.shape[:2] == other.shape for other in masks)
            and as_node(recording.x) in walk([source])
        )
        axes[source] = axis_of(source.shape, 1) if has_steps else None
    return with_reshaped(axes)


def _delays(value: Node, sources: Axes) -> dict[Node, Node]:
    """The nodes that move a source along time over zeros, if that source is zero at its padding.

    They read zeros beyond the ends of a row, however it is padded, as a convolution does.
    """
    moved = ((x, _delayed_source(x, sources)) for x in walk([value], stop=sources))
    return {x: source for x, source in moved if source is not None and _is_blanked(source, sources)}


def _delayed_source(x: Node, sources: Axes) -> Node | None:
    """The source that `x` crops and pads with zeros, losing only the steps that leave its ends."""
    if x in sources or len(x.shape) < 3:
        return None
    # Step t of `x` is step t + offset of `source`, for t from `start` up to `stop`.
    source, offset, start, stop = x, 0, 0, x.shape[1]
    while source not in sources:
        pieces = [piece for piece in source.inputs if not _is_zeros(piece)]
        if source.op == "slice" and source.attr[1][1] == 1 and _only_crops_time(source):
            offset += source.attr[1][0]
        elif source.op == "concat" and source.attr == 1 and len(pieces) == 1:
            earlier = source.inputs[: source.inputs.index(pieces[0])]
            offset -= sum(piece.shape[1] for piece in earlier)
        else:
            return None
        (source,) = pieces
        start, stop = max(start, -offset), min(stop, source.shape[1] - offset)
    keeps_the_rest = stop - start == x.shape[1] - abs(offset)
    return source if source.shape == x.shape and keeps_the_rest else None


def _only_crops_time(x: Node) -> bool:
    dims = enumerate(zip(x.attr, x.shape, x.inputs[0].shape, strict=True))
    return all(dim == 1 or (taken == (0, 1) and n == whole) for dim, (taken, n, whole) in dims)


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
        is_sequence = first.mask is not None and first.value.ndim > 2
        if is_sequence and _constants_of(first) != _constants_of(second):
            yield f"{recording.name(first.path)}: {MIXES_PADDING}"


def _constants_of(inheritance: Inheritance) -> set:
    sources = {as_node(x) for source in inheritance.sources for x in source if x is not None}
    return constants([as_node(inheritance.value)], stop=with_reshaped(dict.fromkeys(sources)))
