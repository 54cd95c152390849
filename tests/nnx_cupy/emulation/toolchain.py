"""Compiles generated CUDA with NVRTC, and the same source and the stand-in libraries with g++."""

import ctypes
import functools
import importlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.nnx_cupy.emulation.machine import machine

HERE = Path(__file__).parent
ARCHITECTURES = ("sm_75", "sm_80", "sm_90")
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
"""What CuPy adds to the options of every module."""

UNUSED_NCCL = """AllGather Bcast Broadcast CommAbort CommCount CommCuDevice CommGetAsyncError
    CommInitAll CommSplit CommUserRank GroupEnd GroupStart Recv Reduce ReduceScatter Send"""

HOST_OPTIONS = ("-std=c++20", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{HERE / 'include'}")


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="nnx-emulation-")


@functools.cache
def compile_for_gpu(source, options, architecture):
    """The report of ptxas. It refuses over 48 KiB of shared memory."""
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    options += (*CUPY_OPTIONS, f"-I{find_nvidia_header_directory('cudart')}", "--ptxas-options=-v")
    program = nvrtc.createProgram(source, "module.cu", [], [])
    try:
        nvrtc.compileProgram(program, [*options, f"-arch={architecture}"])
        return nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError:
        pytest.fail(f"{nvrtc.getProgramLog(program)}\n{source}")
    finally:
        nvrtc.destroyProgram(program)


def build(source, *options):
    """The path of what g++ makes of `source`."""
    output = Path(tempfile.mkdtemp(dir=_folder().name), "built")
    command = ["g++", *HOST_OPTIONS, "-o", output, "-x", "c++", "-", "-x", "none", *options]
    done = subprocess.run(command, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return str(output)


def _library(name, *options):
    source = (HERE / f"{name}.cpp").read_text()
    return build(source, "-O2", "-shared", "-fPIC", *options)


def entries(source):
    """The number of parameters of each entry point."""
    signatures = re.findall(r"__global__ void \S+ (\w+)\((.*)\)", source)
    return {name: parameters.count("*") for name, parameters in signatures}


def for_host(source):
    """The source as it is, and for each entry point a function that takes an array of pointers."""
    lines = ['#include "cuda_on_host.h"', source]
    for name, count in entries(source).items():
        args = ", ".join(f"Argument{{args[{i}]}}" for i in range(count))
        lines.append(f'extern "C" void run_{name}(void** args) {{ {name}({args}); }}')
    return "\n".join(lines)


@functools.cache
def compile_for_host(source):
    return ctypes.CDLL(
        build(for_host(source), "-shared", "-fPIC", "-nostdlib", fibers()._name, "-lm", "-lgcc")
    )


@functools.cache
def fibers():
    library = ctypes.PyDLL(_library("fibers"))  # holding the GIL, as there is one set of fibers
    library.launch.restype = ctypes.c_bool
    return library


def _hook(library, name, types, function, result=None):
    """Point one of the library's variables at a Python function."""
    hook = vars(library)[f"{name}_hook"] = ctypes.CFUNCTYPE(result, *types)(function)
    ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(hook, ctypes.c_void_p).value


@functools.cache
def cublas():
    headers = os.environ.get("NNX_CUDA_INCLUDE")
    if not headers:
        pytest.skip("needs NNX_CUDA_INCLUDE, the folder that holds cublas_v2.h")
    library = ctypes.CDLL(_library("cublas", f"-I{headers}"))

    def enqueue(stream, product, *addresses):
        run = functools.partial(library.run_product, ctypes.c_void_p(product))
        machine.stream_at(stream)._enqueue("products", run, addresses)

    _hook(library, "enqueue", [ctypes.c_void_p] * 6, enqueue)
    _hook(
        library,
        "starved",
        [ctypes.c_char_p],
        lambda x: x.decode() in machine.starved,
        ctypes.c_bool,
    )
    return library


def install_nccl(total):
    """Load a stand-in for libnccl, under CuPy's real binding. `total(array)` sums in place."""
    unused = "".join(
        f'extern "C" int nccl{name}() {{ return 5; }}\n' for name in UNUSED_NCCL.split()
    )
    source = (HERE / "nccl.cpp").read_text() + unused
    library = ctypes.CDLL(build(source, "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"))

    def all_reduce(source, target, count, dtype, op, stream):
        assert source == target and op == 0  # ncclSum
        kind = {7: ctypes.c_float, 8: ctypes.c_double}[dtype]  # ncclFloat32 and ncclFloat64
        array = np.ctypeslib.as_array((kind * count).from_address(target))
        machine.stream_at(stream)._enqueue("sums", lambda: total(array), [target])

    pointer, integer = ctypes.c_void_p, ctypes.c_int
    types = [pointer, pointer, ctypes.c_size_t, integer, integer, pointer]
    _hook(library, "all_reduce", types, all_reduce)
    importlib.import_module("cupy.cuda.nccl")
    return library
