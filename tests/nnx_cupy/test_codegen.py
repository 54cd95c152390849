"""Generated kernels against eager NumPy: random graphs, each way to reduce, gathers."""

import numpy as np
import pytest

from nnx.arrays import ANY_ROWS, Spec
from nnx_cupy.limits import THREADS
from nnx_cupy.tiling import WARP, tile
from tests.compiler.random_graphs import arrays, random_step
from tests.nnx_cupy.running import assert_agrees, code_of, named, pure

REDUCED_SHAPES = [(1, 3), (3, 1000), (70, 2), (37, 10), (5, 200), (300, 37), (9, 33), (2000, 1)]


def reductions(xp, *matrices):
    for x in matrices:
        for axis in (0, 1):
            peak = xp.max(x, axis=axis, keepdims=True)
            yield xp.sum(xp.exp(x - peak), axis=axis)
            yield xp.argmin(x, axis=axis)


def matrices(dtype="float64"):
    rng = np.random.default_rng(0)
    return named(*(rng.normal(size=shape).astype(dtype) for shape in REDUCED_SHAPES))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs(gpu, seed):
    gpu.library_work = [0, 1 << 40][seed % 2]
    gpu.fuses_rows = seed % 4 > 0
    assert_agrees(gpu, random_step(seed), *arrays(seed, "float64"), repeat=3, tolerance=1e-8)


def test_the_reduced_shapes_reach_every_way_of_combining_lanes():
    tilings = map(tile, code_of(pure(reductions), {}, matrices()).plan.kernels)
    ways = {(t.step == 1, t.lanes > 1 and t.step < WARP, t.lanes * t.step > WARP) for t in tilings}
    # Along rows: shuffles, then shared memory too. Across columns: shared memory, then both.
    assert ways >= {
        (True, True, False),
        (True, True, True),
        (False, False, True),
        (False, True, True),
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
def test_reductions(gpu, dtype, tolerance):
    gpu.fuses_rows = False  # so that each kernel is tiled as the test above has it
    assert_agrees(gpu, pure(reductions), {}, matrices(dtype), tolerance=tolerance)


def test_reductions_of_narrow_dtypes(gpu):
    def narrow(xp, *arrays):
        return [f(x, axis=axis) for x in arrays for axis in (0, 1) for f in (xp.sum, xp.min)]

    x = np.random.default_rng(0).integers(-3, 4, (40, 130))
    assert_agrees(gpu, pure(narrow), {}, named(*map(x.astype, ("bool", "int8", "float16"))))


def test_nan_reaches_the_result_from_any_lane(gpu):
    x = np.where(np.eye(300, dtype=bool), np.nan, np.float32(1))
    step = pure(lambda xp, x: (xp.max(x, axis=0), xp.min(x, axis=1), xp.maximum(x, 0)))
    assert_agrees(gpu, step, {}, named(x))


def test_threads_read_neighbouring_elements():
    def tiling(axis):
        step = pure(lambda xp, x: [xp.sum(x, axis=axis)])
        return tile(*code_of(step, {}, named(np.zeros((512, 512), "float32"))).plan.kernels)

    assert tiling(1).step == 1 and tiling(1).lanes >= WARP
    assert tiling(0).step * tiling(0).lanes == THREADS and tiling(0).step >= 8


def test_offsets_past_two_to_the_31(gpu):
    rows, last = 2**21 + 1, np.arange(1024).astype("uint8")
    with gpu.active():
        big = gpu.xp.zeros((rows, 1024), dtype="uint8")  # untouched pages cost the host nothing
    gpu.assign({"row": big[-1, :]}, "row", last)

    def read(xp, whole, table, index):
        return whole[:: 2**20, :] + 1, xp.take(table, index, axis=0)

    specs = named(gpu.spec(big), Spec((ANY_ROWS, 1024), "uint8"), Spec((1,), "int32"))
    run = gpu.compile(pure(read), {}, specs).bind({}, named(big))
    strided, gathered = map(gpu.to_numpy, run(big, np.array([rows - 1], "int32")))
    np.testing.assert_array_equal(strided[-1], last + 1)
    np.testing.assert_array_equal(gathered[0], last)
