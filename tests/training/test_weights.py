"""A weight of 2 is the row twice, however the rows fall into batches."""

import numpy as np
import pytest
from sklearn.metrics import recall_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

import nnx
from nnx.sklearn import MLPClassifier
from tests.training.support import assert_same_weights, eager_and_compiled

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(23, 2)), RNG.normal(size=23)
COUNTS = RNG.choice([0, 1, 2, 9], 23)
LABELS = (X[:, 0] > 0.5).astype(int)

RARE = (np.arange(2000) % 100 == 0).astype(int)
"""20 positives in 2,000 rows."""
NO_SIGNAL = np.zeros((2000, 1))

RATE = 0.05


def linear(loss=None, compile=False, **options):
    return nnx.Model(
        [nnx.Dense(1, bias=False, init="zeros")],
        loss=loss or nnx.MeanSquaredError(),
        optimizer=nnx.SGD(RATE),
        dtype="float64",
        compile=compile,
        seed=0,
        **options,
    )


def logistic(steps):
    optimizer = nnx.SGD(20 / steps**0.75, schedule=nnx.Cosine(steps))
    return nnx.Model([nnx.Dense(1)], loss=nnx.BinaryCrossEntropy(), optimizer=optimizer, seed=0)


def in_batches(*arrays, size=5):
    return [tuple(a[i : i + size] for a in arrays) for i in range(0, len(arrays[0]), size)]


def squared_error_slope(output, target):
    return 2 * (output - target)


def log_loss_slope(output, target):
    return 1 / (1 + np.exp(-output)) - target


def descend(batches, epochs, slope=squared_error_slope):
    """The weight that `linear` should reach, by plain SGD on batches `(x, y, weights)`."""
    mean_weight = np.concatenate([weights for _, _, weights in batches]).mean()
    w = np.zeros(2)
    for x, y, weights in batches * epochs:
        w -= RATE * x.T @ (weights * slope(x @ w, y)) / (len(x) * mean_weight)
    return w


def assert_weight(model, expected):
    np.testing.assert_allclose(model.get_weights()["0.weight"][:, 0], expected, rtol=1e-10)


@pytest.mark.parametrize("batch_size", [1, 32, 300])
def test_balanced_classes_with_no_signal_are_equally_likely(batch_size):
    epochs = 60
    model = logistic(steps=epochs * -(-2000 // batch_size))
    model.fit(NO_SIGNAL, RARE, epochs=epochs, batch_size=batch_size, class_weight="balanced")
    assert model.predict_proba([[0]]).item() == pytest.approx(0.5, abs=0.03)


def test_weighting_a_rare_class_finds_as_much_of_it_as_repeating_its_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 1)) + 1.5 * RARE[:, None]
    counts = np.where(RARE, 99, 1)
    weighted, repeated = logistic(steps=60 * 63), logistic(steps=60 * 124)
    weighted.fit(x, RARE, epochs=60, sample_weight=counts)
    repeated.fit(x.repeat(counts, axis=0), RARE.repeat(counts), epochs=60)
    positives = rng.normal(size=(2000, 1)) + 1.5
    recalls = [recall_score(np.ones(2000), m.predict(positives)) for m in (weighted, repeated)]
    assert recalls[0] == pytest.approx(recalls[1], abs=0.03)


@eager_and_compiled
@pytest.mark.parametrize("source", ["arrays", "list"])
def test_fit_divides_a_batch_by_its_rows_times_the_mean_weight(source, compile):
    model, batches = linear(compile=compile), in_batches(X, Y, COUNTS)
    if source == "arrays":
        model.fit(X, Y, epochs=2, batch_size=5, shuffle=False, sample_weight=COUNTS)
    else:
        model.fit(batches, epochs=2)
    assert_weight(model, descend(batches, epochs=2))


def test_batches_from_a_function_go_by_the_mean_weight_of_the_epoch_before():
    model, batches = linear(), in_batches(X, Y, COUNTS)
    model.fit(lambda: iter(batches))
    model.set_weights({"0.weight": np.zeros((2, 1))})
    model.fit(lambda: iter(batches), epochs=2)
    assert_weight(model, descend(batches, epochs=2))


def test_a_trainer_weighs_rows_as_fit_does():
    model = linear()
    model.trainer(X, Y, batch_size=5, sample_weight=COUNTS).epoch(np.arange(23))
    assert_weight(model, descend(in_batches(X, Y, COUNTS), epochs=1))


def test_held_out_rows_are_no_part_of_the_mean_weight():
    model, weights = linear(), np.r_[COUNTS[:18], np.full(5, 100)]
    held_out = {"validation_split": 5 / 23, "validation_tail": True}
    model.fit(X, Y, batch_size=5, shuffle=False, sample_weight=weights, **held_out)
    assert_weight(model, descend(in_batches(X[:18], Y[:18], COUNTS[:18]), epochs=1))


@pytest.mark.parametrize("source", ["arrays", "list"])
def test_class_weights_multiply_the_rows_weights(source):
    model = linear(nnx.BinaryCrossEntropy())
    if source == "arrays":
        options = {"batch_size": 5, "shuffle": False, "sample_weight": COUNTS}
        model.fit(X, LABELS, class_weight={1: 7}, **options)
    else:
        model.fit(in_batches(X, LABELS, COUNTS), class_weight={1: 7})
    weights = COUNTS * np.where(LABELS, 7, 1)
    assert_weight(model, descend(in_batches(X, LABELS, weights), 1, log_loss_slope))


def test_each_step_of_a_sequence_is_an_item_with_its_own_weight():
    model = linear()
    x, y, weights = X[:21].reshape(7, 3, 2), Y[:21].reshape(7, 3), COUNTS[:21].reshape(7, 3)
    model.fit(x, y, batch_size=2, shuffle=False, sample_weight=weights)
    assert_weight(model, descend(in_batches(X[:21], Y[:21], COUNTS[:21], size=6), epochs=1))


def test_a_lone_batch_is_divided_by_its_own_weight():
    model, w = linear(), descend([(X, Y, COUNTS)], epochs=1)
    loss, gradients = model.gradients(X, Y, COUNTS)
    assert loss == pytest.approx(np.average(Y**2, weights=COUNTS))
    np.testing.assert_allclose(gradients["0.weight"][:, 0], -w / RATE)
    model.train_step(X, Y, COUNTS)
    assert_weight(model, w)


def test_an_epochs_scores_are_those_of_the_repeated_rows():
    model = linear(metrics=["mae"])
    model.lr = 1e-30  # the outputs stay at 0
    history = model.fit(X, Y, batch_size=5, sample_weight=COUNTS)
    assert history["loss"] == pytest.approx([np.mean(Y.repeat(COUNTS) ** 2)])
    assert history["mae"] == pytest.approx([np.mean(np.abs(Y.repeat(COUNTS)))])


@pytest.mark.parametrize(
    ("data", "options", "weights"),
    [
        ((X, LABELS), {"sample_weight": COUNTS}, COUNTS),
        ((X, LABELS), {"class_weight": "balanced"}, compute_sample_weight("balanced", LABELS)),
        ((in_batches(X, LABELS, COUNTS),), {"class_weight": {1: 7}}, COUNTS * (1 + 6 * LABELS)),
    ],
    ids=["rows", "classes", "batches"],
)
def test_standardize_measures_the_weighted_rows(data, options, weights):
    model = nnx.Model(
        [nnx.Standardize(), nnx.Dense(2, init=lambda rng, shape: np.eye(2))],
        loss=nnx.CrossEntropy(),
        optimizer=nnx.SGD(1e-30),
        dtype="float64",
        compile=False,
    )
    model.fit(*data, **options)
    expected = StandardScaler().fit(X, sample_weight=weights).transform(X)
    np.testing.assert_allclose(model(X), expected, atol=1e-10)


def test_standardized_full_batch_training_equals_that_on_repeated_rows():
    weighted, repeated = (
        nnx.Model(
            [nnx.Standardize(), nnx.Dense(3), nnx.Tanh(), nnx.Dense(1)],
            loss=nnx.Huber(),
            optimizer=nnx.SGD(0.1),
            penalty=nnx.L2(0.1),
            standardize_targets=True,
            dtype="float64",
            compile=False,
            seed=0,
        )
        for _ in range(2)
    )
    options = {"epochs": 3, "batch_size": 1000}
    history = weighted.fit(X, Y, sample_weight=COUNTS, **options)
    expected = repeated.fit(X.repeat(COUNTS, axis=0), Y.repeat(COUNTS), **options)
    assert history["loss"] == pytest.approx(expected["loss"])
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-10)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("class_weight", ["balanced", {1: 99}], ids=["balanced", "dict"])
def test_the_drop_in_classifier_balances_small_batches(class_weight):
    classifier = MLPClassifier(
        (), batch_size=32, max_iter=100, n_iter_no_change=100, class_weight=class_weight
    )
    classifier.set_params(random_state=0).fit(NO_SIGNAL, RARE)
    assert classifier.predict_proba([[0]])[0, 1] == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ((X, Y), {"validation_data": (X, Y, np.zeros(23))}),
        ((in_batches(X, Y),), {"validation_data": (X, Y, np.zeros(23))}),
        (
            (X, Y),
            {
                "validation_split": 0.2,
                "validation_tail": True,
                "sample_weight": np.r_[np.ones(15), np.zeros(8)],
            },
        ),
    ],
    ids=["given", "batches", "split"],
)
def test_validation_rows_with_no_weight_are_refused(data, options):
    model = linear(input_shape=2)
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match="validation"):
        model.fit(*data, callbacks=[nnx.EarlyStopping()], **options)
    assert_same_weights(model, before)


def test_validation_labels_that_are_all_ignored_are_refused():
    loss = nnx.CrossEntropy(ignore_index=-1)
    model = nnx.Model([nnx.Dense(2)], loss=loss, optimizer=nnx.SGD(), compile=False, input_shape=2)
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match="validation"):
        model.fit(X, LABELS, validation_data=(X, np.full(23, -1)))
    assert_same_weights(model, before)
