"""A model's state as a checkpoint file, and back."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nnx.arrays import Spec
from nnx.checkpoint import file, format_1
from nnx.checkpoint.description import Custom, describe, known_names, rebuild
from nnx.checkpoint.state import MAX_VALUES, SETTINGS, ModelState, capture
from nnx.data.reader import Reader
from nnx.errors import BackendError, CheckpointError, RankError
from nnx.runtime.parts import parts_with_values
from nnx.training.learner import Learner
from nnx.version import VERSION


def save(path: file.PathLike, learner: Learner, reader: Reader, notes: dict[str, float]) -> None:
    """Only rank 0 writes, but every rank refuses what cannot be saved."""
    if learner.ranks.rank:
        return check_saveable(learner, reader, notes)
    state = capture(learner, reader, notes)
    file.write(path, _description(learner, state), state.arrays)


def check_saveable(learner: Learner, reader: Reader, notes: dict[str, float]) -> None:
    """Raise what `save` would raise for the model itself, without copying its arrays."""
    state = capture(learner, reader, notes, learner.network.backend.spec)
    specs = {name: Spec(x.shape, str(x.dtype)) for name, x in state.arrays.items()}
    file.header(_description(learner, state), specs)


def _description(learner: Learner, state: ModelState) -> dict[str, Any]:
    built = learner.network.built
    if built is None and any(parts_with_values(learner.network.layers)):
        raise CheckpointError(
            "the model holds another model's weights, but is not built, so the file would lose "
            "them; call build(input_shape) first"
        )
    if built is not None and built.largest > MAX_VALUES:
        raise CheckpointError(
            f"two rows of shape {built.row_shape} need an array of {built.largest:,} values, "
            f"and the limit is {MAX_VALUES:,}; build the model for shorter rows"
        )
    return {
        "written_by": f"nnx {VERSION}",
        "compile": learner.network.compile,
        "model": describe(state.settings),
        "progress": describe(state.progress),
    }


class Saved(NamedTuple):
    """An open checkpoint, in the current format."""

    compile: bool
    outline: ModelState
    """The state, with a `Spec` for each array."""
    read: Callable[[], ModelState]


@contextlib.contextmanager
def opened(path: file.PathLike, custom: Custom) -> Iterator[Saved]:
    """Whatever goes wrong in the block because of the file becomes a `CheckpointError`."""
    names = known_names(custom)
    with file.opened(path) as stored:
        match stored.description:
            case {"compile": bool(compile), "model": dict(model), "progress": dict(progress)}:
                settings, progress = rebuild(model, names), rebuild(progress, names)
            case _:
                raise CheckpointError("the description lacks 'compile', 'model' or 'progress'")

        def state_with(arrays: dict[str, Any]) -> ModelState:
            state = ModelState(settings, progress, arrays)
            return format_1.migrate(state) if stored.format == 1 else state

        try:
            outline = state_with(stored.specs)
            unknown = outline.settings.keys() ^ set(SETTINGS)
            if unknown:
                raise CheckpointError(f"missing or unknown settings {sorted(unknown)!r:.200}")
            yield Saved(compile, outline, lambda: state_with(stored.read_arrays()))
        except (CheckpointError, BackendError, RankError, MemoryError):
            raise
        except Exception as error:  # settings that are each valid can still make no sense together
            raise CheckpointError(f"does not describe a usable model: {error}") from error
