"""All that has been measured of one workload since it last changed its ways."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from statistics import fmean

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.comparison import Comparer, Comparison, Signal, Spent, disagree, pool
from clfreq.governor.measure.estimate import Estimate, Share, blend, has_changed
from clfreq.governor.measure.launches import Launch
from clfreq.governor.measure.power import Power
from clfreq.governor.measure.profile import Cell, Learned
from clfreq.governor.measure.queues import Span
from clfreq.governor.measure.rates import Ratio
from clfreq.governor.measure.recollection import Recollection, Trust
from clfreq.governor.measure.speeds import Speeds
from clfreq.governor.measure.timeline import Timeline
from clfreq.gpu import Utilisation
from clfreq.model.curve import Floats, Mask, grid

TRIAL_S, LONGEST_TRIAL_S = 0.19, 1.0  # a setting is measured between these, once its power is known
POWER_IS_KNOWN = 0.04  # a standard error below this
VISIT_S = 0.1  # the least time at stock that counts as a visit
MISSED_CLOCK = 0.03  # a clock that is off by this much was not reached
READINGS_OF_CLOCK = 50  # that the mean of the clock reached remembers
GROWTH, STALE_S = 0.2, 2.0  # comparisons are redone when a setting's time has grown by this share, or this much
MAX_BLENDED, MAX_STORED = 32, 16  # launches, and settings
OVERLAPPED = 0.1  # of the time; beyond it, a launch's share of the GPU says little of the launch itself
UTILISATION_READINGS = 3  # whose mean the model is given
UTILISATION_WITHIN_S = 1.5  # of its time at stock; reading the counters is not free
MOSTLY_BUSY = 0.6  # of the time; with less, the host sets the pace, and the counters say little of the kernels
USABLE_ERROR = 0.1  # of a time that stands on its own, without the model
MARGIN_DEVIATIONS, WIDE_MARGIN_DEVIATIONS, WIDE_FROM = 0.5, 2.0, 0.005  # of the errors below this, and beyond it
TOO_GOOD, WARM_AFTER_VISITS = 0.04, 3  # a time this far below the shortest possible is believed after so many
WELL_MEASURED = 0.02  # a setting that is measured this well is not given the benefit of its neighbours


@dataclass
class GpuState:
    """What the records of one GPU have in common."""

    space: ClockSpace
    timeline: Timeline
    power: Power
    is_coupled: bool = False
    numbers: Iterator[int] = field(default_factory=count)  # for workloads


class Record:
    def __init__(self, gpu: GpuState, example: Mapping[Launch, float], stock: Clocks | None = None) -> None:
        """``example`` is the seconds of each launch in a first span."""
        self.speeds = Speeds(gpu.timeline)
        self.spent: dict[Clocks, Spent] = {}
        self.reached_mhz: dict[Clocks, float] = {}
        self.measured: dict[Clocks, Comparison] = {}  # in this run
        self.stock_w: Ratio | None = None
        self.stock_visits = 0
        self.away_s = self.since_stock_s = 0.0  # busy at other settings: in all, and since the last visit to stock
        self.unchecked_s = 0.0  # the same, between the last two visits
        self.busy_s = self.gaps_s = self.longest_gap_s = 0.0
        self.memory_utilisation = 0.0
        self._gpu, self._example, self._stock = gpu, dict(example), stock
        self._utilisations: list[Mapping[str, float]] = []  # at stock, of the busy time
        self._visit_s = 0.0
        self._unverified_s: dict[Clocks, float] = {}  # at settings that are new since the last visit to stock
        self._compared_s: dict[Clocks, float] = {}
        self._grown: list[Clocks] = []  # before the last comparison
        self._recollection: Recollection | None = None
        self._longest: dict[bool, Floats] = {}
        self.estimate = Estimate(gpu.space, self.stock, blend(self.shares()))

    @property
    def stock(self) -> Clocks:
        return self._stock or self._gpu.space.stock

    @property
    def trust(self) -> Trust | None:
        """In what an earlier run learned, if one did."""
        return self._recollection.trust if self._recollection else None

    @property
    def is_remembered(self) -> bool:
        return self.trust not in (None, Trust.REFUTED)

    @property
    def remembered(self) -> dict[Clocks, Comparison]:
        return self._recollection.comparisons if self._recollection and self.is_remembered else {}

    @property
    def comparisons(self) -> dict[Clocks, Comparison]:
        """This run's and the remembered ones together."""
        both = {**self.remembered, **self.measured}
        for setting in self.measured.keys() & self.remembered.keys():
            both[setting] = pool(self.measured[setting], self.remembered[setting])
        return both

    @property
    def stock_busy_s(self) -> float:
        """What its work so far would have taken at stock."""
        return sum(spent.busy_s * self.speedup(setting) for setting, spent in self.spent.items())

    def shares(self) -> list[Share]:
        found = [Share(launch, w.count, w.count * w.each_s) for launch, w in self.speeds.weights.items() if w.count]
        found = found or [Share(launch, s / launch.recent_s + 1e-9, s) for launch, s in self._example.items()]
        return sorted(found, key=lambda share: -share.seconds)[:MAX_BLENDED]

    def speedup(self, setting: Clocks) -> float:
        """Of the GPU's work: as measured, else as the model has it."""
        if setting == STOCK:
            return 1.0
        if (measured := self.measured.get(setting)) and measured.wall_time.error < USABLE_ERROR:
            return 1 / (measured.gpu_time or measured.wall_time).value
        return 1 / self.estimate.ratios(setting)[0].value

    def stock_s(self, launch: Launch) -> float | None:
        """What one launch takes at stock, if that or anything that leads to it has been measured."""
        weight, rates = self.speeds.weights.get(launch), self.speeds.launches.rates
        best = max(rates.seconds, key=lambda setting: (setting == STOCK, rates.seconds[setting]), default=None)
        if not weight:
            return None
        if not isinstance(best, Clocks) or not (speed := rates.value({best: 1})):
            return weight.each_s if launch.is_long else None  # what its first launch took
        return weight.each_s / speed * self.speedup(best)

    def launches_per_s(self, setting: Clocks) -> float | None:
        """Its progress of late, on all queues together."""
        gauges = self.speeds.active_queues
        return sum(gauge.rates.value({setting: 1}) * gauge.launches_per_work for gauge in gauges) or None

    def has_measured(self, setting: Clocks, for_s: float = TRIAL_S) -> bool:
        spent = self.spent.get(setting)
        if not spent or self.speeds.timed_s(setting) < for_s:
            return False
        if spent.busy_s + spent.gaps_s >= max(for_s, LONGEST_TRIAL_S):
            return True
        found = self.measured.get(setting)
        known = found.energy if found else self.stock_w if setting == STOCK else None
        return known is not None and known.error < POWER_IS_KNOWN

    def longest_times(self, on_gpu_alone: bool) -> Floats:
        """For each pair, the most that its time against stock can be, by measurements and no model."""
        if on_gpu_alone not in self._longest:
            space = self._gpu.space
            trusted = self.comparisons if self.trust is Trust.CONFIRMED else self.measured
            times = {at: time for at, one in trusted.items() if (time := one.time(on_gpu_alone))}
            longest, shortest = space.longest_times(self.stock).copy(), space.shortest_times(self.stock)
            for setting, time in times.items():
                possible = Ratio(max(time.value, shortest.item(space.place(setting, self.stock))), time.error)
                np.minimum(longest, _with_margin(possible) * space.longest_times(setting), out=longest)
            for setting, time in times.items():
                place = space.place(setting, self.stock)
                at_least = time.value if time.error < WELL_MEASURED else time.value / (1 + time.error)
                longest[place] = max(longest[place], at_least)
            self._longest[on_gpu_alone] = np.maximum(longest, shortest)
        return self._longest[on_gpu_alone]

    def time_together(self, seconds: Mapping[Clocks, float]) -> Ratio | None:
        """Against stock, of work that was spread over settings like this.

        None unless it is one launch over and over, judged by its own time. Weights of several have errors of their own.
        """
        if len(self.speeds.weights) > 1 or any(one.signal is Signal.PROGRESS for one in self.measured.values()):
            return None
        total_s, rates = sum(seconds.values()), self.speeds.launches.rates
        if any(self._is_too_good(at, time) for at in seconds if (time := rates.ratio({STOCK: 1}, {at: 1}))):
            return None
        return rates.ratio({STOCK: 1}, {at: s / total_s for at, s in seconds.items()})

    def unseen_loss_s(self, change: float) -> float:
        """What new settings may have lost beyond their measured times, had the work got this much quicker just then.

        A setting that is close to a proven one, or as slow as its clocks can make it, leaves little room for that.
        """
        space, loss_s = self._gpu.space, 0.0
        proven = {at: one.wall_time.value for at, one in self.measured.items() if at not in self._unverified_s}
        proven |= {at: one.wall_time.value for at, one in self.remembered.items()} | {self.stock: 1.0}
        for setting in self._unverified_s.keys() & self.measured.keys():
            place = space.place(setting, self.stock)
            longest = min(time * space.longest_times(at).item(place) for at, time in proven.items())
            room = longest / self.measured[setting].wall_time.value - 1
            loss_s += self._unverified_s[setting] * min(max(room, 0), change)
        return loss_s

    def reachable(self) -> Mask:
        """A clock that a power cap or the driver did not let the GPU reach is not asked for again."""
        space = self._gpu.space
        allowed, (cores, memories) = space.allowed.copy(), grid(space.table).T
        for setting, reached_mhz in self.reached_mhz.items():
            is_missed = setting != STOCK and abs(reached_mhz / setting.core_mhz - 1) > MISSED_CLOCK
            busy_s = self.spent.get(setting, Spent()).busy_s
            if is_missed and reached_mhz < setting.core_mhz and busy_s >= VISIT_S:
                allowed &= (cores <= reached_mhz) | (
                    memories < setting.mem_mhz
                )  # slower memory leaves cores more power
            elif is_missed and busy_s >= LONGEST_TRIAL_S:  # a brief reading may be of the setting before
                allowed &= cores >= reached_mhz
        return allowed

    @property
    def wants_utilisation(self) -> bool:
        is_early = self.busy_s - self.away_s < UTILISATION_WITHIN_S
        return is_early and len(self._utilisations) < UTILISATION_READINGS

    # What the meter tells it.

    def utilised(self, reading: Utilisation) -> None:
        shares = reading.shares if reading.busy >= MOSTLY_BUSY else {}
        self._utilisations.append({name: min(share / reading.busy, 1) for name, share in shares.items()})
        self._estimate(anew=bool(shares))

    def reached(self, setting: Clocks, clocks: Clocks) -> None:
        before_mhz = self.reached_mhz.get(setting, clocks.core_mhz)
        readings = READINGS_OF_CLOCK if self.speeds.timed_s(setting) else READINGS_OF_CLOCK / 10
        mean_mhz = self.reached_mhz[setting] = before_mhz + (clocks.core_mhz - before_mhz) / readings
        if setting == STOCK and (not self._stock or abs(self._stock.core_mhz / mean_mhz - 1) > MISSED_CLOCK):
            space = self._gpu.space
            self._stock = space.stock = space.stock_near(mean_mhz, clocks.mem_mhz)
            space.stock_is_known = True
        if self._stock and self._stock.mem_mhz > self._gpu.space.stock.mem_mhz:  # it was read before the load
            self._stock = self._gpu.space.stock
        if self.estimate.stock != self.stock:
            self.compare(anew=True)

    def worked(self, setting: Clocks, busy_s: float) -> None:
        if setting in self._unverified_s or (setting != STOCK and setting not in self.spent):
            self._unverified_s[setting] = self._unverified_s.get(setting, 0) + busy_s
        self.spent.setdefault(setting, Spent()).busy_s += busy_s
        self.busy_s += busy_s
        if setting != STOCK:
            self.away_s += busy_s
            self.since_stock_s += busy_s
            self._visit_s = 0.0
            return
        if self._visit_s < VISIT_S <= self._visit_s + busy_s:
            self.stock_visits += 1
            self._unverified_s = {}
            self.unchecked_s, self.since_stock_s = self.since_stock_s, 0.0
        self._visit_s += busy_s

    def waited(self, setting: Clocks, gap_s: float, awake_s: float) -> None:
        spent = self.spent.setdefault(setting, Spent())
        spent.gaps_s += gap_s
        spent.awake_s += awake_s
        self.gaps_s += gap_s
        self.longest_gap_s = max(self.longest_gap_s, gap_s)

    def interrupted(self, setting: Clocks) -> None:
        """Something else has the GPU, so the time until each queue goes on is not this workload's."""
        self.speeds.interrupt()
        self.spent[setting].interruptions += 1

    def rested(self) -> None:
        """The clocks went back in a gap. The work that then runs at stock begins a burst, so it meets too few gaps."""
        if STOCK in self.spent:
            self.spent[STOCK].interruptions += 1

    def compare_if_due(self, setting: Clocks) -> None:
        busy_s, compared_s = self.spent[setting].busy_s, self._compared_s.get(setting, 0)
        if busy_s - compared_s > min(GROWTH * compared_s, STALE_S):
            self.compare()

    def compare(self, anew: bool = False) -> None:
        """Brings the comparisons up to date, and the estimate if they have changed markedly or ``anew`` is given."""
        grown = [setting for setting, spent in self.spent.items() if spent.busy_s != self._compared_s.get(setting)]
        self._compared_s = {setting: spent.busy_s for setting, spent in self.spent.items()}
        # The last one's power may have come in since. A visit to stock bears on them all.
        stale, self._grown = {*grown, *self._grown}, grown or self._grown
        if anew or STOCK in stale:
            stale = set(self.spent)
        gpu, awake_s = self._gpu, sum(spent.awake_s for spent in self.spent.values())
        awake_share = awake_s / self.stock_busy_s if awake_s and self.busy_s else 0.0
        watts, table = gpu.power.watts, gpu.space.table
        visits, gap_s = self.stock_visits, self.longest_gap_s
        comparer = Comparer(self, self.speeds, self.spent, visits, watts, table, awake_share, gap_s, gpu.is_coupled)
        self.stock_w = comparer.stock_w() or self.stock_w
        for setting in self.spent:
            if setting in stale and setting != STOCK and (found := comparer.compare(setting)):
                before = self.measured.get(setting)
                if self._is_too_good(setting, found.wall_time):
                    self.measured.pop(setting, None)
                elif found.energy or not before or not before.energy:  # else the power meter has had to forget it
                    self.measured[setting] = found
        self._longest = {}
        if self._recollection and self.is_remembered:
            self._recollection.check_comparisons(self.measured)
        self._estimate(anew)

    def _is_too_good(self, setting: Clocks, time: Ratio) -> bool:
        """Work that seems faster than its clocks allow was still warming up at stock, unless later visits agree."""
        if self.stock_visits >= WARM_AFTER_VISITS:
            return False
        space = self._gpu.space
        shortest = space.shortest_times(self.stock).item(space.place(setting, self.stock))
        return time.value < shortest - TOO_GOOD and disagree(time, Ratio(shortest, 0))

    def _estimate(self, anew: bool) -> None:
        old, powers = self.estimate, self._untimed_powers()
        found = {self._as_reached(setting): comparison for setting, comparison in self.comparisons.items()}
        anew = anew or bool(old.stock_w) != bool(self.stock_w) or found.keys() != old.comparisons.keys()
        anew = anew or any(has_changed(old.powers.get(at), power) for at, power in powers.items())
        anew = anew or any(_differ(old.comparisons[at], comparison) for at, comparison in found.items())
        if anew or (not old.launch_s and self._launch_s(self.shares())):
            shares = self.shares()
            evidence = replace(blend(shares), utilisation=self._utilisation())
            launch_s = self._launch_s(shares)
            self.estimate = Estimate(self._gpu.space, self.stock, evidence, launch_s, self.stock_w, found, powers)

    def _as_reached(self, setting: Clocks) -> Clocks:
        reached_mhz = self.reached_mhz.get(setting, setting.core_mhz)
        is_missed = abs(reached_mhz / setting.core_mhz - 1) > MISSED_CLOCK / 3
        return Clocks(round(reached_mhz), setting.mem_mhz) if is_missed else setting

    def _untimed_powers(self) -> dict[Clocks, Ratio]:
        """A long launch shows its power long before its speed, and that alone can tell that a setting does not pay."""
        watts, untimed = self._gpu.power.watts, self.spent.keys() - self.comparisons.keys() - {STOCK}
        powers = {at: watts.ratio({(self, at): 1}, {(self, STOCK): 1}) for at in sorted(untimed)}
        return {self._as_reached(at): one for at, one in powers.items() if one and one.error < POWER_IS_KNOWN}

    def _utilisation(self) -> dict[str, float] | None:
        names = dict.fromkeys(name for reading in self._utilisations for name in reading)
        return {name: fmean(one[name] for one in self._utilisations if name in one) for name in names} or None

    def _launch_s(self, shares: list[Share]) -> float | None:
        speed = self.speeds.launches.rates.value({STOCK: 1})
        if not speed or self.speeds.overlapped_s > OVERLAPPED * self.busy_s:
            return None
        return sum(share.seconds for share in shares) / sum(share.launches for share in shares) / speed

    # Earlier runs, and later ones.

    def recall(self, learned: Learned) -> None:
        self._recollection = Recollection(learned, self._gpu.space)
        self._stock = self._stock or self._gpu.space.stock_near(*learned.stock)
        self.stock_w = self.stock_w or self._recollection.stock_w
        self._longest = {}
        self._estimate(anew=True)

    def check_recollection(self, span: Span) -> None:
        for stretch in span.stretches:
            if not self._recollection or self.trust is not Trust.UNCHECKED:
                return
            parts = self._gpu.timeline.split(stretch.start_s, stretch.end_s)
            stock_s = sum((end_s - start_s) * self.speedup(setting) for setting, start_s, end_s in parts)
            self._recollection.check_duration(stretch, stock_s / max(stretch.end_s - stretch.start_s, 1e-9))
            if self.trust is not Trust.UNCHECKED:
                self._longest = {}
                self._estimate(anew=True)

    def learned(self) -> Learned | None:
        """None if there is too little to be of use to another run."""
        is_compared = any(one.wall_time.error < USABLE_ERROR for one in self.measured.values())
        if not (self.remembered or is_compared or self.has_measured(STOCK)):
            return None
        stock_w, one = self.stock_w, Ratio(1, 0)
        cells = [Cell.of(STOCK, self._seconds_at(STOCK), one, stock_w, self.reached_mhz.get(STOCK))]
        for setting, found in sorted(self.comparisons.items(), key=lambda item: item[1].wall_time.error)[
            : MAX_STORED - 1
        ]:
            if found.wall_time.error < USABLE_ERROR:
                energy, power = found.energy, None
                if energy and stock_w:
                    power = Ratio(stock_w.value * energy.value / found.wall_time.value, energy.error)
                reached_mhz = self.reached_mhz.get(setting)
                cells.append(Cell.of(setting, self._seconds_at(setting), found.wall_time, power, reached_mhz))
        return Learned(self.stock, tuple(cells))

    def _seconds_at(self, setting: Clocks) -> float:
        return max(self.spent.get(setting, Spent()).busy_s, LONGEST_TRIAL_S)


def _with_margin(time: Ratio) -> float:
    small, large = min(time.error, WIDE_FROM), max(time.error - WIDE_FROM, 0)
    return time.value * (1 + MARGIN_DEVIATIONS * small + WIDE_MARGIN_DEVIATIONS * large)


def _differ(old: Comparison, new: Comparison) -> bool:
    return (
        has_changed(old.wall_time, new.wall_time)
        or has_changed(old.gpu_time, new.gpu_time)
        or has_changed(old.energy, new.energy)
    )
