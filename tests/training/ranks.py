"""What each rank does in the tests of data-parallel training. Run as `ranks.py SCENARIO`."""

import os
import signal
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from mpi4py import MPI

import nnx
from tests.contract.cases_derived import Latent
from tests.training.support import assert_same_weights, blobs, classifier, regressor

COMM = MPI.COMM_WORLD
RANK, SIZE, LAST = COMM.rank, COMM.size, COMM.rank == COMM.size - 1


def pair(*middle, **options):
    """A model for all ranks, and the same for this process alone."""
    defaults = {"optimizer": nnx.SGD(0.1, 0.9, clip_norm=0.5), "dtype": "float64"}
    alone = defaults | options | {"compile": False}
    return classifier(*middle, comm=COMM, **defaults | options), classifier(*middle, **alone)


def assert_agree(shared, alone, histories=({}, {})):
    assert_same_weights(shared, alone, 1e-9)
    assert_same_weights(shared, COMM.bcast(shared.get_weights()))
    assert histories[0] == COMM.bcast(histories[0])
    for name, values in histories[1].items():
        assert histories[0][name] == pytest.approx(values, abs=1e-9)


def same_rows():
    for middle, rows, options in [
        ((nnx.Dropout(0.3), nnx.Standardize()), 17, {"optimizer": nnx.Adam(0.01, clip_norm=0.5)}),
        ((nnx.BatchNorm(), nnx.Dropout(0.3)), 18, {"penalty": nnx.L2(0.1, per_row=True)}),
        ((nnx.BatchNorm(),), 17, {"compile": False}),
        ((Latent(4),), 17, {}),
    ]:
        models, (x, y) = pair(*middle, metrics=["accuracy"], **options), blobs(rows + 2, "float64")
        settings = {"epochs": 2, "batch_size": 8, "validation_split": 2 / len(x)}
        settings |= {"sample_weight": np.arange(len(x)) % 5 + 1, "class_weight": "balanced"}
        assert_agree(*models, [model.fit(x, y, **settings) for model in models])


def shards():
    x, y = blobs(20, "float64")
    mine = np.split(np.argsort(y), [1, 7][: SIZE - 1])[RANK]  # the first has only one class
    names = np.array(["a", "b", "c"])[y]
    shared, alone = pair(nnx.Standardize(), nnx.BatchNorm())
    options = {"epochs": 2, "batch_size": 20, "class_weight": "balanced"}
    history = shared.fit(x[mine], names[mine], validation_data=(x[mine], names[mine]), **options)
    assert_agree(
        shared, alone, [history, alone.fit(x, names, validation_data=(x, names), **options)]
    )
    assert shared.train_step(x[mine], names[mine]) == pytest.approx(alone.train_step(x, names))
    shared.fit([(x[mine], names[mine])] * 2)
    alone.fit([(x, names)] * 2)
    assert_agree(shared, alone)

    # With no learning, an epoch's loss is that of all the rows, however they fall into batches.
    shared, alone = pair(optimizer=nnx.SGD(0))
    history = shared.fit(x[mine], y[mine], batch_size=6)
    assert history["loss"] == pytest.approx([alone.evaluate(x, y)["loss"]], abs=1e-9)


def shards_that_look_alike():
    x, y = blobs(200, "float64")
    rare = x.copy()
    rare[1] += RANK  # between the rows of a sample
    np.save(f"shard{RANK}.npy", rare)
    for mine in ((rare, y), (x, (y + RANK) % 3), (np.load(f"shard{RANK}.npy", "r"), y)):
        shared, alone = pair(compile=False)
        shared.fit(*mine, batch_size=1000)
        parts = COMM.allgather([np.array(part) for part in mine])
        alone.fit(*map(np.concatenate, zip(*parts, strict=True)), batch_size=1000)
        assert_agree(shared, alone)
    for same in (x, np.load("shard0.npy", "r")):
        assert shared.trainer(same, y, batch_size=100).source.steps == 2


def decisions():
    x, y = blobs(16, "float64")
    shared, alone = pair(seed=RANK, compile=False)
    if shared.is_main:
        for model in (shared, alone):
            model.set_weights({"0.bias": np.ones(7)}, partial=True)
    alone = COMM.bcast(alone)
    options = {"epochs": 50, "batch_size": 8, "validation_data": (x, 2 - y)}
    stoppers = [nnx.EarlyStopping(2)]
    history = shared.fit(x, y, callbacks=stoppers * shared.is_main, **options)
    assert_agree(shared, alone, [history, alone.fit(x, y, callbacks=stoppers, **options)])
    assert shared.epoch == alone.epoch < 50

    # What only some ranks have must not put them at different points.
    shared.fit(x, y, epochs=2, callbacks=[lambda model, scores: None] if LAST else [])
    shared.fit([(x, y, np.ones(len(y)))] if LAST else iter([(x, y)]))
    with pytest.raises(nnx.NnxError, match="different arguments: batch_size"):
        shared.trainer(x, y, batch_size=4 + LAST)

    models = [regressor(optimizer=nnx.SGD(1e6), comm=comm, compile=False) for comm in (COMM, None)]
    messages = set()
    for model in models:
        with pytest.raises(nnx.DivergenceError) as info:
            model.fit(x, y, epochs=9, batch_size=8)
        messages.add(str(info.value))
    assert len(messages) == 1


def refusals():
    x, y = blobs(16)
    model = classifier(comm=COMM, compile=False)

    def fail(model, scores):
        if LAST:
            raise OSError("disk full")

    for attempt, message in [
        (lambda: model.fit(x, y + 5 * LAST), "expected whole labels"),
        (lambda: model.fit(np.where(np.arange(16)[:, None] == 15, np.nan, x), y), "finite"),
        (lambda: model.fit(x, y, callbacks=[fail]), "disk full"),
        (lambda: model.fit(x, y, batch_size=4 + LAST), "different arguments: batch_size"),
        (lambda: model.fit(x + LAST, y, sharded=False), "ranks have different rows"),
        (lambda: model.fit([(x, y)] * (1 + LAST)), "same number of batches"),
        (lambda: classifier(*[nnx.ReLU()] * LAST, comm=COMM).fit(x, y), "different models: layers"),
        (lambda: classifier(comm=COMM, dtype="int8" if LAST else "float32"), "dtype: expected"),
    ]:
        with pytest.raises((nnx.NnxError, OSError), match=message):
            attempt()
    assert np.isfinite(model.fit(x, y)["loss"][0])


def agreement():
    for scenario in (same_rows, shards, shards_that_look_alike, decisions, refusals):
        scenario()


def uncaught_error():
    model = classifier(comm=COMM)
    if LAST:
        raise KeyError("no such file")
    model.fit(*blobs())


def early_exit():
    model = classifier(comm=COMM)
    if not LAST:
        model.fit(*blobs())


@dataclass(frozen=True)
class Fragile(nnx.Layer):
    def forward(self, scope, x):
        return x, lambda dy: {False: dy}[LAST]


def error_in_a_step():
    classifier(Fragile(), comm=COMM, compile=False).fit(*blobs())


def resumable(path, comm, *callbacks):
    """Four epochs in all, going on from the checkpoint if there is one."""
    optimizer = nnx.Adam(0.01, schedule=nnx.Cosine(12))
    if os.path.exists(path):
        model = nnx.load(path, comm=comm)
    else:
        model = classifier(nnx.Dropout(0.3), optimizer=optimizer, dtype="float64", comm=comm)
    callbacks = [*callbacks, nnx.Checkpoint(path)]
    model.fit(*blobs(24, "float64"), epochs=4 - model.epoch, batch_size=8, callbacks=callbacks)


def killed():
    def die(model, scores):
        if LAST and model.epoch == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    resumable("run.safetensors", COMM, die)


def restarted():
    resumable("run.safetensors", COMM)
    resumable(f"unbroken{RANK}.safetensors", None)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    print(f"rank {RANK} finished")
