"""Divergence, Ctrl-C, threads and forks all leave a model that works."""

import multiprocessing
import pickle
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.training import recovery
from tests.training.support import (
    assert_same_weights,
    blobs,
    classifier,
    eager_and_compiled,
    regressor,
)

X, Y = blobs()
BATCHES = [(X[i : i + 8], Y[i : i + 8]) for i in range(0, 64, 8)]


@dataclass(frozen=True)
class BrokenBackward(nnx.Layer):
    def forward(self, scope, x):
        return x, lambda dy: dy * np.nan


@eager_and_compiled
@pytest.mark.parametrize("share", [1e-9, 1e9], ids=["rare-copies", "frequent-copies"])
def test_divergence_names_its_step_and_goes_back_to_before_the_blow_up(compile, share, monkeypatch):
    monkeypatch.setattr(recovery, "SNAPSHOT_SHARE", share)
    model = regressor(optimizer=nnx.SGD(3), compile=compile)
    with pytest.raises(
        nnx.DivergenceError, match=r"diverged at epoch.*lower learning rate"
    ) as info:
        model.fit(X, Y, epochs=100, batch_size=8, shuffle=False)

    stepped, past = regressor(optimizer=nnx.SGD(3), compile=compile, input_shape=5), []
    with pytest.raises(nnx.DivergenceError, match="which was not taken"):
        for batch in BATCHES * 100:
            past.append(stepped.get_weights())
            stepped.train_step(*batch)
    assert_same_weights(stepped, past[-1])
    epoch, batch = divmod(len(past) - 1, 8)
    assert epoch > 0
    assert re.search(rf"epoch {epoch + 1}, batch {batch + 1} \(step {len(past)}\)", str(info.value))
    for path, weights in model.get_weights().items():
        np.testing.assert_allclose(weights, past[0][path], 1e-3)

    model.lr = 0.05
    assert model.fit(X, Y, epochs=200, batch_size=8)["loss"][-1] < 1


@pytest.mark.parametrize("data", [(X, Y), (BATCHES,), (BATCHES[:1],)], ids=["rows", "many", "one"])
def test_weights_that_turn_nan_under_a_finite_loss_reach_no_callback(data):
    model, calls = classifier(BrokenBackward(), compile=False), []
    before = model.get_weights()
    with pytest.raises(nnx.DivergenceError, match="epoch 1"):
        model.fit(*data, callbacks=lambda model, scores: calls.append(scores))
    assert_same_weights(model, before)
    assert calls == []


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
@eager_and_compiled
def test_ctrl_c_stops_between_steps_and_training_goes_on_exactly(compile):
    x, y = blobs(40_000 if compile else 200)
    model, unbroken = (classifier(nnx.Dropout(0.1), compile=compile) for _ in range(2))
    model.fit(x, y, batch_size=4)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(0.002, 0.03, 8):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay, 5)  # again, if a finaliser eats it
                model.fit(x, y, epochs=10**6, batch_size=4)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    model = pickle.loads(pickle.dumps(model))
    model.fit(x, y, batch_size=4)
    unbroken.fit(x, y, epochs=model.epoch, batch_size=4)
    assert_same_weights(model, unbroken)


def test_threads_that_predict_at_once_get_the_serial_results():
    x, y = blobs(3000)
    jobs = [(start, count) for start in range(40) for count in (1, 70, 2500)]

    def job(model, start, count):
        rows = slice(start, start + count)
        return model(x[rows]).tobytes(), model.evaluate(x[rows], y[rows])

    shared, serial = classifier(input_shape=None), classifier()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda args: job(shared, *args), jobs))
    assert results == [job(serial, *args) for args in jobs]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_training_goes_on_after_a_fork():
    x, y = blobs(512)
    model = classifier(nnx.Dense(256), nnx.Dense(256), threads=2)
    model.fit(x, y, batch_size=256)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(model.fit(x, y, batch_size=256)["loss"]))
    child.start()
    try:
        assert results.get(timeout=200) == model.fit(x, y, batch_size=256)["loss"]
    finally:
        child.kill()
        child.join()


def test_threads_that_train_one_model_take_turns():
    x, y = blobs(20_000)
    shared, alone = classifier(), classifier()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: shared.fit(x, y, epochs=10), range(2)))
    alone.fit(x, y, epochs=20)
    assert_same_weights(shared, alone)


def test_a_blow_up_over_many_calls_on_other_rows_is_undone():
    x, _ = blobs(6400)
    y = x[:, 0] + 0.2 * np.random.default_rng(1).normal(size=len(x))
    model = regressor(compile=False)
    model.fit(x, y, epochs=2)
    before, model.lr = model.evaluate(x, y)["loss"], 1.3
    with pytest.raises(nnx.DivergenceError):
        for start in range(0, len(x), 256):
            model.fit(x[start : start + 256], y[start : start + 256])
    assert model.evaluate(x, y)["loss"] < 5 * before
