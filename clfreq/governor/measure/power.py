"""From an energy counter to the power of each workload at each setting."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from enum import Enum
from typing import NamedTuple

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.rates import Noise, Rates, Reading, Shares

PERIOD_S = 0.1  # a counter that moves more often is read as if it did not
AFTER_MOVE_S, LATEST_S = 0.025, 0.075  # when to read, and when it is too close to the next move to tell
SEARCH_EVERY_S = 0.01  # while looking for the moment at which it moves
MOVE_ERROR_S = 0.006  # of the moment that is found; it is the same in every window, so it does not average out
SEARCH_FOR_S, SEARCH_RETRY_S = 0.5, 2.0
SEARCH_AGAIN_S = 15.0  # the GPU's clock drifts against the host's
POWER_NOISE = Noise(first_guess=0.015, least=0.003, holds_s=3.0, tolerance=0.15)
MAX_UNKNOWNS = 96
UNEXPLAINED = 0.01  # the share of a window in which it may be unknown what ran
NEGLIGIBLE = 0.002  # of a window
AWAKE_S = 0.25  # of idling, after which a GPU that is not locked may lower its own clocks


class Idle(Enum):
    """Idle power is a mixture of these, whatever ran before."""

    AT_NO_CLOCK = 1
    AT_TOP_CLOCK = 2
    ASLEEP = 3


ASLEEP: dict[Hashable, float] = {Idle.ASLEEP: 1}


def idle_shares(setting: Clocks, table: ClockTable, share: float) -> dict[Hashable, float]:
    core_mhz, mem_mhz = table.stock if setting == STOCK else setting
    height = min((core_mhz / table.top.core_mhz) ** 2 * mem_mhz / table.top.mem_mhz, 1)
    return {Idle.AT_NO_CLOCK: share * (1 - height), Idle.AT_TOP_CLOCK: share * height}


class Window(NamedTuple):
    start_s: float
    end_s: float
    energy_j: float


class Search(NamedTuple):
    began_s: float
    read_s: float
    energy_j: float


class SteppingCounter:
    """Says when to read a counter that moves ten times a second, which costs 3 ms, and when that value stood."""

    lag_s = 0.0

    def __init__(self) -> None:
        self.read_at_s = -math.inf
        self._moved_s: float | None = None  # a moment at which it moved
        self._search: Search | None = None
        self._last: tuple[float, float] | None = None  # when it stood at which value

    @property
    def is_searching(self) -> bool:
        return self._moved_s is None or self._search is not None

    def reading(self, now_s: float, energy_j: float, periods: int) -> Window | None:
        """The window that this reading closes, if any. The next is to last ``periods``."""
        if self._moved_s is None or now_s - self._moved_s > SEARCH_AGAIN_S:
            self._look_for_a_move(now_s, energy_j)
            return None
        moves, late_s = divmod(now_s - self._moved_s, PERIOD_S)
        stood_s = self._moved_s + moves * PERIOD_S
        if not AFTER_MOVE_S / 2 <= late_s <= LATEST_S:
            self.read_at_s = stood_s + (PERIOD_S if late_s > LATEST_S else 0) + AFTER_MOVE_S
            return None
        self.read_at_s = stood_s + periods * PERIOD_S + AFTER_MOVE_S
        last, self._last = self._last, (stood_s, energy_j)
        if last and stood_s > last[0] and energy_j > last[1]:
            return Window(last[0], stood_s, energy_j - last[1])
        return None

    def hurry(self, now_s: float) -> None:
        """Read at the next move, since something new is being measured."""
        if self._moved_s is not None and not self._search and self.read_at_s > now_s:
            self.read_at_s -= (self.read_at_s - now_s) // PERIOD_S * PERIOD_S

    def _look_for_a_move(self, now_s: float, energy_j: float) -> None:
        before = self._search
        if not before or now_s - before.read_s > SEARCH_FOR_S:  # the GPU went idle during the search
            before = Search(now_s, now_s, energy_j)
        self._search, self.read_at_s = Search(before.began_s, now_s, energy_j), now_s + SEARCH_EVERY_S
        if energy_j != before.energy_j and now_s - before.read_s < 3 * SEARCH_EVERY_S:
            self._moved_s, self._search = (before.read_s + now_s) / 2, None
            self._last = self._moved_s, energy_j
            self.read_at_s = self._moved_s + PERIOD_S + AFTER_MOVE_S
        elif now_s - before.began_s > SEARCH_FOR_S:  # it is stuck, or we are too slow to catch it
            self._search, self.read_at_s = None, now_s + SEARCH_RETRY_S
            if self._moved_s is not None:  # it has hardly drifted, so the old moment serves until the next search
                self._moved_s += (now_s - self._moved_s) // PERIOD_S * PERIOD_S
                self.read_at_s = now_s


class FlowingCounter:
    """The same, for one whose value is that of the moment at which it is read."""

    is_searching = False

    def __init__(self, lag_s: float) -> None:
        self.read_at_s, self.lag_s = -math.inf, lag_s
        self._last: tuple[float, float] | None = None

    def reading(self, now_s: float, energy_j: float, periods: int) -> Window | None:
        self.read_at_s = now_s + periods * PERIOD_S
        last, self._last = self._last, (now_s, energy_j)
        return Window(last[0], now_s, energy_j - last[1]) if last and now_s > last[0] and energy_j > last[1] else None

    def hurry(self, now_s: float) -> None:
        if self._last:
            self.read_at_s = min(self.read_at_s, self._last[0] + PERIOD_S)


Counter = SteppingCounter | FlowingCounter


class Stay(NamedTuple):
    start_s: float
    end_s: float
    shares: Shares


class Power:
    """A window's energy is the sum of each occupant's time by its power. ``watts`` solves for the powers."""

    def __init__(self) -> None:
        self.watts = Rates(POWER_NOISE, MAX_UNKNOWNS)
        self._stays: deque[Stay] = deque(maxlen=5000)
        self._windows: deque[Window] = deque(maxlen=100)

    def stayed(self, start_s: float, end_s: float, shares: Shares) -> None:
        """In the order of time. A window that these do not cover is passed over."""
        self._stays.append(Stay(start_s, end_s, shares))

    def counted(self, window: Window) -> None:
        self._windows.append(window)

    def solve(self, known_until_s: float) -> bool:
        """Uses the windows whose occupants are all known by now. True if there was one."""
        has_read = False
        while self._windows and self._windows[0].end_s <= known_until_s:
            window = self._windows.popleft()
            seconds, shares = window.end_s - window.start_s, self._occupants(window)
            if sum(shares.values()) > 1 - UNEXPLAINED and len(shares) < MAX_UNKNOWNS / 2:
                power_w = window.energy_j / seconds
                self.watts.observe(Reading(shares, power_w, self._worth_s(window), window.end_s))
                has_read = True
        return has_read

    def _worth_s(self, window: Window) -> float:
        """A window counts for less if the power differs between its ends, since those are known only roughly."""
        seconds = window.end_s - window.start_s
        last = next((stay for stay in self._stays if stay.end_s >= window.end_s), self._stays[-1])
        first_w, last_w = self.watts.value(self._stays[0].shares), self.watts.value(last.shares)
        error = abs(first_w - last_w) * MOVE_ERROR_S / window.energy_j if first_w and last_w else 0
        return seconds / (1 + (error / POWER_NOISE.first_guess) ** 2)

    def _occupants(self, window: Window) -> dict[Hashable, float]:
        while self._stays and self._stays[0].end_s <= window.start_s:
            self._stays.popleft()
        shares: dict[Hashable, float] = {}
        for stay in self._stays:
            if stay.start_s >= window.end_s:
                break
            part = (min(stay.end_s, window.end_s) - max(stay.start_s, window.start_s)) / (window.end_s - window.start_s)
            for key, share in stay.shares.items():
                shares[key] = shares.get(key, 0) + part * share
        return {key: share for key, share in shares.items() if share > NEGLIGIBLE or isinstance(key, Idle)}
