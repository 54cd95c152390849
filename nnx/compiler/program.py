"""What the compiled programs of every backend share: a cache, argument checks and a description."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx.arrays import ANY_ROWS, Spec
from nnx.compiler.graph import Graph
from nnx.compiler.plan import Plan
from nnx.errors import InputError

CACHED_PROGRAMS = 128
"""The size for a backend's `functools.lru_cache` of code, whose key is the graph."""


def check_argument(name: str, array: Any, spec: Spec) -> None:
    """Generated code trusts its pointers, so refuse a NumPy or CuPy array that does not fit."""
    if isinstance(array, np.generic):  # it has a shape and a dtype, but no pointer
        raise InputError(
            f"{name}: expected an array, got the scalar {array!r}; "
            "convert it with the backend's asarray"
        )
    shape = tuple(spec.shape)
    if shape[:1] == (ANY_ROWS,) and array.ndim > 0:
        shape = (array.shape[0], *shape[1:])
    if array.shape != shape or array.dtype != np.dtype(spec.dtype) or not array.flags.c_contiguous:
        order = "" if array.flags.c_contiguous else ", not in C order"
        raise InputError(
            f"{name}: compiled for a C-ordered {spec.dtype} array of shape {shape}, "
            f"got {array.dtype} {array.shape}{order}; convert it with the backend's asarray"
        )


def check_arguments(arrays: Mapping[str, Any], specs: Mapping[str, Spec]) -> None:
    for name in arrays.keys() & specs.keys():
        check_argument(name, arrays[name], specs[name])


def describe(graph: Graph, plan: Plan, language: str, code: str) -> str:
    """The text of `Program.explain`."""
    return f"== Graph ==\n{graph}\n\n== Plan ==\n{plan}\n\n== {language} ==\n{code}"
