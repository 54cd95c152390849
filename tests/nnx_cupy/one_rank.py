"""An NCCL all-reduce inside a compiled step, for hosts that have one GPU and no MPI.

`python -m tests.nnx_cupy.one_rank emulated|real`
"""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

from nnx.backend import find_backend
from nnx.kernels.primitives import all_reduce
from tests.nnx_cupy.emulation import emulated_gpus, toolchain

STEPS = 4
ALONE = SimpleNamespace(rank=0, size=1, allgather=lambda x: [x], bcast=lambda x: x)

(where,) = sys.argv[1:]
with contextlib.ExitStack() as stack:
    if where == "emulated":
        stand_in = mock.Mock()  # a sum over one rank changes nothing
        library = toolchain.install_nccl(stand_in)
        stack.enter_context(emulated_gpus())
    backend = find_backend("cupy")
    group = backend.process_group(ALONE)

    def step(xp, state, inputs):
        return {"x": all_reduce(xp, state["x"] * 2, group) + 1}, ()

    for dtype in ("float32", "float64"):
        start = np.arange(100, dtype=dtype)
        state = {"x": backend.variable(start)}
        backend.compile(step, {"x": backend.spec(start)}, {}).bind(state, {})(repeat=STEPS)
        np.testing.assert_array_equal(backend.to_numpy(state["x"]), (start + 1) * 2**STEPS - 1)
    if where == "emulated":
        assert stand_in.call_count == 2 * STEPS
