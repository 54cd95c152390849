"""Runs a step or a function both eagerly and compiled."""

import numpy as np

from nnx.arrays import Spec
from nnx.backend import find_backend
from nnx.compiler.lower import lower
from nnx.compiler.tracer import trace
from nnx_numpy.locality import BLOCKING


def specs(arrays):
    return {name: Spec(x.shape, x.dtype.name) for name, x in arrays.items()}


def run_step(step, state, inputs, *, compiled=True, repeat=1, threads=1):
    """The last outputs, followed by the final state."""
    backend = find_backend("numpy", threads=threads)
    state = {name: backend.variable(x) for name, x in state.items()}
    program = (backend.compile if compiled else backend.eager)(step, specs(state), specs(inputs))
    return [*program.bind(state, {})(*inputs.values(), repeat=repeat), *state.values()]


def as_step(function):
    def step(xp, state, inputs):
        result = function(xp, *inputs.values())
        return {}, tuple(result) if isinstance(result, tuple | list) else (result,)

    return step


def named(arrays):
    return {f"x{i}": np.asarray(x, order="C") for i, x in enumerate(arrays)}


def call(function, *arrays, **options):
    """The results of `function(xp, *arrays)`, as a list."""
    return run_step(as_step(function), {}, named(arrays), **options)


def graph_of(function, *arrays):
    return trace(as_step(function), {}, specs(named(arrays)))


def plan_of(function, *arrays, **options):
    return lower(BLOCKING.apply(graph_of(function, *arrays)), **options)


def assert_same(actual, expected, tolerance=0.0):
    """Equal shapes and dtypes, and values within `tolerance` of the largest."""
    for got, want in zip(actual, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind == "f":
            scale = np.max(np.abs(want), where=np.isfinite(want), initial=1)
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(got, want)


def assert_matches_eager(function, *arrays, tolerance=0.0, **options):
    expected = call(function, *arrays, compiled=False)
    assert_same(call(function, *arrays, **options), expected, tolerance)
