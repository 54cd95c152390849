"""Matrix products, by cuBLAS or generated: NumPy's result, with no needless copy or call."""

import itertools
import math
import re

import numpy as np
import pytest

from nnx.backend import find_backend
from nnx.errors import BackendError
from nnx.kernels.primitives import windows
from nnx_cupy import cublas
from nnx_cupy.launches import Product
from nnx_cupy.tiling import ProductTile, tile
from tests.nnx_cupy.running import assert_agrees, code_of, compiled, fusing_all, named, pure

M, K, N = 5, 7, 3


def operands(*shapes, dtype="float64"):
    rng = np.random.default_rng(0)
    return named(*(rng.normal(size=shape).astype(dtype) for shape in shapes))


def transposes(batch):
    for left, right in itertools.product((False, True), repeat=2):
        shapes = (*batch, *((K, M) if left else (M, K))), (*batch, *((N, K) if right else (K, N)))
        yield shapes, lambda a, b, ta=left, tb=right: (a.mT if ta else a) @ (b.mT if tb else b)


IN_PLACE = [
    *transposes(()),
    *transposes((2, 3)),
    (((M, K), (4, K, N)), lambda a, b: a @ b),
    (((4, M, K), (K, N)), lambda a, b: a @ b),
    (((1, K), (K, N)), lambda a, b: a @ b),
    (((K, M), (K, 1)), lambda a, b: a.T @ b),
    (((K,), (K,)), lambda a, b: a @ b),
    (((4, 1, K), (4, K, 1)), lambda a, b: a @ b),
    (((9, 20), (20, 9)), lambda a, b: a[2::2, 3:10] @ b[1:8, 4:7]),
    (((M, 4, K), (K, 4, N)), lambda a, b: a[:, 1, :] @ b[:, 3, :]),
]
COPIED = [
    (((M, 2 * K), (K, N)), lambda a, b: a[:, ::2] @ b),
    (((M, K), (K, N)), lambda a, b: a[::-1, :] @ b[:, ::-1]),
    (((4, M, K), (4, K, N)), lambda a, b: a[::-1, ...] @ b),
    (((2, 1, M, K), (1, 3, K, N)), lambda a, b: a @ b),
]


def as_step(product):
    return pure(lambda xp, a, b: [product(a, b)])


@pytest.mark.parametrize(("shapes", "product"), IN_PLACE + COPIED)
def test_layouts(gpu, shapes, product):
    gpu.library_work = 0
    assert_agrees(gpu, as_step(product), {}, operands(*shapes))


@pytest.mark.parametrize(("shapes", "product"), IN_PLACE)
def test_transposes_slices_and_batches_take_one_call_and_no_copy(shapes, product):
    code = code_of(as_step(product), {}, operands(*shapes), library_work=0)
    assert [type(action) for action in code.actions] == [Product]


@pytest.mark.parametrize(("shapes", "product"), COPIED)
def test_other_layouts_are_copied_for_cublas(shapes, product):
    code = code_of(as_step(product), {}, operands(*shapes), library_work=0)
    assert isinstance(code.actions[-1], Product)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float16", 4e-3), ("float32", 1e-5), ("int32", 0)]
)
def test_dtypes(gpu, dtype, tolerance):
    gpu.library_work = 0
    assert_agrees(
        gpu,
        as_step(lambda a, b: a @ b),
        {},
        operands((2, M, K), (2, K, N), dtype=dtype),
        1,
        tolerance,
    )


def float32_error(backend):
    a, b = operands((128, 128), (128, 128), dtype="float32").values()
    got = compiled(backend).call(lambda xp, a, b: a @ b, a, b)
    return np.abs(got - a.astype("float64") @ b).max()


def test_float32_is_true_float32(gpu):
    assert float32_error(gpu) < 1e-4


def test_tf32_is_used_when_asked_for(gpu):
    if int(re.search(r"sm_(\d+)", gpu.describe())[1]) < 80:
        pytest.skip("TF32 needs Ampere or later")
    assert 1e-4 < float32_error(find_backend("cupy", precision="tf32")) < 0.1


def test_a_batch_too_large_for_one_call_takes_several(gpu):
    gpu.library_work = 0
    step, inputs = as_step(lambda a, b: a @ b), operands((70_000, 2, 3), (70_000, 3, 2))
    assert code_of(step, {}, inputs, library_work=0).library_calls == 2
    assert_agrees(gpu, step, {}, inputs)


def test_products_that_share_an_operand_are_one_call(gpu):
    def step(xp, x, a, b, c):
        q, k, v = x @ a + 1, x @ b, xp.tanh(x @ c)
        later = x @ (x.T @ v)  # which cannot join the products that it needs
        return later, x.T @ q, x.T @ k, q.T @ later, k.T @ later

    gpu.library_work = 0
    inputs = operands((M, K), (K, N), (K, 4), (K, 2))
    # Three of x, then two that need them, two of x.T, and two with `later` on the right.
    assert code_of(pure(step), {}, inputs, library_work=0).library_calls == 5
    assert_agrees(gpu, pure(step), {}, inputs)


def test_large_weights_are_not_copied_for_the_sake_of_a_few_rows():
    x, w = np.zeros((2, 2048), "float32"), np.zeros((2048, 2048), "float32")
    code = code_of(pure(lambda xp, x, a, b: [x @ a, x @ b]), {}, named(x, w, w))
    assert (code.library_calls, code.layout.nbytes) == (2, 0)


def test_a_convolution_and_its_gradient_share_one_copy_of_the_windows():
    def step(xp, x, w):
        patches = xp.reshape(windows(xp, x, (3, 3), (1, 1), (1, 1)), (-1, 144))
        return [patches.T @ xp.tanh(patches @ w)]

    code = code_of(pure(step), {}, operands((64, 16, 16, 16), (144, 32)))
    assert code.library_calls == 2
    assert sum(math.prod(b.shape) >= 64 * 14 * 14 * 144 for b in code.layout.offsets) == 1


def test_only_a_product_with_few_sums_is_split_into_partial_sums():
    def batch_of(*shapes):
        inputs = named(*(np.zeros(shape, "float32") for shape in shapes))
        return (
            code_of(as_step(lambda a, b: a @ b), {}, inputs, library_work=0).actions[0].gemm.batch
        )

    assert batch_of((512, 8192), (8192, 512)) == 1
    assert batch_of((32, 8192), (8192, 32)) >= 8


TILED = [((2, 37, 70), (2, 70, 45)), ((3, 300), (300, 130)), ((66, 9), (9, 18))]


@pytest.mark.parametrize(
    ("seed", "dtype", "tolerance"),
    [(0, "float16", 4e-3), (1, "float32", 1e-4), (2, "float32", 1e-4), (3, "float64", 1e-12)],
)
def test_generated_tiles_in_every_layout(gpu, seed, dtype, tolerance):
    def step(xp, *matrices):
        for i in range(0, len(matrices), 4):
            a, b, a_transposed, b_transposed = matrices[i : i + 4]
            yield from (a @ b, a_transposed.mT @ b, a @ b_transposed.mT)

    arrays = []
    for shapes in TILED:
        pair = operands(*shapes, dtype=dtype).values()
        arrays += [*pair, *(x.mT.copy() for x in pair)]
    with fusing_all(seed):
        kernels = code_of(pure(step), {}, named(*arrays)).plan.kernels
        assert all(isinstance(tile(kernel), ProductTile) for kernel in kernels)
        assert_agrees(gpu, pure(step), {}, named(*arrays), tolerance=tolerance)


@pytest.mark.cuda_offline
def test_a_failing_call_raises(emulated, monkeypatch):
    monkeypatch.setitem(cublas.COMPUTE_TYPES, "float64", 68)
    emulated.library_work = 0
    with pytest.raises(BackendError, match="cublasGemmEx failed: not supported"):
        assert_agrees(emulated, as_step(IN_PLACE[0][1]), {}, operands((M, K), (K, N)))


@pytest.mark.cuda_offline
def test_a_swapped_transpose_flag_is_caught(emulated, monkeypatch):
    real = cublas.Cublas.gemm

    def swapped(self, gemm, *args):
        real(self, gemm._replace(a=gemm.a._replace(transposed=not gemm.a.transposed)), *args)

    monkeypatch.setattr(cublas.Cublas, "gemm", swapped)
    emulated.library_work = 0
    with pytest.raises(AssertionError, match="Not equal"):
        assert_agrees(emulated, as_step(IN_PLACE[0][1]), {}, operands((K, K), (K, K)))
