"""Where an epoch's batches come from: rows of arrays, or an iterable."""

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from nnx.arrays import ANY_ROWS, Arrays, Spec
from nnx.data.batches import Batching, arrange, plan, shuffled
from nnx.data.feed import Feed
from nnx.data.reader import Examples
from nnx.errors import InputError
from nnx.runtime.compiled import Signature, table_specs
from nnx.runtime.structure import Structure
from nnx.training.learner import Learner


class Span(NamedTuple):
    """Consecutive steps of an epoch, up to but not including step `stop`."""

    stop: int
    take: Callable[[int, int], None]
    """`take(first, count)` takes `count` steps, from step `first` on."""


class Source(Protocol):
    structure: Structure
    steps: int | None
    """In an epoch. If that is known, an epoch can be resumed at any step, and steps repeated."""
    identity: tuple[int, ...]
    """Equal for sources of the same batches."""
    batch_shape: Hashable

    def spans(self, epoch: int, order: np.ndarray | None) -> Iterable[Span]: ...


class RowSource:
    """Batches of some `rows` of arrays, which are sent to the device once."""

    def __init__(
        self,
        learner: Learner,
        examples: Examples,
        rows: np.ndarray,
        batch_size: int,
        shuffle: bool,
        sharded: bool,
        checksum: int,
    ) -> None:
        network, ranks, structure = learner.network, learner.ranks, examples.structure
        counts = ranks.gather("rows", len(rows)) if sharded else [len(rows)]
        self._batchings = plan(
            counts,
            batch_size,
            ranks,
            structure.has_statistics,
            lambda: (
                network.compile and structure.separate_rows and learner.allows_fillers(examples)
            ),
        )
        steps = sum(batching.steps for batching in self._batchings)
        self.structure, self.feed = structure, Feed(network.backend, examples.fields)
        self.steps: int | None = steps
        self.identity: tuple[int, ...] = (sum(counts), batch_size, checksum, int(shuffle))
        self.batch_shape: Hashable = (self._batchings[0].rows, structure.row_shape)
        self._rows, self._seed = rows, network.seed
        self._shard = ranks.rank if sharded else 0
        self._steppers = [_Stepper(learner, self.feed, x, rows.dtype) for x in self._batchings]
        self._unshuffled = None if shuffle and steps > 1 else self._spans(rows)

    def spans(self, epoch: int, order: np.ndarray | None) -> Iterable[Span]:
        if order is not None:
            order, count = np.asarray(order), len(self._rows)
            is_whole = order.shape == (count,) and order.dtype.kind in "iu"
            if not is_whole or order.min() < 0 or order.max() >= count:
                raise InputError(f"order: expected {count} row numbers from 0 to {count - 1}")
            return self._spans(self._rows[order])
        return self._unshuffled or self._spans(
            shuffled(self._rows, [self._seed, epoch, self._shard, 1])
        )

    def _spans(self, order: np.ndarray) -> list[Span]:
        spans, stop = [], 0
        for stepper, rows in zip(self._steppers, arrange(order, self._batchings), strict=True):
            start = stop
            for steps, first_row in stepper.first_rows:
                stop += steps
                spans.append(Span(stop, functools.partial(stepper.take, rows, start, first_row)))
        return spans


class _Stepper:
    """Runs the program of one batching, and sends its orders to the device."""

    def __init__(self, learner: Learner, feed: Feed, batching: Batching, index: np.dtype) -> None:
        self.learner, self.feed, self.batching = learner, feed, batching
        self.first_rows = batching.first_rows()
        order = Spec((ANY_ROWS,), f"int{8 * index.itemsize}")
        specs = table_specs(feed.backend.xp, feed.tables) | {"order": order}
        self._signature = Signature(specs, batching.rows, batching.has_fillers)
        self._order: np.ndarray | None = None
        self._on_device: Arrays = {}

    def take(self, order: np.ndarray, start: int, first_row: int, first: int, count: int) -> None:
        """Take `count` steps from step `first` on. `order` begins with the rows of step `start`."""
        if not self.feed.is_chunked:
            return self._repeat(order, start, first_row, count)
        rows = self.batching.rows
        most = max(self.feed.capacity // rows, 1)
        for step in range(first, first + count, most):
            steps, place = min(most, first + count - step), (step - start) * rows
            with self.learner.ranks.abort_on_error():
                streamed = self.feed.load_rows(order[place : place + steps * rows])
            self._repeat(streamed, step, first_row, steps)

    def _repeat(self, order: np.ndarray, start: int, first_row: int, count: int) -> None:
        learner, backend = self.learner, self.feed.backend
        run = learner.steps.on_tables.run_for(self._signature)
        if order is not self._order:
            self._order = None
            if self._on_device and self._on_device["order"].shape == order.shape:
                backend.assign(self._on_device, "order", order)  # a GPU graph keeps its address
            else:
                self._on_device["order"] = backend.variable(order)
            self._order = order
        learner.place_rows(start, first_row)
        learner.run(run, (*self.feed.tables.values(), self._on_device["order"]), count)


class BatchSource:
    """The batches of an iterable, one call for each. `batches()` starts an epoch's."""

    def __init__(
        self,
        learner: Learner,
        batches: Callable[[], Iterable[Examples]],
        structure: Structure,
        checksums: tuple[int, ...],
    ) -> None:
        self._learner, self._batches, self.structure = learner, batches, structure
        self.steps: int | None = None
        self.identity: tuple[int, ...] = (0, 0, *checksums)
        self.batch_shape: Hashable = None

    def spans(self, epoch: int, order: np.ndarray | None) -> Iterator[Span]:
        count = 0
        for count, examples in enumerate(self._batches(), 1):
            yield Span(count, functools.partial(self._take, examples))
        if not count:
            raise no_batches(epoch)

    def _take(self, examples: Examples, first: int, count: int) -> None:
        inputs = self._learner.batch_inputs(examples)
        self._learner.run(self._learner.steps.on_batch.run_on(inputs), inputs.values())


def no_batches(epoch: int) -> InputError:
    return InputError(
        f"x: gave no batches in epoch {epoch + 1}; "
        "pass a list, or a function that returns a new iterator for each epoch"
    )
