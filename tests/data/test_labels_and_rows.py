"""Labels and rows whose meaning depends on the padding, on training, or on a frame's names."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import nnx
from tests.training.support import blobs, classifier, regressor

X, Y = blobs(12)
IDS = np.array([[1, 2, 0], [2, 1, 1]])


def tagger(outputs):
    layers = [nnx.Embedding(3, 4, padding_id=0), nnx.Dense(outputs)]
    return nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=nnx.SGD(), compile=False)


def test_only_training_data_can_show_that_labels_start_at_one():
    with pytest.raises(nnx.InputError, match=r"Model\(classes="):
        classifier(compile=False).evaluate(X, np.arange(12) % 3 + 1)


@pytest.mark.parametrize(("outputs", "classes"), [(2, ("a", "b")), (3, ("PAD", "a", "b"))])
def test_the_label_at_padded_steps_is_a_class_only_if_it_has_an_output(outputs, classes):
    model = tagger(outputs)
    model.fit(IDS, [["a", "b", "PAD"], ["b", "a", "a"]])
    assert model.classes == classes


@pytest.mark.parametrize("label", [-1, np.nan, 7])
def test_a_batch_of_nothing_but_padding_may_hold_any_targets(label):
    assert tagger(2).train_step(0 * IDS, np.full(IDS.shape, label)) == 0


def test_named_tuples_match_columns_whose_names_they_cannot_hold():
    frame = pd.DataFrame(X[:, :3], columns=["sepal length", "class", "width"])
    model = regressor(compile=False)
    model.fit(frame, Y)
    np.testing.assert_array_equal(model(list(frame.itertuples(index=False))), model(frame))
    with pytest.raises(nnx.InputError, match="columns"):
        model(list(frame[["width", "class", "sepal length"]].itertuples(index=False)))


def test_accuracy_is_refused_for_a_loss_that_predicts_no_classes():
    @dataclass(frozen=True)
    class Logistic(nnx.Loss):
        def forward(self, xp, output, target):
            return nnx.BinaryCrossEntropy().forward(xp, output, target)

    with pytest.raises(nnx.InputError, match="give it a method predict"):
        regressor(loss=Logistic(), metrics="accuracy", compile=False).evaluate(X, Y > 0)
