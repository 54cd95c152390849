"""From a graph to launches, their CUDA source and their memory. None of this needs CuPy."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnx.compiler.graph import Graph
from nnx.compiler.loops import Kernel
from nnx.compiler.lower import lower
from nnx.compiler.memory import Layout, pack
from nnx.compiler.plan import Call, Loop, Plan, flatten
from nnx.compiler.program import CACHED_PROGRAMS, describe
from nnx_cupy.codegen import module_source
from nnx_cupy.launches import Launch, Product, schedule
from nnx_cupy.products import Gemm, as_gemm
from nnx_cupy.tiling import tile

ALIGNMENT = 256

LIBRARY_WORK = 1 << 21
"""The multiply-adds from which a product goes to cuBLAS.

A smaller one should take about as long as a launch does, so it is generated instead: it can then
take in the maps that follow it, and share its launch.
"""


@dataclass(frozen=True, eq=False)
class Code:
    graph: Graph
    plan: Plan
    actions: tuple[Any, ...]
    """The plan's actions, as `launches.schedule` leaves them."""
    layout: Layout
    entries: dict[tuple[Kernel, ...], str]
    """The name, in `source`, of each distinct launch."""
    blocks: dict[tuple[Kernel, ...], int]
    source: str

    @property
    def launch_count(self) -> int:
        """The kernel launches, cuBLAS calls and sums over processes in one step."""
        return sum(times for _, times in flatten(self.actions))

    @property
    def library_calls(self) -> int:
        """The cuBLAS calls in one step."""
        return sum(times for action, times in flatten(self.actions) if isinstance(action, Product))

    @property
    def bytes_moved(self) -> int:
        """Global-memory traffic in one step, if each kernel moves each element only once."""
        calls = ((a, times) for a, times in flatten(self.plan.actions) if isinstance(a, Call))
        return sum(times * _bytes_moved(call.kernel) for call, times in calls)

    def __str__(self) -> str:
        launches = "\n".join(self._lines(self.actions))
        text = describe(self.graph, self.plan, "CUDA", self.source)
        return f"{text}\n== {self.launch_count} launches ==\n{launches}"

    def _lines(self, actions: tuple[Any, ...]) -> list[str]:
        lines = []
        for action in actions:
            if isinstance(action, Loop):
                lines.append(f"repeat {action.length} times:")
                lines += [f"    {line}" for line in self._lines(action.body)]
            elif isinstance(action, Launch):
                members = ", ".join(f"kernel{self.plan.kernels[k]}" for k in action.kernels)
                name, blocks = self.entries[action.kernels], self.blocks[action.kernels]
                lines.append(f"{name}: {members} in {blocks} blocks")
            elif isinstance(action, Product):
                lines.append("cuBLAS: m={}, n={}, k={}, batch={}".format(*action.gemm))
            else:
                lines.append("all_reduce")
        return lines


def _bytes_moved(kernel: Kernel) -> int:
    loads = [value.access for value in kernel.values if value.access and value.op == "load"]
    total = 0
    for access in (*loads, *(store.access for store in kernel.stores)):
        axes = {axis for axis, stride in enumerate(access.strides) if stride}
        if access.indirect:
            axes |= kernel.axes[access.indirect[0]]
        elements = math.prod(kernel.loops[axis] for axis in axes)
        total += elements * np.dtype(kernel.dtypes[access.arg]).itemsize
    return total


@functools.lru_cache(CACHED_PROGRAMS)
def generate(graph: Graph, library_work: int = LIBRARY_WORK, fuses_rows: bool = True) -> Code:
    def library(kernel: Kernel) -> Gemm | None:
        return as_gemm(kernel) if math.prod(kernel.loops) >= library_work else None

    plan = lower(graph, lambda kernel: bool(as_gemm(kernel)), library_work)
    actions = schedule(plan.actions, library)
    flat: list[Any] = [action for action, _ in flatten(actions)]
    launches = (action.kernels for action in flat if isinstance(action, Launch))
    entries = {kernels: f"launch{i}" for i, kernels in enumerate(dict.fromkeys(launches))}
    blocks = {kernels: sum(tile(kernel).blocks for kernel in kernels) for kernels in entries}
    layout = pack(actions, plan.given, ALIGNMENT)
    return Code(graph, plan, actions, layout, entries, blocks, module_source(entries, plan.kernels))
