"""The pure steps that a model runs: gather a batch, go forward, score, go backward, update."""

import itertools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Step
from nnx.errors import InputError
from nnx.kernels.primitives import all_reduce
from nnx.layers.base import Backward, Pass, is_within
from nnx.losses import Loss
from nnx.metrics import NAMED, Metric, Scored, ratio, spread
from nnx.network import Forward, prefixed, section
from nnx.optim.base import Optimizer, descend
from nnx.optim.penalties import L2


@dataclass(frozen=True)
class Recipe:
    """Everything but the layers that decides the code of a step."""

    loss: Loss
    optimizer: Optimizer | None
    penalty: L2 | None
    metrics: tuple[Metric, ...]
    """Summed during training, where each costs time."""
    test_metrics: tuple[Metric, ...]
    wide: str
    """The widest floating-point dtype that the backend has, for sums over many batches."""
    frozen: tuple[str, ...] = ()
    group: Hashable | None = None
    """The processes that share each batch."""
    sums_by_rows: bool = False
    """Whether a batch counts in the epoch's loss by its rows, rather than by their weights."""

    @property
    def separate_rows(self) -> bool:
        """Whether each row is known to be scored alone, so that a batch can be padded."""
        metrics = (*self.metrics, *self.test_metrics)
        return self.loss.separate_rows and all(metric.name in NAMED for metric in metrics)


class Batch(NamedTuple):
    x: Array
    y: Array
    weights: Array | None = None
    real: Array | None = None
    """False for rows that only fill the batch up."""


def gather(xp: Namespace, tables: Arrays, rows: Array, padded: bool) -> Batch:
    """Those rows of the data. With `padded`, a negative entry `~row` marks a filler."""
    real = rows >= 0 if padded else None
    rows = xp.where(real, rows, ~rows) if padded else rows
    x, y, weights = (
        xp.take(tables[name], rows, axis=0) if name in tables else None
        for name in ("x", "y", "weights")
    )
    return Batch(x, y, weights, real)


class Judged(NamedTuple):
    """A batch after the forward pass and the loss."""

    total: Array
    """The weighted sum of the loss over the items."""
    weight: Array
    """The sum of the items' weights."""
    items_per_row: int
    gradient: Array
    """Of each item's loss, at the output."""
    backward: Backward
    shared: Pass
    scored: Scored


def judge(
    xp: Namespace, forward: Forward, recipe: Recipe, state: Arrays, batch: Batch, **options: Any
) -> Judged:
    loss = recipe.loss
    output, backward, shared = forward.unscaled(xp, state, batch.x, **options)
    target = loss.target(xp, output, batch.y)
    if forward.scales_targets:
        mean, scale = forward.target_scaling(shared, output)
        values, gradient = loss.forward(xp, output, (target - mean) * (1 / scale))
        output = output * scale + mean
    else:
        values, gradient = loss.forward(xp, output, target)
    shape = tuple(output.shape)
    if tuple(gradient.shape) != shape or tuple(values.shape) not in (shape, shape[:-1] or shape):
        raise InputError(
            f"{type(loss).__name__}: expected values {shape} or {shape[:-1]} and a gradient "
            f"{shape}, got {tuple(values.shape)} and {tuple(gradient.shape)}; "
            "return the loss of each item, not their mean"
        )

    steps = vars(shared)["output_mask"]
    factors = [batch.weights, batch.real, steps, loss.counted(xp, output, target)]
    weights = None
    for factor in sorted((f for f in factors if f is not None), key=lambda f: f.ndim):
        factor = xp.astype(factor, output.dtype)
        weights = factor if weights is None else spread(weights, factor) * factor
    scored = Scored(xp, loss, output, target, weights, getattr(xp, recipe.wide))
    size = math.prod(values.shape)
    if weights is None:
        weight = xp.full((), size, dtype=output.dtype, device=output.device)
    else:
        weight = xp.sum(weights) * (size // math.prod(weights.shape))
    total = xp.sum(scored.weighted(values))
    return Judged(total, weight, size // shape[0], gradient, backward, shared, scored)


def join(xp: Namespace, arrays: list[Array], dtype: Any) -> Array:
    return xp.concat([xp.reshape(xp.astype(x, dtype), (-1,)) for x in arrays])


def split(xp: Namespace, flat: Array, like: list[Array]) -> list[Array]:
    edges = itertools.accumulate((math.prod(x.shape) for x in like), initial=0)
    pieces = zip(itertools.pairwise(edges), like, strict=True)
    return [xp.reshape(flat[start:stop], x.shape) for (start, stop), x in pieces]


def metric_sums(metrics: tuple[Metric, ...], scored: Scored) -> list[Array]:
    return [term for metric in metrics for term in metric.sums(scored)]


def scores_from(sums: np.ndarray, metrics: tuple[Metric, ...], outputs: int) -> dict[str, float]:
    """The loss and the metrics, from the totals that steps have added up."""
    scores, start = {"loss": ratio(sums)}, 2
    for metric in metrics:
        stop = start + metric.size(outputs)
        scores[metric.name], start = metric.finish(sums[start:stop]), stop
    return scores


class Gradients(NamedTuple):
    loss: Array
    grads: Arrays
    new_state: Arrays
    judged: Judged


def differentiate(
    xp: Namespace, forward: Forward, recipe: Recipe, state: Arrays, batch: Batch
) -> Gradients:
    """The mean loss of a batch in training mode, with the penalty, and its gradients."""
    seed = state["loop/seed"]
    second = xp.arange(2, dtype=xp.int32, device=seed.device)
    total_of = _summer(xp, recipe.group, batch)
    judged = judge(
        xp,
        forward,
        recipe,
        state,
        batch,
        training=True,
        frozen=recipe.frozen,
        key=seed + second * xp.astype(state["loop/step"], xp.int32),
        first_row=state["loop/first_row"] if total_of else 0,
        sum_over_processes=total_of,
    )
    shared, total, weight = judged.shared, judged.total, judged.weight
    # Alone, the mean's divisor goes in at the output, where the array is small.
    # Processes only learn it together with the sum of their gradients.
    scale = 1.0 if total_of else _inverse(xp, weight)
    gradient, weights = judged.gradient, judged.scored.weights
    judged.backward(gradient * (scale if weights is None else spread(weights * scale, gradient)))
    grads = {path: g for path, g in shared.grads.items() if not is_within(path, recipe.frozen)}
    unreached = [p for p in shared.params if p not in grads and not is_within(p, recipe.frozen)]
    if unreached:
        raise InputError(
            f"{unreached} got no gradient, and would never learn; see that each backward pass "
            "calls add_grad and returns the gradient of its input, or freeze these weights"
        )
    if total_of:
        parts = [*grads.values(), total, weight]
        *summed, total, weight = split(xp, total_of(join(xp, parts, total.dtype)), parts)
        scale = _inverse(xp, weight)
        grads = {path: grad * scale for path, grad in zip(grads, summed, strict=True)}
    loss = total * scale
    if recipe.penalty is not None:
        strength = state["loop/penalty"]
        if recipe.penalty.per_row:
            strength = strength * scale * judged.items_per_row
        trained = {path: shared.params[path] for path in grads}
        penalty, pulls = recipe.penalty.forward(xp, trained, strength)
        loss = loss + penalty
        grads |= {path: grads[path] + pull for path, pull in pulls.items()}
    new_state = {p: x for p, x in shared.new_state.items() if not is_within(p, recipe.frozen)}
    return Gradients(loss, grads, new_state, judged)


def _inverse(xp: Namespace, weight: Array) -> Array:
    """A batch with no weight, or too little to divide by, has loss 0 and gradient 0."""
    return xp.where(weight > float(xp.finfo(weight.dtype).smallest_normal), 1 / weight, 0.0)


def _summer(xp: Namespace, group: Any, batch: Batch) -> Callable[[Array], Array] | None:
    if group is None:
        return None
    real = batch.real
    if real is None:
        return lambda x: all_reduce(xp, x, group)
    # A process with no row of this batch still takes part, on a filler, and adds zeros.
    return lambda x: all_reduce(xp, xp.where(real[0], x, 0.0), group)


def train(
    xp: Namespace, forward: Forward, recipe: Recipe, state: Arrays, batch: Batch
) -> tuple[Arrays, Array]:
    """The state after one update, and the loss before it."""
    optimizer = recipe.optimizer
    assert optimizer is not None
    found = differentiate(xp, forward, recipe, state, batch)
    changed = prefixed("state", found.new_state) | {"loop/step": state["loop/step"] + 1}
    lr = state["loop/lr"]
    if optimizer.schedule is not None:
        step = state["loop/step"] - state["loop/schedule_start"]
        lr = lr * optimizer.schedule(xp, xp.astype(step, lr.dtype))
    memory = section(state, "optimizer") | {"lr": lr}
    params, memory = descend(xp, optimizer, found.grads, memory, section(state, "params"))
    memory.pop("lr", None)
    scored = found.judged.scored
    loss, weight = (xp.astype(x, scored.wide) for x in (found.loss, found.judged.weight))
    if recipe.sums_by_rows and batch.weights is not None:
        real = xp.ones_like(batch.weights) if batch.real is None else batch.real
        weight = xp.sum(xp.astype(real, scored.wide))
    terms = [loss * weight, weight, *metric_sums(recipe.metrics, scored)]
    changed["loop/sums"] = state["loop/sums"] + join(xp, terms, scored.wide)
    return changed | prefixed("params", params) | prefixed("optimizer", memory), found.loss


def table_step(forward: Forward, recipe: Recipe, rows: int, padded: bool) -> Step:
    """One update on the next `rows` entries of `order`. It can repeat with no help from Python."""

    def step(xp: Namespace, state: Arrays, tables: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        cursor = state["loop/cursor"]
        places = cursor + xp.arange(rows, dtype=cursor.dtype, device=cursor.device)
        batch = gather(xp, tables, xp.take(tables["order"], places, axis=0), padded)
        changed, _ = train(xp, forward, recipe, state, batch)
        return changed | {"loop/cursor": cursor + rows}, ()

    return step


def batch_step(forward: Forward, recipe: Recipe) -> Step:
    """One update on a given batch, returning its loss. If that is not finite, nothing changes."""

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        changed, loss = train(xp, forward, recipe, state, Batch(**inputs))
        finite = xp.isfinite(loss)
        return {name: xp.where(finite, x, state[name]) for name, x in changed.items()}, (loss,)

    return step


def gradient_step(forward: Forward, recipe: Recipe, paths: list[str]) -> Step:
    """The loss, then the gradient of each parameter in `paths`."""

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        loss, grads, _, _ = differentiate(xp, forward, recipe, state, Batch(**inputs))
        return {}, (loss, *(grads[path] for path in paths))

    return step


def score_step(forward: Forward, recipe: Recipe) -> Step:
    """The sums behind the loss and the metrics of the given `rows`, in evaluation mode."""

    def step(xp: Namespace, state: Arrays, inputs: Arrays) -> tuple[Arrays, tuple[Array, ...]]:
        judged = judge(xp, forward, recipe, state, gather(xp, inputs, inputs["rows"], True))
        terms = [judged.total, judged.weight, *metric_sums(recipe.test_metrics, judged.scored)]
        return {}, (join(xp, terms, judged.scored.wide),)

    return step


def output_step(forward: Forward) -> Step:
    return lambda xp, state, inputs: ({}, (forward(xp, state, inputs["x"])[0],))
