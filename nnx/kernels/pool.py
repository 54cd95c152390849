"""Pooling: the maximum or the mean of each window, channel by channel."""

import math

from nnx.arrays import Array, Namespace, Shape
from nnx.kernels.windows import Window, backward_window, unfold, untile


def max_pool(xp: Namespace, x: Array, window: Window) -> Array:
    """x (rows, *space, channels) -> y (rows, *positions, channels). NaN stays NaN."""
    return xp.max(unfold(xp, x, window, -math.inf), axis=_taps(window))


def max_pool_backward(xp: Namespace, x: Array, y: Array, window: Window, dy: Array) -> Array:
    argmax = first_maximum(xp, unfold(xp, x, window, -math.inf), y)
    return _collect(xp, dy, argmax, window, x.shape[1:-1])


def first_maximum(xp: Namespace, x: Array, y: Array) -> Array:
    """Where `y` (..., channels) first occurs in x (..., *size, channels), counting through `size`.

    Among equal values the first takes all the gradient; giving it to each would multiply it.
    """
    size = x.shape[y.ndim - 1 : -1]
    count, kept = math.prod(size), (*y.shape[:-1], *(1 for _ in size), y.shape[-1])
    order = xp.reshape(xp.arange(count, dtype=xp.int32, device=x.device), (*size, 1))
    candidates = xp.where(x == xp.reshape(y, kept), order, count)
    return xp.min(candidates, axis=tuple(range(-1 - len(size), -1)))


def average_pool(xp: Namespace, x: Array, window: Window, real: Array | None = None) -> Array:
    """x (rows, *space, channels) -> y (rows, *positions, channels).

    The window's padding is not counted, nor inputs where real (rows, *space) is False, which must
    be zeros.
    """
    return xp.sum(unfold(xp, x, window), axis=_taps(window)) * _inverse_counts(xp, x, window, real)


def average_pool_backward(
    xp: Namespace, x: Array, window: Window, dy: Array, real: Array | None = None
) -> Array:
    return _collect(xp, dy * _inverse_counts(xp, x, window, real), None, window, x.shape[1:-1])


def _collect(xp: Namespace, dy: Array, argmax: Array | None, window: Window, space: Shape) -> Array:
    """For each input, the sum of dy over the windows that hold it; with `argmax`, as maximum."""
    n, back = len(space), backward_window(window, space, dy.shape[1:-1])
    taps = xp.zeros((1,) * (2 * n + 1), dtype=xp.int32, device=dy.device)
    for axis, (k, s, count) in enumerate(zip(window.size, window.stride, back.size, strict=True)):
        # For each of the windows that reach a tile, and each phase: the tap, or below 0 if none.
        shape = [1] * taps.ndim
        shape[axis], shape[n + axis] = count, s
        tap = xp.reshape(xp.arange(count * s, dtype=xp.int32, device=dy.device), tuple(shape))
        tap = xp.flip(tap, axis=axis)
        taps = taps * k + (tap if k % s == 0 else xp.where(tap < k, tap, -math.prod(window.size)))

    def per_tile(outputs: Array) -> Array:
        """(rows, *tiles, *windows, *phases, channels), the same for every phase."""
        return unfold(xp, outputs, back)[(..., *[None] * n, slice(None))]

    terms = xp.where(taps >= 0 if argmax is None else taps == per_tile(argmax), per_tile(dy), 0.0)
    return untile(xp, xp.sum(terms, axis=tuple(range(1 + n, 1 + 2 * n))), window, space)


def real_counts(xp: Namespace, x: Array, window: Window, real: Array) -> Array:
    """real (rows, *space) -> how many hold in each window, (rows, *positions, 1) in x's dtype."""
    return xp.sum(unfold(xp, xp.astype(real[..., None], x.dtype), window), axis=_taps(window))


def _inverse_counts(xp: Namespace, x: Array, window: Window, real: Array | None) -> Array | float:
    """One over the number of real inputs in each window."""
    if real is not None:
        counts = real_counts(xp, x, window, real)
        return 1 / xp.where(counts == 0, 1.0, counts)
    if not any(map(any, window.padding)):
        return 1 / math.prod(window.size)
    everywhere = xp.ones((1, *x.shape[1:-1]), dtype=xp.bool, device=x.device)
    return 1 / real_counts(xp, x, window, everywhere)


def _taps(window: Window) -> Shape:
    """The axes of `unfold`'s result that run over one window."""
    return tuple(range(-1 - len(window.size), -1))
