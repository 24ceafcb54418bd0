"""From launches and readings to what is known: who ran when, at which setting, how fast and at what power."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind, Launch
from clfreq.governor.ledger import Ledger
from clfreq.governor.phases import Mix, Phases, Piece
from clfreq.governor.power import Counter, Powers, Stay
from clfreq.governor.rhythm import Rhythm
from clfreq.governor.subject import Subject
from clfreq.governor.timeline import SWITCH_PRICE_S, Timeline

PAUSE_S = 0.035  # the shim watches a launch every 20 ms, so a longer gap means that the host paused
SEAM_S = 0.001  # a gap that polling cannot tell from none
BATCH_S = 0.015  # shorter launches are timed together, which also averages out the polling
LONG_S = 0.05  # the energy counter can tell a launch of this length from its neighbours
NEARLY_STOCK = 0.1  # the share of a first baseline that may have run at other clocks; a third of it for later ones
BASELINE_DOUBT = 0.4  # standard errors of a baseline that the ledger counts as lost
MAX_KERNELS = 1024


@dataclass
class Running:
    launch: Launch
    start_s: float
    replan_s: float = -math.inf
    may_try: bool = True


@dataclass
class Batch:
    start_s: float
    end_s: float
    counts: dict[Launch, int] = field(default_factory=dict)


class Tracker:
    def __init__(self, card: Card, settings: Settings, idle_earns: bool) -> None:
        self.card, self.settings, self.idle_earns = card, settings, idle_earns
        self.subject: Subject | None = None  # who is running
        self.is_shared = False
        self.kernels: dict[Kind, Subject] = {}
        self.phases = Phases(card, self._learn)
        self.timeline, self.ledger, self.counter, self.rhythm = Timeline(), Ledger(), Counter(), Rhythm()
        self._powers = Powers()
        self._running: Running | None = None
        self._batch: Batch | None = None
        self._latest: Subject | None = None  # whose launch ended last
        self._mix: Mix = {}  # of the latest piece
        self._unrated: dict[Subject, tuple[Launch, Piece]] = {}  # timed before there was a baseline
        self._busy_until_s = self._booked_until_s = self._shared_until_s = -math.inf

    def started(self, launch: Launch, start_s: float) -> None:
        self._running = Running(launch, start_s)

    def ended(self, launch: Launch, times_s: Sequence[float], before: Sequence[tuple[Launch, int]] = ()) -> None:
        """A watched launch was queued, started and ended at these times. The ones ``before`` it went unwatched."""
        queued_s, start_s, end_s = times_s
        if self._running and self._running.launch is launch:
            self._running = None
        launch.watched(end_s - start_s)
        from_s = self._busy_until_s
        if before and queued_s - from_s > PAUSE_S:  # they ran at some time in the pause
            self._close_batch()
            from_s = from_s if math.isfinite(from_s) else queued_s
            self._book(dict(before), from_s, min(from_s + sum(n * one.stock_s for one, n in before), start_s), False)
        elif before:
            self._add(before, from_s, start_s)
        start_s = max(start_s, self._busy_until_s)
        if (launch.stock_s if launch.has_baseline else end_s - start_s) < BATCH_S:
            self._add(((launch, 1),), start_s, end_s)
        else:
            self._close_batch()
            self._book({launch: 1}, start_s, end_s, True)

    def abandon(self) -> None:
        """The running launch failed, or its process has gone."""
        self._running = None

    def sampled(self, now_s: float, reached: Clocks | None) -> None:
        self.timeline.sampled(now_s, reached)
        running = self._running
        busy = now_s - running.start_s > 0.01 if running else now_s - self._busy_until_s < PAUSE_S
        if busy and reached and not (self.timeline.is_settling or self.is_shared):
            setting, subject = self.timeline.in_force, self._occupant(now_s)
            if subject and (setting != STOCK or self.card.is_busy_reading(reached.core_mhz)):
                subject.reached(setting, *reached)

    def counted(self, now_s: float, energy_j: float) -> None:
        """A reading of the energy counter, which is due at ``counter.read_at_s``."""
        is_known = self.subject and self.subject.has_measured(self.timeline.asked) and self.rhythm.age_s > 1
        if window := self.counter.reading(now_s, energy_j, 4 if is_known else 1):
            self._powers.window(*window)

    def _occupant(self, now_s: float) -> Subject | None:
        running = self._running
        if running and (running.launch.stock_s if running.launch.has_baseline else now_s - running.start_s) >= LONG_S:
            return self._kernel(running.launch.kind)
        return self._latest

    def _kernel(self, kind: Kind) -> Subject:
        if kind not in self.kernels:
            if len(self.kernels) >= MAX_KERNELS:
                least = min(self.kernels, key=lambda other: sum(self.kernels[other].spent.values()))
                self._unrated.pop(self.kernels.pop(least), None)
            self.kernels[kind] = Subject(self.card, {kind: 1.0}, is_phase=False)
            if "alone" in kind.profile and not kind.era:
                self.kernels[kind].recall(kind.profile["alone"])
        return self.kernels[kind]

    def _catch_up(self, now_s: float) -> float:
        """Use what has waited for the stream to go on. Returns the time for which the GPU has been idle."""
        idle_s = 0 if self._running else now_s - self._busy_until_s
        if self.is_shared:
            self._shared_until_s = now_s
        if idle_s > 4 * PAUSE_S:
            self._close_batch()
            self.phases.flush()
        known_until_s = now_s - 4 * PAUSE_S if idle_s > 4 * PAUSE_S else self._booked_until_s
        self._powers.solve(min(known_until_s, self.phases.held_back_from_s))
        return idle_s

    def _add(self, launches: Sequence[tuple[Launch, int]], start_s: float, end_s: float) -> None:
        batch = self._batch
        if not batch or start_s - batch.end_s > SEAM_S or batch.end_s - batch.start_s >= BATCH_S:
            self._close_batch()
            batch = self._batch = Batch(start_s, start_s)
        for launch, count in launches:
            batch.counts[launch] = batch.counts.get(launch, 0) + count
        self._busy_until_s = batch.end_s = max(batch.end_s, end_s)

    def _close_batch(self) -> None:
        if batch := self._batch:
            self._batch = None
            self._book(batch.counts, batch.start_s, batch.end_s, True)

    def _book(self, counts: dict[Launch, int], start_s: float, end_s: float, is_timed: bool) -> None:
        """These launches filled this stretch, which is a measurement if ``is_timed``."""
        if self.idle_earns and start_s > self._booked_until_s > -math.inf:
            self.ledger.add(self.settings.policy, start_s - self._booked_until_s)
            self.rhythm.idled(start_s - self._booked_until_s)
        self._booked_until_s = max(self._booked_until_s, end_s)
        self._busy_until_s = max(self._busy_until_s, end_s)
        if (took_s := end_s - start_s) < 1e-6:
            return
        first, parts = next(iter(counts)), self.timeline.split(start_s, end_s)
        is_long = sum(counts.values()) == 1 and (first.stock_s if first.has_baseline else took_s) >= LONG_S
        subject = self._kernel(first.kind) if is_long else self.phases.current
        away_s = sum(to_s - from_s for setting, from_s, to_s in parts if setting != STOCK)
        modelled_s = sum((b - a) * self._speedup(subject, s) for s, a, b in parts) if away_s else took_s
        is_alone = not self.is_shared and start_s > self._shared_until_s
        is_timed &= is_alone
        weights = {launch: count * launch.stock_s for launch, count in counts.items()}
        stock_s = sum(weights.values())
        is_known = sum(weight for launch, weight in weights.items() if launch.has_baseline) > 0.9 * stock_s
        is_baseline = is_timed and away_s <= NEARLY_STOCK * took_s / (3 if is_known else 1)
        if is_baseline:
            seen_s = sum(count * launch.watched_s for launch, count in counts.items())
            clean_s = max(modelled_s - SWITCH_PRICE_S * (len(parts) - 1), modelled_s / 2)
            for launch, count in counts.items():
                launch.ran_at_stock(count * launch.watched_s * clean_s / seen_s, count)
        scale = 1 if is_known and is_timed else modelled_s / stock_s
        stock_s, mix = stock_s * scale, dict.fromkeys((launch.kind for launch in counts), 0.0)
        for launch, weight in weights.items():
            mix[launch.kind] += weight * scale
        lost_s = expected_s = 0.0
        if away_s:
            lost_s = expected_s = took_s - stock_s
            if subject and subject.has_measured(parts[-1][0]):
                expected_s = took_s - modelled_s
        doubt_s = BASELINE_DOUBT * subject.baseline_error * away_s if subject and away_s else 0
        self.ledger.add(self.settings.policy, took_s - lost_s, lost_s, expected_s, doubt_s)
        piece = Piece(parts, mix, stock_s, is_timed and (is_known or is_baseline), is_alone)
        if is_long and subject:
            self.phases.flush(is_interrupted=True)
            self._learn(subject, piece)
            if is_timed and not piece.is_timed:
                self._unrated[subject] = first, piece
            elif is_baseline and subject in self._unrated:
                self._rate_late(subject, *self._unrated.pop(subject))
        else:
            self.phases.add(piece)
        self._latest, self._mix = subject if is_long else self.phases.current, mix

    def _speedup(self, subject: Subject | None, setting: Clocks) -> float:
        if setting == STOCK:
            return 1.0
        return subject.speedup(setting) if subject else min(1, setting.core_mhz / self.card.stock.core_mhz)

    def _learn(self, subject: Subject, piece: Piece) -> None:
        self.rhythm.ran(subject, piece.stock_s)
        for setting, from_s, to_s in piece.parts:
            subject.spent[setting] = subject.spent.get(setting, 0) + to_s - from_s
            cell = subject.cell(setting) if piece.is_alone else None
            self._powers.stayed(Stay(from_s, to_s, cell, subject.cell(STOCK)))
        if piece.is_timed:
            subject.timed(piece.parts, piece.stock_s)

    def _rate_late(self, subject: Subject, launch: Launch, piece: Piece) -> None:
        """A launch that ran at predicted clocks turns into a measurement, and the ledger learns what it cost."""
        subject.timed(piece.parts, launch.stock_s)
        lost_s = piece.stock_s - launch.stock_s
        self.ledger.add(self.settings.policy, -lost_s, lost_s, lost_s)
