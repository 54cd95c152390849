"""Saving a model while it trains."""

import os
import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from nnx.callbacks import Best, Callback, Scores
from nnx.checkpoint.description import describe
from nnx.checkpoint.file import PathLike
from nnx.model import Model
from nnx.state import export_settings
from nnx.validate import check_count, refuse

FIELD = re.compile(r"\{(\w+)(?::([^{}]*))?\}")


def _filled(field: re.Match[str], values: Scores) -> str:
    """Other braces stay as they are, since they may be part of a folder's name."""
    return format(values[field[1]], field[2] or "") if field[1] in values else field[0]


@dataclass
class Checkpoint(Callback):
    """Saves the model after each `every` epochs.

    The path may hold the epoch's number and its scores, as in `"{epoch:03d}-{val_loss:.2f}"`.
    With `monitor`, such as `"val_loss"`, it saves only when that score is the best so far. The
    best score is kept in the model, so a resumed run does not replace a better file.
    """

    path: PathLike
    _: KW_ONLY
    every: int = 1
    monitor: str | None = None
    mode: str | None = None

    runs_last = True

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise refuse(self, "path", "the name of a file")
        check_count(self, "every")
        if self.monitor is not None:
            self.mode = Best(self.monitor, self.mode).mode

    def on_start(self, model: Model) -> None:
        describe(export_settings(model))  # a model that cannot be saved fails before it trains
        folder = next(x for x in Path(self.path).expanduser().absolute().parents if x.exists())
        if model.is_main and not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise refuse(self, "path", f"in a folder that can be written to, unlike {folder}")

    def on_epoch(self, model: Model, scores: Scores) -> None:
        if model.epoch % self.every:
            return
        pattern = Path(self.path).expanduser()
        fields = scores | {"epoch": model.epoch}
        path = Path(FIELD.sub(lambda x: _filled(x, fields), str(pattern)))
        if self.monitor is not None:
            note = f"checkpoint {pattern.name} {self.monitor}"
            to_beat = model.notes.get(note) if path != pattern or path.exists() else None
            if not Best(self.monitor, self.mode, value=to_beat).update(scores):
                return
            model.notes[note] = scores[self.monitor]
        model.save(path)
