"""What the governor would save on work that has only been seen at stock.

The governor learns the true curves, so it does about as well as the best choice on them, whatever they are. A forecast
therefore makes that choice on each of several curves that the model finds possible, and takes off what learning costs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from clfreq.model.curve import Curve, Floats, Mask, grid, least_speedup, stock_index
from clfreq.model.pareto import STEEPEST

DEVIATIONS = np.array([NormalDist().inv_cdf(share) for share in np.linspace(0.05, 0.95, 10)])  # the kindest first
IDLE_AT_NO_CLOCK = 0.55  # of an awake GPU's idle power at stock
PRICES = np.geomspace(1e-3, 1e2, 40)  # of a second, in seconds' worth of the job's mean power
# Fitted to replays of the applications that the governor was tuned on.
LEARNING_S = 1.0  # of each part's work, which saves nothing
REACHED, REACHED_UNDER_A_LIMIT = 0.97, 0.88  # of the best choice's saving
WIDER = 1.0  # than the model's own doubt
DOUBT = 0.02  # of the working time's energy, for all that no curve shows


@dataclass(frozen=True)
class Part:
    """Of a job: something that would get clocks of its own."""

    curve: Curve
    allowed: Mask
    busy_s: float
    gaps_s: float
    busy_w: float
    idle_w: float

    @property
    def energy_j(self) -> float:
        return self.busy_s * self.busy_w + self.gaps_s * self.idle_w


class Goal(NamedTuple):
    limit: float | None  # on the slowdown
    time_exponent: int = 0  # in the cost that is to be least: energy times a power of time
    host_w: float = 0.0
    limits_gpu_alone: bool = False


class Forecast(NamedTuple):
    saved_j: float
    least_j: float  # the ends of a 90% interval
    most_j: float
    slowdown: float


def _outcomes(part: Part) -> tuple[Floats, Floats]:
    """The seconds lost and the joules saved, with a row for each of DEVIATIONS and a column for each allowed pair."""
    curve, deviations = part.curve, WIDER * DEVIATIONS[:, None]
    table, allowed = curve.table, part.allowed.copy()
    allowed[stock_index(table)] = True
    longest = least_speedup(table) ** -STEEPEST
    time = np.clip(np.exp(deviations * curve.speedup_sd) / curve.speedup, np.minimum(1 / curve.speedup, 1), longest)
    energy = curve.energy * np.exp(deviations * curve.energy_sd - curve.energy_sd**2 / 2)
    cores, memories = (grid(table) / table.stock).T
    idle = IDLE_AT_NO_CLOCK + (1 - IDLE_AT_NO_CLOCK) * cores**2 * memories
    saved_j = part.busy_s * part.busy_w * (1 - energy) + part.gaps_s * part.idle_w * (1 - idle)
    governed = 1 / (1 + LEARNING_S / (part.busy_s + part.gaps_s))
    return governed * part.busy_s * (time[:, allowed] - 1), governed * saved_j[:, allowed]


def _at_each_price(parts: Sequence[Part], prices_w: Floats) -> tuple[Floats, Floats]:
    """Seconds lost and joules saved, by part, deviation and price, where time is bought at that price."""
    lost, saved = [], []
    for lost_s, saved_j in map(_outcomes, parts):
        best = np.argmax(saved_j[:, None, :] - prices_w[:, None] * lost_s[:, None, :], axis=2)
        lost.append(np.take_along_axis(lost_s, best, axis=1))
        saved.append(np.take_along_axis(saved_j, best, axis=1))
    return np.array(lost), np.array(saved)


def _within(lost_s: Floats, saved_j: Floats, allowed_s: float) -> tuple[float, float]:
    """From the totals at rising prices. Between two of them, and up to stock, the governor takes turns."""
    if lost_s[0] <= allowed_s:
        return lost_s.item(0), saved_j.item(0)
    rising_s, rising_j = np.append(min(lost_s[-1], 0), lost_s[::-1]), np.append(0, saved_j[::-1])
    return allowed_s, float(np.interp(allowed_s, rising_s, rising_j))


def forecast(parts: Sequence[Part], goal: Goal) -> Forecast:
    busy_s, gaps_s = sum(part.busy_s for part in parts), sum(part.gaps_s for part in parts)
    energy_j = sum(part.energy_j for part in parts)
    mean_w = energy_j / (busy_s + gaps_s)
    least_price_w = goal.host_w + goal.time_exponent * (mean_w + goal.host_w)
    lost_s, saved_j = _at_each_price(parts, least_price_w + mean_w * np.append(0, PRICES))
    allowed_s = math.inf if goal.limit is None else goal.limit * (busy_s if goal.limits_gpu_alone else busy_s + gaps_s)
    totals = zip(lost_s.sum(axis=0), saved_j.sum(axis=0), strict=True)
    losses_s, savings_j = np.array([_within(lost, saved, allowed_s) for lost, saved in totals]).T
    reached = REACHED if goal.limit is None else REACHED_UNDER_A_LIMIT
    expected_j = reached * float(savings_j.mean())
    # Not all parts turn out kind, or unkind, together.
    together = math.sqrt((1 + sum((part.energy_j / energy_j) ** 2 for part in parts)) / 2)
    below_j, above_j = (
        math.hypot(together * (reached * end_j - expected_j), DOUBT * energy_j)
        for end_j in (savings_j.min(), savings_j.max())
    )
    slowdown = max(reached * float(losses_s.mean()) / (busy_s + gaps_s), 0)
    return Forecast(
        expected_j, max(expected_j - below_j, min(expected_j, -DOUBT * energy_j / 4)), expected_j + above_j, slowdown
    )
