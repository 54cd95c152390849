"""Proofs that the rows of a batch are independent, so that it can be filled up to any size."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence

from nnx.arrays import Array, Spec
from nnx.compiler import namespace as tracing
from nnx.compiler.axes import axis_of, follow
from nnx.compiler.graph import Node, walk
from nnx.compiler.ops import is_float
from nnx.compiler.traced import as_node
from nnx.runtime.analysis.recording import Recording, placeholder

ROW_COUNTS = (2, 7)
"""A constant that differs between traces at these batch sizes depends on the number of rows."""


def keeps_rows_apart(function: Callable[..., tuple[Array, ...]], specs: Sequence[Spec]) -> bool:
    """Whether each row of `function(xp, *arrays)` depends on that row of the arrays alone.

    `specs` are those of one row of each array. False if the function cannot be traced.
    """
    seen = []
    for rows in ROW_COUNTS:
        arrays = [
            placeholder(f"argument {i}", (rows, *shape), dtype)
            for i, (shape, dtype) in enumerate(specs)
        ]
        try:
            results = [as_node(result) for result in function(tracing, *arrays)]
        except Exception:  # code that needs values can fail in any way
            return False
        if not _are_by_row(results, [x.node for x in arrays], {}, allow_positions=False):
            return False
        seen.append(constants(results))
    return seen[0] == seen[1]


def trains_rows_apart(recordings: Sequence[Recording]) -> bool:
    """Whether rows of weight 0 would change nothing, given training passes at `ROW_COUNTS`."""
    seen = []
    for recording in recordings:
        if recording.error is not None or recording.shared.new_state:
            return False
        x, y = as_node(recording.x), as_node(recording.y)
        results = [y, *recording.losses]
        shifts = {as_node(a): as_node(b) for a, b in recording.shared.declared.shifts}
        # Random numbers depend on a row's position, which rows added after it do not change.
        if not _are_by_row(results, [x], shifts, allow_positions=True):
            return False
        dy = placeholder("dy", y.shape, y.dtype)
        weights = recording.shared.loss_gradient = placeholder("weights", y.shape[:1], y.dtype)
        try:
            recording.backward(dy)
        except Exception:  # training will raise it, if the backward pass is at fault
            return False
        grads = [as_node(grad) for grad in recording.shared.grads.values()]
        # A backward pass may add a term of its own, such as a penalty on each row's activations.
        if not _zero_nodes(grads, {dy.node, weights.node}).issuperset(grads):
            return False
        unshifted = constants([*results, *shifts.values()], stop=shifts)
        seen.append((unshifted, _float_constants(grads)))
    return seen[0] == seen[1]


def adds_losses_by_row(recordings: Sequence[Recording]) -> bool:
    """Whether each row's added losses depend on that row alone, given passes at `ROW_COUNTS`."""
    for recording in recordings:
        if recording.error is not None:
            return False
        if not _are_by_row(recording.losses, [as_node(recording.x)], {}, allow_positions=False):
            return False
    return constants(recordings[0].losses) == constants(recordings[1].losses)


def _are_by_row(
    results: list[Node], arguments: list[Node], shifts: Mapping[Node, Node], allow_positions: bool
) -> bool:
    sources = {x: axis_of(x.shape, 0) for x in arguments}
    axes = follow(results, sources, allow_positions=allow_positions, copies=shifts)
    rows = arguments[0].shape[:1]
    return all(y.shape[:1] == rows and axes[y] in (None, axis_of(y.shape, 0)) for y in results)


def _with_loop_bodies(results: Iterable[Node], stop: Collection[Node]) -> Iterable[Node]:
    for x in walk(results, stop):
        if x not in stop:
            yield x
            if x.op == "scan":
                yield from _with_loop_bodies(x.attr.body.updates + x.attr.body.outputs, x.inputs)


def constants(results: Iterable[Node], stop: Collection[Node] = ()) -> set[Hashable]:
    """The numbers that go into `results`: constants, and the lengths of sums and products."""
    numbers: set[Hashable] = set()
    for x in _with_loop_bodies(results, stop):
        if x.op in ("full", "literal"):
            numbers.add((x.dtype, x.attr))
        elif x.kind == "reduce":
            numbers.add(x.inputs[0].size // x.size)
        elif x.op == "matmul":
            numbers.add(x.inputs[0].shape[-1])
    return numbers


def _float_constants(results: Iterable[Node]) -> set[bytes]:
    """A gradient sums over the rows and may index them, but must not be scaled by their number."""
    nodes = _with_loop_bodies(results, ())
    return {x.attr for x in nodes if x.op in ("full", "literal") and is_float(x.dtype)}


def _zero_nodes(results: Iterable[Node], given: set[Node]) -> set[Node]:
    """The nodes that are all zeros if the `given` ones are, and all others are finite."""
    zeros = set(given)
    for x in walk(results, stop=given):
        if x not in given and _is_zero(x, zeros):
            zeros.add(x)
    return zeros


def _is_zero(x: Node, zeros: set[Node]) -> bool:
    operands = [operand in zeros for operand in x.inputs]
    if x.op == "full":
        return bool(x.value == 0)
    if x.op in ("multiply", "matmul"):
        return any(operands)
    if x.op in ("divide", "take", "guard"):
        return operands[0]
    if x.op == "scatter_add":
        return operands[1]
    if x.op == "where":
        # A gather gives NaN for an index that is out of range, which stops training in any case.
        return all(n in zeros or _is_nan(n) for n in x.inputs[1:])
    if x.op == "item":
        return _zero_results(x.inputs[0], zeros)[x.attr]
    linear = ("add", "subtract", "negative", "astype", "concat")
    return (x.op in linear or x.kind in ("view", "reduce")) and all(operands)


def _is_nan(x: Node) -> bool:
    return x.op == "full" and bool(x.value != x.value)


def _zero_results(scan: Node, zeros: set[Node]) -> list[bool]:
    """For each of a loop's `(*carry, *ys)`. The carry counts as zero only if all of it stays so."""
    body = scan.attr.body
    pairs = zip((*body.state, *body.inputs), scan.inputs, strict=True)
    results = (*body.updates, *body.outputs)
    inner = _zero_nodes(results, {inside for inside, outside in pairs if outside in zeros})
    stays_zero = inner.issuperset((*body.state, *body.updates))
    return [stays_zero and result in inner for result in results]
