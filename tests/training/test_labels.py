"""Labels come back as they were given, and targets at padded steps mean nothing."""

import numpy as np
import pytest

import nnx
from tests.training.support import assert_same_weights, blobs, eager_and_compiled

X, THREE = blobs()
TWO = (X[:, 0] > 0).astype(int)


def classifier(outputs, **options):
    loss = nnx.BinaryCrossEntropy() if outputs == 1 else nnx.CrossEntropy()
    defaults = {"loss": loss, "optimizer": nnx.SGD(0.5), "compile": False, "seed": 0}
    return nnx.Model([nnx.Dense(outputs)], input_shape=5, **defaults | options)


@pytest.mark.parametrize(
    ("outputs", "classes"),
    [
        (1, [-1, 1]),
        (2, [-1, 1]),
        (1, [1, 2]),
        (3, [1, 2, 3]),
        (3, [-5, 20, 2**40]),
        (3, [1.0, 2.0, 3.0]),
        (1, [False, True]),
        (2, [False, True]),
    ],
    ids=str,
)
def test_one_label_for_each_class_trains_as_their_numbers_do(outputs, classes, tmp_path):
    classes = np.array(classes)
    numbers = TWO if len(classes) == 2 else THREE
    model, numbered = classifier(outputs), classifier(outputs)
    options = {"epochs": 2, "validation_split": 0.25}
    history = model.fit(X, classes[numbers], class_weight={classes[1].item(): 3}, **options)
    assert history == numbered.fit(X, numbers, class_weight={1: 3}, **options)
    assert_same_weights(model, numbered)

    model.save(tmp_path / "model.safetensors")
    for trained in (model, nnx.load(tmp_path / "model.safetensors")):
        predicted = trained.predict(X)
        np.testing.assert_array_equal(predicted, classes[numbered.predict(X)])
        assert predicted.dtype.kind == classes.dtype.kind
        assert trained.evaluate(X, classes[numbers]) == numbered.evaluate(X, numbers)


@pytest.mark.parametrize("call", ["fit", "batches", "train_step"])
def test_every_way_to_train_learns_the_classes(call):
    model = classifier(3)
    if call == "batches":
        model.fit([(X, THREE + 1)])
    else:
        getattr(model, call)(X, THREE + 1)
    assert model.classes == (1, 2, 3)


def test_later_data_may_lack_a_class_but_not_add_one():
    model, numbered = classifier(3), classifier(3)
    for rows in (THREE >= 0, THREE < 2):  # 1 and 2 alone would be valid as they stand
        model.fit(X[rows], THREE[rows] + 1)
        numbered.fit(X[rows], THREE[rows])
    with pytest.raises(nnx.InputError, match="0"):
        model.fit(X, THREE)
    assert_same_weights(model, numbered)


def test_several_yes_or_no_outputs_come_back_as_booleans():
    model = classifier(5, loss=nnx.BinaryCrossEntropy())
    model.fit(X, X > 0)
    assert model.predict(X).dtype == bool
    np.testing.assert_array_equal(model.predict(X), model(X) > 0)


@pytest.mark.parametrize(
    ("loss", "y"),
    [(nnx.CrossEntropy(), TWO + 1), (nnx.CrossEntropy(ignore_index=-1), THREE - 1)],
    ids=["a-class-is-missing", "a-label-is-ignored"],
)
def test_labels_that_are_valid_as_they_stand_stay_as_they_are(loss, y):
    model = classifier(3, loss=loss)
    model.fit(X, y)
    assert model.classes is None
    np.testing.assert_array_equal(model.predict(X), model(X).argmax(axis=1))


@pytest.mark.parametrize(
    ("outputs", "y"),
    [(3, 2 * TWO - 1), (2, THREE + 1), (1, THREE), (3, THREE + 0.5)],
    ids=["too-few", "too-many", "three-for-one-logit", "fractions"],
)
def test_labels_that_do_not_settle_the_classes_are_refused(outputs, y):
    model = classifier(outputs)
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match="class"):
        model.fit(X, y)
    assert model.classes is None
    assert_same_weights(model, before)


RNG = np.random.default_rng(0)
REAL = np.arange(4) < RNG.integers(1, 5, (11, 1))
SEQUENCES = np.where(REAL[..., None], RNG.normal(size=(11, 4, 2)), 0)
STEP_LABELS = RNG.integers(0, 3, (11, 4))
STEP_VALUES = RNG.normal(10, 3, (11, 4))

TASKS = {
    "values": (1, {"loss": nnx.MeanSquaredError()}, STEP_VALUES),
    "standardized": (1, {"loss": nnx.Huber(), "standardize_targets": True}, STEP_VALUES),
    "yes-or-no": (1, {"loss": nnx.BinaryCrossEntropy()}, STEP_LABELS % 2),
    "labels": (3, {"loss": nnx.CrossEntropy()}, STEP_LABELS),
    "a-class-is-missing": (3, {"loss": nnx.CrossEntropy()}, STEP_LABELS % 2),
    "labels-from-1": (3, {"loss": nnx.CrossEntropy()}, STEP_LABELS + 1),
    "probabilities": (3, {"loss": nnx.CrossEntropy()}, np.eye(3)[STEP_LABELS]),
    "words": (3, {"loss": nnx.CrossEntropy()}, np.array(["a", "b", "c"])[STEP_LABELS]),
}


def tagger(task, compile=False):
    outputs, options, _ = TASKS[task]
    layers = [nnx.Masking(), nnx.RNN(3, return_sequences=True), nnx.Dense(outputs)]
    return nnx.Model(layers, optimizer=nnx.SGD(0.1), compile=compile, seed=0, **options)


def results_with_filler(task, filler, compile=False):
    """All that training and scoring give, with `filler` as the target of each padded step."""
    model, y = tagger(task, compile), TASKS[task][2]
    y = np.where(REAL[..., None] if y.ndim == 3 else REAL, y, filler)
    class_weight = None if task in ("values", "standardized") else "balanced"
    history = model.fit(
        SEQUENCES, y, batch_size=4, class_weight=class_weight, validation_data=(SEQUENCES, y)
    )
    return {
        "history": dict(history),
        "classes": model.classes,
        "step": model.train_step(SEQUENCES, y),
        "scores": model.evaluate(SEQUENCES, y),
        "weights": model.get_weights(),
        "predictions": model.predict(SEQUENCES),
    }


@pytest.mark.parametrize("filler", [np.nan, -1, 1e30, 7])
@pytest.mark.parametrize("task", [task for task in TASKS if task != "words"])
def test_targets_at_padded_steps_change_nothing(task, filler):
    valid = TASKS[task][2][0, 0]
    np.testing.assert_equal(results_with_filler(task, filler), results_with_filler(task, valid))


def test_a_word_that_only_pads_is_not_a_class():
    np.testing.assert_equal(results_with_filler("words", "-"), results_with_filler("words", "a"))


def test_nan_at_padded_steps_does_not_reach_compiled_sums():
    expected = results_with_filler("values", 0.0, compile=True)
    np.testing.assert_equal(results_with_filler("values", np.nan, compile=True), expected)


@eager_and_compiled
def test_nan_at_a_real_step_is_still_refused(compile):
    y = np.where(REAL, STEP_VALUES, np.nan)
    y[5, 0] = np.nan
    with pytest.raises(nnx.InputError, match=r"\[5, 0"):
        tagger("values", compile).fit(SEQUENCES, y)
