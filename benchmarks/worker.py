"""The process in which one library is timed. It answers pickled requests on its standard input."""

import importlib
import math
import os
import pickle
import re
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case, Job
from benchmarks.data import Data, make_data

STATUS = Path("/proc/self/status")
CLEAR_REFS = Path("/proc/self/clear_refs")


class Session:
    job: Job

    def start(self, case: Case, library: str, form: str) -> dict[str, Any]:
        """Set the job up and call it twice: once to compile, and once at full speed."""
        self.job = Job(lambda: None)  # frees the last job
        data = make_data(case)
        if case.clock == "cold" and CLEAR_REFS.exists():
            CLEAR_REFS.write_text("5")  # forget the peak of making the data
        before = megabytes("VmRSS")
        began = time.perf_counter()
        module = importlib.import_module(f"benchmarks.contenders.with_{library}")
        self.job = getattr(module, case.interface)(case, data, form)
        setup = time.perf_counter() - began
        seconds, answers = [], []
        for _ in range(1 if case.clock == "first" else 2):
            elapsed, result = self._time(1)
            answer = np.asarray(self.job.read(result))
            seconds.append(elapsed)
            answers.append(product_error(data, answer) if case.interface == "matmul" else answer)
        return {
            "setup": setup,
            "first": seconds[0],
            "second": seconds[-1],
            "data": (data.x.nbytes + data.y.nbytes) / 1e6 if data else 0.0,
            "memory": megabytes("VmHWM") - before,
            "answers": np.array(answers, np.float64),
        }

    def sample(self, calls: int) -> float:
        """Seconds per call."""
        return self._time(calls)[0] / calls

    def _time(self, calls: int) -> tuple[float, Any]:
        run, _, wait = self.job
        began = time.perf_counter()
        for _ in range(calls):
            result = run()
        wait(result)
        return time.perf_counter() - began, result


def product_error(data: Data, product: np.ndarray) -> np.ndarray:
    """The relative error of a few matrices of `x @ y`, seen through a random vector."""
    step = len(product) // 4 + 1
    few = slice(None, None, -step)  # from the last one, which a wrong batch stride would miss
    probe = np.random.default_rng(0).standard_normal((product.shape[-1], 1))
    expected = data.x[few] @ (data.y[few] @ probe)
    return np.linalg.norm(product[few] @ probe - expected) / np.linalg.norm(expected)


def megabytes(field: str) -> float:
    """A memory figure of this process, or NaN if the kernel has none: gVisor lacks VmHWM."""
    match = re.search(rf"{field}:\s+(\d+)", STATUS.read_text())
    return int(match[1]) * 1024 / 1e6 if match else math.nan


def settle() -> None:
    """Wait for thread pools to stop spinning, so that they take nothing from the next contender."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def serve(threads: int, ranks: int) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not mix with the replies
    comm = importlib.import_module("mpi4py.MPI").COMM_WORLD if ranks > 1 else None
    rank = comm.rank if comm else 0
    if threads:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[rank * threads : (rank + 1) * threads])
    session = Session()
    while True:
        request = pickle.load(sys.stdin.buffer) if rank == 0 else None
        method, *arguments = comm.bcast(request) if comm else request
        if method == "stop":
            return
        try:
            reply = getattr(session, method)(*arguments)
        except Exception:
            if comm:  # the other ranks would wait for this one for ever
                traceback.print_exc()
                comm.Abort(1)
            reply = RuntimeError(traceback.format_exc(limit=-4))
        settle()
        if rank == 0:
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
