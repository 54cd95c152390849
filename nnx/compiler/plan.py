"""The plan that a backend runs: calls of kernels on buffers, and where those buffers lie."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnx.arrays import Shape
from nnx.compiler.caching import cached_property
from nnx.compiler.graph import Node
from nnx.compiler.loops import Kernel


@dataclass(frozen=True, eq=False)
class Buffer:
    """A C-contiguous array."""

    shape: Shape
    dtype: str
    nbytes: int

    @staticmethod
    def like(x: Node) -> "Buffer":
        return Buffer(x.shape, x.dtype, x.size * np.dtype(x.dtype).itemsize)


class Ref(NamedTuple):
    """A pointer: element `offset + sum(stride * counter of the loop at that depth)` of `buffer`."""

    buffer: Buffer
    offset: int = 0
    moves: tuple[tuple[int, int], ...] = ()
    """`(depth, stride)` for each enclosing `Loop` that moves the pointer; the outermost is 0."""


class Call(NamedTuple):
    kernel: Kernel
    refs: tuple[Ref, ...]
    """The kernel's arguments."""


class Loop(NamedTuple):
    length: int
    body: tuple["Action", ...]
    refs: tuple[Ref, ...]
    """What the body uses that must last from one pass to the next."""


class AllReduce(NamedTuple):
    """Calls `group` on the whole of one buffer, as a flat array."""

    group: Callable[[Any], None]
    refs: tuple[Ref]


Action: TypeAlias = Call | Loop | AllReduce


def flatten(actions: Sequence[Action], times: int = 1) -> Iterator[tuple[Call | AllReduce, int]]:
    """Each action other than a loop, with the number of times that it runs."""
    for action in actions:
        if isinstance(action, Loop):
            yield from flatten(action.body, times * action.length)
        else:
            yield action, times


def calls_in(actions: Sequence[Action]) -> Iterator[Call]:
    """Each call, in loops too."""
    return (action for action, _ in flatten(actions) if isinstance(action, Call))


@dataclass(frozen=True, eq=False)
class Plan:
    """One step. Buffers that are not listed here are scratch, and hold nothing between steps."""

    state: tuple[Buffer, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    constants: dict[Buffer, np.ndarray]
    actions: tuple[Action, ...]

    @property
    def given(self) -> tuple[Buffer, ...]:
        """The buffers that are not scratch."""
        return (*self.state, *self.inputs, *self.outputs, *self.constants)

    @cached_property
    def kernels(self) -> dict[Kernel, int]:
        """Each distinct kernel, numbered."""
        distinct = dict.fromkeys(call.kernel for call in calls_in(self.actions))
        return {kernel: i for i, kernel in enumerate(distinct)}

    def __str__(self) -> str:
        names = {
            buffer: f"{role}[{i}]"
            for role in ("state", "inputs", "outputs", "constants")
            for i, buffer in enumerate(getattr(self, role))
        }

        def lines(actions: Sequence[Action], indent: str) -> Iterator[str]:
            for action in actions:
                if isinstance(action, Loop):
                    yield f"{indent}repeat {action.length} times:"
                    yield from lines(action.body, indent + "    ")
                    continue
                args = (
                    names.setdefault(ref.buffer, f"t{len(names) - len(self.given)}")
                    for ref in action.refs
                )
                name = "all_reduce"
                if isinstance(action, Call):
                    name = f"kernel{self.kernels[action.kernel]}"
                yield f"{indent}{name}({', '.join(args)})"

        kernels = (f"\nkernel{i}: {kernel}" for kernel, i in self.kernels.items())
        return "\n".join([*lines(self.actions, ""), *kernels])
