"""Writes LLVM IR as text: typed registers with operators, loops and branches."""

import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from nnx.compiler.ops import is_float, is_signed

TYPES = {
    "bool": "i1",
    **{f"{kind}{bits}": f"i{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    "float16": "i16",  # only ever moved or widened, which needs no support from the processor
    "float32": "float",
    "float64": "double",
    "pointer": "ptr",
}


def type_of(dtype: str, lanes: int = 1) -> str:
    return TYPES[dtype] if lanes == 1 else f"<{lanes} x {TYPES[dtype]}>"


def _operator(on_floats: str, signed: str, unsigned: str = "", reflected: bool = False) -> Any:
    """A method that emits one of these instructions, by its operands' dtype."""

    def method(self: "Reg", other: "Reg | float") -> "Reg":
        if is_float(self.dtype):
            name = on_floats
        elif unsigned and not is_signed(self.dtype):
            name = unsigned
        else:
            name = signed
        a, b = self.fn.promote(other, self) if reflected else self.fn.promote(self, other)
        return self.fn.pure(f"{name} {a}, {b.name}", "bool" if "cmp" in name else a.dtype, a.lanes)

    return method


class Reg:
    """A scalar or a vector in a function. A scalar or a Python number broadcasts to a vector."""

    __slots__ = ("dtype", "fn", "lanes", "name")

    def __init__(self, fn: "Function", name: str, dtype: str, lanes: int = 1) -> None:
        self.fn, self.name, self.dtype, self.lanes = fn, name, dtype, lanes

    @property
    def type(self) -> str:
        return type_of(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    # `contract` lets a multiplication and an addition fuse. No other liberty is taken.
    __add__ = __radd__ = _operator("fadd contract", "add")
    __mul__ = __rmul__ = _operator("fmul contract", "mul")
    __sub__ = _operator("fsub contract", "sub")
    __rsub__ = _operator("fsub contract", "sub", reflected=True)
    __truediv__ = __floordiv__ = _operator("fdiv", "sdiv", "udiv")  # integers round towards 0
    __mod__ = _operator("frem", "srem", "urem")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "ashr", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt", "icmp ult")
    __le__ = _operator("fcmp ole", "icmp sle", "icmp ule")
    __gt__ = _operator("fcmp ogt", "icmp sgt", "icmp ugt")
    __ge__ = _operator("fcmp oge", "icmp sge", "icmp uge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")

    def convert(self, instruction: str, dtype: str) -> "Reg":
        text = f"{instruction} {self} to {type_of(dtype, self.lanes)}"
        return self.fn.pure(text, dtype, self.lanes)

    def bits(self, dtype: str) -> "Reg":
        """The same bits, read as `dtype`."""
        return self.convert("bitcast", dtype)

    def splat(self, lanes: int) -> "Reg":
        if self.lanes == lanes:
            return self
        if not self.name.startswith("%"):  # a constant
            return Reg(self.fn, f"splat ({self})", self.dtype, lanes)
        text = f"insertelement {type_of(self.dtype, lanes)} poison, {self}, i64 0"
        first = self.fn.pure(text, self.dtype, lanes)
        text = f"shufflevector {first}, {first.type} poison, <{lanes} x i32> zeroinitializer"
        return self.fn.pure(text, self.dtype, lanes)

    def shuffle(self, places: Sequence[int], other: "Reg | None" = None) -> "Reg":
        """The lanes at `places`, counting on into `other`."""
        if len(places) == 1:
            return self.fn.pure(f"extractelement {self}, i64 {places[0]}", self.dtype)
        text = f"shufflevector {self}, {other or self}, {self.fn.vector(places, 'int32')}"
        return self.fn.pure(text, self.dtype, len(places))


Int: TypeAlias = Reg | int
"""An int64, which is a Python int if it is known while compiling."""

Carried: TypeAlias = Sequence[Reg]
"""Values that pass from one iteration of a loop to the next."""


class Module:
    """Functions and declarations, each under a key so that it is written once."""

    def __init__(self, fast_masked_stores: bool) -> None:
        self.parts: dict[str, str] = {}
        self.fast_masked_stores = fast_masked_stores
        """Whether a masked store beats several narrower ones, as it does only with AVX-512."""

    def __str__(self) -> str:
        # Without a preferred width, LLVM halves 512-bit vectors on some processors.
        attributes = 'nounwind "prefer-vector-width"="512" "min-legal-vector-width"="512"'
        return "\n".join([*self.parts.values(), f"attributes #0 = {{ {attributes} }}\n"])

    @contextmanager
    def function(self, name: str, *dtypes: str) -> Iterator["Function"]:
        fn = Function(self, name, dtypes)
        yield fn
        head = f"define void @{name}({', '.join(map(str, fn.params))}) #0 {{"
        self.parts[name] = "\n  ".join([head, "entry:", *fn.locals, *fn.lines, "ret void"]) + "\n}"


class Function:
    """A function being written. It reuses earlier results, so no optimiser has to."""

    def __init__(self, module: Module, name: str, dtypes: Sequence[str]) -> None:
        self.module, self.name = module, name
        self.params = [Reg(self, f"%p{i}", dtype) for i, dtype in enumerate(dtypes)]
        self.locals: list[str] = []
        self.lines: list[str] = []
        self.block = "entry"
        self.known: dict[Hashable, Reg] = {}
        """The values that are computed on every path to here, by their text or a caller's key."""
        self._names = 0

    def emit(self, text: str, dtype: str, lanes: int = 1) -> Reg:
        result = Reg(self, f"%{self._name()}", dtype, lanes)
        self.lines.append(f"{result.name} = {text}")
        return result

    def pure(self, text: str, dtype: str, lanes: int = 1) -> Reg:
        """`emit`, for an instruction whose result depends on nothing but its operands."""
        key = text, dtype
        if key not in self.known:
            self.known[key] = self.emit(text, dtype, lanes)
        return self.known[key]

    def constant(self, value: "Reg | float", dtype: str) -> Reg:
        if isinstance(value, Reg):
            return value
        if dtype == "float16":
            value = int(np.float16(value).view(np.int16))
        elif is_float(dtype):
            exact = float(np.float32(value)) if dtype == "float32" else value
            return Reg(self, f"0x{struct.pack('>d', exact).hex()}", dtype)
        return Reg(self, str(int(value)), dtype)

    def vector(self, values: Sequence[float], dtype: str) -> Reg:
        items = ", ".join(f"{TYPES[dtype]} {int(value)}" for value in values)
        return Reg(self, f"<{items}>", dtype, len(values))

    def promote(self, *operands: "Reg | float") -> list[Reg]:
        """The operands as registers of one type."""
        regs = [x for x in operands if isinstance(x, Reg)]
        lanes = max(x.lanes for x in regs)
        return [self.constant(x, regs[0].dtype).splat(lanes) for x in operands]

    def select(self, condition: Reg, a: "Reg | float", b: "Reg | float") -> Reg:
        a, b = self.promote(a, b)
        lanes = max(a.lanes, condition.lanes)
        text = f"select {condition.splat(lanes)}, {a.splat(lanes)}, {b.splat(lanes)}"
        return self.pure(text, a.dtype, lanes)

    def intrinsic(self, name: str, *operands: "Reg | float") -> Reg:
        """One of LLVM's functions whose operands and result are of one type."""
        regs = self.promote(*operands)
        text = f"call {regs[0].type} @llvm.{name}({', '.join(map(str, regs))})"
        return self.pure(text, regs[0].dtype, regs[0].lanes)

    def call(self, function: str, *args: Int) -> None:
        operands = ", ".join(str(self.constant(arg, "int64")) for arg in args)
        self.lines.append(f"call void {function}({operands})")

    def dot(self, counters: Sequence[Int], strides: Sequence[int]) -> Int:
        """The sum of each counter times its stride."""
        total: Int = 0
        for counter, stride in zip(counters, strides, strict=True):
            if stride and (isinstance(counter, Reg) or counter):
                term = counter if stride == 1 else counter * stride
                total = total + term if total else term
        return total

    def minimum(self, a: Int, b: Int) -> Int:
        both_known = isinstance(a, int) and isinstance(b, int)
        return min(a, b) if both_known else self.intrinsic("smin", a, b)

    def at(self, pointer: Reg, dtype: str, *offsets: Int) -> Reg:
        """`pointer` moved on by so many elements."""
        element = "i8" if dtype == "bool" else TYPES[dtype]
        for offset in filter(None, offsets):
            index = self.constant(offset, "int64")
            text = f"getelementptr {element}, {pointer}, {index}"
            pointer = self.pure(text, "pointer", max(pointer.lanes, index.lanes))
        return pointer

    def stack(self, nbytes: int) -> Reg:
        result = Reg(self, f"%{self._name()}", "pointer")
        self.locals.append(f"{result.name} = alloca [{nbytes} x i8], align 64")
        return result

    def loop(
        self,
        start: Int,
        stop: Int,
        step: int,
        body: Callable[..., Carried | None],
        carried: Carried = (),
        unroll: bool = False,
    ) -> Carried:
        """`carried = body(i, *carried)` for `i` in the range. To carry, the range must be known."""
        if isinstance(start, int) and isinstance(stop, int):
            if unroll or start + step >= stop:
                for i in range(start, stop, step):
                    carried = body(i, *carried) or ()
                return carried
            return self._loop(start, stop, step, body, carried)
        with self.when(self.constant(start, "int64") < stop):
            return self._loop(start, stop, step, body, ())

    def _loop(
        self, start: Int, stop: Int, step: int, body: Callable[..., Any], carried: Carried
    ) -> Carried:
        before, head, after = self.block, self._name(), self._name()
        self._enter(head, f"br label %{head}")
        first = [self.constant(start, "int64"), *carried]
        line, known = len(self.lines), dict(self.known)
        phis = [self.emit("", x.dtype, x.lanes) for x in first]
        results = body(*phis) or ()
        following = [phis[0] + step, *results]
        # The phi nodes were left blank, until the body's results were known.
        for i, (phi, old, new) in enumerate(zip(phis, first, following, strict=True), line):
            self.lines[i] += f"phi {phi.type} [{old.name}, %{before}], [{new.name}, %{self.block}]"
        self._enter(after, f"br {following[0] < stop}, label %{head}, label %{after}")
        self.known = known
        return results

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        inside, after, known = self._name(), self._name(), dict(self.known)
        self._enter(inside, f"br {condition}, label %{inside}, label %{after}")
        yield
        self._enter(after, f"br label %{after}")
        self.known = known

    def _enter(self, block: str, branch: str) -> None:
        self.lines += [branch, f"{block}:"]
        self.block = block

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"
