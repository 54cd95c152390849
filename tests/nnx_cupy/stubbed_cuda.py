"""Lets the real CuPy run with no GPU, by replacing the CUDA calls underneath it.

All of CuPy's own code runs, with its checks of arguments, dtypes, shapes and stream capture.
Device memory is host memory, so copies work, but kernels do nothing. `install` must come before
`import cupy`, and cannot be undone, so it needs a process of its own.
"""

import ctypes
import functools
import itertools
import os
import sys
import weakref
from collections import Counter
from types import ModuleType

from tests.nnx_cupy.emulation import toolchain

ALIGNMENT = 512
MEMORY_BYTES = 8 << 30
ATTRIBUTES = {75: 9, 76: 0}
"""cudaDevAttrComputeCapabilityMajor and Minor. Every other attribute is a limit."""
C_TYPES = {
    "PyObject *": ctypes.py_object,
    "int": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "intptr_t": ctypes.c_ssize_t,
    "size_t": ctypes.c_size_t,
}

calls = Counter()
"""How often each stub was called."""

_allocations = {}
_capturing = set()
_handles = itertools.count(1000)
_kept_alive = []


def _allocate(nbytes, *flags):
    block = ctypes.create_string_buffer(nbytes + ALIGNMENT)
    start = ctypes.addressof(block)
    address = start + -start % ALIGNMENT
    _allocations[address] = block
    return address


def _free(address):
    _allocations.pop(address, None)


def _copy(target, source, nbytes, *kind_and_stream):
    ctypes.memmove(target, source, nbytes)


def _fill(target, value, nbytes, *stream):
    ctypes.memset(target, value, nbytes)


def _new_handle(*args):
    return next(_handles)


def _end_capture(stream):
    _capturing.remove(stream)
    return _new_handle()


def _returns(value):
    return lambda *args, **kwargs: value


_nothing = _returns(None)

RUNTIME = {
    **dict.fromkeys(["malloc", "hostAlloc"], _allocate),
    **dict.fromkeys(["free", "freeHost"], _free),
    **dict.fromkeys(["memcpy", "memcpyAsync"], _copy),
    **dict.fromkeys(["memset", "memsetAsync"], _fill),
    **dict.fromkeys(["eventCreateWithFlags", "streamCreateWithPriority"], _new_handle),
    **dict.fromkeys(["eventRecord", "eventSynchronize", "eventDestroy"], _nothing),
    **dict.fromkeys(["streamWaitEvent", "streamSynchronize", "streamDestroy"], _nothing),
    **dict.fromkeys(["graphLaunch", "graphDestroy", "graphExecDestroy"], _nothing),
    **dict.fromkeys(["setDevice", "_ensure_context", "deviceSynchronize"], _nothing),
    **dict.fromkeys(["driverGetVersion", "runtimeGetVersion"], _returns(13000)),
    "eventQuery": _returns(0),  # cudaSuccess
    "getDevice": _returns(0),
    "getDeviceCount": _returns(1),
    "getDeviceProperties": _returns({"warpSize": 32}),
    "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 1024),
    "memGetInfo": _returns((MEMORY_BYTES, MEMORY_BYTES)),
    "pointerGetMemoryType": _returns(0),  # cudaMemoryTypeUnregistered
    "streamBeginCapture": lambda stream, *mode: _capturing.add(stream),
    "streamIsCapturing": lambda stream: stream in _capturing,
    "streamEndCapture": _end_capture,
    "graphInstantiate": _new_handle,
}
DRIVER = {
    "ctxGetCurrent": _returns(1),
    "ctxGetDevice": _returns(0),
    "moduleGetFunction": _new_handle,
    **dict.fromkeys(["launchKernel", "moduleUnload", "funcSetAttribute"], _nothing),
}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


def _replace(module, name, stub):
    """Replace a Cython function, for callers in Python and in other Cython modules.

    Those modules take its address, when they are imported, from a capsule in `__pyx_capi__`.
    The capsule's name is the C signature.
    """

    def counted(*args, **kwargs):
        calls[name] += 1
        return stub(*args, **kwargs)

    def from_c(*args):
        result = counted(*args)
        return True if result is None else result  # ctypes would lose a reference to None

    signature = _capsule_name(module.__pyx_capi__[name])
    result, _, parameters = signature.decode().removesuffix(")").partition("(")
    # From this flag on, the parameters are Cython's own. C lets the callee ignore them.
    declared = parameters.partition("int __pyx_skip_dispatch")[0].split(", ")
    types = [C_TYPES[parameter] for parameter in declared if parameter not in ("", "void")]
    callback = ctypes.PYFUNCTYPE(C_TYPES[result.strip()], *types)(from_c)
    _kept_alive.append((callback, signature))
    module.__pyx_capi__[name] = _new_capsule(
        ctypes.cast(callback, ctypes.c_void_p), signature, None
    )
    setattr(module, name, counted)


@functools.cache
def _cublas_member(name):
    """A constant with a value of its own, or a function that does nothing."""
    if name.startswith("__"):
        raise AttributeError(name)
    return _new_handle() if name.startswith("CUBLAS_") else _new_handle


def _stub_cublas():
    """Replace CuPy's binding, and give nnx a library whose every call succeeds."""
    from cupy_backends.cuda import libs

    import nnx_cupy.cublas

    binding = ModuleType(f"{libs.__name__}.cublas")
    binding.__getattr__ = _cublas_member
    libs.cublas = sys.modules[binding.__name__] = binding
    names = [*nnx_cupy.cublas.SIGNATURES, "cublasGetStatusString"]
    source = "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in names)
    nnx_cupy.cublas.library_path = _returns(toolchain.build(source, "-shared", "-fPIC"))


def install():
    assert "cupy" not in sys.modules
    # CuPy would call the stubs while Python tears them down, so leave just before that. Finalizers
    # run in reverse order, so the toolchain's folder is still removed.
    weakref.finalize(install, os._exit, 0)
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB's prebuilt reductions would call CUDA directly
    from cupy_backends.cuda.api import driver, runtime

    for module, stubs in ((runtime, RUNTIME), (driver, DRIVER)):
        for name, stub in stubs.items():
            _replace(module, name, stub)
    _stub_cublas()

    from cupy.cuda import compiler, function

    # NVRTC would take minutes over CuPy's own kernels. The emulation gives it nnx's.
    compiler._compile_module_with_cache = lambda *args, **kwargs: function.Module()
