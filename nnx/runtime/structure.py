"""What is known of a model's layers for one shape of row, before they have any weights.

It comes from tracing them: a layer declares what it does, or the graph proves it. A layer that
cannot be traced is run eagerly instead, and nothing is proved of it or of those after it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from nnx.arrays import Shape, dtype_name
from nnx.backend import Backend
from nnx.compiler.caching import cached_property
from nnx.compiler.evaluate import evaluate
from nnx.compiler.footprint import planned_bytes
from nnx.compiler.graph import Graph, walk
from nnx.compiler.traced import Traced, as_node
from nnx.errors import InputError
from nnx.layers.added_losses import losses_by_name
from nnx.layers.base import Layer, Variable
from nnx.runtime.analysis import outputs, padding, streams
from nnx.runtime.analysis.provenance import COMPUTED, Answers, Copies
from nnx.runtime.analysis.recording import Recorder, Recording
from nnx.runtime.analysis.rows import (
    ROW_COUNTS,
    adds_losses_by_row,
    keeps_rows_apart,
    trains_rows_apart,
)
from nnx.runtime.compiled import Cache
from nnx.runtime.forward import Forward

__all__ = ["Call", "Structure", "Variable", "analyse", "keeps_rows_apart"]

ROWS = ROW_COUNTS[0]

STREAM_STEPS = 16
"""The least length, where the layers allow it, of the pieces that `check_streams` traces."""

MASK_VALUES = 1 << 20
"""About how many input values `output_mask` works on at a time."""


class Call(NamedTuple):
    path: str
    layer: Layer
    shape: Shape
    """Of one row of the output."""


def analyse(
    layers: Sequence[Layer],
    dtype: str,
    wide: str,
    row_shape: Shape,
    backend: Backend,
    built: Mapping[str, Variable] | None = None,
) -> "Structure":
    """The structure of `layers` on rows of `row_shape`. If `built`, they must use those variables.

    `backend` is used only if a layer cannot be traced. Two rows then run on it eagerly.
    """
    recorder, shape = Recorder(tuple(layers), dtype, wide, built), (ROWS, *row_shape)
    recording = trace = recorder.trace(shape, training=True)
    if isinstance(trace.error, InputError):
        raise trace.error
    if trace.error is not None:
        recording = recorder.run(backend, np.zeros(shape), training=True)
    y = recording.y
    if tuple(y.shape[:1]) != (ROWS,) or dtype_name(recording.shared.xp, y.dtype) != dtype:
        raise InputError(
            f"layers: {ROWS} rows of {dtype} gave {y.dtype} of shape {tuple(y.shape)}; "
            "each layer must keep the dtype, and one row of output for each row of input"
        )
    losses = tuple(losses_by_name(recording.shared.losses, ROWS))
    forward = Forward(recorder.layers, dtype, wide, losses)
    recorder = replace(recorder, built=recording.variables)
    return Structure(forward, tuple(row_shape), backend, recorder, recording, trace)


@dataclass(frozen=True, eq=False)
class Structure:
    """Made by `analyse`. Each fact is worked out when it is first read."""

    forward: Forward
    row_shape: Shape
    _backend: Backend
    _recorder: Recorder
    _training: Recording
    """A complete training pass: `_trace`, or else an eager one."""
    _trace: Recording
    """A traced training pass, which ends at the first layer that cannot be traced."""

    @property
    def traced(self) -> bool:
        """Whether all layers can be traced. If not, nothing is proved from that layer on."""
        return self._trace.error is None

    @property
    def variables(self) -> dict[str, Variable]:
        """By path, in the order in which their first values must be drawn."""
        return self._training.variables

    @cached_property
    def output_shape(self) -> Shape:
        """Of one row."""
        return tuple(self._training.y.shape[1:])

    @cached_property
    def outputs(self) -> int:
        """The length of the output's last axis."""
        return self.output_shape[-1] if self.output_shape else 1

    @cached_property
    def calls(self) -> list[Call]:
        """In the order in which they ended."""
        return [Call(c.path, c.layer, tuple(c.y.shape[1:])) for c in self._training.calls]

    @cached_property
    def ids(self) -> int | None:
        """If the input as a whole is ids, how many there are."""
        lookups, x = self._training.shared.declared.lookups, self._training.x
        return min((lookup.length for lookup in lookups if lookup.ids is x), default=None)

    @cached_property
    def id_columns(self) -> list[tuple[np.ndarray, int]]:
        """Otherwise, the places in a flattened row that are ids, with how many ids there are."""
        if self.ids is not None:
            return []
        copies, id_columns = Copies(self._trace), []
        for lookup in self._trace.shared.declared.lookups:
            columns = np.setdiff1d(copies.columns(as_node(lookup.ids)), COMPUTED)
            if len(columns):
                id_columns.append((columns, lookup.length))
        return id_columns

    @property
    def ties(self) -> set[tuple[str, str]]:
        """The paths of layers, each with that of a variable which it asks for by its full path."""
        return self._training.shared.declared.ties

    @property
    def padding_ids(self) -> tuple[int, ...]:
        lookups = self._training.shared.declared.lookups
        return tuple(dict.fromkeys(x.padding_id for x in lookups if x.padding_id is not None))

    @property
    def max_steps(self) -> int | None:
        """The longest sequence that the layers can take, if they have a limit."""
        return self._training.shared.max_steps

    @cached_property
    def scalings(self) -> tuple[str, ...]:
        """The paths under which `Standardize` layers keep their variables, in order."""
        return tuple(self._training.shared.declared.scalings)

    def input_dtype(self, given: str) -> str:
        """The dtype to which input of dtype `given` can be cast with no change to any result."""
        if self.ids is not None:
            return "int32"
        if self._needs_exact_input and not np.can_cast(given, self.forward.dtype):
            return self.forward.wide
        return self.forward.dtype

    @cached_property
    def widest_input(self) -> str:
        """The dtype whose range the input must lie in."""
        return self.input_dtype(self.forward.wide if self.scalings else self.forward.dtype)

    @cached_property
    def _needs_exact_input(self) -> bool:
        largest_exact_id = 2 ** (np.finfo(self.forward.dtype).nmant + 1)
        lookups = self._trace.shared.declared.lookups
        small_ids = {as_node(x.ids) for x in lookups if x.length <= largest_exact_id}
        scaled = {as_node(x.value) for x in self._trace.shared.declared.scalings.values()}
        answers = Answers(self._trace)
        wanted = (set(answers.wanted_exact.values()) - small_ids) | scaled
        if not self.traced:  # a later layer may be given the input itself
            declared = self._training.shared.declared
            if any(x.value is self._training.x for x in declared.scalings.values()):
                return True
        return any(np.any(answers.columns(x) != COMPUTED) for x in wanted)

    @property
    def has_statistics(self) -> bool:
        """Whether a layer learns from the batch as a whole, as BatchNorm does."""
        return bool(self._training.shared.new_state)

    @cached_property
    def separate_rows(self) -> bool:
        """Whether it is proved that rows of weight 0 can be added to a training batch."""
        if not self.traced or self.has_statistics:
            return False
        larger = self._recorder.trace((ROW_COUNTS[1], *self.row_shape), training=True)
        return trains_rows_apart([self._trace, larger])

    @cached_property
    def separate_losses(self) -> bool:
        """Whether it is proved that, in evaluation, a row's added losses ignore the other rows."""
        if not self.forward.losses:
            return True
        larger = self._recorder.trace((ROW_COUNTS[1], *self.row_shape))
        return adds_losses_by_row([self._evaluation, larger])

    @cached_property
    def masked(self) -> bool:
        """Whether there is an output for each step of a sequence, and some may be padding."""
        return self._training.mask is not None and len(self.output_shape) > 1

    @property
    def mask_rows(self) -> int:
        """How many rows to give `output_mask` at a time."""
        return max(MASK_VALUES // math.prod(self.row_shape), 1)

    def output_mask(self, x: np.ndarray) -> np.ndarray:
        """The mask (rows, time) of the output for host rows `x`, if the output is `masked`."""
        graph = self._mask_graph(len(x))
        if graph is None:
            # A `Masking` after an `Embedding` reads weights, but any others find the same padding.
            return self._backend.to_numpy(self._recorder.run(self._backend, x).mask)
        # Ids are only compared and moved, so they need not be rounded to floats.
        values = x if self.ids is not None else x.astype(self.forward.dtype)
        return evaluate(np, graph, (), [values])[1][0]

    def _mask_graph(self, rows: int) -> Graph | None:
        """The output's mask as a function of the input alone, if it is one."""
        if rows not in self._mask_graphs:
            trace, graph = self._recorder.trace((rows, *self.row_shape)), None
            if trace.error is None:
                given, mask = as_node(trace.x), as_node(trace.mask)
                if all(x is given for x in walk([mask]) if x.op == "input"):
                    graph = Graph((), (given,), (), (mask,))
            self._mask_graphs.keep(rows, graph)
        return self._mask_graphs[rows]

    @cached_property
    def _mask_graphs(self) -> Cache:
        return Cache()

    @cached_property
    def widest(self) -> int:
        """The most values that any layer takes or gives for one row."""
        return max(map(math.prod, [self.row_shape, *(call.shape for call in self.calls)]))

    @cached_property
    def largest(self) -> int:
        """The most values in any one array of a pass over two rows, variables included."""
        traced = [as_node(x) for x in (self._trace.x, *(call.y for call in self._trace.calls))]
        return max(ROWS * self.widest, *(x.size for x in walk(traced)))

    @cached_property
    def row_bytes(self) -> int:
        """About how much memory each further row takes in evaluation."""
        least = self.widest * np.dtype(self.forward.dtype).itemsize
        if not self.traced or self._evaluation.error is not None:
            return least
        # A difference leaves out what does not grow with the rows, such as copies of weights.
        larger = self._recorder.trace((2 * ROWS, *self.row_shape))
        if larger.error is not None:
            return least
        growth = planned_bytes(_graph(larger)) - planned_bytes(_graph(self._evaluation))
        return max(growth // ROWS, least)

    @cached_property
    def squashed_by(self) -> str | None:
        """If the output is that of a softmax or sigmoid, a text such as "layers.2 (Softmax)"."""
        return outputs.squashed_by(self._trace) if self.traced else None

    @cached_property
    def bounded_by(self) -> str | None:
        """Such a text for the layer that keeps the output from taking every real value, if any."""
        return outputs.bounded_by(self._evaluation) if self._evaluation.error is None else None

    @cached_property
    def faults(self) -> tuple[str, ...]:
        """Why a new model with these layers must be refused. A saved one still runs."""
        declared = self._training.shared.declared
        if not declared.inheritances and not declared.searched_for_padding:
            return ()
        faults = [*padding.padding_faults(self._trace), *padding.padding_faults(self._evaluation)]
        if self._evaluation.shared.declared.inheritances and self.row_shape:
            length, *rest = self.row_shape
            other = self._recorder.trace((ROWS, length - 1 if length > 2 else length + 1, *rest))
            if length == 1:  # the graph of a single step hides what a layer does with more
                faults += padding.padding_faults(other)
            else:
                faults += padding.length_faults(self._evaluation, other)
        if not self.traced:
            lost = [x.path for x in declared.inheritances if x.mask is None]
            untraced = getattr(self._trace.error, "layer_path", "")
            if untraced in lost:
                faults.append(f"{self._training.name(untraced)}: {padding.MIXES_PADDING}")
        return tuple(dict.fromkeys(faults))

    @cached_property
    def training_faults(self) -> tuple[str, ...]:
        """Why a new model with these layers must not be trained."""
        return tuple(outputs.augmentation_faults(self._training))

    def impure_layer(self) -> str | None:
        """The first layer whose traces in two passes differ, as in "layers.2: Noise"."""
        first, second = (
            self._recorder.trace((ROWS, *self.row_shape), training=True) for _ in range(2)
        )
        for call, again in zip(first.calls, second.calls, strict=False):
            if as_node(call.y) is not as_node(again.y):
                return f"layers.{call.path}: {type(call.layer).__name__}"
        return None

    def check_streams(self) -> None:
        """Raise an InputError for a layer that looks at other steps but carries nothing."""
        length = max(self.row_shape[0], STREAM_STEPS)
        length = min(length, self.max_steps or length)
        if length < 3:  # at a length of 1, the graph hides what a layer does with the steps
            return
        longer, shorter = (
            self._recorder.trace((ROWS, n, *self.row_shape[1:]), carry={}, max_steps=length)
            for n in (length, length - 1)
        )
        for trace in (longer, shorter):
            if isinstance(trace.error, InputError):
                raise trace.error
        streams.check_streams(longer, shorter)
        if longer.error is not None or shorter.error is not None:
            x = np.random.default_rng(0).integers(self.ids or 2, size=longer.x.shape)
            streams.try_streams(partial(self._recorder.run, self._backend), x, self._backend)

    @cached_property
    def _evaluation(self) -> Recording:
        return self._recorder.trace((ROWS, *self.row_shape))


def _graph(trace: Recording) -> Graph:
    variables: list[Traced] = [*trace.shared.params.values(), *trace.shared.state.values()]
    state = tuple(variable.node for variable in variables)
    return Graph(state, (as_node(trace.x),), state, (as_node(trace.y),))
