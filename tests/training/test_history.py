"""Scores that callbacks add, the order of callbacks, mistyped keywords and plots in notebooks."""

import itertools
import subprocess
import sys

import pytest

import nnx
from tests.training.support import ENVIRONMENT, assert_same_weights, blobs, classifier

X, Y = blobs()


def add_distance(model, scores):
    """A score that is best at epoch 3."""
    scores["distance"] = abs(model.epoch - 3)


def test_an_added_score_reaches_history_and_later_callbacks():
    seen = []
    callbacks = [add_distance, lambda model, scores: seen.append(scores.get("distance"))]
    history = classifier(compile=False).fit(X, Y, epochs=4, callbacks=callbacks)
    assert history["distance"] == seen == [2, 1, 0, 1]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_built_in_callbacks_watch_an_added_score_in_any_order(order, tmp_path):
    watch = {"monitor": "distance", "mode": "min"}
    callbacks = [
        add_distance,
        nnx.EarlyStopping(2, **watch),
        nnx.Checkpoint(tmp_path / "{epoch}-{distance:.0f}.st", **watch),
    ]
    model, best = classifier(compile=False), classifier(compile=False)
    model.fit(X, Y, epochs=20, callbacks=[callbacks[i] for i in order])
    best.fit(X, Y, epochs=3)
    assert model.epoch == 5
    assert_same_weights(model, best)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1-2.st", "2-1.st", "3-0.st"]


def test_own_callbacks_run_first_and_checkpoints_last(tmp_path):
    model, path, seen = classifier(compile=False), tmp_path / "latest.st", []
    callbacks = [
        nnx.Checkpoint(path),
        nnx.ReduceOnPlateau(1, 0.5, monitor="distance", mode="min"),
        lambda model, scores: seen.append(model.lr),
        add_distance,
    ]
    model.fit(X, Y, epochs=5, callbacks=callbacks)
    assert seen == [0.01, 0.01, 0.01, 0.01, 0.005]
    assert nnx.load(path).lr == model.lr == 0.0025


@pytest.mark.parametrize(
    ("typo", "meant"),
    [("optimiser", "optimizer"), ("metric", "metrics"), ("standardise_targets", "standardize_")],
)
def test_a_mistyped_keyword_of_model_is_named_with_the_right_one(typo, meant):
    with pytest.raises(nnx.InputError, match=f"{typo}.*{meant}"):
        nnx.Model([nnx.Dense(1)], **{typo: None})


NOTEBOOK = """
from IPython.core.displayhook import DisplayHook
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import publish_display_data
from IPython.utils.capture import capture_output
from traitlets.config import Config

import nnx


class ShowsLastValue(DisplayHook):
    def write_format_data(self, data, metadata=None):
        publish_display_data(data)


class Notebook(InteractiveShell):
    def enable_gui(self, gui=None):
        pass


config = Config({"HistoryManager": {"enabled": False}})
shell = Notebook.instance(config=config, displayhook_class=ShowsLastValue)
with capture_output():
    shell.enable_matplotlib("inline")
model = nnx.Model([nnx.Dense(1)], loss=nnx.Huber(), optimizer=nnx.SGD(), compile=False)
shell.user_ns["history"] = model.fit([[1.0]], [1.0], epochs=2)
for cell in ["history.plot()", "figure = history.plot()", "history.plot()\\nNone"]:
    with capture_output() as captured:
        shell.run_cell(cell).raise_error()
    print(sum("image/png" in output.data for output in captured.outputs))
"""


def test_a_notebook_shows_the_plot_once_wherever_it_is_in_the_cell(tmp_path):
    environment = ENVIRONMENT | {"IPYTHONDIR": str(tmp_path)}
    command = [sys.executable, "-c", NOTEBOOK]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout.split() == ["1", "1", "1"], result.stderr
