"""The part of CuPy that nnx uses. `test_cupy_api.py` holds all of it against the real thing."""

import ctypes
import inspect
import sys
from types import SimpleNamespace as Names

import numpy as np

from tests.nnx_cupy.emulation import arrays, toolchain
from tests.nnx_cupy.emulation import machine as cuda
from tests.nnx_cupy.emulation.machine import machine


class RawKernel:
    def __call__(self, grid, block, args):
        assert self._device == machine.device, "a kernel of another GPU"
        assert len(args) == self._parameters and all(type(arg) is int for arg in args)
        (blocks,), (threads,), pointers = grid, block, (ctypes.c_void_p * len(args))(*args)
        assert 0 < blocks < 2**31 and threads <= 1024 and 8 * len(args) <= 4096

        def run():
            finished = toolchain.fibers().launch(self._entry, pointers, blocks, threads)
            assert finished, "some threads never reached a barrier"

        machine.stream._enqueue("launches", run, args)


class RawModule:
    def __init__(self, *, code, options):
        self._code, self._options = code, options

    def get_function(self, name):
        machine.driver_allocates("module", cuda.CUDADriverError)
        for architecture in toolchain.ARCHITECTURES:
            toolchain.compile_for_gpu(self._code, self._options, architecture)
        kernel = RawKernel()
        kernel._entry = getattr(toolchain.compile_for_host(self._code), f"run_{name}")
        kernel._parameters, kernel._device = toolchain.entries(self._code)[name], machine.device
        return kernel


class MemoryPool:
    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        if machine.pool_has_stock:
            machine.starved.clear()

    def used_bytes(self):
        return machine.used

    def get_limit(self):
        return 0


class StandardNamespace:
    """The names and signatures of array-api-compat's CuPy, with NumPy behind them."""

    def __getattr__(self, name):
        real, ours = getattr(sys.modules["array_api_compat.cupy"], name), getattr(np, name)
        if not callable(real) or isinstance(real, type):
            return ours
        signature = inspect.signature(real) if inspect.isfunction(real) else None

        def call(*args, **kwargs):
            if signature:  # ufuncs have none
                signature.bind(*args, **kwargs)
            return arrays.on_device(ours)(*args, **kwargs)

        setattr(self, name, call)
        return call

    def asarray(self, values, dtype=None, device=None, copy=None):
        with cuda.Device(device):
            return arrays.asarray(values, dtype, copy=copy)


standard_namespace = StandardNamespace()
CARD = {"name": b"Emulated GPU", "major": 9, "minor": 0, "totalGlobalMem": 1 << 32}

fake_cupy = Names(
    __version__="14.0.0",
    RawModule=RawModule,
    RawKernel=RawKernel,
    ndarray=arrays.ndarray,
    empty=arrays.empty,
    zeros=arrays.zeros,
    asarray=arrays.asarray,
    copyto=arrays.copyto,
    from_dlpack=arrays.from_dlpack,
    get_default_memory_pool=lambda: MemoryPool(),
    add=Names(at=lambda a, indices, b: arrays.on_device(np.add.at)(a, indices, b)),
    lib=Names(
        stride_tricks=Names(
            as_strided=lambda x, shape, strides: arrays.on_device(np.lib.stride_tricks.as_strided)(
                x, shape, strides
            )
        )
    ),
    cuda=Names(
        Device=cuda.Device,
        Stream=cuda.Stream,
        Event=cuda.Event,
        Graph=cuda.Graph,
        MemoryPool=MemoryPool,
        MemoryPointer=arrays.MemoryPointer,
        PinnedMemoryPointer=arrays.PinnedMemoryPointer,
        alloc_pinned_memory=lambda size: arrays.PinnedMemoryPointer(size),
        get_current_stream=lambda: machine.stream,
        memory=Names(OutOfMemoryError=cuda.OutOfMemoryError),
        driver=Names(CUDADriverError=cuda.CUDADriverError),
        runtime=Names(
            CUDARuntimeError=cuda.CUDARuntimeError,
            driverGetVersion=lambda: 13000,
            runtimeGetVersion=lambda: 13000,
            getDeviceCount=lambda: cuda.GPUS,
            getDevice=lambda: machine.device,
            getDeviceProperties=lambda device: CARD,
            memGetInfo=lambda: (machine.capacity - machine.used, machine.capacity),
        ),
    ),
)
