"""Layers and losses with a forward pass alone, in models."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.compiler import namespace as tracing
from nnx.compiler.evaluate import evaluate
from nnx.compiler.graph import Graph
from nnx.kernels import random
from nnx.layers.base import Pass, Scope
from nnx.layers.initializers import Normal
from tests.contract.cases_derived import Force, Noisy
from tests.contract.harness import KEY, run_layer
from tests.contract.test_layers import ForwardAlone

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 12, 4))
IDS = np.array([[1, 4, 2, 0, 0], [3, 3, 0, 0, 0], [2, 1, 4, 1, 3], [4, 0, 0, 0, 0]])

compiled_or_not = pytest.mark.parametrize("compile", [True, False])


def make(layers, loss=None, **options):
    options = {"optimizer": nnx.SGD(0.1), "dtype": "float64", "seed": 0} | options
    return nnx.Model(layers, loss=loss or nnx.MeanSquaredError(), **options)


def assert_same_training(first, second, x, y, **options):
    for model in (first, second):
        model.fit(x, y, epochs=2, batch_size=len(x) - 1, **options)
    weights, expected = first.get_weights(), second.get_weights()
    assert weights.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(weights[path], expected[path], rtol=1e-9, atol=1e-12)


@dataclass(frozen=True)
class Chain(nnx.Layer):
    """`Sequential`, with the same paths, but no backward pass."""

    layers: tuple

    def forward(self, scope, x):
        for index, layer in enumerate(self.layers):
            x = scope.call(index, layer, x)
        return x


BLOCK = nnx.Shared("block", [nnx.Dense(4), nnx.Dropout(0.3)])
PADDED = nnx.Embedding(5, 4, padding_id=0)
STACKS = {
    "shared": ([nnx.Dense(4), BLOCK, nnx.Tanh(), BLOCK, nnx.Dense(4, tied_to="0.0.weight")], X, Y),
    "state": ([nnx.Standardize(), nnx.Dense(4), nnx.GaussianNoise(0.1), nnx.LayerNorm()], X + 9, Y),
    "no true gradient": ([nnx.Dense(4), nnx.Step()], X, Y),
    "padded": (
        [PADDED, nnx.Conv1D(4, 2, stride=2, padding="same"), nnx.BatchNorm(), nnx.LSTM(4)],
        IDS,
        Y[:4],
    ),
    "padded output": (
        [PADDED, nnx.TransformerBlock(2, 4, causal=True)],
        IDS,
        RNG.normal(size=(4, 5, 4)),
    ),
}


@compiled_or_not
@pytest.mark.parametrize("name", STACKS)
def test_written_layers_train_the_same_inside_a_derived_one(name, compile):
    layers, x, y = STACKS[name]
    derived = make([Chain(tuple(layers))], compile=compile)
    assert_same_training(derived, make([layers], compile=False), x, y)


@compiled_or_not
def test_the_two_kinds_nest_either_way(compile):
    def nested(tanh, chain):
        inner = nnx.Residual([nnx.Dense(4), tanh, chain((nnx.Dense(4), tanh))])
        return [chain((nnx.Dense(4), inner))]

    derived = make(nested(nnx.Lambda(lambda xp, x: xp.tanh(x)), Chain), compile=compile)
    written = make(nested(nnx.Tanh(), nnx.Sequential), compile=False)
    assert_same_training(derived, written, X, Y, sample_weight=np.arange(12.0))
    np.testing.assert_allclose(derived.jacobian(X), written.jacobian(X))


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nnx.MultiHeadAttention(2), [(2, 3, 4), (2, 5, 3)]),
        (nnx.LSTM(3), [(2, 5, 4), (2, 3), (2, 3)]),
    ],
    ids=["context", "first state"],
)
def test_further_arrays_get_the_written_gradients(layer, shapes):
    def gradients(layer):
        rng = np.random.default_rng(0)
        shared = Pass(np, np.float64, "cpu", {}, {}, create=lambda _, v: rng.normal(size=v.shape))
        scope, (x, *more) = Scope(shared), (rng.normal(size=shape) for shape in shapes)
        y, backward = scope.run(0, layer, x, *more)
        return [*backward(rng.normal(size=y.shape)), *map(shared.grads.get, shared.params)]

    for derived, written in zip(gradients(ForwardAlone(layer)), gradients(layer), strict=True):
        np.testing.assert_allclose(derived, written, atol=1e-11)


def test_a_dense_network_compiles_to_the_kernels_of_the_built_in_layers():
    layers = [nnx.Dense(8), nnx.Tanh(), nnx.Dense(4)]
    derived, written = (make(each, input_shape=4) for each in (map(ForwardAlone, layers), layers))
    assert derived.explain() == written.explain()


@pytest.mark.parametrize("layer", [Noisy(), Force()], ids=["noise", "derivatives"])
def test_eager_and_compiled_models_train_alike_and_pass_the_checks(layer):
    layers = [nnx.Dense(4), layer, nnx.Dense(4)]
    model = make(layers)
    assert_same_training(model, make(layers, compile=False), X, Y)
    for check in (nnx.check.shapes, nnx.check.gradients, nnx.check.units, nnx.check.modes):
        finding = check(model, X, Y)
        assert finding.passed, finding


def test_large_ids_reach_an_embedding_inside_a_derived_layer_unrounded():
    @dataclass(frozen=True)
    class Hashed(nnx.Layer):
        def forward(self, scope, x):
            ids = scope.xp.astype(scope.exact(x), scope.xp.int64) % 2
            return scope.call("table", nnx.Embedding(2, 1), ids)[:, 0]

    for compile in (True, False):
        model = make([Hashed()], dtype="float32", compile=compile)
        _, grads = model.gradients(np.full((2, 1), 2**24 + 1), np.full((2, 1), 100.0))
        assert (grads["0.table.weight"][:, 0] != 0).tolist() == [False, True]


@dataclass(frozen=True)
class Gated(nnx.Layer):
    way: str

    def forward(self, scope, x):
        gate = scope.call(1, nnx.Dense(4), x)
        if self.way == "argument":
            return scope.call("times", nnx.Lambda(lambda xp, x, gate: x * gate), x, gate)
        times = nnx.Lambda(lambda xp, x: x * gate)
        return scope.call("times", times if self.way == "closure" else nnx.Sequential([times]), x)


@compiled_or_not
def test_an_array_in_a_closure_gets_its_gradient_or_is_refused(compile):
    written = [nnx.Parallel([[], nnx.Dense(4)], "multiply")]
    for way in ("argument", "closure"):
        assert_same_training(make([Gated(way)], compile=compile), make(written), X, Y)
    with pytest.raises(nnx.InputError, match=r"times\.0 \(Lambda\): uses an array"):
        make([Gated("under a written layer")], compile=compile).fit(X, Y)


def test_code_that_needs_values_predicts_but_has_no_derived_gradient():
    model = make([nnx.Dense(4), nnx.Lambda(lambda xp, x: np.tanh(x))], compile=False)
    assert np.abs(model(X)).max() < 1
    with pytest.raises(nnx.TraceError, match=r"layers\.1 \(Lambda\): a gradient is derived by"):
        model.fit(X, Y)
    model = make([nnx.Dense(4)], lambda xp, output, y: np.abs(output - y), compile=False)
    with pytest.raises(nnx.TraceError, match=r"return \(values, gradient\)"):
        model.fit(X, Y)


def test_a_draw_from_numpy_is_refused_since_the_gradient_would_see_another():
    noise = nnx.Lambda(lambda xp, x: x * RNG.normal(size=x.shape))
    with pytest.raises(nnx.TraceError, match="does something else on each call"):
        make([nnx.Dense(4), noise], compile=False).fit(X, Y)


def test_each_draw_is_fresh_and_a_first_dropout_mask_is_as_it_was():
    @dataclass(frozen=True)
    class Draws(nnx.Layer):
        def forward(self, scope, x):
            draws = [scope.normal(x.shape), scope.normal(x.shape), scope.uniform(x.shape)]
            draws += [1.0 * scope.bernoulli(x.shape, 0.2)]
            draws += [scope.call(name, layer, x) for name, layer in [*twice, *twice]]
            return np.stack(draws, axis=-1)

    twice = [("a", nnx.Dropout(0.5)), ("b", nnx.Shared("b", nnx.Dropout(0.5)))]
    x = np.ones((20_000, 1))
    y = run_layer(Draws(), x)["y"][:, 0]
    np.testing.assert_allclose(np.corrcoef(y.T), np.eye(8), atol=0.03)
    np.testing.assert_allclose(y.mean(axis=0), [0, 0, 0.5, 0.2, 1, 1, 1, 1], atol=0.03)
    keys = random.fold(np, KEY, "0.a"), random.fold(np, random.fold(np, KEY, "0.b"), "b")
    for column, key in zip((4, 5), keys, strict=True):
        np.testing.assert_array_equal(y[:, column] > 0, random.bernoulli(np, key, (len(x),), 0.5))
    assert run_layer(Draws(), x, training=False)["y"][0, 0, :4].tolist() == [0, 0, 0.5, 0]

    later_rows = Pass(np, np.float64, "cpu", {}, {}, True, KEY, first_row=15_000)
    np.testing.assert_array_equal(Scope(later_rows).call(0, Draws(), x[15_000:])[:, 0], y[15_000:])


@compiled_or_not
def test_a_function_as_the_loss_trains_as_the_built_in_one(compile):
    def cross_entropy(xp, logits, labels):
        picked = xp.take_along_axis(logits, labels[:, None], axis=1)[:, 0]
        return xp.log(xp.sum(xp.exp(logits), axis=1)) - picked

    @dataclass(frozen=True)
    class Squared(nnx.Loss):
        def forward(self, xp, output, target):
            return nnx.grad(lambda e: xp.pow(e, 3) / 3)(output - target)

    for loss, built_in, y in (
        (cross_entropy, nnx.CrossEntropy(), np.arange(12) % 4),
        (Squared(), nnx.MeanSquaredError(), Y),
    ):
        derived, written = (make([nnx.Dense(4)], f, compile=compile) for f in (loss, built_in))
        assert_same_training(derived, written, X, y, sample_weight=np.arange(12.0))
        assert derived.evaluate(X, y)["loss"] == pytest.approx(written.evaluate(X, y)["loss"])
        assert nnx.check.gradients(derived, X, y).passed


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda xp, output, y: xp.argmax(output, axis=1), "the loss is int64, and only floating"),
        (lambda xp, output, y: xp.mean(output - y), "the loss of each item, not their mean"),
    ],
)
def test_mistaken_losses_are_named(loss, message):
    with pytest.raises(nnx.InputError, match=message):
        make([nnx.Dense(4)], loss).fit(X, Y)


def test_a_function_may_take_other_targets_than_outputs_but_predicts_no_class():
    def gaussian(xp, output, y):
        return (output[:, :1] - y) ** 2 * xp.exp(-output[:, 1:]) + output[:, 1:]

    model = make([nnx.Dense(2)], gaussian)
    assert model.evaluate(X, Y[:, 0])["loss"] == pytest.approx(
        gaussian(np, model(X), Y[:, :1]).mean()
    )
    with pytest.raises(nnx.InputError, match="does not say which class"):
        make([nnx.Dense(2)], gaussian, metrics=["accuracy"])


def swish(xp, x):
    return x / (1 + xp.exp(-x))


def log_cosh(xp, output, target):
    return xp.log(xp.cosh(output - target))


def test_a_model_is_saved_pickled_and_exported(tmp_path):
    import onnxruntime

    model = make([nnx.Dense(4), nnx.Lambda(swish), Force(), Noisy()], log_cosh, dtype="float32")
    model.fit(X, Y[:, :3])
    model.save(tmp_path / "model.safetensors")
    loaded = nnx.load(tmp_path / "model.safetensors", custom=[swish, log_cosh, Force, Noisy])
    assert_same_training(model, loaded, X, Y[:, :3])
    predictor = pickle.loads(pickle.dumps(model.predictor()))
    np.testing.assert_allclose(predictor(X[0]), model(X)[0], atol=1e-5)
    nnx.export_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (y,) = session.run(None, {session.get_inputs()[0].name: X.astype("float32")})
    np.testing.assert_allclose(y, model(X), atol=1e-5)


@dataclass(frozen=True)
class Echo(nnx.Layer):
    """Adds a learned share of the step before."""

    def forward(self, scope, x):
        xp = scope.xp
        last = scope.carried("last", xp.zeros_like(x[:, :1, :]))
        scope.carry("last", x[:, -1:, :])
        earlier = xp.concat([last, x[:, :-1, :]], axis=1)
        return x + scope.param("share", x.shape[-1:], Normal(1.0)) * earlier


def test_streams_carry_and_train():
    x, y = RNG.normal(size=(2, 2, 6, 4))
    layers = [Chain((Echo(), nnx.GRU(4, return_sequences=True)))]
    eager, compiled = (
        make(layers, compile=compile, input_shape=(6, 4)) for compile in (False, True)
    )
    stream = compiled.stream()
    np.testing.assert_allclose(np.hstack([stream(x[:, :4]), stream(x[:, 4:])]), eager(x))
    for model in (eager, compiled):
        stream = model.stream()
        for steps in (slice(3), slice(3, 6)):
            stream.train_step(x[:, steps], y[:, steps])
    np.testing.assert_allclose(compiled(x), eager(x))


@pytest.mark.parametrize("xp", [np, tracing], ids=["eager", "traced"])
def test_sums_over_processes_are_differentiated(xp):
    """Two processes with the same rows act as one with both."""
    layer, params = nnx.BatchNorm(), {"0.weight": X[0], "0.bias": X[1]}
    state = {"0.running_mean": X[2], "0.running_var": X[3] ** 2}

    def input_gradient(layer):
        arrays = ({k: xp.asarray(v) for k, v in group.items()} for group in (params, state))
        shared = Pass(xp, xp.float64, "cpu", *arrays, True, sum_over_processes=lambda x: x + x)
        dx = Scope(shared).run(0, layer, xp.asarray(X))[1](xp.asarray(Y))
        return dx if xp is np else evaluate(np, Graph((), (), (), (dx.node,)), (), ())[1][0]

    np.testing.assert_allclose(input_gradient(ForwardAlone(layer)), input_gradient(layer))
