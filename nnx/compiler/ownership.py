"""Which elements each part of a divided call touches, and so when parts must wait for each other.

A part is a CPU thread or a GPU block. If every part reads only what it wrote itself, it can run
one call after another with no barrier across the device. That is so when calls are divided by
the rows of the batch, as most of a forward and a backward pass can be.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from nnx.compiler.loops import Access
from nnx.compiler.plan import Call, Ref


class Touch(NamedTuple):
    """One access of a call."""

    ref: Ref
    access: Access
    writes: bool


def touches(call: Call) -> Iterator[Touch]:
    """Each distinct access. One that is both loaded and stored counts as a write."""
    kernel = call.kernel
    loads = {value.access: False for value in kernel.values if value.op == "load"}
    for access, writes in (loads | {store.access: True for store in kernel.stores}).items():
        assert access
        yield Touch(call.refs[access.arg], access, writes)


class Claim(NamedTuple):
    """How the parts share the memory that one access touches."""

    owners: Hashable
    """Equal for two accesses if each element goes to the same part in both. None if unknown."""
    writes: bool

    def orders(self, other: "Claim") -> bool:
        """Whether the two accesses must keep their order."""
        return self.writes or other.writes

    def conflicts(self, other: "Claim") -> bool:
        """Whether one part may touch what another writes, so that a barrier must lie between."""
        return self.orders(other) and (self.owners is None or self.owners != other.owners)
