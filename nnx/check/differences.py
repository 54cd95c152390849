"""The check of backward passes against finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnx.arrays import Array
from nnx.check.findings import Finding, check, verdict
from nnx.check.sample import Call, rms, sample_of
from nnx.losses.base import values_and_gradient
from nnx.model import Model

STEPS = (1e-6, 1e-7, 1e-5, 1e-8)
"""A step may cross a kink, such as ReLU's, or drown in rounding. Then the next one is tried."""


class _Reads(dict):
    """Parameters that note which of them a layer asks for."""

    def __init__(self, params: dict[str, np.ndarray]) -> None:
        super().__init__(params)
        self.paths: dict[str, None] = {}

    def __getitem__(self, path: str) -> np.ndarray:
        self.paths[path] = None
        return super().__getitem__(path)


@check
def gradients(model: Model, x: Any, y: Any = None, *, tolerance: float = 1e-5) -> Finding:
    """Compare each layer's backward pass, and with `y` the loss's, with finite differences.

    Each layer is tried on its own, in float64, so the fault is put on the innermost one that is
    wrong. `tolerance` is the relative error that is allowed.
    """
    sample = sample_of(model, x, y, 4)
    copy, rng = sample.copy(dtype="float64"), np.random.default_rng(0)
    # Weights of exactly 0 or 1 hide mistakes, and inputs of exactly 0 sit on kinks.
    params = copy.network.variables.arrays().params
    copy.set_weights({k: _jittered(v, rng) for k, v in params.items()}, partial=True)
    copy.unfreeze()
    calls, output, _ = sample.run(copy)
    faults: dict[str, str] = {}
    for call in calls:
        if not any(path in faults for path in (call.path, *call.inner)):
            errors = _layer_errors(call, rng, tolerance)
            if errors:
                faults[call.path] = f"{call}: {_wrong(errors)}"
    if sample.y is not None and copy.loss is not None:
        loss, xp, at = copy.loss, copy.backend.xp, _jittered(output, rng)
        target = loss.target(xp, at, sample.y)
        values, gradient = values_and_gradient(xp, loss, at, target)
        error = _error(
            lambda v: values_and_gradient(xp, loss, v, target)[0],
            at,
            np.ones_like(values),
            gradient,
            rng,
            tolerance,
        )
        if error:
            faults[""] = f"the loss ({type(loss).__name__}): {_wrong({'the output': error})}"
    return verdict(
        "gradients", list(faults.items()), f"{len(calls)} layers match finite differences"
    )


def _wrong(errors: dict[str, float]) -> str:
    listed = ", ".join(f"{name} is off by {error:.2%}" for name, error in errors.items())
    return f"the gradient of {listed}; compare its backward pass with its forward pass"


def _jittered(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return values + 0.05 * (rms(values) or 1) * rng.normal(size=values.shape)


def _ids(call: Call) -> np.ndarray:
    """The places in a row of the input that may hold ids, and so must not be moved."""
    if call.x.dtype.kind != "f":
        return np.ones(call.x.shape[1:], bool)
    looks_up = bool(call.again()[2].declared.lookups)
    return looks_up & np.all(call.x == np.round(call.x), axis=0)


def _results(call: Call, *inputs: Any, **changes: Any) -> np.ndarray:
    """The output of a repeated call and the losses that it adds, as one vector."""
    y, _, shared = call.again(*inputs, **changes)
    return np.concatenate([y, *(loss.values for loss in shared.losses)], axis=None)


def _layer_errors(call: Call, rng: np.random.Generator, tolerance: float) -> dict[str, float]:
    """The relative error of each gradient that is wrong."""
    free, params = ~_ids(call), _Reads(call.before.params)
    x = np.where(free, _jittered(call.x, rng), call.x) if free.any() else call.x
    y, backward, shared = call.again(x, params=params)
    dy = rng.normal(size=y.shape)
    if shared.losses:
        shared.loss_gradient = rng.normal(size=shared.losses[0].values.shape)
    dx, *dmore = backward(dy.copy()) if call.more else [backward(dy.copy())]
    dy = np.concatenate([dy, *(shared.loss_gradient for _ in shared.losses)], axis=None)
    errors, more = {}, [array for array, _ in call.more]
    for i, gradient in enumerate(dmore):

        def from_further(value: np.ndarray, i: int = i) -> Array:
            return _results(call, x, [*more[:i], value, *more[i + 1 :]])

        if more[i].dtype.kind == "f":
            errors[f"array {i + 2}"] = _error(from_further, more[i], dy, gradient, rng, tolerance)
    if x is not call.x:

        def from_input(value: np.ndarray) -> Array:
            return _results(call, np.where(free, value, x))

        dx = None if dx is None else np.where(free, dx, 0.0)
        errors["the input"] = _error(from_input, x, dy, dx, rng, tolerance)
    for path in params.paths:

        def output(value: np.ndarray, path: str = path) -> Array:
            return _results(call, x, params=call.before.params | {path: value})

        at, gradient = call.before.params[path], shared.grads.get(path)
        errors[repr(path)] = _error(output, at, dy, gradient, rng, tolerance)
    return {name: error for name, error in errors.items() if error}


def _error(
    function: Callable[[np.ndarray], np.ndarray],
    at: np.ndarray,
    dy: np.ndarray,
    gradient: np.ndarray | None,
    rng: np.random.Generator,
    tolerance: float,
) -> float:
    """How far `gradient` is from that of `sum(function(at) * dy)`. Zero if it is close enough."""
    gradient = np.zeros_like(at) if gradient is None else gradient
    size, errors = rms(at) or 1, []
    for step in STEPS:
        direction = size * rng.normal(size=at.shape)
        above, below = function(at + step * direction), function(at - step * direction)
        measured = np.sum((above - below) * dy) / (2 * step)
        gap = abs(measured - np.sum(gradient * direction))
        scale = max(abs(measured), size * np.linalg.norm(gradient))
        rounding = 20 * np.finfo(float).eps * np.linalg.norm(above) / step
        if gap <= tolerance * scale + rounding:
            return 0.0
        errors.append(gap / scale)
    return float(np.median(errors))
