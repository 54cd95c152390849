"""Class labels: finding them in the first data, and numbering them for the loss."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnx.arrays import Array, Shape, Spec
from nnx.backend import Backend
from nnx.data.convert import numeric, to_host
from nnx.errors import InputError
from nnx.losses.base import Loss, values_and_gradient
from nnx.losses.metrics import estimates

Classes = tuple[Any, ...]

BOOLEANS = (False, True)


def read_classes(given: Any) -> Classes | None:
    """The argument `classes` of a model."""
    if given is None:
        return None
    classes = np.asarray(given, dtype=object)
    labels = [x.item() if isinstance(x, np.generic) else x for x in classes.flat]
    alike = any(all(isinstance(x, kind) for x in labels) for kind in (str, int | float))
    if classes.ndim != 1 or not alike or len(labels) < 2 or len(set(labels)) < len(labels):
        raise InputError(
            f"classes: expected two or more different strings or numbers, got {given!r:.80}"
        )
    return tuple(labels)


def are_booleans(classes: Classes | None) -> bool:
    return classes is not None and classes == BOOLEANS and isinstance(classes[0], bool)


def is_text(y: np.ndarray) -> bool:
    if y.dtype.kind == "S" or (y.dtype == object and isinstance(y.flat[0], bytes)):
        raise InputError("y: has bytes, which no predicted label would equal; use y.astype(str)")
    return y.dtype.kind in "UT" or (y.dtype == object and any(isinstance(v, str) for v in y.flat))


def has_distributions(loss: Loss, y: np.ndarray, shape: Shape) -> bool:
    """Whether the last axis of `y`, like that of outputs of `shape`, runs over the classes."""
    count = loss.class_count(shape)
    if y.shape != shape or count != shape[-1] or len(shape) < 2 or is_text(y):
        return False
    if count > 2:
        return True
    # Two outputs may be two classes, with one loss for both, or two answers of yes or no.
    # Only the shape of the loss's values is read.
    rows = np.full((2, *shape[1:]), 0.5)
    values, _ = values_and_gradient(np, loss, rows, loss.target(np, rows, rows))
    return values.ndim < len(shape)


def usual_targets(loss: Loss, row: Shape, dtype: str) -> Spec:
    """The spec of one row's targets as users mostly give them, for one row's output."""
    shape = (2, *row)
    if has_distributions(loss, np.zeros(shape), shape):
        return Spec(row[:-1], "int64")
    return Spec(estimated_row(loss, row), dtype)


def estimated_row(loss: Loss, row: Shape) -> Shape:
    """The shape of the values that one row's output stands for, such as a Gaussian's means."""
    return estimates(np, loss, np.zeros((1, *row))).shape[1:]


def counted_items(loss: Loss, y: np.ndarray, shape: Shape) -> np.ndarray | None:
    """`loss.counted` for all the targets `y` of outputs of `shape`."""
    output = np.broadcast_to(0.0, shape)
    return loss.counted(np, output, loss.target(np, output, y))


def _ignored(loss: Loss, labels: list[Any], count: int) -> set[Any]:
    """Those of these labels that the loss leaves out."""
    numbers = [x for x in labels if not isinstance(x, str) and abs(x) < 2**31 and x == int(x)]
    counted = counted_items(loss, np.array(numbers), (len(numbers), count)) if numbers else None
    if counted is None:
        return set()
    return {label for label, counts in zip(numbers, counted, strict=True) if not np.all(counts)}


def _distinct(y: np.ndarray) -> tuple[list[Any], np.ndarray]:
    """The labels that occur, and each entry's place among them."""
    if not is_text(y):
        y = numeric("y", y)
    elif y.dtype == object:
        others = [v for v in y.flat if not isinstance(v, str)]
        if others:
            raise InputError(f"y: mixes text labels with {others[0]!r}; drop rows with no label")
        y = y.astype(str)
    labels, places = np.unique(y, return_inverse=True)
    return labels.tolist(), places.reshape(y.shape)


def find_classes(
    loss: Loss, y: np.ndarray, shape: Shape, gather: Callable[[Any], list[Any]]
) -> Classes | None:
    """The classes that the first targets show. None for 0, 1, 2, ..., and if there are none.

    `gather` gives a value's counterparts on all ranks, whose targets may lack some labels.
    """
    if is_text(y):
        return tuple(sorted(set().union(*gather(_distinct(y)[0]))))
    count = loss.class_count(shape)
    if count is None or has_distributions(loss, y, shape):
        return None
    is_boolean = y.dtype == bool or all(isinstance(v, bool | np.bool_) for v in y.flat)
    if all(gather(is_boolean)) and count == 2:
        return BOOLEANS
    y = numeric("y", y)
    if all(gather(bool(y.min() >= 0 and y.max() <= count - 1))):
        return None
    labels = sorted(set().union(*gather(np.unique(y)[: count + 2].tolist())))
    labels = sorted({*labels} - _ignored(loss, labels, count))
    if len(labels) != count or not all(float(label).is_integer() for label in labels):
        return None  # the loss will say what is wrong with them
    return None if labels == list(range(count)) else tuple(labels)


def encode(loss: Loss, y: np.ndarray, shape: Shape, classes: Classes) -> np.ndarray:
    """`y` with the number of each label's class in its place."""
    count = loss.class_count(shape)
    if count is None:
        raise InputError(
            f"y: has labels such as {classes[0]!r}, but the loss fits numbers; use CrossEntropy"
        )
    if count != len(classes):
        raise InputError(
            f"y: has {len(classes)} classes, but the model tells {count} apart; give the last "
            "layer one unit for each class, or list them all with Model(classes=...)"
        )
    if has_distributions(loss, y, shape) or (are_booleans(classes) and not is_text(y)):
        return y
    clashes = _ignored(loss, list(range(count)), count)
    if clashes:
        raise InputError(f"ignore_index: {min(clashes)} is the number of a class; use -1 instead")
    labels, places = _distinct(y)
    numbers = {label: number for number, label in enumerate(classes)}
    numbers |= {label: label for label in _ignored(loss, labels, count)}
    unknown = [label for label in labels if label not in numbers]
    if unknown:
        raise InputError(
            f"y: expected labels from {list(classes)!r:.200}, got {unknown[0]!r}; "
            "list every label with Model(classes=...) before training"
        )
    return np.array([numbers[label] for label in labels], np.int32)[places]


def decode(backend: Backend, numbers: Array, classes: Classes) -> Array:
    """The labels of the classes with these numbers. Only booleans can stay on the device."""
    if are_booleans(classes):
        with backend.active():
            return numbers != 0
    return np.array(classes)[to_host(backend, numbers)]
