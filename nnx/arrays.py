"""Names for the array types that every part of nnx passes around."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any
"""An array of any Array API library."""

Namespace: TypeAlias = Any
"""An Array API namespace, always called `xp`."""

Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]

Step: TypeAlias = Callable[[Namespace, Arrays, Arrays], tuple[Arrays, tuple[Array, ...]]]
"""A pure function `step(xp, state, inputs) -> (changed state, outputs)`."""

DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    "float16",
    "float32",
    "float64",
)

ANY_ROWS = 1 << 40
"""The length of a table: an input that is read only by `xp.take(table, rows, axis=0)`.

One program then serves tables of every length. The caller answers for `rows` being in range.
"""


class Spec(NamedTuple):
    """The shape and dtype name of an array."""

    shape: Shape
    dtype: str


def dtype_name(xp: Namespace, dtype: Any) -> str:
    """The standard name of one of `xp`'s dtypes."""
    return next(name for name in DTYPES if hasattr(xp, name) and dtype == getattr(xp, name))


def leading_product(*factors: Array | None) -> Array | None:
    """Of arrays that each cover some leading axes of one shape. None stands for ones."""
    result = None
    for factor in factors:
        if factor is not None:
            result = factor if result is None else spread(result, factor) * spread(factor, result)
    return result


def spread(leading: Array, like: Array) -> Array:
    """`leading`, which covers the first axes of `like`, with axes of 1 added for the rest."""
    return leading[(..., *[None] * (like.ndim - leading.ndim))]
