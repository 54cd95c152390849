"""Train a small convolutional GAN on MNIST with `nnx.jit`, and draw digits that it makes up.

    python docs/examples/gan_mnist.py mnist.npz

The file holds x_train, as Keras's copy of MNIST does.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import nnx

STEPS, BATCH, NOISE = 4000, 64, 32


def make_models():
    optimizer = nnx.Adam(5e-4, beta1=0.5)
    generator = [
        [nnx.Dense(7 * 7 * 32, bias=False), nnx.Reshape((7, 7, 32)), nnx.BatchNorm(), nnx.ReLU()],
        [nnx.ConvTranspose2D(16, 4, stride=2, padding=1, bias=False), nnx.BatchNorm(), nnx.ReLU()],
        [nnx.ConvTranspose2D(1, 4, stride=2, padding=1), nnx.Tanh()],
    ]
    discriminator = [
        [nnx.Conv2D(16, 4, stride=2, padding=1), nnx.LeakyReLU(0.2)],
        [nnx.Conv2D(32, 4, stride=2, padding=1), nnx.LeakyReLU(0.2)],
        [nnx.Flatten(), nnx.Dense(1)],
    ]
    return (
        nnx.Model(generator, optimizer=optimizer, seed=0),
        nnx.Model(discriminator, optimizer=optimizer, seed=1),
    )


@nnx.jit
def step(scope, generator, discriminator, real):
    xp = scope.xp

    def loss(logits):
        """The cross-entropy of logits that should be positive."""
        return xp.mean(xp.logaddexp(0.0, -logits))

    fake = generator(scope.normal((real.shape[0], NOISE)), training=True)
    discriminator.minimize(loss(discriminator(real)) + loss(-discriminator(fake)))
    generator.minimize(loss(discriminator(fake)))


def train(path, steps=STEPS):
    """The trained generator, whose pixels run from -1 to 1."""
    with np.load(path) as data:
        images = data["x_train"][..., None] / np.float32(127.5) - 1
    (generator, discriminator), rng = make_models(), np.random.default_rng(0)
    for _ in range(steps):
        step(generator, discriminator, images[rng.integers(len(images), size=BATCH)])
    return generator


def draw_digits(generator, path):
    images = generator(np.random.default_rng(1).standard_normal((4 * 16, NOISE)))
    sheet = images.reshape(4, 16, 28, 28).transpose(0, 2, 1, 3).reshape(4 * 28, 16 * 28)
    plt.imsave(path, sheet, cmap="gray_r", vmin=-1, vmax=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="the path of mnist.npz")
    parser.add_argument("--picture", default="gan_mnist.png")
    options = parser.parse_args()
    draw_digits(train(options.data), options.picture)
