"""The rules that a graph must follow, as code. Backends trust them when they compute addresses."""

from collections.abc import Callable, Iterable

import numpy as np

from nnx.arrays import ANY_ROWS, DTYPES, Shape
from nnx.compiler import ops
from nnx.compiler.bounds import bounds
from nnx.compiler.graph import Graph, Node, Scan, window_positions

TESTING = False
"""The test suite sets this, so that each graph is validated when traced and around each pass."""


class InvalidGraph(Exception):
    """A bug in the tracer or in a pass. No input of a user's should cause one."""


def validate_in_tests(graph: Graph) -> Graph:
    if TESTING:
        validate(graph)
    return graph


def validate(graph: Graph) -> None:
    """Raise `InvalidGraph` unless every shape, dtype and attribute fits, in loops too."""
    given = {*graph.state, *graph.inputs}
    _require(len(given) == len(graph.state) + len(graph.inputs), "an argument is listed twice")
    _require(_types(graph.updates) == _types(graph.state), "the updates do not match the state")
    _require(all(x.op != "scan" for x in graph.outputs), "a scan is returned without `item`")
    for x in graph.nodes():
        if x in given:
            continue
        try:
            _require(x.dtype in DTYPES, "unknown dtype")
            _require(type(x.shape) is tuple and min(x.shape, default=0) >= 0, "bad shape")
            if x.op != "item":
                _require(all(a.op != "scan" for a in x.inputs), "a scan is used without `item`")
            CHECKS[x.op](x)
        except InvalidGraph as error:
            attr = "" if x.op in ("literal", "scan") else f" with attr {x.attr!r}"
            raise InvalidGraph(f"{x!r} of {list(x.inputs)}{attr}: {error}") from None


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def _types(nodes: Iterable[Node]) -> list[tuple[Shape, str]]:
    return [(x.shape, x.dtype) for x in nodes]


def _operands(x: Node, count: int) -> tuple[Node, ...]:
    _require(len(x.inputs) == count, f"expected {count} operand(s)")
    return x.inputs


def _result_is(x: Node, shape: Iterable[int], dtype: str) -> None:
    shape = tuple(shape)
    _require((x.shape, x.dtype) == (shape, dtype), f"the result should be {dtype}{list(shape)}")


def _is_axis(axis: object, x: Node) -> bool:
    return axis in range(len(x.shape))


def _input(x: Node) -> None:
    raise InvalidGraph("it is not among the graph's state and inputs")


def _constant(x: Node) -> None:
    _operands(x, 0)
    count = 1 if x.op == "full" else x.size
    nbytes = count * np.dtype(x.dtype).itemsize
    _require(isinstance(x.attr, bytes) and len(x.attr) == nbytes, f"expected {nbytes} bytes")


def _arange(x: Node) -> None:
    _operands(x, 0)
    _require(len(x.shape) == 1 and ops.is_integer(x.dtype), "expected one axis of integers")


def _elementwise(x: Node) -> None:
    values = _operands(x, ops.operand_count(x.op))
    _require(all(a.shape == x.shape for a in values), "operands must have the result's shape")
    _require(x.attr is None, "expected no attr")
    if x.op == "astype":
        return
    if x.op == "where":
        _require(values[0].dtype == "bool", "the condition must be boolean")
        values = values[1:]
    dtype = values[0].dtype
    _require(all(a.dtype == dtype for a in values), "operands must have one dtype")
    _require(ops.accepts(x.op, dtype), f"not defined for {dtype}")
    _result_is(x, x.shape, "bool" if x.op in ops.COMPARISONS else dtype)


def _reshape(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(source.op != "reshape", "reshapes in a row must be merged")
    _require((source.size, source.dtype) == (x.size, x.dtype), "the size and dtype must stay")


def _broadcast(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(len(source.shape) == len(x.shape), "the rank must stay")
    lengths = zip(source.shape, x.shape, strict=True)
    _result_is(x, (new if old == 1 else old for old, new in lengths), source.dtype)


def _permute(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(sorted(x.attr) == list(range(len(source.shape))), "expected each axis once")
    _result_is(x, (source.shape[axis] for axis in x.attr), source.dtype)


def _slice(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(len(x.attr) == len(x.shape) == len(source.shape), "expected a range for each axis")
    _result_is(x, x.shape, source.dtype)
    for (start, step), count, length in zip(x.attr, x.shape, source.shape, strict=True):
        last = start + step * (count - 1)
        _require(step != 0 and 0 <= start < length and 0 <= last < length, "out of bounds")


def _windows(x: Node) -> None:
    (image,), (stride, dilation) = _operands(x, 1), x.attr
    size = x.shape[1 + len(stride) : -1]
    _require(len(size) == len(stride) == len(dilation) == len(image.shape) - 2, "ranks differ")
    _require(all(n > 0 for n in (*size, *stride, *dilation)), "expected positive settings")
    positions = window_positions(image.shape, size, stride, dilation)
    _result_is(x, (image.shape[0], *positions, *size, image.shape[-1]), image.dtype)


def _reduction(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(x.attr == tuple(sorted(set(x.attr))), "expected axes in order")
    _require(all(_is_axis(axis, source) for axis in x.attr), "no such axis")
    _require(source.size > 0, "an empty reduction must be a constant")
    _result_is(x, (n for axis, n in enumerate(source.shape) if axis not in x.attr), source.dtype)


def _matmul(x: Node) -> None:
    a, b = _operands(x, 2)
    _require(len(a.shape) == len(b.shape) >= 2, "expected matrices of one rank")
    _require(a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2], "shapes do not fit")
    _require(a.dtype == b.dtype != "bool", "expected numbers of one dtype")
    _result_is(x, (*a.shape[:-1], b.shape[-1]), a.dtype)


def _indices(indices: Node, length: int) -> None:
    _require(indices.dtype == "int64", "indices must be int64")
    if length != ANY_ROWS:
        _require(bounds(indices).within(0, length - 1), "indices must be provably in range")


def _take(x: Node) -> None:
    (table, indices), axis = _operands(x, 2), x.attr
    _require(_is_axis(axis, table), "no such axis")
    _indices(indices, table.shape[axis])
    _result_is(x, (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :]), table.dtype)


def _concat(x: Node) -> None:
    axis = x.attr
    _require(_is_axis(axis, x), "no such axis")
    for piece in x.inputs:
        _require(len(piece.shape) == len(x.shape), "the rank must stay")
        _result_is(x, (*piece.shape[:axis], x.shape[axis], *piece.shape[axis + 1 :]), piece.dtype)
    _require(sum(piece.shape[axis] for piece in x.inputs) == x.shape[axis], "lengths do not add up")


def _scatter_add(x: Node) -> None:
    indices, values = _operands(x, 2)
    _require(len(values.shape) == len(x.shape) == 2, "expected matrices")
    _require(x.attr in (None, "maximum"), "unknown way to combine")
    _require(indices.shape == values.shape[:1], "expected an index for each row")
    _indices(indices, x.shape[0])
    _result_is(x, (x.shape[0], values.shape[1]), values.dtype)


def _scan(x: Node) -> None:
    loop = x.attr
    _require(isinstance(loop, Scan) and loop.length > 0 and loop.sliced > 0, "expected a loop")
    body = loop.body
    carry, xs, captured = loop.split_operands(x.inputs)
    slices = body.inputs[: loop.sliced]
    stacked = [((loop.length, *a.shape), a.dtype) for a in slices]
    _require(all(a.op == "input" for a in (*body.state, *slices)), "expected placeholders")
    _require(_types(carry) == _types(body.state), "the carry does not match the body's state")
    _require(_types(xs) == stacked, "the sliced operands do not match the body's inputs")
    _require(captured == body.inputs[loop.sliced :], "the body captures other nodes")
    validate(body)


def _item(x: Node) -> None:
    (scan,) = _operands(x, 1)
    _require(scan.op == "scan", "expected a scan")
    types = scan.attr.result_types()
    _require(x.attr in range(len(types)), "no such result")
    _result_is(x, *types[x.attr])


def _guard(x: Node) -> None:
    value, condition = _operands(x, 2)
    _require(_types([condition]) == [((), "bool")], "the condition must be a boolean scalar")
    _result_is(x, value.shape, value.dtype)


def _all_reduce(x: Node) -> None:
    (source,) = _operands(x, 1)
    _require(callable(x.attr), "expected a process group")
    _result_is(x, source.shape, source.dtype)


def _mark(x: Node) -> None:
    raise InvalidGraph("it has escaped from the derivative that made it")


CHECKS: dict[str, Callable[[Node], None]] = {
    "input": _input,
    "full": _constant,
    "literal": _constant,
    "arange": _arange,
    **dict.fromkeys(ops.MAPS, _elementwise),
    "reshape": _reshape,
    "broadcast": _broadcast,
    "permute": _permute,
    "slice": _slice,
    "windows": _windows,
    **dict.fromkeys(ops.REDUCTIONS, _reduction),
    "matmul": _matmul,
    "take": _take,
    "concat": _concat,
    "scatter_add": _scatter_add,
    "scan": _scan,
    "item": _item,
    "guard": _guard,
    "all_reduce": _all_reduce,
    **dict.fromkeys(("sloped", "tagged", "collective"), _mark),
}
