"""Which setting was in force when, and how long a switch takes on this GPU."""

from __future__ import annotations

import math
from collections import deque

from clfreq.core.clocks import Clocks
from clfreq.governor.card import STOCK

USUAL_SWITCH_S = 0.005
SWITCH_PRICE_S = 0.001  # taken to be lost to a switch, beyond its delay
LONGEST_SETTLING_S, LONGEST_SWITCH_S = 0.6, 2.0


class Timeline:
    def __init__(self) -> None:
        self.asked = STOCK  # the latest setting that the keeper has made
        self.switch_s = USUAL_SWITCH_S
        self._changes: deque[tuple[float, Clocks]] = deque([(-math.inf, STOCK)], maxlen=1024)
        self._costs: deque[float] = deque(maxlen=5)
        self._began_s = 0.0
        self._exact_s = 0.0  # the cost, once a clock was seen to arrive just where it was asked to
        self._sample: tuple[float, Clocks | None] = (0.0, None)
        self._before: Clocks | None = None

    @property
    def in_force(self) -> Clocks:
        return self._changes[-1][1]

    @property
    def is_settling(self) -> bool:
        return self.asked != self.in_force

    def switched(self, began_s: float, done_s: float, setting: Clocks) -> None:
        """The setter has returned. The clock may take longer."""
        if setting != self.asked:
            self.asked, self._began_s, self._before = setting, began_s, self._sample[1]
            self._sample = (done_s, self._before)

    def sampled(self, now_s: float, reached: Clocks | None) -> None:
        """A setting is in force once the clock has moved. One that moves nothing is, after a while."""
        last_s, self._sample = self._sample[0], (now_s, reached)
        if not self.is_settling:
            return
        at_s = max((last_s + now_s) / 2, self._changes[-1][0])
        took_s, is_exact = at_s - self._began_s, reached == self.asked != self._before
        # A power cap, or an idle spell, also moves the clock. That is not taken for a switch which is not yet due.
        moved = is_exact or reached is None or (reached != self._before and took_s >= 0.7 * self._exact_s)
        if moved or took_s > min(LONGEST_SETTLING_S, 2 * self.switch_s + 0.02 if self._costs else math.inf):
            self._changes.append((at_s, self.asked))
        if is_exact or (moved and not self._exact_s):
            if is_exact and not self._exact_s:
                self._costs.clear()
            self._costs.append(min(max(took_s, 1e-4), LONGEST_SWITCH_S))
            self.switch_s = sorted(self._costs)[len(self._costs) // 2]
            self._exact_s = self.switch_s if is_exact else 0

    def split(self, start_s: float, end_s: float) -> list[tuple[Clocks, float, float]]:
        parts = []
        for at_s, setting in reversed(self._changes):
            if at_s < end_s or at_s <= start_s:
                parts.append((setting, max(at_s, start_s), end_s))
                end_s = at_s
            if at_s <= start_s:
                break
        return parts[::-1]
