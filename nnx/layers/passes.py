"""What the layers share during one pass through a network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape
from nnx.compiler import build
from nnx.layers.declarations import Declarations, Provenance

Backward: TypeAlias = Callable[[Array], Any]
"""Maps `dy` to `dx` (None for integer inputs), and adds parameter gradients to the scope.

A layer that was given further arrays returns a tuple, with a gradient or None for each array.
"""

Initializer: TypeAlias = Callable[[np.random.Generator, Shape], np.ndarray]


class Variable(NamedTuple):
    """A variable as a layer asks for it."""

    trainable: bool
    shape: Shape
    dtype: str
    init: Initializer


class AddedLoss(NamedTuple):
    """One call of `scope.add_loss`, by the layer at `path`."""

    name: str
    path: str
    values: Array
    """(rows,)"""
    container: Array | None = None
    """While a backward pass is derived, the output of the outermost layer around this loss that
    has a written one. The loss gets its gradient when that runs."""


class Snapshot(NamedTuple):
    """What a layer's call can both read and change of a `Pass`, as it was before the call.

    A pass replaces these dicts and never changes them, so they need no copy.
    """

    key: Array | None
    draws: dict[str, int]
    new_state: Arrays
    new_carry: Arrays
    losses: tuple[AddedLoss, ...]
    has_padding: bool
    answers: int
    """How many the provenance had given."""


@dataclass
class Pass:
    """What the layers share during one pass through a network. Variables are keyed by path."""

    xp: Namespace
    dtype: Any
    device: Any
    params: Arrays
    state: Arrays
    training: bool = False
    key: Array | None = None
    """Two int32 words, the seed and the step count, from which all random bits are hashed."""
    first_row: Array | int = 0
    """The place of this process's first row in the whole batch, so that random bits agree."""
    sum_over_processes: Callable[[Array], Array] | None = None
    """Set when a batch is shared between processes; batch statistics go through it."""
    create: Callable[[str, Variable], Array] | None = None
    """Makes a missing variable from its path. Set only while a model is being built."""
    observe: Callable[..., Backward] | None = None
    """Sees each call's scope, layer, input, output and backward pass, which it may wrap."""
    carry: Arrays | None = None
    """In a stream, what layers remember of the steps before this pass."""
    max_steps: int | None = None
    """In a stream, the most steps that the layers so far can take, if they have a limit."""
    frozen: tuple[str, ...] = ()
    """The paths of layers that are not being trained, and so act as in evaluation."""
    wide: Any = None
    """The widest floating-point dtype that the backend has. By default, `dtype`."""
    provenance: Provenance = field(default_factory=Provenance)
    declared: Declarations = field(default_factory=Declarations)
    grads: Arrays = field(default_factory=dict)
    new_state: Arrays = field(default_factory=dict)
    new_carry: Arrays = field(default_factory=dict)
    losses: tuple[AddedLoss, ...] = ()
    loss_gradient: Array | None = None
    """(rows,), of the whole loss by each added one. If None, backward passes leave them out."""
    reached_losses: tuple[tuple[str, str], ...] = ()
    """The path and name of each added loss that a backward pass has started from."""
    is_nested: bool = False
    draws: dict[str, int] = field(default_factory=dict)
    """By path, how many calls have taken random numbers from `key`."""
    tag: Callable[[Array, Sequence[Array], Backward], Array] | None = None
    """While a backward pass is derived, ties a layer's output to its inputs and written one."""
    nesting: int = field(default_factory=build.nesting)
    """How many derivatives and loops were being traced when the pass began."""

    def __post_init__(self) -> None:
        if self.wide is None:
            self.wide = self.dtype

    def add_grad(self, path: str, grad: Array) -> None:
        self.grads[path] = self.grads[path] + grad if path in self.grads else grad

    def nested(self) -> "Pass":
        """For layers called inside a derivative or a loop, whose values must stay there."""
        return replace(
            self,
            nesting=build.nesting(),
            is_nested=True,
            observe=None,
            tag=None,
            provenance=Provenance(),
            declared=Declarations(has_padding=self.declared.has_padding),
            grads={},
            carry=None,
        )
