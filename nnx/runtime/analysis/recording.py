"""Runs layers on a few rows, as a rule by tracing, and records what each of them did."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from nnx.arrays import Array, Namespace, Shape
from nnx.backend import Backend
from nnx.compiler import namespace as tracing
from nnx.compiler.graph import Node, node, walk, without_reshape
from nnx.compiler.traced import Traced, as_node
from nnx.errors import CheckpointError, InputError
from nnx.layers.base import Backward, Layer, Pass, Scope, Variable
from nnx.layers.containers import chain
from nnx.layers.declarations import Provenance

Fact = TypeVar("Fact")

Question = tuple[str, str, int]
"""A method of `Provenance`, the path of the layer that calls it, and the count of such calls."""


def with_reshaped(facts: Mapping[Node, Fact]) -> dict[Node, Fact]:
    """`facts`, also for the nodes that these are reshapes of: a further reshape skips to those."""
    return {without_reshape(x): fact for x, fact in facts.items()} | dict(facts)


class Questions:
    """Names the calls of a `Provenance`, in the same way in every pass through the same layers."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, str], int] = {}

    def next(self, method: str, path: str) -> Question:
        count = self._counts[method, path] = self._counts.get((method, path), 0) + 1
        return method, path, count


class GraphProvenance(Provenance):
    """Answers from the graph that is being traced, and keeps the answers for later passes."""

    def __init__(self) -> None:
        super().__init__()
        self.questions = Questions()
        self.origins_of: dict[Question, list[int]] = {}
        self.wanted_exact: dict[Question, Node] = {}
        self.masks: dict[Question, Node] = {}

    def find_origins(self, path: str, x: Array, candidates: Sequence[Array]) -> Sequence[int]:
        places = with_reshaped({as_node(value): place for place, value in enumerate(candidates)})
        origins = sorted({places[n] for n in walk([as_node(x)], stop=places) if n in places})
        self.origins_of[self.questions.next("origins", path)] = origins
        return origins

    def find_is_read(self, path: str, mask: Array) -> bool:
        self.masks[self.questions.next("is_read", path)] = as_node(mask)
        return True

    def find_exact(self, path: str, x: Array) -> Array:
        self.wanted_exact[self.questions.next("exact", path)] = as_node(x)
        return x


class LayerCall(NamedTuple):
    path: str
    layer: Layer
    x: Array
    y: Array
    mask: Array | None
    """Of `y`."""
    more: tuple[Array, ...] = ()

    def __str__(self) -> str:
        return f"layers.{self.path} ({type(self.layer).__name__})"


@dataclass
class Recording:
    """One pass. If a layer raised `error`, this holds what happened up to then."""

    x: Array
    shared: Pass
    variables: dict[str, Variable] = field(default_factory=dict)
    """Those that the layers created, in order."""
    calls: list[LayerCall] = field(default_factory=list)
    """In the order in which they ended, so inner layers come before their containers."""
    y: Array = None
    mask: Array | None = None
    backward: Backward = lambda dy: None
    error: Exception | None = None

    @property
    def losses(self) -> list[Node]:
        """Those that the layers added, in a traced pass."""
        return [as_node(loss.values) for loss in self.shared.losses]

    def name(self, path: str) -> str:
        """The layer at `path`, as errors name it."""
        return next((str(call) for call in self.calls if call.path == path), f"layers.{path}")

    def maker(self, x: Node) -> LayerCall:
        """The innermost layer that computed `x`, or else the last layer."""
        return next((c for c in self.calls if x in walk([as_node(c.y)])), self.calls[-1])


def placeholder(name: str, shape: Shape, dtype: str) -> Traced:
    return Traced(node("input", (), tuple(shape), dtype, name))


@dataclass(frozen=True)
class Recorder:
    """Records passes through layers. With `built`, they may use only those variables."""

    layers: tuple[Layer, ...]
    dtype: str
    wide: str
    built: Mapping[str, Variable] | None = None

    def trace(self, shape: Shape, **options: Any) -> Recording:
        """A pass over an input of `shape` that computes nothing. `options` are fields of `Pass`."""

        def make(path: str, variable: Variable) -> Array:
            return placeholder(f"variable {path}", variable.shape, variable.dtype)

        if options.get("training"):
            options["key"] = placeholder("key", (2,), "int32")
        x = placeholder("x", shape, self.dtype)
        return self._record(tracing, x, make, provenance=GraphProvenance(), **options)

    def run(self, backend: Backend, x: np.ndarray, **options: Any) -> Recording:
        """An eager pass, for layers that cannot be traced. Each has the same throwaway weights."""
        rng = np.random.default_rng(0)

        def make(path: str, variable: Variable) -> Array:
            try:
                values = np.asarray(variable.init(rng, variable.shape))
            except CheckpointError:  # a loaded model need not have been given its initialisers
                values = rng.random(variable.shape)
            if values.shape != variable.shape:
                raise InputError(
                    f"expected first values of shape {variable.shape} for {path!r}, "
                    f"got {values.shape}"
                )
            if variable.trainable:  # a weight that starts at zero would hide what it multiplies
                inputs = math.prod(values.shape[:-1]) or 1
                values = values + rng.normal(0, 0.1 / math.sqrt(inputs), values.shape)
            return backend.asarray(values.astype(variable.dtype))

        with backend.active(), np.errstate(all="ignore"):
            if options.get("training"):
                options["key"] = backend.asarray(np.zeros(2, np.int32))
            recording = self._record(
                backend.xp, backend.asarray(x.astype(self.dtype)), make, **options
            )
        if recording.error is not None:
            raise recording.error
        return recording

    def _record(
        self, xp: Namespace, x: Array, make: Callable[[str, Variable], Array], **options: Any
    ) -> Recording:
        dtype, wide = getattr(xp, self.dtype), getattr(xp, self.wide)
        shared = Pass(xp, dtype, x.device, {}, {}, wide=wide, **options)
        recording = Recording(x, shared)

        def create(path: str, variable: Variable) -> Array:
            if path in recording.variables:
                raise InputError(f"{path!r} is both a param and a state; give them different names")
            recording.variables[path] = variable
            return make(path, variable)

        def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
            recording.calls.append(LayerCall(scope.path, layer, x, y, scope.mask(y), scope.more))
            return backward

        shared.observe = observe
        shared.create = create if self.built is None else None
        for path, variable in (self.built or {}).items():
            (shared.params if variable.trainable else shared.state)[path] = create(path, variable)
        scope = Scope(shared)
        try:
            recording.y, recording.backward = chain(scope, self.layers, x)
            recording.mask = scope.mask(recording.y)
        except Exception as error:  # the caller decides what a failure means
            recording.error = error
        return recording
