"""Padding changes no output, loss or gradient, or else the stack of layers is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.errors import InputError
from tests.contract.harness import KEY, Case, assert_close, run_layer
from tests.contract.targets import on_every_target_but_jax
from tests.layers.custom import (
    WRAPPERS,
    Apply,
    Columns,
    Decoding,
    PReLU,
    SometimesResidual,
    draw,
    structure_of,
)

WIDTH = 2
PAD = -7.0


@dataclass(frozen=True)
class MaskedMean(nnx.Layer):
    """A layer that reads the mask and uses it up."""

    def forward(self, scope, x):
        xp, mask = scope.xp, scope.mask(x)
        real = xp.ones_like(x[..., :1]) if mask is None else xp.astype(mask[..., None], x.dtype)
        shares = real / xp.clip(xp.sum(real, axis=1, keepdims=True), min=1.0)
        y = xp.sum(x * shares, axis=1)
        return scope.with_mask(y, None), lambda dy: dy[:, None, :] * shares


@dataclass(frozen=True)
class TimeDistributed(nnx.Layer):
    layer: nnx.Layer

    def forward(self, scope, x):
        xp = scope.xp
        y, backward = scope.run("step", self.layer, xp.reshape(x, (-1, x.shape[-1])))
        return (
            xp.reshape(y, (*x.shape[:-1], -1)),
            lambda dy: xp.reshape(backward(xp.reshape(dy, y.shape)), x.shape),
        )


@dataclass(frozen=True)
class Excite(nnx.Layer):
    """Scales each step by the mean of them all."""

    def forward(self, scope, x):
        mean, backward = scope.run("pool", nnx.GlobalAveragePool(), x)
        gate = mean[:, None, :]
        return x * gate, lambda dy: dy * gate + backward(scope.xp.sum(dy * x, axis=1))


@dataclass(frozen=True)
class Doubled(nnx.Layer):
    """Computes on its way in and out of another layer."""

    layer: nnx.Layer

    def forward(self, scope, x):
        y, backward = scope.run("inner", self.layer, 2 * x)
        return 2 * y, lambda dy: 2 * backward(2 * dy)


@dataclass(frozen=True)
class IdsAndFeatures(nnx.Layer):
    """Embeds the first column, and adds a projection of the others."""

    def forward(self, scope, x):
        embedding = nnx.Embedding(5, WIDTH, padding_id=0)
        embedded, ids_backward = scope.run("ids", embedding, x[..., 0])
        projected, features_backward = scope.run("features", nnx.Dense(WIDTH), x[..., 1:])

        def backward(dy):
            ids_backward(dy)
            features_backward(dy)

        return embedded + projected, backward


def delayed(xp, x):
    return xp.concat([xp.zeros_like(x[:, :1, :]), x[:, :-1, :]], axis=1)


LEAKS = [
    Apply(lambda xp, x: x - xp.mean(x, axis=1, keepdims=True)),
    Apply(lambda xp, x: xp.flip(x, axis=1)),
    Apply(lambda xp, x: x / x.shape[1]),
    Apply(lambda xp, x: x + xp.arange(x.shape[1], dtype=x.dtype)[:, None]),
    Apply(lambda xp, x: xp.concat([xp.zeros_like(x[:, :1, :]), x[:, 1:, :]], axis=1)),
    Apply(lambda xp, x: delayed(xp, x + 1)),
    TimeDistributed(nnx.BatchNorm()),
    nnx.Sequential([nnx.Flatten(), nnx.Reshape((-1, WIDTH))]),
    nnx.Sequential([nnx.Reshape((-1, 1)), nnx.RNN(1, True), nnx.Reshape((-1, WIDTH))]),
    nnx.Sequential(
        [nnx.Reshape((-1, WIDTH, 1)), nnx.Conv2D(1, 3, 1, "same"), nnx.Reshape((-1, 2))]
    ),
]


class Stacks:
    """Draws layers for (rows, time, WIDTH). With `gaps`, none has windows over several steps."""

    def __init__(self, seed, gaps):
        self.rng, self.gaps = np.random.default_rng(seed), gaps
        self.has_leak = False

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def wrapped(self, layer):
        return self.one_of(*WRAPPERS, Doubled)(layer) if self.rng.random() < 0.3 else layer

    def window(self, keeps_steps):
        size, dilation = self.one_of(1, 2, 3), self.one_of(1, 1, 2)
        stride = 1 if keeps_steps else self.one_of(1, 2, 3)
        others = () if keeps_steps else ("valid", ((size - 1, size // 2),))
        conv = self.one_of("same", "causal", *others)
        if self.rng.random() < 0.25:
            padding = self.one_of("same", *others)
            return self.one_of(
                nnx.ConvTranspose1D(WIDTH, size, stride, padding, dilation=dilation),
                nnx.Upsample1D(stride, self.one_of("nearest", "linear")),
            )
        return self.one_of(
            nnx.Conv1D(WIDTH, size, stride, conv, dilation=dilation),
            self.one_of(nnx.MaxPool1D, nnx.AveragePool1D)(
                size, stride, self.one_of("same", *others)
            ),
        )

    def container(self, depth):
        first, second = (nnx.Sequential(self.layers(depth + 1, True)) for _ in range(2))
        return self.one_of(
            nnx.Residual(first),
            nnx.Parallel([first, second], self.one_of("add", "multiply")),
            nnx.Sequential([nnx.Parallel([first, [], second], "concat"), nnx.Dense(WIDTH)]),
            nnx.Shared(f"shared{self.rng.integers(10**9)}", first),
            SometimesResidual(first),
        )

    def layer(self, depth, keeps_steps):
        chance = self.rng.random()
        if chance < 0.03:
            self.has_leak = True
            return self.one_of(*LEAKS)
        if chance < 0.25 and depth < 2:
            return self.container(depth)
        if chance < 0.55 and not self.gaps:
            return self.window(keeps_steps)
        recurrent, either = self.one_of(nnx.RNN, nnx.GRU, nnx.LSTM), self.one_of(False, True)
        return self.one_of(
            *(nnx.Dense(WIDTH), nnx.Tanh(), nnx.Softmax(), nnx.LayerNorm(eps=0.1), PReLU()),
            *(nnx.BatchNorm(eps=0.1), nnx.Standardize(), nnx.Masking(), Excite()),
            *(nnx.PositionEmbedding(999), nnx.SinusoidalPositions()),
            *(nnx.MultiHeadAttention(2, either), TimeDistributed(nnx.Dense(WIDTH))),
            *(nnx.RMSNorm(eps=0.1), nnx.GroupNorm(self.one_of(1, 2), eps=0.1)),
            nnx.Sequential([nnx.MultiHeadAttention(1, either, rotary=True), nnx.Tanh()]),
            nnx.TransformerBlock(2, 3, either, key_heads=1),
            Decoding(
                nnx.MultiHeadAttention(2),
                nnx.Dense(3) if self.gaps else nnx.Conv1D(3, 2, 2, "same"),
            ),
            Decoding(recurrent(WIDTH, True, reverse=either), nnx.LastStep()),
            *(recurrent(WIDTH, True, reverse=either), nnx.Bidirectional(recurrent(1, True))),
            nnx.Sequential([nnx.Reshape((-1, 2, 1)), nnx.BatchNorm(), nnx.Reshape((-1, 2))]),
        )

    def layers(self, depth=0, keeps_steps=False):
        count = self.one_of(1, 2) if depth else self.one_of(1, 2, 3)
        return [self.wrapped(self.layer(depth, keeps_steps)) for _ in range(count)]

    def stack(self):
        """It takes rows of (id, feature), in which the id PAD or 0 marks the padding."""
        ids = [Columns(0), nnx.Embedding(5, WIDTH, padding_id=0)]
        first = self.one_of(
            nnx.Masking(PAD), nnx.Parallel([ids, [Columns(slice(1, 2)), nnx.Dense(2)]])
        )
        last = self.one_of(
            *(nnx.Dense(1), nnx.GlobalAveragePool(), nnx.GlobalMaxPool(), MaskedMean()),
            *(
                nnx.Bidirectional(nnx.GRU(1)),
                nnx.TransformerBlock(1, 2),
                nnx.FirstStep(),
                nnx.LastStep(),
            ),
        )
        first = IdsAndFeatures() if self.rng.random() < 0.2 else first
        return isinstance(first, nnx.Masking), [first, *self.layers(), self.wrapped(last)]

    def padded(self, rows, extra, by_value):
        length = max(map(len, rows)) + extra
        x = np.full((len(rows), length, 2), PAD)
        if not by_value:
            x[..., 0], x[..., 1] = 0, 100 * self.rng.normal(size=x.shape[:2])
        real = np.zeros(x.shape[:2], bool)
        for places, row in zip(real, rows, strict=True):
            start = self.rng.integers(length - len(row) + 1)
            scattered = self.rng.permutation(length)[: len(row)]
            places[scattered if self.gaps else slice(start, start + len(row))] = True
        x[real] = np.concatenate(rows)
        return x


def results(layers, variables, x):
    """The real outputs, the new state, and the gradients of half the outputs' sum of squares."""
    structure = structure_of(layers, *x.shape[1:], dtype="float64")
    y, mask, backward, shared = structure.forward(np, *variables, x, training=True, key=KEY)
    assert structure.masked == (mask is not None)
    if structure.masked:
        np.testing.assert_array_equal(structure.output_mask(x), mask)
    real = np.ones(len(y), bool) if mask is None else mask
    dy = np.zeros_like(y)
    dy[real] = y[real]
    backward(dy)
    return {"y": y[real], **shared.grads, **shared.new_state}


@pytest.mark.parametrize("seeds", np.arange(300).reshape(10, -1).tolist(), ids=lambda s: s[0])
def test_padding_changes_nothing_in_a_random_stack_or_it_is_refused(seeds):
    compared = 0
    for seed in seeds:
        stacks = Stacks(seed, gaps=seed % 3 == 0)
        by_value, layers = stacks.stack()
        # In half of the stacks the rows are of one length, and the first batch has no padding.
        lengths = [13, 13, 13] if seed % 2 else [13, *stacks.rng.integers(1, 13, 2)]
        rows = [np.c_[stacks.rng.integers(1, 5, n), stacks.rng.normal(size=n)] for n in lengths]
        tight, loose = (stacks.padded(rows, n, by_value) for n in (0, stacks.one_of(1, 2, 5)))
        try:
            structure = structure_of(layers, *tight.shape[1:], dtype="float64")
        except InputError as error:
            assert "does not fit" in str(error), seed
            continue
        if structure.faults:
            assert stacks.has_leak, (seed, structure.faults)
            continue
        variables = draw(structure, noise=0.3)
        expected, got = (results(layers, variables, x) for x in (tight, loose))
        for name in expected:
            np.testing.assert_allclose(got[name], expected[name], 1e-7, 1e-8, err_msg=f"{seed}")
        compared += 1
    assert compared >= 20


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("padding", ["valid", "same", ((1, 2),)])
@pytest.mark.parametrize(
    "make",
    [
        lambda *options: nnx.Conv1D(2, 3, *options, dilation=2),
        lambda *options: nnx.Conv1D(2, 4, *options),
        lambda *options: nnx.ConvTranspose1D(2, 3, *options, output_padding=1),
        lambda *options: nnx.ConvTranspose1D(2, 2, *options, dilation=2),
        lambda stride, padding: nnx.Upsample1D(stride, "linear"),
        lambda *options: nnx.MaxPool1D(3, *options),
        lambda *options: nnx.AveragePool1D(4, *options),
    ],
)
def test_windows_on_a_padded_row_equal_those_on_the_bare_row(make, padding, stride):
    layer = make(stride, padding)
    bare, masked = (
        structure_of([first, layer], 11, 2, dtype="float64") for first in ([], nnx.Masking())
    )
    variables, rng = draw(bare, noise=0.3), np.random.default_rng(0)
    for length, start in [(5, 0), (6, 0), (7, 4), (5, 5), (9, 1), (6, 2), (11, 0)]:
        x = np.zeros((1, 11, 2))
        row = x[:, start : start + length] = rng.normal(size=(1, length, 2))
        expected, got = bare.forward(np, *variables, row), masked.forward(np, *variables, x)
        assert_close(got.y[got.mask], expected.y[0], "float64")
        dx = got.backward(got.y * got.mask[..., None])
        assert_close(dx[:, start : start + length], expected.backward(expected.y), "float64")
        assert not np.delete(dx, range(start, start + length), axis=1).any()


@on_every_target_but_jax
def test_the_usual_text_cnn_runs_on_every_backend(target):
    layers = [nnx.Conv1D(3, 2), nnx.MaxPool1D(2), nnx.Conv1D(3, 2, 2, "same"), nnx.GlobalMaxPool()]
    bare, padded = (nnx.Sequential([nnx.Embedding(6, 4, padding_id=i), *layers]) for i in (None, 0))
    ids, *rest = Case("", bare, np.array([[1, 5, 2, 3, 4, 4, 1], [2, 2, 3, 5, 1, 4, 3]])).arrays(
        "float32"
    )
    x = np.stack([np.pad(ids[0], (3, 0)), np.pad(ids[1], (0, 3))])
    expected, got = run_layer(bare, ids, *rest), run_layer(padded, x, *rest, target=target)
    for name in expected:
        assert_close(got[name], expected[name], "float32", name)


def test_rows_stay_where_they_are_under_windows_that_are_only_flattened():
    layers = [nnx.Conv1D(2, 3, 2, "same"), nnx.ReLU(), nnx.Flatten(), nnx.Dense(2)]
    bare, masked = (structure_of([first, *layers], 6, 1) for first in ([], nnx.Masking()))
    x, variables = np.float32([[0, 1, 2, 3, 4, 5], [1, 2, 3, 0, 0, 0]])[..., None], draw(bare, 0.3)
    assert_close(masked.forward(np, *variables, x).y, bare.forward(np, *variables, x).y, "float32")


def test_padding_between_real_steps_keeps_its_place_under_a_window():
    x = np.array([[0, -1, 0, 0, 0, -5, -2, 0]], float)[..., None]

    def real_outputs(layer):
        structure = structure_of([nnx.Masking(), layer], 8, 1)
        y, mask, *_ = structure.forward(np, *draw(structure), x)
        return y[mask].ravel().tolist()

    assert real_outputs(nnx.Conv1D(1, 2, 2, init="ones")) == [-1, 0, -7]
    assert real_outputs(nnx.MaxPool1D(2)) == [-1, -2]
    assert real_outputs(nnx.AveragePool1D(2)) == [-1, -3.5]


@dataclass(frozen=True)
class Both(nnx.Layer):
    """A `Parallel` of one's own, which hands each branch a value that it has computed."""

    branches: tuple

    def forward(self, scope, x):
        runs = [scope.run(i, nnx.Sequential(b), x * 1.0) for i, b in enumerate(self.branches)]
        return scope.xp.concat([y for y, _ in runs], axis=-1), lambda dy: None


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("join", [lambda branches: nnx.Parallel(branches, "concat"), Both])
def test_a_mask_does_not_leak_into_another_branch(join, order, compile):
    branches = ([nnx.Masking(), nnx.GlobalAveragePool()], [nnx.GlobalAveragePool()])
    model = nnx.Model([join(branches[::order])], compile=compile)
    assert model(np.array([2.0, 0, 0, 0]).reshape(1, 4, 1)).tolist() == [[2, 0.5][::order]]


@pytest.mark.parametrize("wrap", [lambda layer: layer, *WRAPPERS, Doubled])
@pytest.mark.parametrize("summary", [nnx.LSTM(8), [nnx.Dense(1), nnx.Flatten()], MaskedMean()])
def test_the_mask_ends_with_its_time_axis(summary, wrap):
    forecast = wrap(nnx.Sequential([summary, nnx.Dense(6), nnx.Reshape((6, 1))]))
    model = nnx.Model([nnx.Masking(), forecast], loss=nnx.MeanSquaredError(), compile=False)
    x, y = np.ones((2, 6, 6)), np.zeros((2, 6, 1))
    x[:, 3:], y[:, 3:] = 0, 10
    assert model.evaluate(x, y)["loss"] == pytest.approx(np.mean((model(x) - y) ** 2), rel=1e-5)


@pytest.mark.parametrize("wrap", [lambda layer: layer, *WRAPPERS])
@pytest.mark.parametrize(
    "layer",
    [nnx.Dense(2), nnx.LayerNorm(), nnx.Standardize(), nnx.GaussianNoise(0.1), nnx.Sigmoid()],
)
def test_a_masking_after_a_change_of_the_values_is_refused(layer, wrap):
    with pytest.raises(InputError, match=r"layers\.1.*put the Masking first"):
        nnx.Model([wrap(layer), wrap(nnx.Masking()), nnx.GRU(2)], input_shape=(5, 2))


@pytest.mark.parametrize(
    "layers",
    [
        [nnx.Reshape((-1, 1)), Columns(slice(0, 1)), nnx.Masking(), nnx.GRU(2)],
        [nnx.Masking(), nnx.Dense(2), nnx.Flatten(), nnx.BatchNorm(), PReLU(), nnx.Dense(2)],
        [nnx.Masking(), nnx.Dense(1), nnx.Flatten(), nnx.LayerNorm(), nnx.Dense(2)],
        [nnx.Masking(), Columns(0), nnx.Embedding(3, 2), nnx.Dropout(0.5), nnx.GRU(2)],
        [nnx.Masking(), Apply(lambda xp, x: x - delayed(xp, x)), nnx.GRU(2)],
    ],
)
def test_stacks_that_padding_cannot_mislead_are_accepted(layers):
    assert structure_of(layers, 5, 2).faults == ()


@pytest.mark.parametrize(
    "layer",
    [
        *LEAKS,
        nnx.Flatten(),
        Apply(lambda xp, x: x[:, -1, :]),
        Apply(lambda xp, x: xp.mean(x, axis=1)),
        Apply(lambda xp, x: x.mT),
    ],
)
@pytest.mark.parametrize("length", [WIDTH, 5])
def test_a_layer_that_would_count_padding_is_refused_with_a_remedy(layer, length):
    with pytest.raises(InputError, match=r"layers\.1.*(scope\.with_mask|hides the padded steps)"):
        nnx.Model([nnx.Masking(), layer], input_shape=(length, WIDTH))


def test_a_model_that_is_built_on_one_step_is_checked_for_more():
    assert "scope.with_mask" in structure_of([nnx.Masking(), LEAKS[0]], 1, WIDTH).faults[0]


def test_a_mask_of_the_wrong_shape_is_refused():
    class Wrong(nnx.Layer):
        def forward(self, scope, x):
            return scope.with_mask(x[:, 1:, :], scope.mask(x)), lambda dy: None

    with pytest.raises(InputError, match=r"with_mask: expected booleans \(rows, time\)"):
        nnx.Model([nnx.Masking(), Wrong()], input_shape=(5, 2))
