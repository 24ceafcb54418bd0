"""Books each span of the GPU's time, and the gap before it, with all that keep an account of time."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.peers import Peers
from clfreq.governor.measure.power import ASLEEP, AWAKE_S, idle_shares
from clfreq.governor.measure.queues import Span
from clfreq.governor.measure.recollection import Trust
from clfreq.governor.measure.record import GpuState, Record
from clfreq.governor.measure.savings import Savings, stock_power_w
from clfreq.governor.measure.timeline import STALL_S
from clfreq.governor.measure.turn_history import TurnHistory
from clfreq.governor.measure.workload import Workload

PAUSE_S = 0.98  # a longer gap is a pause: a second, less what late polls can take from one
IDLE_SHARE = 0.4  # of the busy power, where no gap has been measured


class Worked(NamedTuple):
    record: Record
    setting: Clocks
    busy_s: float


class Waited(NamedTuple):
    gap_s: float


class Paused(NamedTuple):
    pass


class Delayed(NamedTuple):
    """Time that may have been lost, beyond what the work's own comparison shows."""

    lost_s: float


class Absorbed(NamedTuple):
    """Time that the work lost and its job did not, since the rank would have been waiting for others."""

    seconds: float


Booking = Worked | Waited | Paused | Delayed | Absorbed


class Ledger:
    def __init__(self, gpu: GpuState) -> None:
        self.history, self.savings = TurnHistory(), Savings(gpu.power.watts)
        self.peers: Peers | None = None  # in a job of several GPUs, once it has a limit
        self.bookings: list[Booking] = []  # that the controller has yet to hear of
        self.last: tuple[Record, Clocks] | None = None
        self.until_s = -math.inf
        self.shared_until_s = -math.inf  # with another job, so that time which began earlier measures nothing
        self.held_s = 0.0  # at gates, in the gap that is to be booked next
        self._gpu = gpu

    def book(self, workload: Workload, span: Span) -> None:
        record, power = workload.record, self._gpu.power
        self._book_gap(span.start_s, record)
        is_alone = span.start_s > self.shared_until_s
        load = min(span.busy_s / (span.end_s - span.start_s), 1) if span.end_s > span.start_s else 1.0
        stock_s = 0.0
        for setting, from_s, to_s in self._gpu.timeline.split(span.start_s, span.end_s):
            busy_s, gaps_s = load * (to_s - from_s), (1 - load) * (to_s - from_s)
            if self.last and self.last[1] != setting and from_s - self.until_s < STALL_S:
                self._stalled(STALL_S, record)
            self.last, self.until_s = (record, setting), max(self.until_s, to_s)
            self._book_work(workload, setting, busy_s, to_s)
            stock_s += busy_s * record.speedup(setting)
            shares: dict[Hashable, float] = {(record, setting): load}
            if load < 1:
                shares |= idle_shares(setting, self._gpu.space.table, 1 - load)
                self._book_wait(record, setting, gaps_s, gaps_s, to_s)
            if is_alone:
                power.stayed(from_s, to_s, shares)
            elif self.peers:
                self.peers.interrupted()
        self.history.ran(workload, stock_s)
        if is_alone and span.stretches:
            self._time(workload, span, setting)
        else:
            record.interrupted(setting)
        record.compare_if_due(setting)

    def _book_work(self, workload: Workload, setting: Clocks, busy_s: float, until_s: float) -> None:
        if self.peers and (absorbed_s := self.peers.worked(workload.record, setting, busy_s, until_s)):
            self.savings.absorbed(absorbed_s, idle_shares(STOCK, self._gpu.space.table, 1))
            self.bookings.append(Absorbed(absorbed_s))
        workload.busy_s += busy_s
        workload.away_s += busy_s if setting != STOCK else 0
        workload.record.worked(setting, busy_s)
        self.savings.worked(workload.record, setting, busy_s)
        self.bookings.append(Worked(workload.record, setting, busy_s))

    def _book_wait(self, record: Record, setting: Clocks, gap_s: float, awake_s: float, until_s: float) -> None:
        if self.peers:
            self.peers.waited(record, gap_s, until_s)
        record.waited(setting, gap_s, awake_s)
        self.history.waited(gap_s)
        self.savings.waited(gap_s)
        self.bookings.append(Waited(gap_s))

    def _book_gap(self, until_s: float, following: Record) -> None:
        """A gap is booked when it ends, so the figures stand still while nothing is launched."""
        from_s, held_s, self.held_s = self.until_s, self.held_s, 0.0
        if not self.last:
            return
        record, setting = self.last
        if record is not following or until_s - from_s > PAUSE_S:
            record.interrupted(setting)
        if until_s - from_s > PAUSE_S:
            following.speeds.resume()
            if self.peers:
                self.peers.interrupted()
        if until_s <= from_s:
            return
        is_pause, awake_until_s = until_s - from_s > PAUSE_S, min(until_s, from_s + AWAKE_S)
        if not is_pause:
            self._book_wait(record, setting, until_s - from_s, awake_until_s - from_s, until_s)
            if held_s:
                self._stalled(min(held_s, until_s - from_s), record)
        self._idled(from_s, awake_until_s, is_awake=True, is_compared=not is_pause)
        if until_s > awake_until_s:
            self._idled(awake_until_s, until_s, is_awake=False, is_compared=False)

    def _idled(self, from_s: float, until_s: float, is_awake: bool, is_compared: bool) -> None:
        """``is_compared`` if a workload's comparison already counts the energy of this time."""
        table = self._gpu.space.table
        at_stock = idle_shares(STOCK, table, 1) if is_awake else ASLEEP
        for setting, start_s, end_s in self._gpu.timeline.split(from_s, until_s):
            shares = at_stock if setting == STOCK else idle_shares(setting, table, 1)
            if from_s > self.shared_until_s:
                self._gpu.power.stayed(start_s, end_s, shares)
            if setting != STOCK and not is_compared:
                self.savings.idled(end_s - start_s, shares, at_stock)

    def _stalled(self, seconds: float, record: Record) -> None:
        self.savings.stalled(seconds, IDLE_SHARE * stock_power_w(record))
        self.bookings.append(Delayed(seconds))

    def _time(self, workload: Workload, span: Span, setting: Clocks) -> None:
        record = workload.record
        record.check_recollection(span)
        # A first launch may be compiling, or faulting its pages in. A long one would be all that is known of stock.
        if span.lone and span.stretches[0].is_first and record.trust is not Trust.CONFIRMED:
            record.speeds.add_untimed(span)
            return
        suspect, unchecked_s = record.speeds.launches.rates.suspect, record.unchecked_s
        if not (step := record.speeds.add(span)):
            return
        if setting == STOCK and step > 0:  # it got quicker at some time since stock was last seen, and that was hidden
            self.bookings.append(Delayed(unchecked_s * step / (1 + step) / 2))
        elif setting != STOCK and step < 0:  # until it is measured again, the clocks are to blame
            self.bookings.append(Delayed(-step * 2 * (suspect.seconds if suspect else span.busy_s)))
        workload.restart()
