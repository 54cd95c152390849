"""The checks that a model can learn: one update helps, and a few rows can be memorised."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from nnx.check.findings import Finding, check
from nnx.check.sample import Sample, sample_of
from nnx.errors import DivergenceError
from nnx.losses.base import values_and_gradient
from nnx.losses.metrics import weighted
from nnx.model import Model
from nnx.optim.optimizers import Adam
from nnx.runtime.variables import Groups

RATES = (3e-3, 3e-2, 3e-4)
NOT_FINITE = "the loss is NaN or infinite before any update; check.units tells where that starts"


def _steady(sample: Sample, **settings: Any) -> Model:
    """A copy with dropout, noise and the like switched off, so that its losses can be compared."""
    copy = sample.copy(**settings)
    calls = sample.run(sample.copy())[0]
    plain = [c.path for c in calls if not (c.inner or c.owns(c.before.params | c.before.state))]
    if plain:
        copy.freeze(*plain)
    return copy


def _losses(model: Model, sample: Sample, steps: int, goal: float) -> list[float]:
    """The loss before each of `steps` updates, or of fewer if it gets below `goal` or diverges."""
    losses: list[float] = []
    variables = model.network.variables
    first_step = Groups(loop={"step": variables.loop("step")})
    try:
        while len(losses) < steps and not (losses and losses[-1] < goal):
            variables.write(first_step)  # so that noisy layers with weights repeat their draws
            losses.append(model.train_step(sample.x, sample.y))
    except DivergenceError:
        losses.append(math.inf)
    return losses


@check
def update(model: Model, x: Any, y: Any) -> Finding:
    """One update by the model's own optimizer should lower the loss of the batch that it was for.

    A first update may overshoot, so long as the loss is below its start within 20 more.
    """
    sample = sample_of(model, x, y, 64, "loss", "optimizer")
    optimizer = replace(sample.model.optimizer, schedule=None)  # type: ignore[type-var]
    copy = _steady(sample, dtype="float64", optimizer=optimizer)
    before, after, *_ = *_losses(copy, sample, 2, -math.inf), math.inf
    change = f"one update takes the loss from {before:.6g} to {after:.6g}"
    if not math.isfinite(before):
        return Finding("update", False, NOT_FINITE)
    if after < before or after == before == 0:
        return Finding("update", True, change)
    later = _losses(copy, sample, 20, before)
    if later[-1] < before and after < 100 * before:
        return Finding("update", True, f"{change}; {len(later)} more take it to {later[-1]:.6g}")
    advice = "no rate lowers it, so the gradients are zero or wrong, or the optimizer is"
    for rate in (model.lr or 1) * 0.1 ** np.arange(1, 13):
        copy = _steady(sample, dtype="float64", optimizer=optimizer)
        copy.lr = rate
        if _losses(copy, sample, 2, -math.inf)[-1] < before:
            advice = f"the learning rate is {model.lr:g}, and {rate:g} would lower it"
            break
    return Finding("update", False, f"{change}; {advice}")


@check
def overfit(model: Model, x: Any, y: Any, *, rows: int = 8, steps: int = 500) -> Finding:
    """A sound network can memorise a few rows, given Adam, and no dropout, noise or penalty.

    It must get nine tenths of the way from the loss of an answer that ignores the input to the
    lowest that any outputs could have. A model with very few weights is given fewer rows.
    """
    sample = sample_of(model, x, y, rows, "loss")
    params = sample.model.network.variables.arrays().params
    weights = sum(math.prod(param.shape) for param in params.values())
    rows = max(weights // sample.y[0].size, 2)
    # Without an optimizer of its own, the copy has no moments for Adam to inherit.
    sample = Sample(sample.copy(optimizer=None, penalty=None), sample.x[:rows], sample.y[:rows])
    blind, lowest = (_best_loss(sample, tied) for tied in (True, False))
    if not blind > lowest + 1e-6 * abs(blind):
        message = (
            "the rows all have the same input or the same target, so there is nothing to learn"
        )
        return Finding("overfit", False, message)
    goal, best = lowest + 0.1 * (blind - lowest), math.inf
    if sample.model.loss is not None and sample.model.loss.is_density:
        goal = blind - math.log(10) / 2  # what a tenth of the variance gains
    for rate in RATES:
        where = {"backend": model.backend, "compile": model.network.compile}
        copy = _steady(sample, optimizer=Adam(), **where)
        copy.lr = rate
        copy.learner.ignore_added_losses()
        losses = _losses(copy, sample, steps, goal)
        if losses[-1] < goal:
            return Finding(
                "overfit",
                True,
                f"{len(sample.x)} rows are learned in {len(losses) - 1} steps: the loss is "
                f"{losses[-1]:.3g}, against {blind:.3g} for an answer that ignores the input",
            )
        best = min(best, *losses)
    if not math.isfinite(best):
        return Finding("overfit", False, NOT_FINITE)
    return Finding(
        "overfit",
        False,
        f"{len(sample.x)} rows are not learned in {steps} steps: the loss reaches {best:.3g}, "
        f"against {blind:.3g} for an answer that ignores the input and {lowest:.3g} at best. Look "
        "for a missing activation, a last activation that cannot reach the targets, a layer that "
        "is too narrow or frozen, and inputs or targets far from size 1. A very small network may "
        "just have started badly, so try another seed",
    )


def _best_loss(sample: Sample, tied: bool) -> float:
    """The lowest loss of freely chosen outputs, or with `tied` of one output for all the rows."""
    model, loss = sample.model, sample.model.loss
    assert loss is not None
    xp, batch = model.backend.xp, sample.loss(model)
    weights, output = batch.scored.weights, np.zeros(batch.gradient.shape, model.dtype)
    stride, heading, lowest = np.ones_like(output), np.zeros_like(output), math.inf
    # Rprop lengthens a stride while its gradient keeps its sign, so it suits targets of any size.
    for _ in range(150):
        values, gradient = values_and_gradient(xp, loss, output, batch.target)
        lowest = min(lowest, float(np.sum(weighted(xp, values, weights)) / batch.divisor))
        gradient = weighted(xp, gradient, weights)
        sign = np.sign(gradient.sum(axis=0, keepdims=True) if tied else gradient)
        stride = stride * np.where(sign * heading < 0, 0.5, 1.2).astype(model.dtype)
        output, heading = output - sign * stride, sign
    return lowest
