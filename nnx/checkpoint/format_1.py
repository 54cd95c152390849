"""Brings the contents of a format 1 file to the current format."""

import math
import re
from typing import Any

from nnx.checkpoint.state import ModelState
from nnx.training.monitors import MODES

MONITOR_NOTE = re.compile(r"(early stopping|plateau) (.+?)( gains)? (best|waited|rows)")
CHECKPOINT_NOTE = re.compile(r"checkpoint (.+ \S+)")


def migrate(state: ModelState) -> ModelState:
    """Format 1 kept the callbacks' numbers among the notes, and their weights under `best/`."""
    settings, old = dict(state.settings), state.progress
    classes = settings.pop("classes")
    epoch, batch, rows, batch_size = old["position"]
    notes, callbacks = _split_notes(old["notes"], epoch)
    arrays = {}
    for name, array in state.arrays.items():
        if name.startswith("best/"):
            _, score, path = name.split("/", 2)
            callbacks.setdefault(f"EarlyStopping {score}", {})
            name = f"callbacks/{list(callbacks).index(f'EarlyStopping {score}')}/weights/{path}"
        arrays[name] = array
    progress = {name: old[name] for name in ("frozen", "lr", "step", "schedule_start")} | {
        "fields": {
            "x": {"columns": old["columns"], "classes": None, "flat": None},
            "y": {
                "columns": old["target_columns"],
                "classes": classes,
                "flat": old["flat_targets"],
            },
        },
        "epoch": epoch,
        "batch": batch,
        "source": (rows, batch_size) if batch else (),
        "exhausted": False,
        "totals": (),
        "weights": (),
        "report": None,
        "callbacks": tuple(
            {"name": name, "outlasts_fit": not name.startswith("EarlyStopping"), "values": values}
            for name, values in callbacks.items()
        ),
        "notes": notes,
    }
    return ModelState(settings, progress, arrays)


def _split_notes(
    notes: dict[str, float], epoch: int
) -> tuple[dict[str, float], dict[str, dict[str, Any]]]:
    """The user's own notes, and the state of each callback."""
    own, callbacks = {}, dict[str, dict[str, Any]]()
    for note, value in notes.items():
        if match := CHECKPOINT_NOTE.fullmatch(note):
            callbacks[f"Checkpoint {match[1]}"] = {"best": value}
            if match[1].split()[-1].removeprefix("val_") not in MODES:  # it may be the user's own
                own[note] = value
        elif match := MONITOR_NOTE.fullmatch(note):
            kind, score, gains, key = match.groups()
            name = "ReduceOnPlateau" if kind == "plateau" else "EarlyStopping"
            state = callbacks.setdefault(f"{name} {score}", {})
            sets_patience = kind == "plateau" or gains
            if key == "best":
                state["to_beat" if sets_patience else "best"] = None if math.isnan(value) else value
            elif key == "rows":
                state["checksum"] = int(value)
            elif sets_patience:
                state["waited"] = int(value)
            else:
                state["best_epoch"] = epoch - int(value)
        else:
            own[note] = value
    return own, callbacks
