"""An estimator that is given the public fitted attributes predicts, as scikit-learn's does."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network

import nnx.sklearn

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["a", "b", "c"])
VALUES = X.to_numpy()

TASKS = {
    "one-target": ("MLPRegressor", {}, VALUES[:, 0]),
    "two-targets": ("MLPRegressor", {"activation": "tanh"}, VALUES[:, :2]),
    "poisson": ("MLPRegressor", {"loss": "poisson"}, np.exp(VALUES[:, 0])),
    "two-classes": ("MLPClassifier", {}, np.where(VALUES[:, 0] > 0, "yes", "no")),
    "three-classes": ("MLPClassifier", {}, VALUES.argmax(axis=1) + 1),
    "multilabel": ("MLPClassifier", {}, (VALUES > 0).astype(int)),
}


def fitted_and_copy(task, **options):
    """scikit-learn's estimator, and nnx's, which has its attributes but was never fitted."""
    name, settings, y = TASKS[task]
    settings = settings | {"hidden_layer_sizes": (4,), "max_iter": 5, "random_state": 0}
    fitted = getattr(neural_network, name)(**settings).fit(X, y)
    copy = getattr(nnx.sklearn, name)(**settings, compile=False, **options)
    for attribute, value in vars(fitted).items():
        if attribute.endswith("_") and not attribute.startswith("_"):
            setattr(copy, attribute, value)
    return fitted, copy


@pytest.mark.parametrize("task", TASKS)
def test_public_attributes_are_enough_to_predict(task):
    fitted, copy = fitted_and_copy(task)
    y = TASKS[task][2]
    for estimator in (pickle.loads(pickle.dumps(copy)), copy):
        assert estimator.score(X, y) == pytest.approx(fitted.score(X, y))
        if hasattr(fitted, "predict_proba"):
            np.testing.assert_allclose(estimator.predict_proba(X), fitted.predict_proba(X))
            np.testing.assert_array_equal(estimator.predict(X), fitted.predict(X))
        else:
            np.testing.assert_allclose(estimator.predict(X), fitted.predict(X))


@pytest.mark.parametrize("task", ["one-target", "three-classes"])
def test_public_attributes_are_enough_for_a_model(task):
    fitted, copy = fitted_and_copy(task)
    np.testing.assert_allclose(copy.to_model().predict(X), fitted.predict(X))


@pytest.mark.parametrize("call", ["fit", "partial_fit"])
def test_training_goes_on_from_weights_that_were_given(call):
    fitted, copy = fitted_and_copy("one-target", warm_start=True, learning_rate_init=1e-6)
    y = TASKS["one-target"][2]
    expected, score = fitted.predict(X), fitted.score(X, y)
    getattr(copy, call)(X, y)
    np.testing.assert_allclose(copy.predict(X), expected, atol=1e-3)
    assert copy.score(X, y) > score
