"""What layers over time share: the shape of a sequence, its padding, and streams."""

import math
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


@dataclass(frozen=True)
class FirstStep(Layer):
    """Each row's first real step: (rows, time, features) -> (rows, features). Zeros if none is."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, sequence(scope, x)
        steps, real = _steps_and_mask(scope, x)
        chosen = steps == xp.min(xp.where(real, steps, x.shape[1]), axis=1, keepdims=True)
        if scope.streaming:
            any_real = xp.any(real, axis=1, keepdims=True)
            started = scope.carried("started", xp.zeros_like(any_real))
            scope.carry("started", started | any_real)
            chosen = chosen & ~started
        return _pick(scope, x, chosen)


@dataclass(frozen=True)
class LastStep(Layer):
    """Each row's last real step: (rows, time, features) -> (rows, features). Zeros if none is."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, sequence(scope, x)
        steps, real = _steps_and_mask(scope, x)
        return _pick(scope, x, steps == xp.max(xp.where(real, steps, -1), axis=1, keepdims=True))


def _steps_and_mask(scope: Scope, x: Array) -> tuple[Array, Array]:
    xp, mask = scope.xp, scope.mask(x)
    if mask is None:
        mask = xp.ones(x.shape[:2], dtype=xp.bool, device=x.device)
    return xp.arange(x.shape[1], dtype=xp.int32, device=x.device), mask


def _pick(scope: Scope, x: Array, chosen: Array) -> tuple[Array, Backward]:
    """The step of each row at which chosen (rows, time) holds. A stream keeps its latest pick."""
    xp = scope.xp
    y = xp.sum(blank(scope, x, chosen), axis=1)
    if scope.streaming:
        earlier = scope.carried("step", xp.zeros_like(y))
        y = xp.where(xp.any(chosen, axis=1, keepdims=True), y, earlier)
        scope.carry("step", y)
    return scope.with_mask(y, None), lambda dy: blank(scope, dy[:, None, :], chosen)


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


def as_steps(scope: Scope, x: Array, mask: Array | None) -> tuple[Array, Array | None]:
    """x (rows, ..., channels) as (rows, positions, channels), and its mask as (rows, positions)."""
    shape = (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
    mask = item_mask(scope, x, mask)
    return scope.xp.reshape(x, shape), None if mask is None else scope.xp.reshape(mask, shape[:2])


def step_positions(scope: Scope, x: Array) -> Array:
    """How many real steps precede each step: (time,), or (rows, time) if rows are padded."""
    xp, mask = scope.xp, scope.mask(x)
    positions = xp.arange(x.shape[1], dtype=xp.int32, device=x.device)
    count = xp.full((1,), x.shape[1], dtype=xp.int32, device=x.device)
    if mask is not None:
        real, earlier = xp.astype(mask, x.dtype), positions[:, None] < positions[None, :]
        positions = xp.astype(real @ xp.astype(earlier, x.dtype), xp.int32)
        count = xp.astype(xp.sum(real, axis=1, keepdims=True), xp.int32)
    start = scope.carried("start", xp.zeros_like(count))
    scope.carry("start", start + count)
    return start + positions


def refuse_stream(scope: Scope, remedy: str = "call the model on whole sequences") -> None:
    """For a layer whose output at one step depends on later steps."""
    if scope.streaming:
        raise InputError(f"needs the whole sequence, so it cannot run in a stream; {remedy}")
