"""Holding back signal handlers while a step is half done."""

import contextlib
import signal
import threading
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
