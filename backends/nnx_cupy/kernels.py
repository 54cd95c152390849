"""Writes one kernel as a CUDA device function, which does one tile of its work."""

import math
from collections.abc import Iterable, Iterator, Sequence

from nnx.compiler import build, ops
from nnx.compiler.indexing import row_major
from nnx.compiler.loops import Access, Kernel, Store
from nnx.errors import BackendError
from nnx_cupy import scalars
from nnx_cupy.limits import THREADS
from nnx_cupy.tiling import Lanes, ProductTile, TileShape, length_of, product_axes, tile

ATOMIC_DTYPES = ("float32", "float64", "int32", "uint32", "int64", "uint64")


def braces(head: str, lines: Iterable[str], end: str = "}") -> list[str]:
    return [f"{head} {{", *(f"    {line}" for line in lines), end]


def pointer_type(dtype: str, written: bool) -> str:
    return f"{scalars.memory_type(dtype)}*" if written else f"const {scalars.memory_type(dtype)}*"


def device_function(kernel: Kernel, name: str) -> str:
    """`name(block, tile, arguments...)`. A tiled product also takes shared memory, before those.

    `block` numbers the rows of a chain. Every thread of a CUDA block must make the call.
    """
    writer, tiling = _Writer(kernel), tile(kernel)
    parameters = ["uint32 block", "uint32 tile"]
    lines = list(writer.counters("block", range(kernel.block_axes)))
    if isinstance(tiling, ProductTile):
        parameters.append("char* shared")
        lines += writer.tiled_product(tiling.shape)
    else:
        lines += writer.points(tiling)
    written = {store.access.arg for store in kernel.stores}
    for arg, dtype in enumerate(kernel.dtypes):
        parameters.append(f"{pointer_type(dtype, arg in written)} arg{arg}")
    return "\n".join(braces(f"INLINE void {name}({', '.join(parameters)})", lines)) + "\n"


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.term_axes = range(len(kernel.shape), len(kernel.loops))
        accesses = [value.access for value in kernel.values if value.access]
        accesses += [store.access for store in kernel.stores]
        reaches = [math.prod(kernel.shape), math.prod(kernel.reduced), *map(self._reach, accesses)]
        # A last tile counts on past the end, by less than this margin.
        self.index = "int32" if max(reaches) + 2**16 < 2**31 else "int64"

    def points(self, tiling: Lanes) -> list[str]:
        """Each reduction in turn, and then the stores, from a point's first lane only."""
        kernel, lanes, step = self.kernel, tiling.lanes, tiling.step
        if lanes == 1:
            place, lane = "threadIdx.x", "0"
        elif step == 1:
            place, lane = f"threadIdx.x / {lanes}", f"threadIdx.x % {lanes}"
        else:
            place, lane = f"threadIdx.x % {step}", f"threadIdx.x / {step}"
        axes = tuple(range(kernel.block_axes, len(kernel.shape)))
        lines = [
            f"const u{self.index} point = u{self.index}(tile) * {THREADS // lanes} + {place};",
            f"const bool live = point < {length_of(kernel, axes)};",
            f"const uint32 lane = {lane};",
            *self.counters("point", axes),
        ]
        for i, value in enumerate(kernel.values):
            if value.op in ops.REDUCTIONS:
                lines += self._reduction(i, tiling)
        return lines + braces("if (live && lane == 0)", self._epilogue())

    def _reduction(self, i: int, tiling: Lanes) -> list[str]:
        kernel, value = self.kernel, self.kernel.values[i]
        dtype = "float32" if value.dtype == "float16" else value.dtype
        op, ctype, term = ops.REDUCTIONS[value.op], scalars.register_type(dtype), value.args[0]
        if op == "add" and ops.is_float(dtype) and kernel.values[term].op == "multiply":
            used = kernel.values[term].args
            update = scalars.function("fma", dtype, [*(f"v{arg}" for arg in used), f"v{i}"])
        else:
            used, update = (term,), scalars.operation(op, dtype, [f"v{i}", f"v{term}"])

        needed = self._needed(used)
        inside = [j for j in needed if not kernel.axes[j].isdisjoint(self.term_axes)]
        terms = math.prod(kernel.reduced)
        loop = braces(
            f"for (u{self.index} term = lane; term < {terms}; term += {tiling.lanes})",
            [
                *self.counters("term", self.term_axes),
                *map(self._define, inside),
                f"v{i} = {update};",
            ],
        )
        lines = [f"{ctype} v{i} = {scalars.constant(build.identity(value.op, dtype), dtype)};"]
        lines += braces("if (live)", [*(self._define(j) for j in needed if j not in inside), *loop])
        if tiling.lanes > 1:
            combine = f"[]({ctype} a, {ctype} b) {{ return {scalars.operation(op, dtype, 'ab')}; }}"
            lines.append(f"v{i} = across<{tiling.lanes}, {tiling.step}>(v{i}, {combine});")
        if dtype != value.dtype:
            lines.append(f"v{i} = {scalars.rounded(f'v{i}', value.dtype)};")
        return lines

    def tiled_product(self, shape: TileShape) -> list[str]:
        """The prelude's `multiply_tile`, given a way to load each operand and the epilogue."""
        kernel, index, axes = self.kernel, f"u{self.index}", product_axes(self.kernel)
        assert kernel.product is not None
        dtype = kernel.values[kernel.product].dtype
        ctype, terms = scalars.register_type(dtype), math.prod(kernel.reduced)
        rows, columns = length_of(kernel, axes.rows), length_of(kernel, axes.columns)
        down, across = math.ceil(rows / shape.rows), math.ceil(columns / shape.columns)
        ends = {"row": rows, "column": columns, "term": terms}
        steps = {"row": shape.rows, "column": shape.columns, "term": shape.depth}

        def guards(action: str, *names: str) -> list[str]:
            """A check for each counter that a last tile takes past its end."""
            return [f"if ({x} >= {ends[x]}) {action};" for x in names if ends[x] % steps[x]]

        def loader(name: str, access: Access, line: str, line_axes: Sequence[int]) -> list[str]:
            body = [
                *guards("return 0", line, "term"),
                *self.counters(line, line_axes),
                *self.counters("term", self.term_axes),
                f"return {scalars.from_memory(self._element(access), dtype)};",
            ]
            return braces(f"auto {name} = [=]({index} {line}, {index} term) -> {ctype}", body, "};")

        finish = [
            *guards("return", "row", "column"),
            *self.counters("row", axes.rows),
            *self.counters("column", axes.columns),
            f"const {ctype} v{kernel.product} = {scalars.rounded('sum', dtype)};",
            *self._epilogue(),
        ]
        orders = (scalars.constant(x, "bool") for x in (axes.left_by_terms, axes.right_by_terms))
        settings = ", ".join([ctype, index, *map(str, shape), *orders])
        return [
            f"const uint32 matrix = tile / {down * across};",
            f"const {index} top = {index}(tile / {across} % {down}) * {shape.rows};",
            f"const {index} side = {index}(tile % {across}) * {shape.columns};",
            *self.counters("matrix", axes.batch),
            *loader("left", axes.left, "row", axes.rows),
            *loader("right", axes.right, "column", axes.columns),
            *braces(f"auto finish = [=]({index} row, {index} column, {ctype} sum)", finish, "};"),
            f"multiply_tile<{settings}>(shared, top, side, {terms}, left, right, finish);",
        ]

    def counters(self, position: str, axes: Sequence[int]) -> Iterator[str]:
        """The counters of `axes`, from a row-major position among them."""
        shape = tuple(self.kernel.loops[axis] for axis in axes)
        for axis, length, stride in zip(axes, shape, row_major(shape), strict=True):
            text = position if stride == 1 else f"{position} / {stride}"
            if axis != axes[0]:
                text += f" % {length}"
            yield f"const {self.index} i{axis} = {text};"

    def _epilogue(self) -> list[str]:
        """Every load comes before every store, so a kernel can update an array in place."""
        stores = self.kernel.stores
        stored = [store.value for store in stores]
        stored += [store.access.indirect[0] for store in stores if store.access.indirect]
        return [*map(self._define, self._needed(stored)), *map(self._store, stores)]

    def _needed(self, results: Iterable[int]) -> list[int]:
        """The values that lead to `results`, in order, back to the finished reductions."""
        wanted, needed = set(results), []
        for i, value in reversed(list(enumerate(self.kernel.values))):
            if i in wanted and value.op not in ops.REDUCTIONS:
                needed.append(i)
                wanted.update(value.args)
        return needed[::-1]

    def _define(self, i: int) -> str:
        value = self.kernel.values[i]
        args = [f"v{arg}" for arg in value.args]
        if value.access and value.op == "load":
            text = scalars.from_memory(self._element(value.access), value.dtype)
        elif value.access:
            text = scalars.cast(value.access.position(), self.index, value.dtype)
        elif value.op == "constant":
            text = scalars.constant(value.constant, value.dtype)
        elif value.op == "astype":
            text = scalars.cast(args[0], self.kernel.values[value.args[0]].dtype, value.dtype)
        else:
            text = scalars.operation(value.op, value.dtype, args)
        return f"const {scalars.register_type(value.dtype)} v{i} = {text};"

    def _store(self, store: Store) -> str:
        element, dtype = self._element(store.access), self.kernel.dtypes[store.access.arg]
        if self.kernel.scattered is None:
            return f"{element} = {scalars.to_memory(f'v{store.value}', dtype)};"
        if dtype not in ATOMIC_DTYPES:
            raise BackendError(
                f"scatter_add: a GPU adds only 32-bit and 64-bit integers in place, got {dtype}; "
                "convert them with xp.astype"
            )
        return f"atomic_{self.kernel.combine}(&{element}, v{store.value});"

    @staticmethod
    def _element(access: Access) -> str:
        """An indirect index is an int64, so a table may be of any size."""
        return f"arg{access.arg}[{access.position()}]"

    def _reach(self, access: Access) -> int:
        moves = zip(access.strides, self.kernel.loops, strict=True)
        return abs(access.offset) + sum(abs(stride) * (length - 1) for stride, length in moves)
