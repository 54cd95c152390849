"""Code that runs between epochs, and how it keeps its state with the model."""

import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from nnx.errors import InputError
from nnx.runtime.progress import CallbackState, Scores

Model: TypeAlias = Any
"""`nnx.Model`, which lies above this module."""


class Callback:
    """Override any of the three `on_` methods. A function `(model, scores)` stands for `on_epoch`.

    What a callback gives to `store_state` is saved with the model, so that a resumed run goes on
    with it.
    """

    fit_stage: ClassVar[int] = 0
    """Callbacks run by stage: 0 may add scores, 1 watches them, and 2 saves the model."""
    state_outlasts_fit: ClassVar[bool] = True
    """If False, the state is dropped when a call of `fit` comes to its end."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.fit_stage == 1 and "on_epoch" in vars(cls) and "fit_stage" not in vars(cls):
            cls.fit_stage = 0  # its own `on_epoch` may add scores

    def on_start(self, model: Model) -> None:
        """Before the first epoch of a call of `fit`."""

    def on_epoch(self, model: Model, scores: Scores) -> bool | None:
        """After each epoch and its validation. Return True to stop.

        Numbers that it adds to `scores` reach the later callbacks and the history.
        """
        return None

    def on_end(self, model: Model) -> None:
        """After the last epoch, unless an error ended training."""

    def before_stage(self, model: Model, scores: Scores) -> None:
        pass  # runs for all callbacks of a stage before the `on_epoch` of any

    def sort_key(self) -> tuple[int, str]:
        # In the later stages, the order in which callbacks were given makes no difference.
        return 0, repr(self) if self.fit_stage else ""

    def state_name(self) -> str:
        """Tells this callback from others, in this run and in a resumed one."""
        return type(self).__name__

    def load_state(self, model: Model) -> dict[str, Any]:
        """What this callback last stored with the model, or an empty dict."""
        state = model.learner.variables.progress.callbacks.get(_name_in(model, self))
        return {} if state is None else dict(state.values)

    def store_state(self, model: Model, state: Mapping[str, Any]) -> None:
        """Keep a dict of numbers, text and NumPy arrays with the model. Arrays are copied."""
        variables = model.learner.variables
        entry = {_name_in(model, self): CallbackState.of(state, self.state_outlasts_fit)}
        variables.update(callbacks={**variables.progress.callbacks, **entry})


@dataclass
class _Function(Callback):
    function: Callable[[Model, Scores], Any]

    def __post_init__(self) -> None:
        # Call the function directly, so an interrupt cannot fall between its return and ours.
        self.on_epoch = self.function  # type: ignore[assignment, method-assign]

    def state_name(self) -> str:
        name = getattr(self.function, "__name__", type(self.function).__name__)
        if name != "<lambda>":
            return name
        code = self.function.__code__
        return f"lambda {zlib.crc32(code.co_code + repr(code.co_names).encode()):08x}"


class ScoredRows(NamedTuple):
    """Identifies the rows behind a score, since scores of other rows do not compare."""

    contents: int
    """A hash that their order and dtype make no difference to."""
    fingerprint: Callable[[], int]
    """The checksum by which a file of format 1 knows them."""


UNKNOWN_ROWS = ScoredRows(0, lambda: 0)


class FitContext(NamedTuple):
    """What callbacks can know of the call of `fit` that they are in."""

    callbacks: Mapping[str, Callback]
    scored_rows: Callable[[bool], ScoredRows]
    """The validation rows, or else the training rows."""
    score_names: list[str] | None
    """None if they are known only after an epoch."""


def context_of(model: Model) -> FitContext:
    """A callback may also be called from a loop of the user's own."""
    return model.fitter.context or FitContext({}, lambda _: UNKNOWN_ROWS, None)


def has_seen_epoch(model: Model, state: Mapping[str, Any]) -> bool:
    """Whether `fit` is showing a callback with this state its latest epoch a second time."""
    return model.fitter.context is not None and state.get("epoch") == model.epoch


def _name_in(model: Model, callback: Callback) -> str:
    callbacks = context_of(model).callbacks
    names = (name for name, other in callbacks.items() if other is callback)
    return next(names, None) or callback.state_name()


def as_callbacks(given: Any) -> list[Callback]:
    if given is None:
        return []
    items = list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise InputError(
                "callbacks: expected objects such as nnx.EarlyStopping() or functions "
                f"(model, scores), got {item!r}"
            )
    return [item if isinstance(item, Callback) else _Function(item) for item in items]


def named(callbacks: list[Callback], taken: Collection[str]) -> dict[str, Callback]:
    """The callbacks in the order in which they run, each under a name that is not `taken`."""
    by_name: dict[str, Callback] = {}
    for callback in sorted(callbacks, key=lambda x: (x.fit_stage, x.sort_key())):
        name, number = callback.state_name(), 1
        while name in by_name or name in taken:
            number += 1
            name = f"{callback.state_name()} {number}"
        by_name[name] = callback
    return by_name
