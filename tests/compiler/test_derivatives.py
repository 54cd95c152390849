"""Derivatives of traced functions, to third order, against JAX and against formulas."""

import itertools
import math

import numpy as np
import pytest

import nnx
from nnx.compiler import namespace as tracing
from nnx.compiler import ops
from nnx.compiler.derivatives.forward import jvp
from nnx.compiler.derivatives.reverse import TRANSPOSES, vjp
from nnx.compiler.derivatives.slopes import SLOPED_REDUCTIONS, SLOPES
from nnx.compiler.derivatives.stacking import vmap
from nnx.kernels import activations, losses, special
from nnx.kernels.primitives import scan, scatter_add
from tests.compiler.random_graphs import random_step
from tests.compiler.running import assert_same, call
from tests.contract.targets import on_every_target_but_jax

MODES = ["".join(modes) for modes in itertools.product("fr", repeat=3)]


def along(f, mode, direction):
    """The derivative of the scalar function `f(xp, x)` along `direction`, in forward or reverse."""

    def derived(xp, x):
        def traced(x):
            return [f(tracing, x)]

        v = xp.asarray(direction, dtype=x.dtype, device=x.device)
        if mode == "f":
            return jvp(xp, traced, [x], [v])[1][0]
        return xp.sum(vjp(xp, traced, [x], [1.0])[1][0] * v)

    return derived


def three_orders(f, modes, directions):
    functions = list(itertools.accumulate(zip(modes, directions), _nest, initial=f))[1:]  # noqa: B905
    return lambda xp, x: tuple(function(xp, x) for function in functions)


def _nest(f, pair):
    return along(f, *pair)


def by_jax(f, x, directions):
    import jax
    import jax.numpy as jnp

    class Xp:
        """JAX gives `abs` the slope 1 at 0, where PyTorch and nnx give it 0."""

        def __getattr__(self, name):
            if name == "abs":
                return lambda x: x * jnp.sign(x)
            if name in ("full", "arange"):
                return lambda *args, device=None, **options: getattr(jnp, name)(*args, **options)
            return getattr(jnp, name)

    def nest(f, v):
        return lambda x: jax.jvp(f, [x], [v])[1]

    with jax.enable_x64(True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.core.Tracer, "device", None, raising=False)
        _, *functions = itertools.accumulate(directions, nest, initial=lambda x: f(Xp(), x))
        results = jax.jit(lambda x: [function(x) for function in functions])(x)
        return [np.asarray(result) for result in results]


def assert_close(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-9, atol=1e-9, equal_nan=False)


def random_function(seed):
    """And a point for it, with zeros and ties."""
    rng = np.random.default_rng(seed)
    x = rng.integers(-2, 3, (3, *[(2, 6, 3), (5, 4), (7,)][seed % 3])) / 2
    step, ids = random_step(seed, 8), rng.integers(0, 1000, 23)

    def f(xp, x):
        state = {"a": x[0, ...], "b": x[1, ...]}
        changed, outputs = step(xp, state, {"x": x[2, ...], "ids": xp.asarray(ids)})
        return sum(xp.mean(xp.sin(y + 0.3)) for y in (*outputs, *changed.values()))

    return f, x, rng.normal(size=(3, *x.shape))


@pytest.mark.jax
@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_match_jax_to_third_order(seed):
    f, x, directions = random_function(seed)
    expected, derived = by_jax(f, x, directions), three_orders(f, MODES[seed % 8], directions)
    assert_close(call(derived, x, compiled=False), expected)
    if seed % 4 == 3:
        assert_close(call(derived, x), expected)


def looped(xp, x):
    """Nested loops, with a captured value, an integer carry, and a gather and a scatter by it."""

    def inner(carry, xs):
        return (xp.sin(carry[0] * xs[0] + x[0, 0]),), (carry[0],)

    def outer(carry, xs):
        h, i = carry
        (total,), (steps,) = scan(xp, inner, (h[0],), (xs[0],), reverse=True)
        picked = xp.take(x[1, :], i % 3) * scatter_add(xp, i % 3, steps[:, None], 3)[:, 0]
        return (xp.tanh(h * total + picked), i * 2), (h * picked,)

    (h, _), (ys,) = scan(xp, outer, (x[2, :], xp.arange(3, device=x.device)), (x,))
    return xp.sum(h) + xp.sum(ys * ys)


POINT = np.array([[0.0, 0.5, 0.5], [-0.5, 0.0, 0.25], [0.5, 0.0, 0.0], [0.75, -0.25, 0.75]])
DIRECTIONS = np.random.default_rng(0).normal(size=(3, *POINT.shape))

UNARY = """abs negative sign square exp expm1 log1p tanh sin cos tan asin acos atan sinh cosh asinh
atanh floor ceil trunc round"""
POSITIVE = "sqrt log log2 log10 acosh reciprocal"
BINARY = "multiply maximum minimum logaddexp"
FUNCTIONS = {
    "unary": lambda xp, x: [getattr(xp, name)(x) for name in UNARY.split()],
    "positive": lambda xp, x: [getattr(xp, name)(x + 2) for name in POSITIVE.split()],
    "binary": lambda xp, x: [getattr(xp, name)(x, x[:1, :]) for name in BINARY.split()],
    "ratios": lambda xp, x: [
        getattr(xp, name)(x, x[:1, :] + 0.25) for name in ("divide", "atan2", "remainder")
    ],
    "others": lambda xp, x: [
        (x + 2) ** x[:1, :],
        x**5,
        xp.hypot(x, x[:1, :] + 2),
        xp.copysign(x + 2, x - 0.1),
        xp.clip(x, 0, 0.5),
    ],
    "reductions": lambda xp, x: [
        *(f(x, axis=axis) for f in (xp.prod, xp.max, xp.min) for axis in (0, 1, None)),
        xp.std(x, axis=0),
        xp.cumulative_prod(x + 0.5, axis=0),
        xp.sort(x, axis=0) * x,
    ],
    "loops": lambda xp, x: [looped(xp, x)],
}


@pytest.mark.jax
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_match_jax_at_zeros_and_ties(name):
    def f(xp, x):
        return sum(xp.sum(xp.sin(y + 0.3)) for y in FUNCTIONS[name](xp, x))

    expected = by_jax(f, POINT, DIRECTIONS)
    for modes in ["rfr"] if name == "loops" else ["frf", "rfr"]:
        assert_close(three_orders(f, modes, DIRECTIONS)(np, POINT), expected)


@on_every_target_but_jax
def test_every_target_gives_the_same_derivatives_and_order(target):
    def f(xp, x):
        return looped(xp, x) + xp.sum(
            xp.sort(x, axis=0) * xp.astype(xp.argsort(x, stable=True), x.dtype)
        )

    derived, x = three_orders(f, "rf", DIRECTIONS), POINT.astype("float32")
    np.testing.assert_allclose(target.call(derived, x), derived(np, POINT), rtol=1e-4)


def test_every_operation_on_floats_has_a_rule():
    ruled = {*SLOPES, *SLOPED_REDUCTIONS, *TRANSPOSES, "matmul", "scan", "item", "sloped"}
    on_floats = {op for op in ops.MAPS if ops.accepts(op, "float64")} - {*ops.COMPARISONS}
    others = {op for op, kind in ops.KINDS.items() if kind not in ("map", "leaf")}
    assert on_floats | others == ruled


DENSITY = 1 / math.sqrt(2 * math.pi)
AT_ZERO = {
    "sigmoid": (activations.sigmoid, [1 / 4, 0, -1 / 8]),
    "softplus": (activations.softplus, [1 / 2, 1 / 4, 0]),
    "silu": (activations.silu, [1 / 2, 1 / 2, 0]),
    "gelu": (activations.gelu, [1 / 2, 2 * DENSITY, 0]),
    "normal_cdf": (special.normal_cdf, [DENSITY, 0, -DENSITY]),
    "relu": (activations.relu, [0, 0, 0]),
    "binary": (lambda xp, x: losses.binary_cross_entropy(xp, x, xp.ones(1))[0], [-1 / 2, 1 / 4, 0]),
}


@pytest.mark.parametrize("name", AT_ZERO)
def test_stable_forms_have_no_kink_at_zero(name):
    function, expected = AT_ZERO[name]
    for modes in MODES:
        derived = three_orders(lambda xp, x: xp.sum(function(xp, x)), modes, np.ones((3, 1)))
        assert_close(derived(np, np.zeros(1)), expected)


def in_a_loop(xp, x):
    def body(carry, xs):
        return (carry[0] + xp.where(xs[0] > 0, xs[1], 0.0),), ()

    return scan(xp, body, (xp.zeros(()),), (x, xp.log(x)))[0][0]


UNTAKEN = {
    "log": lambda xp, x: xp.where(x > 0, xp.log(x), 0.0),
    "deeper": lambda xp, x: xp.where(x > 0, 2 * xp.log(xp.sqrt(x * x * x) / x), 1.0),
    "sum": lambda xp, x: xp.where(x > 0, xp.sum(xp.log(x[:, None] * xp.ones(2)), axis=1) / 2, 0.0),
    "product": lambda xp, x: xp.where(
        x > 0, xp.log(x[:, None] * xp.ones(2)) @ (xp.ones(2) * x[2] / x[2] / 2), 0.0
    ),
    "loop": in_a_loop,
}


@pytest.mark.parametrize("name", UNTAKEN)
def test_the_branch_that_is_not_taken_sends_no_nan(name):
    x = np.array([-1.0, 0.0, 2.0])
    for modes in MODES:
        derived = three_orders(lambda xp, x: xp.sum(UNTAKEN[name](xp, x)), modes, np.ones((3, 3)))
        assert_close(derived(np, x), [1 / 2, -1 / 4, 1 / 4])


def test_nor_does_a_branch_whose_higher_derivatives_alone_are_infinite():
    def f(xp, x):
        return xp.sum(xp.where(x > 0, x**1.5, 0.0))

    for modes in MODES:
        derived = three_orders(f, modes, np.ones((3, 2)))
        assert_close(derived(np, np.array([0.0, 1.0])), [1.5, 0.75, -0.375])


def test_the_branch_that_is_taken_keeps_its_infinity():
    slope = nnx.grad(lambda x: tracing.where(x >= 0, tracing.sqrt(x), 0.0))([-1.0, 0.0])
    assert slope.tolist() == [0, math.inf]


def test_nested_derivatives_do_not_confuse_their_arguments():
    def outer(x):
        return x * nnx.grad(lambda y: x + y)(x)

    assert nnx.grad(outer)([3.0]).tolist() == [1]
    assert call(lambda xp, x: nnx.grad(lambda y: x * y)(x), np.array([3.0]))[0].tolist() == [3]


def test_derivative_takes_one_column_and_stop_gradient_holds_at_every_order():
    def f(x):
        return x[:, :1] ** 3 * x[:, 1:] * nnx.stop_gradient(x[:, :1])

    by_first = nnx.derivative(f, 0)
    assert nnx.derivative(by_first, 0)([[2.0, 5.0]]).tolist() == [[6 * 2 * 5 * 2]]
    assert nnx.derivative(by_first, -1)([[2.0, 5.0]]).tolist() == [[3 * 4 * 2]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nnx.grad(lambda x: x * 0.5)([1, 2]), "input is int64, and only floating-point"),
        (lambda: nnx.derivative(lambda x: x * 0.5, 0)([[1]]), "input is int64"),
        (lambda: nnx.grad(tracing.argmax)([1.0, 2.0]), "gave int64, and only floating-point"),
        (lambda: nnx.grad(lambda x: (x, x))([1.0]), "gave a tuple"),
        (lambda: nnx.derivative(lambda x: x, 2)([[1.0, 2.0]]), "has no column 2"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(nnx.InputError, match=message):
        mistake()


@pytest.mark.parametrize("seed", [*range(8), "loops"])
def test_a_stack_of_arguments_gives_the_stacked_results(seed):
    f, _, points = (looped, None, DIRECTIONS) if seed == "loops" else random_function(seed)

    def gradient(x):
        return vjp(tracing, lambda x: [f(tracing, x)], [x], [1.0])[1]

    expected = np.stack([nnx.grad(lambda x: f(tracing, x))(x) for x in points])
    assert_same(call(lambda xp, stack: vmap(gradient, [stack]), points), [expected], 1e-12)
