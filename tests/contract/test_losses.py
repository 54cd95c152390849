"""Every loss: finite differences and PyTorch vouch for NumPy, and NumPy for every other target."""

import math

import numpy as np
import pytest

import nnx
from nnx.losses.base import values_and_gradient
from tests.contract.harness import assert_close, assert_is_gradient
from tests.contract.targets import on_every_target, on_every_target_and_dtype

RNG = np.random.default_rng(0)
OUTPUT = RNG.normal(0, 2, (5, 19))
LABELS = RNG.integers(0, 19, 5).astype(np.int32)
CHANCES = RNG.dirichlet(np.ones(19), 5)
VALUES = RNG.normal(size=(5, 19))


def functional(name, **options):
    def oracle(torch, output, y):
        return getattr(torch.nn.functional, name)(output, y, reduction="none", **options)

    return oracle


def pinball(q):
    def oracle(torch, output, y):
        level = torch.tensor(q, dtype=torch.float64)
        return torch.maximum(level * (y - output), (level - 1) * (y - output))

    return oracle


def gaussian(torch, output, y):
    mean, log_std = output.chunk(2, -1)
    return -torch.distributions.Normal(mean, log_std.exp()).log_prob(y).mean(-1)


def poisson(torch, output, y):
    return functional("poisson_nll_loss")(torch, output, y) + torch.xlogy(y, y) - y


LEVELS = tuple(np.linspace(0.05, 0.95, 19))
CASES = {
    "labels": (nnx.CrossEntropy(), LABELS, functional("cross_entropy")),
    "probabilities": (nnx.CrossEntropy(), CHANCES, functional("cross_entropy")),
    "smoothed": (
        nnx.CrossEntropy(label_smoothing=0.1),
        LABELS,
        functional("cross_entropy", label_smoothing=0.1),
    ),
    "binary": (nnx.BinaryCrossEntropy(), CHANCES, functional("binary_cross_entropy_with_logits")),
    "binary-smoothed": (
        nnx.BinaryCrossEntropy(label_smoothing=0.2),
        (VALUES > 0) * 1.0,
        lambda torch, z, y: functional("binary_cross_entropy_with_logits")(torch, z, 0.1 + 0.8 * y),
    ),
    "squared": (nnx.MeanSquaredError(), VALUES, functional("mse_loss")),
    "absolute": (nnx.MeanAbsoluteError(), VALUES, functional("l1_loss")),
    "huber": (nnx.Huber(1.5), VALUES, functional("huber_loss", delta=1.5)),
    "quantile": (nnx.Quantile(0.9), VALUES, pinball(0.9)),
    "quantiles": (nnx.Quantile(LEVELS), VALUES[:, :1], pinball(LEVELS)),
    "gaussian": (nnx.Gaussian(), VALUES[:, :9], gaussian),
    "poisson": (nnx.Poisson(), np.floor(VALUES**2), poisson),
}
for_each = pytest.mark.parametrize(("loss", "y", "oracle"), CASES.values(), ids=CASES)


def output_for(loss):
    return OUTPUT[:, :18] if isinstance(loss, nnx.Gaussian) else OUTPUT


@for_each
@on_every_target_and_dtype
def test_agrees_with_numpy_and_keeps_the_dtype(loss, y, oracle, target, dtype):
    output, y = output_for(loss).astype(dtype), y.astype(dtype) if y.dtype.kind == "f" else y
    wide = output.astype(float)
    expected = loss.forward(np, wide, loss.target(np, wide, y))
    for got, wanted in zip(target.call(loss.forward, output, y), expected, strict=True):
        assert_close(got, wanted, dtype)


@for_each
def test_the_derived_gradient_equals_the_written_one(loss, y, oracle):
    derived = nnx.LossFunction(lambda xp, output, target: loss.forward(xp, output, target)[0])
    output = np.round(output_for(loss))  # with zeros and ties
    pairs = zip(
        values_and_gradient(np, derived, output, y), loss.forward(np, output, y), strict=True
    )
    for got, written in pairs:
        assert_close(got, written, "float64")


@on_every_target_and_dtype
def test_a_function_is_a_loss_on_every_target(target, dtype):
    loss = nnx.LossFunction(lambda xp, output, y: xp.log(xp.cosh(output - y)))
    arrays = OUTPUT.astype(dtype), VALUES.astype(dtype)
    values, gradient = target.call(lambda xp, *a: values_and_gradient(xp, loss, *a), *arrays)
    assert_close(values, np.log(np.cosh(OUTPUT - VALUES)), dtype)
    assert_close(gradient, np.tanh(OUTPUT - VALUES), dtype)


@for_each
def test_gradient_matches_finite_differences(loss, y, oracle):
    at = output_for(loss)
    gradient = loss.forward(np, at, y)[1]
    assert_is_gradient(lambda output: loss.forward(np, output, y)[0].sum(), at, gradient)


@pytest.mark.torch
@for_each
def test_matches_pytorch(loss, y, oracle):
    import torch

    output = torch.tensor(output_for(loss), requires_grad=True)
    expected = oracle(torch, output, torch.tensor(y.astype(np.int64) if y.ndim == 1 else y))
    expected.sum().backward()
    values, gradient = loss.forward(np, output_for(loss), y)
    assert_close(values, expected.detach().numpy(), "float64")
    assert_close(gradient, output.grad.numpy(), "float64")


@on_every_target
def test_binary_cross_entropy_is_exact_at_large_logits_and_at_zero(target):
    logits, y = np.float32([-50, 0, 200, np.inf]), np.float32([1, 0, 0, 1])
    values, gradient = target.call(nnx.BinaryCrossEntropy().forward, logits, y)
    assert_close(values, [50, math.log(2), 200, 0], "float32")
    assert gradient.tolist() == [-1, 0.5, 1, 0]


@on_every_target
@pytest.mark.parametrize("y", [np.float32([[0, 1]]), np.int32([1])], ids=["soft", "label"])
def test_a_class_that_is_ruled_out_and_absent_costs_nothing(target, y):
    values, gradient = target.call(nnx.CrossEntropy().forward, np.float32([[-np.inf, 0]]), y)
    assert (values.tolist(), gradient.tolist()) == ([0], [[0, 0]])
