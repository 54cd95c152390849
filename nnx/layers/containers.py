"""Layers made of other layers."""

import functools
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nnx.arrays import Array
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Scope, floating, joined
from nnx.layers.sequences import blank
from nnx.validate import check_choice, refuse


def as_layer(item: Any) -> Layer:
    """`item` if it is a layer. A list of layers stands for their `Sequential`.

    A model, which this package cannot name, makes its own layer.
    """
    if isinstance(item, Layer):
        return item
    if isinstance(item, list | tuple):
        return Sequential(item)
    if hasattr(item, "as_layer") and not isinstance(item, type):
        return item.as_layer()
    if isinstance(item, type) and issubclass(item, Layer):
        raise InputError(f"layers: got the class {item.__name__}; call it, as {item.__name__}()")
    raise InputError(f"layers: expected an nnx.Layer or a list of them, got {item!r}")


def as_layers(items: Any) -> tuple[Layer, ...]:
    several = isinstance(items, Iterable) and not isinstance(items, str | set | dict)
    return tuple(map(as_layer, items if several else [items]))


def chain(
    scope: Scope, layers: Sequence[Layer] | Mapping[str, Layer], x: Array
) -> tuple[Array, Backward]:
    """Run layers one after another. The chain rule is their backward passes in reverse.

    A layer's scope is named by its place in a list, or by its key in a dict.
    """
    backwards = []
    for name, layer in layers.items() if isinstance(layers, Mapping) else enumerate(layers):
        x, layer_backward = scope.run(name, layer, x)
        backwards.append(layer_backward)

    def backward(dy: Array) -> Array | None:
        for layer_backward in reversed(backwards):
            dy = layer_backward(dy)
            if dy is None:  # integers went in, so nothing before this layer has a gradient
                break
        return dy

    return x, backward


@dataclass(frozen=True)
class Sequential(Layer):
    """Feeds each layer's output to the next. A nested list is a nested `Sequential`."""

    layers: Sequence[Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_layers(self.layers))

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        return chain(scope, self.layers, x)


@dataclass(frozen=True)
class Residual(Layer):
    """`x + layers(x)`. Where the layers change the shape, use `Parallel` with a projection."""

    layers: Sequence[Any]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_layers(self.layers))

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        x = floating(scope, x)
        y, branch_backward = chain(scope, self.layers, x)
        if y.shape != x.shape:
            raise InputError(
                f"the layers turn {tuple(x.shape)} into {tuple(y.shape)}, which cannot be added; "
                "keep the shape, or project the input too with Parallel([layers, projection])"
            )
        return _with_joint_mask(scope, [x, y], x + y, lambda dy: _total([dy, branch_backward(dy)]))


@dataclass(frozen=True)
class Parallel(Layer):
    """Gives the same input to each branch, and joins their outputs.

    A branch is a layer or a list of layers; an empty list passes the input on. `join` is `"add"`,
    `"multiply"` (a gate) or `"concat"` (along the last axis). A step of the result is padding if
    it is in any branch.
    """

    branches: Sequence[Any]
    join: str = "add"

    def __post_init__(self) -> None:
        object.__setattr__(self, "branches", as_layers(self.branches))
        check_choice(self, "join", "add", "multiply", "concat")
        if len(self.branches) < 2:
            raise InputError("Parallel: needs two or more branches; [] passes the input on")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        runs = [scope.run(index, branch, x) for index, branch in enumerate(self.branches)]
        ys = [floating(scope, y) for y, _ in runs]
        shapes = [tuple(y.shape) for y in ys]
        if len({shape[:-1] if self.join == "concat" else shape for shape in shapes}) > 1:
            raise InputError(
                f"cannot {self.join} outputs of shapes {shapes}; make the branches' shapes agree"
            )

        def backward(dy: Array) -> Array | None:
            dys = self._split(ys, dy)
            return _total([back(part) for (_, back), part in zip(runs, dys, strict=True)])

        if self.join == "concat":
            y = scope.xp.concat(ys, axis=-1)
            if y.ndim == 2:  # any steps are on the axis that grew, so the result is no sequence
                return y, backward
        else:
            y = _total(ys) if self.join == "add" else _product(ys)
        return _with_joint_mask(scope, ys, y, backward)

    def _split(self, ys: list[Array], dy: Array) -> list[Array]:
        """The gradient of each branch's output."""
        if self.join == "add":
            return [dy] * len(ys)
        if self.join == "multiply":
            return [_product([dy, *ys[:i], *ys[i + 1 :]]) for i in range(len(ys))]
        edges = itertools.accumulate((y.shape[-1] for y in ys), initial=0)
        return [dy[..., start:stop] for start, stop in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Shared(Layer):
    """A layer whose variables are stored under `name`, so that every use has the same weights.

    `block = Shared("block", Dense(8))`, used twice, has one `"block.weight"`. Without `Shared`,
    each place where a layer appears has weights of its own.
    """

    name: str
    layer: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isidentifier():
            raise refuse(self, "name", "a word such as 'encoder'")
        object.__setattr__(self, "layer", as_layer(self.layer))

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        shared = scope.shared
        # The uses share weights, but not dropout masks.
        own_key = None if shared.key is None else scope.random_key()
        key, draws = shared.key, shared.draws
        shared.key, shared.draws = own_key, {}
        result = scope.run(f"/{self.name}", self.layer, x)
        shared.key, shared.draws = key, draws
        return result


def _with_joint_mask(
    scope: Scope, parts: list[Array], y: Array, backward: Backward
) -> tuple[Array, Backward]:
    """`y`, which joins `parts`, with padding wherever any of them has it."""
    masks = [scope.mask(part) for part in parts]
    mask = joined(masks)
    if all(own is mask for own in masks):
        return scope.with_mask(y, mask), backward
    # Some part may hold anything at the steps that only the others know to be padding.
    return scope.with_mask(blank(scope, y, mask), mask), lambda dy: backward(blank(scope, dy, mask))


def _total(terms: Sequence[Array | None]) -> Array | None:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _product(factors: Sequence[Array]) -> Array:
    return functools.reduce(operator.mul, factors)
