"""Going back to the weights from before a blow-up, when training has diverged.

NaN comes many steps after the harm was done. So a snapshot of the variables is renewed only while
the loss is near its baseline, and the steps since then are logged. They repeat exactly, so a
replay finds the last one whose loss was no higher than usual.
"""

import math
import time
from collections.abc import Hashable, Iterator
from typing import NoReturn

import numpy as np

from nnx.arrays import Array, Arrays
from nnx.data.convert import to_host
from nnx.data.values import is_moderate
from nnx.errors import DivergenceError
from nnx.runtime.progress import Progress
from nnx.runtime.variables import LEARNED, Groups
from nnx.signals import signals_held
from nnx.training.learner import REMEDY, Learner, counters
from nnx.training.sources import Span

SNAPSHOT_SHARE = 0.01
"""The share of the training time that may go into snapshots."""

MOST_RISE = 3.0
"""How far above its baseline the loss may be, as a multiple of that, before it is suspect."""

HOST_CHECKS = 500
"""How often NumPy checks that the weights are finite, before compiling the check begins to pay."""

MOST_LOGGED = 2000
"""How long the log may grow while the loss is suspect, before the replay is given up."""


Chunk = tuple[Progress, Span, int, int]
"""Steps that were taken in one call: the progress before them, their span, first step and count."""


def update_baseline(baseline: float | None, loss: float, steps: int = 1) -> float:
    """The usual loss, after `steps` steps with this mean: a moving average that is slow to rise."""
    if not baseline:
        return loss
    kept = 0.9**steps
    return min(kept * baseline + (1 - kept) * loss, baseline + 0.01 * abs(baseline))


class Recovery:
    """Watches the loss of a series of steps."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self._variables = learner, learner.variables
        self.baseline: float | None = None
        self.suspect = False
        """Whether the latest loss was far above its baseline."""
        self._snapshot: Arrays = {}
        self._layout = -1
        self._log: list[Chunk] | None = None
        """The chunks since the snapshot. None if they cannot be replayed."""
        self._seen: Hashable = None
        self._seconds_left = 0.0
        self._start: tuple[Progress, float | None] = Progress(), None
        """The progress and the baseline at the snapshot."""

    def _now(self) -> Hashable:
        return self._variables.edits, self._learner.runs, self._learner.steps

    def is_current(self) -> bool:
        """Whether all changes since the snapshot were by the steps that it has watched."""
        return self._seen == self._now()

    def is_due(self) -> bool:
        return self._seen != self._now() or (self._seconds_left <= 0 and not self.suspect)

    def resume(self) -> None:
        """Begin a call of `fit`. The baseline holds only if nothing else has changed the model."""
        if not self.is_current():
            self.baseline, self.suspect = None, False

    def release(self) -> None:
        """End a call of `fit`. The snapshot is kept only if a blow-up may be under way."""
        self.end_log()
        if not self.suspect:
            self._snapshot, self._layout = {}, -1

    def renew(self) -> None:
        """Take a snapshot, unless the old one may be the last from before a blow-up."""
        variables, backend = self._variables, self._variables.backend
        same_arrays = self._layout == variables.layout
        if same_arrays and self.is_current():
            self.check()
        if same_arrays and self.suspect:
            self.end_log()
            self._seen = self._now()
            return
        start, arrays = time.perf_counter(), variables.flat()
        self._seen, self._layout = None, -1  # in case of Ctrl-C
        if same_arrays:
            for name, array in arrays.items():
                backend.assign(self._snapshot, name, array)
        else:
            self._snapshot = {}  # frees the old one first
            self._snapshot = {name: backend.copy(array) for name, array in arrays.items()}
        self._start = variables.progress, self.baseline
        self._log = []
        self._seen, self._layout = self._now(), variables.layout
        # The check that goes before a snapshot costs about as much again.
        self._seconds_left = 2 * (time.perf_counter() - start) / SNAPSHOT_SHARE

    def end_log(self) -> None:
        """Give up the replay, and with it the data, until the next snapshot."""
        self._log, self._seconds_left = None, 0.0

    def record(self, chunk: Chunk | None, loss: float | None, seconds: float) -> None:
        """Note steps that were taken, as a `chunk` if they can be repeated, and their mean loss.

        That is None if they had no items.
        """
        self._seen = self._now()
        self._seconds_left -= seconds
        if chunk is None:
            self._log = None
        elif self._log is not None:
            self._log.append(chunk)
        if loss is None:
            return
        if not math.isfinite(loss):
            self._roll_back()
        baseline = self.baseline
        self.suspect = bool(baseline and loss > baseline + MOST_RISE * abs(baseline))
        steps = 1 if chunk is None else chunk[-1]
        self.baseline = update_baseline(baseline, loss, steps)
        if self.suspect and self._log and len(self._log) > MOST_LOGGED:
            self.end_log()

    def check(self) -> None:
        """Go back if any weight, on any rank, has become NaN or infinite."""
        if not self._is_finite():
            self._roll_back()

    def _is_finite(self) -> bool:
        learner = self._learner
        learner.finite_checks += 1
        on_host = self._variables.backend.on_host
        compiled = not on_host or (learner.finite_checks > HOST_CHECKS and learner.network.compile)
        passed = compiled and float(learner.finite_check({})[0]) == 0
        return not learner.ranks.any("a check", not passed and self._has_new_infinity())

    def _has_new_infinity(self) -> bool:
        """Or NaN. A layer or optimizer may keep one on purpose, so the snapshot's do not count."""
        arrays = self._variables.flat(LEARNED)
        return any(
            not self._all_finite(array) and self._all_finite(self._snapshot.get(name, array))
            for name, array in arrays.items()
        )

    def _all_finite(self, array: Array) -> bool:
        return is_moderate(array) or bool(
            np.isfinite(to_host(self._variables.backend, array)).all()
        )

    def _roll_back(self) -> NoReturn:
        lr = self._variables.progress.lr
        with signals_held():  # the search goes through the blow-up again
            where, good_steps = self._find_blow_up()
            self._replay(good_steps)
            self._learner.set_lr(lr)
            self.suspect, self.baseline, self._seen = False, None, None
        raise DivergenceError(
            f"training diverged at {where}: the loss or the weights became NaN or infinite. "
            f"The model has gone back to step {self._variables.loop('step')}, from before the "
            f"loss began to grow. {REMEDY}"
        )

    def _where(self) -> str:
        """The step that has just been taken."""
        variables = self._variables
        epoch, batch, step = variables.progress.epoch, *map(variables.loop, ("batch", "step"))
        return f"epoch {epoch + 1}, batch {batch} (step {step})"

    def _find_blow_up(self) -> tuple[str, int]:
        """Where NaN appears, and how many steps after the snapshot the loss was last usual."""
        variables, baseline, good_steps = self._variables, self._start[1], 0
        if not self._log:
            return self._where(), 0
        no_totals = Groups(loop={"totals": np.zeros_like(variables.loop("totals"))})
        self._restore()
        for number, (span, step) in enumerate(self._logged_steps()):
            variables.write(no_totals)
            span.take(step, 1)
            total, count = variables.loop("totals")[:2].tolist()
            if count and math.isfinite(total):
                good_steps = number if not baseline or total / count <= baseline else good_steps
                baseline = update_baseline(baseline, total / count)
            if not (math.isfinite(total) and self._is_finite()):
                break
        return self._where(), good_steps

    def _logged_steps(self) -> Iterator[tuple[Span, int]]:
        for progress, span, first, count in self._log or ():
            self._seek(progress, first)
            for step in range(first, first + count):
                yield span, step

    def _replay(self, steps: int) -> None:
        """Go to `steps` steps after the snapshot."""
        self._restore()
        for progress, span, first, count in self._log or ():
            self._seek(progress, first)
            if steps:
                span.take(first, min(count, steps))
            if steps < count:
                break
            steps -= count

    def _restore(self) -> None:
        self._variables.write(Groups.from_flat(self._snapshot), self._start[0])

    def _seek(self, progress: Progress, batch: int) -> None:
        self._variables.write(Groups(loop=counters(batch=batch)), progress)
        self._learner.set_lr(progress.lr)
