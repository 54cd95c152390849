"""The forward pass of a model's layers, as a pure function of their variables and a batch."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

from nnx.arrays import Array, Arrays, Namespace, Shape
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Pass, Scope
from nnx.layers.containers import chain
from nnx.runtime.analysis.provenance import Answers, TracedProvenance
from nnx.runtime.analysis.recording import Recorder


class Output(NamedTuple):
    y: Array
    mask: Array | None
    """(rows, time), False at padding, if `y` is a padded sequence (rows, time, ...)."""
    backward: Backward
    shared: Pass
    """The pass, with its `grads`, `new_state`, `new_carry` and `max_steps`."""


@dataclass(frozen=True, eq=False)
class Forward:
    """Layers that compute in `dtype`, on a backend whose widest floating-point dtype is `wide`."""

    layers: tuple[Layer, ...]
    dtype: str
    wide: str
    losses: tuple[str, ...] = ()
    """The names of the losses that the layers add in training."""

    def __call__(
        self, xp: Namespace, params: Arrays, state: Arrays, x: Array, **options: Any
    ) -> Output:
        """Variables are keyed by path, `x` has any numeric dtype, and `options` are of `Pass`."""
        dtype, wide = getattr(xp, self.dtype), getattr(xp, self.wide)
        rounded = x if x.dtype == dtype else xp.astype(x, dtype)
        shared = Pass(xp, dtype, x.device, params, state, wide=wide, **options)
        trace = functools.partial(
            _answers,
            self,
            tuple(x.shape[1:]),
            streaming=shared.carry is not None,
            training=shared.training,
            frozen=shared.frozen,
            max_steps=shared.max_steps,
        )
        shared.provenance = TracedProvenance(xp, x, rounded, self.wide, trace)
        scope = Scope(shared)
        y, backward = chain(scope, self.layers, rounded)
        return Output(y, scope.mask(y) if y.ndim > 2 else None, backward, shared)


@functools.lru_cache(maxsize=64)
def _answers(forward: Forward, row_shape: Shape, streaming: bool, **options: Any) -> Answers:
    """`options` are those fields of `Pass` that can change which code the layers run."""
    recorder = Recorder(forward.layers, forward.dtype, forward.wide)
    return Answers(recorder.trace((2, *row_shape), carry={} if streaming else None, **options))


class _Reached(Exception):
    """Ends a pass early, since the later layers need not run."""


def input_of(
    forward: Forward, xp: Namespace, params: Arrays, state: Arrays, x: Array, path: str
) -> tuple[Array, Array | None]:
    """What the layer at `path` is given in evaluation, and the mask (rows, time) of that, or None.

    For a path in `Structure.scalings`, the values have the precision of `x`, and perhaps its dtype.
    """

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        scalings = scope.shared.declared.scalings
        if path in scalings:
            raise _Reached(*scalings[path])
        if scope.path == path:
            raise _Reached(scope.exact(x), scope.mask(x))
        return backward

    try:
        forward(xp, params, state, x, observe=observe)
    except _Reached as reached:
        values, mask = reached.args
        return values, mask if values.ndim > 2 else None
    raise InputError(f"layers.{path}: ran in training but not in evaluation, where it is measured")


def output_of(
    forward: Forward, xp: Namespace, params: Arrays, state: Arrays, x: Array, path: str
) -> Array:
    """What the layer at `path` gives in evaluation."""

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        if scope.path == path:
            raise _Reached(y)
        return backward

    try:
        forward(xp, params, state, x, observe=observe)
    except _Reached as reached:
        return reached.args[0]
    raise InputError(
        f"layers.{path}: runs only in training, or in a layer that takes derivatives; "
        "give the path of the layer around it"
    )
