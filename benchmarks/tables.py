"""Results as Markdown tables, which also read well in a terminal."""

import math
import statistics
from collections.abc import Callable, Iterable

from benchmarks.cases import BASELINES, Case
from benchmarks.store import Row

Peaks = dict[tuple[str, int], float]
"""The FMA peak in GFLOP/s, by dtype and threads."""
Cells = dict[str, str]


def markdown(records: Iterable[Cells]) -> str:
    records = list(records)
    if not records:
        return "None."
    columns = list(dict.fromkeys(column for record in records for column in record))
    lines = [columns, *([record.get(column, "–") for column in columns] for record in records)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def number(value: float, unit: str = "") -> str:
    """Three significant digits, or all those before the point."""
    if math.isnan(value):
        return "–"
    return (f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}") + unit


def by_contender(rows: list[Row], value: Callable[[Row, str], float]) -> list[Cells]:
    """A column for each contender."""
    names = dict.fromkeys(name for row in rows for name in row.case.contenders)

    def cell(row: Row, name: str) -> str:
        if name not in row.results:
            return "–"
        return "failed" if row.results[name].error else number(value(row, name))

    return [{"Case": row.case.name} | {name: cell(row, name) for name in names} for row in rows]


def ratios(row: Row) -> Cells:
    """How many times faster the subject is than the fastest peer, and than each baseline."""
    cells = {"Lead": number(row.ratio, "×")}
    for name, heading in BASELINES.items():
        if name in row.results:
            cells[heading] = number(row.time(name) / row.time(row.subject), "×")
    return cells


def times(rows: list[Row], per_second: float = 1e6) -> list[Cells]:
    cells = by_contender(rows, lambda row, name: row.time(name) * per_second)
    return [record | ratios(row) for record, row in zip(cells, rows, strict=True)]


def with_peak_share(cells: list[Cells], rows: list[Row], peaks: Peaks) -> list[Cells]:
    for record, row in zip(cells, rows, strict=True):
        if not row.case.on_gpu and (peak := peaks.get((row.case.dtype, row.case.threads))):
            share = row.gflops(row.subject) / peak
            record["Of FMA peak"] = "–" if math.isnan(share) else f"{share:.0%}"
    return cells


def peaks_of(rows: list[Row]) -> Peaks:
    return {(row.case.dtype, row.case.threads): 1e-9 / row.time("llvm") for row in rows}


def peak(rows: list[Row], _: Peaks) -> str:
    return markdown(
        {"dtype": dtype, "Cores": str(threads or "all"), "GFLOP/s": number(value)}
        for (dtype, threads), value in peaks_of(rows).items()
    )


def matmul(rows: list[Row], peaks: Peaks) -> str:
    cells = [
        {"dtype": row.case.dtype} | record | ratios(row)
        for record, row in zip(by_contender(rows, Row.gflops), rows, strict=True)
    ]
    return f"GFLOP/s:\n\n{markdown(with_peak_share(cells, rows, peaks))}"


def steps(rows: list[Row], peaks: Peaks) -> str:
    return f"µs per step:\n\n{markdown(with_peak_share(times(rows), rows, peaks))}"


def startup(rows: list[Row], _: Peaks) -> str:
    compiling = [
        {name: cell for name, cell in record.items() if not name.startswith(("torch", "sklearn"))}
        for record in by_contender(rows, lambda row, name: row.results[name].compile)
    ]
    memory = by_contender(rows, lambda row, name: row.results[name].memory)
    return (
        f"Seconds from before the import to the end of the first epoch:\n\n"
        f"{markdown(times(rows, 1))}\n\n"
        f"Seconds of compiling (the first epoch less the second):\n\n{markdown(compiling)}\n\n"
        f"Peak memory in MB, beyond Python, NumPy and the data:\n\n{markdown(memory)}"
    )


def scaling(rows: list[Row], _: Peaks) -> str:
    return markdown(
        {
            "Case": row.case.name,
            "Data, MB": number(row.results["nnx"].data),
            "Seconds per epoch": number(row.results["nnx"].second),
            "Peak MB beyond the data": number(row.results["nnx"].memory),
        }
        for row in rows
    )


def estimators(rows: list[Row], _: Peaks) -> str:
    cells = times(rows, 1)
    for record, row in zip(cells, rows, strict=True):
        for name, result in row.results.items():
            scores = [f"{score:,.0f}" if score > 1 else f"{score:.3f}" for score in result.answers]
            record[f"{name} score"] = ", ".join(scores)
    return f"Seconds per fit:\n\n{markdown(cells)}"


def grid_search(rows: list[Row], _: Peaks) -> str:
    return f"Seconds per search:\n\n{markdown(times(rows, 1))}"


def prediction(rows: list[Row], _: Peaks) -> str:
    return f"µs per call:\n\n{markdown(times(rows))}"


def ranks(rows: list[Row], _: Peaks) -> str:
    return markdown(
        {
            "Library": name,
            "1 rank, µs per step": number(row.time(name) * 1e6),
            "2 ranks, µs per step": number(row.time(f"{name}-ranks") * 1e6),
            "Gain": number(row.time(name) / row.time(f"{name}-ranks"), "×"),
        }
        for row in rows
        for name in ("nnx", "torch")
    )


def busy(rows: list[Row], _: Peaks) -> str:
    quiet = {row.case.name: row.time("nnx") for row in rows if not row.case.busy}
    return markdown(
        {
            "Case": row.case.name,
            "µs per step, busy": number(row.time("nnx") * 1e6),
            "Over the quiet time": number(
                row.time("nnx") / quiet.get(row.case.name, math.nan), "×"
            ),
        }
        for row in rows
        if row.case.busy
    )


def interface_of(case: Case) -> str:
    return "eager" if case.contenders[0] == "nnx-eager" else case.interface


def survey(rows: list[Row], _: Peaks, only_losses: bool = False) -> str:
    """The cases, worst first, then each interface's geometric mean."""
    measured = sorted((row for row in rows if row.ratio > 0), key=lambda row: row.ratio)
    cases = markdown(
        {
            "Lead": number(row.ratio, "×"),
            "Interface": interface_of(row.case),
            "Case": row.case.name,
            "dtype": row.case.dtype,
            "Cores": str(row.case.threads or "all"),
            "nnx, µs": number(row.time(row.subject) * 1e6),
            "Fastest peer, µs": f"{number(row.time(row.fastest_peer) * 1e6)} {row.fastest_peer}",
        }
        for row in measured
        if row.ratio < 1 or not only_losses
    )
    summary = []
    for interface in dict.fromkeys(interface_of(row.case) for row in rows):
        leads = [row.ratio for row in measured if interface_of(row.case) == interface]
        drawn = sum(interface_of(row.case) == interface for row in rows)
        figures = {"Worst": min, "Geometric mean": statistics.geometric_mean, "Best": max}
        summary.append(
            {"Interface": interface, "Cases": f"{len(leads)} of {drawn}"}
            | {name: number(figure(leads), "×") for name, figure in figures.items() if leads}
        )
    return f"{cases}\n\n{markdown(summary)}"


TABLES: dict[str, Callable[[list[Row], Peaks], str]] = {
    "training": steps,
    "features": lambda rows, _: steps(rows, {}),
} | {
    table.__name__: table
    for table in (
        *(peak, matmul, startup, scaling, estimators),
        *(grid_search, prediction, ranks, busy, survey),
    )
}
