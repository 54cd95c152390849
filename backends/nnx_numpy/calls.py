"""Calls a step with no Python in between, which would take longer than a small step does.

One native function, which CPython sees as a builtin, checks the inputs, makes the outputs and
runs the step. It hands anything unusual, such as a wrong argument or scratch memory that another
thread is using, to the general Python function.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnx.arrays import Shape
from nnx.backend import Run
from nnx_numpy.jit import add_python_symbols, address_of, compile_ir, keep_for_ever, python_function
from nnx_numpy.scratch import NativeBlock
from nnx_numpy.target import current_target
from nnx_numpy.threads import NO_WORKERS

FASTCALL_WITH_KEYWORDS = 0x82

PYTHON_API = (
    *("PyObject_Vectorcall", "PyObject_CallObject", "PyTuple_New", "Py_DecRef"),
    *("PyEval_SaveThread", "PyEval_RestoreThread"),
)

SOURCE = """
; NumPy's public PyArrayObject: data, rank, shape, strides, base, dtype, flags.
%array = type {{ [{object_bytes} x i8], ptr, i32, ptr, ptr, ptr, ptr, i32 }}
%tuple = type {{ [{tuple_bytes} x i8], [0 x ptr] }}
; 0: the address of the scratch block's busy flag, 1: the step's code, 2: the Python function,
; 3: the bound arrays, 4: scratch, 5: workers, 6: np.ndarray, 7: np.empty, 8: the outputs' specs,
; 9: the number of inputs, 10: the number of outputs, 11: what each input must be.
%record = type {{ ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, i64, i64, [0 x %input] }}
; Rank, shape, dtype.
%input = type {{ i64, ptr, ptr }}

declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare ptr @PyObject_CallObject(ptr, ptr)
declare ptr @PyTuple_New(i64)
declare void @Py_DecRef(ptr)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

define internal ptr @word(ptr %words, i64 %i) {{
  %place = getelementptr ptr, ptr %words, i64 %i
  %value = load ptr, ptr %place
  ret ptr %value
}}

define internal i1 @fits(ptr %x, ptr %wanted, ptr %ndarray) {{
entry:
  %type_place = getelementptr i8, ptr %x, i64 {type_offset}
  %type = load ptr, ptr %type_place
  %is_array = icmp eq ptr %type, %ndarray
  br i1 %is_array, label %fields, label %no
fields:
  %array = load %array, ptr %x
  %input = load %input, ptr %wanted
  %short_rank = extractvalue %array %array, 2
  %rank = zext i32 %short_rank to i64
  %wanted_rank = extractvalue %input %input, 0
  %same_rank = icmp eq i64 %rank, %wanted_rank
  %dtype = extractvalue %array %array, 6
  %wanted_dtype = extractvalue %input %input, 2
  %same_dtype = icmp eq ptr %dtype, %wanted_dtype
  %flags = extractvalue %array %array, 7
  %c_order = trunc i32 %flags to i1
  %alike = and i1 %same_rank, %same_dtype
  %usable = and i1 %alike, %c_order
  %shape = extractvalue %array %array, 3
  %wanted_shape = extractvalue %input %input, 1
  br i1 %usable, label %axes, label %no
axes:
  %axis = phi i64 [0, %fields], [%next, %length]
  %more = icmp ult i64 %axis, %rank
  br i1 %more, label %length, label %yes
length:
  %n = call ptr @word(ptr %shape, i64 %axis)
  %wanted_n = call ptr @word(ptr %wanted_shape, i64 %axis)
  %same = icmp eq ptr %n, %wanted_n
  %next = add i64 %axis, 1
  br i1 %same, label %axes, label %no
yes:
  ret i1 true
no:
  ret i1 false
}}

define ptr @nnx_call(ptr %self, ptr %args, i64 %count, ptr %keywords) {{
entry:
  %first = getelementptr %tuple, ptr %self, i64 0, i32 1, i64 0
  %holder = load ptr, ptr %first
  %data = getelementptr %array, ptr %holder, i64 0, i32 1
  %record_place = load ptr, ptr %data
  %record = load %record, ptr %record_place
  %busy = extractvalue %record %record, 0
  %inputs = extractvalue %record %record, 9
  %outputs = extractvalue %record %record, 10
  %arrays = add i64 %inputs, %outputs
  ; The step reads its arrays from what looks like a tuple: inputs, outputs, scratch, workers.
  %room = add i64 %arrays, {spare_words}
  %per_call = alloca ptr, i64 %room
  %right_count = icmp eq i64 %count, %inputs
  %no_keywords = icmp eq ptr %keywords, null
  %plain = and i1 %right_count, %no_keywords
  br i1 %plain, label %each_input, label %general
each_input:
  %i = phi i64 [0, %entry], [%next_i, %check]
  %more_inputs = icmp ult i64 %i, %inputs
  br i1 %more_inputs, label %check, label %claim
check:
  %x = call ptr @word(ptr %args, i64 %i)
  %x_place = getelementptr %tuple, ptr %per_call, i64 0, i32 1, i64 %i
  store ptr %x, ptr %x_place
  %wanted = getelementptr %record, ptr %record_place, i64 0, i32 11, i64 %i
  %ndarray = extractvalue %record %record, 6
  %fits = call i1 @fits(ptr %x, ptr %wanted, ptr %ndarray)
  %next_i = add i64 %i, 1
  br i1 %fits, label %each_input, label %general
claim:
  %was = atomicrmw xchg ptr %busy, i64 1 acquire
  %free = icmp eq i64 %was, 0
  br i1 %free, label %begin, label %general
begin:
  %results = call ptr @PyTuple_New(i64 %outputs)
  %no_results = icmp eq ptr %results, null
  br i1 %no_results, label %failed, label %each_output
each_output:
  %o = phi i64 [0, %begin], [%next_o, %make]
  %slot = add i64 %inputs, %o
  %y_place = getelementptr %tuple, ptr %per_call, i64 0, i32 1, i64 %slot
  %more_outputs = icmp ult i64 %o, %outputs
  br i1 %more_outputs, label %make, label %run
make:
  %empty = extractvalue %record %record, 7
  %specs = extractvalue %record %record, 8
  %spec_place = getelementptr %tuple, ptr %specs, i64 0, i32 1, i64 %o
  %spec = load ptr, ptr %spec_place
  %y = call ptr @PyObject_CallObject(ptr %empty, ptr %spec)
  store ptr %y, ptr %y_place
  %result_place = getelementptr %tuple, ptr %results, i64 0, i32 1, i64 %o
  store ptr %y, ptr %result_place
  %next_o = add i64 %o, 1
  %no_y = icmp eq ptr %y, null
  br i1 %no_y, label %failed, label %each_output
run:
  %scratch = extractvalue %record %record, 4
  store ptr %scratch, ptr %y_place
  %workers = extractvalue %record %record, 5
  %workers_place = getelementptr ptr, ptr %y_place, i64 1
  store ptr %workers, ptr %workers_place
  %step = extractvalue %record %record, 1
  %bound = extractvalue %record %record, 3
  %thread = call ptr @PyEval_SaveThread()
  call void %step(ptr %bound, ptr %per_call, i64 1)
  store atomic i64 0, ptr %busy release, align 8
  call void @PyEval_RestoreThread(ptr %thread)
  ret ptr %results
failed:
  store atomic i64 0, ptr %busy release, align 8
  call void @Py_DecRef(ptr %results)
  ret ptr null
general:
  %function = extractvalue %record %record, 2
  %answer = call ptr @PyObject_Vectorcall(ptr %function, ptr %args, i64 %count, ptr %keywords)
  ret ptr %answer
}}
"""


@functools.cache
def _method() -> ctypes.Array:
    """CPython's `PyMethodDef` for the native function: name, code, flags and docstring."""
    add_python_symbols(*PYTHON_API)
    source = SOURCE.format(
        object_bytes=object.__basicsize__,
        type_offset=object.__basicsize__ - 8,
        tuple_bytes=tuple.__basicsize__,
        spare_words=tuple.__basicsize__ // 8 + 2,
    )
    code = compile_ir(source, current_target(), ["nnx_call"])
    name = ctypes.create_string_buffer(b"run")
    fields = ctypes.addressof(name), code.addresses["nnx_call"], FASTCALL_WITH_KEYWORDS, None
    method = (ctypes.c_void_p * 4)(*fields)
    keep_for_ever((code, name, method))
    return method


def native_call(
    general: Run,
    step: Any,
    bound: tuple[np.ndarray, ...],
    inputs: Sequence[tuple[Shape, np.dtype]],
    outputs: Sequence[tuple[Shape, np.dtype]],
    block: NativeBlock,
) -> Run:
    """A builtin that acts as `general` does, but calls the single-threaded `step` directly."""
    objects = (general, bound, block.memory, NO_WORKERS, np.ndarray, np.empty, tuple(outputs))
    shapes = [(np.array(shape, np.int64), dtype) for shape, dtype in inputs]
    words = [block.busy.ctypes.data, address_of(step), *map(id, objects)]
    words += [len(inputs), len(outputs)]
    for shape, dtype in shapes:
        words += [shape.size, shape.ctypes.data, id(dtype)]
    record = np.array(words, np.uint64)  # the %record above
    keep_alive = (objects, shapes, block)  # the record holds only their addresses
    py_object, pointer = ctypes.py_object, ctypes.c_void_p
    new_builtin = python_function("PyCFunction_NewEx", py_object, pointer, py_object, pointer)
    return new_builtin(_method(), (record, keep_alive), None)
