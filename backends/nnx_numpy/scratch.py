"""The process's scratch memory: a pool for calls through Python, and one block for native calls."""

import os
import weakref

import numpy as np

from nnx.compiler.scratch import ScratchPool
from nnx_numpy.arrays import aligned_empty

NATIVE_CALL_BYTES = 4 << 20
"""A step that needs more takes so long that a call through Python adds little."""

POOL = ScratchPool(lambda nbytes: aligned_empty((nbytes,), "uint8"))


class NativeBlock:
    """Scratch memory for `calls.py`. It never moves, so a call claims it in one instruction.

    Pages that no step has touched take no memory.
    """

    def __init__(self, nbytes: int) -> None:
        self.memory = aligned_empty((nbytes,), "uint8")
        self.busy = np.zeros(1, np.int64)


_latest: weakref.ref[NativeBlock] | None = None


def native_block(nbytes: int) -> NativeBlock | None:
    """The block that small steps share and keep alive. None if `nbytes` do not fit in it."""
    global _latest
    if nbytes > NATIVE_CALL_BYTES:
        return None
    block = _latest() if _latest else None
    if block is None:
        block = NativeBlock(NATIVE_CALL_BYTES)
        _latest = weakref.ref(block)
    return block


def _release_after_fork() -> None:
    """The thread that was using the block does not exist in the child."""
    block = _latest() if _latest else None
    if block:
        block.busy[0] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_after_fork)
