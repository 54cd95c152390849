"""The validator refuses each kind of broken graph. The rest of the suite feeds it sound ones."""

import numpy as np
import pytest

from nnx.compiler import build
from nnx.compiler.graph import Graph, node
from nnx.compiler.ops import KINDS
from nnx.compiler.rewrite import rewrite
from nnx.compiler.validator import CHECKS, InvalidGraph, validate
from tests.compiler.running import graph_of

F = "float32"
X = build.placeholder("x", (4, 3), F)
ROW = build.placeholder("row", (3,), F)
IMAGE = build.placeholder("image", (1, 5, 2), F)
IDS = build.placeholder("ids", (4,), "int32")
ZEROS = build.full(0, (4,), "int64")
LOOP = build.scan(lambda c, x: ([build.elementwise("add", c[0], x[0])], c), [ROW], [X], False)


def scan_with(operands=LOOP.inputs, **changes):
    loop = node("scan", operands, (), "bool", LOOP.attr._replace(**changes))
    return build.scan_results(loop)[0]


BROKEN = [
    ("not among", build.placeholder("stray", (), F)),
    ("unknown dtype", node("astype", (X,), X.shape, "complex64")),
    ("48 bytes", node("literal", (), X.shape, F, b"1234")),
    ("axis of integers", node("arange", (), (4,), F)),
    ("2 operand", node("add", (X,), X.shape, F)),
    ("result's shape", node("add", (X, ROW), X.shape, F)),
    ("one dtype", node("add", (IDS, ZEROS), (4,), "int64")),
    ("not defined for int32", node("exp", (IDS,), (4,), "int32")),
    ("should be bool", node("less", (X, X), X.shape, F)),
    ("condition", node("where", (X, X, X), X.shape, F)),
    ("size and dtype", node("reshape", (X,), (13,), F)),
    ("should be", node("broadcast", (X,), (8, 3), F)),
    ("each axis once", node("permute", (X,), (4, 4), F, (0, 0))),
    ("out of bounds", node("slice", (ROW,), (2,), F, ((1, 2),))),
    ("out of bounds", node("slice", (ROW,), (3,), F, ((1, -1),))),
    ("should be", node("windows", (IMAGE,), (1, 4, 3, 2), F, ((1,), (1,)))),
    ("no such axis", node("sum", (X,), X.shape, F, (2,))),
    ("should be", node("max", (X,), (4,), F, (0,))),
    ("do not fit", node("matmul", (X, X), (4, 3), F)),
    ("int64", node("take", (X, IDS), (4, 3), F, 0)),
    ("provably", node("take", (X, build.astype(IDS, "int64")), (4, 3), F, 0)),
    ("boolean scalar", node("guard", (IDS, IDS), (4,), "int32")),
    ("add up", node("concat", (X, X), (9, 3), F, 0)),
    ("should be", node("scatter_add", (ZEROS, X), (2, 4), F)),
    ("without `item`", node("bitwise_and", (LOOP, LOOP), (), "bool")),
    ("should be", node("item", (LOOP,), (3,), F, 1)),
    ("sliced operands", scan_with(length=5)),
    ("carry", scan_with((X, X))),
    ("captures other", scan_with((ROW, X, IDS))),
    ("not among", scan_with(body=LOOP.attr.body._replace(updates=(ROW,)))),
    ("process group", node("all_reduce", (X,), X.shape, F)),
]


def test_every_operation_is_checked():
    assert set(CHECKS) == set(KINDS)


@pytest.mark.parametrize(("problem", "result"), BROKEN)
def test_a_broken_node_is_named(problem, result):
    with pytest.raises(InvalidGraph, match=problem):
        validate(Graph((), (X, ROW, IMAGE, IDS), (), (result,)))


def test_the_state_keeps_its_type():
    with pytest.raises(InvalidGraph, match="updates"):
        validate(Graph((X,), (ROW,), (ROW,), ()))


def test_the_suite_validates_after_each_pass():
    graph = graph_of(lambda xp, x: xp.sin(x) + x, np.zeros(3))
    with pytest.raises(InvalidGraph):
        rewrite(graph, lambda x: build.reduce("sum", x, [0]) if x.op == "sin" else x)
