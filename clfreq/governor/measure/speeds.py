"""One workload's speed at each setting, by three signals.

| Signal | Reads | Holds where |
|---|---|---|
| launches | work done, over the time that the GPU took for it | launches are long, or queued deeply |
| progress | work that a queue has finished, over all of the time | the program repeats itself, gaps included |
| memory | memory utilisation | one long launch keeps the memory busy |
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.launches import LEAST_S, POLLING_ERROR_S, Kind, Launch
from clfreq.governor.measure.queues import QueueId, Span, Stretch
from clfreq.governor.measure.rates import Noise, Rates, Reading
from clfreq.governor.measure.timeline import STALL_S, Part, Timeline

LAUNCH_NOISE = Noise(first_guess=0.012, least=0.001, holds_s=2.0, tolerance=0.05, fastest=STOCK)
# A busy host swings quickly.
PROGRESS_NOISE = Noise(first_guess=0.015, least=0.001, holds_s=0.6, tolerance=0.06, starts_late=True, fastest=STOCK)
MEMORY_NOISE = Noise(first_guess=0.015, least=0.008, holds_s=2.0, tolerance=0.1)
MAX_SETTINGS, MAX_QUEUES, MAX_LAUNCHES = 32, 8, 4096
READING_S = 0.1  # of timed work make a reading
THIN_READING_S, THIN_READING_AFTER_S = 0.004, 0.12  # or this little, after this long
QUEUE_GONE_S = 1.0  # of the others' work
RECENT_READINGS = 5
NEW_WORK = 0.1  # a span tells nothing of speed if more of it is work that was never seen before
MOSTLY_NEW = 0.5
LIKE_ITS_KIND = 0.15  # a new launch that takes this close to what its size suggests is taken to be known
SLOWED_AT_MOST = 0.5  # the same, at a setting whose speed is not known yet
KNOWN_SPEED = 0.05  # a speed with a greater error weighs no launch, as when a sliver of one is all that showed it
FADED = 0.01  # launches
WELL_TIMED = 0.15  # of the work; where launches time less, progress is the sharper signal
DOUBT_S = 0.5  # for which a reading that was out of line waits for the next
FIRST_REWEIGHING_S, LONGEST_REWEIGHING_S = 0.05, 4.0


@dataclass
class Weight:
    """What one launch counts for: its time in this workload's company, in a unit that stays the same."""

    each_s: float
    count: float = 0.0  # launches of late
    total_s: float = 0.0  # and what they took, as if at the first setting


class Work(NamedTuple):
    launches: int
    weight_s: float


@dataclass
class Gauge:
    """Gathers work and its time until they make a reading."""

    rates: Rates
    is_sampled: bool = False  # whether it may see only a little of the work
    work_s: float = 0.0  # over all readings
    launches_per_work: float = 0.0  # of late
    _launches: int = 0
    _work_s: float = 0.0
    _seconds: dict[Clocks, float] = field(default_factory=dict)
    _stamps: int = 0  # pairs of them, whose polling errors do not cancel
    _began_s: float = 0.0
    _ended_s: float = -math.inf

    def add(self, work: Work, took_s: float, parts: list[Part]) -> None:
        start_s, end_s = parts[0].start_s, parts[-1].end_s
        if not self._seconds:
            self._began_s = start_s
        self._stamps += start_s != self._ended_s or not self._seconds
        self._ended_s = end_s
        self._launches += work.launches
        self._work_s += work.weight_s
        self.work_s += work.weight_s
        took_s -= min(STALL_S * (len(parts) - 1), abs(took_s) / 2)
        for setting, from_s, to_s in parts:
            share = (to_s - from_s) / (end_s - start_s) if len(parts) > 1 else 1
            self._seconds[setting] = self._seconds.get(setting, 0) + took_s * share

    def restart(self) -> None:
        """What comes next is not to be compared with what came before."""
        self._clear()
        self.rates.forget_level(READING_S)

    def _clear(self) -> None:
        self._launches, self._work_s, self._seconds, self._stamps = 0, 0.0, {}, 0

    def read(self) -> float:
        """Returns the size of a step in speed, if there was one."""
        took_s = sum(self._seconds.values())
        has_waited = self.is_sampled and self._ended_s - self._began_s >= THIN_READING_AFTER_S
        if took_s < (THIN_READING_S if has_waited else READING_S):
            return 0.0
        shares = {setting: seconds / took_s for setting, seconds in self._seconds.items()}
        coarseness = POLLING_ERROR_S * math.sqrt(self._stamps) / took_s
        reading = Reading(shares, self._work_s / took_s, took_s, self._ended_s, coarseness)
        change = self._launches / self._work_s - self.launches_per_work
        self.launches_per_work += change / RECENT_READINGS if self.launches_per_work else change
        self._clear()
        return self.rates.observe(reading)


@dataclass
class QueueGauge(Gauge):
    """Its unit of work stays the same when the weights of its own launches change against those of other queues."""

    seen_at_s: float = 0.0  # of the workload's busy time
    busy_s: float = 0.0  # its part of that, by which queues compare, since each has a unit of work of its own
    scale: float = 1.0
    counts: dict[Launch, float] = field(default_factory=dict)  # of late
    last: tuple[Work, list[Part]] | None = None  # its latest stretch, until the next begins

    def weight_s(self, weights: dict[Launch, Weight]) -> float:
        return sum(count * weights[launch].each_s for launch, count in self.counts.items() if launch in weights)


class Speeds:
    def __init__(self, timeline: Timeline) -> None:
        self.launches = Gauge(Rates(LAUNCH_NOISE, MAX_SETTINGS), is_sampled=True)
        self.progress: dict[QueueId, QueueGauge] = {}
        self.memory = Rates(MEMORY_NOISE, MAX_SETTINGS)
        self.weights: dict[Launch, Weight] = {}
        self.overlapped_s = self.hiding_gaps_s = self._until_s = self._busy_s = 0.0
        self._timeline = timeline
        self._unit_weights: dict[Kind, float] = {}  # of a launch of size one
        self._reweigh_in_s = self._reweigh_every_s = FIRST_REWEIGHING_S

    def timed_s(self, setting: Clocks) -> float:
        """For how long the best signal has been read at a setting."""
        signals = [self.launches.rates, self.memory, *(gauge.rates for gauge in self.progress.values())]
        return max(rates.seconds.get(setting, 0) for rates in signals)

    @property
    def active_queues(self) -> list[QueueGauge]:
        """Those that have done some of the recent work."""
        return [gauge for gauge in self.progress.values() if self._busy_s - gauge.seen_at_s < QUEUE_GONE_S]

    @property
    def _sharpest(self) -> list[Gauge]:
        """Progress follows the host too, so a step in it counts only where launches cannot be timed."""
        followed: list[Gauge] = list(self.progress.values())
        is_well_timed = self.launches.work_s >= WELL_TIMED * sum(gauge.work_s for gauge in followed)
        return [self.launches] if is_well_timed else followed

    @property
    def is_in_doubt(self) -> bool:
        """Whether the last reading was out of line, and the next will tell why."""
        suspects = (gauge.rates.suspect for gauge in self._sharpest)
        return any(suspect and self._until_s - suspect.at_s < DOUBT_S for suspect in suspects)

    @property
    def doubts_stock(self) -> bool:
        """Whether the last visit to stock ended on a reading that was out of line, which only another can judge."""
        suspects = (gauge.rates.suspect for gauge in self._sharpest)
        return any(suspect and suspect.main == STOCK for suspect in suspects)

    def interrupt(self) -> None:
        for gauge in self.progress.values():
            gauge.last = None

    def resume(self) -> None:
        """After a pause, the host may feed the same kernels at quite another pace."""
        for gauge in self.progress.values():
            gauge.restart()

    def add_untimed(self, span: Span) -> None:
        """Its launches get their weights, but tell nothing of speed."""
        for stretch in span.stretches:
            self._weigh(stretch, self._timeline.split(stretch.start_s, stretch.end_s))

    def add(self, span: Span) -> float:
        """Returns the size of a step in the workload's speed, if there was one."""
        self._until_s, self._busy_s = span.end_s, self._busy_s + span.busy_s
        splits = [self._timeline.split(stretch.start_s, stretch.end_s) for stretch in span.stretches]
        weighed = [self._weigh(stretch, parts) for stretch, parts in zip(span.stretches, splits, strict=True)]
        new_s = sum(guessed_s for _, guessed_s in weighed)
        if new_s > NEW_WORK * span.busy_s and self.launches.work_s:
            self.interrupt()
            if new_s > MOSTLY_NEW * span.busy_s:  # the unit of work has changed, by a factor that is only guessed
                for gauge in (self.launches, *self.progress.values()):
                    gauge.restart()
            return 0.0
        for stretch, parts, (work, _) in zip(span.stretches, splits, weighed, strict=True):
            self._time(stretch, parts, work)
            self._follow(stretch, parts, work)
            self.overlapped_s += stretch.given_s
        steps = {id(gauge): gauge.read() for gauge in (self.launches, *self.progress.values())}
        self._reweigh_in_s -= span.busy_s
        if self._reweigh_in_s <= 0:
            self._reweigh()
        return max((steps[id(gauge)] for gauge in self._sharpest), key=abs, default=0.0)

    def _time(self, stretch: Stretch, parts: list[Part], work: Work) -> None:
        watched = stretch.watched
        if stretch.is_run:
            self.launches.add(work, stretch.busy_s, parts)
        elif stretch.hides_gaps:
            self.hiding_gaps_s += stretch.busy_s
        elif watched and watched.recent_s >= watched.timeable_from_s:
            own = self._timeline.split(stretch.end_s - max(stretch.watched_s, 0), stretch.end_s)
            self.launches.add(Work(1, self.weights[watched].each_s), stretch.watched_s * stretch.own_share, own)

    def _follow(self, stretch: Stretch, parts: list[Part], work: Work) -> None:
        """A gap goes with the work before it, whose speed it may make up for."""
        if stretch.queue not in self.progress:
            if len(self.progress) >= MAX_QUEUES:
                del self.progress[min(self.progress, key=lambda queue: self.progress[queue].seen_at_s)]
            self.progress[stretch.queue] = QueueGauge(Rates(PROGRESS_NOISE, MAX_SETTINGS))
        gauge = self.progress[stretch.queue]
        gauge.busy_s += stretch.busy_s
        if gauge.last:
            earlier_work, earlier = gauge.last
            gauge.add(earlier_work, stretch.start_s - earlier[0].start_s, earlier)
        gauge.last, gauge.seen_at_s = (Work(work.launches, work.weight_s * gauge.scale), parts), self._busy_s
        for launch, number in stretch.counts:
            gauge.counts[launch] = gauge.counts.get(launch, 0) + number

    def _weigh(self, stretch: Stretch, parts: list[Part]) -> tuple[Work, float]:
        """Counts its launches, and gives new ones a weight. Returns their work, and the time of those that are new."""
        speed, is_measured = self._speed(parts)
        launches, weight_s, guessed_s = 0, 0.0, 0.0
        for launch, number, seconds in stretch.shares:
            weight = self.weights.get(launch)
            if not weight:
                each_s = max(seconds / number, LEAST_S) * speed
                by_size_s = self._unit_weights.setdefault(launch.kind, 0) * launch.size
                if 1 - (LIKE_ITS_KIND if is_measured else SLOWED_AT_MOST) < by_size_s / each_s < 1 + LIKE_ITS_KIND:
                    each_s = by_size_s
                else:
                    guessed_s += seconds
                    self._unit_weights[launch.kind] = each_s / launch.size
                weight = self.weights[launch] = Weight(each_s)
            weight.count += number
            weight.total_s += seconds * speed
            launches += number
            weight_s += number * weight.each_s
        return Work(launches, weight_s), guessed_s

    def _speed(self, parts: list[Part]) -> tuple[float, bool]:
        """The mean over some time, and whether it was measured. Stock's stands in for a speed that is barely known."""
        rates, total_s = self.launches.rates, parts[-1].end_s - parts[0].start_s
        speed = known = 0.0
        for setting, from_s, to_s in parts:
            share = (to_s - from_s) / total_s if total_s > 0 else 1 / len(parts)
            own = rates.value({setting: 1}) if rates.error({setting: 1}) < KNOWN_SPEED else 0
            speed += share * (own or rates.value({STOCK: 1}) or 1.0)
            known += share * bool(own)
        return speed, known > 1 - NEW_WORK

    def _reweigh(self) -> None:
        """Weights follow what was measured, but the recent mix keeps its total, so that speeds stay comparable."""
        self._reweigh_in_s = self._reweigh_every_s = min(2 * self._reweigh_every_s, LONGEST_REWEIGHING_S)
        if len(self.weights) > MAX_LAUNCHES:
            self.weights = dict(list(self.weights.items())[-MAX_LAUNCHES // 2 :])
            self._unit_weights = {}
        weights = self.weights.values()
        measured_s = sum(weight.total_s for weight in weights)
        if len(weights) < 2 or measured_s <= 0:
            return
        scale = sum(weight.count * weight.each_s for weight in weights) / measured_s
        before_s = [gauge.weight_s(self.weights) for gauge in self.progress.values()]
        fades = measured_s > LONGEST_REWEIGHING_S
        for launch, weight in self.weights.items():
            if weight.count > FADED:
                weight.each_s = scale * weight.total_s / weight.count
                self._unit_weights[launch.kind] = weight.each_s / launch.size
            if fades:
                weight.count, weight.total_s = weight.count / 2, weight.total_s / 2
        for gauge, weight_s in zip(self.progress.values(), before_s, strict=True):
            gauge.scale *= weight_s / gauge.weight_s(self.weights) if weight_s else 1
            if fades:
                gauge.counts = {launch: count / 2 for launch, count in gauge.counts.items() if launch in self.weights}
