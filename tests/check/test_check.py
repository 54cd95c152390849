"""Each check passes healthy models, and catches the faults that are planted for it."""

import copy
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import nnx
from nnx import check
from nnx.kernels import random
from nnx.layers.dropout import random_key
from tests.checkpoint.example import assert_same_state
from tests.contract.harness import all_cases

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 6))
LABELS = np.argmax(X[:, :3], axis=1)
VALUES = X[:, 0] * X[:, 1]
IDS = rng.integers(1, 9, (40, 6)) * (np.arange(6) < rng.integers(3, 7, (40, 1)))


def classifier(*middle, optimizer=None, **options):
    layers = [nnx.Dense(16), *(middle or [nnx.ReLU()]), nnx.Dense(3)]
    options = {"loss": nnx.CrossEntropy(), "seed": 0, "compile": False} | options
    return nnx.Model(layers, optimizer=optimizer or nnx.Adam(), **options)


def model_of(layers, loss, **options):
    return nnx.Model(layers, loss=loss, optimizer=nnx.Adam(), seed=0, compile=False, **options)


@dataclass(frozen=True)
class Custom(nnx.Layer):
    """Runs `function(scope, x)`, which returns `y` or `(y, backward)`."""

    function: object

    def forward(self, scope, x):
        result = self.function(scope, x)
        return result if isinstance(result, tuple) else (result, lambda dy: dy)


def dropping(scale):
    def function(scope, x):
        keep = random.bernoulli(np, random_key(scope), x.shape, 0.5) if scope.training else 1
        factor = np.asarray(keep * (scale if scope.training else 1), x.dtype)
        return x * factor, lambda dy: dy * factor

    return Custom(function)


HEALTHY = {
    "regularised": (
        classifier(
            nnx.BatchNorm(),
            nnx.ReLU(),
            nnx.Dropout(0.5),
            dropping(2),
            loss=nnx.CrossEntropy(label_smoothing=0.3),
            penalty=nnx.L2(0.01),
        ),
        pd.DataFrame(X),
        np.array(["a", "b", "c"])[LABELS],
    ),
    "raw units": (
        model_of(
            [nnx.Standardize(), nnx.Dense(16), nnx.Tanh(), nnx.Dense(2)],
            nnx.Quantile((0.1, 0.9)),
            standardize_targets=True,
        ),
        X * 1000 + 5000,
        VALUES * 1e5,
    ),
    "linear, with a rare class": (
        model_of([nnx.Dense(1)], nnx.BinaryCrossEntropy()),
        X[:, :2],
        X[:, 0] > 1.8,
    ),
    "xor": (
        model_of([nnx.Dense(8), nnx.ReLU(), nnx.Dense(1)], nnx.BinaryCrossEntropy()),
        [[0, 0], [0, 1], [1, 0], [1, 1]],
        [0, 1, 1, 0],
    ),
    "images": (
        model_of(
            [
                nnx.RandomShift(1),
                nnx.Conv2D(4, 3),
                nnx.ReLU(),
                nnx.MaxPool2D(2),
                nnx.Flatten(),
                nnx.Dense(3),
            ],
            nnx.CrossEntropy(),
        ),
        rng.random((100, 6, 6, 1)),
        LABELS,
    ),
    "padded text": (
        model_of(
            [
                nnx.Embedding(9, 8, padding_id=0),
                nnx.TransformerBlock(2, 16, dropout=0.1),
                nnx.LSTM(8),
                nnx.Dense(3),
            ],
            nnx.CrossEntropy(),
        ),
        IDS,
        LABELS[:40],
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_model_passes_before_and_after_training_and_is_left_untouched(name):
    model, x, y = HEALTHY[name]
    for _ in range(2):
        before = copy.deepcopy(model)
        report = check.diagnose(model, x, y)
        assert report.passed, report
        assert_same_state(model, before)
        model.fit(x, y, epochs=10)
    names = ["shapes", "overfit", "gradients", "update", "modes", "units"]
    assert [line.split()[1] for line in str(report).splitlines() if line[:2] == "ok"] == names


def test_a_compiled_model_passes():
    assert check.diagnose(classifier(compile=True), X, LABELS)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_no_built_in_layer_raises_a_false_alarm(case):
    model, x = nnx.Model([case.layer], seed=0), case.arrays("float32")[0]
    assert check.shapes(model, x)
    assert check.modes(model, x)
    assert check.gradients(model, x).passed == case.differentiable


def assert_fails(finding, text, *layers):
    assert not finding.passed and text in finding.message, finding
    assert finding.layers == layers
    assert str(finding).startswith("FAIL")


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (nnx.Conv2D(2, 3), "expected (rows, height, width, channels), got shape (11, 16)"),
        (Custom(lambda scope, x: x.T), "turned float32 (11, 16) into float32 (16, 11)"),
        (Custom(lambda scope, x: x * np.float64(2)), "into float64"),
        (Custom(lambda scope, x: (x, lambda dy: dy[:1])), "its gradient is float32 (1, 16)"),
        (Custom(lambda scope, x: x @ x), "raised in layers.1 (Custom)"),
    ],
)
def test_shapes_names_the_layer_and_shows_those_before_it(layer, text):
    report = check.diagnose(classifier(layer), X, LABELS)
    assert_fails(report["shapes"], text, "1")
    assert "(11, 6) -> (11, 16)" in str(report) and not report.passed


def test_shapes_reports_data_that_does_not_suit_the_model():
    assert_fails(check.shapes(classifier(), X, np.arange(len(X)) % 4), "labels from 0 to 2")
    assert_fails(check.shapes(classifier(), X * np.nan, LABELS), "NaN")
    assert_fails(check.shapes(classifier(input_shape=5), X), "(5, 16)", "0")


@pytest.mark.parametrize(
    "layers",
    [
        [nnx.Dense(16), nnx.ReLU(), nnx.Dense(1), nnx.Sigmoid()],
        [nnx.Dense(16), nnx.Dense(16, init="zeros"), nnx.ReLU(), nnx.Dense(1)],
        [nnx.Dense(16), Custom(lambda scope, x: x * 0), nnx.Dense(1)],
    ],
    ids=["output out of reach", "dead from the start", "input lost"],
)
def test_overfit_catches(layers):
    finding = check.overfit(model_of(layers, nnx.MeanSquaredError()), X, VALUES - 3, steps=100)
    assert_fails(finding, "are not learned")


def scaling(spoil):
    def function(scope, x):
        w = scope.param("w", x.shape[-1:], lambda rng, shape: np.ones(shape))

        def backward(dy):
            if spoil != "forgotten":
                scope.add_grad("w", np.sum(dy * x, axis=0) * (1.001 if spoil == "slight" else 1))
            return dy if spoil == "right only at first" else dy * w

        return x * w, backward

    return Custom(function)


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (Custom(lambda scope, x: np.tanh(x)), "the input is off"),
        (scaling("right only at first"), "the input is off"),
        (scaling("forgotten"), "'2.1.w' is off by 100.00%"),
        (scaling("slight"), "'2.1.w' is off by 0."),
    ],
)
def test_gradients_names_the_innermost_faulty_layer(layer, text):
    model = classifier(scaling(None), nnx.Residual([nnx.ReLU(), layer]))
    assert_fails(check.gradients(model, X, LABELS), text, "2.1")


def test_gradients_names_a_faulty_loss():
    @dataclass(frozen=True)
    class Halved(nnx.Loss):
        def forward(self, xp, output, target):
            return (output - target) ** 2, output - target

    finding = check.gradients(model_of([nnx.Dense(1)], Halved()), X, VALUES)
    assert_fails(finding, "the loss (Halved)")


@dataclass(frozen=True)
class Ascent(nnx.SGD):
    def update(self, xp, grads, state, params):
        return super().update(xp, {path: -grad for path, grad in grads.items()}, state, params)


@pytest.mark.parametrize(
    ("optimizer", "text"),
    [
        (nnx.SGD(100.0), "the learning rate is 100, and"),
        (nnx.Adam(10.0), "the learning rate is 10, and"),
        (nnx.SGD(0.0), "the learning rate is 0, and"),
        (Ascent(0.1), "no rate lowers it"),
    ],
)
def test_update_catches(optimizer, text):
    assert_fails(check.update(classifier(optimizer=optimizer), X, LABELS), text)


@pytest.mark.parametrize(
    ("layer", "text"),
    [
        (Custom(lambda scope, x: x + rng.normal(size=x.shape).astype(x.dtype)), "is random"),
        (Custom(lambda scope, x: x - x.mean(axis=0)), "depends on the rest of its batch"),
        (dropping(1), "on average 0.50 times"),
    ],
)
def test_modes_catches(layer, text):
    assert_fails(check.modes(classifier([layer]), X), text, "1.0")


def test_modes_catches_running_statistics_that_lag():
    model = classifier(nnx.BatchNorm(momentum=0.001))
    model.fit(X + 3, LABELS)
    assert_fails(check.modes(model, X + 3), "running statistics do not fit", "1")


@pytest.mark.parametrize(
    ("middle", "x", "text"),
    [
        ([nnx.ReLU(), Custom(lambda scope, x: np.log(x))], X, "infinity first appears in the out"),
        (
            [nnx.ReLU(), Custom(lambda scope, x: (np.sqrt(x), lambda dy: dy / np.sqrt(4 * x)))],
            X,
            "first appears in the gradient of the input",
        ),
        ([Custom(lambda scope, x: x - 10), nnx.ReLU()], X, "100% of the units are off"),
        ([[], nnx.Tanh()], X * 255, "of the values are saturated"),
        ([[], nnx.Sigmoid()], X * 255, "of the values are saturated"),
    ],
)
def test_units_catches(middle, x, text):
    assert_fails(check.units(classifier(*middle), x, LABELS), text, "2")


def test_units_remarks_on_raw_inputs():
    assert "Standardize" in check.units(classifier(), X * 255).message
    assert "Standardize" not in check.units(classifier(), X).message


def test_a_check_says_what_the_model_lacks():
    assert_fails(check.update(nnx.Model([nnx.Dense(3)]), X, LABELS), "needs the model's loss")


@dataclass(frozen=True)
class IdAndAmounts(nnx.Layer):
    """Looks up the first column, and doubles the others. Its gradient has `factor` for 2."""

    factor: float = 2.0

    def forward(self, scope, x):
        xp = scope.xp
        vectors, look_back = scope.run("ids", nnx.Embedding(4, 3), x[:, 0])

        def backward(dy):
            look_back(dy[:, :3])
            return xp.concat([xp.zeros_like(x[:, :1]), self.factor * dy[:, 3:]], axis=1)

        return xp.concat([vectors, 2 * x[:, 1:]], axis=1), backward


@pytest.mark.parametrize("wrap", [lambda layer: layer, lambda layer: [layer, nnx.Tanh()]])
def test_gradients_moves_amounts_but_not_the_ids_beside_them(wrap):
    x = np.column_stack([np.arange(len(X)) % 4, X])

    def finding(factor):
        layers = [wrap(IdAndAmounts(factor)), nnx.Dense(3)]
        return check.gradients(nnx.Model(layers, loss=nnx.CrossEntropy()), x, LABELS)

    assert finding(2.0).passed
    assert "the input is off by" in str(finding(1.0))
