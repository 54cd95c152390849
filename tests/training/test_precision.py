"""Inputs, targets and scores keep their digits, and targets are scaled only where that is sound."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

import nnx
from tests.training.support import assert_same_weights, eager_and_compiled, identity

UNIX_TIME = 1_700_000_000
SECONDS = np.random.default_rng(0).permutation(60).astype(float)
COLUMN = SECONDS[:, None]


def line(*last, **options):
    defaults = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.2), "compile": False}
    return nnx.Model([nnx.Standardize(), nnx.Dense(1), *last], seed=0, **defaults | options)


@eager_and_compiled
@pytest.mark.parametrize(
    "times",
    [UNIX_TIME + COLUMN, UNIX_TIME + COLUMN.astype(int), pd.DataFrame({"t": UNIX_TIME + SECONDS})],
    ids=["float64", "int64", "frame"],
)
def test_a_minute_of_unix_times_is_learned_in_float32(times, compile, tmp_path):
    model = line(compile=compile)
    history = model.fit(times, SECONDS, epochs=20, validation_split=0.2)
    assert history["val_r2"][-1] == pytest.approx(1)
    assert model.evaluate(times, SECONDS)["r2"] == pytest.approx(1)
    model.save(tmp_path / "model.safetensors")
    for predict in (model, model.predictor(), nnx.load(tmp_path / "model.safetensors")):
        np.testing.assert_allclose(predict(times), COLUMN, atol=0.01)


def test_unix_times_keep_their_digits_in_batches_steps_and_single_rows():
    model, times = line(), UNIX_TIME + COLUMN
    model.fit([(times[:30], SECONDS[:30]), (times[30:], SECONDS[30:])], epochs=20)
    assert model.train_step(times, SECONDS) < 1e-4
    assert model.predictor()(times[0]) == pytest.approx(COLUMN[0], abs=0.01)
    assert model.predict([[UNIX_TIME + 7]]) == pytest.approx([7], abs=0.01)


@eager_and_compiled
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_unix_times_as_targets_are_learned_in_float32(dtype, compile, tmp_path):
    model = line(standardize_targets=True, compile=compile)
    times = (UNIX_TIME + 3 * SECONDS).astype(dtype)
    history = model.fit(COLUMN, times, epochs=20, validation_split=0.2)
    assert history["val_mae"][-1] < 0.01
    assert model.evaluate(COLUMN, times)["r2"] == pytest.approx(1)
    model.save(tmp_path / "model.safetensors")
    loaded = nnx.load(tmp_path / "model.safetensors")
    for predict in (model.predict, model, model.predictor(), loaded.predict):
        assert predict(COLUMN).dtype == np.float64
        np.testing.assert_allclose(predict(COLUMN).ravel(), times, rtol=0, atol=0.01)


def test_an_offset_in_the_targets_changes_no_step():
    near, far = line(standardize_targets=True), line(standardize_targets=True)
    y = np.sin(SECONDS) * 100
    expected = near.fit(COLUMN, y, epochs=3)["loss"]
    assert far.fit(COLUMN, UNIX_TIME + y, epochs=3)["loss"] == pytest.approx(expected, rel=1e-4)
    assert near.predict(COLUMN).dtype == np.float32


def noisy_pairs(rows, columns=1):
    """Outputs, and targets that they explain with an R² near 0.93."""
    rng = np.random.default_rng(0)
    outputs = rng.normal(size=(rows, columns))
    return outputs, outputs + 0.27 * rng.normal(size=(rows, columns))


@pytest.mark.parametrize(("rows", "columns"), [(50, 1), (50, 3), (20_000, 1)])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_r2_of_targets_far_from_zero_is_scikit_learns(rows, columns, weighted):
    offsets = np.array([UNIX_TIME, 0, -1e12])[:columns]
    outputs, targets = (offsets + 100 * x for x in noisy_pairs(rows, columns))
    weights = np.arange(rows) % 3 if weighted else None
    scores = identity(nnx.MeanSquaredError()).evaluate(outputs, targets, weights)
    assert scores["r2"] == pytest.approx(r2_score(targets, outputs, sample_weight=weights))


@eager_and_compiled
def test_r2_far_from_zero_adds_up_over_training_batches(compile):
    outputs, targets = (UNIX_TIME + 100 * x for x in noisy_pairs(50))
    model = nnx.Model(
        [nnx.Dense(1, init="ones")],
        loss=nnx.MeanAbsoluteError(),
        optimizer=nnx.SGD(1e-30),  # too small to move the outputs
        metrics=["r2"],
        dtype="float64",
        compile=compile,
    )
    history = model.fit(outputs, targets, batch_size=8, validation_data=(outputs, targets))
    assert history["r2"] + history["val_r2"] == pytest.approx([r2_score(targets, outputs)] * 2)


@pytest.mark.parametrize(
    ("dtype", "size"), [("float32", 1e25), ("float32", 1e-25), ("float64", 1e160)]
)
def test_scores_are_right_where_only_the_squares_are_out_of_range(dtype, size):
    outputs, targets = noisy_pairs(50)
    model = nnx.Model([], loss=nnx.MeanAbsoluteError(), dtype=dtype, compile=False)
    scores = model.evaluate(outputs * size, targets * size)
    assert scores["mae"] / size == pytest.approx(mean_absolute_error(targets, outputs), 1e-5)
    assert scores["rmse"] / size == pytest.approx(root_mean_squared_error(targets, outputs), 1e-5)
    assert scores["r2"] == pytest.approx(r2_score(targets, outputs), 1e-5)


@pytest.mark.parametrize(("dtype", "size"), [("float32", 1e25), ("float64", 1e160)])
def test_values_whose_squares_overflow_are_standardized(dtype, size):
    model = line(standardize_targets=True, dtype=dtype)
    model.fit(COLUMN * size, SECONDS * size, epochs=20)
    np.testing.assert_allclose(model.predict(COLUMN * size) / size, SECONDS, atol=0.01)


@dataclass(frozen=True)
class Poisson(nnx.Loss):
    def forward(self, xp, output, target):
        rate = xp.exp(output)
        return rate - target * output, rate - target

    def predict(self, xp, output):
        return xp.exp(output)


@dataclass(frozen=True)
class Gaussian(nnx.Loss):
    """The outputs are a mean and the logarithm of a deviation."""

    def check(self, y, shape):
        return y.reshape(-1, 1)

    def forward(self, xp, output, target):
        mean, log_sigma = output[:, :1], output[:, 1:]
        z = (mean - target) / xp.exp(log_sigma)
        gradient = xp.concat([z / xp.exp(log_sigma), 1 - z * z], axis=1)
        return (z * z / 2 + log_sigma)[:, 0], gradient


@dataclass(frozen=True)
class RelativeError(nnx.Loss):
    def forward(self, xp, output, target):
        return xp.abs((output - target) / target), xp.sign(output - target) / xp.abs(target)


@dataclass(frozen=True)
class SquaredError(nnx.Loss):
    def forward(self, xp, output, target):
        return (output - target) ** 2, 2 * (output - target)


@dataclass(frozen=True)
class SquaredErrorOfLogarithms(SquaredError):
    def predict(self, xp, output):
        return xp.exp(output)


@dataclass(frozen=True)
class Exp(nnx.Layer):
    def forward(self, scope, x):
        y = scope.xp.exp(x)
        return y, lambda dy: dy * y


UNSCALABLE = {
    "poisson": ([nnx.Dense(1)], Poisson()),
    "mean-and-deviation": ([nnx.Dense(2)], Gaussian()),
    "relative-error": ([nnx.Dense(1)], RelativeError()),
    "predicts-another-value": ([nnx.Dense(1)], SquaredErrorOfLogarithms()),
    "softplus": ([nnx.Dense(1), nnx.Softplus()], nnx.MeanSquaredError()),
    "relu": ([nnx.Dense(1), nnx.ReLU()], nnx.Huber()),
    "nested-sigmoid": ([[nnx.Dense(1), [nnx.Sigmoid()]]], nnx.MeanAbsoluteError()),
    "custom-exp": ([nnx.Dense(1), Exp()], nnx.MeanSquaredError()),
}


@pytest.mark.parametrize("case", UNSCALABLE)
def test_targets_are_not_standardized_where_that_would_change_the_fit(case):
    layers, loss = UNSCALABLE[case]
    with pytest.raises(nnx.InputError, match="standardize_targets"):
        model = nnx.Model(layers, loss=loss, optimizer=nnx.SGD(), standardize_targets=True)
        model.fit(COLUMN / 60, SECONDS + 10, epochs=0)


def test_a_custom_squared_error_takes_standardized_targets():
    custom = line(loss=SquaredError(), standardize_targets=True)
    built_in = line(standardize_targets=True)
    for model in (custom, built_in):
        model.fit(COLUMN, 1000 + 50 * SECONDS, epochs=20)
    np.testing.assert_allclose(custom.predict(COLUMN), 1000 + 50 * SECONDS, rtol=1e-5)
    assert_same_weights(custom, built_in, 1e-6)


def test_an_unbounded_last_activation_takes_standardized_targets():
    model = line(nnx.LeakyReLU(0.999), standardize_targets=True)
    model.fit(COLUMN, 1000 + 50 * SECONDS, epochs=20)
    np.testing.assert_allclose(model.predict(COLUMN), 1000 + 50 * SECONDS, rtol=0.01)
