"""Lets a formula say what its derivative is, where following its operations would go wrong."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from nnx.arrays import Array, Namespace

Formula = TypeVar("Formula", bound=Callable[..., Any])
Slope = Callable[..., Array]
"""`(xp, result, *arguments) -> the slope of each element of the result by one argument`."""


def with_slopes(*slopes: Slope) -> Callable[[Formula], Formula]:
    """Decorates an elementwise `formula(xp, *arguments)` with a slope for each argument.

    A stable form that uses `abs` or `maximum` has a false kink at 0, which these slopes avoid.
    They are differentiated in their turn. The formula's values and compiled code are unchanged.
    """

    def decorate(formula: Formula) -> Formula:
        @functools.wraps(formula)
        def sloped(xp: Namespace, *arguments: Array) -> Array:
            return declare_slopes(formula(xp, *arguments), slopes, arguments)

        return cast(Formula, sloped)

    return decorate


def declare_slopes(y: Array, slopes: tuple[Slope, ...], arguments: tuple[Array, ...]) -> Array:
    """`y`, whose derivatives are taken only by `arguments`. Eager arrays have no use for them."""
    native = getattr(y, "nnx_with_slopes", None)
    return native(slopes, arguments) if native else y


def stop_gradient(x: Array) -> Array:
    """`x`, as a constant to every derived backward pass and derivative."""
    return declare_slopes(x, (), ())
