"""Rewrites large sums as a few partial sums, so that each core can add up what it already holds.

A weight's gradient sums over the rows of the batch, which are spread between the cores. Partial
sums are much less to move than those rows. The rewrite looks only at shapes, so the order of the
additions does not depend on the number of threads.
"""

from nnx.compiler.blocking import Blocking
from nnx.compiler.graph import Graph, Node
from nnx.compiler.rewrite import rewrite
from nnx_numpy.arrays import floor_power_of_two

BLOCKING = Blocking(
    longest_reduction=4096,
    reduction_block=1024,
    column_block=512,
    longest_product=2048,  # which also keeps a panel of one operand within a cache
    product_block=768,
    longest_scatter=32768,  # float64 costs a third more, which ordinary batches are spared
)

SMALLEST_PRODUCT = 1 << 16
"""In multiply-adds."""

SMALLEST_SUM = 1 << 14
LARGE_MATRIX = 1 << 16
"""In elements. Such a right operand is best left where its update wrote it, cut by rows."""

MOST_BLOCKS = 8
FEWEST_TERMS = 32


def with_partial_sums(graph: Graph) -> Graph:
    return rewrite(graph, _split, scan_bodies=False)


def _split(x: Node) -> Node:
    if x.op == "matmul":
        return _product(x)
    return _sum(x) if x.op == "sum" else x


def _product(x: Node) -> Node:
    a, b = x.inputs
    over_rows = b.op != "permute" and (a.op == "permute" or b.size >= max(LARGE_MATRIX, a.size))
    if len(x.shape) > 2 or not over_rows or x.size * a.shape[1] < SMALLEST_PRODUCT:
        return x
    count = _block_count(a.shape[1], most=(a.size + b.size) // (4 * x.size))
    return BLOCKING.split_product(x, a.shape[1] // count) if count > 1 else x


def _sum(x: Node) -> Node:
    (source,), axes = x.inputs, x.attr
    terms = source.size // x.size
    if axes != tuple(range(len(axes))) or source.size < SMALLEST_SUM or terms < 4 * FEWEST_TERMS:
        return x
    count = _block_count(terms, MOST_BLOCKS)
    return BLOCKING.split_reduction(x, terms // count) if count > 1 else x


def _block_count(terms: int, most: int) -> int:
    """A power of two, which most numbers of threads divide."""
    return floor_power_of_two(max(1, min(most, terms // FEWEST_TERMS, MOST_BLOCKS)))
