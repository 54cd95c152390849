"""Threads that run through a phase without waiting never touch what another writes."""

import numpy as np
import pytest

import nnx
from nnx_numpy import threads
from nnx_numpy.ir import Function
from nnx_numpy.program import compile_graph
from tests.compiler.random_graphs import arrays, random_step
from tests.compiler.running import assert_same, run_step

NETWORKS = {
    "dense": ((24,), [nnx.Dense(40), nnx.LayerNorm(), nnx.Tanh(), nnx.Dense(64), nnx.BatchNorm()]),
    "conv": ((8, 8, 2), [nnx.Conv2D(16, 3, padding="same"), nnx.MaxPool2D(2), nnx.Flatten()]),
    "recurrent": ((5, 6), [nnx.LSTM(32, return_sequences=True), nnx.GRU(16)]),
    "attention": ((8, 32), [nnx.TransformerBlock(2, 64, causal=True), nnx.Flatten()]),
}


@pytest.fixture
def reverse_shares(monkeypatch):
    """After a call, each phase runs its last share first: the other extreme of any timing."""

    call = Function.call

    def in_reverse(fn, function, *args):
        if function != "@nnx_share":
            return call(fn, function, *args)
        _, phase, frame, parts = args
        for part in reversed(range(parts)):
            call(fn, phase.name, frame, part)

    def switch():
        compile_graph.cache_clear()
        monkeypatch.setattr(Function, "call", in_reverse)

    monkeypatch.setattr("nnx_numpy.dispatch.THREADED_CALL_CYCLES", float("inf"))
    return switch


@pytest.mark.parametrize("seed", range(1000, 1030))
def test_the_order_of_shares_never_matters(seed, eager_threads, reverse_shares):
    problem = random_step(seed), *arrays(seed, "float32")
    forwards = run_step(*problem, repeat=2, threads=2)
    reverse_shares()
    assert_same(run_step(*problem, repeat=2, threads=2), forwards)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("count", [2, 4])
def test_nor_does_it_in_training(name, count, eager_threads, reverse_shares):
    shape, layers = NETWORKS[name]
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((64, *shape)), rng.integers(0, 3, 64)

    def trained(**options):
        options |= {"loss": nnx.CrossEntropy(), "optimizer": nnx.SGD(0.1), "dtype": "float64"}
        model = nnx.Model([*layers, nnx.Dense(3)], seed=0, **options)
        model.fit(x, y, batch_size=32)
        return list(model.get_weights().values())

    forwards = trained(threads=count)
    assert_same(forwards, trained(compile=False), 1e-11)
    reverse_shares()
    assert_same(trained(threads=count), forwards)


def test_trials_with_and_without_workers_count_as_steps(eager_threads):
    def step(xp, state, inputs):
        return {"x": state["x"] + 1}, ()

    (x,) = run_step(step, {"x": np.zeros((64, 64))}, {}, repeat=1000, threads=2)
    assert (x == 1000).all()
    assert not threads.pool(2).lock.locked()
