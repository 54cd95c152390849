"""Checks of what users give by path: new weights, and the layers to freeze."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnx.data.convert import to_host
from nnx.data.values import check_finite
from nnx.errors import InputError
from nnx.layers.base import Layer, is_within
from nnx.layers.containers import Shared
from nnx.layers.part import Part
from nnx.runtime.network import Network


def read_weights(
    network: Network, given: Mapping[str, Any], partial: bool
) -> dict[str, np.ndarray]:
    """New values for the network's weights. All are checked before any is used."""
    current, backend = network.weights(), network.backend
    if not isinstance(given, Mapping):
        raise InputError(f"weights: expected a dict with the keys {list(current)}")
    missing, extra = [p for p in current if p not in given], [p for p in given if p not in current]
    if extra or (missing and not partial):
        raise InputError(
            f"weights: {missing} are missing, and {extra} belong to no layer; "
            "use the keys of get_weights(), and partial=True to set only some"
        )
    values, params = {}, network.variables.arrays().params
    for path, value in given.items():
        array, shape = np.asarray(to_host(backend, value)), tuple(current[path].shape)
        if array.shape != shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"weights: expected numbers of shape {shape} for {path!r}, got {array.dtype} "
                f"{array.shape}; a Dense weight is (inputs, units), the transpose of PyTorch's"
            )
        if path in params:
            check_finite(f"weights[{path!r}]", array.reshape(-1), backend, network.dtype)
        values[path] = array
    for path in network.scalings(network.need_built()):
        if values.keys() & {f"{path}.mean", f"{path}.scale"}:
            # The first fit would otherwise replace a scaling that was set by hand.
            values.setdefault(f"{path}.measured", np.ones(1))
    return values


def read_paths(call: str, network: Network, given: Sequence[str | int]) -> tuple[str, ...]:
    """The paths, and those under which the `Shared` layers in them keep their weights."""
    known: dict[str, Any] = {str(i): layer for i, layer in enumerate(network.layers)}
    if network.built is not None:
        known |= {call.path: call.layer for call in network.built.calls}
        known |= dict.fromkeys(network.weights())
    paths = tuple(map(str, given))
    for path in paths or ["nothing"]:
        if not any(is_within(name, (path,)) for name in known):
            raise InputError(
                f"{call}: expected paths from {sorted(known)}, got {path}; "
                "paths inside layers are known once the model is built"
            )
    shared = (
        _root(known, path) + name for path in paths for name in _shared_names(known.get(path))
    )
    return (*paths, *shared)


def _root(known: Mapping[str, Any], path: str) -> str:
    """What `Shared` names count from at `path`: the innermost `Part` around it, if any."""
    parts = [name for name, x in known.items() if isinstance(x, Part) and is_within(path, (name,))]
    return f"{max(parts, key=len)}." if parts else ""


def _shared_names(value: Any) -> Iterator[str]:
    if isinstance(value, Part):  # which keeps shared weights under its own path
        return
    if isinstance(value, Shared):
        yield value.name
    if isinstance(value, Layer):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for part in value:
            yield from _shared_names(part)
