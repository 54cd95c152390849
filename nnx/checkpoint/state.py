"""The whole of a model as settings, plain values and NumPy arrays, and back again."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from nnx.arrays import Array, Spec
from nnx.data.labels import read_classes
from nnx.data.reader import Field, Reader
from nnx.errors import InputError
from nnx.optim.base import state_specs
from nnx.runtime import targets
from nnx.runtime.progress import CallbackState, Progress, Report
from nnx.runtime.structure import Structure
from nnx.runtime.variables import DRAWS, LEARNED, Groups
from nnx.training.learner import Learner, counters
from nnx.validate import row_shape

SETTINGS = (
    *("layers", "loss", "optimizer", "penalty", "metrics"),
    *("standardize_targets", "dtype", "seed", "input_shape"),
)

SAVED_COUNTERS = ("step", "schedule_start", "batch")

FLOATS = ("float32", "float64")

MAX_VALUES = 1 << 36
"""The default limit on the values in one array that is computed from two rows."""


class ModelState(NamedTuple):
    settings: dict[str, Any]
    """The keywords of `Model` that `SETTINGS` lists."""
    progress: dict[str, Any]
    """The rest, as plain values, with the keys of `PROGRESS`."""
    arrays: dict[str, Any]
    """`params/<path>`, `state/<path>`, `optimizer/<name>` and `callbacks/<number>/<name>`."""


def capture(
    learner: Learner,
    reader: Reader,
    notes: Mapping[str, float],
    convert: Callable[[Array], Any] | None = None,
) -> ModelState:
    """All that is needed to predict, and to go on training exactly.

    Arrays on the device go through `convert`, which by default copies them to the host.
    """
    network, variables = learner.network, learner.variables
    convert = convert or network.backend.to_numpy
    with variables.reading() as groups:
        recipe, optimizer, progress = learner.recipe, learner.optimizer, variables.progress
        built, schema, notes = network.built, reader.schema, dict(notes)
        arrays = {name: convert(x) for name, x in groups.flat(LEARNED).items() if built}
        loop = {name: variables.loop(name).tolist() for name in (*SAVED_COUNTERS, "totals")}
        if DRAWS in groups.loop:
            loop[DRAWS] = variables.loop(DRAWS).tolist()
        report = progress.report and {
            "scores": progress.report.scores(),
            "waiting": tuple(progress.report.waiting()),
            "checksums": progress.report.checksums,
        }
    settings = {
        "layers": network.layers,
        "loss": recipe.loss,
        "optimizer": optimizer,
        "penalty": recipe.penalty,
        "metrics": recipe.given_metrics,
        "standardize_targets": network.scales_targets,
        "dtype": network.dtype,
        "seed": network.seed,
        "input_shape": built.row_shape if built else None,
    }
    callbacks = []
    for number, (name, state) in enumerate(sorted(progress.callbacks.items())):
        own = {key: x for key, x in state.values.items() if isinstance(x, np.ndarray)}
        values = {key: x for key, x in sorted(state.values.items()) if key not in own}
        arrays |= {f"callbacks/{number}/{key}": x for key, x in own.items()}
        callbacks.append({"name": name, "outlasts_fit": state.outlasts_fit, "values": values})
    plain = loop | {
        "fields": {name: vars(field).copy() for name, field in schema.items()},
        "frozen": recipe.frozen,
        "lr": progress.lr,
        "epoch": progress.epoch,
        "source": progress.source,
        "exhausted": progress.exhausted,
        "totals": tuple(loop["totals"]) if loop["batch"] else (),
        "weights": progress.weights,
        "report": report,
        "callbacks": tuple(callbacks),
        "notes": {name: float(value) for name, value in notes.items()},
    }
    return ModelState(settings, plain, arrays)


Test = Callable[[Any], bool]


def _is(*kinds: type) -> Test:
    return lambda value: type(value) in kinds


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _tuple_of(test: Test) -> Test:
    return lambda value: isinstance(value, tuple) and all(map(test, value))


def _by_name(test: Test) -> Test:
    return lambda value: (
        isinstance(value, dict)
        and all(isinstance(name, str) and test(item) for name, item in value.items())
    )


def _record(**tests: Test) -> Test:
    return lambda value: (
        isinstance(value, dict)
        and value.keys() == tests.keys()
        and all(test(value[name]) for name, test in tests.items())
    )


def _is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**62


_is_names, _is_scores = _tuple_of(_is(str)), _by_name(_is(float))
_is_field = _record(
    columns=_optional(_is_names), classes=_optional(_is(tuple)), flat=_optional(_is(bool))
)

PROGRESS: dict[str, Test] = {
    "fields": _record(x=_is_field, y=_is_field),
    "frozen": _is_names,
    "lr": lambda value: _is_count(value) or (type(value) is float and 0 <= value < math.inf),
    **dict.fromkeys((*SAVED_COUNTERS, "epoch"), _is_count),
    "source": _tuple_of(_is_count),
    "exhausted": _is(bool),
    "totals": _tuple_of(_is(float)),
    "weights": lambda value: _tuple_of(_is(float))(value) and len(value) in (0, 4),
    "report": _optional(_record(scores=_is_scores, waiting=_is_names, checksums=_is(tuple))),
    "callbacks": _tuple_of(_record(name=_is(str), outlasts_fit=_is(bool), values=_is(dict))),
    "notes": _is_scores,
}


def check_state(
    learner: Learner, state: ModelState, max_values: int = MAX_VALUES
) -> Structure | None:
    """Refuse a state that does not fit a new model of its settings. It is read by shapes alone.

    Its arrays may be `Spec`s. Returns the structure that its weights were made for.
    """
    network, optimizer, (settings, progress, arrays) = learner.network, learner.optimizer, state
    for name, is_valid in PROGRESS.items():
        if name not in progress or not is_valid(progress[name]):
            raise InputError(f"progress: {name} is missing or cannot be {progress.get(name)!r:.60}")
    if not _is_count(progress.get(DRAWS, 0)):
        raise InputError(f"progress: {DRAWS} cannot be {progress[DRAWS]!r:.60}")
    callbacks = tuple(f"callbacks/{number}/" for number in range(len(progress["callbacks"])))
    got = {
        name: Spec(tuple(x.shape), str(x.dtype))
        for name, x in arrays.items()
        if not name.startswith(callbacks)
    }
    if settings["input_shape"] is None:
        _check_arrays({}, got, ())
        return None
    structure = network.structure(row_shape(settings["input_shape"]))
    weights = network.weight_specs(structure)
    names = {name.removeprefix("optimizer/") for name in got if name.startswith("optimizer/")}
    # A scaling is as wide as its data needed and its backend allowed.
    any_width = [f"state/{path}.mean" for path in network.scalings(structure)]
    any_width.append(f"state/{targets.SCALE}")
    got_weights = {name: x for name, x in got.items() if not name.startswith("optimizer/")}
    _check_arrays(weights.flat(), got_weights, any_width)
    if structure.largest > max([max_values, *(math.prod(x.shape) for x in got.values())]):
        raise InputError(
            f"two rows need an array of {structure.largest:,} values, over the limit of "
            f"{max_values:,}; if that is as it should be, pass a larger max_values to nnx.load"
        )
    if names and optimizer is not None:
        weights = weights._replace(optimizer=state_specs(optimizer, weights.params, names))
    _check_arrays(weights.flat(), got, any_width)
    return structure


def _check_arrays(
    expected: Mapping[str, Spec], got: Mapping[str, Spec], any_width: Collection[str]
) -> None:
    for name, spec in got.items():
        if name not in expected:
            raise InputError(f"the array {name!r:.200}, of shape {spec.shape}, belongs to nothing")
        shape, dtype = expected[name]
        if spec.shape != shape or spec.dtype not in (FLOATS if name in any_width else (dtype,)):
            raise InputError(
                f"expected {name} to be {dtype} {shape}, but the file has {spec.dtype} {spec.shape}"
            )
    missing = sorted(expected.keys() - got.keys())
    if missing:
        raise InputError(f"the arrays {missing!r:.200} are missing")


def restore(
    learner: Learner, reader: Reader, state: ModelState, structure: Structure | None
) -> None:
    """Put a state that has passed `check_state` into a new model. No weight is drawn."""
    network, (_, plain, arrays) = learner.network, state
    own = {name: x for name, x in arrays.items() if not name.startswith("callbacks/")}
    groups = Groups.from_flat(own)
    if structure is not None:
        for path in structure.scalings:
            # A measured mean keeps its dtype, and with that its rounding.
            if not groups.state[f"{path}.measured"][0]:
                groups.state[f"{path}.mean"] = groups.state[f"{path}.mean"].astype(network.wide)
        network.adopt(structure, groups)
    callbacks = {}
    for number, entry in enumerate(plain["callbacks"]):
        start = f"callbacks/{number}/"
        own = {k.removeprefix(start): x for k, x in arrays.items() if k.startswith(start)}
        callbacks[entry["name"]] = CallbackState.of(entry["values"] | own, entry["outlasts_fit"])
    report = plain["report"] and Report(**plain["report"])
    same = {name: plain[name] for name in ("epoch", "source", "exhausted", "weights")}
    progress = Progress(**same, report=report, callbacks=callbacks)
    totals = Groups(loop={"totals": np.array(plain["totals"] or (0.0, 0.0))})
    counts = {name: plain[name] for name in (*SAVED_COUNTERS, DRAWS) if name in plain}
    loop = counters(**counts) | totals.loop
    learner.variables.write(Groups(loop=loop), progress, remove=totals)
    learner.set_lr(float(plain["lr"]))
    learner.freeze(plain["frozen"])
    reader.schema = {
        name: Field(field["columns"], read_classes(field["classes"]), field["flat"])
        for name, field in plain["fields"].items()
    }
