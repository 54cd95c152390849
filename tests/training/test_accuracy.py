"""Known problems are solved as well as they should be, and the examples run."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest

import nnx
from tests.training.support import ENVIRONMENT, ROOT


def output_of(*arguments, folder):
    command = [sys.executable, *arguments]
    result = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("seed", range(3))
def test_xor(seed):
    x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    layers = [nnx.Dense(8, init="he"), nnx.ReLU(), nnx.Dense(1, init="he")]
    model = nnx.Model(layers, loss=nnx.BinaryCrossEntropy(), optimizer=nnx.SGD(0.1), seed=seed)
    model.fit(x, y, epochs=5000, batch_size=4)
    assert model.predict(x).tolist() == y


@pytest.mark.data
def test_mnist(flat_mnist):
    x, y, x_test, y_test = flat_mnist
    layers = [nnx.Dense(256), nnx.ReLU(), nnx.Dense(128), nnx.ReLU(), nnx.Dense(10)]
    model = nnx.Model(layers, loss=nnx.CrossEntropy(), optimizer=nnx.Adam(), seed=0)
    model.fit(x, y, epochs=8, batch_size=128)
    assert model.evaluate(x_test, y_test)["accuracy"] >= 0.975


@pytest.mark.data
def test_bigrams_come_near_their_optimum(data_folder):
    text = "`" + "`".join((data_folder / "names.txt").read_text().split()) + "`"
    first, second = (np.array(list(itertools.pairwise(text.encode()))) - ord("`")).T
    x, optimizer = np.eye(27, dtype=np.uint8)[first], nnx.Adam(0.05, schedule=nnx.Cosine(2230))
    model = nnx.Model([nnx.Dense(27, False)], loss=nnx.CrossEntropy(), optimizer=optimizer, seed=0)
    model.fit(x, second, epochs=5, batch_size=512)
    assert 2.454 < model.evaluate(x, second)["loss"] < 2.46


def test_the_demo_learns_digits_and_draws_them(tmp_path):
    text = output_of(ROOT / "docs/examples/digits.py", folder=tmp_path)
    assert float(re.search(r"Test accuracy: ([\d.]+)%", text)[1]) > 96
    assert (tmp_path / "digits.png").exists()


@pytest.mark.data
def test_each_cure_for_overfitting_improves_the_test_score(data_folder, tmp_path):
    script, data = ROOT / "docs/examples/overfitting.py", data_folder / "california_housing.csv"
    text = output_of(script, data, folder=tmp_path).replace(",", "")
    (seen, unseen), *cured = np.array(re.findall(r"(\d+) +(\d+)$", text, re.MULTILINE), float)
    assert seen < unseen / 3
    assert [test < unseen * 0.97 for _, test in cured] == [True] * 3


def test_the_package_lists_its_backends(tmp_path):
    lines = output_of("-m", "nnx", folder=tmp_path).splitlines()
    assert lines[0].startswith(f"nnx {nnx.__version__}, Python 3")
    assert {"numpy", "cupy"} <= {line.partition(":")[0] for line in lines}
