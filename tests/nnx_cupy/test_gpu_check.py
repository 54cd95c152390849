"""`make gpu-check` goes on after failures, keeps to its time, and runs commands that exist."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks import launches, worker
from benchmarks.__main__ import label
from benchmarks.contenders.with_nnx import backend_of
from benchmarks.networks import mlp
from benchmarks.race import check as wrong_answers
from benchmarks.race import library_and_form
from benchmarks.suites import LARGE_WORKLOADS, SUITES, WORKLOADS, fitting
from nnx_cupy.code import generate
from tests.nnx_cupy import gpu_check
from tests.nnx_cupy.gpu_check import ROOT, Job, Stage, check, environment, stages

needs_make = pytest.mark.skipif(not shutil.which("make"), reason="needs make")
SMALL = fitting("small", mlp(5, 7, 3), 9, 3)


def python(name, code, **options):
    return Job("part", name, (sys.executable, "-S", "-c", code), **options)


def run(folder, *job_lists, seconds=600):
    """Whether a stage for each list of jobs passed, and the report."""
    passed = check([Stage(1, jobs) for jobs in job_lists], seconds, folder, "A card")
    return passed, (folder / "report.md").read_text()


def job_named(name, folder):
    (job,) = (job for stage in stages(folder) for job in stage.jobs if job.name == name)
    return job


@needs_make
def test_it_reports_no_gpu_from_a_checkout_whose_packages_are_on_pythonpath():
    # With -S, Python has no site-packages: NumPy and array-api-compat come from PYTHONPATH alone.
    packages = [folder for folder in sys.path if folder.endswith("-packages")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(packages), "CUDA_VISIBLE_DEVICES": ""}
    command = ["make", "gpu-check", f"PYTHON={sys.executable} -S"]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode and "found no GPU" in done.stderr and "Traceback" not in done.stderr


def test_jobs_keep_the_callers_pythonpath(tmp_path, monkeypatch):
    (tmp_path / "carried.py").write_text("")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import carried, importlib.util; assert importlib.util.find_spec('nnx_cupy')"
    passed, report = run(tmp_path, [python("imports", code)])
    assert passed, report


def test_a_failure_does_not_stop_later_stages_and_is_written_before_them(tmp_path):
    breaks = python("breaks", "raise ValueError('wrong' + ' sum')")
    reads = python(
        "reads", f"assert 'breaks | FAIL' in open({str(tmp_path / 'report.md')!r}).read()"
    )
    timed = python("timed", "import sys; print('table', *sys.argv[1:])", is_benchmark=True)
    passed, report = run(tmp_path, [breaks], [reads], [timed])
    assert not passed
    for text in ("A card", "numpy 2", "wrong sum", "| reads | passed |", "table --saved"):
        assert text in report
    assert "wrong sum" in (tmp_path / "log.txt").read_text()


def test_a_result_is_written_while_its_stage_still_runs(tmp_path):
    waits = f"""
import time
while "quick | pass" not in open({str(tmp_path / "report.md")!r}).read():
    time.sleep(0.05)
"""
    passed, report = run(tmp_path, [python("waits", waits), python("quick", "pass")], seconds=60)
    assert passed, report


@pytest.mark.filterwarnings("ignore:\\s*nccl library could not be loaded")
def test_a_job_whose_tools_are_missing_is_skipped_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.delenv("NNX_DATA", raising=False)
    monkeypatch.setattr(gpu_check, "environment", lambda: os.environ | {"PATH": str(tmp_path)})
    monkeypatch.setitem(sys.modules, "xdist", None)
    lacking = [
        job_named(name, tmp_path) for name in ("mnist", "contract", "nccl-ranks", "memcheck")
    ]
    passed, report = run(tmp_path, lacking, [python("works", "pass")])
    assert passed
    for reason in ("mnist.npz in NNX_DATA", "module xdist", "mpiexec on", "compute-sanitizer on"):
        assert re.search(rf"skipped: needs [^|]*{reason}", report)
    passed, _ = run(tmp_path, lacking)
    assert not passed  # since nothing was checked


def test_a_sanitizer_that_cannot_attach_is_skipped(tmp_path):
    refuses = python("memcheck", "raise SystemExit('========= Error: Device not supported.')")
    passed, report = run(tmp_path, [refuses])
    assert passed and "| memcheck | skipped: compute-sanitizer does not" in report


@pytest.mark.cuda_offline
def test_a_job_that_passes_without_graphs_fails(tmp_path):
    code = """
from tests.nnx_cupy.emulation import emulated_gpus
from tests.nnx_cupy.test_runtime import X, bound, find_backend
with emulated_gpus() as machine:
    machine.refuses_capture = True
    run, _ = bound(find_backend("cupy"))
    run(X, repeat=3)
print("went" + " on")
"""
    passed, report = run(tmp_path, [Job("part", "direct", (sys.executable, "-c", code))])
    assert not passed and "FAILED: CUDA refused to capture" in report and "went on" in report


def test_a_job_that_is_stopped_still_reports_what_it_had_found(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE_SECONDS", 1)
    hang = "import signal, sys, time; signal.signal(signal.SIGINT, {}); time.sleep(99)"
    polite = python("polite", hang.format("lambda *_: sys.exit('two' + ' failures')"))
    deaf = python("deaf", hang.format("signal.SIG_IGN"))
    passed, report = run(tmp_path, [polite, deaf], seconds=2)
    assert not passed and report.count("FAILED: stopped after") == 2 and "two failures" in report


def test_time_that_a_stage_leaves_goes_to_the_later_ones(tmp_path, monkeypatch):
    limits = []
    monkeypatch.setattr(gpu_check, "run_stage", lambda jobs, seconds, _: limits.append(seconds))
    monkeypatch.setattr(gpu_check.time, "monotonic", lambda: 0)
    run(tmp_path, *([python(name, "pass")] for name in "abc"), seconds=60)
    assert limits == pytest.approx([20, 30, 60])


def test_the_longest_run_is_under_10_minutes():
    assert gpu_check.TOTAL_SECONDS + gpu_check.GRACE_SECONDS + gpu_check.TABLE_SECONDS < 580


@pytest.mark.parametrize(
    ("name", "suite", "count", "baselines"),
    [
        ("matmul", "matmul", 10, {"nnx-cpu"}),
        ("training", "training", len(WORKLOADS), {"nnx-cpu", "nnx-unfused"}),
        ("large", "training", len(LARGE_WORKLOADS), {"nnx-cpu", "nnx-unfused"}),
    ],
)
def test_each_benchmark_has_its_cases_and_baselines(name, suite, count, baselines, tmp_path):
    command = job_named(name, tmp_path).command
    pattern = command[command.index("--only") + 1]
    cases = [case for case in SUITES[suite](gpu=True) if re.search(pattern, label(case))]
    assert len(cases) == count
    assert all(baselines <= set(case.contenders) for case in cases)


@pytest.mark.cuda_offline
@pytest.mark.parametrize("suite", ["matmul", "training"])
def test_every_form_of_nnx_does_a_gpu_case_and_only_cpu_stays_off_the_gpu(suite, machine):
    case = replace(SUITES[suite](gpu=True)[0], backend="cupy")
    if suite == "training":
        case = replace(case, network=SMALL.network, batch=SMALL.batch, steps=SMALL.steps)
    answers = {}
    for name in case.contenders:
        library, form = library_and_form(name)
        if library == "nnx":
            machine.counts.clear()
            answers[name] = worker.Session().start(case, library, form)["answers"]
            assert bool(machine.counts["uploads"]) == (form != "cpu")
    assert len(answers) == 3 and wrong_answers(case, answers) == {}


@pytest.mark.cuda_offline
def test_only_the_unfused_form_turns_fusion_off(machine):
    case = replace(SMALL, backend="cupy")
    assert not backend_of(case, "unfused").fuses_rows
    assert backend_of(case, "").fuses_rows


def test_racecheck_selects_our_kernels():
    names = generate(launches.training_step(SMALL)).entries.values()
    assert names and all(re.search(gpu_check.OUR_KERNELS, name) for name in names)


@pytest.mark.cuda_offline
@pytest.mark.parametrize(
    "name",
    [
        *("capture", "mnist", "backend", "contract"),
        *("nccl-one-rank", "nccl-ranks", "racecheck", "training", "tf32-matmul"),
    ],
)
def test_each_command_finds_its_work(name, tmp_path):
    job = job_named(name, tmp_path)
    command = job.command[job.command.index(sys.executable) :]
    command += ("--saved",) if job.is_benchmark else ("--collect-only",)
    done = subprocess.run(command, cwd=ROOT, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
