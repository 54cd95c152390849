"""How each dtype and each scalar operation is written in CUDA C++."""

import math
import struct
from collections.abc import Sequence

from nnx.compiler import ops

FLOAT_TYPES = {"float16": "float", "float32": "float", "float64": "double"}
"""A float16 is worked on as a float, and rounded after each operation, as in NumPy."""

WRAPPING = {"add": "+", "subtract": "-", "multiply": "*"}
OPERATORS = {
    **WRAPPING,
    **{"divide": "/", "equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"},
}
PRELUDE_FUNCTIONS = {
    "maximum": "maximum",
    "minimum": "minimum",
    "floor_divide": "floor_divide",
    "remainder": "floor_remainder",
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
}
C_NAMES = {"abs": "fabs", "round": "rint"}


def register_type(dtype: str) -> str:
    return FLOAT_TYPES.get(dtype, dtype)


def memory_type(dtype: str) -> str:
    return "__half" if dtype == "float16" else register_type(dtype)


def from_memory(text: str, dtype: str) -> str:
    return f"__half2float({text})" if dtype == "float16" else text


def to_memory(text: str, dtype: str) -> str:
    return f"__float2half({text})" if dtype == "float16" else text


def rounded(text: str, dtype: str) -> str:
    return from_memory(to_memory(text, dtype), dtype)


def constant(value: float, dtype: str) -> str:
    if dtype == "bool":
        return "true" if value else "false"
    if not ops.is_float(dtype):
        # The least int64 has no literal, and the greatest uint64 needs a suffix.
        return f"{dtype}({value})" if abs(value) < 2**63 else f"{dtype}({value % 2**64}ull)"
    if math.isfinite(value):
        return repr(float(value)) + _suffix(dtype)
    (bits,) = struct.unpack("I", struct.pack("f", value))
    return f"__uint_as_float({bits:#x}u)"


def cast(text: str, source: str, dtype: str) -> str:
    if (source, dtype) == ("float64", "float16"):  # rounding to float first would round twice
        return from_memory(f"__double2half({text})", dtype)
    return rounded(f"{register_type(dtype)}({text})", dtype)


def operation(op: str, dtype: str, args: Sequence[str]) -> str:
    """A map of `nnx.compiler.ops` other than `astype`, whose result is of `dtype`."""
    if op == "where":
        return "{} ? {} : {}".format(*args)
    if op in PRELUDE_FUNCTIONS:
        return f"{PRELUDE_FUNCTIONS[op]}({', '.join(args)})"
    if not ops.is_float(dtype):
        # Signed overflow is undefined in C++, and hashes rely on it wrapping.
        unsigned = "uint64" if dtype.endswith("64") else "uint32"
        if op in WRAPPING:
            return f"{dtype}({unsigned}({args[0]}) {WRAPPING[op]} {unsigned}({args[1]}))"
        if op in ("negative", "abs"):
            negative = f"{dtype}(0 - {unsigned}({args[0]}))"
            if op == "negative":
                return negative
            return f"{args[0]} < 0 ? {negative} : {args[0]}" if ops.is_signed(dtype) else args[0]
    if op == "negative":
        return f"-{args[0]}"
    if op in OPERATORS:
        return rounded(f" {OPERATORS[op]} ".join(args), dtype)
    return rounded(function(C_NAMES.get(op, op), dtype, args), dtype)


def function(name: str, dtype: str, args: Sequence[str]) -> str:
    """A call of the C maths library."""
    return f"{name}{_suffix(dtype)}({', '.join(args)})"


def _suffix(dtype: str) -> str:
    """What C adds to a literal or a function's name for single precision."""
    return "" if dtype == "float64" else "f"
