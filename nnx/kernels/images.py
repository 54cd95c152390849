"""Moving the pixels of each image in a batch by its own amount."""

from nnx.arrays import Array, Namespace
from nnx.errors import InputError


def mirror(xp: Namespace, x: Array, chosen: Array, axis: int) -> Array:
    """Reverse `axis` of x (rows, height, width, channels) in the rows where chosen (rows,) holds.

    This is its own backward pass.
    """
    return xp.where(chosen[:, None, None, None], xp.flip(x, axis=axis), x)


def shift(xp: Namespace, x: Array, down: Array, right: Array) -> Array:
    """Move each image of x (rows, height, width, channels) by int32 (rows,) offsets, over zeros.

    The backward pass is the opposite shift.
    """
    rows, height, width, channels = x.shape
    pixels = rows * height * width
    if pixels >= 2**31:
        raise InputError(
            f"cannot shift 2³¹ or more pixels, as {tuple(x.shape)}; use smaller batches"
        )
    row, i, j = (xp.arange(n, dtype=xp.int32, device=x.device) for n in (rows, height, width))
    i, j = (i - down[:, None])[:, :, None], (j - right[:, None])[:, None, :]
    inside = (i >= 0) & (i < height) & (j >= 0) & (j < width)
    source = xp.clip((row[:, None, None] * height + i) * width + j, 0, pixels - 1)
    moved = xp.take(xp.reshape(x, (pixels, channels)), xp.reshape(source, (pixels,)), axis=0)
    return xp.where(inside[..., None], xp.reshape(moved, x.shape), 0.0)
