"""A pure function of a model's variables, compiled once for each signature."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from nnx.arrays import ANY_ROWS, Array, Arrays, Namespace, Spec, Step, dtype_name
from nnx.backend import Program, Run
from nnx.compiler.traced import Traced
from nnx.errors import TraceError
from nnx.runtime.variables import Groups, Variables

MOST_CACHED = 64

Results = tuple[Groups, tuple[Array, ...]]
Function = Callable[..., Results]
"""`function(xp, variables, inputs, *static) -> (changed variables, outputs)`."""

_dtype_name = functools.lru_cache(maxsize=None, typed=True)(dtype_name)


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


class Compiled:
    """`function` of the variables in `groups`. All that a model runs goes through one of these.

    The signature is the inputs' shapes and dtypes, and any static arguments.
    """

    def __init__(
        self, function: Function, variables: Variables, groups: tuple[str, ...], compile: bool
    ) -> None:
        self._function, self._variables, self._groups = function, variables, groups
        self._compile = compile
        self._runs, self._layout = Cache(), variables.layout
        self._repeats = False

    def __call__(self, inputs: Arrays, *static: Hashable) -> tuple[Array, ...]:
        return self.run_on(inputs, *static)(*inputs.values())

    def run_on(self, inputs: Arrays, *static: Hashable) -> Run:
        """The run for arrays like these."""
        key = static, *[(name, x.shape, x.dtype) for name, x in inputs.items()]
        return self._known(key) or self._bind(
            key, specs_of(self._variables.backend.xp, inputs), static
        )

    def run_for(self, inputs: Mapping[str, Spec], *static: Hashable) -> Run:
        key = static, *inputs.items()
        return self._known(key) or self._bind(key, inputs, static)

    def _known(self, key: Hashable) -> Run | None:
        if self._layout != self._variables.layout:
            self._runs, self._layout = Cache(), self._variables.layout
        return self._runs.get(key)

    def _bind(self, key: Hashable, inputs: Mapping[str, Spec], static: tuple[Hashable, ...]) -> Run:
        return self._runs.keep(key, self.program(inputs, *static).bind(self._variables.bound, {}))

    def program(
        self, inputs: Mapping[str, Spec], *static: Hashable, state: Mapping[str, Spec] | None = None
    ) -> Program:
        """The program for the variables as they are, or for others of the specs `state`."""
        backend, function = self._variables.backend, self._function
        if state is None:
            state = specs_of(backend.xp, self._variables.flat(self._groups))

        def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
            changed, outputs = function(xp, Groups.from_flat(state), dict(inputs), *static)
            return changed.flat(), outputs

        if not (self._compile and backend.compiles):
            return backend.eager(step, state, inputs)
        program = backend.compile(step if self._repeats else _twice(step), state, inputs)
        self._repeats = True
        return program


def _twice(step: Step) -> Step:
    """`step`, refused if two traces of it differ. Compiled code would repeat only the first."""

    def checked(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        first, second = step(xp, state, inputs), step(xp, state, inputs)
        if _nodes(*first) != _nodes(*second):
            raise TraceError(
                "a custom layer, loss or optimizer does something else on each call, such as "
                "drawing from np.random or counting in Python, but compiled code would repeat one "
                "call; use scope.normal, scope.uniform and scope.state, or pass compile=False"
            )
        return first

    return checked


def _nodes(changed: Arrays, outputs: tuple[Array, ...]) -> list[Any]:
    return [x.node for x in (*changed.values(), *outputs) if isinstance(x, Traced)]
