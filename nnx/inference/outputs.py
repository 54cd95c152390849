"""Results in evaluation mode for any number of rows, from a few programs."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays, Namespace, Spec
from nnx.data.batches import bucket
from nnx.data.convert import take_rows
from nnx.data.reader import Reader
from nnx.data.values import is_moderate
from nnx.runtime.compiled import Cache, Results, Signature
from nnx.runtime.forward import Forward
from nnx.runtime.network import Network, predict
from nnx.runtime.structure import Structure
from nnx.runtime.variables import Groups

OfRows = Callable[[Namespace, Forward, Groups, Array], Array]
"""A pure function of the layers, their variables and a batch, with a result for each row."""

Finish = Callable[[Namespace, Array], Array] | None


_counting = lru_cache(maxsize=32)(np.arange)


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
        self._signatures = Cache()

    def __call__(self, x: Array, structure: Structure, finish: Finish = None) -> Array:
        """`finish` of the results for checked `x`: on the device if `x` is, or else on the host."""
        backend, rows = self._backend, x.shape[0]
        signature = self._signature(x, structure)
        size = signature.inputs["x"].shape[0]
        if isinstance(x, np.ndarray) and rows <= size:
            return self._on_host(signature, x, finish)
        if backend.owns(x):
            return self._on_device(signature, x, finish)
        for start in range(0, rows, size):
            y = self._on_host(signature, take_rows(backend, x, slice(start, start + size)), finish)
            if start == 0:
                result = np.empty((rows, *y.shape[1:]), y.dtype)
            result[start : start + size] = y
        return result

    def in_one_call(self, x: np.ndarray, structure: Structure) -> Callable[..., Array] | None:
        """A function of `(x, finish)` for arrays like this one, unless they need several chunks."""
        signature = self._signature(x, structure)
        fits = len(x) <= signature.inputs["x"].shape[0]
        return partial(self._on_host, signature) if fits else None

    def _signature(self, x: Array, structure: Structure) -> Signature:
        """Of one chunk."""
        key = type(x), x.shape, x.dtype
        signature = self._signatures.get(key)
        if signature is None:
            most = self._network.most_rows(structure, self.passes(structure))
            given = self._backend.spec(x).dtype if self._backend.owns(x) else x.dtype.name
            spec = Spec((bucket(x.shape[0], most), *x.shape[1:]), structure.input_dtype(given))
            signature = self._signatures.keep(key, Signature({"x": spec}, True))
        return signature

    def _on_host(self, signature: Signature, x: np.ndarray, finish: Finish) -> np.ndarray:
        backend, (shape, dtype) = self._backend, signature.inputs["x"]
        count, size = len(x), shape[0]
        if count < size:  # the last row stands in for those that are missing
            x = x.take(_counting(size), axis=0, mode="clip")
        y = self.compiled.run_for(signature)(backend.asarray(np.asarray(x, dtype)))[0]
        if isinstance(y, np.ndarray):
            y = y[:count] if count < size else y
            return y if finish is None else finish(backend.xp, y)
        with backend.active():
            y = y[:count, ...]
            return backend.to_numpy(y if finish is None else finish(backend.xp, y))

    def _on_device(self, signature: Signature, x: Array, finish: Finish) -> Array:
        run, spec = self.compiled.run_for(signature), signature.inputs["x"]
        backend, rows, size = self._backend, x.shape[0], spec.shape[0]
        with backend.active():
            xp, pieces = backend.xp, []
            for start in range(0, rows, size):
                chosen = np.minimum(np.arange(start, start + size), rows - 1)
                y = run(xp.astype(take_rows(backend, x, chosen), getattr(xp, spec.dtype)))[0]
                y = y[: min(size, rows - start), ...]
                pieces.append(y if finish is None else finish(xp, y))
            return xp.concat(pieces)


class Outputs:
    """The raw outputs for data as users hold it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.function = RowFunction(reader.network, raw_outputs)
        self._passed = Cache()
        """For arrays like one that has passed the checks, which then need only be finite."""

    def __call__(self, given: Any, finish: Finish = None) -> Array:
        is_array = type(given) is np.ndarray
        call = self._passed.get((given.shape, given.dtype)) if is_array else None
        if call and is_moderate(given):
            return call(given, finish)
        x, structure = self._reader.inputs(given)
        has_ids = structure.ids is not None or structure.id_columns
        if is_array and x is given and x.dtype.kind == "f" and not has_ids:
            self._passed.keep((x.shape, x.dtype), self.function.in_one_call(x, structure))
        return self.function(x, structure, finish)
