"""Moving between an image and its sliding windows, for any number of spatial axes."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from nnx.arrays import Array, Namespace, Shape
from nnx.kernels.primitives import pad, windows

Margins = Sequence[tuple[int, int]]


class Window(NamedTuple):
    """How a window slides. Each field has one entry for each spatial axis."""

    size: Shape
    stride: Shape
    dilation: Shape
    padding: Margins


def pad_or_crop(xp: Namespace, x: Array, margins: Margins, value: float = 0) -> Array:
    """Pad the axes after the first by `(before, after)` entries. Negative margins crop."""
    widths = [(max(before, 0), max(after, 0)) for before, after in margins]
    x = pad(xp, x, [(0, 0), *widths], value)
    starts = [max(-before, 0) for before, _ in margins]
    stops = [n + min(after, 0) for n, (_, after) in zip(x.shape[1:-1], margins, strict=True)]
    return x[(slice(None), *map(slice, starts, stops), slice(None))]


def unfold(xp: Namespace, x: Array, window: Window, fill: float = 0) -> Array:
    """(rows, *space, channels) -> (rows, *positions, *size, channels), padded with `fill`."""
    padded = pad_or_crop(xp, x, window.padding, fill)
    return windows(xp, padded, window.size, window.stride, window.dilation)


def backward_window(window: Window, space: Shape, positions: Shape) -> Window:
    """The window over the outputs that finds, for each tile of inputs, all outputs that read it.

    A tile is as large as the stride s. The input at `s * tile + phase` is read only through the
    taps `s * j + phase`, by the output `tile - j`. So a backward pass can collect, and need never
    scatter. A strided window must not be dilated.
    """
    size = tuple(math.ceil(k / s) for k, s in zip(window.size, window.stride, strict=True))
    margins = []
    for axis, (before, _) in enumerate(window.padding):
        # Only the tiles that hold real inputs, rather than padding.
        first, last = (place // window.stride[axis] for place in (before, before + space[axis] - 1))
        reach = (size[axis] - 1) * window.dilation[axis]
        margins.append((reach - first, last + 1 - positions[axis]))
    return Window(size, (1,) * len(size), window.dilation, margins)


def untile(xp: Namespace, tiles: Array, window: Window, space: Shape) -> Array:
    """The inputs (rows, *space, channels) in the tiles of `backward_window`."""
    starts = (before % s for (before, _), s in zip(window.padding, window.stride, strict=True))
    return crop(lay_tiles(xp, tiles), list(starts), space)


def lay_tiles(xp: Namespace, tiles: Array) -> Array:
    """(rows, *positions, *size, channels) -> (rows, *(positions × size), channels)."""
    n = (tiles.ndim - 2) // 2
    pairs = [(axis, axis + n) for axis in range(1, n + 1)]
    space = [tiles.shape[position] * tiles.shape[size] for position, size in pairs]
    ordered = xp.permute_dims(tiles, (0, *itertools.chain(*pairs), 2 * n + 1))
    return xp.reshape(ordered, (tiles.shape[0], *space, tiles.shape[-1]))


def crop(image: Array, starts: Sequence[int], space: Sequence[int]) -> Array:
    """The part (rows, *space, channels) of `image` whose corner is at `starts`."""
    kept = (slice(start, start + length) for start, length in zip(starts, space, strict=True))
    return image[(slice(None), *kept, slice(None))]
