"""Runs a case's contenders in turn, each library in its own process, and checks their answers."""

import contextlib
import math
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases import Case

ROOT = Path(__file__).parent.parent
RANKS = 2
SAMPLE_SECONDS = 0.025
FAR_BEHIND = 3
"""A peer or baseline this much slower than a peer, in a call of over 0.1 s, gets one round."""


@dataclass
class Result:
    """One contender's figures for one case."""

    seconds: list[float] = field(default_factory=list)
    """One for each round: per step, or for the whole of a cold or first call."""
    compile: float = 0.0
    """The seconds by which the first call outlasted the second."""
    second: float = 0.0
    """The seconds of the second call."""
    data: float = 0.0
    """Megabytes of inputs and targets."""
    memory: float = 0.0
    """Peak megabytes beyond the interpreter, NumPy and the data. For cold starts only."""
    answers: list[float] = field(default_factory=list)
    """Losses, scores or errors. Large answers are checked but not kept."""
    error: str = ""


class Settings(NamedTuple):
    """What is fixed for the life of a process."""

    threads: int
    ranks: int
    on_gpu: bool
    tf32: bool
    cold: bool

    def environment(self) -> dict[str, str]:
        # Settings that hold a library back, such as a forced BLAS kernel, are not passed on.
        dropped = ("OPENBLAS_", "OMP_", "PYTHONDONTWRITEBYTECODE")
        env = {k: v for k, v in os.environ.items() if not k.startswith(dropped)}
        if self.threads:
            env["OMP_NUM_THREADS"] = str(self.threads)
        if not self.cold:
            # Otherwise glibc may map large temporaries anew in each step, depending on what the
            # process did before. That can triple PyTorch's time for a convolution.
            env |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
        return env | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "backends"), *sys.path]),
            "JAX_PLATFORMS": "cuda" if self.on_gpu else "cpu",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "CUPY_TF32": str(int(self.tf32)),
            "GLOO_SOCKET_IFNAME": "lo",
            "HYDRA_IFACE": "lo",
        }


class Worker:
    """A `benchmarks.worker` process, or a group of them under `mpiexec`."""

    def __init__(self, settings: Settings) -> None:
        threads, ranks, env = str(settings.threads), str(settings.ranks), settings.environment()
        command = [sys.executable, "-m", "benchmarks.worker", threads, ranks]
        if settings.ranks > 1:
            mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
            command = [mpiexec, "-n", ranks, *command]
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env)

    def ask(self, *request: Any) -> Any:
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise RuntimeError(f"the process ended with status {self.process.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def close(self) -> None:
        self.process.communicate(pickle.dumps(("stop",)) if self.process.poll() is None else None)


class Arena(contextlib.AbstractContextManager):
    """Keeps a process for each contender, so that many cases share its start-up."""

    def __init__(self) -> None:
        self.workers: dict[tuple, Worker] = {}

    def __exit__(self, *_: object) -> None:
        for worker in self.workers.values():
            worker.close()

    def race(self, case: Case, contenders: Sequence[str]) -> dict[str, Result]:
        results = {name: Result() for name in contenders}
        answers, calls = {}, {}
        # Idle MPI ranks spin, so they too get new processes in each round, and then end.
        fresh = case.clock != "warm" or any("-ranks" in name for name in case.contenders)
        for round_number in range(case.rounds):
            for name, result in results.items():
                if result.error or (round_number > 0 and _far_behind(case, name, results)):
                    continue
                try:
                    with self._worker(case, name, fresh) as worker:
                        if fresh or round_number == 0:
                            answers[name], calls[name] = self._start(worker, case, name, result)
                        if case.clock == "warm":
                            seconds, calls[name] = _sample(worker, case, calls[name])
                            result.seconds.append(seconds / case.steps)
                except RuntimeError as error:
                    result.error = str(error)
        for name, fault in check(case, answers).items():
            results[name].error = fault
        return results

    def _start(self, worker: Worker, case: Case, name: str, result: Result) -> tuple[Any, int]:
        """Returns the contender's answers, and a guess at how many calls fill a sample."""
        library, form = library_and_form(name)
        start = worker.ask("start", case, library, form)
        result.second = start["second"]
        result.data = start["data"]
        result.memory = start["memory"]
        result.compile = max(0.0, start["first"] - start["second"])
        result.answers = start["answers"].ravel().tolist() if start["answers"].size <= 2 else []
        if case.clock != "warm":
            setup = start["setup"] if case.clock == "cold" else 0.0
            result.seconds.append(start["first"] + setup)
            return start["answers"], 0
        return start["answers"], math.ceil(SAMPLE_SECONDS / start["second"])

    @contextlib.contextmanager
    def _worker(self, case: Case, name: str, fresh: bool) -> Iterator[Worker]:
        settings = Settings(
            threads=1 if name.endswith("@1") else case.threads,
            ranks=RANKS if "-ranks" in name else 1,
            on_gpu=case.on_gpu,
            tf32=case.precision == "tf32",
            cold=case.clock == "cold",
        )
        if fresh:
            with contextlib.closing(Worker(settings)) as worker:
                yield worker
            return
        key = (name.removesuffix("@1"), settings)
        if key not in self.workers or self.workers[key].process.poll() is not None:
            self.workers[key] = Worker(settings)
        yield self.workers[key]


def _sample(worker: Worker, case: Case, calls: int) -> tuple[float, int]:
    """Seconds per call, and the calls made. A sample that is too short mostly times waking up."""
    wanted = SAMPLE_SECONDS * (10 if case.busy else 1)
    with _all_cores_busy() if case.busy else contextlib.nullcontext():
        while (seconds := worker.ask("sample", calls)) * calls < wanted:
            calls = math.ceil(1.2 * wanted / seconds)
    return seconds, calls


def _far_behind(case: Case, name: str, results: dict[str, Result]) -> bool:
    best = {other: min(result.seconds) for other, result in results.items() if result.seconds}
    peers = [best[peer] for peer in case.peers if peer in best]
    if name == case.contenders[0] or name not in best or not peers or case.clock != "warm":
        return False
    return best[name] > max(FAR_BEHIND * min(peers), 0.1 / case.steps)


@contextlib.contextmanager
def _all_cores_busy() -> Iterator[None]:
    """Keep each core busy with a process of its own."""
    code = "import os; os.sched_setaffinity(0, [{}]); print(flush=True)\nwhile True: pass"
    with contextlib.ExitStack() as stack:
        for core in sorted(os.sched_getaffinity(0)):
            command = [sys.executable, "-S", "-c", code.format(core)]
            spinner = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(spinner.kill)
            spinner.stdout.readline()
        yield


def check(case: Case, answers: dict[str, np.ndarray]) -> dict[str, str]:
    """What is wrong with each contender whose answers show that it did not do the job."""
    if case.interface == "matmul":
        if case.precision == "tf32" or case.dtype == "float16":  # both have a 10-bit mantissa
            limit = 5 * np.finfo("float16").eps
        else:
            limit = 100 * np.finfo(case.dtype).eps
        return {
            n: f"relative error {a.max():.1e}" for n, a in answers.items() if not a.max() < limit
        }
    if not answers:
        return {}
    flat = {name: answer.reshape(len(answer), -1) for name, answer in answers.items()}
    common = np.nanmedian(list(flat.values()), axis=0)
    # An epoch's loss depends on the order of the rows, a label can flip on a near tie, and
    # scikit-learn's Adam puts epsilon elsewhere, which shows in the weights that it loads.
    loose = case.steps > 1 or case.interface in ("estimator", "predict", "load")
    limit = (0.15 if loose else 0.005) * np.linalg.norm(common)
    faults = {}
    for name, answer in flat.items():
        if not np.linalg.norm(answer - common) <= limit:
            faults[name] = (
                f"answered {answer[:, :3].tolist()}; the median is {common[:, :3].tolist()}"
            )
        elif case.interface in ("fit", "train_step") and not answer[1, 0] < answer[0, 0]:
            faults[name] = f"the loss did not fall: {answer.ravel().tolist()}"
    return faults


def library_and_form(contender: str) -> tuple[str, str]:
    """The parts of `library[-form][@1]`. The suffix `@1` means one core."""
    library, _, form = contender.removesuffix("@1").partition("-")
    return library, form


def installed(case: Case) -> list[str]:
    """The contenders whose library is there."""
    names = []
    for name in case.contenders:
        library, _ = library_and_form(name)
        if library in ("nnx", "llvm") or find_spec(library):
            names.append(name)
    return names
