"""Collects the nodes and constants of one ONNX graph."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from nnx.export.onnx.batch import SymbolicInt, SymbolicNode

INPUT, OUTPUT = "input", "output"


def element_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def declare(name: str, x: SymbolicNode) -> ValueInfoProto:
    """The type of a graph's input or output."""
    return helper.make_tensor_value_info(name, element_type(x.dtype), [*map(_dimension, x.shape)])


def _dimension(length: int | SymbolicInt) -> int | str | None:
    if not isinstance(length, SymbolicInt):
        return length
    return "rows" if length == SymbolicInt(slope=1, offset=0) else None


@dataclass
class Writer:
    """Values are ONNX names. `writer("Add", a, b)` appends a node and returns its output's name."""

    nodes: list[NodeProto] = field(default_factory=list)
    constants: dict[Any, TensorProto] = field(default_factory=dict)
    counter: Iterator[int] = field(default_factory=itertools.count)

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        output = self.new_name(op)
        self.append(op, inputs, [output], **attributes)
        return output

    def append(self, op: str, inputs: Sequence[str], outputs: list[str], **attributes: Any) -> None:
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))

    def new_name(self, hint: str) -> str:
        return f"{hint}_{next(self.counter)}"

    def nested(self) -> "Writer":
        """A writer for a loop's body, which sees this graph's values and shares its constants."""
        return replace(self, nodes=[])

    def constant(self, values: Any, dtype: str = "int64") -> str:
        array = np.asarray(values, dtype)
        key = (dtype, array.shape, array.tobytes())
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.new_name("constant"))
        return self.constants[key].name

    def weight(self, path: str, values: np.ndarray) -> str:
        self.constants[path] = numpy_helper.from_array(values, f"model.{path}")
        return self.constants[path].name

    def cast(self, value: str, dtype: str) -> str:
        return self("Cast", value, to=element_type(dtype))

    def sizes(self, sizes: Sequence[int | SymbolicInt]) -> str:
        """An int64 vector, worked out from the input's length where it depends on that."""
        offsets = self.constant([n.offset if isinstance(n, SymbolicInt) else n for n in sizes])
        slopes = [n.slope if isinstance(n, SymbolicInt) else 0 for n in sizes]
        if not any(slopes):
            return offsets
        rows = self("Shape", INPUT, end=1)
        return self("Add", self("Mul", rows, self.constant(slopes)), offsets)

    def scalar(self, value: Any, dtype: str) -> str:
        if isinstance(value, SymbolicInt):
            return self.cast(self("Squeeze", self.sizes([value])), dtype)
        return self.constant(value, dtype)
