"""Losses that layers add: their values, their gradients however layers nest, and their reports."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.layers.base import Pass, Scope
from tests.contract.cases_derived import Latent
from tests.contract.harness import assert_is_gradient
from tests.training.support import assert_same_weights, blobs, classifier, eager_and_compiled

X, Y = blobs(13, "float64")
WEIGHTS = np.arange(13) % 4 * 1.5
EAGER = {"dtype": "float64", "compile": False}


@dataclass(frozen=True)
class Custom(nnx.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(scope, x)


def activity(scope, x):
    scope.add_loss("activity", scope.xp.sum(x * x, axis=-1))
    return x


def with_a_derivative(scope, x):
    y = scope.call("latent", Latent(7), x)
    slopes = nnx.grad(lambda x: scope.xp.sin(scope.call("dense", nnx.Dense(2), x)))(y)
    return activity(scope, slopes)


def with_an_unused_output(scope, x):
    scope.call("side", nnx.Sequential([nnx.Dense(3), Latent(2), Custom(activity)]), x)
    return x


def around(*layers):
    return Custom(lambda scope, x: scope.xp.sin(scope.call("inner", nnx.Sequential(layers), x)))


def vae(**options):
    layers = [nnx.Dense(6), nnx.Tanh(), Latent(2), nnx.Dense(6), nnx.Tanh(), nnx.Dense(5)]
    settings = {"loss": nnx.BinaryCrossEntropy(), "optimizer": nnx.Adam(0.01), "dtype": "float64"}
    return nnx.Model(layers, seed=0, input_shape=5, **settings | options)


@pytest.mark.torch
@eager_and_compiled
def test_25_steps_of_a_vae_match_pytorch(compile):
    import torch

    model, x = vae(compile=compile), 1 / (1 + np.exp(-X))
    p = {path: torch.tensor(w, requires_grad=True) for path, w in model.get_weights().items()}
    optimizer, seed = torch.optim.Adam(p.values(), 0.01), model.network.variables.loop("seed")

    def dense(path, x):
        return x @ p[f"{path}.weight"] + p[f"{path}.bias"]

    for step in range(25):
        key = seed + np.array([0, step], np.int32)
        noise = Scope(Pass(np, np.float64, "cpu", {}, {}, True, key), "2").normal((len(x), 2))
        hidden = dense(0, torch.tensor(x)).tanh()
        mean, deviation = dense("2.mean", hidden), (dense("2.log_var", hidden) / 2).exp()
        logits = dense(5, dense(3, mean + deviation * torch.tensor(noise)).tanh())
        normal = torch.distributions.Normal
        kl = torch.distributions.kl_divergence(normal(mean, deviation), normal(0.0, 1.0))
        kl = kl.sum(-1).mean()
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(x)) + kl
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history = model.fit(x, x, batch_size=len(x), shuffle=False)
        assert history["loss"] + history["kl"] == pytest.approx([loss.item(), kl.item()], abs=1e-9)
    assert_same_weights(model, {path: w.detach().numpy() for path, w in p.items()}, 1e-9)


@eager_and_compiled
def test_is_weighted_and_reported_whatever_the_batches_and_their_fillers(compile):
    options = {"optimizer": nnx.SGD(0), "dtype": "float64", "compile": compile}
    model, plain = classifier(Custom(activity), **options), classifier(nnx.Sequential([]), **EAGER)
    weights = model.get_weights()
    added = np.average(np.sum((X @ weights["0.weight"]) ** 2, axis=1), weights=WEIGHTS)
    expected = plain.evaluate(X, Y, WEIGHTS)
    expected |= {"loss": expected["loss"] + added, "activity": added}
    assert model.evaluate(X, Y, WEIGHTS) == pytest.approx(expected)

    stopping = nnx.EarlyStopping(monitor="val_activity", mode="min")
    data = {"sample_weight": WEIGHTS, "validation_data": (X, Y, WEIGHTS)}
    history = model.fit(X, Y, batch_size=5, callbacks=[stopping], **data)
    for name in ("loss", "activity"):
        assert history[name] + history[f"val_{name}"] == pytest.approx([expected[name]] * 2)
    assert model.network.built.separate_rows and model.network.built.separate_losses


def test_fillers_change_no_update():
    models = [vae(compile=compile) for compile in (True, False)]
    for model in models:
        model.fit(X, X > 0, batch_size=8, shuffle=False)
    stepped = vae(compile=False)
    for rows in (slice(0, 8), slice(8, None)):
        stepped.train_step(X[rows], X[rows] > 0)
    for model in models:
        assert_same_weights(model, stepped, 1e-12)


def test_a_loss_that_compares_rows_gets_no_fillers():
    def spread(scope, x):
        scope.add_loss("spread", (x[:, 0] - scope.xp.mean(x[:, 0])) ** 2)
        return x

    model = classifier(Custom(spread), optimizer=nnx.SGD(0), dtype="float64")
    hidden = (X @ model.get_weights()["0.weight"])[:, 0]
    assert model.evaluate(X, Y)["spread"] == pytest.approx(hidden.var())
    expected = (8 * hidden[:8].var() + 5 * hidden[8:].var()) / 13
    assert model.fit(X, Y, batch_size=8, shuffle=False)["spread"] == pytest.approx([expected])


SHARED = nnx.Shared("latent", Latent(7))
NESTINGS = {
    "in containers": nnx.Parallel([nnx.Residual([Latent(7)]), [Custom(activity)]], "multiply"),
    "derived and written in turn": around(Latent(3), around(Latent(4), Custom(activity))),
    "shared": around(SHARED, SHARED),
    "with a derivative": Custom(with_a_derivative),
    "with an unused output": Custom(with_an_unused_output),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_gradients_match_finite_differences_however_layers_nest(name):
    model = classifier(nnx.Tanh(), NESTINGS[name], **EAGER)
    loss, grads = model.gradients(X, Y, WEIGHTS)
    compiled_loss, compiled_grads = model.to("numpy", compile=True).gradients(X, Y, WEIGHTS)
    assert compiled_loss == pytest.approx(loss)
    assert_same_weights(compiled_grads, grads, 1e-10)
    weights = model.get_weights()
    for path in list(grads)[:4:2]:

        def loss_at(value, path=path):
            model.set_weights(weights | {path: value})
            return model.gradients(X, Y, WEIGHTS)[0]

        assert_is_gradient(loss_at, weights[path], grads[path], path)


def test_a_frozen_layer_still_adds_its_loss_and_passes_its_gradient_on():
    model = classifier(Latent(3), **EAGER)
    model.freeze(1)
    loss, grads = model.gradients(X, Y)
    assert loss == pytest.approx(model.evaluate(X, Y)["loss"])
    assert {path[0] for path in grads} == {"0", "3"}

    def loss_at(value):
        model.set_weights({"0.weight": value}, partial=True)
        return model.evaluate(X, Y)["loss"]

    assert_is_gradient(loss_at, model.get_weights()["0.weight"], grads["0.weight"])


def test_a_loss_of_training_alone_is_zero_in_evaluation():
    model = classifier(
        Custom(lambda scope, x: activity(scope, x) if scope.training else x), **EAGER
    )
    assert model.fit(X, Y)["activity"][0] > 0 == model.evaluate(X, Y)["activity"]


def test_jacobians_leave_added_losses_out():
    models = [classifier(layer, **EAGER) for layer in (Custom(activity), nnx.Sequential([]))]
    np.testing.assert_allclose(models[0].jacobian(X), models[1].jacobian(X))


def test_padded_steps_must_be_skipped_and_give_a_row_no_weight():
    def careless(scope, x):
        scope.add_loss("size", scope.xp.sum(x, axis=(1, 2)))
        return x

    def careful(scope, x):
        real = scope.xp.where(scope.mask(x)[..., None], x, 0.0)
        scope.add_loss("size", scope.with_mask(scope.xp.sum(real, axis=(1, 2)), None))
        return x

    def scores(function):
        model = nnx.Model([nnx.Masking(), Custom(function)], loss=nnx.MeanSquaredError())
        x = np.array([[[1.0], [2.0], [3.0]], [[4.0], [0.0], [0.0]]])
        return model.evaluate(x, x)

    assert scores(careful)["size"] == scores(careful)["loss"] == (3 * 6 + 1 * 4) / 4
    with pytest.raises(nnx.InputError, match="with_mask"):
        scores(careless)


def test_a_model_saved_in_the_middle_of_an_epoch_ends_it_with_the_same_scores(tmp_path):
    def interrupt(steps):
        raise KeyboardInterrupt

    unbroken, model = vae(compile=False), vae(compile=False)
    expected = unbroken.fit(X, X > 0, batch_size=4)
    with pytest.raises(KeyboardInterrupt):
        model.trainer(X, X > 0, batch_size=4).train(None, interrupt)
    assert model.network.variables.loop("batch") == 1
    model.save(tmp_path / "model.safetensors")
    resumed = nnx.load(tmp_path / "model.safetensors")
    assert resumed.fit(X, X > 0, batch_size=4) == expected
    assert_same_weights(resumed, unbroken)


def test_a_sound_vae_passes_the_checks():
    model, y = vae(compile=False), X > 0
    for check in (nnx.check.shapes, nnx.check.gradients, nnx.check.update, nnx.check.overfit):
        assert check(model, X, y).passed, check


def test_the_check_of_gradients_finds_a_container_that_scales_a_loss_gradient():
    def doubled(scope, x):
        y, backward = scope.run("inner", Custom(activity), x)
        return 2 * y, lambda dy: 2 * backward(dy)

    finding = nnx.check.gradients(classifier(Custom(doubled)), X, Y)
    assert not finding.passed and "layers.1 (Custom)" in str(finding)


def test_a_step_of_ones_own_does_not_drop_them_unnoticed():
    step = nnx.jit(lambda scope, model, x: model.minimize(scope.xp.mean(model(x))))
    with pytest.raises(nnx.InputError, match=r"leave out the losses \['kl'\]"):
        step(vae(), X)


def adding(name, values):
    return lambda scope, x: scope.add_loss(name, values(scope.xp, x)) or x


MISTAKES = {
    "written backward pass cannot carry": lambda scope, x: (activity(scope, x), lambda dy: dy),
    "ran 0 times": lambda scope, x: (scope.call("inner", Custom(activity), x), lambda dy: dy),
    "inside a derivative": lambda scope, x: nnx.grad(lambda x: activity(scope, x))(x),
    r"1\.inner.*inside a derivative": lambda scope, x: nnx.grad(
        lambda x: scope.call("inner", Custom(activity), x)
    )(x),
    "one value for each row": adding("mean", lambda xp, x: xp.mean(x)),
    "7 values for 2 rows": adding("columns", lambda xp, x: xp.sum(x, axis=0)),
    "got the name 'loss'": adding("loss", lambda xp, x: x[:, 0]),
    "a metric has that name": adding("accuracy", lambda xp, x: x[:, 0]),
    "not called in training": lambda scope, x: x if scope.training else activity(scope, x),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    with pytest.raises(nnx.InputError, match=message):
        classifier(Custom(MISTAKES[message]), **EAGER).fit(X, Y, validation_data=(X, Y))
