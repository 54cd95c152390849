"""A model that has every kind of state, for the tests and for the processes that they start."""

import numpy as np

import nnx
from nnx.model import state_of

rng = np.random.default_rng(0)
X = rng.normal(size=(70, 5))
Y = np.array(["low", "middle", "high"])[np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])]


def new_model(**options):
    layers = [
        nnx.Standardize(),
        [nnx.Dense(9), nnx.BatchNorm(), nnx.ReLU(), nnx.Dropout(0.2)],
        nnx.Dense(3),
    ]
    optimizer = nnx.AdamW(0.01, schedule=nnx.Warmup(3, then=nnx.Cosine(20)))
    return nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=optimizer, seed=1, **options)


def train(model, epochs, *callbacks):
    plateau = nnx.ReduceOnPlateau(2, min_delta=10)
    options = {"batch_size": 14, "validation_split": 0.2, "callbacks": [*callbacks, plateau]}
    return model.fit(X, Y, epochs=epochs, **options)


def assert_same_state(first, second, same_dtypes=True):
    """Bit for bit."""
    first, second = state_of(first), state_of(second)
    assert first[:2] == second[:2]
    assert first.arrays.keys() == second.arrays.keys()
    for name, array in first.arrays.items():
        np.testing.assert_array_equal(second.arrays[name], array, name, strict=same_dtypes)
