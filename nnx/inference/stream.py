"""Feeding a network long sequences piece by piece, with its state carried between the pieces."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.data.feed import upload
from nnx.data.reader import Data, Reader
from nnx.errors import InputError
from nnx.runtime.compiled import Cache, Compiled, Results, specs_of
from nnx.runtime.network import Network, carry_inputs, predict, take_carry
from nnx.runtime.variables import Groups
from nnx.validate import check_count


class Streaming:
    """What all the streams of one network share."""

    def __init__(self, network: Network) -> None:
        self.network, self._carries = network, Cache()
        self.outputs = network.compiled(self._outputs)

    def _outputs(
        self, xp: Namespace, variables: Groups, inputs: Arrays, context: int | None
    ) -> Results:
        carry, forward = take_carry(inputs), self.network.need_built().forward
        output = predict(xp, forward, variables, inputs["x"], carry=carry, max_steps=context)
        return Groups(), (output.y, *(output.shared.new_carry[path] for path in carry))

    def carry_specs(self, x: Array, context: int | None) -> tuple[dict[str, Spec], int | None]:
        """What the layers carry for one step `x`, and how many steps they can take."""
        network, backend = self.network, self.network.backend
        key, structure = (backend.spec(x), context), network.need_built()
        if known := self._carries.get(key):
            return known
        with backend.active(), np.errstate(all="ignore"):
            weights = network.variables.arrays()
            trial = predict(backend.xp, structure.forward, weights, x, carry={}, max_steps=context)
        structure.check_streams()
        specs = specs_of(backend.xp, trial.shared.new_carry)
        return self._carries.keep(key, (specs, trial.shared.max_steps))


class Sequences:
    """Some sequences of which `steps` steps have been read, and the layers' memory of them."""

    def __init__(self, streaming: Streaming, context: int | None) -> None:
        self.streaming, self.context = streaming, context
        self.steps = 0
        self.carry: Arrays = {}
        self._rows = 0
        self._limit: int | None = None

    def check_and_upload(self, x: Array) -> Array:
        """Checked `x` on the device, if it can follow what has been read."""
        backend = self.streaming.network.backend
        if x.ndim < 2 or (self.steps and x.shape[0] != self._rows):
            raise InputError(
                f"stream: expected ({self._rows or 'rows'}, time, ...), got {tuple(x.shape)}; "
                "keep each sequence in its row, or call reset() to start on others"
            )
        x = upload(backend, x)
        if not self.steps:
            specs, self._limit = self.streaming.carry_specs(x[:, :1, ...], self.context)
            self.carry = {path: backend.asarray(np.zeros(*spec)) for path, spec in specs.items()}
            self._rows = x.shape[0]
        if self._limit is not None and self.steps + x.shape[1] > self._limit:
            raise InputError(
                f"stream: has room for {self._limit} steps, and got {x.shape[1]} after "
                f"{self.steps}; call reset(), and feed it the latest steps again"
            )
        return x

    def read(self, x: Array) -> Array:
        """The outputs for the next steps, on the device."""
        return self.advance(self.streaming.outputs, {"x": self.check_and_upload(x)}, x.shape[1])

    def advance(self, function: Compiled, inputs: Arrays, steps: int, *static: Hashable) -> Array:
        """Call a function of the carry and the context, which gives a result and the new carry."""
        result, *carried = function(inputs | carry_inputs(self.carry), self.context, *static)
        self.set_carry(dict(zip(self.carry, carried, strict=True)), steps)
        return result

    def set_carry(self, carry: Arrays, steps: int) -> None:
        backend = self.streaming.network.backend
        self.carry = {path: backend.asarray(value) for path, value in carry.items()}
        self.steps += steps


class NetworkStream:
    """Checks the pieces of some sequences, and feeds them to a network or to `train`."""

    def __init__(
        self,
        streaming: Streaming,
        reader: Reader,
        train: Callable[[Data, Sequences], float],
        context: int | None,
    ) -> None:
        self._streaming, self._reader, self._train, self.context = streaming, reader, train, context
        if context is not None:
            check_count(self, "context")
        self.reset()

    @property
    def steps(self) -> int:
        """How many steps have been read."""
        return self._sequences.steps

    def reset(self) -> None:
        """Forget the past, and start on new sequences."""
        self._sequences = Sequences(self._streaming, self.context)

    def __call__(self, x: Any) -> Array:
        """The outputs for these steps, as the model would give them on the whole sequences."""
        backend, (x, _) = self._streaming.network.backend, self._reader.inputs(x)
        y = self._sequences.read(x)
        return y if backend.owns(x) else backend.to_numpy(y)

    def train_step(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """`Model.train_step` on these steps. Gradients do not reach back into earlier calls."""
        return self._train(Data(x, y, sample_weight), self._sequences)
