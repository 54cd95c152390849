"""Which kernels share a launch, and which must not."""

from unittest.mock import Mock

import numpy as np
import pytest

from nnx.compiler.plan import AllReduce, flatten
from nnx.errors import BackendError
from nnx.kernels.primitives import all_reduce, pad
from nnx_cupy.launches import MOST_POINTERS, Launch
from tests.nnx_cupy.running import assert_agrees, code_of, named, pure


def test_independent_kernels_and_the_pieces_of_an_array_share_a_launch():
    step = pure(lambda xp, a, b: [xp.sum(a, axis=0), xp.exp(b), pad(xp, a, [(1, 1), (2, 2)])])
    (launch,) = code_of(step, {}, named(np.zeros((9, 4)), np.zeros(5))).actions
    assert len(launch.members) > 3


def test_state_is_read_before_it_is_replaced(gpu):
    def step(xp, state, inputs):
        return {"a": state["a"] + 1, "b": xp.flip(state["a"])[:5] + state["b"]}, ()

    state = {"a": np.arange(700.0), "b": np.zeros(5)}
    assert code_of(step, state, {}, fuses_rows=False).launch_count == 2
    assert_agrees(gpu, step, state, {}, repeat=3)


def test_many_kernels_are_split_between_launches_whose_arguments_fit():
    step = pure(lambda xp, *xs: [sum(xs[first : first + 30]) for first in range(0, 1200, 30)])
    actions = code_of(step, {}, named(*np.zeros((1200, 5)))).actions
    assert len(actions) == 3 and all(len(action.refs) <= MOST_POINTERS for action in actions)


def test_a_kernel_with_too_many_arguments_is_refused():
    def halves(xs):
        return xs[0] if len(xs) == 1 else halves(xs[::2]) + halves(xs[1::2])

    with pytest.raises(BackendError, match="at most 512"):
        code_of(pure(lambda xp, *xs: [halves(xs)]), {}, named(*np.zeros((600, 2))))


def test_sums_over_processes_keep_their_order():
    first, second = Mock(), Mock()

    def step(xp, a, b):
        slow = xp.sum(a - xp.mean(a), axis=0)
        return all_reduce(xp, slow, first), all_reduce(xp, b, second)

    actions = code_of(pure(step), {}, named(np.zeros((4, 3)), np.zeros(2))).actions
    assert [a.group for a, _ in flatten(actions) if isinstance(a, AllReduce)] == [first, second]


def test_large_results_are_not_made_early():
    def step(xp, x):
        for i in range(8):
            mask = xp.reshape(xp.sin(xp.arange(i, x.size + i, dtype=x.dtype)), x.shape)
            x = x @ mask
        return [x]

    x = np.empty((2048, 2048), "float32")
    code = code_of(pure(step), {}, named(x))
    assert code.layout.nbytes <= 3 * x.nbytes
    assert sum(isinstance(action, Launch) for action in code.actions) == 8
