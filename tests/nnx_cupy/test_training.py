"""Whole models: changing the backend keyword changes no result."""

import copy
import pickle

import numpy as np
import pytest

import nnx

RNG = np.random.default_rng(0)
ROWS = 45
LABELS, IDS = RNG.integers(0, 3, ROWS), RNG.integers(0, 7, (ROWS, 5))
FEATURES = RNG.normal(size=(ROWS, 6))

DENSE = [nnx.Dense(17), nnx.BatchNorm(), nnx.GELU(), nnx.Dropout(0.2), nnx.Dense(3)]
NETWORKS = {
    "dense": ([nnx.Standardize(), *DENSE], FEATURES, LABELS),
    "cnn": (
        [
            nnx.Conv2D(3, 3, padding="same"),
            nnx.ReLU(),
            nnx.MaxPool2D(2),
            nnx.Flatten(),
            nnx.Dense(3),
        ],
        RNG.integers(0, 4, (ROWS, 6, 6, 2), "uint8"),
        LABELS,
    ),
    "lstm": ([nnx.Embedding(7, 4), nnx.LSTM(6), nnx.Dense(3)], IDS, LABELS),
    "gpt": (
        [
            nnx.Embedding(7, 8),
            nnx.PositionEmbedding(5),
            nnx.TransformerBlock(2, 12, causal=True),
            nnx.Dense(7),
        ],
        IDS,
        np.roll(IDS, 1, axis=1),
    ),
}


def make(layers, backend, dtype="float64", **options):
    optimizer = nnx.AdamW(0.01, eps=1e-4, clip_norm=1.0)
    return nnx.Model(
        layers,
        loss=nnx.CrossEntropy(),
        optimizer=optimizer,
        backend=backend,
        dtype=dtype,
        seed=0,
        **options,
    )


def assert_same_weights(model, reference, tolerance=1e-9):
    weights = model.get_weights()
    for name, expected in reference.get_weights().items():
        np.testing.assert_allclose(weights[name], expected, 0, tolerance, False, name, strict=True)


@pytest.mark.parametrize("library_work", [0, 1 << 40], ids=["cublas", "generated"])
@pytest.mark.parametrize("name", NETWORKS)
def test_many_steps_match_eager_numpy(gpu, name, library_work):
    layers, x, y = NETWORKS[name]
    gpu.library_work = library_work
    models, results = [make(layers, gpu), make(layers, "numpy", compile=False)], []
    for model in models:
        for model.lr in (0.01, 0.03):
            history = model.fit(x, y, epochs=3, batch_size=8, validation_data=(x[:9], y[:9]))
        results.append([*history["loss"], *history["val_loss"], *model(x).ravel()])
    assert_same_weights(*models)
    np.testing.assert_allclose(*results, atol=1e-9)


@pytest.mark.parametrize("compile", [True, False])
def test_every_call_of_a_model_takes_and_gives_device_arrays(gpu, compile):
    model, reference = make(DENSE, gpu, "float32", compile=compile), make(DENSE, "numpy", "float32")
    assert_devices_agree(model, reference)


def assert_devices_agree(model, reference):
    gpu = model.backend
    x, y = gpu.asarray(FEATURES), gpu.asarray(LABELS)
    for each, data in ((model, (x, y)), (reference, (FEATURES, LABELS))):
        each.fit(*data, epochs=2, batch_size=16, validation_split=0.2)
        each.train_step(*data)
    assert_same_weights(model, reference, 1e-4)
    assert model.evaluate(x, y) == pytest.approx(reference.evaluate(FEATURES, LABELS), rel=1e-4)
    for call in ("__call__", "predict", "predict_proba"):
        expected = getattr(reference, call)(FEATURES)
        on_device, on_host = getattr(model, call)(x), getattr(model, call)(FEATURES)
        assert gpu.owns(on_device) and type(on_host) is np.ndarray
        np.testing.assert_allclose([gpu.to_numpy(on_device), on_host], [expected] * 2, atol=1e-4)
    assert all(map(gpu.owns, model.gradients(x, y)[1].values()))
    np.testing.assert_array_equal(gpu.to_numpy(x), FEATURES)


@pytest.mark.cuda_offline
@pytest.mark.parametrize("compile", [True, False])
def test_a_model_on_the_second_gpu_touches_only_that(machine, compile):
    model = make(DENSE, "cupy:1", "float32", compile=compile)
    assert_devices_agree(model, make(DENSE, "numpy", "float32"))


def test_bad_values_on_the_device_are_refused(gpu):
    with pytest.raises(nnx.InputError, match="NaN"):
        make(DENSE, gpu).fit(gpu.asarray(FEATURES * np.nan), LABELS, epochs=1, batch_size=8)
    with pytest.raises(nnx.InputError, match="ids from 0 to 6"):
        make(NETWORKS["lstm"][0], gpu).predict(gpu.asarray(IDS + 1))


def test_training_goes_on_after_a_move_a_copy_or_a_save(gpu, tmp_path):
    model, reference = make(DENSE, "numpy"), make(DENSE, "numpy")

    def saved(model):
        model.save(tmp_path / "model.safetensors")
        return nnx.load(tmp_path / "model.safetensors", backend="cupy")

    moves = [lambda m: m.to("cupy"), copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved]
    for move in moves:
        model = move(model)
        assert model.backend.name == "cupy"
        for each in (model, reference):
            each.fit(FEATURES, LABELS, epochs=1, batch_size=15)
    assert_same_weights(model.to("numpy"), reference)


def test_data_that_does_not_fit_streams_and_gives_the_same_weights(gpu, monkeypatch):
    monkeypatch.setattr(type(gpu), "table_bytes", FEATURES.nbytes)
    x, y = FEATURES, LABELS
    models = [make(DENSE, gpu), make(DENSE, "numpy")]
    for model in models:
        model.fit(x, y, epochs=3, batch_size=5, validation_split=0.2)
    assert_same_weights(*models)


@pytest.mark.cuda_offline
def test_a_model_is_usable_after_running_out_of_memory(emulated, machine):
    layers = [nnx.Dense(2000), nnx.ReLU(), nnx.Dense(3)]
    models = model, _ = make(layers, emulated), make(layers, "numpy")
    for each in models:
        each.fit(FEATURES, LABELS, epochs=1, batch_size=5)
    capacity, machine.capacity = machine.capacity, machine.used + 1_000_000
    with pytest.raises(nnx.BackendError, match="GPU 0 is full"):
        model.fit(np.tile(FEATURES, (9, 1)), np.tile(LABELS, 9), epochs=1, batch_size=400)
    machine.capacity = capacity
    for each in models:
        each.fit(FEATURES, LABELS, epochs=1, batch_size=5)
    assert_same_weights(*models)


@pytest.mark.cuda_offline
def test_an_mnist_step_is_one_graph_of_at_most_20_launches(emulated, machine, monkeypatch):
    from nnx_cupy.program import CudaRun

    layers = [nnx.Dense(256), nnx.ReLU(), nnx.Dense(128), nnx.ReLU(), nnx.Dense(10)]
    model = nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=nnx.Adam(), backend=emulated)
    calls, call = [], CudaRun.__call__

    def counted(run, *inputs, repeat=1):
        for _ in range(repeat):
            machine.counts.clear()
            outputs = call(run, *inputs)
            if inputs:  # and so not the check that the weights are finite
                calls.append(machine.counts.copy())
        return outputs

    monkeypatch.setattr(CudaRun, "__call__", counted)
    model.fit(RNG.random((512, 784), "float32"), RNG.integers(0, 10, 512), epochs=1, batch_size=128)
    first, _, *replayed = calls
    products = first["products"] // 2  # each is rehearsed once
    assert products and first["launches"] + products <= 20
    assert [{*counts} - {"events"} for counts in replayed] == [{"graph launches"}] * 2


@pytest.mark.cuda_offline
def test_a_further_call_of_fit_waits_four_times(emulated, machine):
    """For its place in the epoch, its first step, its other steps and the finite check."""
    model = make(DENSE, emulated)
    for _ in range(2):
        machine.counts.clear()
        model.fit(FEATURES[:40], LABELS[:40], epochs=1, batch_size=20)
    assert machine.counts["waits"] <= 4


@pytest.mark.cuda_offline
@pytest.mark.parametrize("name", NETWORKS)
def test_an_eager_step_waits_only_to_read_its_loss(emulated, machine, name):
    layers, x, y = NETWORKS[name]
    model = make(layers, emulated, compile=False)
    model.fit(x, y, epochs=1, batch_size=ROWS)
    machine.counts.clear()
    model.train_step(x, y)
    assert machine.counts["waits"] == 1
