"""Turns LLVM IR into machine code in this process.

llvmlite frees its objects in `__del__` methods, where Python would swallow a Ctrl-C, and an
interrupt can leave its lock held. So it is called, and its objects are dropped, only while signals
are held back. LLVM cannot be interrupted in any case.
"""

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from nnx.signals import signals_held
from nnx_numpy.target import Target

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()

if hasattr(os, "register_at_fork"):
    # A fork waits until no other thread is inside LLVM, whose lock the child could never take.
    _lock = llvm.ffi.lib._lock
    os.register_at_fork(
        before=_lock.__enter__, after_in_parent=_lock.__exit__, after_in_child=_lock.__exit__
    )


@dataclass(frozen=True, eq=False)
class MachineCode:
    """The addresses of compiled functions, which are valid for as long as this object lives."""

    addresses: dict[str, int]


_engines: dict[weakref.ref[MachineCode], llvm.ExecutionEngine] = {}
"""They own the code. One that is no longer needed is freed by the next compilation."""


def target_machine(target: Target) -> llvm.TargetMachine:
    # The large code model lets code, constants and the C library lie anywhere in memory.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=1, jit=True
    )


def compile_ir(source: str, target: Target, functions: Sequence[str]) -> MachineCode:
    """Compile `source` and find its `functions`.

    The IR arrives vectorised and hoisted, so LLVM's slow optimisation passes are left out.
    """
    with signals_held():
        for reference in _engines.copy():
            if reference() is None:
                _engines.pop(reference, None)
        return _compile(source, target, functions)


def _compile(source: str, target: Target, functions: Sequence[str]) -> MachineCode:
    context = llvm.create_context()  # a shared one would keep every constant for ever
    # The module must be freed before its context, and the garbage collector keeps no order.
    with llvm.parse_assembly(source, context) as module:
        module.triple = target.triple
        module.verify()
        engine = llvm.create_mcjit_compiler(module, target_machine(target))
        engine.finalize_object()
        code = MachineCode({name: engine.get_function_address(name) for name in functions})
        _engines[weakref.ref(code)] = engine
        engine.remove_module(module)  # the machine code stays, and is far smaller than its IR
    return code


def add_symbol(name: str, address: int) -> None:
    """Let code that is compiled from now on call the function at `address`."""
    with signals_held():
        llvm.add_symbol(name, address)


def add_python_symbols(*names: str) -> None:
    """The same for functions of CPython's C API."""
    for name in names:
        add_symbol(name, address_of(ctypes.pythonapi[name]))


def address_of(function: Any) -> int:
    """Of the code behind a ctypes function."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def python_function(name: str, result: type | None, *params: type) -> Callable[..., Any]:
    """A function of CPython's C API, to call from Python."""
    return ctypes.PYFUNCTYPE(result, *params)((name, ctypes.pythonapi))


def keep_for_ever(thing: object) -> None:
    """For code and memory that native threads go on using even while Python shuts down."""
    python_function("Py_IncRef", None, ctypes.py_object)(thing)


keep_for_ever(_engines)
