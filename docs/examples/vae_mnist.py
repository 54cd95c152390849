"""Train a variational autoencoder on MNIST, and draw reconstructions and new digits.

    python docs/examples/vae_mnist.py mnist.npz

The file holds x_train and x_test, as Keras's copy of MNIST does.
"""

import argparse
from dataclasses import dataclass

import matplotlib.pyplot as plt
import numpy as np

import nnx

PIXELS, CODE, SHOWN = 28 * 28, 8, 14


@dataclass(frozen=True)
class Latent(nnx.Layer):
    """Draws a code from a learned normal distribution. In evaluation it gives the mean."""

    def forward(self, scope, x):
        xp = scope.xp
        mean = scope.call("mean", nnx.Dense(CODE), x)
        log_var = scope.call("log_var", nnx.Dense(CODE), x)
        kl = xp.sum(mean**2 + xp.exp(log_var) - 1 - log_var, axis=-1) / 2
        scope.add_loss("kl", kl / PIXELS)  # since the cross-entropy is a mean over the pixels
        return mean + xp.exp(log_var / 2) * scope.normal(mean.shape)


def train(x):
    encoder = [nnx.Dense(256), nnx.ReLU(), Latent()]
    decoder = [nnx.Dense(256), nnx.ReLU(), nnx.Dense(PIXELS)]
    model = nnx.Model(
        [encoder, decoder], loss=nnx.BinaryCrossEntropy(), optimizer=nnx.Adam(2e-3), seed=0
    )
    model.fit(x, x, epochs=10, batch_size=128)
    return model


def draw(model, x, path):
    decoder = nnx.Model([model[1:], nnx.Sigmoid()])
    rows = {
        "test": x,
        "rebuilt": model.predict_proba(x),
        "new": decoder(np.random.default_rng(0).normal(size=(len(x), CODE))),
    }
    figure, axes = plt.subplots(len(rows), figsize=(9, 2.1), layout="constrained")
    for axis, (name, images) in zip(axes, rows.items(), strict=True):
        axis.imshow(np.hstack(images.reshape(-1, 28, 28)), cmap="gray_r")
        axis.set(ylabel=name, xticks=[], yticks=[])
    figure.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the path of mnist.npz")
    parser.add_argument("--picture", default="vae_mnist.png")
    options = parser.parse_args()
    with np.load(options.data) as data:
        x, x_test = (data[k].reshape(-1, PIXELS) / np.float32(255) for k in ("x_train", "x_test"))
    model = train(x)
    scores = model.evaluate(x_test, x_test)
    print(
        f"nats for each test image: {scores['loss'] * PIXELS:.1f}, KL {scores['kl'] * PIXELS:.1f}"
    )
    draw(model, x_test[:SHOWN], options.picture)
