"""Convolution, pooling, recurrence, attention and embeddings. Sizes fit no vector width."""

import numpy as np

import nnx
from tests.contract.harness import Case
from tests.contract.torch_architectures import case
from tests.layers.custom import Decoding

IDS = np.array([[3, 3, 0, 10, 3], [0, 0, 7, 1, 3], [0, 0, 0, 0, 0], [2, 5, 4, 0, 0]])
PADDED = nnx.Embedding(11, 6, padding_id=0)

CASES = [
    case(
        "cnn",
        [nnx.Conv2D(5, 3, padding="same"), nnx.ReLU(), nnx.MaxPool2D(2), nnx.Flatten()],
        (3, 6, 7, 3),
    ),
    case(
        "conv2d-strided-dilated-grouped",
        [nnx.Conv2D(6, (2, 3), (2, 1), ((1, 0), 2), dilation=(1, 2), groups=2, bias=False)],
        (2, 7, 5, 4),
    ),
    case("conv1d-causal", [PADDED, nnx.Conv1D(3, 3, padding="causal", dilation=2)], IDS),
    case("pool1d-overlapping", [nnx.MaxPool1D(3, 2, "same"), nnx.AveragePool1D(2, 1)], (2, 9, 3)),
    case(
        "average-pool",
        [nnx.Reshape((5, -1, 3)), nnx.AveragePool2D(2, padding=1), nnx.GlobalAveragePool()],
        (2, 60),
    ),
    case("global-max-pool-padded", [PADDED, nnx.GlobalMaxPool()], IDS),
    Case(
        "augmentation", nnx.Sequential([nnx.RandomFlip("both"), nnx.RandomShift(2)]), (7, 5, 6, 3)
    ),
    case("rnn-one-step", [nnx.Masking(), nnx.RNN(3)], (2, 1, 5)),
    case("gru-both-ways-padded", [PADDED, nnx.Bidirectional(nnx.GRU(3))], IDS),
    case("lstm-stacked", [nnx.LSTM(7, return_sequences=True), nnx.LSTM(3)], (3, 4, 5)),
    case("embedding", [nnx.Embedding(11, 7), nnx.PositionEmbedding(6)], IDS),
    case(
        "attention-padded",
        [PADDED, nnx.SinusoidalPositions(), nnx.MultiHeadAttention(2, causal=True)],
        IDS,
    ),
    case("transformer-block", [nnx.TransformerBlock(3, 7, causal=True)], (2, 5, 9)),
    case(
        "conv-transpose",
        [nnx.ConvTranspose2D(6, (4, 3), 2, (1, (0, 1)), output_padding=(0, 1), groups=2)],
        (2, 3, 5, 4),
    ),
    case(
        "upsample",
        [nnx.Upsample2D((2, 3), "linear"), nnx.GroupNorm(2), nnx.Upsample2D()],
        (2, 3, 2, 6),
    ),
    Case(
        "enlarging-padded",
        nnx.Sequential(
            [PADDED, nnx.ConvTranspose1D(3, 3, 2), nnx.Upsample1D(2, "linear"), nnx.LastStep()]
        ),
        IDS,
    ),
    case("group-norm-padded", [PADDED, nnx.GroupNorm(2), nnx.FirstStep()], IDS),
    case("last-step", [nnx.RMSNorm(), nnx.LastStep()], (3, 4, 7)),
    case(
        "attention-rotary-grouped",
        [
            nnx.Embedding(11, 24, padding_id=0),
            nnx.MultiHeadAttention(4, True, key_heads=2, rotary=True),
        ],
        IDS,
    ),
    Case(
        "encoder-decoder",
        nnx.Sequential([PADDED, Decoding(nnx.TransformerBlock(2, 5, True), nnx.Conv1D(3, 2))]),
        IDS,
    ),
    Case("first-state", nnx.Sequential([PADDED, Decoding(nnx.LSTM(3, True), nnx.GRU(3))]), IDS),
]
