"""A network, or a slice of its layers, with copies of their variables."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from nnx.errors import InputError
from nnx.layers.base import Layer
from nnx.layers.dense import Dense
from nnx.layers.part import Part
from nnx.runtime.network import Network
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups


def as_part(network: Network) -> Part:
    _need_weights(network, "layers", "model.layers")
    return Part(network.layers, network.scales_targets).starting_from(network.get_weights())


def parts_with_values(value: Any) -> Iterator[Part]:
    """The parts in some layers that hold copies of weights."""
    if isinstance(value, Part) and value.first_values:
        yield value
    elif isinstance(value, Layer):
        yield from parts_with_values(vars(value))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from parts_with_values(item)


def _need_weights(network: Network, where: str, layers: str) -> Structure:
    if network.built is None:
        raise InputError(
            f"{where}: the model has no weights to copy yet; build or fit it first, "
            f"or use {layers} for the layers alone"
        )
    return network.built


class Slice:
    """Some layers of a network in a row. Their paths are numbered from 0 again."""

    def __init__(self, network: Network, key: Any) -> None:
        self._network, self._places = network, _read_places(key, len(network.layers))
        self.start, stop = self._places.start, self._places.stop
        self._name = f"model[{self.start}:{stop}]"
        self._built = _need_weights(network, self._name, f"model.layers[{self.start}:{stop}]")
        self._ties = self._renumbered_ties()
        self.layers = self._retied(network.layers[self.start : stop])
        self.scales_targets = network.scales_targets and stop == len(network.layers)

    def copy_into(self, new: Network) -> None:
        """Build a network of `layers`, with the values that their variables have now."""
        shapes = {call.path: call.shape for call in self._built.calls}
        row_shape = shapes[str(self.start - 1)] if self.start else self._built.row_shape
        try:
            structure = new.structure(row_shape)
        except InputError as error:
            raise InputError(f"{self._name}: {error}") from None
        if structure.ties != self._ties:
            path, target = min(structure.ties ^ self._ties)
            raise InputError(
                f"{self._name}: the slice's layers.{path} asks for {target!r} by its full path, "
                "which a slice cannot renumber; start the slice at 0, or use Shared"
            )
        specs, network = new.weight_specs(structure), self._network
        with network.variables.reading():
            arrays, copies = network.weights(), Groups({}, {})
            for wanted, group in ((specs.params, copies.params), (specs.state, copies.state)):
                for path in wanted:
                    group[path] = network.backend.to_numpy(arrays[_moved(path, self.start)])
        new.adopt(structure, copies)

    def _renumbered_ties(self) -> set[tuple[str, str]]:
        """The slice's `Structure.ties`. None of them may lead out of it."""
        places = {str(place) for place in self._places}
        # Layers inside a `Shared` have paths of their own, but end before the layer around them.
        paths: set[str] = set()
        inner: set[str] = set()
        for call in self._built.calls:
            inner.add(call.path)
            if call.path.isdecimal():
                if call.path in places:
                    paths |= inner
                inner = set()
        roots = {path.partition(".")[0] for path in paths}
        owners = {call.path.partition(".")[0] for call in self._built.calls}
        ties = {(path, target) for path, target in self._built.ties if path in paths}
        for path, target in sorted(ties):
            if target.partition(".")[0] in owners - roots:
                raise InputError(
                    f"{self._name}: layers.{path} is tied to {target!r}, which the slice cuts "
                    "off; include the layer that has that weight, or leave out the tied one"
                )
        return {(_moved(path, -self.start), _moved(target, -self.start)) for path, target in ties}

    def _retied(self, value: Any) -> Any:
        """`value`, with the `tied_to` of each `Dense` in it renumbered. Itself, if none changes."""
        if type(value) in (list, tuple):
            items = [self._retied(item) for item in value]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else type(value)(items)
        if isinstance(value, Dense) and value.tied_to:
            return dataclasses.replace(value, tied_to=_moved(value.tied_to, -self.start))
        is_layer = isinstance(value, Layer) and not isinstance(value, Part)
        if not (is_layer and dataclasses.is_dataclass(value)):
            return value
        old = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
        changes = {name: new for name, x in old.items() if (new := self._retied(x)) is not x}
        return dataclasses.replace(value, **changes) if changes else value  # type: ignore[type-var]


def _read_places(key: Any, count: int) -> range:
    try:
        places = range(count)[key] if isinstance(key, slice) else None
    except (TypeError, ValueError):
        places = None
    if places is None or places.step != 1:
        raise InputError(
            f"model[{key!r}]: expected a slice of layers in a row, such as model[:-1] or "
            "model[2:3]; model.layers has the layers without their weights"
        )
    if not places:
        raise InputError(
            f"model[{places.start}:{places.stop}]: has none of the {count} layers; widen the slice"
        )
    return places


def _moved(path: str, places: int) -> str:
    """`path`, if the layers of the outermost list were this many places later."""
    first, dot, rest = path.partition(".")
    return f"{int(first) + places}{dot}{rest}" if first.isdecimal() else path
