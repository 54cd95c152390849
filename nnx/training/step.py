"""The pure steps that a model runs: gather a batch, go forward, score, go backward, update."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from nnx.arrays import Array, Arrays, Namespace, leading_product
from nnx.data.feed import take_batch
from nnx.errors import InputError
from nnx.kernels.primitives import all_reduce, take_in_range
from nnx.layers.added_losses import backward_with_losses, losses_by_name
from nnx.layers.base import is_within
from nnx.losses.base import Loss, values_and_gradient
from nnx.losses.metrics import Metric, Scored, Totals, TotalsLayout, weighted, with_added_losses
from nnx.optim.base import descend
from nnx.optim.penalties import L2
from nnx.runtime import targets
from nnx.runtime.compiled import Results
from nnx.runtime.forward import Forward, Output
from nnx.runtime.network import take_carry
from nnx.runtime.variables import LEARNED, Groups
from nnx.training.recipe import Recipe


class BatchLoss(NamedTuple):
    """A batch after the forward pass and the loss."""

    output: Output
    target: Array
    """As the loss sees it."""
    total: Array
    """The weighted sum of the loss over the items."""
    count: Array
    """How many items are real: not fillers, padding or ignored labels."""
    divisor: Array
    """What turns `total` into the batch's loss."""
    items_per_row: int
    gradient: Array
    """Of each item's loss, at the output."""
    scored: Scored
    row_weights: Array | None
    """If the layers add losses, the summed weight of each row's items, which those are given."""

    @property
    def with_added(self) -> Array:
        """`total`, with the weighted sums of the added losses."""
        return sum((total for total, _ in self.scored.added.values()), self.total)


def batch_loss(
    xp: Namespace, forward: Forward, loss: Loss, variables: Groups, batch: Arrays, **options: Any
) -> BatchLoss:
    """`batch` has the fields `x` and `y`, and may have `weights`, `divisors` and `real`.

    The divisor is the sum over the real items of `divisors`, or else of `weights`, or else of ones.
    """
    output = forward(xp, variables.params, variables.state, batch["x"], **options)
    wide = getattr(xp, forward.wide)
    in_user_units = targets.unscale(xp, variables.state, output.y)
    target = loss.target(xp, in_user_units, batch["y"])
    counted = loss.counted(xp, in_user_units, target)
    if targets.MEAN in variables.state:
        target = xp.astype(targets.scale(xp, variables.state, target), output.y.dtype)
    values, gradient = values_and_gradient(xp, loss, output.y, target)
    shape = tuple(output.y.shape)
    if tuple(gradient.shape) != shape or tuple(values.shape) not in (shape, shape[:-1] or shape):
        raise InputError(
            f"{type(loss).__name__}: expected values {shape} or {shape[:-1]} and a gradient "
            f"{shape}, got {tuple(values.shape)} and {tuple(gradient.shape)}; "
            "return the loss of each item, not their mean"
        )

    real = _product(xp, output.y.dtype, batch.get("real"), output.mask, counted)
    weights = _product(xp, output.y.dtype, batch.get("weights"), real)
    divisors = weights
    if "divisors" in batch:
        divisors = _product(xp, output.y.dtype, batch["divisors"], real)
    row_weights, added = None, {}
    if forward.losses or output.shared.losses:
        row_weights = _row_weights(xp, weights, values)
        added = _added_totals(xp, forward, output, row_weights)
    return BatchLoss(
        output,
        target,
        total=xp.sum(weighted(xp, values, weights)),
        count=_sum_over_items(xp, real, values),
        divisor=_sum_over_items(xp, divisors, values),
        items_per_row=math.prod(values.shape[1:]),
        gradient=gradient,
        scored=Scored(xp, loss, in_user_units, batch["y"], weights, wide, added),
        row_weights=row_weights,
    )


def _row_weights(xp: Namespace, weights: Array | None, values: Array) -> Array:
    """An added loss counts once for each item of its row, and so shares the loss's divisor."""
    rows, items = values.shape[0], math.prod(values.shape[1:])
    if weights is None:
        return xp.full((rows,), items, dtype=values.dtype, device=values.device)
    by_row = xp.reshape(weights, (rows, -1))
    return xp.sum(by_row, axis=1) * (items // by_row.shape[1])


def _added_totals(
    xp: Namespace, forward: Forward, output: Output, row_weights: Array
) -> dict[str, Totals]:
    """A loss that the layers leave out of this pass, as a frozen one may, is 0."""
    losses = losses_by_name(output.shared.losses, row_weights.shape[0])
    unknown = [name for name in losses if name not in forward.losses]
    if unknown:
        raise InputError(
            f"add_loss({unknown[0]!r}): was not called in training when the model was built; "
            "add the same losses on every call"
        )
    zeros, weight = xp.zeros_like(row_weights), xp.sum(row_weights)
    return {
        name: [xp.sum(weighted(xp, losses.get(name, zeros), row_weights)), weight]
        for name in forward.losses
    }


def _product(xp: Namespace, dtype: Any, *factors: Array | None) -> Array | None:
    return leading_product(*(xp.astype(x, dtype) for x in factors if x is not None))


def _sum_over_items(xp: Namespace, leading: Array | None, values: Array) -> Array:
    items = math.prod(values.shape)
    if leading is None:
        return xp.full((), items, dtype=values.dtype, device=values.device)
    return xp.sum(leading) * (items // math.prod(leading.shape))


class Gradients(NamedTuple):
    loss: Array
    count: Array
    """The real items of the whole batch, over all processes."""
    grads: Arrays
    batch: BatchLoss


def differentiate(
    xp: Namespace,
    forward: Forward,
    recipe: Recipe,
    variables: Groups,
    fields: Arrays,
    **options: Any,
) -> Gradients:
    """The loss of a batch in training mode, with the penalty, and its gradients."""
    loop, frozen = variables.loop, recipe.frozen
    sum_over_processes = _all_reduce(xp, recipe.group, fields.get("real"))
    # The random key is the seed's two words, with the step count added to the second.
    is_second = xp.arange(2, dtype=xp.int32, device=loop["seed"].device)
    batch = batch_loss(
        xp,
        forward,
        recipe.loss,
        variables,
        fields,
        training=True,
        frozen=frozen,
        key=loop["seed"] + is_second * xp.astype(loop["step"], xp.int32),
        first_row=loop["first_row"] if sum_over_processes else 0,
        sum_over_processes=sum_over_processes,
        **options,
    )
    total = batch.with_added if recipe.trains_added_losses else batch.total
    count, weights = batch.count, batch.scored.weights
    # Alone, the divisor goes in at the output, where the array is small.
    # Processes only learn it together with the sum of their gradients.
    scale = 1.0 if sum_over_processes else _inverse(xp, batch.divisor)
    if weights is None:
        dy = batch.gradient * scale
    else:
        dy = weighted(xp, batch.gradient, weights * scale)
    if batch.row_weights is None:
        batch.output.backward(dy)
    else:
        loss_gradient = batch.row_weights * (scale if recipe.trains_added_losses else 0.0)
        backward_with_losses(batch.output.shared, batch.output.backward, dy, loss_gradient)
    grads = without_frozen(batch.output.shared.grads, frozen)
    unreached = [path for path in without_frozen(variables.params, frozen) if path not in grads]
    if unreached:
        raise InputError(
            f"{unreached} got no gradient, and would never learn; see that each backward pass "
            "calls add_grad and returns the gradient of its input, or freeze these weights"
        )
    if sum_over_processes:
        parts = [*grads.values(), total, count, batch.divisor]
        flat = sum_over_processes(xp.concat([xp.reshape(x, (-1,)) for x in parts]))
        *summed, total, count, divisor = _split(xp, flat, parts)
        scale = _inverse(xp, divisor)
        grads = {path: grad * scale for path, grad in zip(grads, summed, strict=True)}
    loss = total * scale
    if recipe.penalty is not None:
        strength = loop["penalty"]
        if recipe.penalty.per_row:
            strength = strength * scale * batch.items_per_row
        loss, grads = penalized(xp, recipe.penalty, strength, variables.params, loss, grads)
    return Gradients(loss, count, grads, batch)


def penalized(
    xp: Namespace, penalty: L2, strength: Array, params: Arrays, loss: Array, grads: Arrays
) -> tuple[Array, Arrays]:
    """`loss` and `grads`, with the penalty on the weights that are in `grads`."""
    value, own = penalty.forward(xp, {path: params[path] for path in grads}, strength)
    return loss + value, grads | {path: grads[path] + grad for path, grad in own.items()}


def without_frozen(arrays: Arrays, frozen: tuple[str, ...]) -> Arrays:
    return {path: x for path, x in arrays.items() if not is_within(path, frozen)}


def _split(xp: Namespace, flat: Array, like: list[Array]) -> list[Array]:
    edges = itertools.accumulate((math.prod(x.shape) for x in like), initial=0)
    pieces = zip(itertools.pairwise(edges), like, strict=True)
    return [xp.reshape(flat[start:stop], x.shape) for (start, stop), x in pieces]


def _inverse(xp: Namespace, divisor: Array) -> Array:
    """A batch with no weight, or too little to divide by, has loss 0 and gradient 0."""
    return xp.where(divisor > float(xp.finfo(divisor.dtype).smallest_normal), 1 / divisor, 0.0)


def _all_reduce(xp: Namespace, group: Any, real: Array | None) -> Callable[[Array], Array] | None:
    if group is None:
        return None
    if real is None:
        return lambda x: all_reduce(xp, x, group)
    # A process with no row of this batch still takes part, on a filler, and adds zeros.
    return lambda x: all_reduce(xp, xp.where(real[0], x, 0.0), group)


def update(xp: Namespace, recipe: Recipe, variables: Groups, gradients: Gradients) -> Groups:
    """The variables that the optimizer and the layers change in one step."""
    changed = descended(xp, recipe, variables, gradients.grads, gradients.batch.scored.wide)
    layer_state = without_frozen(gradients.batch.output.shared.new_state, recipe.frozen)
    return changed._replace(state=layer_state)


def descended(xp: Namespace, recipe: Recipe, variables: Groups, grads: Arrays, wide: Any) -> Groups:
    """The variables that the optimizer changes in one step. `wide` is as for `descend`."""
    optimizer, loop = recipe.optimizer, variables.loop
    assert optimizer is not None
    lr = loop["lr"]
    if optimizer.schedule is not None:
        lr = lr * optimizer.schedule(xp, xp.astype(loop["step"] - loop["schedule_start"], lr.dtype))
    state = variables.optimizer | {"lr": lr}
    params, state = descend(xp, optimizer, grads, state, variables.params, wide)
    state.pop("lr", None)
    return Groups(params, {}, state, {"step": loop["step"] + 1})


def epoch_step(
    xp: Namespace, variables: Groups, batch: Arrays, forward: Forward, recipe: Recipe
) -> Results:
    """One update that counts towards an epoch: it moves `loop/batch` on, and adds to the totals."""
    gradients = differentiate(xp, forward, recipe, variables, batch)
    scored, loop = gradients.batch.scored, variables.loop
    layout = _totals_layout(recipe.metrics, scored)
    loss, count = (xp.astype(x, scored.wide) for x in (gradients.loss, gradients.count))
    earlier = xp.where(loop["batch"] > 0, loop["totals"], 0.0)
    totals = layout.merged(xp, earlier, layout.totals(scored, loss * count, count))
    changed = update(xp, recipe, variables, gradients)
    changed.loop.update(batch=loop["batch"] + 1, totals=totals)
    return changed, ()


def table_step(
    xp: Namespace,
    variables: Groups,
    tables: Arrays,
    rows: int,
    has_fillers: bool,
    forward: Forward,
    recipe: Recipe,
) -> Results:
    """`epoch_step` on the next `rows` entries of `order`. It repeats with no help from Python."""
    order, loop = tables.pop("order"), variables.loop
    start = (loop["batch"] - loop["order_start"]) * rows
    places = start + xp.arange(rows, dtype=start.dtype, device=start.device)
    batch = take_batch(xp, tables, take_in_range(xp, order, places, 0), has_fillers)
    return epoch_step(xp, variables, batch, forward, recipe)


def single_step(
    xp: Namespace,
    variables: Groups,
    batch: Arrays,
    max_steps: int | None,
    streaming: bool,
    forward: Forward,
    recipe: Recipe,
) -> Results:
    """One update, unless the loss is not finite. Gives the loss, then any stream's new carry."""
    carry = take_carry(batch)
    options = {"carry": carry, "max_steps": max_steps} if streaming else {}
    gradients = differentiate(xp, forward, recipe, variables, batch, **options)
    finite, before = xp.isfinite(gradients.loss), variables.flat()
    changed = update(xp, recipe, variables, gradients).flat()
    changed = {name: xp.where(finite, x, before[name]) for name, x in changed.items()}
    new_carry = gradients.batch.output.shared.new_carry
    return Groups.from_flat(changed), (gradients.loss, *(new_carry[path] for path in carry))


def gradient_step(
    xp: Namespace, variables: Groups, batch: Arrays, forward: Forward, recipe: Recipe
) -> Results:
    """The loss, then the gradient of each parameter that is trained."""
    loss, _, grads, _ = differentiate(xp, forward, recipe, variables, batch)
    return Groups(), (loss, *(grads[path] for path in variables.params if path in grads))


def score_step(
    xp: Namespace, variables: Groups, tables: Arrays, forward: Forward, recipe: Recipe
) -> Results:
    """The `totals` of the loss and the metrics, with those of `rows` in evaluation mode added."""
    rows, earlier = tables.pop("rows"), tables.pop("totals")
    batch = batch_loss(xp, forward, recipe.loss, variables, take_batch(xp, tables, rows, True))
    layout = _totals_layout(recipe.test_metrics, batch.scored)
    totals = layout.totals(batch.scored, batch.with_added, batch.divisor)
    return Groups(), (layout.merged(xp, earlier, totals),)


def _totals_layout(metrics: tuple[Metric, ...], scored: Scored) -> TotalsLayout:
    metrics = with_added_losses(metrics, list(scored.added))
    return TotalsLayout(metrics, scored.output.shape[-1] if scored.output.ndim > 1 else 1)


def finite_check(xp: Namespace, variables: Groups, inputs: Arrays) -> Results:
    """0 if all that training has learnt is finite, and otherwise NaN."""
    arrays = [x for x in variables.flat(LEARNED).values() if xp.isdtype(x.dtype, "real floating")]
    flat = [xp.reshape(x, (-1,)) for x in arrays]  # so that arrays of one size share their code
    return Groups(), (sum(xp.sum(x - x) for x in flat),)
