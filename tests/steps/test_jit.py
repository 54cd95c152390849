"""`nnx.jit` against PyTorch and `train_step`, and the mistakes that it names."""

import copy
import gc
import runpy
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import nnx
from tests.steps import gan
from tests.training.support import (
    ENVIRONMENT,
    ROOT,
    assert_same_weights,
    changed_paths,
    eager_and_compiled,
)

X = np.random.default_rng(0).normal(size=(8, 3))
Y = np.random.default_rng(1).normal(size=(8, 1))


def regressor(*first, **options):
    defaults = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.1), "input_shape": 3}
    fixed = {"seed": 0, "dtype": "float64", "compile": False}
    return nnx.Model([*first, nnx.Dense(1)], **defaults | fixed | options)


@nnx.jit
def regress(scope, model, x, y, scale=1.0):
    loss = scale * scope.xp.mean((model(x, training=True) - y) ** 2)
    model.minimize(loss)
    return loss


@nnx.jit
def draw(scope, model):
    return scope.normal((2000,)), scope.normal((2000,)), scope.bernoulli((2000,), 0.2)


@pytest.mark.torch
@eager_and_compiled
def test_a_gan_with_a_gradient_penalty_matches_pytorch(compile):
    import torch
    from torch.nn import functional

    generator, critic = gan.models(dtype="float64", compile=compile)
    g, c = ({k: torch.tensor(x) for k, x in m.get_weights().items()} for m in (generator, critic))
    mean, variance = (x for path, x in g.items() if not path.endswith(("weight", "bias")))
    g_params = [x.requires_grad_() for path, x in g.items() if path.endswith(("weight", "bias"))]
    adam = torch.optim.Adam(g_params, 0.01)
    sgd = torch.optim.SGD([x.requires_grad_() for x in c.values()], 0.02, 0.9)

    def score(x):
        x = torch.tanh(x @ c["0.weight"] + c["0.bias"])
        x = functional.leaky_relu(x @ c["2.weight"] + c["2.bias"], 0.2)
        return x @ c["4.weight"] + c["4.bias"]

    def minimize(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    for count, real in enumerate(gan.REAL):
        strength = 1 + count / 10
        result = gan.step(generator, critic, real, strength)
        real, noise, share = map(torch.tensor, (real, result["noise"], result["share"]))
        hidden = noise @ g["0.weight"]
        hidden = functional.batch_norm(hidden, mean, variance, g["1.weight"], g["1.bias"], True)
        fake = torch.tanh(hidden) @ g["3.weight"] + g["3.bias"]
        between = (real + share * (fake.detach() - real)).requires_grad_()
        (slopes,) = torch.autograd.grad(score(between).sum(), between, create_graph=True)
        penalty = ((slopes.norm(dim=1) - 1) ** 2).mean()
        first = minimize(sgd, (score(fake.detach()) - score(real)).mean() + strength * penalty)
        second = minimize(adam, -score(fake).mean())
        np.testing.assert_allclose(result["losses"], [first, second], 0, 1e-9)
    for model, weights in ((generator, g), (critic, c)):
        assert_same_weights(model, {path: x.detach().numpy() for path, x in weights.items()}, 1e-9)


@eager_and_compiled
def test_minimize_is_the_update_of_train_step_whatever_happens_between(compile):
    optimizer = nnx.AdamW(0.05, weight_decay=0.1, clip_norm=0.5, schedule=nnx.Cosine(9))
    layers = nnx.Dense(4, bias=False), nnx.BatchNorm(), nnx.Tanh()
    model = regressor(*layers, optimizer=optimizer, penalty=nnx.L2(0.1), compile=compile)
    expected = model.to("numpy", compile=False)
    changes = [
        lambda m: None,
        lambda m: setattr(m, "lr", 0.02),
        lambda m: m.set_weights({"3.bias": [2.0]}, partial=True),
        lambda m: m.fit(X, Y),
        lambda m: m.freeze(1),
        lambda m: setattr(m, "optimizer", nnx.SGD(0.1, 0.9)),
    ]
    for change in changes:
        change(model)
        change(expected)
        regress(model, X, Y)
        expected.train_step(X, Y)
        assert_same_weights(model, expected, 1e-12)
    np.testing.assert_allclose(model.predict(X), expected.predict(X), 0, 1e-12)


def test_a_second_minimize_starts_from_the_first():
    @nnx.jit
    def twice(scope, model, same, x, y):
        for one in (model, same):
            one.minimize(scope.xp.mean((one(x) - y) ** 2))

    model, expected = (regressor(nnx.Dense(2), optimizer=nnx.Adam(0.1)) for _ in range(2))
    assert twice(model, model, X, Y) is None
    expected.train_step(X, Y)
    expected.train_step(X, Y)
    assert_same_weights(model, expected, 1e-12)


class Squared(nnx.Layer):
    def forward(self, scope, x):
        return scope.call("inner", nnx.Dense(3), x) ** 2


@pytest.mark.parametrize(
    ("layers", "x"),
    [
        ([nnx.Dense(3), nnx.Step()], X),
        ([Squared()], X),
        (
            [nnx.Embedding(5, 2, padding_id=0), nnx.GRU(2), nnx.Flatten()],
            np.arange(24).reshape(8, 3) % 5,
        ),
        ([nnx.Reshape((3, 1)), nnx.Conv1D(2, 2), nnx.GlobalMaxPool()], X),
    ],
)
def test_a_model_is_built_by_its_first_call_and_its_layers_learn_as_in_fit(layers, x):
    model, expected = (regressor(*layers, input_shape=None) for _ in range(2))
    assert regress(model, x, Y) == pytest.approx(expected.train_step(x, Y))
    assert_same_weights(model, expected, 1e-12)


def test_outputs_are_in_the_units_of_the_targets():
    model = regressor(nnx.Standardize(), standardize_targets=True)
    with pytest.raises(nnx.InputError, match="measured by fit"):
        regress(model, X, Y)
    model.fit(X + 5, 10 * Y, epochs=0)
    expected = np.mean((model(X) - Y) ** 2)
    assert regress(model, X, Y) == pytest.approx(expected)


@eager_and_compiled
def test_draws_are_fresh_and_go_on_after_loading(compile, tmp_path):
    model = regressor(compile=compile)
    first, other, chosen = draw(model)
    model.save(tmp_path / "model")
    second = draw(model)
    assert np.abs(np.corrcoef([first, other, second[0]]) - np.eye(3)).max() < 0.1
    assert (first.std(), chosen.mean()) == pytest.approx((1, 0.2), abs=0.04)
    np.testing.assert_array_equal(draw(nnx.load(tmp_path / "model")), second)
    assert not np.array_equal(draw(regressor(seed=1))[0], first)


def test_a_loaded_gan_trains_on_exactly(tmp_path):
    models = gan.models(nnx.Dropout(0.5), compile=False)
    gan.step(*models, gan.REAL[0], 1.0)
    for number, model in enumerate(models):
        model.save(tmp_path / str(number))
    loaded = [nnx.load(tmp_path / str(number)) for number in range(2)]
    for pair in (models, loaded):
        gan.step(*pair, gan.REAL[1], 1.0)
    for model, other in zip(models, loaded, strict=True):
        assert_same_weights(model, other)


def test_each_training_call_has_its_own_dropout_mask():
    three = nnx.jit(lambda scope, m, x: (m(x, training=True), m(x, training=True), m(x)))
    model, x = nnx.Model([nnx.Dropout(0.5)], compile=False), np.ones((8, 8))
    first, second, plain = three(model, x)
    assert len({mask.tobytes() for mask in (first, second, three(model, x)[0])}) == 3
    np.testing.assert_array_equal(plain, x)


@eager_and_compiled
def test_a_loss_that_is_not_finite_changes_no_model(compile):
    @nnx.jit
    def both(scope, first, second, x, scale):
        first.minimize(scope.xp.mean(first(x + scope.normal(()), training=True)))
        second.minimize(scale * scope.xp.mean(second(x)))

    models = [regressor(nnx.BatchNorm(), optimizer=nnx.Adam(), compile=compile) for _ in range(2)]
    copies = copy.deepcopy(models)
    with pytest.raises(nnx.DivergenceError, match=r"second\.minimize is nan"):
        both(*models, X, np.nan)
    both(*models, X, 1.0)
    both(*copies, X, 1.0)
    for model, other in zip(models, copies, strict=True):
        assert_same_weights(model, other)


def test_floats_are_inputs_and_other_values_are_static():
    traced = []

    @nnx.jit
    def power(scope, x, scale, *, exponent):
        traced.append(exponent)
        return {"y": [scale * x**exponent], "x": x}

    x = X.astype("float32")
    for scale, exponent in [(1.0, 2), (np.float32(3), 2), (2.0, 3), (0.5, 2)]:
        result = power(x, scale, exponent=exponent)
        assert result["y"][0].dtype == np.float32
        np.testing.assert_allclose(result["y"], [scale * x**exponent], 1e-6)
        assert not np.shares_memory(result["x"], x)
    assert traced == [2, 2, 3, 3]
    np.testing.assert_array_equal(power(X.T.astype(">f8"), 1.0, exponent=1)["x"], X.T)


def test_a_model_that_is_only_called_stays_as_it_is():
    model, teacher = regressor(), regressor(seed=1)
    before = teacher.get_weights()
    nnx.jit(lambda scope, a, b: a.minimize(scope.xp.mean(a(X) * b(X))))(model, teacher)
    assert changed_paths(before, teacher) == set()
    assert changed_paths(regressor().get_weights(), model) == set(before)


@eager_and_compiled
def test_threads_take_whole_steps_whatever_the_order_of_their_models(compile):
    @nnx.jit
    def shift(scope, first, second):
        for model in (first, second):
            model.minimize(scope.xp.sum(model(np.ones((1, 3)))))

    def work(*models):
        for _ in range(50):
            shift(*models)

    a, b = (regressor(optimizer=nnx.SGD(1.0), compile=compile) for _ in range(2))
    threads = [threading.Thread(target=work, args=x, daemon=True) for x in ((a, b), (b, a))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(120)
    assert a.get_weights()["0.bias"] == b.get_weights()["0.bias"] == -100


def test_a_step_does_not_keep_its_models_alive():
    model = regressor()
    regress(model, X, Y)
    variables = weakref.ref(model.network.variables)
    del model
    gc.collect()
    gc.collect()
    assert variables() is None


@pytest.mark.parametrize(
    "use",
    [
        lambda model, x: model(x),
        lambda model, x: model(X),
        lambda model, x: model.predict(X),
        lambda model, x: model.activations(X, 0),
        lambda model, x: model[:1](x),
        lambda model, x: model.train_step(X, Y),
        lambda model, x: model.minimize(x[0, 0]),
        lambda model, x: model(x, training=True),
        lambda model, x: nnx.grad(model)(x),
    ],
)
def test_a_captured_model_is_refused(use):
    model = regressor()
    with pytest.raises(nnx.TraceError, match="captured a model"):
        nnx.jit(lambda scope, x: use(model, x))(X)
    assert model(X).shape == (8, 1)


def stale(scope, model, x):
    loss = scope.xp.mean(model(x))
    model.minimize(loss)
    model.minimize(loss)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda scope, m, x: m.minimize(m(x)), "m.minimize: expected one floating-point value"),
        (lambda scope, m, x: m.minimize(x[0, 0]), "does not depend on this model"),
        (stale, "after its last minimize"),
        (lambda scope, m, x: nnx.grad(lambda x: m.minimize(x[0, 0]))(x), "inside a derivative"),
        (lambda scope, m, x: m(x[:, :2]), r"m: .*its input has shape \(8, 2\)"),
        (lambda scope, m, x: m, "Models change in place"),
        (lambda scope, m, x: x + np.random.default_rng().random(), "something else on each call"),
        (lambda scope, m, x: x if x[0, 0] > 0 else -x, "traces its step even with compile=False"),
        (lambda scope, m, x: regress(m, x, x), "cannot call another"),
    ],
)
def test_a_mistake_in_the_step_is_named(function, message):
    with pytest.raises(nnx.NnxError, match=message):
        nnx.jit(function)(regressor(), X)


def test_a_mistake_in_the_arguments_is_named():
    model = regressor()
    regress(model, X, Y)
    before, ids = model.get_weights(), regressor(nnx.Embedding(5, 2), nnx.Flatten())
    uncalled = nnx.jit(lambda scope, m, x: m.minimize(x[0, 0]))
    cases = {
        "y: expected finite": lambda: regress(model, X, Y * np.nan),
        "x: expected real numbers": lambda: regress(model, X.astype(str), Y),
        "x: expected one or more": lambda: regress(model, X[:0], Y),
        "y: expected a model, .* got a list": lambda: regress(model, X, Y.tolist()),
        "x: expected whole ids from 0 to 4": lambda: regress(ids, np.full((8, 3), 5), Y),
        "has no optimizer": lambda: regress(regressor(optimizer=None), X, Y),
        "per_row": lambda: regress(regressor(penalty=nnx.L2(1.0, per_row=True)), X, Y),
        "input shape cannot be told": lambda: uncalled(regressor(input_shape=None), X),
        "different backends": lambda: uncalled(model, regressor(compile=True)),
        "it has none": nnx.jit(lambda scope: scope.normal((2,))),
    }
    for message, call in cases.items():
        with pytest.raises(nnx.InputError, match=message):
            call()
    with pytest.raises(TypeError, match="first parameter is the scope"):
        nnx.jit(lambda m, x: m(x))(model, X)
    assert_same_weights(model, before)


def test_models_on_different_backends_are_refused():
    strict = pytest.importorskip("array_api_strict")
    with pytest.raises(nnx.InputError, match="a and b are on different backends, 'numpy'"):
        nnx.jit(lambda scope, a, b: None)(regressor(), regressor(backend=strict))


def test_a_model_with_comm_is_refused():
    pytest.importorskip("mpi4py")
    script = (
        "import nnx; from mpi4py import MPI; "
        "nnx.jit(lambda scope, model: None)(nnx.Model([], comm=MPI.COMM_SELF))"
    )
    run = subprocess.run([sys.executable, "-c", script], env=ENVIRONMENT, capture_output=True)
    assert b"InputError: model: has comm" in run.stderr


@pytest.mark.data
def test_the_convolutional_gan_soon_draws_where_digits_are(data_folder):
    script, path = runpy.run_path(ROOT / "docs/examples/gan_mnist.py"), data_folder / "mnist.npz"
    generator = script["train"](path, steps=200)
    images = generator(np.random.default_rng(0).standard_normal((256, script["NOISE"])))
    with np.load(path) as data:
        usual = data["x_test"].mean(axis=0)
    assert np.corrcoef(images.mean(axis=0).ravel(), usual.ravel())[0, 1] > 0.7
