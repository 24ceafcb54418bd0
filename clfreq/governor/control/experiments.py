"""When a workload leaves its best setting in order to learn: to check stock, or to try another setting."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.candidates import Candidates, Plan
from clfreq.governor.control.decision import Reason
from clfreq.governor.control.turns import Feedback, Turn
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.comparison import Comparison, Signal
from clfreq.governor.measure.record import LONGEST_TRIAL_S
from clfreq.governor.measure.timeline import Timeline
from clfreq.gpu.base import MEMORY_LAG_S
from clfreq.model.curve import Floats, Mask, grid

LOGISTIC_SCALE = 0.55  # of a logistic distribution with a standard deviation of one
FIRST_PLAN = Plan(STOCK, Reason.MEASURING)


@dataclass
class PlanHistory:
    """What has been planned for one record."""

    plan: Plan = FIRST_PLAN
    choice: Clocks = STOCK  # the latest that was neither a trial nor a check
    wanted: Clocks = STOCK  # what it would be if the budget could afford it
    chosen_at_s: float = 0.0  # the record's busy time
    stock_due_s: float | None = None  # the same, by which the first stay at stock should have been measured
    trials: int = 0
    has_probed: bool = False
    checked_at_s: float = 0.0  # the record's time away from stock
    checked_error: float = math.inf  # of the comparison, before the last check
    check_lengths: int = 1


@dataclass(frozen=True)
class Experiments:
    """Each returns a plan, or None if it is not called for."""

    turn: Turn
    candidates: Candidates
    best: int  # the place of the setting to choose otherwise
    history: PlanHistory
    timeline: Timeline
    budget: Budget | None
    is_coupled: bool

    def unfinished(self) -> Plan | None:
        """A setting is kept until it is measured, unless it has turned out hopeless or too dear."""
        turn, candidates, plan = self.turn, self.candidates, self.history.plan
        if plan.setting == STOCK or turn.feedback is Feedback.AT_THE_END or turn.has_measured(plan.setting):
            return None
        if self._has_outstayed(plan.setting):
            return None
        place = candidates.place(plan.setting)
        cost, best_cost = candidates.cost[[place, self.best]] + candidates.price
        doubt = min(candidates.cost_sd[place] / cost, tuning.WIDEST_DOUBT)
        has_a_chance = math.log(cost / best_cost) < tuning.OPEN_DEVIATIONS * doubt
        is_set = plan.setting == self.timeline.asked  # if not, as after a pause, there are two switches to afford
        is_affordable = candidates.affordable_s[place] >= (tuning.LEAST_HOLD_S if is_set else self._shortest_trial_s())
        if candidates.allowed[place] and has_a_chance and is_affordable:
            return candidates.hold(place, plan.reason)
        return None

    def _has_outstayed(self, setting: Clocks) -> bool:
        """Some of a crowd may never be timed."""
        spent = self.turn.lead.record.spent.get(setting)
        return spent is not None and spent.busy_s > tuning.LONGEST_TRIALS * max(self._trial_s(), LONGEST_TRIAL_S)

    # Stock again.

    def check(self) -> Plan | None:
        record, check_s = self.turn.lead.record, self._check_s()
        if self.best == self.candidates.stock and self.history.choice == STOCK:
            return None
        away_s, share = min(record.since_stock_s, record.away_s - self.history.checked_at_s), self._check_share()
        due_s = self.history.check_lengths * check_s * (1 - share) / share * self.turn.members[self.turn.lead]
        is_urgent = away_s > tuning.CHECKS_APART * check_s and (record.speeds.doubts_stock or self._may_hide_a_loss())
        if away_s < due_s and not is_urgent:
            return None
        self._note_check()
        return Plan(STOCK, Reason.CHECKING, stands_s=self.history.check_lengths * check_s)

    def _note_check(self) -> None:
        """If the last one told little, it may have been shorter than a round of the work, so this one is longer."""
        history, error = self.history, self._time_error()
        if error < tuning.VAGUE_ERROR:
            history.check_lengths = 1
        elif error > tuning.NO_SURER * history.checked_error:
            history.check_lengths = min(2 * history.check_lengths, tuning.MOST_CHECK_LENGTHS)
        history.checked_at_s, history.checked_error = self.turn.lead.record.away_s, error

    def _comparison(self) -> Comparison | None:
        comparisons = self.turn.lead.record.comparisons
        return comparisons.get(self.history.choice) or comparisons.get(self.candidates.setting(self.best))

    def _time_error(self) -> float:
        found = self._comparison()
        time = found and found.time(bool(self.budget and self.budget.on_gpu_alone))
        return time.error if time else math.inf

    def _check_s(self) -> float:
        if self.turn.feedback is Feedback.BY_MEMORY:
            return tuning.CHECK_S + MEMORY_LAG_S
        return max(tuning.CHECK_S, self.turn.lead.trial_s, self.turn.launch_s, self.timeline.switch_s)

    def _check_share(self) -> float:
        """Of the time. It grows with the doubt about the comparison, and shrinks with what a visit surely forgoes."""
        candidates, record = self.candidates, self.turn.lead.record
        forgone = max(1 - candidates.cost[self.best] - candidates.cost_sd[self.best], 1e-6)
        most = float(np.clip(tuning.CHECK_COST / forgone, *tuning.MOST_CHECK_SHARES))
        found, time_error = self._comparison(), self._time_error()
        if not found or math.isinf(time_error):
            return most
        if STOCK not in record.spent:  # it is only remembered
            return min(tuning.FIRST_CHECK_SHARE, most)
        energy_error = found.energy.error if found.energy else 0
        error = max(time_error, energy_error / tuning.ENERGY_ERRORS)
        for_the_errors = tuning.CHECK_SHARE * (error / tuning.GOOD_ERROR) ** 2
        saving = max(1 - candidates.energy[self.best], 1e-6)
        for_a_saving_in_doubt = most * (tuning.SURE_DEVIATIONS * energy_error / saving) ** 2
        return max(min(max(for_the_errors, for_a_saving_in_doubt), most), self._least_check_share(found, time_error))

    def _least_check_share(self, found: Comparison, time_error: float) -> float:
        record = self.turn.lead.record
        is_early = record.stock_visits < tuning.FIRST_VISITS
        if is_early and time_error > tuning.VAGUE_ERROR:
            return tuning.VAGUE_CHECK_SHARE
        is_tight = self.budget and self.candidates.in_hand_s < tuning.AMPLE_S
        least = tuning.LEAST_LIMITED_CHECK_SHARE if is_tight else tuning.LEAST_CHECK_SHARE
        if self.budget and found.signal is Signal.PROGRESS:
            least = min(max(least, tuning.HOST_CHECK_ERRORS * time_error), tuning.VAGUE_CHECK_SHARE)
        may_be_paced = record.gaps_s > (1 - tuning.PROBE_BELOW) * record.busy_s and not self.is_coupled
        return max(least, tuning.PACED_CHECK_SHARE) if is_early and may_be_paced else least

    def _may_hide_a_loss(self) -> bool:
        """A cold start, or a change that came just as a new setting did, is mistaken for that setting's effect."""
        covered_s = max(self.candidates.in_hand_s, 0) + tuning.HIDDEN_S
        return bool(self.budget) and self.turn.lead.record.unseen_loss_s(tuning.HIDDEN_CHANGE) > covered_s

    # Trials.

    def trial(self, is_thrifty: bool) -> Plan | None:
        """``is_thrifty`` allows only one that promises much."""
        if STOCK not in self.turn.lead.record.spent:  # there is nothing to compare with
            return None
        if is_thrifty:
            return self._of_the_most_promising(tuning.WORTH_A_GAMBLE)
        return self._of_the_wanted() or self._of_the_hosts_pace() or self._of_the_most_promising(tuning.WORTH_A_TRIAL)

    def _try(self, place: int) -> Plan:
        is_part_of_a_launch = self.turn.feedback is Feedback.AT_THE_END
        return self.candidates.hold(place, Reason.TRYING, self._trial_s() if is_part_of_a_launch else math.inf)

    def _trial_s(self) -> float:
        turn, switch_s = self.turn, self.timeline.switch_s
        if turn.feedback is not Feedback.AT_THE_END:
            lag_s = MEMORY_LAG_S if turn.feedback is Feedback.BY_MEMORY else 0
            return turn.lead.trial_s + tuning.TRIAL_LAG_S + switch_s + lag_s
        part_s = max(tuning.PART_TRIAL_S, tuning.PART_TRIAL_SHARE * turn.launch_s)
        takes_all_of_it = turn.launch_s < tuning.SLOWEST_WHOLE_TRIAL * part_s + switch_s
        return tuning.SLOWEST_WHOLE_TRIAL * turn.launch_s if takes_all_of_it else part_s + switch_s

    def _shortest_trial_s(self) -> float:
        part_s = tuning.LEAST_PART * self.turn.launch_s if self.turn.feedback is Feedback.AT_THE_END else 0
        if self.turn.feedback is Feedback.BY_MEMORY:
            part_s = MEMORY_LAG_S + tuning.MEMORY_READING_S
        return max(tuning.SHORTEST_TRIAL_S, self.timeline.longest_switch_s + tuning.EXIT_S, part_s)

    def _of_the_wanted(self) -> Plan | None:
        """The best setting of all may be unaffordable only for want of a measurement, which a brief stay provides."""
        candidates = self.candidates
        wanted = candidates.place(self.history.wanted)
        is_worth_it = candidates.cost[self.best] - candidates.cost[wanted] > tuning.HELD_BACK
        is_new = self.history.wanted not in self.turn.lead.record.spent
        is_affordable = candidates.affordable_s[wanted] >= self._shortest_trial_s()
        return self._try(wanted) if is_worth_it and is_new and is_affordable and self._may_be_kept()[wanted] else None

    def _of_the_hosts_pace(self) -> Plan | None:
        """A GPU that often waits may be waiting for a host that would not notice a slower one. No model can tell."""
        candidates, record = self.candidates, self.turn.lead.record
        if self.history.has_probed or record.is_remembered or self.is_coupled or record.busy_s < tuning.PROBE_AFTER_S:
            return None
        busy, stock = record.busy_s / (record.busy_s + record.gaps_s), record.stock
        if busy > tuning.PROBE_BELOW or any(0 < one.core_mhz < stock.core_mhz for one in record.measured):
            return None
        core_mhz = round(max(busy, tuning.LOWEST_PROBE) * stock.core_mhz)
        place = candidates.place(candidates.space.table.nearest(core_mhz, stock.mem_mhz))
        if not candidates.allowed[place] or candidates.affordable_s[place] < self._trial_s():
            return None
        self.history.has_probed = True
        return candidates.hold(place, Reason.TRYING, self._trial_s())

    def _of_the_most_promising(self, least_worth: float) -> Plan | None:
        """The setting whose likely gain, over the rest of the work, most exceeds what trying it is expected to cost."""
        turn, candidates, record, trial_s = self.turn, self.candidates, self.turn.lead.record, self._trial_s()
        so_far_s = record.busy_s / turn.members[turn.lead]
        allowed_trials = tuning.FIRST_TRIALS + tuning.TRIALS_PER_DOUBLING * math.log2(1 + so_far_s / trial_s)
        if self.history.trials + tuning.REMEMBERED_TRIAL * len(record.remembered) >= allowed_trials:
            return None
        known = [candidates.place(one) for one in (*filter(turn.has_measured, record.spent), *record.remembered)]
        if self.best not in known or self._is_best_vague():
            return None
        future_s = tuning.FUTURE_S + so_far_s
        cost = candidates.cost + candidates.price  # with all of the time priced, and not only the slowdown
        loss_s = np.maximum(cost - cost[self.best], 0) * trial_s / (1 + candidates.slowdown)
        worth_s = np.where(self._may_try(), self._likely_gain(cost, known) * future_s - loss_s, 0)
        trial = int(worth_s.argmax())
        if worth_s[trial] <= least_worth * future_s:
            return None
        self.history.trials += 1
        return self._try(trial)

    def _is_best_vague(self) -> bool:
        """A trial in one part of a launch is told by the difference that it makes, so the rest must be known."""
        if self.turn.feedback is not Feedback.AT_THE_END or self.best == self.candidates.stock:
            return False
        found = self.turn.lead.record.comparisons.get(self.candidates.setting(self.best))
        return not found or found.wall_time.error > tuning.KNOWN_REST_ERROR

    def _may_try(self) -> Mask:
        candidates = self.candidates
        may_try: Mask = candidates.allowed & (candidates.affordable_s >= self._shortest_trial_s())
        may_try[:-1] &= grid(candidates.space.table)[:, 0] >= tuning.LOWEST_TRIAL * self.turn.lead.record.stock.core_mhz
        may_try[[self.best, candidates.stock]] = False
        return may_try & self._may_be_kept()

    def _may_be_kept(self) -> Mask:
        """A rank cannot save up for a setting that is over its limit."""
        limit = self.budget.limit_for(self.turn.lead.record) if self.is_coupled and self.budget else math.inf
        return self.candidates.slowdown - tuning.OPEN_DEVIATIONS * self.candidates.slowdown_sd <= limit

    def _likely_gain(self, cost: Floats, known: list[int]) -> Floats:
        """The mean of what each setting saves against the best that is known, where a loss counts as nothing."""
        cost_sd = self.candidates.cost_sd
        least = cost[self.best] if self.is_coupled else cost[known].min()
        own_sd = np.sqrt(np.maximum(cost_sd**2 - cost_sd[self.best] ** 2, 0))  # the error at stock is common to both
        scale = LOGISTIC_SCALE * np.minimum(tuning.LONG_TAILS * own_sd / cost, tuning.WIDEST_DOUBT) + 1e-9
        gain: Floats = least * scale * np.logaddexp(0, np.log(least / cost) / scale)
        return gain
