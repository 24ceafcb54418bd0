"""Which setting was in force when, and how long a switch takes on this GPU."""

from __future__ import annotations

import math
from collections import deque
from statistics import median_high
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import SAME_CLOCK, STOCK

USUAL_SWITCH_S = 0.005  # until one has been timed
UNTIMED_SWITCH_S = 0.3  # and what it may turn out to be
STALL_S = 0.001  # of work that a switch is taken to cost, beyond its delay
SHORTEST_SWITCH_S, LONGEST_SWITCH_S = 1e-4, 2.0
LONGEST_SETTLING_S = 0.6  # after which a setting that moved no clock is taken to be in force
SETTLING_SLACK_S = 0.02  # the same comes sooner once switches have been timed: after two of them and this
SETTLING_POLLS, FASTEST_POLL_S, SLOWEST_POLL_S = 12, 0.001, 0.025  # of the clock, in the course of a switch
NOT_YET_DUE = 0.7  # of a switch; a clock that moves sooner was moved by a power cap or an idle spell


class Part(NamedTuple):
    setting: Clocks
    start_s: float
    end_s: float


class Timeline:
    def __init__(self) -> None:
        self.asked = STOCK  # the latest setting that the keeper has made
        self.in_force = STOCK
        self.changed_s = -math.inf
        self.switches = 0
        self.switch_s = USUAL_SWITCH_S  # from the request until the clock has moved
        self._changes: deque[tuple[float, Clocks]] = deque([(-math.inf, STOCK)], maxlen=1024)
        self._costs_s: deque[float] = deque(maxlen=5)
        self._costs_are_exact = False  # whether a clock has been seen to arrive just where it was asked to
        self._asked_s = self._sampled_s = 0.0
        self._overtaken = STOCK  # a setting that was still on its way when the latest was asked for
        self._reached: Clocks | None = None
        self._reached_before: Clocks | None = None
        self._seen: deque[tuple[Clocks, Clocks | None]] = deque(maxlen=64)  # settings, and clocks reached under them

    @property
    def is_settling(self) -> bool:
        return self.asked != self.in_force

    @property
    def longest_switch_s(self) -> float:
        """What a slowdown limit has to reckon with."""
        return self.switch_s if self._costs_s else UNTIMED_SWITCH_S

    def switched(self, asked_s: float, done_s: float, setting: Clocks) -> None:
        """The setter has returned. The clock may take longer."""
        if setting != self.asked:
            self.switches += 1
            self._overtaken = self.asked if self.is_settling else STOCK
            self.asked, self._asked_s = setting, asked_s
            self._sampled_s, self._reached_before = done_s, self._reached

    def sampled(self, now_s: float, reached: Clocks | None) -> None:
        """A setting is in force once the clock has moved."""
        at_s = max((self._sampled_s + now_s) / 2, self.changed_s)
        self._sampled_s, self._reached = now_s, reached
        if not self.is_settling:
            if (self.in_force, reached) not in self._seen:
                self._seen.append((self.in_force, reached))
            return
        took_s = at_s - self._asked_s
        has_changed = reached not in (self._reached_before, self._overtaken) and not self._comes_anyway(reached)
        has_arrived = has_changed and reached == self.asked
        is_due = not self._costs_are_exact or took_s >= NOT_YET_DUE * self.switch_s
        is_too_high = self._exceeds_the_asked(reached)
        has_moved = has_arrived or reached is None or (has_changed and is_due and not is_too_high)
        cannot_show = self._comes_anyway(self.asked) and not is_too_high and took_s >= self.longest_switch_s
        if has_moved or cannot_show or took_s > (LONGEST_SETTLING_S if is_too_high else self._patience_s()):
            self.in_force, self.changed_s = self.asked, at_s
            self._changes.append((at_s, self.asked))
        if has_arrived or (has_moved and not self._costs_are_exact):
            self._timed(took_s, is_exact=has_arrived)

    def _comes_anyway(self, reached: Clocks | None) -> bool:
        """Under a power cap each kernel has a clock of its own, and to see one of those says nothing of a switch."""
        return (self.in_force, reached) in self._seen

    def _exceeds_the_asked(self, reached: Clocks | None) -> bool:
        """A power cap moves the clock too, but never above a lock."""
        if reached is None or self.asked == STOCK:
            return False
        return any(mhz > (1 + SAME_CLOCK) * asked_mhz for mhz, asked_mhz in zip(reached, self.asked, strict=True))

    def look_in_s(self, now_s: float) -> float:
        """While a switch is settling, the time until the clock should be read again."""
        poll_s = min(max(self.switch_s / SETTLING_POLLS, FASTEST_POLL_S), SLOWEST_POLL_S)
        early_s = self._asked_s + NOT_YET_DUE * self.switch_s - now_s if self._costs_are_exact else 0
        return max(poll_s, early_s)

    def _patience_s(self) -> float:
        return min(LONGEST_SETTLING_S, 2 * self.switch_s + SETTLING_SLACK_S if self._costs_s else math.inf)

    def _timed(self, took_s: float, is_exact: bool) -> None:
        if is_exact and not self._costs_are_exact:
            self._costs_s.clear()
            self._costs_are_exact = True
        self._costs_s.append(min(max(took_s, SHORTEST_SWITCH_S), LONGEST_SWITCH_S))
        self.switch_s = median_high(self._costs_s)

    def split(self, start_s: float, end_s: float) -> list[Part]:
        if start_s >= self.changed_s:
            return [Part(self.in_force, start_s, end_s)]
        parts = []
        for at_s, setting in reversed(self._changes):
            if at_s < end_s or at_s <= start_s:
                parts.append(Part(setting, max(at_s, start_s), end_s))
                end_s = at_s
            if at_s <= start_s:
                break
        return parts[::-1] or [Part(self._changes[0][1], start_s, end_s)]
