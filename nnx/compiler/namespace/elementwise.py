"""Traced elementwise functions: the graph's own, and the rest of the standard written in them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnx.compiler import build
from nnx.compiler.traced import Traced, as_node, common_dtype
from nnx.kernels.slopes import Slope, declare_slopes, stop_gradient


def _slopes(*slopes: Slope) -> Callable[[Callable[..., Traced]], Callable[..., Traced]]:
    """For a function whose exact or stable form has kinks that the function itself has not."""
    return lambda function: lambda *args: declare_slopes(function(*args), slopes, args)


def _apply(op: str, *nodes: Any) -> Traced:
    """`op` on the nodes, broadcast to one shape."""
    shapes = {x.shape for x in nodes} - {()}
    shape = np.broadcast_shapes(*shapes) if len(shapes) != 1 else shapes.pop()
    return Traced(build.elementwise(op, *(build.broadcast(x, shape) for x in nodes)))


def _op(op: str) -> Callable[..., Traced]:
    """The function of `xp` that records one elementwise operation of the graph."""
    function = np.rint if op == "round" else getattr(np, op)  # np.round is not a ufunc

    def traced(*operands: Any) -> Traced:
        # NumPy decides which dtype the work is done in, and which dtypes make no sense.
        given = (common_dtype(*operands),) * len(operands)
        dtype = function.resolve_dtypes((*given, None))[0]
        return _apply(op, *(as_node(x, dtype) for x in operands))

    return traced


def _rounding(op: str) -> Callable[[Traced], Traced]:
    return lambda x: _op(op)(x) if x.dtype.kind == "f" else x


def _comparison(op: str) -> Callable[..., Traced]:
    compare = _op(op)

    def traced(a: Any, b: Any, /) -> Traced:
        dtype = common_dtype(a, b)
        return compare(_comparable(a, dtype), _comparable(b, dtype))

    return traced


def _comparable(x: Any, dtype: np.dtype) -> Any:
    """A Python integer outside `dtype`, such as -100 beside uint8 labels, acts as an infinity."""
    if type(x) is int and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if not limits.min <= x <= limits.max:
            return np.float64(math.inf if x > 0 else -math.inf)
    return x


bitwise_and, bitwise_or, bitwise_xor = map(_op, ("bitwise_and", "bitwise_or", "bitwise_xor"))
bitwise_left_shift, bitwise_right_shift = map(_op, ("bitwise_left_shift", "bitwise_right_shift"))
subtract, divide, negative, abs = map(_op, ("subtract", "divide", "negative", "abs"))
maximum, minimum, atan2, copysign = map(_op, ("maximum", "minimum", "atan2", "copysign"))
equal, not_equal, less, less_equal = map(_comparison, ("equal", "not_equal", "less", "less_equal"))
floor, ceil, trunc, round = map(_rounding, ("floor", "ceil", "trunc", "round"))
sqrt, exp, expm1 = map(_op, ("sqrt", "exp", "expm1"))
log, log1p, log2, log10 = map(_op, ("log", "log1p", "log2", "log10"))
sin, cos, tan, asin, acos, atan = map(_op, ("sin", "cos", "tan", "asin", "acos", "atan"))
sinh, cosh, tanh = map(_op, ("sinh", "cosh", "tanh"))


def add(a: Any, b: Any, /) -> Traced:
    """As in NumPy, the sum of booleans is `or`."""
    return _op("bitwise_or" if common_dtype(a, b).kind == "b" else "add")(a, b)


def multiply(a: Any, b: Any, /) -> Traced:
    return _op("bitwise_and" if common_dtype(a, b).kind == "b" else "multiply")(a, b)


def where(condition: Any, a: Any, b: Any, /) -> Traced:
    dtype = common_dtype(a, b)
    return _apply("where", as_node(condition, bool), as_node(a, dtype), as_node(b, dtype))


def greater(a: Any, b: Any, /) -> Traced:
    return less(b, a)


def greater_equal(a: Any, b: Any, /) -> Traced:
    return less_equal(b, a)


def _as_bool(x: Any) -> Traced:
    return Traced(as_node(x, bool))


def logical_and(a: Any, b: Any, /) -> Traced:
    return _as_bool(a) & _as_bool(b)


def logical_or(a: Any, b: Any, /) -> Traced:
    return _as_bool(a) | _as_bool(b)


def logical_xor(a: Any, b: Any, /) -> Traced:
    return _as_bool(a) ^ _as_bool(b)


def logical_not(x: Any, /) -> Traced:
    return logical_xor(x, True)


def bitwise_invert(x: Traced, /) -> Traced:
    return x ^ ~x.dtype.type(0)


def fmod(a: Any, b: Any, /) -> Traced:
    """The exact remainder with the sign of `a`. Only the graph's floats have it."""
    if common_dtype(a, b).kind != "f":
        raise TypeError("fmod takes floats; use xp.remainder for integers")
    return _op("fmod")(a, b)


def _float_divmod(a: Any, b: Any) -> tuple[Traced, Traced]:
    """From the exact remainder, since `a / b` may round up to a whole number, as 1 / 0.1 does."""
    rest = fmod(a, b)
    b = Traced(as_node(b, rest.dtype))
    quotient = round((a - rest) / b)
    rounded_up = (rest != 0) & ((rest < 0) != (b < 0))
    quotient = where(b == 0, a / b, where(rounded_up, quotient - 1, quotient))
    rest = copysign(where(rounded_up, rest + b, rest), b)
    return stop_gradient(quotient), declare_slopes(rest, _REMAINDER_SLOPES, (a, b))


_REMAINDER_SLOPES = (lambda xp, y, a, b: xp.ones_like(y), lambda xp, y, a, b: -(a // b))


def floor_divide(a: Any, b: Any, /) -> Traced:
    if common_dtype(a, b).kind == "f":
        return _float_divmod(a, b)[0]
    return _op("floor_divide")(a, b)


def remainder(a: Any, b: Any, /) -> Traced:
    if common_dtype(a, b).kind == "f":
        return _float_divmod(a, b)[1]
    return _op("remainder")(a, b)


def pow(x: Any, exponent: Any, /) -> Traced:
    dtype = common_dtype(x, exponent)
    if isinstance(exponent, int | float):
        x = Traced(as_node(x, dtype))
        if exponent in (1, 2, 3, 4):
            return math.prod([x] * int(exponent))  # type: ignore[return-value]
        if exponent in (0.5, -0.5):
            return sqrt(x) if exponent > 0 else 1 / sqrt(x)
    if dtype.kind != "f":
        if isinstance(exponent, int) and exponent < 0:
            raise ValueError("integers have no negative powers; convert them with xp.astype")
        return _integer_power(Traced(as_node(x, dtype)), Traced(as_node(exponent, dtype)))
    return _op("pow")(x, exponent)


def _integer_power(x: Traced, exponent: Traced) -> Traced:
    """By repeated squaring, which is exact. The steps that a constant exponent skips fold away."""
    result = Traced(build.full(1, (), x.node.dtype))
    for bit in range(8 * x.dtype.itemsize):
        result = where((exponent >> bit) & 1, result * x, result)
        x = x * x
    return result


def positive(x: Traced, /) -> Traced:
    return x


real = conj = positive


def square(x: Traced, /) -> Traced:
    return x * x


def reciprocal(x: Traced, /) -> Traced:
    return 1 / x


def sign(x: Traced, /) -> Traced:
    if x.dtype.kind == "u":
        return where(x > 0, 1, x)
    return stop_gradient(where(x > 0, 1, where(x < 0, -1, x)))


def signbit(x: Traced, /) -> Traced:
    return copysign(1.0, x) < 0


def clip(x: Traced, /, min: Any = None, max: Any = None) -> Traced:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def isnan(x: Traced, /) -> Traced:
    return not_equal(x, x)


def isinf(x: Traced, /) -> Traced:
    return equal(abs(x), math.inf)


def isfinite(x: Traced, /) -> Traced:
    return abs(x) < math.inf


def _as_floats(*operands: Any) -> list[Traced]:
    """The operands in the one dtype in which NumPy would take their square roots."""
    dtype = np.result_type(common_dtype(*operands), "float16")
    return [Traced(as_node(x, dtype)) for x in operands]


@_slopes(
    lambda xp, y, a, b: a / where(y == 0, 1.0, y), lambda xp, y, a, b: b / where(y == 0, 1.0, y)
)
def hypot(a: Any, b: Any, /) -> Traced:
    a, b = _as_floats(a, b)
    # Squaring only the ratio keeps large and small values in range.
    large, small = maximum(abs(a), abs(b)), minimum(abs(a), abs(b))
    ratio = where(large == small, 1, small / large)
    return where(isinf(a) | isinf(b), math.inf, large * sqrt(1 + ratio * ratio))


def _log1p_unless_large(magnitude: Traced, argument: Traced) -> Traced:
    """log1p(argument). That may overflow for a large `magnitude`, and is log(2 × magnitude)."""
    return where(magnitude < 2.0**28, log1p(argument), log(magnitude) + math.log(2))


@_slopes(lambda xp, y, x: 1 / hypot(x, 1.0))
def asinh(x: Traced, /) -> Traced:
    magnitude = abs(*_as_floats(x))
    squared = magnitude * magnitude
    argument = magnitude + squared / (1 + sqrt(1 + squared))
    return copysign(_log1p_unless_large(magnitude, argument), x)


def acosh(x: Traced, /) -> Traced:
    (x,) = _as_floats(x)
    return _log1p_unless_large(x, x - 1 + sqrt(x - 1) * sqrt(x + 1))


@_slopes(lambda xp, y, x: 1 / ((1 - x) * (1 + x)))
def atanh(x: Traced, /) -> Traced:
    magnitude = abs(*_as_floats(x))
    return copysign(0.5 * log1p(2 * magnitude / (1 - magnitude)), x)


@_slopes(lambda xp, y, a, b: exp(a - y), lambda xp, y, a, b: exp(b - y))
def logaddexp(a: Any, b: Any, /) -> Traced:
    a, b = _as_floats(a, b)
    # Equal infinities would make a - b NaN.
    return maximum(a, b) + log1p(exp(where(equal(a, b), 0, -abs(a - b))))


@_slopes(lambda xp, y, a: xp.ones_like(y))
def _successor(x: Traced) -> Traced:
    """The next float up. Adding a little over half a spacing rounds to it."""
    info = np.finfo(x.dtype)
    eps, tiny = float(info.eps), float(info.smallest_normal)
    is_small = abs(x) < tiny / eps**2  # so that the spacing itself would underflow
    scaled = where(is_small, x / eps**2, x)
    moved = scaled + abs(scaled) * (eps / 2 * (1 + eps))
    moved = where(is_small, moved * eps**2, moved)
    moved = where(abs(x) < 2 * tiny, x + float(info.smallest_subnormal), moved)
    return where(x == -math.inf, float(info.min), moved)


def nextafter(a: Any, b: Any, /) -> Traced:
    a, b = _as_floats(a, b)
    moved = where(a < b, _successor(a), -_successor(-a))
    return where(isnan(b), math.nan, where(a == b, copysign(a, b), moved))
