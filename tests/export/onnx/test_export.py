"""ONNX Runtime gives a model's outputs, for every layer and at any batch size."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.errors import InputError, TraceError
from tests.contract.harness import all_cases
from tests.export.onnx.runtime import checked_runner


@dataclass(frozen=True)
class Snake(nnx.Layer):
    def forward(self, scope, x):
        rate = scope.param("rate", x.shape[-1:], nnx.Normal())
        return x + scope.xp.sin(rate * x) ** 2, lambda dy: None


@dataclass(frozen=True)
class Quirky(nnx.Layer):
    def forward(self, scope, x):
        return x / x.shape[0] ** 0.5, lambda dy: None


def exported(model, path, **options):
    nnx.export_onnx(model, path, **options)
    return checked_runner(path.read_bytes())


EMBEDDING = nnx.Embedding(11, 8, padding_id=0)
MODELS = {
    "mlp": ((5,), [nnx.Dense(13), nnx.ReLU(), nnx.Dropout(0.5), nnx.Dense(3), nnx.Softmax()]),
    "cnn": (
        (9, 8, 2),
        [nnx.Conv2D(4, 3, padding="same"), nnx.BatchNorm(), nnx.ReLU(), nnx.MaxPool2D(2),
         nnx.Conv2D(3, 2, stride=2), nnx.Flatten(), nnx.Dense(2)],
    ),
    "lstm": ((6,), [EMBEDDING, nnx.Bidirectional(nnx.LSTM(4, True)), nnx.GRU(3), nnx.Dense(2)]),
    "transformer": (
        (6,),
        [EMBEDDING, nnx.PositionEmbedding(6), nnx.TransformerBlock(2, 16, causal=True),
         nnx.LayerNorm(), nnx.Dense(11, bias=False, tied_to="0.weight")],
    ),
    "custom": ((5,), [nnx.Dense(4), Snake(), nnx.Residual([Snake()])]),
}  # fmt: skip


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", MODELS)
def test_models(name, dtype, tmp_path):
    (shape, layers), rng = MODELS[name], np.random.default_rng(0)
    model = nnx.Model(layers, input_shape=shape, dtype=dtype, seed=0, compile=False)
    run = exported(model, tmp_path / "model.onnx")
    for rows in (1, 2, 13, 300):
        size = (rows, *shape)
        x = (
            rng.integers(11, size=size)
            if EMBEDDING in layers
            else rng.normal(size=size).astype(dtype)
        )
        np.testing.assert_allclose(run(x), model(x), atol=100 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_layer(case, tmp_path):
    x, params, state, _ = case.arrays("float32")
    model = nnx.Model([case.layer], input_shape=x.shape[1:], seed=0, compile=False)
    model.set_weights(params | state)
    x = x.astype("int64" if model.network.built.ids else "float32")
    np.testing.assert_allclose(exported(model, tmp_path / "a.onnx")(x), model(x), 1e-4, 1e-5)


def test_scalings_are_part_of_the_file(tmp_path):
    x = np.random.default_rng(0).normal(300, 50, (32, 2)).astype("float32")
    model = nnx.Model(
        [nnx.Standardize(), nnx.Dense(1)],
        loss=nnx.MeanSquaredError(),
        optimizer=nnx.Adam(),
        standardize_targets=True,
        seed=0,
        compile=False,
    )
    model.fit(x, x[:, 0] * 1000)
    np.testing.assert_allclose(exported(model, tmp_path / "model.onnx")(x), model(x), rtol=1e-5)
    assert b"measured" not in (tmp_path / "model.onnx").read_bytes()  # runtimes warn of unused ones


def test_another_sequence_length(tmp_path):
    model = nnx.Model([nnx.LSTM(2)], input_shape=(4, 3), seed=0, compile=False)
    x = np.random.default_rng(0).normal(size=(2, 7, 3)).astype("float32")
    run = exported(model, tmp_path / "model.onnx", input_shape=(7, 3))
    np.testing.assert_allclose(run(x), model(x), atol=1e-6)


def test_a_refused_export_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"old")
    with pytest.raises(InputError, match="no weights"):
        nnx.export_onnx(nnx.Model([nnx.Dense(2)]), path)
    with pytest.raises(TraceError, match="free batch axis"):
        nnx.export_onnx(nnx.Model([Quirky()], input_shape=2), path)
    monkeypatch.setattr(nnx.export.onnx, "MOST_BYTES", 20)
    with pytest.raises(InputError, match="take 24 bytes"):
        nnx.export_onnx(nnx.Model([nnx.Dense(2)], input_shape=2), path)
    assert path.read_bytes() == b"old"


def test_times_reach_their_scaling_as_doubles(tmp_path):
    times = 1.7e9 + np.linspace(0, 60, 50)[:, None]
    layers = [nnx.Standardize(), nnx.Dense(1)]
    model = nnx.Model(layers, loss=nnx.MeanSquaredError(), optimizer=nnx.SGD(), compile=False)
    model.fit(times, np.zeros(50), epochs=0)
    nnx.export_onnx(model, tmp_path / "model.onnx")
    run = checked_runner((tmp_path / "model.onnx").read_bytes())
    np.testing.assert_allclose(run(times), model(times), atol=1e-5)
