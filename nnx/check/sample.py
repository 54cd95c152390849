"""A copy of a model with a few rows of its data, and a record of each layer's call on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays
from nnx.data.convert import take_rows, to_host
from nnx.data.reader import Data, Examples
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Pass, Scope, is_within
from nnx.layers.declarations import Declarations, Masked, Provenance
from nnx.model import Model, from_state, state_of
from nnx.runtime.ranks import ALONE
from nnx.training.scaling import chunks, measure
from nnx.training.step import BatchLoss, batch_loss

MOST_VALUES = 1 << 18
"""Fewer rows are taken when a layer would give more values than this."""


def key_for(step: int) -> np.ndarray:
    return np.array([0, step], np.int32)


def rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(values, dtype=float))))


@dataclass(frozen=True)
class Call:
    """One call of a layer, which can be repeated apart from the rest of the network."""

    path: str
    layer: Layer
    x: np.ndarray
    y: np.ndarray
    before: Pass
    """The variables that the layer was given."""
    mask: np.ndarray | None
    """Of `x`."""
    inner: tuple[str, ...]
    """The paths of the layers that it called, if it is a container."""
    more: tuple[Masked, ...] = ()
    """The arrays that it was given after `x`."""
    root: str = ""
    """As in its scope."""

    def __str__(self) -> str:
        return f"layers.{self.path} ({type(self.layer).__name__})"

    @property
    def takes_ids(self) -> bool:
        lookups = self.before.declared.lookups
        return self.x.dtype.kind != "f" or any(lookup.ids is self.x for lookup in lookups)

    def owns(self, variables: Arrays) -> bool:
        return any(is_within(name, (self.path,)) for name in variables)

    def again(
        self, x: np.ndarray | None = None, more: Sequence[np.ndarray] = (), **changes: Any
    ) -> tuple[Array, Backward, Pass]:
        """Repeat the call, with other inputs (for the last rows) or other fields of the `Pass`."""
        changes |= {"declared": Declarations(), "provenance": Provenance(), "draws": {}}
        changes |= {"losses": (), "loss_gradient": None}
        shared = replace(self.before, grads={}, new_state={}, new_carry={}, **changes)
        scope = Scope(shared, root=self.root)
        x = self.x if x is None else x
        if not more:
            more = [a[-len(x) :] if a.shape[:1] == self.x.shape[:1] else a for a, _ in self.more]
        masks = [self.mask, *(mask for _, mask in self.more)]
        inputs = [
            scope.with_mask(np.copy(a), None if mask is None else mask[-len(x) :])
            for a, mask in zip((x, *more), masks, strict=True)
        ]
        return *scope.run(self.path, self.layer, *inputs), scope.shared


Watch = Callable[[Call, Backward], Backward]


def recorder(calls: list[Call], watch: Watch | None = None) -> Callable[..., Backward]:
    """An observer for a `Pass`. It appends each call to `calls` as it ends, so inner ones first."""

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        before = replace(scope.shared, observe=None, create=None)
        more = tuple(Masked(a, scope.mask(a)) for a in scope.more)
        call, inner = Call(scope.path, layer, x, y, before, scope.mask(x), (), more, scope.root), []

        def note(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
            inner.append(scope.path)
            return backward

        call.again(observe=note)
        calls.append(replace(call, inner=tuple(inner[:-1])))
        return watch(calls[-1], backward) if watch else backward

    return observe


@dataclass(frozen=True)
class Sample:
    """`model` is a built copy. `x` and `y` are NumPy arrays, with any labels encoded."""

    model: Model
    x: np.ndarray
    y: Any

    def copy(self, **settings: Any) -> Model:
        """The model, run eagerly in NumPy, unless `settings` change that or other keywords."""
        state = state_of(self.model)
        where = {
            "backend": settings.pop("backend", "numpy"),
            "compile": settings.pop("compile", False),
        }
        settings = state.settings | {"metrics": None} | settings
        keeps_moments = type(settings["optimizer"]) is type(self.model.optimizer)
        arrays = {
            name: x.astype(settings["dtype"]) if x.dtype == self.model.dtype else x
            for name, x in state.arrays.items()
            if keeps_moments or not name.startswith("optimizer/")
        }
        state.progress["fields"]["y"]["classes"] = None  # `y` holds their numbers
        return from_state(state._replace(settings=settings, arrays=arrays), **where)

    def run(self, model: Model, watch: Watch | None = None) -> tuple[list[Call], Array, Backward]:
        """A training pass of an eager copy: its calls, its output and its backward pass."""
        calls: list[Call] = []
        network, weights = model.network, model.network.variables.arrays()
        y, _, backward, _ = network.need_built().forward(
            model.backend.xp,
            weights.params,
            weights.state,
            self.x.copy(),
            training=True,
            key=key_for(0),
            frozen=model.frozen,
            observe=recorder(calls, watch),
        )
        return calls, y, backward

    def loss(self, model: Model, **options: Any) -> BatchLoss:
        """The rows' loss in an eager copy. `options` are fields of `Pass`."""
        assert model.loss is not None
        network, batch = model.network, {"x": self.x, "y": self.y}
        forward, variables = network.need_built().forward, network.variables.arrays()
        return batch_loss(model.backend.xp, forward, model.loss, variables, batch, **options)


def sample_of(model: Model, x: Any, y: Any, rows: int, *needs: str) -> Sample:
    """Up to `rows` different rows, chosen at random, with as many classes among them as can be."""
    for part in needs:
        if getattr(model, part) is None:
            raise InputError(f"this check needs the model's {part}; pass Model(..., {part}=...)")
    copy = model.to(model.backend, comm=None)
    network, backend = copy.network, copy.backend
    labelled = y is not None and copy.loss is not None
    if labelled:
        examples = copy.reader.examples(Data(x, y))
        copy.reader.accept(examples)
    else:
        x, structure = copy.reader.inputs(x)
        examples = Examples({"x": x, "y": np.zeros(x.shape[0])}, structure, copy.reader.schema)
    x, y = examples.fields["x"], examples.fields["y"]
    order = np.random.default_rng(0).permutation(len(y))
    some = np.sort(order[:10_000])
    measure(
        network, copy.loss if labelled else None, lambda: chunks(network, examples, some), ALONE
    )
    if copy.loss and y.size == len(y) and copy.loss.class_count(examples.output_shape):
        firsts = np.unique(y.reshape(-1)[order], return_index=True)[1]
        order = np.concatenate([order[firsts], np.delete(order, firsts)])
    rows = min(rows, max(MOST_VALUES // examples.structure.widest, 8))
    order = order[: 8 * rows]
    x = to_host(backend, take_rows(backend, x, order))
    chosen = np.sort(np.unique(x, axis=0, return_index=True)[1])[:rows]
    chosen = np.resize(chosen, max(len(chosen), 2))  # a batch's statistics need two rows
    return Sample(copy, x[chosen], y[order[chosen]] if labelled else None)
