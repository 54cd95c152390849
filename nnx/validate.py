"""Checks of the settings of layers, losses and the like, which are stored as plain values."""

import math
from numbers import Integral, Real

import numpy as np

from nnx.errors import InputError


def refuse(owner: object, name: str, expected: str) -> InputError:
    got = getattr(owner, name)
    return InputError(f"{type(owner).__name__}: {name} must be {expected}, got {got!r}")


def check_count(owner: object, *names: str, least: int = 1) -> None:
    """Each named field must be a whole number."""
    for name in names:
        value = getattr(owner, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise refuse(owner, name, f"a whole number of at least {least}")
        object.__setattr__(owner, name, int(value))


def check_number(owner: object, name: str, interval: str = "(-inf, inf)") -> None:
    """The field must lie in an interval written as in mathematics, such as `"[0, 1)"`."""
    given = getattr(owner, name)
    value = float(given) if isinstance(given, Real) and not isinstance(given, bool) else math.nan
    low, high = map(float, interval[1:-1].split(","))
    above = value >= low if interval[0] == "[" else value > low
    below = value <= high if interval[-1] == "]" else value < high
    if not (above and below):
        raise refuse(owner, name, f"a number in {interval}")
    object.__setattr__(owner, name, value)  # a NumPy float64 would promote float32 arrays


def check_flag(owner: object, *names: str) -> None:
    """Each named field must be True or False."""
    for name in names:
        if not isinstance(getattr(owner, name), bool | np.bool_):
            raise refuse(owner, name, "True or False")
        object.__setattr__(owner, name, bool(getattr(owner, name)))


def check_choice(owner: object, name: str, *choices: str) -> None:
    if not isinstance(getattr(owner, name), str) or getattr(owner, name) not in choices:
        raise refuse(owner, name, f"one of {list(choices)}")


def is_built_in(part: object) -> bool:
    """Whether a layer or loss is one of nnx's own, so that its behaviour is known."""
    return type(part).__module__.startswith("nnx.")
