"""Plays a trace again, and reads off what the meter believed in each half of the program."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clfreq.governor import trace
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.launches import Launch, Mean
from clfreq.governor.measure.meter import Meter
from clfreq.governor.rerun import Rerun

Timing = Mapping[str, Any]  # what app.c prints
SETTLE_S = 2.5  # after the last queue of a half has begun, before its progress is compared
LATE_S = 0.1  # into a half, the launches of the one before have all been booked
TOTALS = ("alone", "in_runs", "overlapped")


class Figure(NamedTuple):
    measured: float | None
    true: float

    @property
    def error(self) -> float | None:
        return self.measured / self.true - 1 if self.measured else None


@dataclass(frozen=True)
class Half:
    launches_per_s: Figure
    known: float  # the share of the window in which the meter had a figure for the progress
    duration_s: Figure
    in_run_s: float  # the true time for each launch of a deep run
    totals: dict[str, Mean]  # that the duration comes from


@dataclass(frozen=True)
class Findings:
    halves: tuple[Half, Half]

    @property
    def lengthening(self) -> Figure:
        """The kernel's duration in the second half over that in the first."""
        first, second = (half.duration_s for half in self.halves)
        measured = second.measured / first.measured if first.measured and second.measured else None
        return Figure(measured, second.true / first.true)


class _Belief(NamedTuple):
    """It holds until the next."""

    at_s: float
    launches_per_s: float | None
    launch: Launch | None  # a copy


def _copy_of_launch(meter: Meter, kernel: str) -> Launch | None:
    for launches in meter.launches.values():
        for launch in launches.values():
            if launch.kind.name == kernel:
                return replace(launch, **{name: replace(getattr(launch, name)) for name in TOTALS})
    return None


def beliefs_in(path: Path, kernel: str = "") -> Iterator[_Belief]:
    """Of the first GPU."""
    rerun = None
    for line in trace.read(path):
        if isinstance(line, trace.Cut):
            return
        if isinstance(line, trace.Loop):
            rerun = rerun or Rerun(line)
        elif isinstance(line, trace.Turn) and line.gpu == 0 and rerun:
            rerun.play(line)
            meter = rerun.loop.meter
            rate = meter.workload.record.launches_per_s(STOCK) if meter.workload else None
            yield _Belief(line.at_s, rate, _copy_of_launch(meter, kernel) if kernel else None)


def _true_rate(half: Timing, from_s: float, until_s: float) -> float:
    launches = 0.0
    for queue in half["queues"]:
        before, after = np.interp([from_s, until_s], *np.transpose(queue["progress"]))
        launches += after - before
    return float(launches / (until_s - from_s))


def believed_rate(beliefs: list[_Belief], from_s: float, until_s: float) -> tuple[float | None, float]:
    """The mean over time, and the share of the time for which there was a figure."""
    held_s = np.diff(np.clip([belief.at_s for belief in beliefs] + [until_s], from_s, until_s))
    rates = np.array([belief.launches_per_s or 0.0 for belief in beliefs])
    known_s = float(held_s[rates > 0].sum())
    return float(held_s @ rates) / known_s if known_s else None, known_s / (until_s - from_s)


def _launch_between(beliefs: list[_Belief], from_s: float, until_s: float) -> Launch | None:
    """With the totals that were added in that time."""
    seen = [belief.launch for belief in beliefs if belief.launch and from_s <= belief.at_s <= until_s]
    if not seen:
        return None
    added = {}
    for name in TOTALS:
        first, last = getattr(seen[0], name), getattr(seen[-1], name)
        added[name] = Mean(last.total_s - first.total_s, last.count - first.count)
    return replace(seen[-1], **added)


def _half(beliefs: list[_Belief], timing: Timing, number: int) -> Half:
    half = timing["halves"][number]
    from_s = max(queue["progress"][0][0] for queue in half["queues"]) + SETTLE_S
    until_s = min(queue["progress"][-1][0] for queue in half["queues"])  # while every queue is at work
    rate, known = believed_rate(beliefs, from_s, until_s)
    launch = _launch_between(beliefs, half["start_s"] + LATE_S, half["end_s"])
    return Half(
        Figure(rate, _true_rate(half, from_s, until_s)),
        known,
        Figure(launch.duration_s if launch else None, timing["duration_s"][number]),
        timing["in_run_s"][number],
        {name: getattr(launch, name) for name in TOTALS} if launch else {},
    )


def analyse(path: Path, timing: Timing) -> Findings:
    """``path`` is a trace, not compressed. Raises InputError."""
    beliefs = list(beliefs_in(path, timing["kernel"]))
    return Findings((_half(beliefs, timing, 0), _half(beliefs, timing, 1)))
