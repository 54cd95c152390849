"""Initialisers against the variances in their papers."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import nnx
from nnx.layers.initializers import he, orthogonal, xavier


@pytest.mark.parametrize(
    ("init", "shape", "variance"),
    [
        (he, (400, 100), 2 / 400),
        (he, (3, 3, 50, 100), 2 / 450),
        (xavier, (400, 100), 2 / 500),
        (xavier, (3, 3, 50, 100), 2 / 1350),
        (nnx.Normal(0.5), (400, 100), 0.25),
    ],
)
def test_variance(init, shape, variance):
    values = init(np.random.default_rng(0), shape)
    assert values.shape == shape
    assert np.mean(values**2) == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize("shape", [(7, 3), (3, 7), (5, 5)])
def test_orthogonal(shape):
    values = orthogonal(np.random.default_rng(0), shape)
    assert values.shape == shape
    np.testing.assert_allclose(np.linalg.svd(values, compute_uv=False), 1)


def test_orthogonal_uses_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    during, qr = [], np.linalg.qr
    monkeypatch.setattr(np.linalg, "qr", lambda matrix: during.append(threads()) or qr(matrix))
    with threadpool_limits(2):
        before = threads()
        orthogonal(np.random.default_rng(0), (4, 4))
        assert threads() == before
    assert min(during[0], default=1) == 1
