"""Layers that another layer gives more than one array."""

from dataclasses import dataclass

import numpy as np
import pytest

import nnx


@dataclass(frozen=True)
class Gate(nnx.Layer):
    gives_tuple: bool = True

    def forward(self, scope, x, gate):
        return x * gate, lambda dy: (dy * gate, dy * x) if self.gives_tuple else dy * gate


@dataclass(frozen=True)
class Gated(nnx.Layer):
    gate: nnx.Layer

    def forward(self, scope, x):
        gate, dense_backward = scope.run("dense", nnx.Dense(x.shape[-1]), x)
        y, gate_backward = scope.run("gate", self.gate, x, gate)

        def backward(dy):
            dx, dgate = gate_backward(dy)
            return dx + dense_backward(dgate)

        return y, backward


def model_with(gate):
    return nnx.Model([nnx.Dense(3), Gated(gate)], loss=nnx.MeanSquaredError(), optimizer=nnx.SGD())


X, Y = np.random.default_rng(0).normal(size=(2, 8, 3))


def test_each_array_gets_its_gradient():
    assert nnx.check.gradients(model_with(Gate()), X, Y).passed


def test_one_gradient_for_two_arrays_is_refused():
    with pytest.raises(nnx.InputError, match=r"1\.gate \(Gate\): forward was given 2 arrays"):
        model_with(Gate(gives_tuple=False)).fit(X, Y)


def test_a_further_array_brings_its_mask():
    @dataclass(frozen=True)
    class AddSteps(nnx.Layer):
        def forward(self, scope, x, steps):
            xp = scope.xp
            real = xp.where(scope.mask(steps)[..., None], steps + 1, 0.0)
            return scope.with_mask(x + xp.sum(real, axis=1), None), lambda dy: (dy, None)

    @dataclass(frozen=True)
    class Outer(nnx.Layer):
        def forward(self, scope, x):
            pooled = scope.call("pool", nnx.GlobalAveragePool(), x)
            return scope.call("add", AddSteps(), pooled, x), lambda dy: None

    model = nnx.Model([nnx.Embedding(5, 3, padding_id=0), Outer()])
    np.testing.assert_allclose(model([[1, 4, 0, 0]]), model([[1, 4]]), rtol=1e-6)
