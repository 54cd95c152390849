"""`backend="cupy"` says what is missing or mistyped, and what to do about it."""

import pickle
import sys
from types import SimpleNamespace

import pytest

from nnx.backend import find_backend
from nnx.errors import BackendError


def install_cupy(monkeypatch, driver, gpus=0, version="14.0.0"):
    def count():
        if not gpus:
            raise RuntimeError("cudaErrorNoDevice")
        return gpus

    runtime = SimpleNamespace(
        driverGetVersion=lambda: driver,
        runtimeGetVersion=lambda: 13000,
        getDeviceCount=count,
        CUDARuntimeError=RuntimeError,
    )
    cupy = SimpleNamespace(__version__=version, cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)


def test_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"needs CuPy.*pip install.*backend='numpy'"):
        find_backend("cupy")


@pytest.mark.parametrize("version", ["9.6.0", "13.6.0"])
def test_an_old_cupy_is_refused(monkeypatch, version):
    install_cupy(monkeypatch, 13000, gpus=1, version=version)
    with pytest.raises(BackendError, match=rf"CuPy 14 or later, but {version}.*--upgrade"):
        find_backend("cupy")


@pytest.mark.parametrize(
    ("driver", "message"),
    [(0, "no NVIDIA driver"), (12040, "install cupy-cuda12x"), (13000, "no usable GPU")],
)
def test_without_a_driver_or_a_gpu(monkeypatch, driver, message):
    install_cupy(monkeypatch, driver)
    with pytest.raises(BackendError, match=rf"{message}.*backend='numpy'"):
        find_backend("cupy")


@pytest.mark.cuda_offline
def test_the_real_cupy_gives_a_backend_or_that_error():
    import cupy

    if cupy.cuda.is_available():
        assert "sm_" in find_backend("cupy").describe()
    else:
        with pytest.raises(BackendError, match="backend='numpy' works"):
            find_backend("cupy")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cupy:2", {}, "no GPU 2; CUDA sees 2"),
        ("cupy:-1", {}, "a GPU's number"),
        ("cupy:first", {}, "a GPU's number"),
        ("cupy", {"precision": "half"}, "'float32' or 'tf32'"),
        ("cupy", {"threads": 2}, "takes no threads"),
    ],
)
def test_bad_options(monkeypatch, name, options, message):
    install_cupy(monkeypatch, 13000, gpus=2)
    with pytest.raises(BackendError, match=message):
        find_backend(name, **options)


@pytest.mark.cuda_offline
def test_a_backend_pickles_as_its_name_and_options(machine):
    backend = pickle.loads(pickle.dumps(find_backend("cupy:1", precision="tf32")))
    assert (backend.device.id, backend.precision) == (1, "tf32")
    assert backend.describe().startswith("GPU 1 of 2: Emulated GPU, sm_90, 4 GiB")


@pytest.mark.cuda_offline
def test_a_rank_takes_its_own_gpu_unless_one_is_named(machine):
    assert [find_backend("cupy").for_rank(rank, 3).device.id for rank in range(3)] == [0, 1, 0]
    assert find_backend("cupy:0").for_rank(1, 2).device.id == 0
