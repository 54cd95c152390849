"""The GPU backend: CuPy arrays, and steps compiled to CUDA kernels and cuBLAS calls in a graph."""

from typing import Any

from nnx.backend import Backend
from nnx.errors import BackendError

PRECISIONS = ("float32", "tf32")
OLDEST_CUPY = 14
CPU_REMEDY = "backend='numpy' works without a GPU"


def create(device: str | None, precision: str = "float32", **options: Any) -> Backend:
    """The backend for `"cupy"`, on CuPy's current device, or for `"cupy:1"`."""
    if options:
        raise BackendError(f"backend: 'cupy' takes no {', '.join(options)}, only precision")
    if precision not in PRECISIONS:
        raise BackendError(f"precision: expected 'float32' or 'tf32', got {precision!r}")
    if device is not None and not device.isdecimal():
        raise BackendError(f"backend: expected a GPU's number, as in 'cupy:1', got {device!r}")
    count = _count_gpus()
    if device is not None and int(device) >= count:
        raise BackendError(
            f"backend: there is no GPU {device}; CUDA sees {count}, numbered from 0, "
            "so choose one of those or change CUDA_VISIBLE_DEVICES"
        )
    from nnx_cupy.backend import CupyBackend

    return CupyBackend(None if device is None else int(device), precision)


def _count_gpus() -> int:
    """The number of GPUs, or an error that says which of CuPy, a driver and a GPU is missing."""
    try:
        import cupy
    except ImportError as error:
        raise BackendError(
            f"backend: 'cupy' needs CuPy, which failed to import ({error}); install nnx's extra "
            "[cuda13] or [cuda12], or run pip install 'cupy-cuda13x[ctk]' (cupy-cuda12x if "
            f"nvidia-smi shows CUDA 12); {CPU_REMEDY}"
        ) from error
    if int(cupy.__version__.partition(".")[0]) < OLDEST_CUPY:
        raise BackendError(
            f"backend: 'cupy' needs CuPy {OLDEST_CUPY} or later, but {cupy.__version__} is "
            "installed; run pip install --upgrade 'cupy-cuda13x[ctk]' (cupy-cuda12x if nvidia-smi "
            f"shows CUDA 12); {CPU_REMEDY}"
        )
    runtime = cupy.cuda.runtime
    driver = runtime.driverGetVersion() // 1000  # the major version
    needed = runtime.runtimeGetVersion() // 1000
    if driver == 0:
        raise BackendError(
            "backend: 'cupy' found no NVIDIA driver; install one, or start the container with "
            f"--gpus all, until nvidia-smi lists the GPU; {CPU_REMEDY}"
        )
    try:
        return runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if driver < needed:
            raise BackendError(
                f"backend: this CuPy needs a driver for CUDA {needed}, but the driver is for CUDA "
                f"{driver}; update it, or install cupy-cuda{driver}x instead; {CPU_REMEDY}"
            ) from error
        raise BackendError(
            f"backend: 'cupy' found no usable GPU ({error}); check nvidia-smi and "
            f"CUDA_VISIBLE_DEVICES; {CPU_REMEDY}"
        ) from error
