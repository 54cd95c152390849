"""Slides windows along padded sequences as if each row had no padding at its ends.

A row runs from its first real step to its last. Padding between those keeps its place, as a
missing measurement does: a convolution reads zeros there, and a pool leaves it out.
"""

from typing import NamedTuple

from nnx.arrays import Array, Namespace
from nnx.kernels.images import shift
from nnx.kernels.windows import Window, pad_or_crop
from nnx.layers.base import Scope
from nnx.layers.sequences import blank


class Aligned(NamedTuple):
    """An input, moved so that the windows of every row start where they would without padding."""

    x: Array
    """Zeros at the padding."""
    mask: Array | None
    window: Window
    """To be used on `x`."""
    output_mask: Array | None
    offsets: Array | None = None
    """How many steps earlier each row now starts. None if no row has moved."""
    margins: tuple[int, int] = (0, 0)
    """The zeros that were added before and after the rows."""

    def backward(self, scope: Scope, dx: Array) -> Array:
        """The gradient of the input as it was given, from that of `x`."""
        dx = blank(scope, dx, self.mask)
        if self.offsets is None:
            return dx
        before, after = self.margins
        return _delay(scope, dx, self.offsets)[:, before : dx.shape[1] - after, :]


def align(scope: Scope, x: Array, window: Window, is_same: bool) -> Aligned:
    """`is_same` says that the window's padding is `"same"`, which depends on a row's length."""
    xp, mask = scope.xp, scope.mask(x) if x.ndim == 3 else None
    if mask is None:
        return Aligned(x, None, window, None)
    x = blank(scope, x, mask)
    (size,), (stride,), (dilation,), ((before, after),) = window
    span = (size - 1) * dilation + 1
    if stride == 1 and before + after == span - 1:  # an output for each step
        return Aligned(x, mask, window, mask)

    first, length = _extent(xp, mask)
    own_before: Array = before
    count = (length + (before + after - span)) // stride + 1
    if is_same:
        count = (length - 1) // stride + 1
        total = (count - 1) * stride + span - length
        own_before = xp.where(total > 0, total, 0) // 2
    positions = (x.shape[1] + before + after - span) // stride + 1
    place = xp.arange(positions, dtype=xp.int32, device=x.device) - (first // stride)[:, None]
    output_mask = (place >= 0) & (place < xp.where(length > 0, count, 0)[:, None])
    # If the outputs are only flattened, each place has weights of its own, and rows stay put.
    if stride == 1 or not scope.shared.provenance.is_read(scope.path, output_mask):
        return Aligned(x, mask, window, output_mask)

    offsets = first % stride + (before - own_before)
    x, real = (
        _delay(scope, pad_or_crop(xp, values, window.padding), -offsets)
        for values in (x, xp.astype(mask[..., None], x.dtype))
    )
    window = window._replace(padding=((0, 0),))
    return Aligned(x, real[..., 0] > 0, window, output_mask, offsets, (before, after))


def spread_mask(xp: Namespace, mask: Array, stride: int, positions: int) -> Array:
    """The mask (rows, positions) of a transposed convolution's output."""
    if stride == 1 and positions == mask.shape[1]:  # an output for each step
        return mask
    first, length = _extent(xp, mask)
    count = xp.where(length > 0, positions - (mask.shape[1] - length) * stride, 0)
    place = xp.arange(positions, dtype=xp.int32, device=mask.device) - (first * stride)[:, None]
    return (place >= 0) & (place < count[:, None])


def _extent(xp: Namespace, mask: Array) -> tuple[Array, Array]:
    """Each row's first real step, and its length from there to its last; below 1 if it has none."""
    steps = xp.arange(mask.shape[1], dtype=xp.int32, device=mask.device)
    first = xp.min(xp.where(mask, steps, mask.shape[1]), axis=1)
    last = xp.max(xp.where(mask, steps, -1), axis=1)
    return first, last - first + 1


def _delay(scope: Scope, x: Array, steps: Array) -> Array:
    """Each row of x (rows, time, channels), later by its entry of `steps` (rows,), over zeros."""
    column = x[:, :, None, :]
    moved = shift(scope.xp, column, steps, scope.xp.zeros_like(steps))
    scope.shared.declared.shifts.append((moved, column))
    return moved[:, :, 0, :]
