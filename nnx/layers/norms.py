"""Layers that bring activations to mean 0 and variance 1, then scale and shift them."""

import functools
import math
from dataclasses import KW_ONLY, dataclass

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels import norms
from nnx.kernels.sums import sum_rows
from nnx.layers.base import Backward, Layer, Scope, features
from nnx.layers.initializers import ones, zeros
from nnx.layers.sequences import as_steps, blank, item_mask, refuse_stream
from nnx.layers.sliding import group_width
from nnx.validate import check_count, check_flag, check_number


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Normalises each row over its last axis, then applies a learned `weight` and `bias`."""

    eps: float = 1e-5
    bias: bool = True

    def __post_init__(self) -> None:
        check_number(self, "eps", "(0, inf)")
        check_flag(self, "bias")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, features(scope, x)
        w = scope.param("weight", x.shape[-1:], ones)
        b = scope.param("bias", x.shape[-1:], zeros) if self.bias else None
        unit, inverse_std = norms.layer_norm(xp, x, self.eps)

        def backward(dy: Array) -> Array:
            dw, db = norms.scale_shift_backward(xp, unit, dy)
            scope.add_grad("weight", dw)
            if self.bias:
                scope.add_grad("bias", db)
            return norms.layer_norm_backward(xp, unit, inverse_std, dy * w)

        return norms.scale_shift(xp, unit, w, b), backward


@dataclass(frozen=True, kw_only=True)
class RMSNorm(Layer):
    """Divides by the root mean square over the last axis, then applies a learned `weight`."""

    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_number(self, "eps", "(0, inf)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, features(scope, x)
        w = scope.param("weight", x.shape[-1:], ones)
        unit, inverse_rms = norms.rms_norm(xp, x, self.eps)

        def backward(dy: Array) -> Array:
            scope.add_grad("weight", sum_rows(xp, dy * unit))
            return norms.rms_norm_backward(xp, unit, inverse_rms, dy * w)

        return unit * w, backward


@dataclass(frozen=True)
class GroupNorm(Layer):
    """Normalises each row of (rows, ..., channels) in `groups` groups of neighbouring channels.

    A group's statistics are taken over all its positions. Each channel then has a learned
    `weight` and `bias`. Padded steps of sequences are left out, and give zeros.
    """

    groups: int
    _: KW_ONLY
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_count(self, "groups")
        check_number(self, "eps", "(0, inf)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, features(scope, x)
        group_width(x, self.groups)
        w = scope.param("weight", x.shape[-1:], ones)
        b = scope.param("bias", x.shape[-1:], zeros)
        if x.ndim > 2:
            refuse_stream(scope, "use LayerNorm or RMSNorm")
        mask = scope.mask(x) if x.ndim > 2 else None  # otherwise the steps are the channels
        steps, real = as_steps(scope, x, mask)
        mean = functools.partial(norms.group_mean, groups=self.groups, real=real)
        unit, inverse_std = norms.layer_norm(xp, steps, self.eps, mean)

        def backward(dy: Array) -> Array:
            dy = xp.reshape(blank(scope, dy, mask), steps.shape)
            dw, db = norms.scale_shift_backward(xp, unit, dy)
            scope.add_grad("weight", dw)
            scope.add_grad("bias", db)
            dsteps = norms.layer_norm_backward(xp, unit, inverse_std, dy * w, mean)
            return blank(scope, xp.reshape(dsteps, x.shape), mask)

        y = blank(scope, xp.reshape(norms.scale_shift(xp, unit, w, b), x.shape), mask)
        return (y if mask is None else scope.with_mask(y, mask)), backward


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Normalises each channel (the last axis) over the batch, then applies `weight` and `bias`.

    Training uses the batch's own statistics, and moves `running_mean` and `running_var` a
    fraction `momentum` of the way towards them, as PyTorch does. Evaluation uses the running ones.
    Padded steps of sequences are left out, and give zeros.
    """

    momentum: float = 0.1
    eps: float = 1e-5

    def __post_init__(self) -> None:
        check_number(self, "momentum", "[0, 1]")
        check_number(self, "eps", "(0, inf)")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x, all_reduce = scope.xp, features(scope, x), scope.shared.sum_over_processes
        w = scope.param("weight", x.shape[-1:], ones)
        b = scope.param("bias", x.shape[-1:], zeros)
        mean = scope.state("running_mean", x.shape[-1:], zeros)
        variance = scope.state("running_var", x.shape[-1:], ones)
        mask = scope.mask(x) if x.ndim > 2 else None  # otherwise the steps are the channels
        if scope.training:
            if all_reduce is None and math.prod(x.shape[:-1]) < 2:
                raise InputError(
                    f"a training batch of shape {tuple(x.shape)} has one value per channel, so no "
                    "variance; train on two or more rows at a time, or use LayerNorm"
                )
            batch = norms.batch_moments(xp, x, all_reduce, item_mask(scope, x, mask))
            # A lone row shared between processes has variance 0, which must not become 0 / 0.
            unbiased = batch.variance * (batch.count / (batch.count - 1 + 1e-30))
            scope.set_state("running_mean", mean + self.momentum * (batch.mean - mean))
            scope.set_state("running_var", variance + self.momentum * (unbiased - variance))
            mean, variance = batch.mean, batch.variance
        unit, inverse_std = norms.batch_norm(xp, x, mean, variance, self.eps)

        def backward(dy: Array) -> Array:
            dy = blank(scope, dy, mask)
            dw, db = norms.scale_shift_backward(xp, unit, dy)
            scope.add_grad("weight", dw)
            scope.add_grad("bias", db)
            if scope.training:
                dy = norms.batch_norm_backward(xp, unit, dy, dw, db, batch.count, all_reduce)
            return blank(scope, dy * (w * inverse_std), mask)

        y = blank(scope, norms.scale_shift(xp, unit, w, b), mask)
        return (y if mask is None else scope.with_mask(y, mask)), backward
