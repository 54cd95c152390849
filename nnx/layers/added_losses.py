"""The losses that layers add with `scope.add_loss`, and how their gradients are accounted for.

A derived backward pass starts from the losses that its layer added, as well as from its output.
"""

from collections import Counter
from collections.abc import Sequence

from nnx.arrays import Array, Arrays
from nnx.errors import InputError
from nnx.layers.passes import AddedLoss, Backward, Pass


def check_added_loss(name: str, per_row: Array, is_nested: bool) -> None:
    if not isinstance(name, str) or not name or name == "loss" or name.startswith("val_"):
        raise InputError(
            f"add_loss: got the name {name!r}; use a word such as 'kl', "
            "other than 'loss' and not beginning with 'val_'"
        )
    if getattr(per_row, "ndim", None) != 1:
        got = tuple(per_row.shape) if hasattr(per_row, "shape") else f"a {type(per_row).__name__}"
        raise InputError(
            f"add_loss({name!r}): expected one value for each row, got {got}; "
            "sum over the other axes, and leave the averaging to the model"
        )
    if is_nested:
        raise InputError(
            f"add_loss({name!r}): was called inside a derivative or a loop, whose values cannot "
            "leave it; return the value from there, and add it outside"
        )


def losses_by_name(losses: Sequence[AddedLoss], rows: int) -> Arrays:
    """The sum (rows,) of the losses of each name, in the order in which the names first came."""
    sums: Arrays = {}
    for name, path, values, _ in losses:
        if values.shape[0] != rows:
            raise InputError(
                f"layers.{path}: add_loss({name!r}) got {values.shape[0]} values for {rows} rows; "
                "give one for each row of the model's input"
            )
        sums[name] = sums[name] + values if name in sums else values
    return sums


def backward_with_losses(shared: Pass, backward: Backward, dy: Array, weights: Array) -> None:
    """Go backward from the output, and from the added losses, whose gradient is `weights`."""
    shared.loss_gradient = weights
    backward(dy)
    added = Counter((loss.path, loss.name) for loss in shared.losses)
    reached = Counter(shared.reached_losses)
    for (path, name), count in added.items():
        if reached[path, name] != count:
            raise InputError(
                f"layers.{path}: its backward pass ran {reached[path, name]} times for {count} "
                f"calls of add_loss({name!r}), so that loss's gradient would be wrong; have the "
                "layer around it return its output alone, or call each inner backward pass once. "
                "If a later layer looks up ids, put the two in one layer that returns its output"
            )
