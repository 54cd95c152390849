"""Runs a step on a given backend, compiled, and holds it against eager NumPy."""

import contextlib
import random

import numpy as np
import pytest

from nnx.arrays import Spec
from nnx.compiler.guards import without_guards
from nnx.compiler.plan import flatten
from nnx.compiler.tracer import trace
from nnx_cupy import limits, tiling
from nnx_cupy.code import generate
from nnx_cupy.launches import Launch
from nnx_cupy.limits import LIBRARY_WORK
from tests.contract.targets import EAGER, Target


def compiled(backend):
    return Target("compiled", lambda dtype: contextlib.nullcontext(backend), compiled=True)


def assert_agrees(backend, step, state, inputs, repeat=1, tolerance=1e-10):
    got, expected = (t.run(step, state, inputs, None, repeat) for t in (compiled(backend), EAGER))
    pairs = zip([*got[0].values(), *got[1]], [*expected[0].values(), *expected[1]], strict=True)
    for i, (ours, theirs) in enumerate(pairs):
        options = {"err_msg": f"result {i}", "strict": True}
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, **options)
        else:
            np.testing.assert_array_equal(ours, theirs, **options)


def pure(function):
    """`function(xp, *inputs) -> outputs` as a step."""
    return lambda xp, state, inputs: ({}, tuple(function(xp, *inputs.values())))


def named(*arrays):
    return {f"x{i}": array for i, array in enumerate(arrays)}


def code_of(step, state, inputs, library_work=LIBRARY_WORK, fuses_rows=True):
    specs = (
        {k: Spec(x.shape, x.dtype.name) for k, x in group.items()} for group in (state, inputs)
    )
    return generate(without_guards(trace(step, *specs)), library_work, fuses_rows)


def members(code):
    launches = (action for action, _ in flatten(code.actions) if isinstance(action, Launch))
    return [member for launch in launches for member in launch.members]


@contextlib.contextmanager
def fusing_all(seed=0):
    """Have small steps compile as large ones would: in chains of many blocks, with any tiles."""
    every_tiling = tiling.tilings

    def one_at_random(kernel):
        lanes, *tiles = every_tiling(kernel)
        tiles = [tile for tile in tiles if tile.tiles * kernel.blocks <= 64]  # quick to emulate
        chosen = random.Random(f"{seed} {kernel.loops}").choice(tiles or [lanes])
        # Many blocks are best, up to a point, and any chain beats another launch.
        return [chosen._replace(cycles=1 + abs(kernel.blocks - 6))]

    caches = tiling.tile, generate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "tilings", one_at_random)
        patch.setattr(limits, "LAUNCH_CYCLES", [1e9, 6][seed % 2])  # 6 is too few for one block
        try:
            for cache in caches:
                cache.cache_clear()
            yield
        finally:
            for cache in caches:
                cache.cache_clear()
