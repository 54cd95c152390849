"""The model's calls: outputs, gradients, scores, weights and copies."""

import copy
import math
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from sklearn import metrics

import nnx
from nnx.model import from_state, state_of
from nnx.runtime.compiled import MOST_CACHED
from tests.contract.harness import assert_is_gradient
from tests.training.support import (
    assert_same_weights,
    blobs,
    changed_paths,
    classifier,
    eager_and_compiled,
    identity,
    regressor,
)

X, Y = blobs()


def counting_programs(model, monkeypatch):
    """The list of programs that the model asks for from now on. They run eagerly, to save time."""
    made, eager = [], model.backend.eager
    monkeypatch.setattr(model.backend, "compile", lambda *args: made.append(args) or eager(*args))
    return made


@eager_and_compiled
def test_outputs_follow_from_the_weights_for_any_number_of_rows(compile):
    model, (x, _) = classifier(compile=compile), blobs(2100)
    w = model.get_weights()
    assert [w["0.weight"].shape, w["2.bias"].shape] == [(5, 7), (3,)]
    logits = np.tanh(x @ w["0.weight"] + w["0.bias"]) @ w["2.weight"] + w["2.bias"]
    for rows in (1, 3, 2100):
        assert model(x[:rows]).dtype == np.float32
        np.testing.assert_allclose(model(x[:rows]), logits[:rows], atol=1e-5)
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(model.predict_proba(x), chances, atol=1e-5)
    np.testing.assert_array_equal(model.predict(x), model(x).argmax(axis=1))


def test_few_programs_serve_every_batch_size_and_few_are_kept(monkeypatch):
    model, (x, _) = classifier(), blobs(500)
    made = counting_programs(model, monkeypatch)
    assert all(len(model.predict(x[:rows])) == rows for rows in range(1, 501))
    assert len(made) <= 24
    for length in range(1, 2 * MOST_CACHED):
        model(np.ones((1, length, 5)))
    assert len(model._outputs.function.compiled._runs) == MOST_CACHED


def test_one_program_serves_any_data_length_and_rate(monkeypatch):
    model = classifier()
    made = counting_programs(model, monkeypatch)
    for rows in (33, 50, 63):
        model.lr /= 2
        model.fit(X[:rows], Y[:rows], epochs=2)
    assert len(made) == 1


@eager_and_compiled
def test_results_are_never_overwritten_and_inputs_never_written(compile):
    for layers in ([], [nnx.Dense(5)]):
        model, x = nnx.Model(layers, compile=compile, seed=0), X[:4].copy()
        x.flags.writeable = False
        first = model(x)
        kept, second = first.copy(), model(first)
        np.testing.assert_array_equal(first, kept)
        np.testing.assert_array_equal(second, model(kept))
        assert not np.shares_memory(first, x) and not np.shares_memory(first, second)


@eager_and_compiled
def test_nested_dropout_acts_anew_in_each_step_and_never_in_prediction(compile):
    model = classifier([[nnx.Dropout(0.5)], nnx.BatchNorm()], optimizer=nnx.SGD(0), compile=compile)
    assert len({model.train_step(X, Y) for _ in range(3)}) == 3
    before, whole = model.get_weights(), model(X)
    np.testing.assert_array_equal(model(X), whole)
    np.testing.assert_allclose([model(row[None])[0] for row in X], whole, atol=1e-5)
    model.evaluate(X, Y)
    assert not changed_paths(before, model)


@eager_and_compiled
def test_gradients_match_finite_differences_under_dropout_and_change_nothing(compile):
    options = {"penalty": nnx.L2(0.1), "dtype": "float64", "compile": compile}
    model = classifier(nnx.BatchNorm(), nnx.Dropout(0.5), **options)
    data, before = (X, Y, np.arange(len(X)) % 4), model.get_weights()
    loss, grads = model.gradients(*data)
    assert not changed_paths(before, model)

    def loss_at(path, value):
        model.set_weights(before | {path: value})
        return model.gradients(*data)[0]

    for path, grad in grads.items():
        assert_is_gradient(lambda value, path=path: loss_at(path, value), before[path], grad, path)
    model.set_weights(before)
    assert model.train_step(*data) == pytest.approx(loss, abs=1e-12)


def test_flat_targets_align_with_a_column_of_outputs_and_shape_the_predictions():
    column, flat = [[0.0], [1.0]], [0, 1]
    scores = identity(nnx.MeanSquaredError()).evaluate(column, flat)
    assert scores == {"loss": 0, "mae": 0, "rmse": 0, "r2": 1}
    assert identity(nnx.BinaryCrossEntropy()).evaluate([[-9], [9]], flat)["accuracy"] == 1
    for y in (flat, column):
        model = regressor(compile=False)
        model.fit(column, y)
        assert (model.predict(column).shape, model(column).shape) == (np.shape(y), (2, 1))


@eager_and_compiled
def test_ignored_labels_and_weightless_rows_are_not_counted(compile):
    model = nnx.Model(
        [nnx.Dense(2, init="zeros")], loss=nnx.CrossEntropy(ignore_index=-100), compile=compile
    )
    assert model.evaluate(X[:2], [0, -100]) == pytest.approx({"loss": math.log(2), "accuracy": 1})
    for data in [(X[:2], [-100, -100]), (X[:2], [0, 1], [0, 1e-42])]:
        loss, grads = model.gradients(*data)
        assert loss == 0 and not any(grad.any() for grad in grads.values())


def test_padded_steps_are_not_counted():
    layers = [nnx.Embedding(5, 4, padding_id=0), nnx.Dense(5)]
    model = nnx.Model(layers, loss=nnx.CrossEntropy(), seed=0, compile=False)
    short = model.evaluate([[1, 2, 3]], [[2, 3, 4]])
    assert model.evaluate([[1, 2, 3, 0, 0]], [[2, 3, 4, 0, 0]]) == pytest.approx(short)


@eager_and_compiled
def test_regression_metrics_match_scikit_learn(compile):
    rng = np.random.default_rng(0)
    y = (rng.normal(size=(70, 3)) * [1, 5, 0] + [1e4, 0, 2]).astype(np.float32)
    output, weights = y + rng.normal(size=y.shape).astype(np.float32), rng.uniform(size=70)
    scores = nnx.Model([], loss=nnx.Huber(), compile=compile).evaluate(output, y, weights)
    data, options = (y.astype(float), output.astype(float)), {"sample_weight": weights}
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(*data, **options), 1e-5)
    assert scores["rmse"] ** 2 == pytest.approx(metrics.mean_squared_error(*data, **options), 1e-5)
    varied = metrics.r2_score(*data, **options, multioutput="raw_values")[:2]
    assert scores["r2"] == pytest.approx(varied.sum() / 3, abs=1e-5)


def test_accuracy_and_loss_match_scikit_learn_for_labels_and_one_hot_rows():
    model, weights = classifier(compile=False), np.linspace(0, 1, len(X))
    expected = {
        "loss": metrics.log_loss(Y, model.predict_proba(X), sample_weight=weights),
        "accuracy": metrics.accuracy_score(Y, model.predict(X), sample_weight=weights),
    }
    for y in (Y, Y[:, None], np.eye(3)[Y]):
        assert model.evaluate(X, y, weights) == pytest.approx(expected, 1e-5)


@dataclass(frozen=True)
class Poisson(nnx.Loss):
    def forward(self, xp, output, target):
        return xp.exp(output) - target * output, xp.exp(output) - target

    def predict(self, xp, output):
        return xp.exp(output)


def test_a_custom_loss_and_metric_are_compiled_and_reach_their_optimum():
    def bias(xp, output, target):
        return xp.exp(output) - target

    model, x = regressor(loss=Poisson(), metrics=[bias]), np.zeros((4, 1))
    history = model.fit(x, [1, 2, 3, 6], epochs=200)
    assert history["bias"][0] == -2 and abs(history["bias"][-1]) < 1e-4
    assert model.predict(x) == pytest.approx([3] * 4, 1e-4)


def test_quantile_loss_finds_the_quantiles():
    optimizer = nnx.Adam(0.05, schedule=nnx.Cosine(300))
    model = nnx.Model([nnx.Dense(2)], loss=nnx.Quantile([0.1, 0.9]), optimizer=optimizer)
    model.fit(np.zeros((101, 1)), np.linspace(0, 1, 101), epochs=300, batch_size=101)
    assert model.predict([[0]])[0] == pytest.approx([0.1, 0.9], abs=0.01)


def test_weights_are_copies_and_compiled_code_sees_new_ones():
    model, other = classifier(), classifier(seed=1)
    before, weights = model(X), other.get_weights()
    model.get_weights()["0.weight"][:] = 0
    np.testing.assert_array_equal(model(X), before)
    model.set_weights(weights)
    weights["0.weight"][:] = 0
    np.testing.assert_array_equal(model(X), other(X))


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: m.to("numpy")],
    ids=["deepcopy", "copy", "pickle", "to"],
)
def test_a_copy_is_separate_and_trains_as_the_original_does(duplicate):
    optimizer = nnx.Adam(0.01, schedule=nnx.Cosine(20))
    model = classifier(nnx.Dropout(0.3), nnx.BatchNorm(), optimizer=optimizer, seed=None)
    model.freeze("0.bias")
    model.fit(X, Y)
    model.lr = 0.02
    twin, before = duplicate(model), model.get_weights()
    twin.fit(X, 2 - Y)
    assert changed_paths(before, twin) and not changed_paths(before, model)
    model.fit(X, 2 - Y)
    assert_same_weights(model, twin)


def test_a_model_with_no_weights_yet_can_be_copied():
    model = classifier(input_shape=None, seed=None)
    assert_same_weights(pickle.loads(pickle.dumps(model)).build(5), model.build(5))


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [
        ("arrays", "params/0.weight", np.zeros((7, 5), np.float32)),
        ("arrays", "params/0.weight", np.zeros((5, 7))),
        ("arrays", "params/9.weight", np.zeros(1, np.float32)),
        ("arrays", "optimizer/mean/0.bias", np.zeros(8, np.float32)),
        ("progress", "step", -1),
        ("progress", "source", [1]),
    ],
)
def test_a_state_that_does_not_fit_is_refused(part, name, value):
    model = classifier()
    model.fit(X, Y)
    state = state_of(model)
    getattr(state, part)[name] = value
    with pytest.raises(nnx.InputError, match=name.split("/")[-1]):
        from_state(state)


def test_summary_counts_each_parameter_once():
    block = nnx.Shared("block", nnx.Dense(7))
    model = classifier(nnx.Residual([block, block]))
    model.freeze(0)
    lines = [" ".join(line.split()) for line in model.summary().splitlines()]
    assert "0 Dense (rows, 7) 42" in lines
    assert lines.count("block Dense (rows, 7) 56") == 1
    assert lines[-1] == "122 parameters in float32, 80 trainable"


def test_explain_shows_the_training_step_or_the_prediction():
    model = classifier()
    training, prediction = model.explain(), model.explain(4, training=False)
    assert "optimizer/mean/0.weight" in training and "matmul" in training
    assert "optimizer" not in prediction and "float32[4, 3]" in prediction
    assert "eagerly" in classifier(compile=False).explain()


def test_reading_a_model_changes_nothing_that_is_saved(tmp_path):
    model = classifier(metrics=["accuracy"])
    model.save(tmp_path / "before")
    for training in (True, False):
        model.explain(training=training)
    for call in (model, model.predict, model.predictor(), model.jacobian):
        call(X)
    model.evaluate(X, Y)
    model.gradients(X, Y)
    model.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
