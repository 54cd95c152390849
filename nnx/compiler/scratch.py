"""Scratch memory, shared by programs that do not run at the same time.

A block belongs to the bound program that needed it first, and is freed with that program.
Meanwhile any other may borrow it. So the memory held is that of the largest live program, once
for each thread that runs at the same time.
"""

import threading
import weakref
from collections.abc import Callable

from nnx.arrays import Array


class Block:
    """An array of bytes. Whoever holds `lock` may use it."""

    def __init__(self, memory: Array, owner: "Scratch") -> None:
        self.memory = memory
        self.nbytes = owner.nbytes
        self.owner = weakref.ref(owner)
        self.lock = threading.Lock()


class ScratchPool:
    """The blocks of one device. It keeps none of them alive.

    Nothing here waits for a lock, so a child process is safe after a fork: it passes over any
    block that another thread was using.
    """

    def __init__(self, allocate: Callable[[int], Array]) -> None:
        self.allocate = allocate
        self.blocks: set[weakref.ref[Block]] = set()


class Scratch:
    """One bound program's need for `nbytes` of a pool."""

    def __init__(self, pool: ScratchPool, nbytes: int) -> None:
        self.nbytes = nbytes
        self.owned: set[Block] = set()
        self._pool = pool

    def borrow(self) -> Block:
        """A block that is large enough, locked. Release its lock to give it back."""
        for reference in self._pool.blocks.copy():  # other threads may change the set
            block = reference()
            if block and block.nbytes >= self.nbytes and block.lock.acquire(False):
                return block
        block = None  # or this name would keep one alive
        self._free_smaller_blocks()
        return self._new_block()

    def _free_smaller_blocks(self) -> None:
        """The new block will serve their owners too. They stay locked, so no thread takes one."""
        for reference in self._pool.blocks.copy():
            block = reference()
            if block and block.nbytes < self.nbytes and block.lock.acquire(False):
                owner = block.owner()
                if owner:
                    owner.owned.discard(block)

    def _new_block(self) -> Block:
        block = Block(self._pool.allocate(self.nbytes), self)
        block.lock.acquire()
        self.owned.add(block)
        # The callback is a builtin: Python would swallow a Ctrl-C that arrived in a function.
        self._pool.blocks.add(weakref.ref(block, self._pool.blocks.discard))
        return block
