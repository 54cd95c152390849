"""The blocks of a launch run in no order, so no point may touch an element that another writes."""

from collections import defaultdict

import numpy as np
import pytest

from nnx.compiler import rows
from nnx.compiler.plan import Loop
from nnx.compiler.tracer import trace
from nnx_cupy import launches
from nnx_cupy.code import generate
from nnx_cupy.launches import Launch, Product
from tests.compiler.random_graphs import arrays, random_step
from tests.nnx_cupy.running import code_of, fusing_all, named, pure
from tests.nnx_cupy.test_training import NETWORKS, make

ANYONE = -1
"""Who touches an element in a gather, whose index is not known, or in a scatter's atomic add."""


def touches(call, passes, offsets):
    """For each access: whether it writes, its memory, its bytes, and the point that has each."""
    kernel = call.kernel
    counters = np.indices(kernel.loops, sparse=True)
    points = np.arange(np.prod(kernel.shape, dtype=int))
    points = points.reshape(kernel.shape + (1,) * len(kernel.reduced))
    loads = [(False, value.access) for value in kernel.values if value.op == "load"]
    for writes, access in loads + [(True, store.access) for store in kernel.stores]:
        buffer, offset, moves = call.refs[access.arg]
        size = np.dtype(buffer.dtype).itemsize
        if access.indirect:  # anywhere; the start stands for a table that is too long to list
            elements, who = np.arange(min(buffer.nbytes // size, 4096)), ANYONE
        else:
            offset += access.offset + sum(stride * passes[depth] for depth, stride in moves)
            steps = (s * i for s, i in zip(access.strides, counters, strict=True))
            elements, who = np.asarray(offset + sum(steps)), points
            assert elements.min() >= 0 and elements.max() * size < buffer.nbytes
        memory, start = offsets.get(buffer, (buffer, 0))
        places = start + elements[..., None] * size + np.arange(size)
        places, who = np.broadcast_arrays(places, np.asarray(who)[..., None])
        yield writes, memory, places.ravel(), who.ravel()


def assert_apart(touches):
    """Whoever writes a byte is the only one to touch it."""
    written = defaultdict(list)
    for writes, memory, places, who in touches:
        if writes:
            written[memory].append((places, who))
    for memory, stores in written.items():
        places, who = map(np.concatenate, zip(*stores, strict=True))
        writer = np.full(places.max() + 2, -2)
        writer[places] = who
        for _, _, places, who in (touch for touch in touches if touch[1] == memory):
            others = writer.take(places, mode="clip")
            assert np.all((others == -2) | (others == who)), "a race"


def unrolled(actions, passes):
    """Each action with the passes of the loops around it: the first two, and the last."""
    for action in actions:
        if isinstance(action, Loop):
            for count in {0, min(1, action.length - 1), action.length - 1}:
                yield from unrolled(action.body, (*passes, count))
        else:
            yield action, passes


def assert_launch_has_no_races(launch, outer_passes, layout):
    by_block, first_block = [], 0
    for member in launch.members:
        offsets = {buffer: ("scratch", start) for buffer, start in layout.offsets.items()}
        offsets |= {buffer: ("shared", start) for buffer, start in member.shared.offsets.items()}
        for call, passes in unrolled(member.actions, outer_passes):
            points = int(np.prod(call.kernel.shape))
            # Outside a chain, count each point as a block of its own.
            blocks = member.blocks if call.kernel.block_axes else points
            by_point = []
            for writes, memory, places, who in touches(call, passes, offsets):
                block = np.where(who == ANYONE, ANYONE, who // (points // blocks))
                if memory == "shared":  # each block has its own
                    places = places + np.maximum(block, 0) * member.shared.nbytes
                else:
                    owner = np.where((block == ANYONE) & (blocks > 1), blocks, block.clip(0))
                    by_block.append((writes, memory, places, first_block + owner))
                by_point.append((writes, memory, places, who))
            assert_apart(by_point)  # a barrier lies between one kernel and the next
        first_block += blocks + 1
    assert_apart(by_block)


def assert_no_races(code):
    for action, passes in unrolled(code.actions, ()):
        if isinstance(action, Product):  # cuBLAS cannot work in place
            a, b, c = (action.refs[matrix.arg].buffer for matrix in action.gemm[4:7])
            assert c is not a and c is not b
        elif isinstance(action, Launch):
            assert_launch_has_no_races(action, passes, code.layout)


@pytest.mark.parametrize("library_work", [0, 1 << 40], ids=["cublas", "generated"])
def test_random_graphs(library_work):
    for seed in range(40):
        assert_no_races(code_of(random_step(seed), *arrays(seed, "float32"), library_work))


def test_random_graphs_in_chains():
    for seed in range(40, 100):
        with fusing_all(seed):
            assert_no_races(code_of(random_step(seed), *arrays(seed, "float32"), 1 << 40))


@pytest.mark.parametrize("name", NETWORKS)
def test_training_steps(name, monkeypatch):
    layers, x, y = NETWORKS[name]
    model, steps = make(layers, "numpy", "float32"), []

    def compile(step, state, inputs):
        steps.append(trace(step, state, inputs))
        return model.backend.eager(step, state, inputs)

    monkeypatch.setattr(model.backend, "compile", compile)
    model.fit(x, y, batch_size=8, validation_split=0.2)
    model.train_step(x, y)
    assert len(steps) >= 3
    for graph in steps:
        assert_no_races(generate(graph, 0))
        assert_no_races(generate(graph))
        with fusing_all(seed=1):
            assert_no_races(generate(graph))


def test_a_missing_dependency_is_caught(monkeypatch):
    def step(xp, state, inputs):
        return {"a": state["a"] + 2, "b": xp.flip(state["a"])[:5] + state["b"]}, ()

    monkeypatch.setattr(launches, "_needs", lambda actions: (set() for _ in actions))
    with pytest.raises(AssertionError, match="a race"):
        assert_no_races(code_of(step, {"a": np.zeros(9), "b": np.zeros(5)}, {}))


def test_a_chain_whose_blocks_share_rows_is_caught(monkeypatch):
    def step(xp, x):
        y = xp.exp(x)
        return y, y + xp.flip(y, axis=0)

    monkeypatch.setattr(rows, "run_length", lambda kernel, touch: 1)
    with fusing_all(), pytest.raises(AssertionError, match="a race"):
        assert_no_races(code_of(pure(step), {}, named(np.zeros((12, 5)))))
