"""A matrix product (GEMM) as tiles of accumulators in registers.

The elementwise operations that follow it are fused on, as each tile's epilogue.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnx_numpy import packing
from nnx_numpy.arrays import CACHE_LINE
from nnx_numpy.ir import Carried, Function, Int, Reg
from nnx_numpy.points import Body, Point
from nnx_numpy.spans import Span, share_of
from nnx_numpy.tiling import Tiling, epilogue_cycles
from nnx_numpy.vectors import ITEM_BYTES, Lanes, load, store

UNROLLED_FMAS = 96
UNROLLED_EPILOGUE_CYCLES = 4
"""A longer epilogue runs as a loop over the tile, rather than once for each register."""

PREFETCHED_SIZE = 1 << 18
"""With so many results, the epilogue's operands are fetched while the tile is summed."""


class Tile(NamedTuple):
    corner: Point
    rows: dict[int, int]
    columns: int = 0
    panel: Reg | None = None
    """The packed copy to read in place of the right operand, if there is one."""
    strip: Reg | None = None
    """Likewise for the left operand."""


def write_product(
    tiling: Tiling, fn: Function, args: Sequence[Reg], scratch: Reg, part: Int
) -> None:
    writer = _Writer(tiling, fn, Body(fn, tiling.kernel, args), scratch, part)
    matrices = [axis for axis in range(tiling.column) if axis not in tiling.rows]
    writer.step_through(matrices, Tile(Point.origin(tiling.kernel), {}), writer.matrix)


@dataclass(frozen=True)
class _Writer:
    tiling: Tiling
    fn: Function
    body: Body
    scratch: Reg
    part: Int

    def step_through(self, axes: Sequence[int], tile: Tile, then: Callable[[Tile], None]) -> None:
        """Step a tile through this thread's share of `axes`."""
        if not axes:
            return then(tile)
        axis, size = axes[0], self.tiling.rows.get(axes[0], 1)

        def step(start: Int, count: int) -> None:
            rows = tile.rows | {axis: count} if count > 1 else tile.rows
            self.step_through(axes[1:], Tile(tile.corner.at(axis, start), rows), then)

        self._span(axis).steps(self.fn, size, step)

    def matrix(self, origin: Tile) -> None:
        """For each block of columns, for each row of tiles, for each tile."""
        tiling, scratch = self.tiling, self.scratch

        def block(columns: Span) -> None:
            def row_of_tiles(tile: Tile) -> None:
                strip, height = None, math.prod(tile.rows.values())
                if tiling.packs_left:
                    strip = packing.pack_left(self.body, tiling, scratch, tile.corner, height)

                def step(start: Int, count: int) -> None:
                    corner, panel = tile.corner.at(tiling.column, start), None
                    if tiling.packs_right:
                        panel = packing.panel_at(tiling, scratch, columns, start)
                    self._tile(Tile(corner, tile.rows, count, panel, strip))

                columns.steps(self.fn, tiling.width, step)

            if tiling.packs_right:
                packing.pack_right(self.body, tiling, scratch, origin.corner, columns)
            self.step_through(sorted(tiling.rows), origin, row_of_tiles)

        self._span(tiling.column).blocks(self.fn, tiling.block, block)

    def _span(self, axis: int) -> Span:
        return share_of(self.fn, self.part, self.tiling.cuts, axis, self.tiling.kernel.shape[axis])

    def _vectors(self, columns: int, row: Point) -> list[Point]:
        column, lanes = self.tiling.column, self.tiling.lanes
        return [
            row.moved(column, shift).along(column, Lanes(lanes, min(lanes, columns - shift)))
            for shift in range(0, columns, lanes)
        ]

    def _tile(self, tile: Tile) -> None:
        """The micro-kernel: sum all terms of one tile, and then run its epilogue."""
        tiling, fn, body = self.tiling, self.fn, self.body
        dtype, lanes = tiling.dtype, tiling.lanes

        def vector(i: int, point: Point) -> Reg:
            if tile.panel is None:
                return load(body.address(tiling.right, point), dtype, point.lanes)
            place = packing.packed_at(tiling, tile.panel, tiling.width, point)
            return load(fn.at(place, dtype, i * lanes), dtype, Lanes(lanes, lanes))

        def scalar(i: int, row: Point) -> Reg:
            if tile.strip is None:
                return load(body.address(tiling.left, row), dtype)
            place = packing.packed_at(tiling, tile.strip, len(rows), row)
            return load(fn.at(place, dtype, i), dtype)

        def add_term(corner: Point, *sums: Reg) -> Carried:
            if tiling.streams_left:
                body.prefetch_at(
                    tiling.left, corner.moved(max(tiling.rows), CACHE_LINE // ITEM_BYTES[dtype])
                )
            vectors = [vector(*pair) for pair in enumerate(self._vectors(tile.columns, corner))]
            scalars = (scalar(*pair) for pair in enumerate(_rows(tile, corner)))
            terms = (a * b for a in scalars for b in vectors)
            return [term + total for term, total in zip(terms, sums, strict=True)]

        rows = [self._vectors(tile.columns, row) for row in _rows(tile, tile.corner)]
        per_row, count = len(rows[0]), len(rows) * len(rows[0])
        if math.prod(tiling.kernel.shape) >= PREFETCHED_SIZE:
            for point in itertools.chain(*rows):
                body.prefetch(point)
        zeros = [fn.constant(0, dtype).splat(lanes)] * count
        sums = body.over_terms(tile.corner, add_term, zeros, UNROLLED_FMAS // count)

        if count <= 4 or epilogue_cycles(tiling.kernel) <= UNROLLED_EPILOGUE_CYCLES:
            for i, points in enumerate(rows):
                _finish(body, points, sums[i * per_row : (i + 1) * per_row])
            return
        spilled = fn.stack(count * lanes * ITEM_BYTES[dtype])
        for i, total in enumerate(sums):
            store(fn.at(spilled, dtype, i * lanes), total)
        corner = tile.corner
        starts = [corner.counters[axis] + corner.shifts[axis] for axis in range(tiling.column + 1)]
        extents = [tile.rows.get(axis, 1) for axis in self._multi_row_axes]
        fn.call(self._epilogue(tile.columns), spilled, *body.args, *starts, *extents)

    @property
    def _multi_row_axes(self) -> list[int]:
        return sorted(axis for axis, extent in self.tiling.rows.items() if extent > 1)

    def _epilogue(self, columns: int) -> str:
        """A function that finishes a tile, a row at a time, from its sums in memory.

        As a separate function, its constants cannot push the accumulators out of their registers.
        """
        tiling, module, row_axes = self.tiling, self.fn.module, self._multi_row_axes
        name, dtype, lanes = f"{self.fn.name}_finish{columns}", tiling.dtype, tiling.lanes
        if name in module.parts:
            return f"@{name}"
        count, rank = len(self.body.args), tiling.column + 1
        params = ["pointer"] * (1 + count) + ["int64"] * (rank + len(row_axes))
        with module.function(name, *params) as fn:
            spilled, *rest = fn.params
            body = Body(fn, tiling.kernel, rest[:count])
            starts, extents = rest[count : count + rank], rest[count + rank :]

            def rows(depth: int, point: Point, row: Int) -> None:
                def next_axis(i: Int) -> None:
                    rows(depth + 1, point.moved(row_axes[depth], i), row * extents[depth] + i)

                if depth < len(row_axes):
                    fn.loop(0, extents[depth], 1, next_axis)
                    return
                points = self._vectors(columns, point)
                first = fn.at(spilled, dtype, row * (len(points) * lanes))
                places = (fn.at(first, dtype, i * lanes) for i in range(len(points)))
                _finish(body, points, [load(p, dtype, Lanes(lanes, lanes)) for p in places])

            corner = Point.origin(tiling.kernel)
            for axis in range(rank):
                corner = corner.at(axis, starts[axis])
            body.hoist(corner, frozenset())
            rows(0, corner, 0)
        return f"@{name}"


def _rows(tile: Tile, corner: Point) -> list[Point]:
    """The first point of each of a tile's rows."""
    rows = [corner]
    for axis, extent in tile.rows.items():
        rows = [row.moved(axis, i) for row in rows for i in range(extent)]
    return rows


def _finish(body: Body, points: Sequence[Point], sums: Carried) -> None:
    assert body.kernel.product is not None
    for point, total in zip(points, sums, strict=True):
        body.define(body.kernel.product, point, total)
    body.finish(*points)
