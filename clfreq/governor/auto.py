"""``CLFREQ_SWITCH=auto``: events and time in, a wish for clocks out.

A long kernel gets its own clocks as it starts. Shorter ones form phases, which get the setting that suits their mix.
Each is measured at stock first, then moved to the model's choice, which its measurements go on refining.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from clfreq.clocks import Clocks
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind, Launch
from clfreq.governor.ledger import Ledger
from clfreq.governor.phases import Phases, Piece
from clfreq.governor.power import Counter, Powers, Stay
from clfreq.governor.subject import Subject
from clfreq.governor.timeline import Timeline
from clfreq.settings import Settings

TIMED_S = 0.002  # the shim times every launch that is longer; shorter ones are timed as a run
PAUSE_S = 0.035  # the shim watches a launch every 20 ms, so a longer gap means that the host paused
SHORTEST_OWN_S, OWN_SWITCHES = 0.03, 4  # a kernel with clocks of its own lasts this long, and this many switches
FIRST_LAUNCH_S = 0.25  # after this, a kernel that was never measured gets the predicted clocks
SWITCH_PRICE_S = 0.001  # time taken to be lost to a switch, beyond its delay
IDLE_S, IDLE_AT_HIGH_CLOCK_S, HIGH_CLOCK = 1.0, 0.25, 0.75
PLAN_EVERY_S = 0.1
TICK_S, SETTLING_TICK_S = 0.025, 0.002


@dataclass
class Running:
    launch: Launch
    start_s: float
    is_planned: bool = False


class Auto:
    def __init__(self, card: Card, settings: Settings, idle_earns: bool = True) -> None:
        """``idle_earns`` is false where the GPU may be waiting for another one that clfreq has slowed."""
        self.card, self.settings = card, settings
        self.wish: Clocks | None = None  # None gives the lease back
        self.subject: Subject | None = None  # whom the wish is for
        self.is_shared = False
        self.kernels: dict[Kind, Subject] = {}
        self.phases = Phases(card, self._learn)
        self.timeline, self.ledger, self.counter = Timeline(), Ledger(), Counter()
        self._powers = Powers()
        self._idle_earns = idle_earns
        self._running: Running | None = None
        self._busy_until_s = self._planned_s = self._shared_until_s = -math.inf
        self._short_s = 0.0  # spent on short kernels since the last long one

    @property
    def _own_s(self) -> float:
        return max(SHORTEST_OWN_S, OWN_SWITCHES * self.timeline.switch_s)

    def _kernel(self, kind: Kind) -> Subject:
        if kind not in self.kernels:
            self.kernels[kind] = Subject(self.card, {kind: 1.0}, is_phase=False)
            if "alone" in kind.profile:
                self.kernels[kind].recall(kind.profile["alone"])
        return self.kernels[kind]

    # Events.

    def started(self, launch: Launch, start_s: float) -> None:
        self._running = Running(launch, start_s)

    def ended(self, launch: Launch, times_s: Sequence[float], before: Sequence[tuple[Launch, int]] = ()) -> None:
        """A watched launch was queued, started and ended at these times. The ones ``before`` it went unwatched."""
        queued_s, start_s, end_s = times_s
        if self._running and self._running.launch is launch:
            self._running = None
        if not launch.has_baseline and launch.guess_s is None:
            launch.guess_s = end_s - start_s
        from_s, paused = self._busy_until_s, queued_s - self._busy_until_s > PAUSE_S
        if before and paused:
            from_s = from_s if math.isfinite(from_s) else queued_s
            self._ran(before, from_s, min(from_s + sum(n * one.stock_s for one, n in before), start_s), False)
        elif before and max(launch.stock_s, end_s - start_s) < TIMED_S:
            return self._ran([*before, (launch, 1)], from_s, end_s, True)
        elif before:
            self._ran(before, from_s, start_s, True)
        return self._ran([(launch, 1)], max(start_s, self._busy_until_s), end_s, start_s > from_s - TIMED_S)

    def abandon(self) -> None:
        """The running launch failed, or its process has gone."""
        self._running = None

    def sampled(self, now_s: float, reached: Clocks | None) -> None:
        self.timeline.sampled(now_s, reached)
        running = self._running
        busy = now_s - running.start_s > 0.01 if running else now_s - self._busy_until_s < PAUSE_S
        if busy and reached and self.subject and not (self.timeline.is_settling or self.is_shared):
            setting = self.timeline.in_force
            if setting != STOCK or self.card.is_busy_reading(reached.core_mhz):
                self.subject.reached(setting, *reached)

    def counted(self, now_s: float, energy_j: float) -> None:
        """A reading of the energy counter, which is due at ``counter.read_at_s``."""
        subject = self.subject
        learning = subject is None or not subject.cell(self.timeline.asked).is_measured
        if window := self.counter.reading(now_s, energy_j, 1 if learning and self.wish else 4):
            self._powers.window(*window)

    # Bookkeeping.

    def _ran(self, launches: Sequence[tuple[Launch, int]], start_s: float, end_s: float, is_timed: bool) -> None:
        if self._idle_earns and start_s > self._busy_until_s > -math.inf:
            self.ledger.add(self.settings.policy, start_s - self._busy_until_s)
        self._busy_until_s = max(self._busy_until_s, end_s)
        if end_s <= start_s:
            return
        first, parts = launches[0][0], self.timeline.split(start_s, end_s)
        is_single = len(launches) == 1 == launches[0][1]
        is_long = is_single and (first.stock_s if first.has_baseline else end_s - start_s) >= self._own_s
        subject = self._kernel(first.kind) if is_long else self.phases.current
        # How long it would have taken at stock, by the model. At stock, that is a measurement.
        away_s = sum(to_s - from_s for setting, from_s, to_s in parts if setting != STOCK)
        modelled_s = end_s - start_s if not away_s else sum((b - a) * self._speedup(subject, s) for s, a, b in parts)
        weights = [count * launch.stock_s for launch, count in launches]
        stock_s = sum(weights)
        is_known = (
            sum(w for w, (launch, _) in zip(weights, launches, strict=True) if launch.has_baseline) > 0.9 * stock_s
        )
        is_alone = not self.is_shared and start_s > self._shared_until_s
        is_timed &= is_alone
        is_baseline = is_timed and away_s <= 0.3 * (end_s - start_s) * (not is_known)
        if not (is_known and is_timed):
            weights, stock_s = [weight * modelled_s / stock_s for weight in weights], modelled_s
        mix: dict[Kind, float] = {}
        for (launch, count), weight in zip(launches, weights, strict=True):
            mix[launch.kind] = mix.get(launch.kind, 0) + weight
            if is_baseline:
                launch.ran_at_stock(weight * modelled_s / stock_s, count)
            elif not launch.has_baseline and is_timed:
                launch.guess_s = weight / count
        lost_s = end_s - start_s - stock_s if away_s else 0
        self.ledger.add(self.settings.policy, end_s - start_s - lost_s, lost_s, end_s - start_s - modelled_s)
        piece = Piece(parts, mix, stock_s, is_timed and (is_known or is_baseline), is_alone)
        if is_long and subject:
            self.phases.flush()
            self._learn(subject, piece)
            self._short_s = 0
        else:
            self.phases.add(piece, self.timeline.switch_s)
            self._short_s += end_s - start_s

    def _speedup(self, subject: Subject | None, setting: Clocks) -> float:
        if setting == STOCK:
            return 1.0
        if not subject:
            return min(1, setting.core_mhz / self.card.stock.core_mhz)
        return float(subject.curve(self.settings.host_w).speedup[subject.index(setting)])

    def _learn(self, subject: Subject, piece: Piece) -> None:
        spent: dict[Clocks, float] = {}
        for setting, from_s, to_s in piece.parts:
            spent[setting] = spent.get(setting, 0) + to_s - from_s
            subject.spent[setting] = subject.spent.get(setting, 0) + to_s - from_s
            cell = subject.cell(setting) if piece.is_alone else None
            self._powers.stayed(Stay(from_s, to_s, cell, subject.cell(STOCK)))
        main = max(spent, key=spent.__getitem__)
        left_s = piece.stock_s - sum(spent[other] * self._speedup(subject, other) for other in spent if other != main)
        if piece.is_timed and left_s > 0.6 * piece.stock_s:
            subject.timed(main, spent[main], left_s)

    # Decisions.

    def decide(self, now_s: float) -> float:
        """Update ``wish``. Returns the time by which to sample the clocks and call again."""
        running, asked = self._running, self.timeline.asked
        idle_s = 0 if running else now_s - self._busy_until_s
        if self.is_shared:
            self._shared_until_s = now_s
        if idle_s > 4 * PAUSE_S:
            self.phases.flush()
        known_until_s = max(self._busy_until_s, now_s - 4 * PAUSE_S if idle_s else -math.inf)
        self._powers.solve(min(known_until_s, self.phases.held_back_from_s or math.inf))
        is_high = asked.core_mhz > HIGH_CLOCK * self.card.table.top.core_mhz
        if idle_s > max(IDLE_AT_HIGH_CLOCK_S if is_high else IDLE_S, 4 * self.timeline.switch_s):
            self.wish = self.subject = None
            return math.inf
        if running and max(running.launch.stock_s, now_s - running.start_s) >= self._own_s:
            self._serve_kernel(running, now_s)
        elif self.phases.current and self._short_s >= self._own_s:
            self._serve_phase(self.phases.current, now_s)
        self.wish = self.wish or STOCK
        return now_s + (SETTLING_TICK_S if self.timeline.is_settling else TICK_S)

    def _serve_kernel(self, running: Running, now_s: float) -> None:
        launch, subject = running.launch, self._kernel(running.launch.kind)
        self.subject = subject
        if self.settings.clocks or self.is_shared:
            self._trust_prediction(subject)
        elif not launch.has_baseline:
            self.wish = STOCK
            if not subject.spent and now_s - running.start_s > max(FIRST_LAUNCH_S, 2 * self._own_s):
                self._trust_prediction(subject)
        elif not running.is_planned:
            running.is_planned = True
            budget = self.ledger.budget(self.settings.policy, launch.stock_s)
            subject.plan(self.settings, budget)
            if self.wish and subject.cell(subject.target).is_measured:  # the last kernel's clocks may do as well
                held, cost = subject.index(self.wish), subject.costs(self.settings)
                gain_s = (cost[held] - cost[subject.index(subject.target)]) * (launch.stock_s - self.timeline.switch_s)
                if gain_s < SWITCH_PRICE_S and subject.fits(self.settings, budget)[held]:
                    return
            self.wish = subject.target

    def _serve_phase(self, phase: Subject, now_s: float) -> None:
        is_due = now_s - self._planned_s >= max(PLAN_EVERY_S, 2 * self.timeline.switch_s)
        if phase is self.subject and not is_due:
            return
        self.subject, self._planned_s = phase, now_s
        if self.settings.clocks or self.is_shared:
            return self._trust_prediction(phase)
        phase.plan(self.settings, self.ledger.budget(self.settings.policy, PLAN_EVERY_S + 3 * self.timeline.switch_s))
        self.wish = phase.target

    def _trust_prediction(self, subject: Subject) -> None:
        self.wish = subject.best(self.settings)
        subject.reason = "CLFREQ_CLOCKS" if self.settings.clocks else "predicted"
