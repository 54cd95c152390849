"""A GAN with a gradient penalty, which the tests of `nnx.jit` share."""

import numpy as np

import nnx

REAL = np.random.default_rng(0).normal(size=(25, 6, 3))


def models(*middle, **options):
    generator = nnx.Model(
        [nnx.Dense(5, bias=False), nnx.BatchNorm(), nnx.Tanh(), *middle, nnx.Dense(3)],
        optimizer=nnx.Adam(0.01),
        input_shape=2,
        seed=0,
        **options,
    )
    critic = nnx.Model(
        [nnx.Dense(4), nnx.Tanh(), nnx.Dense(4), nnx.LeakyReLU(0.2), nnx.Dense(1)],
        optimizer=nnx.SGD(0.02, 0.9),
        input_shape=3,
        seed=1,
        **options,
    )
    return generator, critic


@nnx.jit
def step(scope, generator, critic, real, strength):
    xp, rows = scope.xp, real.shape[0]
    noise, share = scope.normal((rows, 2)), scope.uniform((rows, 1))
    fake = generator(noise, training=True)
    slopes = nnx.grad(critic)(real + share * (fake - real))
    penalty = xp.mean((xp.sqrt(xp.sum(slopes**2, axis=1)) - 1) ** 2)
    critic_loss = xp.mean(critic(fake) - critic(real)) + strength * penalty
    critic.minimize(critic_loss)
    generator_loss = -xp.mean(critic(fake))
    generator.minimize(generator_loss)
    return {"losses": (critic_loss, generator_loss), "noise": noise, "share": share}
