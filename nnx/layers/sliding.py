"""The settings and inputs that convolution and pooling layers share."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, TypeAlias

from nnx.arrays import Array, Shape
from nnx.errors import InputError
from nnx.kernels.windows import Window
from nnx.layers.base import Scope, floating
from nnx.validate import refuse

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

AXES = {1: "time", 2: "height, width"}


def check_sizes(owner: object, axes: int, *names: str, least: int = 1) -> None:
    """Each named field must be a whole number or one for each axis, and becomes the latter."""
    for name in names:
        sizes = _whole_numbers(getattr(owner, name), axes, least)
        if sizes is None:
            raise refuse(owner, name, f"a whole number of at least {least}, or a tuple of {axes}")
        object.__setattr__(owner, name, sizes)


def check_padding(owner: Any, axes: int, *words: str) -> None:
    """`owner.padding` must be one of `words`, or becomes a `(before, after)` for each axis."""
    given = owner.padding
    if isinstance(given, str) and given in words:
        return
    pairs = tuple(_whole_numbers(entry, 2, 0) for entry in _each(given, axes))
    if len(pairs) != axes or None in pairs:
        expected = f"one of {list(words)}, a whole number, or {axes} of n or (before, after)"
        raise refuse(owner, "padding", expected)
    object.__setattr__(owner, "padding", pairs)


def spatial(scope: Scope, x: Array, axes: int) -> Array:
    """`x`, which must have `axes` spatial axes and then channels, in the model's dtype."""
    if x.ndim != axes + 2 or 0 in x.shape[1:]:
        raise InputError(
            f"expected (rows, {AXES[axes]}, channels), got shape {tuple(x.shape)}; channels come "
            "last, and a single channel needs its own axis: x[..., None]"
        )
    return floating(scope, x)


def group_width(x: Array, groups: int) -> int:
    """How many of the channels of `x` are in each group."""
    if x.shape[-1] % groups:
        raise InputError(
            f"cannot split {x.shape[-1]} channels into {groups} groups; "
            "set groups to a divisor of the channels"
        )
    return x.shape[-1] // groups


def window_on(x: Array, size: Any, stride: Any, dilation: Any, padding: Any) -> Window:
    """The window that checked settings describe on the input `x`."""
    space: Shape = tuple(x.shape[1:-1])
    spans = _spans(size, dilation)
    if padding == "valid":
        padding = [(0, 0)] * len(space)
    elif padding == "causal":
        padding = [(span - 1, 0) for span in spans]
    elif padding == "same":  # enough for ceil(length / stride) outputs; an odd one goes after
        axes = zip(space, spans, stride, strict=True)
        totals = [max((n - 1) // s * s + span - n, 0) for n, span, s in axes]
        padding = [(total // 2, total - total // 2) for total in totals]
    if any(n + sum(pads) < span for n, pads, span in zip(space, padding, spans, strict=True)):
        raise InputError(
            f"a window that spans {spans} does not fit in (rows, {AXES[len(space)]}, channels) = "
            f"{tuple(x.shape)}; use a smaller window or padding='same', and put channels last"
        )
    return Window(size, stride, dilation, tuple(padding))


def transposed_window(
    x: Array, size: Any, stride: Any, dilation: Any, padding: Any, output_padding: Any
) -> tuple[Window, Shape]:
    """The window of the convolution that gives the shape of `x`, and the space that it reads."""
    margins, space = [], []
    for axis, span in enumerate(_spans(size, dilation)):
        if padding == "same":  # a window shorter than its stride leaves a gap at the end
            before = max(span - stride[axis], 0) // 2
            after = span - stride[axis] - before
        else:
            before, after = (0, 0) if padding == "valid" else padding[axis]
        after -= output_padding[axis]
        margins.append((before, after))
        space.append((x.shape[axis + 1] - 1) * stride[axis] + span - before - after)
    if min(space) < 1:
        raise InputError(
            f"a padding of {padding} does not fit in the output for {tuple(x.shape)}; "
            "it crops the output of a transposed convolution, so use less"
        )
    return Window(size, stride, dilation, tuple(margins)), tuple(space)


def _spans(size: Shape, dilation: Shape) -> Shape:
    return tuple((k - 1) * d + 1 for k, d in zip(size, dilation, strict=True))


def _each(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value] * count


def _whole_numbers(value: Any, count: int, least: int) -> Shape | None:
    entries = _each(value, count)
    whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in entries)
    fits = whole and len(entries) == count and min(entries) >= least
    return tuple(map(int, entries)) if fits else None
