"""A run that is interrupted or saved, at any moment, ends as an unbroken one does."""

import collections
import contextlib
import copy
import itertools
import linecache
import os
import shutil
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import nnx
from tests.training.support import assert_same_weights, blobs, classifier

X = np.tile([[1.0], [-1.0]], (4, 1))
OVERSHOOT = {"x": X, "y": X, "validation_data": (X, X / 2)}
"""A `line` has the slope `1 - 0.8**epoch`, so it does best on the validation rows at epoch 3."""


def line(*first):
    layers = [*first, nnx.Dense(1, init="zeros")]
    loss, optimizer = nnx.MeanSquaredError(), nnx.SGD(0.1)
    return nnx.Model(layers, loss=loss, optimizer=optimizer, compile=False, seed=0)


def assert_weights_of_epoch(model, epoch):
    assert model([[1.0]]).item() == pytest.approx(1 - 0.8**epoch, abs=1e-6)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("order", [1, -1], ids=["latest-first", "best-first"])
def test_resuming_from_the_best_epoch_keeps_the_best_file(order):
    def callbacks():
        return [nnx.Checkpoint("latest.st"), nnx.Checkpoint("best.st", monitor="val_loss")][::order]

    line().fit(**OVERSHOOT, epochs=3, callbacks=callbacks())
    nnx.load("latest.st").fit(**OVERSHOOT, epochs=3, callbacks=callbacks())
    assert_weights_of_epoch(nnx.load("best.st"), 3)
    assert_weights_of_epoch(nnx.load("latest.st"), 6)


def test_best_files_of_one_name_in_two_folders_are_both_kept():
    paths = ["here/best.st", "backup/best.st"]
    callbacks = [nnx.Checkpoint(path, monitor="val_loss") for path in paths]
    line().fit(**OVERSHOOT, epochs=6, callbacks=callbacks)
    assert [nnx.load(path).epoch for path in paths] == [3, 3]


@pytest.mark.parametrize("order", [1, -1])
def test_callbacks_that_watch_one_score_keep_their_own_counts(order):
    model = line()
    callbacks = [nnx.ReduceOnPlateau(2, 0.5), nnx.ReduceOnPlateau(100, 0.1)]
    model.fit(**OVERSHOOT, epochs=5, callbacks=callbacks[::order])
    assert model.lr == pytest.approx(0.05)


@pytest.mark.parametrize("order", [1, -1])
def test_two_early_stoppings_on_one_score_resume_with_their_own_counts(order):
    def callbacks():
        # No gain after the first reaches 0.1, so the second stops at epoch 5, and the first at 7.
        stoppings = [nnx.EarlyStopping(4), nnx.EarlyStopping(4, min_delta=0.1)]
        return [*stoppings[::order], nnx.Checkpoint("{epoch}.st")]

    line().fit(**OVERSHOOT, epochs=20, callbacks=callbacks())
    model = nnx.load("4.st")
    model.fit(**OVERSHOOT, epochs=16, callbacks=callbacks())
    assert model.epoch == 5
    assert_weights_of_epoch(model, 3)


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
@pytest.mark.parametrize("reloaded", [False, True], ids=["same-model", "reloaded"])
def test_fine_tuning_on_harder_data_saves_the_new_best(monitor, reloaded):
    model = line()
    model.fit(**OVERSHOOT, epochs=3, callbacks=[nnx.Checkpoint("best.st", monitor=monitor)])
    model = nnx.load("best.st") if reloaded else model
    callbacks = [nnx.Checkpoint("best.st", monitor=monitor)]
    history = model.fit(X, X * 50, epochs=4, validation_data=(X, X * 25), callbacks=callbacks)
    assert nnx.load("best.st").epoch == history.epochs[np.argmin(history[monitor])]


@pytest.mark.parametrize("stopper", ["early-stopping", "function"])
def test_rerunning_a_script_that_stopped_early_trains_no_further(stopper):
    for _ in range(3):
        stop = nnx.EarlyStopping(2) if stopper == "early-stopping" else lambda m, _: m.epoch == 5
        model = nnx.load("latest.st") if Path("latest.st").exists() else line()
        callbacks = [nnx.Checkpoint("latest.st"), stop]
        model.fit(**OVERSHOOT, epochs=20 - model.epoch, callbacks=callbacks)
        assert model.epoch == 5
        assert_weights_of_epoch(model, 3 if stopper == "early-stopping" else 5)


@pytest.mark.parametrize("total", [3, 20], ids=["in-the-last-epoch", "in-the-middle"])
def test_an_epoch_whose_validation_was_interrupted_is_scored_and_shown(total):
    armed, shown = [], []

    @dataclass(frozen=True)
    class InterruptsValidation(nnx.Layer):
        def forward(self, scope, x):
            if armed and not scope.training:
                raise armed.pop()
            return x, lambda dy: dy

    def watch(model, scores):
        shown.append(model.epoch)
        if model.epoch == 2:
            armed.append(KeyboardInterrupt)

    expected = line().fit(**OVERSHOOT, epochs=total, callbacks=[nnx.EarlyStopping(2)])
    model = line(InterruptsValidation())
    with pytest.raises(KeyboardInterrupt):
        model.fit(**OVERSHOOT, epochs=total, callbacks=[watch, nnx.EarlyStopping(2)])
    first = model.history
    assert model.epoch == len(first["loss"]) == 2
    second = model.fit(**OVERSHOOT, epochs=total - 2, callbacks=[watch, nnx.EarlyStopping(2)])
    assert {name: first[name] + second[name] for name in first} == expected
    assert shown == list(expected.epochs)
    assert_weights_of_epoch(model, 3)


def test_callbacks_that_missed_an_epoch_are_shown_it_by_the_next_fit():
    before, after, interrupts = [], [], [KeyboardInterrupt]

    def interrupt(model, scores):
        if model.epoch == 3 and interrupts:
            raise interrupts.pop()

    def callbacks():
        return [
            lambda model, scores: before.append((model.epoch, scores["val_loss"])),
            interrupt,
            lambda model, scores: after.append((model.epoch, scores["val_loss"])),
            nnx.Checkpoint("best.st", monitor="val_loss"),
        ]

    model = line()
    with pytest.raises(KeyboardInterrupt):
        model.fit(**OVERSHOOT, epochs=3, callbacks=callbacks())
    expected = list(enumerate(model.history["val_loss"], 1))
    assert model.epoch == len(expected) == 3
    model.fit(**OVERSHOOT, epochs=0, callbacks=callbacks())
    assert before == after == expected
    assert_weights_of_epoch(nnx.load("best.st"), 3)


@pytest.mark.parametrize("way", ["save", "deepcopy"])
def test_copies_that_a_thread_takes_during_native_steps_resume_exactly(way):
    x, y = blobs(30_000)
    model, copies = classifier(nnx.Dropout(0.1)), []
    model.fit(x, y, batch_size=2)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(model.fit, x, y, epochs=4, batch_size=2)
        while len(copies) < 4:
            wait([training], timeout=0.005)
            if way == "save":
                model.save("saved.st")
            copies.append(nnx.load("saved.st") if way == "save" else copy.deepcopy(model))
        training.result()
    for resumed in copies:
        resumed.fit(x, y, epochs=5 - resumed.epoch, batch_size=2)
        assert_same_weights(resumed, model)


# The property: random callbacks, and a break at a random line of nnx.

PACKAGE = os.path.dirname(nnx.__file__) + os.sep
EPOCHS = 5
MOMENTS = 4
"""How many breaks are tried on each run."""


class Exit(BaseException):
    """Stands for the end of the process, once the model is saved."""


@contextlib.contextmanager
def at_each_line(visit):
    """Call `visit((file, line))` before each line that this thread runs inside nnx."""

    def trace_line(frame, event, arg):
        if event == "line":
            visit((frame.f_code.co_filename, frame.f_lineno))
        return trace_line

    def trace_call(frame, event, arg):
        return trace_line if frame.f_code.co_filename.startswith(PACKAGE) else None

    previous = sys.gettrace()
    sys.settrace(trace_call)
    try:
        yield
    finally:
        sys.settrace(previous)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def takes_signals(place):
    """A trace function can raise between a block and its cleanup, where no signal is handled."""
    return not linecache.getline(*place).lstrip().startswith(("with ", "try:"))


class Own(nnx.Callback):
    """A user's callback, which tells its job while it runs and when `fit` is ending."""

    def __init__(self, job, function):
        self.job, self.function = job, function

    def on_epoch(self, model, scores):
        self.job.in_own_callback = True
        self.job.check_no_save_is_pending()
        try:
            return self.function(model, scores)
        finally:
            self.job.in_own_callback = False

    def on_end(self, model):
        self.job.ending = True
        self.job.check_no_save_is_pending()


class LateSave(BaseException):
    """A thread's save ran on into a user's callback or the end of `fit`, which is another case."""


class FitData:
    """A training script, whose data, options and callbacks are drawn from a seed."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.seed, self.compile = seed, seed == 5
        self.input_shape = 5 if rng.random() < 0.5 else None
        # With labels at random, the validation loss soon stops falling.
        x, (y, other_y) = rng.normal(size=(26, 5)), rng.integers(3, size=(2, 26))
        given = {"validation_data": (x, other_y)}
        self.arguments = {"x": x, "y": y, "batch_size": 10}
        self.arguments |= given if rng.random() < 0.5 else {"validation_split": 0.3}
        self.arguments["class_weight"] = "balanced" if rng.random() < 0.5 else None
        self.patience = 1 + seed % 2
        names = rng.permutation(list(self.all_callbacks())).tolist()
        chances = {"early stopping": 0.8, "stop": 0.3}
        self.names = [name for name in names if seed and rng.random() < chances.get(name, 0.6)]
        if "best gap" in self.names and "add gap" not in self.names:
            self.names.append("add gap")
        if "early stopping" in self.names and "record" not in self.names:
            self.names.append("record")  # to tell when `fit` is ending

    def all_callbacks(self):
        def record(model, scores):
            self.shown[model.epoch] = dict(scores)

        def add_gap(model, scores):
            scores["gap"] = abs(scores["val_loss"] - scores["loss"])

        def set_rate(model, scores):
            if model.epoch == 2:
                model.lr = 0.3

        return {
            "record": Own(self, record),
            "add gap": Own(self, add_gap),
            "set rate": Own(self, set_rate),
            "stop": Own(self, lambda model, scores: model.epoch == 4),
            "early stopping": nnx.EarlyStopping(self.patience),
            "plateau": nnx.ReduceOnPlateau(1),
            "latest": nnx.Checkpoint("run/latest.st"),
            "best": nnx.Checkpoint("run/best.st", monitor="val_loss"),
            "best gap": nnx.Checkpoint("run/gap.st", monitor="gap", mode="min"),
            "numbered": nnx.Checkpoint("run/{epoch}-{val_loss:.3f}.st", every=2),
        }

    def start_afresh(self):
        shutil.rmtree("run", ignore_errors=True)
        self.shown = {}
        return nnx.Model(
            [nnx.Standardize(), nnx.Dense(6), nnx.BatchNorm(), nnx.Dropout(0.2), nnx.Dense(3)],
            loss=nnx.CrossEntropy(),
            optimizer=nnx.Adam(0.2, schedule=nnx.Warmup(3)),
            metrics=["accuracy"],
            input_shape=self.input_shape,
            compile=self.compile,
            seed=self.seed,
        )

    def finish(self, model):
        self.in_own_callback, self.ending, self.saving = False, False, None
        callbacks = self.all_callbacks()
        callbacks = [callbacks[name] for name in self.names]
        return model.fit(**self.arguments, epochs=EPOCHS - model.epoch, callbacks=callbacks)

    def check_no_save_is_pending(self):
        if self.saving is not None:
            raise LateSave

    def outcome(self, model, history):
        def state(model):
            return {"epoch": model.epoch, "lr": model.lr, "weights": model.get_weights()}

        return {
            "model": state(model),
            "history": {name: values for name, values in history.items() if name != "gap"},
            "shown": self.shown,
            "files": {path.name: state(nnx.load(path)) for path in Path("run").glob("*")},
        }


def interrupt(job, model, is_due):
    """Ctrl-C. Like the two ways below, it returns the model to go on with, if its moment came."""

    def visit(place):
        if is_due(place):
            sent.append(place)
            signal.raise_signal(signal.SIGINT)

    sent = []
    try:
        with handling(signal.SIGINT, signal.default_int_handler), at_each_line(visit):
            job.finish(model)
    except KeyboardInterrupt:
        assert sent, "the interrupt was not this test's"
        assert len(model.history.get("loss", [])) == model.epoch
        return model
    assert not sent, "the interrupt was lost"
    return None


def save_in_a_handler(job, model, is_due):
    def save_and_exit(number, frame):
        model.save("saved.st")
        raise Exit

    def visit(place):
        if is_due(place):
            signal.raise_signal(signal.SIGTERM)

    try:
        with handling(signal.SIGTERM, save_and_exit), at_each_line(visit):
            job.finish(model)
    except Exit:
        return nnx.load("saved.st")
    return None


def save_in_a_thread(job, model, is_due):
    def save():
        try:
            model.save("saved.st")
        except Exception as error:
            errors.append(error)

    def visit(place):
        if is_due(place):
            job.saving = thread
            thread.start()
            thread.join(0.1)
        if job.saving is not None:  # training goes on, since the save may be waiting for it
            thread.join(0.0001)
            if not thread.is_alive():
                raise Exit

    thread, errors = threading.Thread(target=save, daemon=True), []
    late = False
    try:
        with at_each_line(visit):
            job.finish(model)
    except Exit:
        pass
    except LateSave:
        late = True
    if job.saving is None:
        return None
    thread.join(60)
    assert not thread.is_alive(), "the save never ended"
    assert errors == []
    return None if late else nnx.load("saved.st")


def depth_in_nnx():
    frames = traceback.walk_stack(sys._getframe())
    return sum(frame.f_code.co_filename.startswith(PACKAGE) for frame, _ in frames)


def is_open(job):
    """Whether a break now must resume exactly. Once `fit` is ending, a new run may start."""
    return not (job.in_own_callback or job.ending)


def nth_visit(job, place, number):
    visits = itertools.count(1)
    return lambda here: here == place and is_open(job) and next(visits) == number


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("way", [interrupt, save_in_a_handler, save_in_a_thread])
def test_a_run_broken_at_a_random_line_ends_as_an_unbroken_one(way, seed):
    job, visits, depths = FitData(seed), collections.Counter(), {}
    model = job.start_afresh()
    expected = job.outcome(model, job.finish(model))

    def count(place):
        if is_open(job):
            visits[place] += 1
            if place not in depths:
                depths[place] = depth_in_nnx()

    model = job.start_afresh()
    with at_each_line(count):  # a second run, which meets the caches as the broken ones will
        job.finish(model)

    # Most lines that run are arithmetic, so favour the outer ones, which steer the run.
    places = sorted(filter(takes_signals, visits))
    odds = np.array([min(visits[place], EPOCHS) / depths[place] ** 2 for place in places])
    rng, tried = np.random.default_rng([seed, len(way.__name__)]), 0
    for index in rng.choice(len(places), 10 * MOMENTS, p=odds / odds.sum()):
        place, model = places[index], job.start_afresh()
        number = rng.integers(visits[place]) + 1
        moment = f"visit {number} of {place[0]}:{place[1]}, with the callbacks {job.names}"
        print(moment)  # shown if the run raises
        resumed = way(job, model, nth_visit(job, place, number))
        if resumed is None:  # how often some lines run depends on the clock
            continue
        first = {name: values[: resumed.epoch] for name, values in model.history.items()}
        second = job.finish(resumed)
        history = {name: first.get(name, []) + second.get(name, []) for name in first | second}
        np.testing.assert_equal(job.outcome(resumed, history), expected, moment)
        tried += 1
        if tried == MOMENTS:
            break
    assert tried == MOMENTS
