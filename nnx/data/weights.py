"""How much each item counts in the loss: sample weights, class weights and padding."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import leading_product, spread
from nnx.data.labels import counted_items, has_distributions
from nnx.data.reader import Examples
from nnx.errors import InputError
from nnx.losses.base import Loss
from nnx.runtime.ranks import Ranks

Rows = np.ndarray | slice


def real_items(loss: Loss, examples: Examples) -> np.ndarray | None:
    """False at padding and at what the loss ignores, over leading axes of the targets."""
    return leading_product(
        examples.mask, counted_items(loss, examples.fields["y"], examples.output_shape)
    )


def item_weights(loss: Loss, examples: Examples) -> np.ndarray | None:
    """The weights, with 0 for each item that is not real. None if all are 1."""
    return leading_product(examples.fields.get("weights"), real_items(loss, examples))


def row_weights(loss: Loss, examples: Examples) -> np.ndarray | None:
    """For each row, the mean weight of its real items. None if there are no weights."""
    weights = examples.fields.get("weights")
    if weights is None or weights.ndim == 1:
        return weights
    real = leading_product(np.ones(weights.shape), real_items(loss, examples))
    assert real is not None
    totals = (spread(weights, real) * real).reshape(examples.rows, -1).sum(axis=1)
    counts = real.reshape(examples.rows, -1).sum(axis=1)
    return totals / np.maximum(counts, 1)


def weight_totals(loss: Loss, examples: Examples, rows: Rows = slice(None)) -> np.ndarray:
    """The total weight of the real items in these rows, and their number."""
    y, real = examples.fields["y"], real_items(loss, examples)
    weights = leading_product(examples.fields.get("weights"), real)
    totals = []
    for factor in (weights, real):
        factor = (np.ones(len(y), bool) if factor is None else factor)[rows]
        items_each = int(np.prod(y.shape[factor.ndim :]))
        totals.append(factor.sum(dtype=np.float64) * items_each)
    return np.array(totals)


class WeightSummary(NamedTuple):
    """Of the real items of some batches. The defaults stand for none."""

    total: float = 0.0
    items: float = 0.0
    least: float = math.inf
    """The smallest weight above 0."""
    most: float = 0.0

    @classmethod
    def of(cls, loss: Loss, examples: Examples, rows: Rows = slice(None)) -> "WeightSummary":
        total, items = weight_totals(loss, examples, rows).tolist()
        weights = examples.fields["weights"][rows] if "weights" in examples.fields else np.ones(1)
        least = weights.min(initial=math.inf, where=weights > 0)
        return cls(total, items, float(least), float(weights.max()))

    def merged(self, other: "WeightSummary") -> "WeightSummary":
        total, items = self.total + other.total, self.items + other.items
        return WeightSummary(total, items, min(self.least, other.least), max(self.most, other.most))

    def could_include(self, other: "WeightSummary") -> bool:
        """Whether the other's weights are of the same size as these."""
        return other.most <= 2 * self.most and other.least >= self.least / 2 and self.total > 0

    @property
    def mean(self) -> float:
        return self.total / max(self.items, 1)


def row_classes(loss: Loss, examples: Examples) -> np.ndarray | None:
    """The class of each row, if each has one."""
    y, shape = examples.fields["y"], examples.output_shape
    if loss.class_count(shape) is None or len(shape) > 2:
        return None
    if has_distributions(loss, y, shape):
        return y.argmax(axis=1)
    if y.size != len(y):
        return None
    return y.reshape(-1) if y.ndim < len(shape) else y.reshape(-1) > 0.5


def with_class_weights(
    loss: Loss, examples: Examples, class_weight: Any, ranks: Ranks, rows: Rows = slice(None)
) -> Examples:
    """The examples, weighted by their classes too. `"balanced"` counts only `rows`."""
    if class_weight is None:
        return examples
    y, shape = examples.fields["y"], examples.output_shape
    count = loss.class_count(shape)
    if count is None:
        raise InputError(f"class_weight: {type(loss).__name__} has no classes; use sample_weight")
    if isinstance(class_weight, str) and class_weight == "balanced":
        sizes = ranks.total("classes", _class_sizes(loss, examples, count, rows))
        table = sizes.sum() / max(np.count_nonzero(sizes), 1) / np.where(sizes > 0, sizes, 1)
    else:
        table = _table(class_weight, examples.schema["y"].classes or tuple(range(count)))
    if has_distributions(loss, y, shape):
        weights = y @ table
    elif y.ndim < len(shape) or count > 2:
        weights = table.take(y.astype(np.int64), mode="clip")  # the loss skips ignored labels
    else:
        weights = table[0] + y * (table[1] - table[0])
    weights = leading_product(examples.fields.get("weights"), weights)
    return examples.with_fields(weights=np.asarray(weights, examples.structure.forward.dtype))


def _class_sizes(loss: Loss, examples: Examples, count: int, rows: Rows) -> np.ndarray:
    """The total weight of each class."""
    y, shape, given = examples.fields["y"], examples.output_shape, item_weights(loss, examples)
    weights = np.broadcast_to(1.0 if given is None else spread(given, y), y.shape)[rows]
    if has_distributions(loss, y, shape):
        return (y[rows] * weights).reshape(-1, count).sum(axis=0, dtype=float)
    if y.ndim < len(shape) or count > 2:
        counts = weights > 0
        return np.bincount(y[rows][counts].astype(np.int64), weights[counts], count)
    ones = (y[rows] * weights).sum(dtype=float)
    return np.array([weights.sum(dtype=float) - ones, ones])


def _table(class_weight: Any, classes: tuple[Any, ...]) -> np.ndarray:
    if not isinstance(class_weight, Mapping) or not class_weight.keys() <= set(classes):
        raise InputError(
            f"class_weight: expected 'balanced' or a dict with keys from {list(classes)}, "
            f"got {class_weight!r}"
        )
    table = np.array([class_weight.get(label, 1.0) for label in classes])
    if table.dtype.kind not in "iuf" or not np.all((table >= 0) & np.isfinite(table)):
        raise InputError(f"class_weight: expected finite weights of 0 or more, got {class_weight}")
    return table.astype(float)
