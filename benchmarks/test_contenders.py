"""The contenders do the same work, and one that does not is caught."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks import tables, worker
from benchmarks.networks import cnn, gpt, lstm, mlp
from benchmarks.race import Arena, Result, check, installed
from benchmarks.store import Row
from benchmarks.suites import SUITES, fitting

CASES = [
    fitting("dense", mlp(5, 7, 6, 3), 9, 1),
    fitting("regression", mlp(5, 7, 2, activation="Tanh", regression=True), 9, 1),
    fitting("layer norm", mlp(5, 7, 3, after=("LayerNorm",)), 9, 1),
    fitting("batch norm", mlp(5, 7, 3, after=("BatchNorm",)), 9, 1),
    fitting("weights", mlp(5, 7, 3), 9, 1, feature="weights"),
    fitting("cnn", cnn(9, 2, (3, 4), 5), 6, 1),
    fitting("lstm", lstm(7, 4, 5, 6), 3, 1),
    fitting("gpt", gpt(7, 8, 2, 2, 12, 5), 3, 1),
]


@pytest.fixture(scope="module")
def arena():
    with Arena() as arena:
        yield arena


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_full_batch_losses_are_equal(arena, case):
    """With one batch an epoch the order of rows cannot matter, before or after an update."""
    case = replace(case, dtype="float64", rounds=1)
    results = arena.race(case, installed(case))
    for name, result in results.items():
        assert not result.error, f"{name}: {result.error}"
        np.testing.assert_allclose(result.answers, results["nnx"].answers, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("losses", [[1.0, 1.0], [0.5, 0.4], [np.nan, 0.9]])
def test_a_contender_that_learns_nothing_or_something_else_is_caught(losses):
    answers = {"nnx": losses, "torch": [1.0, 0.9], "jax": [1.01, 0.91]}
    faults = check(replace(CASES[0], steps=10), {k: np.array(v) for k, v in answers.items()})
    assert list(faults) == ["nnx"]


def test_a_baseline_has_its_own_ratio_and_never_sets_the_lead():
    seconds = {"nnx": 1.0, "nnx-unfused": 1.5, "nnx-cpu": 4.0, "torch": 8.0}
    row = Row(SUITES["training"](gpu=True)[0], {k: Result([v]) for k, v in seconds.items()})
    expected = {"Lead": "8.00×", "Gain from fusion": "1.50×", "Gain over CPU": "4.00×"}
    assert tables.ratios(row) == expected


def test_a_kernel_that_keeps_no_peak_memory_still_gives_times(tmp_path, monkeypatch):
    (tmp_path / "status").write_text("VmRSS:\t1000 kB\n")
    monkeypatch.setattr(worker, "STATUS", tmp_path / "status")
    monkeypatch.setattr(worker, "CLEAR_REFS", tmp_path / "absent" / "clear_refs")
    figures = worker.Session().start(replace(CASES[0], clock="cold"), "nnx", "eager")
    assert figures["first"] > 0 and np.isnan(figures["memory"])


def test_a_failed_peer_never_widens_the_lead():
    results = {"nnx": Result([1.0]), "torch": Result([8.0]), "jax": Result([2.0], error="wrong")}
    assert np.isnan(Row(CASES[0], results).ratio)
    results["jax"].seconds = [9.0]
    assert Row(CASES[0], results).ratio == 8
