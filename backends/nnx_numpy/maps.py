"""The IR for each elementwise operation, with NumPy's results at the edges."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from nnx.compiler.ops import is_float, is_signed
from nnx_numpy import functions
from nnx_numpy.ir import Reg
from nnx_numpy.vectors import ITEM_BYTES


def apply(op: str, dtype: str, *args: Reg) -> Reg:
    """The elementwise operation `op`, whose result is of `dtype`."""
    if op != "where":
        args = tuple(_widen_half(x) if x.dtype == "float16" else x for x in args)
    return astype(args[0], dtype) if op == "astype" else MAPS[op](*args)


def astype(x: Reg, dtype: str) -> Reg:
    if x.dtype == dtype:
        return x
    widens = x.dtype == "bool" or ITEM_BYTES[dtype] > ITEM_BYTES[x.dtype]
    if is_float(x.dtype) and is_float(dtype):
        return x.convert("fpext" if widens else "fptrunc", dtype)
    if is_float(dtype):
        return x.convert("sitofp" if is_signed(x.dtype) else "uitofp", dtype)
    if is_float(x.dtype):
        return _to_integer(x, dtype)
    if widens:
        return x.convert("sext" if is_signed(x.dtype) else "zext", dtype)
    return x.convert("trunc" if ITEM_BYTES[dtype] < ITEM_BYTES[x.dtype] else "bitcast", dtype)


def _to_integer(x: Reg, dtype: str) -> Reg:
    """NaN, or a value that does not fit, becomes the integer that is furthest from 0.

    LLVM leaves that undefined, but two kernels that check and use one index must agree on it.
    """
    limits = np.iinfo(dtype)
    below_top = x < float(limits.max + 1)
    if is_signed(dtype):
        fits = (x >= float(limits.min)) & below_top
        return x.fn.select(fits, x.convert("fptosi", dtype), limits.min)
    return x.fn.select((x > -1.0) & below_top, x.convert("fptoui", dtype), limits.max)


def _widen_half(x: Reg) -> Reg:
    """float16 to float32 with integer operations, which every processor has."""
    fn = x.fn
    bits = x.convert("sext", "int32")
    magnitude = bits & 0x7FFF
    shifted = magnitude << 13  # float32 has 13 more bits of fraction
    # The exponent's bias goes from 15 to 127. That of infinity and NaN goes from 31 to 255.
    rebias = fn.select(magnitude >= 0x7C00, fn.constant(224 << 23, "int32"), 112 << 23)
    normal = shifted + rebias
    subnormal = magnitude.convert("sitofp", "float32") * 2.0**-24
    unsigned = fn.select(magnitude < 0x400, subnormal.bits("int32"), normal)
    sign = bits & -(2**31)
    return (unsigned | sign).bits("float32")


def _extreme(beats: Callable[[Reg, Reg], Reg], a: Reg, b: Reg) -> Reg:
    best = a.fn.select(beats(b, a), b, a)  # one instruction, which keeps a NaN in `a`
    return a.fn.select(b.differs(b), b, best) if is_float(a.dtype) else best


def _negative(x: Reg) -> Reg:
    return x.fn.pure(f"fneg {x}", x.dtype, x.lanes) if is_float(x.dtype) else 0 - x


def _abs(x: Reg) -> Reg:
    return x.fn.intrinsic("fabs", x) if is_float(x.dtype) else x.fn.select(x < 0, 0 - x, x)


def _divmod(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """Python's rounding, avoiding the divisors that can trap: 0, and -1, which can overflow."""
    fn = a.fn
    zero = b.equals(0)
    negates = b.equals(-1 if is_signed(b.dtype) else 0)
    safe = fn.select(zero | negates, 1, b)
    quotient, rest = a // safe, a % safe
    rounded_up = rest.differs(0) & ((rest ^ b) < 0)
    quotient = fn.select(negates, 0 - a, fn.select(rounded_up, quotient - 1, quotient))
    return fn.select(zero, 0, quotient), fn.select(rounded_up, rest + b, rest)


def _shift(shift: Callable[[Reg, Reg | int], Reg], a: Reg, b: Reg) -> Reg:
    """Shifting by the whole width or more leaves only zeros, or copies of the sign bit."""
    last = 8 * ITEM_BYTES[a.dtype] - 1
    return a.fn.select((b >= 0) & (b <= last), shift(a, b), shift(shift(a, last), 1))


def _intrinsic(name: str) -> Callable[..., Reg]:
    return lambda *args: args[0].fn.intrinsic(name, *args)


MAPS: dict[str, Callable[..., Reg]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "negative": _negative,
    "abs": _abs,
    "maximum": functools.partial(_extreme, operator.gt),
    "minimum": functools.partial(_extreme, operator.lt),
    "equal": Reg.equals,
    "not_equal": Reg.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "where": lambda condition, a, b: a.fn.select(condition, a, b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": functools.partial(_shift, operator.lshift),
    "bitwise_right_shift": functools.partial(_shift, operator.rshift),
    "round": _intrinsic("rint"),
    **{name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{name: _intrinsic(name) for name in ("sqrt", "floor", "ceil", "trunc", "copysign")},
    # These call the C library for each lane.
    **{name: _intrinsic(name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
    **{name: _intrinsic(name) for name in ("sinh", "cosh", "pow", "log2", "log10")},
    "fmod": operator.mod,
}

CYCLES = {"divide": 3, "sqrt": 5, "exp": 6, "expm1": 12, "tanh": 9, "log": 12, "log1p": 16}
CYCLES |= {"constant": 0, "floor_divide": 10, "remainder": 10}
"""Rough times for one vector, for choosing between loops. The rest take half a cycle."""
