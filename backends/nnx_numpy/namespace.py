"""NumPy as `xp`, with its own versions of the primitives."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnx.arrays import Shape


def __getattr__(name: str) -> Any:
    # NumPy 2 follows the standard itself, and imports much faster than its compatibility wrapper.
    if name.startswith("nnx_"):
        raise AttributeError(name)
    globals()[name] = value = getattr(np, name)
    return value


def nnx_add_at(indices: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    width = values.shape[1]
    total = np.zeros((length, width), values.dtype)
    places = indices.astype(np.intp)[:, None] * width + np.arange(width)
    np.add.at(total.reshape(-1), places.reshape(-1), values.reshape(-1))  # quick only when flat
    return total


def nnx_windows(x: np.ndarray, size: Shape, stride: Shape, dilation: Shape) -> np.ndarray:
    spans = tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))
    view = sliding_window_view(x, spans, axis=tuple(range(1, x.ndim - 1)))
    steps = (1, *stride, 1, *dilation)
    return np.moveaxis(view[tuple(slice(None, None, step) for step in steps)], x.ndim - 1, -1)
