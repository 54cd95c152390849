"""Saving a model while it trains."""

import difflib
import os
import re
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from nnx.checkpoint.file import PathLike
from nnx.checkpoint.saving import check_saveable
from nnx.errors import InputError
from nnx.runtime.progress import Scores
from nnx.training.callbacks import Callback, Model, context_of, has_seen_epoch
from nnx.training.monitors import MODES, Monitor
from nnx.validate import check_count, refuse

FIELD = re.compile(r"\{(\w+)(?::([^{}]*))?\}")


@dataclass
class Checkpoint(Callback):
    """Saves the model after each `every` epochs.

    The path may hold the epoch's number and its scores, as in `"{epoch:03d}-{val_loss:.2f}"`.
    With `monitor`, such as `"val_loss"`, it saves only when that score is the best so far on these
    rows. The best score is kept in the model, so a resumed run does not replace a better file.
    """

    path: PathLike
    _: KW_ONLY
    every: int = 1
    monitor: str | None = None
    mode: str | None = None

    fit_stage = 2

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise refuse(self, "path", "the name of a file")
        check_count(self, "every")
        if self.monitor is not None:
            self.mode = Monitor.of(self.monitor, self.mode).mode

    @property
    def _pattern(self) -> Path:
        return Path(self.path).expanduser()

    def state_name(self) -> str:
        return f"Checkpoint {self._pattern.name} {self.monitor}"

    def sort_key(self) -> tuple[int, str]:
        # A run is resumed from the file that each epoch replaces, so the others are written first.
        is_latest = self.monitor is None and not FIELD.search(str(self.path))
        return int(is_latest), repr(self)

    def on_start(self, model: Model) -> None:
        names = context_of(model).score_names
        if names is not None:
            self._check_fields(names)
        if self.monitor is not None:
            Monitor.of(self.monitor, self.mode).check(names)
        check_saveable(model.learner, model.reader, model.notes)
        folder = next(x for x in self._pattern.absolute().parents if x.exists())
        if model.is_main and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise refuse(self, "path", f"in a folder that can be written to, unlike {folder}")

    def before_stage(self, model: Model, scores: Scores) -> None:
        # Every file of this epoch must know the new best score, whichever is written first.
        self._is_due(model, scores)

    def on_epoch(self, model: Model, scores: Scores) -> None:
        if self._is_due(model, scores):
            model.save(self._filled(model, scores))

    def _is_due(self, model: Model, scores: Scores) -> bool:
        """Whether this epoch is to be saved. A new best score is stored."""
        if model.epoch % self.every:
            return False
        if self.monitor is None:
            return True
        monitor = Monitor.of(self.monitor, self.mode)
        state, path = monitor.resume(self, model), self._filled(model, scores)
        is_gone = path == self._pattern and not path.exists()
        if not monitor.beats(scores, None if is_gone else state.get("best")):
            return has_seen_epoch(model, state)
        self.store_state(model, state | {"best": scores[self.monitor], "epoch": model.epoch})
        return True

    def _filled(self, model: Model, scores: Scores) -> Path:
        self._check_fields(scores)
        values = scores | {"epoch": model.epoch}

        def fill(field: re.Match[str]) -> str:
            return format(values[field[1]], field[2] or "") if field[1] in values else field[0]

        return Path(FIELD.sub(fill, str(self._pattern)))

    def _check_fields(self, names: Collection[str]) -> None:
        """Refuse a field that cannot be filled in. Other braces stay, as part of a name."""
        for field in FIELD.finditer(str(self._pattern)):
            if field[1] != "epoch" and field[1] not in names:
                known = ["epoch", *names, *MODES]
                is_score = field[1].startswith("val_") or difflib.get_close_matches(field[1], known)
                if field[2] is None and not is_score:
                    continue
                raise InputError(
                    f"Checkpoint: the path has {field[0]}, but the scores are {list(names)}; "
                    "use one of those or epoch, or give fit validation data"
                )
            try:
                format(1 if field[1] == "epoch" else 1.0, field[2] or "")
            except ValueError as error:
                raise InputError(f"Checkpoint: cannot fill in {field[0]}: {error}") from None
