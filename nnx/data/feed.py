"""How the fields reach the device, and how steps take their batches from them."""

import math

import numpy as np

from nnx.arrays import Array, Arrays, Namespace
from nnx.backend import Backend
from nnx.compiler.caching import cached_property
from nnx.data.convert import is_sparse, take_rows
from nnx.kernels.primitives import take_in_range

STREAM_BYTES = 1 << 25
"""How much is made dense, or sent to the device, at a time when the data cannot all be there."""

COPY_BYTES = 1 << 28
"""An array that is not in row order is copied if it is smaller, and otherwise read in chunks."""


class Feed:
    """A table on the device for each field, in the field's own dtype.

    Fields that `reuse` has on the device already are not sent again.
    """

    def __init__(self, backend: Backend, fields: Arrays, reuse: "Feed | None" = None) -> None:
        self.backend, self.fields = backend, fields
        self.is_chunked: bool = reuse.is_chunked if reuse else _needs_chunks(backend, fields)
        self.tables: Arrays = {}
        for name, x in fields.items():
            if self.is_chunked:
                self.tables[name] = upload(backend, x, slice(1))
            elif reuse is not None and reuse.fields.get(name) is x:
                self.tables[name] = reuse.tables[name]
            else:
                self.tables[name] = upload(backend, x)

    @cached_property
    def capacity(self) -> int:
        """The rows to load at a time."""
        most_bytes = min(STREAM_BYTES, (self.backend.table_bytes or math.inf) / 4)
        return int(most_bytes * len(self.fields["y"]) / sum(map(_host_bytes, self.fields.values())))

    def load_rows(self, order: np.ndarray) -> np.ndarray:
        """Put only these rows in the tables, and return the order in which they are there."""
        real, places = order >= 0, np.arange(len(order), dtype=order.dtype)
        rows = np.where(real, order, ~order)
        self.tables = {name: upload(self.backend, x, rows) for name, x in self.fields.items()}
        return np.where(real, places, ~places)


def _host_bytes(x: Array) -> int:
    """Of a field that is not on the device yet, once it is dense."""
    if isinstance(x, np.ndarray):
        return x.nbytes
    return math.prod(x.shape) * x.dtype.itemsize if is_sparse(x) else 0


def _needs_chunks(backend: Backend, fields: Arrays) -> bool:
    total = 0
    for x in fields.values():
        size = _host_bytes(x)
        if size > COPY_BYTES and isinstance(x, np.ndarray) and not x.flags.c_contiguous:
            return True
        if size > STREAM_BYTES and is_sparse(x):
            return True
        total += size
    return total > (backend.table_bytes or math.inf)


def upload(backend: Backend, x: Array, rows: np.ndarray | slice | None = None) -> Array:
    """Those rows of a field, by default all, dense and on the device."""
    if rows is None and isinstance(x, np.ndarray):
        return backend.asarray(x)
    return backend.asarray(take_rows(backend, x, slice(None) if rows is None else rows))


def take_batch(xp: Namespace, tables: Arrays, rows: Array, has_fillers: bool) -> Arrays:
    """Those rows of each table. With fillers, a further field, `"real"`, is False for them."""
    batch = {}
    if has_fillers:
        batch["real"] = rows >= 0
        rows = xp.where(batch["real"], rows, ~rows)
    return batch | {name: take_in_range(xp, table, rows, 0) for name, table in tables.items()}
