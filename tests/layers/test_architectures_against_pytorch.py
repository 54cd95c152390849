"""Outputs and gradients of randomly configured layers equal PyTorch's, in float64."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nnx
from tests.contract import test_layers as contract
from tests.contract.targets import COMPILED
from tests.contract.torch_architectures import case

pytestmark = pytest.mark.torch


def up_to(most, least=1):
    return st.integers(least, most)


def per_axis(axes, values):
    return st.tuples(*[values] * axes)


def check(layers, x):
    contract.test_matches_pytorch(case("random", layers, x))


@st.composite
def convolutions(draw):
    axes, groups = draw(up_to(2)), draw(up_to(3))
    size, stride, dilation = (draw(per_axis(axes, up_to(most))) for most in (4, 4, 3))
    words = st.sampled_from(["valid", "same", "causal"][: 4 - axes])
    padding = draw(words | per_axis(axes, per_axis(2, up_to(5, 0))))
    layer = (nnx.Conv1D, nnx.Conv2D)[axes - 1](
        groups * draw(up_to(3)),
        size,
        stride,
        padding,
        dilation=dilation,
        groups=groups,
        bias=draw(st.booleans()),
    )
    least = [(k - 1) * d + 1 for k, d in zip(size, dilation, strict=True)]
    if padding in ("same", "causal"):
        least = [1] * axes
    elif padding != "valid":
        least = [max(span - sum(pads), 1) for span, pads in zip(least, padding, strict=True)]
    space = [n + draw(up_to(5, 0)) for n in least]
    return [layer], (draw(up_to(2)), *space, groups * draw(up_to(3)))


@st.composite
def pools(draw):
    kind = draw(
        st.sampled_from([nnx.MaxPool1D, nnx.MaxPool2D, nnx.AveragePool1D, nnx.AveragePool2D])
    )
    size = draw(per_axis(kind.axes, up_to(4)))
    stride = draw(st.none() | per_axis(kind.axes, up_to(4)))
    margins = st.tuples(*(per_axis(2, up_to(k - 1, 0)) for k in size))
    layer = kind(size, stride, draw(st.sampled_from(["valid", "same"]) | margins))
    shape = (draw(up_to(2)), *(k + draw(up_to(6, 0)) for k in size), draw(up_to(3)))
    # Few distinct values make ties, which PyTorch also gives to the first.
    return [layer], np.random.default_rng(0).integers(-3, 2, shape).astype(float)


@st.composite
def sequences(draw, layers, width):
    """The layers on a batch of sequences, with or without padding in random places."""
    rng = np.random.default_rng(draw(up_to(99)))
    x = rng.normal(size=(draw(up_to(3)), draw(up_to(6)), width))
    if draw(st.booleans()):
        return layers, x
    real = rng.random((*x.shape[:2], 1)) < 0.7
    real[0, -1] = True
    return [nnx.Masking(), *layers], x * real


@st.composite
def recurrences(draw):
    def layer(return_sequences):
        kind, units = draw(st.sampled_from([nnx.RNN, nnx.GRU, nnx.LSTM])), draw(up_to(5))
        direction = draw(st.sampled_from(["forwards", "backwards", "both"]))
        one = kind(units, return_sequences, reverse=direction == "backwards")
        return nnx.Bidirectional(one) if direction == "both" else one

    layers = [layer(True) for _ in range(draw(up_to(1, 0)))] + [layer(draw(st.booleans()))]
    return draw(sequences(layers, draw(up_to(4))))


@st.composite
def transformers(draw):
    heads, causal, bias = draw(up_to(3)), draw(st.booleans()), draw(st.booleans())
    choices = (
        [[], [nnx.PositionEmbedding(6)], [nnx.SinusoidalPositions()]],
        [
            [nnx.MultiHeadAttention(heads, causal, bias=bias)],
            [nnx.TransformerBlock(heads, draw(up_to(7)), causal)],
        ],
        [[], [nnx.GlobalAveragePool()], [nnx.GlobalMaxPool()]],
    )
    layers = [layer for choice in choices for layer in draw(st.sampled_from(choice))]
    return draw(sequences(layers, heads * draw(up_to(5, 3))))


@st.composite
def transposed_convolutions(draw):
    axes, groups = draw(up_to(2)), draw(up_to(3))
    size, stride, dilation = (draw(per_axis(axes, up_to(most))) for most in (4, 4, 3))
    padding = draw(st.sampled_from(["valid", "same"]) | per_axis(axes, per_axis(2, up_to(3, 0))))
    layer = (nnx.ConvTranspose1D, nnx.ConvTranspose2D)[axes - 1](
        groups * draw(up_to(3)),
        size,
        stride,
        padding,
        output_padding=draw(per_axis(axes, up_to(3, 0))),
        dilation=dilation,
        groups=groups,
        bias=draw(st.booleans()),
    )
    least = [1] * axes
    if not isinstance(padding, str):
        least = [1 + math.ceil(sum(pads) / s) for pads, s in zip(padding, stride, strict=True)]
    space = [n + draw(up_to(3, 0)) for n in least]
    return [layer], (draw(up_to(2)), *space, groups * draw(up_to(3)))


@st.composite
def upsamplings(draw):
    kind = draw(st.sampled_from([nnx.Upsample1D, nnx.Upsample2D]))
    layer = kind(draw(per_axis(kind.axes, up_to(4))), draw(st.sampled_from(["nearest", "linear"])))
    return [layer], draw(per_axis(kind.axes + 2, up_to(4)))


@st.composite
def norms(draw):
    groups = draw(up_to(3))
    norm, width = (
        draw(st.sampled_from([nnx.GroupNorm(groups), nnx.RMSNorm()])),
        groups * draw(up_to(5, 3)),
    )
    if draw(st.booleans()):
        return [norm], (*draw(st.lists(up_to(4), min_size=1, max_size=3)), width)
    last = draw(st.sampled_from([[], [nnx.FirstStep()], [nnx.LastStep()]]))
    return draw(sequences([norm, *last], width))


@st.composite
def grouped_attentions(draw):
    key_heads = draw(up_to(3))
    layer = nnx.MultiHeadAttention(
        key_heads * draw(up_to(3)),
        draw(st.booleans()),
        key_heads=key_heads,
        rotary=draw(st.booleans()),
        rotary_base=draw(st.sampled_from([10, 1e4])),
        bias=draw(st.booleans()),
    )
    return draw(sequences([layer], layer.heads * 2 * draw(up_to(3))))


@settings(max_examples=100)
@given(transposed_convolutions())
def test_transposed_convolution(example):
    check(*example)


@settings(max_examples=150)
@given(upsamplings() | norms() | grouped_attentions())
def test_upsampling_norms_and_grouped_attention(example):
    check(*example)


@settings(max_examples=150)
@given(convolutions())
def test_convolution(example):
    check(*example)


@settings(max_examples=100)
@given(pools())
def test_pooling(example):
    check(*example)


@settings(max_examples=50)
@given(recurrences())
def test_recurrence(example):
    check(*example)


@settings(max_examples=50)
@given(transformers())
def test_attention(example):
    check(*example)


@settings(max_examples=70)
@given(
    convolutions()
    | pools()
    | recurrences()
    | transformers()
    | transposed_convolutions()
    | upsamplings()
    | norms()
    | grouped_attentions()
)
def test_compiled_code_gives_the_same(example):
    agrees = contract.test_agrees_with_numpy_in_float64_and_keeps_the_dtype
    agrees(case("random", *example), COMPILED, "float64")
