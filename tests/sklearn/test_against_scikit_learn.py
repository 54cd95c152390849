"""With the same arguments, the estimators take the same steps as scikit-learn's own."""

import inspect

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network

import nnx.sklearn
from nnx.data import feed
from nnx.sklearn import solvers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 5))
SIGNAL = X @ rng.normal(size=(5, 3)) + 0.3 * rng.normal(size=(90, 3))
WEIGHTS = rng.uniform(0.1, 3, 90)
TARGETS = {
    "text": ("MLPClassifier", np.array(["cat", "ant", "bee"], object)[SIGNAL.argmax(axis=1)]),
    "boolean": ("MLPClassifier", SIGNAL[:, 0] > 0),
    "multilabel": ("MLPClassifier", (SIGNAL > 0).astype(int)),
    "one number": ("MLPRegressor", SIGNAL[:, 0]),
    "three numbers": ("MLPRegressor", SIGNAL),
}
SHARED = {"hidden_layer_sizes": (7, 6), "batch_size": 16, "max_iter": 12, "random_state": 3}


def both(kind, **settings):
    settings = SHARED | {"alpha": 0.1, "learning_rate_init": 0.01} | settings
    return [getattr(module, kind)(**settings) for module in (nnx.sklearn, neural_network)]


def assert_same(ours, theirs, tolerance=1e-8):
    fitted = [name for name in vars(theirs) if name.endswith("_")]
    assert sorted(fitted) == sorted(name for name in vars(ours) if name.endswith("_"))
    methods = [m for m in ("predict", "predict_proba", "predict_log_proba") if hasattr(theirs, m)]
    found = [(getattr(ours, m)(X), getattr(theirs, m)(X), m) for m in methods]
    for name in fitted:
        a, b = getattr(ours, name), getattr(theirs, name)
        several = name in ("coefs_", "intercepts_")
        found += [(*p, name) for p in zip(a, b, strict=True)] if several else [(a, b, name)]
    for a, b, name in found:
        if np.asarray(b).dtype.kind == "f":
            np.testing.assert_allclose(a, b, tolerance, tolerance, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(a, b, err_msg=name)


@pytest.mark.parametrize("kind", ["MLPClassifier", "MLPRegressor"])
def test_parameters_have_the_same_names_places_and_defaults(kind):
    ours, theirs = (getattr(module, kind) for module in (nnx.sklearn, neural_network))
    for method in ("__init__", "fit", "partial_fit", "predict", "score"):
        mine, expected = (inspect.signature(getattr(c, method)).parameters for c in (ours, theirs))
        for place, (name, parameter) in enumerate(expected.items()):
            assert (mine[name].default, mine[name].kind) == (parameter.default, parameter.kind)
            assert parameter.kind == parameter.KEYWORD_ONLY or list(mine)[place] == name
    assert {name for name in dir(theirs) if not name.startswith("_")} <= set(dir(ours))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    "settings",
    [
        {"shuffle": False},
        {"early_stopping": True, "validation_fraction": 0.2, "n_iter_no_change": 2, "tol": 0.02},
        {"solver": "lbfgs", "activation": "tanh"},
    ],
    ids=str,
)
def test_every_kind_of_target(target, weights, settings):
    kind, y = TARGETS[target]
    assert_same(*(mlp.fit(X, y, weights) for mlp in both(kind, **settings)))


@pytest.mark.parametrize(
    "settings",
    [
        {"activation": "logistic", "beta_1": 0.5, "beta_2": 0.9, "epsilon": 1e-3},
        {"activation": "identity", "batch_size": "auto"},
        {"hidden_layer_sizes": (), "batch_size": 89},
        {"hidden_layer_sizes": 4, "tol": 0.1, "n_iter_no_change": 3},
        {"solver": "sgd", "momentum": 0},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2},
        {"solver": "sgd", "nesterovs_momentum": False, "momentum": 1.0, "max_iter": 3},
        {"solver": "sgd", "learning_rate": "adaptive", "n_iter_no_change": 1, "max_iter": 99}
        | {"tol": 0.05},
        {"learning_rate": "adaptive", "n_iter_no_change": 1, "tol": 0.05},
        {"solver": "lbfgs", "max_fun": 5},
    ],
    ids=str,
)
def test_settings_have_the_same_meaning(settings):
    assert_same(*(mlp.fit(X, SIGNAL) for mlp in both("MLPRegressor", **settings)))


def test_poisson_loss():
    counts = np.random.default_rng(1).poisson(np.exp(SIGNAL[:, :2] / 3))
    assert_same(*(mlp.fit(X, counts) for mlp in both("MLPRegressor", loss="poisson")))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_is_made_dense_in_parts(solver, monkeypatch):
    for module in (solvers, feed):
        monkeypatch.setattr(module, "STREAM_BYTES", 1500)
    made_dense, toarray = [], sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda x: made_dense.append(x.shape[0]) or toarray(x)
    )
    x, (kind, y) = sparse.coo_array(X * (X > 0)), TARGETS["text"]
    ours, theirs = both(kind, solver=solver)
    ours.fit(x, y, WEIGHTS)
    assert max(made_dense) < len(X) / 2
    assert_same(ours, theirs.fit(x, y, WEIGHTS))


@pytest.mark.parametrize("settings", [{}, {"solver": "sgd", "learning_rate": "invscaling"}])
def test_partial_fit_on_batches_that_lack_a_class(settings):
    kind, y = TARGETS["text"]
    pair = both(kind, shuffle=False, **settings)
    for mlp in pair:
        for rows in np.argsort(y).reshape(3, -1):
            mlp.partial_fit(X[rows], y[rows], classes=["bee", "cat", "ant"])
            mlp.coefs_[0] *= 0.9  # as federated averaging would
    assert_same(*pair)


def test_training_from_weights_that_the_user_has_set():
    ours, theirs = both("MLPRegressor", shuffle=False, warm_start=True, n_iter_no_change=np.inf)
    ours.set_params(random_state=8).fit(X, SIGNAL), theirs.fit(X, SIGNAL)
    ours.coefs_ = [w.copy() for w in theirs.coefs_]
    ours.intercepts_ = [b.copy() for b in theirs.intercepts_]
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X))
    np.testing.assert_allclose(*(m.fit(X, SIGNAL).loss_curve_[12:] for m in (ours, theirs)))


def test_a_single_class():
    assert_same(*(mlp.fit(X, np.full(90, 7)) for mlp in both("MLPClassifier")))


def test_float32_stays_float32():
    ours, theirs = (mlp.fit(X.astype("float32"), SIGNAL) for mlp in both("MLPRegressor"))
    assert ours.coefs_[0].dtype == ours.predict(X.astype("float32")).dtype == np.float32
    np.testing.assert_allclose(ours.loss_curve_, theirs.loss_curve_, rtol=1e-4)
