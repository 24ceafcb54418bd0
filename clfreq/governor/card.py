"""A GPU as the state machines see it: its clocks, which of them may be asked for, and its model."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.model.curve import Curve, Mask, grid
from clfreq.model.evidence import Evidence
from clfreq.model.library import Model

STOCK = Clocks(0, 0)  # as a wish or a setting: nothing is set
IDLE_BELOW = 0.45  # of the top clock; a lower reading is taken for that of an idle GPU
SAME_CLOCK = 0.02


class Card:
    def __init__(self, table: ClockTable, model: Model) -> None:
        self.table = table
        self.model = model
        self.stock = table.stock  # what a busy GPU reached most lately with nothing set
        self.stock_is_known = False
        self.allowed: Mask = np.ones(len(table.pairs), dtype=bool)
        self.index = {pair: i for i, pair in enumerate(table.pairs)}
        self._tables = {table.stock: table}

    def limit(self, low: Clocks, high: Clocks) -> None:
        pairs = grid(self.table)
        self.allowed = np.logical_and.reduce((pairs >= low) & (pairs <= high), axis=1)

    def is_busy_reading(self, core_mhz: int) -> bool:
        return core_mhz >= IDLE_BELOW * float(grid(self.table)[self.allowed, 0].max(initial=0))

    def stock_near(self, core_mhz: float, mem_mhz: int | None = None) -> Clocks:
        """A listed pair for clocks that were reached. One in use is preferred, since each costs the model a prior."""
        pair = self.table.nearest(round(core_mhz), mem_mhz or self.stock.mem_mhz)
        alike = (p for p in self._tables if p.mem_mhz == pair.mem_mhz and abs(p.core_mhz / core_mhz - 1) < SAME_CLOCK)
        return pair if pair in self._tables else next(alike, pair)

    def predict(self, evidence: Evidence, stock: Clocks, host_w: float) -> Curve:
        if stock not in self._tables:
            self._tables[stock] = replace(self.table, stock=stock)
        curve = self.model.predict(evidence, self._tables[stock])
        power_w = curve.stock_power_w or 0.7 * (self.table.power_limit_w or 300)
        return curve.with_host(host_w / power_w) if host_w else curve

    def fixed(self, core_mhz: int, mem_mhz: int | None) -> Clocks:
        """The wish for ``CLFREQ_CLOCKS``: the nearest pair that may be asked for."""
        pairs = grid(self.table)
        distance = np.abs(pairs - (core_mhz, mem_mhz or self.stock.mem_mhz)) @ (1, 100)
        return (
            self.table.pairs[int(np.argmin(np.where(self.allowed, distance, np.inf)))] if self.allowed.any() else STOCK
        )
