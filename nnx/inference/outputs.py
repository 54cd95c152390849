"""Results in evaluation mode for any number of rows, from a few programs."""

from collections.abc import Callable

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.backend import Run
from nnx.data.batches import bucket
from nnx.data.convert import take_rows
from nnx.runtime.compiled import Cache, Results
from nnx.runtime.forward import Forward
from nnx.runtime.network import Network, predict
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups

OfRows = Callable[[Namespace, Forward, Groups, Array], Array]
"""A pure function of the layers, their variables and a batch, with a result for each row."""

Finish = Callable[[Namespace, Array], Array] | None


def raw_outputs(xp: Namespace, forward: Forward, variables: Groups, x: Array) -> Array:
    return predict(xp, forward, variables, x).y


class RowFunction:
    """Runs `function` chunk by chunk. `passes` says how often a row goes through the layers."""

    def __init__(
        self, network: Network, function: OfRows, passes: Callable[[Structure], int] = lambda _: 1
    ) -> None:
        def step(xp: Namespace, variables: Groups, inputs: Arrays, batched: bool) -> Results:
            x = inputs["x"] if batched else inputs["x"][None, ...]
            y = function(xp, network.need_built().forward, variables, x)
            return Groups(), (y if batched else y[0, ...],)

        self.compiled = network.compiled(step)
        """Its static argument says whether the input and the result have an axis of rows."""
        self._network, self._backend, self.passes = network, network.backend, passes
        self._specs = Cache()

    def __call__(self, x: Array, structure: Structure, finish: Finish = None) -> Array:
        """`finish` of the results for checked `x`: on the device if `x` is, or else on the host."""
        backend, rows = self._backend, x.shape[0]
        spec = self._specs.get((type(x), x.shape, x.dtype)) or self._chunk_spec(x, structure)
        run, size = self.compiled.run_for({"x": spec}, True), spec.shape[0]
        if isinstance(x, np.ndarray) and rows <= size:
            return self._on_host(run, spec, x, finish)
        if backend.owns(x):
            return self._on_device(run, spec, x, finish)
        for start in range(0, rows, size):
            y = self._on_host(run, spec, take_rows(backend, x, slice(start, start + size)), finish)
            if start == 0:
                result = np.empty((rows, *y.shape[1:]), y.dtype)
            result[start : start + size] = y
        return result

    def _chunk_spec(self, x: Array, structure: Structure) -> Spec:
        most = self._network.most_rows(structure, self.passes(structure))
        given = self._backend.spec(x).dtype if self._backend.owns(x) else x.dtype.name
        spec = Spec((bucket(x.shape[0], most), *x.shape[1:]), structure.input_dtype(given))
        return self._specs.keep((type(x), x.shape, x.dtype), spec)

    def _on_host(self, run: Run, spec: Spec, x: np.ndarray, finish: Finish) -> np.ndarray:
        backend, count, size = self._backend, len(x), spec.shape[0]
        if count < size:  # the last row stands in for those that are missing
            x = x.take(np.arange(size), axis=0, mode="clip")
        y = run(backend.asarray(np.asarray(x, spec.dtype)))[0]
        if isinstance(y, np.ndarray):
            y = y[:count] if count < size else y
            return y if finish is None else finish(backend.xp, y)
        with backend.active():
            y = y[:count, ...]
            return backend.to_numpy(y if finish is None else finish(backend.xp, y))

    def _on_device(self, run: Run, spec: Spec, x: Array, finish: Finish) -> Array:
        backend, rows, size = self._backend, x.shape[0], spec.shape[0]
        with backend.active():
            xp, pieces = backend.xp, []
            for start in range(0, rows, size):
                chosen = np.minimum(np.arange(start, start + size), rows - 1)
                y = run(xp.astype(take_rows(backend, x, chosen), getattr(xp, spec.dtype)))[0]
                y = y[: min(size, rows - start), ...]
                pieces.append(y if finish is None else finish(xp, y))
            return xp.concat(pieces)
