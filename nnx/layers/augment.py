"""Layers that vary training images at random, and do nothing in evaluation."""

from dataclasses import dataclass

from nnx.arrays import Array
from nnx.kernels import random
from nnx.kernels.images import mirror, shift
from nnx.layers.base import Backward, Layer, Scope
from nnx.layers.dropout import random_key
from nnx.layers.sliding import Sizes, check_sizes, spatial
from nnx.validate import check_choice

FLIPPED_AXES = {"horizontal": (2,), "vertical": (1,), "both": (1, 2)}


@dataclass(frozen=True)
class RandomFlip(Layer):
    """In training, mirrors each image of (rows, height, width, channels) with probability 1/2.

    `direction` is `"horizontal"` (left to right), `"vertical"`, or `"both"`, each drawn separately.
    """

    direction: str = "horizontal"

    def __post_init__(self) -> None:
        check_choice(self, "direction", *FLIPPED_AXES)

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, spatial(scope, x, 2)
        if not scope.training:
            return x, lambda dy: dy
        coins = random.bernoulli(
            xp, random_key(scope), (x.shape[0], 2), 0.5, scope.shared.first_row
        )

        def flip(images: Array) -> Array:
            for axis in FLIPPED_AXES[self.direction]:
                images = mirror(xp, images, coins[:, axis - 1], axis)
            return images

        y = flip(x)
        scope.shared.declared.augmented.append((scope.path, y))
        return y, flip


@dataclass(frozen=True)
class RandomShift(Layer):
    """In training, moves each image of (rows, height, width, channels) by up to `pixels`.

    `pixels` is one number or (vertical, horizontal). Every whole offset from `-pixels` to `pixels`
    is equally likely, and zeros fill the gap.
    """

    pixels: Sizes

    def __post_init__(self) -> None:
        check_sizes(self, 2, "pixels", least=0)

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp, x = scope.xp, spatial(scope, x, 2)
        if not scope.training or self.pixels == (0, 0):
            return x, lambda dy: dy
        draws = random.bits(xp, random_key(scope), (x.shape[0], 2), scope.shared.first_row)
        down, right = (
            (draws[:, axis] & 0x7FFFFFFF) % (2 * most + 1) - most
            for axis, most in enumerate(self.pixels)  # type: ignore[arg-type]
        )
        y = shift(xp, x, down, right)
        scope.shared.declared.shifts.append((y, x))
        scope.shared.declared.augmented.append((scope.path, y))
        return y, lambda dy: shift(xp, dy, -down, -right)
