"""One rank of `test_nccl.py`: `python -m tests.nnx_cupy.ranks emulated|real BACKEND`."""

import contextlib
import importlib
import sys
from unittest import mock

from mpi4py import MPI

from tests.nnx_cupy.emulation import emulated_gpus, toolchain
from tests.nnx_cupy.test_training import DENSE, FEATURES, LABELS, assert_same_weights, make

where, backend = sys.argv[1:]
with contextlib.ExitStack() as stack:
    if where == "emulated":
        sums = MPI.COMM_WORLD.Dup()
        library = toolchain.install_nccl(lambda array: sums.Allreduce(MPI.IN_PLACE, array))
        machine = stack.enter_context(emulated_gpus())
    nccl = importlib.import_module("cupy.cuda.nccl")
    nccl.NcclCommunicator = mock.Mock(wraps=nccl.NcclCommunicator)
    model = make(DENSE, backend, comm=MPI.COMM_WORLD)
    reference = make(DENSE, "numpy", compile=False)
    for each in (model, reference):
        each.fit(FEATURES, LABELS, epochs=3, batch_size=7)
    assert_same_weights(model, reference)
    second = make(DENSE, backend, comm=MPI.COMM_WORLD)
    second.fit(FEATURES, LABELS, epochs=1, batch_size=7)
    assert nccl.NcclCommunicator.call_count == 1  # the two models share it
    if where == "emulated":
        assert machine.contexts == {model.backend.device.id}
    sys.stdout.write(f"matches on GPU {model.backend.device.id}\n")
