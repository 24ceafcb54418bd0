"""The settings that one GPU can have: its listed clocks, which of them may be asked for, and which is stock."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.model.curve import Curve, Floats, Mask, grid
from clfreq.model.evidence import Evidence
from clfreq.model.library import Model
from clfreq.model.pareto import STEEPEST

STOCK = Clocks(0, 0)  # the setting in which nothing is set
IDLE_BELOW = 0.45  # of the top clock; a lower reading is taken for that of an idle GPU
SAME_CLOCK = 0.02  # readings this close are one stock clock
MEMORY_WEIGHT = 100  # against the core clock, in the search for the nearest pair


class ClockSpace:
    def __init__(self, table: ClockTable, model: Model, stock: Clocks) -> None:
        self.table = table
        self.stock = stock  # what a busy GPU reached most lately with nothing set; at first a guess
        self.stock_is_known = False
        self.allowed: Mask = np.ones(len(table.pairs), dtype=bool)
        self.index = {pair: place for place, pair in enumerate(table.pairs)}
        self._model = model
        self._bounds: tuple[Clocks, Clocks] | None = None
        self._tables = {table.stock: table}  # one for each stock clock that has been seen
        self._longest_times: dict[Clocks, Floats] = {}
        self._busy_from_mhz = IDLE_BELOW * max(table.pairs).core_mhz

    def limit(self, low: Clocks, high: Clocks) -> None:
        if (low, high) == self._bounds:
            return
        self._bounds = low, high
        pairs = grid(self.table)
        self.allowed = np.logical_and.reduce((pairs >= low) & (pairs <= high), axis=1)
        self._busy_from_mhz = IDLE_BELOW * float(pairs[self.allowed, 0].max(initial=0))
        if not self.stock_is_known and self.stock.core_mhz > high.core_mhz:
            self.stock = self.stock_near(high.core_mhz)
        if self.stock.mem_mhz > high.mem_mhz:
            self.stock = self.stock_near(self.stock.core_mhz, high.mem_mhz)

    def allows(self, setting: Clocks) -> bool:
        return setting == STOCK or (setting in self.index and bool(self.allowed[self.index[setting]]))

    def is_busy_reading(self, core_mhz: int) -> bool:
        return core_mhz >= self._busy_from_mhz

    def stock_near(self, core_mhz: float, mem_mhz: int | None = None) -> Clocks:
        """A listed pair for clocks that were reached. One in use is preferred, since each costs the model a prior."""
        pair = self.table.nearest(round(core_mhz), mem_mhz or self.stock.mem_mhz)
        if pair in self._tables:
            return pair
        for known in self._tables:
            if known.mem_mhz == pair.mem_mhz and abs(known.core_mhz / core_mhz - 1) < SAME_CLOCK:
                return known
        self._tables[pair] = replace(self.table, stock=pair)
        return pair

    def place(self, setting: Clocks, stock: Clocks) -> int:
        """Of a setting in the table, and so in a curve."""
        pair = stock if setting == STOCK else setting
        return self.index[pair if pair in self.index else self.table.nearest(*pair)]

    def predict(self, evidence: Evidence, stock: Clocks, draws: int = 0) -> Curve:
        if stock not in self._tables:
            self._tables[stock] = replace(self.table, stock=stock)
        return self._model.predict(evidence, self._tables[stock], draws)

    def longest_times(self, reference: Clocks) -> Floats:
        """For each pair, the most times as long that any work can take there as at ``reference``."""
        if reference not in self._longest_times:
            falls = np.divide(reference, grid(self.table))
            self._longest_times[reference] = np.maximum(falls.max(axis=1), 1) ** STEEPEST
        return self._longest_times[reference]

    def shortest_times(self, reference: Clocks) -> Floats:
        """The same, at least: no work gains by a clock that has not risen."""
        shortest: Floats = np.minimum(np.divide(reference, grid(self.table)).min(axis=1), 1) ** STEEPEST
        return shortest

    def nearest_allowed(self, core_mhz: int, mem_mhz: int | None) -> Clocks:
        if not self.allowed.any():
            return STOCK
        distance = np.abs(grid(self.table) - (core_mhz, mem_mhz or self.stock.mem_mhz)) @ (1, MEMORY_WEIGHT)
        return self.table.pairs[int(np.argmin(np.where(self.allowed, distance, np.inf)))]
