"""Layers that enlarge sequences and images, with no weights."""

from dataclasses import dataclass
from typing import ClassVar, cast

from nnx.arrays import Array, Shape
from nnx.kernels.upsample import upsample, upsample_backward
from nnx.layers.base import Backward, Layer, Scope
from nnx.layers.sequences import refuse_stream
from nnx.layers.sliding import Sizes, check_sizes, spatial
from nnx.validate import check_choice


@dataclass(frozen=True)
class Upsample(Layer):
    """Upsampling over any number of spatial axes."""

    axes: ClassVar[int]

    size: Sizes = 2
    mode: str = "nearest"

    def __post_init__(self) -> None:
        check_sizes(self, self.axes, "size")
        check_choice(self, "mode", "nearest", "linear")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        refuse_stream(scope)
        xp, y = scope.xp, spatial(scope, x, self.axes)
        factors, linear = dict(enumerate(cast(Shape, self.size), 1)), self.mode == "linear"
        mask = scope.mask(y) if self.axes == 1 else None
        real = None if mask is None else mask[..., None]
        for axis, factor in factors.items():
            y = upsample(xp, y, axis, factor, linear, real)

        def backward(dy: Array) -> Array:
            for axis, factor in factors.items():
                dy = upsample_backward(xp, dy, axis, factor, linear, real)
            return dy

        if mask is None:
            return y, backward
        return scope.with_mask(y, upsample(xp, mask, 1, factors[1], linear=False)), backward


@dataclass(frozen=True)
class Upsample1D(Upsample):
    """`Upsample2D` for (rows, time, channels). A padded step becomes `size` padded steps."""

    axes = 1


@dataclass(frozen=True)
class Upsample2D(Upsample):
    """Makes (rows, height, width, channels) `size` times as high and as wide.

    `size` is a whole number or one for each axis. `"nearest"` repeats each pixel, and `"linear"`
    interpolates between the pixels' centres, as PyTorch does with `align_corners=False`.
    """

    axes = 2
