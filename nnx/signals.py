"""Signal handlers, which Python may run between any two lines of training."""

import contextlib
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any

NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU", "SIGBREAK")
HELD = [getattr(signal, name) for name in NAMES if hasattr(signal, name)]
"""Those with which users and job schedulers ask a program to save or to stop."""


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Run Python's signal handlers only after this block.

    A step that passes through Python needs this. A handler could otherwise stop or save the model
    with some of its weights updated and others not.
    """
    if threading.current_thread() is not threading.main_thread():  # handlers run only there
        yield
        return
    handlers: dict[int, Any] = {number: signal.getsignal(number) for number in HELD}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    arrived: list[tuple[int, Any]] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append((number, frame)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)


def in_signal_handler() -> bool:
    """Whether the caller was called, directly or not, by one of the signal handlers."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    functions = [getattr(handler, "func", handler) for handler in handlers]  # or a partial's
    codes = {getattr(function, "__code__", None) for function in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(sys._getframe()))
