"""The loss and the metrics of some rows in evaluation mode, for `evaluate` and for validation."""

import functools

import numpy as np

from nnx.arrays import Spec
from nnx.data.batches import all_rows, bucket, ceil_divide
from nnx.data.feed import Feed
from nnx.data.reader import Examples
from nnx.runtime.compiled import Signature, table_specs
from nnx.runtime.progress import Scores
from nnx.runtime.ranks import Ranks
from nnx.training.learner import Learner

MOST_KEPT_ROWS = 1 << 14
"""Larger scorers are not cached: building one is cheap beside running it."""


class Scorer:
    """Scores these `rows` of any examples that have the shapes and dtypes of the given ones."""

    def __init__(self, learner: Learner, examples: Examples, feed: Feed, rows: np.ndarray) -> None:
        self._learner = learner
        self._layout = learner.layout(learner.recipe.test_metrics, examples.structure)
        self._no_totals = learner.network.backend.asarray(np.zeros(self._layout.size))
        count, size = max(len(rows), 1), learner.network.most_rows(examples.structure)
        if learner.allows_fillers(examples):  # then a few programs serve all counts of rows
            size = bucket(count, size)
            count = ceil_divide(count, size) * size
        order = np.full(count, ~rows[0] if len(rows) else ~0, rows.dtype)
        order[: len(rows)] = rows
        backend = learner.network.backend
        tables, totals = table_specs(backend.xp, feed.tables), backend.spec(self._no_totals)
        self._chunks = [order[start : start + size] for start in range(0, count, size)]
        self._signatures = {
            size: Signature(tables | {"rows": Spec((size,), rows.dtype.name), "totals": totals})
            for size in {len(chunk) for chunk in self._chunks}
        }

    def scores(self, feed: Feed, ranks: Ranks | None = None) -> Scores:
        """With `ranks`, the scores are of the rows of all of them."""
        backend, step = feed.backend, self._learner.steps.scores
        totals = self._no_totals
        for rows in self._chunks:
            run = step.run_for(self._signatures[len(rows)])
            places = backend.asarray(feed.load_rows(rows) if feed.is_chunked else rows)
            (totals,) = run(*feed.tables.values(), places, totals)
        totals = backend.to_numpy(totals)
        if ranks is not None:
            totals = ranks.reduce("validation", functools.partial(self._layout.merged, np), totals)
        return self._layout.scores(totals)


def evaluate(learner: Learner, examples: Examples) -> Scores:
    """The scores of all the examples, on this rank alone."""
    key = tuple([(type(x), x.shape, x.dtype) for x in examples.fields.values()])
    feed, scorer = Feed(learner.network.backend, examples.fields), learner.steps.scorers.get(key)
    if scorer is None:
        scorer = Scorer(learner, examples, feed, all_rows(examples.rows))
        if examples.rows <= MOST_KEPT_ROWS:
            learner.steps.scorers.keep(key, scorer)
    return scorer.scores(feed)
