"""Every optimizer on every target, and whole runs of training against PyTorch."""

from dataclasses import replace

import numpy as np
import pytest

import nnx
from nnx.optim.base import descend
from nnx.runtime.variables import Groups
from tests.contract.harness import assert_close
from tests.contract.targets import EAGER, on_every_target, on_every_target_and_dtype
from tests.training.support import assert_same_weights, blobs, classifier, eager_and_compiled

# Each optimizer, with PyTorch's class and its keywords.
CASES = {
    "sgd": (nnx.SGD(0.1, weight_decay=0.1), "SGD", {"weight_decay": 0.1}),
    "momentum": (nnx.SGD(0.1, 0.9, clip_value=0.05), "SGD", {"momentum": 0.9}),
    "nesterov": (nnx.SGD(0.1, 0.9, nesterov=True), "SGD", {"momentum": 0.9, "nesterov": True}),
    "adam": (nnx.Adam(0.01, beta1=0.8, eps=1e-4), "Adam", {"betas": (0.8, 0.999), "eps": 1e-4}),
    "adamw": (nnx.AdamW(0.01, clip_norm=0.3), "AdamW", {}),
    "rmsprop": (nnx.RMSprop(), "RMSprop", {}),
    "rmsprop-momentum": (nnx.RMSprop(0.003, momentum=0.5), "RMSprop", {"momentum": 0.5}),
}
for_each = pytest.mark.parametrize(("optimizer", "peer", "options"), CASES.values(), ids=CASES)


def run(target, optimizer, params, grads, dtype, repeat, memory=()):
    """The parameters and the optimizer's state, after some steps with the same gradients."""

    def step(xp, state, grads):
        old = Groups.from_flat(state)
        wide = old.optimizer["lr"].dtype
        params, memory = descend(xp, optimizer, grads, old.optimizer, old.params, wide)
        return Groups(params, optimizer=memory).flat(), ()

    params, grads = ({k: np.array(v, dtype) for k, v in group.items()} for group in (params, grads))
    memory = optimizer.init(params) | {"lr": optimizer.lr} | dict(memory)
    state = Groups(params, optimizer={k: np.array(v, dtype) for k, v in memory.items()}).flat()
    return target.run(step, state, grads, dtype, repeat)[0]


@for_each
@on_every_target_and_dtype
def test_agrees_with_numpy_and_keeps_the_dtype(optimizer, peer, options, target, dtype):
    rng = np.random.default_rng(0)
    params, grads = ({"w": rng.normal(size=(3, 19)), "b": rng.normal(size=19)} for _ in range(2))
    expected = run(EAGER, optimizer, params, grads, "float64", 3)
    for name, got in run(target, optimizer, params, grads, dtype, 3).items():
        assert_close(got, expected[name], dtype, name)


@on_every_target
def test_adamw_decays_by_the_rate_times_the_decay(target):
    state = run(target, nnx.AdamW(0.5, weight_decay=0.1), {"w": [1]}, {"w": [0]}, "float32", 1)
    assert state["params/w"] == np.float32(0.95)


@on_every_target
def test_moments_go_to_zero_rather_than_through_the_subnormals(target):
    tiny = np.finfo(np.float32).smallest_normal
    memory = {"mean/w": [tiny, 1e-3], "square/w": [tiny, 1e-6]}
    state = run(target, nnx.Adam(), {"w": [1, 1]}, {"w": [0, 0]}, "float32", 1, memory)
    assert (state["optimizer/mean/w"][0], state["optimizer/square/w"][0]) == (0, 0)
    assert state["optimizer/mean/w"][1] == pytest.approx(9e-4)


SCHEDULES = {
    nnx.StepDecay(3, 0.5): [1, 1, 1, 0.5, 0.5, 0.5, 0.25],
    nnx.Cosine(4, final=0.2): [1, 0.6 + 0.08**0.5, 0.6, 0.6 - 0.08**0.5, 0.2, 0.2, 0.2],
    nnx.Warmup(4): [0.25, 0.5, 0.75, 1, 1, 1, 1],
    nnx.Warmup(2, then=nnx.Cosine(2)): [0.5, 1, 1, 0.5, 0, 0, 0],
}


@on_every_target
@pytest.mark.parametrize("schedule", SCHEDULES, ids=repr)
def test_schedule_gives_its_factors(target, schedule):
    factors = target.call(schedule, np.arange(7, dtype=np.float32))
    assert_close(factors, SCHEDULES[schedule], "float32")


@pytest.mark.torch
@pytest.mark.parametrize("factors", [None, {0: 0.1, "0.bias": 3, "2.bias": 0}], ids=["", "factors"])
@for_each
@eager_and_compiled
def test_25_steps_match_pytorch(optimizer, peer, options, compile, factors):
    import torch

    x, y = blobs(5 * 13, "float64")
    optimizer = replace(optimizer, lr_factors=factors)
    model = classifier(optimizer=optimizer, dtype="float64", compile=compile)
    p = {path: torch.tensor(w, requires_grad=True) for path, w in model.get_weights().items()}
    scales = {"0.weight": 0.1, "0.bias": 3, "2.bias": 0} if factors else {}
    groups = [{"params": [w], "lr": optimizer.lr * scales.get(path, 1)} for path, w in p.items()]
    theirs, losses = getattr(torch.optim, peer)(groups, **options), []
    for rows in np.split(np.arange(len(x)), 5) * 5:
        theirs.zero_grad()
        hidden = torch.tanh(torch.tensor(x[rows]) @ p["0.weight"] + p["0.bias"])
        logits = hidden @ p["2.weight"] + p["2.bias"]
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(y[rows]))
        loss.backward()
        if optimizer.clip_value:
            torch.nn.utils.clip_grad_value_(p.values(), optimizer.clip_value)
        if optimizer.clip_norm:
            torch.nn.utils.clip_grad_norm_(p.values(), optimizer.clip_norm)
        theirs.step()
        losses.append(loss.item())
    history = model.fit(x, y, epochs=5, batch_size=13, shuffle=False)
    assert_same_weights(model, {path: w.detach().numpy() for path, w in p.items()}, 1e-9)
    np.testing.assert_allclose(history["loss"], np.reshape(losses, (5, 5)).mean(axis=1), 0, 1e-9)


def test_rate_factors_are_saved_and_follow_a_new_rate(tmp_path):
    x, y = blobs(13, "float64")
    model = classifier(optimizer=nnx.SGD(0.1, lr_factors={"0": 0.25}), dtype="float64")
    model.save(tmp_path / "model.safetensors")
    model = nnx.load(tmp_path / "model.safetensors")
    model.lr = 2.0
    before, (_, grads) = model.get_weights(), model.gradients(x, y)
    model.train_step(x, y)
    rates = {path: 0.5 if path.startswith("0.") else 2.0 for path in before}
    assert_same_weights(model, {p: w - rates[p] * grads[p] for p, w in before.items()}, 1e-12)


@pytest.mark.parametrize("factors", [0.1, "0", {"0": -1}, {"0": "fast"}, {"0": np.nan}, {"7": 1}])
def test_bad_rate_factors_are_refused(factors):
    with pytest.raises(nnx.InputError, match="lr_factors"):
        classifier(optimizer=nnx.SGD(0.1, lr_factors=factors)).train_step(*blobs(13, "float32"))
