"""Attention over a context, and a recurrence from a given state."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.errors import InputError
from nnx.layers.base import Pass, Scope
from tests.contract import torch_architectures as oracles
from tests.contract.harness import assert_close
from tests.layers.custom import Decoding


def run(layer, inputs, masks=()):
    """The output, its gradient, and the variables and inputs as tensors beside their gradients."""
    import torch

    rng = np.random.default_rng(0)
    shared = Pass(
        np, np.dtype(float), "cpu", {}, {}, create=lambda _, v: rng.normal(size=v.shape) / 2
    )
    scope = Scope(shared)
    given = [scope.with_mask(x, mask) for x, mask in zip(inputs, masks, strict=False)]
    y, backward = scope.run(0, layer, *given, *inputs[len(given) :])
    dy = rng.normal(size=y.shape)
    gradients = [*backward(dy), *(shared.grads[path] for path in shared.params)]
    tensors = [torch.tensor(x, requires_grad=True) for x in (*inputs, *shared.params.values())]
    names = (path.removeprefix("0.") for path in shared.params)

    def check(expected):
        assert_close(y, expected.detach().numpy(), "float64")
        expected.backward(torch.tensor(dy))
        for gradient, tensor in zip(gradients, tensors, strict=True):
            assert_close(gradient, tensor.grad.numpy(), "float64")

    return tensors[: len(inputs)], dict(zip(names, tensors[len(inputs) :], strict=True)), check


@pytest.mark.torch
@pytest.mark.parametrize("seed", range(20))
def test_attention_over_a_padded_context_matches_pytorch(seed):
    import torch

    rng = np.random.default_rng(seed)
    rows, length, steps, features, key_heads, group, width = rng.integers(1, 4, 7).tolist()
    layer = nnx.MultiHeadAttention(key_heads * group, key_heads=key_heads, bias=seed % 3 > 0)
    inputs = [
        rng.normal(size=s) for s in ((rows, length, layer.heads * width), (rows, steps, features))
    ]
    real = rng.random((rows, steps)) < 0.7 if seed % 2 else None
    (x, context), p, check = run(layer, inputs, [None, real])
    real = None if real is None else torch.tensor(real)
    check(oracles.general_attention(torch, layer, x, p, real, context))


@pytest.mark.torch
def test_a_block_with_a_context_is_pytorchs_decoder_layer():
    import torch

    rng, real = np.random.default_rng(0), np.array([[1, 1, 0], [0, 1, 1]], bool)
    inputs = [rng.normal(size=(2, 4, 6)), rng.normal(size=(2, 3, 6))]
    (x, context), p, check = run(nnx.TransformerBlock(2, 5, True), inputs, [None, real])
    module = torch.nn.TransformerDecoderLayer(
        6, 2, 5, 0.0, "gelu", batch_first=True, norm_first=True
    )
    weights = {}
    for theirs, ours in {"self_attn": "attention", "multihead_attn": "context_attention"}.items():
        own = oracles.attention_weights(torch, oracles.within(p, f"{ours}."))
        weights |= {f"{theirs}.{name}": value for name, value in own.items()}
    names = {"norm1": "attention_norm", "norm2": "context_norm", "norm3": "hidden_norm"}
    for theirs, ours in (names | {"linear1": "expand", "linear2": "contract"}).items():
        weights |= {f"{theirs}.{name}": v.t() for name, v in oracles.within(p, f"{ours}.").items()}
    later = torch.ones(4, 4, dtype=bool).triu(1)
    masks = {"tgt_mask": later, "memory_key_padding_mask": torch.tensor(~real)}
    check(torch.func.functional_call(module, weights, (x, context), masks))


@pytest.mark.torch
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize(("kind", "parts"), [("RNN", 1), ("GRU", 1), ("LSTM", 1), ("LSTM", 2)])
def test_a_first_state_matches_pytorch(kind, parts, sequences):
    import torch

    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(2, 5, 4)), *rng.normal(size=(parts, 2, 3))]
    (x, h, *c), p, check = run(getattr(nnx, kind)(3, sequences), inputs)
    weights = {"weight_ih_l0": p["weight"].T, "weight_hh_l0": p["recurrent_weight"].T}
    weights |= {"bias_ih_l0": p["bias"], "bias_hh_l0": p.get("recurrent_bias", 0 * p["bias"])}
    first = (h[None], (c[0] if c else 0 * h)[None]) if kind == "LSTM" else h[None]
    module = getattr(torch.nn, kind)(4, 3, batch_first=True)
    hs, _ = torch.func.functional_call(module, weights, (x, first))
    check(hs if sequences else hs[:, -1])


@dataclass(frozen=True)
class Learned(nnx.Layer):
    """Gives a layer a parameter as its further array, the same for each row."""

    layer: nnx.Layer
    shape: tuple

    def forward(self, scope, x):
        xp, value = scope.xp, scope.param("value", self.shape, nnx.Normal())
        y, backward = scope.run(
            "inner", self.layer, x, xp.broadcast_to(value, (x.shape[0], *self.shape))
        )

        def with_value(dy):
            dx, dvalue = backward(dy)
            scope.add_grad("value", xp.sum(dvalue, axis=0))
            return dx

        return y, with_value


IDS = np.array([[3, 1, 4, 1, 5, 2], [0, 0, 2, 0, 1, 6]])
LEARNED = [
    Learned(nnx.LSTM(4, True), (4,)),
    Learned(nnx.TransformerBlock(2, 5, True, key_heads=1, rotary=True, dropout=0.1), (3, 2)),
]


def model_of(*layers):
    options = {"loss": nnx.CrossEntropy(), "optimizer": nnx.SGD(0.1), "dtype": "float64", "seed": 0}
    return nnx.Model([nnx.Embedding(7, 4, padding_id=0), *layers, nnx.Dense(7)], **options)


@pytest.mark.parametrize("layer", LEARNED, ids=["state", "context"])
def test_streams_and_generation_give_what_whole_sequences_give(layer):
    model = model_of(layer)
    whole, stream = model(IDS), model.stream(context=6)
    pieces = [stream(piece) for piece in np.split(IDS, 3, axis=1)]
    assert_close(np.concatenate(pieces, axis=1), whole, "float64")
    ids = model.generate(IDS[0, :3], 3, temperature=0, context=6)
    logits = model([[*IDS[0, :3], *ids[:2]]])[0, 2:, 1:]
    assert ids.tolist() == (logits.argmax(axis=-1) + 1).tolist()


def test_only_a_streams_first_piece_trains_the_first_state():
    model = model_of(LEARNED[0])
    model(IDS)
    stream, values = model.stream(), [model.get_weights()["1.value"]]
    for piece in np.split(IDS, 2, axis=1):
        stream.train_step(piece, piece)
        values.append(model.get_weights()["1.value"])
    assert (values[1] != values[0]).all()
    assert (values[2] == values[1]).all()


@pytest.mark.parametrize(
    "layer",
    [
        Decoding(nnx.GRU(3), nnx.GRU(3)),
        Decoding(nnx.GRU(3, True), nnx.LSTM(3)),
        Decoding(nnx.MultiHeadAttention(2), nnx.Dense(3)),
        Decoding(nnx.TransformerBlock(2, 3, True), nnx.Dense(3)),
    ],
)
def test_a_stream_refuses_a_further_array_that_is_made_from_its_own_steps(layer):
    with pytest.raises(InputError, match="whole sequences"):
        model_of(layer).stream(context=6)(IDS)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Decoding(nnx.GRU(3), nnx.GRU(2)), r"first state h of shape \(2, 3\)"),
        (Decoding(nnx.MultiHeadAttention(2), nnx.GRU(2)), "expected a context"),
        (Decoding(nnx.MultiHeadAttention(2, True), nnx.Dense(2)), "within one sequence"),
        (nnx.MultiHeadAttention(4, rotary=True), "make width / heads even"),
    ],
)
def test_mistakes_are_named(layer, message):
    with pytest.raises(InputError, match=message):
        model_of(layer)(IDS)
