"""Tests that take `gpu` run on the emulation, and again on a real GPU where there is one."""

import pytest

from nnx.backend import find_backend
from tests.nnx_cupy.emulation import emulated_gpus


@pytest.fixture
def machine():
    with emulated_gpus() as machine:
        yield machine


@pytest.fixture
def emulated(machine):
    return find_backend("cupy")


@pytest.fixture(
    params=[
        pytest.param("emulated", marks=pytest.mark.cuda_offline),
        pytest.param("real", marks=pytest.mark.gpu),
    ]
)
def gpu(request):
    if request.param == "emulated":
        return request.getfixturevalue("emulated")
    return find_backend("cupy")
