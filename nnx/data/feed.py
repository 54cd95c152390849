"""How the fields reach the device, and how steps take their batches from them."""

import math

import numpy as np

from nnx.arrays import Array, Arrays, Namespace
from nnx.backend import Backend
from nnx.data.convert import is_sparse, take_rows
from nnx.kernels.primitives import take_in_range

STREAM_BYTES = 1 << 25
"""How much is made dense, or sent to the device, at a time when the data cannot all be there."""

COPY_BYTES = 1 << 28
"""An array that is not in row order is copied if it is smaller than this, or else streamed."""


class Feed:
    """A table on the device for each field, in the field's own dtype.

    Fields that `beside` has on the device already are not sent again.
    """

    def __init__(self, backend: Backend, fields: Arrays, beside: "Feed | None" = None) -> None:
        self.backend, self.fields = backend, fields
        self.streams: bool = beside is not None and beside.streams
        total = 0
        for x in fields.values():
            if isinstance(x, np.ndarray):
                total += x.nbytes
                self.streams |= x.nbytes > COPY_BYTES and not x.flags.c_contiguous
            elif is_sparse(x):
                total += math.prod(x.shape) * x.dtype.itemsize
                self.streams |= total > STREAM_BYTES
        limit = backend.table_bytes or math.inf
        self.streams |= beside is None and total > limit
        self.capacity = int(min(STREAM_BYTES, limit / 4) * len(fields["y"]) / total)
        """The rows to stream at a time."""
        self.tables: Arrays = {}
        for name, x in fields.items():
            if not self.streams and beside is not None and beside.fields.get(name) is x:
                self.tables[name] = beside.tables[name]
            else:
                self.tables[name] = upload(backend, x, slice(1) if self.streams else slice(None))

    def stream(self, order: np.ndarray) -> np.ndarray:
        """Put only these rows in the tables, and return the order in which they are there."""
        real, places = order >= 0, np.arange(len(order), dtype=order.dtype)
        rows = np.where(real, order, ~order)
        self.tables = {name: upload(self.backend, x, rows) for name, x in self.fields.items()}
        return np.where(real, places, ~places)


def upload(backend: Backend, x: Array, rows: np.ndarray | slice = slice(None)) -> Array:
    """Those rows of a field, dense and on the device."""
    return backend.asarray(take_rows(backend, x, rows))


def gather(xp: Namespace, tables: Arrays, rows: Array, has_fillers: bool) -> Arrays:
    """Those rows of each table. With fillers, a further field, `"real"`, is False for them."""
    batch = {}
    if has_fillers:
        batch["real"] = rows >= 0
        rows = xp.where(batch["real"], rows, ~rows)
    return batch | {name: take_in_range(xp, table, rows, 0) for name, table in tables.items()}
