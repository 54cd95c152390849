"""Forward mode: how the results move when the arguments move along given tangents."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Any

from nnx.arrays import Array, Namespace
from nnx.compiler import build
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.inner import InnerTrace, check_floats, or_zeros, run_body
from nnx.compiler.derivatives.slopes import finite_unless, has_slopes, slope, varying_operands
from nnx.compiler.graph import Node, dependents
from nnx.compiler.ops import is_float
from nnx.compiler.traced import Traced, as_node
from nnx.kernels.primitives import Several, scan


def jvp(
    xp: Namespace,
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    tangents: Sequence[Array | float],
) -> tuple[list[Array], list[Array]]:
    """The results of `function(*arguments)`, and the Jacobian times `tangents`.

    `function` is given traced arrays, whatever `xp` is. Results that are not floats get zeros.
    """
    with InnerTrace(xp) as inner:
        sources = [inner.lift(x).node for x in arguments]
        check_floats("the input", sources)
        results = [as_node(y) for y in function(*map(Traced, sources))]
        given = {x: inner.lift_like(t, x) for x, t in zip(sources, tangents, strict=True)}
        known = _tangents(results, given)
        moved = [or_zeros(known.get(y), y) for y in results]
        values = inner.results([*map(Traced, results), *moved])
    return values[: len(results)], values[len(results) :]


def _tangents(results: Sequence[Node], given: Mapping[Node, Traced]) -> dict[Node, Any]:
    """Of the nodes that move. A scan has a list, with one for each of its results."""
    tangents: dict[Node, Any] = dict(given)
    for x in dependents(results, given):
        moving = {i: tangents[x.inputs[i]] for i in varying_operands(x) if x.inputs[i] in tangents}
        if moving:
            tangents[x] = _tangent(x, moving)
    return tangents


def _tangent(x: Node, moving: dict[int, Any]) -> Any:
    """`moving` has the tangents of the operands, by their places."""
    if has_slopes(x):
        total = reduce(add, (_term(x, i, tangent) for i, tangent in moving.items()))
        return tracing.sum(total, axis=x.attr) if x.kind == "reduce" else total
    if x.op == "matmul":
        a, b = map(Traced, x.inputs)
        return reduce(add, (t @ b if i == 0 else a @ t for i, t in moving.items()))
    if x.op == "scan":
        return _scan(x, moving)
    if x.op == "item":
        return moving[0][x.attr]
    if x.op == "tagged":
        return moving[0]
    # All others are linear in their floats, so the tangents go through the same operation.
    operands = [
        or_zeros(moving.get(i), operand).node if is_float(operand.dtype) else operand
        for i, operand in enumerate(x.inputs)
    ]
    return Traced(build.with_operands(x, operands))


def _term(x: Node, i: int, tangent: Traced) -> Traced:
    factor = slope(x, i)
    if x.op == "multiply" and x.inputs[i].op == "where":
        # Reverse mode multiplies a branch's finite slope by 0, and its tangent may be infinite.
        tangent = finite_unless(factor != 0, tangent)
    return tangent * factor


def _scan(x: Node, moving: dict[int, Traced]) -> list[Traced]:
    """One loop carries the values and their tangents side by side."""
    loop = x.attr
    first, xs, captured = loop.split_operands([Traced(operand) for operand in x.inputs])
    count, places = len(first), range(len(x.inputs))
    carried, sliced, _ = loop.split_operands(places)
    sliced = [i for i in sliced if i in moving]
    # A carry that starts still may be moved by the other operands.
    varied = [i for i in places if i in moving or (i in carried and is_float(x.inputs[i].dtype))]

    def step(carry: Several, slices: Several) -> tuple[Several, Several]:
        values = dict(enumerate((*carry[:count], *slices[: len(xs)], *captured)))
        tangents = moving | dict(enumerate(carry[count:]))
        tangents |= dict(zip(sliced, slices[len(xs) :], strict=True))

        def body(*arguments: Array) -> list[Traced]:
            return run_body(x, list((values | dict(zip(varied, arguments, strict=True))).values()))

        results, moved = jvp(
            tracing, body, [values[i] for i in varied], [tangents[i] for i in varied]
        )
        return (*results[:count], *moved[:count]), tuple(moved[count:])

    start = (*first, *(or_zeros(moving.get(i), x.inputs[i]) for i in carried))
    last, ys = scan(tracing, step, start, (*xs, *(moving[i] for i in sliced)), loop.reverse)
    return [*last[count:], *ys]
