"""A model that has the memory to train also has enough to build, validate and predict."""

import tracemalloc

import numpy as np
import pytest

import nnx
from tests.training.support import eager_and_compiled

MB = 2**20

# Attention's weights take 8 MB for each of these rows, and the rows themselves only 16 kB.
ROWS, LENGTH, HEADS = 48, 512, 8
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, HEADS)).astype("float32")
Y = X[:, 0, 0]


def attention(**options):
    layers = [nnx.MultiHeadAttention(HEADS), nnx.GlobalAveragePool(), nnx.Dense(1)]
    return nnx.Model(layers, loss=nnx.MeanSquaredError(), optimizer=nnx.SGD(), seed=0, **options)


def peak_bytes(function):
    """The most that NumPy and Python held at once, beyond what they held before."""
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


CALLS = {
    "predict": lambda model: model.predict(X),
    "predictor": lambda model: model.predictor()(X),
    "evaluate": lambda model: model.evaluate(X, Y),
    "validate": lambda model: model.fit(X[:1], Y[:1], validation_data=(X, Y)),
}


@pytest.mark.parametrize(
    ("call", "compile"), [*((call, True) for call in CALLS), ("predict", False)]
)
def test_many_rows_go_through_in_chunks_that_fit_their_intermediate_arrays(call, compile):
    model = attention(input_shape=X.shape[1:], compile=compile)
    assert peak_bytes(lambda: CALLS[call](model)) < 200 * MB


@eager_and_compiled
def test_building_takes_the_memory_of_the_weights_and_not_of_a_pass(compile, tmp_path):
    def build_and_reload():
        model = attention(input_shape=(2048, HEADS), compile=compile)
        model.summary()
        model.save(tmp_path / "model.st")
        nnx.load(tmp_path / "model.st")

    assert peak_bytes(build_and_reload) < 20 * MB


def test_measuring_a_standardize_layer_after_attention_goes_in_chunks():
    layers = [nnx.MultiHeadAttention(HEADS), nnx.GlobalAveragePool(), nnx.Standardize()]
    model = nnx.Model([*layers, nnx.Dense(1)], loss=nnx.MeanSquaredError(), optimizer=nnx.SGD())
    assert peak_bytes(lambda: model.fit(X, Y, epochs=0, batch_size=1)) < 200 * MB


def test_batches_of_many_lengths_take_the_memory_of_the_longest():
    layers = [nnx.MultiHeadAttention(2), nnx.GlobalAveragePool(), nnx.Dense(1)]
    model = nnx.Model(layers, loss=nnx.MeanSquaredError(), optimizer=nnx.SGD())
    held = []
    tracemalloc.start()
    try:
        for length in (256, 255, 254):
            model.train_step(np.ones((16, length, 4), "float32"), np.ones(16))
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    attention_bytes = 16 * 2 * 256 * 256 * 4
    assert held[-1] - held[0] < attention_bytes
