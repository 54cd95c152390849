"""Markers that skip with a reason, shared fixtures, and repeatable property tests."""

import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import settings

from nnx_numpy.program import new_arena

settings.register_profile("nnx", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("nnx")

NEEDS = {
    "torch": ["torch"],
    "jax": ["jax"],
    "pretrained": ["torch", "transformers"],
    "cuda_offline": ["cupy"],
    "gpu": ["cupy"],
}


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    for module in sorted({module for mark in marks for module in NEEDS.get(mark, [])}):
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}, which is not installed")
    if "data" in marks and not os.environ.get("NNX_DATA"):
        pytest.skip("needs NNX_DATA, the folder that holds the data sets")
    if "gpu" in marks and not importlib.import_module("cupy").cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="session")
def poisoned_scratch():
    """Compiled code that reads scratch memory before writing it gets NaN."""

    def poisoned(nbytes):
        arena = new_arena(nbytes)
        arena.fill(255)
        return arena

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnx_numpy.program.new_arena", poisoned)
        yield


@pytest.fixture(autouse=True, scope="session")
def validated_graphs():
    """Every graph is validated when it is traced, and before and after each pass."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnx.compiler.validator.TESTING", True)
        yield


@pytest.fixture(scope="session")
def data_folder():
    return Path(os.environ["NNX_DATA"])
