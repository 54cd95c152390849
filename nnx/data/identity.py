"""Tells whether two ranks, or two calls of `fit`, were given the same data."""

import functools
import math
import os
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from nnx.arrays import Array, Arrays
from nnx.backend import Backend
from nnx.data.convert import as_array, is_sparse, on_host, take_rows, to_host
from nnx.data.reader import Data
from nnx.errors import InputError
from nnx.runtime.ranks import Ranks

BLOCK_VALUES = 1 << 20


def _checksum(array: np.ndarray, start: int) -> int:
    if array.dtype.kind in "OT":  # whose bytes are only addresses
        return zlib.crc32(repr(array.tolist()).encode(), start)
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, start)


@functools.lru_cache(maxsize=16)
def _spaced_rows(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, 64).astype(np.int64)


def fingerprint(backend: Backend, data: Data) -> int:
    """A checksum of all the targets and weights, and of 64 rows of the inputs."""
    x = as_array("x", data.x, backend)
    total = _rows_checksum(backend, x, _spaced_rows(x.shape[0]), x.shape[0])
    for name, part in (("y", data.y), ("sample_weight", data.weights)):
        total = _checksum(on_host(name, to_host(backend, part)), total)
    return total


def sample_checksum(backend: Backend, fields: Arrays) -> int:
    """Of the number of rows in checked fields, and of 64 of those rows. It takes microseconds."""
    total = len(fields["y"])
    rows = _spaced_rows(total)
    for x in fields.values():
        total = _rows_checksum(backend, x, rows, total)
    return total


def _rows_checksum(backend: Backend, x: Array, rows: np.ndarray, total: int) -> int:
    for some in np.split(rows, 8) if is_sparse(x) else [rows]:  # sparse rows may be very wide
        total = _checksum(to_host(backend, take_rows(backend, x, some)), total)
    return total


def content_hash(backend: Backend, fields: Arrays, rows: np.ndarray) -> int:
    """Of those rows of checked fields in float32. Their order makes no difference."""
    widest = max(math.prod(x.shape[1:]) for x in fields.values())
    size, total = max(BLOCK_VALUES // widest, 1), 0
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        hashes = np.ones(len(chosen), np.uint64)
        for x in fields.values():
            with np.errstate(over="ignore"):
                values = to_host(backend, take_rows(backend, x, chosen)).astype(
                    np.float32, order="C"
                )
            bits = values.reshape(len(chosen), -1).view(np.uint32)
            odd_numbers = np.arange(1, 2 * bits.shape[1], 2, dtype=np.uint64)
            # A product, so that it matters which targets go with which inputs.
            hashes *= 2 * (bits @ odd_numbers) + 1
        total += int(hashes.sum())
    return total % 2**61


def is_sharded(ranks: Ranks, backend: Backend, data: Data, declared: bool | None) -> bool:
    """Whether each rank has brought rows of its own. Only the surest test reads all of `x`."""
    if ranks.size == 1 or declared:
        return ranks.size > 1
    checksums, places = zip(
        *ranks.gather("data", (fingerprint(backend, data), _place_on_disk(data.x))), strict=True
    )
    differ = len(set(checksums)) > 1
    if differ and declared is False:
        raise InputError("fit: sharded=False, but the ranks have different rows; give all the same")
    if differ or declared is False or (places[0] is not None and len(set(places)) == 1):
        return differ
    x, total = as_array("x", data.x, backend), 0
    rows = max(BLOCK_VALUES // int(np.prod(x.shape[1:])), 1)
    for start in range(0, x.shape[0], rows):
        block = take_rows(backend, x, slice(start, min(start + rows, x.shape[0])))
        total = _checksum(to_host(backend, block), total)
    return len(set(ranks.gather("all the data", total))) > 1


def _place_on_disk(x: Any) -> Hashable:
    """For a memory map, which bytes of which file it shows."""
    if not isinstance(x, np.memmap) or x.mode == "c" or not os.path.exists(x.filename or ""):
        return None
    whole = x.base if isinstance(x.base, np.memmap) else x
    offset = whole.offset + x.ctypes.data - whole.ctypes.data
    return str(x.filename), os.stat(str(x.filename)).st_mtime_ns, offset, x.strides
