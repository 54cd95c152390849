"""Applies a traced function to a stack of arrays at once, as a Jacobian does to unit vectors."""

from collections.abc import Callable, Sequence
from typing import Any

from nnx.arrays import Array
from nnx.compiler import build, namespace
from nnx.compiler.derivatives.inner import InnerTrace
from nnx.compiler.evaluate import evaluate
from nnx.compiler.graph import Graph, Node, dependents
from nnx.compiler.rewrite import substitute
from nnx.compiler.traced import Traced, as_node
from nnx.kernels.primitives import Several, scan, scatter_add, windows

xp: Any = namespace


def vmap(function: Callable[..., Sequence[Array]], stacks: Sequence[Array]) -> list[Array]:
    """The stacked results of `function` for each entry of the traced `stacks`' first axis.

    What does not depend on the arguments is computed once.
    """
    count = stacks[0].shape[0]
    with InnerTrace(xp) as inner:
        stacked: dict[Node, Any] = {}
        for i, stack in enumerate(stacks):
            name = f"derivative {inner.depth} entry {i}"
            stacked[build.placeholder(name, stack.shape[1:], stack.node.dtype)] = stack
        results = [as_node(y) for y in function(*map(Traced, stacked))]
        for x in dependents(results, set(stacked)):
            operands = [stacked[a] if a in stacked else Traced(a) for a in x.inputs]
            stacked[x] = _apply(x, operands, [a in stacked for a in x.inputs], count)
        values = [stacked[y] if y in stacked else Traced(y) for y in results]
        pairs = zip(values, results, strict=True)
        return inner.results([xp.broadcast_to(value, (count, *y.shape)) for value, y in pairs])


def _apply(x: Node, operands: list[Any], is_stack: list[bool], count: int) -> Any:
    """The operation of `x`, where some operands have a further axis in front."""
    shape, first = (count, *x.shape), operands[0]
    if x.op == "scan":
        return _scan(x, operands, is_stack, count)
    if x.op == "item":
        return first[x.attr]
    if x.op == "matmul":
        return _matmul(first, operands[1], shape)
    if x.op == "take" and not is_stack[1]:
        return xp.take(first, operands[1], axis=x.attr + 1)
    if x.op == "scatter_add" and not is_stack[0]:
        rows = xp.reshape(xp.moveaxis(operands[1], 0, 1), (first.shape[0], -1))
        sums = scatter_add(xp, first, rows, x.shape[0])
        return xp.moveaxis(xp.reshape(sums, (x.shape[0], count, -1)), 1, 0)
    full = [xp.broadcast_to(a, (count, *b.shape)) for a, b in zip(operands, x.inputs, strict=True)]
    match x.kind if x.kind in ("map", "reduce") and x.op != "astype" else x.op:
        case "map":
            return Traced(build.elementwise(x.op, *(a.node for a in full)))
        case "astype":
            return xp.astype(first, x.dtype)
        case "reduce":
            return Traced(build.reduce(x.op, first.node, [axis + 1 for axis in x.attr]))
        case "reshape":
            return xp.reshape(first, shape)
        case "broadcast":
            return xp.broadcast_to(first, shape)
        case "permute":
            return xp.permute_dims(first, [0, *(axis + 1 for axis in x.attr)])
        case "slice":
            return first[(slice(None), *x.slices)]
        case "windows":
            images = xp.reshape(first, (-1, *first.shape[2:]))
            return xp.reshape(windows(xp, images, x.shape[1 + len(x.attr[0]) : -1], *x.attr), shape)
        case "concat":
            return xp.concat(full, axis=x.attr + 1)
        case "sloped":
            return full[0].nnx_with_slopes(x.attr, full[1:])
        case "tagged":
            return full[0]
    return _one_by_one(x, full)


def _matmul(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    if a.node.op == "broadcast" and a.node.inputs[0].shape[-1] > 1:
        a = Traced(a.node.inputs[0])  # equal rows need only one product
    return xp.broadcast_to(a @ b, shape)


def _one_by_one(x: Node, stacks: list[Array]) -> Array:
    """A loop over the stack, for the operations that cannot take a further axis."""
    distinct = dict(zip(x.inputs, stacks, strict=True))
    graph = Graph((), tuple(distinct), (), (x,))
    _, (ys,) = scan(xp, lambda _, xs: evaluate(xp, graph, (), xs), (), tuple(distinct.values()))
    return ys


def _scan(x: Node, operands: list[Array], is_stack: list[bool], count: int) -> list[Array]:
    """One loop, whose body takes stacks. Time stays the first axis of what is sliced."""
    loop, body = x.attr, x.attr.body
    first, xs, captured = loop.split_operands(operands)
    _, sliced_stacks, captured_stacks = loop.split_operands(is_stack)
    flags = (*[True] * len(first), *sliced_stacks, *captured_stacks)
    places = (*body.state, *body.inputs)

    def step(carry: Several, slices: Several) -> tuple[Several, Several]:
        values = dict(zip(places, (*carry, *slices, *captured), strict=True))
        varied = [place for place, flag in zip(places, flags, strict=True) if flag]

        def one(*arguments: Array) -> list[Traced]:
            given = values | dict(zip(varied, arguments, strict=True))
            nodes = {place: as_node(value) for place, value in given.items()}
            return [Traced(y) for y in substitute((*body.updates, *body.outputs), nodes)]

        results = vmap(one, [values[place] for place in varied])
        return tuple(results[: len(first)]), tuple(results[len(first) :])

    pairs = zip(first, body.state, strict=True)
    start = tuple(xp.broadcast_to(a, (count, *place.shape)) for a, place in pairs)
    xs = tuple(
        xp.moveaxis(a, 0, 1) if flag else a for a, flag in zip(xs, sliced_stacks, strict=True)
    )
    last, ys = scan(xp, step, start, xs, loop.reverse)
    return [*last, *(xp.moveaxis(y, 1, 0) for y in ys)]
