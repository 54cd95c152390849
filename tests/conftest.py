"""Markers that skip with a reason, shared fixtures, and repeatable property tests."""

import importlib.util
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from nnx.compiler.scratch import Scratch
from nnx_numpy import scratch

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
    borrow = Scratch.borrow

    def poisoned_borrow(self):
        block = borrow(self)
        if isinstance(block.memory, np.ndarray):
            block.memory[: self.nbytes] = 255
        return block

    def poisoned_native_block(nbytes):
        """Not the shared block, which holds the numbers of whichever step ran last."""
        if nbytes > scratch.NATIVE_CALL_BYTES:
            return None
        block = scratch.NativeBlock(nbytes)
        block.memory.fill(255)
        return block

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scratch, "borrow", poisoned_borrow)
        patch.setattr(scratch, "native_block", poisoned_native_block)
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


@pytest.fixture
def flat_mnist(data_folder):
    """`x, y, x_test, y_test`, with each image as one row of values from 0 to 1."""
    with np.load(data_folder / "mnist.npz") as file:
        x, x_test = (file[k].reshape(-1, 784) / np.float32(255) for k in ("x_train", "x_test"))
        return x, file["y_train"], x_test, file["y_test"]
