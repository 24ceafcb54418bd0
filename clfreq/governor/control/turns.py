"""Whom the clocks should be for now, and for how long.

A long kernel, or a phase of short ones, gets clocks of its own if its turn lasts for several switches. Those that take
turns faster than that get the one setting that suits them together. A switch for the next turn may begin ahead of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from clfreq.core.clocks import Clocks
from clfreq.governor.control import tuning
from clfreq.governor.control.lookahead import Forecast, Lookahead
from clfreq.governor.measure.launches import LONG_S
from clfreq.governor.measure.meter import LEAST_MEMORY_UTILISATION, Meter, Running
from clfreq.governor.measure.queues import LATENCY_S
from clfreq.governor.measure.workload import Workload

CROWD_TRIAL_S = 0.35
MEASURED = 0.8  # of a crowd's time must have been measured at a setting for the crowd to have been


class Feedback(Enum):
    """How soon the speed at a setting shows."""

    PROMPT = 1
    BY_MEMORY = 2  # in the course of a long launch
    AT_THE_END = 3  # of a long launch
    MAYBE_NEVER = 4  # it is the first launch, and may be the only one


@dataclass(frozen=True, slots=True)
class Turn:
    members: dict[Workload, float]  # shares of the time; the first leads
    length_s: float = math.inf  # until the clocks are chosen for someone else
    spill: dict[Workload, float] = field(default_factory=dict)  # others that will run at this setting for a while
    feedback: Feedback = Feedback.PROMPT
    launch_s: float = 0.0  # what one long launch takes at stock
    running: Running | None = None
    is_ahead: bool = False  # it has not begun

    @property
    def lead(self) -> Workload:
        return next(iter(self.members))

    def shares_with_spill(self) -> dict[Workload, float]:
        """Of all the time for which its clocks will hold."""
        shares = {**self.spill, **self.members}
        return {one: share / sum(shares.values()) for one, share in shares.items()}

    def has_measured(self, setting: Clocks) -> bool:
        if len(self.members) > 1:  # their powers cannot be told apart, but it is their sum that decides
            timed_s = [one.record.speeds.timed_s(setting) for one in self.members]
            if min(timed_s) > 0 and sum(timed_s) >= CROWD_TRIAL_S:
                return True
        measured = (share for one, share in self.members.items() if one.record.has_measured(setting, one.trial_s))
        return sum(measured) > MEASURED


class Turns:
    def __init__(self, meter: Meter, lookahead: Lookahead) -> None:
        self.look_again_s = math.inf  # when the switch for the next turn should begin
        self._meter, self._lookahead = meter, lookahead
        self._forecast = Forecast(meter.history)

    @property
    def _own_s(self) -> float:
        return max(LONG_S, tuning.OWN_SWITCHES * self._meter.timeline.switch_s)

    def to_serve(self, workload: Workload, served: Workload | None, now_s: float) -> Turn | None:
        """None if ``workload`` will be gone before it is worth a switch."""
        meter, history, own_s = self._meter, self._meter.history, self._own_s
        self.look_again_s = math.inf
        running = meter.running
        launch_s = running and workload.record.stock_s(running.launch)
        done_s = self._done_s(workload, now_s)
        sure_s = max(launch_s - self._progress_s(workload, running.start_s, now_s), 0) if running and launch_s else 0
        length_s = max(done_s + sure_s, history.usual_s(workload))
        if length_s < own_s:
            if history.brief_turns_s(own_s) + done_s < own_s:
                return None
            return Turn(history.crowd(own_s) or {workload: 1.0})
        coming, in_s = self._coming(workload, done_s, now_s)
        if coming and (in_s <= 0 or (coming is served and in_s < meter.timeline.switch_s + tuning.TICK_S)):
            launch_s = None if coming.is_phase else coming.record.stock_s(coming.record.shares()[0].launch)
            return self._turn(coming, history.usual_s(coming), launch_s, None, is_ahead=True)
        self.look_again_s = now_s + in_s
        return self._turn(workload, length_s, launch_s, running, is_ahead=False)

    def _progress_s(self, workload: Workload, from_s: float, now_s: float) -> float:
        """Seconds at stock."""
        parts = self._meter.timeline.split(min(from_s, now_s), now_s)
        return sum((end_s - start_s) * workload.record.speedup(setting) for setting, start_s, end_s in parts)

    def _done_s(self, workload: Workload, now_s: float) -> float:
        """Seconds at stock since its turn began."""
        meter = self._meter
        earliest_s = meter.running.start_s if meter.running else now_s - meter.phases.held_back_s - LATENCY_S
        unbooked_s = self._progress_s(workload, max(meter.unbooked_from_s, earliest_s), now_s)
        return meter.history.lasted_s(workload) + unbooked_s

    def _lag_s(self, workload: Workload) -> float:
        """From the start of its turn until its clocks are in force, without look-ahead."""
        return self._meter.timeline.switch_s + (self._meter.phases.view_s * 0.75 if workload.is_phase else 0)

    def _coming(self, workload: Workload, done_s: float, now_s: float) -> tuple[Workload | None, float]:
        """Whose turn is next, and how long it is until the switch for it should begin."""
        history, timeline = self._meter.history, self._meter.timeline
        coming, in_s = None, math.inf
        if self._lookahead is Lookahead.DCRBM:
            coming, in_s = self._forecast.coming(workload, now_s, timeline.switch_s), 0.0
        elif self._lookahead is Lookahead.NEXT and (habit := history.habits.get(workload)):
            left_s = (habit.length_s - done_s) / workload.record.speedup(timeline.in_force)
            lag_s = self._lag_s(habit.successor)
            is_steady, is_overdue = habit.error_s < lag_s, left_s < -lag_s - 2 * habit.error_s
            if is_steady and not is_overdue:
                coming, in_s = habit.successor, left_s - timeline.switch_s
        return (coming, in_s) if coming and history.usual_s(coming) >= self._own_s else (None, math.inf)

    def _turn(
        self, workload: Workload, length_s: float, launch_s: float | None, running: Running | None, is_ahead: bool
    ) -> Turn:
        """A workload's clocks also hold for the start of the next one's turn, or for all of it if that is brief."""
        history, spill = self._meter.history, {}
        habit = history.habits.get(workload)
        if habit and length_s <= tuning.OUTSTAYED * habit.length_s:
            spill_s = history.usual_s(habit.successor)
            if spill_s >= self._own_s:
                lag_s = self._lag_s(habit.successor)
                spill_s = min(lag_s, habit.error_s) if self._lookahead is Lookahead.NEXT else lag_s
            spill = {habit.successor: spill_s / length_s}
        else:
            length_s = math.inf
        feedback = _feedback(workload, launch_s) if running or launch_s else Feedback.PROMPT
        return Turn({workload: 1.0}, length_s, spill, feedback, launch_s or 0.0, running, is_ahead)


def _feedback(workload: Workload, launch_s: float | None) -> Feedback:
    utilisation = workload.record.memory_utilisation
    from_s = tuning.MEMORY_FEEDBACK_S if utilisation >= tuning.SHARP_UTILISATION else tuning.FAINT_FEEDBACK_S
    if utilisation >= LEAST_MEMORY_UTILISATION and (launch_s or math.inf) >= from_s:
        return Feedback.BY_MEMORY
    if launch_s is None:
        return Feedback.PROMPT if workload.record.speeds.weights else Feedback.MAYBE_NEVER
    return Feedback.AT_THE_END if launch_s >= tuning.SLOW_FEEDBACK_S else Feedback.PROMPT
