"""What is timed: a case says what to do, and a contender makes a job of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from benchmarks.networks import Network

LEARNING_RATE = 1e-3
CLIP_NORM = 1.0
PROMPT_LENGTH = 1

BASELINES = {"nnx-unfused": "Gain from fusion", "nnx-cpu": "Gain over CPU"}
"""Forms of nnx that are timed beside it on a GPU, and the heading of each ratio. They are not
peers, so they never set the lead."""


@dataclass(frozen=True)
class Case:
    name: str
    interface: str
    """The function of each contender's module that makes the job."""
    contenders: tuple[str, ...] = field(repr=False)
    """The subject, then its peers and baselines, each as `library[-form]`."""
    network: Network | None = None
    batch: int = 1
    steps: int = 1
    """Figures are per step. A call of `fit` is an epoch of this many batches."""
    size: int = 0
    """The width of the matrices in `matmul`."""
    feature: Literal["", "weights", "clipping", "validation"] = ""
    data: str = ""
    """The public data set of an estimator, in place of random data."""
    seed: int = 0
    dtype: str = "float32"
    threads: int = 0
    """The cores of each process. 0 is all of them."""
    busy: bool = False
    """Whether another process spins on every core."""
    clock: Literal["warm", "first", "cold"] = "warm"
    """Time later calls, a new process's first call, or that and the import and set-up too."""
    rounds: int = field(default=3, repr=False)
    """How many times the contenders take turns."""
    backend: str = "numpy"
    precision: str = "float32"

    @property
    def on_gpu(self) -> bool:
        return self.backend.startswith("cupy")

    @property
    def flops(self) -> int:
        """Operations in the matrix products of a step of `fit` or `matmul`."""
        if self.network:
            return self.batch * self.network.training_flops()
        return self.batch * 2 * self.size**3

    @property
    def peers(self) -> list[str]:
        return [name for name in self.contenders[1:] if name not in BASELINES]


class Job(NamedTuple):
    """A contender's way to do a case."""

    run: Callable[[], Any]
    """The call that is timed."""
    read: Callable[[Any], Any] = np.asarray
    """Turns its result into a host array, off the clock, to be checked."""
    wait: Callable[[Any], Any] = lambda result: None
    """Blocks until the device has made the result."""
