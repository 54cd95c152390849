"""Signal handlers wait for the end of a step, and are told apart from other callers."""

import functools
import signal

import pytest

from nnx.signals import in_signal_handler, signals_held

pytestmark = pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs user signals")


@pytest.fixture
def install():
    previous = signal.getsignal(signal.SIGUSR1)
    yield functools.partial(signal.signal, signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, previous)


def test_every_held_signal_is_handled_even_if_one_handler_raises(install):
    events = []
    install(lambda *arguments: events.append("handled"))
    with pytest.raises(KeyboardInterrupt), signals_held():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGUSR1)
        events.append("block ended")
    assert events == ["block ended", "handled"]


def test_a_handler_is_recognised_even_after_it_has_removed_itself(install):
    answers = [in_signal_handler()]

    class Handler:
        def __call__(self, number, frame):
            install(signal.SIG_IGN)
            answers.append(in_signal_handler())

    for handler in (Handler(), lambda *arguments: answers.append(in_signal_handler())):
        install(handler)
        signal.raise_signal(signal.SIGUSR1)
    assert answers == [False, True, True]
