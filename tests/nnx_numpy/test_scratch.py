"""Programs share scratch memory, never at the same moment, and give it back when they go."""

import inspect
import multiprocessing
import os
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nnx.arrays import Spec
from nnx.backend import find_backend
from nnx.compiler.footprint import planned_bytes
from nnx.compiler.scratch import Scratch, ScratchPool
from nnx_numpy import scratch
from nnx_numpy.scratch import native_block  # before conftest.py replaces it
from tests.compiler.running import as_step

MB = 1 << 20


@pytest.fixture(autouse=True)
def own_pool(monkeypatch):
    monkeypatch.setattr(scratch, "POOL", ScratchPool(scratch.POOL.allocate))
    monkeypatch.setattr(scratch, "native_block", native_block)


@pytest.fixture
def numpy_bytes():
    tracemalloc.start()
    only_numpy = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    yield lambda: sum(t.size for t in tracemalloc.take_snapshot().filter_traces(only_numpy).traces)
    tracemalloc.stop()


def attention(xp, x):
    return xp.tanh(x @ x.mT) @ x


def problem(length, threads=1):
    x = np.random.default_rng(length).standard_normal((16, length, 2), "float32")
    backend = find_backend("numpy", threads=threads)
    return backend.compile(as_step(attention), {}, {"x": Spec(x.shape, "float32")}), x


def check(run, x):
    np.testing.assert_allclose(run(x)[0], attention(np, x), atol=1e-2)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("lengths", [(400, 399, 398), (398, 399, 400)])
def test_many_lengths_take_the_memory_of_the_longest(lengths, threads, request):
    problems = [problem(length, threads) for length in lengths]
    numpy_bytes = request.getfixturevalue("numpy_bytes")  # which would slow compiling down
    runs = [(program.bind({}, {}), x) for program, x in problems]
    for i in (0, 1, 2, 0, 1, 2):
        runs[i][0](runs[i][1])
    assert tracemalloc.get_traced_memory()[1] < 11 * MB
    assert 9 * MB < numpy_bytes() < 11 * MB
    for i in range(3):
        check(*runs[i])
    runs.clear()
    assert numpy_bytes() < MB


def test_memory_goes_with_the_largest_program(request):
    (large, x), (small, few) = problem(400), problem(20)
    numpy_bytes = request.getfixturevalue("numpy_bytes")
    run_large, run_small = large.bind({}, {}), small.bind({}, {"x": few})
    run_large(x)
    run_small()
    del run_large
    np.testing.assert_allclose(run_small()[0], attention(np, few), atol=1e-2)
    assert numpy_bytes() < MB


def test_native_calls_share_one_block_and_free_it(monkeypatch):
    monkeypatch.setattr(scratch, "_latest", None)
    runs = [problem(length)[0].bind({}, {}) for length in (20, 21)]
    assert all(map(inspect.isbuiltin, runs))
    block = weakref.ref(native_block(0))
    for _ in range(2):
        assert block() is not None
        runs.pop()
    assert block() is None


def test_threads_that_run_different_programs_keep_apart():
    problems = [problem(20), problem(21), problem(398), problem(399, threads=2)]

    def is_steady(program_and_x):
        program, x = program_and_x
        run, calls = program.bind({}, {}), 2000 if x.size < 1000 else 10
        first = run(x)[0]
        check(run, x)
        return all(np.array_equal(run(x)[0], first) for _ in range(calls))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(is_steady, problems * 2))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_runs_though_all_scratch_was_in_use_at_the_fork():
    runs = [(program.bind({}, {}), x) for program, x in (problem(20), problem(398))]
    in_use, block = Scratch(scratch.POOL, 11 * MB), native_block(0)
    in_use.borrow()

    def child():
        assert block.busy[0] == 0
        for run, x in runs:
            check(run, x)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    block.busy[0] = 1
    process.start()
    block.busy[0] = 0
    process.join(60)
    assert process.exitcode == 0


def test_planned_bytes_are_close_to_what_a_run_takes(request):
    program, x = problem(400)
    numpy_bytes = request.getfixturevalue("numpy_bytes")
    run, x = program.bind({}, {}), x.copy()
    (_y,) = run(x)
    assert planned_bytes(program.compiled.graph) == pytest.approx(numpy_bytes(), rel=0.02)
