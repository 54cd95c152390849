"""Saving and loading whole models."""

import copy
import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nnx
from nnx.checkpoint.description import known_names
from tests.checkpoint.example import X, Y, assert_same_state, new_model, train
from tests.contract.harness import all_cases
from tests.contract.targets import on_every_target

ROOT = Path(__file__).parents[2]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path, **options):
    model.save(path)
    return nnx.load(path, **options)


def python(script, *args):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "backends"]))}
    script = f"import sys, nnx; from tests.checkpoint.example import *\n{script}"
    subprocess.run([sys.executable, "-c", script, *args], env=environment, check=True)


def test_two_epochs_then_three_in_a_new_process_equal_five(path):
    straight, first = new_model(), new_model()
    train(straight, 5)
    train(first, 2, nnx.Checkpoint(path))
    python("model = nnx.load(sys.argv[1]); train(model, 3); model.save(sys.argv[1])", path)
    assert straight.lr == 0.0025
    assert_same_state(nnx.load(path), straight)


def test_a_run_saved_in_the_middle_of_an_epoch_goes_on_from_there(path):
    def interrupt(steps):
        raise KeyboardInterrupt

    straight, first = new_model(), new_model()
    straight.fit(X, Y, epochs=2, batch_size=14)
    with pytest.raises(KeyboardInterrupt):
        first.trainer(X, Y, batch_size=14).train(tick=interrupt)
    resumed = reloaded(first, path)
    assert 0 < resumed.network.variables.loop("batch") < 5
    resumed.fit(X, Y, epochs=2, batch_size=14)
    assert_same_state(resumed, straight)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_save_killed_at_a_hundred_random_moments_always_leaves_a_file_that_loads(path):
    script = """
import os, random, signal, time
path, seen = sys.argv[1], set()
model = nnx.Model([nnx.Dense(300)], input_shape=300, compile=False)
model.save(path)
random.seed(0)
for attempt in range(100):
    child = os.fork()
    while not child:
        model.set_weights({"0.bias": np.full(300, attempt + 1)}, partial=True)
        model.save(path)
    time.sleep(random.uniform(0, 0.02))
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
    seen.add(nnx.load(path).get_weights()["0.bias"][0])
assert len(seen) > 1, "no child lived long enough to save"
"""
    python(script, path)


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_layer_comes_back_with_its_variables(case, path):
    x, params, state, _ = case.arrays("float32")
    model = nnx.Model([case.layer], input_shape=x.shape[1:], compile=False)
    model.set_weights(params | state)
    loaded = reloaded(model, path)
    assert_same_state(loaded, model)
    np.testing.assert_array_equal(loaded(x), model(x))


@nnx.register
def fourth_power(xp, output, target):
    return (output - target) ** 4


RECIPES = [
    (nnx.CrossEntropy(label_smoothing=0.1, ignore_index=-1), nnx.SGD(0.1, 0.9, nesterov=True)),
    (nnx.BinaryCrossEntropy(0.1), nnx.Adam(beta1=0.8, schedule=nnx.StepDecay(2, 0.5))),
    (nnx.MeanSquaredError(), nnx.AdamW(clip_norm=1, schedule=nnx.Cosine(9, 0.1))),
    (nnx.MeanAbsoluteError(), nnx.RMSprop(momentum=0.5, schedule=nnx.Warmup(4))),
    (nnx.Huber(0.5), nnx.SGD(0.1, weight_decay=0.1, clip_value=0.01)),
    (nnx.Quantile((0.1, 0.9)), nnx.Adam()),
    (nnx.Gaussian(), nnx.Adam()),
    (nnx.Poisson(), nnx.Adam()),
    (nnx.LossFunction(fourth_power), nnx.Adam()),
]


@pytest.mark.parametrize(("loss", "optimizer"), RECIPES, ids=lambda part: type(part).__name__)
def test_every_loss_optimizer_and_schedule_trains_on_as_it_would_have(loss, optimizer, path):
    one_column = isinstance(loss, nnx.CrossEntropy | nnx.Quantile | nnx.Gaussian)
    y = (X[:, 0] if one_column else X[:, :2]) > 0
    scaled = not (loss.takes_logits or isinstance(loss, nnx.Gaussian | nnx.Poisson))
    options = {"penalty": nnx.L2(0.1), "standardize_targets": scaled}
    model = nnx.Model([nnx.Dense(2)], loss=loss, optimizer=optimizer, compile=False, **options)
    model.fit(X, y)
    loaded = reloaded(model, path)
    assert loaded.fit(X, y) == model.fit(X, y)
    assert_same_state(loaded, model)


def test_the_recipes_above_leave_out_nothing_built_in():
    used = {type(part) for loss, by in RECIPES for part in (loss, by, by.schedule)}
    built_in = [cls for name, cls in known_names().items() if name.startswith("nnx.")]
    parts = {c for c in built_in if c.__module__.startswith(("nnx.losses", "nnx.optim"))}
    assert parts - used == {nnx.Optimizer, nnx.L2}


def test_nested_frozen_shared_and_tied_layers_keep_their_roles(path):
    block = nnx.Shared("block", nnx.Dense(4))
    layers = [[nnx.Dense(4), [block, nnx.Tanh()]], [[block]], nnx.Dense(5, tied_to="0.0.weight")]
    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.Adam(), "input_shape": 5}
    model = nnx.Model(layers, compile=False, **options)
    model.freeze("0.0")
    before, loaded = model.get_weights(), reloaded(model, path)
    for each in (model, loaded):
        each.fit(X, X)
    assert_same_state(loaded, model)
    changed = {name for name, x in loaded.get_weights().items() if (x != before[name]).any()}
    assert changed == {"block.weight", "block.bias", "2.bias"}


def test_columns_labels_and_notes_are_kept(path):
    table, model = pd.DataFrame(X, columns=list("abcde")), new_model(compile=False)
    model.fit(table, Y)
    model.notes["best"] = float("inf")
    loaded = reloaded(model, path)
    assert loaded.notes == model.notes
    np.testing.assert_array_equal(loaded.predict(table), model.predict(table))
    with pytest.raises(nnx.InputError, match="another order"):
        loaded.predict(table[list("bacde")])


def test_a_model_with_no_weights_yet_comes_back_with_its_seed(path):
    model = nnx.Model([nnx.Dense(2)], compile=False)
    np.testing.assert_array_equal(reloaded(model, path)(X), model(X))


@on_every_target
def test_a_file_moves_between_backends(target, path):
    model = new_model(compile=False)
    train(model, 1)
    # A backend without float64 would round the statistics that Standardize keeps in it.
    weights = model.get_weights()
    model.set_weights({name: x.astype(np.float32) for name, x in weights.items()})
    with target.open("float32") as backend:
        moved = reloaded(model, path, backend=backend, compile=target.compiled)
        np.testing.assert_allclose(moved.predict_proba(X), model.predict_proba(X), atol=1e-5)
        moved.save(path)
    assert_same_state(nnx.load(path), model, same_dtypes=target.name != "jax")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_trains_like_the_original_and_apart_from_it(clone):
    model = new_model()
    train(model, 1)
    twin, before = clone(model), model.get_weights()["2.weight"]
    train(twin, 1)
    np.testing.assert_array_equal(model.get_weights()["2.weight"], before)
    train(model, 1)
    assert (model.get_weights()["2.weight"] != before).all()
    assert_same_state(twin, model)


@dataclasses.dataclass(frozen=True)
class Sorted(nnx.Layer):
    """Calls NumPy itself, so it cannot be traced."""

    def forward(self, scope, x):
        return np.sort(x), lambda dy: dy


@nnx.register
@dataclasses.dataclass(frozen=True)
class RegisteredSorted(Sorted):
    pass


def test_custom_layers_are_supplied_or_registered(path):
    layers = [Sorted(), nnx.Dense(2, init=lambda rng, shape: np.ones(shape)), RegisteredSorted()]
    model = nnx.Model(layers, input_shape=5, compile=False)
    np.testing.assert_array_equal(reloaded(model, path, custom=[Sorted])(X), model(X))
    with pytest.raises(nnx.CheckpointError, match=r"layers\.0: 'Sorted' is a custom class"):
        nnx.load(path)


def test_a_custom_function_is_asked_for_when_it_is_needed(path):
    def halving(xp, step):
        return xp.exp(-0.7 * step)

    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.1, schedule=halving)}
    model = nnx.Model([nnx.Dense(5)], input_shape=5, compile=False, **options)
    loaded = reloaded(model, path)
    np.testing.assert_array_equal(loaded(X), model(X))
    with pytest.raises(nnx.CheckpointError, match="needs the function 'halving'"):
        loaded.fit(X, X)
    assert nnx.load(path, custom=[halving]).fit(X, X) == model.fit(X, X)


def test_the_callback_saves_every_few_epochs(tmp_path):
    train(new_model(), 5, nnx.Checkpoint(tmp_path / "{epoch}.safetensors", every=2))
    assert {file.stem: nnx.load(file).epoch for file in tmp_path.iterdir()} == {"2": 2, "4": 4}


def test_the_callback_keeps_the_best_file_through_a_resumed_run(path):
    model, best = new_model(), nnx.Checkpoint(path, monitor="val_loss")
    history = train(model, 3, best)
    resumed = nnx.load(path)
    assert resumed.epoch == 1 + np.argmin(history["val_loss"])
    resumed.set_weights({"2.bias": [50, 0, 0]}, partial=True)
    saved = path.read_bytes()
    train(resumed, 1, best)
    assert path.read_bytes() == saved


def test_the_callback_refuses_a_model_that_cannot_be_saved_before_it_trains(path):
    @dataclasses.dataclass(frozen=True)
    class Holder(Sorted):
        values: object

    options = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.SGD(0.1), "compile": False}
    model = nnx.Model([Holder({1, 2}), nnx.Dense(5)], **options)
    with pytest.raises(nnx.CheckpointError, match=r"layers\.0\.values: cannot save"):
        model.fit(X, X, callbacks=[nnx.Checkpoint(path)])
    assert model.epoch == 0


def test_the_callback_fills_in_formats_and_checks_its_folder_before_training(tmp_path):
    model = new_model()
    loss = model.fit(X, Y, callbacks=nnx.Checkpoint(tmp_path / "{epoch:02d}-{loss:.1f}{x}"))["loss"]
    (file,) = tmp_path.iterdir()
    assert file.name == f"01-{loss[0]:.1f}{{x}}"
    with pytest.raises(nnx.InputError, match="can be written to"):
        model.fit(X, Y, callbacks=nnx.Checkpoint(file / "model"))
    assert model.epoch == 1
