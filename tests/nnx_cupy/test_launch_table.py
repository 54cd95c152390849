"""`python -m benchmarks launches` counts what `fit` launches, with no GPU and no CuPy."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import launches
from benchmarks.contenders.with_nnx import built
from benchmarks.data import make_data
from benchmarks.suites import WORKLOADS
from nnx_cupy.code import generate
from tests.nnx_cupy.gpu_check import environment


def test_the_command_prints_a_row_for_each_workload_without_cupy():
    script = """
import runpy, sys
sys.modules["cupy"] = None
runpy.run_module("benchmarks", run_name="__main__")
"""
    command = [sys.executable, "-c", script, "launches", "-k", "tiny|mnist "]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if line.startswith("|")]
    _, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    assert [row[0] for row in rows] == ["tiny", "mnist"]
    launch_count, cublas_calls, moved, scratch = map(float, rows[1][1:])
    assert launch_count > cublas_calls and scratch > 0
    weights = 784 * 256 + 256 * 128 + 128 * 10
    assert moved > 6 * 4 * weights / 1e6  # Adam reads and writes three float32 arrays


@pytest.mark.cuda_offline
def test_the_recorded_step_is_the_one_that_fit_runs_on_a_gpu(emulated, monkeypatch):
    case, programs, compile = replace(WORKLOADS["tiny"], steps=5), [], emulated.compile

    def recorded(*arguments):
        programs.append(compile(*arguments))
        return programs[-1]

    monkeypatch.setattr(emulated, "compile", recorded)
    data = make_data(case)
    built(case, data, backend=emulated).fit(data.x, data.y, epochs=1, batch_size=case.batch)
    assert generate(launches.training_step(case)).source in [p.code.source for p in programs]
