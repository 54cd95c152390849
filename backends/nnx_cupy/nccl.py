"""All-reduce through NCCL. MPI is used only to set up the communicator."""

import importlib
import platform
from collections.abc import Callable
from typing import Any

import cupy

from nnx.arrays import Array
from nnx.errors import BackendError

_groups: dict[tuple[Any, ...], tuple[Any, Callable[[Array], None]]] = {}
"""Communicators are reused, since each takes GPU memory. They are never destroyed: all ranks would
have to do that together, which garbage collection cannot arrange."""


def connect(comm: Any) -> Callable[[Array], None]:
    """An in-place sum over the ranks of `comm`, each on its current GPU. All must call this."""
    nccl = importlib.import_module("cupy.cuda.nccl")
    # Every rank learns of a problem, so that none is left waiting inside NCCL.
    place = (platform.node(), cupy.cuda.Device().pci_bus_id)
    places, available = zip(*comm.allgather((place, nccl.available)), strict=True)
    if not all(available):
        raise BackendError(
            f"comm: rank {available.index(False)} cannot load NCCL; run pip install "
            f"nvidia-nccl-cu{cupy.cuda.runtime.runtimeGetVersion() // 1000} on every host"
        )
    for rank, other in enumerate(places):
        if places.index(other) != rank:
            raise BackendError(
                f"comm: ranks {places.index(other)} and {rank} would share a GPU on {other[0]}; "
                "start at most one rank for each GPU, with backend='cupy' and no number"
            )
    # Every rank has the same `places`, so all of them hit the cache or all of them miss it.
    key = (id(comm), places)
    if key not in _groups:
        _groups[key] = comm, _new_all_reduce(nccl, comm)  # holding `comm` keeps its id unique
    _, all_reduce = _groups[key]
    return all_reduce


def _new_all_reduce(nccl: Any, comm: Any) -> Callable[[Array], None]:
    unique_id = comm.bcast(nccl.get_unique_id() if comm.rank == 0 else None)
    communicator = nccl.NcclCommunicator(comm.size, unique_id, comm.rank)

    def all_reduce(buffer: Array) -> None:
        dtype = getattr(nccl, f"NCCL_{buffer.dtype.name.upper()}")
        address, stream = buffer.data.ptr, cupy.cuda.get_current_stream().ptr
        communicator.allReduce(address, address, buffer.size, dtype, nccl.NCCL_SUM, stream)

    return all_reduce
