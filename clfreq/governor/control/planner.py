"""Chooses the setting for one turn: stock until that is measured, and from time to time again; else a setting that may
turn out better, while trying it pays; else the one of least cost. Under a limit, only what the budget can afford.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.decision import Reason
from clfreq.governor.control.outlook import Outlooks
from clfreq.governor.control.turns import Feedback, Turn
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.meter import MEMORY_LAG_S, Meter
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.timeline import STALL_S
from clfreq.model.curve import Floats, Mask
from clfreq.model.pareto import TOP_SPEED_MARGIN

LOGISTIC_SCALE = 0.55  # of a logistic distribution with a standard deviation of one


@dataclass(frozen=True)
class Plan:
    setting: Clocks
    reason: Reason
    at_least_s: float = 0.0  # for which it is to be left alone
    at_most_s: float = math.inf  # after which it must be made again, even in the middle of a launch


@dataclass
class Course:
    """What has been planned for one record."""

    plan: Plan = Plan(STOCK, Reason.MEASURING)
    choice: Clocks = STOCK  # the latest that was neither a trial nor a check
    wanted: Clocks = STOCK  # what it would be if the budget could afford it
    chosen_at_s: float = 0.0  # the record's busy time
    trials: int = 0
    has_probed: bool = False
    checked_at_s: float = 0.0  # the record's time away from stock


@dataclass(frozen=True)
class Options:
    """A turn's prospects at each setting, stock being the last. Costs are shares of the cost at stock."""

    energy: Floats  # the policy's cost
    slowdown: Floats
    slowdown_sd: Floats
    price: float  # of a slowdown of one
    cost: Floats  # with the time at that price
    cost_sd: Floats
    allowed: Mask
    affordable_s: Floats
    longest: Floats  # the most that the time can be against stock
    in_hand_s: float


class Planner:
    def __init__(self, meter: Meter, settings: Settings, budget: Budget | None, is_coupled: bool) -> None:
        self._meter, self._settings, self._budget, self._is_coupled = meter, settings, budget, is_coupled
        self._choices = (*meter.space.table.pairs, STOCK)
        self._place = {setting: place for place, setting in enumerate(self._choices)}
        self._cores_mhz = np.array([*(pair.core_mhz for pair in meter.space.table.pairs), math.inf])
        self._outlooks = Outlooks(settings)
        self._courses: WeakKeyDictionary[Record, Course] = WeakKeyDictionary()

    def plan(self, turn: Turn, present: Clocks, in_hand_s: float, may_measure: bool) -> Plan:
        """``may_measure`` is false where a measurement would be of no use, or one is under way."""
        course = self._courses.setdefault(turn.lead.record, Course())
        if (may_measure and self._needs_stock(turn)) or self._is_confirming(turn):
            course.plan = Plan(STOCK, Reason.MEASURING)
            return course.plan
        options = self._options(turn, course, present, in_hand_s)
        course.wanted = self._choices[self._least_cost(options, options.allowed)]
        fit = self._fit(turn, options, present)
        if self._settings.policy.name == "fastest" and options.slowdown[fit].min() < -2 * TOP_SPEED_MARGIN:
            plan = self._as_fast_as_any(options, fit, course)  # otherwise that policy is a limit
        else:
            best = self._least_cost(options, fit)
            experiment = self._experiment(turn, options, course, best) if may_measure else None
            plan = experiment or self._settle(turn, options, fit, course, best, present)
        course.plan = plan
        if not plan.reason.is_passing and plan.setting != course.choice:
            course.choice, course.chosen_at_s = plan.setting, turn.lead.record.busy_s
        return plan

    def _needs_stock(self, turn: Turn) -> bool:
        if any(member.record.speeds.is_in_doubt for member in turn.members) and self._meter.timeline.asked == STOCK:
            return True
        starts_at_the_answer = not self._budget and turn.lead.record.remembered
        return not starts_at_the_answer and not turn.has_measured(STOCK)

    def _is_confirming(self, turn: Turn) -> bool:
        """A limit relies on what was remembered only once a whole launch at stock has taken as long as it did then."""
        unit_s = turn.lead.record.unconfirmed_unit_s
        return bool(
            self._budget and turn.running and unit_s and unit_s * turn.running.launch.size < tuning.CONFIRMING_S
        )

    # The prospects.

    def _options(self, turn: Turn, course: Course, present: Clocks, in_hand_s: float) -> Options:
        shares = {**turn.spill, **turn.members}
        records = {one.record: share / sum(shares.values()) for one, share in shares.items()}
        rows = np.sum([share * self._outlooks.of(record).rows for record, share in records.items()], axis=0)
        joules, joules_sd, slowdown, slowdown_sd = rows
        stock_j, budget, lead = joules[-1], self._budget, turn.lead.record
        price = tuning.COUPLED_PRICE if self._is_coupled else tuning.LEAST_PRICE
        longest, affordable_s = np.ones(len(joules)), np.full(len(joules), np.inf)
        if budget:
            on_gpu_alone = self._settings.limit_on == "gpu"
            longest[:-1] = sum(share * record.longest_times(on_gpu_alone) for record, share in records.items())
            prospects = budget.prospects(longest, np.append(self._meter.space.longest_times(lead.stock), 1))
            # The present setting holds until the next one has taken effect.
            leaving_s = prospects.drain[self._place.get(present, -1)] * self._meter.timeline.switch_s
            affordable_s[:-1] = prospects.affordable_s(in_hand_s - leaving_s)[:-1]
            cushion_s = max(prospects.least_in_hand_s[self._place[course.wanted]] + tuning.CUSHION_S, 0)
            price_w = self._outlooks.price_w(self._meter.history, turn.lead, budget, in_hand_s, cushion_s)
            price = max(price, price_w / stock_j)
        energy = joules / stock_j
        priced = np.maximum(slowdown, 0) if self._is_coupled else slowdown  # a rank that hurries only waits longer
        cost, cost_sd = energy + price * priced, joules_sd / stock_j + price * slowdown_sd
        allowed = self._outlooks.allowed(lead)
        return Options(energy, slowdown, slowdown_sd, price, cost, cost_sd, allowed, affordable_s, longest, in_hand_s)

    def _fit(self, turn: Turn, options: Options, present: Clocks) -> Mask:
        """The settings that may be chosen. The one in force needs no time to pay for its switch."""
        timeline = self._meter.timeline
        least_s = max(min(tuning.DWELL_S, turn.length_s), 2 * timeline.switch_s, timeline.longest_switch_s)
        needed_s = np.full(len(options.cost), least_s)
        needed_s[self._place.get(present, -1)] = tuning.LEAST_HOLD_S
        fit: Mask = options.allowed & (options.affordable_s >= needed_s)
        if self._is_coupled and self._budget:  # the others wait for the slowest, so time saved up here was lost there
            fit &= options.longest <= 1 + self._budget.limit
        fit[-1] = True
        return fit

    # Choices.

    def _least_cost(self, options: Options, fit: Mask) -> int:
        best = int(np.where(fit, options.cost, np.inf).argmin())
        return best if options.cost[best] < 1 - tuning.WORTH_LEAVING_STOCK else self._place[STOCK]

    def _as_fast_as_any(self, options: Options, fit: Mask, course: Course) -> Plan:
        time = 1 + options.slowdown
        fit = fit & (time <= time[fit].min() / (1 - TOP_SPEED_MARGIN))
        best, held = int(np.where(fit, options.energy, np.inf).argmin()), self._place[course.choice]
        is_close = fit[held] and options.energy[held] - options.energy[best] < tuning.HELD_BACK
        return self._hold(options, held if is_close else best, Reason.AS_FAST)

    def _settle(self, turn: Turn, options: Options, fit: Mask, course: Course, best: int, present: Clocks) -> Plan:
        """The best setting, unless the last choice or the setting in force is nearly as good."""
        cost, held, in_force = options.cost, self._place[course.choice], self._place.get(present, -1)
        haste = tuning.HASTY_S / max(turn.lead.record.busy_s - course.chosen_at_s, tuning.REPLAN_S)
        if fit[held] and cost[held] <= 1 and cost[held] - cost[best] < tuning.WORTH_A_MOVE * max(haste, 1):
            best = held
        switches_cost = 2 * STALL_S * (1 + options.price) / turn.length_s
        if fit[in_force] and cost[in_force] - cost[best] < switches_cost:
            best = in_force
        if self._budget and options.energy[options.allowed].min() < options.energy[best] - tuning.HELD_BACK:
            reason = Reason.LIMITED
        elif self._choices[best] == STOCK:
            reason = Reason.NO_GAIN
        else:
            reason = Reason.LEAST_COST if turn.lead.record.comparisons else Reason.PREDICTED
        return self._hold(options, best, reason)

    def _hold(self, options: Options, place: int, reason: Reason, at_most_s: float = math.inf) -> Plan:
        runs_out_s = float(options.affordable_s[place]) - tuning.EXIT_S
        return Plan(self._choices[place], reason, at_most_s=min(at_most_s, max(runs_out_s, tuning.EXIT_S)))

    # Experiments.

    def _experiment(self, turn: Turn, options: Options, course: Course, best: int) -> Plan | None:
        return (
            self._unfinished(turn, options, course, best)
            or self._check(turn, options, course, best)
            or self._reach(turn, options, course, best)
            or self._probe(turn, options, course)
            or self._trial(turn, options, course, best)
        )

    def _unfinished(self, turn: Turn, options: Options, course: Course, best: int) -> Plan | None:
        """A setting is kept until it is measured, unless it has turned out hopeless or too dear."""
        plan, place = course.plan, self._place[course.plan.setting]
        if plan.setting == STOCK or turn.feedback is Feedback.AT_THE_END or turn.has_measured(plan.setting):
            return None
        cost, best_cost = options.cost[[place, best]] + options.price
        has_a_chance = math.log(cost / best_cost) < tuning.OPEN_DEVIATIONS * min(
            options.cost_sd[place] / cost, tuning.WIDEST_DOUBT
        )
        is_affordable = options.affordable_s[place] >= tuning.LEAST_HOLD_S
        if options.allowed[place] and has_a_chance and is_affordable:
            return self._hold(options, place, plan.reason)
        return None

    def _check(self, turn: Turn, options: Options, course: Course, best: int) -> Plan | None:
        """Stock again, for a share of the time that follows the doubt about the comparison, and what stock forgoes."""
        record = turn.lead.record
        if self._choices[best] == course.choice == STOCK:
            return None
        comparisons = record.comparisons
        comparison = comparisons.get(course.choice) or comparisons.get(self._choices[best])
        time = comparison and comparison.time(self._settings.limit_on == "gpu")
        error = max(time.error, comparison.energy.error / 2 if comparison.energy else 0) if comparison and time else 1
        least, most = tuning.MOST_CHECK_SHARES
        most = min(max(tuning.CHECK_COST / max(1 - options.cost[best], 1e-6), least), most)
        least = tuning.LEAST_LIMITED_CHECK_SHARE if self._budget else tuning.LEAST_CHECK_SHARE
        share = max(min(tuning.CHECK_SHARE * (error / tuning.GOOD_ERROR) ** 2, most), least)
        if comparison and comparison.energy:  # a saving that may be none at all
            doubt = tuning.SURE_DEVIATIONS * comparison.energy.error / max(1 - options.energy[best], 1e-6)
            share = max(share, most * min(doubt**2, 1))
        if turn.feedback is Feedback.BY_MEMORY:
            check_s = tuning.CHECK_S + MEMORY_LAG_S
        else:
            check_s = max(tuning.CHECK_S, turn.lead.trial_s, turn.launch_s, self._meter.timeline.switch_s)
        away_s = min(record.since_stock_s, record.away_s - course.checked_at_s)
        due_s = check_s * (1 - share) / share * turn.members[turn.lead]
        # A cold start, or a change that came just as a new setting did, is mistaken for that setting's effect.
        covered_s = max(options.in_hand_s, 0) + tuning.HIDDEN_S
        is_exposed = self._budget and away_s > 4 * check_s and record.unseen_loss_s(tuning.HIDDEN_CHANGE) > covered_s
        if away_s < due_s and not is_exposed:
            return None
        course.checked_at_s = record.away_s
        return Plan(STOCK, Reason.CHECKING, at_least_s=check_s)

    def _reach(self, turn: Turn, options: Options, course: Course, best: int) -> Plan | None:
        """The best setting of all may be unaffordable only for want of a measurement, which a brief stay provides."""
        wanted, record = self._place[course.wanted], turn.lead.record
        is_worth_it = options.cost[best] - options.cost[wanted] > tuning.HELD_BACK
        if not is_worth_it or course.wanted in record.spent:
            return None
        if options.affordable_s[wanted] < self._shortest_trial_s(turn):
            return None
        at_most_s = self._trial_s(turn) if turn.feedback is Feedback.AT_THE_END else math.inf
        return self._hold(options, wanted, Reason.TRYING, at_most_s)

    def _shortest_trial_s(self, turn: Turn) -> float:
        part_s = tuning.LEAST_PART * turn.launch_s if turn.feedback is Feedback.AT_THE_END else 0
        return max(tuning.SHORTEST_TRIAL_S, self._meter.timeline.longest_switch_s + tuning.EXIT_S, part_s)

    def _probe(self, turn: Turn, options: Options, course: Course) -> Plan | None:
        """A GPU that often waits may be waiting for a host that would not notice a slower one. No model can tell."""
        record = turn.lead.record
        if course.has_probed or record.is_remembered or self._is_coupled or record.busy_s < tuning.PROBE_AFTER_S:
            return None
        busy = record.busy_s / (record.busy_s + record.gaps_s)
        if busy > tuning.PROBE_BELOW or any(0 < one.core_mhz < record.stock.core_mhz for one in record.measured):
            return None
        table, stock = self._meter.space.table, record.stock
        place = self._place[table.nearest(round(max(busy, tuning.LOWEST_PROBE) * stock.core_mhz), stock.mem_mhz)]
        if not options.allowed[place] or options.affordable_s[place] < self._trial_s(turn):
            return None
        course.has_probed = True
        return self._hold(options, place, Reason.TRYING, self._trial_s(turn))

    def _trial_s(self, turn: Turn) -> float:
        switch_s = self._meter.timeline.switch_s
        if turn.feedback is Feedback.AT_THE_END:
            part_s = max(tuning.PART_TRIAL_S, tuning.PART_TRIAL_SHARE * turn.launch_s)
            is_whole = turn.launch_s < 1.5 * part_s + switch_s
            return 1.5 * turn.launch_s if is_whole else part_s + switch_s
        lag_s = MEMORY_LAG_S if turn.feedback is Feedback.BY_MEMORY else 0
        return turn.lead.trial_s + tuning.TRIAL_LAG_S + switch_s + lag_s

    def _trial(self, turn: Turn, options: Options, course: Course, best: int) -> Plan | None:
        """The setting whose likely gain, over the rest of the work, most exceeds what trying it is expected to cost."""
        record, trial_s = turn.lead.record, self._trial_s(turn)
        known = [best, *(self._place[one] for one in record.spent if one in self._place and turn.has_measured(one))]
        known += [self._place[setting] for setting in record.remembered]
        so_far_s = record.busy_s / turn.members[turn.lead]
        allowed_trials = tuning.FIRST_TRIALS + tuning.TRIALS_PER_DOUBLING * math.log2(1 + so_far_s / trial_s)
        if best not in known[1:] or course.trials + len(record.remembered) >= allowed_trials:
            return None
        may_try = options.allowed & (options.affordable_s >= self._shortest_trial_s(turn))
        may_try &= self._cores_mhz >= tuning.LOWEST_TRIAL * record.stock.core_mhz
        if self._is_coupled and self._budget:
            may_try &= options.slowdown - tuning.OPEN_DEVIATIONS * options.slowdown_sd <= self._budget.limit
        may_try[known] = False
        cost = options.cost + options.price  # with all of the time priced, and not only the slowdown
        least = cost[best] if self._is_coupled else cost[known].min()
        # The error at stock is common to both settings.
        apart = np.sqrt(np.maximum(options.cost_sd**2 - options.cost_sd[best] ** 2, 0)) / cost
        gain = least * _mean_gain(np.log(least / cost), np.minimum(tuning.LONG_TAILS * apart, tuning.WIDEST_DOUBT))
        future_s = tuning.FUTURE_S + so_far_s
        loss_s = np.maximum(cost - cost[best], 0) * trial_s / (1 + options.slowdown)
        worth_s = np.where(may_try, gain * future_s - loss_s, 0)
        trial = int(worth_s.argmax())
        if worth_s[trial] <= tuning.WORTH_A_TRIAL * future_s:
            return None
        course.trials += 1
        at_most_s = trial_s if turn.feedback is Feedback.AT_THE_END else math.inf
        return self._hold(options, trial, Reason.TRYING, at_most_s)


def _mean_gain(gap: Floats, sd: Floats) -> Floats:
    """The mean of max(0, x), where x has a logistic distribution about ``gap``."""
    scale = LOGISTIC_SCALE * sd + 1e-9
    mean: Floats = scale * np.logaddexp(0, gap / scale)
    return mean
