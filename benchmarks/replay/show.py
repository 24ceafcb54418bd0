"""The benchmark's figures as tables, and as the plot of the README."""

from __future__ import annotations

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from clfreq.system.extras import need
from replay import page
from replay.figures import Figures
from replay.page import LABELS, NAMES, percent
from replay.results import POLICIES, RUNS
from replay.suite import LOOKAHEADS

PLOTTED = [name for name in LABELS if name != "paper"]
OFTEN = 0.01  # of the runs; the plot says so where this many break the limit


def _table(title: str, *columns: str) -> Table:
    table = Table(title, box=box.MARKDOWN)
    for column in columns:
        table.add_column(column, justify="right")
    return table


def _from_rows(rows: page.Rows) -> Table:
    table = _table(*rows[0])
    for row in rows[1:]:
        table.add_row(*row)
    return table


def _contenders(title: str, summary: Figures) -> Table:
    table = _table(title, "Saving", "Of the oracle's", "Slowdown", "Worst", "Over 1% more energy", "Over the limit + 1")
    for policy in NAMES:
        for name in (name for name in LABELS if name in summary[policy]):
            one, runs = summary[policy][name], summary[policy]["runs"]
            shares = percent(one["saving"]), percent(one["share"])
            slowdowns = percent(one.get("slowdown")), percent(one.get("worst_slowdown"))
            counts = [f"{one[key]} of {runs}" if key in one else "" for key in ("wasted", "over_cap")]
            table.add_row(f"{policy}: {LABELS[name]}", *shares, *slowdowns, *counts[: 1 + (policy == "balanced")])
    return table


def _groups(groups: dict[str, Figures]) -> Table:
    columns = [column for policy in NAMES for column in (f"{policy}: oracle saves", "fixed", "first", "second")]
    table = _table("Share of the oracle's saving", *columns, "Wasted", "Over")
    for label, summary in groups.items():
        cells = []
        for policy in NAMES:
            cells.append(percent(summary[policy]["oracle"]["saving"]))
            cells += [percent(summary[policy][name]["share"], 0) for name in ("fixed", *RUNS)]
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
        table.add_row(label, str(one["runs"]), *(percent(one[key]) for key in columns))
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
    for key in (key for key in ("peer", "peer_by_shape", "peer_by_gpu") if key in figures):
        console.print(_from_rows(page.peer(figures[key])))
    if "cuda" in figures:
        console.print(_contenders("Replayed, CUDA programs", figures["cuda"]))
        console.print(_groups(figures["cuda_streams"]))
        console.print(_promises("Limit and report, CUDA programs", figures["cuda_promises"]))
    if "unlike" in figures:
        console.print(_from_rows(page.unlike(figures["unlike"])))
    if "forecast" in figures:
        console.print(_from_rows(page.forecasts(figures["forecast"])))
    if cost := figures.get("quick_kernels"):
        console.print(
            f"2 ms kernels for 10 s: {cost['mean_switches']:.0f} switches, {cost['most_switches']} at most (replayed); "
            f"{cost['core_share']:.2%} of a core (measured)."
        )
    if len(rows := page.seeds(figures)) > 1:
        console.print(_from_rows(rows))


def _note(name: str, one: Figures, runs: int) -> str:
    """A saving means little without the slowdown that paid for it."""
    note = f"{one['saving']:.1%}".replace("-", "−")
    if name != "oracle":
        note += f", {one['slowdown']:.1%} slower"
    if one.get("over_cap", 0) >= OFTEN * runs:
        note += f"\n{one['over_cap'] / runs:.0%} of runs over the limit"
    return note


def plot(figures: Figures, path: Path) -> None:
    """Bars of the mean saving."""
    figure = need("matplotlib.figure").Figure(figsize=(10, 4.0), layout="constrained")
    panels, summary = figure.subplots(1, len(NAMES), sharex=True, sharey=True), figures["all"]
    savings = [100 * summary[policy][name]["saving"] for policy in NAMES for name in PLOTTED]
    runs, top = summary[NAMES[0]]["runs"], max(savings)
    for axes, policy in zip(panels, (request.policy for request in POLICIES), strict=True):
        for row, name in enumerate(PLOTTED):
            one = summary[policy.name][name]
            saving, colour = 100 * one["saving"], "#1b7f4b" if name in RUNS else "0.35" if name == "oracle" else "0.72"
            axes.barh(row, saving, 0.66, color=colour)
            axes.text(max(saving, 0) + 0.02 * top, row, _note(name, one, runs), va="center", fontsize=9)
        limit = "no limit on slowdown" if policy.cap is None else f"at most {policy.cap:.0%} slower"
        axes.set_title(f"{policy.name}: {limit}", fontsize=10, loc="left")
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(xlim=(min(0, *savings), 1.5 * top), xlabel="Mean energy saved against stock clocks, %")
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
    panels[0].set_yticks(range(len(PLOTTED)), [LABELS[name] for name in PLOTTED])
    panels[0].invert_yaxis()
    gpus = len(figures["gpus"])
    figure.suptitle(f"Replay, not a live measurement: {runs:,} launch streams over measured sweeps of {gpus} GPUs")
    figure.savefig(path, dpi=130)
