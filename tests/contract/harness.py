"""What a case of the contract suite is, and how a layer is run without a model around it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from nnx.layers.base import Layer, Pass, Scope
from tests.contract.targets import EAGER

KEY = np.array([7, 3], np.int32)


@dataclass(frozen=True)
class Case:
    """A layer and an input. List these as CASES in any file here named `cases_*.py`."""

    name: str
    layer: Layer
    x: tuple[int, ...] | np.ndarray
    """The input, or the shape of a random one. Integers stay integers, and have no gradient."""
    oracle: Callable | None = None
    """`(torch, x, variables) -> y`. The layer's path is "0", and this prefix is left off."""
    training: bool = True
    differentiable: bool = True

    def arrays(self, dtype):
        """The input, parameters, state and output gradient. No bias is 0 and no scale is 1."""
        rng = np.random.default_rng(0)
        x = rng.normal(size=self.x) if isinstance(self.x, tuple) else self.x
        x = x.astype(dtype if x.dtype.kind == "f" else np.int32)

        def create(path, variable):
            _, shape, _, init = variable
            return (init(rng, shape) + rng.uniform(-0.2, 0.2, shape)).astype(dtype)

        built = Pass(np, np.dtype(dtype), "cpu", {}, {}, self.training, KEY, create=create)
        with np.errstate(over="ignore"):
            y, _ = Scope(built).run(0, self.layer, x)
        return x, built.params, built.state, rng.normal(size=y.shape).astype(dtype)


def run_layer(layer, x, params=(), state=(), dy=None, *, target=EAGER, training=True, key=KEY):
    """`y`, `dx`, `grad/<path>` and `state/<path>` from one pass on a target, in a dict.

    If the layer adds losses, their sum is `added`, and the gradients include those of its sum.
    """
    params, state, names = dict(params), dict(state), []
    dtype = next(a.dtype.name for a in (dy, *params.values(), x) if a is not None)

    def step(xp, variables, inputs):
        groups = ({path: variables[path] for path in group} for group in (params, state))
        shared = Pass(xp, getattr(xp, dtype), inputs["x"].device, *groups, training, inputs["key"])
        y, backward = Scope(shared).run(0, layer, inputs["x"])
        added = sum(loss.values for loss in shared.losses) if shared.losses else None
        shared.loss_gradient = None if added is None else xp.ones_like(added)
        results = {"y": y, "added": added, "dx": None if dy is None else backward(inputs["dy"])}
        results |= {f"grad/{path}": grad for path, grad in shared.grads.items()}
        results |= {f"state/{path}": value for path, value in shared.new_state.items()}
        names[:] = [name for name, value in results.items() if value is not None]
        return {}, tuple(results[name] for name in names)

    inputs = {"x": x, "key": key} | ({} if dy is None else {"dy": dy})
    outputs = target.run(step, params | state, inputs, dtype)[1]
    return dict(zip(names, outputs, strict=True))


def assert_close(got, expected, dtype, name=""):
    """Equal shapes, the right dtype, and values equal to within rounding."""
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, np.dtype(dtype)), name
    tolerance = {"float32": 3e-5, "float64": 1e-11}[dtype] * np.abs(expected).max(initial=1)
    np.testing.assert_allclose(got, expected, 0, tolerance, equal_nan=False, err_msg=name)


def assert_is_gradient(function, at, gradient, name="", step=1e-6):
    """`gradient` matches central differences of a scalar function, along random directions."""
    for direction in np.random.default_rng(1).normal(size=(3, *at.shape)):
        slope = (function(at + step * direction) - function(at - step * direction)) / (2 * step)
        assert np.sum(gradient * direction) == pytest.approx(slope, rel=1e-6, abs=1e-7), name


def all_cases():
    paths = sorted(Path(__file__).parent.glob("cases_*.py"))
    modules = [importlib.import_module(f"tests.contract.{path.stem}") for path in paths]
    return [case for module in modules for case in module.CASES]
