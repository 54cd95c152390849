"""Learning-rate schedules: factors that depend on the step, worked out inside the step."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from nnx.arrays import Array, Namespace
from nnx.validate import check_count, check_number, refuse

Schedule: TypeAlias = Callable[[Namespace, Array], Array]
"""`schedule(xp, step)` is the factor for `lr`. `step` is a floating-point array, 0 at first."""


@dataclass(frozen=True)
class StepDecay:
    """Multiplies the rate by `factor` after each `every` steps."""

    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_count(self, "every")
        check_number(self, "factor", "(0, 1]")

    def __call__(self, xp: Namespace, step: Array) -> Array:
        return xp.exp(xp.floor((step + 0.5) / self.every) * math.log(self.factor))


@dataclass(frozen=True)
class Cosine:
    """Lowers the factor from 1 to `final` along half a cosine over `steps` steps, then holds it."""

    steps: int
    final: float = 0.0

    def __post_init__(self) -> None:
        check_count(self, "steps")
        check_number(self, "final", "[0, 1]")

    def __call__(self, xp: Namespace, step: Array) -> Array:
        angle = xp.where(step < self.steps, step * (math.pi / self.steps), math.pi)
        return self.final + (1 - self.final) / 2 * (1 + xp.cos(angle))


@dataclass(frozen=True)
class Warmup:
    """Raises the factor evenly to 1 over `steps` steps. The schedule `then` starts after that."""

    steps: int
    _: KW_ONLY
    then: Schedule | None = None

    def __post_init__(self) -> None:
        check_count(self, "steps")
        if self.then is not None and not callable(self.then):
            raise refuse(self, "then", "a schedule such as nnx.Cosine(steps)")

    def __call__(self, xp: Namespace, step: Array) -> Array:
        after = 1.0 if self.then is None else self.then(xp, step - self.steps)
        return xp.where(step < self.steps, (step + 1) / self.steps, after)
