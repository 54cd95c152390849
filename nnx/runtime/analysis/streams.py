"""Checks that layers give the same outputs on a sequence in pieces as on the whole."""

from collections.abc import Callable

import numpy as np

from nnx.backend import Backend
from nnx.compiler.axes import MIXED, Axes, axis_of, follow
from nnx.compiler.graph import Node, walk, without_reshape
from nnx.compiler.traced import as_node
from nnx.errors import InputError
from nnx.layers.base import is_within
from nnx.runtime.analysis.recording import LayerCall, Recording, with_reshaped
from nnx.runtime.analysis.rows import constants


def check_streams(longer: Recording, shorter: Recording) -> None:
    """Refuse a layer that needs other steps but carries nothing, given traces of two pieces.

    A layer that carries its past is trusted, with all the layers inside it.
    """
    x = as_node(longer.x)
    carrying = tuple(longer.shared.declared.carrying)
    axes: Axes = {x: axis_of(x.shape, 1)}
    done: tuple[set[Node], set[Node]] = (set(), set())
    latest: set[Node] = set()  # values that stand for all steps so far, such as a last state
    for call, other in zip(longer.calls, shorter.calls, strict=False):
        y, has_steps = as_node(call.y), call.y.shape != other.y.shape
        if is_within(call.path, carrying):
            if not is_within(call.path, tuple({*carrying} - {call.path})):
                _check_further_arrays(call, other, x)
            axes |= with_reshaped({y: axis_of(y.shape, 1) if has_steps else None})
            if not has_steps:
                latest.add(without_reshape(y))
        else:
            axes = _follow_steps(y, axes, latest)
            same_numbers = constants([y], done[0]) == constants([as_node(other.y)], done[1])
            if has_steps:
                is_right = axes[y] not in (None, MIXED) and latest.isdisjoint(walk([y]))
            else:
                is_right = axes[y] is None
            if not (is_right and same_numbers):
                raise _cannot_stream(call)
        done[0].update(walk([y], done[0]))
        done[1].update(walk([as_node(other.y)], done[1]))


def _check_further_arrays(call: LayerCall, other: LayerCall, x: Node) -> None:
    """One with no steps, such as a first state, must be the same for every piece."""
    for array, shorter in zip(call.more, other.more, strict=True):
        if array.shape == shorter.shape and x in walk([as_node(array)]):
            raise InputError(
                f"{call}: is given a summary of the sequence, of which streams and generate would "
                "see only a piece; call the model on whole sequences"
            )


def try_streams(run: Callable[..., Recording], x: np.ndarray, backend: Backend) -> None:
    """`check_streams` for layers with no graph: `run` takes `x` whole, and then in two pieces."""
    options = {"max_steps": x.shape[1]}
    whole, early = run(x), run(x[:, :-1], carry={}, **options)
    late = run(x[:, -1:], carry=early.shared.new_carry, **options)
    for calls in zip(whole.calls, early.calls, late.calls, strict=True):
        expected, before, got = (backend.to_numpy(call.y) for call in calls)
        if expected.shape != got.shape:  # it still has a time axis
            got = np.concatenate([before, got], axis=1)
        tolerance = 1e-3 * np.abs(expected).max()
        if expected.shape != got.shape or not np.allclose(expected, got, 0, tolerance, True):
            raise _cannot_stream(calls[0])


def _cannot_stream(call: LayerCall) -> InputError:
    return InputError(
        f"{call}: looks at other steps, and streams and generate would show it only a piece at "
        "a time; keep its past with scope.carried and scope.carry, or call the model on whole "
        "sequences"
    )


def _follow_steps(y: Node, known: Axes, latest: set[Node]) -> Axes:
    """`follow`, but the last step may be picked out, since a piece ends where the whole does."""
    axes = follow([y], known)
    picks = [x for x in axes if x not in known and _is_last_step(x, axes)]
    latest.update(picks)
    return follow([y], known | dict.fromkeys(picks)) if picks else axes


def _is_last_step(x: Node, axes: Axes) -> bool:
    if x.op != "slice":
        return False
    shape, steps = x.inputs[0].shape, axes[x.inputs[0]]
    return any(
        axis_of(shape, dim) == steps and x.shape[dim] == 1 and start == shape[dim] - 1
        for dim, (start, _) in enumerate(x.attr)
    )
