"""Layers with a forward pass alone."""

from dataclasses import dataclass

import nnx
from nnx.layers.initializers import Normal
from tests.contract.cases_basic import affine
from tests.contract.harness import Case


@nnx.register
@dataclass(frozen=True)
class Noisy(nnx.Layer):
    def forward(self, scope, x):
        y = scope.call("dense", nnx.Dense(3), x)
        scale = scope.param("scale", (3,), Normal(1.0))
        y = y + scale * scope.normal(y.shape) + scope.uniform(y.shape) * y
        y = scope.call("dropout", nnx.Dropout(0.2), scope.call("dropout", nnx.Dropout(0.2), y))
        return scope.xp.where(scope.bernoulli(y.shape, 0.7), y, -y)


@nnx.register
@dataclass(frozen=True)
class Force(nnx.Layer):
    """The gradient of a learned energy, and its second derivative along the first column."""

    def forward(self, scope, x):
        def energy(x):
            return scope.xp.sin(scope.call("dense", nnx.Dense(3), x))

        return nnx.grad(energy)(x) + nnx.derivative(nnx.derivative(energy, 0), 0)(x)[:, :1]


@nnx.register
@dataclass(frozen=True)
class Latent(nnx.Layer):
    """The middle of a variational autoencoder."""

    width: int

    def forward(self, scope, x):
        xp = scope.xp
        mean = scope.call("mean", nnx.Dense(self.width), x)
        log_var = scope.call("log_var", nnx.Dense(self.width), x)
        scope.add_loss("kl", xp.sum(mean**2 + xp.exp(log_var) - 1 - log_var, axis=-1) / 2)
        return mean + xp.exp(log_var / 2) * scope.normal(mean.shape)


@nnx.register
def root_or_sorted(xp, x):
    return xp.where(x > 0, xp.sqrt(xp.abs(x)), xp.sort(x, axis=-1))


@nnx.register
def straight_through(xp, x):
    return x + nnx.stop_gradient(xp.round(x) - x)


def force(torch, x, p):
    inner, w = affine(x, p, "dense."), p["dense.weight"]
    return inner.cos() @ w.T - inner.sin()[:, :1] * w[0, 0] ** 2


CASES = [
    Case(
        "lambda",
        nnx.Lambda(root_or_sorted),
        (5, 7),
        lambda torch, x, p: torch.where(x > 0, x.abs().sqrt(), x.sort().values),
    ),
    Case(
        "stop-gradient",
        nnx.Lambda(straight_through),
        (5, 7),
        lambda torch, x, p: x + (x.round() - x).detach(),
        differentiable=False,
    ),
    Case("random-draws", Noisy(), (5, 7)),
    Case("added-loss", Latent(3), (5, 7)),
    Case("added-losses-in-a-container", nnx.Residual([Latent(3), Latent(4)]), (5, 4)),
    Case(
        "part", nnx.Part([nnx.Dense(3), Latent(3), nnx.Dense(7, tied_to="0.weight")], True), (5, 7)
    ),
    Case("derivatives-in-a-layer", Force(), (5, 4), force),
]
