"""Measures the means and deviations that `Standardize` layers and regression targets need."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array
from nnx.data import Examples, take_rows
from nnx.errors import InputError
from nnx.layers.base import Backward, Layer, Scope
from nnx.metrics import spread
from nnx.network import TARGETS, Network
from nnx.parallel import Team

CHUNK_VALUES = 1 << 18


class Moments(NamedTuple):
    """For each column: the mean of `rows` values, and the sum of their squared deviations."""

    rows: int = 0
    mean: Array = 0.0
    squares: Array = 0.0

    def merged(self, other: "Moments") -> "Moments":
        """Chan's formula, which never subtracts two large sums."""
        rows, gap = self.rows + other.rows, other.mean - self.mean
        share = other.rows / max(rows, 1)
        squares = self.squares + other.squares + gap * gap * self.rows * share
        return Moments(rows, self.mean + gap * share, squares)


def chunks(network: Network, examples: Examples, rows: np.ndarray) -> Iterator[Examples]:
    size = max(CHUNK_VALUES // examples.probe.widest, 1)
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        x = take_rows(network.backend, examples.x, chosen)
        weights = None if examples.weights is None else examples.weights[chosen]
        yield Examples(x, examples.y[chosen], weights, examples.probe)


def measure(network: Network, batches: Callable[[], Iterable[Examples]], team: Team) -> None:
    """Set each unmeasured scaling, in order, from one pass over the batches of all ranks."""
    for path in team.gather("scalings", network.unmeasured)[0]:
        mine = Moments()
        for batch in batches():
            values = _counted(network, path, batch)
            mean = values.sum(axis=0) / max(len(values), 1)
            mine = mine.merged(Moments(len(values), mean, np.square(values - mean).sum(axis=0)))
        total = Moments()
        for moments in team.gather("moments", mine):
            total = total.merged(moments)
        dtype, shape = network.forward.dtype, network.variables[f"state/{path}.mean"].shape
        deviation = np.sqrt(total.squares / max(total.rows, 1))
        # A spread that is only rounding error must not be blown up to size 1.
        noise = max(np.finfo(dtype).eps / 4, 1e-13) * np.abs(total.mean)
        scale = np.where(deviation > noise + np.finfo(dtype).tiny, deviation, 1)
        found = {"mean": total.mean, "scale": scale}
        found = {name: np.broadcast_to(x, shape) for name, x in found.items()}
        found["measured"] = np.ones(1)
        network.assign({f"state/{path}.{name}": x.astype(dtype) for name, x in found.items()})


def item_weights(network: Network, examples: Examples) -> np.ndarray | None:
    """The weights of the targets, over their leading axes, with 0 at padded steps."""
    if not examples.probe.masked:
        return examples.weights
    parts = chunks(network, examples, np.arange(len(examples.y)))
    steps = np.concatenate([_run_to(network, part.x, None)[1] for part in parts])
    if examples.weights is None:
        return steps
    return spread(examples.weights, steps) * spread(steps, examples.weights)


def _counted(network: Network, path: str, batch: Examples) -> np.ndarray:
    """What the scaling at `path` gets, as (items, columns), without padding or weightless rows."""
    if path == TARGETS:
        values, weights = batch.y, item_weights(network, batch)
    else:
        values, steps = _run_to(network, batch.x, path)
        padded = steps is not None and steps.shape == values.shape[:-1]
        weights = steps if padded else np.ones(len(values))
        if batch.weights is not None:
            weights = weights * spread(batch.weights.reshape(len(values), -1).any(axis=1), weights)
    columns = values.shape[-1] if values.ndim > 1 else 1
    return (values if weights is None else values[weights > 0]).reshape(-1, columns).astype(float)


class _Reached(Exception):
    """Ends a pass early: the later layers need not run."""


def _run_to(network: Network, x: Array, path: str | None) -> tuple[np.ndarray, Any]:
    """The input and the mask of the layer at `path`, or else of the first that marks padding."""
    backend = network.backend

    def observe(scope: Scope, layer: Layer, x: Array, y: Array, backward: Backward) -> Backward:
        mask = scope.mask(y)
        if scope.path == path or (path is None and mask is not None):
            raise _Reached(backend.to_numpy(x), None if mask is None else backend.to_numpy(mask))
        return backward

    try:
        with backend.active():
            network.forward(backend.xp, network.variables, backend.asarray(x), observe=observe)
    except _Reached as reached:
        return reached.args
    raise InputError(f"layers.{path}: ran in training but not in evaluation, where it is measured")
