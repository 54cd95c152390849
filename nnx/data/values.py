"""Checks of the numbers in an array: finite, small enough for the model, or known ids."""

import numpy as np

from nnx.arrays import Array, Namespace
from nnx.backend import Backend
from nnx.data.convert import is_sparse, to_host
from nnx.data.frames import Columns, in_column
from nnx.errors import InputError

BLOCK = 1 << 16
"""Values checked at a time: few enough to stay in cache between two passes."""

LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}


def is_moderate(x: Array) -> bool:
    """A quick test, by sums of squares, that a host array has no NaN and nothing huge.

    False settles nothing. The sums are short, so that BLAS wakes no threads for them.
    """
    if not isinstance(x, np.ndarray):
        return False
    if x.size <= 8192:
        return float(np.vdot(x, x)) < 1e76
    if not x.flags.c_contiguous or x.dtype.char not in "fd":
        return False
    flat, whole = x.reshape(-1), x.size - x.size % 8192
    blocks = flat[:whole].reshape(-1, 8192)
    with np.errstate(all="ignore"):
        return float(np.vecdot(blocks, blocks).max()) < 1e76 and is_moderate(flat[whole:])


def check_finite(
    name: str, x: Array, backend: Backend, dtype: str, columns: Columns | None = None
) -> None:
    """Refuse NaN, infinity and numbers too large for `dtype`."""
    x = x.data if is_sparse(x) else x
    if not _is_float(backend, x) or is_moderate(x):
        return
    outlier = _first_outside(backend, x, -LARGEST[dtype], LARGEST[dtype], False, columns)
    if outlier:
        raise InputError(
            f"{name}: expected finite {dtype} values, not NaN or infinity, got {outlier}; "
            "fill in or drop such values"
        )


def check_ids(
    name: str, x: Array, backend: Backend, count: int, columns: Columns | None = None
) -> None:
    """Refuse all but the whole numbers below `count`."""
    x = x.data if is_sparse(x) else x
    outlier = _first_outside(backend, x, 0, count - 1, _is_float(backend, x), columns)
    if outlier:
        raise InputError(
            f"{name}: expected whole ids from 0 to {count - 1}, got {outlier}; "
            "map unknown symbols to one id, or enlarge the Embedding's vocabulary"
        )


def _is_float(backend: Backend, x: Array) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind == "f"
    return backend.xp.isdtype(x.dtype, "real floating")


def _first_outside(
    backend: Backend, x: Array, low: float, high: float, whole: bool, columns: Columns | None
) -> str | None:
    """The first value that is out of range or, with `whole`, a fraction, and where it is."""
    if not x.shape[0]:
        return None
    on_host = isinstance(x, np.ndarray)
    rows = max(BLOCK * len(x) // x.size, 1) if on_host else x.shape[0]
    for start in range(0, x.shape[0], rows):
        block = x[start : start + rows, ...]
        with backend.active():
            if _is_within(np if on_host else backend.xp, block, low, high, whole):
                continue
        values = to_host(backend, block).astype(np.float64)
        good = (values >= low) & (values <= high) & (not whole or values == np.floor(values))
        row, *rest = np.argwhere(~good)[0].tolist()
        place = [start + row, *rest]
        return f"{values[row, *rest]:g} at index {place}{in_column(columns, place)}"
    return None


def _is_within(xp: Namespace, x: Array, low: float, high: float, whole: bool) -> bool:
    inside = low <= float(xp.min(x)) and float(xp.max(x)) <= high
    return inside and (not whole or bool(xp.all(x == xp.floor(x))))
