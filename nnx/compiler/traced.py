"""The traced array, which records operations instead of doing them."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from nnx.arrays import DTYPES, Shape
from nnx.compiler import build
from nnx.compiler.graph import Node, node
from nnx.errors import TraceError

EAGER_REMEDY = "or pass compile=False to run eagerly"


@functools.cache
def namespace() -> Any:
    """The tracing namespace, which imports this module."""
    return importlib.import_module("nnx.compiler.namespace")


def _operator(name: str, reflected: bool = False) -> Callable[..., "Traced"]:
    def method(*operands: Any) -> "Traced":
        if reflected:
            operands = operands[::-1]
        return getattr(namespace(), name)(*operands)

    return method


def _holds_integers(key: Any) -> bool:
    return (key.dtype if isinstance(key, Traced) else np.asarray(key).dtype).kind in "iu"


class Traced:
    """An array whose shape and dtype are known, but whose values exist only when code runs."""

    __slots__ = ("node",)
    __array_ufunc__ = None  # makes NumPy operands defer to the reflected operators below
    device = "traced"

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.node.dtype)

    @property
    def T(self) -> "Traced":
        return namespace().permute_dims(self, range(self.ndim)[::-1])

    @property
    def mT(self) -> "Traced":
        return namespace().matrix_transpose(self)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return namespace()

    def nnx_with_slopes(self, slopes: tuple[Any, ...], arguments: Sequence[Any]) -> "Traced":
        """As `nnx.kernels.slopes.declare_slopes`. Only a derivative's graph records them."""
        if not build.derivative_depth.get() or self.dtype.kind != "f":
            return self
        operands = (build.broadcast(as_node(x, self.dtype), self.shape) for x in arguments)
        return Traced(node("sloped", (self.node, *operands), self.shape, self.node.dtype, slopes))

    def __repr__(self) -> str:
        return f"Traced({self.node.dtype}{list(self.shape)})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Traced":
        keys = list(key) if isinstance(key, tuple) else [key]
        unindexed = self.ndim - sum(k is not None and k is not ... for k in keys)
        if unindexed < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        if all(k is None or k is ... or isinstance(k, int | np.integer | slice) for k in keys):
            ellipsis = keys.index(...) if ... in keys else len(keys)
            keys[ellipsis : ellipsis + 1] = [slice(None)] * unindexed
            return self._slice(keys)
        if all(map(_holds_integers, keys)):
            return namespace().take_at(self, keys)
        raise TraceError(
            "a traced array cannot be indexed by a mask, or by an array beside a slice; "
            f"use xp.take or xp.where, {EAGER_REMEDY}"
        )

    def _slice(self, keys: list[Any]) -> "Traced":
        """`keys` has an integer or a slice for each axis, and None for each new one."""
        ranges: list[range] = []
        shape = []
        for key in keys:
            if key is None:
                shape.append(1)
                continue
            chosen = range(self.shape[len(ranges)])[key]
            if isinstance(key, slice):
                ranges.append(chosen)
                shape.append(len(chosen))
            else:
                ranges.append(range(chosen, chosen + 1))
        return Traced(build.reshape(build.select(self.node, ranges), tuple(shape)))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TraceError(
            f"a traced array cannot be written to; use xp.where or xp.concat, {EAGER_REMEDY}"
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a traced array has no {name!r}: use the functions of xp, "
            f"as in xp.sum(x) for x.sum(), {EAGER_REMEDY}"
        )

    def _no_value(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TraceError(
            "the values of a traced array are unknown while a step is compiled, so it cannot "
            "be used in `if`, float(), int() or NumPy's functions; "
            f"use xp.where and the other functions of xp, {EAGER_REMEDY}"
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = __dlpack__ = _no_value

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__ = _operator("bitwise_left_shift")
    __rlshift__ = _operator("bitwise_left_shift", True)
    __rshift__ = _operator("bitwise_right_shift")
    __rrshift__ = _operator("bitwise_right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")


def as_node(x: Any, dtype: Any = None) -> Node:
    """The node of a traced array, or of host values, which become constants of the graph."""
    if isinstance(x, Traced):
        return x.node if dtype is None else build.astype(x.node, build.dtype_name(dtype))
    with np.errstate(over="ignore"):
        values = np.asarray(x, dtype)
    if build.dtype_name(values.dtype) not in DTYPES:
        raise TraceError(f"expected real numbers or an array of them, got {x!r}")
    return build.literal(values)


def common_dtype(*operands: Any) -> np.dtype:
    """NumPy's promotion, under which a Python number takes the dtype of the array beside it."""
    return np.result_type(*(x.dtype if isinstance(x, Traced) else x for x in operands))
