"""The loop: batches, weights, validation, and going on from where it stopped."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import nnx
from nnx.data import batches, feed
from nnx.runtime.ranks import Ranks
from tests.training.support import (
    assert_same_weights,
    blobs,
    changed_paths,
    classifier,
    eager_and_compiled,
    regressor,
)

X, Y = blobs()


@dataclass(frozen=True)
class Centre(nnx.Layer):
    """Mixes the rows of a training batch, so a filler row would show."""

    def forward(self, scope, x):
        def centre(values):
            return values - scope.xp.mean(values, axis=0) if scope.training else values

        return centre(x), centre


def rows_seen(rows, **options):
    """The numbers of the training rows and of the validation rows, in the order of their use."""
    seen = {True: [], False: []}

    @dataclass(frozen=True)
    class Spy(nnx.Layer):
        def forward(self, scope, x):
            seen[scope.training] += x[:, 0].astype(int).tolist()
            return x * 0, lambda dy: dy

    y = options.pop("y", np.zeros(rows, int))
    model = nnx.Model(
        [Spy(), nnx.Dense(6)],
        loss=nnx.CrossEntropy(),
        optimizer=nnx.SGD(),
        seed=options.pop("seed", 0),
        compile=False,
        input_shape=1,
    )
    seen[True].clear()
    model.fit(np.arange(rows)[:, None], y, **options)
    return seen[True], sorted(set(seen[False]))


@eager_and_compiled
def test_five_calls_of_one_epoch_equal_one_call_of_five(compile):
    optimizer = nnx.Adam(0.01, schedule=nnx.Cosine(20))
    whole, pieces = (
        classifier(nnx.Dropout(0.3), optimizer=optimizer, compile=compile) for _ in range(2)
    )
    options = {"batch_size": 10, "validation_split": 0.2}
    options["callbacks"] = [nnx.ReduceOnPlateau(2, min_delta=1.0)]
    history = whole.fit(X, Y, epochs=5, **options)
    parts = [pieces.fit(X, Y, **options) for _ in range(5)]
    assert_same_weights(whole, pieces)
    assert history == {name: [part[name][0] for part in parts] for name in history}
    assert list(history) == ["loss", "val_loss", "val_accuracy"]
    assert (pieces.epoch, pieces.lr, list(parts[-1].epochs)) == (5, 0.0025, [5])


def test_each_epoch_uses_every_row_once_in_a_new_order():
    seen, _ = rows_seen(23, epochs=2, batch_size=5)
    assert sorted(seen[:23]) == sorted(seen[23:]) == list(range(23))
    assert seen[:23] != seen[23:] != sorted(seen[23:])
    assert rows_seen(23, batch_size=5, shuffle=False)[0] == list(range(23))
    assert rows_seen(23, batch_size=5, seed=1)[0] != seen[:23]


@pytest.mark.parametrize("middle", [nnx.Dropout(0.3), nnx.BatchNorm(), Centre()], ids=repr)
def test_a_short_last_batch_is_an_ordinary_step_on_its_rows(middle):
    x, y = blobs(21, "float64")
    looped = classifier(middle, dtype="float64", optimizer=nnx.SGD(0.1))
    stepped = classifier(middle, dtype="float64", optimizer=nnx.SGD(0.1), compile=False)
    history = looped.fit(x, y, batch_size=8, shuffle=False)
    losses = [stepped.train_step(x[i : i + 8], y[i : i + 8]) for i in (0, 8, 16)]
    assert_same_weights(looped, stepped, 1e-12)
    assert history["loss"] == pytest.approx([np.average(losses, weights=(8, 8, 5))], abs=1e-12)


def test_a_lone_last_row_joins_the_batch_before_if_a_layer_needs_a_variance():
    x, y = blobs(33)
    looped, stepped = (classifier(nnx.BatchNorm(), compile=False) for _ in range(2))
    looped.fit(x, y, batch_size=32, shuffle=False)
    stepped.train_step(x, y)
    assert_same_weights(looped, stepped)
    assert looped.predict(x[:1]).shape == (1,)
    with pytest.raises(nnx.InputError, match=r"layers.1 \(BatchNorm\).*two or more rows"):
        looped.train_step(x[:1], y[:1])


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=4),
    st.integers(1, 50),
    st.booleans(),
    st.booleans(),
)
def test_ranks_take_every_row_once_in_equally_many_steps(counts, batch_size, sharded, statistics):
    taken, steps = [], set()
    orders = np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    for rank, order in enumerate(orders):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, len(counts)
        shards = counts if sharded else [sum(counts)]
        plan = batches.plan(shards, batch_size, ranks, statistics, lambda: not statistics)
        arranged = batches.arrange(order if sharded else np.arange(sum(counts)), plan)
        assert [len(rows) for rows in arranged] == [part.steps * part.rows for part in plan]
        rows = np.concatenate(arranged)
        taken += rows[rows >= 0].tolist()
        steps.add(sum(part.steps for part in plan))
    assert sorted(taken) == list(range(sum(counts)))
    assert len(steps) == 1


def test_validation_rows_are_seeded_and_stratified_and_never_trained_on():
    y = np.repeat(np.arange(6), [10, 10, 10, 10, 10, 1])
    training, validation = rows_seen(51, y=y, validation_split=0.2)
    assert np.bincount(y[validation]).tolist() == [2] * 5
    assert sorted(training + validation) == list(range(51))
    assert rows_seen(51, y=y, validation_split=0.2)[1] == validation
    assert rows_seen(51, y=y, validation_split=0.2, seed=1)[1] != validation
    tail = rows_seen(51, y=y, validation_split=0.2, validation_tail=True)[1]
    assert tail == list(range(41, 51))


def test_validation_scores_are_those_of_evaluate_without_class_weights():
    weights = np.linspace(0.5, 2, len(X))
    model, options = classifier(compile=False), {"class_weight": {0: 5.0}}
    split = model.fit(
        X, Y, sample_weight=weights, validation_split=0.25, validation_tail=True, **options
    )
    assert split["val_loss"] == pytest.approx(
        [model.evaluate(X[48:], Y[48:], weights[48:])["loss"]]
    )
    apart = model.fit(X[:48], Y[:48], validation_data=(X[48:], Y[48:]), **options)
    assert {name: apart[f"val_{name}"][0] for name in ("loss", "accuracy")} == model.evaluate(
        X[48:], Y[48:]
    )


@eager_and_compiled
def test_a_weight_of_two_is_the_row_twice(compile):
    x, y = blobs(20, "float64")
    counts = np.arange(20) % 3
    weighted, repeated = (classifier(dtype="float64", compile=compile) for _ in range(2))
    history = weighted.fit(x, y, epochs=3, sample_weight=counts)
    expected = repeated.fit(x.repeat(counts, axis=0), y.repeat(counts), epochs=3)
    assert_same_weights(weighted, repeated, 1e-12)
    assert history["loss"] == pytest.approx(expected["loss"], abs=1e-12)


@pytest.mark.parametrize("form", ["labels", "one-hot", "names", "binary"])
@pytest.mark.parametrize("balanced", [False, True])
def test_class_weights_are_sample_weights_by_label(form, balanced):
    from sklearn.utils.class_weight import compute_class_weight

    labels = {"names": np.array(["a", "b", "c"])[Y], "binary": Y // 2}.get(form, Y)
    y = np.eye(3)[Y] if form == "one-hot" else labels
    class_weight = "balanced" if balanced else {labels[0].item(): 3.0}
    by_class, by_row = (
        regressor(loss=nnx.BinaryCrossEntropy(), compile=False)
        if form == "binary"
        else classifier(compile=False)
        for _ in range(2)
    )
    extra = np.linspace(1, 2, len(X))
    by_class.fit(X, y, class_weight=class_weight, sample_weight=extra)
    classes, codes = np.unique(labels, return_inverse=True)
    table = compute_class_weight(class_weight, classes=classes, y=labels, sample_weight=extra)
    by_row.fit(X, y, sample_weight=extra * table[codes])
    assert_same_weights(by_class, by_row, 1e-6)


@pytest.mark.parametrize(
    "make", [list, lambda items: lambda: iter(items)], ids=["list", "function"]
)
def test_an_iterable_of_batches_trains_as_the_arrays_do(make):
    arrays, iterated = classifier(), classifier()
    options = {"epochs": 2, "validation_data": (X, Y)}
    expected = arrays.fit(X, Y, shuffle=False, **options)
    history = iterated.fit(make([(X[:32], Y[:32]), (X[32:], Y[32:])]), **options)
    assert_same_weights(arrays, iterated, 1e-6)
    assert history["val_loss"] == pytest.approx(expected["val_loss"])
    assert history["loss"] == pytest.approx(expected["loss"])


def test_bytes_in_a_read_only_memory_map_are_used_where_they_lie(tmp_path):
    pixels = (np.abs(X) * 3).astype(np.uint8)
    np.save(tmp_path / "x.npy", pixels)
    mapped, plain = np.load(tmp_path / "x.npy", mmap_mode="r"), classifier()
    trainer = (model := classifier()).trainer(mapped, Y)
    assert np.shares_memory(trainer.source.feed.tables["x"], mapped)
    trainer.epoch()
    plain.fit(pixels.astype(np.float32), Y)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, scipy.sparse.coo_array])
def test_streamed_data_trains_as_resident_data_does(form, monkeypatch):
    options = {"epochs": 2, "batch_size": 6, "validation_split": 0.3, "class_weight": "balanced"}
    resident, streamed = classifier(), classifier()
    expected = resident.fit(X, Y, **options)
    monkeypatch.setattr(feed, "STREAM_BYTES", 500)
    monkeypatch.setattr(feed, "COPY_BYTES", 500)
    streamed.backend.table_bytes = 1000 if form is np.asarray else None
    assert streamed.trainer(form(X), Y).source.feed.is_chunked
    assert streamed.fit(form(X), Y, **options) == expected
    assert_same_weights(resident, streamed)


def test_a_trainer_follows_a_given_order():
    order = np.random.default_rng(1).permutation(len(X))
    ordered, plain = classifier(), classifier()
    scores = ordered.trainer(X, Y).epoch(order)
    assert plain.fit(X[order], Y[order], shuffle=False)["loss"] == [scores["loss"]]
    assert_same_weights(ordered, plain)
    with pytest.raises(nnx.InputError, match="order: expected 64 row numbers"):
        ordered.trainer(X, Y).epoch(order + 1)


@eager_and_compiled
def test_a_new_rate_applies_at_once_and_keeps_the_moments(compile):
    by_lr, by_optimizer, fresh = (classifier(compile=compile) for _ in range(3))
    for model in (by_lr, by_optimizer, fresh):
        model.fit(X, Y)
    by_lr.lr, by_optimizer.optimizer = 0.003, nnx.Adam(0.003)
    fresh.optimizer = nnx.SGD()
    fresh.optimizer = nnx.Adam(0.003)
    for model in (by_lr, by_optimizer, fresh):
        model.fit(X, Y)
    assert_same_weights(by_lr, by_optimizer)
    assert changed_paths(by_lr.get_weights(), fresh)
    by_lr.lr = 0
    by_lr.fit(X, Y, epochs=10)
    assert_same_weights(by_lr, by_optimizer)


def test_a_new_schedule_starts_from_its_beginning():
    model = regressor(compile=False, dtype="float64", input_shape=5)
    model.fit(X, Y, epochs=3)
    model.optimizer = nnx.SGD(0.1, schedule=nnx.Warmup(4))
    before, (_, grads) = model.get_weights(), model.gradients(X, Y)
    model.train_step(X, Y)
    assert_same_weights(model, {path: before[path] - 0.025 * grads[path] for path in grads}, 1e-15)


@eager_and_compiled
def test_frozen_layers_stop_after_compilation_and_can_start_again(compile):
    model = classifier(nnx.BatchNorm(), optimizer=nnx.AdamW(0.01), compile=compile)
    model.fit(X, Y)
    before = model.get_weights()
    model.freeze(0, 1, "3.bias")
    model.fit(X, Y, epochs=10)
    assert changed_paths(before, model) == model.gradients(X, Y)[1].keys() == {"3.weight"}
    assert model.gradients(X, Y)[0] == pytest.approx(model.evaluate(X, Y)["loss"])
    model.unfreeze()
    model.fit(X, Y)
    assert changed_paths(before, model) == before.keys()


@pytest.mark.parametrize(("kind", "agree"), [(nnx.SGD, True), (nnx.Adam, False)])
@pytest.mark.parametrize("biases", [False, True])
def test_l2_and_weight_decay_agree_under_plain_sgd_only(kind, agree, biases):
    options = {"dtype": "float64", "compile": biases}
    penalised = classifier(optimizer=kind(0.05), penalty=nnx.L2(0.1, biases=biases), **options)
    decayed = classifier(optimizer=kind(0.05, weight_decay=0.1, decay_biases=biases), **options)
    for model in (penalised, decayed):
        model.fit(X, Y, epochs=5)
    gap = max(
        np.abs(w - decayed.get_weights()[k]).max() for k, w in penalised.get_weights().items()
    )
    assert gap < 1e-12 if agree else gap > 0.01


def test_the_penalty_is_in_the_training_loss_but_not_in_evaluation():
    model = classifier(penalty=nnx.L2(0.5, per_row=True), dtype="float64", compile=False)
    squares = sum(np.sum(model.get_weights()[f"{i}.weight"] ** 2) for i in (0, 2))
    expected = model.evaluate(X, Y)["loss"] + 0.25 * squares / (2 * len(X))
    assert model.gradients(X, Y, np.full(len(X), 2))[0] == pytest.approx(expected, abs=1e-12)


def test_a_long_epoch_sums_its_loss_accurately():
    rows = 1 << 19
    model = regressor(optimizer=nnx.SGD(0))
    history = model.fit(np.zeros((rows, 1), np.uint8), np.full(rows, 1.1, np.float32), batch_size=1)
    assert history["loss"] == pytest.approx([1.21], rel=1e-6)


def test_the_bar_shows_only_when_asked_for(capsys):
    model = classifier()
    model.fit(X, Y)
    assert capsys.readouterr() == ("", "")
    model.fit(X, Y, epochs=2, progress=True)
    assert "epoch 3: 100%" in capsys.readouterr().err


def test_history_plots_training_against_validation(tmp_path):
    model = classifier(metrics=["accuracy"], compile=False)
    history = model.fit(X, Y, epochs=3, validation_split=0.2)
    figure = history.plot(tmp_path / "curves.png")
    drawn = [list(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    assert drawn == [history[name] for name in ("loss", "val_loss", "accuracy", "val_accuracy")]
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_freezing_a_place_freezes_the_shared_layer_in_it():
    model = classifier(nnx.Residual([nnx.Shared("block", nnx.Dense(7))]), compile=False)
    model.freeze(1)
    assert {path.partition(".")[0] for path in model.gradients(X, Y)[1]} == {"0", "3"}
    model.unfreeze(1)
    assert model.frozen == ()


@eager_and_compiled
@pytest.mark.parametrize("steps_before", [0, 3])
def test_adam_counts_only_the_steps_that_a_weight_took(compile, steps_before, tmp_path):
    x, y = blobs(dtype="float64")
    model = classifier(dtype="float64", compile=compile)
    expected, moments = model.build(5).get_weights(), {}
    for step in range(steps_before + 8):
        if step == steps_before:
            model.freeze(0)
        if step in (steps_before + 2, steps_before + 6):
            model.save(tmp_path / "model")
            model = nnx.load(tmp_path / "model")
            model.optimizer = nnx.Adam(0.01, clip_norm=1e9)
        if step == steps_before + 4:
            model.unfreeze()
        for path, grad in model.gradients(x, y)[1].items():  # as in the paper, for each weight
            mean, square, t = moments.get(path, (0, 0, 0))
            mean, square, t = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2, t + 1
            expected[path] -= 0.01 * mean / (1 - 0.9**t) / ((square / (1 - 0.999**t)) ** 0.5 + 1e-8)
            moments[path] = mean, square, t
        model.fit(x, y, batch_size=len(x))
    assert_same_weights(model, expected, 1e-10)


def test_the_optimizer_shows_the_current_rate_and_the_metrics_are_fixed():
    model = classifier()
    model.lr = 0.5
    assert model.optimizer == nnx.Adam(0.5)
    with pytest.raises(AttributeError):
        model.metrics = ["mae"]


@dataclass(frozen=True)
class Centred(nnx.Loss):
    """The squared error about its batch's mean, so each row's loss depends on the others."""

    def forward(self, xp, output, target):
        error = output - target - xp.mean(output - target)
        return error * error, 2 * error


def test_a_loss_that_compares_rows_never_sees_filler_rows():
    x, y = blobs(37, "float64")
    compiled, eager = (regressor(loss=Centred(), dtype="float64", compile=c) for c in (True, False))
    assert compiled.fit(x, y)["loss"] == pytest.approx(eager.fit(x, y)["loss"])
    assert_same_weights(compiled, eager, 1e-12)
    assert compiled.evaluate(x, y)["loss"] == pytest.approx(np.var(eager.predict(x) - y))
    x, y = np.tile(x[:32], (37, 1)), np.tile(y[:32], 37)  # more rows than one call takes
    assert compiled.evaluate(x, y)["loss"] == pytest.approx(np.var(eager.predict(x) - y))


@pytest.mark.parametrize("loss", [nnx.CrossEntropy(), nnx.BinaryCrossEntropy()], ids=repr)
def test_balanced_classes_count_neither_padding_nor_weightless_rows(loss):
    def tagger():
        layers = [nnx.Embedding(4, 2, padding_id=0), nnx.Dense(1 + (loss == nnx.CrossEntropy()))]
        return nnx.Model(layers, loss=loss, optimizer=nnx.SGD(1), seed=0, compile=False)

    ids, tags = np.array([[1, 2, 3], [3, 2, 2], [1, 1, 1]]), np.eye(3, dtype=int)
    plain, padded = tagger(), tagger()
    plain.fit(ids[[0, 1, 1]], tags[[0, 1, 1]], class_weight="balanced")
    ids, tags = (np.pad(part, ((0, 0), (0, 4))) for part in (ids, tags))
    padded.fit(ids, tags | [[0], [0], [1]], sample_weight=[1, 2, 0], class_weight="balanced")
    assert_same_weights(padded, plain, 1e-6)
