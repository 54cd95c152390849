"""Every layer: finite differences and PyTorch vouch for NumPy, and NumPy for every other target."""

import dataclasses

import numpy as np
import pytest

import nnx
from tests.contract.harness import all_cases, assert_close, assert_is_gradient, run_layer
from tests.contract.targets import on_every_target_and_dtype

CASES = all_cases()


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def widened(value):
    if isinstance(value, dict):
        return {name: widened(array) for name, array in value.items()}
    return value.astype(np.float64) if value.dtype.kind == "f" else value


@for_each(CASES)
@on_every_target_and_dtype
def test_agrees_with_numpy_in_float64_and_keeps_the_dtype(case, target, dtype):
    arrays = case.arrays(dtype)
    expected = run_layer(case.layer, *map(widened, arrays), training=case.training)
    got = run_layer(case.layer, *arrays, training=case.training, target=target)
    assert got.keys() == expected.keys()
    for name in expected:
        assert_close(got[name], expected[name], dtype, name)


@for_each([case for case in CASES if case.differentiable])
def test_backward_matches_finite_differences(case):
    x, params, state, dy = case.arrays("float64")
    got = run_layer(case.layer, x, params, state, dy, training=case.training)

    def score(x=x, changed=()):
        run = run_layer(case.layer, x, params | dict(changed), state, dy, training=case.training)
        return np.sum(run["y"] * dy) + np.sum(run.get("added", 0))

    if x.dtype.kind == "f":
        assert_is_gradient(score, x, got["dx"], "dx")
    for path, value in params.items():
        assert_is_gradient(lambda v, p=path: score(x, {p: v}), value, got[f"grad/{path}"], path)


@dataclasses.dataclass(frozen=True)
class ForwardAlone(nnx.Layer):
    layer: nnx.Layer

    def forward(self, scope, x, *more):
        result = self.layer.forward(scope, x, *more)
        return result[0] if isinstance(result, tuple) else result


@for_each([case for case in CASES if case.differentiable])
def test_the_derived_backward_pass_equals_the_written_one(case):
    arrays = case.arrays("float64")
    written = run_layer(case.layer, *arrays, training=case.training)
    derived = run_layer(ForwardAlone(case.layer), *arrays, training=case.training)
    assert derived.keys() == written.keys()
    for name in written:
        assert_close(derived[name], written[name], "float64", name)


@pytest.mark.torch
@for_each([case for case in CASES if case.oracle])
def test_matches_pytorch(case):
    import torch

    x, params, state, dy = case.arrays("float64")
    got = run_layer(case.layer, x, params, state, dy, training=case.training)
    floats = x.dtype.kind == "f"
    x = torch.tensor(x, requires_grad=True) if floats else torch.tensor(x).long()
    variables = {k: torch.tensor(v, requires_grad=k in params) for k, v in (params | state).items()}
    y = case.oracle(torch, x, {path.removeprefix("0."): v for path, v in variables.items()})
    y.backward(torch.tensor(dy))

    expected = {"y": y} | ({"dx": x.grad} if floats else {})
    expected |= {f"grad/{path}": variables[path].grad for path in params}
    expected |= {f"state/{path}": variables[path] for path in state if case.training}
    for name, value in expected.items():
        assert_close(got[name], value.detach().numpy(), "float64", name)


@for_each(CASES)
def test_leaves_its_arrays_alone_and_treats_rows_separately_in_evaluation(case):
    x, params, state, dy = case.arrays("float64")
    for array in (x, dy):
        array.flags.writeable = False
    whole = run_layer(case.layer, x, params, state, training=False)
    assert whole.keys() - {"added"} == {"y"}
    dy = np.ones_like(whole["y"][-1:])
    last = run_layer(case.layer, x[-1:], params, state, dy, training=False)
    assert_close(last["y"], whole["y"][-1:], "float64")


def test_every_public_layer_has_a_case():
    def kinds(value):
        if isinstance(value, nnx.Layer):
            return {type(value)} | kinds(
                [getattr(value, f.name) for f in dataclasses.fields(value)]
            )
        return set().union(*map(kinds, value)) if isinstance(value, list | tuple) else set()

    public = (getattr(nnx, name) for name in nnx.__all__)
    layers = {cls for cls in public if isinstance(cls, type) and issubclass(cls, nnx.Layer)}
    assert layers - kinds([case.layer for case in CASES]) == {nnx.Layer}
