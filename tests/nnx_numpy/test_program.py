"""Calling compiled code: arguments, results, the cache, threads and forks."""

import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import numpy as np
import pytest

from nnx.arrays import ANY_ROWS, Spec
from nnx.backend import find_backend
from nnx.errors import BackendError, InputError
from nnx_numpy.program import compile_graph
from nnx_numpy.threads import available_threads
from tests.compiler.running import as_step, call

X = np.random.default_rng(0).standard_normal((200, 200), "float32")


def program_of(function, threads=1, **inputs):
    return find_backend("numpy", threads=threads).compile(as_step(function), {}, inputs)


def heavy(xp, x):
    return xp.sum(xp.tanh(x @ x.T / 20) @ x, axis=0)


def test_results_are_fresh_and_can_be_fed_back():
    run = program_of(lambda xp, x: (x + 1, x), x=Spec((3,), "float64")).bind({}, {})
    x = np.zeros(3)
    first, same = run(x)
    second, _ = run(first)
    assert (first.tolist(), second.tolist()) == ([1] * 3, [2] * 3)
    assert not np.shares_memory(same, x)


@pytest.mark.parametrize(
    "bad",
    [
        np.zeros((3, 3)),
        np.zeros((2, 3), "float32"),
        np.zeros((3, 2)).T,
        np.zeros(6),
        np.zeros((2, 3), ">f8"),
    ],
)
def test_an_array_that_does_not_fit_never_reaches_the_code(bad):
    program = program_of(lambda xp, x: x + 1, x=Spec((2, 3), "float64"))
    with pytest.raises(InputError, match="compiled for a C-ordered float64"):
        program.bind({}, {})(bad)
    with pytest.raises(InputError, match="compiled for a C-ordered float64"):
        program.bind({}, {"x": bad})


def test_a_numpy_scalar_never_reaches_the_code():
    program = program_of(lambda xp, x: x + 1, x=Spec((), "float64"))
    with pytest.raises(InputError, match="expected an array, got the scalar"):
        program.bind({}, {})(np.float64(3))
    with pytest.raises(InputError, match="expected an array, got the scalar"):
        program.bind({}, {"x": np.float64(3)})


def test_a_table_may_have_any_length_and_lie_past_2_to_the_31():
    inputs = {"table": Spec((ANY_ROWS, 1024), "uint8"), "rows": Spec((1,), "int32")}
    run = program_of(lambda xp, t, rows: xp.take(t, rows, axis=0), **inputs).bind({}, {})
    for length in (3, 2**21 + 5):
        table = np.zeros((length, 1024), "uint8")  # untouched pages take no memory
        table[-1] = 7
        assert (run(table, np.array([length - 1], "int32"))[0] == 7).all()


def test_code_is_shared_by_equal_graphs_only():
    spec = Spec((3,), "float32")
    one, same, other = (program_of(lambda xp, x, c=c: x * c, x=spec) for c in (2.0, 2.0, 3.0))
    assert one.compiled is same.compiled
    assert other.bind({}, {})(np.ones(3, "float32"))[0].tolist() == [3] * 3


def test_a_run_keeps_its_code_after_the_cache_has_dropped_it():
    run = program_of(lambda xp, x: x * 5, x=Spec((3,), "float64")).bind({}, {})
    compile_graph.cache_clear()
    gc.collect()
    assert run(np.ones(3))[0].tolist() == run(np.ones(3), repeat=2)[0].tolist() == [5] * 3


def test_names_stay_out_of_generated_code():
    name = 'x"\n}\ndefine void @oops() {'
    program = program_of(lambda xp, x: x + 1, **{name: Spec((), "float32")})
    assert "oops" not in program.compiled.code.source
    assert "== LLVM IR ==" in program.explain()


def test_results_do_not_depend_on_threads_or_on_other_callers():
    (expected,) = call(heavy, X, threads=1)
    program = program_of(heavy, threads=3, x=Spec(X.shape, "float32"))
    assert program.compiled.code.threaded
    run = program.bind({}, {})
    with ThreadPoolExecutor(4) as callers:
        for (got,) in callers.map(run, [X] * 200):
            np.testing.assert_array_equal(got, expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_threaded_code_runs_after_a_fork():
    (expected,) = call(heavy, X, threads=2)

    def child():
        np.testing.assert_array_equal(call(heavy, X, threads=2)[0], expected)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_child_can_compile_though_another_thread_was_inside_llvm():
    inside = threading.Event()

    def linger():
        with llvm.ffi.lib._lock:
            inside.set()
            time.sleep(0.2)

    threading.Thread(target=linger).start()
    inside.wait()
    process = multiprocessing.get_context("fork").Process(
        target=call, args=(lambda xp, x: x * 12.75, X), daemon=True
    )
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_the_thread_count_honours_limits(monkeypatch, tmp_path):
    monkeypatch.setattr("os.cpu_count", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("nnx_numpy.threads.CGROUPS", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert (available_threads(), available_threads(processes=2)) == (8, 8)
    assert available_threads(processes=4) == 2
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert available_threads() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "2,1")
    assert available_threads() == 2


@pytest.mark.parametrize("threads", [0, -1, 1.5, "all", 10**6])
def test_a_bad_thread_count_is_refused(threads):
    with pytest.raises(BackendError, match="threads: expected a whole number"):
        find_backend("numpy", threads=threads)
