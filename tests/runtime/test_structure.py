"""What tracing finds out about layers, and that a wrapper around a layer hides none of it."""

import math
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest

import nnx
from nnx.arrays import Spec
from nnx.errors import InputError
from nnx.kernels import losses
from nnx.runtime.forward import input_of
from nnx.runtime.structure import keeps_rows_apart
from tests.contract.harness import all_cases
from tests.layers.custom import WRAPPERS, Apply, PReLU, SometimesResidual, draw, structure_of


def facts(structure):
    """All that does not name a path or a class."""
    try:
        structure.check_streams()
        streams = True
    except InputError:
        streams = False
    names = "output_shape ids padding_ids max_steps has_statistics separate_rows masked largest"
    texts = "squashed_by bounded_by faults training_faults scalings"
    return {
        **{name: getattr(structure, name) for name in names.split()},
        **{name: bool(getattr(structure, name)) for name in texts.split()},
        "variables": [variable[:3] for variable in structure.variables.values()],
        "input_dtype": structure.input_dtype("float64"),
        "streams": streams,
    }


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_built_in_layers_are_proved_sound_and_wrappers_hide_nothing(case):
    row_shape = (case.x if isinstance(case.x, tuple) else case.x.shape)[1:]
    structure = structure_of([case.layer], *row_shape)
    assert structure.traced and not structure.faults
    assert structure.separate_rows != structure.has_statistics
    ties_by_path = "tied_to='" in repr(case.layer)
    for wrap in WRAPPERS[1:] if ties_by_path else WRAPPERS:
        assert facts(structure_of([wrap(case.layer)], *row_shape)) == facts(structure)


def test_variables_come_in_the_order_of_their_first_use():
    structure = structure_of([nnx.Standardize(), nnx.Dense(4), nnx.BatchNorm()], 3)
    assert [(path, *variable[:3]) for path, variable in structure.variables.items()] == [
        ("0.measured", False, (1,), "float32"),
        ("0.mean", False, (3,), "float64"),
        ("0.scale", False, (3,), "float32"),
        ("1.weight", True, (3, 4), "float32"),
        ("1.bias", True, (4,), "float32"),
        ("2.weight", True, (4,), "float32"),
        ("2.bias", True, (4,), "float32"),
        ("2.running_mean", False, (4,), "float32"),
        ("2.running_var", False, (4,), "float32"),
    ]
    assert structure.scalings == ("0",)
    assert [(call.path, call.shape) for call in structure.calls] == [
        ("0", (3,)),
        ("1", (4,)),
        ("2", (4,)),
    ]


def test_built_layers_refuse_rows_that_need_other_variables():
    built = structure_of([nnx.Dense(4)], 5, 3).variables
    assert structure_of([nnx.Dense(4)], 9, 3, built=built).output_shape == (9, 4)
    with pytest.raises(InputError, match=r"layers.0 \(Dense\): 'weight' has shape \(3, 4\)"):
        structure_of([nnx.Dense(4)], 5, 2, built=built)
    with pytest.raises(InputError, match="did not exist when the model was built"):
        structure_of([nnx.Dense(4), nnx.Dense(1)], 3, built=built)


def test_long_attention_is_analysed_in_little_memory():
    layers = [nnx.Embedding(50_000, 512, padding_id=0), nnx.TransformerBlock(8, 2048)]
    tracemalloc.start()
    structure = structure_of(layers, 8192)
    known = structure.faults, structure.separate_rows, structure.largest, structure.row_bytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert known[:3] == ((), True, 2 * 8 * 8192**2)
    assert 1 <= known[3] / (4 * 8 * 8192**2) < 3
    assert peak < 20e6


def test_a_layer_that_cannot_be_traced_runs_eagerly_and_proves_nothing():
    layers = [nnx.Embedding(5, 3, padding_id=0), Apply(lambda xp, x: np.tanh(x)), nnx.Dense(2)]
    structure = structure_of(layers, 4)
    assert not structure.traced and not structure.separate_rows and not structure.faults
    assert (structure.output_shape, structure.ids, structure.masked) == ((4, 2), 5, True)
    assert structure.output_mask(np.array([[1, 0, 2, 0]])).tolist() == [[True, False, True, False]]
    assert structure_of([*layers[:2], nnx.Masking()], 4).masked
    assert "scope.mask" in structure_of([layers[0], Apply(lambda xp, x: x.mean(1))], 4).faults[0]


@pytest.mark.parametrize(
    ("pick", "columns"),
    [
        (lambda xp, x: x[:, 1:3], [1, 2]),
        (lambda xp, x: xp.astype(x[:, ::-2], xp.int32), [1, 3]),
        (lambda xp, x: xp.take(x, xp.asarray([3, 0]), axis=1), [0, 3]),
        (lambda xp, x: xp.concat([x[:, :1], x[:, 1:] % 5], axis=1), [0]),
        (lambda xp, x: x[:, :2] + 1, None),
    ],
)
def test_columns_that_reach_a_lookup_unchanged_are_ids(pick, columns):
    structure = structure_of([Apply(pick), nnx.Embedding(5, 2)], 4)
    assert structure.ids is None
    found = [(places.tolist(), count) for places, count in structure.id_columns]
    assert found == ([] if columns is None else [(columns, 5)])


@dataclass(frozen=True)
class WithBackward(nnx.Layer):
    backward: object

    def forward(self, scope, x):
        return x, lambda dy: self.backward(x, dy)


@pytest.mark.parametrize(
    ("layer", "separate"),
    [
        (PReLU(), True),
        (SometimesResidual(nnx.Dense(3)), True),
        (WithBackward(lambda x, dy: -dy * x), True),
        (Apply(lambda xp, x: (x.T * 2).T), True),
        (Apply(lambda xp, x: x - xp.mean(x, axis=0)), False),
        (Apply(lambda xp, x: xp.flip(x, axis=0)), False),
        (Apply(lambda xp, x: x @ x.T @ x), False),
        (Apply(lambda xp, x: xp.reshape(x.T, x.shape)), False),
        (Apply(lambda xp, x: x / x.shape[0]), False),
        (Apply(lambda xp, x: x / xp.sum(xp.ones_like(x))), False),
        (WithBackward(lambda x, dy: dy + 0.1 * x), False),
        (WithBackward(lambda x, dy: dy / x.shape[0]), False),
    ],
)
def test_rows_are_separate_only_if_weightless_ones_change_nothing(layer, separate):
    assert structure_of([nnx.Dense(3), layer, nnx.Dense(2)], 3).separate_rows == separate


@pytest.mark.parametrize(
    ("function", "apart"),
    [
        (losses.squared_error, True),
        (losses.soft_cross_entropy, True),
        (lambda xp, y, t: losses.cross_entropy(xp, y, xp.argmax(t, axis=1)), True),
        (lambda xp, y, t: (y - t, (y - t) / y.shape[0]), False),
        (lambda xp, y, t: (xp.sum(y @ t.T, axis=1),), False),
        (lambda xp, y, t: (y * xp.arange(y.shape[0], dtype=y.dtype)[:, None],), False),
        (lambda xp, y, t: (np.abs(y - t),), False),
    ],
)
def test_functions_of_rows(function, apart):
    assert keeps_rows_apart(function, [Spec((2,), "float32")] * 2) == apart


@pytest.mark.parametrize("wrap", [lambda layer: layer, *WRAPPERS])
@pytest.mark.parametrize("kind", [nnx.Softmax, nnx.Sigmoid])
def test_a_squashed_output_is_found_however_it_is_wrapped(kind, wrap):
    squashed_by = structure_of([nnx.Dense(3), nnx.Tanh(), wrap(kind())], 4).squashed_by
    assert squashed_by.startswith("layers.2") and squashed_by.endswith(f" ({kind.__name__})")
    assert structure_of([nnx.Dense(3), wrap(kind()), nnx.Dense(3)], 4).squashed_by is None
    assert structure_of([nnx.Dense(3), nnx.SiLU()], 4).squashed_by is None


@pytest.mark.parametrize(
    "layer",
    [
        *(nnx.Softplus(), nnx.ReLU(), nnx.Sigmoid(), nnx.Tanh(), nnx.GELU(), nnx.GELU(True)),
        *(nnx.SiLU(), nnx.Softmax(), nnx.Step(), nnx.LSTM(2), nnx.GRU(2, True), nnx.RNN(2)),
        Apply(lambda xp, x: xp.exp(x)),
        Apply(lambda xp, x: x * x + 1),
        Apply(lambda xp, x: xp.where(x > 0, x, xp.expm1(x))),
        Apply(lambda xp, x: xp.concat([x, xp.abs(x)], axis=-1)),
    ],
)
@pytest.mark.parametrize("first", [[], [nnx.Masking()]])
def test_a_bounded_output_names_its_layer(first, layer):
    name = f"layers.2 ({type(layer).__name__})"
    assert structure_of([first, nnx.Dense(3), layer], 5, 2).bounded_by == name
    assert structure_of([first, nnx.Dense(3), layer, nnx.Flatten()], 5, 2).bounded_by == name
    assert structure_of([first, nnx.Dense(3), layer, nnx.Dense(1)], 5, 2).bounded_by is None


@pytest.mark.parametrize(
    "layer",
    [
        *(nnx.LeakyReLU(), PReLU(), nnx.LayerNorm(), nnx.BatchNorm(), nnx.Dropout(0.5)),
        *(nnx.GlobalAveragePool(), nnx.GlobalMaxPool(), nnx.MaxPool1D(2, padding="same")),
        *(nnx.AveragePool1D(), nnx.Conv1D(3, 2, groups=3), nnx.TransformerBlock(1, 2)),
        nnx.Residual([nnx.Dense(3), nnx.ReLU()]),
        nnx.Parallel([nnx.Dense(2), [nnx.Dense(2), nnx.Sigmoid()]], "multiply"),
        Apply(lambda xp, x: 2 * x[:, -1, :] - 1),
    ],
)
def test_an_output_that_can_take_any_value_is_not_bounded(layer):
    assert structure_of([nnx.Dense(3), layer], 5, 2).bounded_by is None


@pytest.mark.parametrize("wrap", [lambda layer: layer, *WRAPPERS])
@pytest.mark.parametrize("mover", [nnx.RandomFlip(), nnx.RandomShift(1)])
@pytest.mark.parametrize(
    ("head", "refused"),
    [
        ([nnx.Conv2D(2, 3, padding="same")], True),
        ([nnx.Conv2D(2, 3, 2), nnx.Flatten(), nnx.Sigmoid()], True),
        ([nnx.Flatten(), nnx.Dense(36), nnx.Reshape((6, 6))], True),
        ([nnx.Conv2D(2, 3), nnx.Flatten(), nnx.Dense(36)], False),
        ([nnx.Conv2D(2, 3), nnx.GlobalAveragePool()], False),
        ([nnx.Conv2D(2, 6), nnx.Flatten()], False),
        ([nnx.Reshape((6, 6)), nnx.LSTM(3)], False),
    ],
)
def test_pixels_are_not_moved_away_from_their_targets(head, refused, mover, wrap):
    structure = structure_of([wrap(mover), *head], 6, 6, 1)
    assert not structure.faults
    assert ["move x and y together" in text for text in structure.training_faults] == [
        True
    ] * refused


@pytest.mark.parametrize(
    ("layer", "streams"),
    [
        (PReLU(), True),
        (Apply(lambda xp, x: x[:, -1, :]), True),
        (SometimesResidual(nnx.Conv1D(3, 2, padding="causal")), True),
        (Apply(lambda xp, x: np.tanh(x)), True),
        (Apply(lambda xp, x: np.cumsum(np.asarray(x), axis=1)), False),
        (Apply(lambda xp, x: x[:, 0, :]), False),
        (Apply(lambda xp, x: x - x[:, -1:, :]), False),
        (Apply(lambda xp, x: x[:, ::2, :]), False),
        (Apply(lambda xp, x: xp.cumulative_sum(x, axis=1)), False),
        (Apply(lambda xp, x: x / math.sqrt(x.shape[1])), False),
        (Apply(lambda xp, x: x + xp.arange(x.shape[1], dtype=x.dtype)[:, None]), False),
    ],
)
def test_a_layer_streams_if_it_needs_no_other_steps(layer, streams):
    structure = structure_of([nnx.Embedding(5, 3), nnx.GRU(3, True), layer, nnx.Dense(5)], 4)
    if streams:
        assert structure.check_streams() is None
    else:
        with pytest.raises(InputError, match=r"layers\.2 \(Apply\): .*scope\.carried"):
            structure.check_streams()


def test_the_input_of_a_layer_comes_with_its_mask_and_no_later_layer_runs():
    structure = structure_of([nnx.Masking(), [nnx.Standardize()], nnx.Dense(1)], 3, 1)
    _, state = draw(structure)
    x = np.array([[[1.7e9 + 1], [0], [1.7e9 + 2]]])
    values, mask = input_of(structure.forward, np, {}, state, x, "1.0")
    assert values.tolist() == x.tolist() and mask.tolist() == [[True, False, True]]
    assert structure.output_mask(x).tolist() == mask.tolist()
