"""Saving needs little memory, what is saved loads, and what cannot be saved never trains."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import nnx
from tests.training.support import ENVIRONMENT, assert_same_weights, blobs, classifier

X, Y = blobs()

SAVE_WITH_LITTLE_MEMORY = """
import resource
import sys
from pathlib import Path

import numpy as np

import nnx

path, spare_copies = sys.argv[1], float(sys.argv[2])
nnx.Model([nnx.Dense(1)], input_shape=1).save(path)
model = nnx.Model(
    [nnx.Dense(2048, init="zeros")], loss=nnx.Huber(), optimizer=nnx.Adam(), compile=False
)
model.train_step(np.ones((1, 2048)), np.ones((1, 2048)))
state_bytes = 3 * 2048 * 2048 * 4  # the weight and Adam's two moments

used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
_, hard = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (used + int(spare_copies * state_bytes), hard))
try:
    model.save(path)
    print("saved")
except MemoryError:
    print("MemoryError")
"""


def save_with_little_memory(path, spare_copies):
    """Replace a small checkpoint with a large one, in a process that has little room to grow."""
    command = [sys.executable, "-c", SAVE_WITH_LITTLE_MEMORY, str(path), str(spare_copies)]
    environment = ENVIRONMENT | {"RUST_BACKTRACE": "0"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads its size from /proc")


@needs_linux
def test_save_needs_room_for_at_most_one_copy_of_the_state(tmp_path):
    assert save_with_little_memory(tmp_path / "model.st", spare_copies=1.5) == "saved"
    weight = nnx.load(tmp_path / "model.st").get_weights()["0.weight"]
    np.testing.assert_allclose(weight[::99], 1e-3, rtol=1e-3)  # Adam's first step is its rate


@needs_linux
@pytest.mark.parametrize("spare_copies", [0.2, 1.1])
def test_a_save_that_runs_out_of_memory_raises_and_keeps_the_old_file(spare_copies, tmp_path):
    outcome = save_with_little_memory(tmp_path / "model.st", spare_copies)
    expected = {"saved": (2048,), "MemoryError": (1,)}[outcome]
    assert nnx.load(tmp_path / "model.st").input_shape == expected
    assert [path.name for path in tmp_path.iterdir()] == ["model.st"]


@pytest.mark.parametrize(
    ("layers", "input_shape"),
    [
        ([nnx.MultiHeadAttention(32)], (2049, 32)),
        ([nnx.Conv1D(1024, 1), nnx.GlobalMaxPool()], (2**17 + 1, 1)),
    ],
    ids=["attention", "convolution"],
)
def test_a_model_with_large_activations_loads_by_default(layers, input_shape, tmp_path):
    model = nnx.Model(layers, input_shape=input_shape)
    model.save(tmp_path / "model.st")
    assert_same_weights(nnx.load(tmp_path / "model.st"), model)


def many_classes():
    classes = [f"catalogue/product/{number:07d}" for number in range(400_000)]
    return len(classes), classes, X[:2, :1], classes[:2]


def long_labels():
    return 2, None, X[:2], np.array(["a" * 5_000_000, "b" * 5_000_000], object)


def long_column_names():
    return 2, None, pd.DataFrame({"a" * 9_000_000: X[:2, 0]}), [0, 1]


@pytest.mark.parametrize("case", [many_classes, long_labels, long_column_names])
def test_a_huge_description_is_saved_or_else_refused_before_training(case, tmp_path):
    outputs, classes, x, y = case()
    model = nnx.Model(
        [nnx.Dense(outputs)],
        loss=nnx.CrossEntropy(),
        optimizer=nnx.SGD(0.1),
        classes=classes,
        input_shape=x.shape[1],
        compile=False,
    )
    before = model.get_weights()
    try:
        model.fit(x, y, callbacks=[nnx.Checkpoint(tmp_path / "model.st")])
    except (nnx.CheckpointError, nnx.InputError):
        assert model.epoch == 0
        assert_same_weights(model, before)
    else:
        loaded = nnx.load(tmp_path / "model.st")
        assert loaded.classes == model.classes
        assert_same_weights(loaded, model)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("{val_loss:.2f}.st", {}, "val_loss"),
        ("{epoch}-{val_accuracy}.st", {}, "val_accuracy"),
        ("{val_los:.2f}.st", {"validation_split": 0.2}, "val_los"),
        ("{loss:03d}.st", {}, "03d"),
    ],
)
def test_a_file_name_that_cannot_be_filled_in_is_refused(name, options, cause, tmp_path):
    model = classifier(compile=False)
    before = model.get_weights()
    with pytest.raises(nnx.InputError, match=cause):
        model.fit(X, Y, callbacks=[nnx.Checkpoint(tmp_path / name)], **options)
    assert_same_weights(model, before)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", [nnx.Checkpoint, nnx.EarlyStopping, nnx.ReduceOnPlateau])
def test_watching_a_score_that_will_never_come_is_refused_before_training(kind, tmp_path):
    model = classifier(compile=False)
    before = model.get_weights()
    first = tmp_path / "best.st" if kind is nnx.Checkpoint else 3
    with pytest.raises(nnx.InputError, match="val_loss"):
        model.fit(X, Y, callbacks=[kind(first, monitor="val_loss")])
    assert_same_weights(model, before)
