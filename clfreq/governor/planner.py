"""Chooses the setting for one turn: stock until that is measured, then the best, or one that may turn out better.

Under a cap, time has a price in watts, the same for every subject, at which their slowdowns together spend the cap.
A kernel that saves much for little time then gets what one that saves little would have wasted.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.card import STOCK, Card
from clfreq.governor.ledger import AIM, Ledger, cap_of
from clfreq.governor.rhythm import Rhythm
from clfreq.governor.subject import Subject
from clfreq.governor.timeline import SWITCH_PRICE_S
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve, Floats, Mask, least_speedup

MEASURING, TRYING = "measuring at stock", "trying these clocks"
PRICES_W = np.append(0, np.geomspace(1, 1e4, 127))
LEAST_PRICE, RANK_PRICE = 0.01, 0.1  # of the power at stock; a rank's time also costs the others' wait
USUAL_W = 200.0
SPEND_OVER_S = 4.0  # at least; time in hand is spent, and a debt repaid, over this long
WORTH_A_MOVE, WORTH_LEAVING_STOCK, WORTH_A_TRIAL = 0.003, 0.006, 0.003  # shares of the cost
SURPRISE = 1.5  # the model's errors have longer tails than its deviations say
WIDEST_DOUBT = 0.4
LOWEST_TRIAL = 0.3  # of the stock core clock
FUTURE_S = 5.0  # work is expected to go on for as long again as it has, and this much more
DWELL_S = 0.5  # a move under a cap must be affordable for this long
RANKS = 4  # taken to share the time in hand, since the trials of each delay them all
STOCK_AGAIN_S = 3.0  # about the most that is spent at stock to make sure of a small saving


@dataclass
class Turn:
    members: dict[Subject, float]  # shares of the time
    length_s: float  # until the clocks are chosen for someone else
    commit_s: float  # until the choice can be checked
    spill: dict[Subject, float] = field(default_factory=dict)  # others that run at this setting for a while
    trial_s: float | None = 0.0  # the least that a trial would last; None if there may be none
    waits: bool = False  # the next subject needs to start at stock
    is_rank: bool = False  # other GPUs wait for this one, so time saved up here may have been lost there

    @property
    def lead(self) -> Subject:
        return max(self.members, key=self.members.__getitem__)

    def has_measured(self, setting: Clocks) -> bool:
        return sum(share for member, share in self.members.items() if member.has_measured(setting)) > 0.8


class Outlook:
    """A subject's curve for one policy. Each row has a value for each pair, and a last one for stock."""

    def __init__(self, curve: Curve, policy: str) -> None:
        self.curve, self.policy = curve, policy
        time, watts = 1 / curve.speedup, curve.stock_power_w or USUAL_W
        cost = watts * curve.energy * time ** pareto.TIME_EXPONENT.get(policy, 0)
        physical = np.maximum(least_speedup(curve.table) ** -pareto.STEEPEST, time)
        worst = np.minimum(np.exp(INTERVAL_90 * curve.speedup_sd) * time, physical)
        rows = cost, cost * curve.energy_sd, time - 1, time * curve.speedup_sd, worst - 1
        self.rows: Floats = np.column_stack((rows, (watts, 0, 0, 0, 0)))
        self.allowed: Mask = np.ones(len(time) + 1, dtype=bool)

    @cached_property
    def slowdowns(self) -> Floats:
        """That of the best setting at each of the prices."""
        cost, _, slowdown, _, _ = self.rows[:, self.allowed]
        found: Floats = slowdown[(cost + PRICES_W[:, None] * slowdown).argmin(axis=1)]
        return found


def _improvement(gap: Floats, sd: Floats) -> Floats:
    """The mean of max(0, x), where x has a logistic distribution about ``gap``."""
    scale = 0.55 * sd + 1e-9
    mean: Floats = scale * np.logaddexp(0, gap / scale)
    return mean


class Planner:
    def __init__(self, card: Card, ledger: Ledger, rhythm: Rhythm) -> None:
        self._ledger, self._rhythm = ledger, rhythm
        self._settings = (*card.table.pairs, STOCK)
        self._place = {setting: i for i, setting in enumerate(self._settings)}
        self._cores = np.array([*(pair.core_mhz for pair in card.table.pairs), math.inf])
        self._outlooks: WeakKeyDictionary[Subject, Outlook] = WeakKeyDictionary()

    def _outlook(self, subject: Subject, settings: Settings) -> Outlook:
        curve, outlook = subject.curve(settings.host_w), self._outlooks.get(subject)
        if not outlook or outlook.curve is not curve or outlook.policy != settings.policy.name:
            outlook = self._outlooks[subject] = Outlook(curve, settings.policy.name)
        outlook.allowed[:-1] = subject.reachable()
        return outlook

    def _price_w(self, cap: float) -> float:
        ledger, recent = self._ledger, self._rhythm.recent
        slowdowns = np.zeros(len(PRICES_W))
        for subject, seconds in recent.items():
            if subject in self._outlooks:
                slowdowns += seconds * self._outlooks[subject].slowdowns
        over_s = max(SPEND_OVER_S, ledger.stock_s / 4)
        allowed_s = (AIM * cap + ledger.in_hand_s / over_s) * (sum(recent.values()) + self._rhythm.idle_s)
        price_w = PRICES_W[min(int((slowdowns > allowed_s).sum()), len(PRICES_W) - 1)]
        # At that price two settings tie, one too slow and one too fast. The time in hand decides, so they take turns.
        return float(price_w * math.exp(-min(max(4 * ledger.in_hand_s / (cap * over_s + 1e-9), -0.3), 0.3)))

    def plan(self, turn: Turn, settings: Settings, wish: Clocks, switch_s: float) -> Clocks:
        """The next wish, given the present one. Sets each member's ``target`` and ``reason``."""
        is_ready = turn.has_measured(STOCK) and not turn.waits
        target, reason = self._choose(turn, settings, wish, switch_s) if is_ready else (STOCK, MEASURING)
        for member in turn.members:
            member.target, member.reason = target, reason
        return target

    def _choose(self, turn: Turn, settings: Settings, wish: Clocks, switch_s: float) -> tuple[Clocks, str]:
        lead, cap, stock = turn.lead, cap_of(settings.policy), len(self._settings) - 1
        shares = {**turn.spill, **turn.members}
        rows = np.sum([share * self._outlook(one, settings).rows for one, share in shares.items()], axis=0)
        energy, energy_sd, slowdown, slowdown_sd, worst = rows / sum(shares.values())
        allowed = self._outlooks[lead].allowed.copy()
        allowed[lead.index(STOCK)] = False  # choosing stock sets nothing
        price = max(
            0 if cap is None else self._price_w(cap) / energy[stock], RANK_PRICE if turn.is_rank else LEAST_PRICE
        )
        cost, sd = energy / energy[stock] + price * slowdown, energy_sd / energy[stock] + price * slowdown_sd
        held, present = self._place.get(lead.target, stock), self._place.get(wish, stock)
        trial_s = max(turn.trial_s or 0, lead.trial_s + 0.1 + switch_s)
        fit, may_try = allowed.copy(), allowed & (self._cores >= LOWEST_TRIAL * lead.stock.core_mhz)
        if cap is not None:
            likely = np.minimum(slowdown + pareto.CAUTION * slowdown_sd, worst)
            fit &= likely <= self._ledger.room(cap, max(turn.commit_s + switch_s, min(DWELL_S, turn.length_s)))
            fit[held] = allowed[held] and likely[held] <= self._ledger.room(cap, turn.commit_s + switch_s)
            fit &= worst <= self._ledger.room(cap, trial_s) + 2 * cap
            # A trial ends by the clock, so it cannot lose more time than it lasts.
            may_try &= worst / (1 + worst) <= self._ledger.room(cap, trial_s * (RANKS if turn.is_rank else 1))
            if turn.is_rank:
                fit &= slowdown <= cap
                may_try &= slowdown - 2 * slowdown_sd <= cap
            fit[stock] = True
        if settings.policy.name == "fastest" and slowdown[fit].min() < -2 * pareto.TOP_SPEED_MARGIN:  # else, a cap
            fit &= 1 + slowdown <= (1 + slowdown[fit].min()) / (1 - pareto.TOP_SPEED_MARGIN)
            best = int(np.where(fit, energy, np.inf).argmin())
            is_close = fit[held] and energy[held] - energy[best] < 3 * WORTH_A_MOVE * energy[stock]
            return self._settings[held if is_close else best], "as fast as any"

        best = int(np.where(fit, cost, np.inf).argmin())
        if cost[best] > 1 - WORTH_LEAVING_STOCK:
            best = stock
        if turn.trial_s is not None:
            is_open = not turn.has_measured(lead.target) and cost[held] - 2 * sd[held] < cost[best]
            if is_open and (may_try[held] if lead.reason == TRYING else fit[held]):
                return lead.target, lead.reason
            if best != stock and self._is_in_doubt(turn, self._settings[best], 1 - cost[best], sd[best]):
                return STOCK, MEASURING
            if (
                trial := self._trial(turn, cost + price, sd, best, may_try, trial_s / (1 + slowdown), trial_s)
            ) is not None:
                lead.trials += 1
                return self._settings[trial], TRYING
        if fit[held] and cost[held] - cost[best] < WORTH_A_MOVE and turn.has_measured(lead.target):
            best = held
        if fit[present] and cost[present] - cost[best] < 2 * SWITCH_PRICE_S * (1 + price) / turn.length_s:
            best = present
        if energy[allowed].min() < energy[best] - 0.01 * energy[stock] and cap is not None:
            return self._settings[best], "held by the slowdown limit"
        return self._settings[best], "nothing to gain" if best == stock else f"least cost under {settings.policy.name}"

    def _is_in_doubt(self, turn: Turn, setting: Clocks, gain: float, sd: float) -> bool:
        """Whether a saving is so small that it may be an error of the brief measurement at stock."""
        stock_s, there_s = (turn.lead.cell(one).actual_s for one in (STOCK, setting))
        enough_s = min(there_s / (1 if turn.lead.target == STOCK else 3), STOCK_AGAIN_S + there_s / 10)
        return gain < 1.5 * sd and stock_s < enough_s

    def _trial(
        self, turn: Turn, cost: Floats, sd: Floats, best: int, may_try: Mask, work_s: Floats, trial_s: float
    ) -> int | None:
        """The setting whose likely gain, over the rest of the work, most exceeds what trying it is expected to cost."""
        lead = turn.lead
        so_far_s = sum(cell.actual_s for cell in lead.cells.values()) / turn.members[lead]
        if not turn.has_measured(self._settings[best]) or lead.trials >= 2 + 1.5 * math.log2(1 + so_far_s / trial_s):
            return None
        future_s = FUTURE_S + so_far_s
        known = {self._settings[best], *(one for one in lead.cells if one in self._place and turn.has_measured(one))}
        apart = np.sqrt(np.maximum(sd**2 - sd[best] ** 2, 0)) / cost  # the error at stock is common to both
        least = min(cost[self._place[one]] for one in known) if not turn.is_rank else cost[best]
        gain = least * _improvement(np.log(least / cost), np.minimum(SURPRISE * apart, WIDEST_DOUBT))
        worth_s = np.where(may_try, gain * future_s - np.maximum(cost - cost[best], 0) * work_s, 0)
        worth_s[[self._place[one] for one in known]] = 0
        trial = int(worth_s.argmax())
        return trial if worth_s[trial] > WORTH_A_TRIAL * future_s else None
