"""Divides a kernel's points between equal blocks of rows, and finds what each block then owns."""

import functools
import math
from collections.abc import Iterator

from nnx.compiler.indexing import Nest, row_major, stays_within
from nnx.compiler.loops import Access, Kernel
from nnx.compiler.ownership import Claim, Touch, touches
from nnx.compiler.plan import Buffer, Call


@functools.lru_cache(4096)
def divisions(kernel: Kernel, blocks: int) -> tuple[Kernel, ...]:
    """The same work, with leading axes that number the blocks, in each way that is possible.

    The first way cuts the outermost axes. Later ones cut inner axes, as time-major data needs.
    """
    if blocks == 1:
        return (_with_one_block(kernel),)
    points = math.prod(kernel.shape)
    nest = Nest(points, frozenset(row_major(kernel.shape)))
    ways = []
    for axis in range(len(kernel.shape)):
        period = math.prod(kernel.shape[axis:])
        if period % blocks == 0:
            share = period // blocks
            if finer := nest.join(Nest(points, frozenset({period, share}))):
                ways.append(_blocks_first(kernel, finer, range(share, period)))
    return tuple(ways)


def _with_one_block(kernel: Kernel) -> Kernel:
    def move(access: Access) -> Access:
        return access._replace(strides=(0, *access.strides))

    return kernel.reindexed(move, shape=(1, *kernel.shape), block_axes=1)


def _blocks_first(kernel: Kernel, finer: Nest, block_steps: range) -> Kernel:
    """`kernel` on the `finer` loops. Those whose step in points is in `block_steps` come first."""
    loops = list(zip(finer.shape, row_major(finer.shape), strict=True))
    loops.sort(key=lambda loop: loop[1] not in block_steps)
    old_steps = row_major(kernel.shape)
    origins = []  # the old axis that each new loop is a piece of, and how far it moves along it
    for _, step in loops:
        axis = next(axis for axis, old in enumerate(old_steps) if old <= step)
        origins.append((axis, step // old_steps[axis]))

    def move(access: Access) -> Access:
        strides = (access.strides[axis] * factor for axis, factor in origins)
        return access._replace(strides=(*strides, *access.strides[len(old_steps) :]))

    return kernel.reindexed(
        move,
        shape=tuple(length for length, _ in loops),
        block_axes=sum(step in block_steps for _, step in loops),
    )


def claims(call: Call) -> Iterator[tuple[Buffer, Claim]]:
    """For a divided call, each buffer that it touches. The owners are those of `run_length`."""
    for touch in touches(call):
        yield touch.ref.buffer, Claim(run_length(call.kernel, touch), touch.writes)


def run_length(kernel: Kernel, touch: Touch) -> int | None:
    """The `n` for which element `e` is touched only by block `e // n % blocks`, if there is one."""
    ref, access, _ = touch
    count, blocks = kernel.block_axes, kernel.blocks
    if blocks == 1:
        return math.prod(ref.buffer.shape)
    run = access.strides[count - 1]
    in_order = tuple(run * step for step in row_major(kernel.shape[:count]))
    if access.indirect or run <= 0 or access.strides[:count] != in_order:
        return None
    # A step of a whole period, such as one in time, comes back to the same block.
    period = run * blocks
    if any(stride % period for _, stride in ref.moves):
        return None
    strides = (stride if stride % period else 0 for stride in access.strides[count:])
    offset = (ref.offset + access.offset) % period
    return run if stays_within(run, offset, strides, kernel.loops[count:]) else None
