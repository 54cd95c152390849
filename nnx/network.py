"""Layers together with their variables on a backend, and the programs that run on them."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import ANY_ROWS, Array, Arrays, Namespace, Shape, Spec, Step, dtype_name
from nnx.backend import Backend, EagerProgram, Program, Run
from nnx.compiler.tracer import trace
from nnx.errors import InputError, TraceError
from nnx.layers.base import Backward, Layer, Pass, Scope, Variable
from nnx.layers.standardize import Standardize, scaling
from nnx.runtime import forward as runtime
from nnx.runtime.structure import analyse
from nnx.validate import is_built_in

TARGETS = "targets"
"""The path of the variables that scale regression targets."""

MOST_CACHED = 64

_dtype_name = functools.lru_cache(maxsize=None, typed=True)(dtype_name)


def section(variables: Arrays, role: str) -> Arrays:
    """The variables named `"role/path"`, by path."""
    start = len(role) + 1
    return {name[start:]: value for name, value in variables.items() if name[:start] == f"{role}/"}


def prefixed(role: str, arrays: Arrays) -> Arrays:
    return {f"{role}/{path}": value for path, value in arrays.items()}


@dataclass(frozen=True)
class Forward:
    """The layers as a pure function of `variables`, named `"params/0.weight"`, `"state/..."`."""

    layers: tuple[Layer, ...]
    dtype: str
    scales_targets: bool = False
    takes_ids: bool = False

    def __call__(
        self, xp: Namespace, variables: Arrays, x: Array, **options: Any
    ) -> tuple[Array, Backward, Pass]:
        """The output in the user's units, its backward pass, and the `Pass` made from `options`."""
        y, backward, shared = self.unscaled(xp, variables, x, **options)
        if not self.scales_targets:
            return y, backward, shared
        mean, scale = self.target_scaling(shared, y)
        return y * scale + mean, lambda dy: backward(dy * scale), shared

    def unscaled(
        self, xp: Namespace, variables: Arrays, x: Array, **options: Any
    ) -> tuple[Array, Backward, Pass]:
        """The same for the last layer's own output, which is what the loss sees."""
        dtype = getattr(xp, self.dtype)
        params, state = section(variables, "params"), section(variables, "state")
        wanted = xp.int32 if self.takes_ids else dtype
        x = x if x.dtype == wanted else xp.astype(x, wanted)
        layers = runtime.Forward(self.layers, self.dtype, self.dtype)
        y, mask, backward, shared = layers(xp, params, state, x, **options)
        vars(shared)["output_mask"] = mask
        return y, backward, shared

    def target_scaling(self, shared: Pass, y: Array) -> tuple[Array, Array]:
        return scaling(Scope(shared, TARGETS), y.shape[-1:] if y.ndim > 1 else (1,))


class Probe(NamedTuple):
    """What one pass showed about rows of some shape."""

    output_shape: Shape
    """Of one row."""
    ids: int | None
    """If the input is ids, how many there are."""
    id_columns: list[tuple[np.ndarray, int]]
    """Otherwise, the places in a flattened row that layers use as ids, with how many there are."""
    widest: int
    """The most values that any layer gives for one row."""
    has_statistics: bool
    """Whether a layer learns from the batch as a whole, as BatchNorm does."""
    separate_rows: bool
    """Whether rows are known not to affect each other in training, so a batch can be padded."""
    layers: list[tuple[str, Layer, Shape]]
    """The path, layer and output shape of each call, in the order in which they ended."""
    masked: bool = False
    """Whether there is an output for each step of a sequence, and some steps may be padding."""

    @property
    def outputs(self) -> int:
        """The length of the output's last axis."""
        return self.output_shape[-1] if self.output_shape else 1


class Recent(dict):
    """A cache that forgets its oldest entries."""

    def make(self, key: Hashable, function: Callable[[], Any]) -> Any:
        found = self.get(key)
        if found is None:
            found = self[key] = function()
            for old in list(self)[:-MOST_CACHED]:
                self.pop(old, None)
        return found


class Network:
    """Owns `variables`: one dict of device arrays, which every program is bound to."""

    def __init__(self, forward: Forward, backend: Backend, seed: int, compile: bool) -> None:
        self.forward = forward
        self.backend = backend
        self.seed = seed
        self.compile = compile
        self.variables: Arrays = {}
        self.input_shape: Shape | None = None
        self.unmeasured: list[str] = []
        """The paths of the scalings that still wait for training rows, in order."""
        self.edits = 0
        """Counts changes made from outside a step, after which a copy of the state is stale."""
        self.paces: dict[int, int] = {}
        """By the `id` of a run, how many of its steps were found to fit in one chunk of time."""
        self.carries = Recent()
        """What streams have learnt about the state that the layers carry."""
        self.shortcuts = Recent()
        """By the shape and dtype of an input that passed the checks, the program that took it."""
        self.without_transpose: set[Shape] = set()
        """The row shapes for which the backward pass was found not to run transposed."""
        self._scalings: list[str] = []
        self._probes = Recent()
        self._runs = Recent()

    def weights(self) -> Arrays:
        """The variables that `forward` reads."""
        if self.input_shape is None:
            raise InputError(
                "the model has no weights until it knows its input; "
                "pass Model(input_shape=...), or call build, fit or predict first"
            )
        roles = ("params/", "state/")
        return {name: x for name, x in list(self.variables.items()) if name.startswith(roles)}

    def probe(self, row_shape: Shape, saved: Mapping[str, np.ndarray] | None = None) -> Probe:
        """Learn about rows of this shape. The first call makes the weights, or takes `saved`."""
        return self._probes.get(row_shape) or self._probes.make(
            row_shape, lambda: self._probe(row_shape, saved)
        )

    def _probe(self, row_shape: Shape, saved: Mapping[str, np.ndarray] | None) -> Probe:
        backend, forward = self.backend, replace(self.forward, takes_ids=False)
        building = self.input_shape is None
        rng = np.random.default_rng(self.seed)
        seen: list[tuple[str, Layer, Shape]] = []

        def create(path: str, variable: Variable) -> Array:
            _, shape, _, init = variable
            values = np.asarray(init(rng, shape)) if saved is None else saved.get(path)
            if values is None or values.shape != shape:
                got = "nothing" if values is None else values.shape
                raise InputError(f"expected first values of shape {shape} for {path!r}, got {got}")
            return backend.variable(values.astype(forward.dtype, copy=False))

        def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
            seen.append((scope.path, layer, tuple(y.shape[1:])))
            return backward

        with backend.active(), np.errstate(all="ignore"):
            x = backend.asarray(np.zeros((2, *row_shape), forward.dtype))
            y, _, shared = forward(
                backend.xp,
                dict(self.variables),
                x,
                training=True,
                key=backend.asarray(np.zeros(2, np.int32)),
                create=create if building else None,
                observe=observe,
            )
        if tuple(y.shape[:1]) != (2,) or backend.spec(y).dtype != forward.dtype:
            raise InputError(
                f"layers: 2 rows of {forward.dtype} gave {y.dtype} of shape {tuple(y.shape)}; "
                "each layer must keep the dtype, and one row of output for each row of input"
            )
        structure = analyse(forward.layers, forward.dtype, forward.dtype, row_shape, backend)
        if structure.faults and saved is None and building:
            raise InputError(structure.faults[0])
        ids = structure.ids
        if building:
            made = prefixed("params", shared.params) | prefixed("state", shared.state)
            for name, array in made.items():  # threads that race to build then agree
                self.variables.setdefault(name, array)
            paths = [path for path, layer, _ in seen if isinstance(layer, Standardize)]
            self._scalings = [*dict.fromkeys(paths), *[TARGETS] * forward.scales_targets]
            self.forward = replace(forward, takes_ids=ids is not None)
            self._find_unmeasured()
            self.input_shape = row_shape
        own = all(is_built_in(layer) for _, layer, _ in seen)
        widest = max([math.prod(row_shape), *(math.prod(shape) for _, _, shape in seen)])
        stateful = bool(shared.new_state)
        columns = structure.id_columns
        output_shape, separate = tuple(y.shape[1:]), own and not stateful
        masked = structure.masked
        return Probe(output_shape, ids, columns, widest, stateful, separate, seen, masked)

    def forget_weights(self) -> None:
        """Undo the first `probe`, before anything has run."""
        for name in self.weights() if self.input_shape is not None else ():
            del self.variables[name]
        self.input_shape, self.unmeasured = None, []
        self.forward = replace(self.forward, takes_ids=False)
        self._probes.clear()

    def assign(self, values: Arrays) -> None:
        """Change variables, or make them, from outside a step."""
        backend, variables = self.backend, self.variables
        for name, value in values.items():
            if name in variables:
                backend.assign(variables, name, value)
            else:
                variables[name] = backend.variable(value)
        self.edits += 1
        if any(name.endswith(".measured") for name in values):
            self._find_unmeasured()

    def _find_unmeasured(self) -> None:
        flags = {path: self.variables[f"state/{path}.measured"] for path in self._scalings}
        self.unmeasured = [path for path, x in flags.items() if not self.backend.to_numpy(x)[0]]

    def check_measured(self) -> None:
        """Refuse to train while a scaling of inputs or targets has seen no rows."""
        if self.unmeasured:
            raise InputError(
                f"the scaling at {self.unmeasured} has seen no training rows, and one "
                "batch is too few; call fit(x, y, epochs=0) first, on all the rows or a sample"
            )

    def specs(self, arrays: Arrays, tables: bool = False) -> dict[str, Spec]:
        """Shapes and dtypes. Those of `tables` leave the length open."""
        xp, specs = self.backend.xp, {}
        for name, x in arrays.items():
            shape = (ANY_ROWS, *x.shape[1:]) if tables else tuple(x.shape)
            specs[name] = Spec(shape, _dtype_name(xp, x.dtype))
        return specs

    def program(self, step: Step, inputs: Mapping[str, Spec], state: Arrays) -> Program:
        specs = self.specs(state)
        if not self.compile:
            return self.backend.eager(step, specs, inputs)
        program = self.backend.compile(step, specs, inputs)
        calls = (call for probe in list(self._probes.values()) for call in probe.layers)
        own = sorted({type(layer).__name__ for _, layer, _ in calls if not is_built_in(layer)})
        traced = own and not isinstance(program, EagerProgram)
        if traced and trace(step, specs, inputs) != trace(step, specs, inputs):
            raise TraceError(
                f"layers: {' or '.join(own)} does something else on each call, such as drawing "
                "from np.random or counting in Python, but compiled code would repeat one call; "
                "use nnx.kernels.random and scope.state, or pass compile=False"
            )
        return program

    def run(
        self,
        key: Hashable,
        make_step: Callable[[], Step],
        inputs: Mapping[str, Spec],
        state: Callable[[], Arrays] | None = None,
    ) -> Run:
        """A step over `state()`, by default the weights. It is made once for `key` and `inputs`."""

        def bind() -> Run:
            self.paces.clear()  # an id may be used again
            program = self.program(make_step(), inputs, (state or self.weights)())
            return program.bind(self.variables, {})

        return self._runs.make((key, *inputs.items()), bind)

    def run_forward(self, key: Hashable, make_step: Callable[[Forward], Step], *args: Any) -> Run:
        """`run`, for a step that is made from the forward pass. A stream offers the same call."""
        return self.run(key, lambda: make_step(self.forward), *args)

    def forget_runs(self) -> None:
        """Call when a step's meaning, or the set of variables, has changed."""
        self._runs.clear()
        self.edits += 1
