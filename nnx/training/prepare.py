"""Reads the arguments of `fit` into a source of batches and a scorer. All checks come first."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnx.data.batches import all_rows
from nnx.data.feed import Feed
from nnx.data.identity import content_hash, fingerprint, is_sharded, sample_checksum
from nnx.data.reader import Data, Examples, Reader
from nnx.data.splits import split
from nnx.data.values import LARGEST
from nnx.data.weights import WeightSummary, row_classes, weight_totals, with_class_weights
from nnx.errors import InputError
from nnx.runtime import targets
from nnx.runtime.progress import Scores
from nnx.training.callbacks import UNKNOWN_ROWS, ScoredRows
from nnx.training.learner import Learner
from nnx.training.recipe import check_logits
from nnx.training.scaling import check_measured, check_target_scaling, chunks, measure
from nnx.training.scorer import Scorer
from nnx.training.sources import BatchSource, RowSource, Source, no_batches
from nnx.validate import check_count, check_flag, check_number

BATCH_SIZE = 32


@dataclass(frozen=True)
class FitOptions:
    """The arguments of `Model.fit` that are not data."""

    epochs: int = 1
    batch_size: int | None = None
    shuffle: bool = True
    validation_split: float | None = None
    validation_tail: bool = False
    class_weight: Any = None
    sharded: bool | None = None

    def __post_init__(self) -> None:
        check_count(self, "epochs", least=0)
        check_flag(self, "shuffle", "validation_tail")
        if self.sharded is not None:
            check_flag(self, "sharded")
        if self.batch_size is not None:
            check_count(self, "batch_size")
        if self.validation_split is not None:
            check_number(self, "validation_split", "[0, 1)")
        if self.validation_tail and not self.validation_split:
            raise InputError("fit: validation_tail needs a validation_split, the tail's share")


class FitData(NamedTuple):
    """What one call of `fit` trains and validates on."""

    source: Source
    validate: Callable[[], Scores] | None
    checksums: tuple[int, int]
    """Of the rows behind the training scores, and of those behind the validation scores."""
    scored_rows: Callable[[bool], ScoredRows]
    """The validation rows, or else the training rows."""


class _Rows(NamedTuple):
    """Some rows of the examples. If not `sharded`, all ranks have the same."""

    examples: Examples
    rows: np.ndarray
    sharded: bool
    checksum: int
    """Quick, and the same on all ranks."""
    fingerprint: Callable[[], int]
    """The checksum that the callbacks of format 1 knew these rows by."""


def prepare(
    learner: Learner, reader: Reader, data: Data, validation: Any, options: FitOptions
) -> FitData:
    if validation is not None and options.validation_split:
        raise InputError("fit: got both validation_split and validation_data; give only one")
    if data.y is None and data.weights is None and _gives_batches(data.x):
        return _from_batches(learner, reader, data.x, validation, options)
    return from_arrays(learner, reader, data, validation, options)


def _check_same_arguments(learner: Learner, validation: Any, options: FitOptions) -> None:
    arguments = vars(options) | {"validation_data": validation is not None}
    learner.ranks.check_same("arguments", arguments)


def _gives_batches(x: Any) -> bool:
    holds_rows = hasattr(x, "shape") or isinstance(x, str | dict)
    return not holds_rows and (callable(x) or isinstance(x, Iterable))


def from_arrays(
    learner: Learner,
    reader: Reader,
    data: Data,
    validation: Any,
    options: FitOptions,
    divisors: Any = None,
) -> FitData:
    """With `divisors`, one for each row, a batch's loss is divided by their sum over its items."""
    network, ranks, loss = learner.network, learner.ranks, learner.recipe.loss
    _check_same_arguments(learner, validation, options)
    training = _read(learner, reader, data, options.sharded)
    held_out = _read_validation(learner, reader, validation, training.examples)
    if options.validation_split:
        training, held_out = _hold_out(learner, training, options)
    examples, rows, sharded, checksum, _ = training
    examples = with_class_weights(loss, examples, options.class_weight, ranks, rows)
    if divisors is not None:
        examples = examples.with_fields(divisors=reader.weights(divisors, (examples.rows,)))
    elif ranks.any("weights", "weights" in examples.fields):
        summary = ranks.reduce(
            "weights", WeightSummary.merged, WeightSummary.of(loss, examples, rows)
        )
        _check_largest(summary.most, network.dtype)
        examples = _with_mean_weight(examples, summary.mean)
    _check_validation(learner, held_out)
    _check_trainable(learner, examples)

    reader.accept(examples)
    if ranks.size > 1 or network.unmeasured(examples.structure):
        mine = _my_rows(learner, training)
        measure(network, loss, lambda: chunks(network, examples, mine), ranks)
    batch_size = options.batch_size or BATCH_SIZE
    source = RowSource(learner, examples, rows, batch_size, options.shuffle, sharded, checksum)
    validate = _validator(learner, held_out, source.feed if options.validation_split else None)
    scored_rows = _scored_rows(learner, training._replace(examples=examples), held_out)
    return FitData(source, validate, (checksum, (held_out or training).checksum), scored_rows)


def _from_batches(
    learner: Learner, reader: Reader, given: Any, validation: Any, options: FitOptions
) -> FitData:
    network, ranks, loss = learner.network, learner.ranks, learner.recipe.loss
    _check_same_arguments(learner, validation, options)
    if options.batch_size or options.validation_split or isinstance(options.class_weight, str):
        raise InputError(
            "fit: batch_size, validation_split and class_weight='balanced' need arrays x and y; "
            "with batches, leave them out, and give validation_data or a dict of weights"
        )
    if isinstance(given, Iterator) and options.epochs > 1:
        raise InputError(
            f"x: an iterator runs out after one epoch of the {options.epochs}; "
            "pass a list, or a function that returns a new iterator"
        )

    def start() -> Iterator[Any]:
        return iter(given() if callable(given) else given)

    def read(items: Iterator[Any]) -> Iterator[Examples]:
        for item in items:
            examples = reader.examples(_as_data("x holds batches when y is missing", item), ranks)
            yield with_class_weights(loss, examples, options.class_weight, ranks)

    items = start()
    begun = read(items)
    first = next(begun, None)
    if first is None:
        raise no_batches(learner.variables.progress.epoch)
    held_out = _read_validation(learner, reader, validation, first)
    _check_validation(learner, held_out)
    _check_trainable(learner, first)
    unmeasured = network.unmeasured(first.structure)
    if unmeasured and start() is items:  # measuring would use up the only pass
        check_measured(network, first)

    reader.accept(first)
    first_epoch: Iterator[Examples] | None = itertools.chain([first], begun)
    if unmeasured:
        measure(network, loss, lambda: read(start()), ranks)
        first_epoch = None  # a new pass may have spoiled the one that was begun
    # Only a list can be read once more at no cost and with no side effect.
    is_list = not ranks.any("lists", not isinstance(given, list | tuple))
    if is_list and ranks.any("weights", "weights" in first.fields):
        summaries = (WeightSummary.of(loss, batch) for batch in read(start()))
        mine = functools.reduce(WeightSummary.merged, summaries)
        learner.variables.update(weights=tuple(ranks.reduce("weights", WeightSummary.merged, mine)))

    def batches() -> Iterator[Examples]:
        nonlocal first_epoch
        epoch, first_epoch = first_epoch or read(start()), None
        return _with_mean_weights(learner, epoch)

    checksum = held_out.checksum if held_out else 0
    of_first = sample_checksum(network.backend, first.fields)
    checksums = ranks.gather("checksums", of_first)[0], checksum
    source = BatchSource(learner, batches, first.structure, checksums)
    return FitData(
        source,
        _validator(learner, held_out, None),
        (0, checksum),
        _scored_rows(learner, None, held_out),
    )


def _with_mean_weights(learner: Learner, batches: Iterator[Examples]) -> Iterator[Examples]:
    """An epoch's batches, to be divided by the mean weight of the epoch before.

    If there was none, or its weights were of another size, the mean so far must do.
    """
    ranks, variables = learner.ranks, learner.variables
    before, so_far = WeightSummary(*variables.progress.weights), WeightSummary()
    for batch in batches:
        if so_far.items or ranks.any("weights", "weights" in batch.fields):
            mine = WeightSummary.of(learner.recipe.loss, batch)
            so_far = so_far.merged(ranks.reduce("weights", WeightSummary.merged, mine))
            batch = _with_mean_weight(
                batch, before.mean if before.could_include(so_far) else so_far.mean
            )
        yield batch
    variables.update(weights=tuple(so_far) if so_far.items else ())


def for_one_step(learner: Learner, reader: Reader, data: Data) -> Examples:
    """A checked batch for `train_step`, which is too small to measure any scaling on."""
    examples = reader.examples(data, learner.ranks)
    _check_trainable(learner, examples)
    check_measured(learner.network, examples)
    reader.accept(examples)
    return examples


def _check_trainable(learner: Learner, examples: Examples) -> None:
    """Refuse what would train to a wrong result. A model that has been trained has passed."""
    network, structure = learner.network, examples.structure
    if (structure.training_faults or structure.squashed_by) and not learner.variables.loop("step"):
        check_logits(learner.recipe.loss, structure.squashed_by)
        if structure.training_faults:
            raise InputError(structure.training_faults[0])
    if network.scales_targets and targets.PATH in network.unmeasured(structure):
        check_target_scaling(learner.recipe.loss, examples)


def _read(
    learner: Learner,
    reader: Reader,
    data: Data,
    sharded: bool | None,
    training: Examples | None = None,
) -> _Rows:
    ranks, backend = learner.ranks, learner.network.backend
    sharded = is_sharded(ranks, backend, data, sharded)
    examples = reader.examples(data, ranks, shared=not sharded, training=training)
    if ranks.size > 1:
        schema = examples.schema.items()
        ranks.check_same(
            "data", {f"{k} of {name}": v for name, f in schema for k, v in vars(f).items()}
        )
    checksum = ranks.gather("checksums", sample_checksum(backend, examples.fields))[0]
    rows = all_rows(examples.rows)
    return _Rows(examples, rows, sharded, checksum, lambda: fingerprint(backend, data))


def _as_data(name: str, item: Any) -> Data:
    is_sequence = isinstance(item, (tuple, list)) and len(item) in (2, 3)
    if not is_sequence or (type(item[0]) is not np.ndarray and np.isscalar(item[0])):
        raise InputError(f"{name}: expected (x, y) or (x, y, sample_weight), got {item!r:.60}")
    return Data(*item)


def _read_validation(
    learner: Learner, reader: Reader, given: Any, training: Examples
) -> _Rows | None:
    if given is None:
        return None
    data = _as_data("validation_data", given)
    if all(isinstance(part, tuple) and np.ndim(part[:1]) > 1 for part in given):
        raise InputError("validation_data: expected (x, y), got batches; concatenate them")
    try:
        # Unlike training rows, these may well be the same on ranks that train on shards.
        return _read(learner, reader, data, None, training)
    except InputError as error:
        raise InputError(f"validation_data: {error}") from None


def _hold_out(learner: Learner, whole: _Rows, options: FitOptions) -> tuple[_Rows, _Rows]:
    assert options.validation_split
    examples, tail = whole.examples, options.validation_tail
    labels = row_classes(learner.recipe.loss, examples)
    seed = None if tail else learner.network.seed
    kept, held = split(examples.rows, options.validation_split, seed, labels)
    code = 2 * round(options.validation_split * 2**30) + (1 if tail else 0)
    marked = whole._replace(
        checksum=whole.checksum ^ code, fingerprint=lambda: whole.fingerprint() ^ code
    )
    return marked._replace(rows=kept), marked._replace(rows=held)


def _check_validation(learner: Learner, held_out: _Rows | None) -> None:
    if held_out is None:
        return
    mine = weight_totals(learner.recipe.loss, held_out.examples, held_out.rows)
    if not learner.ranks.total("validation weights", mine)[0]:
        raise InputError(
            "fit: every validation row has weight 0, or is all padding or ignored labels, so its "
            "scores would mean nothing; validate on rows that count"
        )


def _check_largest(largest: float, dtype: str) -> None:
    """Sums of weights must neither overflow nor round to zero, which would stop all learning."""
    if not largest:
        raise InputError(f"sample_weight: every training row has weight 0 in {dtype}; raise some")
    if not LARGEST[dtype] ** -0.5 < largest < LARGEST[dtype] ** 0.5:
        raise InputError(f"sample_weight: the largest is {largest:.2g}; divide them all by that")


def _with_mean_weight(examples: Examples, mean: float) -> Examples:
    """Have each batch divided by the mean weight of all items.

    Its own weight would undo the weights: a rare, heavy row would fill only its own batch.
    """
    dtype = examples.structure.forward.dtype
    return examples.with_fields(divisors=np.full(examples.rows, mean, dtype))


def _scored_rows(
    learner: Learner, training: _Rows | None, held_out: _Rows | None
) -> Callable[[bool], ScoredRows]:
    @functools.cache
    def scored_rows(of_validation: bool) -> ScoredRows:
        part = held_out if of_validation and held_out else training
        if part is None:
            return UNKNOWN_ROWS
        contents = content_hash(learner.network.backend, part.examples.fields, part.rows)
        return ScoredRows(contents, part.fingerprint)

    return scored_rows


def _my_rows(learner: Learner, part: _Rows) -> np.ndarray:
    """This rank's share of the rows."""
    ranks = learner.ranks
    if part.sharded or ranks.size == 1:
        return part.rows
    return np.array_split(part.rows, ranks.size)[ranks.rank]


def _validator(
    learner: Learner, held_out: _Rows | None, reuse: Feed | None
) -> Callable[[], Scores] | None:
    """Fields that the feed `reuse` has on the device already are not sent again."""
    if held_out is None:
        return None
    feed = Feed(learner.network.backend, held_out.examples.fields, reuse)
    scorer = Scorer(learner, held_out.examples, feed, _my_rows(learner, held_out))
    return functools.partial(scorer.scores, feed, learner.ranks)
