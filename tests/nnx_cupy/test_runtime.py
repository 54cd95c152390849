"""Graph replay, transfers, stream order, devices, and running out of memory."""

import gc
import itertools
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from nnx.arrays import ANY_ROWS, Spec
from nnx.backend import find_backend
from nnx.errors import InputError
from tests.nnx_cupy.emulation.fake_cupy import fake_cupy
from tests.nnx_cupy.gpu_check import REFUSED_CAPTURE

offline = pytest.mark.cuda_offline

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(2, 6, 6)) / 3
SPEC = Spec((6, 6), "float64")


def descend(xp, state, inputs):
    """Several launches, with a product among them."""
    y = xp.tanh(inputs["x"] @ state["w"])
    return {"w": state["w"] - state["lr"] * (inputs["x"].T @ y)}, (y,)


def apply(xp, state, inputs):
    return {}, descend(xp, state, inputs)[1]


def bound(backend, step=descend, state=None):
    """A run of `step` and its state: compiled with cuBLAS on a GPU, or eager on NumPy."""
    backend.library_work = 0
    state = state or {"w": backend.variable(W), "lr": backend.variable(np.float64(0.1))}
    specs = {name: backend.spec(x) for name, x in state.items()}
    make = backend.eager if backend.name == "numpy" else backend.compile
    return make(step, specs, {"x": SPEC}).bind(state, {}), state


def assert_follows_numpy(backend, scenario):
    """`scenario(backend)` yields arrays, which must be the same as on eager NumPy."""
    got = [backend.to_numpy(array) for array in scenario(backend)]
    reference = find_backend("numpy")
    expected = [reference.to_numpy(array) for array in scenario(reference)]
    np.testing.assert_allclose(got, expected, atol=1e-12, equal_nan=False)


def with_changing_rate(backend):
    run, state = bound(backend)
    for lr in (0.1, 0.0, 0.3):
        backend.assign(state, "lr", np.float64(lr))
        yield from run(X, repeat=3)
    yield state["w"]


def test_a_replayed_step_sees_a_new_learning_rate(gpu):
    assert_follows_numpy(gpu, with_changing_rate)


@offline
def test_a_learning_rate_frozen_at_capture_is_caught(emulated, monkeypatch):
    from nnx_cupy.program import CudaRun

    work, frozen = CudaRun._work, {}

    def with_scalars_by_value(run, actions, arrays, passes):
        frozen.update({buffer: x.copy() for buffer, x in arrays.items() if not buffer.shape})
        return work(run, actions, arrays | frozen, passes)

    monkeypatch.setattr(CudaRun, "_work", with_scalars_by_value)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_follows_numpy(emulated, with_changing_rate)


def test_results_are_fresh_and_can_be_fed_back(gpu):
    def scenario(backend):
        run, _ = bound(backend)
        results = [backend.asarray(X)]
        for _ in range(4):
            results += run(results[-1])
        return results

    assert_follows_numpy(gpu, scenario)


def test_a_graph_outlasts_other_graphs_and_arrays(gpu):
    def scenario(backend):
        train, state = bound(backend)
        test, _ = bound(backend, apply, state)
        yield from (*train(X, repeat=2), *test(X, repeat=2))
        del test
        gc.collect()
        yield from [backend.variable(X * i) for i in range(20)]
        yield from train(X, repeat=2)
        state["w"] = backend.variable(W)  # at another address
        yield from train(X, repeat=3)

    assert_follows_numpy(gpu, scenario)


def test_one_run_reads_tables_at_any_address_and_of_any_length(gpu):
    def step(xp, state, inputs):
        rows = xp.take(inputs["table"], xp.reshape(state["row"], (1,)), axis=0)
        total = state["total"] + xp.sum(rows - xp.mean(rows) / 2)
        return {"total": total, "row": state["row"] + 1}, (total,)

    state = {"total": gpu.variable(np.float64(0)), "row": gpu.variable(np.int64(0))}
    specs = {name: gpu.spec(x) for name, x in state.items()}
    run = gpu.compile(step, specs, {"table": Spec((ANY_ROWS, 3), "float64")}).bind(state, {})
    tables = [RNG.normal(size=(rows, 3)) for rows in range(3, 10)]
    on_device, expected = list(map(gpu.asarray, tables)), 0
    for i in [*range(len(tables)), 0, 6]:
        gpu.assign(state, "row", np.int64(0))
        (total,) = run(on_device[i], repeat=len(tables[i]))
        expected += tables[i].sum() / 2
        assert gpu.to_numpy(total) == pytest.approx(expected)


def test_threads_can_share_a_run(gpu):
    run, _ = bound(gpu, apply)
    with ThreadPoolExecutor(3) as pool:
        results = pool.map(lambda i: gpu.to_numpy(*run(X * i)), range(12))
        np.testing.assert_allclose(list(results), [np.tanh(X * i @ W) for i in range(12)])


def test_work_stays_in_order_when_the_caller_changes_stream(gpu):
    import cupy

    def scenario(backend):
        run, state = bound(backend)
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
        for i, stream in enumerate(streams * 2):
            with stream:
                run(X / (i + 1), repeat=2)
        yield state["w"]

    assert_follows_numpy(gpu, scenario)


def test_host_arrays_of_any_size_and_layout_arrive_and_may_then_change(gpu):
    large = np.arange(11_000_001, dtype="int32")  # more than all the pinned buffers hold
    for values in (large, W.T, W[::2, ::-1], W.astype(">f4"), np.array(True), np.zeros((0, 3))):
        expected = np.array(values)
        array = gpu.asarray(values)
        if values is large:
            values[...] = 0
        assert array.shape == expected.shape and array.flags.c_contiguous
        assert np.array_equal(gpu.to_numpy(array), expected)


def test_device_arrays_are_used_where_they_are(gpu):
    x = gpu.asarray(X)
    assert gpu.owns(x) and not gpu.owns(X) and not gpu.owns([1.0])
    assert gpu.asarray(x) is x and gpu.variable(x).data.ptr != x.data.ptr
    np.testing.assert_allclose(gpu.to_numpy(*bound(gpu, apply)[0](x.T)), np.tanh(X.T @ W))


def test_a_dlpack_tensor_is_given_our_stream_and_not_copied(gpu):
    import cupy

    class Tensor:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            streams.append(options["stream"])
            return x.__dlpack__(**options)

    x, streams = gpu.asarray(X), []
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert gpu.asarray(Tensor()).data.ptr == x.data.ptr
    assert streams == [stream.ptr]


def test_a_tensor_that_cannot_be_exported_is_refused(gpu):
    class Tensor:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            raise BufferError("Can't export tensors that require gradient")

    with pytest.raises(InputError, match=r"Tensor on the GPU.*needs no gradient"):
        gpu.asarray(Tensor())


def test_a_device_array_that_is_not_real_is_refused(gpu):
    with pytest.raises(InputError, match=r"is complex64.*convert it"):
        gpu.asarray(gpu.xp.zeros(3, dtype="complex64"))


@pytest.mark.parametrize("wrong", [X[:5], X.astype("float32")])
def test_an_array_that_does_not_fit_is_refused_before_any_launch(gpu, wrong):
    run, state = bound(gpu)
    with pytest.raises(InputError, match="compiled for"):
        run(wrong)
    with pytest.raises(InputError, match="compiled for"):
        gpu.assign(state, "w", wrong)
    np.testing.assert_array_equal(gpu.to_numpy(state["w"]), W)


def test_explain_shows_the_source_and_the_launches(gpu):
    gpu.library_work = 0
    text = gpu.compile(descend, {"w": SPEC, "lr": Spec((), "float64")}, {"x": SPEC}).explain()
    assert all(part in text for part in ("== Graph ==", "__global__", "4 launches", "cuBLAS: m=6"))


def test_ctrl_c_waits_for_the_end_of_a_step(gpu, monkeypatch):
    gemm, calls = gpu.gpu.cublas.gemm, itertools.count()

    def interrupted(*args):
        if next(calls) == 2:  # after the rehearsal of both products
            signal.raise_signal(signal.SIGINT)
        gemm(*args)

    monkeypatch.setattr(gpu.gpu.cublas, "gemm", interrupted)
    run, state = bound(gpu)
    with pytest.raises(KeyboardInterrupt):
        run(X, repeat=5)
    np.testing.assert_allclose(gpu.to_numpy(state["w"]), W - 0.1 * X.T @ np.tanh(X @ W))


def assert_replays_a_graph(backend, monkeypatch):
    """Once a step is a graph, the host no longer calls cuBLAS, and the results stay right."""
    gemm = mock.Mock(wraps=backend.gpu.cublas.gemm)
    monkeypatch.setattr(backend.gpu.cublas, "gemm", gemm)
    run, state = bound(backend)
    run(X, repeat=2)
    assert gemm.called
    gemm.reset_mock()
    run(X, repeat=3)
    assert not gemm.called, "the step was launched directly, not replayed as a CUDA graph"
    expected = W
    for _ in range(5):
        expected = expected - 0.1 * X.T @ np.tanh(X @ expected)
    np.testing.assert_allclose(backend.to_numpy(state["w"]), expected, atol=1e-12)


def test_a_step_with_cublas_calls_is_captured_as_a_graph(gpu, monkeypatch):
    assert_replays_a_graph(gpu, monkeypatch)


@offline
def test_a_refused_capture_fails_that_check(emulated, machine, monkeypatch):
    machine.refuses_capture = True
    with (
        pytest.warns(RuntimeWarning, match=REFUSED_CAPTURE),
        pytest.raises(AssertionError, match="launched directly"),
    ):
        assert_replays_a_graph(emulated, monkeypatch)


@offline
def test_a_refused_capture_names_the_launch_that_failed(emulated, machine):
    machine.refuses_capture = True
    launch = mock.Mock(side_effect=RuntimeError("not permitted while capturing"))
    with emulated.active(), pytest.warns(RuntimeWarning, match="not permitted while capturing"):
        assert emulated.gpu.capture([launch]) is None


@offline
def test_further_steps_are_one_graph_launch_each_and_nothing_else(emulated, machine):
    run, _ = bound(emulated)
    x = emulated.asarray(X)
    run(x, repeat=2)
    assert machine.counts["captures"] == 1
    counts = []
    for repeat in (1, 101):
        machine.counts.clear()
        run(x, repeat=repeat)
        counts.append(machine.counts.copy())
    assert counts[1] - counts[0] == {"graph launches": 100}
    assert not {"waits", "event waits", "uploads", "launches", "captures"} & counts[1].keys()


@offline
def test_a_single_launch_works_on_the_callers_arrays(emulated, machine):
    run, _ = bound(emulated, lambda xp, state, inputs: ({}, (inputs["x"] @ state["w"],)))
    x = emulated.asarray(X)
    machine.counts.clear()
    results = [run(x)[0] for _ in range(3)]
    assert machine.counts["products"] == 3 and not machine.counts["copies"]
    np.testing.assert_allclose(list(map(emulated.to_numpy, results)), [X @ W] * 3)


@offline
def test_a_refused_capture_warns_once_and_gives_the_same_result(emulated, machine):
    machine.refuses_capture = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_follows_numpy(emulated, with_changing_rate)
        assert_follows_numpy(emulated, with_changing_rate)
    assert [REFUSED_CAPTURE in str(warning.message) for warning in caught] == [True]
    assert not machine.counts["graph launches"]


@offline
def test_a_second_gpu_is_used_without_becoming_current(emulated, machine):
    second = find_backend("cupy:1")
    for backend in (second, emulated, second):
        assert_follows_numpy(backend, with_changing_rate)
    assert fake_cupy.cuda.runtime.getDevice() == 0
    with pytest.raises(InputError, match=r"on GPU 1, but the model is on GPU 0.*'cupy:1'"):
        emulated.asarray(second.asarray(X))
