"""Layers as a user would write them, and weights for a model's structure."""

import dataclasses
from dataclasses import dataclass

import numpy as np

import nnx
from nnx.backend import find_backend
from nnx.kernels import random
from nnx.layers.dropout import random_key
from nnx.runtime.structure import analyse


@dataclass(frozen=True)
class Running(nnx.Layer):
    layer: nnx.Layer
    child: str = "inner"

    def forward(self, scope, x):
        return scope.run(self.child, self.layer, x)


@dataclass(frozen=True)
class Forwarding(nnx.Layer):
    layer: nnx.Layer

    def forward(self, scope, x):
        return self.layer.forward(scope, x)


def subclassed(layer):
    subclass = type(f"My{type(layer).__name__}", (type(layer),), {})
    return subclass(
        **{field.name: getattr(layer, field.name) for field in dataclasses.fields(layer)}
    )


WRAPPERS = (Running, Forwarding, subclassed)


@dataclass(frozen=True)
class Apply(nnx.Layer):
    """`function(xp, x)`. Its backward pass is right in shape only."""

    function: object

    def forward(self, scope, x):
        xp = scope.xp
        y = self.function(xp, x)
        return y, lambda dy: dy if dy.shape == x.shape else xp.zeros_like(x)


@dataclass(frozen=True)
class Columns(nnx.Layer):
    """Picks from the last axis of the model's input, which needs no gradient."""

    index: object

    def forward(self, scope, x):
        return x[..., self.index], lambda dy: None


@dataclass(frozen=True)
class PReLU(nnx.Layer):
    def forward(self, scope, x):
        xp = scope.xp
        slope = scope.param("slope", x.shape[-1:], lambda rng, shape: np.full(shape, 0.25))

        def backward(dy):
            all_but_last = tuple(range(x.ndim - 1))
            scope.add_grad("slope", xp.sum(xp.where(x > 0, 0.0, dy * x), axis=all_but_last))
            return xp.where(x > 0, dy, dy * slope)

        return xp.where(x > 0, x, x * slope), backward


@dataclass(frozen=True)
class SometimesResidual(nnx.Layer):
    branch: nnx.Layer

    def forward(self, scope, x):
        y, branch_backward = scope.run("branch", self.branch, x)
        gate = 1.0
        if scope.training:
            shape = (x.shape[0],) + (1,) * (x.ndim - 1)
            used = random.bernoulli(scope.xp, random_key(scope), shape, 0.8, scope.shared.first_row)
            gate = scope.xp.astype(used, x.dtype) / 0.8
        return x + gate * y, lambda dy: dy + branch_backward(gate * dy)


@nnx.register
@dataclass(frozen=True)
class Decoding(nnx.Layer):
    """Gives `decoder` the input and, as a context or a first state, what `encoder` makes of it."""

    decoder: nnx.Layer
    encoder: nnx.Layer

    def forward(self, scope, x):
        encoded, encoder_backward = scope.run("encoder", self.encoder, x)
        y, decoder_backward = scope.run("decoder", self.decoder, x, encoded)

        def backward(dy):
            dx, dencoded = decoder_backward(dy)
            return dx + encoder_backward(dencoded)

        return y, backward


def structure_of(layers, *row_shape, dtype="float32", built=None):
    layers = nnx.Sequential(layers).layers
    return analyse(layers, dtype, "float64", row_shape, find_backend("numpy"), built)


def draw(structure, noise=0.0):
    """The params and the state. With `noise`, no bias is 0 and no scale is 1."""
    rng, params, state = np.random.default_rng(0), {}, {}
    for path, (trainable, shape, dtype, init) in structure.variables.items():
        values = init(rng, shape) + rng.uniform(-noise, noise, shape)
        (params if trainable else state)[path] = values.astype(dtype)
    return params, state
