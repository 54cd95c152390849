"""A sequence fed in pieces gives what the whole gives."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.errors import DivergenceError, InputError
from tests.contract.harness import assert_close
from tests.contract.targets import on_every_target

IDS = np.array([[3, 1, 4, 1, 5, 2, 6], [0, 0, 2, 0, 1, 6, 3]])
BLOCK = nnx.TransformerBlock(2, 5, causal=True)
SHARED = nnx.Shared("twice", [nnx.GRU(4, True), BLOCK])
NETWORKS = {
    "recurrent": [nnx.LSTM(3, True), nnx.GRU(3, True), nnx.RNN(2, True)],
    "transformer": [nnx.PositionEmbedding(7), BLOCK, BLOCK],
    "sinusoids": [nnx.SinusoidalPositions(), BLOCK],
    "convolution": [nnx.Conv1D(3, 3, padding="causal", dilation=2), nnx.Conv1D(2, 1)],
    "rotary": [nnx.RMSNorm(), nnx.TransformerBlock(2, 5, True, key_heads=1, rotary=True)],
    "shared": [SHARED, SHARED],
}


def model_of(layers, padding_id=None, dtype="float64", **options):
    embedding = nnx.Embedding(7, 4, padding_id=padding_id)
    return nnx.Model([embedding, *layers], dtype=dtype, seed=0, input_shape=7, **options)


def in_pieces(stream, cuts):
    return np.concatenate([stream(piece) for piece in np.split(IDS, cuts, axis=1)], axis=1)


@pytest.mark.parametrize("padding_id", [None, 0])
@pytest.mark.parametrize("name", NETWORKS)
def test_pieces_give_what_the_whole_gives(name, padding_id):
    model = model_of(NETWORKS[name], padding_id, compile=False)
    stream = model.stream(context=9)
    for cuts in ([1, 2, 3, 4, 5, 6], [3, 4]):
        assert_close(in_pieces(stream, cuts), model(IDS), "float64")
        stream.reset()


@on_every_target
def test_streams_run_on_every_backend(target):
    layers = [nnx.PositionEmbedding(7), nnx.GRU(4, True), nnx.MultiHeadAttention(2, causal=True)]
    with target.open("float32") as backend:
        model = model_of(layers, 0, "float32", backend=backend, compile=target.compiled)
        got = in_pieces(model.stream(), [1, 2, 3, 4, 5, 6])
    assert_close(got, model_of(layers, 0, compile=False)(IDS), "float32")


@pytest.mark.parametrize("padding_id", [None, 0])
@pytest.mark.parametrize("pick", [nnx.FirstStep(), nnx.LastStep()], ids=repr)
def test_a_picked_step_is_that_of_all_the_steps_so_far(pick, padding_id):
    model = model_of([nnx.GRU(4, True), pick, nnx.GroupNorm(1)], padding_id, compile=False)
    stream = model.stream()
    for start, stop in [(0, 2), (2, 3), (3, 4), (4, 7)]:
        assert_close(stream(IDS[:, start:stop]), model(IDS[:, :stop]), "float64")


def test_streams_are_separate_and_see_new_weights():
    model = model_of([nnx.LSTM(3)])
    first, second = model.stream(), model.stream()
    first(IDS[:, :3])
    second(IDS[::-1, :3])
    assert_close(first(IDS[:, 3:6]), model(IDS[:, :6]), "float64")
    model.set_weights({name: 0 * value for name, value in model.get_weights().items()})
    second.reset()
    assert not second(IDS[:, :3]).any()


@pytest.mark.torch
def test_training_in_pieces_is_truncated_backpropagation():
    import torch

    x, y = np.random.default_rng(0).normal(size=(2, 4, 9, 3))
    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.5), "dtype": "float64"}
    model = nnx.Model([nnx.GRU(3, True)], input_shape=(3, 3), seed=0, **options)
    names = {"weight_ih_l0": "0.weight", "weight_hh_l0": "0.recurrent_weight"}
    names |= {"bias_ih_l0": "0.bias", "bias_hh_l0": "0.recurrent_bias"}
    gru, h, stream = torch.nn.GRU(3, 3, batch_first=True).double(), None, model.stream()
    gru.load_state_dict({k: torch.tensor(model.get_weights()[v].T) for k, v in names.items()})
    for inputs, targets in zip(np.split(x, 3, axis=1), np.split(y, 3, axis=1), strict=True):
        outputs, h = gru(torch.tensor(inputs), None if h is None else h.detach())
        loss = ((outputs - torch.tensor(targets)) ** 2).mean()
        gru.zero_grad()
        loss.backward()
        torch.optim.SGD(gru.parameters(), 0.5).step()
        assert stream.train_step(inputs, targets) == pytest.approx(loss.item(), rel=1e-12)
    for theirs, ours in names.items():
        assert_close(model.get_weights()[ours], gru.state_dict()[theirs].numpy().T, "float64")


@pytest.mark.parametrize("name", ["transformer", "convolution", "rotary"])
def test_a_streams_first_step_trains_as_the_model_does(name):
    options = {"loss": nnx.CrossEntropy(), "optimizer": nnx.SGD(0.5), "compile": False}
    plain, streamed = (model_of([*NETWORKS[name], nnx.Dense(7)], **options) for _ in range(2))
    plain.train_step(IDS[:, :4], IDS[:, 1:5])
    streamed.stream(context=7).train_step(IDS[:, :4], IDS[:, 1:5])
    for path, weight in plain.get_weights().items():
        assert_close(streamed.get_weights()[path], weight, "float64", path)


def test_a_refused_piece_leaves_the_stream_as_it_was():
    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.1), "compile": False}
    model = model_of([nnx.PositionEmbedding(7), nnx.RNN(1, True)], **options)
    stream = model.stream()
    stream(IDS[:, :5])
    with pytest.raises(InputError, match="room for 7 steps"):
        stream(IDS[:, :3])
    with pytest.raises(InputError, match=r"expected \(2, time"):
        stream(IDS[:1, :1])
    with pytest.raises(InputError, match="ids from 0 to 6"):
        stream([[7], [1]])
    with pytest.raises(DivergenceError):
        stream.train_step(IDS[:, :1], [[1e300], [1e300]])
    assert_close(stream(IDS[:, 5:]), model(IDS)[:, 5:], "float64")


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (nnx.Bidirectional(nnx.GRU(2)), "reads forwards"),
        (nnx.TransformerBlock(2, 5), "causal=True"),
        (BLOCK, "pass context="),
        (nnx.Conv1D(2, 3, padding="same"), "padding='causal'"),
        (nnx.GlobalAveragePool(), "whole sequences"),
        (nnx.ConvTranspose1D(2, 3), "whole sequences"),
        (nnx.Upsample1D(), "whole sequences"),
        (nnx.GroupNorm(2), "use LayerNorm"),
        (nnx.Flatten(), "keep the time axis"),
    ],
)
def test_a_layer_that_cannot_stream_says_so(layer, remedy):
    with pytest.raises(InputError, match=remedy):
        model_of([layer]).stream()(IDS)


@dataclass(frozen=True)
class AddPrevious(nnx.Layer):
    carries: bool
    init: float = 1.0

    def forward(self, scope, x):
        first = scope.xp.zeros_like(x[:, :1, :])
        if self.carries:
            first = scope.carried("last", first)
            scope.carry("last", x[:, -1:, :])
        share = scope.param("share", (1,), lambda rng, shape: np.full(shape, self.init))
        return x + share * scope.xp.concat([first, x[:, :-1, :]], axis=1), lambda dy: None


@dataclass(frozen=True)
class Apply(nnx.Layer):
    function: object

    def forward(self, scope, x):
        return self.function(scope.xp, x), lambda dy: None


@pytest.mark.parametrize(
    "layer",
    [
        AddPrevious(carries=False),
        AddPrevious(carries=False, init=0.0),
        Apply(lambda xp, x: xp.mean(x, axis=1)),
        Apply(lambda xp, x: x + xp.arange(x.shape[1], dtype=x.dtype)[:, None]),
    ],
    ids=["previous", "zero-weight", "mean", "position"],
)
def test_a_custom_layer_that_needs_other_steps_is_not_shown_pieces(layer):
    model = model_of([nnx.Sequential([layer]), nnx.Dense(7)], compile=False)
    for call in (lambda: model.stream()(IDS), lambda: model.generate([1, 2], 3)):
        with pytest.raises(InputError, match=r"layers\.1\.0 .*scope\.carried"):
            call()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_custom_layers_that_carry_their_past_or_need_none_can_stream(dtype):
    layers = [AddPrevious(carries=True), nnx.PositionEmbedding(7), BLOCK, Apply(lambda xp, x: -x)]
    model = model_of(layers, 0, dtype, compile=False)
    assert_close(in_pieces(model.stream(), [1, 4]), model(IDS), dtype)
