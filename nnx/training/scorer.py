"""The loss and the metrics of some rows in evaluation mode, for `evaluate` and for validation."""

import functools

import numpy as np

from nnx.arrays import Array
from nnx.data.batches import all_rows, bucket, ceil_divide
from nnx.data.feed import Feed
from nnx.data.reader import Examples
from nnx.losses.metrics import Scoreboard
from nnx.runtime.compiled import specs_of, table_specs
from nnx.runtime.progress import Scores
from nnx.runtime.ranks import ALONE, Ranks
from nnx.training.learner import Learner


class Scorer:
    """Scores `rows` of the examples, by default all, as often as asked.

    Each of the `ranks` scores the rows that it is given. Fields that the feed `beside` has on the
    device already are shared with it.
    """

    def __init__(
        self,
        learner: Learner,
        examples: Examples,
        rows: np.ndarray | None = None,
        ranks: Ranks = ALONE,
        beside: Feed | None = None,
    ) -> None:
        network, structure = learner.network, examples.structure
        self._learner, self._ranks = learner, ranks
        self._feed = Feed(network.backend, examples.fields, beside)
        self._tables = table_specs(network.backend.xp, self._feed.tables)
        self._board = Scoreboard(learner.recipe.test_metrics, structure.outputs)
        rows = all_rows(examples.rows) if rows is None else rows
        count, size = max(len(rows), 1), network.most_rows(structure)
        if learner.may_fill(examples):  # then a few programs serve all counts of rows
            size = bucket(count, size)
            count = ceil_divide(count, size) * size
        order = np.full(count, ~rows[0] if len(rows) else ~0, rows.dtype)
        order[: len(rows)] = rows
        self._chunks = [order[start : start + size] for start in range(0, count, size)]

    def scores(self) -> Scores:
        backend, feed, step = self._feed.backend, self._feed, self._learner.steps.scores
        parts: list[Array] = []
        for rows in self._chunks:
            given = {"rows": backend.asarray(feed.stream(rows) if feed.streams else rows)}
            run = step.run_for(self._tables | specs_of(backend.xp, given))
            parts += run(*feed.tables.values(), given["rows"])
        merge = functools.partial(self._board.merged, np)
        mine = functools.reduce(merge, map(backend.to_numpy, parts))
        return self._board.scores(self._ranks.reduce("validation", merge, mine))
