"""What training minimises, which targets each loss accepts, and what its outputs predict."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.errors import InputError
from nnx.kernels import losses as kernels
from nnx.kernels.activations import sigmoid, softmax
from nnx.validate import check_count, check_number, is_built_in, refuse


class Loss(ABC):
    """A frozen dataclass of settings. Only `forward` must be written; the model averages."""

    metrics: ClassVar[tuple[str, ...]] = ()
    """What `evaluate` reports when the model names no metrics."""
    takes_logits: ClassVar[bool] = False

    @abstractmethod
    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        """The loss of each item, and its gradient, which has the shape of `output`.

        An item is one element of `output`, or one vector along its last axis.
        """

    @property
    def separate_rows(self) -> bool:
        """Whether a row's loss ignores the other rows. If so, batch sizes can share their code."""
        return is_built_in(self)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        """Finite targets `y` as `forward` takes them, for outputs of `shape`, or an InputError."""
        return aligned(y, shape)

    def class_count(self, shape: Shape) -> int | None:
        """How many classes outputs of `shape` tell apart. None for regression."""
        return None

    def target(self, xp: Namespace, output: Array, y: Array) -> Array:
        """A batch of checked targets, in the dtype for `forward`."""
        return xp.astype(y, output.dtype)

    def counted(self, xp: Namespace, output: Array, target: Array) -> Array | None:
        """False for each item that is left out of the average. None if all count."""
        return None

    def predict(self, xp: Namespace, output: Array) -> Array:
        return output

    def probabilities(self, xp: Namespace, output: Array) -> Array:
        raise InputError(
            f"predict_proba: {type(self).__name__} gives no probabilities; "
            "use predict, or train with CrossEntropy or BinaryCrossEntropy"
        )


def aligned(y: np.ndarray, shape: Shape) -> np.ndarray:
    """`y` in `shape`. A last axis of 1 may be added, but nothing is ever broadcast."""
    if y.shape == shape:
        return y
    if (*y.shape, 1) == shape:
        return y[..., None]
    raise InputError(
        f"y: expected shape {shape} to match the output, got {y.shape}; "
        "give the last layer one unit for each column of y"
    )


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
        if y.dtype.kind == "f" or y.min() < 0 or y.max() >= classes:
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


@dataclass(frozen=True)
class MeanSquaredError(Loss):
    """The mean of `(output - target)²` over rows and outputs."""

    metrics = ("mae", "rmse", "r2")

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.squared_error(xp, output, target)


@dataclass(frozen=True)
class MeanAbsoluteError(Loss):
    """The mean of `|output - target|`, which fits the median and shrugs off outliers."""

    metrics = MeanSquaredError.metrics

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.absolute_error(xp, output, target)


@dataclass(frozen=True)
class Huber(Loss):
    """Half the squared error within `delta` of the target, and linear beyond."""

    delta: float = 1.0

    metrics = MeanSquaredError.metrics

    def __post_init__(self) -> None:
        check_number(self, "delta", "(0, inf)")

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        return kernels.huber(xp, output, target, self.delta)


@dataclass(frozen=True)
class Quantile(Loss):
    """The pinball loss, which makes the output the quantile `q` of the target.

    With several, as in `Quantile((0.1, 0.5, 0.9))`, the model has one output for each, and one
    target for them all.
    """

    q: float | tuple[float, ...] = 0.5

    def __post_init__(self) -> None:
        q = np.asarray(self.q)
        if q.dtype.kind != "f" or q.ndim > 1 or not q.size or not np.all((q > 0) & (q < 1)):
            raise refuse(self, "q", "a number between 0 and 1, or a list of them")
        object.__setattr__(self, "q", tuple(q.tolist()) if q.ndim else q.item())

    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        q = xp.asarray(self.q, dtype=output.dtype, device=output.device)
        return kernels.pinball(xp, output, target, q)

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        if not isinstance(self.q, tuple):
            return aligned(y, shape)
        if shape[-1] != len(self.q):
            raise InputError(
                f"Quantile: expected one output for each of {self.q}, got shape {shape}; "
                f"end the model with Dense({len(self.q)})"
            )
        return aligned(y, (*shape[:-1], 1))
