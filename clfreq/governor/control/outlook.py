"""What each setting is expected to cost a workload, and the price of time at which all of them keep the limit.

Under a limit, time has one price in watts for every workload. A kernel that saves much for little time then gets the
allowance that one which saves little would have wasted.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from clfreq.core.settings import Settings
from clfreq.governor.control import tuning
from clfreq.governor.control.budget import Budget
from clfreq.governor.control.choice import with_host
from clfreq.governor.measure.estimate import Estimate
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.savings import stock_power_w
from clfreq.governor.measure.turn_history import TurnHistory
from clfreq.governor.measure.workload import Workload
from clfreq.model.curve import Floats, Mask
from clfreq.model.pareto import TIME_EXPONENT

PRICES_W = np.append(0, np.geomspace(1, 1e4, 127))


class Prices(NamedTuple):
    lost_w: float  # of a second more than at stock
    gained_w: float  # of a second less. However short time is now, that is worth no more than it will usually buy


@dataclass(frozen=True, eq=False)
class Outlook:
    """For one second of work at stock. Arrays have a value for each pair of clocks, and a last one for stock."""

    estimate: Estimate
    rows: Floats  # the policy's cost in joules and its deviation, then the seconds lost and their deviation


class Outlooks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._known: WeakKeyDictionary[Record, Outlook] = WeakKeyDictionary()
        self._slowdowns: WeakKeyDictionary[Record, Floats] = WeakKeyDictionary()  # at each price, in its latest turn
        self._needed_s: WeakKeyDictionary[Record, float] = WeakKeyDictionary()

    def of(self, record: Record) -> Outlook:
        outlook = self._known.get(record)
        if not outlook or outlook.estimate is not record.estimate:
            outlook = self._known[record] = Outlook(record.estimate, self._rows(record))
        return outlook

    @staticmethod
    def allowed(record: Record) -> Mask:
        allowed = np.append(record.reachable(), True)
        allowed[record.estimate.space.index[record.estimate.stock]] = False  # choosing stock sets nothing
        return allowed

    def _rows(self, record: Record) -> Floats:
        settings = self._settings
        curve = with_host(record.estimate.curve(settings.limit_on == "gpu"), record, settings.host_w)
        stock_w, time = stock_power_w(record) + settings.host_w, 1 / curve.speedup
        gaps = record.gaps_s / record.busy_s if record.busy_s else 0
        cost = stock_w * curve.energy * ((time + gaps) / (1 + gaps)) ** TIME_EXPONENT.get(settings.policy.name, 0)
        rows = cost, cost * curve.energy_sd, time - 1, time * curve.speedup_sd
        return np.column_stack((rows, (stock_w, 0, 0, 0)))

    def note_turn(self, members: Iterable[Workload], rows: Floats, allowed: Mask) -> None:
        """A turn's setting also slows its crowd and what follows, so it is the turn's ``rows`` that spend the limit."""
        cost, _, slowdown, _ = rows[:, allowed]
        at_each_price = slowdown[(cost + PRICES_W[:, None] * slowdown).argmin(axis=1)]
        self._slowdowns.update({member.record: at_each_price for member in members})

    def prices(
        self, history: TurnHistory, served: Workload, budget: Budget, in_hand_s: float, needed_s: float
    ) -> Prices:
        """At which the recent workloads spend what they earn, and by and by what is in hand beyond a cushion.

        ``needed_s`` is the least in hand with which the served one may have the setting that it wants.
        """
        self._needed_s[served.record] = needed_s
        lost_s = np.zeros(len(PRICES_W))
        recent = {**history.recent, served: history.recent.get(served) or tuning.DWELL_S}
        for workload, seconds in recent.items():
            lost_s += seconds * self._slowdowns.get(workload.record, 0)
        over_s = tuning.SPEND_OVER_SHARE * budget.since_pause_s
        over_s = min(max(over_s, tuning.SPEND_OVER_S), tuning.LONGEST_SPEND_OVER_S)
        main = (one for one, seconds in recent.items() if seconds > tuning.MAIN_WORKLOAD * sum(recent.values()))
        cushion_s = max([needed_s, *(self._needed_s.get(one.record, needed_s) for one in main)]) + tuning.CUSHION_S
        cushion_s = max(cushion_s, tuning.CUSHION * budget.reaction_s if len(recent) > 1 else 0)
        extra = (in_hand_s - cushion_s) / over_s
        earning_s = sum(recent.values()) + (history.recent_gaps_s if budget.gaps_earn else 0)
        allowed_s = (budget.limit + extra) * earning_s
        place, usual = (min(int((lost_s > s).sum()), len(PRICES_W) - 1) for s in (allowed_s, budget.limit * earning_s))
        # At that price two settings tie, one too slow and one too fast. They take turns: the price leans towards the
        # one that is nearer to what is allowed, until the time in hand outweighs that.
        slower_s, faster_s = lost_s[max(place - 1, 0)], lost_s[place]
        nearness = (allowed_s - faster_s) / (slower_s - faster_s) - 0.5 if slower_s > faster_s else 0
        lean = nearness + tuning.TIE_BREAK * extra / (budget.limit + 1e-9)
        price_w = PRICES_W.item(place) * math.exp(-min(max(lean, -tuning.MOST_TIE_BREAK), tuning.MOST_TIE_BREAK))
        return Prices(price_w, min(price_w, PRICES_W.item(usual)))
