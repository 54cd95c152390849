"""Each operation of the graph gives NumPy's result in ONNX Runtime, at any batch size."""

import numpy as np
import pytest

from nnx.arrays import Spec
from nnx.compiler import ops
from nnx.errors import TraceError
from nnx.export.onnx.translate import RULES, TENSOR_RULES, to_onnx
from nnx.kernels.primitives import scan, scatter_add, windows
from tests.export.onnx.runtime import checked_runner

SPECIAL = [0.0, -0.0, 1e-10, -1e-10, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 30.0, np.inf, np.nan]


def translated(function, row):
    proto = to_onnx(lambda xp, state, inputs: ({}, (function(xp, inputs["x"]),)), {}, row)
    return checked_runner(proto.SerializeToString())


def check(function, *batches, atol=0.0):
    run = translated(function, Spec(batches[0].shape[1:], batches[0].dtype.name))
    for x in batches:
        with np.errstate(all="ignore"):
            expected = function(np, x)
        np.testing.assert_allclose(run(x), expected, rtol=1e-5, atol=atol, strict=True)


def pairs(values, dtype):
    return np.array([(a, b) for a in values for b in values], dtype)


def applied(name):
    return lambda xp, x: getattr(xp, name)(*(x[:, i] for i in range(np_arity(name))))


def np_arity(name):
    return getattr(getattr(np, name), "nin", 1)


def test_every_operation_of_inference_has_a_rule():
    inside_derivatives = {"sloped", "tagged", "collective"}
    assert set(ops.KINDS) - {*RULES, *TENSOR_RULES} == {"input", "all_reduce", *inside_derivatives}


@pytest.mark.parametrize(
    "name",
    [*ops.ARITHMETIC, *ops.COMPARISONS, *ops.ROUNDINGS, *ops.FLOAT_FUNCTIONS, *ops.FLOAT_PAIRS],
)
def test_float_maps(name):
    values = {"copysign": SPECIAL[:-1], "atan2": SPECIAL[:-2]}.get(name, SPECIAL)
    check(applied(name), pairs(values, "float32"))


@pytest.mark.parametrize("dtype", ["int32", "int64", "uint8"])
@pytest.mark.parametrize(
    "name", [*ops.ARITHMETIC, *ops.BITWISE, "floor_divide", "remainder", "negative", "abs"]
)
def test_integer_maps(name, dtype):
    x = pairs([-7, -2, 0, 1, 3, 6], "int64")
    if "shift" in name:
        x[:, 1] = abs(x[:, 1])
    check(applied(name), (abs(x) if dtype == "uint8" else x).astype(dtype))


@pytest.mark.parametrize("name", [*ops.COMPARISONS, *ops.BITWISE[:3], "maximum", "minimum"])
def test_maps_of_booleans(name):
    check(applied(name), pairs([False, True], "bool"))


def running(xp, x, reverse):
    def body(carry, inputs):
        total = xp.tanh(carry[0] * xp.mean(x, axis=(1, 2))[:, None] + inputs[0]) + xp.arange(
            4, dtype=x.dtype
        )
        return (total,), (total * 2, inputs[0])

    (last,), (a, b) = scan(xp, body, (xp.zeros_like(x[:, 0]),), (xp.moveaxis(x, 1, 0),), reverse)
    return xp.moveaxis(a + b + last, 0, 1)


def nested_loops(xp, x):
    def outer(carry, inputs):
        step = lambda c, column: ((c[0] * 0.5 + column[0] * inputs[0][:, 0],), ())  # noqa: E731
        return scan(xp, step, carry, (inputs[0].T,), reverse=True)

    return scan(xp, outer, (x[:, 0, 0],), (xp.moveaxis(x, 1, 0),))[0][0]


FUNCTIONS = {
    "identity": lambda xp, x: x,
    "constant": lambda xp, x: xp.ones_like(x),
    "literal": lambda xp, x: x * xp.asarray([1.0, 2.0, 3.0, 4.0], dtype=x.dtype),
    "slices": lambda xp, x: x[:, 1::3, ::-1] + x[::-1, -2::-3, :],
    "outer": lambda xp, x: x[:, :, :1] * x[:, :1, :],
    "stretch": lambda xp, x: xp.exp(xp.broadcast_to(x[:, :1, :1], x.shape)),
    "batched product": lambda xp, x: x @ x.mT,
    "rows against rows": lambda xp, x: x[:, 0] @ x[:, 0].T,
    "mean over rows": lambda xp, x: x - xp.mean(x, axis=0),
    "reductions": lambda xp, x: xp.prod(x, axis=1) + xp.max(x, axis=1) - xp.min(x, axis=1),
    "long sum": lambda xp, x: xp.mean(xp.tile(x, (1, 1, 101)), axis=(1, 2)),
    "truths": lambda xp, x: xp.max(xp.where(x > 0, x > 1, x < -1), axis=2),
    "take": lambda xp, x: xp.take(x, xp.asarray([3, -1, 0]), axis=1),
    "take along": lambda xp, x: xp.take_along_axis(x, xp.argmax(x, axis=1, keepdims=True), axis=1),
    "join rows": lambda xp, x: xp.concat([x, xp.zeros_like(x)], axis=0),
    "scatter": lambda xp, x: scatter_add(xp, xp.argmax(x[:, 0], axis=1), x[:, 1], 4),
    "windows": lambda xp, x: windows(xp, x[..., None], (3, 2), (2, 1), (2, 1)),
    "scan": lambda xp, x: running(xp, x, False),
    "reverse scan": lambda xp, x: running(xp, x, True),
    "nested scans": nested_loops,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_structure_holds_at_other_batch_sizes(name):
    rng = np.random.default_rng(0)  # 13 is also one of the traced batch sizes
    batches = [rng.normal(size=(n, 13, 4)).astype("float32") for n in (1, 2, 13, 50)]
    check(FUNCTIONS[name], *batches, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x / x.shape[0] ** 0.5,
        lambda xp, x: x[::2],
        lambda xp, x: xp.exp(x) if x.shape[0] > 64 else xp.tanh(x),
        lambda xp, x: x + xp.asarray(np.linspace(0, 1, x.shape[0]))[:, None],
    ],
)
def test_what_cannot_follow_the_batch_size_is_refused(function):
    with pytest.raises(TraceError, match="free batch axis"):
        translated(function, Spec((3,), "float64"))


def test_an_index_out_of_range_gives_nan_or_an_error():
    def lookup(dtype):
        return translated(
            lambda xp, ids: xp.take(xp.arange(3, dtype=dtype) + 5, ids), Spec((), "int64")
        )

    np.testing.assert_array_equal(lookup("float32")(np.array([-1, 7])), [7, np.nan])
    assert lookup("int32")(np.array([-1, 0])).tolist() == [7, 5]
    with pytest.raises(Exception, match="out of data bounds"):
        lookup("int32")(np.array([-1, 7]))
