"""How a kernel's points, and the terms of its reductions, are dealt out to threads.

A tile is what the threads of a block do together. A kernel on its own has a block for each tile.
In a chain, each block does all the tiles of its rows in turn.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from nnx.compiler import ops
from nnx.compiler.loops import Access, Kernel
from nnx_cupy import limits
from nnx_cupy.limits import THREADS

WARP = 32
SECTOR_BYTES = 32
UNROLLED_TERMS = 4
"""How many of a reduction's loads are under way at once."""

DIRECT_BYTES = 128
"""What a thread loads at once of an operand that skips shared memory: 32 registers."""

TILE_SIDES = tuple(1 << power for power in range(11))
THREAD_TILES = (
    (4, 4),
    (8, 2),
    (2, 4),
    (4, 2),
    (8, 1),
    (2, 2),
    (1, 4),
    (4, 1),
    (1, 2),
    (2, 1),
    (1, 1),
)
"""The rows and columns of sums that a thread may hold, with the fewest loads for a sum first."""


class Lanes(NamedTuple):
    """Each point has `lanes` threads, which lie `step` apart in their block."""

    lanes: int
    step: int
    tiles: int
    cycles: float


class TileShape(NamedTuple):
    """The sizes that `multiply_tile` in prelude.cuh takes, in its order."""

    rows: int
    columns: int
    depth: int
    """The terms that are in shared memory at once."""
    thread_rows: int
    thread_columns: int
    direct: int
    """The terms of the right operand that a thread loads at once for itself, or 0."""

    @property
    def lanes(self) -> int:
        """The threads that share out the terms of each sum."""
        return THREADS * self.thread_rows * self.thread_columns // (self.rows * self.columns)

    @property
    def panel_width(self) -> int:
        """The elements of shared memory for each term, with the padding that `Panel` adds."""
        return (self.rows | 1) + (0 if self.direct else self.columns | 1)

    @property
    def shared_elements(self) -> int:
        """Enough for the panels, and afterwards for every lane's sums."""
        return max(self.panel_width * self.depth, self.lanes * self.rows * self.columns + WARP)


class ProductTile(NamedTuple):
    """A block of a product's result, whose sums stay in registers."""

    shape: TileShape
    shared_bytes: int
    tiles: int
    cycles: float


Tiling: TypeAlias = Lanes | ProductTile


class ProductAxes(NamedTuple):
    """A product's axes by role, apart from those that number the blocks."""

    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    left: Access
    right: Access

    @property
    def left_by_terms(self) -> bool:
        return _by_terms(self.left, self.rows)

    @property
    def right_by_terms(self) -> bool:
        return _by_terms(self.right, self.columns)


def _by_terms(operand: Access, own_axes: tuple[int, ...]) -> bool:
    """Whether an operand's terms lie closer together in memory than its rows or columns."""
    return not own_axes or abs(operand.strides[-1]) < abs(operand.strides[own_axes[-1]])


def product_axes(kernel: Kernel) -> ProductAxes:
    """The columns get the last axis if they can, so that neighbouring threads store together."""
    left, right = kernel.factors()
    axes = range(kernel.block_axes, len(kernel.shape))
    if axes and not right.strides[axes[-1]]:
        left, right = right, left
    rows = tuple(axis for axis in axes if not right.strides[axis])
    columns = tuple(axis for axis in axes if right.strides[axis] and not left.strides[axis])
    batch = tuple(axis for axis in axes if axis not in rows + columns)
    return ProductAxes(batch, rows, columns, left, right)


def length_of(kernel: Kernel, axes: tuple[int, ...]) -> int:
    return math.prod(kernel.loops[axis] for axis in axes)


@functools.lru_cache(4096)
def tile(kernel: Kernel) -> Tiling:
    """The tiling that should be quickest."""
    return min(tilings(kernel), key=lambda tiling: tiling.cycles)


def tilings(kernel: Kernel) -> Iterator[Tiling]:
    yield _lanes(kernel)
    if kernel.product is not None and ops.is_float(kernel.values[kernel.product].dtype):
        yield from _product_tiles(kernel)


def _cycles(kernel: Kernel, tiles: int, *costs: float) -> float:
    """`costs` are one tile's round trips, bytes and operations."""
    if kernel.block_axes:
        return limits.cycles(kernel.blocks, *(tiles * cost for cost in costs))
    return limits.cycles(tiles, *costs)


def _lanes(kernel: Kernel) -> Lanes:
    """Neighbouring threads go the way that memory does: along a row, or across the columns."""
    points, terms = math.prod(kernel.shape[kernel.block_axes :]), math.prod(kernel.reduced)
    term_bytes, along_rows = 0, False
    if terms > 1:
        along, across = (_traffic(kernel, len(axes) - 1) for axes in (kernel.loops, kernel.shape))
        along_rows = points == 1 or along < across
        term_bytes = along if along_rows else across
    lanes = WARP if along_rows and terms >= WARP else 1  # the cache serves shorter rows
    # Across columns, a block keeps enough points side by side to use a whole sector.
    most = THREADS if along_rows else THREADS // min(8, _power_of_two(points))
    wanted_threads = THREADS if kernel.block_axes else limits.BUSY_THREADS
    while lanes < most and points * lanes < wanted_threads and terms > 4 * lanes:
        lanes *= 2
    side_by_side = THREADS // lanes
    tiles = math.ceil(points / side_by_side)

    reductions = sum(value.op in ops.REDUCTIONS for value in kernel.values)
    round_trips = 1 + reductions * math.ceil(terms / (lanes * UNROLLED_TERMS))
    per_term = sum(_varies_by_term(kernel, i) for i in range(len(kernel.values))) + reductions
    point_bytes, point_operations = _point_costs(kernel)
    nbytes = points / tiles * (terms * term_bytes + point_bytes)
    operations = points / tiles * (terms * per_term + point_operations)
    cycles = _cycles(kernel, tiles, round_trips, nbytes, operations)
    return Lanes(lanes, 1 if along_rows else side_by_side, tiles, cycles)


def _product_tiles(kernel: Kernel) -> Iterator[ProductTile]:
    assert kernel.product is not None
    axes, terms = product_axes(kernel), math.prod(kernel.reduced)
    batch, rows, columns = (length_of(kernel, group) for group in axes[:3])
    point_bytes, point_operations = _point_costs(kernel)
    itemsize = 8 if kernel.values[kernel.product].dtype == "float64" else 4
    heights, widths = ([side for side in TILE_SIDES if side < 2 * n] for n in (rows, columns))
    for height, width in itertools.product(heights, widths):
        down, across = math.ceil(rows / height), math.ceil(columns / width)
        tiles, points = batch * down * across, rows / down * columns / across
        nbytes = (rows / down + columns / across) * terms * itemsize + points * point_bytes
        for shape in _tile_shapes(height, width, terms, itemsize, axes.right_by_terms):
            round_trips, operations = _tile_costs(shape, terms)
            operations += points * point_operations
            cycles = _cycles(kernel, tiles, round_trips, nbytes, operations)
            yield ProductTile(shape, shape.shared_elements * itemsize, tiles, cycles)


@functools.lru_cache(4096)
def _tile_shapes(
    height: int, width: int, terms: int, itemsize: int, right_by_terms: bool
) -> list[TileShape]:
    """The best way to make a tile with the right operand in shared memory, and the best without."""
    room = limits.TILE_BYTES // itemsize
    staged, direct = [], []
    for thread_rows, thread_columns in THREAD_TILES:
        shape = TileShape(height, width, 0, thread_rows, thread_columns, direct=0)
        lanes = shape.lanes
        fits = thread_rows <= height and thread_columns <= width and shape.shared_elements <= room
        if not fits or not 1 <= lanes <= min(WARP, _power_of_two(terms)):
            continue
        if room // shape.panel_width >= lanes:
            staged.append(_deepened(shape, terms, room))
        side_by_side = lanes if right_by_terms else width // thread_columns
        if thread_rows == height and side_by_side * itemsize >= SECTOR_BYTES:
            at_once = min(DIRECT_BYTES // (thread_columns * itemsize), math.ceil(terms / lanes))
            shape = shape._replace(direct=at_once)
            if room // shape.panel_width >= lanes * at_once:
                direct.append(_deepened(shape, terms, room))
    return staged[:1] + direct[:1]


def _deepened(shape: TileShape, terms: int, room: int) -> TileShape:
    """`shape` with the depth that takes the fewest panels, and then the least padding."""
    unit = shape.lanes * max(shape.direct, 1)
    deepest = room // shape.panel_width // unit * unit
    if terms <= deepest:
        return shape._replace(depth=math.ceil(terms / unit) * unit)
    # A power of two keeps the loads of each panel aligned.
    return shape._replace(depth=unit << ((deepest // unit).bit_length() - 1))


def _tile_costs(shape: TileShape, terms: int) -> tuple[int, float]:
    """A tile's round trips and operations, but for its epilogue's arithmetic."""
    panels, points = math.ceil(terms / shape.depth), shape.rows * shape.columns
    round_trips = panels + 1 + math.ceil(points / THREADS)
    if shape.direct:
        round_trips += panels * shape.depth // (shape.lanes * shape.direct)
    # Loads and stores set the pace. One takes as long as two operations.
    fetched = THREADS // shape.lanes * (shape.thread_rows + shape.thread_columns)
    accesses = panels * shape.depth * (fetched + 2 * shape.panel_width) + 2 * shape.lanes * points
    return round_trips, 2 * accesses


def _varies_by_term(kernel: Kernel, value: int) -> bool:
    return max(kernel.axes[value], default=-1) >= len(kernel.shape)


def _point_costs(kernel: Kernel) -> tuple[int, int]:
    """The bytes and the operations of a point, apart from the terms of its reductions."""
    own = [value for i, value in enumerate(kernel.values) if not _varies_by_term(kernel, i)]
    accesses = [value.access for value in own if value.access and value.op == "load"]
    accesses += [store.access for store in kernel.stores]
    nbytes = sum(_bytes_per_step(kernel, access, len(kernel.shape) - 1) for access in accesses)
    return nbytes, len(own)


def _traffic(kernel: Kernel, axis: int) -> int:
    """The bytes that one term fetches for each thread, if threads go along `axis`."""
    return sum(
        _bytes_per_step(kernel, value.access, axis)
        for i, value in enumerate(kernel.values)
        if value.access and value.op == "load" and _varies_by_term(kernel, i)
    )


def _bytes_per_step(kernel: Kernel, access: Access, axis: int) -> int:
    """The further bytes that an access moves when `axis` takes a step."""
    if axis < 0:
        return 0
    if access.indirect and axis in kernel.axes[access.indirect[0]]:
        return SECTOR_BYTES
    stride = abs(access.strides[axis]) * np.dtype(kernel.dtypes[access.arg]).itemsize
    return min(stride, SECTOR_BYTES)


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
