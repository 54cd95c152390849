"""Evaluating a step's graph gives what running the step gives."""

import array_api_strict
import numpy as np
import pytest

from nnx.compiler.evaluate import RULES, evaluate
from nnx.compiler.ops import KINDS, MAPS, REDUCTIONS, accepts, operand_count
from nnx.compiler.tracer import trace
from nnx.kernels.primitives import all_reduce, scan
from tests.compiler.random_graphs import arrays, random_step
from tests.compiler.running import assert_same, call, graph_of, run_step, specs


def evaluated(xp, graph, state, inputs):
    """The outputs and then the updates, as `run_step` orders them."""
    with np.errstate(all="ignore"):
        updates, outputs = evaluate(
            xp, graph, [*map(xp.asarray, state)], [*map(xp.asarray, inputs)]
        )
    return [np.asarray(x) for x in (*outputs, *updates)]


def test_every_operation_has_a_rule():
    assert {*RULES, "input"} == set(KINDS)


@pytest.mark.parametrize("xp", [np, array_api_strict], ids=["numpy", "strict"])
@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed, xp):
    step, (state, inputs) = random_step(seed), arrays(seed, "float64")
    graph = trace(step, specs(state), specs(inputs))
    got = evaluated(xp, graph, state.values(), inputs.values())
    assert_same(got, run_step(step, state, inputs, compiled=False), 1e-10)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float32"])
def test_every_elementwise_operation_and_reduction_in_a_strict_namespace(dtype):
    rng = np.random.default_rng(0)
    low = 0 if dtype == "uint8" else -3
    a, b, c = rng.uniform(low, 3, (3, 5, 4)).round(1 if dtype == "float32" else 0).astype(dtype)
    b = abs(b) if dtype == "int32" else b  # no shift is negative
    maps = [op for op in MAPS if op != "astype" and accepts(op, dtype)]

    def everything(xp, a, b, c):
        mapped = [getattr(xp, op)(*(a, b, c)[: operand_count(op)]) for op in maps]
        reduced = [getattr(xp, op)(a, axis=1) for op in REDUCTIONS]
        return *mapped, *reduced, xp.prod(a, axis=0, dtype=a.dtype), a * np.arange(4, dtype="uint8")

    got = evaluated(array_api_strict, graph_of(everything, a, b, c), (), (a, b, c))
    assert_same(got, call(everything, a, b, c, compiled=False), 1e-6)


@pytest.mark.torch
def test_a_flip_in_pytorch():
    from array_api_compat import torch

    x = np.arange(6.0).reshape(2, 3)
    graph = graph_of(lambda xp, x: xp.flip(x, axis=1), x)
    assert_same(evaluated(torch, graph, (), [x]), [x[:, ::-1]])


def test_a_sum_over_processes():
    def double(buffer):
        buffer *= 2

    graph = graph_of(lambda xp, x: all_reduce(xp, x + 1, double), np.zeros(2))
    assert evaluated(np, graph, (), [np.arange(2.0)])[0].tolist() == [2, 4]


def running_sum(xp, start, xs):
    return scan(xp, lambda c, x: ((xp.tanh(c[0] + x[0] * start),), c), (start,), (xs,))[0][0]


@pytest.mark.parametrize("seed", range(30))
def test_inlining_random_graphs(seed):
    state, inputs = map(specs, arrays(seed, "float64"))
    graph = trace(random_step(seed), state, inputs)

    def inlined(xp, state, inputs):
        updates, outputs = evaluate(xp, graph, state.values(), inputs.values())
        return dict(zip(state, updates, strict=True)), outputs

    assert trace(inlined, state, inputs) == graph


def test_inlining_gives_the_same_graph():
    given = np.zeros(3), np.zeros((4, 3))
    graph = graph_of(running_sum, *given)
    assert graph_of(lambda xp, *inputs: evaluate(xp, graph, (), inputs)[1], *given) == graph


def test_a_loop_can_be_inlined_in_a_loop_of_the_same_shapes():
    start, xs = np.linspace(0, 1, 3), np.random.default_rng(0).standard_normal((4, 3))
    graph = graph_of(running_sum, start, xs)

    def nested(inner):
        def function(xp, start, xs):
            def body(carry, x):
                return (inner(xp, carry[0] + x[0], xs),), ()

            return scan(xp, body, (start,), (xs,))[0]

        return function

    inlined = nested(lambda xp, *inputs: evaluate(xp, graph, (), inputs)[1][0])
    expected = call(nested(running_sum), start, xs, compiled=False)
    assert_same(call(inlined, start, xs), expected, 1e-12)
