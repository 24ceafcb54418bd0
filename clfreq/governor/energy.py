"""A GPU's energy from its counter and from its sampled power, each checked against the other."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from clfreq.gpu.base import SENSORS_AGREE

ASLEEP_W = 1e-3
STEP_S = 0.1  # the counter moves this often, so its energy may be that much out of date
STUCK_AFTER_S = 0.4  # without a move
IMPOSSIBLE = 3.0  # times the power limit
HIGHEST_LIMIT_W = 1500.0  # for a GPU that names none
CHECK_EVERY_S = 1.0  # that the counter lies between the lowest and the highest sample
SHORTEST_CHECK_S = 0.3  # for a report that cannot wait for a whole one
SILENCE_S, SILENT_SHARE = 0.5, 0.01  # for the longer of these, earlier samples may stand in for missing ones
UNKNOWN: Mapping[str, object] = dict.fromkeys(("energy_j", "counter_j", "energy_from"))


class Count(NamedTuple):
    """A reading of the counter, made at some time between the two."""

    began_s: float
    ended_s: float
    energy_j: float | None


@dataclass
class _Check:
    first: Count
    counted_j: float = 0.0
    lowest_w: float = math.inf
    highest_w: float = 0.0
    samples: int = 0

    def disagrees(self, until_s: float) -> bool:
        if not self.highest_w:
            return False
        least_j = self.lowest_w * (until_s - self.first.ended_s - STEP_S) * (1 - SENSORS_AGREE)
        most_j = self.highest_w * (until_s - self.first.began_s + STEP_S) * (1 + SENSORS_AGREE)
        return not least_j <= self.counted_j <= most_j

    def has_leapt(self, until_s: float, limit_w: float) -> bool:
        """Beyond any peaks that the samples missed. In a pause, a jump looks possible by the power limit alone."""
        lasted_s = until_s - self.first.began_s
        is_well_sampled = self.samples >= lasted_s / 2
        return is_well_sampled and self.counted_j > 2 * self.highest_w * lasted_s + limit_w * 2 * CHECK_EVERY_S


class Energy:
    """The counter serves until it stops or jumps, and sampled power from then on.

    Where both are plausible and they disagree, or neither is to be had, the energy is unknown.
    """

    def __init__(self, name: str, limit_w: float | None, first: Count, note: Callable[[str], None]) -> None:
        self.is_counted = first.energy_j is not None  # whether the counter serves
        self.is_disputed = False
        self._name, self._note = name, note
        self._limit_w = limit_w or HIGHEST_LIMIT_W
        self._most_w = IMPOSSIBLE * self._limit_w
        self._first_j = self._last_j = first.energy_j or 0.0
        self._moved = self._latest = first  # the reading that showed the last move, and the latest one
        self._sampled_s = first.ended_s
        self._power_w: float | None = None  # the latest that was plausible
        self._uncounted_j = self._silent_s = 0.0  # by the samples, since the counter's last move
        self._skipped_j = 0.0  # of that, before the counter was given up
        self._check = _Check(first)
        self._is_suspect = False

    @property
    def wants_samples(self) -> bool:
        """Frequent ones: they are the source, or are to show whether rare ones have only missed the peaks."""
        return (self.has_readings and not self.is_counted) or self._is_suspect

    @property
    def has_readings(self) -> bool:
        """Whether there has ever been one, of either kind."""
        return self.is_counted or bool(self._last_j) or self._power_w is not None

    def sampled(self, now_s: float, power_w: float | None) -> None:
        passed_s, self._sampled_s = max(now_s - self._sampled_s, 0), max(now_s, self._sampled_s)
        self._uncounted_j += (self._power_w or 0) * passed_s
        if not power_w or power_w > self._most_w:
            self._silent_s += passed_s
            return
        self._power_w, check = power_w, self._check
        check.lowest_w, check.highest_w = min(check.lowest_w, power_w), max(check.highest_w, power_w)
        check.samples += 1

    def slept(self, now_s: float) -> None:
        """In place of a sample. It draws next to nothing."""
        self.sampled(now_s, ASLEEP_W if self._power_w else None)

    def counted(self, count: Count) -> float:
        """Returns the energy from an arbitrary zero, with no step where the source changes."""
        if self.is_counted and count.began_s >= self._latest.began_s:  # else a report's reading has overtaken it
            self._take(count)
        if self.is_counted:
            return self._last_j
        unsampled_j = (self._power_w or 0) * ((count.began_s + count.ended_s) / 2 - self._sampled_s)
        return self._last_j + self._uncounted_j + unsampled_j - self._skipped_j

    def _take(self, count: Count) -> None:
        self._latest = count
        if count.energy_j is None or count.energy_j == self._last_j:
            if count.began_s - self._moved.ended_s > STUCK_AFTER_S:
                self._give_up("has stopped")
            return
        moved_j = count.energy_j - self._last_j
        if not 0 < moved_j < self._most_w * (count.ended_s - self._moved.began_s + STEP_S):
            self._give_up(f"has jumped by {moved_j:,.0f} J")
            return
        self._last_j, self._moved = count.energy_j, count
        self._uncounted_j = self._silent_s = 0.0
        self._check.counted_j += moved_j
        if count.began_s - self._check.first.ended_s >= CHECK_EVERY_S:
            self._end_check()

    def _give_up(self, what: str) -> None:
        self.is_counted, self._skipped_j = False, self._uncounted_j
        if self._power_w and not self._silent_s:
            self._note(f"the energy counter of {self._name} {what}; sampled power stands in for it")

    def _end_check(self) -> None:
        check, self._check = self._check, _Check(self._moved)
        disagrees = not self.is_disputed and check.disagrees(self._moved.ended_s)
        if disagrees and (self._is_suspect or check.has_leapt(self._moved.ended_s, self._limit_w)):
            self.is_disputed = True
            counted_w = check.counted_j / (self._moved.ended_s - check.first.ended_s)
            readings = f"its counter gives {counted_w:.0f} W, and its power sensor {self._power_w:.0f} W"
            self._note(f"the energy of {self._name} is unknown: {readings}")
        self._is_suspect = disagrees and not self.is_disputed

    def totals(self) -> Mapping[str, object]:
        """The report's keys, as of the last readings."""
        if self._is_suspect and self._moved.began_s - self._check.first.ended_s >= SHORTEST_CHECK_S:
            self._end_check()
        counted_j = self._last_j - self._first_j
        if self.is_disputed:
            return UNKNOWN
        if self.is_counted and counted_j:
            return {"energy_j": counted_j, "counter_j": [self._first_j, self._last_j], "energy_from": "counter"}
        uncounted_s = self._sampled_s - self._moved.ended_s
        if self._uncounted_j and self._silent_s <= max(SILENCE_S, SILENT_SHARE * uncounted_s):
            return {"energy_j": counted_j + self._uncounted_j, "counter_j": None, "energy_from": "power"}
        if self.has_readings and not self.is_counted:
            self._note(f"the energy of {self._name} is unknown: neither its counter nor its power was read throughout")
        return UNKNOWN
