"""Adds up time away from stock at its value, which is revised as the measurements improve."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.record import Record
from clfreq.model.curve import Floats

OPEN_S = 90.0  # of each record; older time keeps the value that it had, so a late revision moves no hours
MAX_OPEN = 32  # records

Valuation = Callable[[Record, Mapping[Clocks, float]], Floats | float]  # of busy seconds, by setting


class Account:
    def __init__(self, value: Valuation) -> None:
        self._value = value
        self._open: dict[Record, dict[Clocks, float]] = {}  # the latest last
        self._settled: Floats | float = 0.0

    def add(self, record: Record, setting: Clocks, busy_s: float) -> None:
        seconds = self._open[record] = self._open.pop(record, {})
        seconds[setting] = seconds.get(setting, 0) + busy_s
        if sum(seconds.values()) > OPEN_S:
            half = self._open[record] = {one: spent_s / 2 for one, spent_s in seconds.items()}
            self._settled = self._settled + self._value(record, half)
        if len(self._open) > MAX_OPEN:
            oldest = next(iter(self._open))
            self._settled = self._settled + self._value(oldest, self._open.pop(oldest))

    def total(self) -> Floats | float:
        return sum((self._value(record, seconds) for record, seconds in self._open.items()), self._settled)
