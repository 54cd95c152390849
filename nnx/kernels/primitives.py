"""The few operations that the Array API lacks.

Each is defined here in standard operations. A namespace that can do better, as the compiler's
can, offers a function of the same name with the prefix `nnx_`. One that can add to
rows in place offers `nnx_add_at`, a plain `scatter_add` for indices that are in range.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from nnx.arrays import Array, Namespace, Shape

Function = TypeVar("Function", bound=Callable[..., Any])
Several = tuple[Array, ...]

LONGEST_SCATTER = 4096
"""The most rows that an eager scatter-add sums in one run in its own precision."""

OUT_OF_RANGE = "an index is out of range in xp.take, xp.take_along_axis, x[indices] or scatter_add"


def primitive(definition: Function) -> Function:
    """Use `xp.nnx_<name>` in place of `definition`, where the namespace has it."""

    @functools.wraps(definition)
    def dispatch(xp: Namespace, *args: Any, **kwargs: Any) -> Any:
        native = getattr(xp, f"nnx_{definition.__name__}", None)
        return native(*args, **kwargs) if native else definition(xp, *args, **kwargs)

    return cast(Function, dispatch)


def resolve_indices(xp: Namespace, indices: Array, length: int) -> tuple[Array, Array]:
    """Indices from 0 to `length - 1`, and whether each given one named an element.

    Negative indices count from the end. One that is out of range becomes 0.
    """
    if xp.iinfo(indices.dtype).max < length:
        indices = xp.astype(indices, xp.int32 if length < 2**31 else xp.int64)
    if xp.isdtype(indices.dtype, "signed integer"):
        indices = xp.where(indices < 0, indices + length, indices)
    valid = (indices >= 0) & (indices < length)
    return xp.where(valid, indices, 0), valid


def nan_or_raise(xp: Namespace, values: Array, valid: Array) -> Array:
    """`values`, with NaN wherever its index was not `valid`. Other dtypes raise an IndexError."""
    if xp.isdtype(values.dtype, "real floating"):
        return xp.where(valid, values, math.nan)
    return guard(xp, values, xp.all(valid))


@primitive
def guard(xp: Namespace, x: Array, in_range: Array) -> Array:
    """`x`, unless the boolean scalar `in_range` is false, which raises an IndexError."""
    if not in_range:
        raise IndexError(OUT_OF_RANGE)
    return x


@primitive
def take_in_range(xp: Namespace, x: Array, indices: Array, axis: int) -> Array:
    """`xp.take` for indices that the caller has checked, which spares eager CuPy its own check.

    The compiler still checks whatever it cannot prove.
    """
    return xp.take(x, indices, axis=axis)


@primitive
def scatter_add(xp: Namespace, indices: Array, values: Array, length: int) -> Array:
    """Add row i of `values` (n, width) to row `indices[i]` of zeros (length, width).

    Negative indices count from the end. One that is out of range puts NaN in the result.
    """
    indices, valid = resolve_indices(xp, indices, length)
    return _scatter_in_range(xp, indices, nan_or_raise(xp, values, valid[:, None]), length)


def _scatter_in_range(xp: Namespace, indices: Array, values: Array, length: int) -> Array:
    count = indices.shape[0]
    if add_at := getattr(xp, "nnx_add_at", None):
        if count > LONGEST_SCATTER and values.dtype in (xp.float16, xp.float32):
            return xp.astype(add_at(indices, xp.astype(values, xp.float64), length), values.dtype)
        return add_at(indices, values, length)
    if count > LONGEST_SCATTER:  # by halves, since a namespace may have no float64
        half = count // 2
        first = _scatter_in_range(xp, indices[:half], values[:half, :], length)
        return first + _scatter_in_range(xp, indices[half:], values[half:, :], length)
    rows = xp.arange(length, dtype=indices.dtype, device=indices.device)
    return xp.astype(rows[:, None] == indices[None, :], values.dtype) @ values


@primitive
def windows(xp: Namespace, x: Array, size: Shape, stride: Shape, dilation: Shape) -> Array:
    """Sliding windows: (batch, *space, channels) -> (batch, *positions, *size, channels)."""
    spans = [
        length - (k - 1) * d for length, k, d in zip(x.shape[1:-1], size, dilation, strict=True)
    ]
    shifted = []
    for corner in itertools.product(*map(range, size)):
        axes = zip(corner, dilation, spans, stride, strict=True)
        space = [slice(k * d, k * d + span, s) for k, d, span, s in axes]
        shifted.append(x[(slice(None), *space, ...)])
    stacked = xp.stack(shifted, axis=-2)
    return xp.reshape(stacked, (*stacked.shape[:-2], *size, x.shape[-1]))


@primitive
def scan(
    xp: Namespace,
    body: Callable[[Several, Several], tuple[Several, Several]],
    carry: Several,
    xs: Several,
    reverse: bool = False,
) -> tuple[Several, Several]:
    """Loop `carry, ys[t] = body(carry, xs[t])` over the first axis; return `(carry, ys)`."""
    times = range(xs[0].shape[0])
    ys = {}
    for t in reversed(times) if reverse else times:
        carry, ys[t] = body(carry, tuple(x[t, ...] for x in xs))
    by_output = zip(*(ys[t] for t in times), strict=True)
    return carry, tuple(xp.stack(steps) for steps in by_output)


@primitive
def all_reduce(xp: Namespace, x: Array, group: Callable[[Array], None]) -> Array:
    """The sum of `x` over the processes of a group.

    `group(buffer)` sums a flat, contiguous array in place across the processes. Every process
    makes these calls in the same order.
    """
    buffer = xp.asarray(xp.reshape(x, (-1,)), copy=True)
    group(buffer)
    return xp.reshape(buffer, x.shape)


def pad(xp: Namespace, x: Array, widths: Sequence[tuple[int, int]], value: float = 0) -> Array:
    """`x` with `(before, after)` entries of `value` added along each axis."""

    def filler(axis: int, length: int) -> Array:
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        return xp.full(shape, value, dtype=x.dtype, device=x.device)

    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = xp.concat([filler(axis, before), x, filler(axis, after)], axis=axis)
    return x
