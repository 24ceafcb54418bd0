"""The benchmark's figures as tables, and as the plot of the README."""

from __future__ import annotations

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from clfreq.system.extras import need
from replay.figures import Figures
from replay.results import POLICIES, RUNS
from replay.suite import LOOKAHEADS

LABELS = {
    "paper": "Paper's model at every launch",
    "utilisation": "Following utilisation",
    "fixed": "Best fixed clock, in hindsight",
    "first run": "clfreq, first run",
    "second run": "clfreq, second run",
    "oracle": "Oracle",
}
NAMES = [request.name for request in POLICIES]


def _percent(value: float | None, digits: int = 1) -> str:
    return "" if value is None else f"{value:.{digits}%}"


def _table(title: str, *columns: str) -> Table:
    table = Table(title, box=box.MARKDOWN)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _contenders(title: str, summary: Figures) -> Table:
    table = _table(title, "Saving", "Of the oracle's", "Slowdown", "Worst", "Over 1% more energy", "Over the limit + 1")
    for policy in NAMES:
        for name in (name for name in LABELS if name in summary[policy]):
            one, runs = summary[policy][name], summary[policy]["runs"]
            shares = _percent(one["saving"]), _percent(one["share"])
            slowdowns = _percent(one.get("slowdown")), _percent(one.get("worst_slowdown"))
            counts = [f"{one[key]} of {runs}" if key in one else "" for key in ("wasted", "over_cap")]
            table.add_row(f"{policy}: {LABELS[name]}", *shares, *slowdowns, *counts[: 1 + (policy == "balanced")])
    return table


def _groups(groups: dict[str, Figures]) -> Table:
    columns = [column for policy in NAMES for column in (f"{policy}: oracle saves", "fixed", "first", "second")]
    table = _table("Share of the oracle's saving", *columns, "Wasted", "Over")
    for label, summary in groups.items():
        cells = []
        for policy in NAMES:
            cells.append(_percent(summary[policy]["oracle"]["saving"]))
            cells += [_percent(summary[policy][name]["share"], 0) for name in ("fixed", *RUNS)]
        counts = [sum(summary[policy][run][key] for policy in NAMES for run in RUNS) for key in ("wasted", "over_cap")]
        table.add_row(label, *cells, *map(str, counts))
    return table


def _lookaheads(groups: dict[str, Figures]) -> Table:
    table = _table("Look-ahead: saving, slowdown", *(f"{policy}: {name}" for policy in NAMES for name in LOOKAHEADS))
    for label, summary in groups.items():
        cells = [summary[policy][name] for policy in NAMES for name in LOOKAHEADS]
        table.add_row(label, *(f"{one['saving']:.2%}, {one['slowdown']:.1%}" for one in cells))
    return table


def _promises(title: str, groups: dict[str, Figures]) -> Table:
    columns = {
        "saving": "Saving",
        "over_limit": "Over the limit + 1",
        "worst_excess": "Worst excess",
        "wasted": "Over 1% more energy",
        "slowdown_is_right": "Report: slowdown ± 1",
        "interval_holds": "interval holds",
        "both": "both",
    }
    table = _table(title, "Runs", *columns.values())
    for label, one in groups.items():
        table.add_row(label, str(one["runs"]), *(_percent(one[key]) for key in columns))
    return table


def tables(figures: Figures) -> None:
    console = Console(width=200)
    for key, title in (("basic", "the basic shapes"), ("all", "all shapes"), ("single_launch", "single launches")):
        if key in figures:
            console.print(_contenders(f"Replayed, {title}", figures[key]))
    if "shapes" in figures:
        console.print(_groups({**figures["shapes"], **figures["switches"], **figures["gpus"]}))
    for label, summary in figures.get("sources", {}).items():
        savings = (f"{summary[policy]['paper']['saving']:.1%} under {policy}" for policy in NAMES)
        console.print(f"The paper's model on {label} saves {' and '.join(savings)}.")
    if "promises" in figures:
        console.print(_promises("Limit and report, by request", figures["promises"]))
        console.print(_promises("Limit and report, by shape", figures["promises_by_shape"]))
    if "lookahead" in figures:
        console.print(_lookaheads(figures["lookahead"]))
    if "cuda" in figures:
        console.print(_contenders("Replayed, CUDA programs", figures["cuda"]))
        console.print(_groups(figures["cuda_streams"]))
        console.print(_promises("Limit and report, CUDA programs", figures["cuda_promises"]))
    if cost := figures.get("quick_kernels"):
        console.print(
            f"2 ms kernels for 10 s: {cost['mean_switches']:.0f} switches, {cost['most_switches']} at most (replayed); "
            f"{cost['core_share']:.2%} of a core (measured)."
        )


def plot(figures: Figures, path: Path) -> None:
    """Bars of the mean saving. One that would run off to the left is cut, and says so."""
    figure = need("matplotlib.figure").Figure(figsize=(10, 3.7), layout="constrained")
    panels = figure.subplots(1, len(NAMES), sharex=True, sharey=True)
    contenders = [name for name in LABELS if name in figures["all"][NAMES[0]]]
    top = 100 * max(figures["all"][policy]["oracle"]["saving"] for policy in NAMES)
    for axes, policy in zip(panels, (request.policy for request in POLICIES), strict=True):
        for row, name in enumerate(contenders):
            one = figures["all"][policy.name][name]
            saving, colour = 100 * one["saving"], "#1b7f4b" if name in RUNS else "0.35" if name == "oracle" else "0.72"
            axes.barh(
                row, max(saving, -0.2 * top), 0.66, color=colour, hatch="//" * (saving < -0.2 * top), edgecolor="w"
            )
            note = f"{saving:.1f}%".replace("-", "−") + (" (bar cut)" if saving < -0.2 * top else "")
            note += f", {one['share']:.0%} of the oracle" if name in RUNS else ""
            axes.text(max(saving, 0) + 0.02 * top, row, note, va="center", fontsize=9)
        limit = "no limit on slowdown" if policy.cap is None else f"at most {policy.cap:.0%} slower"
        axes.set_title(f"{policy.name}: {limit}", fontsize=10, loc="left")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(xlim=(-0.22 * top, 1.75 * top), xlabel="Mean energy saved against stock clocks, %")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(contenders)), [LABELS[name] for name in contenders])
    panels[0].invert_yaxis()
    runs, gpus = figures["all"][NAMES[0]]["runs"], len(figures["gpus"])
    figure.suptitle(f"Replay, not a live measurement: {runs} launch streams over measured sweeps of {gpus} GPUs")
    figure.savefig(path, dpi=130)
