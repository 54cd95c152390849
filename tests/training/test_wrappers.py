"""A custom layer or loss that only forwards to a built-in one trains exactly as that one does."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from tests.layers.custom import Forwarding, Running
from tests.training.support import assert_same_weights, blobs, classifier

ROWS = 23
"""A prime, so that the last batch is short."""


def as_child(layer):
    """Paths are those of `Sequential([layer])`. With `Forwarding`, they are the bare layer's."""
    return Running(layer, "0")


@dataclass(frozen=True)
class WrappedLoss(nnx.Loss):
    loss: nnx.Loss

    @property
    def separate_rows(self):
        return self.loss.separate_rows

    def forward(self, xp, output, target):
        return self.loss.forward(xp, output, target)

    def check(self, y, shape):
        return self.loss.check(y, shape)

    def class_count(self, shape):
        return self.loss.class_count(shape)

    def target(self, xp, output, y):
        return self.loss.target(xp, output, y)

    def counted(self, xp, output, target):
        return self.loss.counted(xp, output, target)

    def predict(self, xp, output):
        return self.loss.predict(xp, output)


@dataclass(frozen=True)
class BareCrossEntropy(nnx.Loss):
    """The least that a loss over classes must say."""

    def forward(self, xp, output, target):
        return nnx.CrossEntropy().forward(xp, output, target)

    def class_count(self, shape):
        return shape[-1]


def table(rng):
    return rng.normal(3, 2, (ROWS, 4))


def images(rng):
    return rng.normal(size=(ROWS, 4, 4, 2))


def sequences(rng):
    return rng.normal(size=(ROWS, 6, 2))


def padded_ids(rng):
    return np.where(np.arange(5) < rng.integers(1, 6, (ROWS, 1)), rng.integers(1, 7, (ROWS, 5)), 0)


def padded_sequences(rng):
    return np.where(padded_ids(rng)[..., None] > 0, rng.normal(3, 2, (ROWS, 5, 2)), 0)


SHARED = nnx.Shared("block", nnx.Dense(4))
EMBEDDING = nnx.Embedding(7, 4, padding_id=0)

# The inputs, the layers before a last Dense, and whether there is an output for each step.
STACKS = {
    "norms": (table, [nnx.Standardize(), nnx.Dense(4), nnx.BatchNorm(), nnx.LayerNorm()], False),
    "noise": (table, [nnx.GaussianNoise(0.1), nnx.Dense(4), nnx.ReLU(), nnx.Dropout(0.2)], False),
    "smooth": (table, [nnx.Dense(4), nnx.GELU(), nnx.SiLU(), nnx.Softplus(), nnx.Tanh()], False),
    "bounded": (
        table,
        [nnx.Dense(4), nnx.LeakyReLU(), nnx.Step(), nnx.Sigmoid(), nnx.Softmax()],
        False,
    ),
    "containers": (
        table,
        [
            SHARED,
            nnx.Residual([nnx.Tanh(), SHARED]),
            nnx.Parallel([nnx.Dense(2), []], "concat"),
            nnx.Sequential([nnx.Dense(3), nnx.Tanh()]),
        ],
        False,
    ),
    "augmented": (
        images,
        [nnx.RandomFlip(), nnx.RandomShift(1), nnx.Conv2D(2, 2), nnx.MaxPool2D(), nnx.Flatten()],
        False,
    ),
    "pooled": (
        images,
        [nnx.AveragePool2D(), nnx.Reshape((4, 2)), nnx.Dense(3), nnx.GlobalMaxPool()],
        False,
    ),
    "windows": (
        sequences,
        [nnx.Conv1D(3, 2), nnx.MaxPool1D(2, 1), nnx.AveragePool1D(), nnx.GRU(3)],
        False,
    ),
    "masked": (
        padded_sequences,
        [nnx.Masking(), nnx.Standardize(), nnx.Bidirectional(nnx.RNN(2, True)), nnx.BatchNorm()],
        True,
    ),
    "last": (padded_sequences, [nnx.Masking(), nnx.GRU(3, True), nnx.LastStep()], False),
    "tagger": (padded_ids, [EMBEDDING, nnx.SinusoidalPositions(), nnx.LSTM(3, True)], True),
    "attention": (padded_ids, [EMBEDDING, nnx.MultiHeadAttention(2, True), nnx.RNN(3, True)], True),
    "transformer": (
        padded_ids,
        [
            EMBEDDING,
            nnx.PositionEmbedding(5),
            nnx.TransformerBlock(2, 4, dropout=0.1),
            nnx.GlobalAveragePool(),
        ],
        False,
    ),
    "enlarged-images": (
        images,
        [nnx.ConvTranspose2D(2, 2), nnx.GroupNorm(2), nnx.Upsample2D(), nnx.GlobalMaxPool()],
        False,
    ),
    "enlarged-sequences": (
        padded_ids,
        [EMBEDDING, nnx.ConvTranspose1D(3, 3, 2), nnx.Upsample1D(), nnx.RMSNorm(), nnx.FirstStep()],
        False,
    ),
    "derived": (padded_ids, [EMBEDDING, nnx.Lambda(lambda xp, x: x * xp.sin(x))], True),
    "part": (table, [nnx.Model([SHARED, nnx.Tanh()], input_shape=4, seed=0).as_layer()], False),
}


def values(columns):
    return lambda rng, shape: rng.normal(5, 2, (*shape, *columns))


def labels(names):
    return lambda rng, shape: rng.choice(names, shape, p=[0.5, 0.3, 0.2])


def one_hot(rng, shape):
    return np.eye(3)[labels([0, 1, 2])(rng, shape)]


def probabilities(rng, shape):
    return rng.dirichlet([3, 2, 1], shape)


# The loss, the number of outputs, the targets, and for a classifier one of its labels.
TASKS = {
    "squared": (nnx.MeanSquaredError(), 2, values([2]), None),
    "absolute": (nnx.MeanAbsoluteError(), 1, values([]), None),
    "huber": (nnx.Huber(0.5), 1, values([1]), None),
    "quantiles": (nnx.Quantile((0.1, 0.9)), 2, values([]), None),
    "gaussian": (nnx.Gaussian(), 2, values([]), None),
    "poisson": (nnx.Poisson(), 1, lambda rng, shape: rng.poisson(2, shape), None),
    "function": (nnx.LossFunction(lambda xp, a, b: xp.log1p((a - b) ** 2)), 2, values([2]), None),
    "yes-or-no": (nnx.BinaryCrossEntropy(), 1, labels([0, 1, 0]), 1),
    "multilabel": (nnx.BinaryCrossEntropy(0.1), 3, one_hot, 1),
    "labels": (nnx.CrossEntropy(label_smoothing=0.1), 3, labels([0, 1, 2]), 2),
    "words": (nnx.CrossEntropy(), 3, labels(["b", "c", "a"]), "c"),
    "ignored": (nnx.CrossEntropy(ignore_index=0), 3, labels([1, 0, 2]), 2),
    "one-hot": (nnx.CrossEntropy(), 3, one_hot, 2),
    "probabilities": (nnx.CrossEntropy(), 3, probabilities, 2),
}


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_fit(rng, x, y, label):
    """The data and the other arguments of one call of `fit`."""
    weights = pick(rng, None, rng.choice([0.0, 1.0, 2.0, 5.0], ROWS, p=[0.1, 0.3, 0.3, 0.3]))
    size = pick(rng, 2, 5, 11, 32)  # with 2 and 11, the last batch is a lone row
    options = {"epochs": 3, "progress": pick(rng, None, False, True)}
    given = (x[:7], y[:7], np.arange(7.0))[: pick(rng, 2, 3)]
    if rng.random() < 0.3:
        arrays = (x, y) if weights is None else (x, y, weights)
        batches = [tuple(a[rows] for a in arrays) for rows in (slice(15), slice(15, None))]
        data = (pick(rng, batches, lambda: iter(batches)),)
        options |= pick(rng, {}, {"validation_data": given})
        class_weight = pick(rng, None, {label: 3})
    else:
        data = (x, y)
        options |= {"batch_size": size, "shuffle": pick(rng, True, False), "sample_weight": weights}
        options["sharded"] = pick(rng, None, False, True)
        split = {"validation_split": 0.26, "validation_tail": pick(rng, False, False, True)}
        options |= pick(rng, {}, split, split, {"validation_data": given})
        class_weight = pick(rng, None, {label: 3}, "balanced")
    if label is not None:
        options["class_weight"] = class_weight
    return data, options


def assert_wrappers_change_nothing(stack, task, seed, compile):
    rng = np.random.default_rng([seed, list(STACKS).index(stack), list(TASKS).index(task)])
    inputs, layers, per_step = STACKS[stack]
    loss, outputs, targets, label = TASKS[task]
    layers, x = [*layers, nnx.Dense(outputs)], inputs(rng)
    y = targets(rng, x.shape[: 2 if per_step else 1])
    data, options = random_fit(rng, x, y, label)
    watched = pick(rng, False, True)
    settings = {
        "optimizer": pick(rng, nnx.SGD(0.01, 0.9), nnx.Adam(0.01, clip_norm=1.0)),
        "penalty": pick(rng, None, nnx.L2(0.01)),
        "metrics": ["mae"] if label is None else ["accuracy"],
        "standardize_targets": label is None and pick(rng, False, True, True),
        "dtype": "float64",
        "compile": compile,
        "seed": seed,
    }
    if task == "quantiles":
        settings["metrics"] = []
    if task in ("gaussian", "poisson"):
        settings["standardize_targets"] = False

    def train(layers, loss):
        model = nnx.Model(layers, loss=loss, **settings)
        callbacks = [nnx.ReduceOnPlateau(1, monitor="loss"), nnx.EarlyStopping(1, monitor="loss")]
        model.fit(*data, callbacks=callbacks if watched else None, **options)
        return model

    wrapper = pick(rng, Forwarding, as_child)
    wrapped = [wrapper(layer) for layer in layers]
    bare = layers if wrapper is Forwarding else [[layer] for layer in layers]
    built_in = train(bare, loss)
    for custom in (train(wrapped, loss), train(bare, WrappedLoss(loss))):
        assert_same_weights(custom, built_in, 1e-9)
        assert custom.history.keys() == built_in.history.keys()
        for name, expected in built_in.history.items():
            assert custom.history[name] == pytest.approx(expected, rel=1e-9), name
        assert custom.classes == built_in.classes
        assert custom.evaluate(x, y) == pytest.approx(built_in.evaluate(x, y), rel=1e-9)
        np.testing.assert_allclose(custom(x), built_in(x), atol=1e-7)
        if label is not None:
            np.testing.assert_array_equal(custom.predict(x), built_in.predict(x))


def test_every_built_in_layer_and_loss_is_tried():
    public = [getattr(nnx, name) for name in nnx.__all__]
    classes = [x for x in public if inspect.isclass(x) and x not in (nnx.Layer, nnx.Loss)]
    tried = {type(layer) for _, layers, _ in STACKS.values() for layer in layers}
    tried |= {type(loss) for loss, *_ in TASKS.values()}
    assert {x for x in classes if issubclass(x, nnx.Layer | nnx.Loss)} - tried == set()


@pytest.mark.parametrize("seed", range(66))
def test_wrappers_change_nothing_under_random_options(seed):
    # The two counts have no common factor, so no pair comes twice.
    stack, task = list(STACKS)[seed % len(STACKS)], list(TASKS)[seed % len(TASKS)]
    assert_wrappers_change_nothing(stack, task, seed, compile=False)


@pytest.mark.parametrize(("stack", "task"), [("norms", "squared"), ("noise", "one-hot")])
def test_wrappers_change_nothing_in_compiled_code(stack, task):
    assert_wrappers_change_nothing(stack, task, seed=0, compile=True)


@pytest.mark.parametrize(
    "options",
    [{"class_weight": "balanced"}, {"class_weight": {2: 5}}, {"validation_split": 0.25}],
    ids=["balanced", "dict", "stratified"],
)
def test_a_loss_that_only_counts_its_classes_trains_on_one_hot_rows(options):
    x, y = blobs()
    custom, built_in = classifier(loss=BareCrossEntropy(), compile=False), classifier(compile=False)
    history = custom.fit(x, np.eye(3)[y], epochs=2, **options)
    assert history["loss"] == pytest.approx(built_in.fit(x, y, epochs=2, **options)["loss"], 1e-5)
    assert_same_weights(custom, built_in, 1e-5)


@pytest.mark.parametrize("wrapper", [Forwarding, as_child])
def test_a_wrapped_softmax_before_cross_entropy_is_refused(wrapper):
    with pytest.raises(nnx.InputError, match="logits"):
        layers = [nnx.Dense(3), wrapper(nnx.Softmax())]
        nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=nnx.SGD()).fit(*blobs(), epochs=0)
