"""The predictor and the Jacobian, against `model(x)` and finite differences."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

import nnx
from nnx.errors import InputError
from nnx.inference import jacobian as jacobians

rng = np.random.default_rng(0)
X = rng.normal(size=(40, 3)) * [1, 100, 0.01] + [0, 500, 0]
Y = np.stack([np.sin(X[:, 0]) * 1000, X[:, 1] * X[:, 2]], axis=1)
FRAME = pd.DataFrame(X, columns=list("abc"))


def trained(**options):
    layers = [nnx.Standardize(), nnx.Dense(8), nnx.BatchNorm(), nnx.Tanh(), nnx.Dropout(0.2)]
    model = nnx.Model(
        [*layers, nnx.Dense(2)],
        loss=nnx.MeanSquaredError(),
        optimizer=nnx.Adam(0.01),
        standardize_targets=True,
        dtype="float64",
        seed=0,
        **options,
    )
    model.fit(FRAME, Y, epochs=2, batch_size=20)
    return model


@pytest.fixture(scope="module")
def model():
    return trained()


def finite_differences(model, row, step):
    columns = []
    for index in np.ndindex(row.shape):
        nudge = np.zeros_like(row)
        nudge[index] = np.broadcast_to(step, row.shape)[index]
        above, below = model(np.stack([row + nudge, row - nudge]))
        columns.append((above - below) / (2 * nudge[index]))
    return np.stack(columns, axis=-1).reshape(*columns[0].shape, *row.shape)


FORMS = {
    "row": lambda: X[0],
    "batch of one": lambda: X[:1],
    "many": lambda: X,
    "strided": lambda: np.asfortranarray(X)[0],
    "list": lambda: X[0].tolist(),
    "big-endian": lambda: X[0].astype(">f8"),
    "series": lambda: FRAME.iloc[0],
    "frame": lambda: FRAME[:1],
    "sparse": lambda: sparse.csr_array(X[:1]),
    "sparse row": lambda: sparse.coo_array(X[0]),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_input_gives_the_models_outputs(model, form):
    predictor, x = model.predictor(), FORMS[form]()
    rows = 0 if np.ndim(x) == 1 else slice(np.shape(x)[0])
    predictor(X[0]), predictor(X[:1]), predictor.jacobian(X[0])
    for _ in range(2):  # the second call may take the quick way
        np.testing.assert_allclose(predictor(x), model(X)[rows], strict=True)
        np.testing.assert_allclose(predictor.jacobian(x), model.jacobian(X)[rows], strict=True)
    np.testing.assert_allclose(model.jacobian(x), model.jacobian(X)[rows], strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "bool"])
def test_other_dtypes(model, dtype):
    row = X[0].astype(dtype)
    np.testing.assert_allclose(model.predictor()(row), model(row[None])[0], strict=True)


@pytest.mark.parametrize("options", [{"compile": False}, {"backend": array_api_strict}])
def test_without_the_compiler(model, options):
    other = trained(**options)
    np.testing.assert_allclose(other.predictor()(X), model.predictor()(X))
    # A bias before BatchNorm gets a gradient of pure rounding error, which Adam magnifies.
    other.set_weights(model.get_weights())
    for x in (X[0], X):
        np.testing.assert_allclose(other.predictor()(x), model.predictor()(x), rtol=1e-9)
        np.testing.assert_allclose(other.jacobian(x), model.jacobian(x), rtol=1e-9)


def test_the_predictor_is_frozen_and_pickles():
    model = trained(metrics=[lambda xp, output, target: xp.abs(output - target)])
    predictor, before = model.predictor(), model(X)
    model.fit(FRAME, Y, batch_size=20)
    for frozen in (predictor, pickle.loads(pickle.dumps(predictor))):
        np.testing.assert_array_equal(frozen(X), before)
        np.testing.assert_allclose(frozen(X[0]), before[0])
    assert not np.allclose(model(X), before)


def test_results_are_fresh_unless_out_is_given(model):
    predictor = model.predictor()
    first, second = predictor(X[0]), predictor(X[1])
    np.testing.assert_allclose([first, second], model(X[:2]))
    table = np.zeros((2, 40))
    for x, out in ((X[0], table[:, 0]), (X[1:], table.T[1:])):
        assert predictor(x, out=out) is out
    np.testing.assert_allclose(table.T, model(X))


def test_threads_share_a_predictor(model):
    predictor = model.predictor()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda i: predictor(X[i % 40] if i % 7 else X), range(2000)))
    expected = model(X)
    assert all(np.allclose(y, expected[i % 40] if i % 7 else expected) for i, y in enumerate(found))


def test_nan_passes_through_the_predictor(model):
    x = X[:3].copy()
    x[1, 0] = np.nan
    predictor = model.predictor()
    assert np.isnan(predictor(x[1])).all()
    assert np.isnan(predictor(x)).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("x", "out", "message"),
    [
        (X[0, :2], None, "layers.0"),
        (FRAME[list("bac")], None, "another order"),
        (FRAME[list("bac")].iloc[0], None, "another order"),
        ("text", None, "real numbers"),
        (X[0], np.zeros((1, 2)), "out: expected"),
        (X[0], np.zeros(2, int), "out: expected"),
        (X[0], [0.0, 0.0], "out: expected"),
    ],
)
def test_bad_input_is_refused(model, x, out, message):
    with pytest.raises(InputError, match=message):
        model.predictor()(x, out)


def test_a_model_with_no_weights_has_no_predictor():
    with pytest.raises(InputError, match="no weights"):
        nnx.Model([nnx.Dense(2)]).predictor()


def test_ids_are_checked_and_have_no_jacobian():
    model = nnx.Model([nnx.Embedding(5, 3), nnx.GRU(2)], input_shape=(4,), seed=0)
    predictor, ids = model.predictor(), np.array([1, 4, 0])
    np.testing.assert_array_equal(predictor(ids), model(ids[None])[0])
    with pytest.raises(InputError, match="whole ids"):
        predictor(ids + 1)
    with pytest.raises(InputError, match="no derivative"):
        model.jacobian(ids)


def test_jacobian_is_in_the_users_units(model):
    expected = [finite_differences(model, row, 1e-5 * X.std(axis=0)) for row in X[:5]]
    np.testing.assert_allclose(model.jacobian(X[:5]), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nnx.Conv2D(2, 2), nnx.GELU(), nnx.MaxPool2D(2), nnx.Flatten(), nnx.Dense(3)], (3, 3, 1)),
        ([nnx.LSTM(2, return_sequences=True)], (3, 2)),
        ([nnx.TransformerBlock(2, 4, causal=True)], (2, 4)),
    ],
    ids=["convolution", "lstm", "transformer"],
)
def test_jacobian_of_other_shapes(layers, shape):
    model = nnx.Model(layers, dtype="float64", input_shape=shape, seed=0)
    x = np.random.default_rng(1).normal(size=(2, *shape))
    expected = [finite_differences(model, row, 1e-6) for row in x]
    np.testing.assert_allclose(model.jacobian(x), expected, atol=1e-7)


@dataclass(frozen=True)
class Mixer(nnx.Layer):
    """Uses the linear operations that the library's layers leave out."""

    def forward(self, scope, x):
        xp, mix = scope.xp, scope.param("mix", (3, 3), lambda rng, shape: rng.normal(size=shape))
        scale = 2 + xp.sin(mix[0, :])

        def backward(dy):
            return -xp.concat([dy[:, 1:], dy[:, :1]], axis=1) / scale - (mix.T @ dy.T).T

        return -xp.roll(x / scale, 1, axis=1) - x @ mix.T, backward


@dataclass(frozen=True)
class ClipsGradient(nnx.Layer):
    def forward(self, scope, x):
        return x, lambda dy: scope.xp.where(dy > 1e3, 1e3, dy)


GATE = nnx.Parallel([nnx.Dense(4), [nnx.Dense(4), nnx.Sigmoid()]], "multiply")
BODIES = {  # the layers before the last one, and the shape of a row
    "dense": ([nnx.Standardize(), nnx.Dense(4), nnx.BatchNorm(), nnx.LeakyReLU()], (3,)),
    "norm": ([GATE, nnx.Residual([nnx.LayerNorm(), nnx.GELU()]), nnx.Softmax()], (3,)),
    "concat": ([nnx.Parallel([[], nnx.Dense(2), nnx.Tanh()], "concat")], (3,)),
    "transformer": ([nnx.TransformerBlock(2, 4, causal=True)], (2, 4)),
    "own layer": ([Mixer()], (3,)),
    "lstm": ([nnx.LSTM(2)], (3, 2)),
    "convolution": ([nnx.Conv1D(2, 2, stride=2), nnx.Tanh(), nnx.MaxPool1D(2)], (4, 1)),
    "not linear": ([nnx.Dense(4), ClipsGradient()], (3,)),
}


@pytest.mark.parametrize(("outputs", "compile"), [(7, True), (2, True), (7, False)])
@pytest.mark.parametrize("name", BODIES)
def test_jacobian_from_either_end(name, outputs, compile):
    layers, shape = BODIES[name]
    options = {"dtype": "float64", "input_shape": shape, "seed": 0, "compile": compile}
    model = nnx.Model([*layers, nnx.Dense(outputs)], **options)
    x = np.random.default_rng(1).normal(size=(3, *shape))
    expected = [finite_differences(model, row, 1e-6) for row in x]
    np.testing.assert_allclose(model.jacobian(x), expected, atol=1e-7)
    if name in ("dense", "lstm"):
        predictor = model.predictor()
        for row in (x[0].astype("float32"), x[0], x[0]):
            np.testing.assert_allclose(predictor.jacobian(row), expected[0], atol=1e-5)


def test_a_repeated_shape_is_still_checked_and_sees_new_weights():
    model, x = nnx.Model([nnx.Dense(2, bias=False)], seed=0), X[:5].copy()
    model(x), model.set_weights({"0.weight": np.ones((3, 2))})
    for same in (x, np.asfortranarray(x)):
        np.testing.assert_allclose(model(same)[:, 0], x.sum(axis=1), rtol=1e-5)
    for x[4, 1] in (np.nan, 1e39):
        with pytest.raises(InputError, match=r"at index \[4, 1\]"):
            model(x)


def test_a_repeated_evaluation_scores_the_new_rows(model):
    for rows in (slice(5), slice(5, 10)):
        for weights in (None, X[rows, 1]):
            errors = np.abs(model(X[rows]) - Y[rows]).mean(axis=1)
            scores = model.evaluate(np.asfortranarray(X[rows]), Y[rows], weights)
            assert scores["mae"] == pytest.approx(np.average(errors, weights=weights))


def test_jacobian_serves_scipy(model):
    predictor, goal = model.predictor(), model(X[:1])[0]
    for jac in (model.jacobian, predictor.jacobian):
        result = optimize.least_squares(
            lambda x: predictor(x) - goal, X[0] * 1.05, jac=jac, x_scale="jac"
        )
        np.testing.assert_allclose(predictor(result.x), goal, rtol=1e-6)


def test_too_large_a_jacobian_is_refused(model, monkeypatch):
    monkeypatch.setattr(jacobians, "MOST_VALUES", 15)
    for jacobian in (model.to("numpy").jacobian, model.predictor().jacobian):
        with pytest.raises(InputError, match="needs 16 values"):
            jacobian(X[0])
