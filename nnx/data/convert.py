"""Turns data as users hold it into numeric arrays, without copying what is already one."""

from typing import Any

import numpy as np

from nnx.arrays import Array
from nnx.backend import Backend
from nnx.data.frames import Columns, frame_values, in_column
from nnx.errors import InputError
from nnx.kernels.primitives import take_in_range


def is_sparse(x: Any) -> bool:
    return hasattr(x, "tocsr")


def on_host(name: str, values: Any) -> np.ndarray:
    """Anything but an array of the backend, as a NumPy array of numbers, text or objects."""
    if type(values) is np.ndarray and values.dtype != object:
        return values
    listed = isinstance(values, list | tuple)
    for part in values if listed and values and hasattr(values[0], "shape") else [values]:
        if isinstance(part, np.ndarray) and np.any(getattr(part, "mask", False)):
            raise InputError(f"{name}: has masked entries; fill them in, or drop their rows")
    cells = frame_values(name, values)
    values = values if cells is None else cells
    try:
        array = np.asarray(values.toarray() if is_sparse(values) else values)
        if array.dtype == object and array.ndim and array.size and np.ndim(array.flat[0]):
            array = np.array(array.tolist())  # a column whose cells are vectors
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name}: cannot be read as one array ({error}); pad rows to one length, "
            "and pass a NumPy array or an array of the model's backend"
        ) from None
    if array.dtype.kind == "U" and listed:
        return np.asarray(values, dtype=object)  # or a NaN among words would become a word
    return array


def numeric(name: str, array: np.ndarray, columns: Columns | None = None) -> np.ndarray:
    """`array` in a dtype that steps can read."""
    dtype = array.dtype
    if dtype.kind in "biuf" and dtype.isnative and dtype.itemsize <= 8:
        return array
    if dtype.kind not in "biufO":
        where = in_column(columns, (0, 0))
        raise InputError(
            f"{name}: expected real numbers, got {dtype}{where}; encode them as numbers"
        )
    try:
        return array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        place, value = next(item for item in np.ndenumerate(array) if not _is_real(item[1]))
        where = f" at index {list(place)}" if place else ", which is not an array or a table"
        raise InputError(
            f"{name}: expected real numbers, got {value!r:.60}{where}{in_column(columns, place)}; "
            "encode text and dates as numbers, and fill in missing values"
        ) from None


def _is_real(value: Any) -> bool:
    try:
        return np.array(value, np.float64).ndim == 0
    except (ValueError, TypeError, OverflowError):
        return False


def as_array(name: str, values: Any, backend: Backend, columns: Columns | None = None) -> Array:
    """A numeric array with rows: a NumPy array, a CSR matrix or an array on the device."""
    if type(values) is np.ndarray:
        array = numeric(name, values)
    elif backend.owns(values):
        array = backend.asarray(values)
    elif is_sparse(values):
        array = values.tocsr()
        numeric(name, array.data)
    else:
        array = numeric(name, on_host(name, values), columns)
    if not array.shape or 0 in array.shape:
        raise InputError(
            f"{name}: expected one or more rows of values, got shape {tuple(array.shape)}; "
            "give a single example as a batch of one, as in x[None]"
        )
    return array


def take_rows(backend: Backend, x: Array, rows: np.ndarray | slice) -> Array:
    """Those rows of `x`, dense, and still on the host or on the device."""
    if isinstance(x, np.ndarray):
        return x[rows]
    if is_sparse(x):
        return x[rows].toarray()
    if isinstance(rows, slice):
        return x[rows, ...]
    with backend.active():
        return take_in_range(backend.xp, x, backend.asarray(rows), 0)


def to_host(backend: Backend, x: Any) -> Any:
    """`x` as it is, or as a NumPy array if it is on the device."""
    on_device = not isinstance(x, np.ndarray) and backend.owns(x)
    return backend.to_numpy(backend.asarray(x)) if on_device else x
