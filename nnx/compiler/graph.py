"""The graph: immutable nodes with static shapes, and one object for each distinct computation."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nnx.arrays import ANY_ROWS, Shape
from nnx.compiler.ops import KINDS, Kind
from nnx.errors import InputError

Value = TypeVar("Value")

MOST_VALUES = 1 << 48
"""In one array. No memory holds more, and arithmetic on sizes then stays within 64 bits."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """The result of one operation. Make nodes with `node`, so that equal ones are identical."""

    op: str
    inputs: tuple["Node", ...]
    shape: Shape
    dtype: str
    attr: Any
    kind: Kind
    size: int

    @property
    def value(self) -> np.ndarray:
        """The contents of a `literal` node, or the one value of a `full` node."""
        return np.frombuffer(self.attr, self.dtype).reshape(() if self.op == "full" else self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """What a `slice` node takes of its operand, as Python would write it."""
        slices = []
        for (start, step), count in zip(self.attr, self.shape, strict=True):
            last = start + step * (count - 1)
            stop = last + 1 if step > 0 else last - 1
            slices.append(slice(start, stop if stop >= 0 else None, step))  # -1 would wrap round
        return tuple(slices)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


class _Entry(weakref.ref[Node]):
    __slots__ = ("key",)
    key: Hashable


# Not a WeakValueDictionary, whose callback is Python code in which a Ctrl-C would be swallowed.
_nodes: dict[Hashable, _Entry] = {}
_dead: list[_Entry] = []
_lock = threading.RLock()


def _renew_lock() -> None:
    """The thread that held the lock during a fork does not exist in the child."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def node(op: str, inputs: Iterable[Node], shape: Shape, dtype: str, attr: Hashable = None) -> Node:
    """The node for this computation.

    Sharing nodes removes common subexpressions, and makes a graph its own cache key.
    """
    key = (op, tuple(inputs), shape, dtype, attr)
    with _lock:
        entry = _nodes.get(key)
        x = entry() if entry else None
        if x is None:
            _forget_dead_nodes()
            x = Node(*key, KINDS[op], math.prod(shape))
            check_size(shape)
            entry = _Entry(x, _dead.append)
            entry.key = key
            _nodes[key] = entry
    return x


def check_size(shape: Shape) -> None:
    if math.prod(shape) > MOST_VALUES and ANY_ROWS not in shape:
        raise InputError(
            f"an array of shape {shape} is over the limit of {MOST_VALUES:,} values; "
            "use smaller sizes"
        )


def _forget_dead_nodes() -> None:
    """A key holds its node's operands, so dropping one may add those to the list."""
    while _dead:
        entry = _dead.pop()
        if _nodes.get(entry.key) is entry:
            del _nodes[entry.key]
        del entry


def without_reshape(x: Node) -> Node:
    """The node whose elements, in row-major order, are those of `x`."""
    return x.inputs[0] if x.op == "reshape" else x


def walk(results: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """Every node that `results` need, operands first, looking no further than `stop`."""
    order, seen = [], set()
    stack = [(result, False) for result in reversed(list(results))]
    while stack:
        x, operands_done = stack.pop()
        if operands_done:
            order.append(x)
        elif x not in seen:
            seen.add(x)
            stack.append((x, True))
            if x not in stop:
                stack.extend((operand, False) for operand in reversed(x.inputs))
    return order


def dependents(results: Iterable[Node], sources: Collection[Node]) -> list[Node]:
    """The nodes that `results` need and whose values depend on `sources`, operands first."""
    varying, order = set(sources), []
    for x in walk(results, sources):
        if not varying.isdisjoint(x.inputs):
            varying.add(x)
            order.append(x)
    return order


def window_positions(image: Shape, size: Shape, stride: Shape, dilation: Shape) -> Shape:
    """How many windows fit along each spatial axis of (batch, *space, channels)."""
    axes = zip(image[1:-1], size, stride, dilation, strict=True)
    return tuple(len(range(0, length - (k - 1) * d, s)) for length, k, s, d in axes)


class Graph(NamedTuple):
    """A step: `updates[i]` replaces `state[i]`, and `outputs` are returned."""

    state: tuple[Node, ...]
    inputs: tuple[Node, ...]
    updates: tuple[Node, ...]
    outputs: tuple[Node, ...]

    def nodes(self) -> list[Node]:
        return walk((*self.updates, *self.outputs), {*self.state, *self.inputs})

    def __str__(self) -> str:
        given = {*self.state, *self.inputs}
        names: dict[Node, str] = {}
        lines: list[str] = []
        for x in self.nodes():
            if x.op == "full":
                names[x] = str(x.value)
                continue
            names[x] = f"%{len(lines)}"
            if x in given:
                text = f"input({x.attr!r})" if x.op == "input" else "captured"
            else:
                text = _describe(x, [names[operand] for operand in x.inputs])
            lines.append(f"{names[x]}: {x.dtype}{list(x.shape)} = {text}")
        pairs = zip(self.state, self.updates, strict=True)
        lines += [f"{old.attr!r} <- {names[new]}" for old, new in pairs if new is not old]
        return "\n".join([*lines, f"return {', '.join(names[x] for x in self.outputs)}"])


def _describe(x: Node, operands: list[str]) -> str:
    if x.op == "scan":
        return f"scan({', '.join(operands)})\n{x.attr.body}".replace("\n", "\n    ")
    attr = [] if x.attr is None or x.op == "literal" else [str(x.attr)]
    return f"{x.op}({', '.join([*operands, *attr])})"


class Scan(NamedTuple):
    """A loop. The body's state is the carry; its inputs are slices of `xs`, then captured nodes."""

    body: Graph
    sliced: int
    """The number of `xs`."""
    length: int
    reverse: bool

    def split_operands(self, operands: Sequence[Value]) -> tuple[tuple[Value, ...], ...]:
        """The scan node's operands, or values for them, as `(carry, xs, captured)`."""
        carried = len(self.body.state)
        end = carried + self.sliced
        return tuple(operands[:carried]), tuple(operands[carried:end]), tuple(operands[end:])

    def result_types(self) -> list[tuple[Shape, str]]:
        """The shape and dtype of each of `(*carry, *ys)`."""
        carry = [(x.shape, x.dtype) for x in self.body.state]
        return carry + [((self.length, *y.shape), y.dtype) for y in self.body.outputs]


def interpret(
    graph: Graph, arguments: Sequence[Value], apply: Callable[[Node, list[Value]], Value]
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Give each node the value `apply(node, its operands' values)`; return `(updates, outputs)`.

    `arguments` are the values of the state and then the inputs. A value can be anything: an
    array, a node of another graph, or a name in an exported file. Each is dropped after its
    last use. For a scan, `apply` calls this function on the body.
    """
    values = dict(zip((*graph.state, *graph.inputs), arguments, strict=True))
    nodes = [x for x in graph.nodes() if x not in values]
    results = {*graph.updates, *graph.outputs}
    last_user = {operand: x for x in nodes for operand in x.inputs}
    for x in nodes:
        values[x] = apply(x, [values[operand] for operand in x.inputs])
        for operand in x.inputs:
            if last_user[operand] is x and operand not in results:
                values.pop(operand, None)  # a node may use one operand twice
    return tuple(values[x] for x in graph.updates), tuple(values[x] for x in graph.outputs)
