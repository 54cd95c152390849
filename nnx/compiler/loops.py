"""The loop IR that every code generator reads: one nest of loops around scalar operations."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Shape
from nnx.compiler.caching import cached_property
from nnx.compiler.ops import REDUCTIONS


class Access(NamedTuple):
    """Element `offset + sum(strides[axis] * counter[axis])` of the kernel's argument `arg`."""

    arg: int
    offset: int
    strides: tuple[int, ...]
    indirect: tuple[int, int] | None = None
    """`(value, stride)`: adds that int64 value times the stride, for gathers and scatters."""

    def position(self) -> str:
        """The element's number as an expression, with counters named `i0` and values `v0`."""
        terms = [
            f"i{axis}" if stride == 1 else f"{stride}*i{axis}"
            for axis, stride in enumerate(self.strides)
            if stride
        ]
        if self.indirect:
            value, stride = self.indirect
            terms.append(f"{stride}*v{value}")
        if self.offset or not terms:
            terms.append(str(self.offset))
        return " + ".join(terms)


class Value(NamedTuple):
    """A scalar. `args` are the places of earlier values in the kernel.

    `op` is a map or a reduction of `nnx.compiler.ops`, or else:
    `load`, of the element at `access`; `counter`, the position that `access` describes, as a
    number; `constant`, whose bytes are `data`.
    """

    op: str
    dtype: str
    args: tuple[int, ...] = ()
    access: Access | None = None
    data: bytes = b""

    @property
    def constant(self) -> float:
        return np.frombuffer(self.data, self.dtype).item()


class Store(NamedTuple):
    access: Access
    value: int


@dataclass(frozen=True)
class Kernel:
    """For each point of `shape`: work out `values`, then make the `stores`.

    Axes are numbered through `shape` and then `reduced`. Each reduction runs its own loop over all
    the `reduced` axes, and may use the results of earlier ones. Points are independent: an element
    that the kernel writes is read, if at all, only by the point that writes it.
    """

    shape: Shape
    reduced: Shape
    dtypes: tuple[str, ...]
    """One for each argument."""
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    product: int | None = None
    """For a matrix product, its one reduction: the sum of the product of two plain loads."""
    scattered: int | None = None
    """If set, stores add to memory, and points that differ in so many leading axes may collide."""
    combine: str = "add"
    """How a scattered store changes memory: `add`, or `maximum`."""
    library: bool = False
    """Whether this is a bare matrix product that the backend's library will run."""
    block_axes: int = 0
    """How many leading axes number the blocks of rows, once `nnx.compiler.rows` has divided it."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @property
    def blocks(self) -> int:
        return math.prod(self.shape[: self.block_axes])

    @property
    def loops(self) -> Shape:
        return self.shape + self.reduced

    @cached_property
    def axes(self) -> tuple[frozenset[int], ...]:
        """For each value, the axes along which it varies."""
        axes: list[frozenset[int]] = []
        for value in self.values:
            own = [axis for axis, s in enumerate(value.access.strides) if s] if value.access else []
            varies = frozenset(own).union(*(axes[arg] for arg in value.args))
            if value.op in REDUCTIONS:
                varies &= frozenset(range(len(self.shape)))
            axes.append(varies)
        return tuple(axes)

    def factors(self) -> tuple[Access, Access]:
        """The left and the right operand of a matrix product."""
        assert self.product is not None
        left, right = (
            self.values[i].access for i in self.values[self.values[self.product].args[0]].args
        )
        assert left and right
        return left, right

    def reindexed(self, move: Callable[[Access], Access], **changes: Any) -> "Kernel":
        """A copy with `move` applied to each access, and other fields changed."""
        values = tuple(v._replace(access=move(v.access)) if v.access else v for v in self.values)
        stores = tuple(Store(move(access), value) for access, value in self.stores)
        return replace(self, values=values, stores=stores, **changes)

    def __str__(self) -> str:
        ranges = [f"i{axis} < {n}" for axis, n in enumerate(self.loops)]
        lines = [f"for {', '.join(ranges[: len(self.shape)]) or 'one point'}:"]
        for i, value in enumerate(self.values):
            if value.access:
                text = value.access.position()
                text = f"arg{value.access.arg}[{text}]" if value.op == "load" else text
            elif value.op == "constant":
                text = f"{value.constant:.7g}"
            else:
                operands = ", ".join(f"v{arg}" for arg in value.args)
                if value.op in REDUCTIONS:
                    operands += f" for {', '.join(ranges[len(self.shape) :])}"
                text = f"{value.op}({operands})"
            lines.append(f"v{i}: {value.dtype} = {text}")
        assign = "=" if self.scattered is None else {"add": "+=", "maximum": "max="}[self.combine]
        lines += [f"arg{a.arg}[{a.position()}] {assign} v{value}" for a, value in self.stores]
        return "\n    ".join(lines)
