"""What an optimizer is, and the clipping and weight decay that go with any of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.errors import InputError
from nnx.layers.base import is_within
from nnx.optim.schedules import Schedule
from nnx.validate import check_flag, check_number, refuse


@dataclass(frozen=True)
class Optimizer(ABC):
    """A frozen dataclass of settings with two methods. Its variables are kept by the model.

    Each step, in this order: gradients are limited to `±clip_value`, then scaled so that their
    joint length is at most `clip_norm`; weights shrink by the fraction `rate * weight_decay`
    (vectors too, unless `decay_biases` is False); and `update` runs. The rate is `lr` times the
    factor that `schedule` gives for the step.

    `lr_factors`, such as `{"0": 0.1, "2.bias": 2}`, multiplies the rate of the weights at or
    under each path. The longest path that fits a weight decides. `update` is then called once for
    each factor, with the gradients of its weights.
    """

    counters: ClassVar[tuple[str, ...]] = ()
    """Names of state that counts the steps of all weights at once. A weight that is frozen falls
    out of step, so the model gives it a copy of each, `"name/path"`, for `update` to prefer."""

    lr: float = 1e-3
    _: KW_ONLY
    schedule: Schedule | None = None
    weight_decay: float = 0.0
    decay_biases: bool = True
    clip_norm: float | None = None
    clip_value: float | None = None
    lr_factors: Mapping[Any, float] | Sequence[tuple[str, float]] | None = None

    def __post_init__(self) -> None:
        check_number(self, "lr", "[0, inf)")
        check_number(self, "weight_decay", "[0, inf)")
        check_flag(self, "decay_biases")
        for name in ("clip_norm", "clip_value"):
            if getattr(self, name) is not None:
                check_number(self, name, "(0, inf)")
        if self.schedule is not None and not callable(self.schedule):
            raise refuse(self, "schedule", "a schedule such as nnx.Cosine(steps)")
        object.__setattr__(self, "lr_factors", _read_factors(self))

    @abstractmethod
    def init(self, params: Arrays) -> Arrays:
        """The first state, as named NumPy arrays, for parameters given as NumPy arrays."""

    @abstractmethod
    def update(
        self, xp: Namespace, grads: Arrays, state: Arrays, params: Arrays
    ) -> tuple[Arrays, Arrays]:
        """New values of the parameters in `grads`, and of the state that changed.

        `state["lr"]` is this step's rate.
        """


def _read_factors(optimizer: Optimizer) -> tuple[tuple[str, float], ...] | None:
    """`lr_factors` as sorted pairs, which can be hashed, and in which a path follows its parent."""
    given = optimizer.lr_factors
    error = refuse(optimizer, "lr_factors", "a dict from paths to numbers of 0 or more")
    try:
        factors = dict(() if given is None else given)
    except (TypeError, ValueError):
        raise error from None
    if not all(isinstance(x, Real) and 0 <= float(x) < math.inf for x in factors.values()):
        raise error
    return tuple(sorted((str(path), float(x)) for path, x in factors.items())) or None


def own_counters(optimizer: Optimizer, paths: Iterable[str]) -> dict[str, str]:
    """The variable that each of these weights would have for each counter, and what it copies."""
    return {f"{name}/{path}": name for path in paths for name in optimizer.counters}


def first_state(optimizer: Optimizer, params: Arrays, apart: Iterable[str]) -> Arrays:
    """`optimizer.init`, with counters of their own for the weights at the paths `apart`."""
    state = optimizer.init(params)
    return state | {own: state[name] for own, name in own_counters(optimizer, apart).items()}


def state_specs(
    optimizer: Optimizer, params: Mapping[str, Spec], names: Collection[str]
) -> dict[str, Spec]:
    """The specs of `first_state`, with those of the weights' own counters that are in `names`."""
    zeros = {path: np.broadcast_to(np.zeros((), x.dtype), x.shape) for path, x in params.items()}
    apart = [
        path for path in params if any(own in names for own in own_counters(optimizer, [path]))
    ]
    state = first_state(optimizer, zeros, apart)
    return {name: Spec(x.shape, x.dtype.name) for name, x in state.items()}


def descend(
    xp: Namespace, optimizer: Optimizer, grads: Arrays, state: Arrays, params: Arrays, wide: Any
) -> tuple[Arrays, Arrays]:
    """`optimizer.update`, after its clipping and weight decay, at the rate of each weight.

    The gradients' squares are summed in the dtype `wide`, so that huge ones do not overflow.
    """
    if optimizer.clip_value is not None:
        grads = {path: _limit(xp, grad, optimizer.clip_value) for path, grad in grads.items()}
    if optimizer.clip_norm is not None:
        norm = xp.sqrt(sum(xp.sum(xp.square(xp.astype(grad, wide))) for grad in grads.values()))
        scale = xp.astype(_limit(xp, optimizer.clip_norm / (norm + 1e-6), 1.0), state["lr"].dtype)
        grads = {path: grad * scale for path, grad in grads.items()}
    if optimizer.lr_factors is None:
        return _decay_and_update(xp, optimizer, grads, state, params)
    new_params: Arrays = {}
    new_state: Arrays = {}
    for factor, group in _by_factor(dict(optimizer.lr_factors), grads, params).items():
        scaled = state | {"lr": state["lr"] * factor}
        group_params, group_state = _decay_and_update(xp, optimizer, group, scaled, params)
        new_params |= {path: group_params[path] for path in group}
        # An `update` may hand back state that it left alone, which must not undo another group's.
        new_state |= {name: x for name, x in group_state.items() if x is not scaled.get(name)}
    return new_params, new_state


def _by_factor(factors: dict[str, float], grads: Arrays, params: Arrays) -> dict[float, Arrays]:
    for root in factors:
        if not any(is_within(path, (root,)) for path in params):
            raise InputError(
                f"lr_factors: there is no weight at or under {root!r}; "
                f"use the start of a path in {list(params)}"
            )
    groups: dict[float, Arrays] = {}
    for path, grad in grads.items():
        fitting = [factor for root, factor in factors.items() if is_within(path, (root,))]
        groups.setdefault(fitting[-1] if fitting else 1.0, {})[path] = grad
    return groups


def _decay_and_update(
    xp: Namespace, optimizer: Optimizer, grads: Arrays, state: Arrays, params: Arrays
) -> tuple[Arrays, Arrays]:
    if optimizer.weight_decay:
        kept = 1 - state["lr"] * optimizer.weight_decay
        params = {
            path: param * kept if optimizer.decay_biases or param.ndim > 1 else param
            for path, param in params.items()
        }
    return optimizer.update(xp, grads, state, params)


def _limit(xp: Namespace, x: Array, bound: float) -> Array:
    return xp.where(x > bound, bound, xp.where(x < -bound, -bound, x))
