"""CuPy as `xp`, with its own versions of the primitives."""

from typing import Any

import cupy
from array_api_compat import cupy as standard

from nnx.arrays import Array, Shape


def __getattr__(name: str) -> Any:
    return getattr(standard, name)


def nnx_scatter_add(indices: Array, values: Array, length: int) -> Array:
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
