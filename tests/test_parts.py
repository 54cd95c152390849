"""Slices of models, models among layers, and the outputs of inner layers."""

import copy
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import nnx
from tests.contract.cases_derived import Latent
from tests.training.support import assert_same_weights, blobs, changed_paths, eager_and_compiled

X = blobs(20, "float64")[0] * 3 + 7
Y = 100 + 20 * X[:, :2]
EAGER = {"dtype": "float64", "compile": False}
TRAINS = {"loss": nnx.MeanSquaredError(), "optimizer": nnx.Adam(0.01), "seed": 0}
BLOCK = nnx.Shared("block", [nnx.Dense(4), nnx.Tanh()])


def trained(**options):
    """Has layer state, both scalings, shared and tied weights, and an added loss."""
    tied = nnx.Residual([nnx.Dense(4, tied_to="3.weight")])
    layers = [nnx.Standardize(), nnx.Dense(4), BLOCK, nnx.Dense(4), nnx.BatchNorm(), tied, BLOCK]
    layers += [Latent(3), nnx.Dense(2)]
    model = nnx.Model(layers, standardize_targets=True, **TRAINS | EAGER | options)
    model.fit(X, Y, epochs=2)
    return model


@pytest.fixture(scope="module")
def model():
    return trained()


@pytest.mark.parametrize("cut", [1, 2, 3, 6, 7, -1])
def test_the_two_sides_of_a_cut_compute_what_the_model_does(model, cut):
    first, second = model[:cut], model[cut:]
    np.testing.assert_array_equal(first(X), model.activations(X, len(first.layers) - 1))
    np.testing.assert_allclose(second(first(X)), model(X), 1e-12)
    np.testing.assert_allclose(nnx.Model([first, second], **EAGER)(X), model(X), 1e-12)


def test_a_slice_numbers_its_layers_from_zero_and_can_be_sliced_again(model):
    weights, part = model.get_weights(), model[2:][1:3]
    moved = {f"{int(k[0]) - 3}{k[1:]}": w for k, w in weights.items() if k[0] in "34"}
    assert_same_weights(part, moved)
    assert (part.input_shape, part.loss, part.optimizer) == ((4,), None, None)


def test_a_part_is_a_copy_made_at_that_moment():
    source = trained()
    expected, part, outer = source(X), source[:], nnx.Model([source], **EAGER)
    source.fit(X, Y)
    np.testing.assert_array_equal(part(X), expected)
    np.testing.assert_allclose(outer(X), expected, 1e-12)


@eager_and_compiled
def test_a_new_head_trains_on_a_frozen_trunk_and_then_with_it(model, compile):
    before = model.get_weights()
    tuned = nnx.Model([model[:-1], nnx.Dense(1)], dtype="float64", compile=compile, **TRAINS)
    tuned.freeze(0)
    assert "kl" in tuned.fit(X * 2, X[:, 0])
    weights = tuned.get_weights()
    trunk = {path[2:]: w for path, w in weights.items() if path.startswith("0.")}
    assert_same_weights(trunk, model[:-1])
    tuned.unfreeze()
    tuned.freeze("0.2")
    tuned.fit(X, X[:, 0])
    changed = changed_paths(weights, tuned)
    assert {"0.1.weight", "0.4.running_mean"} <= changed
    assert not {"0.0.mean", "0.block.0.weight"} & changed
    assert_same_weights(model, before)


def test_parts_in_containers_and_in_parts_keep_their_own_shared_weights(model):
    other = trained(seed=1)
    both = nnx.Model([nnx.Parallel([model, [other]])], input_shape=5, **TRAINS | EAGER)
    np.testing.assert_allclose(both(X), model(X) + other(X), 1e-12)
    assert nnx.check.gradients(both, X[:4], Y[:4]).passed
    both.fit(X, Y)
    np.testing.assert_allclose(nnx.Model([both], **EAGER)(X), both(X), 1e-12)
    np.testing.assert_array_equal(both[:1](X), both(X))


def test_a_part_works_inside_a_derived_layer(model):
    @dataclass(frozen=True)
    class Doubled(nnx.Layer):
        inner: nnx.Layer

        def forward(self, scope, x):
            return 2 * scope.call("inner", self.inner, x)

    derived = nnx.Model([Doubled(model.as_layer())], **TRAINS | EAGER)
    np.testing.assert_allclose(derived(X), 2 * model(X), 1e-12)
    assert nnx.check.gradients(derived, X[:4], Y[:4]).passed


def test_parts_are_saved_copied_and_pickled_like_any_model(model, tmp_path):
    path, outer = tmp_path / "part.safetensors", nnx.Model([model[:3], model[3:]], **EAGER)
    with pytest.raises(nnx.CheckpointError, match="not built"):
        outer.save(path)
    for unbuilt in (copy.deepcopy(outer), pickle.loads(pickle.dumps(outer))):
        np.testing.assert_allclose(unbuilt(X), model(X), 1e-12)
    for part in (model[:], outer.build(5)):
        part.save(path)
        np.testing.assert_array_equal(nnx.load(path)(X), part(X))


def test_a_slice_from_the_start_checks_the_names_of_columns():
    frame, source = pd.DataFrame(X, columns=list("abcde")), nnx.Model([nnx.Dense(2)], **TRAINS)
    source.fit(frame, Y, epochs=0)
    with pytest.raises(nnx.InputError, match="column"):
        source[:1](frame[list("edcba")])


@eager_and_compiled
def test_activations_are_those_of_evaluation_for_any_number_of_rows(compile):
    layers = [nnx.Dropout(0.5), nnx.Residual([nnx.Dense(5), nnx.Tanh()]), nnx.Dense(1)]
    model = nnx.Model(layers, input_shape=5, dtype="float64", compile=compile)
    x = np.random.default_rng(0).normal(size=(3001, 5))
    for _ in range(2):
        hidden = x @ model.get_weights()["1.0.weight"]
        np.testing.assert_array_equal(model.activations(x[:3], 0), x[:3])
        np.testing.assert_allclose(model.activations(x, "1.1"), np.tanh(hidden), 0, 1e-12)
        model.set_weights({"1.0.weight": np.eye(5)}, partial=True)


@dataclass(frozen=True)
class UsesFullPath(nnx.Layer):
    def forward(self, scope, x):
        return x @ scope.param("/1.weight", (5, 5), lambda rng, shape: np.zeros(shape))


def built(*layers):
    return nnx.Model(layers, input_shape=5, **EAGER)


MISTAKES = {
    r"model\[0:1\]: the model has no weights": lambda model: nnx.Model(model.layers)[:1],
    "layers: the model has no weights": lambda model: nnx.Model([nnx.Model(model.layers)]),
    r"layers.5.0 is tied to '3.weight', which the slice cuts off": lambda model: model[4:],
    "tied to 'block.0.weight', which the slice cuts off": lambda model: built(
        BLOCK, nnx.Dense(5, tied_to="block.0.weight")
    )[1:],
    "cannot renumber": lambda model: built(*[nnx.Dense(5)] * 3, UsesFullPath())[1:],
    "expected a slice": lambda model: model[0],
    "layers in a row": lambda model: model[::2],
    "none of the 9 layers": lambda model: model[20:],
    r"needs '0.weight' of shape \(5, 2\).*\(3, 2\)": lambda model: built(model[-1:]),
    "no layer has the path '3.weight'": lambda model: model.activations(X, "3.weight"),
    "block.0 is called 2 times": lambda model: model.activations(X, "block.0"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(model, message):
    with pytest.raises(nnx.InputError, match=message):
        MISTAKES[message](model)
