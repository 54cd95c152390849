"""The checks of what layers do with real rows: in the two modes, and unit by unit."""

from typing import Any

import numpy as np

from nnx.arrays import Array
from nnx.check.findings import Finding, check, verdict
from nnx.check.sample import Call, key_for, rms, sample_of
from nnx.layers.activations import Softmax
from nnx.layers.base import Backward
from nnx.model import Model

FLAT = 0.005
"""An activation whose slope is below this passes next to no gradient."""

MOST_DEAD, MOST_SATURATED = 0.75, 0.6


@check
def modes(model: Model, x: Any, y: Any = None) -> Finding:
    """Compare training with evaluation, layer by layer.

    In evaluation a layer must repeat itself, and treat each row on its own. A layer that drops
    values in training must scale the rest, and running statistics must be near the batch's own.
    """
    sample = sample_of(model, x, y, 256)
    calls = sample.run(sample.copy(dtype="float64"))[0]
    trained = sample.model.network.variables.loop("step") > 0
    faults: dict[str, str] = {}
    differing = []
    for call in calls:
        if any(path in faults for path in (call.path, *call.inner)):
            continue
        evaluated = call.again(training=False)[0]
        fault = _evaluation_fault(call, evaluated)
        if not fault and not call.inner and not _same(evaluated, call.y):
            differing.append(str(call))
            fault = _gap_fault(call, evaluated, trained)
        if fault:
            faults[call.path] = f"{call}: {fault}"
    listed = ", ".join(dict.fromkeys(differing))
    all_clear = f"training differs at {listed}" if differing else "training is no different"
    return verdict(
        "modes", list(faults.items()), f"evaluation is repeatable, row by row; {all_clear}"
    )


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    size = np.abs(first[np.isfinite(first)]).max(initial=0)
    return first.shape == second.shape and np.allclose(first, second, 0, 1e-7 * size, True)


def _evaluation_fault(call: Call, evaluated: np.ndarray) -> str | None:
    if not _same(evaluated, call.again(training=False, key=key_for(1))[0]):
        return "is random in evaluation; draw random numbers only if scope.training"
    alone = call.again(call.x[-1:], training=False)[0]
    if not _same(evaluated[-1:], alone):
        return (
            "a row's output depends on the rest of its batch in evaluation; "
            "keep running statistics with scope.state, and use those unless scope.training"
        )
    return None


def _gap_fault(call: Call, evaluated: np.ndarray, trained: bool) -> str | None:
    """What is wrong, if anything, with a layer whose output differs between the modes."""
    if call.owns(call.before.state):
        gap = rms(call.y - evaluated) / rms(call.y)
        if trained and len(call.x) >= 16 and gap > 0.5:
            return (
                f"the output differs by {gap:.0%} between the modes, so the running statistics do "
                "not fit these rows; train for longer, raise the momentum, or look for a shift in x"
            )
    elif not call.again()[2].declared.augmented:
        # Masking without rescaling shrinks the mean output and the mean size by the same factor.
        outputs = [call.again(key=key_for(step))[0] for step in range(30)]
        gains = np.array([np.sum(y * evaluated) for y in outputs]) / np.sum(evaluated**2)
        size = np.mean([np.abs(y).sum() for y in outputs]) / np.abs(evaluated).sum()
        gain, doubt = gains.mean(), 4 * gains.std() / np.sqrt(len(gains))
        if abs(gain - 1) > 0.05 + doubt and abs(gain - size) < 0.02 + doubt:
            return (
                f"the output in training is on average {gain:.2f} times that in evaluation; "
                "divide what is kept by the chance of keeping it"
            )
    return None


@check
def units(model: Model, x: Any, y: Any = None) -> Finding:
    """Find where NaN or infinity first appears, and activations that pass no gradient.

    A unit is dead if it is flat for every row. A value is saturated if it lies in a flat tail of a
    bounded activation. With `y`, the loss and the backward pass are followed too.
    """
    sample = sample_of(model, x, y, 256)
    copy = sample.copy()
    broken: list[tuple[str, str]] = []

    def note(call: Call, what: str, values: Array) -> None:
        if values is not None and not np.isfinite(values).all():
            kind = "NaN" if np.isnan(values).any() else "infinity"
            broken.append((call.path, f"{call}: {kind} first appears in {what}"))

    def watch(call: Call, backward: Backward) -> Backward:
        for path, value in (call.before.params | call.before.state).items():
            if not call.inner and call.owns({path: value}):
                note(call, repr(path), value)
        note(call, f"the output, from inputs of {call.x.min():.3g} to {call.x.max():.3g}", call.y)

        def watched(dy: Array) -> Array:
            dx = backward(dy)
            for gradient in dx if call.more else [dx]:
                note(call, "the gradient of the input", gradient)
            for path, gradient in call.before.grads.items():
                if call.owns({path: gradient}):
                    note(call, f"the gradient of {path!r}", gradient)
            return dx

        return watched

    calls, _, backward = sample.run(copy, watch)
    if sample.y is not None and copy.loss is not None and not broken:
        batch = sample.loss(copy, training=True, key=key_for(0), frozen=copy.frozen)
        if not (np.isfinite(batch.total) and np.isfinite(batch.gradient).all()):
            broken.append(("", "NaN or infinity first appears in the loss; scale the targets"))
        backward(batch.gradient)
    if broken:
        return verdict("units", broken[:1], "")
    shares = [(call, *_flat_shares(call)) for call in calls if _is_activation(call)]
    faults = [(call.path, text) for call, *flat in shares if (text := _flat_fault(call, *flat))]
    details = "\n".join(
        f"{call}: {dead:.0%} dead" if dead else f"{call}: {saturated:.0%} saturated"
        for call, dead, saturated in shares
        if (dead or saturated) and call.path not in dict(faults)
    )
    all_clear = "all values are finite, and most units are alive"
    first = next((call for call in calls if call.owns(call.before.params)), None)
    if first and not first.takes_ids and rms(first.x) > 10:
        all_clear += (
            f". But {first} is given values of about {rms(first.x):.3g}, which slows learning; "
            "start the model with Standardize()"
        )
    return verdict("units", faults, all_clear, details)


def _is_activation(call: Call) -> bool:
    """Whether the layer may be one. Those that are not, such as dropout, show nothing flat."""
    alike = (call.x.shape, call.x.dtype) == (call.y.shape, call.y.dtype)
    return alike and not (
        call.inner or call.owns(call.before.params) or isinstance(call.layer, Softmax)
    )


def _flat_shares(call: Call) -> tuple[float, float]:
    """The share of the units that are dead, and of the values that are saturated."""
    y, backward, _ = call.again(training=False)
    slope = backward(np.random.default_rng(0).choice(np.array([-1, 1], y.dtype), y.shape))
    if slope is None or call.owns(call.before.state):
        return 0.0, 0.0
    real = call.mask if call.mask is not None and y.ndim > 2 else ...
    flat, y = (values[real].reshape(-1, y.shape[-1]) for values in (np.abs(slope) < FLAT, y))
    if np.mean(flat & (np.abs(y) > 0.1)) > 0.1:  # flat away from zero, so the function is bounded
        return 0.0, float(flat.mean())
    return float(flat.all(axis=0).mean()), 0.0


def _flat_fault(call: Call, dead: float, saturated: float) -> str | None:
    if dead > MOST_DEAD:
        return (
            f"{call}: {dead:.0%} of the units are off for every row; lower the learning rate, "
            "standardise the inputs, or use LeakyReLU or GELU"
        )
    if saturated > MOST_SATURATED:
        return (
            f"{call}: {saturated:.0%} of the values are saturated; standardise the inputs, "
            "start from smaller weights, or put a norm before it"
        )
    return None
