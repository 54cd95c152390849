"""The thread pool: native workers that run shares of a kernel, and never enter Python.

Each worker has a mailbox. The caller posts a share to each, does its own, and then steals back
any that no worker has started, so a sleeping or descheduled worker delays nobody. A thread that
has to wait spins for a moment and then sleeps on a lock.
"""

import contextlib
import ctypes
import functools
import math
import os
import threading
from pathlib import Path

import numpy as np

from nnx_numpy.arrays import aligned_empty
from nnx_numpy.jit import add_python_symbols, add_symbol, compile_ir, keep_for_ever, python_function
from nnx_numpy.target import Target, current_target

IDLE, POSTED, RUNNING, AWAITED, ASLEEP = range(5)
"""A mailbox's states. In AWAITED the caller sleeps on its lock, and in ASLEEP the worker does."""

SPINS = 4000
CGROUPS = Path("/sys/fs/cgroup")

MAILBOX_WORDS = 16
"""State, function, arguments, part, the worker's lock, the caller's lock. Two cache lines in all.

The caller needs no mailbox, so mailbox 0 holds the number of workers.
"""

SOURCE = """
%mailbox = type [{words} x i64]
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)

define internal i1 @compare_and_swap(ptr %box, i64 %from, i64 %to) {{
  %result = cmpxchg ptr %box, i64 %from, i64 %to acq_rel acquire
  %changed = extractvalue {{i64, i1}} %result, 1
  ret i1 %changed
}}

define internal ptr @field(ptr %box, i64 %i) {{
  %place = getelementptr i64, ptr %box, i64 %i
  %value = load ptr, ptr %place
  ret ptr %value
}}

; Set the state. If it was %sleeping, wake whoever sleeps on lock %i.
define internal void @set_and_wake(ptr %box, i64 %state, i64 %sleeping, i64 %i) {{
  %old = atomicrmw xchg ptr %box, i64 %state acq_rel
  %slept = icmp eq i64 %old, %sleeping
  br i1 %slept, label %wake, label %done
wake:
  %lock = call ptr @field(ptr %box, i64 %i)
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}}

; Wait until the state is no longer %state, in the end as %sleeping on lock %i.
define internal void @wait(ptr %box, i64 %state, i64 %sleeping, i64 %i) {{
entry:
  br label %look
look:
  %spins = phi i64 [0, %entry], [%more, %spin]
  %now = load atomic i64, ptr %box acquire, align 8
  %same = icmp eq i64 %now, %state
  br i1 %same, label %spin, label %done
spin:
  {pause}
  %more = add i64 %spins, 1
  %keep_spinning = icmp ult i64 %more, {spins}
  br i1 %keep_spinning, label %look, label %give_up
give_up:
  %still = call i1 @compare_and_swap(ptr %box, i64 %state, i64 %sleeping)
  br i1 %still, label %sleep, label %done
sleep:
  %lock = call ptr @field(ptr %box, i64 %i)
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %done
done:
  ret void
}}

define void @nnx_work(ptr %box) {{
entry:
  br label %idle
idle:
  call void @wait(ptr %box, i64 {IDLE}, i64 {ASLEEP}, i64 4)
  %mine = call i1 @compare_and_swap(ptr %box, i64 {POSTED}, i64 {RUNNING})
  br i1 %mine, label %run, label %idle
run:
  %function = call ptr @field(ptr %box, i64 1)
  %args = call ptr @field(ptr %box, i64 2)
  %part = call ptr @field(ptr %box, i64 3)
  call void %function(ptr %args, ptr %part)
  call void @set_and_wake(ptr %box, i64 {IDLE}, i64 {AWAITED}, i64 5)
  br label %idle
}}

define void @nnx_post(ptr %box, ptr %function, ptr %args) {{
  %function_place = getelementptr i64, ptr %box, i64 1
  store ptr %function, ptr %function_place
  %args_place = getelementptr i64, ptr %box, i64 2
  store ptr %args, ptr %args_place
  call void @set_and_wake(ptr %box, i64 {POSTED}, i64 {ASLEEP}, i64 4)
  ret void
}}

define void @nnx_share(ptr %boxes, ptr %function, ptr %args, i64 %parts) {{
entry:
  %workers = load i64, ptr %boxes
  %alone = icmp eq i64 %workers, 0
  br i1 %alone, label %serial, label %post
serial:
  %s = phi i64 [0, %entry], [%s_next, %serial]
  call void %function(ptr %args, i64 %s)
  %s_next = add i64 %s, 1
  %s_more = icmp ult i64 %s_next, %parts
  br i1 %s_more, label %serial, label %done
post:
  %p = phi i64 [1, %entry], [%p_next, %post]
  %p_box = getelementptr %mailbox, ptr %boxes, i64 %p
  call void @nnx_post(ptr %p_box, ptr %function, ptr %args)
  %p_next = add i64 %p, 1
  %p_more = icmp ult i64 %p_next, %parts
  br i1 %p_more, label %post, label %own
own:
  %o = phi i64 [0, %post], [%t, %take]
  call void %function(ptr %args, i64 %o)
  br label %next
next:
  %last = phi i64 [%o, %own], [%t, %take]
  %t = add i64 %last, 1
  %t_more = icmp ult i64 %t, %parts
  br i1 %t_more, label %take, label %join
take:
  %t_box = getelementptr %mailbox, ptr %boxes, i64 %t
  %unstarted = call i1 @compare_and_swap(ptr %t_box, i64 {POSTED}, i64 {IDLE})
  br i1 %unstarted, label %own, label %next
join:
  %j = phi i64 [1, %next], [%j_next, %join]
  %j_box = getelementptr %mailbox, ptr %boxes, i64 %j
  call void @wait(ptr %j_box, i64 {RUNNING}, i64 {AWAITED}, i64 5)
  %j_next = add i64 %j, 1
  %j_more = icmp ult i64 %j_next, %parts
  br i1 %j_more, label %join, label %done
done:
  ret void
}}
"""

NO_WORKERS = np.zeros(MAILBOX_WORDS, np.int64)


def source(target: Target) -> str:
    pause = "@llvm.x86.sse2.pause()" if target.is_x86 else "@llvm.aarch64.isb(i32 15)"
    states = {"IDLE": IDLE, "POSTED": POSTED, "RUNNING": RUNNING, "AWAITED": AWAITED}
    return SOURCE.format(
        words=MAILBOX_WORDS, spins=SPINS, pause=f"call void {pause}", ASLEEP=ASLEEP, **states
    )


@functools.cache
def link() -> int:
    """Make `nnx_share` known to generated code, and return the address of the workers' loop."""
    add_python_symbols("PyThread_acquire_lock", "PyThread_release_lock")
    code = compile_ir(source(current_target()), current_target(), ["nnx_share", "nnx_work"])
    keep_for_ever(code)
    add_symbol("nnx_share", code.addresses["nnx_share"])
    return code.addresses["nnx_work"]


class ThreadPool:
    """`threads - 1` workers, for one caller at a time: the one that holds `lock`."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Lock()
        self.mailboxes = aligned_empty((threads, MAILBOX_WORDS), "int64", 128)
        self.mailboxes.fill(0)
        self.mailboxes[0, 0] = threads - 1
        keep_for_ever(self.mailboxes)
        address = ctypes.c_void_p
        new_lock = python_function("PyThread_allocate_lock", address)
        acquire = python_function("PyThread_acquire_lock", ctypes.c_int, address, ctypes.c_int)
        start = python_function("PyThread_start_new_thread", ctypes.c_ulong, address, address)
        for part, box in enumerate(self.mailboxes[1:], 1):
            locks = new_lock(), new_lock()
            for lock in locks:
                acquire(lock, 1)  # so that acquiring it again sleeps, until another releases it
            box[3:6] = part, *locks
            start(link(), box.ctypes.data)  # if this fails, the caller takes that share itself


pool = functools.cache(ThreadPool)
if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=pool.cache_clear)


def available_threads(processes: int = 1) -> int:
    """The cores that this process may use, within any container quota and `OMP_NUM_THREADS`.

    `processes` is the number of such processes on this machine.
    """
    fair_share = max(1, (os.cpu_count() or 1) // processes)
    limits = [fair_share]
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
        is_pinned = allowed <= fair_share  # a launcher has already given it cores of its own
        limits.append(allowed if is_pinned else max(1, allowed // processes))
    limits += _whole_numbers(os.environ.get("OMP_NUM_THREADS", "").split(",")[0])[:1]
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):  # no such cgroup
            numbers = _whole_numbers(" ".join((CGROUPS / name).read_text() for name in files))
            if len(numbers) == 2:  # with no limit, the quota is "max" or -1
                quota, period = numbers
                limits.append(math.ceil(quota / period / processes))
    return min(limit for limit in limits if limit > 0)


def _whole_numbers(text: str) -> list[int]:
    """Not by catching the ValueError of `int`, which can take the place of a Ctrl-C."""
    return [int(word) for word in text.split() if word.isdecimal()]
