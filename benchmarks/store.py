"""The latest results for each case and contender, kept between runs."""

import json
import math
import statistics
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.cases import Case
from benchmarks.race import ROOT, Result

DEFAULT = ROOT / ".benchmarks" / "results.jsonl"


class Row(NamedTuple):
    """A case and what was measured for it."""

    case: Case
    results: dict[str, Result]

    def time(self, name: str) -> float:
        """Seconds per step, or NaN. Under load the best round would only show luck."""
        result = self.results.get(name)
        if result is None or result.error:
            return math.nan
        return statistics.fmean(result.seconds) if self.case.busy else min(result.seconds)

    @property
    def subject(self) -> str:
        return self.case.contenders[0]

    @property
    def fastest_peer(self) -> str:
        peers = [name for name in self.case.peers if self.time(name) > 0]
        return min(peers, key=self.time, default="–")

    @property
    def ratio(self) -> float:
        """How many times faster the subject is than the fastest peer. NaN if that one failed."""
        best = self.time(self.fastest_peer)
        failed = [r for name, r in self.results.items() if r.error and name in self.case.peers]
        if any(seconds < best for result in failed for seconds in result.seconds):
            return math.nan
        return best / self.time(self.subject)

    def gflops(self, name: str) -> float:
        return self.case.flops / self.time(name) / 1e9


def save(path: Path, case: Case, results: dict[str, Result]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        print(json.dumps([repr(case), {k: asdict(v) for k, v in results.items()}]), file=file)


def load(path: Path, cases: list[Case]) -> list[Row]:
    """The rows of those cases that were ever run. A later result replaces an earlier one."""
    rows = {repr(case): Row(case, {}) for case in cases}
    for line in path.read_text().splitlines() if path.exists() else []:
        key, results = json.loads(line)
        if key in rows:
            names = [name for name in rows[key].case.contenders if name in results]
            rows[key].results.update({name: Result(**results[name]) for name in names})
    return [row for row in rows.values() if row.results]
