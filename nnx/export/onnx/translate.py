"""Translates a traced graph to ONNX, with a rule for each operation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from nnx.arrays import Spec, Step
from nnx.compiler.graph import interpret
from nnx.compiler.ops import REDUCTIONS
from nnx.compiler.tracer import trace
from nnx.errors import TraceError
from nnx.export.onnx.batch import (
    BATCH_SIZES,
    SymbolicInt,
    SymbolicNode,
    SymbolicShape,
    generalize,
    symbolic_graph,
)
from nnx.export.onnx.maps import MAPS
from nnx.export.onnx.writer import INPUT, OUTPUT, Writer, declare

OPSET = 18


class Tensor(NamedTuple):
    """An ONNX value that broadcasts to its node's shape.

    ONNX's elementwise operations broadcast by themselves, so it is expanded only for the others.
    """

    name: str
    shape: SymbolicShape


def to_onnx(step: Step, variables: Mapping[str, np.ndarray], row: Spec) -> onnx.ModelProto:
    """The first output of `step`, for an input `"x"` with any number of rows like `row`."""
    state = {path: Spec(values.shape, values.dtype.name) for path, values in variables.items()}
    traces = [trace(step, state, {"x": Spec((n, *row.shape), row.dtype)}) for n in BATCH_SIZES]
    graph = symbolic_graph([g._replace(updates=(), outputs=g.outputs[:1]) for g in traces])
    (x,), (y,) = graph.inputs, graph.outputs

    w, used = Writer(), set(graph.nodes())
    weights = [
        Tensor(w.weight(path, values), values.shape) if node in used else None
        for (path, values), node in zip(variables.items(), graph.state, strict=True)
    ]
    arguments: list[Any] = [*weights, Tensor(INPUT, x.shape)]
    _, (result,) = interpret(graph, arguments, functools.partial(_translate, w))
    w.append("Identity", [_expand(w, result, y)], [OUTPUT])

    constants = list(w.constants.values())
    proto = helper.make_graph(w.nodes, "nnx", [declare(INPUT, x)], [declare(OUTPUT, y)], constants)
    opset = helper.make_opsetid("", OPSET)
    return helper.make_model_gen_version(proto, opset_imports=[opset], producer_name="nnx")


def _translate(w: Writer, x: Any, operands: list[Any]) -> Any:
    if x.op in TENSOR_RULES:
        return TENSOR_RULES[x.op](w, x, *operands)
    if x.op not in RULES:
        raise TraceError(f"export_onnx: ONNX has no {x.op}; keep it out of evaluation")
    names = [_expand(w, *pair) for pair in zip(operands, x.inputs, strict=True)]
    return Tensor(RULES[x.op](w, x, *names), x.shape)


def _expand(w: Writer, tensor: Tensor, x: SymbolicNode) -> str:
    """The name of `tensor` with the whole shape of `x`."""
    if tensor.shape == x.shape:
        return tensor.name
    present = tensor.shape or (1,) * len(x.shape)
    missing = [1 if has == wanted else wanted for has, wanted in zip(present, x.shape, strict=True)]
    return w("Expand", tensor.name, w.sizes(missing))


def _full(w: Writer, x: SymbolicNode) -> Tensor:
    if len({node.attr for node in x.nodes}) == 1:  # by bytes, as NaN is not equal to itself
        value = x.nodes[0].value
    else:
        value = generalize([node.value.item() for node in x.nodes])
    return Tensor(w.scalar(value, x.dtype), ())


def _elementwise(w: Writer, x: SymbolicNode, *operands: Tensor) -> Tensor:
    names = [operand.name for operand in operands]
    if x.op == "astype":
        result = w.cast(names[0], x.dtype)
    else:
        result = MAPS[x.op](w, x.inputs[-1].dtype, *names)
    shapes = [operand.shape for operand in operands if operand.shape]
    lengths = [next((n for n in axis if n != 1), 1) for axis in zip(*shapes, strict=True)]
    return Tensor(result, tuple(lengths))


def _scan(w: Writer, x: SymbolicNode, *operands: Tensor) -> list[str]:
    """Returns the names of all its results, from which `item` picks."""
    loop = x.nodes[0].attr
    body = symbolic_graph([node.attr.body for node in x.nodes])
    varying, results = (*body.state, *body.inputs[: loop.sliced]), (*body.updates, *body.outputs)
    count = len(varying)
    given = [_expand(w, *pair) for pair in zip(operands[:count], x.inputs[:count], strict=True)]

    inner = w.nested()
    parameters = [w.new_name("loop") for _ in varying]
    arguments = [Tensor(name, node.shape) for name, node in zip(parameters, varying, strict=True)]
    arguments += operands[count:]  # the body finds what it captures by its name in this graph
    updates, ys = interpret(body, arguments, functools.partial(_translate, inner))
    returned = [
        inner("Identity", _expand(inner, tensor, node))
        for tensor, node in zip((*updates, *ys), results, strict=True)
    ]
    proto = helper.make_graph(
        inner.nodes,
        w.new_name("body"),
        list(map(declare, parameters, varying)),
        list(map(declare, returned, results)),
    )

    attributes = {"body": proto, "num_scan_inputs": loop.sliced}
    if loop.reverse:
        attributes["scan_input_directions"] = [1] * loop.sliced
        if ys:
            attributes["scan_output_directions"] = [1] * len(ys)
    items = [w.new_name("Scan") for _ in results]
    w.append("Scan", given, items, **attributes)
    return items


def _literal(w: Writer, x: SymbolicNode) -> str:
    return w.constant(np.frombuffer(x.attr, x.dtype).reshape(x.nodes[0].shape), x.dtype)


def _arange(w: Writer, x: SymbolicNode) -> str:
    return w("Range", *(w.scalar(n, x.dtype) for n in (0, x.shape[0], 1)))


def _reshape(w: Writer, x: SymbolicNode, value: str) -> str:
    shape = x.shape
    if sum(isinstance(n, SymbolicInt) for n in shape) == 1:
        shape = tuple(-1 if isinstance(n, SymbolicInt) else n for n in shape)
    return w("Reshape", value, w.sizes(shape), allowzero=int(-1 not in shape))


def _slice(w: Writer, x: SymbolicNode, value: str) -> str:
    past_the_start = np.iinfo("int64").min
    starts, steps = zip(*x.attr, strict=True)
    stops = generalize(
        [tuple(past_the_start if s.stop is None else s.stop for s in n.slices) for n in x.nodes]
    )
    axes = range(len(steps))
    return w("Slice", value, w.sizes(starts), w.sizes(stops), w.sizes(axes), w.sizes(steps))


def _windows(w: Writer, x: SymbolicNode, value: str) -> str:
    """Each spatial axis is gathered into two, (positions, size); then the positions go first."""
    strides, dilations = x.attr
    n, shape = len(strides), x.nodes[0].shape
    for axis in reversed(range(n)):
        positions, taps = np.arange(shape[1 + axis]), np.arange(shape[1 + n + axis])
        indices = positions[:, None] * strides[axis] + taps * dilations[axis]
        value = w("Gather", value, w.constant(indices), axis=1 + axis)
    order = [0, *range(1, 2 * n, 2), *range(2, 2 * n + 1, 2), 2 * n + 1]
    return w("Transpose", value, perm=order)


def _reduction(w: Writer, x: SymbolicNode, value: str) -> str:
    op, axes = f"Reduce{x.op.capitalize()}", w.constant(x.attr)
    if x.dtype == "bool":
        return w.cast(w(op, w.cast(value, "int32"), axes, keepdims=0), "bool")
    return w(op, value, axes, keepdims=0)


def _scatter_add(w: Writer, x: SymbolicNode, indices: str, values: str) -> str:
    zeros = w("Expand", w.constant(0, x.dtype), w.sizes(x.shape))
    places = w("Expand", w("Unsqueeze", indices, w.constant([1])), w("Shape", values))
    return w("ScatterElements", zeros, places, values, reduction="add")


def _guard(w: Writer, x: SymbolicNode, value: str, holds: str) -> str:
    """ONNX cannot assert, but a runtime refuses to gather element 1 of a stack of one."""
    return w("Gather", w("Unsqueeze", value, w.constant([0])), w.cast(w("Not", holds), "int64"))


RULES: dict[str, Callable[..., str]] = {
    "literal": _literal,
    "arange": _arange,
    "reshape": _reshape,
    "permute": lambda w, x, value: w("Transpose", value, perm=x.attr),
    "slice": _slice,
    "windows": _windows,
    **dict.fromkeys(REDUCTIONS, _reduction),
    "matmul": lambda w, x, a, b: w("MatMul", a, b),
    "take": lambda w, x, table, indices: w("Gather", table, indices, axis=x.attr),
    "concat": lambda w, x, *pieces: w("Concat", *pieces, axis=x.attr),
    "scatter_add": _scatter_add,
    "guard": _guard,
}
"""`(writer, node, *the names of its expanded operands) -> the name of its value`."""

TENSOR_RULES: dict[str, Callable[..., Any]] = {
    "full": _full,
    "broadcast": lambda w, x, source: source,
    **dict.fromkeys((*MAPS, "astype"), _elementwise),
    "scan": _scan,
    "item": lambda w, x, names: Tensor(names[x.attr], x.shape),
}
"""The same for operations that take their operands as they come, unexpanded."""
