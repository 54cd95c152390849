"""After a blow-up the model is as good as before it, and a fork never leaves a child hanging."""

import multiprocessing
import threading
from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from tests.training.support import blobs, classifier, eager_and_compiled, regressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(128, 5))
Y = X @ RNG.normal(size=5) + 0.22 * RNG.normal(size=128)
"""The noise leaves a loss of about 0.05."""

BATCHES = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 128, 16)]
SOURCES = {"arrays": (X, Y), "list": (BATCHES,), "function": (lambda: iter(BATCHES),)}


def loss_of(model):
    return model.evaluate(X, Y)["loss"]


def assert_history_ends_with_the_model(model, first_epoch):
    assert list(model.history.epochs) == list(range(first_epoch, model.epoch + 1))


@eager_and_compiled
@pytest.mark.parametrize("source", SOURCES)
def test_a_lower_rate_goes_on_from_before_the_blow_up(source, compile):
    optimizer = nnx.SGD(0.02, momentum=0.5)
    model = regressor(nnx.Dense(8), optimizer=optimizer, compile=compile)
    model.fit(*SOURCES[source], epochs=15)
    before = loss_of(model)
    assert before < 0.1

    model.lr = 1.0
    with pytest.raises(nnx.DivergenceError):
        model.fit(*SOURCES[source], epochs=100)
    assert loss_of(model) < 5 * before
    assert_history_ends_with_the_model(model, first_epoch=16)

    model.lr = 0.02  # momentum from the blow-up would throw the weights off again
    assert max(model.fit(*SOURCES[source], epochs=3)["loss"]) < 5 * before


@pytest.mark.parametrize("batch_size", [32, 128])
def test_a_blow_up_over_many_epochs_is_undone_with_their_history(batch_size):
    model = regressor(optimizer=nnx.SGD(0.2), compile=False)
    model.fit(X, Y, epochs=20, batch_size=batch_size)
    before, shown = loss_of(model), []
    model.lr = 1.2
    with pytest.raises(nnx.DivergenceError):
        callbacks = [lambda model, scores: shown.append(model.epoch)]
        model.fit(X, Y, epochs=1000, batch_size=batch_size, callbacks=callbacks)
    assert len(shown) > 10
    assert loss_of(model) < 5 * before
    assert model.epoch < shown[-1]
    assert_history_ends_with_the_model(model, first_epoch=21)
    assert all(loss < 5 * before for loss in model.history.get("loss", []))


@eager_and_compiled
def test_what_a_fit_learned_before_it_blew_up_is_kept(compile):
    # The rate passes 0.8, where steps begin to overshoot, after some 40 epochs.
    model = regressor(optimizer=nnx.SGD(2.0, schedule=nnx.Warmup(100)), compile=compile)
    with pytest.raises(nnx.DivergenceError):
        model.fit(X, Y, epochs=1000, batch_size=128, validation_data=(X, Y))
    assert loss_of(model) < 0.25
    assert_history_ends_with_the_model(model, first_epoch=1)
    assert model.history["val_loss"][-1] == pytest.approx(loss_of(model))


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
@eager_and_compiled
@pytest.mark.parametrize("job", ["fit", "save", "fit another model"])
def test_a_child_forked_while_a_thread_trains_does_not_hang(job, compile, tmp_path):
    x, y = blobs()
    inside, forked = threading.Event(), threading.Event()

    @dataclass(frozen=True)
    class WaitsForTheFork(nnx.Layer):
        """Holds the thread in a training step or, if that is compiled, in its tracing."""

        def forward(self, scope, x):
            def backward(dy):
                if threading.current_thread().name == "trainer":
                    inside.set()
                    forked.wait()
                return dy

            return x, backward

    def in_the_child():
        if job == "fit another model":
            classifier(compile=compile).fit(x, y)
            return
        try:
            if job == "fit":
                losses = model.fit(x, y, epochs=3)["loss"]
                assert losses[-1] < losses[0]
            else:
                model.save(tmp_path / "child.safetensors")
        except nnx.NnxError as error:
            assert "fork" in str(error)

    model = classifier(WaitsForTheFork(), compile=compile)
    trainer = threading.Thread(target=model.fit, args=(x, y), name="trainer", daemon=True)
    child = multiprocessing.get_context("fork").Process(target=in_the_child, daemon=True)
    release = threading.Timer(1, forked.set)  # in case the fork waits for the step to end
    trainer.start()
    try:
        assert inside.wait(60)
        release.start()
        child.start()
    finally:
        forked.set()
        release.cancel()
    child.join(20)
    exit_code = child.exitcode
    child.kill()
    trainer.join(60)
    assert exit_code == 0
    assert model.epoch == 1
