"""Every way to run a step. A new backend joins the contract suite by adding a line to TARGETS."""

import contextlib
import importlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from nnx.backend import Backend, find_backend
from tests.nnx_cupy.emulation import emulated_gpus


@dataclass(frozen=True)
class Target:
    name: str
    open: Callable
    """Given a dtype's name, a context manager that yields the backend."""
    compiled: bool = False
    marks: tuple[str, ...] = ()

    def run(self, step, state, inputs, dtype, repeat=1):
        """Run `step` on NumPy arrays. Returns the state and the outputs, as NumPy arrays."""
        with self.open(dtype) as backend:
            state = {name: backend.variable(value) for name, value in state.items()}
            inputs = {name: backend.asarray(value) for name, value in inputs.items()}
            specs = ({k: backend.spec(v) for k, v in group.items()} for group in (state, inputs))
            program = (backend.compile if self.compiled else backend.eager)(step, *specs)
            outputs = program.bind(state, {})(*inputs.values(), repeat=repeat)
            state = {name: backend.to_numpy(value) for name, value in state.items()}
            return state, [backend.to_numpy(output) for output in outputs]

    def call(self, function, *arrays):
        """`function(xp, *arrays)`, which returns one array or a tuple of them."""

        def step(xp, state, inputs):
            result = function(xp, *inputs.values())
            return {}, result if isinstance(result, tuple) else (result,)

        inputs = {f"x{index}": array for index, array in enumerate(arrays)}
        outputs = self.run(step, {}, inputs, arrays[0].dtype.name)[1]
        return outputs[0] if len(outputs) == 1 else outputs


def named(name):
    return lambda dtype: contextlib.nullcontext(find_backend(name))


class StrictBackend(Backend):
    """A fake device: mixing in a host array, or leaving out `device=`, is an error."""

    def to_numpy(self, array):
        return np.array(array.to_device(self.xp.Device("CPU_DEVICE")))


def strict(dtype):
    xp = importlib.import_module("array_api_strict")
    return contextlib.nullcontext(StrictBackend(xp, xp.Device("device1")))


def torch(dtype):
    return contextlib.nullcontext(find_backend(importlib.import_module("torch")))


@contextlib.contextmanager
def jax(dtype):
    """float32 runs in JAX's default mode, which has no 64-bit types."""
    with importlib.import_module("jax").enable_x64(dtype == "float64"):
        yield find_backend(importlib.import_module("jax.numpy"))


@contextlib.contextmanager
def gpu(dtype):
    """The cases' products are small, so they are generated. In float64, cuBLAS gets them all."""
    backend = find_backend("cupy")
    if dtype == "float64":
        backend.library_work = 0
    yield backend


@contextlib.contextmanager
def emulated(dtype):
    with emulated_gpus(), gpu(dtype) as backend:
        yield backend


EAGER = Target("numpy", named("numpy"))
COMPILED = Target("numpy-compiled", named("numpy"), compiled=True)
TARGETS = [
    EAGER,
    COMPILED,
    Target("strict", strict),
    Target("torch", torch, marks=("torch",)),
    Target("jax", jax, marks=("jax",)),
    Target("cupy-emulated", emulated, marks=("cuda_offline",)),
    Target("cupy-emulated-compiled", emulated, compiled=True, marks=("cuda_offline",)),
    Target("cupy", named("cupy"), marks=("gpu",)),
    Target("cupy-compiled", gpu, compiled=True, marks=("gpu",)),
]


def _param(target, *values):
    marks = [getattr(pytest.mark, mark) for mark in target.marks]
    return pytest.param(target, *values, marks=marks, id="-".join([target.name, *values]))


on_every_target = pytest.mark.parametrize("target", [_param(target) for target in TARGETS])
on_every_target_but_jax = pytest.mark.parametrize(
    "target", [_param(target) for target in TARGETS if target.name != "jax"]
)
"""For long passes: run eagerly, JAX compiles each of their operations."""
on_every_target_and_dtype = pytest.mark.parametrize(
    ("target", "dtype"), [_param(t, dtype) for t in TARGETS for dtype in ("float32", "float64")]
)
