"""Reading the clocks back, since a driver may accept a setting and ignore it.

Only a clock that stays too high is evidence. One that is too low may be the work of a power cap, or of idling.
"""

from __future__ import annotations

import math

from clfreq.core.clocks import Clocks
from clfreq.gpu.base import Sample

SETTLES_WITHIN_S = 0.55  # drivers take up to half a second
LONGEST_BACKLOG_S = 4 * SETTLES_WITHIN_S  # of settings that wait for those before them
CORE_ROUNDING, MEMORY_ROUNDING = 0.03, 0.015  # by which a driver may move a clock to one of its own
FLOOR_BELOW = 0.5  # of stock; a GPU that has come down this far has obeyed, and only met a floor
LEAST_READINGS, LEAST_S = 3, 0.15  # of a clock that is too high, before the driver is blamed
LEAST_ONCE_OBEYED_S = 2.0  # then another job's brief lease is the likelier cause


def stays_above(reached_mhz: int | None, set_mhz: int, stock_mhz: int, rounding: float) -> bool:
    return reached_mhz is not None and reached_mhz > max(set_mhz * (1 + rounding), stock_mhz * FLOOR_BELOW)


def ignored(name: str, kind: str, reached_mhz: int | None, set_mhz: int) -> str:
    """What the user is told."""
    return f"the driver of {name} ignores the {kind} clock: it was set to {set_mhz} MHz, and runs at {reached_mhz}"


class _Watch:
    """The evidence against one clock, since it was last seen where it should be."""

    def __init__(self, kind: str, rounding: float) -> None:
        self.kind, self._rounding = kind, rounding
        self.reached_mhz = self.set_mhz = 0  # at the latest reading that was too high
        self._has_come_down = self._has_obeyed = False
        self._ever_high_s = self.high_since_s = math.inf  # the first reading that was too high, and that of this spell
        self.forget()

    def forget(self) -> None:
        self.sure_from_s = self._first_s = math.inf
        self._readings = 0

    def read(self, now_s: float, reached_mhz: int, set_mhz: int, stock_mhz: int, has_settled: bool) -> None:
        is_lowered = stock_mhz * FLOOR_BELOW < reached_mhz < stock_mhz * (1 - self._rounding)
        self._has_come_down |= is_lowered or self._has_obeyed
        if not stays_above(reached_mhz, set_mhz, stock_mhz, self._rounding):
            self.high_since_s = math.inf
            has_arrived = reached_mhz >= set_mhz * (1 - self._rounding)
            self._has_obeyed |= has_arrived and stays_above(stock_mhz, set_mhz, stock_mhz, self._rounding)
            if has_arrived or reached_mhz > stock_mhz * FLOOR_BELOW:  # else it may only be idle
                self.forget()
            return
        self._ever_high_s, self.high_since_s = min(self._ever_high_s, now_s), min(self.high_since_s, now_s)
        # Settings that keep changing never settle, but no backlog explains a clock that has followed none of them.
        is_overdue = now_s >= max(self._ever_high_s + LONGEST_BACKLOG_S, self.high_since_s + SETTLES_WITHIN_S)
        if has_settled or (is_overdue and not self._has_come_down):
            self.reached_mhz, self.set_mhz = reached_mhz, set_mhz
            self._readings, self._first_s = self._readings + 1, min(self._first_s, now_s)
            least_s = LEAST_ONCE_OBEYED_S if self._has_obeyed else LEAST_S
            if self._readings >= LEAST_READINGS and now_s - self._first_s >= least_s:
                self.sure_from_s = min(self.sure_from_s, now_s)


class Readback:
    """Follows one GPU's settings and readings.

    Another job may have raised the clocks since the keeper last answered, so only its next answer confirms a fault.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._set: Clocks | None = None
        self._settled_s = -math.inf
        self._watches = _Watch("core", CORE_ROUNDING), _Watch("memory", MEMORY_ROUNDING)

    def sampled(self, now_s: float, sample: Sample, stock: Clocks) -> None:
        if not self._set:
            return
        for watch, reached_mhz, set_mhz, stock_mhz in zip(self._watches, sample[:2], self._set, stock, strict=True):
            if reached_mhz:
                watch.read(now_s, reached_mhz, set_mhz, stock_mhz, now_s >= self._settled_s)

    def answered(self, asked_s: float, now_s: float, clocks: Clocks | None, is_shared: bool) -> str | None:
        """The keeper says that these clocks are set; None is stock. Returns what the driver has ignored, if any."""
        if clocks != self._set:
            for watch in self._watches if not clocks else ():
                watch.high_since_s = math.inf
            self._set = clocks
            self._settled_s = min(max(self._settled_s, now_s) + SETTLES_WITHIN_S, now_s + LONGEST_BACKLOG_S)
            for watch in self._watches if is_shared else ():
                watch.forget()
        for watch in self._watches:
            if watch.sure_from_s <= asked_s:
                return ignored(self._name, watch.kind, watch.reached_mhz, watch.set_mhz)
        return None
