"""What a step of the user's own is given while it is traced: a scope, and stand-ins for models."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from nnx.arrays import Array, Arrays, Namespace, Shape
from nnx.compiler import build
from nnx.compiler import namespace as tracing
from nnx.compiler.derivatives.inner import InnerTrace, or_zeros
from nnx.compiler.derivatives.reverse import gradients
from nnx.compiler.graph import Node, node
from nnx.compiler.ops import is_float
from nnx.compiler.traced import Traced, as_node
from nnx.errors import InputError
from nnx.kernels import random
from nnx.layers.base import Pass, Scope
from nnx.runtime.compiled import specs_of
from nnx.runtime.forward import Output
from nnx.runtime.network import predict
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups, joint_name
from nnx.training import step
from nnx.training.learner import Learner

xp: Any = tracing


class Trace:
    """What the scope and the models share during one trace of a step."""

    def __init__(self, inner: InnerTrace) -> None:
        self.inner, self.nesting = inner, build.nesting()
        self.key = Traced(build.placeholder("random key", (2,), "int32"))
        self.calls = 0
        self.written: dict[Node, Callable[[Traced], Sequence[Traced | None]]] = {}
        """The backward pass of each call of a model."""
        self.losses: list[tuple[str, Traced]] = []
        """Each loss that was minimized, with the name of its model."""
        self.ids: dict[Node, int] = {}
        """The arrays that models take as ids, with how many ids there are."""

    @property
    def is_nested(self) -> bool:
        """Whether this is inside a derivative or a loop, whose values must stay there."""
        return build.nesting() > self.nesting

    def detached(self, arrays: Arrays) -> Arrays:
        """Placeholders for `arrays`, so that no later gradient goes back through an update."""
        values = self.inner.results(list(arrays.values()))
        return {name: self.inner.lift(x) for name, x in zip(arrays, values, strict=True)}


class StepScope:
    """The first argument of a step."""

    xp: Namespace = tracing

    def __init__(self, trace: Trace, dtype: str) -> None:
        self.dtype = getattr(xp, dtype)
        shared = Pass(xp, self.dtype, Traced.device, {}, {}, training=True, key=trace.key)
        self._scope = Scope(shared, "scope")

    def normal(self, shape: Shape) -> Array:
        return xp.reshape(self._scope.normal(shape), shape)

    def uniform(self, shape: Shape) -> Array:
        return xp.reshape(self._scope.uniform(shape), shape)

    def bernoulli(self, shape: Shape, chance: float | Array = 0.5) -> Array:
        return xp.reshape(self._scope.bernoulli(shape, chance), shape)


class TracedModel:
    """Stands for the model that is the step's argument `name`, and the `place`-th of its models."""

    def __init__(self, trace: Trace, learner: Learner, name: str, place: int) -> None:
        self._trace, self._learner, self._network = trace, learner, learner.network
        self._name, self._place = name, place
        self.changed: Arrays = {}
        """The variables that the step has changed so far, by full name."""

    def placeholders(self) -> Arrays:
        """The variables as they are before the step, by full name."""
        specs = specs_of(self._network.backend.xp, self._network.variables.flat())
        return {
            name: Traced(build.placeholder(joint_name(self._place, name), *spec))
            for name, spec in specs.items()
        }

    def _variables(self) -> Groups:
        return Groups.from_flat(self.placeholders() | self.changed)

    def __call__(self, x: Array, *, training: bool = False) -> Array:
        trace, frozen, x = self._trace, self._learner.recipe.frozen, Traced(as_node(x))
        structure = _untraced(self._build, x.shape)
        if structure.ids is not None:
            trace.ids[x.node] = min(structure.ids, trace.ids.get(x.node, structure.ids))
        trace.calls += 1
        key, variables = random.fold(xp, trace.key, f"call {trace.calls}"), self._variables()
        options = {"training": True, "frozen": frozen, "key": key} if training else {}
        output = predict(xp, structure.forward, variables, x, **options)
        if trace.is_nested:
            return output.y
        if training:
            state = step.without_frozen(output.shared.new_state, frozen)
            self.changed |= trace.detached(Groups(state=state).flat())
        return self._with_backward(output, x, variables.params)

    def _build(self, shape: Shape) -> Structure:
        try:
            if not shape:
                raise InputError("expected rows; give a single value as x[None, None]")
            structure = self._network.structure(shape[1:])
            self._network.build(structure)
        except InputError as error:
            error.args = (f"{self._name}: {error} (its input has shape {shape})",)
            raise
        return structure

    def _with_backward(self, output: Output, x: Traced, params: Arrays) -> Traced:
        """The output, marked so that `minimize` uses the layers' own backward passes."""

        def backward(dy: Traced) -> list[Traced | None]:
            output.shared.grads = {}  # another `minimize` may have come this way
            dx = output.backward(dy)
            dx = xp.astype(dx, x.dtype) if dx is not None and is_float(x.node.dtype) else None
            return [dx, *map(output.shared.grads.get, params)]

        y = as_node(output.y)
        operands = y, x.node, *map(as_node, params.values())
        tagged = node("tagged", operands, y.shape, y.dtype, ("call", self._trace.calls))
        self._trace.written[tagged] = backward
        return Traced(tagged)

    def minimize(self, loss: Array) -> None:
        trace, recipe = self._trace, self._learner.recipe
        self._check_minimize(loss)
        _untraced(self._prepare)
        variables, loss = self._variables(), xp.reshape(loss, ())
        params = step.without_frozen(variables.params, recipe.frozen)
        sources = [x.node for x in params.values()]
        totals = gradients([(loss.node, xp.ones_like(loss))], sources, trace.written)
        if all(total is None for total in totals):
            raise self._error(
                "the loss does not depend on this model's current weights; compute it from a call "
                "of this model that comes after its last minimize, and not through stop_gradient"
            )
        grads = dict(zip(params, map(or_zeros, totals, sources), strict=True))
        if recipe.penalty is not None:
            strength = variables.loop["penalty"]
            loss, grads = step.penalized(xp, recipe.penalty, strength, params, loss, grads)
        changed = step.descended(xp, recipe, variables, grads, getattr(xp, self._network.wide))
        self.changed |= trace.detached(changed.flat())
        trace.losses.append((self._name, loss))

    def _check_minimize(self, loss: Any) -> None:
        recipe = self._learner.recipe
        if recipe.optimizer is None:
            raise self._error("the model has no optimizer; pass Model(..., optimizer=...)")
        if self._network.built is None:
            raise self._error(
                "the model has no weights, and the step has not called it, so its input shape "
                "cannot be told; call it first, or pass Model(input_shape=...)"
            )
        if self._network.built.forward.losses:
            raise self._error(
                f"would leave out the losses {list(self._network.built.forward.losses)} that the "
                "layers add; compute those in the step instead, or train this model with fit"
            )
        if self._trace.is_nested:
            raise self._error("cannot run inside a derivative or a loop; call it after that")
        if not isinstance(loss, Traced) or loss.size != 1 or not is_float(loss.node.dtype):
            got = f"{loss.dtype} {loss.shape}" if isinstance(loss, Traced) else f"{loss!r:.60}"
            raise self._error(
                f"expected one floating-point value that the step computed, got {got}; "
                "reduce the losses of the rows with xp.mean"
            )
        if recipe.penalty is not None and recipe.penalty.per_row:
            raise self._error(
                "a loss of your own has no rows to divide the penalty by; "
                "leave out per_row, and divide the strength by the batch size"
            )

    def _prepare(self) -> None:
        structure = self._network.need_built()
        if self._network.unmeasured(structure):
            raise self._error(
                "Standardize and standardize_targets are measured by fit, which has not run; "
                "call fit(x, y, epochs=0) first, or scale the data yourself"
            )
        with self._network.variables.training_lock:
            self._learner.prepare(structure)

    def _error(self, text: str) -> InputError:
        return InputError(f"{self._name}.minimize: {text}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"inside nnx.jit, a model can be called and has minimize, but no {name!r}; "
            "use that outside the step"
        )


def _untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` as if no trace were under way, since the model keeps what it works out."""
    return contextvars.Context().run(function, *arguments)
