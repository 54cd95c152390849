"""Generated kernels on real host threads: no races, no stray accesses, no undefined arithmetic."""

import subprocess

import numpy as np
import pytest

from nnx.compiler.plan import Loop, calls_in
from nnx.kernels.primitives import pad, scatter_add
from nnx.kernels.random import bits
from nnx_cupy.limits import THREADS
from nnx_cupy.tiling import ProductTile, tile
from tests.nnx_cupy.emulation import toolchain
from tests.nnx_cupy.running import code_of, members, named, pure
from tests.nnx_cupy.test_chains import recurrence
from tests.nnx_cupy.test_codegen import matrices, reductions

pytestmark = pytest.mark.cuda_offline


def step(xp, state, inputs):
    """Each way to reduce, with state that reductions read and then replace, and a scatter."""
    x, rows, columns = inputs["x3"], state["rows"], state["columns"]
    changed = {
        "rows": rows + xp.sum(inputs["x1"] * rows[:, None], axis=1),
        "columns": columns + xp.max(x - columns, axis=0),
    }
    ids = bits(xp, state["key"], x.shape[:1]) % 4
    scattered = pad(xp, scatter_add(xp, ids, x, 4), [(1, 1), (0, 2)])
    return changed, (*reductions(xp, *inputs.values()), xp.take(scattered, ids, axis=0))


def reducing():
    state = {"rows": np.zeros(3), "columns": np.zeros(10), "key": np.zeros(2, "int32")}
    return code_of(step, state, matrices(), fuses_rows=False)


def chained():
    """A loop over time, a softmax and both kinds of tile, with sizes that overhang the tiles."""

    def step(xp, xs, u, w, left, right):
        (hs,) = recurrence(xp, xs, u)
        exps = xp.exp(hs[0, ...] @ w.T)
        return exps / xp.sum(exps, axis=1, keepdims=True), left @ right

    shapes = (2, 3, 70), (70, 70), (90, 70), (40, 30, 600), (40, 600, 19)
    code = code_of(pure(step), {}, named(*(np.zeros(shape, "float32") for shape in shapes)))
    chain = max(members(code), key=lambda member: len(member.kernels))
    assert chain.blocks > 1 and chain.shared.offsets and any(type(a) is Loop for a in chain.actions)
    return code


def sanitize(code, sanitizers, edit=str):
    """Run the launches on zeros, with each buffer in an allocation of its own."""
    buffers = {buffer: f"b{i}" for i, buffer in enumerate({*code.plan.given, *code.layout.offsets})}
    lines = [f"char* {name} = new char[{buffer.nbytes}]();" for buffer, name in buffers.items()]
    for launch in code.actions:
        args = ", ".join(
            f"{buffers[buffer]} + {offset * np.dtype(buffer.dtype).itemsize}"
            for buffer, offset, _ in launch.refs
        )
        run = f"launch(run_{code.entries[launch]}, args, {launch.blocks}, {THREADS})"
        lines.append(f"{{ void* args[] = {{{args}}}; if (!{run}) return 2; }}")
    lines += [f"delete[] {name};" for name in buffers.values()]
    source = "\n".join([toolchain.for_host(edit(code.source)), "int main() {", *lines, "}"])
    options = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all", "-pthread"
    program = toolchain.build(source, toolchain.HERE / "threads.cpp", *options)
    settings = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([program], capture_output=True, text=True, env=settings, timeout=250)


def test_the_chained_step_has_both_kinds_of_tile():
    tilings = [tile(call.kernel) for m in members(chained()) for call in calls_in(m.actions)]
    assert {t.shape.direct > 0 for t in tilings if isinstance(t, ProductTile)} == {False, True}


@pytest.mark.parametrize("code", [reducing, chained])
@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_kernels_are_clean(code, sanitizers):
    done = sanitize(code(), sanitizers)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("code", "barrier"),
    [
        (reducing, "all have written"),
        (reducing, "all have read"),
        (chained, "the block's rows are ready for the next kernel"),
        (chained, "the panels have been written"),
        (chained, "the panels have been read"),
        (chained, "the sums have been written"),
    ],
)
def test_a_missing_barrier_is_caught(code, barrier):
    line = f"__syncthreads();  // {barrier}"
    done = sanitize(code(), "thread", lambda source: source.replace(line, ""))
    assert "ThreadSanitizer: data race" in done.stderr


@pytest.mark.parametrize(
    ("code", "check", "unchecked"),
    [(reducing, "if (live)", "if (true)"), (chained, "if (term >= 600)", "if (false)")],
)
def test_a_missing_bound_is_caught(code, check, unchecked):
    done = sanitize(code(), "address", lambda source: source.replace(check, unchecked))
    assert "heap-buffer-overflow" in done.stderr
