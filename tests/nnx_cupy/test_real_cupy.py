"""Whole models pass the real CuPy's argument checks, which the emulation's NumPy does not make.

CuPy runs in another process, over `stubbed_cuda`. Its kernels compute nothing there, so these
tests check calls, shapes, dtypes and transfers, and no arithmetic.
"""

import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import numpy as np
import pytest

import nnx
from tests.nnx_cupy import stubbed_cuda
from tests.nnx_cupy.test_training import DENSE, NETWORKS, assert_same_weights, make

pytestmark = pytest.mark.cuda_offline


@pytest.fixture(scope="module")
def on_real_cupy():
    """Calls a function in the other process, and returns its result or raises its error."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, stubbed_cuda.install) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


def shadowed_backend():
    from tests.nnx_cupy.shadowed import ShadowedBackend  # which imports CuPy

    return ShadowedBackend()


def train_and_predict(name, compile, dtype="float32", backend=None):
    """Returns the CUDA calls that this took."""
    layers, x, y = NETWORKS[name]
    backend = backend or shadowed_backend()
    if dtype == "float64":
        backend.library_work = 0  # so that every product goes to cuBLAS
    model = make(layers, backend, dtype, compile=compile)
    reference = make(layers, "numpy", dtype, compile=False)
    stubbed_cuda.calls.clear()
    for each, inputs in ((model, backend.asarray(x)), (reference, x)):
        each.fit(x, y, epochs=1, batch_size=8, validation_data=(x[:9], y[:9]))
        each.fit(inputs, y, epochs=1, batch_size=8, validation_split=0.2)
    assert_same_weights(model, reference, 1e-4)
    assert model.evaluate(x, y) == pytest.approx(reference.evaluate(x, y), rel=1e-4)
    for method in ("predict", "predict_proba"):
        expected = getattr(reference, method)(x)
        np.testing.assert_allclose(getattr(model, method)(x), expected, atol=1e-4)
        on_device = getattr(model, method)(backend.asarray(x))
        np.testing.assert_allclose(on_device.get(), expected, atol=1e-4)
    return stubbed_cuda.calls


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("compile", [True, False], ids=["compiled", "eager"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_model_trains_and_predicts(on_real_cupy, name, compile, dtype):
    calls = on_real_cupy(train_and_predict, name, compile, dtype)
    assert calls["launchKernel"]
    assert bool(calls["graphLaunch"]) == compile


def count_launches_of_cupy(compile):
    """Of CuPy's own kernels in a call of `fit`. It would have to compile each on first use."""
    from nnx_cupy.program import CudaRun

    _, x, y = NETWORKS["dense"]  # whose Standardize takes its statistics eagerly
    model = make(DENSE, shadowed_backend(), "float32", compile=compile)
    stubbed_cuda.calls.clear()
    with mock.patch.object(CudaRun, "_launcher", return_value=lambda: None):
        model.fit(x, y, epochs=2, batch_size=8, validation_split=0.2)
    return stubbed_cuda.calls["launchKernel"]


def test_a_compiled_fit_on_host_data_needs_no_kernel_of_cupy(on_real_cupy):
    assert on_real_cupy(count_launches_of_cupy, True) == 0
    assert on_real_cupy(count_launches_of_cupy, False) > 0


def train_with_a_list_operand(backend=None):
    """Plants a fault: NumPy's functions take a list as an operand, and CuPy's do not."""
    from nnx_cupy import namespace

    exp = namespace.exp
    with mock.patch.dict(vars(namespace), exp=lambda x: namespace.multiply(exp(x), [np.int8(1)])):
        train_and_predict("dense", False, backend=backend)


def test_an_eager_call_that_only_numpy_accepts_is_caught(on_real_cupy, emulated):
    train_with_a_list_operand(emulated)  # the emulation misses it
    with pytest.raises(TypeError, match="Unsupported type <class 'list'>"):
        on_real_cupy(train_with_a_list_operand)


def train_with_a_transfer_during_capture():
    """Plants a fault: a graph would hold a copy from the host."""
    import cupy

    from nnx_cupy.gpu import Gpu

    capture = Gpu.capture

    def with_transfer(gpu, launches):
        return capture(gpu, [lambda: cupy.asarray(np.ones(2)), *launches])

    with mock.patch.object(Gpu, "capture", with_transfer), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        train_and_predict("dense", True)


def test_a_call_that_cupy_forbids_during_capture_is_caught(on_real_cupy):
    with pytest.raises(RuntimeWarning, match="H2D transfers are disallowed"):
        on_real_cupy(train_with_a_transfer_during_capture)


def upload_a_sparse_matrix():
    from cupyx.scipy import sparse

    matrix = object.__new__(sparse.csr_matrix)  # its constructor would load cuSPARSE
    backend = shadowed_backend()
    assert backend.owns(matrix)
    backend.asarray(matrix)


def test_a_sparse_matrix_on_the_gpu_is_refused(on_real_cupy):
    with pytest.raises(nnx.InputError, match=r"sparse csr_matrix on the GPU.*x\.get\(\)"):
        on_real_cupy(upload_a_sparse_matrix)
