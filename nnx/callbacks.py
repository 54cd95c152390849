"""Code that runs between epochs: early stopping, lowering the rate, and the user's own."""

import math
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nnx.errors import InputError
from nnx.validate import check_count, check_flag, check_number

if TYPE_CHECKING:
    from nnx.model import Model

Scores = dict[str, float]

MODES = {"loss": "min", "mae": "min", "rmse": "min", "accuracy": "max", "r2": "max"}

STOPPING = "early stopping"
"""How the names of the notes of `EarlyStopping` begin."""


class Callback:
    """Override any of the three methods. A function `(model, scores)` stands for `on_epoch`."""

    runs_last = False
    """True for one that must see what the other callbacks have done to the model."""

    def on_start(self, model: "Model") -> None:
        """Before the first epoch of a call of `fit`."""

    def on_epoch(self, model: "Model", scores: Scores) -> bool | None:
        """After each epoch and its validation. Return True to stop."""
        return None

    def on_end(self, model: "Model") -> None:
        """After the last epoch, unless an error ended training."""


@dataclass
class _Function(Callback):
    function: Callable[["Model", Scores], Any]

    def on_epoch(self, model: "Model", scores: Scores) -> bool | None:
        return self.function(model, scores)


def as_callbacks(given: Any) -> list[Callback]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for item in items:
        if isinstance(item, type) or not (isinstance(item, Callback) or callable(item)):
            raise InputError(
                "callbacks: expected objects such as nnx.EarlyStopping() or functions "
                f"(model, scores), got {item!r}"
            )
    items = [item if isinstance(item, Callback) else _Function(item) for item in items]
    return sorted(items, key=lambda item: item.runs_last)


def wants_stop(answer: Any) -> bool:
    """Only True stops, so a function may end in a call such as `file.write`."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


@dataclass
class Best:
    """The best value so far of one score, and how many epochs have passed since a real gain."""

    monitor: str = "val_loss"
    mode: str | None = None
    min_delta: float = 0.0
    value: float | None = None
    waited: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.monitor, str):
            raise InputError(f"monitor: expected a name such as 'val_loss', got {self.monitor!r}")
        self.mode = self.mode or MODES.get(self.monitor.removeprefix("val_"))
        check_number(self, "min_delta", "[0, inf)")
        if self.mode not in ("min", "max"):
            raise InputError(
                f"monitor: cannot tell whether {self.monitor!r} should fall or rise; "
                "pass mode='min' or mode='max'"
            )

    def update(self, scores: Scores) -> bool:
        """Whether these scores beat the best by more than `min_delta`. NaN never does."""
        if self.monitor not in scores:
            raise InputError(
                f"monitor: {self.monitor!r} is not among the scores {list(scores)}; "
                "watch one of those, give fit validation data, or add it to Model(metrics=...)"
            )
        score, sign = scores[self.monitor], 1 if self.mode == "max" else -1
        gain = math.inf if self.value is None else sign * (score - self.value)
        improved = math.isfinite(score) and gain > self.min_delta
        self.value, self.waited = (score, 0) if improved else (self.value, self.waited + 1)
        return improved

    def keep(self, model: "Model", name: str) -> None:
        """Write the count into `model.notes`, with a checksum of the rows that were scored."""
        kept = {"best": self.value, "waited": self.waited, "rows": self._rows(model)}
        model.notes |= {f"{name} {key}": math.nan if x is None else x for key, x in kept.items()}

    def resumed(self, model: "Model", name: str) -> "Best":
        """The count that was kept, unless it is of other rows, whose scores do not compare."""
        if model.notes.get(f"{name} rows") != self._rows(model):
            return self
        value, waited = model.notes[f"{name} best"], int(model.notes[f"{name} waited"])
        return replace(self, value=None if math.isnan(value) else value, waited=waited)

    def _rows(self, model: "Model") -> int:
        training, validation = model.learner.checksums
        return validation if self.monitor.startswith("val_") else training


@dataclass
class EarlyStopping(Callback):
    """Stops after `patience` epochs in which `monitor` gained no more than `min_delta`.

    With `restore`, the model ends with the weights of its best epoch, `best_epoch`, whether it
    stopped early or ran out of epochs. Until `fit` ends, the count and those weights are kept in
    the model, so a run that is resumed from a checkpoint, or after Ctrl-C, goes on with them.
    """

    patience: int = 5
    _: KW_ONLY
    monitor: str = "val_loss"
    mode: str | None = None
    min_delta: float = 0.0
    restore: bool = True

    def __post_init__(self) -> None:
        check_count(self, "patience", least=0)
        check_flag(self, "restore")
        self.mode = Best(self.monitor, self.mode, self.min_delta).mode
        self.best_epoch: int | None = None

    @property
    def _name(self) -> str:
        return f"{STOPPING} {self.monitor}"

    def on_start(self, model: "Model") -> None:
        # Only gains above `min_delta` put off the stop, but any gain makes the best weights.
        gains = Best(self.monitor, self.mode, self.min_delta)
        self._gains = gains.resumed(model, f"{self._name} gains")
        self._best = Best(self.monitor, self.mode).resumed(model, self._name)
        self.best_epoch = None if self._best.value is None else model.epoch - self._best.waited
        if self.best_epoch is None:
            model.learner.best_weights.pop(self.monitor, None)

    def on_epoch(self, model: "Model", scores: Scores) -> bool:
        if self._best.update(scores):
            self.best_epoch = model.epoch
            if self.restore:
                model.learner.best_weights[self.monitor] = model.get_weights()
        gained = self._gains.update(scores)
        self._gains.keep(model, f"{self._name} gains")
        self._best.keep(model, self._name)
        return not gained and self._gains.waited >= self.patience

    def on_end(self, model: "Model") -> None:
        if self.restore and self.monitor in model.learner.best_weights:
            model.set_weights(model.learner.best_weights[self.monitor])


def end_stopping(model: "Model") -> None:
    """A call of `fit` has come to its end, so the next one is a new run."""
    model.learner.best_weights.clear()
    for name in [name for name in model.notes if name.startswith(STOPPING)]:
        del model.notes[name]


@dataclass
class ReduceOnPlateau(Callback):
    """Multiplies `model.lr` by `factor` after `patience` epochs without a gain in `monitor`.

    Its count is kept in the model, so it goes on across calls of `fit`, and through a checkpoint,
    for as long as the same rows are scored.
    """

    patience: int = 3
    factor: float = 0.5
    _: KW_ONLY
    monitor: str = "val_loss"
    mode: str | None = None
    min_delta: float = 0.0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        check_count(self, "patience")
        check_number(self, "factor", "(0, 1)")
        check_number(self, "min_lr", "[0, inf)")
        self.mode = Best(self.monitor, self.mode, self.min_delta).mode

    def on_epoch(self, model: "Model", scores: Scores) -> None:
        name = f"plateau {self.monitor}"
        best = Best(self.monitor, self.mode, self.min_delta).resumed(model, name)
        if not best.update(scores) and best.waited >= self.patience:
            model.lr, best.waited = max(model.lr * self.factor, min(self.min_lr, model.lr)), 0
        best.keep(model, name)
