"""Scores other than the loss. Each keeps a few totals, which batches and processes can merge."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array, Namespace, spread
from nnx.errors import InputError
from nnx.kernels.losses import one_hot
from nnx.kernels.sums import sum_rows
from nnx.losses import auc
from nnx.losses.base import Loss
from nnx.losses.moments import Moments, is_constant, merged, moments, pooled, root_mean_square

Totals = Sequence[Array]

MOST_BINS = 1 << 20
"""In one total. Every training step adds to them all."""


class Scored(NamedTuple):
    """A batch's outputs beside its targets, both in the user's units."""

    xp: Namespace
    loss: Loss
    output: Array
    y: Array
    """The targets in the data's own dtype."""
    weights: Array | None
    """Over the leading axes of the output. None if all are 1."""
    wide: Any
    """The dtype of the totals."""
    added: Mapping[str, Totals] = MappingProxyType({})
    """For each loss that the layers add, its weighted sum and the sum of the weights."""

    @property
    def target(self) -> Array:
        return self.loss.target(self.xp, self.output, self.y)

    @property
    def is_wide(self) -> bool:
        """Whether the squares of the outputs may overflow the dtype of the totals."""
        return self.output.dtype == self.wide

    def mean_totals(self, values: Array) -> Totals:
        """The weighted sum of `values`, and the sum of their weights."""
        xp = self.xp
        values = xp.astype(values, self.wide)
        weights = None if self.weights is None else xp.astype(self.weights, self.wide)
        return [xp.sum(weighted(xp, term, weights)) for term in (values, xp.ones_like(values))]

    def columns(self) -> Totals:
        """The errors, the targets and their weights, each as (items, outputs), losing no digit."""
        xp = self.xp
        output = xp.astype(self.output, self.wide)
        values = estimates(xp, self.loss, output)
        target = xp.broadcast_to(self.loss.target(xp, output, self.y), values.shape)
        if values.shape != output.shape:
            # The totals have a place for each output. Repeating all columns changes no score.
            copies = output.shape[-1] // values.shape[-1]
            values, target = (xp.concat([x] * copies, axis=-1) for x in (values, target))
        errors, target, weights = self.with_weights(values - target, target)
        if self.weights is not None:
            errors = xp.where(weights > 0, errors, 0.0)
        return [errors, target, weights]

    def with_weights(self, *arrays: Array) -> Totals:
        """Arrays of the output's shape, and then their weights, each as (items, outputs)."""
        xp, output = self.xp, self.output
        weights = xp.ones_like(output, dtype=self.wide)
        if self.weights is not None:
            weights = weights * spread(xp.astype(self.weights, self.wide), output)
        outputs = output.shape[-1] if output.ndim > 1 else 1
        return [xp.reshape(x, (-1, outputs)) for x in (*arrays, weights)]


def estimates(xp: Namespace, loss: Loss, output: Array) -> Array:
    """What errors are measured on: the values that a regression predicts, or else the output."""
    if loss.class_count(tuple(output.shape)) is not None:
        return output
    predicted = loss.predict(xp, output)
    are_values = predicted.ndim == output.ndim and predicted.dtype == output.dtype
    return predicted if are_values else output


def weighted(xp: Namespace, values: Array, weights: Array | None) -> Array:
    """`values` times their weights. A value of weight 0 gives 0, even if it is not finite."""
    if weights is None:
        return values
    values, weights = spread(values, weights), spread(weights, values)
    return xp.where(weights > 0, values * weights, 0.0)


def _add(xp: Namespace, a: Totals, b: Totals) -> Totals:
    return [x + y for x, y in zip(a, b, strict=True)]


def _ratio(totals: Totals) -> float:
    """A weighted mean. With no weight at all it is 0."""
    (total,), (weight,) = totals
    return total / weight if weight else 0.0


@dataclass(frozen=True)
class Metric:
    """A score in three parts: a batch's totals, how totals merge, and the score that they give."""

    name: str
    totals: Callable[[Scored], Totals]
    merge: Callable[[Namespace, Totals, Totals], Totals] = _add
    score: Callable[[Totals], float] = _ratio
    """Is given each total as a list of numbers."""
    count: int = 2
    """How many totals there are."""
    by_output: bool = False
    """Whether each total has a number for each output, or only one."""
    bins: int = 1
    """Each of those numbers may be a histogram, with this many."""
    function: Callable[..., Array] | None = None
    """For a custom metric, the user's function."""


def _accuracy(batch: Scored) -> Totals:
    xp, target = batch.xp, batch.target
    predicted = batch.loss.predict(xp, batch.output)
    if predicted is batch.output:
        raise InputError(
            f"metrics: 'accuracy' needs classes, but {type(batch.loss).__name__} predicts its raw "
            "outputs; give it a method predict(xp, output) that returns the class of each item"
        )
    if target.ndim > predicted.ndim:  # probabilities of the classes
        target = xp.argmax(target, axis=-1)
    elif xp.isdtype(target.dtype, "real floating"):
        target = xp.round(target)
    return batch.mean_totals(xp.astype(predicted, xp.int32) == xp.astype(target, xp.int32))


def _auc(batch: Scored) -> Totals:
    xp, target = batch.xp, batch.target
    logits = xp.astype(batch.output, batch.wide)
    if batch.loss.predict(xp, logits).ndim == logits.ndim:  # each output is a yes or a no
        positive = target > 0.5
    else:
        labels = xp.argmax(target, axis=-1) if target.ndim == logits.ndim else target
        positive, logits = one_hot(xp, labels, logits.shape[-1]), auc.against_the_rest(xp, logits)
    return auc.histograms(xp, *batch.with_weights(logits, positive))


def _mae(batch: Scored) -> Totals:
    xp, (errors, _, weights) = batch.xp, batch.columns()
    return [xp.sum(xp.abs(errors) * weights), xp.sum(weights)]


def _errors(batch: Scored) -> Totals:
    """For each output, the total weight and the root mean square error."""
    errors, _, weights = batch.columns()
    return [sum_rows(batch.xp, weights), root_mean_square(batch.xp, errors, weights, batch.is_wide)]


def _merge_errors(xp: Namespace, a: Totals, b: Totals) -> Totals:
    return [a[0] + b[0], pooled(xp, *a, *b)]


def _rmse(totals: Totals) -> float:
    weights, errors = totals
    total = sum(weights) or 1.0
    return math.hypot(*(math.sqrt(w / total) * e for w, e in zip(weights, errors, strict=True)))


def _errors_and_moments(batch: Scored) -> Totals:
    _, targets, weights = batch.columns()
    return [*_errors(batch), *moments(batch.xp, targets, weights, batch.is_wide)]


def _merge_errors_and_moments(xp: Namespace, a: Totals, b: Totals) -> Totals:
    return [*_merge_errors(xp, a[:2], b[:2]), *merged(xp, Moments(*a[2:]), Moments(*b[2:]))]


def _r2(totals: Totals) -> float:
    """The mean over outputs. As in scikit-learn, a constant one scores 1 if exact, or else 0."""
    scores = []
    for weight, error, _, mean, deviation in zip(*totals, strict=True):
        if is_constant(mean, deviation):
            scores.append(1.0 if weight and not error else 0.0)
        else:
            scores.append(1 - (error / deviation) * (error / deviation))
    return sum(scores) / len(scores)


NAMED = {
    "accuracy": Metric("accuracy", _accuracy),
    "auc": Metric("auc", _auc, score=auc.area, by_output=True, bins=auc.BINS),
    "mae": Metric("mae", _mae),
    "rmse": Metric("rmse", _errors, _merge_errors, _rmse, by_output=True),
    "r2": Metric("r2", _errors_and_moments, _merge_errors_and_moments, _r2, 5, by_output=True),
}

FOR_CLASSES = ("accuracy", "auc")


def find_metric(metric: Any) -> Metric:
    """A metric by name, or the mean of a function `(xp, output, target) -> a value per item`."""
    if isinstance(metric, str) and metric in NAMED:
        return NAMED[metric]
    if not callable(metric):
        raise InputError(
            f"metrics: expected names from {list(NAMED)} or functions (xp, output, target), "
            f"got {metric!r}"
        )
    name = getattr(metric, "__name__", type(metric).__name__)

    def totals(batch: Scored) -> Totals:
        values = metric(batch.xp, batch.output, batch.target)
        shape = tuple(batch.output.shape)
        if not values.ndim or tuple(values.shape) != shape[: values.ndim]:
            raise InputError(
                f"metrics: expected {name} to give a value for each row or each element of "
                f"{shape}, got shape {tuple(values.shape)}; leave the averaging to the model"
            )
        return batch.mean_totals(values)

    return Metric(name, totals, function=metric)


def with_added_losses(metrics: Sequence[Metric], names: Sequence[str]) -> tuple[Metric, ...]:
    """The scores that report the losses which layers add under these names, then `metrics`."""
    for metric in metrics:
        if metric.name in names:
            raise InputError(
                f"add_loss({metric.name!r}): a metric has that name too; rename one of them"
            )
    return (*map(_added_loss, names), *metrics)


def _added_loss(name: str) -> Metric:
    return Metric(name, lambda batch: batch.added[name])


class TotalsLayout:
    """The layout of the vector that holds the totals of the loss, and then of some metrics.

    A vector of zeros stands for no rows.
    """

    def __init__(self, metrics: Sequence[Metric], outputs: int) -> None:
        self.metrics = metrics
        self.size = 2
        self._slices = [[slice(0, 1), slice(1, 2)]]
        for metric in metrics:
            width = metric.bins * (outputs if metric.by_output else 1)
            if metric.bins > 1 and width > MOST_BINS:
                raise InputError(
                    f"metrics: {metric.name!r} keeps a histogram for each output, and has room for "
                    f"{MOST_BINS // metric.bins}, not {outputs}; compute it from predict_proba"
                )
            starts = range(self.size, self.size + metric.count * width, width)
            self._slices.append([slice(start, start + width) for start in starts])
            self.size = starts.stop

    def totals(self, batch: Scored, loss: Array, weight: Array) -> Array:
        """The vector for one batch, whose loss has the sum `loss` over items of this `weight`."""
        xp = batch.xp
        parts = [loss, weight, *(x for metric in self.metrics for x in metric.totals(batch))]
        return xp.concat([xp.reshape(xp.astype(x, batch.wide), (-1,)) for x in parts])

    def merged(self, xp: Namespace, a: Array, b: Array) -> Array:
        merges = [_add, *(metric.merge for metric in self.metrics)]
        if all(merge is _add for merge in merges):
            return a + b
        pairs = zip(merges, self._split(a), self._split(b), strict=True)
        return xp.concat([total for merge, x, y in pairs for total in merge(xp, x, y)])

    def scores(self, vector: np.ndarray) -> dict[str, float]:
        numbers = vector.tolist()
        scores = {"loss": numbers[0] / numbers[1] if numbers[1] else 0.0}
        for metric, slices in zip(self.metrics, self._slices[1:], strict=True):
            scores[metric.name] = metric.score([numbers[part] for part in slices])
        return scores

    def _split(self, vector: Array) -> Iterator[Totals]:
        for slices in self._slices:
            yield [vector[part] for part in slices]
