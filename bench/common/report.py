"""Summarizes a benchmark's runs, and writes the results as JSON, a table and a chart."""

import json
import statistics
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table

from bench.common.workloads import Run

Figures = dict[str, Any]


def compare(
    runs: Mapping[str, Sequence[Run | str]], peers: Collection[str], limit: float | None
) -> dict[str, Figures]:
    """One workload's results for each server. A failed run is given as its error message."""
    servers = {name: _figures(its_runs) for name, its_runs in runs.items()}
    speeds = {name: servers[name].get("tokens_a_second", 0) for name in peers if name in runs}
    best = max(speeds, key=speeds.__getitem__) if any(speeds.values()) else None
    for figures in servers.values():
        if speed := figures.get("tokens_a_second"):
            figures["best_peer"] = best
            figures["ratio_to_best_peer"] = best and speed / speeds[best]
            figures["share_of_limit"] = speed / limit if limit else None
    return servers


def _figures(attempts: Sequence[Run | str]) -> Figures:
    failures = [attempt for attempt in attempts if isinstance(attempt, str)]
    if not (runs := [attempt for attempt in attempts if isinstance(attempt, Run)]):
        return {"failures": failures}
    replies = [reply for run in runs for reply in run.replies]
    gaps = sorted(later - at for reply in replies for at, later in pairwise(reply.arrivals))
    return {
        "tokens_a_second": statistics.median(run.speed for run in runs),
        "each_run": [run.speed for run in runs],
        "first_token_seconds": statistics.median(r.arrivals[0] - r.sent for r in replies),
        "median_gap_seconds": statistics.median(gaps) if gaps else None,
        "p99_gap_seconds": gaps[len(gaps) * 99 // 100] if gaps else None,
        "longest_gap_seconds": max(gaps, default=None),
        "failures": failures,
    }


_SPEED_COLUMNS = {
    "tokens/s": ("tokens_a_second", "{:.1f}", 1),
    "ratio": ("ratio_to_best_peer", "{:.2f}x", 1),
    "to": ("best_peer", "{}", 1),
    "of bf16 limit": ("share_of_limit", "{:.0%}", 1),
    "first token ms": ("first_token_seconds", "{:.0f}", 1e3),
    "median gap ms": ("median_gap_seconds", "{:.0f}", 1e3),
    "p99 gap ms": ("p99_gap_seconds", "{:.0f}", 1e3),
    "longest gap ms": ("longest_gap_seconds", "{:.0f}", 1e3),
}
_SERVER_COLUMNS = {
    "start s": ("start_seconds", "{:.1f}", 1),
    "peak MB": ("peak_memory", "{:.0f}", 1e-6),
    "peak anonymous MB": ("peak_anonymous", "{:.0f}", 1e-6),
    "idle, of a core": ("idle_share", "{:.1%}", 1),
}


def write(report: Mapping[str, Any], folder: Path) -> None:
    (folder / "speed.json").write_text(json.dumps(report, indent=2))
    with (folder / "speed.md").open("w") as file:
        for console in Console(width=180), Console(width=180, file=file):
            console.print(_heading(report), *_tables(report), markup=False, highlight=False)
    _chart(report).savefig(folder / "speed.svg")
    print(f"speed.json, speed.md and speed.svg are in {folder}")


def _heading(report: Mapping[str, Any]) -> str:
    machine = report["machine"]
    return (
        f"{report['model']} on {machine['cores']} cores of {machine['processor']}: "
        f"{machine['bytes_a_second'] / 1e9:.1f} GB/s, "
        f"{machine['operations_a_second'] / 1e9:.0f} GFLOP/s"
    )


def _tables(report: Mapping[str, Any]) -> list[Table | str]:
    def cells(figures: Figures, columns: Mapping[str, tuple[str, str, float]]) -> list[str]:
        return [
            "" if figures.get(key) is None else form.format(figures[key] * factor)
            for key, form, factor in columns.values()
        ]

    speeds = Table("workload", "server", *_SPEED_COLUMNS, "failed", box=box.MARKDOWN)
    for name, workload in report["workloads"].items():
        for server, figures in workload["servers"].items():
            failed = str(len(figures["failures"]) or "")
            speeds.add_row(name, server, *cells(figures, _SPEED_COLUMNS), failed)
    servers = Table("server", *_SERVER_COLUMNS, box=box.MARKDOWN)
    for server, figures in report["servers"].items():
        servers.add_row(server, *cells(figures, _SERVER_COLUMNS))
    failures = [
        f"{server} failed on {name}, and may be missing from its ratios: {failure}\n"
        for name, workload in report["workloads"].items()
        for server, figures in workload["servers"].items()
        for failure in figures["failures"]
    ]
    return [speeds, *failures, servers]


def _chart(report: Mapping[str, Any]) -> Figure:
    workloads = report["workloads"]
    heights = [len(workload["servers"]) + 1 for workload in workloads.values()]
    figure = Figure((8, 0.8 + 0.24 * sum(heights)), layout="constrained")
    figure.suptitle(_heading(report), fontsize="medium")
    figure.supxlabel("tokens/s; the dashed line is the limit in bfloat16", fontsize="medium")
    panels = figure.subplots(len(workloads), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, workload) in zip(panels, workloads.items(), strict=True):
        names = [*workload["servers"]]
        speeds = [figures.get("tokens_a_second", 0) for figures in workload["servers"].values()]
        colours = ["tab:gray" if report["servers"][name]["peer"] else "tab:blue" for name in names]
        labels = [f"{speed:.0f}" if speed else "failed" for speed in speeds]
        axes.bar_label(axes.barh(names, speeds, color=colours), labels, padding=2)
        if workload["limit"]:
            axes.axvline(workload["limit"], color="tab:red", linestyle="--", linewidth=1)
        axes.set(xticks=[], xlim=(0, 1.1 * max(*speeds, workload["limit"] or 1)))
        axes.set_title(title, loc="left", fontsize="medium", pad=2)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    return figure
