"""The traced forms of the operations in `nnx.kernels.primitives`, but for indexing."""

from collections.abc import Callable, Hashable, Sequence

from nnx.arrays import Shape
from nnx.compiler import build
from nnx.compiler.graph import Node, node, window_positions
from nnx.compiler.namespace.reductions import sum
from nnx.compiler.traced import Traced, as_node
from nnx.errors import TraceError

Several = tuple[Traced, ...]


def check_unchanged(what: str, old: Node, new: Node) -> None:
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        raise TraceError(
            f"{what} is {old.dtype} {old.shape}, but its next value is {new.dtype} {new.shape}; "
            "keep the shape and the dtype from one step to the next"
        )


def nnx_column_sums(x: Traced) -> Traced:
    return sum(x, axis=0)  # a backend splits long sums itself


def nnx_windows(x: Traced, size: Shape, stride: Shape, dilation: Shape) -> Traced:
    size, stride, dilation = (tuple(map(int, numbers)) for numbers in (size, stride, dilation))
    positions = window_positions(x.shape, size, stride, dilation)
    shape = (x.shape[0], *positions, *size, x.shape[-1])
    return Traced(build.view("windows", x.node, shape, (stride, dilation)))


def nnx_all_reduce(x: Traced, group: Hashable) -> Traced:
    return Traced(node("all_reduce", (x.node,), x.shape, x.node.dtype, group))


def nnx_scan(
    body: Callable[[Several, Several], tuple[Several, Several]],
    carry: Several,
    xs: Several,
    reverse: bool = False,
) -> tuple[Several, Several]:
    length = xs[0].shape[0]
    if length == 0 or any(x.shape[0] != length for x in xs):
        raise ValueError(f"scan: needs equal, non-empty first axes, got {[x.shape for x in xs]}")

    def trace_body(state: Sequence[Node], slices: Sequence[Node]) -> tuple[list[Node], ...]:
        next_carry, ys = body(tuple(map(Traced, state)), tuple(map(Traced, slices)))
        updates = [as_node(x) for x in next_carry]
        for i, (old, new) in enumerate(zip(state, updates, strict=True)):
            check_unchanged(f"carry {i} of a scan", old, new)
        return updates, [as_node(y) for y in ys]

    loop = build.scan(trace_body, [as_node(x) for x in carry], [as_node(x) for x in xs], reverse)
    results = tuple(map(Traced, build.scan_results(loop)))
    return results[: len(carry)], results[len(carry) :]
