"""The operations that a graph may hold, by kind. Passes look at the kind, backends at the name."""

from typing import Literal

Kind = Literal["leaf", "map", "view", "reduce", "matmul", "gather", "assemble", "control"]

COMPARISONS = ("equal", "not_equal", "less", "less_equal")
ROUNDINGS = ("floor", "ceil", "trunc", "round")
BITWISE = (
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
    *("bitwise_left_shift", "bitwise_right_shift"),
)
FLOAT_FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"),
)
FLOAT_PAIRS = ("divide", "pow", "atan2", "copysign", "fmod")
ARITHMETIC = ("add", "subtract", "multiply", "maximum", "minimum")
INTEGER_PAIRS = ("floor_divide", "remainder")  # 0 when dividing by 0, as in NumPy

MAPS = (
    *ARITHMETIC,
    *COMPARISONS,
    *ROUNDINGS,
    *BITWISE,
    *FLOAT_FUNCTIONS,
    *FLOAT_PAIRS,
    *INTEGER_PAIRS,
    *("negative", "abs", "where", "astype"),
)
"""The elementwise operations, of kind "map", with NumPy's meaning and operands of one shape."""

REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
"""Each reduction and the operation that combines two of its partial results. `attr` is the axes."""

KINDS: dict[str, Kind] = {
    "input": "leaf",  # attr: its name
    "full": "leaf",  # attr: the bytes of the one value
    "literal": "leaf",  # attr: the bytes of all values
    "arange": "leaf",  # 0, 1, 2, ...
    **dict.fromkeys(MAPS, "map"),
    "reshape": "view",
    "broadcast": "view",  # stretches axes of length 1; the rank stays
    "permute": "view",  # attr: the axes
    "slice": "view",  # attr: (start, step) for each axis
    "windows": "view",  # attr: (stride, dilation)
    **dict.fromkeys(REDUCTIONS, "reduce"),
    "matmul": "matmul",  # (..., m, k) @ (..., k, n), with equal leading axes
    "take": "gather",  # (source, int64 indices that are in range); attr: the axis
    "concat": "assemble",  # attr: the axis
    "scatter_add": "assemble",  # (int64 indices that are in range, values); attr: see scatters.py
    "scan": "control",  # (*carry, *xs, *captured); attr: a graph.Scan
    "item": "control",  # attr: which of a scan's (*carry, *ys)
    "guard": "control",  # (x, a boolean scalar): x, or an IndexError; guards.py removes it
    "all_reduce": "control",  # attr: the process group
    # These exist only while a derivative is taken. No pass or backend sees them.
    "sloped": "control",  # (y, *arguments): y; attr: a function for its slope by each argument
    "tagged": "control",  # (y, *inputs): y, which has a written backward pass; attr: a name
    "collective": "control",  # attr: a function that sums an outer array over the processes
}


def is_float(dtype: str) -> bool:
    return dtype.startswith("float")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("int")


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("int", "uint"))


def operand_count(op: str) -> int:
    """Of an elementwise operation."""
    if op == "where":
        return 3
    return 2 if op in (*ARITHMETIC, *COMPARISONS, *BITWISE, *FLOAT_PAIRS, *INTEGER_PAIRS) else 1


def accepts(op: str, dtype: str) -> bool:
    """Whether an elementwise operation is defined for operands of `dtype`."""
    if op in (*ROUNDINGS, *FLOAT_FUNCTIONS, *FLOAT_PAIRS):
        return is_float(dtype)
    if op in (*INTEGER_PAIRS, "bitwise_left_shift", "bitwise_right_shift"):
        return is_integer(dtype)
    if op in BITWISE:
        return not is_float(dtype)
    if op in ("add", "subtract", "multiply", "negative"):
        return dtype != "bool"
    return True
