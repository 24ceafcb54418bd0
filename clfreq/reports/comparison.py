"""Pairs of runs, at stock and under a policy: the changes with their confidence intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

from clfreq.reports import words
from clfreq.reports.words import Entry
from clfreq.system import terminal

FORMAT = 1
CONFIDENCE = 0.95
SIDES = ("stock", "policy")


def _within(angle: float, freedom: int) -> float:
    """The chance that Student's t lies within ``sqrt(freedom) * tan(angle)`` of zero: a finite series in the cosine."""
    is_odd = freedom % 2
    total, term = 0.0, math.cos(angle) if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return 2 / math.pi * (angle + math.sin(angle) * total) if is_odd else math.sin(angle) * total


def _half_width(values: Sequence[float]) -> float:
    """Of the confidence interval of their mean."""
    freedom, low, high = len(values) - 1, 0.0, math.pi / 2
    while high - low > 1e-12:
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < CONFIDENCE else (low, middle)
    return math.sqrt(freedom) * math.tan(low) * statistics.stdev(values) / math.sqrt(len(values))


def _figure(stock: Sequence[float | None], policy: Sequence[float | None]) -> Entry | None:
    """The change is taken pair by pair, which cancels a drift, and on logarithms, since it is a ratio."""
    if not all([*stock, *policy]):
        return None
    sides = [[value for value in side if value] for side in (stock, policy)]
    logs = [math.log(after / before) for before, after in zip(*sides, strict=True)]
    mean, half = statistics.fmean(logs), _half_width(logs)
    figure = {"change": math.expm1(mean), "interval": [math.expm1(mean - half), math.expm1(min(mean + half, 100))]}
    return dict(zip(SIDES, sides, strict=True)) | figure


def compare(stock: Sequence[tuple[float, Entry]], policy: Sequence[tuple[float, Entry]]) -> Entry:
    """Each run is its time in seconds and its report."""

    def energy_j(report: Entry) -> float | None:
        readings = [gpu["energy_j"] for gpu in report["gpus"]]
        return sum(readings) if readings and all(readings) else None

    return {
        "format": FORMAT,
        "policy": policy[0][1]["policy"],
        "simulated": any(words.is_simulated(report) for _, report in policy),
        "switches": [report["switches"] for _, report in policy],
        "time_s": _figure(*([time_s for time_s, _ in runs] for runs in (stock, policy))),
        "energy_j": _figure(*([energy_j(report) for _, report in runs] for runs in (stock, policy))),
    }


def _row(label: str, figure: Entry, unit: words.Unit) -> list[str]:
    means = [f"{unit(statistics.fmean(figure[side]))} +/- {unit(_half_width(figure[side]))}" for side in SIDES]
    change, low, high = (words.percent(share, "+.1f") for share in (figure["change"], *figure["interval"]))
    verdict = "less" if figure["interval"][1] < 0 else "more" if figure["interval"][0] > 0 else "no clear change"
    return [label, *means, change, f"{low} to {high}", verdict]


def render(result: Entry) -> str:
    rows = [_row("Time", result["time_s"], words.seconds)]
    notes = [f"Measured over {len(result['switches'])} pairs of runs, with {CONFIDENCE:.0%} confidence intervals."]
    if result["energy_j"]:
        rows.append(_row("GPU energy", result["energy_j"], words.joules))
    else:
        notes.append("Energy is unknown: not every run got a reading from its GPUs.")
    if result["simulated"]:
        notes.append(words.SIMULATED)
    if not any(result["switches"]):
        notes.append("No clock was changed, so both sides ran at stock.")
    columns = ["", ">At stock", f">Under {result['policy']}", ">Change", ">Interval", ""]
    return "\n".join([terminal.table(columns, rows), "", *notes])
