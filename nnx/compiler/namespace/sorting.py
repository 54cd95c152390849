"""Traced sorting and searching, by comparing all pairs. The work is quadratic in the axis."""

from nnx.compiler.namespace.creation import arange, asarray
from nnx.compiler.namespace.elementwise import isnan, where
from nnx.compiler.namespace.indexing import take_along_axis
from nnx.compiler.namespace.manipulation import moveaxis, reshape
from nnx.compiler.namespace.reductions import any, min, sum
from nnx.compiler.traced import Traced


def argsort(
    x: Traced, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Traced:
    """Always stable. As in NumPy, NaN counts as the largest value."""
    x = moveaxis(asarray(x), axis, -1)
    count = x.shape[-1]
    if count == 0:
        return moveaxis(asarray(x, dtype="int64"), -1, axis)
    position = arange(count, dtype="int32")
    own, other = x[..., :, None], x[..., None, :]
    smaller, larger = (own, other) if descending else (other, own)
    precedes = (smaller < larger) | (isnan(larger) & ~isnan(smaller))
    ties = (own == other) | (isnan(own) & isnan(other))
    before = precedes | (ties & (position < position[:, None]))
    rank = sum(asarray(before, dtype="int32"), axis=-1, dtype="int32")
    # All candidates are in range, so that a gather need not check the result.
    candidates = where(rank[..., None, :] == position[:, None], position, count - 1)
    return moveaxis(asarray(min(candidates, axis=-1), dtype="int64"), -1, axis)


def sort(x: Traced, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Traced:
    return take_along_axis(x, argsort(x, axis=axis, descending=descending), axis=axis)


def isin(x: Traced, members: Traced, /, *, invert: bool = False) -> Traced:
    is_member = any(asarray(x)[..., None] == reshape(asarray(members), (-1,)), axis=-1)
    return ~is_member if invert else is_member
