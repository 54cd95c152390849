"""Reads a matrix product's kernel as one call of cuBLAS, whose matrices are column-major."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from nnx.compiler.loops import Access, Kernel

DTYPES = ("float16", "float32", "float64")
LARGEST_INT = 2**31 - 1

LARGEST_BATCH = 65_535
"""The most that a grid can have along its third axis, where cuBLAS may put the batch."""


class Matrix(NamedTuple):
    """Matrices that start at element `offset` of the kernel's argument `arg`."""

    arg: int
    offset: int
    transposed: bool
    leading: int
    """The distance from one stored column to the next."""
    batch_stride: int


class Gemm(NamedTuple):
    """c (m, n) = a (m, k) @ b (k, n), for each of a batch."""

    m: int
    n: int
    k: int
    batch: int
    a: Matrix
    b: Matrix
    c: Matrix
    dtype: str


def as_gemm(kernel: Kernel) -> Gemm | None:
    """The call that does all of the kernel's work, if there is one."""
    if kernel.product is None or [store.value for store in kernel.stores] != [kernel.product]:
        return None
    dtype, outer = kernel.values[kernel.product].dtype, len(kernel.shape)
    if dtype not in DTYPES or len(kernel.reduced) != 1 or outer > 3:
        return None
    if max(kernel.loops) > LARGEST_INT:
        return None

    # Try each axis, or none, in each role. A row-major result makes the right factor `a`.
    roles = itertools.permutations([*range(outer), *[None] * (3 - outer)])
    candidates = []
    for (m, n, batch), (left, right) in itertools.product(
        roles, itertools.permutations(kernel.factors())
    ):
        a = _matrix(kernel, left, m, outer, batch)
        b = _matrix(kernel, right, outer, n, batch)
        c = _matrix(kernel, kernel.stores[0].access, m, n, batch)
        if a and b and c and not c.transposed:
            rows, columns, terms, count = (_length(kernel, axis) for axis in (m, n, outer, batch))
            candidates.append(Gemm(rows, columns, terms, count, a, b, c, dtype))
    return min(candidates, key=lambda gemm: gemm.batch, default=None)


def in_batches(gemm: Gemm) -> Iterator[Gemm]:
    """Calls that together do the work of `gemm`, each with a batch that cuBLAS takes."""
    for first in range(0, gemm.batch, LARGEST_BATCH):
        a, b, c = (
            matrix._replace(offset=matrix.offset + first * matrix.batch_stride)
            for matrix in (gemm.a, gemm.b, gemm.c)
        )
        yield gemm._replace(batch=min(LARGEST_BATCH, gemm.batch - first), a=a, b=b, c=c)


def _length(kernel: Kernel, axis: int | None) -> int:
    return 1 if axis is None else kernel.loops[axis]


def _matrix(
    kernel: Kernel, access: Access, rows: int | None, columns: int | None, batch: int | None
) -> Matrix | None:
    """The access as a matrix, if no other axis moves it and its columns or rows are contiguous."""
    strides = dict(enumerate(access.strides))
    batch_stride = 0 if batch is None else strides[batch]
    if batch_stride < 0 or any(s for a, s in strides.items() if a not in (rows, columns, batch)):
        return None
    for transposed, (inner, outer) in ((False, (rows, columns)), (True, (columns, rows))):
        height = _length(kernel, inner)
        leading = height if outer is None else strides[outer]
        if (inner is None or strides[inner] == 1) and height <= leading <= LARGEST_INT:
            return Matrix(access.arg, access.offset, transposed, leading, batch_stride)
    return None
