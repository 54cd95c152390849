"""Makes the batch axis of a static graph symbolic, by comparing traces at several batch sizes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnx.compiler.graph import Graph, Node
from nnx.errors import TraceError

BATCH_SIZES = (13, 37, 106)
"""Two fix each number as a linear function, and the third checks it. 1 would be simplified away."""


@dataclass(frozen=True)
class SymbolicInt:
    """The whole number `slope * rows + offset`."""

    slope: int
    offset: int


SymbolicShape = tuple[int | SymbolicInt, ...]


def _refusal(what: str) -> TraceError:
    return TraceError(
        f"export_onnx: {what} in a way that cannot be written for a free batch axis; "
        "let layers use the number of rows only in shapes, and treat every batch size alike"
    )


def generalize(values: Sequence[Any]) -> Any:
    """A value at any batch size, given its values at `BATCH_SIZES`. Tuples go item by item."""
    first = values[0]
    if all(value == first for value in values):
        return first
    if isinstance(first, tuple) and all(len(value) == len(first) for value in values):
        return tuple(generalize(items) for items in zip(*values, strict=True))
    if isinstance(first, int | float) and all(float(value).is_integer() for value in values):
        slope = int(values[1] - first) // (BATCH_SIZES[1] - BATCH_SIZES[0])
        offset = int(first) - slope * BATCH_SIZES[0]
        if [slope * rows + offset for rows in BATCH_SIZES] == list(values):
            return SymbolicInt(slope, offset)
    raise _refusal("a shape or a constant changes with the number of rows")


class SymbolicNode(NamedTuple):
    """One node as it appears in each trace. It reads like a `Node` with `SymbolicInt`s."""

    nodes: tuple[Node, ...]

    @property
    def op(self) -> str:
        return self.nodes[0].op

    @property
    def dtype(self) -> str:
        return self.nodes[0].dtype

    @property
    def shape(self) -> SymbolicShape:
        return generalize([x.shape for x in self.nodes])

    @property
    def attr(self) -> Any:
        return generalize([x.attr for x in self.nodes])

    @property
    def inputs(self) -> tuple["SymbolicNode", ...]:
        return _align(x.inputs for x in self.nodes)


def symbolic_graph(traces: Sequence[Graph]) -> Any:
    """A `Graph` of `SymbolicNode`s, from one trace for each of `BATCH_SIZES`."""
    fields: list[Any] = [_align(field) for field in zip(*traces, strict=True)]
    return Graph(*fields)


def _align(traces: Iterable[Sequence[Node]]) -> tuple[SymbolicNode, ...]:
    """Pair up the same nodes of each trace."""
    traces = list(traces)
    if len({tuple((x.op, x.dtype) for x in nodes) for nodes in traces}) > 1:
        raise _refusal("the operations change with the number of rows")
    return tuple(map(SymbolicNode, zip(*traces, strict=True)))
