"""What is fused, what is stored, and where it lies."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnx.compiler.lower import Library, lower
from nnx.compiler.memory import pack
from nnx.compiler.plan import Buffer, Call, Loop, Ref, flatten
from nnx.compiler.tracer import trace
from nnx.errors import TraceError
from nnx.kernels.primitives import all_reduce, scan, windows
from tests.compiler.running import assert_matches_eager, call, plan_of, run_step, specs

RNG = np.random.default_rng(0)


def scratch(plan):
    return {ref.buffer for action, _ in flatten(plan.actions) for ref in action.refs} - {
        *plan.given
    }


def test_a_product_its_maps_and_the_update_are_one_kernel_in_place():
    def step(xp, state, inputs):
        mean = 0.9 * state["mean"] + inputs["x"].T @ inputs["x"]
        return {"mean": mean, "w": state["w"] - xp.tanh(mean)}, ()

    square = np.zeros((37, 37))
    plan = lower(trace(step, specs({"mean": square, "w": square}), specs({"x": np.zeros((5, 37))})))
    assert len(plan.actions) == 1
    assert not scratch(plan)


@pytest.mark.parametrize("rows", [2, 41])
def test_windows_reach_a_product_without_a_copy(rows):
    def weight_gradient(xp, x, dy):
        return xp.reshape(windows(xp, x, (3, 3), (1, 1), (1, 1)), (-1, 18)).T @ dy

    arrays = RNG.standard_normal((rows, 13, 13, 2)), RNG.standard_normal((rows * 121, 5))
    assert all(
        buffer.nbytes < arrays[0].nbytes for buffer in scratch(plan_of(weight_gradient, *arrays))
    )
    assert_matches_eager(weight_gradient, *arrays, tolerance=1e-13)


def test_the_code_for_a_loop_does_not_grow_with_its_length():
    def total(xp, xs):
        return scan(xp, lambda c, x: ((xp.tanh(c[0] + x[0]),), c), (xs[0],), (xs,))[1]

    short, long = (plan_of(total, np.zeros((length, 5))) for length in (3, 3000))
    assert list(short.kernels) == list(long.kernels)
    assert [action.length for action in long.actions if isinstance(action, Loop)] == [3000]


def test_repeated_blocks_share_their_kernels():
    def chain(xp, x, *weights):
        for w in weights:
            x = xp.tanh(x @ w)
        return x

    plan = plan_of(chain, *np.zeros((7, 35, 35)))
    assert (len(plan.actions), len(plan.kernels)) == (6, 1)


def test_state_can_rotate():
    def step(xp, state, inputs):
        return {"a": state["b"], "b": state["c"].T, "c": state["a"]}, (state["a"],)

    a, b, c = RNG.standard_normal((3, 4, 4))
    for compiled in (False, True):
        got = run_step(step, {"a": a, "b": b, "c": c}, {}, compiled=compiled)
        np.testing.assert_array_equal(got, [a, b, c.T, a])


def test_state_keeps_its_shape_and_dtype():
    with pytest.raises(TraceError, match="keep the shape and the dtype"):
        run_step(lambda xp, state, _: ({"a": state["a"] > 0}, ()), {"a": np.zeros(3)}, {})


def test_a_very_deep_expression_compiles():
    def deep(xp, x):
        for _ in range(1500):
            x = x * 0.999 + 0.001
        return x

    assert_matches_eager(deep, RNG.standard_normal(3), tolerance=1e-12)


def test_a_library_gets_operands_that_it_accepts():
    def plain(kernel):
        return all(1 in access.strides for access in kernel.factors())

    plan = plan_of(
        lambda xp, a, b: xp.tanh(a[::2, ::2] @ b),
        *np.zeros((2, 8, 8))[:1],
        np.zeros((4, 5)),
        library=Library(lambda product: True, plain),
    )
    copy, product, epilogue = (action.kernel for action in plan.actions)
    assert plain(product)
    assert len(product.values) == 4
    assert copy.product is epilogue.product is None


def test_exchanges_see_whole_buffers_and_their_errors_arrive():
    seen = []

    def double(buffer):
        seen.append(buffer.tolist())
        buffer *= 2

    def summed(xp, a, b):
        return all_reduce(xp, xp.concat([a + 1, b]), double) + 1

    assert call(summed, np.zeros(2), np.full(1, 5.0))[0].tolist() == [3, 3, 11]
    assert seen == [[1, 1, 5]]
    with pytest.raises(ZeroDivisionError):
        call(lambda xp, a: all_reduce(xp, a, lambda buffer: 1 / 0), np.zeros(2))


@given(st.lists(st.sets(st.integers(0, 9), min_size=1, max_size=3), min_size=1), st.randoms())
def test_buffers_that_live_at_once_never_overlap(uses, random):
    buffers = [Buffer((), "uint8", random.randint(1, 500)) for _ in range(10)]
    layout = pack([Call(None, tuple(Ref(buffers[i]) for i in use)) for use in uses], (), 64)
    times = {i: [t for t, use in enumerate(uses) if i in use] for i in set().union(*uses)}
    for i, j in itertools.permutations(times, 2):
        start, other = layout.offsets[buffers[i]], layout.offsets[buffers[j]]
        assert start % 64 == 0
        assert start + buffers[i].nbytes <= layout.nbytes
        if times[i][0] <= times[j][-1] and times[j][0] <= times[i][-1]:
            assert not start <= other < start + buffers[i].nbytes


def test_a_chain_reuses_its_memory():
    buffers = [Ref(Buffer((), "uint8", 64)) for _ in range(20)]
    assert pack([Call(None, pair) for pair in itertools.pairwise(buffers)], (), 64).nbytes == 128
