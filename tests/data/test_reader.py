"""Data in any usual form gives the same result, and bad input is refused before any change."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import nnx
from tests.training.support import assert_same_weights, blobs, changed_paths, classifier, regressor

X, Y = blobs(12)
WHOLE = np.abs(X * 3).round()
NAMES = np.array(["cat", "dog", "eel"])

FORMS = {
    "list": lambda a: a.tolist(),
    "frame": lambda a: pd.DataFrame(a, index=range(len(a), 0, -1)),
    "nullable": lambda a: pd.DataFrame(a).astype("Int64"),
    "fortran": np.asfortranarray,
    "strided": lambda a: np.repeat(a[::-1], 2, axis=0)[::-2],
    "masked": np.ma.masked_invalid,
    "categorical": lambda a: pd.DataFrame(a).astype("category"),
    "column of rows": lambda a: pd.Series(list(a)),
    **{name: lambda a, name=name: a.astype(name) for name in ("u1", "i8", "f2", "f8", ">f4", "O")},
}


def trained(x, y, **options):
    model = classifier(**options)
    model.fit(x, y, batch_size=4)
    return model


def with_value(array, value, at=-1):
    array = array.astype(type(value))
    array.flat[at] = value
    return array


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_any_form_of_the_same_numbers_gives_the_same_model(form):
    model, expected = trained(form(WHOLE), form(Y)), trained(WHOLE, Y)
    assert_same_weights(model, expected)
    np.testing.assert_array_equal(model(form(WHOLE)), expected(WHOLE))


def test_sparse_rows_are_predicted_as_dense_ones():
    model = classifier()
    np.testing.assert_array_equal(model(scipy.sparse.csc_matrix(WHOLE)), model(WHOLE))


@pytest.mark.parametrize("form", [np.array, list, pd.Series, pd.Categorical])
def test_text_labels_are_encoded_once_and_decoded_in_prediction(form):
    model, expected = trained(X, form(NAMES[Y])), trained(X, Y)
    for each, y in ((model, form(NAMES[Y][Y > 0])), (expected, Y[Y > 0])):
        each.fit(X[Y > 0], y, batch_size=4)  # the first class is absent
    model = pickle.loads(pickle.dumps(model))
    assert model.classes == ("cat", "dog", "eel")
    assert model.predict(X).tolist() == NAMES[expected.predict(X)].tolist()


def test_given_classes_fix_the_order_and_may_be_large_numbers():
    classes = np.array([2**40 + 1, 2**40, 7])
    model = trained(X, classes[Y], classes=classes)
    np.testing.assert_array_equal(model.predict(X), classes[trained(X, Y).predict(X)])


def test_an_ignored_label_needs_no_place_among_the_classes():
    options, y = {"loss": nnx.CrossEntropy(ignore_index=-1), "compile": False}, with_value(Y, -1)
    named = trained(X, np.where(y < 0, y, y + 10), classes=[10, 11, 12], **options)
    assert_same_weights(named, trained(X, y, **options))


def test_two_text_labels_suit_a_single_logit():
    model = regressor(loss=nnx.BinaryCrossEntropy(), optimizer=nnx.SGD(5), compile=False)
    labels = np.where(X[:, 0] > 0, "yes", "no")
    model.fit(X, labels, epochs=100)
    np.testing.assert_array_equal(model.predict(X), labels)
    np.testing.assert_array_equal(model.predict_proba(X) > 0.5, labels == "yes")


def test_columns_must_keep_their_names_and_order():
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = pickle.loads(pickle.dumps(trained(frame, Y)))
    np.testing.assert_array_equal(model(frame), model(X))
    for call in (model, model.predict, lambda x: model.fit(x, Y), lambda x: model.evaluate(x, Y)):
        with pytest.raises(ValueError, match="another order"):
            call(frame[list("bacde")])
        with pytest.raises(ValueError, match=r"lack \['a'\] and add \['z'\]"):
            call(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match=r"validation_data: x: .*another order"):
        classifier().fit(frame, Y, validation_data=(frame[list("bacde")], Y))


def test_a_refused_fit_fixes_no_labels_or_columns():
    model = classifier()
    with pytest.raises(nnx.InputError):
        model.fit(pd.DataFrame(X), NAMES[Y], class_weight={"fox": 2})
    model.fit(pd.DataFrame(X, columns=list("abcde")), Y, batch_size=4)
    assert model.classes is None


def test_a_refused_first_fit_leaves_no_weights_of_the_wrong_shape():
    model = classifier(input_shape=None)
    with pytest.raises(nnx.InputError, match="Flatten any image"):
        model.fit(X[:, :, None], Y)
    model.fit(X, Y, batch_size=4)
    assert_same_weights(model, trained(X, Y))


def test_probabilities_are_not_read_as_labels_when_the_classes_have_names():
    for classes in (NAMES, [1, 0, 2]):
        model = trained(X, np.eye(3)[Y], classes=classes, compile=False)
        assert_same_weights(model, trained(X, np.eye(3)[Y], compile=False))


@given(st.integers(1, 30_000), st.floats(0, 1), st.sampled_from([np.nan, np.inf, -np.inf, 1e39]))
def test_one_bad_value_is_found_wherever_it_is(rows, where, value):
    at = int(where * (rows * 5 - 1))
    with pytest.raises(nnx.InputError, match=rf"x: .* at index \[{at // 5}, {at % 5}\]"):
        classifier().predict(with_value(np.zeros((rows, 5)), value, at))


@dataclass(frozen=True)
class LastColumn(nnx.Layer):
    def forward(self, scope, x):
        return x[:, -1], lambda dy: None


@pytest.mark.parametrize("front", [[], [nnx.Reshape((5, 1))], [LastColumn()]], ids=repr)
@pytest.mark.parametrize("value", [20, -1, 1.5])
def test_unknown_ids_are_refused_however_they_reach_the_embedding(front, value):
    model = regressor(*front, nnx.Embedding(20, 2), nnx.Flatten(), compile=False)
    assert np.isfinite(model.fit(WHOLE, Y)["loss"][0])
    for call in (model.predict, lambda x: model.fit(x, Y)):
        with pytest.raises(nnx.InputError, match=f"whole ids from 0 to 19, got {value}"):
            call(with_value(WHOLE, value))


BAD_DATA = [
    (X[:, :4], Y, r"layers\.0 \(Dense\).*\(5, 7\)"),
    (X[:, 0], Y, r"layers\.0 \(Dense\).*reshape"),
    (X[0], Y[:5], r"x has shape \(5,\); give one row as x\[None\]"),
    (X[:0], Y[:0], "x: expected one or more rows"),
    (with_value(X, np.nan), Y, "x: expected finite"),
    (scipy.sparse.csr_array(with_value(X, np.inf)), Y, "x: expected finite"),
    (np.ma.masked_greater(X, 0), Y, "x: has masked entries"),
    (list(np.ma.masked_greater(X, 0)), Y, "x: has masked"),
    (X, np.char.encode(NAMES[Y]), "y: has bytes"),
    (pd.DataFrame(WHOLE).astype("Int64").shift(-1), Y, r"got <NA> at index \[11, 0\]"),
    ({"a": X[:, 0]}, Y, "not an array or a table"),
    ([[1, 2], [3]], [0, 1], "x: cannot be read as one array"),
    (X.astype(complex), Y, "x: expected real numbers"),
    (pd.DataFrame(X).assign(city="Oslo"), Y, "x: expected real numbers.*Oslo"),
    (X, None, "y: is missing"),
    (X, Y[1:], "y: expected 12 rows"),
    (X, with_value(Y, 3), "y: expected whole labels from 0 to 2, got 3 in row 11"),
    (X, with_value(Y, -1), "y: expected whole labels.*got -1"),
    (X, with_value(Y, 1.5), r"y: expected whole labels.*got 1\.5"),
    (X, with_value(Y, np.nan), "y: expected finite"),
    (X, np.ones((12, 2)), r"y: expected labels \(12,\) or probabilities \(12, 3\)"),
    (X, np.ones((12, 3)), "y: .*add up to 1"),
    (X, NAMES[Y % 2], "y: has 2 classes, but the model tells 3 apart"),
    (X, [*NAMES[Y][1:].tolist(), np.nan], "y: mixes text labels with nan"),
]


@pytest.mark.parametrize("call", ["fit", "train_step", "evaluate", "gradients"])
@pytest.mark.parametrize(("x", "y", "message"), BAD_DATA, ids=[case[2] for case in BAD_DATA])
def test_bad_data_is_named_before_any_weight_changes(call, x, y, message):
    model = classifier()
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match=message):
        getattr(model, call)(x, y)
    assert not changed_paths(before, model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1.5}, "epochs must be a whole number"),
        ({"batch_size": 0}, "batch_size must be a whole number"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"validation_split": 1}, r"validation_split must be a number in \[0, 1\)"),
        ({"validation_split": 0.01}, "validation_split: too few rows"),
        ({"validation_tail": True}, "needs a validation_split"),
        ({"validation_split": 0.5, "validation_data": (X, Y)}, "give only one"),
        ({"validation_data": X}, r"validation_data: expected \(x, y\)"),
        ({"validation_data": (X, Y + 1)}, "validation_data: y: expected whole labels"),
        ({"sample_weight": np.ones((12, 1))}, r"sample_weight: expected shape \(12,\)"),
        ({"sample_weight": -np.ones(12)}, "sample_weight: must not be negative"),
        ({"sample_weight": np.zeros(12)}, "sample_weight: every training row has weight 0"),
        ({"sample_weight": np.full(12, 1e-42)}, "sample_weight: the largest is 1e-42"),
        ({"sample_weight": np.full(12, 1e38)}, "divide them all"),
        ({"validation_data": [(X, Y), (X, Y)]}, "got batches"),
        ({"class_weight": {3: 1}}, r"class_weight: .* keys from \[0, 1, 2\]"),
        ({"class_weight": {0: np.nan}}, "class_weight: expected finite weights"),
        ({"callbacks": [nnx.EarlyStopping]}, "callbacks: expected objects"),
        ({"x": iter([(X, Y)]), "y": None, "epochs": 2}, "runs out after one epoch"),
        ({"x": [(X, Y)], "y": None, "batch_size": 4}, "need arrays"),
        ({"x": [(X, Y)], "y": None, "validation_data": (X, Y + 1)}, "validation_data: y"),
        ({"x": [], "y": None}, "gave no batches"),
        ({"x": [[0, 1], [1, 0]], "y": None}, "y is missing"),
    ],
)
def test_bad_arguments_of_fit_are_named_before_any_weight_changes(options, message):
    model = classifier()
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match=message):
        model.fit(**{"x": X, "y": Y} | options)
    assert not changed_paths(before, model)


@dataclass(frozen=True)
class Averaged(nnx.Loss):
    def forward(self, xp, output, target):
        return xp.mean(output), output


def ending_in(layer, loss):
    return nnx.Model([nnx.Dense(3), layer], loss=loss)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ending_in(nnx.Softmax(), nnx.CrossEntropy()), r"layers\.1 \(Softmax\).*remove"),
        (lambda: ending_in([nnx.Sigmoid()], nnx.BinaryCrossEntropy()), r"1\.0 \(Sigmoid\)"),
        (lambda: classifier(loss=nnx.CrossEntropy), "loss: expected an object"),
        (lambda: classifier(optimizer="adam"), "optimizer: expected an object"),
        (lambda: classifier(dtype="float16"), "dtype: expected 'float32' or 'float64'"),
        (lambda: classifier(seed=-1), "seed: expected"),
        (lambda: classifier(input_shape=(None, 5)), "input_shape: .*leave out the axis of rows"),
        (lambda: classifier(metrics=["f1"]), "metrics: expected names"),
        (lambda: classifier(metrics="mae"), "'mae' does not suit CrossEntropy"),
        (lambda: classifier(classes=["a", "a"]), "classes: expected"),
        (lambda: classifier(classes=NAMES).fit(X, ["fox"] * 12), "expected labels from"),
        (lambda: classifier(standardize_targets=True), "is for regression"),
        (lambda: classifier(optimizer=None).fit(X, Y), "fit: the model has no optimizer"),
        (lambda: classifier().to("numpy", dtype="float64"), "dtype: is part of the model"),
        (lambda: classifier().freeze(7), "freeze: expected paths"),
        (lambda: classifier().set_weights({"0.bias": np.zeros(7)}), "are missing"),
        (lambda: classifier().set_weights({"0.bias": [0]}, partial=True), r"shape \(7,\)"),
        (lambda: classifier().set_weights({"2.bias": [np.nan] * 3}, partial=True), "finite"),
        (lambda: setattr(classifier(), "lr", -1), "lr must be a number"),
        (lambda: regressor().get_weights(), "input_shape"),
        (lambda: regressor().fit(X, np.ones((12, 12))), r"y: expected shape \(12, 1\)"),
        (lambda: regressor().fit(X, NAMES[Y]), "use CrossEntropy"),
        (lambda: regressor().fit(X, Y, class_weight="balanced"), "has no classes"),
        (lambda: regressor().predict_proba(X), "gives no probabilities"),
        (lambda: regressor(loss=nnx.CrossEntropy()).fit(X, Y), "two or more classes"),
        (lambda: regressor(loss=nnx.BinaryCrossEntropy()).fit(X, Y), "targets from 0 to 1"),
        (lambda: regressor(loss=Averaged()).fit(X, Y), "Averaged: .*not their mean"),
        (lambda: nnx.Model([], loss=nnx.Huber(), optimizer=nnx.Adam()).fit(X, X), "no weights"),
        (lambda: nnx.SGD(nesterov=True), "momentum must be above 0"),
        (lambda: nnx.Quantile(1.0), "q must be"),
        (lambda: nnx.EarlyStopping(monitor="val_f1"), "pass mode="),
    ],
)
def test_a_mistake_is_named_with_its_remedy(attempt, message):
    with pytest.raises(nnx.InputError, match=message):
        attempt()
