"""What layers over time share: the shape of a sequence, its padding, and streams."""

from dataclasses import dataclass

import numpy as np

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Scope, floating, joined
from nnx.validate import check_number


@dataclass(frozen=True)
class Masking(Layer):
    """Marks as padding the steps of (rows, time, features) whose features all equal `value`.

    Later layers and the loss skip those steps. It must come before any layer that changes the
    values. For token ids, use `Embedding(..., padding_id=...)`.
    """

    value: float = 0.0

    def __post_init__(self) -> None:
        check_number(self, "value")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        x = sequence(scope, x)
        real = x != self.value
        with np.errstate(over="ignore"):
            rounded = float(np.float32(self.value))  # what float32 data holds in a float64 model
        if rounded != self.value:
            real = real & (x != rounded)
        earlier = scope.mask(x)
        if earlier is None:
            scope.shared.declared.searched_for_padding.append((scope.path, x))
        mask = joined([earlier, scope.xp.any(real, axis=-1)])
        return scope.with_mask(blank(scope, x, mask), mask), lambda dy: blank(scope, dy, mask)


def sequence(scope: Scope, x: Array) -> Array:
    """`x`, which must be a batch of sequences, in the model's dtype."""
    if x.ndim != 3 or 0 in x.shape[1:]:
        raise InputError(
            f"expected (rows, time, features), got shape {tuple(x.shape)}; put an Embedding after "
            "token ids, give a single feature its own axis with x[..., None], and set "
            "return_sequences=True on a recurrent layer that feeds another"
        )
    return floating(scope, x)


def blank(scope: Scope, x: Array, mask: Array | None, value: float = 0.0) -> Array:
    """`x` with `value` at the padded steps. With zero, this is its own backward pass."""
    if mask is None:
        return x
    return scope.xp.where(mask[(..., *[None] * (x.ndim - mask.ndim))], x, value)


def item_mask(scope: Scope, x: Array, mask: Array | None) -> Array | None:
    """The mask of x (rows, time, ..., channels), repeated over all but its last axis."""
    if mask is None or x.ndim == 3:
        return mask
    return scope.xp.broadcast_to(mask[(..., *[None] * (x.ndim - 3))], x.shape[:-1])


def refuse_stream(scope: Scope, remedy: str = "call the model on whole sequences") -> None:
    """For a layer whose output at one step depends on later steps."""
    if scope.streaming:
        raise InputError(f"needs the whole sequence, so it cannot run in a stream; {remedy}")
