"""A pure function of a model's variables, compiled once for each signature."""

import functools
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import Any

from nnx.arrays import ANY_ROWS, Array, Arrays, Namespace, Spec, Step, dtype_name
from nnx.backend import Program, Run
from nnx.compiler.traced import Traced
from nnx.errors import TraceError
from nnx.runtime.variables import Groups, JointVariables, Variables

MOST_CACHED = 64

Results = tuple[Groups, tuple[Array, ...]]
Function = Callable[..., Results]
"""`function(xp, variables, inputs, *static) -> (changed variables, outputs)`."""

_dtype_name = functools.lru_cache(maxsize=None, typed=True)(dtype_name)


inside_jit = ContextVar("inside_jit", default=False)
"""True while a step of `nnx.jit` is traced."""

CAPTURED = (
    "a step of nnx.jit has captured a model, from a global, a closure or a container, and would "
    "not see it change; pass each model to the step as an argument of its own"
)


def refuse_capture() -> None:
    """Call where a model is used. A step's own models are stand-ins, which never get here."""
    if inside_jit.get():
        raise TraceError(CAPTURED)


class Cache(dict):
    """Forgets its oldest entries."""

    def keep(self, key: Any, value: Any) -> Any:
        self[key] = value
        for old in list(self)[:-MOST_CACHED]:
            self.pop(old, None)
        return value


def specs_of(xp: Namespace, arrays: Arrays) -> dict[str, Spec]:
    return {name: Spec(tuple(x.shape), _dtype_name(xp, x.dtype)) for name, x in arrays.items()}


def table_specs(xp: Namespace, tables: Arrays) -> dict[str, Spec]:
    """Specs that leave the number of rows open."""
    return {
        name: Spec((ANY_ROWS, *x.shape[1:]), _dtype_name(xp, x.dtype)) for name, x in tables.items()
    }


class Signature:
    """The specs of a function's inputs, and its static arguments."""

    def __init__(self, inputs: Mapping[str, Spec], *static: Hashable) -> None:
        self.inputs, self.static = inputs, static
        self.key = repr((inputs, static))  # unlike a tuple, a string keeps its hash


class Compiled:
    """`function` of the variables in `groups`. All that a model runs goes through one of these."""

    def __init__(
        self,
        function: Function,
        variables: Variables | JointVariables,
        groups: tuple[str, ...],
        compile: bool,
        impure_layer: Callable[[], str | None],
    ) -> None:
        self._function, self._variables, self._groups = function, variables, groups
        self._compile, self._impure_layer = compile, impure_layer
        self._runs, self._layout = Cache(), variables.layout
        self._signatures = Cache()
        self._is_pure = False
        """Whether two traces have been found equal."""

    def __call__(self, inputs: Arrays, *static: Hashable) -> tuple[Array, ...]:
        return self.run_on(inputs, *static)(*inputs.values())

    def run_on(self, inputs: Arrays, *static: Hashable) -> Run:
        """The run for arrays like these."""
        key = static, *[(name, x.shape, x.dtype) for name, x in inputs.items()]
        signature = self._signatures.get(key)
        if signature is None:
            specs = specs_of(self._variables.backend.xp, inputs)
            signature = self._signatures.keep(key, Signature(specs, *static))
        return self.run_for(signature)

    def run_for(self, signature: Signature) -> Run:
        """The run for the variables as they are now. Ask again for each use, since they change."""
        variables = self._variables
        if self._layout != variables.layout:
            self._runs, self._layout = Cache(), variables.layout
        return self._runs.get(signature.key) or self._runs.keep(
            signature.key, self.program(signature).bind(variables.bound, {})
        )

    def program(self, signature: Signature, state: Mapping[str, Spec] | None = None) -> Program:
        """The program for the variables as they are, or for others of the specs `state`."""
        inputs, static = signature.inputs, signature.static
        backend, function = self._variables.backend, self._function
        if state is None:
            state = specs_of(backend.xp, self._variables.flat(self._groups))

        def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
            changed, outputs = function(xp, Groups.from_flat(state), dict(inputs), *static)
            return changed.flat(), outputs

        if not (self._compile and backend.compiles):
            return backend.eager(step, state, inputs)
        checked = step if self._is_pure else _twice(step, self._impure_layer)
        program = backend.compile(checked, state, inputs)
        self._is_pure = True
        return program


def _twice(step: Step, impure_layer: Callable[[], str | None]) -> Step:
    """`step`, refused if two traces of it differ. Compiled code would repeat only the first."""

    def checked(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        first, second = step(xp, state, inputs), step(xp, state, inputs)
        if _nodes(*first) != _nodes(*second):
            part = impure_layer() or "a custom backward pass, loss, metric or optimizer"
            raise TraceError(
                f"{part} does something else on each call, such as drawing from np.random or "
                "counting in Python, but compiled code would repeat one call; "
                "use scope.normal, scope.uniform and scope.state, or pass compile=False"
            )
        return first

    return checked


def _nodes(changed: Arrays, outputs: tuple[Array, ...]) -> list[Any]:
    return [x.node for x in (*changed.values(), *outputs) if isinstance(x, Traced)]
