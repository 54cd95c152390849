"""Layers together with their variables on a backend."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape, Spec
from nnx.backend import Backend
from nnx.errors import BackendError, InputError
from nnx.layers.base import Layer
from nnx.runtime import targets
from nnx.runtime.compiled import Cache, Compiled, Function
from nnx.runtime.forward import Forward, Output
from nnx.runtime.structure import Structure, analyse
from nnx.runtime.variables import WEIGHTS, Groups, Variables

CARRY = "carry/"
"""How the names of a step's inputs begin if they hold what a stream's layers remember."""


class Network:
    """Knows the layers' structure for each shape of row, and builds the weights from one."""

    def __init__(
        self,
        layers: tuple[Layer, ...],
        dtype: str,
        scales_targets: bool,
        backend: Backend,
        seed: int,
        compile: bool,
    ) -> None:
        self.layers, self.dtype, self.scales_targets = layers, dtype, scales_targets
        self.backend, self.seed, self.compile = backend, seed, compile
        self.wide = backend.spec(backend.asarray(np.zeros(1))).dtype
        """The widest floating-point dtype that the backend has."""
        if dtype == "float64" != self.wide:
            raise BackendError(f"dtype: {backend.name} has float64 switched off; use float32")
        self.variables = Variables(backend)
        self.built: Structure | None = None
        """The structure that the weights were made for."""
        self._structures = Cache()
        self._all_measured = False

    def need_built(self) -> Structure:
        if self.built is None:
            raise InputError(
                "the model has no weights until it knows its input; "
                "pass Model(input_shape=...), or call build, fit or predict first"
            )
        return self.built

    def structure(self, row_shape: Shape, reference: Structure | None = None) -> Structure:
        """How the layers take rows of this shape. This builds nothing.

        The rows must suit the weights or, before there are any, those that `reference` would make.
        """
        first = self.built or reference
        if first is not None and first.row_shape == row_shape:
            return first
        structure = self._structures.get(row_shape) if self.built else None
        if structure is None:
            variables = None if first is None else first.variables
            structure = analyse(
                self.layers, self.dtype, self.wide, row_shape, self.backend, variables
            )
            if self.built:
                self._structures.keep(row_shape, structure)
        return structure

    def weight_specs(self, structure: Structure) -> Groups:
        """The shape and dtype of each weight that `build` makes."""
        specs = Groups({}, {})
        for path, variable in structure.variables.items():
            group = specs.params if variable.trainable else specs.state
            group[path] = Spec(variable.shape, variable.dtype)
        if self.scales_targets:
            unmeasured = targets.identity(structure.outputs, self.dtype)
            specs.state.update({path: Spec(x.shape, self.dtype) for path, x in unmeasured.items()})
        return specs

    def build(self, structure: Structure) -> None:
        """Make the weights, unless they exist. They depend only on `structure` and the seed."""
        if self.built is not None:
            return
        if structure.faults:
            raise InputError(structure.faults[0])
        weights, rng = Groups({}, {}), np.random.default_rng(self.seed)
        for path, variable in structure.variables.items():
            values = np.asarray(variable.init(rng, variable.shape))
            if values.shape != variable.shape:
                raise InputError(
                    f"layers.{path}: expected first values of shape {variable.shape}, "
                    f"got {values.shape}; have the initialiser return the shape that it is given"
                )
            group = weights.params if variable.trainable else weights.state
            group[path] = values.astype(variable.dtype, copy=False)
        if self.scales_targets:
            weights.state.update(targets.identity(structure.outputs, self.dtype))
        self.adopt(structure, weights)

    def adopt(self, structure: Structure, weights: Groups) -> None:
        """Take the first weights, which fit `structure`."""
        with self.variables.lock:
            if self.built is None:  # or another thread was quicker
                self.variables.write(weights)
                self.built = structure

    def get_weights(self) -> dict[str, np.ndarray]:
        """Host copies of `weights`, all from between the same two steps."""
        self.need_built()
        with self.variables.reading() as arrays:
            weights = arrays.params | arrays.state
            return {path: self.backend.to_numpy(x) for path, x in weights.items()}

    def weights(self) -> Arrays:
        """The parameters and the layers' state, by path. These are not copies."""
        self.need_built()
        arrays = self.variables.arrays()
        return arrays.params | arrays.state

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        """Take new values for some weights, by path."""
        current, backend = self.variables.arrays(), self.backend
        new, replaced = Groups({}, {}), Groups({}, {})
        for path, value in values.items():
            group = "params" if path in current.params else "state"
            dtype = backend.spec(getattr(current, group)[path]).dtype
            getattr(new, group)[path] = value.astype(dtype, copy=False)
        if self.scales_targets and values.keys() & {targets.MEAN, targets.SCALE}:
            mean, scale = (
                values[path] if path in values else backend.to_numpy(current.state[path])
                for path in (targets.MEAN, targets.SCALE)
            )
            dtype = targets.dtype_for(mean, scale, self.dtype, self.wide)
            scaling = {targets.MEAN: mean.astype(dtype), targets.SCALE: scale.astype(dtype)}
            new.state.update(scaling)
            if dtype != backend.spec(current.state[targets.MEAN]).dtype:
                replaced.state.update(scaling)
        self.variables.write(new, remove=replaced)
        if any(path.endswith(".measured") for path in values):
            self._all_measured = False
            self.unmeasured(self.need_built())  # now, so that no step waits for the device to say

    def scalings(self, structure: Structure) -> list[str]:
        """The paths of the scalings of inputs and targets, in the order of measuring them."""
        return [*structure.scalings, targets.PATH] if self.scales_targets else [*structure.scalings]

    def unmeasured(self, structure: Structure) -> list[str]:
        """The paths of the scalings that still wait for training rows, in order."""
        paths = self.scalings(structure)
        if not paths or self.built is None:
            return paths
        if self._all_measured:
            return []
        state = self.variables.arrays().state
        paths = [path for path in paths if not self.backend.to_numpy(state[f"{path}.measured"])[0]]
        self._all_measured = not paths
        return paths

    def most_rows(self, structure: Structure, passes: int = 1) -> int:
        """How many rows to evaluate at a time, if each takes `passes` through the layers."""
        in_cache = self.backend.chunk_values // max(passes * structure.widest, 512)
        most_values = self.backend.chunk_bytes // 64
        if in_cache * passes * structure.largest <= most_values:  # too little to be worth planning
            return max(in_cache, 1)
        in_memory = self.backend.chunk_bytes // (passes * structure.row_bytes)
        return max(min(in_cache, in_memory), 1)

    def compiled(self, function: Function, groups: tuple[str, ...] = WEIGHTS) -> Compiled:
        return Compiled(
            function, self.variables, groups, self.compile, lambda: self.need_built().impure_layer()
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the weights, and nothing else of the variables."""
        with self.variables.reading() as arrays:
            weights = {name: self.backend.to_numpy(x) for name, x in arrays.flat(WEIGHTS).items()}
        settings = self.layers, self.dtype, self.scales_targets, self.backend, self.seed
        return _rebuilt, ((*settings, self.compile), self.need_built().row_shape, weights)


def _rebuilt(settings: tuple[Any, ...], row_shape: Shape, weights: Arrays) -> Network:
    network = Network(*settings)
    network.adopt(network.structure(row_shape), Groups.from_flat(weights))
    return network


def predict(xp: Namespace, forward: Forward, variables: Groups, x: Array, **options: Any) -> Output:
    """The forward pass, with its output in the targets' own units."""
    output = forward(xp, variables.params, variables.state, x, **options)
    return output._replace(
        y=targets.unscale(xp, variables.state, output.y),
        backward=lambda dy: output.backward(
            targets.unscale_backward(xp, variables.state, dy, output.y)
        ),
    )


def carry_inputs(carry: Arrays) -> Arrays:
    """What a stream's layers remember, by path, as inputs of a step."""
    return {CARRY + path: value for path, value in carry.items()}


def take_carry(inputs: Arrays) -> Arrays:
    """Remove from a step's inputs those that `carry_inputs` named, and return them by path."""
    names = [name for name in inputs if name.startswith(CARRY)]
    return {name.removeprefix(CARRY): inputs.pop(name) for name in names}
