"""Traced functions that rearrange and join elements."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from nnx.arrays import Shape
from nnx.compiler import build
from nnx.compiler.namespace.creation import arange, zeros_like
from nnx.compiler.namespace.elementwise import where
from nnx.compiler.traced import Traced, as_node, common_dtype

Axes = int | Sequence[int]


def _shape_only(x: Traced) -> np.ndarray:
    """An array of the same shape that takes no memory, on which NumPy works out result shapes."""
    return np.broadcast_to(np.False_, x.shape)


def reshape(x: Traced, /, shape: Shape, *, copy: bool | None = None) -> Traced:
    return Traced(build.reshape(as_node(x), _shape_only(x).reshape(shape).shape))


def expand_dims(x: Traced, /, axis: Axes = 0) -> Traced:
    return reshape(x, np.expand_dims(_shape_only(x), axis).shape)


def squeeze(x: Traced, /, axis: int | Shape) -> Traced:
    return reshape(x, _shape_only(x).squeeze(axis).shape)


def broadcast_to(x: Traced, /, shape: Shape) -> Traced:
    return Traced(build.broadcast(as_node(x), np.broadcast_to(_shape_only(x), shape).shape))


def broadcast_arrays(*arrays: Traced) -> tuple[Traced, ...]:
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(broadcast_to(x, shape) for x in arrays)


def meshgrid(*arrays: Traced, indexing: str = "xy") -> tuple[Traced, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = reversed(axes[:2])
    shapes = [tuple(-1 if a == axis else 1 for a in range(len(axes))) for axis in axes]
    return broadcast_arrays(*map(reshape, arrays, shapes))


def permute_dims(x: Traced, /, axes: Sequence[int]) -> Traced:
    _shape_only(x).transpose(axes)  # raises NumPy's error for bad axes
    return Traced(build.permute(as_node(x), normalize_axis_tuple(tuple(axes), x.ndim)))


def moveaxis(x: Traced, source: Axes, destination: Axes, /) -> Traced:
    sources, places = (normalize_axis_tuple(axes, x.ndim) for axes in (source, destination))
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permute_dims(x, order)


def matrix_transpose(x: Traced, /) -> Traced:
    return moveaxis(x, -1, -2)


def flip(x: Traced, /, *, axis: int | Shape | None = None) -> Traced:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if a in axes else 1) for a in range(x.ndim))]


def concat(arrays: Sequence[Traced], /, *, axis: int | None = 0) -> Traced:
    if axis is None:
        return concat([reshape(x, (-1,)) for x in arrays])
    axis = normalize_axis_index(axis, arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise ValueError(f"cannot join shapes {[x.shape for x in arrays]} along axis {axis}")
    dtype = common_dtype(*{x.dtype for x in arrays})
    return Traced(build.concat([as_node(x, dtype) for x in arrays], axis))


def stack(arrays: Sequence[Traced], /, *, axis: int = 0) -> Traced:
    return concat([expand_dims(x, axis) for x in arrays], axis=axis)


def unstack(x: Traced, /, *, axis: int = 0) -> tuple[Traced, ...]:
    return tuple(moveaxis(x, axis, 0)[i] for i in range(x.shape[axis]))


def roll(x: Traced, /, shift: int | Shape, *, axis: int | Shape | None = None) -> Traced:
    if axis is None:
        return reshape(roll(reshape(x, (-1,)), shift, axis=0), x.shape)
    for by, along in np.broadcast(shift, axis):
        rows = moveaxis(x, along, 0)
        first = -by % x.shape[along]  # the entry that comes to the front
        parts = rows[first:], rows[:first]
        x = concat([moveaxis(part, 0, along) for part in parts], axis=along)
    return x


def repeat(x: Traced, repeats: int, /, *, axis: int | None = None) -> Traced:
    if axis is None:
        return repeat(reshape(x, (-1,)), repeats, axis=0)
    axis = normalize_axis_index(axis, x.ndim)
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, n, repeats, *after))
    return reshape(copies, (*before, n * repeats, *after))


def tile(x: Traced, repetitions: Shape, /) -> Traced:
    x = reshape(x, (1,) * (len(repetitions) - x.ndim) + x.shape)
    for axis, count in enumerate(repetitions, x.ndim - len(repetitions)):
        shape = (*x.shape[:axis], x.shape[axis] * count, *x.shape[axis + 1 :])
        x = reshape(repeat(expand_dims(x, axis), count, axis=axis), shape)
    return x


def tril(x: Traced, /, *, k: int = 0) -> Traced:
    return where(arange(x.shape[-2])[:, None] + k >= arange(x.shape[-1]), x, zeros_like(x))


def triu(x: Traced, /, *, k: int = 0) -> Traced:
    return where(arange(x.shape[-2])[:, None] + k <= arange(x.shape[-1]), x, zeros_like(x))
