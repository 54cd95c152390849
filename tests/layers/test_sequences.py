"""Ids, padding and causality in embeddings, recurrence and attention."""

import re

import numpy as np
import pytest

import nnx
from nnx.errors import InputError
from tests.contract.harness import Case, assert_close, run_layer
from tests.contract.targets import on_every_target


@on_every_target
def test_a_repeated_id_gets_the_sum_of_its_gradients(target):
    table, dy = np.zeros((2, 1), np.float32), np.float32([[0.2], [0.3]])
    got = run_layer(
        nnx.Embedding(2, 1), np.int32([0, 0]), {"0.weight": table}, dy=dy, target=target
    )
    assert_close(got["grad/0.weight"], [[0.5], [0]], "float32")


@on_every_target
@pytest.mark.parametrize(("dtype", "rows"), [("int16", 129), ("uint8", 256), ("int8", 128)])
def test_narrow_ids_reach_the_last_row(dtype, rows, target):
    table = np.arange(rows * 256, dtype=np.float32).reshape(rows, 256)
    ids, dy = np.array([rows - 1], dtype), np.ones((1, 256), np.float32)
    got = run_layer(nnx.Embedding(rows, 256), ids, {"0.weight": table}, dy=dy, target=target)
    np.testing.assert_array_equal(got["y"], table[-1:])
    assert got["grad/0.weight"].sum(axis=1).tolist() == [0] * (rows - 1) + [256]


@on_every_target
def test_a_computed_id_that_names_no_row_gives_nan(target):
    ids, table = np.float32([4, -1, 1.5, 3]), np.ones((4, 1), np.float32)
    y = run_layer(nnx.Embedding(4, 1), ids, {"0.weight": table}, target=target)["y"]
    assert np.isnan(y[:, 0]).tolist() == [True, True, True, False]


@on_every_target
def test_a_query_with_no_key_gives_zeros_and_finite_gradients(target):
    layer = nnx.Sequential([nnx.Masking(), nnx.MultiHeadAttention(1, causal=True, bias=False)])
    x = np.random.default_rng(0).normal(size=(2, 3, 4)) * np.reshape([0, 1, 1, 0, 0, 0], (2, 3, 1))
    got = run_layer(layer, *Case("", layer, x).arrays("float32"), target=target)
    assert not got["y"][0, 0].any() and not got["y"][1].any()
    assert all(np.isfinite(value).all() for value in got.values())


@on_every_target
def test_batch_norm_survives_a_batch_that_is_all_padding(target):
    layer = nnx.Sequential([nnx.Masking(), nnx.BatchNorm()])
    got = run_layer(layer, *Case("", layer, np.zeros((2, 3, 4))).arrays("float32"), target=target)
    assert not got["y"].any() and all(np.isfinite(value).all() for value in got.values())


@pytest.mark.parametrize("places", [[0, 1, 2], [2, 3, 4], [0, 2, 4]], ids=["right", "left", "gaps"])
@pytest.mark.parametrize(
    "layers",
    [
        [nnx.Bidirectional(nnx.LSTM(3, return_sequences=True)), nnx.Bidirectional(nnx.GRU(2))],
        [nnx.Dense(3), nnx.RNN(3, reverse=True)],
        [nnx.PositionEmbedding(5), nnx.TransformerBlock(2, 5), nnx.GlobalAveragePool()],
        [nnx.SinusoidalPositions(), nnx.TransformerBlock(2, 5, causal=True), nnx.GlobalMaxPool()],
        [nnx.Dense(3), nnx.BatchNorm(), nnx.GRU(2)],
    ],
    ids=["bidirectional", "reverse", "encoder", "decoder", "batch-norm"],
)
def test_padding_changes_neither_outputs_nor_gradients(layers, places):
    layer = nnx.Sequential([nnx.Masking(-1.0), *layers])
    x, *rest = Case("", layer, (2, 3, 4)).arrays("float64")
    padded = np.full((2, 5, 4), -1.0)
    padded[:, places] = x
    expected, got = run_layer(layer, x, *rest), run_layer(layer, padded, *rest)
    assert not np.delete(got["dx"], places, axis=1).any()
    got["dx"] = got["dx"][:, places]
    for name in expected:
        assert_close(got[name], expected[name], "float64", name)


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nnx.LSTM(3), nnx.LSTM(3)], (2, 5, 4), "return_sequences=True"),
        ([nnx.GRU(3)], (2, 5), "put an Embedding"),
        ([nnx.TransformerBlock(3, 8)], (2, 5, 4), "width of 4 into 3 heads"),
        ([nnx.PositionEmbedding(4)], (2, 5, 4), "max_length is 4"),
    ],
)
def test_bad_inputs_name_a_remedy(layers, shape, message):
    with pytest.raises(InputError, match=message):
        Case("bad", nnx.Sequential(layers), shape).arrays("float32")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnx.Embedding(2**31, 1), "below 2³¹"),
        (lambda: nnx.Embedding(4, 2, padding_id=4), "below the vocabulary"),
        (lambda: nnx.Bidirectional(nnx.Dense(3)), "an RNN, GRU or LSTM"),
        (lambda: nnx.TransformerBlock(2, 8, activation="relu"), "a layer"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("bad", [4, -1, 1.5])
def test_an_unknown_id_is_refused_before_any_update(bad):
    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(1.0), "input_shape": 1}
    model, x = nnx.Model([nnx.Embedding(4, 1)], **options), [[0], [1], [bad]]
    before = model.get_weights()["0.weight"]
    for call in (model.fit, model.train_step, lambda x, y: model.predict(x)):
        with pytest.raises(InputError, match="whole ids from 0 to 3"):
            call(x, np.ones((3, 1)))
    np.testing.assert_array_equal(model.get_weights()["0.weight"], before)


@pytest.mark.parametrize("kind", [nnx.RNN, nnx.GRU, nnx.LSTM])
def test_generated_code_does_not_grow_with_the_sequence(kind):
    def kernel_calls(length):
        options = {"loss": nnx.CrossEntropy(), "optimizer": nnx.SGD(1.0)}
        model = nnx.Model([kind(4), nnx.Dense(3)], input_shape=(length, 2), **options)
        return len(re.findall(r"kernel\d+\(", model.explain(4).partition("== LLVM")[0]))

    # Long sums are taken in blocks, which adds a few kernels.
    assert 0 < kernel_calls(4000) <= kernel_calls(10) + 8
