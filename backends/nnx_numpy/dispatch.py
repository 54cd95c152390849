"""Decides, call by call, whether threaded code uses the thread pool. The results are the same.

Whether workers speed a short step up depends on how far apart the cores are and on what else they
are doing, which can change at any moment. So it is measured.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nnx_numpy import threads
from nnx_numpy.sharing import THREADED_CALL_CYCLES

SHORT_STEP_CYCLES = 500_000
"""A longer step always gains from workers."""

STEPS_PER_TIMING = 6
TIMINGS = 3
"""The best of these counts, as the first is spent on waking workers and filling caches."""

FEWEST_STEPS_TO_TIME = 96
SECONDS_BETWEEN_TRIALS = 0.05


@dataclass
class ThreadDispatcher:
    """Calls `native(bound, (*per_call, mailboxes), repeat)`, with or without workers."""

    native: Callable[..., None]
    thread_count: int
    step_cycles: float
    workers_help: bool = True
    next_trial: float = 0.0

    def __call__(self, bound: Any, per_call: Any, repeat: int) -> None:
        pool = threads.pool(self.thread_count)
        serial = (*per_call, threads.NO_WORKERS)
        if pool.lock.locked() or self.step_cycles * repeat < THREADED_CALL_CYCLES:
            return self.native(bound, serial, repeat)
        with pool.lock:
            parallel = (*per_call, pool.mailboxes)
            if self.step_cycles >= SHORT_STEP_CYCLES or repeat < FEWEST_STEPS_TO_TIME:
                return self.native(bound, parallel, repeat)
            if time.monotonic() > self.next_trial:
                self.workers_help = self._time(bound, serial) > self._time(bound, parallel)
                self.next_trial = time.monotonic() + SECONDS_BETWEEN_TRIALS
                repeat -= 2 * TIMINGS * STEPS_PER_TIMING  # the timed steps were real ones
            self.native(bound, parallel if self.workers_help else serial, repeat)

    def _time(self, bound: Any, per_call: Any) -> float:
        times = []
        for _ in range(TIMINGS):
            start = time.perf_counter()
            self.native(bound, per_call, STEPS_PER_TIMING)
            times.append(time.perf_counter() - start)
        return min(times)
