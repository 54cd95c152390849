"""The loop IR that every code generator reads: one nest of loops around scalar operations."""

from dataclasses import dataclass
from typing import NamedTuple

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

    def __str__(self) -> str:
        def position(access: Access) -> str:
            terms = [
                f"{s}*i{axis}".removeprefix("1*") for axis, s in enumerate(access.strides) if s
            ]
            terms += ["{1}*v{0}".format(*access.indirect)] if access.indirect else []
            return " + ".join(terms + [str(access.offset)] * bool(access.offset or not terms))

        ranges = [f"i{axis} < {n}" for axis, n in enumerate(self.loops)]
        lines = [f"for {', '.join(ranges[: len(self.shape)]) or 'one point'}:"]
        for i, value in enumerate(self.values):
            if value.access:
                text = position(value.access)
                text = f"arg{value.access.arg}[{text}]" if value.op == "load" else text
            elif value.op == "constant":
                text = f"{value.constant:.7g}"
            else:
                over = f" for {', '.join(ranges[len(self.shape) :])}" * (value.op in REDUCTIONS)
                text = f"{value.op}({', '.join(f'v{arg}' for arg in value.args)}{over})"
            lines.append(f"v{i}: {value.dtype} = {text}")
        assign = "=" if self.scattered is None else "+="
        lines += [f"arg{a.arg}[{position(a)}] {assign} v{value}" for a, value in self.stores]
        return "\n    ".join(lines)
