"""Tasks, each of which fills all or part of one array, and how they become a kernel's values."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from nnx.compiler.graph import Node, without_reshape
from nnx.compiler.indexing import (
    Index,
    NeedsSplit,
    Nest,
    NotAffine,
    View,
    contiguous,
    follow,
    row_major,
    view_of,
)
from nnx.compiler.loops import Access, Kernel, Store, Value


class MustStore(Exception):
    """A node cannot be indexed from the loop that uses it, so it needs a loop of its own."""


@dataclass(eq=False)
class Task:
    """Write `source` to the `region` of `target`. If they are one node, compute that node."""

    target: Node
    source: Node
    region: View
    nest: Nest = field(init=False)
    """The loops over points."""
    reduced: Nest = field(init=False)
    """The loops over the terms of a reduction or a product."""
    reads: dict[Node, bool] = field(default_factory=dict)
    """The stored nodes that it reads, and whether each point reads only its own element."""
    inner_strides: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """For each of those, its strides along the last loop over points and the last over terms."""

    def __post_init__(self) -> None:
        x, terms = self.source, 1
        if self.op == "matmul":
            terms = x.inputs[0].shape[-1]
        elif self.computes and x.kind == "reduce":
            terms = x.inputs[0].size // x.size
        self.nest = Nest(x.inputs[1].size if self.op == "scatter_add" else x.size)
        self.reduced = Nest(terms)

    @property
    def computes(self) -> bool:
        return self.target is self.source

    @property
    def op(self) -> str:
        return self.source.op if self.computes else "copy"

    def analyse(self, stored: Collection[Node]) -> "Task":
        """Split the loops until every index is affine, and note what is read."""
        while True:
            builder = KernelBuilder(self.nest, self.reduced, stored)
            try:
                builder.add(self, keep=False)
            except NeedsSplit as split:
                outer = len(self.nest.shape)
                if split.axis < outer:
                    self.nest = self.nest.split(split.axis, split.inner)
                else:
                    self.reduced = self.reduced.split(split.axis - outer, split.inner)
            else:
                self.reads, self.inner_strides = builder.reads, builder.inner_strides
                return self


def fill(target: Node, source: Node, region: View, stored: Collection[Node]) -> Iterator[Task]:
    """The tasks that write `source` to a region of `target`: one for each piece of a concat."""
    if source.op == "concat" and (source is target or source not in stored):
        offset = region.offset
        for piece in source.inputs:
            yield from fill(target, piece, View(piece.shape, region.strides, offset), stored)
            offset += piece.shape[source.attr] * region.strides[source.attr]
    elif source.size:
        yield Task(target, source, region)


def whole(target: Node, source: Node, stored: Collection[Node]) -> list[Task]:
    """The tasks that write `source` to all of `target`."""
    return list(fill(target, source, contiguous(source.shape), stored))


class KernelBuilder:
    """Collects the values and stores of tasks that run in one nest of loops."""

    def __init__(self, nest: Nest, reduced: Nest, stored: Collection[Node]) -> None:
        self.shape, self.reduced, self.stored = nest.shape, reduced.shape, stored
        self.point = Index(0, row_major(self.shape) + (0,) * len(self.reduced))
        self.term = Index(0, (0,) * len(self.shape) + row_major(self.reduced))
        self.args: dict[Node, int] = {}
        self.reads: dict[Node, bool] = {}
        self.inner_strides: dict[Node, tuple[int, ...]] = {}
        self._values: dict[Value, int] = {}
        self._known: dict[tuple[Node, Index], int] = {}
        self._stores: list[Store] = []
        self._product: int | None = None
        self._scattered: int | None = None
        self._combine = "add"

    def kernel(self) -> Kernel:
        dtypes = tuple(x.dtype for x in self.args)
        return Kernel(
            self.shape,
            self.reduced,
            dtypes,
            tuple(self._values),
            tuple(self._stores),
            self._product,
            self._scattered,
            self._combine,
        )

    def add(self, task: Task, keep: bool = True) -> None:
        """Compute the task's value, and store it if it is to be kept."""
        x = task.source
        if task.op == "scatter_add":
            return self._scatter(x)
        place = self._follow(task.region, self.point, x)
        if task.computes:
            value = self._known[x, self.point] = self._compute(x, self.point)
        else:
            value = self._value(x, self.point)
        if keep:
            self._stores.append(Store(self._access(task.target, place), value))

    def _value(self, x: Node, index: Index) -> int:
        """The place among the kernel's values of the element of `x` at `index`."""
        if (x, index) not in self._known:
            if x in self.stored and x.op != "full":
                own = index == self.point and x.size == math.prod(self.shape)
                self.reads[x] = self.reads.get(x, True) and own
                rank = len(self.shape)
                self.inner_strides[x] = index.strides[:rank][-1:] + index.strides[rank:][-1:]
                value = self._emit(Value("load", x.dtype, access=self._access(x, index)))
            else:
                value = self._compute(x, index)
            self._known[x, index] = value
        return self._known[x, index]

    def _compute(self, x: Node, index: Index) -> int:
        if x.op == "full":
            return self._emit(Value("constant", x.dtype, data=x.attr))
        if x.op == "arange":
            return self._emit(Value("counter", x.dtype, access=Access(-1, *index)))
        if x.op == "astype" and x.dtype == x.inputs[0].dtype:  # a plain copy
            return self._value(x.inputs[0], index)
        if x.kind == "view":
            return self._value(x.inputs[0], self._follow(view_of(x), index, x))
        if x.kind == "map":
            return self._emit(Value(x.op, x.dtype, tuple(self._value(a, index) for a in x.inputs)))
        if x.kind == "reduce":
            return self._reduction(x)
        return self._matmul(x) if x.op == "matmul" else self._take(x, index)

    def _reduction(self, x: Node) -> int:
        (source,) = x.inputs
        axes = list(zip(source.shape, row_major(source.shape), strict=True))
        kept = _view([axis for i, axis in enumerate(axes) if i not in x.attr])
        summed = _view([axes[i] for i in x.attr])
        index = self._follow(kept, self.point, x).plus(self._follow(summed, self.term, x))
        return self._emit(Value(x.op, x.dtype, (self._value(source, index),)))

    def _matmul(self, x: Node) -> int:
        a, b = x.inputs
        *batch, row, _ = row_major(a.shape)
        left = self._follow(View(x.shape, (*batch, row, 0)), self.point, x).plus(self.term)
        *batch, row, _ = row_major(b.shape)
        right = self._follow(View(x.shape, (*batch, 0, 1)), self.point, x).plus(self.term, row)
        factors = self._factor(a, left), self._factor(b, right)
        term = self._emit(Value("multiply", x.dtype, factors))
        self._product = self._emit(Value("sum", x.dtype, (term,)))
        return self._product

    def _factor(self, x: Node, index: Index) -> int:
        while x not in self.stored:
            x, index = x.inputs[0], self._follow(view_of(x), index, x)
        self.reads[x] = False
        return self._emit(Value("load", x.dtype, access=self._access(x, index)))

    def _take(self, x: Node, index: Index) -> int:
        (table, indices), axis = x.inputs, x.attr
        shape = (math.prod(table.shape[:axis]), indices.size, math.prod(table.shape[axis + 1 :]))
        start = self._follow(View(shape, (table.shape[axis] * shape[2], 0, 1)), index, x)
        row = self._value(indices, self._follow(View(shape, (0, 1, 0)), index, x))
        self.reads[without_reshape(table)] = False
        access = self._access(without_reshape(table), start, (row, shape[2]))
        return self._emit(Value("load", x.dtype, (row,), access))

    def _scatter(self, x: Node) -> None:
        indices, values = x.inputs
        row = self._value(indices, self._follow(View(values.shape, (1, 0)), self.point, x))
        column = self._follow(View(values.shape, (0, 1)), self.point, x)
        value = self._value(values, self.point)
        self._stores.append(Store(self._access(x, column, (row, x.shape[1])), value))
        self._scattered = column.strides.count(0)
        self._combine = x.attr or "add"

    def _follow(self, view: View, index: Index, x: Node) -> Index:
        try:
            return follow(view, index, self.shape + self.reduced)
        except NotAffine:
            raise MustStore(x) from None

    def _access(self, x: Node, index: Index, indirect: tuple[int, int] | None = None) -> Access:
        return Access(self.args.setdefault(x, len(self.args)), *index, indirect)

    def _emit(self, value: Value) -> int:
        return self._values.setdefault(value, len(self._values))


def _view(axes: Sequence[tuple[int, int]]) -> View:
    return View(tuple(length for length, _ in axes), tuple(stride for _, stride in axes))
