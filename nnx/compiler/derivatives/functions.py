"""The derivatives that users take of their own functions."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from nnx.arrays import Array, Namespace
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.forward import jvp
from nnx.compiler.derivatives.reverse import vjp
from nnx.compiler.traced import Traced
from nnx.errors import InputError

Function = Callable[[Array], Array]

can_retrace = ContextVar("can_retrace", default=False)
"""True while a layer or a loss runs, which its caller would trace on `NeedsTrace`."""


class NeedsTrace(Exception):
    """Eager code asked for a derivative. The `xp` and the weights that `f` uses must be traced."""


def grad(f: Function) -> Function:
    """The function that gives the gradient of `sum(f(x))` by `x`, in the shape of `x`.

    `f` takes one array and is traced. Derivatives nest, and training goes through them.
    """

    def gradient(x: Array) -> Array:
        xp, x = _with_namespace(x)
        return vjp(xp, lambda x: [_output(f, x)], [x], [1.0])[1][0]

    return gradient


def derivative(f: Function, column: int) -> Function:
    """The function that gives the derivative of each row of `f(x)` by that row's `x[..., column]`.

    The result has the shape of `f(x)`, whose rows must not affect each other. `f` is as for `grad`.
    """

    def slopes(x: Array) -> Array:
        xp, x = _with_namespace(x)
        width = x.shape[-1] if x.ndim else 0
        if not isinstance(column, int | np.integer) or not -width <= column < width:
            raise InputError(
                f"derivative: x of shape {tuple(x.shape)} has no column {column!r}; "
                "give the number of an entry of its last axis"
            )
        unit = xp.broadcast_to(xp.arange(width) == int(column) % width, x.shape)
        return jvp(xp, lambda x: [_output(f, x)], [x], [unit])[1][0]

    return slopes


def _with_namespace(x: Any) -> tuple[Namespace, Array]:
    if isinstance(x, Traced):
        return tracing, x
    if can_retrace.get():
        raise NeedsTrace
    return np, np.asarray(x)


def _output(f: Function, x: Array) -> Array:
    y = f(x)
    if not isinstance(y, Traced | np.ndarray) or y.dtype.kind != "f":
        got = y.dtype if isinstance(y, Traced | np.ndarray) else f"a {type(y).__name__}"
        raise InputError(
            f"the function gave {got}, and only floating-point values have derivatives; "
            "return one array of floats"
        )
    return y
