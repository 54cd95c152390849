"""CuPy as `xp`, with its own versions of the primitives."""

from typing import Any

import array_api_compat.cupy
import cupy

from nnx.arrays import Array, Namespace, Shape
from nnx.kernels.primitives import nan_or_raise, resolve_indices

standard: Namespace = array_api_compat.cupy


def __getattr__(name: str) -> Any:
    return getattr(standard, name)


def take(x: Array, indices: Array, /, *, axis: int | None = None) -> Array:
    """As in compiled code. CuPy's own would wrap an index that is out of range."""
    if axis is None:
        x, axis = standard.reshape(x, (-1,)), 0
    indices, valid = resolve_indices(standard, standard.asarray(indices), x.shape[axis])
    later_axes = x.ndim - 1 - axis % x.ndim
    valid = standard.reshape(valid, valid.shape + (1,) * later_axes)
    return nan_or_raise(standard, standard.take(x, indices, axis=axis), valid)


def take_along_axis(x: Array, indices: Array, /, *, axis: int = -1) -> Array:
    indices, valid = resolve_indices(standard, indices, x.shape[axis])
    return nan_or_raise(standard, standard.take_along_axis(x, indices, axis=axis), valid)


def nnx_take_in_range(x: Array, indices: Array, axis: int) -> Array:
    return standard.take(x, indices, axis=axis)


def nnx_add_at(indices: Array, values: Array, length: int) -> Array:
    total = cupy.zeros((length, *values.shape[1:]), values.dtype)
    cupy.add.at(total, indices, values)
    return total


def nnx_windows(x: Array, size: Shape, stride: Shape, dilation: Shape) -> Array:
    # CuPy's sliding_window_view checks its sizes on the device, which makes the host wait.
    positions, position_strides, window_strides = [], [], []
    for axis, (width, step, spacing) in enumerate(zip(size, stride, dilation, strict=True), 1):
        span = (width - 1) * spacing + 1
        positions.append(len(range(0, x.shape[axis] - span + 1, step)))
        position_strides.append(x.strides[axis] * step)
        window_strides.append(x.strides[axis] * spacing)
    return cupy.lib.stride_tricks.as_strided(
        x,
        shape=(x.shape[0], *positions, *size, x.shape[-1]),
        strides=(x.strides[0], *position_strides, *window_strides, x.strides[-1]),
    )
