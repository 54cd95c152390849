"""Chooses how a matrix product (GEMM) is cut into register tiles and cache blocks."""

import math
from dataclasses import dataclass

from nnx.compiler.loops import Access, Kernel
from nnx_numpy.arrays import CACHE_LINE
from nnx_numpy.maps import CYCLES
from nnx_numpy.sharing import Work
from nnx_numpy.spans import Cuts, share_shape
from nnx_numpy.target import Target
from nnx_numpy.vectors import ITEM_BYTES, Lanes

L1_BYTES = 32 << 10
BLOCK_BYTES = 512 << 10
"""How much of the right operand is reused at a time, with 64-byte vectors: half of an L2 cache."""

FMA_LATENCY = 5
"""In cycles: four on most processors, and one to spare."""


@dataclass(frozen=True)
class Tiling:
    """A tile adds up scalars of `left` times vectors of `right`, which run along the last axis."""

    kernel: Kernel
    left: Access
    right: Access
    dtype: str
    lanes: int
    rows: dict[int, int]
    """The tile's extent on each axis that moves only `left`."""
    width: int
    """The columns of a tile."""
    block: int
    """The columns that every row goes through before the next ones are read."""
    packs_right: bool
    """Whether each block of `right` is first copied to scratch, in the order that tiles read."""
    packs_left: bool
    """Likewise for the strip of a transposed `left` that a row of tiles reads."""
    work: Work
    cuts: Cuts

    @property
    def column(self) -> int:
        return len(self.kernel.shape) - 1

    @property
    def terms(self) -> int:
        return math.prod(self.kernel.reduced)

    @property
    def streams_left(self) -> bool:
        """Whether `left` is large and transposed, so that each term is on a far cache line."""
        axis = max(self.rows)
        size = self.kernel.shape[axis] * self.terms * ITEM_BYTES[self.dtype]
        return self.left.strides[axis] == 1 and size >= BLOCK_BYTES // 2 and not self.packs_left

    @property
    def strip_start(self) -> int:
        """In scratch, the strip of `left` comes after the block of `right`."""
        return self.terms * self.block if self.packs_right else 0

    @property
    def scratch_bytes(self) -> int:
        # The last term's vector reaches past its rows, by less than another term.
        strip = (self.terms + 1) * math.prod(self.rows.values()) if self.packs_left else 0
        return (self.strip_start + strip) * ITEM_BYTES[self.dtype]


def plan_tiles(kernel: Kernel, target: Target, cuts: Cuts) -> Tiling | None:
    """The tiling of a product, or None if no value would be used twice, as with a vector."""
    if kernel.product is None or not kernel.shape:
        return None
    shape, column, terms = kernel.shape, len(kernel.shape) - 1, math.prod(kernel.reduced)
    left, right = sorted(kernel.factors(), key=lambda access: access.strides[column] != 0)
    row_axes = [axis for axis in range(column) if not right.strides[axis]]
    row_count = math.prod(shape[axis] for axis in row_axes)
    strided = right.strides[column] != 1
    if left.strides[column] or not right.strides[column] or row_count < (3 if strided else 2):
        return None

    dtype = kernel.values[kernel.product].dtype
    itemsize = ITEM_BYTES[dtype]
    lanes = min(target.vector_bytes // itemsize, Lanes.holding(shape[column]).width)
    share = share_shape(shape, cuts)
    vectors, lengths = math.ceil(share[column] / lanes), {axis: share[axis] for axis in row_axes}
    rows_contiguous = left.strides[row_axes[-1]] == 1
    per_term, rows, tile_vectors = _best_tile(lengths, vectors, target, rows_contiguous)
    width, panels = tile_vectors * lanes, math.ceil(vectors / tile_vectors)

    # Packing pays once enough tiles read it, and sooner if it also aligns the vectors. A narrow
    # tile does little work for each cache line, so it waits the most for scattered ones.
    narrow = width * itemsize < 2 * CACHE_LINE
    readers = math.prod(lengths.values())
    step = abs(right.strides[-1]) * itemsize
    scattered = step > width * itemsize and terms * step > L1_BYTES
    misaligned = step % (lanes * itemsize) != 0 and vectors > 1
    packs_right = (
        strided
        or (scattered and readers >= (48 if narrow else 160))
        or (misaligned and readers >= 64)
    )
    one_strip = rows_contiguous and rows[row_axes[-1]] == math.prod(rows.values())
    left_scattered = terms * abs(left.strides[-1]) * itemsize > L1_BYTES
    packs_left = narrow and one_strip and left_scattered and panels >= 3

    # Each block copies `left` again, which costs more than reading the block from a farther cache.
    block_bytes = BLOCK_BYTES * target.vector_bytes // 64 * (4 if packs_left else 1)
    most_panels = max(1, block_bytes // (terms * width * itemsize))
    block_count = math.ceil(panels / most_panels)
    block = math.ceil(panels / block_count) * width

    batches = math.prod(shape) // (row_count * shape[column])
    cycles = batches * (per_term * terms + row_count * vectors * epilogue_cycles(kernel))
    work = Work(cycles, dict.fromkeys(range(column), 1) | {column: 2 * lanes})
    return Tiling(
        kernel, left, right, dtype, lanes, rows, width, block, packs_right, packs_left, work, cuts
    )


def epilogue_cycles(kernel: Kernel) -> float:
    """A rough time for all that happens to one vector of a product once it is summed."""
    everywhere = frozenset(range(len(kernel.shape)))
    values = zip(kernel.values, kernel.axes, strict=True)
    work = sum(CYCLES.get(value.op, 0.5) for value, axes in values if axes == everywhere)
    return work + len(kernel.stores)


def _best_tile(
    lengths: dict[int, int], vectors: int, target: Target, rows_contiguous: bool
) -> tuple[float, dict[int, int], int]:
    """The cycles for one term of a whole matrix, and the rows and vectors of the tile."""
    # Besides its sums, a tile holds its vectors, a scalar, and the constants of a short epilogue.
    spare = 3 if target.registers > 16 else 1
    widest = min(vectors, target.registers // 4, 4 if math.prod(lengths.values()) > 3 else 8)
    options = []
    for tile_vectors in range(1, widest + 1):
        for height in range(
            1, min((target.registers - tile_vectors - spare) // tile_vectors, 16) + 1
        ):
            rows = _spread_rows(lengths, height)
            if math.prod(rows.values()) < height:
                continue
            cut = max((axis for axis in rows if rows[axis] < lengths[axis]), default=min(rows))
            inner = height // rows[cut]
            repeats = math.prod(lengths.values()) // (inner * lengths[cut])
            tiles = [
                m * n * _term_cycles(inner * h, v, target, rows_contiguous)
                for m, h in _tile_counts(lengths[cut], rows[cut])
                for n, v in _tile_counts(vectors, tile_vectors)
            ]
            cycles = repeats * sum(tiles)
            # Each further shape of tile is more code to compile.
            options.append((cycles * (1 + 0.03 * len(tiles)), cycles, rows, tile_vectors))
    _, cycles, rows, tile_vectors = min(options, key=lambda option: option[0])
    return cycles, rows, tile_vectors


def _spread_rows(lengths: dict[int, int], height: int) -> dict[int, int]:
    """A tile's extent on each row axis, for up to `height` rows. Inner axes fill first."""
    rows = {}
    for axis, length in reversed(lengths.items()):
        rows[axis] = max(1, min(height, length))
        height //= length
    return rows


def _tile_counts(length: int, size: int) -> list[tuple[int, int]]:
    """`(count, size)` for the whole tiles in `length`, and for a shorter one at the end."""
    whole, rest = divmod(length, size)
    return [(count, n) for count, n in ((whole, size), (1, rest)) if count > 0 and n > 0]


def _term_cycles(height: int, vectors: int, target: Target, rows_contiguous: bool) -> float:
    """Two multiply-adds and two loads can start in a cycle. The rest is waiting for cache lines."""
    # Without AVX-512 each scalar's load is an instruction of its own, and fewer get through.
    loads = (height + vectors) / (2 if target.has_avx512 else 1.6)
    busy = max(height * vectors / 2, loads, FMA_LATENCY)
    lines = math.ceil(vectors * target.vector_bytes / CACHE_LINE)
    waits = 0.03 * height + 0.25 * lines if rows_contiguous else 0.1 * height + 0.12 * lines
    return busy + waits + 0.2
