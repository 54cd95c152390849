"""Every size at which the GPU backend changes its method. They are reasoned, not measured.

Times are in clock cycles of a large data-centre GPU, at about 1.8 GHz.
"""

import math

import numpy as np

from nnx.compiler.blocking import Blocking
from nnx.compiler.graph import Node

THREADS = 256
"""In every block, so that any kernels can share a launch."""

MULTIPROCESSORS = 128
RESIDENT_BLOCKS = 4
"""How many blocks a multiprocessor runs at once."""

BUSY_THREADS = MULTIPROCESSORS * RESIDENT_BLOCKS * THREADS

LAUNCH_CYCLES = 4500
"""From the end of one kernel of a graph to the start of the next."""

LATENCY_CYCLES = 400
"""For a load that the L2 cache serves."""

BYTES_PER_CYCLE = 48
TOTAL_BYTES_PER_CYCLE = 3000
"""From the L2 cache to one multiprocessor, and to all of them together."""

OPERATIONS_PER_CYCLE = 64
"""Scalar operations on one multiprocessor. Half its peak, to allow for index arithmetic."""

TILE_BYTES = 18 << 10
"""Shared memory for a product's tiles."""

ROW_BYTES = 12 << 10
"""Shared memory for the values that pass along a chain.

With the tiles and a reduction's 2 KiB, two blocks fit the 64 KiB of an sm_75 multiprocessor.
"""

LIBRARY_WORK = 1 << 21
"""The multiply-adds from which a product goes to cuBLAS, unless it can be fused.

A smaller one should take about as long as a launch does.
"""

FUSED_WORK_FACTOR = 16
"""A product with up to this many times that work is still generated, so that it can be fused.

Spread over the GPU it should take two launches' time, as cuBLAS and a separate epilogue would.
"""

FUSED_MATRIX_BYTES = 640 << 10
"""The largest right operand of such a product. Every block of a chain reads all of it."""

SMALL_POINTS = 1 << 20
"""Only kernels up to this size run ahead of their turn, since early results take up memory."""

CACHE_ADVANTAGE = 1.25
"""How much slower than separate kernels a chain may be estimated, since it keeps its L1 cache."""

STREAMING_CYCLES = 2 * LAUNCH_CYCLES
"""Longer work with no tiled product shares no launch with one, whose registers limit occupancy."""

SIBLING_COPY_BYTES = 4 << 20
"""The largest operand that is worth copying to save a cuBLAS call, whatever the product."""

SIBLING_USES = 1024
"""If the product uses each element so often, copying an operand costs little beside it."""

BLOCKING = Blocking(
    longest_reduction=4096,
    reduction_block=1024,
    column_block=512,
    longest_product=16384,
    product_block=4096,
)
"""Bounds the rounding of long sums. A reduction's blocks also give the GPU enough to share."""

FEW_SUMS = 1 << 16
MANY_TERMS = 2048
PARTIAL_TERMS = 768
"""A product with few sums of many terms leaves the GPU idle, so it is made of partial sums."""


def goes_to_library(product: Node, library_work: int, fuses_rows: bool) -> bool:
    """Whether a `matmul` node is left to cuBLAS, with its operands copied if need be."""
    terms, columns = product.inputs[1].shape[-2:]
    work = product.size * terms
    matrix_bytes = terms * columns * np.dtype(product.dtype).itemsize
    if fuses_rows and matrix_bytes <= FUSED_MATRIX_BYTES:
        return work > FUSED_WORK_FACTOR * library_work
    return work >= library_work


def worth_copying(product: Node, operand: Node) -> bool:
    """Whether to copy a product's operand next to those of its siblings, to make one call."""
    uses = product.size * product.inputs[0].shape[-1] // operand.size
    nbytes = operand.size * np.dtype(operand.dtype).itemsize
    return nbytes <= SIBLING_COPY_BYTES or uses >= SIBLING_USES


def cycles(blocks: int, round_trips: float, nbytes: float, operations: float) -> float:
    """The time of a grid, from what each block does. A round trip is a load that it waits for."""
    in_turn = math.ceil(blocks / MULTIPROCESSORS)
    waiting = round_trips * LATENCY_CYCLES * math.ceil(in_turn / RESIDENT_BLOCKS)
    fetching = nbytes * max(in_turn / BYTES_PER_CYCLE, blocks / TOTAL_BYTES_PER_CYCLE)
    computing = operations * in_turn / OPERATIONS_PER_CYCLE
    *shorter, longest = sorted([waiting, fetching, computing])
    return longest + sum(shorter) / 4  # they overlap, but not fully
