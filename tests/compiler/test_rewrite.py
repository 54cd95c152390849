"""Rewriting reaches every node, and blocking changes only the order of additions."""

import numpy as np
import pytest

from nnx.compiler import build
from nnx.compiler.blocking import Blocking
from nnx.compiler.evaluate import evaluate
from nnx.compiler.rewrite import rewrite
from nnx.compiler.tracer import trace
from nnx.kernels.primitives import scan
from nnx.kernels.sums import sum_rows
from tests.compiler.random_graphs import arrays, random_step
from tests.compiler.running import assert_same, graph_of, specs

SMALL_BLOCKS = Blocking(
    longest_reduction=6, reduction_block=4, column_block=3, longest_product=8, product_block=4
)
GIVEN = np.zeros(3), np.zeros((4, 3))


def nested_loops(function):
    """Uses `function` outside two nested loops, in each of them, and on what they capture."""

    def run(xp, w, xs):
        f = getattr(xp, function)

        def outer(carry, x):
            def inner(state, y):
                return (f(state[0] + y[0] * f(w) + f(x[0])),), state

            last, ys = scan(xp, inner, carry, (f(xs),), reverse=True)
            return (f(last[0]),), ys

        return f(scan(xp, outer, (w,), (xs,))[1][0])

    return run


def sin_to_cos(x):
    return build.elementwise("cos", *x.inputs) if x.op == "sin" else x


def test_a_rule_reaches_into_nested_loops():
    graph = graph_of(nested_loops("sin"), *GIVEN)
    assert rewrite(graph, sin_to_cos) == graph_of(nested_loops("cos"), *GIVEN)


def test_loops_that_are_left_alone_still_get_their_new_operands():
    def looped(outside):
        def run(xp, w, xs):
            scale = getattr(xp, outside)(w)
            return scan(xp, lambda c, x: ((xp.sin(c[0] + x[0] * scale),), ()), (w,), (xs,))[0]

        return graph_of(run, *GIVEN)

    assert rewrite(looped("sin"), sin_to_cos, scan_bodies=False) == looped("cos")


def test_the_users_of_a_new_node_are_simplified():
    graph = graph_of(lambda xp, x: x * xp.cos(xp.reshape(xp.sin(x), (-1, 1)).T[0]), np.zeros(3))
    zeroed = rewrite(graph, lambda x: build.full(0, x.shape, x.dtype) if x.op == "sin" else x)
    assert zeroed.outputs == graph.inputs


def test_a_trace_holds_sums_and_products_whole():
    graph = graph_of(lambda xp, x: (xp.sum(x), sum_rows(xp, x), x.T @ x), np.zeros((100_003, 2)))
    assert [x.op for x in graph.nodes()] == ["input", "sum", "sum", "permute", "matmul"]


def reductions(graph):
    for x in graph.nodes():
        if x.op == "scan":
            yield from reductions(x.attr.body)
        elif x.kind == "reduce":
            yield x


@pytest.mark.parametrize("seed", range(40))
def test_blocking_random_graphs(seed):
    state, inputs = arrays(seed, "float64")
    graph = trace(random_step(seed), specs(state), specs(inputs))
    assert rewrite(graph, lambda x: x) == graph
    blocked = SMALL_BLOCKS.apply(graph)
    assert all(x.inputs[0].size <= 6 * x.size for x in reductions(blocked))
    got, expected = (evaluate(np, g, state.values(), inputs.values()) for g in (blocked, graph))
    assert_same([*got[0], *got[1]], [*expected[0], *expected[1]], 1e-10)
