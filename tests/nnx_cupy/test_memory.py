"""Running out of memory, in CuPy's pool or in the driver, and memory that others reuse."""

import gc

import numpy as np
import pytest

from nnx.backend import find_backend
from nnx.errors import BackendError
from tests.nnx_cupy.emulation.fake_cupy import fake_cupy
from tests.nnx_cupy.test_runtime import SPEC, W, X, apply, bound

pytestmark = pytest.mark.cuda_offline

FULL = r"GPU 0 is full.*smaller batch_size"
PURPOSES = ["module", "handle", "product", "transposed product", "graph"]


def test_running_out_of_memory_leaves_the_state_as_it_was(emulated, machine):
    run, state = bound(emulated)
    x = emulated.asarray(X)
    emulated.synchronize()
    gc.collect()
    capacity, machine.capacity = machine.capacity, machine.used
    assert emulated.table_bytes == 0
    for action in (lambda: run(x), lambda: bound(emulated, state=state)):
        with pytest.raises(BackendError, match=FULL):
            action()
    machine.capacity = capacity
    np.testing.assert_allclose(emulated.to_numpy(*run(x)), np.tanh(X @ W))


def counted(xp, state, inputs):
    """The count changes before the last product, whose kernel the first does not load."""
    y = xp.tanh(inputs["x"] @ state["w"])
    return {"w": state["w"] - 0.1 * (y.T @ y), "count": state["count"] + 1}, ()


def first_state(backend):
    return {"w": backend.variable(W), "count": backend.variable(np.int64(0))}


def assert_took(steps, backend, state):
    run, expected = bound(find_backend("numpy"), counted, first_state(find_backend("numpy")))
    run(X, repeat=steps)
    for name, values in expected.items():
        np.testing.assert_allclose(backend.to_numpy(state[name]), values, err_msg=name)


@pytest.mark.parametrize("purpose", PURPOSES)
def test_a_driver_with_no_memory_gives_the_same_error_and_no_half_step(emulated, machine, purpose):
    state = first_state(emulated)
    done = 1 if purpose == "graph" else 0  # the first step needs no graph
    machine.starved, machine.capacity = {purpose}, 120 << 20
    with pytest.raises(BackendError, match=FULL):
        bound(emulated, counted, state)[0](X, repeat=3)
    assert_took(done, emulated, state)
    machine.starved.clear()
    bound(emulated, counted, state)[0](X, repeat=3)
    assert_took(done + 3, emulated, state)
    assert machine.counts["captures"] == 1


@pytest.mark.parametrize("purpose", PURPOSES)
def test_the_pool_releases_its_cached_blocks_to_the_driver(emulated, machine, purpose):
    state = first_state(emulated)
    machine.starved, machine.capacity, machine.pool_has_stock = {purpose}, 120 << 20, True
    bound(emulated, counted, state)[0](X, repeat=3)
    assert_took(3, emulated, state)
    assert machine.counts["captures"] == 1


def test_a_vague_failure_is_not_blamed_on_memory_while_there_is_plenty(emulated, machine):
    machine.starved = {"handle"}
    with pytest.raises(BackendError, match=r"^cublasCreate_v2 failed"):
        bound(emulated)[0](X)


def test_a_gpu_with_no_room_for_a_context(emulated, machine):
    machine.starved = {"context"}
    with pytest.raises(BackendError, match=FULL):
        emulated.asarray(X)
    machine.starved.clear()
    np.testing.assert_array_equal(emulated.to_numpy(emulated.asarray(X)), X)


def test_another_library_may_reuse_a_tensors_memory_once_it_is_released(emulated):
    class Tensor:
        def __dlpack_device__(self):
            return x.__dlpack_device__()

        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

    def step(xp, state, inputs):
        return {}, (inputs["x"] + 1,)

    x = emulated.asarray(X)
    run = emulated.compile(step, {}, {"x": SPEC}).bind({}, {})
    emulated.synchronize()
    (y,) = run(Tensor())
    x._values[...] = np.nan  # as that library's next work would, on a stream of its own
    np.testing.assert_array_equal(emulated.to_numpy(y), X + 1)


def test_a_runs_memory_goes_back_to_its_stream_only_after_work_on_others(emulated):
    run, _ = bound(emulated, apply)
    with fake_cupy.cuda.Stream(non_blocking=True) as stream:
        run(X)
    assert stream._pending
    del run
    assert not stream._pending


@pytest.mark.parametrize("lengths", [(100, 99, 98), (98, 99, 100)])
def test_programs_share_scratch_memory_and_give_it_back(emulated, machine, lengths):
    emulated.fuses_rows = False  # or the scores would stay in shared memory

    def attention(xp, x):
        return xp.tanh(x @ x.mT) @ x

    def step(xp, state, inputs):
        return {}, (attention(xp, inputs["x"]),)

    xs = [np.random.default_rng(0).standard_normal((2, length, 2)) for length in lengths]
    runs = [emulated.compile(step, {}, {"x": emulated.spec(x)}).bind({}, {}) for x in xs]
    emulated.gpu.cublas  # noqa: B018 (its workspace stays)
    gc.collect()
    before, scores = machine.used, 2 * 100 * 100 * 8

    def check(i):
        for _ in range(3):  # launched directly, captured, and replayed
            np.testing.assert_allclose(emulated.to_numpy(*runs[i](xs[i])), attention(np, xs[i]))

    for i in (0, 1, 2, 0, 1, 2):
        check(i)
    one_block = max(run._code.layout.nbytes for run in runs)
    assert scores <= one_block <= machine.used - before < 1.2 * one_block
    runs[lengths.index(100)] = None  # the others' graphs point into its memory
    assert machine.used - before < scores / 2
    check(1)
