"""What a layer is, and the scope through which it reaches its variables."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nnx.arrays import Array, Namespace, Shape, dtype_name
from nnx.compiler import namespace as tracing
from nnx.compiler.build import nesting
from nnx.compiler.derivatives.functions import NeedsTrace, can_retrace
from nnx.errors import InputError, NnxError
from nnx.kernels import random
from nnx.layers.added_losses import check_added_loss
from nnx.layers.declarations import Inheritance, Masked
from nnx.layers.passes import AddedLoss, Backward, Initializer, Pass, Snapshot, Variable
from nnx.layers.replay import Replay

__all__ = ["Backward", "Initializer", "Layer", "Pass", "Scope", "Variable"]


class Layer(ABC):
    """A frozen dataclass of settings with one method. Its variables live in the scope."""

    @abstractmethod
    def forward(self, scope: "Scope", x: Array) -> Array | tuple[Array, Backward]:
        """Return the output for the batch `x`. The backward pass is derived, unless it is returned.

        A layer may take further arrays after `x`, which another layer gives it with `scope.call`.
        """


def is_within(path: str, roots: tuple[str, ...]) -> bool:
    """Whether `path` is one of `roots`, or lies under one."""
    return any(f"{path}.".startswith(f"{root}.") for root in roots)


@dataclass(eq=False, slots=True)
class Scope:
    """One layer's view of a pass, during one call."""

    shared: Pass
    path: str = ""
    known: list[Masked] = field(default_factory=list)
    """The values whose masks are known: the input, the outputs of inner layers, and those set."""
    more: tuple[Array, ...] = ()
    """The arrays that the layer was given after its first."""
    root: str = ""
    """What full paths count from: "0." inside a `Part` at "0", and nothing outside parts."""
    _key: Array | None = None
    _draws: int = 0
    adds_loss: bool = False
    """Whether the layer itself has called `add_loss`."""

    @property
    def xp(self) -> Namespace:
        return self.shared.xp

    @property
    def dtype(self) -> Any:
        """The model's floating-point dtype."""
        return self.shared.dtype

    @property
    def training(self) -> bool:
        return self.shared.training and not is_within(self.path, self.shared.frozen)

    def child(self, name: str | int) -> "Scope":
        return Scope(self.shared, self._path_of(str(name)), self.known, root=self.root)

    def call(self, name: str | int, layer: Layer, x: Array, *more: Array) -> Array:
        """The output of `layer`, whose variables go under `name`. It is also given `more`."""
        return self.run(name, layer, x, *more)[0]

    def run(self, name: str | int, layer: Layer, x: Array, *more: Array) -> tuple[Array, Backward]:
        """As `call`, but with the layer's backward pass, for use in one that is written by hand."""
        shared, inputs = self.shared, (x, *more)
        if shared.xp is tracing and nesting() > shared.nesting:
            nested = shared.nested()
            result = Scope(nested, self.path, self.known, root=self.root).run(name, layer, *inputs)
            shared.draws = nested.draws
            return result
        known = [Masked(x, self.mask(x))]
        for array in more:
            known.append(Masked(array, self.mask(array)))
        is_known = not shared.declared.has_padding or self._find(x) is not None
        scope = Scope(shared, self._path_of(str(name)), known, more, self.root)
        earlier_losses = shared.losses
        try:
            y, backward, is_written = _forward(layer, scope, inputs)
        except Exception as error:
            scope._name_error(layer, error)
            raise
        output_mask = scope._output_mask(y) if shared.declared.has_padding else None
        if shared.observe:
            backward = shared.observe(scope, layer, x, y, backward)
        checked = functools.partial(scope._backward, layer, backward, inputs)
        if shared.tag and is_written:
            y = shared.tag(y, inputs, checked)
            inner_losses = shared.losses[len(earlier_losses) :]
            shared.losses = earlier_losses + tuple(a._replace(container=y) for a in inner_losses)
        # If `x` is a sequence in another layout, such as (rows × time, features), `y` stays
        # unknown, so that what is computed from it can regain the sequence's mask.
        if is_known or output_mask is not None:
            self.known.append(Masked(y, output_mask))
        return y, checked

    def mask(self, x: Array) -> Array | None:
        """(rows, time), False at the padded steps of `x`. None if it is no padded sequence.

        A value that the layer computed has the mask of the sequences that it was computed from.
        """
        if not self.shared.declared.has_padding:
            return None
        known = self._find(x)
        if known is not None:
            return known.mask
        masks = self._source_masks(x)
        if not masks:
            self.known.append(Masked(x, None))
            return None
        mask = joined(mask for mask in masks if _covers(mask, x))
        if mask is not None:
            self._inherit(x, mask)
        return mask

    def with_mask(self, y: Array, mask: Array | None) -> Array:
        """`y`, to be used from here on, with this mask; None if it has no padded steps.

        A layer that mixes steps declares with this that it has taken their mask into account.
        """
        declared = self.shared.declared
        if mask is None and not declared.has_padding:
            return y
        declared.has_padding = True
        if mask is not None and (mask.dtype != self.xp.bool or not _covers(mask, y)):
            raise InputError(
                f"with_mask: expected booleans (rows, time) for values {tuple(y.shape)}, got "
                f"{mask.dtype} {tuple(mask.shape)}; pass None if the time axis is gone"
            )
        known = self._find(y)
        if known is not None and known.mask is not mask:
            y = self.xp.asarray(y, copy=True)  # other users of the array keep their mask
        self.known.append(Masked(y, mask))
        return y

    def exact(self, x: Array) -> Array:
        """`x`, with any values of the model's input as they were before the cast to its dtype.

        The result may have any numeric dtype.
        """
        return self.shared.provenance.exact(self.path, x)

    def param(self, name: str, shape: Shape, init: Initializer) -> Array:
        """A trainable variable. A name that starts with `/` is a full path, which ties weights."""
        return self._variable(name, shape, init, self.shared.dtype, trainable=True)

    def add_grad(self, name: str, grad: Array) -> None:
        """Add to a parameter's gradient. Adding, not setting, lets a parameter be used twice."""
        path = self._path_of(name)
        if path not in self.shared.params:
            raise InputError(f"add_grad({name!r}) names no parameter; use the name given to param")
        param = self.shared.params[path]
        if tuple(grad.shape) != tuple(param.shape) or grad.dtype != param.dtype:
            raise InputError(
                f"the gradient of {name!r} is {grad.dtype} {tuple(grad.shape)}, but the parameter "
                f"is {param.dtype} {tuple(param.shape)}; sum over the rows and keep the dtype"
            )
        self.shared.add_grad(path, grad)

    def add_loss(self, name: str, per_row: Array) -> None:
        """Add the weighted mean of `per_row`, (rows,), to the model's loss, and report it.

        The layer's backward pass must be derived. Losses of the same name are summed.
        """
        shared = self.shared
        is_inside = shared.xp is tracing and nesting() > shared.nesting
        check_added_loss(name, per_row, shared.is_nested or is_inside)
        if shared.declared.has_padding:
            self._output_mask(per_row)  # so that a sum over padded steps is refused, as for outputs
        shared.losses += (AddedLoss(name, self.path, floating(self, per_row)),)
        self.adds_loss = True

    def state(self, name: str, shape: Shape, init: Initializer, dtype: Any = None) -> Array:
        """A variable that is saved with the model but not trained, such as a running mean."""
        dtype = self.dtype if dtype is None else dtype
        stored = self._variable(name, shape, init, dtype, trainable=False)
        return self.shared.new_state.get(self._path_of(name), stored)

    def set_state(self, name: str, value: Array) -> None:
        """Replace a `state` variable. Only training steps keep the new value."""
        self.shared.new_state = self.shared.new_state | {self._path_of(name): value}

    def normal(self, shape: Shape) -> Array:
        """Fresh standard normal numbers in training, and zeros in evaluation.

        The first axis of `shape` is the rows. A seed gives the same numbers on every backend.
        """
        if not self.training:
            return self._full(shape, 0.0)
        return random.normal(self.xp, self._draw(), tuple(shape), self.dtype, self.shared.first_row)

    def uniform(self, shape: Shape) -> Array:
        """As `normal`, but from 0 up to 1 in training, and 0.5 in evaluation."""
        if not self.training:
            return self._full(shape, 0.5)
        first_row = self.shared.first_row
        return random.uniform(self.xp, self._draw(), tuple(shape), self.dtype, first_row)

    def bernoulli(self, shape: Shape, chance: float | Array = 0.5) -> Array:
        """`uniform(shape) < chance`: booleans that in training are true with that probability."""
        if isinstance(chance, int | float) and not 0 <= chance <= 1:
            raise InputError(f"bernoulli: expected a chance from 0 to 1, got {chance}")
        return self.uniform(shape) < chance

    def random_key(self) -> Array:
        """The key for `nnx.kernels.random` that belongs to this call and this training step."""
        shared = self.shared
        if shared.key is None:
            raise InputError("only training steps have random numbers; check scope.training first")
        if self._key is None:
            earlier = shared.draws.get(self.path, 0)
            shared.draws = shared.draws | {self.path: earlier + 1}
            label = f"{self.path} call {earlier}" if earlier else self.path
            self._key = random.fold(self.xp, shared.key, label)
        return self._key

    def _draw(self) -> Array:
        self._draws += 1
        return random.fold(self.xp, self.random_key(), f"draw {self._draws}")

    def _full(self, shape: Shape, value: float) -> Array:
        return self.xp.full(tuple(shape), value, dtype=self.dtype, device=self.shared.device)

    @property
    def streaming(self) -> bool:
        """Whether the input continues the sequences of an earlier pass."""
        return self.shared.carry is not None

    def carried(self, name: str, first: Array) -> Array:
        """What the stream's last pass gave to `carry`. Otherwise `first`, which must be zeros."""
        return (self.shared.carry or {}).get(self._carry_path(name), first)

    def carry(self, name: str, value: Array) -> None:
        """Keep `value` for the next pass, if this is a stream. No gradient flows through it."""
        self.shared.new_carry = self.shared.new_carry | {self._carry_path(name): value}
        self.shared.declared.carrying.add(self.path)

    def _find(self, x: Array) -> Masked | None:
        for known in reversed(self.known):
            if known.value is x:
                return known
        return None

    def _source_masks(self, x: Array) -> list[Array]:
        """The masks of the known values from which `x` was computed."""
        masks = [known.mask for known in self.known]
        if len(masks) > 1 and any(mask is not masks[0] for mask in masks):
            candidates = [known.value for known in self.known]
            masks = [masks[i] for i in self.shared.provenance.origins(self.path, x, candidates)]
        return [mask for mask in masks if mask is not None]

    def _output_mask(self, y: Array) -> Array | None:
        mask = self.mask(y)
        if self._find(y) is None:  # it comes from a padded sequence, but has other leading axes
            self._inherit(y, None)
        return mask

    def _inherit(self, x: Array, mask: Array | None) -> None:
        inheritance = Inheritance(self.path, x, mask, tuple(self.known))
        self.shared.declared.inheritances.append(inheritance)
        self.known.append(Masked(x, mask))

    def _carry_path(self, name: str) -> str:
        path = self._path_of(name)
        while path in self.shared.new_carry:  # each use of a shared layer has its own past
            path += "'"
        return path

    def _path_of(self, name: str) -> str:
        if name[:1] == "/":
            return self.root + name[1:]
        return f"{self.path}.{name}" if self.path else name

    def _variable(
        self, name: str, shape: Shape, init: Initializer, dtype: Any, trainable: bool
    ) -> Array:
        path = self._path_of(name)
        if name[:1] == "/":
            self.shared.declared.ties.add((self.path, path))
        variables = self.shared.params if trainable else self.shared.state
        if path not in variables:
            if self.shared.create is None:
                raise InputError(
                    f"{name!r} did not exist when the model was built; "
                    "ask for the same variables on every call, in training and in evaluation"
                )
            variable = Variable(trainable, tuple(shape), dtype_name(self.xp, dtype), init)
            variables[path] = self.shared.create(path, variable)
        array = variables[path]
        if array.shape != tuple(shape):
            raise InputError(
                f"{name!r} has shape {tuple(array.shape)}, but this input needs "
                f"{tuple(shape)}; give the layer inputs as wide as those it was built for"
            )
        return array

    def _backward(
        self, layer: Layer, backward: Backward, inputs: Sequence[Array], dy: Array
    ) -> Any:
        try:
            if len(inputs) == 1:
                return _checked_gradient(inputs[0], backward(dy))
            return _checked_gradients(inputs, backward(dy))
        except Exception as error:
            self._name_error(layer, error)
            raise

    def _name_error(self, layer: Layer, error: Exception) -> None:
        if not hasattr(error, "layer_path"):  # the innermost layer is the one at fault
            error.layer_path = self.path  # type: ignore[attr-defined]
            where = f"layers.{self.path} ({type(layer).__name__})"
            if isinstance(error, NnxError):
                error.args = (f"{where}: {error}",)
            else:
                error.add_note(f"raised in {where}")


def joined(masks: Iterable[Array | None]) -> Array | None:
    """The mask of steps that are real in all of `masks`."""
    distinct = {id(mask): mask for mask in masks if mask is not None}
    return functools.reduce(operator.and_, distinct.values()) if distinct else None


def _covers(mask: Array, x: Array) -> bool:
    return mask.ndim == 2 and tuple(x.shape[:2]) == tuple(mask.shape)


def features(scope: Scope, x: Array) -> Array:
    """`x`, which must have a last axis of features, in the model's dtype."""
    if x.ndim < 2 or x.shape[-1] == 0:
        raise InputError(
            f"expected (rows, ..., features), got shape {tuple(x.shape)}; "
            "for a single feature, reshape the input to (rows, 1)"
        )
    return floating(scope, x)


def floating(scope: Scope, x: Array) -> Array:
    """`x` in the model's dtype."""
    return x if x.dtype == scope.shared.dtype else scope.xp.astype(x, scope.dtype)


def _forward(layer: Layer, scope: Scope, inputs: Sequence[Array]) -> tuple[Array, Backward, bool]:
    """The output, the backward pass, and whether the layer wrote that."""
    shared = scope.shared
    # A plain tuple, since this runs for every layer of every eager step.
    before = (
        shared.key,
        shared.draws,
        shared.new_state,
        shared.new_carry,
        shared.losses,
        shared.declared.has_padding,
        len(shared.provenance.answers),
    )
    token = can_retrace.set(shared.xp is not tracing)
    try:
        result = layer.forward(scope, *inputs)
    except NeedsTrace:
        result = scope.with_mask(*_replay(layer, scope, Snapshot(*before)).forward())
    finally:
        can_retrace.reset(token)
    if isinstance(result, tuple) and len(result) == 2 and callable(result[1]):
        if scope.adds_loss:
            raise InputError(
                "calls add_loss, whose gradient its written backward pass cannot carry; "
                "return the output alone, or add the loss in an inner layer that does"
            )
        return result[0], result[1], True
    if not hasattr(result, "shape"):
        raise InputError(
            f"forward gave a {type(result).__name__}; return the output, which is one array, or "
            "the output and the function backward(dy), as in `return 2 * x, lambda dy: 2 * dy`"
        )
    return result, _replay(layer, scope, Snapshot(*before)).backward, False


def _replay(layer: Layer, scope: Scope, before: Snapshot) -> Replay:
    inputs = scope.known[: 1 + len(scope.more)]
    return Replay(scope.shared, before, inputs, functools.partial(_call_again, scope, layer))


def _call_again(first: Scope, layer: Layer, shared: Pass, inputs: list[Masked]) -> Masked:
    values, scope = [x for x, _ in inputs], Scope(shared, known=inputs, root=first.root)
    y = scope.call(first.path, layer, *values)
    return Masked(y, scope.mask(y))


def _checked_gradients(inputs: Sequence[Array], result: Any) -> tuple[Array | None, ...]:
    if not isinstance(result, tuple) or len(result) != len(inputs):
        raise InputError(
            f"forward was given {len(inputs)} arrays, so backward must return a tuple with "
            "a gradient, or None, for each of them"
        )
    return tuple(map(_checked_gradient, inputs, result))


def _checked_gradient(x: Array, dx: Any) -> Array | None:
    if dx is not None and getattr(dx, "shape", None) != x.shape:  # or it would be broadcast
        got = tuple(dx.shape) if hasattr(dx, "shape") else f"a {type(dx).__name__}"
        raise InputError(f"backward gave {got} for the input {tuple(x.shape)}; match its shape")
    return dx
