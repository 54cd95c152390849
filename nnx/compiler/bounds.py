"""The least and greatest value that an integer node can hold, whatever the inputs are.

An index that is proved to be in range needs no check. Memory safety rests on this, so each rule
must hold for every input, wrap-around included.
"""

from typing import NamedTuple

import numpy as np

from nnx.compiler.graph import Node
from nnx.compiler.ops import is_integer

DEEPEST_PROOF = 50
"""Further back than this many operations, a value is known only by its dtype."""


class Bounds(NamedTuple):
    """Both ends are included."""

    low: int
    high: int

    def within(self, low: int, high: int) -> bool:
        return low <= self.low and self.high <= high


def bounds(x: Node) -> Bounds:
    return _Proof().bounds(x, DEEPEST_PROOF)


class _Proof:
    def __init__(self) -> None:
        self._known: dict[tuple[Node, int], Bounds] = {}

    def bounds(self, x: Node, depth: int) -> Bounds:
        if (x, depth) not in self._known:
            limits = np.iinfo(x.dtype)
            widest = Bounds(limits.min, limits.max)
            exact = self._without_wrapping(x, depth - 1) if depth and x.size else None
            self._known[x, depth] = exact if exact and exact.within(*widest) else widest
        return self._known[x, depth]

    def _without_wrapping(self, x: Node, depth: int) -> Bounds | None:
        """The bounds if integers had no limits. None if the operation tells nothing."""
        if x.op in ("full", "literal"):
            return Bounds(int(x.value.min()), int(x.value.max()))
        if x.op == "arange":
            return Bounds(0, x.size - 1)
        if x.op == "astype" and not is_integer(x.inputs[0].dtype):
            return Bounds(0, 1) if x.inputs[0].dtype == "bool" else None
        if x.kind == "view" or x.op in ("astype", "take", "guard", "max", "min"):
            return self.bounds(x.inputs[0], depth)
        if x.op == "concat":
            return _union([self.bounds(piece, depth) for piece in x.inputs])
        if x.op == "where":
            condition, chosen, otherwise = x.inputs
            return _union([self._given(condition, chosen, depth), self.bounds(otherwise, depth)])
        if x.kind == "map" and len(x.inputs) == 2:
            return _of_pair(x.op, *(self.bounds(operand, depth) for operand in x.inputs))
        return None

    def _given(self, condition: Node, x: Node, depth: int) -> Bounds:
        """The bounds of those elements of `x` for which `condition` holds."""
        low, high = self.bounds(x, depth)
        facts, seen = [condition], set()
        while facts:
            fact = facts.pop()
            if fact.op == "bitwise_and" and fact not in seen:
                seen.add(fact)
                facts += fact.inputs
            elif fact.op in ("less", "less_equal"):
                smaller, larger = fact.inputs
                gap = 1 if fact.op == "less" else 0
                if smaller is x:
                    high = min(high, self.bounds(larger, depth).high - gap)
                if larger is x:
                    low = max(low, self.bounds(smaller, depth).low + gap)
        return Bounds(low, high)


def _union(parts: list[Bounds]) -> Bounds:
    possible = [part for part in parts if part.low <= part.high]  # a condition may never hold
    return Bounds(min(part.low for part in possible), max(part.high for part in possible))


def _of_pair(op: str, a: Bounds, b: Bounds) -> Bounds | None:
    match op:
        case "add":
            return Bounds(a.low + b.low, a.high + b.high)
        case "subtract":
            return Bounds(a.low - b.high, a.high - b.low)
        case "multiply":
            corners = [left * right for left in a for right in b]
            return Bounds(min(corners), max(corners))
        case "floor_divide" if b.low > 0:
            corners = [left // right for left in a for right in b]
            return Bounds(min(corners), max(corners))
        case "remainder" if b.low > 0:
            return Bounds(0, b.high - 1)
        case "bitwise_and" if b.low >= 0:
            return Bounds(0, b.high)
        case "maximum":
            return Bounds(max(a.low, b.low), max(a.high, b.high))
        case "minimum":
            return Bounds(min(a.low, b.low), min(a.high, b.high))
    return None
