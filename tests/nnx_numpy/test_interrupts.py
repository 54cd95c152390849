"""Ctrl-C at any moment of compiling is raised, and a fork at any moment leaves a working child."""

import contextlib
import gc
import inspect
import os
import signal
import sys
import threading

import numpy as np
import pytest

from nnx.arrays import Spec
from nnx.backend import find_backend
from nnx.compiler import graph
from nnx_numpy import jit, threads
from nnx_numpy.program import compile_graph
from tests.compiler.running import as_step, call, graph_of
from tests.nnx_numpy.test_program import X, heavy


def compile_anew():
    """Frees a program and its graph, and makes them again."""
    compile_graph.cache_clear()
    step = as_step(lambda xp, x: xp.sum(xp.exp(x) * 1.625))
    return find_backend("numpy").compile(step, {}, {"x": Spec((3,), "float64")}).bind({}, {})


@contextlib.contextmanager
def at_each_call(action):
    """`action(code)` runs whenever this thread enters a Python function."""
    sys.settrace(lambda frame, event, arg: action(frame.f_code) and None)
    try:
        yield
    finally:
        sys.settrace(None)


def functions_of(work):
    """Each function that `work` enters. Generators are left out: closing one checks no signal."""
    seen = {}
    with at_each_call(seen.setdefault):
        work()
    return [code for code in seen if not code.co_flags & inspect.CO_GENERATOR]


@pytest.fixture
def no_gc_callbacks():
    """Those of hypothesis and JAX swallow an interrupt themselves."""
    callbacks = gc.callbacks.copy()
    gc.callbacks.clear()
    yield
    gc.callbacks.extend(callbacks)


def test_ctrl_c_in_any_function_is_raised(no_gc_callbacks):
    def work():
        compile_anew()
        gc.collect(0)

    work()
    gc.collect()
    functions = functions_of(work)
    assert "__del__" in [code.co_name for code in functions]
    for target in functions:
        sent = []

        def interrupt(code, target=target, sent=sent):
            if code is target and not sent:
                sent.append(True)
                signal.raise_signal(signal.SIGINT)

        raised = False
        try:
            with at_each_call(interrupt):
                work()
        except KeyboardInterrupt:
            raised = True
        assert raised == bool(sent), target
    assert compile_anew()(np.zeros(3))[0] == 4.875


def test_dead_nodes_and_code_are_freed():
    def sizes():
        compile_anew()
        return len(graph._nodes), len(jit._engines)

    gc.collect()
    sizes()
    before = sizes()
    call(heavy, X)
    graph_of(lambda xp, x: sum(x * i for i in range(100)), X)
    gc.collect()
    assert sizes() == before


def child_can_compile_and_run(expected):
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(30)
            compile_anew()
            os._exit(0 if np.array_equal(call(heavy, X, threads=2)[0], expected) else 1)
        finally:
            os._exit(2)
    return os.waitpid(pid, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize("inside", ["_forget_dead_nodes", "axes", "kernels", "_positions"])
def test_a_fork_while_another_thread_compiles(inside):
    (expected,) = call(heavy, X, threads=2)
    reached, forked = threading.Event(), threading.Event()

    def pause(code):
        if code.co_name == inside:
            reached.set()
            forked.wait()

    def compiling():
        with at_each_call(pause):
            compile_anew()

    thread = threading.Thread(target=compiling)
    thread.start()
    try:
        assert reached.wait(30)
        assert child_can_compile_and_run(expected)
    finally:
        forked.set()
        thread.join()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_fork_while_another_thread_runs_on_the_workers():
    (expected,) = call(heavy, X, threads=2)
    backend = find_backend("numpy", threads=2)
    run = backend.compile(as_step(heavy), {}, {"x": backend.spec(X)}).bind({}, {})
    done = threading.Event()

    def running():
        while not done.is_set():
            run(X, repeat=200)

    thread = threading.Thread(target=running)
    thread.start()
    try:
        while thread.is_alive() and not threads.pool(2).lock.locked():
            done.wait(0.001)
        assert child_can_compile_and_run(expected)
    finally:
        done.set()
        thread.join()
