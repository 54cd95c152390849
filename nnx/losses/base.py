"""What a loss is: its values and gradient, the targets it accepts, and what it predicts."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.functions import NeedsTrace, can_retrace
from nnx.compiler.derivatives.inner import InnerTrace, check_floats, or_zeros, untraceable
from nnx.compiler.derivatives.reverse import gradients
from nnx.compiler.traced import as_node
from nnx.errors import InputError
from nnx.validate import refuse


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
    def forward(self, xp: Namespace, output: Array, target: Array) -> Array | tuple[Array, Array]:
        """The loss of each item. Its gradient at `output` is derived, unless it is returned too.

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


@dataclass(frozen=True)
class LossFunction(Loss):
    """What `loss=function` stands for. `function(xp, output, target)` gives each item's loss.

    Targets have the output's shape, or differ from it only in the last axis. Integers with no
    such axis are labels, and stay integers.
    """

    function: Callable[[Namespace, Array, Array], Array]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise refuse(self, "function", "a function (xp, output, target)")

    def forward(self, xp: Namespace, output: Array, target: Array) -> Array:
        values = self.function(xp, output, target)
        is_column = getattr(values, "shape", None) == (*output.shape[:-1], 1) != output.shape
        return values[..., 0] if is_column else values

    def check(self, y: np.ndarray, shape: Shape) -> np.ndarray:
        if len(shape) > 1 and y.shape == shape[:-1]:
            are_labels = y.dtype.kind in "iu" and shape[-1] > 1
            return y if are_labels else y[..., None]
        return y if y.ndim > 1 and y.shape[:-1] == shape[:-1] else aligned(y, shape)

    def target(self, xp: Namespace, output: Array, y: Array) -> Array:
        return xp.astype(y, xp.int32 if y.ndim < output.ndim else output.dtype)


def as_loss(given: Any) -> Any:
    """A function becomes a `LossFunction`. Anything else is left for the caller to check."""
    is_function = callable(given) and not isinstance(given, type | Loss)
    return LossFunction(given) if is_function else given


def values_and_gradient(
    xp: Namespace, loss: Loss, output: Array, target: Array
) -> tuple[Array, Array]:
    """The loss of each item, and the gradient of their sum, whether it is written or derived."""
    token = can_retrace.set(xp is not tracing)
    try:
        result = loss.forward(xp, output, target)
    except NeedsTrace:
        result = None
    finally:
        can_retrace.reset(token)
    if isinstance(result, tuple):
        return result
    with InnerTrace(xp) as inner:
        source = inner.lift(output)
        try:
            values: Any = loss.forward(tracing, source, inner.lift(target))
        except (TypeError, AttributeError) as error:
            raise untraceable(error, "have a Loss return (values, gradient)") from error
        if not isinstance(values, tuple):
            y = as_node(values)
            check_floats("the loss", [y])
            (total,) = gradients([(y, inner.lift_like(1.0, y))], [source.node], {})
            values = values, or_zeros(total, source.node)
        values, gradient = inner.results(values)
    return values, gradient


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
