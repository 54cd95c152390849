"""The pass that splits long reductions and matrix products into blocks.

Adding n terms in one run loses up to n roundings, and gives threads nothing to share. The best
sizes depend on the device, so each backend asks for this pass with its own.
"""

import math
from dataclasses import dataclass

from nnx.compiler import build
from nnx.compiler.graph import Graph, Node, node
from nnx.compiler.indexing import cuts_along
from nnx.compiler.rewrite import rewrite

SMALLEST_EVEN_BLOCK = 128
"""Down to this size, a block that divides the terms evenly is better than a leftover."""


@dataclass(frozen=True)
class Blocking:
    """A backend's block sizes, all counted in terms."""

    longest_reduction: int
    """A reduction with more terms is split."""
    reduction_block: int
    """The largest block of a split reduction."""
    column_block: int
    """The same when the leading axes are reduced and others kept, as in a bias's gradient."""
    longest_product: int
    """A matrix product with more terms is split."""
    product_block: int
    """About the block of a split product. One with a large result takes longer blocks."""
    longest_scatter: int | None = None
    """A float32 scatter-add of more rows sums in float64, since all may go to one index.

    None leaves it to the backend's kernel.
    """

    def apply(self, graph: Graph) -> Graph:
        """`graph` with every long reduction and product split, in loops too."""
        return rewrite(graph, self._split_if_long)

    def _split_if_long(self, x: Node) -> Node:
        if x.kind == "reduce":
            terms = x.inputs[0].size // x.size
            if terms > self.longest_reduction:
                down_columns = len(x.shape) > 0 and x.attr == tuple(range(len(x.attr)))
                largest = self.column_block if down_columns else self.reduction_block
                return self.split_reduction(x, _even_block(terms, largest))
        if x.op == "matmul":
            terms = x.inputs[0].shape[-1]
            if terms > self.longest_product:
                # This keeps the partial results smaller than the operands.
                block = max(self.product_block, 2 * min(x.shape[-2:]))
                return self.split_product(x, min(block, terms // 2))
        if x.op == "scatter_add" and x.dtype == "float32" and self.longest_scatter is not None:
            indices, values = x.inputs
            if indices.size > self.longest_scatter:
                wide = node(x.op, (indices, build.astype(values, "float64")), x.shape, "float64")
                return build.astype(wide, x.dtype)
        return x

    def split_reduction(self, x: Node, block: int) -> Node:
        """Reduce `block` terms at a time, and then those results with any terms left over."""
        (source,) = x.inputs
        terms = source.size // x.size
        kept = [axis for axis in range(len(source.shape)) if axis not in x.attr]
        rows = build.reshape(build.permute(source, [*x.attr, *kept]), (terms, *x.shape))
        count = terms // block
        in_blocks = _along(rows, 0, range(count * block))
        leftover = _along(rows, 0, range(count * block, terms))
        partial = build.reduce(x.op, build.reshape(in_blocks, (count, block, *x.shape)), [1])
        pieces = build.concat([self._split_if_long(partial), leftover], 0)
        return self._split_if_long(build.reduce(x.op, pieces, [0]))

    def split_product(self, x: Node, wanted: int) -> Node:
        """A matrix product as the sum of products that each take about `wanted` terms."""
        a, b = x.inputs
        *batch, rows, terms = a.shape
        block = _product_block(a, b, wanted)
        if block == terms:
            return x
        count, columns, n = terms // block, b.shape[-1], len(batch)
        in_blocks, leftover = range(count * block), range(count * block, terms)

        left = build.reshape(_along(a, -1, in_blocks), (*batch, rows, count, block))
        left = build.permute(left, [*range(n), n + 1, n, n + 2])
        right = build.reshape(_along(b, -2, in_blocks), (*batch, count, block, columns))
        total = build.reduce("sum", build.matmul(left, right), [n])
        rest = build.matmul(_along(a, -1, leftover), _along(b, -2, leftover))
        return build.elementwise("add", self._split_if_long(total), self._split_if_long(rest))


def _along(x: Node, axis: int, kept: range) -> Node:
    """`x`, sliced on one axis."""
    ranges = [range(length) for length in x.shape]
    ranges[axis] = kept
    return build.select(x, ranges)


def _even_block(terms: int, largest: int) -> int:
    for block in range(largest, SMALLEST_EVEN_BLOCK - 1, -1):
        if terms % block == 0:
            return block
    return largest


def _product_block(a: Node, b: Node, wanted: int) -> int:
    """A number of terms near `wanted`, such that blocks of windows are still views."""
    terms = a.shape[-1]
    cuts = cuts_along(a, -1) | cuts_along(b, -2)

    def keeps_views(block: int) -> bool:
        return all(block % cut == 0 or cut % block == 0 for cut in cuts)

    def penalty(block: int) -> float:
        cost = abs(math.log2(block / wanted))
        if terms % block:  # the leftover is one more kernel
            cost += 1
        if terms // block in (1, 3, 5):  # two threads would get unequal shares
            cost += 1
        return cost

    candidates = range(wanted // 8 + 2, min(6 * wanted, terms))
    return min(filter(keeps_views, candidates), key=penalty, default=terms)
