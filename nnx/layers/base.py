"""What a layer is, and the scope through which it reaches its variables."""

import functools
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Shape, dtype_name
from nnx.errors import InputError, NnxError
from nnx.layers.declarations import Declarations, Inheritance, Masked, Provenance

Backward: TypeAlias = Callable[[Array], Any]
"""Maps `dy` to `dx` (None for integer inputs), and adds parameter gradients to the scope.

A layer that was given further arrays returns a tuple, with a gradient or None for each array.
"""

Initializer: TypeAlias = Callable[[np.random.Generator, Shape], np.ndarray]


class Variable(NamedTuple):
    """A variable as a layer asks for it."""

    trainable: bool
    shape: Shape
    dtype: str
    init: Initializer


class Layer(ABC):
    """A frozen dataclass of settings with one method. Its variables live in the scope."""

    @abstractmethod
    def forward(self, scope: "Scope", x: Array) -> tuple[Array, Backward]:
        """Return the output for the batch `x`, and the backward pass of this call.

        A layer may take further arrays after `x`, which another layer gives it with `scope.call`.
        """


def is_within(path: str, roots: tuple[str, ...]) -> bool:
    """Whether `path` is one of `roots`, or lies under one."""
    return any(f"{path}.".startswith(f"{root}.") for root in roots)


@dataclass
class Pass:
    """What the layers share during one pass through a network. Variables are keyed by path."""

    xp: Namespace
    dtype: Any
    device: Any
    params: Arrays
    state: Arrays
    training: bool = False
    key: Array | None = None
    """Two int32 words, the seed and the step count, from which all random bits are hashed."""
    first_row: Array | int = 0
    """The place of this process's first row in the whole batch, so that random bits agree."""
    sum_over_processes: Callable[[Array], Array] | None = None
    """Set when a batch is shared between processes; batch statistics go through it."""
    create: Callable[[str, Variable], Array] | None = None
    """Makes a missing variable from its path. Set only while a model is being built."""
    observe: Callable[["Scope", Layer, Array, Array, Backward], Backward] | None = None
    """Sees each layer's scope, input, output and backward pass, which it may wrap."""
    carry: Arrays | None = None
    """In a stream, what layers remember of the steps before this pass."""
    max_steps: int | None = None
    """In a stream, the most steps that the layers so far can take, if they have a limit."""
    frozen: tuple[str, ...] = ()
    """The paths of layers that are not being trained, and so act as in evaluation."""
    wide: Any = None
    """The widest floating-point dtype that the backend has. By default, `dtype`."""
    provenance: Provenance = field(default_factory=Provenance)
    declared: Declarations = field(default_factory=Declarations)
    grads: Arrays = field(default_factory=dict)
    new_state: Arrays = field(default_factory=dict)
    new_carry: Arrays = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.wide is None:
            self.wide = self.dtype


@dataclass(eq=False, slots=True)
class Scope:
    """One layer's view of a pass, during one call."""

    shared: Pass
    path: str = ""
    known: list[Masked] = field(default_factory=list)
    """The values whose masks are known: the input, the outputs of inner layers, and those set."""
    more: tuple[Array, ...] = ()
    """The arrays that the layer was given after its first."""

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
        return Scope(self.shared, self._path_of(str(name)), self.known)

    def call(self, name: str | int, layer: Layer, x: Array, *more: Array) -> Array:
        """The output of `layer`, whose variables go under `name`. It is also given `more`."""
        return self.run(name, layer, x, *more)[0]

    def run(self, name: str | int, layer: Layer, x: Array, *more: Array) -> tuple[Array, Backward]:
        """As `call`, but with the layer's backward pass, for use in one that is written by hand."""
        inputs = (x, *more)
        scope = Scope(self.shared, self._path_of(str(name)), more=more)
        scope.known += [Masked(value, self.mask(value)) for value in inputs]
        is_known = not self.shared.declared.has_padding or self._find(x) is not None
        y, backward = scope._naming_errors(layer, _forward, layer, scope, inputs)
        output_mask = scope._output_mask(y) if self.shared.declared.has_padding else None
        # If `x` is a sequence in another layout, such as (rows × time, features), `y` stays
        # unknown, so that what is computed from it can regain the sequence's mask.
        if is_known or output_mask is not None:
            self.known.append(Masked(y, output_mask))
        if self.shared.observe:
            backward = self.shared.observe(scope, layer, x, y, backward)
        return y, lambda dy: scope._naming_errors(layer, _backward, backward, inputs, dy)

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
        return self._variable(name, shape, init, self.dtype, trainable=True)

    def add_grad(self, name: str, grad: Array) -> None:
        """Add to a parameter's gradient. Adding, not setting, lets a parameter be used twice."""
        path, grads = self._path_of(name), self.shared.grads
        if path not in self.shared.params:
            raise InputError(f"add_grad({name!r}) names no parameter; use the name given to param")
        param = self.shared.params[path]
        if tuple(grad.shape) != tuple(param.shape) or grad.dtype != param.dtype:
            raise InputError(
                f"the gradient of {name!r} is {grad.dtype} {tuple(grad.shape)}, but the parameter "
                f"is {param.dtype} {tuple(param.shape)}; sum over the rows and keep the dtype"
            )
        grads[path] = grads[path] + grad if path in grads else grad

    def state(self, name: str, shape: Shape, init: Initializer, dtype: Any = None) -> Array:
        """A variable that is saved with the model but not trained, such as a running mean."""
        dtype = self.dtype if dtype is None else dtype
        stored = self._variable(name, shape, init, dtype, trainable=False)
        return self.shared.new_state.get(self._path_of(name), stored)

    def set_state(self, name: str, value: Array) -> None:
        """Replace a `state` variable. Only training steps keep the new value."""
        self.shared.new_state[self._path_of(name)] = value

    @property
    def streaming(self) -> bool:
        """Whether the input continues the sequences of an earlier pass."""
        return self.shared.carry is not None

    def carried(self, name: str, first: Array) -> Array:
        """What the stream's last pass gave to `carry`. Otherwise `first`, which must be zeros."""
        return (self.shared.carry or {}).get(self._carry_path(name), first)

    def carry(self, name: str, value: Array) -> None:
        """Keep `value` for the next pass, if this is a stream. No gradient flows through it."""
        self.shared.new_carry[self._carry_path(name)] = value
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
        if name.startswith("/") or not self.path:
            return name.removeprefix("/")
        return f"{self.path}.{name}"

    def _variable(
        self, name: str, shape: Shape, init: Initializer, dtype: Any, trainable: bool
    ) -> Array:
        path = self._path_of(name)
        variables = self.shared.params if trainable else self.shared.state
        if path not in variables:
            if self.shared.create is None:
                raise InputError(
                    f"{name!r} did not exist when the model was built; "
                    "ask for the same variables on every call, in training and in evaluation"
                )
            variable = Variable(trainable, tuple(shape), dtype_name(self.xp, dtype), init)
            variables[path] = self.shared.create(path, variable)
        if tuple(variables[path].shape) != tuple(shape):
            raise InputError(
                f"{name!r} has shape {tuple(variables[path].shape)}, but this input needs "
                f"{tuple(shape)}; give the layer inputs as wide as those it was built for"
            )
        return variables[path]

    def _naming_errors(self, layer: Layer, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except Exception as error:
            if not hasattr(error, "layer_path"):  # the innermost layer is the one at fault
                error.layer_path = self.path  # type: ignore[attr-defined]
                where = f"layers.{self.path} ({type(layer).__name__})"
                if isinstance(error, NnxError):
                    error.args = (f"{where}: {error}",)
                else:
                    error.add_note(f"raised in {where}")
            raise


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
    return x if x.dtype == scope.dtype else scope.xp.astype(x, scope.dtype)


def _forward(layer: Layer, scope: Scope, inputs: tuple[Array, ...]) -> tuple[Array, Backward]:
    result = layer.forward(scope, *inputs)
    if not (isinstance(result, tuple) and len(result) == 2 and callable(result[1])):
        raise InputError(
            f"forward gave a {type(result).__name__}; return the output and the function "
            "backward(dy), as in `return 2 * x, lambda dy: 2 * dy`"
        )
    return result


def _backward(backward: Backward, inputs: tuple[Array, ...], dy: Array) -> Any:
    result = backward(dy)
    gradients = result if len(inputs) > 1 else (result,)
    if not isinstance(gradients, tuple) or len(gradients) != len(inputs):
        raise InputError(
            f"forward was given {len(inputs)} arrays, so backward must return a tuple with "
            "a gradient, or None, for each of them"
        )
    for x, dx in zip(inputs, gradients, strict=True):
        if dx is not None and getattr(dx, "shape", None) != x.shape:  # or it would be broadcast
            got = tuple(dx.shape) if hasattr(dx, "shape") else f"a {type(dx).__name__}"
            raise InputError(f"backward gave {got} for the input {tuple(x.shape)}; match its shape")
    return result
