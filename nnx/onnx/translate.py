"""Translates a traced graph to ONNX, by one table with a rule for each operation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from nnx.arrays import Spec, Step
from nnx.compiler.graph import walk
from nnx.compiler.tracer import trace
from nnx.errors import TraceError
from nnx.onnx.batch import SIZES, FreeNode, Line, align, fit
from nnx.onnx.maps import MAPS
from nnx.onnx.writer import INPUT, OUTPUT, Writer, declare

OPSET = 18
STRETCHED = ("full", "broadcast")
"""Written only if something other than a map needs them: ONNX's maps broadcast by themselves."""


def to_onnx(step: Step, variables: Mapping[str, np.ndarray], row: Spec) -> onnx.ModelProto:
    """The first output of `step`, for an input `"x"` with any number of rows like `row`."""
    state = {path: Spec(values.shape, values.dtype.name) for path, values in variables.items()}
    graphs = [trace(step, state, {"x": Spec((n, *row.shape), row.dtype)}) for n in SIZES]
    (x,), (y, *_) = align(g.inputs for g in graphs), align(g.outputs for g in graphs)
    w = Writer(names={x: INPUT})
    used = set(walk(graphs[0].outputs))
    for (path, values), node in zip(variables.items(), align(g.state for g in graphs), strict=True):
        if node.nodes[0] in used:
            w.names[node] = w.weight(path, values)
    w.several("Identity", _translate(w, [y]), [OUTPUT])
    graph = helper.make_graph(
        w.nodes, "nnx", [declare(INPUT, x)], [declare(OUTPUT, y)], list(w.constants.values())
    )
    opset = helper.make_opsetid("", OPSET)
    return helper.make_model_gen_version(graph, opset_imports=[opset], producer_name="nnx")


def _translate(w: Writer, results: Sequence[FreeNode]) -> list[str]:
    nodes: list[Any] = walk(results, set(w.names))  # type: ignore[arg-type]
    for x in nodes:
        if x.op not in STRETCHED:
            _value(w, x)
    return [_value(w, x) for x in results]


def _value(w: Writer, x: FreeNode) -> str:
    if x not in w.names:
        if x.op not in RULES:
            raise TraceError(f"export_onnx: ONNX has no {x.op}; keep it out of evaluation")
        w.names[x] = RULES[x.op](w, x)
    return w.names[x]


def _operands(w: Writer, x: FreeNode) -> list[str]:
    return [_value(w, operand) for operand in x.inputs]


def _unstretched(w: Writer, x: FreeNode) -> tuple[str, tuple[int | Line, ...]]:
    """The smallest value that broadcasts to `x`, and its shape."""
    if x.op == "full":
        same = len({node.attr for node in x.nodes}) == 1  # by bytes, as NaN is not equal to itself
        value = x.nodes[0].value if same else fit([node.value.item() for node in x.nodes])
        return w.scalar(value, x.dtype), (1,) * len(x.shape)
    source = x.inputs[0] if x.op == "broadcast" else x
    return _value(w, source), source.shape


def _expand(w: Writer, value: str, shapes: Sequence[Sequence[Any]], x: FreeNode) -> str:
    """Give the shape of `x` to a value whose shape is the broadcast of `shapes`."""
    missing = [1 if n in have else n for n, *have in zip(x.shape, *shapes, strict=True)]
    return w("Expand", value, w.sizes(missing))


def _stretch(w: Writer, x: FreeNode) -> str:
    value, shape = _unstretched(w, x)
    return _expand(w, value, [shape], x)


def _map(w: Writer, x: FreeNode) -> str:
    operands, shapes = zip(*(_unstretched(w, operand) for operand in x.inputs), strict=True)
    if x.op == "astype":
        result = w.cast(operands[0], x.dtype)
    else:
        result = MAPS[x.op](w, x.inputs[-1].dtype, *operands)
    whole = any(operand.op not in STRETCHED for operand in x.inputs)
    return result if whole else _expand(w, result, shapes, x)


def _arange(w: Writer, x: FreeNode) -> str:
    return w("Range", *(w.scalar(n, x.dtype) for n in (0, x.shape[0], 1)))


def _reshape(w: Writer, x: FreeNode) -> str:
    shape = x.shape
    if sum(isinstance(n, Line) for n in shape) == 1:
        shape = tuple(-1 if isinstance(n, Line) else n for n in shape)
    return w("Reshape", *_operands(w, x), w.sizes(shape), allowzero=int(-1 not in shape))


def _slice(w: Writer, x: FreeNode) -> str:
    def stop(bounds: tuple[int, int], count: int) -> int:
        start, step = bounds
        end = start + step * (count - 1) + (1 if step > 0 else -1)
        return end if end >= 0 else np.iinfo("int64").min  # -1 would mean the last entry

    starts, steps = zip(*x.attr, strict=True)
    stops = fit([tuple(map(stop, node.attr, node.shape)) for node in x.nodes])
    bounds = starts, stops, range(len(steps)), steps
    return w("Slice", *_operands(w, x), *map(w.sizes, bounds))


def _windows(w: Writer, x: FreeNode) -> str:
    """Each spatial axis is gathered into two, (positions, size); then the positions go first."""
    (value,), (strides, dilations) = _operands(w, x), x.attr
    n = len(strides)
    for axis in reversed(range(n)):
        positions, taps = (np.arange(x.nodes[0].shape[1 + k + axis]) for k in (0, n))
        indices = positions[:, None] * strides[axis] + taps * dilations[axis]
        value = w("Gather", value, w.constant(indices), axis=1 + axis)
    order = [0, *range(1, 2 * n, 2), *range(2, 2 * n + 1, 2), 2 * n + 1]
    return w("Transpose", value, perm=order)


def _reduction(op: str) -> Callable[[Writer, FreeNode], str]:
    def write(w: Writer, x: FreeNode) -> str:
        (value,), axes = _operands(w, x), w.constant(x.attr)
        if x.dtype == "bool":
            return w.cast(w(op, w.cast(value, "int32"), axes, keepdims=0), "bool")
        return w(op, value, axes, keepdims=0)

    return write


def _scatter_add(w: Writer, x: FreeNode) -> str:
    indices, values = _operands(w, x)
    zeros = w("Expand", w.constant(0, x.dtype), w.sizes(x.shape))
    places = w("Expand", w("Unsqueeze", indices, w.constant([1])), w("Shape", values))
    return w("ScatterElements", zeros, places, values, reduction="add")


def _guard(w: Writer, x: FreeNode) -> str:
    """ONNX cannot assert, but a runtime refuses to gather element 1 of a stack of one."""
    value, holds = _operands(w, x)
    return w("Gather", w("Unsqueeze", value, w.constant([0])), w.cast(w("Not", holds), "int64"))


def _scan(w: Writer, x: FreeNode) -> str:
    """Returns the stem of the results' names, to which `item` adds a number."""
    loop, bodies = x.nodes[0].attr, [node.attr.body for node in x.nodes]
    carry, inputs, updates, ys = (align(part) for part in zip(*bodies, strict=True))
    varying, results = (*carry, *inputs[: loop.sliced]), (*updates, *ys)
    operands = _operands(w, x)  # the body finds the captured ones by their names in this graph
    inner = w.nested()
    inner.names |= {node: w.fresh("loop") for node in varying}
    outputs = [inner("Identity", value) for value in _translate(inner, results)]
    body = helper.make_graph(
        inner.nodes,
        w.fresh("body"),
        [declare(inner.names[node], node) for node in varying],
        list(map(declare, outputs, results)),
    )
    directions = {"scan_input_directions": [1] * loop.sliced} if loop.reverse else {}
    if loop.reverse and ys:
        directions["scan_output_directions"] = [1] * len(ys)
    stem = w.fresh("Scan")
    items = [f"{stem}_{i}" for i in range(len(results))]
    w.several(
        "Scan",
        operands[: len(varying)],
        items,
        body=body,
        num_scan_inputs=loop.sliced,
        **directions,
    )
    return stem


RULES: dict[str, Callable[[Writer, FreeNode], str]] = {
    **dict.fromkeys((*MAPS, "astype"), _map),
    **dict.fromkeys(STRETCHED, _stretch),
    **{op: _reduction(f"Reduce{op.capitalize()}") for op in ("sum", "prod", "max", "min")},
    "literal": lambda w, x: w.constant(
        np.frombuffer(x.attr, x.dtype).reshape(x.nodes[0].shape), x.dtype
    ),
    "arange": _arange,
    "reshape": _reshape,
    "permute": lambda w, x: w("Transpose", *_operands(w, x), perm=x.attr),
    "slice": _slice,
    "windows": _windows,
    "matmul": lambda w, x: w("MatMul", *_operands(w, x)),
    "take": lambda w, x: w("Gather", *_operands(w, x), axis=x.attr),
    "concat": lambda w, x: w("Concat", *_operands(w, x), axis=x.attr),
    "scatter_add": _scatter_add,
    "guard": _guard,
    "scan": _scan,
    "item": lambda w, x: f"{_operands(w, x)[0]}_{x.attr}",
}
