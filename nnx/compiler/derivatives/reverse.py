"""Reverse mode: the gradients of the arguments, given those of the results."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any, Literal

from nnx.arrays import Array, Namespace, Shape
from nnx.compiler import build, namespace
from nnx.compiler.derivatives.inner import InnerTrace, check_floats, or_zeros, run_body
from nnx.compiler.derivatives.slopes import finite_unless, has_slopes, slope, varying_operands
from nnx.compiler.graph import Node, walk
from nnx.compiler.ops import is_float
from nnx.compiler.traced import Traced, as_node
from nnx.kernels.primitives import Several, pad, scan, scatter_add

xp: Any = namespace

Written = Mapping[Node, Callable[[Traced], Sequence[Traced | None]]]
"""For "tagged" nodes, a function from their gradient to those of their operands after the first."""

Guard = Literal["branches", "all", "none"]
"""The operations that keep a gradient of 0 from becoming NaN: those that a choice can discard."""

CHOICES = ("where", "maximum", "minimum")

PARTIAL = (
    *("divide", "pow", "fmod", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10"),
    *("asin", "acos", "sinh", "cosh"),
)
"""The operations that make NaN or infinity of ordinary numbers."""


def vjp(
    outer: Namespace,
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    cotangents: Sequence[Array | float | None],
    guard: Guard = "branches",
) -> tuple[list[Array], list[Array]]:
    """The results of `function(*arguments)`, and the gradients of `sum(results * cotangents)`.

    `function` is given traced arrays, whatever the namespace `outer` is.
    """
    with InnerTrace(outer) as inner:
        sources = [inner.lift(x).node for x in arguments]
        check_floats("the input", sources)
        results = [as_node(y) for y in function(*map(Traced, sources))]
        pairs = zip(results, cotangents, strict=True)
        seeds = [(y, inner.lift_like(dy, y)) for y, dy in pairs if dy is not None]
        check_floats("the output", [y for y, _ in seeds])
        totals = gradients(seeds, sources, {}, guard)
        values = inner.results([*map(Traced, results), *map(or_zeros, totals, sources)])
    return values[: len(results)], values[len(results) :]


def gradients(
    seeds: Sequence[tuple[Node, Traced]],
    sources: Sequence[Node],
    written: Written,
    guard: Guard = "branches",
) -> list[Traced | None]:
    """Of the placeholders `sources`, given pairs of a node and its gradient. None if it is zero."""
    order = walk(y for y, _ in seeds)
    active = {*sources, *written}
    for x in order:
        if any(x.inputs[i] in active for i in varying_operands(x)):
            active.add(x)
    in_branch = {y for y, _ in seeds} if guard == "all" else set()
    totals: dict[Node, Any] = {}

    def accumulate(terms: Iterable[tuple[Node, Traced | None]]) -> None:
        for x, term in terms:
            if term is not None and x in active:
                totals[x] = totals[x] + term if x in totals else term

    accumulate(seeds)
    for x in reversed(order):
        if x not in totals or x.op == "input":
            continue
        dy, places = totals.pop(x), [i for i in varying_operands(x) if x.inputs[i] in active]
        is_guarded = guard != "none" and (x in in_branch or _chooses(x))
        if is_guarded:
            in_branch.update(x.inputs)
        if x in written:
            accumulate(zip(x.inputs[1:], written[x](dy), strict=True))
        elif x.op == "item":  # a scan's gradient is a dict, by the number of the result
            totals.setdefault(x.inputs[0], {})[x.attr] = dy
        elif x.op == "scan":
            terms = _scan(x, dy, places, "all" if is_guarded else "none")
            accumulate((x.inputs[i], term) for i, term in terms.items())
        else:
            accumulate((x.inputs[i], _term(x, i, dy, x in in_branch)) for i in places)
    return [totals.get(x) for x in sources]


def _chooses(x: Node) -> bool:
    return x.op in CHOICES or (x.op == "scan" and any(map(_chooses, x.attr.body.nodes())))


def _term(x: Node, i: int, dy: Array, in_branch: bool) -> Array:
    """What `x` adds to the gradient of its operand `i`."""
    if has_slopes(x):
        dy, factor = xp.expand_dims(dy, x.attr) if x.kind == "reduce" else dy, slope(x, i)
        if in_branch and x.op not in CHOICES:
            factor = finite_unless(dy != 0, factor)
        return dy * factor
    if x.op == "matmul":
        other = Traced(x.inputs[1 - i])
        if in_branch and any(node.op in PARTIAL for node in walk([other.node])):
            other = finite_unless(xp.any(dy != 0, axis=-1 if i == 1 else -2, keepdims=True), other)
        return dy @ other.mT if i == 0 else other.mT @ dy
    return TRANSPOSES[x.op](x, i, dy)


def _where(x: Node, i: int, dy: Array) -> Array:
    condition = Traced(x.inputs[0])
    return xp.where(condition, dy, 0.0) if i == 1 else xp.where(condition, 0.0, dy)


def _broadcast(x: Node, i: int, dy: Array) -> Array:
    stretched = tuple(axis for axis, n in enumerate(x.inputs[0].shape) if n != x.shape[axis])
    return xp.sum(dy, axis=stretched, keepdims=True)


def _concat(x: Node, i: int, dy: Array) -> Array:
    start = sum(piece.shape[x.attr] for piece in x.inputs[:i])
    return dy[(*[slice(None)] * x.attr, slice(start, start + x.inputs[i].shape[x.attr]))]


def _unslice(values: Array, ranges: Sequence[tuple[int, int]], shape: Shape) -> Array:
    """Zeros of `shape`, with `values` from `start` on in steps of `step` along each axis."""
    for axis, (start, step) in enumerate(ranges):
        count, earlier = values.shape[axis], [(0, 0)] * axis
        if step < 0:
            values, start, step = xp.flip(values, axis=axis), start + step * (count - 1), -step
        if step > 1 and count > 1:
            spaced = pad(xp, xp.expand_dims(values, axis + 1), [*earlier, (0, 0), (0, step - 1)])
            spaced = xp.reshape(spaced, (*values.shape[:axis], -1, *values.shape[axis + 1 :]))
            values = spaced[(*[slice(None)] * axis, slice((count - 1) * step + 1))]
        values = pad(xp, values, [*earlier, (start, shape[axis] - start - values.shape[axis])])
    return values


def _windows(x: Node, i: int, dy: Array) -> Array:
    """Each tap of the window reads a strided slice of the image."""
    stride, dilation = x.attr
    terms = []
    for tap in itertools.product(*map(range, x.shape[1 + len(stride) : -1])):
        space = [(k * d, s) for k, d, s in zip(tap, dilation, stride, strict=True)]
        values = dy[(..., *tap, slice(None))]
        terms.append(_unslice(values, [(0, 1), *space, (0, 1)], x.inputs[0].shape))
    return reduce(add, terms)


def _take(x: Node, i: int, dy: Array) -> Array:
    (table, indices), axis = x.inputs, x.attr
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    rows = xp.moveaxis(xp.reshape(dy, (*before, indices.size, *after)), axis, 0)
    flat = xp.reshape(Traced(indices), (-1,))
    sums = scatter_add(xp, flat, xp.reshape(rows, (indices.size, -1)), table.shape[axis])
    return xp.moveaxis(xp.reshape(sums, (-1, *before, *after)), 0, axis)


def _same_operation(x: Node, i: int, dy: Array) -> Array:
    return Traced(build.with_operands(x, [dy.node, *x.inputs[1:]]))


TRANSPOSES: dict[str, Callable[[Node, int, Array], Array]] = {
    "add": lambda x, i, dy: dy,
    "subtract": lambda x, i, dy: dy if i == 0 else -dy,
    "negative": _same_operation,
    "astype": lambda x, i, dy: xp.astype(dy, x.inputs[0].dtype),
    "where": _where,
    "reshape": lambda x, i, dy: xp.reshape(dy, x.inputs[0].shape),
    "broadcast": _broadcast,
    "permute": lambda x, i, dy: xp.moveaxis(dy, range(dy.ndim), x.attr),
    "slice": lambda x, i, dy: _unslice(dy, x.attr, x.inputs[0].shape),
    "windows": _windows,
    "sum": lambda x, i, dy: xp.broadcast_to(xp.expand_dims(dy, x.attr), x.inputs[0].shape),
    "take": _take,
    "concat": _concat,
    "scatter_add": lambda x, i, dy: xp.take(dy, Traced(x.inputs[0]), axis=0),
    "guard": _same_operation,
    "all_reduce": _same_operation,  # what is differentiated is the sum of the processes' losses
    "collective": _same_operation,
    "tagged": lambda x, i, dy: dy,
}
"""For each linear operation, `(node, operand's place, node's gradient) -> operand's gradient`."""


def _scan(x: Node, dys: dict[int, Traced], places: list[int], guard: Guard) -> dict[int, Traced]:
    """One loop keeps each iteration's carry. A second goes back, redoing and reversing the body."""
    loop = x.attr
    first, xs, captured = loop.split_operands([Traced(operand) for operand in x.inputs])
    count = len(first)
    carried, sliced, outside = loop.split_operands(range(len(x.inputs)))
    carried = [i for i in carried if is_float(x.inputs[i].dtype)]
    sliced, outside = ([i for i in group if i in places] for group in (sliced, outside))
    varied, stacked = [*carried, *sliced, *outside], [i for i in dys if i >= count]

    def keep(carry: Several, slices: Several) -> tuple[Several, Several]:
        return tuple(run_body(x, (*carry, *slices, *captured))[:count]), carry

    carries = scan(xp, keep, first, xs, loop.reverse)[1] if first else ()

    def step(sums: Several, slices: Several) -> tuple[Several, Several]:
        values = dict(enumerate((*slices[: count + len(xs)], *captured)))
        given = dict(zip(carried, sums, strict=False))
        given |= dict(zip(stacked, slices[count + len(xs) :], strict=True))

        def body(*arguments: Array) -> list[Traced]:
            return run_body(x, list((values | dict(zip(varied, arguments, strict=True))).values()))

        cotangents = [given.get(i) for i in range(len(loop.result_types()))]
        _, terms = vjp(xp, body, [values[i] for i in varied], cotangents, guard)
        term = dict(zip(varied, terms, strict=True))
        totals = (total + term[i] for i, total in zip(outside, sums[len(carried) :], strict=True))
        return (*(term[i] for i in carried), *totals), tuple(term[i] for i in sliced)

    start = [or_zeros(dys.get(i), x.inputs[i]) for i in carried]
    start += [or_zeros(None, x.inputs[i]) for i in outside]
    inputs = (*carries, *xs, *(dys[i] for i in stacked))
    sums, dxs = scan(xp, step, tuple(start), inputs, not loop.reverse)
    return dict(zip((*carried, *outside, *sliced), (*sums, *dxs), strict=True))
