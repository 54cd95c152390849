"""Makes graph nodes, simplifying as it goes: constants fold, and no-ops are left out."""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nnx.arrays import Shape
from nnx.compiler.graph import Graph, Node, Scan, dependents, node, without_reshape
from nnx.compiler.ops import COMPARISONS, is_float

RIGHT_IDENTITY = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1, "floor_divide": 1}
"""The second operand that makes an operation a no-op. Unlike in NumPy, -0.0 + 0 stays -0.0."""

_loop_depth = ContextVar("loop_depth", default=0)

derivative_depth = ContextVar("derivative_depth", default=0)
"""How many derivatives are being taken, one inside another."""


def nesting() -> int:
    """How many loops and derivatives, each with its own placeholders, are being traced."""
    return _loop_depth.get() + derivative_depth.get()


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    """NumPy works a name out anew each time, which would be much of the time of a trace."""
    return np.dtype(dtype).name


def placeholder(name: str, shape: Shape, dtype: str) -> Node:
    """An argument of a graph or of a loop's body."""
    return node("input", (), shape, dtype, name)


def full(value: Any, shape: Shape, dtype: str) -> Node:
    with np.errstate(over="ignore"):
        return node("full", (), shape, dtype, np.array(value, dtype).tobytes())


def literal(values: np.ndarray) -> Node:
    dtype = dtype_name(values.dtype)
    if values.size <= 1:
        return full(values.item() if values.size else 0, values.shape, dtype)
    return node("literal", (), values.shape, dtype, values.astype(dtype, copy=False).tobytes())


def elementwise(op: str, *operands: Node) -> Node:
    """An operation on operands of one shape and, apart from a condition, one dtype."""
    first, last = operands[0], operands[-1]
    dtype = "bool" if op in COMPARISONS else last.dtype
    if op == "where" and first.op == "full":
        return operands[1] if first.value else last
    if all(x.op == "full" for x in operands):
        with np.errstate(all="ignore"):
            return full(getattr(np, op)(*(x.value for x in operands)), last.shape, dtype)
    if op in ("add", "multiply", "maximum", "minimum") and first.op == "full":  # they commute
        return elementwise(op, last, first)
    if op in RIGHT_IDENTITY and last.op == "full" and last.value == RIGHT_IDENTITY[op]:
        return first
    return node(op, operands, last.shape, dtype)


def astype(x: Node, dtype: str) -> Node:
    if x.dtype == dtype:
        return x
    if x.op == "full":
        with np.errstate(all="ignore"):
            return full(x.value.astype(dtype), x.shape, dtype)
    if dtype == "bool":
        return elementwise("not_equal", x, full(0, x.shape, x.dtype))
    return node("astype", (x,), x.shape, dtype)


def view(op: str, x: Node, shape: Shape, attr: Any = None) -> Node:
    if x.op == "full":
        return full(x.value, shape, x.dtype)
    if 0 in shape:
        return full(0, shape, x.dtype)
    return node(op, (x,), shape, x.dtype, attr)


def reshape(x: Node, shape: Shape) -> Node:
    x = without_reshape(x)
    return x if shape == x.shape else view("reshape", x, shape)


def broadcast(x: Node, shape: Shape) -> Node:
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return x if shape == x.shape else view("broadcast", x, shape)


def permute(x: Node, axes: Sequence[int]) -> Node:
    if x.op == "permute":
        x, axes = x.inputs[0], [x.attr[axis] for axis in axes]
    if list(axes) == sorted(axes):
        return x
    return view("permute", x, tuple(x.shape[axis] for axis in axes), tuple(axes))


def select(x: Node, ranges: Sequence[range]) -> Node:
    """The entries of `x` whose position on each axis is in that axis's range."""
    if all(r == range(n) for r, n in zip(ranges, x.shape, strict=True)):
        return x
    return view("slice", x, tuple(map(len, ranges)), tuple((r.start, r.step) for r in ranges))


def concat(pieces: Sequence[Node], axis: int) -> Node:
    first = pieces[0]
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in pieces), *first.shape[axis + 1 :])
    pieces = [x for x in pieces if x.size]
    if len(pieces) <= 1:
        return pieces[0] if pieces else full(0, shape, first.dtype)
    return node("concat", pieces, shape, first.dtype, axis)


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    count = math.prod(x.shape[axis] for axis in axes)
    if x.size == 0:
        return full(1 if op == "prod" else 0, shape, x.dtype)
    if count == 1:
        return reshape(x, shape)
    return node(op, (x,), shape, x.dtype, tuple(sorted(axes)))


def matmul(a: Node, b: Node) -> Node:
    """(..., m, k) @ (..., k, n) with equal leading axes and dtypes."""
    shape = (*a.shape[:-1], b.shape[-1])
    if a.size == 0 or b.size == 0:
        return full(0, shape, a.dtype)
    if a.shape[-1] == 1:
        return elementwise("multiply", broadcast(a, shape), broadcast(b, shape))
    return node("matmul", (a, b), shape, a.dtype)


def scan(
    body: Callable[[Sequence[Node], Sequence[Node]], Sequence[Sequence[Node]]],
    carry: Sequence[Node],
    xs: Sequence[Node],
    reverse: bool,
) -> Node:
    """The loop `carry, ys[t] = body(carry, xs[t])`. Read its results with `scan_results`."""
    # Equal nodes are one object, so nested loops need different names for their placeholders.
    depth = _loop_depth.get()
    state = tuple(
        placeholder(f"loop {depth} carry {i}", x.shape, x.dtype) for i, x in enumerate(carry)
    )
    slices = tuple(
        placeholder(f"loop {depth} slice {i}", x.shape[1:], x.dtype) for i, x in enumerate(xs)
    )
    token = _loop_depth.set(depth + 1)
    try:
        updates, ys = body(state, slices)
    finally:
        _loop_depth.reset(token)
    captured = _loop_invariants((*updates, *ys), {*state, *slices})
    graph = Graph(state, (*slices, *captured), tuple(updates), tuple(ys))
    loop = Scan(graph, len(xs), xs[0].shape[0], reverse)
    return node("scan", (*carry, *xs, *captured), (), "bool", loop)


def _loop_invariants(results: Sequence[Node], placeholders: set[Node]) -> tuple[Node, ...]:
    """What a body uses that is the same in every iteration, and so is computed once, outside."""
    inside = dependents(results, placeholders)
    varying = placeholders.union(inside)
    used = [*results, *(operand for x in inside for operand in x.inputs)]
    invariants = []
    for x in used:
        if x not in varying:
            while x.op in ("reshape", "broadcast"):  # free inside the loop, a copy outside it
                x = x.inputs[0]
            if x.op not in ("full", "arange"):
                invariants.append(x)
    return tuple(dict.fromkeys(invariants))


def scan_results(loop: Node) -> list[Node]:
    """The nodes for all of a scan's `(*carry, *ys)`."""
    types = loop.attr.result_types()
    return [node("item", (loop,), shape, dtype, i) for i, (shape, dtype) in enumerate(types)]


def with_operands(x: Node, operands: Sequence[Node]) -> Node:
    """The operation of `x`, simplified again, on operands of the same shapes and dtypes.

    Not for a scan, whose body also refers to the operands that it captures.
    """
    if tuple(operands) == x.inputs:
        return x
    if x.op == "astype":
        return astype(operands[0], x.dtype)
    if x.kind == "map":
        return elementwise(x.op, *operands)
    if x.op == "reshape":
        return reshape(operands[0], x.shape)
    if x.op == "permute":
        return permute(operands[0], x.attr)
    if x.kind == "view":
        return view(x.op, operands[0], x.shape, x.attr)
    return node(x.op, operands, x.shape, x.dtype, x.attr)


def identity(reduction: str, dtype: str) -> float:
    """The value that a reduction starts from."""
    if reduction in ("sum", "prod"):
        return 1 if reduction == "prod" else 0
    if dtype == "bool":
        return reduction == "min"
    if is_float(dtype):
        return math.inf if reduction == "min" else -math.inf
    return np.iinfo(dtype).max if reduction == "min" else np.iinfo(dtype).min
