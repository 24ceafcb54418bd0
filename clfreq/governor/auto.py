"""``CLFREQ_SWITCH=auto``: events and time in, a wish for clocks out.

A long kernel, or a phase of short ones, gets its own clocks if it lasts for several switches. Those that take turns
faster than that get the one setting that suits them together. The planner says which.
"""

from __future__ import annotations

import math

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings, parse_word
from clfreq.governor.card import STOCK, Card
from clfreq.governor.lookahead import LOOKAHEADS, Forecast
from clfreq.governor.planner import TRYING, Planner, Turn
from clfreq.governor.subject import Subject
from clfreq.governor.tracker import LONG_S, NEARLY_STOCK, Running, Tracker

OWN_SWITCHES = 3  # a subject with clocks of its own lasts for this many switches
FIRST_LAUNCH_S = 0.25  # after this, a kernel that was never measured gets the predicted clocks
PART_TRIAL_S, PART_TRIAL_SHARE = 0.4, 0.3  # a trial takes no more of a long launch than the greater of these
IDLE_S, IDLE_AT_HIGH_CLOCK_S, HIGH_CLOCK = 0.5, 0.25, 0.75
PLAN_EVERY_S, SETTLED_PLAN_EVERY_S = 0.05, 0.25
TICK_S, SETTLING_TICK_S, STEADY_TICK_S = 0.025, 0.002, 0.125


class Auto(Tracker):
    def __init__(self, card: Card, settings: Settings, idle_earns: bool = True, lookahead: str = LOOKAHEADS[0]) -> None:
        """``idle_earns`` is false where the GPU may be waiting for another one that clfreq has slowed."""
        super().__init__(card, settings, idle_earns)
        self.wish: Clocks | None = None  # None gives the lease back
        self.lookahead = parse_word("CLFREQ_LOOKAHEAD", lookahead, LOOKAHEADS)
        self._planner = Planner(card, self.ledger, self.rhythm)
        self._forecast = Forecast(self.rhythm)
        self._served: Subject | None = None
        self._is_ahead = False  # whether it was served before its turn
        self._replan_s = -math.inf

    def decide(self, now_s: float) -> float:
        """Update ``wish``. Returns the time by which to sample the clocks and call again."""
        idle_s, timeline = self._catch_up(now_s), self.timeline
        is_high = self.wish is None or timeline.asked.core_mhz > HIGH_CLOCK * self.card.table.top.core_mhz
        if idle_s > max(IDLE_AT_HIGH_CLOCK_S if is_high else IDLE_S, 4 * timeline.switch_s):
            self.wish = self.subject = self._served = None
            return math.inf
        self.wish, self.subject = self.wish or STOCK, self._occupant(now_s)
        self.rhythm.own_s = max(LONG_S, OWN_SWITCHES * timeline.switch_s)
        if timeline.is_settling:
            return now_s + min(max(SETTLING_TICK_S, timeline.switch_s / 16), TICK_S)
        if not self.subject:
            return now_s + TICK_S
        ahead_s = self._serve(self.subject, now_s)
        is_steady = self.subject.is_phase and self.subject is self._served and self._is_settled(self.subject)
        return min(ahead_s, now_s + (STEADY_TICK_S if is_steady else TICK_S))

    @property
    def has_news(self) -> bool:
        """Whether the launches that have ended call for a decision before the next one is due."""
        return not self.wish or self._latest is not self.subject

    def _is_settled(self, subject: Subject) -> bool:
        """Whether the setting that is, or is about to be, in force has nothing more to show."""
        is_obeyed = self.settings.mode == "control"
        return self._is_blind or subject.has_measured(self.wish if self.wish and is_obeyed else STOCK)

    def _serve(self, subject: Subject, now_s: float) -> float:
        """Returns the time at which to look ahead, if that is known."""
        running = self._running if self._running and self.kernels.get(self._running.launch.kind) is subject else None
        rhythm, switch_s = self.rhythm, self.timeline.switch_s
        # Seconds at stock since the subject's turn began, and those that are sure to follow.
        done_s, sure_s = rhythm.lasted_s(subject), 0.0
        if running:
            parts = self.timeline.split(min(running.start_s, now_s), now_s)
            progress_s = sum((to_s - from_s) * subject.speedup(setting) for setting, from_s, to_s in parts)
            done_s, sure_s = done_s + progress_s, max(running.launch.stock_s - progress_s, 0)
        elif subject.is_phase:
            done_s += self.phases.held_back_s + min(now_s - self._booked_until_s, TICK_S)
        length_s = max(done_s + sure_s, rhythm.usual_s(subject))
        if length_s < rhythm.own_s:
            if rhythm.brief_s + done_s >= rhythm.own_s and now_s >= self._replan_s:
                self._plan(Turn(rhythm.crowd() or {subject: 1.0}, math.inf, rhythm.own_s), now_s)
            return math.inf
        coming, in_s = self._coming(subject, done_s, now_s)
        if coming and (in_s <= 0 or (coming is self._served and in_s < switch_s + TICK_S)):
            if coming is not self._served:
                launch_s = 0 if coming.is_phase else next(iter(coming.mix)).at_stock.mean_s
                self._plan(self._turn(coming, rhythm.usual_s(coming), launch_s), now_s)
                self._is_ahead = True
        elif running and not running.launch.has_baseline and not self._is_blind:
            self._first_launch(subject, running, now_s)
        elif running and running.launch.stock_s >= SETTLED_PLAN_EVERY_S:
            if now_s >= running.replan_s or subject is not self._served:
                self._plan_launch(self._turn(subject, length_s, sure_s), running, now_s)
        elif subject is not self._served or now_s >= self._replan_s:
            self._plan(self._turn(subject, length_s, sure_s), now_s)
        return now_s + in_s if in_s > 0 else math.inf

    @property
    def _is_blind(self) -> bool:
        """Whether measurements are of no use for now."""
        return bool(self.settings.clocks) or self.is_shared

    def _lag_s(self, subject: Subject) -> float:
        """From the start of a subject's turn until its clocks are in force, without look-ahead."""
        return self.timeline.switch_s + (self.phases.view_s / 2 if subject.is_phase else 0)

    def _coming(self, subject: Subject, done_s: float, now_s: float) -> tuple[Subject | None, float]:
        """Whose turn is next, and how long it is until the switch for it should begin."""
        coming, in_s, switch_s = None, math.inf, self.timeline.switch_s
        if self.lookahead == "dcrbm":
            mix = self._mix if subject.is_phase else subject.mix
            coming, in_s = self._forecast.coming(subject, mix, now_s, switch_s), 0
        elif self.lookahead == "next" and (habit := self.rhythm.habits.get(subject)):
            left_s = (habit.length_s - done_s) / self._speedup(subject, self.timeline.in_force)
            lag_s = self._lag_s(habit.successor)
            if habit.error_s < lag_s and left_s > -lag_s - 2 * habit.error_s:
                coming, in_s = habit.successor, left_s - switch_s
        return (coming, in_s) if coming and self.rhythm.usual_s(coming) >= self.rhythm.own_s else (None, math.inf)

    def _turn(self, subject: Subject, length_s: float, commit_s: float) -> Turn:
        """A subject's clocks also hold for the start of the next one's turn, or for all of it if that is brief."""
        habit = self.rhythm.habits.get(subject)
        turn = Turn({subject: 1.0}, math.inf, max(commit_s, self.timeline.switch_s))
        turn.trial_s = max(PART_TRIAL_S, PART_TRIAL_SHARE * commit_s)
        if commit_s < 1.5 * turn.trial_s + self.timeline.switch_s:
            turn.trial_s = 1.5 * commit_s  # the whole launch, unless it overruns
        if not habit or length_s > 2 * habit.length_s:
            return turn
        successor, turn.length_s = habit.successor, length_s
        if (spill_s := self.rhythm.usual_s(successor)) >= self.rhythm.own_s:
            lag_s = self._lag_s(successor)
            turn.waits = not successor.has_baseline and not successor.is_phase and lag_s > NEARLY_STOCK * spill_s
            spill_s = min(lag_s, habit.error_s) if self.lookahead == "next" else lag_s
        turn.spill = {successor: spill_s / length_s}
        return turn

    def _first_launch(self, subject: Subject, running: Running, now_s: float) -> None:
        """It measures the baseline, unless it goes on for so long that it may be the only one."""
        self.wish, self._served = STOCK, subject
        if not subject.spent and now_s - running.start_s > max(FIRST_LAUNCH_S, self.timeline.switch_s / NEARLY_STOCK):
            if running.may_try:
                running.may_try = False
                self._trust_prediction(subject)
            self.wish = subject.target

    def _plan_launch(self, turn: Turn, running: Running, now_s: float) -> None:
        trial_s = turn.trial_s or 0
        if not running.may_try:
            turn.trial_s = None
        if not (self._is_ahead and turn.lead is self._served):
            self._plan(turn, now_s)
        is_trial, self._is_ahead = running.may_try and turn.lead.reason == TRYING, False
        running.replan_s, running.may_try = now_s + trial_s if is_trial else math.inf, False

    def _plan(self, turn: Turn, now_s: float) -> None:
        self._served = lead = turn.lead
        self._is_ahead, turn.is_rank = False, not self.idle_earns
        if self._is_blind:
            self._trust_prediction(lead)
            self.wish = lead.target
        else:
            self.wish = self._planner.plan(turn, self.settings, self.wish or STOCK, self.timeline.switch_s)
        is_settled = self._is_settled(lead)
        self._replan_s = now_s + (SETTLED_PLAN_EVERY_S if is_settled else PLAN_EVERY_S)
        if not is_settled:
            self.counter.hurry(now_s)

    def _trust_prediction(self, subject: Subject) -> None:
        subject.target = subject.best(self.settings)
        subject.reason = "CLFREQ_CLOCKS" if self.settings.clocks else "predicted"
