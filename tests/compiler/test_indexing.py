"""An index out of range never gives a plausible number, and one in range costs nothing."""

import array_api_strict
import numpy as np
import pytest

import nnx
from nnx.arrays import ANY_ROWS, Spec
from nnx.backend import find_backend
from nnx.compiler.axes import axis_of, follow
from nnx.compiler.bounds import bounds
from nnx.compiler.evaluate import evaluate
from nnx.compiler.tracer import trace
from nnx.kernels.embedding import embed, embed_backward
from nnx.kernels.images import shift
from nnx.kernels.primitives import scan, scatter_add, take_in_range
from tests.compiler.running import as_step, call, graph_of, named, specs
from tests.nnx_cupy.emulation import emulated_gpus

TABLE = np.arange(1.0, 7.0).reshape(3, 2)
GATHERS = {
    "take": lambda xp, x, i: xp.take(x, i, axis=0),
    "take, last axis": lambda xp, x, i: xp.take(x.T, i, axis=-1).T,
    "take_along_axis": lambda xp, x, i: xp.take_along_axis(x, xp.stack([i, i], axis=1), axis=0),
    "brackets": lambda xp, x, i: x[i],
    "two indices": lambda xp, x, i: x[i[:, None], xp.arange(2)],
}
OUT_OF_RANGE = [
    *[("int64", i) for i in (3, -4, 2**62, 2**32, -(2**63))],
    *[("uint64", 2**64 - 1), ("uint8", 255), ("int8", -128), ("int32", 2**31 - 1)],
]
GPU = pytest.mark.cuda_offline
MARKS = {"cpu": (), "gpu": GPU, "eager gpu": GPU}
# In an eager step, brackets are CuPy's own, which wrap round.
on_every_gather = pytest.mark.parametrize(
    ("name", "run"),
    [
        pytest.param(name, way, marks=marks)
        for way, marks in MARKS.items()
        for name in GATHERS
        if way != "eager gpu" or name.startswith("take")
    ],
    indirect=["run"],
)


@pytest.fixture(params=[pytest.param(way, marks=marks) for way, marks in MARKS.items()])
def run(request):
    """`run(function, *arrays)` gives the first result."""
    if request.param == "cpu":
        yield lambda function, *arrays: call(function, *arrays)[0]
        return
    with emulated_gpus():
        gpu = find_backend("cupy")
        make = gpu.compile if request.param == "gpu" else gpu.eager

        def on_gpu(function, *arrays):
            program = make(as_step(function), {}, specs(named(arrays)))
            return gpu.to_numpy(program.bind({}, {})(*arrays)[0])

        yield on_gpu


@on_every_gather
def test_floats_get_nan(name, run):
    got = run(GATHERS[name], TABLE, np.array([0, 2, -1, -3, 3, -4, 2**62, 2**32, -(2**63)]))
    np.testing.assert_array_equal(got[:4], TABLE[[0, 2, -1, -3]])
    assert np.isnan(got[4:]).all()


@pytest.mark.parametrize(("dtype", "index"), OUT_OF_RANGE)
def test_every_dtype_of_index(dtype, index):
    (got,) = call(GATHERS["take"], TABLE, np.array([1, index], dtype))
    np.testing.assert_array_equal(got, [TABLE[1], [np.nan, np.nan]])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_a_float_that_fits_no_index(dtype):
    floats = np.array([2.9, np.nan, np.inf, -np.inf, 1e30, 2.0**32 + 1, -1e30])
    (got,) = call(lambda xp, x, i: xp.take(x, xp.astype(i, dtype)), TABLE[:, 0], floats)
    np.testing.assert_array_equal(got, [5, *[np.nan] * 6])


@on_every_gather
def test_integers_raise(name, run):
    table = TABLE.astype("int32")
    np.testing.assert_array_equal(run(GATHERS[name], table, np.array([1, -1])), table[[1, -1]])
    with pytest.raises(IndexError, match="out of range"):
        run(GATHERS[name], table, np.array([1, 7]))


def scatter(xp, ids, values):
    return scatter_add(xp, ids, values, 3)


def eagerly(xp):
    return lambda f, *arrays: np.asarray(f(xp, *map(xp.asarray, arrays)))


def check_scatter(run):
    np.testing.assert_array_equal(
        run(scatter, np.array([-1, 0, 2]), TABLE), [[3, 4], [0, 0], [6, 8]]
    )
    for index in (3, -4, -(2**63)):
        assert np.isnan(run(scatter, np.array([1, index, 2]), TABLE)).any()
        with pytest.raises(IndexError, match="out of range"):
            run(scatter, np.array([1, index, 2]), TABLE.astype("int32"))


def test_scatter(run):
    check_scatter(run)


@pytest.mark.parametrize("xp", [find_backend("numpy").xp, array_api_strict])
def test_eager_scatter(xp):
    check_scatter(eagerly(xp))


@pytest.mark.parametrize("way", ["compiled", "numpy", "strict"])
def test_four_million_rows_at_one_index(way):
    ways = {
        "compiled": lambda *args: call(*args)[0],
        "numpy": eagerly(find_backend("numpy").xp),
        "strict": eagerly(array_api_strict),
    }
    rows = 4_000_000
    got = ways[way](scatter, np.ones(rows, "int32"), np.full((rows, 1), 0.1, "float32"))
    assert got.dtype == "float32"
    np.testing.assert_allclose(got[:, 0], [0, rows * 0.1, 0], rtol=5e-5)


def test_the_step_that_fails_in_a_loop_changes_no_state():
    def step(xp, state, inputs):
        def body(carry, xs):
            return (carry[0] + xp.take(inputs["table"], state["count"] + xs[0]),), ()

        (total,), _ = scan(xp, body, (state["total"],), (xp.arange(2),))
        return {"count": state["count"] + 1, "total": total}, ()

    state, table = {"count": np.array(0), "total": np.array(0)}, np.array([1, 10, 100])
    program = find_backend("numpy").compile(step, specs(state), specs({"table": table}))
    with pytest.raises(IndexError):
        program.bind(state, {})(table, repeat=5)
    assert (state["count"], state["total"]) == (2, 121)


def test_fit_stops_on_a_custom_layers_bad_index():
    class Pick(nnx.Layer):
        def forward(self, scope, x):
            xp = scope.xp
            return xp.take(x, xp.asarray([7]), axis=1), lambda dy: xp.zeros_like(x)

    with pytest.raises((nnx.DivergenceError, IndexError)):
        model = nnx.Model([Pick(), nnx.Dense(1)], loss=nnx.MeanSquaredError(), optimizer=nnx.SGD())
        model.fit(np.ones((8, 3)), np.ones(8), progress=False)


def test_a_custom_layer_may_look_up_integers():
    class Remap(nnx.Layer):
        def forward(self, scope, x):
            xp = scope.xp
            ids = xp.astype(x, xp.int32)
            return xp.take(xp.asarray([3, 0, 1, 2]), ids, axis=0), lambda dy: None

    def trained(first, ids):
        layers = [first, nnx.Embedding(4, 2), nnx.GlobalAveragePool(), nnx.Dense(1)]
        model = nnx.Model(layers, loss=nnx.MeanSquaredError(), optimizer=nnx.SGD(), seed=0)
        model.fit(ids, np.arange(9.0), batch_size=4, epochs=2, progress=False)
        return model

    class Same(nnx.Layer):
        def forward(self, scope, x):
            return x, lambda dy: None

    ids = np.random.default_rng(0).integers(4, size=(9, 5))
    remapped = (ids + 3) % 4
    model = trained(Remap(), ids)
    np.testing.assert_allclose(
        model.predict(ids), trained(Same(), remapped).predict(remapped), 1e-5
    )
    with pytest.raises((IndexError, nnx.InputError)):
        model.predict(ids + 4)
    graph = graph_of(GATHERS["take"], np.arange(4), ids)
    rows = axis_of(ids.shape, 0)
    assert follow(graph.outputs, {graph.inputs[1]: rows})[graph.outputs[0]] == rows


PROVED = {
    "clip": lambda xp, i: xp.clip(i, 0, 2),
    "remainder": lambda xp, i: i % 3,
    "mask": lambda xp, i: i & 1,
    "where": lambda xp, i: xp.where((i >= 0) & (i < 3), i, 0),
    "arange": lambda xp, i: 2 - xp.arange(6) // 2,
    "literal": lambda xp, i: xp.asarray([2, 0]),
    "argmax": lambda xp, i: xp.argmax(i[:3], keepdims=True),
}


@pytest.mark.parametrize("name", PROVED)
def test_an_index_that_is_proved_goes_straight_to_the_gather(name):
    def both(xp, x, i):
        safe = xp.astype(PROVED[name](xp, i), xp.int64)
        return safe, xp.take(x, safe, axis=0)

    graph = graph_of(both, TABLE.astype("int32"), np.zeros(5, "int32"))
    safe, taken = graph.outputs
    assert taken.inputs == (graph.inputs[0], safe)


@pytest.mark.cuda_offline
def test_eager_cupy_does_not_wait_for_indices_that_were_checked():
    with emulated_gpus() as machine:
        gpu = find_backend("cupy")
        table, rows = gpu.asarray(np.arange(5, 9)), gpu.asarray(np.array([3, 0]))
        waits = machine.counts["waits"]
        taken = take_in_range(gpu.xp, table, rows, axis=0)
        assert machine.counts["waits"] == waits
        assert gpu.to_numpy(taken).tolist() == [8, 5]


def test_tables_are_not_checked():
    inputs = {"table": Spec((ANY_ROWS, 2), "int32"), "rows": Spec((4,), "int64")}
    graph = trace(as_step(GATHERS["take"]), {}, inputs)
    assert graph.outputs[0].inputs == graph.inputs


@pytest.mark.parametrize("dtype", ["uint8", "int64", "float32"])
def test_built_in_kernels_need_no_second_check(dtype):
    def kernels(xp, table, ids, images, moves):
        y = embed(xp, table, ids)
        return y, embed_backward(xp, table, ids, y), shift(xp, images, moves, moves)

    given = TABLE, np.zeros(4, dtype), np.zeros((2, 3, 3, 1)), np.zeros(2, "int32")
    graph = graph_of(kernels, *given)
    nans = [x for x in graph.nodes() if x.op == "where" and x.inputs[2].op == "full"]
    assert sum(np.isnan(x.inputs[2].value) for x in nans) == 1  # that of `embed` itself


def random_integers(xp, rng, pool):
    def pick():
        return pool[rng.integers(len(pool))]

    def constant():
        return int(rng.integers(-128, 128))

    for _ in range(12):
        a, b = pick(), pick() if rng.random() < 0.5 else xp.full_like(pool[0], constant())
        options = [
            *(a + b, a - b, a * b, a // b, a % b, a & b, xp.maximum(a, b), xp.minimum(a, b)),
            xp.where((a >= b) & (a < constant()), a, pick()),
            xp.where((a > constant()) | (a <= b), a, b),
            xp.astype(xp.astype(a, xp.uint8), a.dtype),
            xp.astype(xp.astype(a, xp.int32) * 3, a.dtype),
            xp.astype(a < b, a.dtype),
            xp.clip(a, -3, 9),
            xp.concat([a[:7], b[7:]]),
        ]
        pool.append(options[rng.integers(len(options))])
    return pool


def test_bounds_hold_for_every_input_of_random_expressions():
    every = [x.ravel() for x in np.meshgrid(*[np.arange(-128, 128, dtype="int8")] * 2)]
    for seed in range(60):
        rng = np.random.default_rng(seed)
        graph = graph_of(lambda xp, *pool, rng=rng: random_integers(xp, rng, list(pool)), *every)
        with np.errstate(all="ignore"):
            _, results = evaluate(np, graph, (), every)
        for x, values in zip(graph.outputs, results, strict=True):
            low, high = bounds(x)
            assert low <= values.min() and values.max() <= high, (seed, str(graph))
