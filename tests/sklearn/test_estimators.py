"""What the estimators add to scikit-learn's, and where they differ on purpose."""

import copy
import pickle

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV

import nnx
from nnx.errors import DivergenceError, InputError
from nnx.sklearn import MLPClassifier, MLPRegressor
from nnx_numpy.program import compile_graph

pytestmark = pytest.mark.filterwarnings("error", "ignore::sklearn.exceptions.ConvergenceWarning")

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 4))
Y = X[:, 0] - X[:, 1] ** 2 + 0.3 * rng.normal(size=120)
LABELS = np.where(Y > 0.5, "rare", "common")
FRAME = pd.DataFrame(X, columns=list("abcd"))
SHARED = {"hidden_layer_sizes": (8,), "batch_size": 16, "max_iter": 5, "random_state": 0}


def regressor(**settings):
    return MLPRegressor(**SHARED | {"learning_rate_init": 0.02} | settings)


def classifier(**settings):
    return MLPClassifier(**SHARED | {"learning_rate_init": 0.02} | settings)


def assert_same_weights(a, b, tolerance=0.0):
    for mine, other in zip(a.coefs_ + a.intercepts_, b.coefs_ + b.intercepts_, strict=True):
        np.testing.assert_allclose(mine, other, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "settings", [{"dropout": 0.2}, {"solver": "sgd", "learning_rate": "invscaling"}]
)
def test_five_short_calls_equal_one_long_one(settings):
    warm, partial = regressor(max_iter=1, warm_start=True, **settings), regressor(**settings)
    for _ in range(5):
        warm = pickle.loads(pickle.dumps(warm.fit(X, Y)))
        partial = copy.deepcopy(partial.partial_fit(X, Y))
    whole = regressor(**settings).fit(X, Y)
    assert_same_weights(warm, whole), assert_same_weights(partial, whole)
    assert warm.loss_curve_ == whole.loss_curve_


def test_a_copy_trains_apart_from_the_original():
    original = regressor().fit(X, Y)
    twin, before = copy.deepcopy(original), original.predict(X)
    twin.partial_fit(X, -Y)
    np.testing.assert_array_equal(original.predict(X), before)
    assert_same_weights(original.partial_fit(X, -Y), twin)


def test_new_settings_apply_and_the_moments_stay():
    changed, kept = (regressor().fit(X, Y) for _ in range(2))
    changed.set_params(alpha=changed.alpha * (1 + 1e-9), compile=False)
    assert_same_weights(changed.partial_fit(X, Y), kept.partial_fit(X, Y), 1e-9)
    assert_same_weights(changed.set_params(learning_rate_init=1e-15).partial_fit(X, Y), kept, 1e-9)
    changed.set_params(solver="sgd", learning_rate_init=0.01, alpha=100, dropout=0.1)
    assert abs(changed.partial_fit(X, Y).coefs_[0]).sum() < abs(kept.coefs_[0]).sum() / 2


@pytest.mark.parametrize("early_stopping", [False, True])
def test_a_warm_start_learns_new_targets_after_stopping(early_stopping):
    mlp = regressor(max_iter=500, tol=0.01, warm_start=True, early_stopping=early_stopping)
    assert mlp.fit(X, Y).n_iter_ < 500
    noisier = -Y + 0.5 * np.random.default_rng(1).normal(size=120)
    assert mlp.fit(X, noisier).score(X, noisier) > 0.7


def test_a_warm_start_holds_out_the_same_rows():
    held_out = set()
    mlp = regressor(warm_start=True, early_stopping=True, random_state=None)
    mlp.set_params(scoring=lambda mlp, x, y: held_out.update(y) or 0.0).fit(X, Y).fit(X, Y)
    assert len(held_out) == 12


def test_a_pickle_does_not_grow_with_the_data():
    small, large = (
        len(pickle.dumps(regressor(early_stopping=True).fit(np.tile(X, (n, 1)), np.tile(Y, n))))
        for n in (1, 30)
    )
    assert large < small + 100


def test_dropout_acts_only_in_training():
    plain, dropping = regressor().fit(X, Y), regressor(dropout=0.5).fit(X, Y)
    assert dropping.loss_ > plain.loss_
    (w1, w2), (b1, b2) = dropping.coefs_, dropping.intercepts_
    np.testing.assert_allclose(dropping.predict(X), (np.maximum(X @ w1 + b1, 0) @ w2 + b2)[:, 0])


@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 4.0}])
def test_in_one_batch_class_weights_are_sample_weights(class_weight):
    from sklearn.utils.class_weight import compute_sample_weight

    weights = compute_sample_weight(class_weight, LABELS)
    ours = classifier(class_weight=class_weight, batch_size=len(X)).fit(X, LABELS)
    assert_same_weights(ours, classifier(batch_size=len(X)).fit(X, LABELS, weights), 1e-12)


@pytest.mark.parametrize(
    "activation", ["leaky_relu", "gelu", "silu", "softplus", nnx.LeakyReLU(0.3)]
)
def test_more_activations_learn(activation):
    assert regressor(activation=activation, max_iter=40).fit(X, Y).score(X, Y) > 0.8


@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        ("absolute_error", metrics.mean_absolute_error),
        (
            "huber",
            lambda y, p: np.mean(np.where(abs(y - p) < 1, (y - p) ** 2 / 2, abs(y - p) - 0.5)),
        ),
        (nnx.Quantile(0.9), lambda y, p: metrics.mean_pinball_loss(y, p, alpha=0.9)),
    ],
)
def test_more_losses(loss, expected):
    mlp = regressor(loss=loss, alpha=0, learning_rate_init=1e-15, max_iter=1).fit(X, Y)
    assert mlp.loss_ == pytest.approx(expected(Y, mlp.predict(X)))


@pytest.mark.parametrize("labels", [LABELS, np.digitize(Y, [-1, 0])], ids=["two", "three"])
@pytest.mark.parametrize(
    "loss", [nnx.CrossEntropy(label_smoothing=0.3), nnx.BinaryCrossEntropy(0.3)]
)
def test_a_classifier_takes_an_nnx_loss(loss, labels):
    plain, smooth = (classifier(loss=x, max_iter=40).fit(X, labels) for x in ("log_loss", loss))
    assert smooth.score(X, labels) > 0.8
    assert smooth.predict_proba(X).max(axis=1).mean() < plain.predict_proba(X).max(axis=1).mean()


@pytest.mark.parametrize(
    ("scoring", "expected"),
    [
        (None, lambda y, p: np.mean((p > 0.5) == y)),
        ("loss", lambda y, p: -metrics.log_loss(y, p)),
        ("roc_auc", metrics.roc_auc_score),
        (lambda mlp, x, y: mlp.predict_proba(x)[0, 1], lambda y, p: p[0]),
    ],
)
def test_early_stopping_watches_the_given_rows_and_keeps_the_best(scoring, expected):
    mlp = classifier(early_stopping=True, scoring=scoring, max_iter=30, n_iter_no_change=3)
    mlp.fit(FRAME[:80], LABELS[:80], X_val=FRAME[80:], y_val=LABELS[80:])
    score = expected(LABELS[80:] == "rare", mlp.predict_proba(FRAME[80:])[:, 1])
    assert mlp.best_validation_score_ == max(mlp.validation_scores_) == pytest.approx(score)
    assert mlp.t_ == 80 * mlp.n_iter_


def test_a_scorer_sees_the_held_out_rows():
    plain, scored = (regressor(early_stopping=True, scoring=s).fit(FRAME, Y) for s in (None, "r2"))
    np.testing.assert_allclose(scored.validation_scores_, plain.validation_scores_)


def test_another_backend_and_dtype():
    strict = regressor(backend="numpy", dtype="float32", max_iter=2).fit(X, Y)
    assert strict.coefs_[0].dtype == np.float32
    other = regressor(backend=array_api_strict, max_iter=2).fit(X, Y)
    np.testing.assert_allclose(other.predict(X), strict.predict(X), atol=1e-4)


def test_a_pickle_loads_where_its_backend_is_missing():
    mlp = regressor().fit(X, Y)
    expected = mlp.predict(X)
    loaded = pickle.loads(pickle.dumps(mlp.set_params(backend="absent")))
    np.testing.assert_array_equal(loaded.set_params(backend="numpy").predict(X), expected)


def test_a_grid_over_rates_and_alpha_compiles_nothing_more():
    def search(grid):
        GridSearchCV(regressor(hidden_layer_sizes=(9,)), grid, cv=3).fit(X, Y)
        return compile_graph.cache_info().misses

    once = search({"alpha": [0.5]})
    assert search({"learning_rate_init": [0.1, 0.003], "alpha": [0, 0.2]}) == once


@pytest.mark.parametrize("case", ["labels", "counts"])
def test_to_model_predicts_alike_and_saves(case, tmp_path):
    mlp, y = (classifier(), LABELS) if case == "labels" else (regressor(loss="poisson"), abs(Y))
    mlp.fit(FRAME, y).to_model().save(tmp_path / "mlp.safetensors")
    model = nnx.load(tmp_path / "mlp.safetensors")
    np.testing.assert_array_equal(model.predict(FRAME), mlp.predict(FRAME))
    with pytest.raises(InputError, match="another order"):
        model.predict(FRAME[list("bacd")])


def test_divergence_says_when():
    with pytest.raises(DivergenceError, match=r"diverged at epoch \d") as caught:
        regressor(solver="sgd", learning_rate_init=1e6, early_stopping=True).fit(X, Y)
    assert isinstance(caught.value, ValueError)


def test_an_interrupt_is_raised_and_keeps_what_was_learned():
    def interrupting(mlp, x, y):
        if mlp.n_iter_ == 3:
            raise KeyboardInterrupt
        return mlp.n_iter_

    mlp = regressor(early_stopping=True, scoring=interrupting)
    with pytest.raises(KeyboardInterrupt):
        mlp.fit(X, Y, X_val=X, y_val=Y)
    assert_same_weights(mlp, regressor(max_iter=2).fit(X, Y))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_verbose_and_the_warning_at_max_iter(solver, capsys):
    with pytest.warns(ConvergenceWarning):
        mlp = regressor(solver=solver, verbose=True).fit(X, Y)
    assert capsys.readouterr().out.splitlines()[-1] == f"Iteration 5, loss = {mlp.loss_:.8f}"


@pytest.mark.parametrize(
    ("settings", "call", "message"),
    [
        ({"early_stopping": True}, lambda m: m.fit(X[:4, :2], [0, 1, 2, 3]), "too small"),
        ({"early_stopping": True}, lambda m: m.partial_fit(X, LABELS), "early_stopping"),
        ({"early_stopping": True}, lambda m: m.fit(X, LABELS, X_val=X), "go together"),
        ({"early_stopping": True}, lambda m: m.fit(X, Y > 0, X_val=X, y_val=LABELS), "labels from"),
        ({}, lambda m: m.fit(X, LABELS, X_val=X, y_val=LABELS), "early_stopping=True"),
        ({}, lambda m: m.fit(X[:, :2], Y), "Unknown label type"),
        ({}, lambda m: m.fit(X, np.arange(240).reshape(120, 2)), "MultiOutputClassifier"),
        ({}, lambda m: m.fit(X, LABELS, -np.ones(120)), "Negative"),
        ({}, lambda m: m.partial_fit(X[:2], ["rare", "new"]), "labels from"),
        ({}, lambda m: m.partial_fit(X, LABELS, classes=[0, 1]), "as in the first call"),
        ({"warm_start": True}, lambda m: m.fit(X[:2], ["rare"] * 2), "same classes"),
        ({"warm_start": True, "hidden_layer_sizes": 3}, lambda m: m.fit(X, LABELS), "differ"),
        ({"hidden_layer_sizes": (4, 0)}, lambda m: m.fit(X, LABELS), "> 0"),
        ({"solver": "lbfgs", "dropout": 0.1}, lambda m: m.fit(X, LABELS), "no noise"),
        ({"class_weight": "balanced"}, lambda m: m.partial_fit(X, LABELS), "pass a dict"),
    ],
)
def test_a_refused_call_leaves_the_estimator_as_it_was(settings, call, message):
    mlp = classifier().fit(X, LABELS)
    before = mlp.predict(X)
    with pytest.raises(ValueError, match=message):
        call(mlp.set_params(**settings))
    np.testing.assert_array_equal(mlp.predict(X), before)
