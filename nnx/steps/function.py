"""`nnx.jit`: sorts a step's arguments, keeps a program for each signature, and runs it."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnx.arrays import Array
from nnx.backend import Backend, find_backend
from nnx.data.convert import numeric, on_host
from nnx.data.values import check_finite, check_ids, is_moderate
from nnx.errors import DivergenceError, InputError, TraceError
from nnx.model import Model
from nnx.runtime.compiled import Cache, Compiled, Signature, inside_jit
from nnx.runtime.variables import LEARNED, Groups, JointVariables, split_joint_name
from nnx.steps.recording import Input, map_result, record
from nnx.training.learner import REMEDY

FLOATS = (float, np.floating)

USUAL_DTYPES = (np.dtype("float32"), np.dtype("float64"))
"""NumPy arrays of these need no conversion."""


def jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function(scope, *arguments)`, a step of your own. Call it without the scope.

    Models are arguments, and change in place. Inside the step, `model(x, training=False)` gives
    the raw outputs, and `model.minimize(loss)` is one update of that model's weights by its
    optimizer. The scope has `xp`, `dtype`, and the random draws `normal`, `uniform` and
    `bernoulli`. Arrays and Python floats are run-time values; each new value of another argument
    compiles the step again. It may return arrays, or tuples or dicts of them.

    If a loss is not finite, no model changes, and the call raises `DivergenceError`.
    """
    if not callable(function) or isinstance(function, Model):
        raise InputError(
            f"jit: expected a function (scope, *arguments), got {type(function).__name__}"
        )
    steps = Cache()

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if inside_jit.get():
            raise TraceError(
                "a step of nnx.jit cannot call another; "
                "leave nnx.jit off the inner function, and pass it the scope"
            )
        signature: list[Any] = []
        models, values = [], []
        if keywords:
            signature.append(tuple(keywords))
            arguments = (*arguments, *keywords.values())
        for x in arguments:
            if _is_array(x):
                signature.append((type(x), x.shape, x.dtype))
                values.append(x)
            elif isinstance(x, Model):
                signature.append(id(x))
                models.append(x)
            elif isinstance(x, FLOATS):
                signature.append(float)
                values.append(x)
            else:
                signature.append((type(x), x))
        key = tuple(signature)
        try:
            step = steps.get(key)
        except TypeError:  # an argument has no hash, which `CompiledStep` will name
            step = None
        if step is None or not step.is_current():
            step = CompiledStep(function, arguments, tuple(keywords))
            # The step holds its models' arrays, so it must go when one of them does.
            step.watchers = [weakref.ref(x, functools.partial(steps.pop, key)) for x in models]
            steps.keep(key, step)
        return step.run(values)

    return call


def _is_array(x: Any) -> bool:
    return type(x) is np.ndarray or hasattr(x, "__dlpack__")


class CompiledStep:
    """A step for one signature and for these very models. The last `arguments` have `keywords`."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: tuple[str, ...]
    ) -> None:
        count = len(arguments) - len(keywords)
        named = dict(zip(_names(function, count, keywords), arguments, strict=True))
        names = {x: name for name, x in reversed(named.items()) if isinstance(x, Model)}
        models = {name: x for name, x in named.items() if isinstance(x, Model) and names[x] == name}
        self._backend = backend = _common_backend(models)
        self._dtype = _float_dtype(arguments)
        self._ids: dict[str, int] = {}
        stand_ins = [self._stand_in(name, x) for name, x in named.items()]

        def positional(scope: Any, *given: Any) -> Any:
            by_keyword = dict(zip(keywords, given[count:], strict=True))
            return function(scope, *given[:count], **by_keyword)

        recording = record(positional, stand_ins, models, self._dtype)
        self._names, self._ids = list(recording.inputs), recording.ids
        self._result, self._minimized = recording.result, recording.minimized
        self._learners = [model.learner for model in models.values()]
        self._setups = [(x, x.steps, x.variables.layout) for x in self._learners]

        changed = [split_joint_name(name) for name in recording.updates]
        places = {place for place, _ in changed}
        learning = {place for place, name in changed if name.startswith(LEARNED)}
        self._changed = [self._learners[place] for place in places]
        self._fitters = [x.fitter for place, x in enumerate(models.values()) if place in learning]
        members = [learner.variables for learner in self._learners]
        self._variables = JointVariables(backend, members, recording.variables, places)
        compile = all(model.network.compile for model in models.values())
        self._compiled = Compiled(
            recording.replay, self._variables, Groups._fields, compile, lambda: None
        )
        self._signature = Signature({x.name: x.spec for x in stand_ins if type(x) is Input})
        self.watchers: list[weakref.ref[Model]] = []

    def is_current(self) -> bool:
        """Whether each model still has the optimizer, frozen paths and variables that it had."""
        for learner, steps, layout in self._setups:
            if learner.steps is not steps or learner.variables.layout != layout:
                return False
        return True

    def _stand_in(self, name: str, x: Any) -> Any:
        if _is_array(x) or isinstance(x, FLOATS):
            return Input(name, self._backend.spec(self._read(name, x)))
        try:
            hash(x)
        except TypeError:
            raise InputError(
                f"{name}: expected a model, an array, a float or a setting that can be hashed, got "
                f"a {type(x).__name__}; pass each array on its own, and np.asarray(x) for a table"
            ) from None
        return x

    def _read(self, name: str, x: Any) -> Array:
        """A checked array on the device."""
        backend = self._backend
        if type(x) is not np.ndarray or x.dtype not in USUAL_DTYPES:
            if isinstance(x, FLOATS):
                return backend.asarray(np.array(x, self._dtype))
            x = backend.asarray(x) if backend.owns(x) else numeric(name, on_host(name, x))
        if 0 in x.shape:
            raise InputError(f"{name}: expected one or more values, got shape {tuple(x.shape)}")
        if name in self._ids:
            check_ids(name, x, backend, self._ids[name])
        elif not is_moderate(x):
            check_finite(name, x if x.ndim else x[None], backend, self._dtype)
        return backend.asarray(x)

    def run(self, values: list[Any]) -> Any:
        """Take the step. Results stay on the device if one of the arrays in `values` is there."""
        backend = self._backend
        inputs = [*map(self._read, self._names, values)]
        outputs: Sequence[Array] = self._variables.holding_locks(self._take_step, inputs)
        if self._minimized:
            self._check_losses(outputs[-len(self._minimized) :])
        if not backend.on_host and not any(map(backend.owns, values)):
            outputs = [backend.to_numpy(x) for x in outputs]
        if type(self._result) is int:
            return outputs[0]
        return map_result(outputs.__getitem__, self._result)

    def _take_step(self, inputs: list[Array]) -> tuple[Array, ...]:
        run = self._compiled.run_for(self._signature)
        for fitter in self._fitters:
            fitter.note_change()
        for learner in self._changed:
            learner.runs += 1
        return run(*inputs)

    def _check_losses(self, losses: Sequence[Array]) -> None:
        for name, loss in zip(self._minimized, map(float, losses), strict=True):
            if not math.isfinite(loss):
                raise DivergenceError(
                    f"training diverged: the loss of {name}.minimize is {loss}, "
                    f"so the step changed no model. {REMEDY}"
                )


def _names(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> list[str]:
    """Of the `count` positional arguments after the scope, and then of those given by keyword."""
    signature = inspect.signature(function)
    try:
        signature.bind(None, *range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        raise TypeError(
            f"{error}; a step's first parameter is the scope, which its caller leaves out"
        ) from None
    parameters = signature.parameters.values()
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    names += [f"argument {number}" for number in range(len(names), count + 1)]
    return [*names[1 : count + 1], *keywords]


def _common_backend(models: dict[str, Model]) -> Backend:
    """That of the models, which must agree. A step with no model runs on the CPU."""
    if not models:
        return find_backend("numpy")
    first_name, first = next(iter(models.items()))
    for name, model in models.items():
        if model.learner.ranks.communicator is not None:
            raise InputError(
                f"{name}: has comm, but nnx.jit runs in one process; "
                "use fit or train_step, or a copy made by to(backend, comm=None)"
            )
        if _place(model) != _place(first):
            raise InputError(
                f"{first_name} and {name} are on different backends, {_describe(first)} and "
                f"{_describe(model)}; move one with its method `to`"
            )
    return first.backend


def _place(model: Model) -> tuple[Any, ...]:
    backend = model.backend
    return backend.xp, backend.device, backend.options, model.network.compile and backend.compiles


def _describe(model: Model) -> str:
    options = model.backend.options | {"compile": model.network.compile}
    return f"{model.backend.name!r} ({', '.join(f'{k}={x}' for k, x in options.items())})"


def _float_dtype(arguments: Sequence[Any]) -> str:
    """Of floats and random numbers: the widest of the models', or else of the arrays'."""
    dtypes = {x.dtype for x in arguments if isinstance(x, Model)}
    dtypes = dtypes or {str(x.dtype) for x in arguments if _is_array(x)}
    return "float32" if "float32" in dtypes and "float64" not in dtypes else "float64"
