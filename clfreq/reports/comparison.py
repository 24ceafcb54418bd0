"""Rounds of runs at stock, under a policy and at fixed clocks: the changes with their confidence intervals."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

from clfreq.reports import words
from clfreq.reports.words import Entry
from clfreq.system import terminal

FORMAT = 1
CONFIDENCE = 0.95


class Run(NamedTuple):
    time_s: float
    report: Entry


class FixedArm(NamedTuple):
    core_mhz: int  # as asked for
    is_best: bool  # whether the warm-up chose it
    runs: Sequence[Run]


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


def _energy_j(run: Run) -> float | None:
    readings = [gpu["energy_j"] for gpu in run.report["gpus"]]
    return sum(readings) if readings and all(readings) else None


_MEASURES: dict[str, Callable[[Run], float | None]] = {"time_s": lambda run: run.time_s, "energy_j": _energy_j}
_LABELS: dict[str, tuple[str, words.Unit]] = {
    "time_s": ("Time", words.seconds),
    "energy_j": ("GPU energy", words.joules),
}


def _figure(sides: dict[str, list[float | None]]) -> Entry | None:
    """From the first side to the second: pair by pair, which cancels a drift, and on logarithms, as it is a ratio."""
    if not all(map(all, sides.values())):
        return None
    known = {side: [value for value in values if value] for side, values in sides.items()}
    logs = [math.log(after / before) for before, after in zip(*known.values(), strict=True)]
    mean, half = statistics.fmean(logs), _half_width(logs)
    interval = [math.expm1(mean - half), math.expm1(min(mean + half, 100))]
    return {**known, "change": math.expm1(mean), "interval": interval}


def _figures(**sides: Sequence[Run]) -> Entry:
    return {
        key: _figure({side: [measure(run) for run in runs] for side, runs in sides.items()})
        for key, measure in _MEASURES.items()
    }


def _set_mhz(arm: FixedArm) -> int:
    """A job takes the nearest clock that the GPU lists and the site allows."""
    choices = (kernel.get("choice") for kernel in words.busiest(arm.runs[0].report))
    return next((int(choice["core_mhz"]) for choice in choices if choice), arm.core_mhz)


def compare(stock: Sequence[Run], policy: Sequence[Run], fixed: Sequence[FixedArm] = ()) -> Entry:
    """Every arm has one run for each round."""
    return {
        "format": FORMAT,
        "policy": policy[0].report["policy"],
        "simulated": any(words.is_simulated(run.report) for run in policy),
        "switches": [run.report["switches"] for run in policy],
        **_figures(stock=stock, policy=policy),
        "fixed": [
            {
                "core_mhz": _set_mhz(arm),
                "best": arm.is_best,
                "switches": [run.report["switches"] for run in arm.runs],
                **_figures(stock=stock, fixed=arm.runs),
                "policy": _figures(fixed=arm.runs, policy=policy),
            }
            for arm in fixed
        ],
    }


def _row(label: str, unit: words.Unit, figure: Entry, sides: Sequence[str]) -> list[str]:
    means = [f"{unit(statistics.fmean(figure[side]))} +/- {unit(_half_width(figure[side]))}" for side in sides]
    change, low, high = (words.percent(share, "+.1f") for share in (figure["change"], *figure["interval"]))
    verdict = "less" if figure["interval"][1] < 0 else "more" if figure["interval"][0] > 0 else "no clear change"
    return [label, *means, change, f"{low} to {high}", verdict]


def _table(figures: Entry, **titles: str) -> str:
    """``titles`` are those of the two sides."""
    rows = [_row(*_LABELS[key], figures[key], list(titles)) for key in _MEASURES if figures[key]]
    return terminal.table(["", *(f">{title}" for title in titles.values()), ">Change", ">Interval", ""], rows)


def render(result: Entry) -> str:
    under_policy = f"Under {result['policy']}"
    tables = [_table(result, stock="At stock", policy=under_policy)]
    for arm in result["fixed"]:
        at_clock = f"At {arm['core_mhz']} MHz" + " (best)" * arm["best"]
        tables.append(_table(arm, stock="At stock", fixed=at_clock))
        tables.append(_table(arm["policy"], fixed=at_clock, policy=under_policy))
    rounds = f"{len(result['switches'])} {'rounds' if result['fixed'] else 'pairs'}"
    notes = [f"Measured over {rounds} of runs, with {CONFIDENCE:.0%} confidence intervals."]
    if any(arm["best"] for arm in result["fixed"]):
        notes.append(f"The best fixed clock is the one that the warm-up predicted for {result['policy']}.")
    if not all(figures["energy_j"] for figures in (result, *result["fixed"])):
        notes.append("Energy is unknown: not every run got a reading from its GPUs.")
    if result["simulated"]:
        notes.append(words.SIMULATED)
    if not any(result["switches"]):
        notes.append("The policy changed no clock, so it ran at stock too.")
    for arm in result["fixed"]:
        if unset := arm["switches"].count(0):
            notes.append(f"In {words.count(unset, 'run')}, {arm['core_mhz']} MHz was never set: the GPU ran at stock.")
    return "\n\n".join([*tables, "\n".join(notes)])
