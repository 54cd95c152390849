"""Feeding a model long sequences piece by piece, with its state carried between the pieces."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape, Spec, Step
from nnx.backend import Run
from nnx.data import take_rows
from nnx.errors import DivergenceError, InputError
from nnx.layers.base import Backward, Layer, Pass, Scope
from nnx.network import Forward, Network, prefixed, section
from nnx.step import output_step
from nnx.validate import check_count, is_built_in

if TYPE_CHECKING:
    from nnx.model import Model

TRIAL_STEPS = 16
"""The least length, where the layers allow it, of the sequences that test a custom layer."""


class Stream:
    """Each call takes the next steps (rows, time, ...) of the same sequences. See `Model.stream`.

    The stream holds the recurrent states, keys and values, and positions; the model holds only
    weights. So a model can serve many streams, and calling it directly disturbs none of them.
    """

    def __init__(self, model: "Model", context: int | None = None) -> None:
        self.model, self.context = model, context
        if context is not None:
            check_count(self, "context")
        self.reset()

    def reset(self) -> None:
        """Forget the past, and start on new sequences."""
        self.steps = 0
        """How many steps have been read."""
        self._carry: Arrays = {}
        self._rows = 0
        self._limit: int | None = None

    def __call__(self, x: Any) -> Array:
        """The outputs for these steps, as the model would give them on the whole sequences."""
        backend, x = self.model.backend, self.model._read(x)
        inputs = {"x": self.admit(x)}
        (y,) = self.bind("outputs", output_step, self.model.network.specs(inputs))(inputs["x"])
        self.steps += x.shape[1]
        return y if backend.owns(x) else backend.to_numpy(y)

    def train_step(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """`Model.train_step` on these steps. Gradients do not reach back into earlier calls."""
        with self.model.learner.team.together():
            examples = self.model._read_step((x, y, sample_weight))
            self.admit(examples.x)
            before = self._carry
            try:
                loss = self.model.learner.step(examples, self.bind)
            except DivergenceError:
                self._carry = before
                raise
        self.steps += examples.x.shape[1]
        return loss

    def admit(self, x: Array) -> Array:
        """`x` on the device, if it can follow what has been read."""
        network, backend = self.model.network, self.model.backend
        if x.ndim < 2 or (self.steps and x.shape[0] != self._rows):
            raise InputError(
                f"stream: expected ({self._rows or 'rows'}, time, ...), got {tuple(x.shape)}; "
                "keep each sequence in its row, or call reset() to start on others"
            )
        x = backend.asarray(take_rows(backend, x, slice(None)))
        if not self.steps:
            first = x[:, :1, ...]
            key = backend.spec(first), self.context
            specs, self._limit = network.carries.make(key, lambda: self._try(first))
            self._carry = {path: backend.asarray(np.zeros(*spec)) for path, spec in specs.items()}
            self._rows = x.shape[0]
        if self._limit is not None and self.steps + x.shape[1] > self._limit:
            raise InputError(
                f"stream: has room for {self._limit} steps, and got {x.shape[1]} after "
                f"{self.steps}; call reset(), and feed it the latest steps again"
            )
        return x

    def _try(self, x: Array) -> tuple[dict[str, Spec], int | None]:
        """One trial step shows what the layers will carry, and how many steps they can take."""
        network, weights = self.model.network, self.model.network.weights()
        with network.backend.active(), np.errstate(all="ignore"):
            *_, trial = network.forward(
                network.backend.xp, weights, x, carry={}, max_steps=self.context
            )
            _check_custom_layers(network, tuple(x.shape[2:]), self.context, trial.max_steps)
        return network.specs(trial.new_carry), trial.max_steps

    def bind(
        self,
        key: Hashable,
        make_step: Callable[[Forward], Step],
        inputs: Mapping[str, Spec],
        state: Callable[[], Arrays] | None = None,
    ) -> Run:
        """Like `Network.run_forward`, but what is carried also goes in, and comes back out."""
        network, paths = self.model.network, list(self._carry)
        step = _carrying(make_step, network.forward, self.context)
        specs = {**inputs, **network.specs(prefixed("carry", self._carry))}
        run = network.run((key, "stream", self.context), lambda: step, specs, state)

        def advance(*given: Array, repeat: int = 1) -> tuple[Array, ...]:
            result, *carried = run(*given, *self._carry.values(), repeat=repeat)
            self._carry = dict(zip(paths, map(network.backend.asarray, carried), strict=True))
            return (result,)

        return advance


def _check_custom_layers(
    network: Network, step_shape: Shape, context: int | None, limit: int | None
) -> None:
    """Refuse a layer that looks at other steps but carries nothing, as it would see pieces alone.

    Random sequences go through whole and in two pieces, with noise on the weights, since a weight
    that is still zero would hide the fault.
    """
    assert network.input_shape is not None
    probe, backend, rng = (
        network.probe(network.input_shape),
        network.backend,
        np.random.default_rng(0),
    )
    length = max(network.input_shape[0], TRIAL_STEPS)
    length = min(length, limit or length)
    if length < 2 or all(is_built_in(layer) for _, layer, _ in probe.layers):
        return
    weights = network.weights()
    for name, param in section(weights, "params").items():
        noise = rng.normal(0, 0.1 / param.shape[0] ** 0.5 if param.ndim else 0.1, param.shape)
        weights[f"params/{name}"] = param + backend.asarray(noise.astype(network.forward.dtype))
    x = rng.integers(0, probe.ids or 2, (2, length, *step_shape), np.int32)

    def run(piece: np.ndarray, **options: Any) -> tuple[list[tuple[str, np.ndarray]], Arrays]:
        seen = []

        def observe(scope: Scope, layer: Layer, x: Array, y: Array, back: Backward) -> Backward:
            if not is_built_in(layer):
                seen.append((f"layers.{scope.path} ({type(layer).__name__})", backend.to_numpy(y)))
            return back

        x = backend.asarray(piece)
        shared = network.forward(backend.xp, weights, x, observe=observe, **options)[2]
        return seen, shared.new_carry

    whole, (early, carry) = run(x)[0], run(x[:, :-1], carry={}, max_steps=context)
    late = run(x[:, -1:], carry=carry, max_steps=context)[0]
    for (where, y), (_, before), (_, last) in zip(whole, early, late, strict=True):
        if y.shape != last.shape:  # it still has a time axis
            if y.ndim < 2 or y.shape != (2, length, *last.shape[2:]):
                continue
            last = np.concatenate([before, last], axis=1)
        if not np.allclose(y, last, 0, 1e-3 * np.abs(y).max(), equal_nan=True):
            raise InputError(
                f"{where}: looks at other steps, and streams and generate would show it only a "
                "piece at a time; keep its past with scope.carried and scope.carry, or call the "
                "model on whole sequences"
            )


@dataclass(frozen=True)
class _Continuing(Forward):
    """A forward pass that starts from `carry`, and leaves its new values there."""

    context: int | None = None
    carry: Arrays = field(default_factory=dict)

    def unscaled(
        self, xp: Namespace, variables: Arrays, x: Array, **options: Any
    ) -> tuple[Array, Backward, Pass]:
        options |= {"carry": dict(self.carry), "max_steps": self.context}
        y, backward, shared = super().unscaled(xp, variables, x, **options)
        self.carry.update(shared.new_carry)
        return y, backward, shared


def _carrying(make_step: Callable[[Forward], Step], forward: Forward, context: int | None) -> Step:
    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        carry = section(inputs, "carry")
        batch = {name: x for name, x in inputs.items() if not name.startswith("carry/")}
        continuing = _Continuing(**vars(forward), context=context, carry=carry)
        changed, outputs = make_step(continuing)(xp, state, batch)
        return changed, (*outputs, *carry.values())

    return step
