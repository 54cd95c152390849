"""The cross-entropies, whose outputs are logits."""

from dataclasses import dataclass

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.errors import InputError
from nnx.kernels import losses as kernels
from nnx.kernels.activations import sigmoid, softmax
from nnx.losses.base import Loss, aligned
from nnx.validate import check_count, check_number


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Loss):
    """Softmax cross-entropy of logits (rows, ..., classes).

    Targets are labels (rows, ...) or probabilities (rows, ..., classes). Labels equal to
    `ignore_index` add nothing, and are not counted in the average. `label_smoothing` moves that
    share of each target evenly onto all classes.
    """

    label_smoothing: float = 0.0
    ignore_index: int | None = None

    metrics = ("accuracy",)
    takes_logits = True

    def __post_init__(self) -> None:
        check_number(self, "label_smoothing", "[0, 1]")
        if self.ignore_index is not None:
            check_count(self, "ignore_index", least=-(2**31))

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        classes, smoothing = output.shape[-1], self.label_smoothing
        if target.ndim < output.ndim:
            if not smoothing:
                return kernels.cross_entropy(xp, output, target)
            target = xp.astype(kernels.one_hot(xp, target, classes), output.dtype)
        smoothed = target * (1 - smoothing) + smoothing / classes
        return kernels.soft_cross_entropy(xp, output, smoothed)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        classes = self.class_count(shape)
        if y.shape == shape:
            if y.min() < 0 or np.abs(y.sum(axis=-1, dtype=float) - 1).max() > 1e-2:
                raise InputError(
                    "y: rows of probabilities must not be negative and must add up to 1; "
                    "for several labels in one row, use BinaryCrossEntropy"
                )
            return y
        if y.shape == (*shape[:-1], 1):
            y = y[..., 0]
        if y.shape != shape[:-1]:
            raise InputError(
                f"y: expected labels {shape[:-1]} or probabilities {shape}, got shape {y.shape}; "
                "give each row one label and each class one output, and Flatten any image"
            )
        # Read as unsigned, a negative label is a huge one, so one pass finds both.
        unsigned = y.view(f"u{y.itemsize}")
        if y.dtype.kind == "f" or unsigned.max() >= min(classes, 2 ** (8 * y.itemsize - 1)):
            wrong = (y < 0) | (y >= classes) | (y % 1 != 0)
            if self.ignore_index is not None:
                wrong &= y != self.ignore_index
            if wrong.any():
                raise InputError(
                    f"y: expected whole labels from 0 to {classes - 1}, got {y[wrong][0]} in row "
                    f"{wrong.nonzero()[0][0]}; give the last layer one unit for each class, "
                    "name other labels with Model(classes=...), or skip one with ignore_index="
                )
        return y

    def class_count(self, shape: Shape) -> int:
        if len(shape) < 2 or shape[-1] < 2:
            raise InputError(
                f"CrossEntropy: expected a logit for each of two or more classes, got shape "
                f"{shape}; widen the last layer, or use BinaryCrossEntropy for a single logit"
            )
        return shape[-1]

    def target(self, xp: Namespace, output: Array, y: Array) -> Array:
        return xp.astype(y, xp.int32 if y.ndim < output.ndim else output.dtype)

    def counted(self, xp: Namespace, output: Array, target: Array) -> Array | None:
        if self.ignore_index is None or target.ndim == output.ndim:
            return None
        return target != self.ignore_index

    def predict(self, xp: Namespace, output: Array) -> Array:
        return xp.argmax(output, axis=-1)

    def probabilities(self, xp: Namespace, output: Array) -> Array:
        return softmax(xp, output)


@dataclass(frozen=True)
class BinaryCrossEntropy(Loss):
    """Cross-entropy of one yes-or-no logit for each output. Targets lie from 0 to 1."""

    label_smoothing: float = 0.0

    metrics = ("accuracy",)
    takes_logits = True

    def __post_init__(self) -> None:
        check_number(self, "label_smoothing", "[0, 1]")

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        smoothed = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        return kernels.binary_cross_entropy(xp, output, smoothed)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        if y.min() < 0 or y.max() > 1:
            raise InputError(
                f"y: expected targets from 0 to 1, got {y.min()} to {y.max()}; name two other "
                "labels with Model(classes=...), or use CrossEntropy for more than two classes"
            )
        return aligned(y, shape)

    def class_count(self, shape: Shape) -> int:
        return 2

    def predict(self, xp: Namespace, output: Array) -> Array:
        return xp.astype(output > 0, xp.int32)

    def probabilities(self, xp: Namespace, output: Array) -> Array:
        return sigmoid(xp, output)
