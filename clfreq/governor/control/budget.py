"""The slowdown limit, kept as an account of time: work earns its share, and lower clocks cost what they may have lost.

It trusts no model. A setting is charged the most that this run's measurements leave possible, which for one that was
never measured is all that its clocks have fallen. What a measurement then rules out is given back.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.policy import Policy
from clfreq.governor.control import tuning
from clfreq.governor.control.choice import nap_s
from clfreq.governor.measure.account import Account
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.events import Configured
from clfreq.governor.measure.ledger import Absorbed, Delayed, Paused, Waited, Worked
from clfreq.governor.measure.meter import Meter
from clfreq.governor.measure.queues import LATENCY_S
from clfreq.governor.measure.record import Record
from clfreq.governor.measure.slack import Slack
from clfreq.model.curve import Floats
from clfreq.model.pareto import TOP_SPEED_MARGIN


def limit_of(policy: Policy) -> float | None:
    if policy.name == "fastest" and policy.cap != 0:
        return min(policy.cap or 1, TOP_SPEED_MARGIN)
    return policy.cap


class Balance:
    """Of some stretch of the run."""

    def __init__(self, away: Account) -> None:
        self.away = away
        self.sure_s = 0.0  # what needs no measurement: work at stock, gaps and delays

    @property
    def total_s(self) -> float:
        earned_s, margin_squared = (np.zeros(2) + self.away.total()).tolist()
        return float(self.sure_s + earned_s - math.sqrt(margin_squared))


class Prospects(NamedTuple):
    """Of each setting."""

    drain: Floats  # the seconds in hand that a second there may cost
    least_in_hand_s: Floats  # without which it may not be in force

    def affordable_s(self, in_hand_s: float) -> Floats:
        """For how long each may be held."""
        spare_s = in_hand_s - self.least_in_hand_s
        lasts_s = np.where(self.drain > 0, spare_s / np.maximum(self.drain, 1e-9), np.inf)
        return np.where(spare_s >= 0, lasts_s, 0.0)


class Budget:
    def __init__(self, meter: Meter, limit: float, on_gpu_alone: bool, is_coupled: bool) -> None:
        """A GPU that is coupled to others may be waiting for one that clfreq has slowed, so its gaps earn nothing."""
        self.limit = tuning.AIM * limit
        self.gaps_earn = not on_gpu_alone and not is_coupled
        self.since_pause_s = 0.0
        self.on_gpu_alone, self._meter, self._is_coupled = on_gpu_alone, meter, is_coupled
        self._overdraft_s = tuning.OVERDRAFT_S * (tuning.COUPLED_SHARE if is_coupled else 1) if limit else 0.0
        # A pause voids what was saved up, but not a debt. A later measurement may reveal one, so the lesser counts.
        self._whole_run, self._since_pause = Balance(Account(self._value)), Balance(Account(self._value))

    def limit_for(self, record: Record) -> float:
        """On the time of its own launches, to which a rank may add its slack."""
        slack = self._slack(record)
        return max(self.limit, slack.usable) if slack else self.limit

    def free_share(self, record: Record) -> float:
        """By which its launches may take longer at no cost to the job."""
        slack = self._slack(record)
        return slack.proven if slack else 0.0

    def _slack(self, record: Record) -> Slack | None:
        peers = self._meter.peers
        return peers.slack(record) if peers and not self.on_gpu_alone else None

    def _earned_s(self, busy_s: float, time: float) -> float:
        """By work that takes ``time`` times as long as at stock. It is negative beyond the limit."""
        if self._is_coupled:  # a rank that hurries only waits longer
            time = max(time, 1)
        return busy_s * ((1 + self.limit) / time - 1)

    def _longest(self, record: Record, setting: Clocks) -> float:
        return record.longest_times(self.on_gpu_alone).item(self._meter.space.place(setting, record.stock))

    def _yet_to_earn_s(self, record: Record, setting: Clocks, busy_s: float) -> float:
        """At least, by work that has not been booked."""
        return self._earned_s(busy_s, self._longest(record, setting) / (1 + self.free_share(record)))

    def _value(self, record: Record, seconds: Mapping[Clocks, float]) -> Floats:
        """The seconds earned, and the square of the margin for their errors, by the tighter of two reckonings.

        A launch that ran at several settings tells their sum well, however little it tells of each.
        """
        apart = self._value_apart(record, seconds)
        if self._is_coupled or len(seconds) < 2:
            return apart
        timed = {at: s for at, s in seconds.items() if s and at in record.speeds.launches.rates.seconds}
        if len(timed) < 2 or not (time := record.time_together(timed)):
            return apart
        rest_s, rest_margin_squared = self._value_apart(record, {at: s for at, s in seconds.items() if at not in timed})
        longest = time.value * (1 + tuning.TOGETHER_DEVIATIONS * time.error)
        earned_s, least_s = (self._earned_s(sum(timed.values()), one) for one in (time.value, longest))
        together = np.array([earned_s + rest_s, (earned_s - least_s + math.sqrt(rest_margin_squared)) ** 2])
        return max(apart, together, key=lambda value: value[0] - math.sqrt(value[1]))

    def _value_apart(self, record: Record, seconds: Mapping[Clocks, float]) -> Floats:
        """Errors of separate workloads partly cancel. Those of one workload's settings have stock's in common."""
        space, total_s, margins_s = self._meter.space, 0.0, []
        for setting, busy_s in seconds.items():
            earned_s = least_s = self._earned_s(busy_s, self._longest(record, setting))
            found = record.measured.get(setting)
            if found and (time := found.time(self.on_gpu_alone)) and time.error < tuning.POOLED_ERROR:
                shortest = space.shortest_times(record.stock).item(space.place(setting, record.stock))
                earned_s = max(self._earned_s(busy_s, max(time.value, shortest)), least_s)
            total_s += earned_s
            margins_s.append(earned_s - least_s)
        return np.array([total_s, (sum(margins_s) ** 2 + math.hypot(*margins_s) ** 2) / 2])

    def book(self, news: Iterable[object]) -> None:
        for booking in news:
            match booking:
                case Worked(record, setting, busy_s):
                    self.since_pause_s += busy_s
                    if setting == STOCK:
                        self._add(self.limit * busy_s)
                    else:
                        self._whole_run.away.add(record, setting, busy_s)
                        self._since_pause.away.add(record, setting, busy_s)
                case Waited(gap_s) if self.gaps_earn:
                    self.since_pause_s += gap_s
                    self._add(self.limit * gap_s)
                case Delayed(lost_s):
                    self._add(-lost_s * (1 + self.limit))
                case Absorbed(seconds) if not self.on_gpu_alone:
                    self._add(seconds * (1 + self.limit))
                case Paused() | Configured():
                    self.since_pause_s = 0.0
                    if self._since_pause.total_s > 0:
                        self._since_pause = Balance(Account(self._value))

    def _add(self, seconds: float) -> None:
        self._whole_run.sure_s += seconds
        self._since_pause.sure_s += seconds

    def in_hand_s(self, now_s: float) -> float:
        """Counting the work that the meter has yet to book as that of whoever is running."""
        meter, unbooked_s = self._meter, 0.0
        until_s = now_s - max(meter.idle_s - LATENCY_S, 0)
        if meter.workload and until_s > meter.unbooked_from_s:
            for setting, from_s, to_s in meter.timeline.split(meter.unbooked_from_s, until_s):
                if setting != STOCK:
                    unbooked_s += self._yet_to_earn_s(meter.workload.record, setting, to_s - from_s)
        return min(self._whole_run.total_s, self._since_pause.total_s) + min(unbooked_s, 0)

    def is_running_out(self, record: Record, now_s: float) -> bool:
        """Whether work that the clocks were not chosen for has left no more in hand than leaving them will cost."""
        timeline = self._meter.timeline
        if timeline.asked == STOCK:
            return False
        drain = -self._yet_to_earn_s(record, timeline.asked, 1.0)
        return drain > 0 and self.in_hand_s(now_s) + self._overdraft_s < drain * (timeline.switch_s + tuning.TICK_S)

    @property
    def reaction_s(self) -> float:
        """From the start of other work until the clocks have followed it."""
        return tuning.REACTION_SWITCHES * self._meter.timeline.switch_s + LATENCY_S + nap_s(self._meter)

    def prospects(self, longest: Floats, steepest: Floats) -> Prospects:
        """``longest`` is the most that the present work's time can be against stock, and ``steepest`` that of any work.

        Enough stays in hand for such work to begin without warning.
        """
        drain, steepest_drain = (np.maximum(1 - (1 + self.limit) / time, 0) for time in (longest, steepest))
        return Prospects(drain, self.reaction_s * np.maximum(steepest_drain - drain, 0) - self._overdraft_s)
