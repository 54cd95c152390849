"""Frames of pandas, polars and pyarrow all act alike, and their column names are checked."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nnx
from tests.training.support import assert_same_weights

FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}
FRAMES["arrow-batch"] = pa.record_batch
SERIES = {"pandas": pd.Series, "polars": pl.Series, "arrow": pa.array}
SERIES["arrow-chunks"] = lambda values: pa.chunked_array([values[:1], values[1:]])

each_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
each_series = pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)


def people(rows=12, seed=0):
    rng = np.random.default_rng(seed)
    return {
        "income": rng.integers(1_000_000, 9_000_000, rows),
        "height": rng.normal(170, 10, rows),
        "smoker": rng.random(rows) < 0.5,
    }


def as_array(columns):
    return np.column_stack(list(columns.values())).astype(float)


def reversed_columns(columns):
    return dict(reversed(columns.items()))


PEOPLE, OTHERS = people(), people(rows=5, seed=1)
Y = np.linspace(0, 1, 12)


def new_model(outputs=1, loss=None):
    layers, loss = [nnx.Standardize(), nnx.Dense(outputs)], loss or nnx.MeanSquaredError()
    return nnx.Model(layers, loss=loss, optimizer=nnx.SGD(0.1), compile=False, seed=0)


def trained_on(x):
    model = new_model()
    model.fit(x, Y)
    return model


@each_frame
def test_a_frame_trains_and_predicts_as_its_array_does(frame):
    model, plain = new_model(), new_model()
    history = model.fit(frame(PEOPLE), Y, validation_data=(frame(OTHERS), Y[:5]))
    expected = plain.fit(as_array(PEOPLE), Y, validation_data=(as_array(OTHERS), Y[:5]))
    assert history["val_loss"] == pytest.approx(expected["val_loss"], 1e-5)
    outputs = plain(as_array(OTHERS))
    for other_frame in FRAMES.values():
        np.testing.assert_allclose(model(other_frame(OTHERS)), outputs, atol=1e-5)
        np.testing.assert_allclose(model.predictor()(other_frame(OTHERS)), outputs, atol=1e-5)


@each_frame
def test_batches_may_be_frames(frame):
    model, plain = new_model(), new_model()
    model.fit([(frame(PEOPLE), Y), (frame(OTHERS), Y[:5])])
    plain.fit([(as_array(PEOPLE), Y), (as_array(OTHERS), Y[:5])])
    np.testing.assert_allclose(model(frame(OTHERS)), plain(as_array(OTHERS)), atol=1e-5)


@each_frame
def test_a_checkpoint_holds_the_column_names_and_none_of_the_values(frame, tmp_path):
    trained_on(frame(PEOPLE)).save(tmp_path / "model.st")
    content = (tmp_path / "model.st").read_bytes()
    assert [value for value in PEOPLE["income"] if str(value).encode() in content] == []
    with pytest.raises(nnx.InputError, match=r"order.*income"):
        nnx.load(tmp_path / "model.st").predict(frame(reversed_columns(OTHERS)))


@each_frame
def test_other_columns_are_refused_by_name(frame):
    model = trained_on(pd.DataFrame(PEOPLE))
    renamed = {name.replace("height", "weight"): values for name, values in OTHERS.items()}
    for call in (model.predict, model.predictor(), model.jacobian):
        with pytest.raises(nnx.InputError, match=r"height.*weight"):
            call(frame(renamed))
        with pytest.raises(nnx.InputError, match="order"):
            call(frame(reversed_columns(OTHERS)))


@each_frame
@pytest.mark.parametrize(
    "values",
    [["tall"] * 12, [170.0] * 11 + [None], [170.0] * 11 + [np.inf], np.arange(12).astype("M8[ms]")],
    ids=["text", "missing", "infinite", "dates"],
)
def test_an_error_names_the_column_at_fault(frame, values):
    with pytest.raises(nnx.InputError, match="height") as caught:
        trained_on(frame(PEOPLE | {"height": values}))
    assert "income" not in str(caught.value)


@each_frame
def test_the_columns_of_the_targets_are_checked_too(frame):
    model, targets = new_model(outputs=2), {"low": Y, "high": Y + 1}
    model.fit(as_array(PEOPLE), frame(targets))
    later = {"low": Y[:5], "high": Y[:5] + 1}
    expected = model.evaluate(as_array(OTHERS), as_array(later))
    assert model.evaluate(as_array(OTHERS), frame(later)) == pytest.approx(expected)
    with pytest.raises(nnx.InputError, match="order"):
        model.evaluate(as_array(OTHERS), frame(reversed_columns(later)))


@each_series
def test_labels_and_weights_may_be_columns(series):
    labels, weights = ["yes", "no", "no"] * 4, [1.0, 2.0] * 6
    model, plain = (new_model(2, nnx.CrossEntropy()) for _ in range(2))
    model.fit(as_array(PEOPLE), series(labels), sample_weight=series(weights))
    plain.fit(as_array(PEOPLE), np.array(labels), sample_weight=np.array(weights))
    assert model.classes == ("no", "yes")
    assert_same_weights(model, plain)


@each_series
def test_a_predictor_takes_a_series_as_one_row(series):
    model = trained_on(pd.DataFrame(PEOPLE))
    row = dict(zip(OTHERS, as_array(OTHERS)[0].tolist(), strict=True))
    given = series(row if series is pd.Series else list(row.values()))
    np.testing.assert_allclose(model.predictor()(given), model(as_array(OTHERS))[0], atol=1e-5)


@pytest.mark.parametrize("reordered", [[0, 1, 2, 3, 4], [3]], ids=["all-rows", "one-row"])
def test_a_list_of_rows_is_checked_as_their_frame_is(reordered):
    model, frame = trained_on(pd.DataFrame(PEOPLE)), pd.DataFrame(OTHERS)
    rows = [row for _, row in frame.iterrows()]
    wrong = [row.iloc[::-1] if index in reordered else row for index, row in enumerate(rows)]
    for call in (model, model.predictor()):
        np.testing.assert_allclose(call(rows), model(frame), atol=1e-5)
        with pytest.raises(nnx.InputError, match="order"):
            call(wrong)
