"""One GPU: the order of the work on it, transfers to it, its cuBLAS handle and graph capture."""

import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import cupy
import numpy as np

from nnx.arrays import Array
from nnx.compiler.scratch import ScratchPool
from nnx_cupy.cublas import WORKSPACE_BYTES, Cublas
from nnx_cupy.memory import is_full, report_out_of_memory, with_room
from nnx_cupy.replay import Enqueue

PINNED_BUFFERS = 4
PINNED_BYTES = 8 << 20


class Gpu:
    """What every model on one device shares. Use its other methods inside `active`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._lock = threading.RLock()
        self._warned = False
        self.scratch = ScratchPool(self._new_scratch)
        with report_out_of_memory(number), cupy.cuda.Device(number):  # a context takes memory
            self._last_work = _event()
            self._capture_stream = cupy.cuda.Stream(non_blocking=True)
            self._pinned = itertools.cycle(
                [
                    (cupy.cuda.alloc_pinned_memory(PINNED_BYTES), _event())
                    for _ in range(PINNED_BUFFERS)
                ]
            )

    @contextmanager
    def active(self) -> Iterator[Any]:
        """Make this device current, and yield the caller's stream.

        Work goes on that stream, as CuPy's own does, so it is in order with whatever made the
        inputs and will read the outputs. It also follows all of nnx's earlier work, from any
        stream or thread, which is what lets that work share weights and scratch memory.
        """
        with self._lock, cupy.cuda.Device(self.number), report_out_of_memory(self.number):
            stream = cupy.cuda.get_current_stream()
            stream.wait_event(self._last_work)
            try:
                yield stream
            finally:
                self._last_work.record(stream)

    def wait_before_freeing(self, owner: object) -> None:
        """Wait for nnx's queued work before the memory that `owner` holds is freed.

        A pool reuses memory at once on the stream that it came from, which need not be ours.
        """
        weakref.finalize(owner, self._last_work.synchronize).atexit = False

    def _new_scratch(self, nbytes: int) -> Array:
        memory = cupy.empty(nbytes, "uint8")
        self.wait_before_freeing(memory)
        return memory

    def upload(self, target: Array, values: np.ndarray, stream: Any) -> None:
        """Queue a copy between contiguous arrays. `values` may be changed on return.

        The host fills one pinned buffer while the others are being copied, so an array of any
        size needs little pinned memory.
        """
        data = values.reshape(-1).view(np.uint8)
        for start in range(0, data.size, PINNED_BYTES):
            piece = data[start : start + PINNED_BYTES]
            pinned, sent = next(self._pinned)
            sent.synchronize()
            np.frombuffer(pinned, np.uint8, piece.size)[:] = piece
            (target.data + start).copy_from_host_async(pinned.ptr, piece.size, stream)
            sent.record(stream)

    @functools.cached_property
    def cublas(self) -> Cublas:
        return with_room(Cublas, cupy.empty(WORKSPACE_BYTES, "uint8"))

    def capture(self, launches: Sequence[Enqueue]) -> Enqueue | None:
        """A graph of `launches`, for any stream. None, with a warning, if CUDA refuses."""
        try:
            return with_room(self._record, launches).launch
        except RuntimeError as error:  # which the errors of CUDA and of cuBLAS both are
            if is_full(error):
                raise
            if not self._warned:
                self._warned = True
                warnings.warn(
                    f"GPU {self.number} refused to capture a CUDA graph ({error}), so nnx will "
                    "launch the same kernels one by one, which is slower",
                    RuntimeWarning,
                    stacklevel=2,
                )
            return None

    def _record(self, launches: Sequence[Enqueue]) -> Any:
        with self._capture_stream as stream:
            stream.begin_capture()
            try:
                for launch in launches:
                    launch()
            except BaseException:
                with suppress(RuntimeError):  # which would hide the launch's own error
                    stream.end_capture()
                raise
            return stream.end_capture()


def _event() -> Any:
    return cupy.cuda.Event(disable_timing=True)


_gpus: dict[int, Gpu] = {}


def find_gpu(number: int) -> Gpu:
    """The one `Gpu` of a device, even if threads race to make it."""
    if number not in _gpus:
        _gpus.setdefault(number, Gpu(number))
    return _gpus[number]
