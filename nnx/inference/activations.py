"""The output of any one layer, for any number of rows."""

from functools import partial
from typing import Any

from nnx.arrays import Array, Namespace
from nnx.data.reader import Reader
from nnx.errors import InputError
from nnx.inference.outputs import RowFunction
from nnx.runtime.forward import Forward, output_of
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups


class Activations:
    """Keeps a compiled function for each path that has been asked for."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._functions: dict[str, RowFunction] = {}

    def __call__(self, given: Any, path: str) -> Array:
        x, structure = self._reader.inputs(given)
        if path not in self._functions:
            _check_path(structure, path)
            self._functions[path] = RowFunction(self._reader.network, partial(_rows_of, path))
        return self._functions[path](x, structure)


def _check_path(structure: Structure, path: str) -> None:
    paths = [call.path for call in structure.calls]
    if path not in paths:
        raise InputError(
            f"activations: no layer has the path {path!r}; "
            f"use one of {sorted(set(paths))!r:.400}, which summary() lists"
        )
    if paths.count(path) > 1:
        raise InputError(
            f"activations: layers.{path} is called {paths.count(path)} times; "
            "give the path of the layer around the call that you want"
        )


def _rows_of(path: str, xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    y = output_of(forward, xp, variables.params, variables.state, x, path)
    if tuple(y.shape[:1]) != tuple(x.shape[:1]):
        raise InputError(
            f"activations: layers.{path} gives shape {tuple(y.shape)} for {x.shape[0]} rows, "
            "which cannot be split by row; give the path of the layer around it"
        )
    return y
