"""What the GPU's sensors show over a stretch of a load's work."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise

from clfreq.gpu import Gpu, Sample
from clfreq.selftest.load import Load

POLL_S = 0.005


@dataclass(frozen=True)
class Stretch:
    """A figure is None where the GPU shows none."""

    launch_s: float
    mean_core_mhz: float
    core_mhz: int | None  # the medians
    mem_mhz: int | None
    sampled_w: float | None  # the mean of the power readings
    counted_w: float | None  # the energy counter's pace, from its first move to its last
    counter_still_s: float | None  # the longest time in which it did not move


def _median(readings: Iterable[int | None]) -> int | None:
    """A resting GPU may show a clock of zero."""
    shown = [mhz for mhz in readings if mhz]
    return statistics.median_low(shown) if shown else None


def _counter(counts: list[tuple[float, float]]) -> tuple[float | None, float | None]:
    """Its pace and its longest standstill, from pairs of a time and an energy."""
    if not counts:
        return None, None
    moves = [now for before, now in pairwise(counts) if now[1] != before[1]]
    still_s = max(now[0] - before[0] for before, now in pairwise([counts[0], *moves, counts[-1]]))
    if len(moves) < 2:
        return None, still_s
    (first_s, first_j), (last_s, last_j) = moves[0], moves[-1]
    return (last_j - first_j) / (last_s - first_s), still_s


def watch(gpu: Gpu, load: Load, seconds: float, has_begun: Callable[[], bool] = lambda: True) -> Stretch:
    """From now until ``seconds`` after something ``has_begun``, which may itself take as long."""
    samples: list[Sample] = []
    counts: list[tuple[float, float]] = []
    first = load.lap()
    end_s, is_waiting = first.at_s + 2 * seconds, True
    while not samples or time.monotonic() < end_s:
        if is_waiting and has_begun():
            end_s, is_waiting = min(end_s, time.monotonic() + seconds), False
        samples.append(gpu.sample())
        if (energy_j := gpu.energy_j()) is not None:
            counts.append((time.monotonic(), energy_j))
        time.sleep(POLL_S)
    last = load.lap()
    powers_w = [sample.power_w for sample in samples if sample.power_w is not None]
    return Stretch(
        (last.at_s - first.at_s) / (last.launches - first.launches),
        statistics.fmean(sample.core_mhz or 0 for sample in samples),
        _median(sample.core_mhz for sample in samples),
        _median(sample.mem_mhz for sample in samples),
        statistics.fmean(powers_w) if powers_w else None,
        *_counter(counts),
    )


def comes_true(condition: Callable[[], object], within_s: float) -> bool:
    deadline_s = time.monotonic() + within_s
    while True:
        is_last_look = time.monotonic() > deadline_s
        if condition():
            return True
        if is_last_look:
            return False
        time.sleep(POLL_S)
