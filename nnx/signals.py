"""Signal handlers, which Python may run between any two lines of training."""

import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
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
    arrived: list[int] = []  # without their frames, which would keep the block's objects alive
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with contextlib.ExitStack() as calls:  # which makes them all, even if one raises
            for number in reversed(arrived):
                calls.callback(handlers[number], number, inspect.currentframe())


def in_signal_handler() -> bool:
    """Whether a signal handler is among the callers. It is known by its argument, a frame."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        names, varargs, _, values = inspect.getargvalues(frame)
        arguments = [values.get(name) for name in names]
        rest = values.get(varargs or "")
        if isinstance(rest, tuple):
            arguments += rest
        if any(type(argument) is FrameType for argument in arguments):
            return True
    return False
