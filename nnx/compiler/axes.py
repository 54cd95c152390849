"""Follows one axis through a graph, to prove that its entries do not affect each other.

The axis may be the rows of a batch or the steps of a sequence. It is held as a stride and a length
in an array's flat index, which a reshape does not change.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nnx.arrays import Shape
from nnx.compiler.graph import Node, walk


class Axis(NamedTuple):
    """The element at flat index `i` belongs to entry `i // stride % length`."""

    stride: int
    length: int


MIXED = Axis(0, 0)
"""Stands for the axis of a node in which an element may depend on several entries."""

Axes = dict[Node, Axis | None]
"""Where each node has the axis. None if the node does not depend on the sources."""


def axis_of(shape: Shape, dim: int) -> Axis:
    """Dimension `dim` of an array of this shape."""
    return Axis(math.prod(shape[dim + 1 :]), shape[dim])


def follow(
    results: Iterable[Node],
    sources: Mapping[Node, Axis | None],
    *,
    allow_positions: bool = False,
    copies: Mapping[Node, Node] | None = None,
) -> Axes:
    """Where the axis of `sources` lies in each node that `results` need.

    An `Axis` proves that each entry of the node depends only on the same entry of the sources.
    Unless `allow_positions`, it also proves that all entries are treated alike, as they are not
    in `x + arange(n)`. `copies` maps nodes to others of their shape, whose axis they are known
    to keep.
    """
    axes: Axes = dict(sources)
    _Follower(axes, allow_positions, copies or {}).visit(results)
    return axes


class _Place(NamedTuple):
    """An axis inside one dimension, which a reshape may have merged with others."""

    dim: int
    within: Axis

    def on(self, shape: Shape, dim: int | None = None) -> Axis:
        """The same part of a dimension, by default the same one, in an array of `shape`."""
        stride = axis_of(shape, self.dim if dim is None else dim).stride
        return Axis(stride * self.within.stride, self.within.length)


def _locate(shape: Shape, axis: Axis) -> _Place | None:
    """None if a reshape has split the axis over several dimensions."""
    for dim, length in enumerate(shape):
        stride, rest = divmod(axis.stride, axis_of(shape, dim).stride)
        if rest == 0 and length % (stride * axis.length) == 0:
            return _Place(dim, Axis(stride, axis.length))
    return None


def _agreed(axes: Iterable[Axis | None]) -> Axis | None:
    distinct = {axis for axis in axes if axis is not None}
    if len(distinct) > 1:
        return MIXED
    return distinct.pop() if distinct else None


class _Follower(NamedTuple):
    axes: Axes
    allow_positions: bool
    copies: Mapping[Node, Node]

    def visit(self, results: Iterable[Node]) -> None:
        for x in walk(results, stop=self.axes):
            if x not in self.axes:
                self.axes[x] = self._axis(x)

    def _axis(self, x: Node) -> Axis | None:
        if x in self.copies:
            self.visit([self.copies[x]])
            return self.axes[self.copies[x]]
        if x.op == "guard":  # its condition can stop the step, but changes no value
            return self.axes[x.inputs[0]]
        given = [self.axes[operand] for operand in x.inputs]
        if all(axis is None for axis in given):
            return None
        if MIXED in given:
            return MIXED
        if x.op == "item":
            return self._scan_results(x.inputs[0])[x.attr]
        if x.op == "scan":
            return Axis(1, 1)  # any axis will do: each of its items has its own
        pairs = enumerate(given)
        axis = _agreed(_through(x, i, axis) for i, axis in pairs if axis is not None)
        if axis is None or axis == MIXED or self.allow_positions:
            return axis
        others = [i for i, operand_axis in enumerate(given) if operand_axis is None]
        return axis if all(_operand_is_uniform(x, i, axis) for i in others) else MIXED

    def _scan_results(self, scan: Node) -> list[Axis | None]:
        """The axes of a loop's `(*carry, *ys)`. The carry is followed until it settles."""
        loop, body = scan.attr, scan.attr.body
        first, xs, captured = loop.split_operands(scan.inputs)
        inputs = [*map(self._sliced, xs), *(self.axes[x] for x in captured)]
        carry = [self.axes[x] for x in first]
        while True:
            sources = dict(zip((*body.state, *body.inputs), (*carry, *inputs), strict=True))
            inner = follow(
                (*body.updates, *body.outputs), sources, allow_positions=self.allow_positions
            )
            pairs = zip(carry, body.updates, strict=True)
            settled = [_agreed((axis, inner[update])) for axis, update in pairs]
            if settled == carry:  # stacking the ys adds an outer dimension, which keeps strides
                return [*carry, *(inner[y] for y in body.outputs)]
            carry = settled

    def _sliced(self, x: Node) -> Axis | None:
        """The axis in one slice of a loop's input. A loop along the axis itself mixes it."""
        axis = self.axes[x]
        if axis is None:
            return None
        return axis if math.prod(x.shape[1:]) % (axis.stride * axis.length) == 0 else MIXED


def _through(x: Node, index: int, axis: Axis) -> Axis:
    """Where the axis of operand number `index` lies in `x`."""
    if x.kind == "map" or x.op == "reshape":
        return axis
    place = _locate(x.inputs[index].shape, axis)
    rule = RULES.get(x.kind if x.kind == "reduce" else x.op)
    if place is None or rule is None:
        return MIXED
    dim = rule(x, index, place.dim)
    return MIXED if dim is None else place.on(x.shape, dim)


def _slice(x: Node, index: int, dim: int) -> int | None:
    is_whole = x.attr[dim] == (0, 1) and x.shape[dim] == x.inputs[0].shape[dim]
    return dim if is_whole else None


def _windows(x: Node, index: int, dim: int) -> int | None:
    image = x.inputs[0].shape
    if dim == len(image) - 1:
        return len(x.shape) - 1
    # As many positions as inputs means a window and a stride of 1.
    return dim if x.shape[dim] == image[dim] else None


def _reduce(x: Node, index: int, dim: int) -> int | None:
    return None if dim in x.attr else dim - sum(reduced < dim for reduced in x.attr)


def _matmul(x: Node, index: int, dim: int) -> int | None:
    summed = len(x.shape) - 1 if index == 0 else len(x.shape) - 2
    return None if dim == summed else dim


def _take(x: Node, index: int, dim: int) -> int | None:
    if index == 1:
        return x.attr + dim
    if dim == x.attr:
        return None
    return dim if dim < x.attr else dim + len(x.inputs[1].shape) - 1


RULES: dict[str, Callable[[Node, int, int], int | None]] = {
    "broadcast": lambda x, index, dim: dim,
    "permute": lambda x, index, dim: x.attr.index(dim),
    "slice": _slice,
    "windows": _windows,
    "reduce": _reduce,
    "matmul": _matmul,
    "take": _take,
    "concat": lambda x, index, dim: None if dim == x.attr else dim,
}
"""`(node, operand's number, operand's dimension) -> the node's dimension`, or None if mixed."""


def _operand_is_uniform(x: Node, index: int, axis: Axis) -> bool:
    """Whether an operand gives the same values to all entries of an axis of `x`."""
    operand = x.inputs[index]
    if x.kind == "map" or x.op == "reshape":
        return _is_uniform(operand, axis)
    place = _locate(x.shape, axis)
    rule = RULES.get(x.kind if x.kind == "reduce" else x.op)
    if place is None or rule is None:
        return False
    # The left operand of a product serves all its columns alike, and the right one all its rows.
    if x.op == "matmul" and place.dim == len(x.shape) - 1 - index:
        return True
    dims = [dim for dim in range(len(operand.shape)) if rule(x, index, dim) == place.dim]
    if not dims:
        return x.op == "take"  # the other operand of a gather supplies this dimension
    if operand.shape[dims[0]] == 1:
        return True
    return _is_uniform(operand, place.on(operand.shape, dims[0]))


def _is_uniform(x: Node, axis: Axis) -> bool:
    """Whether `x` is known to hold the same values in all entries of `axis`."""
    if x.kind == "leaf":
        return x.op == "full"
    if x.op == "guard":
        return _is_uniform(x.inputs[0], axis)
    if x.op == "broadcast" and _is_stretched(x, axis):
        return True
    return all(_operand_is_uniform(x, index, axis) for index in range(len(x.inputs)))


def _is_stretched(x: Node, axis: Axis) -> bool:
    """Whether a broadcast made all the dimensions that `axis` touches."""
    source: Sequence[int] = x.inputs[0].shape
    for dim, length in enumerate(source):
        stride = axis_of(x.shape, dim).stride
        overlaps = stride < axis.stride * axis.length and axis.stride < stride * length
        if length > 1 and overlaps:
            return False
    return True
