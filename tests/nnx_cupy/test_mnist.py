"""A real GPU trains a network on MNIST as well as the CPU does."""

import time

import numpy as np
import pytest

import nnx


@pytest.mark.gpu
@pytest.mark.data
def test_mnist_reaches_97_5_percent(flat_mnist):
    x, y, x_test, y_test = flat_mnist
    layers = [nnx.Dense(256), nnx.ReLU(), nnx.Dense(128), nnx.ReLU(), nnx.Dense(10)]
    # Accuracy under a constant rate wanders by half a percent, so rounding could decide the test.
    epochs, batch_size = 8, 128
    optimizer = nnx.Adam(2e-3, schedule=nnx.Cosine(epochs * len(x) // batch_size))
    model = nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=optimizer, backend="cupy", seed=0)
    start = time.perf_counter()
    model.fit(x, y, epochs=epochs, batch_size=batch_size, progress=False)
    seconds = time.perf_counter() - start
    accuracy = np.mean(model.predict(x_test) == y_test)
    print(f"Test accuracy {accuracy:.2%} after {epochs} epochs in {seconds:.1f} s, with compiling")
    assert accuracy >= 0.975
