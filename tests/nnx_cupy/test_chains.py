"""Row-block fusion: chains give eager NumPy's results, in few launches that suit a card."""

import functools
import math
import re

import numpy as np
import pytest

import nnx
from benchmarks.launches import Recorder, StepRecorded, training_step
from benchmarks.networks import cnn, gpt, lstm, mlp
from benchmarks.suites import WORKLOADS, fitting
from nnx.compiler.plan import Loop, calls_in
from nnx.kernels.norms import layer_norm
from nnx.kernels.primitives import scan
from nnx_cupy.code import generate
from nnx_cupy.codegen import OPTIONS
from nnx_cupy.launches import Launch, Product
from tests.compiler.random_graphs import arrays, random_step
from tests.nnx_cupy.emulation import toolchain
from tests.nnx_cupy.running import assert_agrees, code_of, fusing_all, members, named, pure

MOST_LAUNCHES = {"tabular": 4, "surrogate": 4, "mnist": 12, "cnn": 22, "lstm": 40, "gpt": 150}
OTHER_SHAPES = {
    "tabular": fitting("", mlp(30, 100, 50, 3), 97, 2),
    "surrogate": fitting("", mlp(13, 96, 96, 96, 96, 1, regression=True), 1000, 2),
    "mnist": fitting("", mlp(1000, 300, 100, 7), 100, 2),
    "cnn": fitting("", cnn(32, 3, (12, 24), 7), 48, 2),
    "lstm": fitting("", lstm(100, 48, 150, 37), 20, 2),
    "gpt": fitting("", gpt(80, 96, 3, 4, 384, 48), 12, 2),
}


@functools.cache
def code_for(case):
    return generate(training_step(case))


@pytest.mark.parametrize("cases", [WORKLOADS, OTHER_SHAPES], ids=["benchmarks", "other shapes"])
@pytest.mark.parametrize("name", MOST_LAUNCHES)
def test_a_training_step_takes_few_launches_and_gives_no_block_much_work(name, cases):
    code = code_for(cases[name])
    assert code.launch_count <= MOST_LAUNCHES[name]
    for member in members(code):
        for call in calls_in(member.actions):
            assert math.prod(call.kernel.loops) / member.blocks <= 1 << 19


@pytest.mark.cuda_offline
@pytest.mark.parametrize("name", MOST_LAUNCHES)
@pytest.mark.parametrize("architecture", toolchain.ARCHITECTURES)
def test_nothing_spills_and_two_blocks_fit_an_sm_75_multiprocessor(name, architecture):
    report = toolchain.compile_for_gpu(code_for(WORKLOADS[name]).source, OPTIONS, architecture)
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", report)) == {"0"}
    assert max(map(int, re.findall(r"(\d+) bytes smem", report))) <= 32 << 10


@pytest.mark.parametrize("seed", range(100, 120))
def test_random_graphs(gpu, seed):
    gpu.library_work = 1 << 40
    with fusing_all(seed):
        assert_agrees(gpu, random_step(seed), *arrays(seed, "float64"), repeat=2, tolerance=1e-8)


MODELS = {
    "dense": ((40,), [nnx.Dense(70), nnx.LayerNorm(), nnx.GELU(), nnx.Dense(33), nnx.Tanh()]),
    "conv": ((8, 8, 3), [nnx.Conv2D(10, 3, padding="same"), nnx.MaxPool2D(2), nnx.Flatten()]),
    "recurrent": ((4, 6), [nnx.LSTM(24, return_sequences=True), nnx.GRU(20)]),
    "attention": ((12, 32), [nnx.TransformerBlock(2, 40, causal=True), nnx.Flatten()]),
}


@pytest.mark.parametrize("name", MODELS)
def test_models_train_as_in_eager_numpy(gpu, name):
    shape, layers = MODELS[name]
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((48, *shape)), rng.integers(0, 3, 48)

    def trained(**options):
        options |= {"loss": nnx.CrossEntropy(), "optimizer": nnx.SGD(0.1), "dtype": "float64"}
        model = nnx.Model([*layers, nnx.Dense(3)], seed=0, **options)
        model.fit(x, y, batch_size=24)
        return model.get_weights()

    weights = trained(backend=gpu)
    for key, expected in trained(compile=False).items():
        np.testing.assert_allclose(weights[key], expected, rtol=0, atol=1e-11, err_msg=key)


def recurrence(xp, xs, u):
    def step(state, x):
        h = xp.tanh(state[0] @ u + x[0])
        return (h,), (h,)

    return scan(xp, step, (xp.zeros_like(xs[0, ...]),), (xs,), reverse=True)[1]


def test_a_loop_over_time_is_one_launch_with_its_carry_in_shared_memory():
    inputs = named(np.zeros((50, 32, 64), "float32"), np.zeros((64, 64), "float32"))
    code = code_of(pure(recurrence), {}, inputs)
    (member,) = members(code)
    assert (code.launch_count, member.blocks, code.layout.nbytes) == (1, 32, 0)
    assert code_of(pure(recurrence), {}, inputs, fuses_rows=False).launch_count > 50


def test_a_loop_with_large_weights_is_left_to_cublas_with_no_copy():
    def powers(xp, xs, u):
        return scan(xp, lambda h, x: (((h[0] + x[0]) @ u,), ()), (xs[0, ...],), (xs,))[0]

    inputs = named(np.zeros((50, 32, 1024), "float32"), np.zeros((1024, 1024), "float32"))
    (loop,) = (a for a in code_of(pure(powers), {}, inputs).actions if isinstance(a, Loop))
    assert [type(action) for action in loop.body] == [Launch, Product]


def test_chains_and_loops_run_inside_a_loop_of_launches(gpu):
    def nested(xp, xs, u):
        def step(state, x):
            (hs,) = recurrence(xp, x[0] + state[0], u)
            return (hs - xp.mean(hs, axis=1, keepdims=True),), (hs,)  # which needs every row

        return scan(xp, step, (xs[0, ...],), (xs,), reverse=True)[1]

    rng = np.random.default_rng(0)
    inputs = named(rng.normal(size=(3, 4, 48, 70)), rng.normal(size=(70, 70)) / 8)
    (loop,) = (a for a in code_of(pure(nested), {}, inputs).actions if isinstance(a, Loop))
    chains = [member.actions for launch in loop.body for member in launch.members]
    assert any(isinstance(action, Loop) for chain in chains for action in chain)
    assert_agrees(gpu, pure(nested), {}, inputs)


def test_a_norm_and_a_softmax_are_one_launch_that_moves_little():
    def step(xp, x):
        exps = xp.exp(layer_norm(xp, x, 1e-5)[0])
        return [exps / xp.sum(exps, axis=-1, keepdims=True)]

    x = np.zeros((4096, 256), "float32")
    fused, apart = (code_of(pure(step), {}, named(x), fuses_rows=on) for on in (True, False))
    assert (fused.launch_count, fused.layout.nbytes) == (1, 0)
    assert fused.bytes_moved <= 4 * x.nbytes < apart.bytes_moved


def test_a_sum_over_all_rows_does_not_take_a_large_chain_down_to_one_block():
    def step(xp, x, w):
        y = xp.tanh(xp.tanh(x @ w) @ w)
        return [y - xp.mean(y)]

    code = code_of(pure(step), {}, named(np.zeros((64, 64)), np.zeros((64, 64))))
    first = code.actions[0].members[0]
    assert len(first.kernels) == 2 and first.blocks >= 32


@pytest.mark.parametrize("optimizer", [nnx.SGD(0.1), nnx.Adam()], ids=["sgd", "adam"])
@pytest.mark.parametrize("batch_size", [32, 257])
@pytest.mark.parametrize("weights", [None, np.linspace(0.5, 1, 600)], ids=["plain", "weighted"])
def test_a_padded_last_batch_still_takes_few_launches(optimizer, batch_size, weights):
    layers = [nnx.Dense(128), nnx.ReLU(), nnx.Dense(64), nnx.ReLU(), nnx.Dense(10)]
    model = nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=optimizer, backend=Recorder(np))
    x, y = np.zeros((600, 64)), np.arange(600) % 10
    with pytest.raises(StepRecorded) as recorded:
        model.fit(x, y, batch_size=batch_size, sample_weight=weights)
    assert generate(recorded.value.graph).launch_count <= 4


@pytest.mark.parametrize("loss_first", [True, False])
def test_a_divisor_does_not_wait_for_the_loss(loss_first):
    def step(xp, x, w, weights):
        y, scale = xp.tanh(x @ w), 1 / xp.sum(weights)
        loss = xp.sum(xp.sum(y, axis=1) * weights) * scale
        gradient = (y * (weights * scale)[:, None]) @ w.T
        return (loss, gradient) if loss_first else (gradient, loss)

    code = code_of(pure(step), {}, named(np.zeros((64, 96)), np.zeros((96, 96)), np.zeros(64)))
    products = [sum(kernel.product is not None for kernel in m.kernels) for m in members(code)]
    assert max(products) == 2
