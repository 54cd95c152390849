"""Reads the arguments of `fit` into a trainer and a scorer, before any weight changes."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx.data import LARGEST, Examples, Schema, read_examples
from nnx.errors import InputError
from nnx.inference import Scorer
from nnx.parallel import ALONE
from nnx.training.batches import all_rows
from nnx.training.classes import split, with_class_weights
from nnx.training.identity import fingerprint, is_sharded
from nnx.training.learner import Learner
from nnx.training.scaling import chunks, measure
from nnx.training.trainer import BatchTrainer, Trainer
from nnx.validate import check_count, check_flag, check_number

if TYPE_CHECKING:
    from nnx.model import Model

Data = tuple[Any, Any, Any]
"""`x`, `y` and `sample_weight` as the user holds them."""

Validator = Callable[[], Scorer | None]
"""With batches, the scorer can be made only after the first one has settled the labels."""


@dataclass(frozen=True)
class Fit:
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
        check_flag(self, "shuffle", "validation_tail", *["sharded"] * (self.sharded is not None))
        if self.batch_size is not None:
            check_count(self, "batch_size")
        if self.validation_split is not None:
            check_number(self, "validation_split", "[0, 1)")
        if self.validation_tail and not self.validation_split:
            raise InputError("fit: validation_tail needs a validation_split, the tail's share")


def prepare(
    model: "Model", data: Data, validation: Any, options: Fit
) -> tuple[Trainer | BatchTrainer, Validator]:
    x, y, weights = data
    team = model.learner.team
    if team.size > 1:
        team.check_same("arguments", vars(options) | {"validation_data": validation is not None})
    holds_rows = hasattr(x, "shape") or isinstance(x, str | dict)
    if (
        y is None
        and weights is None
        and not holds_rows
        and (callable(x) or isinstance(x, Iterable))
    ):
        return from_batches(model, x, validation, options)
    trainer, scorer = from_arrays(model, data, validation, options)
    return trainer, lambda: scorer


def _read(
    learner: Learner, schema: Schema, data: Data, options: Fit
) -> tuple[Examples, Schema, bool]:
    team = learner.team
    sharded = is_sharded(team, learner.network.backend, data, options.sharded)
    examples, schema = read_examples(
        learner.network, learner.recipe.loss, schema, data, team, ALONE if sharded else team
    )
    if team.size > 1:
        team.check_same("data", vars(schema))
    return examples, schema, sharded


def _triple(name: str, item: Any) -> Data:
    if not isinstance(item, tuple | list) or len(item) not in (2, 3) or np.isscalar(item[0]):
        raise InputError(f"{name}: expected (x, y) or (x, y, sample_weight), got {item!r:.60}")
    return item[0], item[1], item[2] if len(item) == 3 else None


def _validator(learner: Learner, schema: Schema, given: Any, options: Fit) -> Scorer | None:
    if given is None:
        return None
    if options.validation_split:
        raise InputError("fit: got both validation_split and validation_data; give only one")
    data = _triple("validation_data", given)
    if all(isinstance(part, tuple) and np.ndim(part[:1]) > 1 for part in given):
        raise InputError("validation_data: expected (x, y), got batches; concatenate them")
    try:
        # Unlike training rows, these may well be the same on ranks that train on shards.
        examples, _, sharded = _read(learner, schema, data, Fit())
    except InputError as error:
        raise InputError(f"validation_data: {error}") from None
    pad = learner.recipe.separate_rows
    return Scorer(learner.network, examples, team=learner.team, sharded=sharded, pad=pad)


def _check_largest(weight: float, dtype: str) -> None:
    """Sums of weights must neither overflow nor round to zero, which would stop all learning."""
    if not weight:
        raise InputError(f"sample_weight: every training row has weight 0 in {dtype}; raise some")
    if not LARGEST[dtype] ** -0.5 < weight < LARGEST[dtype] ** 0.5:
        raise InputError(f"sample_weight: the largest is {weight:.2g}; divide them all by that")


def from_arrays(
    model: "Model", data: Data, validation: Any, options: Fit
) -> tuple[Trainer, Scorer | None]:
    learner, network, team = model.learner, model.network, model.learner.team
    plain, schema, sharded = _read(learner, model.schema, data, options)
    scorer, rows, held = _validator(learner, schema, validation, options), None, None
    if options.validation_split:
        seed = None if options.validation_tail else network.seed
        rows, held = split(learner.recipe.loss, plain, options.validation_split, seed)
    examples = with_class_weights(learner, schema, plain, options.class_weight, rows)
    if examples.weights is not None:
        weights = examples.weights if rows is None else examples.weights[rows]
        _check_largest(max(team.gather("weights", float(weights.max()))), network.forward.dtype)
    trainer = Trainer(learner, examples, options.batch_size or 32, options.shuffle, rows, sharded)
    if held is not None:
        feed = trainer.feed if examples is plain else trainer.feed.with_weights(plain.weights)
        scorer = Scorer(network, plain, held, feed, team, sharded, pad=learner.recipe.separate_rows)
    if network.unmeasured or team.size > 1:
        mine = all_rows(len(plain.y)) if rows is None else rows
        mine = mine if sharded else np.array_split(mine, team.size)[team.rank]
        measure(network, lambda: chunks(network, plain, mine), team)
    model.schema = schema
    return trainer, scorer


def from_batches(
    model: "Model", source: Any, validation: Any, options: Fit
) -> tuple[BatchTrainer, Validator]:
    learner, network = model.learner, model.network
    if options.batch_size or options.validation_split or isinstance(options.class_weight, str):
        raise InputError(
            "fit: batch_size, validation_split and class_weight='balanced' need arrays x and y; "
            "with batches, leave them out, and give validation_data or a dict of weights"
        )
    if isinstance(source, Iterator) and options.epochs > 1:
        raise InputError(
            f"x: an iterator runs out after one epoch of the {options.epochs}; "
            "pass a list, or a function that returns a new iterator"
        )

    def start() -> Iterator[Any]:
        return iter(source() if callable(source) else source)

    def read(items: Iterator[Any]) -> Iterator[Examples]:
        for item in items:
            examples = model._read_batch(_triple("x holds batches when y is missing", item))
            yield with_class_weights(learner, model.schema, examples, options.class_weight)

    def batches() -> Iterator[Examples]:
        stream = read(items := start())
        first = next(stream, None)  # this builds the network
        if first is None:
            return
        if network.unmeasured:
            if start() is items:  # measuring would use up the only pass
                network.check_measured()
            measure(network, lambda: read(start()), learner.team)
        validator()  # so that bad validation data is refused before the first update
        yield first
        yield from stream

    validator = functools.cache(lambda: _validator(learner, model.schema, validation, options))
    return BatchTrainer(learner, batches), validator


def checksums(model: "Model", data: Data, validation: Any, options: Fit) -> tuple[int, int]:
    """Of the rows behind the training scores, and of those behind the validation scores."""
    held = round((options.validation_split or 0) * 2**30) * 2 + options.validation_tail
    training = 0 if data[1] is None else fingerprint(model.backend, data) ^ held
    if validation is None:
        return training, training
    return training, fingerprint(model.backend, _triple("validation_data", validation))
