"""Layers, losses and optimizers as JSON, and back, without importing anything that the JSON names.

```text
null, true, 3, 0.5, "text"                   themselves
[...]                                        a tuple
{"type": "nnx.Dense", "settings": {...}}     a dataclass, rebuilt as Dense(**settings)
{"function": "name"}                         a function, which whoever loads must supply
{"dict": [[key, value], ...]}                a dict
{"float": "inf"}                             a number that JSON lacks
```
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from nnx.errors import CheckpointError, InputError
from nnx.layers import initializers
from nnx.version import VERSION

MAX_DEPTH = 64
"""How deeply tuples, dicts and dataclasses may nest. A container of layers takes two levels."""

MAX_OBJECTS = 20_000
"""The most tuples, dicts and dataclasses in one description."""

PREFIX = "nnx."
"""Marks built-in names, so that a name which nnx gains later cannot hide a custom one."""

Named: TypeAlias = dict[str, Callable[..., Any]]
Custom: TypeAlias = Iterable[Callable[..., Any]] | Mapping[str, Callable[..., Any]]
Registered = TypeVar("Registered", bound=Callable[..., Any])

_registered: Named = {}
_public: list[Callable[[], Iterable[Any]]] = []


def register_built_in(public: Callable[[], Iterable[Any]]) -> None:
    """Let descriptions name those of nnx's `public()` objects that are classes of settings."""
    _public.append(public)


@functools.cache
def _built_in() -> Named:
    items = (item for public in _public for item in public())
    classes: list[Any] = [item for item in items if isinstance(item, type) and _is_frozen(item)]
    return {PREFIX + item.__name__: item for item in (*classes, *initializers.NAMED.values())}


def register(custom: Registered) -> Registered:
    """Let `nnx.load` find a custom class or function by its name. Works as a decorator."""
    _registered.update(_by_name([custom]))
    return custom


def known_names(custom: Custom = ()) -> Named:
    """All that a description may name: what is built in, registered, or in `custom`."""
    return _registered | _by_name(custom) | _built_in()


def _by_name(custom: Custom) -> Named:
    if isinstance(custom, Mapping):
        return dict(custom)
    items: list[Any] = list(custom) if isinstance(custom, Iterable) else [custom]
    for item in items:
        if not callable(item) or not hasattr(item, "__name__"):
            raise InputError(f"custom: expected classes or functions, got {item!r}")
    return {item.__name__: item for item in items}


def _is_frozen(cls: Any) -> bool:
    return hasattr(cls, "__dataclass_params__") and cls.__dataclass_params__.frozen


@dataclass(frozen=True)
class Missing:
    """Stands for a function that was not supplied. Many, such as initialisers, are never needed."""

    name: str

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CheckpointError(
            f"this needs the function {self.name!r}, and a checkpoint holds no code; "
            f"supply it, as nnx.load(path, custom={{{self.name!r}: function}})"
        )


def describe(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` as JSON values. Whatever would not come back the same is refused."""
    writer = _Writer(dict(_built_in()))
    described = writer.each(settings, "", 0)
    if _Writer(dict(writer.names)).each(rebuild(described, writer.names), "", 0) != described:
        raise CheckpointError(
            "a custom class changes its settings each time that it is made from them; "
            "keep derived values out of its fields, or mark them field(init=False)"
        )
    return described


def rebuild(described: Mapping[str, Any], names: Named) -> dict[str, Any]:
    """The settings that `describe` was given. Only classes in `names` are called."""
    return _Reader(names).each(described, "", 0)


def _check_depth(where: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise CheckpointError(
            f"{where[:40]}...: settings nest deeper than the limit of {MAX_DEPTH} levels"
        )


def _are_plain(values: Iterable[Any]) -> bool:
    """A quick way through long lists of labels."""
    return {*map(type, values)} <= {str, int, bool}


def _within(where: str, name: object) -> str:
    return f"{where}.{name}" if where else str(name)


@dataclass
class _Writer:
    names: Named

    def each(self, settings: Mapping[str, Any], where: str, depth: int) -> dict[str, Any]:
        return {key: self.write(v, _within(where, key), depth + 1) for key, v in settings.items()}

    def write(self, value: Any, where: str, depth: int) -> Any:
        _check_depth(where, depth)
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if type(value) in (tuple, list):
            if _are_plain(value):
                return list(value)
            return [self.write(v, _within(where, i), depth + 1) for i, v in enumerate(value)]
        if type(value) is dict:
            return {"dict": [self.write(pair, where, depth + 1) for pair in value.items()]}
        if isinstance(value, Missing):
            return {"function": value.name}
        settings = _settings_of(value)
        if settings is not None:
            return {
                "type": self.name(type(value), where),
                "settings": self.each(settings, where, depth),
            }
        if callable(value):
            return {"function": self.name(value, where)}
        raise CheckpointError(
            f"{where}: cannot save a value of type {type(value).__name__}; make custom classes "
            "frozen dataclasses of numbers, text, tuples and layers, with arrays in scope.state"
        )

    def name(self, item: Any, where: str) -> str:
        """The item's own name, or its place if that name is taken or, as for a lambda, absent."""
        name = getattr(item, "__name__", "")
        if self.names.get(PREFIX + name) is item:
            return PREFIX + name
        if not name.isidentifier() or self.names.get(name, item) is not item:
            name = where
        self.names[name] = item
        return name


def _settings_of(value: Any) -> dict[str, Any] | None:
    """The arguments that make `value`, if they can be told."""
    if isinstance(value, type):
        return None
    if "__dataclass_fields__" in vars(type(value)) or (
        dataclasses.is_dataclass(value) and "__init__" not in vars(type(value))
    ):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    takes_nothing = (
        type(value).__init__ is object.__init__ and type(value).__new__ is object.__new__
    )
    return {} if takes_nothing and getattr(value, "__dict__", None) == {} else None


@dataclass
class _Reader:
    names: Named
    objects: int = 0

    def each(self, described: Mapping[str, Any], where: str, depth: int) -> dict[str, Any]:
        return {key: self.read(v, _within(where, key), depth + 1) for key, v in described.items()}

    def read(self, value: Any, where: str, depth: int) -> Any:
        _check_depth(where, depth)
        if isinstance(value, list | dict):
            self.objects += 1
        if self.objects > MAX_OBJECTS:
            raise CheckpointError(f"over the limit of {MAX_OBJECTS:,} layers, tuples and the like")
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list() if _are_plain(value):
                return tuple(value)
            case list():
                return tuple(
                    self.read(v, _within(where, i), depth + 1) for i, v in enumerate(value)
                )
            case {"type": str(name), "settings": dict(settings)}:
                return self.make(name, self.each(settings, where, depth), where)
            case {"function": str(name)}:
                return self.names.get(name, Missing(name))
            case {"float": "inf" | "-inf" | "nan" as number}:
                return float(number)
            case {"dict": list()}:
                return self.call(dict, where, self.read(value["dict"], where, depth))
        raise CheckpointError(f"{where}: cannot make sense of {str(value)[:80]}")

    def make(self, name: str, settings: dict[str, Any], where: str) -> Any:
        cls = self.names.get(name)
        if isinstance(cls, type):
            return self.call(cls, where, **settings)
        if name.startswith(PREFIX):
            raise CheckpointError(f"{where}: nnx {VERSION} has no {name!r}; upgrade nnx")
        raise CheckpointError(
            f"{where}: {name!r} is a custom class, and a checkpoint holds no code; supply it, as "
            f"nnx.load(path, custom={{{name!r}: cls}}), or decorate it with @nnx.register"
        )

    def call(self, cls: type, where: str, /, *args: Any, **settings: Any) -> Any:
        try:
            return cls(*args, **settings)
        except Exception as error:  # whatever a class makes of bad settings, the file is at fault
            raise CheckpointError(f"{where}: cannot make a {cls.__name__}: {error}") from error
