"""Runs a graph on any Array API namespace, one operation at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nnx.arrays import Array, Namespace
from nnx.compiler.graph import Graph, Node, interpret
from nnx.compiler.ops import COMPARISONS, MAPS, REDUCTIONS
from nnx.kernels import primitives

Several = tuple[Array, ...]


def evaluate(
    xp: Namespace, graph: Graph, state: Sequence[Array], inputs: Sequence[Array], device: Any = None
) -> tuple[Several, Several]:
    """The graph's `(updates, outputs)`, given arrays for its state and inputs, in order.

    With the tracing namespace as `xp`, this inlines the graph into the one being traced.
    Constants are made on `device`, by default that of the first argument. A result may be a
    read-only view. Sums are left to `xp`: apply a `Blocking` first to keep long ones accurate.
    """
    arguments = (*state, *inputs)
    if device is None and arguments:
        device = arguments[0].device
    return interpret(graph, arguments, _Evaluator(xp, device).apply)


@dataclass(frozen=True)
class _Evaluator:
    xp: Namespace
    device: Any

    def apply(self, x: Node, operands: list[Any]) -> Any:
        return RULES[x.op](self, x, *operands)

    def dtype(self, x: Node) -> Any:
        if x.dtype == "int64":  # the default, unless 64-bit types are switched off, as in JAX
            return self.xp.arange(0, device=self.device).dtype
        return getattr(self.xp, x.dtype)

    def constant(self, x: Node) -> Array:
        values = x.value.item() if x.op == "full" else x.value.copy()
        array = self.xp.asarray(values, dtype=self.dtype(x), device=self.device)
        return self.xp.broadcast_to(array, x.shape)

    def elementwise(self, x: Node, *operands: Array) -> Array:
        function = getattr(self.xp, x.op)
        if x.inputs[-1].dtype == "bool" and x.op in (*COMPARISONS, "maximum", "minimum", "abs"):
            return self.on_booleans(x, function, *operands)
        return function(*operands)

    def on_booleans(self, x: Node, function: Callable[..., Array], *operands: Array) -> Array:
        """The standard does not order or multiply booleans, so they pass through integers."""
        xp = self.xp
        return xp.astype(function(*(xp.astype(a, xp.uint8) for a in operands)), self.dtype(x))

    def fmod(self, x: Node, a: Array, b: Array) -> Array:
        """The standard lacks it, but its `remainder` is as exact for positive operands."""
        xp = self.xp
        if hasattr(xp, "fmod"):
            return xp.fmod(a, b)
        return xp.copysign(xp.remainder(xp.abs(a), xp.abs(b)), a)

    def reduction(self, x: Node, source: Array) -> Array:
        function = getattr(self.xp, x.op)
        if x.dtype == "bool":
            return self.on_booleans(x, lambda numbers: function(numbers, axis=x.attr), source)
        if x.op in ("sum", "prod"):  # which would widen small integers
            return function(source, axis=x.attr, dtype=self.dtype(x))
        return function(source, axis=x.attr)

    def slice(self, x: Node, source: Array) -> Array:
        if x.shape == source.shape:  # a flip, which PyTorch cannot write with negative steps
            axes = tuple(axis for axis, (_, step) in enumerate(x.attr) if step < 0)
            return self.xp.flip(source, axis=axes)
        return source[x.slices]

    def take(self, x: Node, table: Array, indices: Array) -> Array:
        flat = self.xp.reshape(indices, (-1,))  # the standard takes one axis of indices
        return self.xp.reshape(self.xp.take(table, flat, axis=x.attr), x.shape)

    def scatter_add(self, x: Node, indices: Array, values: Array) -> Array:
        if x.attr is not None:
            raise NotImplementedError(f"only lowering knows a scatter that takes the {x.attr}")
        return primitives.scatter_add(self.xp, indices, values, x.shape[0])

    def windows(self, x: Node, image: Array) -> Array:
        stride, dilation = x.attr
        size = x.shape[1 + len(stride) : -1]
        return primitives.windows(self.xp, image, size, stride, dilation)

    def scan(self, x: Node, *operands: Array) -> Several:
        loop = x.attr
        carry, xs, captured = loop.split_operands(operands)

        def body(state: Several, slices: Several) -> tuple[Several, Several]:
            return interpret(loop.body, (*state, *slices, *captured), self.apply)

        carry, ys = primitives.scan(self.xp, body, carry, xs, loop.reverse)
        return (*carry, *ys)


RULES: dict[str, Callable[..., Any]] = {
    "full": _Evaluator.constant,
    "literal": _Evaluator.constant,
    "arange": lambda e, x: e.xp.arange(x.size, dtype=e.dtype(x), device=e.device),
    **dict.fromkeys(MAPS, _Evaluator.elementwise),
    "astype": lambda e, x, a: e.xp.astype(a, e.dtype(x)),
    "fmod": _Evaluator.fmod,
    "reshape": lambda e, x, a: e.xp.reshape(a, x.shape),
    "broadcast": lambda e, x, a: e.xp.broadcast_to(a, x.shape),
    "permute": lambda e, x, a: e.xp.permute_dims(a, x.attr),
    "slice": _Evaluator.slice,
    "windows": _Evaluator.windows,
    **dict.fromkeys(REDUCTIONS, _Evaluator.reduction),
    "matmul": lambda e, x, a, b: a @ b,
    "take": _Evaluator.take,
    "concat": lambda e, x, *pieces: e.xp.concat(pieces, axis=x.attr),
    "scatter_add": _Evaluator.scatter_add,
    "scan": _Evaluator.scan,
    "item": lambda e, x, results: results[x.attr],
    "guard": lambda e, x, a, condition: primitives.guard(e.xp, a, condition),
    "all_reduce": lambda e, x, a: primitives.all_reduce(e.xp, a, x.attr),
    "sloped": lambda e, x, y, *arguments: y,
    "tagged": lambda e, x, y, *inputs: y,
    "collective": lambda e, x, a: x.attr(a),
}
"""For each operation, `(evaluator, node, *operands' values) -> the node's value`."""
