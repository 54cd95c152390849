"""Convolution layers."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from nnx.arrays import Array, Shape
from nnx.kernels.conv import conv, conv_backward, conv_transpose, conv_transpose_backward
from nnx.layers.alignment import align, spread_mask
from nnx.layers.base import Backward, Initializer, Layer, Scope
from nnx.layers.initializers import find_initializer, zeros
from nnx.layers.sequences import blank, refuse_stream
from nnx.layers.sliding import (
    Padding,
    Sizes,
    check_padding,
    check_sizes,
    group_width,
    spatial,
    transposed_window,
    window_on,
)
from nnx.validate import check_count, check_flag, refuse


@dataclass(frozen=True)
class Conv(Layer):
    """Convolution over any number of spatial axes."""

    axes: ClassVar[int]
    paddings: ClassVar[tuple[str, ...]] = ("valid", "same")

    filters: int
    kernel_size: Sizes
    stride: Sizes = 1
    padding: Padding = "valid"
    _: KW_ONLY
    dilation: Sizes = 1
    groups: int = 1
    bias: bool = True
    init: str | Initializer = "xavier"

    def __post_init__(self) -> None:
        check_count(self, "filters", "groups")
        check_sizes(self, self.axes, "kernel_size", "stride", "dilation")
        check_padding(self, self.axes, *self.paddings)
        check_flag(self, "bias")
        find_initializer(self.init)
        if self.filters % self.groups:
            raise refuse(self, "groups", f"a divisor of the {self.filters} filters")

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        xp = scope.xp
        x = spatial(scope, x, self.axes)
        window = window_on(x, self.kernel_size, self.stride, self.dilation, self.padding)
        w, b = self._weights(scope, x, window.size)
        reach = (window.size[0] - 1) * window.dilation[0]
        if window.padding != ((reach, 0),) or window.stride != (1,):
            refuse_stream(scope, "use Conv1D with padding='causal' and stride 1")
        aligned = align(scope, x, window, self.padding == "same")
        x, window = aligned.x, aligned.window
        if scope.streaming:  # the latest inputs take the place of the causal padding
            x, window = _after_history(scope, x, reach), window._replace(padding=((0, 0),))
        history = x.shape[1] - aligned.x.shape[1]

        def backward(dy: Array) -> Array:
            dx, dw, db = conv_backward(xp, x, w, window, dy)
            scope.add_grad("weight", dw)
            if self.bias:
                scope.add_grad("bias", db)
            return aligned.backward(scope, dx[:, history:, ...])

        y = conv(xp, x, w, b, window)
        return (y if aligned.mask is None else scope.with_mask(y, aligned.output_mask)), backward

    def _weights(self, scope: Scope, x: Array, size: Shape) -> tuple[Array, Array | None]:
        shape = (*size, group_width(x, self.groups), self.filters)
        w = scope.param("weight", shape, find_initializer(self.init))
        return w, scope.param("bias", (self.filters,), zeros) if self.bias else None


def _after_history(scope: Scope, x: Array, steps: int) -> Array:
    """`x`, after that many of the steps that came before it in the stream."""
    if steps == 0:
        return x
    rows, length, channels = x.shape
    first = scope.xp.zeros((rows, steps, channels), dtype=x.dtype, device=x.device)
    x = scope.xp.concat([scope.carried("inputs", first), x], axis=1)
    scope.carry("inputs", x[:, length:, :])
    return x


@dataclass(frozen=True)
class Conv1D(Conv):
    """Slides filters along (rows, time, channels), giving (rows, positions, filters).

    The settings are those of `Conv2D`. `padding="causal"` pads only at the start, so that no
    output sees a later input. A padded row gives what it would without the padding at its ends;
    padded steps between real ones count as zeros.
    """

    axes = 1
    paddings = ("valid", "same", "causal")


@dataclass(frozen=True)
class Conv2D(Conv):
    """Slides filters over (rows, height, width, channels), giving (rows, *positions, filters).

    `kernel_size`, `stride` and `dilation` are a number or one for each axis. `padding` adds
    zeros: `"valid"` none, `"same"` enough for `ceil(length / stride)` outputs, or a number for
    all sides, or for each axis a number or `(before, after)`. Channels and filters are split into
    `groups` that do not mix. The weight is (*kernel_size, channels / groups, filters).
    """

    axes = 2


@dataclass(frozen=True)
class ConvTranspose(Conv):
    """Transposed convolution over any number of spatial axes."""

    _: KW_ONLY
    output_padding: Sizes = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, self.axes, "output_padding", least=0)

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Backward]:
        refuse_stream(scope)
        xp, x = scope.xp, spatial(scope, x, self.axes)
        window, space = transposed_window(
            x, self.kernel_size, self.stride, self.dilation, self.padding, self.output_padding
        )
        w, b = self._weights(scope, x, window.size)
        mask = scope.mask(x) if self.axes == 1 else None
        x = blank(scope, x, mask)

        def backward(dy: Array) -> Array:
            dx, dw, db = conv_transpose_backward(xp, x, w, window, dy)
            scope.add_grad("weight", dw)
            if self.bias:
                scope.add_grad("bias", db)
            return blank(scope, dx, mask)

        y = conv_transpose(xp, x, w, b, window, space)
        if mask is None:
            return y, backward
        return scope.with_mask(y, spread_mask(xp, mask, window.stride[0], space[0])), backward


@dataclass(frozen=True)
class ConvTranspose1D(ConvTranspose):
    """`ConvTranspose2D` for (rows, time, channels).

    A padded row gives what it would without the padding at its ends; padded steps between real
    ones count as zeros.
    """

    axes = 1


@dataclass(frozen=True)
class ConvTranspose2D(ConvTranspose):
    """Enlarges (rows, height, width, channels): each pixel adds a patch, `stride` from the next.

    It undoes the change of shape of a `Conv2D` with the same settings, so `padding` crops the
    output: `"valid"` not at all, and `"same"` to `length * stride`. `output_padding` lengthens
    each axis at its end. The weight is (*kernel_size, channels / groups, filters).
    """

    axes = 2
