"""Convolution as one matrix product: each window of the input is a row of the left matrix."""

import math

from nnx.arrays import Array, Namespace, Shape
from nnx.kernels.primitives import pad
from nnx.kernels.sums import sum_rows
from nnx.kernels.windows import Window, backward_window, crop, lay_tiles, unfold, untile


def conv(xp: Namespace, x: Array, w: Array, b: Array | None, window: Window) -> Array:
    """x (rows, *space, channels), w (*size, channels / groups, filters), b (filters,).

    Returns y (rows, *positions, filters). The shape of `w` implies the number of groups.
    """
    groups, filters = x.shape[-1] // w.shape[-2], w.shape[-1]
    patches = unfold(xp, x, window)
    shape = (*patches.shape[: x.ndim - 1], filters)
    if groups > 1 and w.shape[-2] == 1:
        y = xp.reshape(_depthwise(xp, patches, w), shape)
    else:
        y = _matrices(xp, patches, x.ndim - 1, groups) @ _matrices(xp, w, w.ndim - 1, groups)
        y = _join_groups(xp, y, shape)
    return y if b is None else y + b


def _depthwise(xp: Namespace, patches: Array, w: Array) -> Array:
    """With one channel to a group, the products are too thin to pay. Work across the channels."""
    size, channels = w.shape[:-2], patches.shape[-1]
    by_unit = xp.reshape(w, (*size, channels, w.shape[-1] // channels)).mT
    return xp.sum(patches[..., None, :] * by_unit, axis=tuple(range(-2 - len(size), -2))).mT


def conv_backward(
    xp: Namespace, x: Array, w: Array, window: Window, dy: Array
) -> tuple[Array, Array, Array]:
    """dy (rows, *positions, filters) -> dx, dw and db, shaped like x, w and b."""
    dw = _weight_gradient(xp, x, window, dy, w.shape)
    return _input_gradient(xp, w, window, dy, x.shape), dw, sum_rows(xp, dy)


def conv_transpose(
    xp: Namespace, x: Array, w: Array, b: Array | None, window: Window, space: Shape
) -> Array:
    """x (rows, *positions, channels), w (*size, channels / groups, filters), b (filters,).

    Returns y (rows, *space, filters): the input's gradient in a convolution from y's shape to x's.
    """
    swapped = _swap_channels(xp, w, x.shape[-1] // w.shape[-2])
    y = _input_gradient(xp, swapped, window, x, (x.shape[0], *space, w.shape[-1]))
    return y if b is None else y + b


def conv_transpose_backward(
    xp: Namespace, x: Array, w: Array, window: Window, dy: Array
) -> tuple[Array, Array, Array]:
    """dy (rows, *space, filters) -> dx, dw and db. Here the convolution itself gives dx."""
    groups = x.shape[-1] // w.shape[-2]
    swapped = _swap_channels(xp, w, groups)
    dw = _swap_channels(xp, _weight_gradient(xp, dy, window, x, swapped.shape), groups)
    return conv(xp, dy, swapped, None, window), dw, sum_rows(xp, dy)


def _swap_channels(xp: Namespace, w: Array, groups: int) -> Array:
    """(*size, inputs, groups × units) -> (*size, units, groups × inputs), and so back again."""
    *size, inputs, filters = w.shape
    by_group = xp.reshape(w, (math.prod(size), inputs, groups, filters // groups))
    swapped = xp.permute_dims(by_group, (0, 3, 2, 1))
    return xp.reshape(swapped, (*size, filters // groups, groups * inputs))


def _weight_gradient(xp: Namespace, x: Array, window: Window, dy: Array, shape: Shape) -> Array:
    groups = x.shape[-1] // shape[-2]
    patches = _matrices(xp, unfold(xp, x, window), x.ndim - 1, groups)
    return _join_groups(xp, patches.mT @ _matrices(xp, dy, dy.ndim - 1, groups), shape)


def _input_gradient(xp: Namespace, w: Array, window: Window, dy: Array, shape: Shape) -> Array:
    """Each input collects from the outputs that read it: a convolution with `w` flipped.

    Each phase of the stride gets filters of its own, so one convolution gives whole tiles.
    """
    rows, space, channels = shape[0], shape[1:-1], shape[-1]
    n, groups, stride = len(space), channels // w.shape[-2], window.stride
    if max(stride) > 1:
        w = _dilate(xp, w, window.dilation)
        window = window._replace(size=tuple(w.shape[:n]), dilation=(1,) * n)
    flipped = _flip_by_phase(xp, w, stride, groups)
    tiles = conv(xp, dy, flipped, None, backward_window(window, space, dy.shape[1:-1]))

    positions = tiles.shape[1:-1]
    tiles = xp.reshape(tiles, (rows, *positions, groups, *stride, channels // groups))
    tiles = xp.reshape(xp.moveaxis(tiles, n + 1, -2), (rows, *positions, *stride, channels))
    return untile(xp, tiles, window, space)


def _flip_by_phase(xp: Namespace, w: Array, stride: Shape, groups: int) -> Array:
    """(*size, inputs, groups × units) -> (*(size / stride), units, groups × phases × inputs)."""
    n, (inputs, filters) = len(stride), w.shape[-2:]
    w = pad(xp, w, [(0, -k % s) for k, s in zip(w.shape, stride, strict=False)])
    split = [length for k, s in zip(w.shape, stride, strict=False) for length in (k // s, s)]
    w = xp.reshape(w, (*split, inputs, groups, filters // groups))
    taps, phases = tuple(range(0, 2 * n, 2)), range(1, 2 * n, 2)
    w = xp.permute_dims(xp.flip(w, axis=taps), (*taps, 2 * n + 2, 2 * n + 1, *phases, 2 * n))
    return xp.reshape(w, (*w.shape[: n + 1], math.prod(w.shape[n + 1 :])))


def _dilate(xp: Namespace, w: Array, dilation: Shape) -> Array:
    """The undilated weight that acts as `w` does with `dilation`: zeros between its taps."""
    taps = w.shape[:-2]
    tiles = xp.reshape(w, (1, *taps, *(1 for _ in taps), w.shape[-2] * w.shape[-1]))
    tiles = pad(xp, tiles, [(0, 0)] * (1 + len(taps)) + [(0, d - 1) for d in dilation])
    size = [(k - 1) * d + 1 for k, d in zip(taps, dilation, strict=True)]
    spread = crop(lay_tiles(xp, tiles), [0] * len(taps), size)
    return xp.reshape(spread, (*size, *w.shape[-2:]))


def _matrices(xp: Namespace, x: Array, row_axes: int, groups: int) -> Array:
    """`x` as a matrix whose rows are its leading axes; one for each group of its last axis."""
    rows, middle = math.prod(x.shape[:row_axes]), math.prod(x.shape[row_axes:-1])
    width = x.shape[-1] // groups
    if groups == 1:
        return xp.reshape(x, (rows, middle * width))
    by_group = xp.moveaxis(xp.reshape(x, (rows, middle, groups, width)), 2, 0)
    return xp.reshape(by_group, (groups, rows, middle * width))


def _join_groups(xp: Namespace, matrices: Array, shape: Shape) -> Array:
    """Put the groups' columns side by side again."""
    return xp.reshape(matrices if matrices.ndim == 2 else xp.moveaxis(matrices, 0, 1), shape)
