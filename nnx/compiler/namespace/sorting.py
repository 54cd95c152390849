"""Traced sorting and searching, by comparing all pairs. The work is quadratic in the axis."""

from nnx.compiler.namespace.creation import arange, asarray, zeros_like
from nnx.compiler.namespace.elementwise import isnan, where
from nnx.compiler.namespace.manipulation import moveaxis, reshape
from nnx.compiler.namespace.reductions import any, min, sum
from nnx.compiler.traced import Traced


def _permutation(x: Traced, descending: bool) -> Traced:
    """x (..., n) -> booleans (..., n, n), true at [k, i] if a stable sort moves entry i to k.

    As in NumPy, NaN counts as the largest value.
    """
    position = arange(x.shape[-1], dtype="int32")
    own, other = x[..., :, None], x[..., None, :]
    smaller, larger = (own, other) if descending else (other, own)
    precedes = (smaller < larger) | (isnan(larger) & ~isnan(smaller))
    ties = (own == other) | (isnan(own) & isnan(other))
    rank = sum(precedes | (ties & (position < position[:, None])), axis=-1, dtype="int32")
    return rank[..., None, :] == position[:, None]


def sort(x: Traced, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Traced:
    x = moveaxis(asarray(x), axis, -1)
    entries = x[..., None, :]
    chosen = where(_permutation(x, descending), entries, zeros_like(entries))
    return moveaxis(sum(chosen, axis=-1, dtype=x.dtype), -1, axis)


def argsort(
    x: Traced, /, *, axis: int = -1, descending: bool = False, stable: bool = True
) -> Traced:
    if x.size == 0:
        return zeros_like(x, dtype="int64")
    x = moveaxis(asarray(x), axis, -1)
    count = x.shape[-1]
    # All candidates are in range, so that a gather need not check the result.
    candidates = where(_permutation(x, descending), arange(count, dtype="int32"), count - 1)
    return moveaxis(asarray(min(candidates, axis=-1), dtype="int64"), -1, axis)


def isin(x: Traced, members: Traced, /, *, invert: bool = False) -> Traced:
    is_member = any(asarray(x)[..., None] == reshape(asarray(members), (-1,)), axis=-1)
    return ~is_member if invert else is_member
