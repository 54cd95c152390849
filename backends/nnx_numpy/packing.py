"""Packing: copies parts of a product's operands to scratch, in the order that tiles read them."""

from nnx.compiler.indexing import row_major
from nnx_numpy.ir import Int, Module, Reg
from nnx_numpy.points import Body, Point
from nnx_numpy.spans import Span
from nnx_numpy.tiling import Tiling
from nnx_numpy.vectors import Lanes, load, store


def packed_at(tiling: Tiling, copy: Reg, size: int, point: Point) -> Reg:
    """Where the term at `point` lies in a copy that has `size` values for each term."""
    kernel = tiling.kernel
    strides = [0] * len(kernel.shape) + [step * size for step in row_major(kernel.reduced)]
    return copy.fn.at(copy, tiling.dtype, *point.offsets(copy.fn, strides))


def pack_left(body: Body, tiling: Tiling, scratch: Reg, corner: Point, height: int) -> Reg:
    """Copy a strip of `height` contiguous rows, and return where it is."""
    strip = body.fn.at(scratch, tiling.dtype, tiling.strip_start)

    def copy_term(point: Point) -> None:
        # The unused lanes are stored too, which needs no mask. The next term covers them.
        values = load(body.address(tiling.left, point), tiling.dtype, Lanes.holding(height))
        store(packed_at(tiling, strip, height, point), values)

    body.over_terms(corner, copy_term)
    return strip


def panel_at(tiling: Tiling, scratch: Reg, block: Span, start: Int) -> Reg:
    return scratch.fn.at(scratch, tiling.dtype, (start - block.start) * tiling.terms)


def pack_right(body: Body, tiling: Tiling, scratch: Reg, point: Point, block: Span) -> None:
    fn, lanes, width, column = body.fn, tiling.lanes, tiling.width, tiling.column
    stride = tiling.right.strides[column]
    if stride != 1 and tiling.right.strides[-1] == 1:
        return _pack_transposed(body, tiling, scratch, point, block)

    def copy_term(point: Point) -> None:
        def copy(start: Int, count: int) -> None:
            place = packed_at(tiling, panel_at(tiling, scratch, block, start), width, point)
            for shift in range(0, count, lanes):
                source = body.address(tiling.right, point.at(column, start, shift))
                values = load(source, tiling.dtype, Lanes(lanes, min(lanes, count - shift)), stride)
                store(fn.at(place, tiling.dtype, shift), values)

        block.steps(fn, width, copy)

    body.over_terms(point, copy_term)


def _pack_transposed(body: Body, tiling: Tiling, scratch: Reg, point: Point, block: Span) -> None:
    fn, lanes, width, column = body.fn, tiling.lanes, tiling.width, tiling.column
    by_squares = Body(fn, body.kernel, body.args, len(body.kernel.loops) - 1, lanes)

    def copy_columns(start: Int) -> None:
        within = (start - block.start) % width
        panel = fn.at(panel_at(tiling, scratch, block, start - within), tiling.dtype, within)

        def copy_square(point: Point) -> None:
            source = body.address(tiling.right, point)
            function = _transpose(fn.module, tiling.dtype, point.lanes)
            place = packed_at(tiling, panel, width, point)
            last = block.stop - 1 - start
            fn.call(function, source, tiling.right.strides[column], last, place, width)

        by_squares.over_terms(point.at(column, start), copy_square)

    fn.loop(block.start, block.stop, lanes, copy_columns)


def _transpose(module: Module, dtype: str, lanes: Lanes) -> str:
    """A function that transposes a square of vectors, reading no row past the `last`."""
    name, n = f"transpose_{dtype}_{lanes.width}_{lanes.used}", lanes.width
    if name not in module.parts:
        with module.function(name, "pointer", "int64", "int64", "pointer", "int64") as fn:
            source, source_stride, last, place, place_stride = fn.params
            starts = (fn.at(source, dtype, fn.minimum(i, last) * source_stride) for i in range(n))
            rows = [load(start, dtype, lanes) for start in starts]
            # Interleaving the top half with the bottom half, log2(n) times, is a transpose.
            low = [i // 2 + i % 2 * n for i in range(n)]
            halves = low, [i + n // 2 for i in low]
            for _ in range(n.bit_length() - 1):
                pairs = zip(rows[: n // 2], rows[n // 2 :], strict=True)
                rows = [a.shuffle(half, b) for a, b in pairs for half in halves]
            for i, row in enumerate(rows[: lanes.used]):
                store(fn.at(place, dtype, i * place_stride), row)
    return f"@{name}"
