"""The command line: run suites, count GPU launches, or write saved results into the manual."""

import argparse
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import report, store, tables
from benchmarks.cases import Case
from benchmarks.race import ROOT, Arena, installed
from benchmarks.suites import LARGE_WORKLOADS, SUITES, WORKLOADS, on_backend
from benchmarks.survey import survey

NAMES = [*SUITES, "survey"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    choices = [*NAMES, "launches", "report"]
    add("suites", nargs="+", choices=choices, metavar="SUITE", help=", ".join(choices))
    add("-k", "--only", default="", help="a regular expression for 'interface name dtype cores=N'")
    add("-c", "--contenders", default="", help="likewise for contenders; saved results fill in")
    add("--rounds", type=int, help="how many times the contenders take turns")
    add("--seed", type=int, default=0, help="draws the survey's shapes")
    add("--count", type=int, default=40, help="the survey's number of training shapes")
    add("--backend", default="numpy")
    add("--precision", default="float32", choices=["float32", "tf32"])
    add("--results", type=Path, default=store.DEFAULT, help="the file of saved results")
    add("--saved", action="store_true", help="run nothing; show the saved results")
    add("--plot", type=Path, help="draw training and matmul results into this image")
    options = parser.parse_args()
    if "report" in options.suites and (options.backend != "numpy" or options.only):
        parser.error("the page holds all the CPU's results: leave out --backend and --only")
    if options.backend == "numpy" and options.precision == "tf32":
        parser.error("TF32 needs --backend cupy")
    return options


def label(case: Case) -> str:
    return f"{tables.interface_of(case)} {case.name} {case.dtype} cores={case.threads or 'all'}"


def cases_of(suite: str, options: argparse.Namespace) -> list[Case]:
    gpu = options.backend != "numpy"
    cases = survey(gpu, options.seed, options.count) if suite == "survey" else SUITES[suite](gpu)
    cases = on_backend(cases, options.backend, options.precision)
    return [case for case in cases if suite == "peak" or re.search(options.only, label(case))]


def run(arena: Arena, case: Case, options: argparse.Namespace) -> bool:
    """Race and save one case. Returns whether every contender did the job."""
    names = [name for name in installed(case) if re.search(options.contenders, name)]
    if not names:
        return True
    began = time.perf_counter()
    results = arena.race(replace(case, rounds=options.rounds or case.rounds), names)
    store.save(options.results, case, results)
    print(f"{time.perf_counter() - began:5.1f} s  {label(case)}", file=sys.stderr)
    errors = {name: result.error for name, result in results.items() if result.error}
    for name, error in errors.items():
        print(f"{name} failed: {error}", file=sys.stderr)
    return not errors


def print_launches(pattern: str) -> None:
    from benchmarks import launches  # which imports nnx; for the suites, only workers do

    workloads = [*WORKLOADS.values(), *LARGE_WORKLOADS]
    print(launches.table([case for case in workloads if re.search(pattern, label(case))]))


def main() -> int:
    options = parse()

    def saved(suite: str) -> list[store.Row]:
        return store.load(options.results, cases_of(suite, options))

    passed = True
    with Arena() as arena:
        for suite in options.suites:
            if suite == "report":
                results = {name: saved(name) for name in NAMES}
                if missing := [name for name, rows in results.items() if not rows]:
                    sys.exit(f"report: {options.results} lacks {' '.join(missing)}; run them first")
                report.rewrite(ROOT / "docs" / "performance.md", results, options.seed)
                report.plot(ROOT / "docs" / "performance.png", results)
                continue
            if suite == "launches":
                print_launches(options.only)
                continue
            if not options.saved:
                for case in cases_of(suite, options):
                    passed &= run(arena, case, options)
            rows, peaks = saved(suite), tables.peaks_of(saved("peak"))
            table = tables.TABLES[suite](rows, peaks) if rows else "No results."
            print(f"\n## {suite} ({options.backend}, {options.precision})\n\n{table}\n", flush=True)
    if options.plot:
        shown = {name: saved(name) if name in ("peak", *options.suites) else [] for name in NAMES}
        report.plot(options.plot, shown)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
