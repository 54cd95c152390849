"""The metric "auc", against scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import nnx
from nnx.losses import auc
from tests.contract.targets import on_every_target


def scorer(loss, outputs, **options):
    """A model whose outputs are its inputs."""
    model = nnx.Model(
        [nnx.Dense(outputs, False)], loss=loss, metrics=["auc"], input_shape=outputs, **options
    )
    model.set_weights({"0.weight": np.eye(outputs)})
    return model


def noisy_logits(shape, share=0.3):
    rng = np.random.default_rng(0)
    y = (rng.random(shape) < share).astype(int)
    return rng.normal(size=shape) + y, y


@pytest.mark.parametrize(("scale", "shift"), [(0.1, 0), (1, 0), (1, -5), (30, 0)])
@pytest.mark.parametrize("outputs", [1, 3])
def test_yes_or_no_outputs_with_weights(outputs, scale, shift):
    logits, y = noisy_logits((5000, outputs))
    logits, weights = logits * scale + shift, np.arange(5000) % 3
    got = scorer(nnx.BinaryCrossEntropy(), outputs).evaluate(logits, y, sample_weight=weights)
    assert got["auc"] == pytest.approx(roc_auc_score(y, logits, sample_weight=weights), abs=1e-4)


@pytest.mark.parametrize("classes", [2, 5])
def test_each_class_against_the_rest_without_the_ignored_labels(classes):
    rng = np.random.default_rng(0)
    y = rng.integers(-1, classes, 3000)
    hot = y[:, None] == np.arange(classes)
    logits, kept = 3 * (rng.normal(size=hot.shape) + hot), y >= 0
    chances = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    expected = pytest.approx(roc_auc_score(hot[kept], chances[kept]), abs=1e-4)
    model = scorer(nnx.CrossEntropy(ignore_index=-1), classes)
    assert model.evaluate(logits, y)["auc"] == expected
    assert model.evaluate(logits[kept], hot[kept] * 1.0)["auc"] == expected


@on_every_target
def test_ties_count_half_on_every_backend(target):
    logits, y = np.float32([[-2, 0, 0, 1, 3, 1e9]]).T, np.array([0, 0, 1, 0, 1, 1])
    with target.open("float32") as backend:
        model = scorer(nnx.BinaryCrossEntropy(), 1, backend=backend, compile=target.compiled)
        assert model.evaluate(logits, y)["auc"] == pytest.approx(7.5 / 9)


def test_it_is_nan_for_one_class_and_for_nan_logits():
    assert np.isnan(scorer(nnx.BinaryCrossEntropy(), 1).evaluate([[1.0], [2.0]], [1, 1])["auc"])
    logits, positive = np.array([[0], [1], [np.nan]]), np.array([[False], [True], [True]])
    assert np.isnan(auc.area(auc.histograms(np, logits, positive, np.ones((3, 1)))))


def test_batches_add_up_and_early_stopping_watches_it_rise():
    x, y = noisy_logits((2000, 1))
    model = scorer(nnx.BinaryCrossEntropy(), 1, optimizer=nnx.SGD(0.0))
    stop = nnx.EarlyStopping(2, monitor="val_auc")
    history = model.fit(x, y, epochs=9, batch_size=64, validation_data=(x, y), callbacks=[stop])
    assert stop.mode == "max"
    for name in ("auc", "val_auc"):
        assert list(history[name]) == pytest.approx([roc_auc_score(y, x)] * 3, abs=1e-4)


def test_it_is_refused_where_it_does_not_suit():
    with pytest.raises(nnx.InputError, match="does not suit MeanSquaredError"):
        scorer(nnx.MeanSquaredError(), 1)
    with pytest.raises(nnx.InputError, match="room for 128, not 129"):
        scorer(nnx.CrossEntropy(), 129).evaluate(np.eye(129), np.arange(129))
