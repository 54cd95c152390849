"""Sums by index on a GPU: right, accurate, and the same bits in whatever order rows arrive."""

import math

import numpy as np
import pytest

from nnx.errors import BackendError
from nnx.kernels.primitives import scatter_add
from tests.nnx_cupy.running import assert_agrees, code_of, compiled, named, pure


def scatter(backend, ids, values, length):
    return compiled(backend).call(lambda xp, i, x: scatter_add(xp, i, x, length), ids, values)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32", "int64", "uint64"])
def test_repeated_rows_add_up_exactly(gpu, dtype):
    rng = np.random.default_rng(0)
    inputs = named(rng.integers(0, 4, 300), rng.integers(-9, 9, (300, 3)).astype(dtype))
    step = pure(lambda xp, i, x: [scatter_add(xp, i, x, length) for length in (5, 1000)])
    assert_agrees(gpu, step, {}, inputs, repeat=3, tolerance=0)


def test_a_dtype_with_no_atomic_add_is_refused():
    inputs = named(np.zeros(3, int), np.zeros((3, 2), "int8"))
    with pytest.raises(BackendError, match=r"got int8; convert"):
        code_of(pure(lambda xp, i, x: [scatter_add(xp, i, x, 5)]), {}, inputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("length", [7, 5000], ids=["small table", "large table"])
def test_the_order_of_the_rows_changes_no_bit(gpu, dtype, length):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, 6, 2000)
    # The terms of one sum differ by powers of ten, and the sums by many more.
    scales = 10.0 ** (rng.integers(-6, 1, (2000, 3)) + 8 * ids[:, None] + [-25, -20, -15])
    values = (rng.normal(size=(2000, 3)) * scales).astype(dtype)
    order = rng.permutation(2000)
    sums = scatter(gpu, ids, values, length)
    assert sums.tobytes() == scatter(gpu, ids[order], values[order], length).tobytes()
    for row, column in np.ndindex(6, 3):
        terms = values[ids == row, column]
        error = abs(sums[row, column] - math.fsum(terms))
        assert error <= np.finfo(dtype).eps * (abs(terms).max() + abs(sums[row, column]))


def test_values_that_are_not_finite_reach_only_their_own_sums(gpu):
    ids, big = np.repeat(np.arange(5), 2), np.finfo("float64").max / 4
    values = np.array([np.inf, 1, -np.inf, np.inf, np.nan, 1, big, big, 2, 3])[:, None]
    expected = [np.inf, np.nan, np.nan, 2 * big, 5, 0]
    np.testing.assert_array_equal(scatter(gpu, ids, values, 6)[:, 0], expected)


def test_one_id_can_be_used_four_million_times(gpu):
    count = 4_000_000
    values = np.full((count, 1), 0.1, "float32")
    values[0] = 1e6  # beside which float32 would round every other term to 0.125
    (total,), (unused,) = scatter(gpu, np.zeros(count, "int32"), values, 2)
    assert (total, unused) == (np.float32(values.sum(dtype="float64")), 0)


def test_a_large_table_needs_no_wide_copy_of_itself():
    inputs = named(np.zeros(64, int), np.zeros((64, 32), "float32"))
    code = code_of(pure(lambda xp, i, x: [scatter_add(xp, i, x, 100_000)]), {}, inputs)
    assert code.layout.nbytes < 100_000 * 32 * 4 / 4
