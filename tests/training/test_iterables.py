"""Every batch of an iterable is trained on once, whatever the weights and scalings need."""

import itertools

import numpy as np
import pytest

import nnx
from tests.training.support import assert_same_weights, blobs, regressor

X, Y = blobs()
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, len(X))
BATCHES = [(X[i : i + 8], Y[i : i + 8], WEIGHTS[i : i + 8]) for i in range(0, 64, 8)]


class Loader:
    """Keeps its place in itself, so a second pass spoils one that has begun."""

    def __iter__(self):
        self.place = 0
        while self.place < len(BATCHES):
            self.place += 1
            yield BATCHES[self.place - 1]


class Cursor:
    """Its own iterator, which starts again on each `iter`."""

    def __iter__(self):
        self.rest = iter(BATCHES)
        return self

    def __next__(self):
        return next(self.rest)


def trained(batches, *layers, epochs=2):
    model = regressor(*layers, compile=False)
    model.fit(batches, epochs=epochs)
    return model


@pytest.mark.parametrize("layers", [(), (nnx.Standardize(),)], ids=["plain", "scaled"])
def test_a_loader_with_one_cursor_gives_all_its_batches(layers):
    assert_same_weights(trained(Loader(), *layers), trained(lambda: iter(BATCHES), *layers))


def test_a_cursor_that_restarts_gives_no_batch_twice():
    cursor = Cursor()
    assert_same_weights(trained(lambda: cursor), trained(lambda: iter(BATCHES)))


def test_no_batch_of_a_stream_is_used_up_without_training():
    stream = iter(BATCHES)
    trained(lambda: itertools.islice(stream, 3), epochs=1)
    assert len(list(stream)) == 5


def test_weighted_batches_resume_exactly(tmp_path):
    trained(lambda: iter(BATCHES), epochs=1).save(tmp_path / "model")
    resumed = nnx.load(tmp_path / "model")
    resumed.fit(lambda: iter(BATCHES), epochs=2)
    assert_same_weights(resumed, trained(lambda: iter(BATCHES), epochs=3))


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_weights_of_another_size_are_not_divided_by_the_old_mean(factor):
    model, fresh = trained(lambda: iter(BATCHES)), regressor(compile=False, input_shape=5)
    fresh.set_weights(model.get_weights())
    model.fit(lambda: ((x, y, w * factor) for x, y, w in BATCHES))
    fresh.fit(lambda: iter(BATCHES))
    assert_same_weights(model, fresh, 1e-6)


def test_other_batches_are_trained_on_after_an_interrupted_validation():
    calls = []

    def interrupting(xp, output, target):
        calls.append(len(output))
        if calls.count(7) == 1:  # the validation rows
            calls.append(7)
            raise KeyboardInterrupt
        return output[:, 0]

    model, held = regressor(compile=False, metrics=[interrupting]), (X[:7], Y[:7])
    with pytest.raises(KeyboardInterrupt):
        model.fit(BATCHES, validation_data=held)
    before = model.get_weights()["0.weight"]
    model.fit(BATCHES[::-1], validation_data=held)
    assert not np.array_equal(model.get_weights()["0.weight"], before)
