"""A workload at one setting against the same at stock, by whichever signal tells most."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from enum import Enum

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.power import NEGLIGIBLE, idle_shares
from clfreq.governor.measure.rates import Rates, Ratio
from clfreq.governor.measure.speeds import Speeds

MEMORY_ERROR, MEMORY_STEP = 0.015, 0.005  # how far utilisation strays from speed; and half of NVML's whole percent
NO_GAPS = 0.01  # of the work; with fewer, one queue's progress is its launches' speed
MAIN_QUEUE = 0.1  # of the GPU's time; the job may be waiting for any queue that takes this much
DISAGREE_DEVIATIONS, DISAGREE = 2.5, 0.005  # two signals disagree if they differ by both of these together
SURER = 0.7  # progress replaces a signal that agrees with it only if its error is this much smaller
TELLS_QUEUES_APART = 0.02  # an error of progress below this
FINE_GAP_S = 0.02  # a reading holds so many shorter gaps that its noise shows them
LEAST_WALL_TIME, MOST_WALL_TIME = 0.7, 20.0  # beyond these, progress shows something other than the clocks
PACED_AFTER_VISITS = 3  # to stock
PACED_ERRORS = 2  # times its error, by which a host whose load swings between those visits can mislead progress


class Signal(Enum):
    LAUNCHES = "launches"
    PROGRESS = "progress"
    MEMORY = "memory"
    PROFILE = "profile"


@dataclass
class Spent:
    """Seconds at one setting."""

    busy_s: float = 0.0
    gaps_s: float = 0.0  # after that work
    awake_s: float = 0.0  # the part of the gaps that is too short for the GPU to rest in
    interruptions: int = 0  # each may have hidden a gap


@dataclass(frozen=True)
class Comparison:
    """Ratios to stock, for the same work."""

    signal: Signal
    wall_time: Ratio  # as the program feels it, since a delay may hide in a gap; for each second of the GPU's work
    gpu_time: Ratio | None
    energy: Ratio | None  # short gaps included
    used_w: float = 0.0  # joules for each busy second at this setting, with its short gaps

    def time(self, on_gpu_alone: bool) -> Ratio | None:
        return self.gpu_time if on_gpu_alone else self.wall_time


def disagree(one: Ratio, other: Ratio) -> bool:
    noise = math.hypot(one.value * one.error, other.value * other.error)
    return abs(one.value - other.value) > DISAGREE_DEVIATIONS * noise + DISAGREE


@dataclass(frozen=True)
class Comparer:
    """``owner`` and a setting are the key of a power in ``watts``."""

    owner: Hashable
    speeds: Speeds
    spent: Mapping[Clocks, Spent]
    stock_visits: int
    watts: Rates
    table: ClockTable
    awake_share: float  # short gaps, for each second of work at stock
    longest_gap_s: float
    is_coupled: bool  # then progress shows the other GPUs' clocks, and not this one's

    def compare(self, setting: Clocks) -> Comparison | None:
        by_work = self._by_work(setting)
        busy_s = sum(spent.busy_s for spent in self.spent.values())
        has_gaps = self.awake_share >= NO_GAPS or self.speeds.hiding_gaps_s > NO_GAPS * busy_s
        tells_the_same = by_work and not has_gaps and len(self.speeds.active_queues) == 1
        if self.is_coupled or tells_the_same:
            return by_work
        by_progress = self._by_progress(setting, by_work.gpu_time if by_work else None)
        if not by_work or not by_progress:
            return by_work or by_progress
        is_slower = by_progress.wall_time.value > by_work.wall_time.value
        if disagree(by_work.wall_time, by_progress.wall_time):
            return by_progress if is_slower or self._is_paced(by_work.wall_time, by_progress.wall_time) else by_work
        if is_slower and len(self.speeds.active_queues) > 1 and by_progress.wall_time.error < TELLS_QUEUES_APART:
            return by_progress  # launches give only the queues' average
        return by_progress if by_progress.wall_time.error < SURER * by_work.wall_time.error else by_work

    def _is_paced(self, by_work: Ratio, by_progress: Ratio) -> bool:
        """Whether progress is believed to say that slower launches cost less than they seem to."""
        doubted = Ratio(by_progress.value, PACED_ERRORS * by_progress.error)
        return self.stock_visits >= PACED_AFTER_VISITS and disagree(by_work, doubted)

    def _by_work(self, setting: Clocks) -> Comparison | None:
        """The gaps are taken to stay as long as they are."""
        signal, gpu_time = Signal.LAUNCHES, self._by_launches(setting)
        by_memory = self._by_memory(setting)
        if by_memory and (not gpu_time or (by_memory.error < gpu_time.error and not disagree(by_memory, gpu_time))):
            signal, gpu_time = Signal.MEMORY, by_memory
        if not gpu_time:
            return None
        there, at_stock = self._mixture(setting, 1, self.awake_share / gpu_time.value), self._at_stock()
        return Comparison(
            signal, gpu_time, gpu_time, _product(self.watts.ratio(there, at_stock), gpu_time), self.watts.value(there)
        )

    def _by_launches(self, setting: Clocks) -> Ratio | None:
        """Where no whole launch ran at stock, they still compare with a setting that memory utilisation has timed."""
        launches = self.speeds.launches.rates
        found = [launches.ratio({STOCK: 1}, {setting: 1})]
        for between in self.speeds.memory.seconds:
            if isinstance(between, Clocks) and between not in (STOCK, setting) and (first := self._by_memory(between)):
                found.append(_product(launches.ratio({between: 1}, {setting: 1}), first))
        return min(filter(None, found), key=lambda ratio: ratio.error, default=None)

    def _by_memory(self, setting: Clocks) -> Ratio | None:
        memory = self.speeds.memory
        if not (ratio := memory.ratio({STOCK: 1}, {setting: 1})):
            return None
        strays = max(MEMORY_ERROR, MEMORY_STEP / memory.value({setting: 1}))
        return Ratio(ratio.value, math.hypot(ratio.error, strays))

    def _by_progress(self, setting: Clocks, gpu_time: Ratio | None) -> Comparison | None:
        """The job is as slow as its slowest queue, and takes energy as its average one."""
        gauges = self.speeds.active_queues
        total_s = sum(gauge.busy_s for gauge in gauges)
        main = [gauge for gauge in gauges if gauge.busy_s >= MAIN_QUEUE * total_s]
        ratios = [ratio for gauge in main if (ratio := gauge.rates.ratio({STOCK: 1}, {setting: 1}))]
        spent, at_stock = self.spent[setting], self.spent.get(STOCK)
        if not (total_s and ratios and len(ratios) == len(main) and at_stock and spent.busy_s and at_stock.busy_s):
            return None
        slowest = max(ratios, key=lambda ratio: ratio.value * (1 - ratio.error))  # and not merely the noisiest
        wall_s = spent.busy_s + spent.gaps_s
        # A host's load changes in ways that a few visits to stock can miss.
        chance = max(self._gaps_in_doubt(spent), self._gaps_in_doubt(at_stock))
        error = math.hypot(slowest.error * (1 + 1 / max(self.stock_visits, 1)), chance)
        mean = sum(ratio.value * gauge.busy_s for ratio, gauge in zip(ratios, main, strict=True))
        mean /= sum(gauge.busy_s for gauge in main)
        lost_s = wall_s * (1 - 1 / slowest.value)
        wall_time = max(
            1 / max(1 - lost_s / spent.busy_s, 1 / MOST_WALL_TIME),
            min(gpu_time.value, 1) if gpu_time else LEAST_WALL_TIME,
        )
        wall_ratio = Ratio(wall_time, error * wall_time * wall_s / spent.busy_s / slowest.value)
        if gpu_time and wall_time > gpu_time.value and disagree(wall_ratio, gpu_time):
            gpu_time = wall_ratio  # the program cannot lose more than the GPU does
        power = self.watts.ratio(self._as_spent(setting, spent), self._as_spent(STOCK, at_stock))
        used_w = self.watts.value(self._mixture(setting, 1, spent.awake_s / spent.busy_s))
        return Comparison(Signal.PROGRESS, wall_ratio, gpu_time, _product(power, Ratio(mean, error)), used_w)

    def _gaps_in_doubt(self, spent: Spent) -> float:
        """The share of the time. One long gap more or less is chance, and each interruption may have hidden one."""
        doubt_s = (1 + spent.interruptions) * max(self.longest_gap_s - FINE_GAP_S, 0)
        return doubt_s / (spent.busy_s + spent.gaps_s)

    def _at_stock(self) -> dict[Hashable, float]:
        return self._mixture(STOCK, 1, self.awake_share)

    def _as_spent(self, setting: Clocks, spent: Spent) -> dict[Hashable, float]:
        busy = spent.busy_s / (spent.busy_s + spent.awake_s)
        return self._mixture(setting, busy, 1 - busy)

    def _mixture(self, setting: Clocks, busy: float, idle: float) -> dict[Hashable, float]:
        gaps = idle_shares(setting, self.table, idle) if idle > NEGLIGIBLE else {}
        return {(self.owner, setting): busy, **gaps}

    def stock_w(self) -> Ratio | None:
        """Joules for each second of work at stock, short gaps included."""
        shares = self._at_stock()
        power_w = self.watts.value(shares)
        return Ratio(power_w, self.watts.error(shares)) if power_w else None


def _product(one: Ratio | None, other: Ratio) -> Ratio | None:
    return Ratio(one.value * other.value, math.hypot(one.error, other.error)) if one else None


def _pooled(one: Ratio | None, other: Ratio | None) -> Ratio | None:
    if not one or not other:
        return one or other
    weight = other.error**2 / (one.error**2 + other.error**2)
    return Ratio(weight * one.value + (1 - weight) * other.value, one.error * math.sqrt(weight))


def pool(measured: Comparison, remembered: Comparison) -> Comparison:
    wall_time = _pooled(measured.wall_time, remembered.wall_time) or measured.wall_time
    gpu_time = wall_time if measured.gpu_time == measured.wall_time else measured.gpu_time
    return replace(measured, wall_time=wall_time, gpu_time=gpu_time, energy=_pooled(measured.energy, remembered.energy))
