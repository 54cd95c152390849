"""Models with the Gaussian and Poisson losses recover the distribution of their targets."""

import numpy as np
import pytest
from sklearn import metrics

import nnx

X = np.random.default_rng(0).uniform(-1, 1, (4000, 1))


def fitted(loss, outputs, y):
    optimizer = nnx.Adam(0.05, schedule=nnx.Cosine(600))
    model = nnx.Model([nnx.Dense(outputs)], loss=loss, optimizer=optimizer, seed=0)
    model.fit(X, y, epochs=30, batch_size=200)
    predicted, scores = model.predict(X), model.evaluate(X, y)
    assert predicted.shape == y.shape
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, predicted), rel=1e-5)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((y - predicted) ** 2)), rel=1e-5)
    assert scores["r2"] == pytest.approx(metrics.r2_score(y, predicted), rel=1e-5)
    assert model.explain()
    assert nnx.check.gradients(model, X[:9], y[:9]).passed
    return model


@pytest.mark.parametrize("slopes", [[2], [2, -1]])
def test_gaussian_learns_means_and_deviations(slopes):
    y = np.random.default_rng(1).normal(X * slopes, np.exp(X / 2)).squeeze()
    weight = fitted(nnx.Gaussian(), 2 * len(slopes), y).get_weights()["0.weight"]
    np.testing.assert_allclose(weight[0], slopes + [0.5] * len(slopes), atol=0.08)


def test_poisson_learns_the_log_of_the_mean():
    y = np.random.default_rng(1).poisson(np.exp(1 + X[:, 0] / 2))
    model = fitted(nnx.Poisson(), 1, y)
    assert model.get_weights()["0.weight"].item() == pytest.approx(0.5, abs=0.05)
    deviance = metrics.mean_poisson_deviance(y, model.predict(X))
    assert model.evaluate(X, y)["loss"] == pytest.approx(deviance / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("loss", "outputs", "options", "message"),
    [
        (nnx.Gaussian(), 1, {}, "two units for each column"),
        (nnx.Gaussian(), 4, {}, "two units for each column"),
        (nnx.Gaussian(), 2, {"standardize_targets": True}, "standardize_targets"),
        (nnx.Poisson(), 1, {}, "not negative"),
    ],
)
def test_mistakes_are_named(loss, outputs, options, message):
    with pytest.raises(nnx.InputError, match=message):
        nnx.Model([nnx.Dense(outputs)], loss=loss, optimizer=nnx.SGD(), **options).fit(X, X)


@pytest.mark.parametrize("hidden", [[nnx.Dense(32), nnx.Tanh()], []], ids=["sound", "linear"])
def test_the_overfit_check_does_not_ask_a_gaussian_for_deviations_of_zero(hidden):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8, 4 if hidden else 1)), rng.normal(size=8)
    model = nnx.Model([*hidden, nnx.Dense(4), nnx.Dense(2)], loss=nnx.Gaussian(), seed=0)
    assert nnx.check.overfit(model, x, y).passed == bool(hidden)
