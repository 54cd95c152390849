"""Each elementwise operation of the graph in ONNX's operations, with NumPy's meaning."""

import math
from collections.abc import Callable
from typing import Any

from nnx.compiler.ops import is_signed
from nnx.export.onnx.writer import Writer

Map = Callable[..., str]
"""`(writer, the operands' dtype, *operands) -> result`."""


def _direct(op: str, on_booleans: str | None = None, **attributes: Any) -> Map:
    def write(w: Writer, dtype: str, *operands: str) -> str:
        return w(on_booleans if on_booleans and dtype == "bool" else op, *operands, **attributes)

    return write


def _ordering(op: str) -> Map:
    def write(w: Writer, dtype: str, a: str, b: str) -> str:
        if dtype == "bool":  # ONNX orders only numbers
            a, b = w.cast(a, "int32"), w.cast(b, "int32")
        return w(op, a, b)

    return write


def _where(w: Writer, dtype: str, condition: str, a: str, b: str) -> str:
    if dtype == "bool":  # ONNX Runtime has no Where for booleans
        return w("Or", w("And", condition, a), w("And", w("Not", condition), b))
    return w("Where", condition, a, b)


def _negative(w: Writer, dtype: str, x: str) -> str:
    return w("Sub", w.constant(0, dtype), x) if dtype.startswith("uint") else w("Neg", x)


def _below_zero(w: Writer, dtype: str, x: str) -> str:
    return w("Less", x, w.constant(0, dtype))


def _trunc(w: Writer, dtype: str, x: str) -> str:
    return w("Where", _below_zero(w, dtype, x), w("Ceil", x), w("Floor", x))


def _expm1(w: Writer, dtype: str, x: str) -> str:
    """tanh(x / 2) (exp(x) + 1), which does not cancel near zero."""
    half = w("Tanh", w("Mul", x, w.constant(0.5, dtype)))
    return w("Mul", half, w("Add", w("Exp", x), w.constant(1, dtype)))


def _log1p(w: Writer, dtype: str, x: str) -> str:
    """log(u) x / (u - 1) with u = 1 + x: the quotient undoes the rounding of u."""
    one = w.constant(1, dtype)
    u = w("Add", x, one)
    is_x = w("Or", w("Equal", u, one), w("Equal", u, w.constant(math.inf, dtype)))
    return w("Where", is_x, x, w("Mul", w("Log", u), w("Div", x, w("Sub", u, one))))


def _log_to_base(base: int) -> Map:
    return lambda w, dtype, x: w("Div", w("Log", x), w.constant(math.log(base), dtype))


def _sign_bit(w: Writer, dtype: str, x: str) -> str:
    return _below_zero(w, dtype, w("Add", x, w("Reciprocal", x)))  # 1 / -0 is -inf


def _copysign(w: Writer, dtype: str, x: str, sign: str) -> str:
    unit = w("Where", _sign_bit(w, dtype, sign), w.constant(-1, dtype), w.constant(1, dtype))
    return w("Mul", w("Abs", x), unit)


def _atan2(w: Writer, dtype: str, y: str, x: str) -> str:
    zero, rise, run = w.constant(0, dtype), w("Abs", y), w("Abs", x)
    slope = w("Where", w("Equal", w("Add", rise, run), zero), zero, w("Div", rise, run))
    angle = w("Atan", slope)
    angle = w("Where", _sign_bit(w, dtype, x), w("Sub", w.constant(math.pi, dtype), angle), angle)
    return _copysign(w, dtype, angle, y)


def _nonzero(w: Writer, dtype: str, divisor: str) -> str:
    """1 in place of 0, by which a runtime must not divide."""
    return w("Add", divisor, w.cast(w("Equal", divisor, w.constant(0, dtype)), dtype))


def _remainder(w: Writer, dtype: str, a: str, b: str) -> str:
    return w("Mod", a, _nonzero(w, dtype, b))


def _floor_divide(w: Writer, dtype: str, a: str, b: str) -> str:
    """Div rounds towards zero, so give it an exact multiple."""
    quotient = w("Div", w("Sub", a, _remainder(w, dtype, a, b)), _nonzero(w, dtype, b))
    return w("Mul", quotient, w.cast(w.cast(b, "bool"), dtype))


def _shift(direction: str) -> Map:
    """BitShift takes only unsigned integers."""

    def shift(w: Writer, dtype: str, x: str, by: str) -> str:
        bits = w("BitShift", w.cast(x, "uint64"), w.cast(by, "uint64"), direction=direction)
        return w.cast(bits, dtype)

    def keeping_sign(w: Writer, dtype: str, x: str, by: str) -> str:
        if not is_signed(dtype):
            return shift(w, dtype, x, by)
        ones = w("Neg", w.cast(_below_zero(w, dtype, x), dtype))
        return w("BitwiseXor", shift(w, dtype, w("BitwiseXor", x, ones), by), ones)

    return shift if direction == "LEFT" else keeping_sign


_SAME_NAME = (
    *("abs", "floor", "ceil", "round", "sqrt", "exp", "log", "pow", "equal"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)

MAPS: dict[str, Map] = {
    **{name: _direct(name.capitalize()) for name in _SAME_NAME},
    "add": _direct("Add"),
    "subtract": _direct("Sub"),
    "multiply": _direct("Mul"),
    "divide": _direct("Div"),
    "maximum": _direct("Max", "Or"),
    "minimum": _direct("Min", "And"),
    "bitwise_and": _direct("BitwiseAnd", "And"),
    "bitwise_or": _direct("BitwiseOr", "Or"),
    "bitwise_xor": _direct("BitwiseXor", "Xor"),
    "bitwise_left_shift": _shift("LEFT"),
    "bitwise_right_shift": _shift("RIGHT"),
    "not_equal": lambda w, dtype, a, b: w("Not", w("Equal", a, b)),
    "less": _ordering("Less"),
    "less_equal": _ordering("LessOrEqual"),
    "where": _where,
    "negative": _negative,
    "trunc": _trunc,
    "expm1": _expm1,
    "log1p": _log1p,
    "log2": _log_to_base(2),
    "log10": _log_to_base(10),
    "fmod": _direct("Mod", fmod=1),
    "copysign": _copysign,
    "atan2": _atan2,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
}
