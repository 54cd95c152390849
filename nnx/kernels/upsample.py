"""Lengthening one axis by a whole factor: each entry becomes that many phases."""

from nnx.arrays import Array, Namespace
from nnx.kernels.primitives import pad


def upsample(
    xp: Namespace, x: Array, axis: int, factor: int, linear: bool, real: Array | None = None
) -> Array:
    """Repeat each entry, or with `linear` follow the straight lines to its two neighbours.

    There is no line beyond the ends, nor to an entry where `real` is False.
    """
    y = xp.expand_dims(x, axis=axis + 1)
    shape = (*x.shape[: axis + 1], factor, *x.shape[axis + 1 :])
    if linear and x.shape[axis] > 1:
        slopes = _between_real(xp, _later(x, axis) - _earlier(x, axis), axis, real)
        for side, offsets in zip(
            _sides(xp, slopes, axis), _offsets(xp, x, axis, factor), strict=True
        ):
            y = y + xp.expand_dims(side, axis=axis + 1) * offsets
    longer = (*x.shape[:axis], x.shape[axis] * factor, *x.shape[axis + 1 :])
    return xp.reshape(xp.broadcast_to(y, shape), longer)


def upsample_backward(
    xp: Namespace, dy: Array, axis: int, factor: int, linear: bool, real: Array | None = None
) -> Array:
    """dy (..., length × factor, ...) -> dx (..., length, ...)."""
    length = dy.shape[axis] // factor
    phases = xp.reshape(dy, (*dy.shape[:axis], length, factor, *dy.shape[axis + 1 :]))
    dx = xp.sum(phases, axis=axis + 1)
    if linear and length > 1:
        dbefore, dafter = (
            xp.sum(phases * offsets, axis=axis + 1) for offsets in _offsets(xp, dy, axis, factor)
        )
        dslopes = _between_real(xp, _later(dbefore, axis) + _earlier(dafter, axis), axis, real)
        as_end, as_start = _sides(xp, dslopes, axis)
        dx = dx + as_end - as_start
    return dx


def _offsets(xp: Namespace, x: Array, axis: int, factor: int) -> tuple[Array, Array]:
    """How far each phase lies from the middle of its entry: those before it, and those after."""
    phases = xp.arange(factor, dtype=x.dtype, device=x.device)
    offsets = xp.reshape((phases + 0.5) / factor - 0.5, (factor, *[1] * (x.ndim - axis - 1)))
    return xp.where(offsets < 0, offsets, 0.0), xp.where(offsets > 0, offsets, 0.0)


def _sides(xp: Namespace, between: Array, axis: int) -> tuple[Array, Array]:
    """Of values that lie between entries, the one before each entry and the one after it."""
    leading = [(0, 0)] * axis
    return pad(xp, between, [*leading, (1, 0)]), pad(xp, between, [*leading, (0, 1)])


def _between_real(xp: Namespace, between: Array, axis: int, real: Array | None) -> Array:
    if real is None:
        return between
    return xp.where(_earlier(real, axis) & _later(real, axis), between, 0.0)


def _earlier(x: Array, axis: int) -> Array:
    """The first of each pair of neighbours."""
    return x[(*[slice(None)] * axis, slice(None, -1), ...)]


def _later(x: Array, axis: int) -> Array:
    return x[(*[slice(None)] * axis, slice(1, None), ...)]
