"""Checks of the settings of layers, losses and the like, which are stored as plain values."""

import math
import os
from numbers import Integral, Real
from typing import Any

import numpy as np

from nnx.arrays import Shape
from nnx.errors import InputError


def refuse(owner: object, name: str, expected: str) -> InputError:
    got = getattr(owner, name)
    return InputError(f"{type(owner).__name__}: {name} must be {expected}, got {got!r}")


def check_count(owner: object, *names: str, least: int = 1) -> None:
    """Each named field must be a whole number."""
    for name in names:
        value = getattr(owner, name)
        if not _is_whole(value) or value < least:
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


def check_kind(name: str, value: Any, kind: type, example: str) -> None:
    if value is not None and not isinstance(value, kind):
        raise InputError(f"{name}: expected an object such as nnx.{example}, got {value!r}")


def read_dtype(given: Any) -> str:
    """The name of a model's dtype."""
    try:
        name = None if given is None else np.dtype(given).name
    except TypeError:
        name = None
    if name != "float32" and name != "float64":
        raise InputError(
            f"dtype: expected 'float32' or 'float64', got {given!r}; "
            "narrower types cannot hold an optimizer's small numbers"
        )
    return name


def row_shape(given: Any) -> Shape:
    """`input_shape` as a tuple. A number stands for that many features."""
    shape = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(_is_whole(length) and length > 0 for length in shape):
        raise InputError(
            f"input_shape: expected the shape of one row, such as (28, 28, 1), got {given!r}; "
            "leave out the axis of rows"
        )
    return tuple(map(int, shape))


def read_seed(seed: Any) -> int:
    """`seed`, or a fresh one for None."""
    if seed is None:
        return int.from_bytes(os.urandom(6))  # few enough bits for any JSON reader
    if not _is_whole(seed) or seed < 0:
        raise InputError(f"seed: expected a whole number of 0 or more, got {seed!r}")
    return int(seed)


def _is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
