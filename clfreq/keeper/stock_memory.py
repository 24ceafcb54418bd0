"""Leasing clocks on a GPU whose memory, with nothing set, runs below its top clock under load.

The keeper never sees a GPU under load, and takes the highest memory clock that it allows for the one that needs no
lock. A job knows better. So it asks for that one in place of stock's, and reads it back as stock's.
"""

from __future__ import annotations

import math
from dataclasses import replace

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.gpu.readback import SETTLES_WITHIN_S
from clfreq.wire.keeper import Grant

UNDER_LOAD_FROM = 0.8  # of the top memory clock; a lower reading is that of an idle GPU


class StockMemory:
    def __init__(self, table: ClockTable) -> None:
        self.mhz = table.top.mem_mhz  # a listed one: the lowest that has been seen under load with no lock
        self._table = table
        self._unlocked_mhz = table.top.mem_mhz  # as the keeper has it
        self._free_from_s = -math.inf  # of any lock

    def granted(self, now_s: float, grant: Grant) -> None:
        """Takes each of the keeper's answers, as it gave it."""
        self._unlocked_mhz = grant.high.mem_mhz
        if grant.clocks and grant.clocks.mem_mhz == self.mhz < self._unlocked_mhz:  # it was another job's lock
            self.mhz = self._table.top.mem_mhz
        if grant.shared or (grant.clocks and grant.clocks.mem_mhz < self._unlocked_mhz):
            self._free_from_s = math.inf
        elif self._free_from_s == math.inf:
            self._free_from_s = now_s + SETTLES_WITHIN_S

    def learns_from(self, now_s: float, reached_mhz: int | None) -> bool:
        """Takes a reading under load. True if it was news."""
        top = self._table.top
        if not reached_mhz or not UNDER_LOAD_FROM * top.mem_mhz <= reached_mhz < self.mhz or now_s < self._free_from_s:
            return False
        before_mhz, self.mhz = self.mhz, self._table.nearest(top.core_mhz, reached_mhz).mem_mhz
        return self.mhz != before_mhz

    def asking(self, clocks: Clocks) -> Clocks:
        """These clocks are about to be leased. Returns what to ask the keeper for."""
        if clocks.mem_mhz < min(self.mhz, self._unlocked_mhz):
            self._free_from_s = math.inf
        elif clocks.mem_mhz < self._unlocked_mhz:
            return self._table.nearest(clocks.core_mhz, self._unlocked_mhz)
        return clocks

    def as_reached(self, grant: Grant) -> Grant:
        """With no memory clock above stock's, which no lock would reach."""
        if grant.high.mem_mhz <= self.mhz:
            return grant
        clocks = self._lowered(grant.clocks) if grant.clocks else None
        return replace(grant, clocks=clocks, low=self._lowered(grant.low), high=self._lowered(grant.high))

    def _lowered(self, clocks: Clocks) -> Clocks:
        return Clocks(clocks.core_mhz, min(clocks.mem_mhz, self.mhz))
