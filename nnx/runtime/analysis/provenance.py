"""Where the values of a pass came from, read off a trace of the same layers.

Eager arrays have no history. So a pass that needs one traces its layers once for each shape of
row, and eager and compiled code get the same answers.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from nnx.arrays import Array, Namespace, dtype_name
from nnx.compiler.caching import cached_property
from nnx.compiler.evaluate import evaluate
from nnx.compiler.graph import Graph, Node, walk, without_reshape
from nnx.compiler.traced import as_node
from nnx.layers.declarations import Provenance
from nnx.runtime.analysis.recording import GraphProvenance, Question, Questions, Recording

COMPUTED = -1
"""In place of a column of the input, for a value that is no copy of one."""


class Copies:
    """Finds the values in a trace that are copies of its input: moved or cast, but not changed."""

    def __init__(self, recording: Recording) -> None:
        self.x = as_node(recording.x)
        masks = (call.mask for call in recording.calls if call.mask is not None)
        self.masks = {without_reshape(as_node(mask)) for mask in masks}

    def only_copies(self, result: Node) -> bool:
        """Whether `result` holds nothing but copies and constants."""
        copied = self._copied(result)
        return all(_is_constant(x) for x in self._sources(result, copied) if x is not self.x)

    def columns(self, result: Node) -> np.ndarray:
        """For each value in a row of `result`, its place in a flattened input row, or COMPUTED."""
        copied = self._copied(result)
        places = {x: np.broadcast_to(COMPUTED, x.shape) for x in self._sources(result, copied)}
        places[self.x] = np.arange(self.x.size).reshape(self.x.shape)
        for x in copied:
            places[x] = self._move(x, [places[operand] for operand in self._operands(x)])
        rows, row_size = self.x.shape[0], math.prod(self.x.shape[1:])
        if result.shape[:1] != (rows,):
            return np.array([COMPUTED])
        first, *_, last = places[result].reshape(rows, -1)
        from_own_row = (first >= 0) & (last == first + (rows - 1) * row_size)
        return np.where(from_own_row, first, COMPUTED)

    def _operands(self, x: Node) -> tuple[Node, ...]:
        """The operands that `x` takes its values from. Empty if it computes them."""
        if x.op in ("reshape", "broadcast", "permute", "slice", "concat", "astype"):
            return x.inputs
        if x.op == "take" and _is_constant(x.inputs[1]):
            return x.inputs[:1]
        if x.op == "where" and _is_constant(x.inputs[0]):
            return x.inputs[1:]
        if x.op == "where" and without_broadcast(x.inputs[0]) in self.masks:
            return x.inputs[1:2]  # the real steps of a padded sequence
        return ()

    def _copied(self, result: Node) -> list[Node]:
        """The nodes that only move values on their way into `result`, operands first."""
        wanted, copied = {result}, []
        for x in reversed(walk([result])):
            if x in wanted and (operands := self._operands(x)):
                wanted.update(operands)
                copied.append(x)
        return copied[::-1]

    def _sources(self, result: Node, copied: list[Node]) -> set[Node]:
        return {result, *(operand for x in copied for operand in self._operands(x))} - {*copied}

    def _move(self, x: Node, places: list[np.ndarray]) -> np.ndarray:
        if x.op == "take":
            return np.take(places[0], _constant(x.inputs[1]), axis=x.attr)
        if x.op == "where" and len(places) == 2:
            return np.where(_constant(x.inputs[0]), *places)
        if x.op in ("where", "astype"):
            return places[0]
        return evaluate(np, Graph((), x.inputs, (), (x,)), (), places)[1][0]


def _is_constant(x: Node) -> bool:
    return all(operand.op != "input" for operand in walk([x]))


def _constant(x: Node) -> np.ndarray:
    return evaluate(np, Graph((), (), (), (x,)), (), ())[1][0]


def without_broadcast(x: Node) -> Node:
    while x.op in ("reshape", "broadcast"):
        x = x.inputs[0]
    return x


class Answers:
    """What a trace, which may have ended early, says to the questions of its layers."""

    def __init__(self, recording: Recording) -> None:
        provenance = recording.shared.provenance
        assert isinstance(provenance, GraphProvenance)
        self.origins_of, self.wanted_exact = provenance.origins_of, provenance.wanted_exact
        self.columns = functools.cache(Copies(recording).columns)
        self.unread: set[Question] = set()
        if provenance.masks and recording.error is None:
            results = [as_node(x) for x in (recording.y, recording.mask) if x is not None]
            read = set(walk([*results, *recording.losses]))
            self.unread = {question for question, x in provenance.masks.items() if x not in read}


class TracedProvenance(Provenance):
    """For a pass whose input `given` was cast to `rounded`. It calls `trace` only if it must."""

    def __init__(
        self, xp: Namespace, given: Array, rounded: Array, wide: str, trace: Callable[..., Answers]
    ) -> None:
        super().__init__()
        self.xp, self.given, self.rounded, self.wide = xp, given, rounded, wide
        self.trace = trace
        self.questions = Questions()

    @cached_property
    def _lost_nothing(self) -> bool:
        given, rounded = (dtype_name(self.xp, x.dtype) for x in (self.given, self.rounded))
        return np.can_cast(given, rounded)

    def find_origins(self, path: str, x: Array, candidates: Sequence[Array]) -> Sequence[int]:
        question = self.questions.next("origins", path)
        return self.trace().origins_of.get(question, range(len(candidates)))

    def find_is_read(self, path: str, mask: Array) -> bool:
        # Training must act as evaluation will, even if it runs other code.
        return self.questions.next("is_read", path) not in self.trace(training=False).unread

    def find_exact(self, path: str, x: Array) -> Array:
        question = self.questions.next("exact", path)
        if x is self.rounded:
            return self.given
        if self._lost_nothing:
            return x
        answers = self.trace()
        if question not in answers.wanted_exact:  # an earlier layer cannot be traced
            return x
        columns = answers.columns(answers.wanted_exact[question])
        return x if np.all(columns == COMPUTED) else self._restore(x, columns)

    def _restore(self, x: Array, columns: np.ndarray) -> Array:
        """`x` with the given input's `columns` wherever it holds their rounded values."""
        xp = self.xp
        rows = xp.reshape(self.given, (x.shape[0], math.prod(self.given.shape[1:])))
        if not np.array_equal(columns, np.arange(rows.shape[1])):
            indices = xp.asarray(np.maximum(columns, 0).astype(np.int32), device=x.device)
            rows = xp.take(rows, indices, axis=1)
        exact = xp.reshape(rows, x.shape)
        is_copy = xp.astype(xp.astype(exact, self.rounded.dtype), x.dtype) == x
        if np.any(columns == COMPUTED):
            copied = xp.asarray((columns != COMPUTED).reshape(x.shape[1:]), device=x.device)
            is_copy = is_copy & copied
        dtype = getattr(xp, self.wide) if xp.isdtype(x.dtype, "real floating") else x.dtype
        return xp.where(is_copy, xp.astype(exact, dtype), xp.astype(x, dtype))
