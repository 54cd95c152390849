"""What a loss is: its values and gradient, the targets it accepts, and what it predicts."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.errors import InputError


class Loss(ABC):
    """A frozen dataclass of settings. Only `forward` must be written; the model averages."""

    metrics: ClassVar[tuple[str, ...]] = ()
    """What `evaluate` reports when the model names no metrics."""
    takes_logits: ClassVar[bool] = False
    separate_rows: ClassVar[bool] = False
    """Promises that a row's loss ignores the other rows, where the traced code cannot show it."""
    shift_invariant: ClassVar[bool] = False
    """The same, for a loss that depends only on `output - target`, as scaled targets need."""
    is_density: ClassVar[bool] = False
    """Says that the loss is -log of a density, which has no lowest value for a check to aim at."""

    @abstractmethod
    def forward(self, xp: Namespace, output: Array, target: Array) -> tuple[Array, Array]:
        """The loss of each item, and its gradient, which has the shape of `output`.

        An item is one element of `output`, or one vector along its last axis.
        """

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
