"""Writes saved results into the marked blocks of a Markdown page, and draws its plot."""

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks import tables
from benchmarks.store import Row

PACKAGES = ("numpy", "llvmlite", "torch", "jax", "scikit-learn", "onnxruntime", "mpi4py")
COLOURS = {"nnx": "#d1495b", "nnx-eager": "#8d96a3", "torch": "#edae49", "jax": "#00798c"}


def machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    flags = cpu.get("flags", "").split()
    vectors = [name for name in ("avx512f", "avx2") if name in flags][:1]
    model = [f"{key} {cpu[key]}" for key in ("cpu family", "model") if key in cpu]
    versions = []
    for package in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu.get('model name', platform.machine())} "
        f"({', '.join(model + vectors)}), {platform.system()}. "
        f"Python {platform.python_version()}, {', '.join(versions)}."
    )


def peer_wins(results: dict[str, list[Row]]) -> str:
    """The fixed cases in which a peer is faster. The survey's own table lists its losses."""
    losses = [
        {
            "Suite": suite,
            "Case": f"{row.case.name}, {row.case.dtype}" if suite == "matmul" else row.case.name,
            "Peer": row.fastest_peer,
            "Lead": tables.number(row.ratio, "×"),
        }
        for suite, rows in results.items()
        for row in rows
        if row.ratio < 1 and suite != "survey"
    ]
    return tables.markdown(losses)


def rewrite(page: Path, results: dict[str, list[Row]], seed: int) -> None:
    """Replace what stands between `<!-- name -->` and `<!-- end -->`."""
    peaks = tables.peaks_of(results["peak"])
    blocks = {name: tables.TABLES[name](rows, peaks) for name, rows in results.items()}
    blocks |= {"machine": machine(), "peer wins": peer_wins(results)}
    survey = tables.survey(results["survey"], peaks, only_losses=True)
    blocks["survey"] = f"With seed {seed}:\n\n{survey}"

    def block(match: re.Match) -> str:
        return f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->"

    page.write_text(
        re.sub(r"<!-- ([\w ]+) -->\n.*?<!-- end -->", block, page.read_text(), flags=re.S)
    )


def plot(path: Path, results: dict[str, list[Row]]) -> None:
    """The lead in training, and each dtype's matmul throughput at each size's largest batch."""
    from matplotlib.figure import Figure

    training, peaks = results["training"], tables.peaks_of(results["peak"])
    dtypes = dict.fromkeys(row.case.dtype for row in results["matmul"])
    panels = ["training", *dtypes] if training else list(dtypes)
    if not panels:
        return
    figure = Figure(figsize=(4.2 * len(panels), 3.4), layout="constrained")
    axes = figure.subplot_mosaic([panels])
    if training:
        names, ratios = [row.case.name for row in training], [row.ratio for row in training]
        ax = axes["training"]
        bars = ax.barh(names, [ratio - 1 for ratio in ratios], left=1, color=COLOURS["nnx"])
        ax.bar_label(bars, [tables.number(ratio, "×") for ratio in ratios], padding=2)
        ax.set_xscale("log", base=2)
        ax.xaxis.set_major_formatter("{x:g}×")
        ax.use_sticky_edges = False
        ax.axvline(1, color="black", linewidth=0.8)
        ax.set(title="Training", xlabel="speed over the fastest peer's", xmargin=0.25)
        ax.invert_yaxis()
    for dtype in dtypes:
        rows = {row.case.size: row for row in results["matmul"] if row.case.dtype == dtype}
        ax = axes[dtype]
        for name, colour in COLOURS.items():
            speeds = [row.gflops(name) for row in rows.values()]
            ax.plot(
                [f"{n}\n×{row.case.batch}" for n, row in rows.items()],
                speeds,
                "o-",
                color=colour,
                label=name,
            )
        if (dtype, 0) in peaks:
            ax.axhline(peaks[dtype, 0], color="black", linestyle=":", label="FMA peak")
        ax.set(title=f"Batched matmul, {dtype}", xlabel="size × batch", ylabel="GFLOP/s")
        ax.set_ylim(bottom=0)
        ax.tick_params(labelsize=8)
        ax.legend(fontsize=8, frameon=False)
    for ax in axes.values():
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
