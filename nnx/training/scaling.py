"""Measures the means and deviations that `Standardize` layers and regression targets need."""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from nnx.arrays import Spec, leading_product, spread
from nnx.data.convert import take_rows
from nnx.data.reader import Examples
from nnx.data.weights import item_weights, row_weights
from nnx.errors import InputError
from nnx.losses.base import Loss
from nnx.losses.moments import Moments, is_constant, merged, moments
from nnx.runtime import targets
from nnx.runtime.forward import input_of
from nnx.runtime.network import Network
from nnx.runtime.ranks import Ranks
from nnx.training.proofs import fits_differences


def check_target_scaling(loss: Loss, examples: Examples) -> None:
    """Refuse a loss or a last layer whose meaning would change with the targets' scale."""
    structure = examples.structure
    remedy = "leave out standardize_targets, and bring the targets to a size of about 1 yourself"
    output = Spec(structure.output_shape, structure.forward.dtype)
    y = Spec(examples.fields["y"].shape[1:], output.dtype)
    if not fits_differences(loss, output, y):
        raise InputError(
            f"standardize_targets: needs a loss that depends only on output - target and predicts "
            f"the output itself, and the code of {type(loss).__name__} does not show that; "
            f"{remedy}, or set shift_invariant = True on the loss if it is so"
        )
    if structure.bounded_by:
        raise InputError(
            f"standardize_targets: makes targets of either sign and any size, but "
            f"{structure.bounded_by} limits the output; end the model with Dense, or {remedy}"
        )


def check_measured(network: Network, examples: Examples) -> None:
    """Refuse to train while a scaling of inputs or targets has seen no rows."""
    unmeasured = network.unmeasured(examples.structure)
    if unmeasured:
        raise InputError(
            f"the scaling at {unmeasured} has seen no training rows, and one "
            "batch is too few; call fit(x, y, epochs=0) first, on all the rows or a sample"
        )


def chunks(network: Network, examples: Examples, rows: np.ndarray) -> Iterator[Examples]:
    """Those rows of the examples, a few at a time."""
    size = network.most_rows(examples.structure)
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        fields = {
            name: take_rows(network.backend, x, chosen) for name, x in examples.fields.items()
        }
        mask = None if examples.mask is None else examples.mask[chosen]
        yield examples._replace(fields=fields, mask=mask)


def measure(
    network: Network, loss: Loss | None, batches: Callable[[], Iterable[Examples]], ranks: Ranks
) -> None:
    """Set each unmeasured scaling, in order, from one pass over the batches of all ranks."""
    merge = functools.partial(merged, np)
    for path in ranks.gather("scalings", network.unmeasured(network.need_built()))[0]:
        nothing = np.zeros(network.weights()[f"{path}.mean"].shape)
        parts = (_moments(network, loss, path, batch) for batch in batches())
        mine = functools.reduce(merge, parts, Moments(nothing, nothing, nothing))
        _, mean, deviation = ranks.reduce("moments", merge, mine)
        # A spread that is only rounding error must not be blown up to size 1.
        constant = is_constant(mean, deviation) | (deviation < np.finfo(network.dtype).tiny)
        scale = np.where(constant, 1, deviation)
        scaling = {"mean": mean, "scale": scale, "measured": np.ones(1)}
        network.set_weights({f"{path}.{name}": x for name, x in scaling.items()})


def _moments(network: Network, loss: Loss | None, path: str, batch: Examples) -> Moments:
    """Of what the scaling at `path` is given, with the rows' weights and without padding."""
    if path == targets.PATH:
        values, weights = batch.fields["y"], item_weights(loss, batch) if loss else None
    else:
        values, mask = _input_of(network, batch, path)
        weights = leading_product(row_weights(loss, batch) if loss else None, mask)
    weights = np.broadcast_to(1.0 if weights is None else spread(weights, values), values.shape)
    columns = values.shape[-1] if values.ndim > 1 else 1
    values, weights = (x.reshape(-1, columns).astype(np.float64) for x in (values, weights))
    return moments(np, np.where(weights > 0, values, 0.0), weights)


def _input_of(network: Network, batch: Examples, path: str) -> tuple[np.ndarray, np.ndarray | None]:
    backend, weights = network.backend, network.variables.arrays()
    with backend.active(), np.errstate(all="ignore"):
        x = backend.asarray(take_rows(backend, batch.fields["x"], slice(None)))
        values, mask = input_of(
            batch.structure.forward, backend.xp, weights.params, weights.state, x, path
        )
    return backend.to_numpy(values), None if mask is None else backend.to_numpy(mask)
