"""Traces a function apart from the code that calls it, so that its graph can be transformed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnx.arrays import Array, Namespace, dtype_name
from nnx.compiler import build
from nnx.compiler import namespace as tracing
from nnx.compiler.evaluate import evaluate
from nnx.compiler.graph import Graph, Node
from nnx.compiler.ops import is_float
from nnx.compiler.rewrite import substitute
from nnx.compiler.traced import Traced, as_node
from nnx.errors import InputError, TraceError


class InnerTrace:
    """A context in which placeholders stand for arrays of `xp`, which may be eager or traced.

    Equal nodes are one object, so a traced argument could not be told from another use of its
    value. A placeholder can, and nested traces give theirs different names.
    """

    def __init__(self, xp: Namespace) -> None:
        self.xp, self.depth = xp, build.derivative_depth.get()
        self.arrays: dict[Node, Array] = {}
        """What each placeholder stands for."""

    def __enter__(self) -> "InnerTrace":
        self._token = build.derivative_depth.set(self.depth + 1)
        return self

    def __exit__(self, *error: Any) -> None:
        build.derivative_depth.reset(self._token)

    def lift(self, array: Array) -> Traced:
        """A new placeholder for `array`. Traced integers stay, and so keep their known range."""
        dtype = dtype_name(self.xp, array.dtype)
        if isinstance(array, Traced) and not is_float(dtype):
            return Traced(array.node)
        name = f"derivative {self.depth} argument {len(self.arrays)}"
        placeholder = build.placeholder(name, tuple(array.shape), dtype)
        self.arrays[placeholder] = array
        return Traced(placeholder)

    def lift_like(self, value: Array | float, like: Node) -> Traced:
        """A tangent or cotangent for `like`. A number stands for an array that is full of it."""
        if isinstance(value, float):
            return Traced(build.full(value, like.shape, like.dtype))
        return Traced(as_node(self.lift(value), like.dtype))

    def results(self, values: Sequence[Traced | None]) -> list[Array]:
        """`values`, computed with `xp` from the arrays that were lifted. None stays None."""
        nodes = [as_node(x) for x in values if x is not None]
        arrays: Sequence[Array]
        if self.xp is tracing:
            given = {placeholder: as_node(x) for placeholder, x in self.arrays.items()}
            rule = _without_mark if self.depth == 0 else None  # an outer derivative needs them
            arrays = [Traced(x) for x in substitute(nodes, given, rule)]
        else:
            graph = Graph((), tuple(self.arrays), (), tuple(nodes))
            with np.errstate(all="ignore"):  # a branch that is not taken may hold anything
                _, arrays = evaluate(self.xp, graph, (), list(self.arrays.values()))
        remaining = iter(arrays)
        return [None if x is None else next(remaining) for x in values]


def _without_mark(x: Node) -> Node:
    return x.inputs[0] if x.op in ("sloped", "tagged") else x


def check_floats(what: str, nodes: Sequence[Node]) -> None:
    for x in nodes:
        if not is_float(x.dtype):
            raise InputError(
                f"{what} is {x.dtype}, and only floating-point values have derivatives; "
                "convert it with xp.astype, or differentiate after the Embedding that reads it"
            )


def untraceable(error: Exception, remedy: str) -> TraceError:
    """For code that ran eagerly, but raised `error` when it was traced to derive its gradient."""
    cause = str(error).partition("; ")[0]
    return TraceError(
        f"a gradient is derived by tracing, even with compile=False, and that failed: {cause}; "
        f"use only the functions of xp, or {remedy}"
    )


def or_zeros(value: Traced | None, like: Node) -> Traced:
    """None stands for a derivative that is known to be zero, and so need not be computed."""
    return Traced(build.full(0, like.shape, like.dtype)) if value is None else value


def run_body(scan: Node, arguments: Sequence[Array]) -> list[Traced]:
    """One iteration's `(*carry, *ys)`, given the carry, the slices and the captured values."""
    body = scan.attr.body
    given = dict(zip((*body.state, *body.inputs), map(as_node, arguments), strict=True))
    return [Traced(x) for x in substitute((*body.updates, *body.outputs), given)]
