"""What each setting would cost one turn, and for how long the budget could afford it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.decision import Reason
from clfreq.governor.control.outlook import Outlooks
from clfreq.governor.control.turns import Turn
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.meter import Meter
from clfreq.model.curve import Floats, Mask


@dataclass(frozen=True)
class Plan:
    setting: Clocks
    reason: Reason
    stands_s: float = tuning.REPLAN_S  # after which it may be made again
    at_most_s: float = math.inf  # after which it must be made again, even in the middle of a launch


@dataclass(frozen=True)
class Candidates:
    """Arrays have a *place* for each listed pair of clocks, and a last one for stock. Costs are shares of stock's."""

    space: ClockSpace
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

    @property
    def stock(self) -> int:
        return len(self.cost) - 1

    def place(self, setting: Clocks) -> int:
        return self.space.index.get(setting, self.stock)

    def setting(self, place: int) -> Clocks:
        return STOCK if place == self.stock else self.space.table.pairs[place]

    def within(self, limit: float) -> Mask:
        """Judged halfway between what is expected and the worst that the measurements leave possible."""
        return (self.slowdown + self.longest - 1) / 2 <= limit

    def cheapest(self, among: Mask) -> int:
        """A setting's doubt counts against it."""
        best = int(np.where(among, self.cost + tuning.CAUTION * self.cost_sd, np.inf).argmin())
        return best if self.cost[best] < 1 - tuning.WORTH_LEAVING_STOCK else self.stock

    def hold(self, place: int, reason: Reason, at_most_s: float = math.inf) -> Plan:
        """A plan that ends before the budget runs out."""
        runs_out_s = max(float(self.affordable_s[place]) - tuning.EXIT_S, tuning.EXIT_S)
        return Plan(self.setting(place), reason, at_most_s=min(at_most_s, runs_out_s))


class Appraiser:
    def __init__(self, meter: Meter, settings: Settings, budget: Budget | None, is_coupled: bool) -> None:
        self._meter, self._budget, self._is_coupled = meter, budget, is_coupled
        self._on_gpu_alone = settings.limit_on == "gpu"
        self._outlooks = Outlooks(settings)

    def candidates(self, turn: Turn, wanted: Clocks, in_hand_s: float) -> Candidates:
        """``wanted`` is the setting that the budget is to keep enough in hand for."""
        meter, budget, lead = self._meter, self._budget, turn.lead.record
        shares = turn.shares_with_spill()
        rows = np.sum([share * self._outlooks.of(one.record).rows for one, share in shares.items()], axis=0)
        joules, joules_sd, slowdown, slowdown_sd = rows
        stock_j, allowed = joules[-1], self._outlooks.allowed(lead)
        price = reward = tuning.LEAST_PRICE
        if self._is_coupled:  # a rank that hurries only waits longer
            price, reward = tuning.LIMITED_COUPLED_PRICE if budget else tuning.COUPLED_PRICE, 0.0
        longest, affordable_s = np.ones(len(joules)), np.full(len(joules), np.inf)
        if budget:
            longest[:-1] = sum(share * one.record.longest_times(self._on_gpu_alone) for one, share in shares.items())
            steepest = np.append(meter.space.longest_times(lead.stock), 1)
            prospects = budget.prospects(longest / (1 + budget.free_share(lead)), steepest)
            # The present setting holds until the next one has taken effect.
            leaving_s = prospects.drain[meter.space.index.get(meter.timeline.asked, -1)] * meter.timeline.switch_s
            affordable_s[:-1] = prospects.affordable_s(in_hand_s - leaving_s)[:-1]
            if not self._is_coupled:  # each of a rank's workloads keeps the limit by itself
                needed_s = float(prospects.least_in_hand_s[meter.space.index.get(wanted, -1)])
                self._outlooks.note_turn(turn.members, rows, allowed)
                prices = self._outlooks.prices(meter.history, turn.lead, budget, in_hand_s, needed_s)
                price, reward = max(price, prices.lost_w / stock_j), max(reward, prices.gained_w / stock_j)
        return Candidates(
            meter.space,
            energy=joules / stock_j,
            slowdown=slowdown,
            slowdown_sd=slowdown_sd,
            price=price,
            cost=joules / stock_j + np.where(slowdown > 0, price, reward) * slowdown,
            cost_sd=joules_sd / stock_j + price * slowdown_sd,
            allowed=allowed,
            affordable_s=affordable_s,
            longest=longest,
            in_hand_s=in_hand_s,
        )
