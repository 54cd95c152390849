"""Loads and stores of vectors whose lanes may be strided, or partly past the end of an array."""

from typing import NamedTuple

import numpy as np

from nnx.arrays import DTYPES
from nnx_numpy.arrays import floor_power_of_two
from nnx_numpy.ir import Function, Reg, type_of

ITEM_BYTES = {dtype: np.dtype(dtype).itemsize for dtype in DTYPES} | {"pointer": np.intp().nbytes}

WIDEST_SHUFFLE = 4
"""Up to this stride, loading everything and picking lanes beats a gather."""


class Lanes(NamedTuple):
    """A vector of `width` lanes, of which the first `used` are real."""

    width: int = 1
    used: int = 1

    @staticmethod
    def holding(count: int) -> "Lanes":
        """The narrowest vector, a power of two, with `count` lanes in use."""
        return Lanes(1 << (count - 1).bit_length(), count)

    def mask(self, fn: Function) -> Reg:
        return fn.vector([lane < self.used for lane in range(self.width)], "bool")


SCALAR = Lanes()


def load(pointer: Reg, dtype: str, lanes: Lanes = SCALAR, stride: int = 1) -> Reg:
    """Elements `stride` apart from `pointer`, which may be a vector. Unused lanes are not read."""
    fn = pointer.fn
    if dtype == "bool":
        return load(pointer, "uint8", lanes, stride).differs(0)
    kind, align = type_of(dtype, lanes.width), f"align {ITEM_BYTES[dtype]}"
    if pointer.lanes == 1 and lanes.used > 1 and stride != 1 and abs(stride) <= WIDEST_SHUFFLE:
        first = min(0, stride * (lanes.used - 1))
        span = Lanes.holding(abs(stride) * (lanes.used - 1) + 1)
        places = [min(lane, lanes.used - 1) * stride - first for lane in range(lanes.width)]
        return load(fn.at(pointer, dtype, first), dtype, span).shuffle(places)
    if lanes.used == 1 and pointer.lanes == 1 < lanes.width:
        return load(pointer, dtype).splat(lanes.width)
    pointer = _lane_pointers(pointer, dtype, lanes, stride)
    if pointer.lanes == 1 and lanes.used == lanes.width:
        return fn.emit(f"load {kind}, {pointer}, {align}", dtype, lanes.width)
    name = "load" if pointer.lanes == 1 else "gather"
    operands = f"{pointer.type} {align} {pointer.name}, {lanes.mask(fn)}, {kind} zeroinitializer"
    return fn.emit(f"call {kind} @llvm.masked.{name}({operands})", dtype, lanes.width)


def store(pointer: Reg, value: Reg, lanes: Lanes | None = None, stride: int = 1) -> None:
    fn, lanes = pointer.fn, lanes or Lanes(value.lanes, value.lanes)
    value = value.convert("zext", "uint8") if value.dtype == "bool" else value
    value, align = value.splat(lanes.width), f"align {ITEM_BYTES[value.dtype]}"
    pointer = _lane_pointers(pointer, value.dtype, lanes, stride)
    if pointer.lanes == 1 and lanes.used.bit_count() == 1:  # a narrower vector needs no mask
        value = value if lanes.used == lanes.width else value.shuffle(range(lanes.used))
        fn.lines.append(f"store {value}, {pointer}, {align}")
    elif pointer.lanes == 1 and not fn.module.fast_masked_stores:  # so store it in pieces
        head = floor_power_of_two(lanes.used)
        rest = Lanes.holding(lanes.used - head)
        store(pointer, value.shuffle(range(head)))
        store(
            fn.at(pointer, value.dtype, head), value.shuffle(range(head, head + rest.width)), rest
        )
    else:
        name = "store" if pointer.lanes == 1 else "scatter"
        operands = f"{value}, {pointer.type} {align} {pointer.name}, {lanes.mask(fn)}"
        fn.lines.append(f"call void @llvm.masked.{name}({operands})")


def _lane_pointers(pointer: Reg, dtype: str, lanes: Lanes, stride: int) -> Reg:
    """One pointer for each lane, unless the lanes lie side by side."""
    if lanes.width == 1 or (pointer.lanes == 1 and stride == 1):
        return pointer
    fn = pointer.fn
    return fn.at(pointer, dtype, fn.vector([i * stride for i in range(lanes.width)], "int64"))
