"""Ranks on GPUs train as one process does. Offline, CuPy's real binding calls a stand-in NCCL."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from nnx.errors import BackendError
from tests.nnx_cupy.gpu_check import REFUSED_CAPTURE, environment


def run(*command):
    return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=250)


def launch(ranks, *arguments):
    python = sys.executable, "-m", "tests.nnx_cupy.ranks"
    return run("mpiexec", "-n", str(ranks), *python, *arguments)


def assert_passed(done):
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr and REFUSED_CAPTURE not in done.stderr, done.stderr


def assert_ranks_match(ranks, where):
    done = launch(ranks, where, "cupy")
    assert_passed(done)
    gpus = re.findall(r"matches on GPU (\d+)", done.stdout)  # NCCL may print its own lines
    assert sorted(map(int, gpus)) == list(range(ranks))


@pytest.mark.parametrize(
    "where",
    [
        pytest.param("emulated", marks=pytest.mark.cuda_offline),
        pytest.param("real", marks=pytest.mark.gpu),
    ],
)
def test_an_all_reduce_without_mpi(where):
    assert_passed(run(sys.executable, "-m", "tests.nnx_cupy.one_rank", where))


@pytest.mark.cuda_offline
def test_two_ranks_on_two_gpus_match_one_process():
    assert_ranks_match(2, "emulated")


@pytest.mark.cuda_offline
def test_ranks_that_would_share_a_gpu_end_the_job():
    done = launch(2, "emulated", "cupy:1")
    assert done.returncode and "ranks 0 and 1 would share a GPU" in done.stderr


@pytest.mark.cuda_offline
def test_a_missing_nccl_is_named(emulated, monkeypatch):
    comm = SimpleNamespace(allgather=lambda value: [value])
    monkeypatch.setitem(sys.modules, "cupy.cuda.nccl", SimpleNamespace(available=False))
    with pytest.raises(BackendError, match="pip install nvidia-nccl-cu13"):
        emulated.process_group(comm)


@pytest.mark.gpu
def test_a_rank_for_each_real_gpu():
    import cupy

    assert_ranks_match(min(cupy.cuda.runtime.getDeviceCount(), 4), "real")
