"""What the job has saved and lost so far, against the same work as it was measured at stock."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.governor.measure.account import Account
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.comparison import disagree
from clfreq.governor.measure.rates import Rates, Shares
from clfreq.governor.measure.record import Record
from clfreq.model.curve import INTERVAL_90, Floats

COMPARED = 0.035  # with a larger error, the model's curve through all the readings says more than one of them
COUNTER_ERROR = 0.003  # of the energy: what a comparison cannot see, such as the ends of pauses
ASSUMED_LOAD, ASSUMED_LIMIT_W = 0.7, 300.0  # for a GPU that gives no reading


class Totals(NamedTuple):
    saved_j: float
    saved_doubt_j: float  # to each side, for a 90% interval
    slowdown: float
    compared: float  # the share of the time away from stock whose figures were measured


def assumed_w(table: ClockTable) -> float:
    return ASSUMED_LOAD * (table.power_limit_w or ASSUMED_LIMIT_W)


def stock_power_w(record: Record) -> float:
    if record.stock_w:
        return record.stock_w.value
    curve = record.estimate.curve()
    return curve.stock_power_w or assumed_w(curve.table)


class Savings:
    def __init__(self, watts: Rates) -> None:
        self._watts = watts
        self._idle_s: dict[Hashable, float] = {}  # seconds at each idle power: those avoided, less those spent
        self._may_be_faster = False
        self._account = Account(self._value)
        self.time_s = 0.0  # of work and gaps
        self._away_s = self._stalled_s = self._stalled_j = self._absorbed_s = 0.0

    def worked(self, record: Record, setting: Clocks, busy_s: float) -> None:
        self.time_s += busy_s
        if setting != STOCK:
            self._away_s += busy_s
            self._may_be_faster |= setting.core_mhz > record.stock.core_mhz or setting.mem_mhz > record.stock.mem_mhz
            self._account.add(record, setting, busy_s)

    def waited(self, gap_s: float) -> None:
        self.time_s += gap_s

    def idled(self, seconds: float, shares: Shares, at_stock: Shares) -> None:
        """The clocks stayed locked into a pause or a long gap, where the GPU would otherwise have rested."""
        for mixture, signed_s in ((at_stock, seconds), (shares, -seconds)):
            for key, share in mixture.items():
                self._idle_s[key] = self._idle_s.get(key, 0) + share * signed_s

    def stalled(self, seconds: float, power_w: float) -> None:
        """The GPU waited for clfreq. The time itself is booked as work or as a gap."""
        self._stalled_s += seconds
        self._stalled_j += seconds * power_w

    def absorbed(self, seconds: float, at_stock: Shares) -> None:
        """The work took this much longer in place of waiting for other ranks."""
        self._absorbed_s += seconds
        self.idled(seconds, {}, at_stock)

    def totals(self) -> Totals:
        lost_s, saved_j, error_j, compared_s = (np.zeros(4) + self._account.total()).tolist()
        lost_s -= self._absorbed_s
        lost_s = self._stalled_s + (lost_s if self._may_be_faster else max(lost_s, 0))  # else a gain is noise
        idle_j, idle_error_j = self._watts.total(self._idle_s)
        saved_j, error_j = saved_j + idle_j, math.hypot(error_j, idle_error_j)
        slowdown = lost_s / max(self.time_s - lost_s, self.time_s / 100, 1e-9)
        compared = compared_s / self._away_s if self._away_s else 1.0
        return Totals(saved_j - self._stalled_j, INTERVAL_90 * error_j, slowdown, compared)

    def _value(self, record: Record, seconds: Mapping[Clocks, float]) -> Floats:
        """Seconds lost, joules saved, their standard error, and the seconds whose figures were measured."""
        total, comparisons, power_w = np.zeros(4), record.comparisons, stock_power_w(record)
        has_readings = any(one.energy and one.energy.error < COMPARED for one in record.measured.values())
        for setting, busy_s in seconds.items():
            found = comparisons.get(setting)
            wall_time, energy = (found.wall_time, found.energy) if found else (None, None)
            is_compared = bool(energy and energy.error < COMPARED)
            if not wall_time or wall_time.error >= COMPARED:
                modelled = record.estimate.ratios(setting)[0]
                wall_time = wall_time if wall_time and disagree(wall_time, modelled) else modelled
            if not energy or not is_compared:
                energy = record.estimate.ratios(setting)[1]
            is_paced = found and found.gpu_time and found.gpu_time != found.wall_time
            stock_s = busy_s / (found.gpu_time.value if found and found.gpu_time and is_paced else wall_time.value)
            stock_j = (
                busy_s * found.used_w / energy.value if found and found.used_w and is_compared else stock_s * power_w
            )
            error_j = stock_j * (energy.value * energy.error + COUNTER_ERROR)
            total += busy_s * (1 - 1 / wall_time.value), stock_j * (1 - energy.value), error_j, busy_s * has_readings
        return total
