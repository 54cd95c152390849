"""Standardized inputs and targets: measured on the training rows, and invisible to the user."""

import copy

import numpy as np
import pytest

import nnx
from nnx.backend import Backend
from tests.training.support import blobs, eager_and_compiled, regressor

UNIT, _ = blobs(50, "float64")
X = UNIT * [1, 1e4, 1e-4, 1, 0] + [0, 5e4, 0, 1e6, 0.1]
Y = 3e5 + 1e5 * (UNIT[:, 0] - UNIT[:, 2])


def standardized(*layers, **options):
    layers = layers or [nnx.Standardize()]
    return regressor(*layers, standardize_targets=True, **{"dtype": "float64"} | options)


@eager_and_compiled
def test_training_equals_that_on_data_scaled_by_scikit_learn(compile, monkeypatch):
    from sklearn.preprocessing import StandardScaler

    monkeypatch.setattr(Backend, "chunk_values", 7 * 512)
    options = {"epochs": 3, "batch_size": 8, "validation_split": 0.2, "validation_tail": True}
    inputs, mean, std = StandardScaler().fit(X[:40]), Y[:40].mean(), Y[:40].std()
    model, plain = standardized(compile=compile), regressor(dtype="float64", compile=False)
    history = model.fit(X, Y, **options)
    expected = plain.fit(inputs.transform(X), (Y - mean) / std, **options)
    assert history["val_loss"] == pytest.approx(expected["val_loss"])
    assert history["val_rmse"] == pytest.approx(np.multiply(expected["val_rmse"], std))
    assert model.predict(X) == pytest.approx(plain.predict(inputs.transform(X)) * std + mean)
    assert model.get_weights()["0.scale"][4] == 1


def test_later_fits_and_copies_keep_the_first_scaling():
    model = standardized(compile=False)
    model.fit(X, Y, epochs=0)
    other = standardized(compile=False, input_shape=5)
    other.set_weights(model.get_weights())
    for later in (copy.deepcopy(model), other, model):
        later.fit(X[:9], Y[:9])
        assert later.get_weights()["0.mean"] == pytest.approx(X.mean(axis=0))
        assert later.get_weights()["targets.scale"] == pytest.approx([Y.std()])


def test_a_layer_further_in_measures_what_reaches_it_and_skips_padding():
    sequences = np.concatenate([X.reshape(10, 5, 5), np.zeros((10, 2, 5))], axis=1)
    model = standardized(nnx.Masking(), [nnx.Standardize()], nnx.GlobalAveragePool(), compile=False)
    model.fit(sequences, Y[:10], epochs=0)
    assert model.get_weights()["1.0.mean"] == pytest.approx(X.mean(axis=0))


def test_batches_are_measured_whole_or_refused():
    batches, model = [(X[:7], Y[:7]), (X[7:], Y[7:])], standardized(compile=False)
    for attempt in (lambda: model.fit(iter(batches)), lambda: model.train_step(X, Y)):
        with pytest.raises(nnx.InputError, match=r"fit\(x, y, epochs=0\)"):
            attempt()
    model.fit(batches)
    assert model.get_weights()["0.scale"][:4] == pytest.approx(X.std(axis=0)[:4])


def test_float32_sums_do_not_stall_or_cancel():
    x = np.tile(np.float32([[10000], [10001], [10002]]), (100_000, 1))
    model = standardized(compile=False, dtype="float32")
    model.fit(x, x, epochs=0)
    assert model.get_weights()["0.scale"] == pytest.approx([(2 / 3) ** 0.5])


def test_padded_steps_and_weightless_rows_are_left_out_of_the_scalings():
    x = np.random.default_rng(0).normal(5, 2, (6, 4, 1))
    y, weights = 3 * x, np.array([1, 2, 3, 1, 1, 0])
    x[:, 3], y[:, 3], x[5], y[5] = 0, -999, 1e6, -999
    layers = nnx.Masking(), nnx.Standardize()
    model = regressor(*layers, standardize_targets=True, compile=False)
    model.fit(x, y, sample_weight=weights, epochs=0)
    found = model.get_weights()
    for path, values in (("1", x[:5, :3]), ("targets", y[:5, :3])):
        repeated = np.repeat(values, weights[:5], axis=0)
        assert found[f"{path}.mean"] == pytest.approx(repeated.mean())
        assert found[f"{path}.scale"] == pytest.approx(repeated.std())


def test_a_scaling_that_was_set_by_hand_is_kept():
    model = regressor(nnx.Standardize(), input_shape=2, compile=False)
    model.set_weights({"0.mean": [1, 2], "0.scale": [3, 4]}, partial=True)
    model.fit(np.eye(2), [0, 1])
    assert model.get_weights()["0.scale"].tolist() == [3, 4]


def test_measuring_does_not_use_up_a_function_s_only_iterator():
    batches = iter([(np.eye(2), [0, 1])] * 3)
    with pytest.raises(nnx.InputError, match="epochs=0"):
        regressor(nnx.Standardize()).fit(lambda: batches)
