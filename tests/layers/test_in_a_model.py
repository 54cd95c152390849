"""The basic layers as a model runs them: the perceptron rule, and training against evaluation."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nnx

eager_and_compiled = pytest.mark.parametrize("compile", [False, True])


@eager_and_compiled
@given(seed=st.integers(0, 1000))
def test_step_follows_the_perceptron_rule(compile, seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(-5, 6, (20, 3)), rng.integers(0, 2, 20)
    w, b, mistakes = np.zeros(3), 0, 0
    for row, target in zip(x, y, strict=True):
        error = target - (row @ w + b > 0)
        w, b, mistakes = w + error * row, b + error, mistakes + abs(error)

    layers = [nnx.Dense(1, init="zeros"), nnx.Step()]
    model = nnx.Model(layers, loss=nnx.MeanSquaredError(), optimizer=nnx.SGD(0.5), compile=compile)
    assert model.fit(x, y, batch_size=1, shuffle=False)["loss"] == [mistakes / 20]
    np.testing.assert_array_equal(model.get_weights()["0.weight"][:, 0], w)
    np.testing.assert_array_equal(model.predict(x), x @ w + b > 0)


@eager_and_compiled
def test_nested_dropout_and_batch_norm_act_in_fit_and_never_in_predict(compile):
    x = np.random.default_rng(0).normal(3, 1, (16, 5))
    layers = [nnx.Residual([[nnx.Dense(5), [nnx.BatchNorm(), nnx.Dropout(0.5)]]])]
    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.0), "seed": 0}
    model = nnx.Model(layers, compile=compile, **options)
    # The weights stay as they are, so only a new mask can change the loss.
    assert len(set(model.fit(x, x, epochs=3, shuffle=False)["loss"])) == 3
    weights, whole = model.get_weights(), model.predict(x)
    assert weights["0.0.1.0.running_mean"].all()
    np.testing.assert_array_equal(model.predict(x), whole)
    by_row = np.concatenate([model.predict(row[None]) for row in x])
    np.testing.assert_allclose(by_row, whole, atol=1e-5)
    np.testing.assert_equal(model.get_weights(), weights)


@dataclass(frozen=True)
class Written(nnx.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(x)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x), r"layers\.1 \(Written\): .*the output and the function"),
        (lambda x: (x, lambda dy: dy[:, :1]), r"layers\.1 \(Written\): backward gave \(4, 1\)"),
        (lambda x: (x, lambda dy: None), r"\['0.weight', '0.bias'\] got no gradient"),
    ],
    ids=["two arrays", "broadcast", "no return"],
)
def test_the_usual_slips_in_a_custom_layer_are_refused(function, message, compile):
    layers = [nnx.Dense(3), Written(function), nnx.Dense(1)]
    model = nnx.Model(layers, loss=nnx.Huber(), optimizer=nnx.Adam(), compile=compile)
    with pytest.raises(nnx.InputError, match=message):
        model.fit(np.eye(4), np.ones(4))


def test_padding_in_float32_data_is_found_by_a_float64_model():
    x = np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32")
    x[:, 3:] = -99.9
    model = nnx.Model([nnx.Masking(-99.9), nnx.RNN(2)], dtype="float64", compile=False)
    np.testing.assert_allclose(model(x), model(x[:, :3]))


@pytest.mark.parametrize(
    ("layers", "remedy"),
    [
        ([nnx.Standardize(), nnx.Masking(), nnx.RNN(2)], "put the Masking first"),
        ([nnx.Masking(), nnx.Dense(1), nnx.Flatten()], "hides the padded steps"),
    ],
)
def test_an_order_of_layers_that_would_count_padding_is_refused(layers, remedy):
    with pytest.raises(nnx.InputError, match=remedy):
        nnx.Model(layers, input_shape=(5, 3))
