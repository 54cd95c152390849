"""Runs a step's launches one by one the first time, and as a CUDA graph from then on."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from nnx.signals import signals_held

Enqueue: TypeAlias = Callable[[], None]
"""Puts work on the current stream."""


class Work(NamedTuple):
    enqueue: Enqueue
    collective: bool = False
    spare_product: bool = False
    """Whether this is a cuBLAS call that writes only scratch memory, so it can run as a warm-up."""


Capture: TypeAlias = Callable[[Sequence[Enqueue]], Enqueue | None]
"""Makes one graph of some launches, if it can."""


class Replay:
    """A step on fixed addresses.

    The direct first pass lets CUDA and cuBLAS load their code outside the capture, and spares
    a step that runs only once the cost of a graph.
    """

    def __init__(self, work: Sequence[Work], capture: Capture | None) -> None:
        self._work, self._capture = work, capture
        self._queue = [piece.enqueue for piece in work]
        self._warm = False

    def __call__(self) -> None:
        if self._warm and self._capture:
            self._queue, self._capture = list(self._as_graphs(self._capture)), None
        with signals_held() if len(self._queue) > 1 else contextlib.nullcontext():
            for enqueue in self._queue:
                enqueue()
        self._warm = True

    def _as_graphs(self, capture: Capture) -> Iterator[Enqueue]:
        # NCCL allows capture only if all ranks capture at the same time. Ours may not, since their
        # shapes and addresses differ, so each all-reduce stays between two graphs.
        for collective, pieces in itertools.groupby(self._work, lambda piece: piece.collective):
            launches = [piece.enqueue for piece in pieces]
            graph = None if collective else capture(launches)
            if graph is None:
                yield from launches
            else:
                yield graph
