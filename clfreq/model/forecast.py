"""What the governor would save on work that has only been seen at stock.

The governor learns the true curves, so it does about as well as the best choice on them, whatever they are. A forecast
therefore makes that choice on each of several curves that the model finds possible, and takes off what learning costs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clfreq.model.curve import Curve, Floats, Mask, grid, stock_index

DRAWS = 40  # of each part's possible curves
PRICES = np.geomspace(0.004, 100, 24)  # of a second, in seconds' worth of the job's mean power
IDLE_FOLLOWS = np.resize([0.5, 0.75, 1.0], DRAWS)  # the power of a kernel, to these powers; no sweep has idle rows
WAITING_POWER = 0.4  # between short kernels, of theirs
# Fitted to replays of the applications that the governor was tuned on.
LEARNING_S = 1.0  # of each part's work, which saves nothing
REACHED, REACHED_UNDER_A_LIMIT = 0.95, 0.88  # of the best choice's saving
TAIL = 0.04  # of the curves, which the interval leaves out at each end
DOUBT = 0.04  # of the working time's energy, for all that no curve shows
SEARCH_COSTS = 0.01  # of it, where there is nothing to find


@dataclass(frozen=True)
class Part:
    """Of a job: something that would get clocks of its own."""

    curve: Curve
    allowed: Mask
    busy_s: float
    gaps_s: float
    busy_w: float
    idle_w: float
    duty: float = 1.0  # the share of ``busy_s`` in which a kernel really runs
    is_known: bool = True  # False if the model has no sweep of this GPU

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
    """The seconds lost and the joules saved, with a row for each possible curve and a column for each allowed pair."""
    curve, table = part.curve, part.curve.table
    cores, memories = (grid(table) / table.stock).T
    allowed = part.allowed & (
        (cores <= 1) | (memories < 1)
    )  # what keeps stock where it is would hold a higher clock too
    allowed[stock_index(table)] = True
    one_curve = np.array([1 / curve.speedup, curve.energy])[:, None].repeat(DRAWS, axis=1)
    time, energy = one_curve if curve.drawn is None else curve.drawn
    idle = (energy / time) ** IDLE_FOLLOWS[:, None]
    # Where the host sets the pace, slower kernels first fill the time for which the GPU would have waited.
    waiting_w = part.busy_w * WAITING_POWER / (part.duty + (1 - part.duty) * WAITING_POWER)
    kernels_j = part.busy_s * (part.busy_w - (1 - part.duty) * waiting_w)
    waiting_s = part.busy_s * np.maximum(1 - part.duty * time, 0) * (part.duty < 1)
    used_j = kernels_j * energy + (waiting_s * waiting_w + part.gaps_s * part.idle_w) * idle
    lost_s = part.busy_s * (part.duty * time - 1) + waiting_s
    governed = 1 / (1 + LEARNING_S / (part.busy_s + part.gaps_s))
    return governed * lost_s[:, allowed], governed * (part.energy_j - used_j[:, allowed])


def _at_each_price(parts: Sequence[Part], prices_w: Floats, limit: float) -> tuple[Floats, Floats]:
    """Seconds lost and joules saved, by part, curve and price of time. Each part's kindest curves come last."""
    lost, saved = [], []
    for part in parts:
        lost_s, saved_j = _outcomes(part)
        best = np.argmax(saved_j[:, None, :] - prices_w[:, None] * lost_s[:, None, :], axis=2)
        lost_s, saved_j = np.take_along_axis(lost_s, best, axis=1), np.take_along_axis(saved_j, best, axis=1)
        order = np.argsort([_within(*row, limit * part.busy_s)[1] for row in zip(lost_s, saved_j, strict=True)])
        lost.append(lost_s[order])
        saved.append(saved_j[order])
    return np.array(lost), np.array(saved)


def _within(lost_s: Floats, saved_j: Floats, allowed_s: float) -> tuple[float, float]:
    """From the totals at rising prices. Between two of them, and up to stock, the governor takes turns."""
    if lost_s[0] <= allowed_s:
        return lost_s.item(0), saved_j.item(0)
    rising_s, rising_j = np.append(min(lost_s[-1], 0), lost_s[::-1]), np.append(0, saved_j[::-1])
    return allowed_s, float(np.interp(allowed_s, rising_s, rising_j))


def forecast(parts: Sequence[Part], goal: Goal) -> Forecast:
    busy_s, gaps_s = sum(part.busy_s for part in parts), sum(part.gaps_s for part in parts)
    energy_j, limit = sum(part.energy_j for part in parts), math.inf if goal.limit is None else goal.limit
    mean_w = energy_j / (busy_s + gaps_s)
    least_price_w = goal.host_w + goal.time_exponent * (mean_w + goal.host_w)
    lost_s, saved_j = _at_each_price(parts, least_price_w + mean_w * PRICES, limit)
    allowed_s = limit * (busy_s if goal.limits_gpu_alone else busy_s + gaps_s)
    totals = zip(lost_s.sum(axis=0), saved_j.sum(axis=0), strict=True)
    reached = REACHED if goal.limit is None else REACHED_UNDER_A_LIMIT
    losses_s, savings_j = reached * np.array([_within(lost, saved, allowed_s) for lost, saved in totals]).T
    expected_j = float(savings_j.mean())
    # Not all parts turn out kind, or unkind, together.
    together = math.sqrt((1 + sum((part.energy_j / energy_j) ** 2 for part in parts)) / 2)
    below_j, above_j = (
        math.hypot(together * (end_j - expected_j), DOUBT * energy_j)
        for end_j in np.quantile(savings_j, (TAIL, 1 - TAIL))
    )
    least_j = max(expected_j - below_j, -SEARCH_COSTS * energy_j)
    if not all(part.is_known for part in parts):  # its voltage may not fall at all, or more steeply than any other's
        least_j, above_j = -SEARCH_COSTS * energy_j, math.hypot(above_j, expected_j)
    return Forecast(expected_j, least_j, expected_j + above_j, max(float(losses_s.mean()) / (busy_s + gaps_s), 0))
