"""The callbacks that watch a score: early stopping, and lowering the rate on a plateau.

A resumed run may show them its last epoch again, so each counts an epoch only once.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from nnx.errors import InputError
from nnx.runtime.progress import Scores
from nnx.training.callbacks import Callback, Model, context_of, has_seen_epoch
from nnx.validate import check_count, check_flag, check_number

MODES = {"loss": "min", "mae": "min", "rmse": "min", "accuracy": "max", "auc": "max", "r2": "max"}

BEST_PREFIX = "weights/"
"""How the names of the best weights begin, in the state of `EarlyStopping`."""


class Monitor(NamedTuple):
    """A score that a callback watches, and whether it should fall or rise."""

    score: str
    mode: str

    @classmethod
    def of(cls, score: Any, mode: str | None) -> "Monitor":
        if not isinstance(score, str):
            raise InputError(f"monitor: expected a name such as 'val_loss', got {score!r}")
        mode = mode or MODES.get(score.removeprefix("val_"))
        if mode not in ("min", "max"):
            raise InputError(
                f"monitor: cannot tell whether {score!r} should fall or rise; "
                "pass mode='min' or mode='max'"
            )
        return cls(score, mode)

    def check(self, names: list[str] | None) -> None:
        if names is not None and self.score not in names:
            raise InputError(
                f"monitor: {self.score!r} is not among the scores {names}; "
                "watch one of those, give fit validation data, or add it to Model(metrics=...)"
            )

    def beats(self, scores: Scores, best: float | None, margin: float = 0.0) -> bool:
        """Whether the score is better than `best` by more than `margin`. NaN never is."""
        self.check(list(scores))
        value = scores[self.score]
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        return (value - best if self.mode == "max" else best - value) > margin

    def resume(self, callback: Callback, model: Model) -> dict[str, Any]:
        """The callback's state, unless it is of other rows, whose scores do not compare."""
        rows = context_of(model).scored_rows(self.score.startswith("val_"))
        state = callback.load_state(model)
        if "checksum" in state:  # from a file of format 1
            is_same = state.pop("checksum") == rows.fingerprint()
        else:
            is_same = state.get("rows", rows.contents) == rows.contents
        return (state if is_same else {}) | {"rows": rows.contents}

    def tally(self, state: dict[str, Any], scores: Scores, margin: float) -> dict[str, Any]:
        """The entries `to_beat` and `waited` of `state`, after one more epoch."""
        if self.beats(scores, state.get("to_beat"), margin):
            return {"to_beat": scores[self.score], "waited": 0}
        return {"to_beat": state.get("to_beat"), "waited": state.get("waited", 0) + 1}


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

    fit_stage = 1
    state_outlasts_fit = False

    def __post_init__(self) -> None:
        check_count(self, "patience", least=0)
        check_number(self, "min_delta", "[0, inf)")
        check_flag(self, "restore")
        self.mode = self._monitor.mode
        self.best_epoch: int | None = None

    @property
    def _monitor(self) -> Monitor:
        return Monitor.of(self.monitor, self.mode)

    def state_name(self) -> str:
        return f"EarlyStopping {self.monitor}"

    def on_start(self, model: Model) -> None:
        self._monitor.check(context_of(model).score_names)
        self.best_epoch = self._monitor.resume(self, model).get("best_epoch")

    def on_epoch(self, model: Model, scores: Scores) -> bool:
        monitor = self._monitor
        state = monitor.resume(self, model)
        if not has_seen_epoch(model, state):
            # Only gains above `min_delta` put off the stop, but any gain makes the best weights.
            if monitor.beats(scores, state.get("best")):
                weights = model.get_weights() if self.restore else {}
                state |= {"best": scores[self.monitor], "best_epoch": model.epoch}
                state |= {BEST_PREFIX + path: values for path, values in weights.items()}
            state |= monitor.tally(state, scores, self.min_delta) | {"epoch": model.epoch}
            self.store_state(model, state)
        self.best_epoch = state.get("best_epoch")
        return state["waited"] >= max(self.patience, 1)

    def on_end(self, model: Model) -> None:
        state = self._monitor.resume(self, model)
        best = {
            k.removeprefix(BEST_PREFIX): x for k, x in state.items() if k.startswith(BEST_PREFIX)
        }
        if self.restore and best:
            model.set_weights(best)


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

    fit_stage = 1

    def __post_init__(self) -> None:
        check_count(self, "patience")
        check_number(self, "factor", "(0, 1)")
        check_number(self, "min_delta", "[0, inf)")
        check_number(self, "min_lr", "[0, inf)")
        self.mode = self._monitor.mode

    @property
    def _monitor(self) -> Monitor:
        return Monitor.of(self.monitor, self.mode)

    def state_name(self) -> str:
        return f"ReduceOnPlateau {self.monitor}"

    def on_start(self, model: Model) -> None:
        self._monitor.check(context_of(model).score_names)

    def on_epoch(self, model: Model, scores: Scores) -> None:
        state = self._monitor.resume(self, model)
        if not has_seen_epoch(model, state):
            state |= self._monitor.tally(state, scores, self.min_delta)
            state |= {"epoch": model.epoch, "lr_to_lower": None}
            if state["waited"] >= self.patience:
                state |= {"waited": 0, "lr_to_lower": model.lr}
            self.store_state(model, state)
        if model.lr == state["lr_to_lower"]:
            model.lr = max(model.lr * self.factor, min(self.min_lr, model.lr))
