"""From a graph to launches, their CUDA source and their memory. None of this needs CuPy."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnx.compiler.graph import Graph, Node
from nnx.compiler.lower import Library, lower
from nnx.compiler.memory import Layout, pack
from nnx.compiler.plan import Buffer, Call, Loop, Plan, flatten
from nnx.compiler.program import CACHED_PROGRAMS, describe
from nnx.compiler.rewrite import rewrite
from nnx.compiler.scatters import with_repeatable_scatters
from nnx.compiler.siblings import merge_siblings
from nnx_cupy import limits
from nnx_cupy.chains import Member
from nnx_cupy.codegen import module_source
from nnx_cupy.launches import Launch, Product, schedule
from nnx_cupy.limits import LIBRARY_WORK
from nnx_cupy.products import as_gemm

ALIGNMENT = 256


@dataclass(frozen=True, eq=False)
class Code:
    graph: Graph
    plan: Plan
    actions: tuple[Any, ...]
    """The plan's actions, as `launches.schedule` leaves them."""
    layout: Layout
    source: str
    entries: dict[Launch, str]
    """The name of each launch's entry point in `source`."""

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
        """Global-memory traffic in one step, if caches serve all that a kernel reads again."""
        return sum(times * _bytes_moved(action) for action, times in flatten(self.actions))

    def __str__(self) -> str:
        launches = "\n".join(self._lines(self.actions))
        text = describe(self.graph, self.plan, "CUDA", self.source)
        return f"{text}\n== {self.launch_count} launches ==\n{launches}"

    def _lines(self, actions: Sequence[Any]) -> Iterator[str]:
        for action in actions:
            if isinstance(action, Loop):
                yield f"repeat {action.length} times:"
                yield from (f"    {line}" for line in self._lines(action.body))
            elif isinstance(action, Launch):
                yield f"{self.entries[action]}:"
                yield from (f"    {self._describe(member)}" for member in action.members)
            elif isinstance(action, Product):
                yield "cuBLAS: m={}, n={}, k={}, batch={}".format(*action.gemm)
            else:
                yield "all_reduce"

    def _describe(self, member: Member) -> str:
        kernels = ", ".join(f"kernel{self.plan.kernels[kernel]}" for kernel in member.kernels)
        return f"{kernels} in {member.blocks} blocks, {member.shared_bytes} bytes shared"


def _bytes_moved(action: Any) -> int:
    if isinstance(action, Product):
        m, n, k, batch, a, b, _, dtype = action.gemm
        left, right = (batch if matrix.batch_stride else 1 for matrix in (a, b))
        return (left * m * k + right * k * n + batch * m * n) * np.dtype(dtype).itemsize
    if not isinstance(action, Launch):
        return 2 * action.refs[0].buffer.nbytes
    return sum(
        times * _bytes_of_call(call, member.shared.offsets)
        for member in action.members
        for call, times in flatten(member.actions)
        if isinstance(call, Call)
    )


def _bytes_of_call(call: Call, shared: Collection[Buffer]) -> int:
    kernel, total = call.kernel, 0
    loads = [value.access for value in kernel.values if value.access and value.op == "load"]
    for access in (*loads, *(store.access for store in kernel.stores)):
        buffer = call.refs[access.arg].buffer
        if buffer in shared:
            continue
        axes = {axis for axis, stride in enumerate(access.strides) if stride}
        if access.indirect:
            axes |= kernel.axes[access.indirect[0]]
        nbytes = math.prod(kernel.loops[axis] for axis in axes) * np.dtype(buffer.dtype).itemsize
        total += nbytes if access.indirect else min(nbytes, buffer.nbytes)  # windows overlap
    return total


@functools.lru_cache(CACHED_PROGRAMS)
def generate(graph: Graph, library_work: int = LIBRARY_WORK, fuses_rows: bool = True) -> Code:
    def goes_to_library(product: Node) -> bool:
        return limits.goes_to_library(product, library_work, fuses_rows)

    def merges(product: Node, operand: Node) -> bool:
        # Generated products need no merging to share a launch.
        return goes_to_library(product) and limits.worth_copying(product, operand)

    graph = merge_siblings(graph, merges)
    graph = limits.BLOCKING.apply(rewrite(graph, _with_partial_sums))
    graph = with_repeatable_scatters(graph)
    plan = lower(graph, Library(goes_to_library, lambda kernel: as_gemm(kernel) is not None))
    actions = schedule(plan, library_work, fuses_rows)
    flat: list[Any] = [action for action, _ in flatten(actions)]
    source, entries = module_source([action for action in flat if isinstance(action, Launch)])
    return Code(graph, plan, actions, pack(actions, plan.given, ALIGNMENT), source, entries)


def _with_partial_sums(x: Node) -> Node:
    if x.op == "matmul" and x.size <= limits.FEW_SUMS and x.inputs[0].shape[-1] > limits.MANY_TERMS:
        return limits.BLOCKING.split_product(x, limits.PARTIAL_TERMS)
    return x
