"""The processor that code is generated for."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from nnx.errors import BackendError
from nnx.signals import signals_held


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def has_avx512(self) -> bool:
        return self.vector_bytes == 64


OLDER_X86 = {"avx2": ("x86-64-v3", 32), "x86-64": ("x86-64", 16)}
"""What the environment variable `NNX_CPU` may name, with LLVM's name and the vector's bytes."""


def current_target() -> Target:
    """This machine, unless `NNX_CPU` asks for code that an older one would run."""
    name, host = os.environ.get("NNX_CPU"), _host()
    if not name:
        return host
    if name not in OLDER_X86 or not host.is_x86 or OLDER_X86[name][1] > host.vector_bytes:
        raise BackendError(
            f"NNX_CPU is {name!r}, which this machine cannot run; "
            f"unset it, or on x86 use one of {list(OLDER_X86)}"
        )
    cpu, vector_bytes = OLDER_X86[name]
    return Target(host.triple, cpu, "", vector_bytes, 16)


@functools.cache
def _host() -> Target:
    with signals_held():  # as jit.py explains
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features()
    if features.get("avx512vl"):
        vector_bytes = 64
    elif features.get("avx2"):
        vector_bytes = 32
    else:
        vector_bytes = 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Target(triple, cpu, features.flatten(), vector_bytes, registers)
