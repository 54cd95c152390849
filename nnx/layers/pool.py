"""Pooling layers."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.kernels import pool as kernels
from nnx.layers.alignment import Aligned, align
from nnx.layers.base import Backward, Layer, Scope, floating
from nnx.layers.sequences import as_steps, blank, refuse_stream
from nnx.layers.sliding import Padding, Sizes, check_padding, check_sizes, spatial, window_on
from nnx.validate import refuse


@dataclass(frozen=True)
class Pool(Layer):
    """Pooling over any number of spatial axes."""

    axes: ClassVar[int]

    size: Sizes = 2
    stride: Sizes | None = None
    padding: Padding = "valid"

    def __post_init__(self) -> None:
        if self.stride is None:
            object.__setattr__(self, "stride", self.size)
        check_sizes(self, self.axes, "size", "stride")
        check_padding(self, self.axes, "valid", "same")
        if not isinstance(self.padding, str) and (np.max(self.padding, axis=1) >= self.size).any():
            raise refuse(self, "padding", "less than size, so that every window holds an input")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        refuse_stream(scope)
        x = spatial(scope, x, self.axes)
        window = window_on(x, self.size, self.stride, (1,) * self.axes, self.padding)
        aligned = align(scope, x, window, self.padding == "same")
        y, backward = self._pool(scope, aligned)
        if aligned.mask is None:
            return y, backward
        mask = aligned.output_mask
        if mask is not aligned.mask:  # a window may lie wholly between two real steps
            counts = kernels.real_counts(scope.xp, x, aligned.window, aligned.mask)
            mask = mask & (counts[..., 0] > 0)
        y = scope.with_mask(blank(scope, y, mask), mask)
        return y, lambda dy: aligned.backward(scope, backward(blank(scope, dy, mask)))

    @abstractmethod
    def _pool(self, scope: Scope, aligned: Aligned) -> tuple[Array, Backward]:
        """Pool the real steps of each window."""


class MaxPool(Pool):
    def _pool(self, scope: Scope, aligned: Aligned) -> tuple[Array, Backward]:
        x, window = blank(scope, aligned.x, aligned.mask, -math.inf), aligned.window
        y = kernels.max_pool(scope.xp, x, window)
        return y, lambda dy: kernels.max_pool_backward(scope.xp, x, y, window, dy)


class AveragePool(Pool):
    def _pool(self, scope: Scope, aligned: Aligned) -> tuple[Array, Backward]:
        x, window, mask = aligned.x, aligned.window, aligned.mask
        y = kernels.average_pool(scope.xp, x, window, mask)
        return y, lambda dy: kernels.average_pool_backward(scope.xp, x, window, dy, mask)


@dataclass(frozen=True)
class MaxPool1D(MaxPool):
    """`MaxPool2D` for (rows, time, channels). Skips padded steps."""

    axes = 1


@dataclass(frozen=True)
class MaxPool2D(MaxPool):
    """The largest value in each window of (rows, height, width, channels).

    `stride` defaults to `size`; `padding` is as in `Conv2D`, but never wins. Among equal values
    the first gets the gradient.
    """

    axes = 2


@dataclass(frozen=True)
class AveragePool1D(AveragePool):
    """`AveragePool2D` for (rows, time, channels). Skips padded steps."""

    axes = 1


@dataclass(frozen=True)
class AveragePool2D(AveragePool):
    """The mean of each window of (rows, height, width, channels).

    `stride` defaults to `size`; `padding` is as in `Conv2D`, but is left out of the mean.
    """

    axes = 2


@dataclass(frozen=True)
class GlobalMaxPool(Layer):
    """Each channel's maximum: (rows, ..., channels) -> (rows, channels). Skips padding."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, shape = scope.xp, x.shape
        x, mask = _as_steps(scope, x)
        x = blank(scope, x, mask, -math.inf)
        y = xp.max(x, axis=1)
        any_real = None if mask is None else xp.any(mask, axis=1)

        def backward(dy: Array) -> Array:
            steps = xp.arange(x.shape[1], dtype=xp.int32, device=x.device)[:, None]
            won = steps == kernels.first_maximum(xp, x, y)[:, None, :]
            return xp.reshape(blank(scope, xp.where(won, dy[:, None, :], 0.0), mask), shape)

        return scope.with_mask(blank(scope, y, any_real), None), backward


@dataclass(frozen=True)
class GlobalAveragePool(Layer):
    """Each channel's mean: (rows, ..., channels) -> (rows, channels). Skips padding."""

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, shape = scope.xp, x.shape
        x, mask = _as_steps(scope, x)
        share = 1 / x.shape[1]
        if mask is not None:
            count = xp.sum(xp.astype(mask, x.dtype), axis=1, keepdims=True)
            share = 1 / xp.where(count == 0, 1.0, count)

        def backward(dy: Array) -> Array:
            dx = xp.broadcast_to((dy * share)[:, None, :], x.shape)
            return xp.reshape(blank(scope, dx, mask), shape)

        return scope.with_mask(xp.sum(blank(scope, x, mask), axis=1) * share, None), backward


def _as_steps(scope: Scope, x: Array) -> tuple[Array, Array | None]:
    """`x` as (rows, positions, channels), and its mask."""
    refuse_stream(scope)
    if x.ndim < 3 or 0 in x.shape[1:]:
        raise InputError(
            f"expected (rows, ..., channels) with an axis to pool over, got shape "
            f"{tuple(x.shape)}; a single channel needs its own axis: x[..., None]"
        )
    return as_steps(scope, floating(scope, x), scope.mask(x))
