"""Generated ids are those of the plain model, drawn with the stated chances."""

import numpy as np
import pytest

import nnx
from nnx.errors import DivergenceError, InputError
from nnx_numpy.program import compile_graph
from tests.contract.targets import on_every_target

GPT = [nnx.PositionEmbedding(40), nnx.TransformerBlock(2, 8, causal=True)]
PROMPTS = np.random.default_rng(0).integers(1, 9, (3, 45))


def model_of(layers, padding_id=None, length=3, **options):
    embedding = nnx.Embedding(9, 4, padding_id=padding_id)
    layers = [embedding, *layers, nnx.Dense(9)]
    return nnx.Model(layers, dtype="float64", seed=1, input_shape=length, **options)


def with_chances(chances, padding_id=None):
    model = model_of([], padding_id, compile=False)
    model.set_weights({"1.weight": np.zeros((4, 9)), "1.bias": np.log(chances)}, partial=True)
    return model


@pytest.mark.parametrize(
    ("layers", "given", "context"),
    [
        (GPT, None, 40),
        (GPT, 36, 36),
        ([nnx.LSTM(5, True)], None, 99),
        ([nnx.GRU(5)], None, 99),
        ([nnx.Flatten()], 3, 3),
    ],
    ids=["gpt", "gpt-short-context", "lstm", "last-output", "fixed-window"],
)
@pytest.mark.parametrize("compile", [False, True])
def test_greedy_ids_are_those_of_rerunning_the_model(layers, given, context, compile):
    model, ids = model_of(layers, compile=False), PROMPTS[:, :34]
    got = model_of(layers, compile=compile).generate(ids, 12, temperature=0, context=given)
    for _ in range(12):
        logits = model(ids[:, -context:]).reshape(3, -1, 9)[:, -1]
        ids = np.column_stack([ids, logits.argmax(axis=1)])
    np.testing.assert_array_equal(got, ids[:, 34:])


def test_three_programs_serve_every_length():
    model, before = model_of(GPT), compile_graph.cache_info().misses
    for known, length in [(1, 50), (2, 3), (7, 1), (33, 20), (39, 2), (45, 4)]:
        assert model.generate(PROMPTS[0, :known].tolist(), length).shape == (length,)
    assert compile_graph.cache_info().misses - before <= 3


@pytest.mark.parametrize("layers", [GPT, [nnx.LSTM(5, True)]], ids=["gpt", "lstm"])
def test_prompts_padded_on_the_left_continue_as_they_do_alone(layers):
    model, prompts = model_of(layers, padding_id=0, compile=False), [[0, 0, 5], [3, 4, 1]]
    alone = [model.generate(np.trim_zeros(row), 8, temperature=0) for row in prompts]
    np.testing.assert_array_equal(model.generate(prompts, 8, temperature=0), alone)
    with pytest.raises(InputError, match="on the left"):
        model.generate([[5, 0]], 1)


@pytest.mark.parametrize(
    ("options", "padding_id", "weights"),
    [
        ({}, None, np.arange(1.0, 10)),
        ({"temperature": 0.5, "top_k": 50}, None, np.arange(1.0, 10) ** 2),
        ({"top_k": 2}, None, [0] * 7 + [8, 9]),
        ({"temperature": 1e-9}, None, [0] * 8 + [1]),
        ({"top_k": 2}, 8, [0] * 6 + [7, 8, 0]),
    ],
)
def test_ids_are_drawn_with_the_stated_chances(options, padding_id, weights):
    model = with_chances(np.arange(1.0, 10), padding_id)
    ids = model.generate(np.ones((2000, 1)), 10, seed=0, **options)
    shares, expected = np.bincount(ids.ravel(), minlength=9) / ids.size, weights / np.sum(weights)
    np.testing.assert_allclose(shares, expected, atol=0.01)
    np.testing.assert_array_equal(shares == 0, expected == 0)


@on_every_target
def test_a_seed_draws_the_same_ids_on_every_backend(target):
    options, layers = {"top_k": 4, "temperature": 0.7, "context": 3, "seed": 0}, [nnx.RNN(3)]
    with target.open("float64") as backend:
        model = model_of(layers, 0, backend=backend, compile=target.compiled)
        got = model.generate(PROMPTS[:, :2], 6, **options)
    expected = model_of(layers, 0, compile=False).generate(PROMPTS[:, :2], 6, **options)
    np.testing.assert_array_equal(got, expected)


def test_long_text_goes_on_from_one_call_of_the_program_to_the_next():
    eager, compiled = (model_of([nnx.LSTM(5)], compile=compile) for compile in (False, True))
    assert eager.generate([1], 300, seed=0).tolist() == compiled.generate([1], 300, seed=0).tolist()
    assert eager.generate([1], 0).shape == eager.generate([1], 0, stop=2).shape == (0,)


def test_logits_that_overflow_are_reported():
    model = model_of([nnx.Dense(4)], compile=False)
    model.set_weights({name: 1e200 + 0 * value for name, value in model.get_weights().items()})
    with pytest.raises(DivergenceError, match="not finite"):
        model.generate([1], 3)


def test_a_seed_repeats_and_no_seed_does_not():
    model = with_chances(np.ones(9))
    assert model.generate([1], 30, seed=4).tolist() == model.generate([1], 30, seed=4).tolist()
    assert model.generate([1], 30).tolist() != model.generate([1], 30).tolist()


def test_rows_hold_their_stop_until_the_last_has_drawn_it():
    stopped = with_chances(np.ones(9)).generate([[2]] * 5, 1000, stop=2, seed=0) == 2
    np.testing.assert_array_equal(stopped, np.maximum.accumulate(stopped, axis=1))
    assert stopped[:, -1].all() and not stopped[:, -2].all()


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("hello", {}, "got text"),
        ([], {}, "one or more"),
        ([[1, 2], [3]], {}, "pad rows"),
        ([9], {}, "ids from 0 to 8"),
        ([1.5], {}, "whole ids"),
        ([1], {"temperature": -1}, "temperature must be"),
        ([1], {"top_k": 0}, "top_k must be"),
        ([1], {"stop": 9}, "stop must be"),
    ],
)
def test_bad_requests_are_refused(prompt, options, message):
    with pytest.raises(InputError, match=message):
        model_of([]).generate(prompt, 3, **options)


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        ([nnx.Embedding(3, 3)], None, "no weights"),
        ([nnx.Dense(3)], 3, "start it with an Embedding"),
        ([nnx.Embedding(3, 4)], 3, r"Dense\(3\)"),
        ([nnx.Embedding(3, 3), nnx.Softmax()], 3, "no Softmax"),
    ],
)
def test_only_language_models_generate(layers, shape, message):
    with pytest.raises(InputError, match=message):
        nnx.Model(layers, input_shape=shape).generate([1], 3)
