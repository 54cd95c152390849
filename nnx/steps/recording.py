"""Records a step of the user's own as a graph over its inputs and the variables of its models."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.compiler import build
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.inner import InnerTrace
from nnx.compiler.graph import Node, walk
from nnx.compiler.namespace.primitives import check_unchanged
from nnx.compiler.rewrite import substitute
from nnx.compiler.traced import EAGER_REMEDY, Traced, as_node
from nnx.errors import InputError, TraceError
from nnx.kernels import random
from nnx.model import Model
from nnx.runtime.compiled import CAPTURED, Results, inside_jit
from nnx.runtime.variables import DRAWS, Groups, joint_name
from nnx.steps.tracing import StepScope, Trace, TracedModel
from nnx.training.learner import counters

xp: Any = tracing


class Input(NamedTuple):
    """Stands for an array or a float among a step's arguments."""

    name: str
    spec: Spec


class Recording(NamedTuple):
    variables: dict[str, Node]
    """The placeholders of those that the step uses, by joint name."""
    inputs: dict[str, Node]
    updates: dict[str, Node]
    outputs: tuple[Node, ...]
    """The arrays of the result, and then the losses."""
    result: Any
    """What the step returned, with the number of an output in place of each array."""
    minimized: tuple[str, ...]
    """For each loss, the name of its model."""
    ids: dict[str, int]
    """The inputs that models take as ids, with how many ids there are."""

    def replay(self, xp: Namespace, variables: Groups, inputs: Arrays) -> Results:
        """The step as a pure function, for any namespace."""
        inner, given = InnerTrace(xp), variables.flat() | inputs
        inner.arrays = {x: given[name] for name, x in (self.variables | self.inputs).items()}
        values = inner.results([Traced(x) for x in (*self.updates.values(), *self.outputs)])
        changed = dict(zip(self.updates, values, strict=False))
        return Groups.from_flat(changed), tuple(values[len(changed) :])


def record(
    function: Callable[..., Any], arguments: Sequence[Any], models: dict[str, Model], dtype: str
) -> Recording:
    """Trace `function(scope, *arguments)`, where an `Input` stands for each run-time value.

    This makes the weights and the optimizer state that the step needs, if they are missing.
    """
    first, second = (_record(function, arguments, models, dtype) for _ in range(2))
    if first != second:
        raise TraceError(
            "the step does something else on each call, such as drawing from np.random or "
            "counting in Python, but nnx.jit would repeat one call; "
            "use scope.normal and scope.uniform, or pass such values as arguments"
        )
    return first


def _record(
    function: Callable[..., Any], arguments: Sequence[Any], models: dict[str, Model], dtype: str
) -> Recording:
    inputs = {x.name: build.placeholder(x.name, *x.spec) for x in arguments if type(x) is Input}
    with InnerTrace(xp) as inner:
        trace = Trace(inner)
        traced = {
            model: TracedModel(trace, model.learner, name, place)
            for place, (name, model) in enumerate(models.items())
        }

        def stand_in(x: Any) -> Any:
            if isinstance(x, Model):
                return traced[x]
            return Traced(inputs[x.name]) if type(x) is Input else x

        returned: list[Traced] = []
        result = _call(function, StepScope(trace, dtype), *map(stand_in, arguments))
        result = _numbered(result, returned)
        changed = _joined(model.changed for model in traced.values())
        values = inner.results([*changed.values(), *returned, *(x for _, x in trace.losses)])

    nodes = tuple(x.node for x in values)
    next_counts: Arrays = {}
    if trace.key.node in walk(nodes):
        key, next_counts = _random_key(traced)
        nodes = substitute(nodes, {trace.key.node: key.node})
    updates = dict(zip(changed, map(Traced, nodes), strict=False)) | next_counts
    outputs = nodes[len(changed) :]

    before = _joined(model.placeholders() for model in traced.values())
    for name, x in updates.items():
        check_unchanged(repr(name), before[name].node, x.node)
    if trace.losses:
        losses = map(Traced, outputs[len(returned) :])
        finite = functools.reduce(operator.and_, map(xp.isfinite, losses))
        updates = {name: xp.where(finite, x, before[name]) for name, x in updates.items()}
    used = set(walk([*outputs, *map(as_node, updates.values())]))
    return Recording(
        variables={name: x.node for name, x in before.items() if name in updates or x.node in used},
        inputs=inputs,
        updates={name: x.node for name, x in updates.items()},
        outputs=outputs,
        result=result,
        minimized=tuple(name for name, _ in trace.losses),
        ids={name: trace.ids[x] for name, x in inputs.items() if x in trace.ids},
    )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    token = inside_jit.set(True)
    try:
        return function(*arguments)
    except (TraceError, AttributeError, TypeError) as error:
        if _took_model_for_stand_in(error):
            raise TraceError(CAPTURED) from error
        if EAGER_REMEDY in str(error):  # which would not help here
            remedy = "since nnx.jit traces its step even with compile=False"
            error.args = (str(error).replace(EAGER_REMEDY, remedy),)
        raise
    finally:
        inside_jit.reset(token)


def _took_model_for_stand_in(error: Exception) -> bool:
    """A `Model` has no `minimize`, and a call of it takes no `training`."""
    if isinstance(error, AttributeError):
        return isinstance(error.obj, Model)
    return str(error).startswith(f"{Model.__call__.__qualname__}()")


def _joined(each_model: Iterator[Arrays]) -> Arrays:
    return {
        joint_name(place, name): x
        for place, arrays in enumerate(each_model)
        for name, x in arrays.items()
    }


def _random_key(models: dict[Model, TracedModel]) -> tuple[Traced, Arrays]:
    """A key from each model's seed and count of draws, and the next counts, by joint name."""
    if not models:
        raise InputError(
            "random numbers come from the seeds of the step's models, and it has none; "
            "pass a model, or pass the numbers as an array"
        )
    key, is_second = xp.zeros(2, dtype=xp.int32), xp.arange(2, dtype=xp.int32)
    next_counts = {}
    for place, (model, traced) in enumerate(models.items()):
        variables = model.network.variables
        with variables.lock:
            if DRAWS not in variables.arrays().loop:
                variables.write(Groups(loop=counters(**{DRAWS: 0})))
        loop = Groups.from_flat(traced.placeholders()).loop
        own = loop["seed"] + is_second * xp.astype(loop[DRAWS], xp.int32)
        key = random.fold(xp, key + own, "nnx.jit")
        next_counts[joint_name(place, f"loop/{DRAWS}")] = loop[DRAWS] + 1
    return key, next_counts


def _numbered(result: Any, arrays: list[Traced]) -> Any:
    """`result`, with each array moved to the end of `arrays` and replaced by its place there."""

    def number(x: Any) -> int:
        if not isinstance(x, Traced | np.ndarray | np.number | float | int):
            raise InputError(
                f"the step returned a {type(x).__name__}; return arrays, or tuples or dicts of "
                "them. Models change in place, and need not be returned"
            )
        arrays.append(Traced(as_node(x)))
        return len(arrays) - 1

    return map_result(number, result)


def map_result(function: Callable[[Any], Array], result: Any) -> Any:
    """`function` of each item in nested tuples, lists and dicts. None stays None."""
    if isinstance(result, dict):
        return {name: map_result(function, x) for name, x in result.items()}
    if isinstance(result, tuple | list):
        make = getattr(result, "_make", type(result))  # a named tuple keeps its names
        return make([map_result(function, x) for x in result])
    return None if result is None else function(result)
