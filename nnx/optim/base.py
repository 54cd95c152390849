"""What an optimizer is, and the clipping and weight decay that go with any of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.optim.schedules import Schedule
from nnx.validate import check_flag, check_number, refuse


@dataclass(frozen=True)
class Optimizer(ABC):
    """A frozen dataclass of settings with two methods. Its variables are kept by the model.

    Each step, in this order: gradients are limited to `±clip_value`, then scaled so that their
    joint length is at most `clip_norm`; weights shrink by the fraction `rate * weight_decay`
    (vectors too, unless `decay_biases` is False); and `update` runs. The rate is `lr` times the
    factor that `schedule` gives for the step.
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

    def __post_init__(self) -> None:
        check_number(self, "lr", "[0, inf)")
        check_number(self, "weight_decay", "[0, inf)")
        check_flag(self, "decay_biases")
        for name in ("clip_norm", "clip_value"):
            if getattr(self, name) is not None:
                check_number(self, name, "(0, inf)")
        if self.schedule is not None and not callable(self.schedule):
            raise refuse(self, "schedule", "a schedule such as nnx.Cosine(steps)")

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
    """`optimizer.update`, after its clipping and weight decay.

    The gradients' squares are summed in the dtype `wide`, so that huge ones do not overflow.
    """
    if optimizer.clip_value is not None:
        grads = {path: _limit(xp, grad, optimizer.clip_value) for path, grad in grads.items()}
    if optimizer.clip_norm is not None:
        norm = xp.sqrt(sum(xp.sum(xp.square(xp.astype(grad, wide))) for grad in grads.values()))
        scale = xp.astype(_limit(xp, optimizer.clip_norm / (norm + 1e-6), 1.0), state["lr"].dtype)
        grads = {path: grad * scale for path, grad in grads.items()}
    if optimizer.weight_decay:
        kept = 1 - state["lr"] * optimizer.weight_decay
        params = {
            path: param * kept if optimizer.decay_biases or param.ndim > 1 else param
            for path, param in params.items()
        }
    return optimizer.update(xp, grads, state, params)


def _limit(xp: Namespace, x: Array, bound: float) -> Array:
    return xp.where(x > bound, bound, xp.where(x < -bound, -bound, x))
