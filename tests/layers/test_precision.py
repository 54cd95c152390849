"""Inputs lose nothing on their way to a scaling or a lookup, in a float32 model."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.runtime.forward import input_of
from tests.contract.targets import on_every_target
from tests.layers.custom import WRAPPERS, Apply, Columns, draw, structure_of

SECONDS = 1.7e9 + np.random.default_rng(0).uniform(0, 60, (4, 3, 2))
MILLISECONDS = (SECONDS * 1000).astype(np.int64)


@dataclass(frozen=True)
class Split(nnx.Layer):
    """Hands its first column to a layer, and computes with the other."""

    layer: nnx.Layer

    def forward(self, scope, x):
        assert x.dtype == scope.dtype
        y, _ = scope.run("first", self.layer, x[..., :1])
        return y + 0 * scope.xp.tanh(x[..., 1:]), lambda dy: None


def outputs(structure, params, state, x, target):
    def step(xp, variables, inputs):
        groups = ({path: variables[path] for path in group} for group in (params, state))
        return {}, (structure.forward(xp, *groups, inputs["x"]).y,)

    return target.run(step, params | state, {"x": x}, "float64")[1][0]


STANDARDIZE = nnx.Standardize()
ROUTES = {
    "first": ([STANDARDIZE], lambda x: x),
    "masked": ([nnx.Masking(), STANDARDIZE], lambda x: x),
    "flattened": ([nnx.Flatten(), [STANDARDIZE]], lambda x: x.reshape(4, 6)),
    "sliced": ([nnx.Masking(), Columns(slice(1, 2)), STANDARDIZE], lambda x: x[..., 1:]),
    "taken": (
        [Apply(lambda xp, x: xp.take(x, xp.asarray([2, 0], device=x.device), axis=1)), STANDARDIZE],
        lambda x: x[:, [2, 0]],
    ),
    "joined": (
        [nnx.Parallel([Columns(slice(1, 2)), []], "concat"), nnx.Dropout(0.5), STANDARDIZE],
        lambda x: x[..., [1, 0, 1]],
    ),
    "split": ([Split(STANDARDIZE)], lambda x: x[..., :1]),
    **{wrap.__name__: ([nnx.Masking(), wrap(STANDARDIZE)], lambda x: x) for wrap in WRAPPERS},
}


@on_every_target
@pytest.mark.parametrize("x", [SECONDS, MILLISECONDS], ids=["seconds", "milliseconds"])
@pytest.mark.parametrize("route", ["first", "sliced"])
def test_unix_times_are_standardized_exactly_on_every_backend(route, x, target):
    layers, pick = ROUTES[route]
    structure, expected = structure_of(layers, 3, 2), pick(x).astype(float)
    params, state = draw(structure)
    (path,) = structure.scalings
    state[f"{path}.mean"][:], state[f"{path}.scale"][:] = expected.mean(), expected.std()
    y = outputs(structure, params, state, x, target)
    assert y.dtype == np.float32
    np.testing.assert_allclose(y, (expected - expected.mean()) / expected.std(), atol=1e-6)


@pytest.mark.parametrize("x", [SECONDS, MILLISECONDS], ids=["seconds", "milliseconds"])
@pytest.mark.parametrize("route", ROUTES)
def test_unix_times_reach_their_scaling_unrounded(route, x):
    layers, pick = ROUTES[route]
    structure = structure_of(layers, 3, 2)
    x = x.astype(structure.input_dtype(x.dtype.name))
    values, _ = input_of(structure.forward, np, *draw(structure), x, *structure.scalings)
    np.testing.assert_array_equal(values, pick(x))


def test_input_stays_wide_only_where_that_matters():
    def dtypes(*layers):
        structure = structure_of(layers, 3)
        return [structure.input_dtype(given) for given in ("float64", "int32", "float32", "uint8")]

    assert dtypes(STANDARDIZE) == ["float64", "float64", "float32", "float32"]
    assert dtypes(STANDARDIZE, Apply(lambda xp, x: np.tanh(x))) == dtypes(STANDARDIZE)
    assert dtypes(nnx.Dense(2), STANDARDIZE) == ["float32"] * 4
    assert dtypes(Columns(0), nnx.Embedding(2**24, 1)) == ["float32"] * 4
    assert dtypes(Columns(0), nnx.Embedding(2**24 + 2, 1)) == dtypes(STANDARDIZE)
    assert dtypes(nnx.Embedding(5, 1)) == ["int32"] * 4


@on_every_target
def test_a_widened_float32_mean_gives_the_bits_of_float32_arithmetic(target):
    x, mean, scale = np.random.default_rng(0).lognormal(size=(3, 5, 19)).astype(np.float32)
    state = {"0.mean": mean[0].astype(float), "0.scale": scale[0], "0.measured": x[0, :1]}
    y = outputs(structure_of([STANDARDIZE], 19), {}, state, x, target)
    np.testing.assert_array_equal(y, (x - mean[0]) * (1 / scale[0]))


def test_float32_input_gets_the_whole_mean():
    structure, x = structure_of([STANDARDIZE], 1), np.float32([[2**30], [2**30 + 128]])
    params, state = draw(structure)
    state["0.mean"][:] = 2**30 + 64
    assert structure.forward(np, params, state, x).y.tolist() == [[-64], [64]]


@pytest.mark.parametrize(
    "first", [[], Columns(slice(1, 2)), Apply(lambda xp, x: xp.astype(x[:, 1:], xp.int32))]
)
def test_ids_too_large_for_float32_find_their_own_rows(first):
    count = 2**24 + 2
    structure = structure_of([first, nnx.Embedding(count, 1)], 2)
    table = np.zeros((count, 1), np.float32)
    table[-1] = 1
    x = np.array([[0, count - 1], [0, count - 2]]).astype(structure.input_dtype("int64"))
    assert structure.forward(np, {"1.weight": table}, {}, x).y[:, -1, 0].tolist() == [1, 0]
