"""Early stopping, lowering the rate, and callbacks of the user's own."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import nnx
from tests.training.support import assert_same_weights, blobs, classifier

X, Y = blobs()


def scripted(callback, values, monitor="val_loss"):
    """Train while `callback` sees these scores. Returns the model, its weights and rates."""
    model, weights, rates = classifier(nnx.BatchNorm(), compile=False), [], []

    class Scripted(nnx.Callback):
        on_start, on_end = callback.on_start, callback.on_end

        def on_epoch(self, model, scores):
            weights.append(model.get_weights())
            rates.append(model.lr)
            return callback.on_epoch(model, {monitor: values[model.epoch - 1]})

    model.fit(X, Y, epochs=len(values), callbacks=Scripted())
    return model, weights, rates


@pytest.mark.parametrize(
    ("options", "values", "epochs", "best"),
    [
        ({"patience": 10}, [3, 2, 1, 2, 3], 5, 3),
        ({"patience": 2}, [3, 2, 2, 2, 1, 1], 4, 2),
        ({"patience": 0}, [3, 2, 4, 1], 3, 2),
        ({"patience": 2}, [math.nan, 5, math.nan, math.nan, 1], 4, 2),
        ({"patience": 2, "min_delta": 0.5}, [3, 2.9, 2.8, 1], 3, 3),
        ({"patience": 1, "monitor": "val_accuracy"}, [0.5, 0.7, 0.6, 0.9], 3, 2),
        ({"patience": 1, "restore": False}, [1, 2, 0], 2, 2),
    ],
)
def test_early_stopping_ends_with_the_best_weights_and_statistics(options, values, epochs, best):
    stopper = nnx.EarlyStopping(**options)
    model, weights, _ = scripted(stopper, values, stopper.monitor)
    assert model.epoch == epochs
    assert_same_weights(model, weights[best - 1])


def test_early_stopping_in_fit_restores_the_best_validation_loss_on_each_use():
    stopper = nnx.EarlyStopping(3)
    for seed in (0, 1):
        model, held = classifier(seed=seed), (X[32:], Y[31:-1])
        history = model.fit(X, Y, epochs=200, validation_data=held, callbacks=[stopper])
        assert len(history["loss"]) == stopper.best_epoch + 3
        assert model.evaluate(*held)["loss"] == min(history["val_loss"])


def test_early_stopping_goes_on_from_any_checkpoint_as_the_unbroken_run_does(tmp_path):
    options = {"epochs": 200, "validation_data": (X[32:], Y[31:-1])}
    unbroken, first = classifier(nnx.BatchNorm()), nnx.EarlyStopping(3)
    unbroken.fit(X, Y, callbacks=[first, nnx.Checkpoint(tmp_path / "{epoch}")], **options)
    assert not unbroken.notes
    for epoch in range(first.best_epoch, unbroken.epoch):
        resumed, stopper = nnx.load(tmp_path / str(epoch)), nnx.EarlyStopping(3)
        resumed.fit(X, Y, callbacks=[stopper], **options)
        assert (resumed.epoch, stopper.best_epoch) == (unbroken.epoch, first.best_epoch)
        assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize("monitor", ["loss", "val_loss"])
def test_the_best_score_of_other_rows_is_not_one_to_beat(monitor, tmp_path):
    def fit(model, y, *more):
        watchers = [nnx.EarlyStopping(2, monitor=monitor), nnx.ReduceOnPlateau(2, monitor=monitor)]
        return model.fit(X, y, epochs=9, validation_data=(X, y), callbacks=[*watchers, *more])

    fit(classifier(), Y, nnx.Checkpoint(tmp_path / "model"))
    tuned = nnx.load(tmp_path / "model")
    history = fit(tuned, 2 - Y)
    assert (tuned.epoch, tuned.lr) == (18, 0.01)
    assert tuned.evaluate(X, 2 - Y)["loss"] == history["val_loss"][-1]


def test_the_rate_falls_on_each_plateau_down_to_its_floor():
    rates = scripted(nnx.ReduceOnPlateau(2, 0.5, min_lr=0.003), [3, 3, 2, 2, 2, 2, 2, 2, 2, 2])[2]
    assert rates == [0.01] * 5 + [0.005] * 2 + [0.003] * 3


def test_a_missing_score_names_those_that_exist():
    with pytest.raises(nnx.InputError, match=r"'val_loss' is not among the scores \['loss'\]"):
        classifier().fit(X, Y, callbacks=[nnx.EarlyStopping()])


def test_only_true_stops_and_a_callback_may_use_and_change_the_model():
    def busy(model, scores):
        model.evaluate(X, Y)
        model.freeze(0)
        return model.epoch == 3 or "anything else"

    watched, plain = classifier(), classifier()
    history = watched.fit(X, Y, epochs=9, callbacks=[busy])
    plain.fit(X, Y)
    plain.freeze(0)
    assert history["loss"][1:] == plain.fit(X, Y, epochs=2)["loss"]
    assert_same_weights(watched, plain)


def test_callbacks_serve_a_loop_of_the_users_own(tmp_path):
    model, stopper = classifier(compile=False), nnx.EarlyStopping(2)
    plateau, best = nnx.ReduceOnPlateau(2), nnx.Checkpoint(tmp_path / "best", monitor="val_loss")
    stops, weights = [], []
    for loss in (1.0, 2.0, 3.0):
        model.train_step(X, Y)
        weights.append(model.get_weights())
        stops.append(stopper.on_epoch(model, {"val_loss": loss}))
        for callback in (plateau, best):
            callback.on_epoch(model, {"val_loss": loss})
    assert (stops, model.lr) == ([False, False, True], 0.005)
    assert_same_weights(nnx.load(tmp_path / "best"), weights[0])


def never_gaining():
    return nnx.EarlyStopping(3, monitor="loss", min_delta=99)


def test_a_fit_inside_a_callback_leaves_the_outer_run_as_it_was():
    model = classifier(compile=False)
    callbacks = [lambda model, scores: model.fit(X[:8], Y[:8]), never_gaining()]
    history = model.fit(X, Y, epochs=20, callbacks=callbacks)
    assert len(history["loss"]) == 4
    assert model.history is history


def test_fits_on_two_threads_keep_their_callbacks_apart():
    model, barrier = classifier(compile=False), threading.Barrier(2, timeout=60)

    def epochs(start):
        callbacks = [lambda model, scores: barrier.wait(), never_gaining()]
        return len(model.fit(X[start:], Y[start:], epochs=9, callbacks=callbacks)["loss"])

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(epochs, (0, 1))) == [4, 4]


@pytest.mark.parametrize(
    "form", [lambda x: x[::-1], lambda x: x.astype(float)], ids=["reordered", "float64"]
)
def test_the_same_rows_in_another_form_do_not_replace_the_best_file(form, tmp_path):
    model, best = classifier(compile=False), nnx.Checkpoint(tmp_path / "best", monitor="val_loss")
    model.fit(X, Y, epochs=20, validation_data=(X, Y), callbacks=[best])
    saved = best.path.read_bytes()
    model.fit(
        X, 2 - Y, epochs=3, batch_size=1, validation_data=(form(X), form(Y)), callbacks=[best]
    )
    assert best.path.read_bytes() == saved


def test_a_subclass_may_add_the_score_that_it_watches():
    class Falling(nnx.EarlyStopping):
        def on_epoch(self, model, scores):
            scores["mine"] = -model.epoch
            return super().on_epoch(model, scores)

    callback = Falling(2, monitor="mine", mode="max")
    assert classifier().fit(X, Y, epochs=9, callbacks=[callback])["mine"] == [-1, -2, -3]


def test_a_stored_array_is_saved_and_shared_with_nothing(tmp_path):
    model, callback, counts = classifier(compile=False), nnx.Callback(), np.arange(3)
    callback.store_state(model, {"counts": counts, "name": "mine"})
    counts += 1
    model.save(tmp_path / "model")
    state = callback.load_state(nnx.load(tmp_path / "model"))
    assert (state["counts"].tolist(), state["name"]) == ([0, 1, 2], "mine")
    with pytest.raises(nnx.InputError, match="store text as a tuple"):
        callback.store_state(model, {"names": np.array(["a"])})


def test_a_new_rate_after_an_early_stop_starts_a_new_run(tmp_path):
    callbacks = [never_gaining(), nnx.Checkpoint(tmp_path / "latest")]
    classifier(compile=False).fit(X, Y, epochs=9, callbacks=callbacks)
    model = nnx.load(tmp_path / "latest")
    model.lr = 1e-4
    assert model.fit(X, Y, epochs=9, callbacks=callbacks)["loss"]
