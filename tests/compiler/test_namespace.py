"""Every traced function gives NumPy's result, and what cannot be traced says so."""

import itertools

import numpy as np
import pytest

from nnx.errors import BackendError, TraceError
from nnx.kernels.primitives import scatter_add, windows
from tests.compiler.running import assert_matches_eager, call

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((2, 3, 5, 7))
EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2.5, -3.5, 1e-30, 90, -120, 1e30, np.inf, -np.inf, np.nan]

UNARY = """abs negative positive sign square sqrt reciprocal exp expm1 log log1p log2 log10 tanh
sin cos tan asin acos atan sinh cosh asinh acosh atanh
floor ceil trunc round isnan isinf isfinite logical_not real conj"""
BINARY = """add subtract multiply divide maximum minimum pow atan2 copysign logaddexp equal
hypot nextafter floor_divide remainder
not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"""
ON_INTEGERS = """add subtract multiply floor_divide remainder maximum minimum bitwise_and bitwise_or
bitwise_xor bitwise_left_shift bitwise_right_shift less less_equal equal"""
INTEGERS = ["int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]


def assert_elementwise(names, *arrays):
    def every(xp, *arrays):
        return [getattr(xp, name)(*arrays) for name in names]

    results = zip(names, call(every, *arrays), call(every, *arrays, compiled=False), strict=True)
    for name, got, want in results:
        assert got.dtype == want.dtype, name
        if want.dtype.kind == "f":
            info = np.finfo(want.dtype)
            np.testing.assert_allclose(got, want, 4 * info.eps, info.smallest_normal, err_msg=name)
        else:
            np.testing.assert_array_equal(got, want, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_float_functions_at_the_edges(dtype):
    assert_elementwise(UNARY.split(), np.array(EDGES, dtype))
    assert_elementwise(BINARY.split(), *np.array(list(itertools.product(EDGES, EDGES)), dtype).T)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_functions_at_the_edges(dtype):
    info = np.iinfo(dtype)
    values = [n for n in (info.min, -7, -1, 0, 1, 2, 7, info.bits, info.max) if n >= info.min]
    assert_elementwise(["abs", "negative", "sign", "bitwise_invert"], np.array(values, dtype))
    pairs = np.array(list(itertools.product(values, values)), dtype)
    assert_elementwise(ON_INTEGERS.split(), *pairs.T)


@pytest.mark.parametrize("source", ["bool", *INTEGERS, "float16", "float32", "float64"])
def test_casts(source):
    targets = ["bool", *INTEGERS, "float32", "float64"]
    x = (np.arange(37) % 19 * 3.3).astype(source)
    assert_matches_eager(lambda xp, x: [xp.astype(x, getattr(xp, name)) for name in targets], x)


def test_every_float16_widens_exactly():
    halves = np.arange(2**16, dtype="uint16").view("float16")
    assert_matches_eager(lambda xp, x: xp.astype(x, xp.float32), halves)


@pytest.mark.parametrize(
    "function",
    [lambda xp, x: x + x, lambda xp, x: x @ x, lambda xp, x: scatter_add(xp, xp.arange(4), x, 4)],
)
def test_arithmetic_in_float16_is_refused(function):
    with pytest.raises(BackendError, match="convert to float32"):
        call(function, np.ones((4, 4), "float16"))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype):
    assert_matches_eager(lambda xp, x: xp.log2(x), 2 ** np.arange(-99, 99, dtype=dtype))
    (digits,) = call(lambda xp, x: xp.log10(x), 10 ** np.arange(10, dtype=dtype))
    assert digits.tolist() == list(range(10))
    tenths = np.arange(-50, 50, dtype=dtype) / 10
    assert_matches_eager(lambda xp, x: [x // 0.1, x % 0.1, x * 1e17 % -0.3, 7 // x], tenths)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_integer_powers_are_exact(dtype):
    n = np.arange(45, dtype=dtype)
    assert_matches_eager(lambda xp, n: [n**0, n**13, 3**n, n**n], n)
    with pytest.raises(ValueError, match="no negative powers"):
        call(lambda xp, n: n**-1, n)


def test_integers_do_not_wrap_around_on_the_way_to_a_float():
    nanoseconds, counts = np.arange(9) + 17 * 10**17, np.arange(9, dtype="uint64")
    assert_matches_eager(
        lambda xp, t, n: [xp.mean(t), xp.logaddexp(n, 3)], nanoseconds, counts, tolerance=1e-15
    )


def test_a_python_number_does_not_widen_float32():
    x = X.astype("float32")
    assert_matches_eager(lambda xp, x: [xp.hypot(x, 2), xp.logaddexp(0, x)], x, tolerance=1e-6)


def test_integers_compare_with_numbers_outside_their_dtype():
    labels = np.array([0, 156, 255], "uint8")
    assert_matches_eager(lambda xp, y: [y == -100, y != -100, y < 256, y >= -1, y > 300], labels)


EXPRESSIONS = {
    "sums": lambda xp, x, y: [xp.sum(x, axis=a) for a in (None, 0, -1, (0, 2))],
    "statistics": lambda xp, x, y: [xp.mean(x, axis=1), xp.var(x, correction=1), xp.std(x, axis=0)],
    "prod": lambda xp, x, y: xp.prod(x, axis=1, keepdims=True),
    "extremes": lambda xp, x, y: [xp.max(x, axis=1), xp.min(x), xp.max(x > 1, axis=0)],
    "places": lambda xp, x, y: [xp.argmax(x, axis=-1), xp.argmin(x), xp.argmax(x > 0, axis=1)],
    "truth": lambda xp, x, y: [
        xp.any(x > 1, axis=0),
        xp.all(x > -1, axis=2),
        xp.count_nonzero(x > 0, axis=1),
    ],
    "running": lambda xp, x, y: [
        xp.cumulative_sum(x, axis=1),
        xp.cumulative_sum(x > 0, axis=0, include_initial=True),
        xp.cumulative_prod(x[0, 0], include_initial=True),
        xp.diff(x),
        xp.diff(x, axis=1, n=2, prepend=y, append=x[:, :1]),
    ],
    "sums of truths": lambda xp, x, y: xp.vecdot(x > 0, y > 0),
    "tensordot": lambda xp, x, y: [
        xp.tensordot(x, y.T, axes=1),
        xp.tensordot(x, y[0]),
        xp.tensordot(x, y, axes=((2, 0), (-1, 0))),
    ],
    "meshgrid": lambda xp, x, y: [
        *xp.meshgrid(x[0, 0], y[0, :, 0], x[:, 0, 0]),
        *xp.meshgrid(x[0, 0], y[0, :, 0], indexing="ij"),
    ],
    "searchsorted": lambda xp, x, y: [
        xp.searchsorted(xp.asarray([-1, 0, 0, 1, xp.nan]), xp.round(xp.log(x)), side=side)
        for side in ("left", "right")
    ],
    "arrays as indices": lambda xp, x, y: [
        x[xp.arange(len(x)), xp.argmax(y[..., 0], axis=1)],
        x[-1, xp.asarray([[0], [-2]]), xp.arange(7)],
        x[[2, 0]],
    ],
    "NumPy's integers as sizes": lambda xp, x, y: [
        xp.tanh(scatter_add(xp, xp.arange(5), x[0], np.int64(9))),
        xp.sum(windows(xp, x, *np.full((3, 1), 2)), axis=2),
    ],
    "products": lambda xp, x, y: [
        x @ y.mT,
        x @ y[0].T,
        x @ y[0, 0],
        x[0, 0] @ y.mT,
        xp.vecdot(x, y),
    ],
    "indexing": lambda xp, x, y: [x[1], x[..., ::-2], x[:, None, 1:4, -1], x[2:2]],
    "axes": lambda xp, x, y: [xp.moveaxis(x, 0, -1), xp.squeeze(x[:1], axis=0), xp.flip(x), x[0].T],
    "joins": lambda xp, x, y: [
        xp.stack([x, y], axis=2),
        xp.concat([x, y], axis=None),
        *xp.unstack(x),
    ],
    "copies": lambda xp, x, y: [
        xp.roll(x, 2, axis=1),
        xp.repeat(x, 2, axis=1),
        xp.tile(x, (2, 1, 3)),
    ],
    "triangles": lambda xp, x, y: [xp.tril(x, k=1), xp.triu(x), xp.eye(3, 4, k=1)],
    "ranges": lambda xp, x, y: [
        xp.arange(3, 20, 4),
        xp.arange(0.0, 1.0, 0.25),
        xp.linspace(0, 1, 5),
    ],
    "constants": lambda xp, x, y: [xp.ones_like(x), xp.full((2,), 3), x * xp.asarray([*range(7)])],
    "take": lambda xp, x, y: xp.take(x, xp.asarray([4, -1, 0, 0]), axis=1),
    "take_along_axis": lambda xp, x, y: xp.take_along_axis(
        x, xp.argmax(y, axis=1)[:, None], axis=1
    ),
    "powers": lambda xp, x, y: [x**2, x**3, abs(x) ** -0.5, 2.0**x, x // 0.7, x % 0.7],
    "sorting": lambda xp, x, y: [
        xp.sort(x),
        xp.sort(xp.log(x), axis=0),
        xp.argsort(xp.round(xp.log(x)), axis=1, stable=True),
        xp.argsort(x > 0, stable=True),
        xp.sort(x > 0),
        xp.sort(x[..., :0]),
        xp.argsort(x[..., :0]),
    ],
    "isin": lambda xp, x, y: [xp.isin(xp.round(x), xp.round(y[0, :2, :2]), invert=True)],
    "clip": lambda xp, x, y: xp.clip(x, -0.5, 0.5),
    "empty": lambda xp, x, y: [xp.sum(x[:0], axis=0), x[..., :0] @ y.mT[:, :0], xp.exp(x[:0])],
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name):
    assert_matches_eager(EXPRESSIONS[name], X, Y, tolerance=1e-14)


def test_a_descending_sort_is_stable():
    x = np.array([1, 3, 1, np.nan, 3])
    (order,) = call(lambda xp, x: xp.argsort(x, descending=True), x)
    assert order.tolist() == [3, 1, 4, 0, 2]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_nextafter_is_exact(dtype):
    info = np.finfo(dtype)
    powers = np.ldexp(np.ones((), dtype), np.arange(info.minexp - info.nmant, info.maxexp))
    x = np.concatenate([powers, powers * info.dtype.type(1.3), np.nextafter(powers, 0), [info.max]])
    assert_matches_eager(lambda xp, x: [xp.nextafter(x, 0 * x), xp.nextafter(-x, -xp.inf)], x)
    (up,) = call(lambda xp, x: xp.nextafter(-x, xp.inf), x)
    np.testing.assert_array_equal(up, np.nextafter(-x, np.inf))


def test_a_narrow_index_does_not_overflow():
    table = RNG.standard_normal((129, 256))
    (got,) = call(lambda xp, x, i: xp.take(x, i, axis=0), table, np.array([128], "int16"))
    np.testing.assert_array_equal(got, table[128:])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda xp, x: x if xp.sum(x) > 0 else -x, "unknown while a step is compiled"),
        (lambda xp, x: x * float(xp.sum(x)), "unknown while a step is compiled"),
        (lambda xp, x: np.asarray(x), "unknown while a step is compiled"),
        (lambda xp, x: x[x > 0], "use xp.take or xp.where"),
        (lambda xp, x: x[:, xp.arange(2)], "use xp.take or xp.where"),
        (lambda xp, x: x.__setitem__(0, 1), "cannot be written to"),
        (lambda xp, x: xp.nonzero(x), "xp.nonzero cannot be compiled"),
    ],
)
def test_what_cannot_be_traced_names_a_remedy(function, message):
    with pytest.raises(TraceError, match=message):
        call(function, X)
