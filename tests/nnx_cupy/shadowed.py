"""A backend for CuPy under `stubbed_cuda`, whose kernels compute nothing.

`fit` reads results, such as the loss, to decide what to do next. So each program, `xp` call and
operator runs on CuPy and on NumPy, and NumPy's values are written into CuPy's results, which must
have the same shapes and dtypes. Importing this module changes `cupy.ndarray` for good.
"""

import ctypes
from dataclasses import dataclass

import cupy
import numpy as np
from array_api_compat import numpy as numpy_namespace

from nnx.backend import Backend, Program
from nnx_cupy import namespace
from nnx_cupy.backend import CupyBackend

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
OPERATORS = [
    *(f"__{name}__" for name in (*ARITHMETIC, "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")),
    *(f"__r{name}__" for name in ARITHMETIC),
    "__setitem__",
]


def on_host(value):
    """`value`, with each CuPy array replaced by a NumPy view of the same memory."""
    if isinstance(value, list | tuple):
        return type(value)(map(on_host, value))
    if isinstance(value, dict):
        return {key: on_host(item) for key, item in value.items()}
    if not isinstance(value, cupy.ndarray):
        return value
    block = value.data.mem
    memory = (ctypes.c_char * block.size).from_address(block.ptr)
    return np.ndarray(value.shape, value.dtype, memory, value.data.ptr - block.ptr, value.strides)


def fill_in(result, expected):
    if isinstance(result, list | tuple):
        for pair in zip(result, expected, strict=True):
            fill_in(*pair)
    elif isinstance(result, cupy.ndarray):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        on_host(result)[...] = expected


def shadowed(function, numpy_function):
    def call(*args, **kwargs):
        result = function(*args, **kwargs)
        kwargs.pop("device", None)
        with np.errstate(all="ignore"):
            fill_in(result, numpy_function(*on_host(args), **on_host(kwargs)))
        return result

    return call


for _method in OPERATORS:
    setattr(
        cupy.ndarray,
        _method,
        shadowed(getattr(cupy.ndarray, _method), getattr(np.ndarray, _method)),
    )


class ShadowedNamespace:
    """For the calls that a model makes outside its programs."""

    def __init__(self, xp):
        self.xp = xp

    def __getattr__(self, name):
        function = getattr(self.xp, name)
        if not callable(function) or isinstance(function, type) or name.startswith(("_", "nnx_")):
            return function
        return shadowed(function, getattr(numpy_namespace, name))


# Eager gathers read back whether their indices were in range, so those need real values too.
namespace.standard = ShadowedNamespace(namespace.standard)


@dataclass
class ShadowedProgram:
    program: Program
    reference: Program

    def bind(self, state, fixed):
        run = self.program.bind(state, fixed)

        def run_both(*inputs, repeat=1):
            host_state = {name: values.copy() for name, values in on_host(state).items()}
            expected = self.reference.bind(host_state, on_host(fixed))(
                *on_host(inputs), repeat=repeat
            )
            outputs = run(*inputs, repeat=repeat)
            fill_in(outputs, expected)
            for name, values in host_state.items():
                fill_in(state[name], values)
            return outputs

        return run_both


class ShadowedBackend(CupyBackend):
    def __init__(self):
        super().__init__(None, "float32")
        self.plain, self.reference = CupyBackend(None, "float32"), Backend(numpy_namespace)
        self.xp = ShadowedNamespace(self.xp)

    def eager(self, *step):
        return ShadowedProgram(self.plain.eager(*step), self.reference.eager(*step))

    def compile(self, *step):
        return ShadowedProgram(super().compile(*step), self.reference.eager(*step))
