"""Values at which layers commonly go wrong, on every target."""

import numpy as np
import pytest

import nnx
from nnx.kernels import random
from tests.contract.harness import KEY, Case, run_layer
from tests.contract.targets import EAGER, on_every_target

ACTIVATIONS = [
    nnx.Step(),
    nnx.ReLU(),
    nnx.LeakyReLU(),
    nnx.Tanh(),
    nnx.Sigmoid(),
    nnx.SiLU(),
    nnx.GELU(),
    nnx.GELU(approximate=True),
    nnx.Softplus(),
    nnx.Softmax(),
]
ALL_ACTIVATIONS = nnx.Parallel(ACTIVATIONS, "concat")


def run_fresh(layer, x, target):
    """One training pass, with scales of 1 and shifts of 0."""
    _, params, state, dy = Case("", layer, x).arrays("float32")
    params, state = ({k: np.round(v) for k, v in group.items()} for group in (params, state))
    return run_layer(layer, x, params, state, np.ones_like(dy), target=target)


@on_every_target
def test_activations_keep_nan_in_vector_bodies_and_tails(target):
    for length in (1, 33) if target.name != "numpy-compiled" else (1, 7, 8, 16, 17, 33):
        x = np.full((1, length), np.nan, np.float32)
        assert np.isnan(run_layer(ALL_ACTIVATIONS, x, target=target)["y"]).all()


@on_every_target
def test_activations_and_their_gradients_are_finite_at_huge_inputs(target):
    x = np.float32([[-1e30, -1e12, -200, -50, 0, 50, 200, 1e12, 1e30]])
    got = run_fresh(ALL_ACTIVATIONS, x, target)
    assert np.isfinite(got["y"]).all() and np.isfinite(got["dx"]).all()
    np.testing.assert_array_equal(
        got["y"][0, 8::9], np.float32([1, 1e30, 1e30, 1, 1] + [1e30] * 4 + [1])
    )


@on_every_target
def test_variance_does_not_cancel_far_from_zero(target):
    values = np.float32([10_000, 10_001, 10_002])
    expected = np.array([-1, 0, 1]) / np.sqrt(2 / 3 + 1e-5)
    across_rows = run_fresh(nnx.BatchNorm(momentum=1), values[:, None], target)
    along_a_row = run_fresh(nnx.LayerNorm(), values[None, :], target)
    # A mean taken as sum * (1 / 3) is off by a unit in the last place, which is 1e-3 here.
    np.testing.assert_allclose(across_rows["y"][:, 0], expected, atol=2e-3)
    np.testing.assert_allclose(along_a_row["y"][0], expected, atol=2e-3)
    assert across_rows["state/0.running_var"] == pytest.approx(1, rel=1e-5)


@on_every_target
def test_a_variance_that_overflows_gives_nan_rather_than_zeros(target):
    values = np.float32([-1e20, 0, 1e20])
    assert np.isnan(run_fresh(nnx.BatchNorm(), values[:, None], target)["y"]).all()
    assert np.isnan(run_fresh(nnx.LayerNorm(), values[None, :], target)["y"]).all()


@on_every_target
def test_a_key_gives_the_same_random_numbers_everywhere(target):
    def draw(xp, key):
        key = random.fold(xp, key, "3.dropout")
        return random.bits(xp, key, (5, 37), 3), random.bernoulli(xp, key, (5, 37), 0.7)

    for got, expected in zip(target.call(draw, KEY), EAGER.call(draw, KEY), strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)
