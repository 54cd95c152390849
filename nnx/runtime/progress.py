"""The variables that live on the host: how far training has got, and what callbacks keep."""

import threading
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from nnx.errors import InputError
from nnx.signals import in_signal_handler

Scores = dict[str, float]


class Report:
    """The scores of the latest epoch, and which callbacks a resumed run must still show them to.

    Those are the callbacks that have not returned, and those that asked to stop, which a resumed
    run asks again.
    """

    def __init__(self, scores: Scores, waiting: Iterable[str], checksums: tuple[int, int]) -> None:
        self.checksums = checksums
        """Of the training and the validation data."""
        self._scores = scores
        self._shown: list[Scores] = []
        self._answers: dict[str, Any] = dict.fromkeys(waiting, True)
        self._showing: tuple[str, int] | None = None

    def scores(self) -> Scores:
        """The epoch's own scores, and the numbers that callbacks have added to them."""
        scores = dict(self._scores)
        for shown in self._shown:
            for name, value in shown.copy().items():
                is_number = isinstance(value, Real) or getattr(value, "shape", None) == ()
                if name not in self._scores and isinstance(name, str) and is_number:
                    scores[name] = float(value)
        return scores

    def show(self, name: str, callback: Callable[[Scores], Any]) -> bool:
        """Give the scores to the callback of this name. Returns whether it asks to stop."""
        scores = self.scores()
        self._shown.append(scores)
        try:
            self._showing = name, threading.get_ident()
            self._answers[name] = callback(scores)
        finally:
            self._showing = None
        return _is_true(self._answers[name])

    def waiting(self) -> list[str]:
        """Leaves out a callback that is itself the caller, as one that saves the model is."""
        names = [name for name, answer in self._answers.items() if _is_true(answer)]
        if self._showing is not None:
            name, thread = self._showing
            if thread == threading.get_ident() and not in_signal_handler():
                return [other for other in names if other != name]
        return names


def _is_true(answer: Any) -> bool:
    """Only True stops training, so a callback may end in a call such as `file.write`."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


class CallbackState(NamedTuple):
    values: Mapping[str, Any]
    """Numbers, text and NumPy arrays."""
    outlasts_fit: bool

    @classmethod
    def of(cls, values: Mapping[str, Any], outlasts_fit: bool) -> "CallbackState":
        """With read-only arrays, which snapshots and copies of the model can then share."""
        values = dict(values)
        for name, value in values.items():
            if isinstance(value, np.ndarray) and value.dtype.kind not in "biuf":
                raise InputError(
                    f"store_state: {name!r} is an array of {value.dtype}; store text as a tuple"
                )
            if isinstance(value, np.ndarray) and value.flags.writeable:
                values[name] = value.copy()
                values[name].flags.writeable = False
        return cls(values, outlasts_fit)


class Progress(NamedTuple):
    """A change replaces the whole tuple, and so is atomic."""

    epoch: int = 0
    """How many epochs have been trained and scored."""
    source: tuple[int, ...] = ()
    """Identifies the data that the variable `loop/batch` counts into."""
    exhausted: bool = False
    """Whether those batches, whose number was unknown, have run out."""
    lr: float = 0.0
    """The exact value of the variable `loop/lr`."""
    report: Report | None = None
    callbacks: Mapping[str, CallbackState] = MappingProxyType({})
    weights: tuple[float, ...] = ()
    """A summary of the sample weights in the latest pass over an iterable of batches."""
