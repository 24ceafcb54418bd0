"""Chooses the setting for one turn: stock until that is measured; else an experiment, if one is called for; else the
setting of least cost. Under a limit, only what the budget can afford.
"""

from __future__ import annotations

from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.candidates import Appraiser, Candidates, Plan
from clfreq.governor.control.decision import Reason
from clfreq.governor.control.experiments import Experiments, PlanHistory
from clfreq.governor.control.turns import Feedback, Turn
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.recollection import Trust
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import stock_power_w
from clfreq.governor.measure.timeline import STALL_S
from clfreq.gpu.base import MEMORY_LAG_S
from clfreq.model.curve import Mask
from clfreq.model.pareto import TIME_EXPONENT, TOP_SPEED_MARGIN


class Planner:
    def __init__(self, meter: Meter, settings: Settings, budget: Budget | None, is_coupled: bool) -> None:
        self._meter, self._settings, self._budget, self._is_coupled = meter, settings, budget, is_coupled
        self._appraiser = Appraiser(meter, settings, budget, is_coupled)
        self._histories: WeakKeyDictionary[Record, PlanHistory] = WeakKeyDictionary()

    def plan(self, turn: Turn, in_hand_s: float, may_measure: bool) -> Plan:
        """``may_measure`` is false where a measurement would be of no use, or one is under way."""
        history = self._histories.setdefault(turn.lead.record, PlanHistory())
        if may_measure and self._needs_stock(turn, history):
            plan = Plan(STOCK, Reason.MEASURING)
        else:
            plan = self._choose(turn, history, in_hand_s, may_measure)
        history.plan = plan
        if not plan.reason.is_passing and plan.setting != history.choice:
            history.choice, history.chosen_at_s = plan.setting, turn.lead.record.busy_s
        return plan

    def as_fast_as_stock(self, turn: Turn) -> Clocks:
        candidates = self._appraiser.candidates(turn, STOCK, 0.0)
        return candidates.setting(candidates.cheapest(candidates.allowed & candidates.within(tuning.AS_FAST_AS_STOCK)))

    def _needs_stock(self, turn: Turn, history: PlanHistory) -> bool:
        if any(member.record.speeds.is_in_doubt for member in turn.members) and self._meter.timeline.asked == STOCK:
            return True
        record = turn.lead.record
        starts_at_the_answer = record.remembered and not (self._budget and record.trust is Trust.DOUBTED)
        return not (starts_at_the_answer or turn.has_measured(STOCK) or self._is_stock_on_its_way(turn, history))

    def _is_stock_on_its_way(self, turn: Turn, history: PlanHistory) -> bool:
        """Readings come late, and so does a switch. Stock is left once those still to come will complete it."""
        record, timeline = turn.lead.record, self._meter.timeline
        has_begun = STOCK in record.spent and record.speeds.timed_s(STOCK)
        if history.stock_due_s is None and turn.feedback is Feedback.PROMPT and has_begun:
            to_come_s = self._meter.phases.held_back_s + timeline.switch_s
            at_stock_s = record.spent[STOCK].busy_s / turn.members[turn.lead] + to_come_s
            if timeline.asked == STOCK and at_stock_s >= tuning.STOCK_TRIALS * turn.lead.trial_s:
                history.stock_due_s = record.busy_s + to_come_s + tuning.STOCK_NEWS_S
        return history.stock_due_s is not None and record.busy_s < history.stock_due_s

    def _choose(self, turn: Turn, history: PlanHistory, in_hand_s: float, may_measure: bool) -> Plan:
        candidates = self._appraiser.candidates(turn, history.wanted, in_hand_s)
        history.wanted = candidates.setting(candidates.cheapest(candidates.allowed))
        fit = self._fit(turn, candidates)
        if self._settings.policy.name == "fastest" and candidates.slowdown[fit].min() < -2 * TOP_SPEED_MARGIN:
            return self._as_fast_as_any(candidates, fit, history)  # otherwise that policy is a limit
        best = candidates.cheapest(fit)
        if not may_measure:
            return self._settle(turn, candidates, fit, history, best)
        experiments = Experiments(turn, candidates, best, history, self._meter.timeline, self._budget, self._is_coupled)
        if plan := experiments.unfinished() or experiments.check():
            return plan
        if is_thrifty := self._has_wasted_energy(turn.lead.record):
            fit = self._without_gambles(turn, candidates, fit)
            experiments = replace(experiments, best=candidates.cheapest(fit))
        return experiments.trial(is_thrifty) or self._settle(turn, candidates, fit, history, experiments.best)

    def _fit(self, turn: Turn, candidates: Candidates) -> Mask:
        """The settings that may be chosen. The one in force needs no time to pay for its switch."""
        timeline = self._meter.timeline
        stay_s = max(min(tuning.DWELL_S, turn.length_s), 2 * timeline.switch_s, timeline.longest_switch_s)
        if turn.feedback is Feedback.BY_MEMORY:  # a briefer stay would be paid for, and never measured
            stay_s = max(stay_s, MEMORY_LAG_S + tuning.MEMORY_READING_S)
        needed_s = np.full(len(candidates.cost), stay_s)
        needed_s[candidates.place(timeline.asked)] = tuning.LEAST_HOLD_S
        fit: Mask = candidates.allowed & (candidates.affordable_s >= needed_s)
        if self._is_coupled and self._budget:  # the others wait for the slowest, so time saved up here was lost there
            fit &= candidates.within(self._budget.limit_for(turn.lead.record))
        fit[candidates.stock] = True
        return fit

    def _has_wasted_energy(self, record: Record) -> bool:
        """Whether the search has cost the job more than is put up with, where there may be nothing to find."""
        if self._settings.policy.name in (*TIME_EXPONENT, "fastest"):  # these spend energy on purpose
            return False
        savings, host_w = self._meter.savings, self._settings.host_w
        totals = savings.totals()
        saved_j = totals.saved_j - host_w * totals.slowdown * savings.time_s
        tolerated_s = tuning.WASTE_S + tuning.WASTE_SHARE * savings.time_s
        return -saved_j > tolerated_s * (stock_power_w(record) + host_w)

    @staticmethod
    def _without_gambles(turn: Turn, candidates: Candidates, fit: Mask) -> Mask:
        is_safe: Mask = candidates.cost + tuning.SURE_DEVIATIONS * candidates.cost_sd <= 1
        is_safe[[candidates.place(one) for one in turn.lead.record.spent if turn.has_measured(one)]] = True
        is_safe[candidates.stock] = True
        return fit & is_safe

    @staticmethod
    def _as_fast_as_any(candidates: Candidates, fit: Mask, history: PlanHistory) -> Plan:
        time, energy = 1 + candidates.slowdown, candidates.energy
        fit = fit & (time <= time[fit].min() / (1 - TOP_SPEED_MARGIN))
        best, held = int(np.where(fit, energy, np.inf).argmin()), candidates.place(history.choice)
        is_close = fit[held] and energy[held] - energy[best] < tuning.HELD_BACK
        return candidates.hold(held if is_close else best, Reason.AS_FAST)

    def _settle(self, turn: Turn, candidates: Candidates, fit: Mask, history: PlanHistory, best: int) -> Plan:
        """The best setting, unless the last choice or the setting in force is nearly as good."""
        cost, record = candidates.cost, turn.lead.record
        held, in_force = candidates.place(history.choice), candidates.place(self._meter.timeline.asked)
        haste = tuning.HASTY_S / max(record.busy_s - history.chosen_at_s, tuning.REPLAN_S)
        if fit[held] and cost[held] <= 1 and cost[held] - cost[best] < tuning.WORTH_A_MOVE * max(haste, 1):
            best = held
        switches_cost = 2 * STALL_S * (1 + candidates.price) / turn.length_s
        if fit[in_force] and cost[in_force] - cost[best] < switches_cost:
            best = in_force
        least_energy = candidates.energy[candidates.allowed].min()
        if self._budget and least_energy < candidates.energy[best] - tuning.HELD_BACK:
            reason = Reason.LIMITED
        elif best == candidates.stock:
            reason = Reason.NO_GAIN
        else:
            reason = Reason.LEAST_COST if record.comparisons else Reason.PREDICTED
        return replace(candidates.hold(best, reason), stands_s=self._stands_s(turn, candidates.slowdown.item(best)))

    def _stands_s(self, turn: Turn, slowdown: float) -> float:
        """A choice stands longer as its phase goes on, unless the time in hand is about to change markedly."""
        known_s = min(self._meter.history.lasted_s(turn.lead), turn.lead.record.busy_s) if turn.lead.is_phase else 0
        stands_s = min(tuning.REPLAN_SHARE * known_s, tuning.LONGEST_REPLAN_S)
        if self._budget:
            stands_s = min(stands_s, tuning.REPLAN_IN_HAND_S / (abs(slowdown - self._budget.limit) + 1e-9))
        return max(stands_s, tuning.REPLAN_S)
