"""The one training loop: the steps of an epoch, many to a call, over any source of batches."""

import math
import time
from collections.abc import Callable

import numpy as np

from nnx.runtime.progress import Progress, Report, Scores
from nnx.runtime.variables import Groups
from nnx.training.learner import Learner, counters
from nnx.training.recovery import Recovery
from nnx.training.sources import Source, Span

CHUNK_SECONDS = 0.05
"""How long compiled code runs before Python sees to signals, progress and divergence."""

FIRST_BATCH = Groups(loop=counters(batch=0))

Tick = Callable[[int], object]
"""Is told how many steps were just taken."""


class Trainer:
    """Trains on one source of batches, epoch by epoch."""

    def __init__(self, learner: Learner, source: Source, recovery: Recovery | None = None) -> None:
        self._learner, self._variables, self.source = learner, learner.variables, source
        self.recovery = recovery or Recovery(learner)
        self._totals: np.ndarray | None = None
        """Of the steps taken so far in this epoch."""
        self._has_run = False
        self._counted: tuple[Progress | None, int] = None, 0
        """The progress and the learner's `runs` when this trainer last ended an epoch."""

    def epoch(self, order: np.ndarray | None = None) -> Scores:
        """Finish the current epoch, and return its scores. `order` lists the rows to use."""
        with self._learner.ranks.propagate_errors(), self._variables.training_lock:
            scores = self.train(order)
            self.recovery.check()
            self.count_epoch(None)
        return scores

    def train(self, order: np.ndarray | None = None, tick: Tick | None = None) -> Scores:
        """Take the steps that the current epoch lacks, and return its scores."""
        learner, variables = self._learner, self._variables
        learner.prepare(self.source.structure)
        done = self._resume()
        self._totals = variables.loop("totals") if done else None
        if done and tick:
            tick(done)
        if not variables.progress.exhausted:
            for span in self.source.spans(variables.progress.epoch, order):
                while done < span.stop:
                    steps = self._take_chunk(span, done)
                    done += steps
                    if tick:
                        tick(steps)
        if self.source.steps is None:
            variables.update(exhausted=True)
        totals = learner.ranks.reduce("scores", self._merge, self._totals)
        return learner.totals_layout.scores(totals)

    def _merge(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self._learner.totals_layout.merged(np, a, b)

    def count_epoch(self, report: Report | None) -> None:
        """Move on to the next epoch, once this one has been trained and scored."""
        with self._variables.lock:
            epoch, source, _, lr, _, callbacks, weights = self._variables.progress
            progress = Progress(epoch + 1, source, False, lr, report, callbacks, weights)
            self._variables.write(FIRST_BATCH, progress)
        self._counted = progress, self._learner.runs

    def _resume(self) -> int:
        """How many steps of the current epoch have been taken, if they were on these batches."""
        variables, source = self._variables, self.source
        progress = variables.progress
        if progress is self._counted[0] and self._learner.runs == self._counted[1]:
            return 0  # known without asking the device
        # Files of format 1 have only the first part of the identity.
        same = progress.source and source.identity[: len(progress.source)] == progress.source
        if same and (source.steps is not None or progress.exhausted):
            return int(variables.loop("batch"))
        variables.update(FIRST_BATCH, source=source.identity, exhausted=False)
        return 0

    def _take_chunk(self, span: Span, first: int) -> int:
        """Take steps for about `CHUNK_SECONDS`, and return their number."""
        learner, recovery, key = self._learner, self.recovery, self.source.batch_shape
        steps, is_due = span.stop - first, recovery.is_due()
        if recovery.baseline is None:
            steps = 1  # which shows the recovery what the loss is to begin with
        elif steps > 1:
            steps = min(learner.steps.steps_per_call.get(key, 1), steps)
        if learner.ranks.size > 1:
            steps, is_due = learner.ranks.reduce("steps", _fewer_or_due, (steps, is_due))
        if is_due:
            recovery.renew()
        progress, start = self._variables.progress, time.perf_counter()
        span.take(first, steps)
        before, self._totals = self._totals, self._variables.loop("totals")
        seconds = time.perf_counter() - start
        if first + steps < span.stop or steps > 1:
            learner.steps.steps_per_call[key] = max(int(steps * CHUNK_SECONDS / seconds), 1)
        if not self._has_run:  # time spent compiling must not bring on a snapshot
            self._has_run, seconds = True, 0.0
        chunk = None if self.source.steps is None else (progress, span, first, steps)
        recovery.record(chunk, _mean_loss(before, self._totals), seconds)
        return steps


def _fewer_or_due(a: tuple[int, bool], b: tuple[int, bool]) -> tuple[int, bool]:
    return min(a[0], b[0]), a[1] or b[1]


def _mean_loss(before: np.ndarray | None, after: np.ndarray) -> float | None:
    """Of the steps between two readings of the totals. None if they had no items."""
    total, count = after.item(0), after.item(1)
    if before is not None:
        # A huge total would absorb later losses, which must not then look small.
        total, count = total - before.item(0) + 1e-15 * abs(total), count - before.item(1)
    if not math.isfinite(total):
        return total
    return total / count if count else None
