"""From an energy counter that moves ten times a second to the power of each subject at each setting."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from clfreq.governor.subject import Cell

PERIOD_S = 0.1  # a counter that moves more often is read as if it did not
AFTER_EDGE_S, LATEST_S = 0.025, 0.075  # when to read, and when it is too close to the next move to tell
SEARCH_EVERY_S, SEARCH_AGAIN_S = 0.01, 15.0
WINDOW_ERROR, MIXED_WINDOW_ERROR = 0.012, 0.025
LEAST_ERROR = 0.003
MAX_UNKNOWNS = 64


class Counter:
    """Says when to read the counter, which costs 3 ms, and at what time the value that was read stood."""

    def __init__(self) -> None:
        self.read_at_s = -math.inf
        self._edge_s: float | None = None
        self._search: tuple[float, float, float] | None = None  # began, and the last time and value
        self._last: tuple[float, float] | None = None

    def reading(self, now_s: float, energy_j: float, periods: int) -> tuple[float, float, float] | None:
        """A window's start, end and energy, if this reading closes one. The next is to last ``periods``."""
        if self._edge_s is None or now_s - self._edge_s > SEARCH_AGAIN_S:  # the GPU's clock drifts against ours
            self._look_for_edge(now_s, energy_j)
            return None
        moves, late_s = divmod(now_s - self._edge_s, PERIOD_S)
        stood_s = self._edge_s + moves * PERIOD_S
        if not AFTER_EDGE_S / 2 <= late_s <= LATEST_S:
            self.read_at_s = stood_s + PERIOD_S * (late_s > LATEST_S) + AFTER_EDGE_S
            return None
        self.read_at_s = stood_s + periods * PERIOD_S + AFTER_EDGE_S
        last, self._last = self._last, (stood_s, energy_j)
        return (last[0], stood_s, energy_j - last[1]) if last and energy_j > last[1] and stood_s > last[0] else None

    def hurry(self, now_s: float) -> None:
        """Read at the next move, since something new is being measured."""
        if self._edge_s is not None and self.read_at_s > now_s:
            self.read_at_s -= (self.read_at_s - now_s) // PERIOD_S * PERIOD_S

    def _look_for_edge(self, now_s: float, energy_j: float) -> None:
        if self._search and now_s - self._search[1] > 5 * PERIOD_S:  # the GPU went idle during the search
            self._search = None
        began_s, before_s, before_j = self._search or (now_s, now_s, energy_j)
        self._search, self.read_at_s = (began_s, now_s, energy_j), now_s + SEARCH_EVERY_S
        if energy_j != before_j and now_s - before_s < 3 * SEARCH_EVERY_S:
            self._edge_s, self._search = (before_s + now_s) / 2, None
            self._last = (self._edge_s, energy_j)
            self.read_at_s = self._edge_s + PERIOD_S + AFTER_EDGE_S
        elif now_s - began_s > 5 * PERIOD_S:  # it is stuck, or we are too slow to catch it
            self._search, self.read_at_s = None, now_s + 2


class Stay(NamedTuple):
    start_s: float
    end_s: float
    cell: Cell | None  # None where what ran is unknown, or was not this job's alone
    at_stock: Cell | None = None  # the same subject's cell at stock


class Powers:
    """A window's energy is the sum of each occupant's time by its power. A Kalman filter solves for the powers."""

    def __init__(self) -> None:
        self.idle = Cell()
        self._stays: deque[Stay] = deque(maxlen=20_000)
        self._windows: deque[tuple[float, float, float]] = deque(maxlen=1000)
        self._unknowns: dict[Cell, Cell | None] = {}  # each with the cell that it is compared with
        self._mean, self._covariance = np.zeros(0), np.zeros((0, 0))

    def stayed(self, stay: Stay) -> None:
        """In the order of time."""
        if self._stays and self._stays[-1].cell is stay.cell and stay.start_s - self._stays[-1].end_s < 1e-4:
            stay = stay._replace(start_s=self._stays.pop().start_s)
        self._stays.append(stay)

    def window(self, start_s: float, end_s: float, energy_j: float) -> None:
        self._windows.append((start_s, end_s, energy_j))

    def solve(self, known_until_s: float) -> None:
        """Use the windows whose occupants are all known by now."""
        while self._windows and self._windows[0][1] <= known_until_s:
            start_s, end_s, energy_j = self._windows.popleft()
            while self._stays and self._stays[0].end_s <= start_s:
                self._stays.popleft()
            shares: dict[Cell | None, float] = {}
            references = {}
            for stay in self._stays:
                if stay.start_s >= end_s:
                    break
                share = (min(stay.end_s, end_s) - max(stay.start_s, start_s)) / (end_s - start_s)
                shares[stay.cell] = shares.get(stay.cell, 0) + share
                references[stay.cell] = stay.at_stock
            known = {cell: share for cell, share in shares.items() if cell}
            if shares.get(None, 0) < 0.01 and 0 < len(known) < MAX_UNKNOWNS / 2:
                known[self.idle] = max(0, 1 - sum(shares.values()))
                power_w = energy_j / (end_s - start_s)
                for cell in known:
                    self._admit(cell, references.get(cell), power_w, known)
                self._update(known, power_w)

    def _admit(self, cell: Cell, at_stock: Cell | None, power_w: float, in_use: dict[Cell, float]) -> None:
        if cell in self._unknowns:
            return
        if len(self._unknowns) >= MAX_UNKNOWNS:
            place, oldest = next((i, old) for i, old in enumerate(self._unknowns) if old not in in_use)
            del self._unknowns[oldest]
            self._mean = np.delete(self._mean, place)
            self._covariance = np.delete(np.delete(self._covariance, place, 0), place, 1)
        busy_w = power_w / (1 - 0.6 * in_use[self.idle])
        mean_w = cell.power_w or busy_w * (0.4 if cell is self.idle else 1)
        self._unknowns[cell] = at_stock
        self._mean = np.append(self._mean, mean_w)
        self._covariance = np.pad(self._covariance, (0, 1))
        self._covariance[-1, -1] = (min(cell.power_error * 2, 0.5) * mean_w) ** 2

    def _update(self, shares: dict[Cell, float], power_w: float) -> None:
        row = np.array([shares.get(cell, 0) for cell in self._unknowns])
        error = WINDOW_ERROR if row.max() > 0.95 else MIXED_WINDOW_ERROR
        spread = self._covariance @ row
        gain = spread / (row @ spread + (error * power_w) ** 2)
        self._mean += gain * (power_w - row @ self._mean)
        self._covariance -= np.outer(gain, spread)
        # What counts is the difference from the power at stock, from which a shared error, as idle power's, drops out.
        places, covariance = {cell: i for i, cell in enumerate(self._unknowns)}, self._covariance
        # Subjects that always share their windows cannot be told apart, but then it is their sum that decides.
        together = 4 * row @ covariance @ row if row[places[self.idle]] < 0.1 else math.inf
        for cell, i in places.items():
            variance, j = covariance[i, i], places.get(self._unknowns[cell] or self.idle, i)
            if cell is self._unknowns[cell] and (idle := places[self.idle]) != i:
                variance -= covariance[i, idle] ** 2 / max(covariance[idle, idle], 1e-12)
            elif i != j:
                variance = min(variance, variance + covariance[j, j] - 2 * covariance[i, j])
            if row[i] > 0.25:
                variance = min(variance, together)
            if self._mean[i] > 0:
                cell.power_w = float(self._mean[i])
                cell.power_error = max(min(math.sqrt(max(variance, 0)) / cell.power_w, cell.power_error), LEAST_ERROR)
