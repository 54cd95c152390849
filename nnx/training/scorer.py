"""The loss and the metrics of some rows in evaluation mode, for `evaluate` and for validation."""

import functools

import numpy as np

from nnx.arrays import Spec
from nnx.backend import Run
from nnx.data.batches import all_rows, bucket, ceil_divide
from nnx.data.feed import Feed
from nnx.data.reader import Examples
from nnx.losses.metrics import Scoreboard
from nnx.runtime.compiled import table_specs
from nnx.runtime.progress import Scores
from nnx.runtime.ranks import Ranks
from nnx.training.learner import Learner

MOST_KEPT_ROWS = 1 << 14
"""With more rows, making a scorer takes no share of the time that is worth its memory."""


class Scorer:
    """Scores these `rows` of any examples that have the shapes and dtypes of the given ones."""

    def __init__(self, learner: Learner, examples: Examples, rows: np.ndarray) -> None:
        self._learner = learner
        self._board = Scoreboard(learner.recipe.test_metrics, examples.structure.outputs)
        self._no_totals = learner.network.backend.asarray(np.zeros(self._board.size))
        count, size = max(len(rows), 1), learner.network.most_rows(examples.structure)
        if learner.may_fill(examples):  # then a few programs serve all counts of rows
            size = bucket(count, size)
            count = ceil_divide(count, size) * size
        order = np.full(count, ~rows[0] if len(rows) else ~0, rows.dtype)
        order[: len(rows)] = rows
        self._chunks = [order[start : start + size] for start in range(0, count, size)]
        self._runs: dict[int, Run] = {}
        self._bound_to: object = None

    def scores(self, feed: Feed, ranks: Ranks | None = None) -> Scores:
        """With `ranks`, the scores are of the rows of all of them."""
        backend, learner = feed.backend, self._learner
        if self._bound_to != (learner.steps, learner.variables.layout):
            self._runs, self._bound_to = {}, (learner.steps, learner.variables.layout)
        totals = self._no_totals
        for rows in self._chunks:
            run = self._runs.get(len(rows)) or self._bind(feed, rows)
            places = backend.asarray(feed.stream(rows) if feed.streams else rows)
            (totals,) = run(*feed.tables.values(), places, totals)
        totals = backend.to_numpy(totals)
        if ranks is not None:
            totals = ranks.reduce("validation", functools.partial(self._board.merged, np), totals)
        return self._board.scores(totals)

    def _bind(self, feed: Feed, rows: np.ndarray) -> Run:
        specs = table_specs(feed.backend.xp, feed.tables) | {
            "rows": Spec(rows.shape, rows.dtype.name),
            "totals": feed.backend.spec(self._no_totals),
        }
        run = self._runs[len(rows)] = self._learner.steps.scores.run_for(specs)
        return run


def evaluate(learner: Learner, examples: Examples) -> Scores:
    """The scores of all the examples, on this rank alone."""
    key = tuple([(type(x), x.shape, x.dtype) for x in examples.fields.values()])
    scorer = learner.steps.scorers.get(key)
    if scorer is None:
        scorer = Scorer(learner, examples, all_rows(examples.rows))
        if examples.rows <= MOST_KEPT_ROWS:
            learner.steps.scorers.keep(key, scorer)
    return scorer.scores(Feed(learner.network.backend, examples.fields))
