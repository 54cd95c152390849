"""What layers declare during a pass, and the questions about a value's origin that they can ask."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nnx.arrays import Array


class Masked(NamedTuple):
    """A value with its mask: (rows, time), False at padding. None if it has no padding."""

    value: Array
    mask: Array | None


class Lookup(NamedTuple):
    """An array that a layer uses as ids into a table of `length` rows."""

    path: str
    ids: Array
    length: int
    padding_id: int | None


class Inheritance(NamedTuple):
    """A value whose layer set no mask for it, so that it took that of its `sources`.

    This is right only if it keeps their steps apart, which is proved when the model is built.
    """

    path: str
    value: Array
    mask: Array | None
    sources: tuple[Masked, ...]


@dataclass
class Declarations:
    """What the graph of a pass cannot show. Each entry is added by the layer that it concerns."""

    has_padding: bool = False
    """Whether any value has had a mask yet. Until then, an eager pass need not look for one."""
    lookups: list[Lookup] = field(default_factory=list)
    scalings: dict[str, Masked] = field(default_factory=dict)
    """By the path of its variables, the input that a `Standardize` must be measured on."""
    searched_for_padding: list[tuple[str, Array]] = field(default_factory=list)
    """Values in which a layer recognises padding, so that no earlier layer may change them."""
    shifts: list[tuple[Array, Array]] = field(default_factory=list)
    """Each `(y, x)` where a gather made every row of `y` from the same row of `x` alone."""
    augmented: list[tuple[str, Array]] = field(default_factory=list)
    """Images whose pixels a layer has moved at random."""
    carrying: set[str] = field(default_factory=set)
    """The paths of the layers that keep their past in a stream."""
    ties: set[tuple[str, str]] = field(default_factory=set)
    """The path of a layer, and that of a variable which it asks for by its full path."""
    inheritances: list[Inheritance] = field(default_factory=list)


Answer = tuple[str, str, Any]
"""A method of `Provenance`, the path of the layer that called it, and what it said."""


class Provenance:
    """Says where a layer's values come from and go. A model's pass answers from its graph."""

    def __init__(self) -> None:
        self.answers: list[Answer] = []
        """Kept for a layer that is traced again, to derive its backward pass."""

    def origins(self, path: str, x: Array, candidates: Sequence[Array]) -> Sequence[int]:
        """The places of those `candidates` from which `x` was computed."""
        origins = self.find_origins(path, x, candidates)
        self.answers.append(("origins", path, origins))
        return origins

    def is_read(self, path: str, mask: Array) -> bool:
        """Whether any later layer, or the loss, will read a mask that the layer has made."""
        is_read = self.find_is_read(path, mask)
        self.answers.append(("is_read", path, is_read))
        return is_read

    def exact(self, path: str, x: Array) -> Array:
        """`x`, with any values of the model's input as they were before the cast to its dtype."""
        exact = self.find_exact(path, x)
        self.answers.append(("exact", path, None if exact is x else exact))
        return exact

    def find_origins(self, path: str, x: Array, candidates: Sequence[Array]) -> Sequence[int]:
        return range(len(candidates))

    def find_is_read(self, path: str, mask: Array) -> bool:
        return True

    def find_exact(self, path: str, x: Array) -> Array:
        return x
