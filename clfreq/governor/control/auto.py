"""``CLFREQ_SWITCH=auto``: switches when it pays, learns from what it measures, and keeps the slowdown limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget, limit_of
from clfreq.governor.control.candidates import Plan
from clfreq.governor.control.choice import nap_s, release_in_s
from clfreq.governor.control.decision import NO_LEASE, Decision, Reason
from clfreq.governor.control.lookahead import Lookahead
from clfreq.governor.control.planner import Planner
from clfreq.governor.control.turns import Feedback, Turn, Turns
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.estimate import Estimate
from clfreq.governor.measure.events import Configured, Event
from clfreq.governor.measure.ledger import Booking
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.record import Record


@dataclass(frozen=True)
class Serving:
    """A plan in force. Without one, the controller is idle or has only just seen work."""

    turn: Turn
    record: Record  # the lead's, which is replaced when the workload changes its ways
    estimate: Estimate  # that it was made on
    plan: Plan
    is_measuring: bool  # whether the setting is about to show something that calls for a new plan
    due_s: float  # when the plan may be made again
    deadline_s: float  # when it must be
    in_hand_s: float | None
    limit: float  # which changes with a rank's slack


class Auto:
    def __init__(self, meter: Meter, settings: Settings, is_coupled: bool, lookahead: Lookahead) -> None:
        limit = limit_of(settings.policy)
        self._meter = meter
        self._budget = None if limit is None else Budget(meter, limit, settings.limit_on == "gpu", is_coupled)
        self._turns = Turns(meter, lookahead)
        self._planner = Planner(meter, settings, self._budget, is_coupled)
        self._serving: Serving | None = None
        self._meets = bool(is_coupled and settings.policy.cap and settings.limit_on == "wall")

    def step(self, now_s: float, news: Sequence[Event | Booking]) -> Decision:
        meter = self._meter
        if self._budget:
            self._budget.book(news)
        if any(isinstance(event, Configured) for event in news):  # another controller has had the GPU meanwhile
            self._serving = None
        if release_in_s(meter) <= 0 and not (self._serving and meter.timeline.is_settling):
            self._serving = None
            return Decision(NO_LEASE, Reason.IDLE)
        if not (self._meets and meter.peers):
            return self._decide(now_s)
        meeting = meter.peers.calendar.meeting(now_s)
        if now_s < meeting.start_s:
            decision = self._decide(now_s)
            would_be_late = now_s + meter.timeline.switch_s > meeting.start_s and decision.wish != meter.timeline.asked
            if not would_be_late:
                return replace(decision, wake_s=min(decision.wake_s, meeting.start_s))
        return self._meet(min(meeting.end_s, now_s + tuning.STEADY_TICK_S))

    def _meet(self, wake_s: float) -> Decision:
        """The work that was being served stays at clocks that cost it no time, and any other runs at stock."""
        serving = self._serving
        if not serving or self._meter.workload not in serving.turn.members:
            self._serving = None
            return Decision(STOCK, Reason.MEETING, wake_s)
        if serving.plan.reason is not Reason.MEETING:
            plan = Plan(self._planner.as_fast_as_stock(serving.turn), Reason.MEETING)
            serving = self._serving = replace(serving, plan=plan, due_s=-math.inf, deadline_s=-math.inf)
        return Decision(serving.plan.setting, Reason.MEETING, wake_s)

    def _decide(self, now_s: float) -> Decision:
        meter = self._meter
        if meter.workload and not meter.timeline.is_settling and not self._goes_on(now_s):
            self._serve(now_s)
        if not (serving := self._serving):
            return Decision(STOCK, Reason.STARTING, now_s + tuning.TICK_S)
        plan, wake_s, serves = serving.plan, self._wake_s(serving, now_s), tuple(serving.turn.members)
        return Decision(plan.setting, plan.reason, wake_s, serves, in_hand_s=serving.in_hand_s, nap_s=nap_s(meter))

    def _goes_on(self, now_s: float) -> bool:
        """Whether the plan is for the phase that is running, with no end in sight, and nothing calls for a new one."""
        serving, workload = self._serving, self._meter.workload
        if not (serving and workload and workload.is_phase and workload.record is serving.record):
            return False
        is_due = now_s >= min(serving.due_s, serving.deadline_s) or self._has_learned(serving)
        return not is_due and workload not in self._meter.history.habits

    def _wake_s(self, serving: Serving, now_s: float) -> float:
        is_steady = serving.turn.lead is self._meter.workload and not serving.is_measuring
        tick_s = now_s + (tuning.STEADY_TICK_S if is_steady else max(tuning.TICK_S, nap_s(self._meter)))
        moments_s = serving.deadline_s, serving.due_s, self._turns.look_again_s, now_s + release_in_s(self._meter)
        return min(tick_s, min((at_s for at_s in moments_s if at_s > now_s), default=math.inf))

    def _has_learned(self, serving: Serving) -> bool:
        """Whether a setting that was being measured has shown something, or a rank's slack has changed."""
        is_new = serving.record.estimate is not serving.estimate or serving.turn.has_measured(serving.plan.setting)
        return (serving.is_measuring and is_new) or self._has_other_limit(serving)

    def _has_other_limit(self, serving: Serving) -> bool:
        return abs(self._limit_for(serving.record) - serving.limit) > tuning.OTHER_LIMIT

    def _limit_for(self, record: Record) -> float:
        return self._budget.limit_for(record) if self._budget else 0.0

    def _serve(self, now_s: float) -> None:
        serving, workload = self._serving, self._meter.workload
        assert workload
        turn = self._turns.to_serve(workload, serving.turn.lead if serving else None, now_s)
        if not turn:
            if self._budget and self._budget.is_running_out(workload.record, now_s):
                self._plan(Turn({workload: 1.0}), now_s, may_measure=False)
            elif serving and now_s >= serving.deadline_s:
                self._plan(serving.turn, now_s, may_measure=False)
        elif not serving or turn.lead.record is not serving.record:
            self._plan(turn, now_s, may_measure=True)
        elif (turn.running and turn.launch_s and turn.feedback is not Feedback.BY_MEMORY) or turn.is_ahead:
            self._serve_launch(turn, serving, now_s)
        elif now_s >= min(serving.due_s, serving.deadline_s) or self._has_learned(serving):
            self._plan(turn, now_s, may_measure=True)

    def _serve_launch(self, turn: Turn, serving: Serving, now_s: float) -> None:
        """Long launches are planned for as they begin, so that each measures one setting."""
        has_begun = turn.running != serving.turn.running and not turn.is_ahead
        if has_begun and serving.turn.is_ahead:
            self._serving = replace(serving, turn=turn)
        elif has_begun and (now_s + turn.launch_s / 2 >= serving.due_s or self._has_other_limit(serving)):
            self._plan(turn, now_s, may_measure=True)
        elif now_s >= serving.deadline_s:
            self._plan(turn, now_s, may_measure=turn.feedback is Feedback.PROMPT)
        elif has_begun:
            self._serving = replace(serving, turn=turn)

    def _plan(self, turn: Turn, now_s: float, may_measure: bool) -> None:
        meter = self._meter
        if turn.feedback is Feedback.MAYBE_NEVER and turn.running:
            patience_s = max(tuning.FIRST_LAUNCH_S, tuning.FIRST_LAUNCH_SWITCHES * meter.timeline.switch_s)
            is_remembered = turn.lead.record.remembered
            may_measure = may_measure and not is_remembered and now_s - turn.running.start_s < patience_s
        in_hand_s = self._budget.in_hand_s(now_s) if self._budget else None
        plan = self._planner.plan(turn, in_hand_s or 0.0, may_measure and not meter.is_shared)
        is_watched = not (meter.is_shared or plan.reason is Reason.CHECKING or turn.feedback is Feedback.AT_THE_END)
        is_measuring = is_watched and not turn.has_measured(plan.setting)
        lasts_s = tuning.MEASURING_REPLAN_S if is_measuring else plan.stands_s
        if turn.feedback is Feedback.MAYBE_NEVER:
            lasts_s = tuning.TICK_S
        record, due_s, deadline_s = turn.lead.record, now_s + lasts_s, now_s + plan.at_most_s
        limit = self._limit_for(record)
        self._serving = Serving(turn, record, record.estimate, plan, is_measuring, due_s, deadline_s, in_hand_s, limit)
