"""Learn the digits 5 to 9 from ten images each, with features that were learned on 0 to 4.

    python docs/examples/transfer.py mnist.npz

The file holds x_train, y_train, x_test and y_test, as Keras's copy of MNIST does.
"""

import argparse

import numpy as np

import nnx

EXAMPLES = 10
FEATURES = [
    [nnx.Conv2D(16, 5), nnx.ReLU(), nnx.MaxPool2D(2)],
    [nnx.Conv2D(32, 5), nnx.ReLU(), nnx.MaxPool2D(2)],
    nnx.Flatten(),
]


def classifier(features):
    layers = [features, nnx.Dense(5)]
    return nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=nnx.Adam(2e-3), seed=0)


def compare(x, y, x_test, y_test):
    """The test accuracy on the new digits, for each way of learning them."""
    source = classifier(FEATURES)
    source.fit(x[y < 5], y[y < 5], epochs=2, batch_size=64)

    few = np.concatenate([np.flatnonzero(y == digit)[:EXAMPLES] for digit in range(5, 10)])
    scratch, reused = classifier(FEATURES), classifier(source[:-1])
    reused.freeze(0)
    accuracies = {}
    for name, model in {"from scratch": scratch, "on frozen features": reused}.items():
        model.fit(x[few], y[few] - 5, epochs=100, batch_size=len(few))
        accuracies[name] = model.evaluate(x_test[y_test >= 5], y_test[y_test >= 5] - 5)["accuracy"]
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the path of mnist.npz")
    with np.load(parser.parse_args().data) as data:
        x, x_test = (data[name][..., None] / np.float32(255) for name in ("x_train", "x_test"))
        y, y_test = data["y_train"], data["y_test"]
    for name, accuracy in compare(x, y, x_test, y_test).items():
        print(f"test accuracy {name}: {accuracy:.1%}")
