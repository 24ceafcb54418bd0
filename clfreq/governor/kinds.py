"""Launches, the kinds that they fall into, and how long each takes at stock clocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from clfreq.core.clocks import ClockTable
from clfreq.model import roofline
from clfreq.model.evidence import Evidence

LEAST_S = 5e-6
MEMORY_S, MEMORY_LAUNCHES = 4.0, 8  # a mean forgets once it holds more than both


@dataclass
class Duration:
    total_s: float = 0.0
    launches: float = 0.0

    @property
    def mean_s(self) -> float:
        return self.total_s / self.launches if self.launches else 0

    def add(self, total_s: float, launches: float) -> None:
        keep = min(1, max(MEMORY_S / self.total_s, MEMORY_LAUNCHES / self.launches)) if self.total_s else 1
        self.total_s = self.total_s * keep + total_s
        self.launches = self.launches * keep + launches


@dataclass(eq=False)
class Kind:
    """Launches of one kernel that do about the same work, and so want the same clocks."""

    key: str
    name: str
    evidence: Evidence  # of a launch of size one
    at_stock: Duration = field(default_factory=Duration)  # for each unit of size
    era: int = 0  # rises when what was measured no longer holds
    profile: dict[str, Any] = field(default_factory=dict)  # what an earlier run learned

    def forget(self) -> None:
        self.at_stock, self.era = Duration(), self.era + 1


@dataclass(eq=False)
class Launch:
    """Launches with the same sizes and arguments."""

    kind: Kind
    size: float = 1.0
    _watched_s: float = 0.0
    _watches: int = 0
    _at_stock: Duration = field(default_factory=Duration)
    _era: int = 0

    @property
    def has_baseline(self) -> bool:
        return self.kind.at_stock.launches > 0

    @property
    def stock_s(self) -> float:
        own, shared = self._at_stock, self.kind.at_stock
        if own.launches and self._era == self.kind.era:
            return max(own.mean_s, LEAST_S)
        return max(shared.mean_s * self.size if shared.launches else self.watched_s, LEAST_S)

    @property
    def watched_s(self) -> float:
        """The mean of its durations at any clocks. Polling makes one coarse, but does not bias them."""
        return self._watched_s + LEAST_S

    def watched(self, took_s: float) -> None:
        self._watches += 1
        self._watched_s += (max(took_s, 0) - self._watched_s) / min(self._watches, 64)

    def ran_at_stock(self, total_s: float, launches: int) -> None:
        if self._era != self.kind.era:
            self._at_stock, self._era = Duration(), self.kind.era
        self._at_stock.add(total_s, launches)
        self.kind.at_stock.add(total_s, launches * self.size)


def classify(evidence: Evidence, items: float, table: ClockTable) -> tuple[str, float]:
    """A launch's class, the same from run to run, and its size within the class, which spans one doubling."""
    amount, balance = max(items, 1.0), ""
    if evidence.work:
        core_ms, memory_ms = roofline.bounds_ms(evidence.work, table)
        amount = roofline.time_ms(evidence.work, table)
        balance = f",{round(max(-3, min(3, math.log2((core_ms + 1e-9) / (memory_ms + 1e-9)))))}"
    doubling = round(math.log2(amount))
    return f"{doubling}{balance}", amount / 2.0**doubling
