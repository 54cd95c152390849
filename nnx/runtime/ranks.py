"""How the processes that train one model agree with each other, and fail together."""

import atexit
import contextlib
import functools
import operator
import os
import sys
import time
import traceback
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from nnx.backend import Backend
from nnx.errors import InputError, NnxError, RankError
from nnx.signals import signals_held

_PID = os.getpid()


class Ranks:
    """One process on its own. It has the methods of `MpiRanks`, which then do next to nothing."""

    rank, size = 0, 1
    communicator: Any = None
    """The one that the user gave."""

    def join(self, backend: Backend) -> tuple[Backend, Hashable]:
        """This rank's share of the backend, and the group that its steps sum over."""
        return backend, None

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """Each rank's `value`. All ranks must reach the same `topic` next."""
        return [value]

    def reduce(self, topic: str, combine: Callable[[Any, Any], Any], value: Any) -> Any:
        """The ranks' values combined, in the same order on each rank."""
        return value

    def any(self, topic: str, condition: bool) -> bool:
        """Whether the condition holds on any rank."""
        return condition

    def total(self, topic: str, values: np.ndarray) -> np.ndarray:
        return self.reduce(topic, operator.add, values)

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        """Rank 0's array. Every rank gives one of the same shape and dtype."""
        return values

    def check_same(self, topic: str, settings: dict[str, Any]) -> None:
        """Raise on every rank unless all have equal `settings`."""
        first, *rest = self.gather(topic, settings)
        for rank, other in enumerate(rest, 1):
            for name in first:
                if first[name] != other[name]:
                    raise InputError(
                        f"comm: the ranks were given different {topic}: {name} is {first[name]} "
                        f"on rank 0 but {other[name]} on rank {rank}; give every rank the same"
                    )

    def propagate_errors(self) -> contextlib.AbstractContextManager[None]:
        """An error in this block is raised on the other ranks too, at their next `gather`."""
        return _NOTHING

    def abort_on_error(self) -> contextlib.AbstractContextManager[None]:
        """For steps, inside which the others wait and cannot be told: an error ends the job."""
        return _NOTHING


_NOTHING = contextlib.nullcontext()
ALONE = Ranks()


class MpiRanks(Ranks):
    """The ranks of an MPI communicator."""

    def __init__(self, comm: Any) -> None:
        from mpi4py import MPI

        self.communicator = comm
        self._comm = comm.Dup()  # so that our messages never meet the user's
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        host = comm.Split_type(MPI.COMM_TYPE_SHARED)
        self._on_host = host.Get_rank(), host.Get_size()
        host.Free()
        self._gone: str | None = None
        """Why the ranks can no longer meet, if one has exited."""
        self._shared_error: BaseException | None = None
        """The latest error that every rank knows of."""

    def join(self, backend: Backend) -> tuple[Backend, Hashable]:
        backend = backend.for_rank(*self._on_host)
        self.gather("devices")
        with self.abort_on_error():
            return backend, backend.process_group(self._comm)

    def broadcast(self, values: np.ndarray) -> np.ndarray:
        with self.abort_on_error():
            self._comm.Bcast(values.reshape(-1).view(np.uint8))
        return values

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        if self._gone:
            self._raise_on_all(self._gone)
        messages = self._exchange(topic, value)
        for rank, (other, text) in enumerate(messages):
            if other == "failure":
                self._raise_on_all(f"rank {rank} failed with {text}")
        if self._gone:
            self._raise_on_all(self._gone)
        if any(other != topic for other, _ in messages):
            self._raise_on_all(
                f"the ranks are at different points, {[other for other, _ in messages]}; "
                "make the same calls on every rank, with the same number of batches"
            )
        return [value for _, value in messages]

    def reduce(self, topic: str, combine: Callable[[Any, Any], Any], value: Any) -> Any:
        return functools.reduce(combine, self.gather(topic, value))

    def any(self, topic: str, condition: bool) -> bool:
        return any(self.gather(topic, condition))

    def leave(self) -> None:
        """Tell the other ranks that this one exits."""
        self._exchange("exit", None)

    def _exchange(self, topic: str, value: Any) -> list[tuple[str, Any]]:
        if self._gone:
            return []
        messages = self._comm.allgather((topic, value))
        for rank, (other, _) in enumerate(messages):
            if other == "exit":
                self._gone = f"rank {rank} has exited; every rank must train to the end"
        return messages

    def _raise_on_all(self, message: str) -> NoReturn:
        self._shared_error = RankError(f"comm: {message}")
        raise self._shared_error

    @contextlib.contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if error is not self._shared_error:
                self._shared_error = error
                self._exchange("failure", f"{type(error).__name__}: {error}")
            raise

    @contextlib.contextmanager
    def abort_on_error(self) -> Iterator[None]:
        with signals_held():  # a step calls back into Python for each all-reduce
            try:
                yield
            except BaseException:
                if self.size == 1:
                    raise
                traceback.print_exc()
                _abort(self._comm)


_known: list[MpiRanks] = []


def find_ranks(comm: Any) -> Ranks:
    """Models that use one communicator share one `Ranks`."""
    if comm is None:
        return ALONE
    if not hasattr(comm, "Allreduce"):
        raise InputError(f"comm: expected an mpi4py communicator such as COMM_WORLD, got {comm!r}")
    if not any(ranks.communicator is comm for ranks in _known):
        _known.append(MpiRanks(comm))
    return next(ranks for ranks in _known if ranks.communicator is comm)


def _abort(comm: Any) -> NoReturn:
    print(f"nnx: rank {comm.Get_rank()} failed, so the job ends", file=sys.stderr, flush=True)
    time.sleep(0.2)  # lets the launcher pass the message on before it kills every rank
    comm.Abort(1)
    raise NnxError("MPI did not end the job")


@atexit.register
def _leave() -> None:
    """MPI's own exit waits for the other ranks, which may be waiting for this one."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _PID or not mpi.Is_initialized() or mpi.Is_finalized():
        return
    if hasattr(sys, "last_value") and mpi.COMM_WORLD.Get_size() > 1:  # an uncaught error
        _abort(mpi.COMM_WORLD)
    for ranks in _known:
        ranks.leave()
