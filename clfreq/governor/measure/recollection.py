"""What an earlier run learned of a workload, and how far this run relies on it."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.clock_space import STOCK, ClockSpace
from clfreq.governor.measure.comparison import Comparison, Signal, disagree
from clfreq.governor.measure.profile import Learned
from clfreq.governor.measure.queues import Stretch
from clfreq.governor.measure.rates import Ratio

LEAST_ERROR = 0.006  # so that this run can overrule an earlier one
CHECKED_OVER_S = 0.04  # of launches at stock
SAME_DURATION, OTHER_DURATION = 0.035, 0.1  # by which they may differ from the remembered ones


class Trust(Enum):
    UNCHECKED = 1  # too little has run yet
    CONFIRMED = 2  # launches take as long as they did, so the slowdown limit relies on it too
    DOUBTED = 3  # it only guides the model
    REFUTED = 4


class Recollection:
    def __init__(self, learned: Learned, space: ClockSpace) -> None:
        cells = {cell.setting: cell for cell in learned.cells}
        at_stock = cells.pop(STOCK, None)
        self.trust = Trust.UNCHECKED
        self.stock_w = Ratio(at_stock.power_w, at_stock.power_error) if at_stock and at_stock.power_w else None
        self.comparisons: dict[Clocks, Comparison] = {}
        self._then_s = self._now_s = 0.0  # the same launches, as at stock
        for setting, cell in cells.items():
            if setting not in space.index:
                continue
            time, energy = Ratio(cell.time.value, max(cell.time.error, LEAST_ERROR)), None
            if self.stock_w and cell.power_w:
                error = max(time.error, cell.power_error)
                energy = Ratio(cell.power_w / self.stock_w.value * time.value, error)
            self.comparisons[setting] = Comparison(Signal.PROFILE, time, time, energy)

    def check_duration(self, stretch: Stretch, speedup: float) -> None:
        """The first launches show whether the work is still the same. ``speedup`` is that of the clocks they ran at."""
        for launch, number in stretch.counts:
            profile = launch.kind.profile
            self._then_s += number * (profile.stock_s * launch.size if profile else launch.recent_s * speedup)
        self._now_s += stretch.busy_s * speedup
        if self._then_s < CHECKED_OVER_S:
            return
        difference = abs(self._now_s / self._then_s - 1)
        if difference < SAME_DURATION:
            self.trust = Trust.CONFIRMED
        elif difference > OTHER_DURATION and stretch.last.is_long:  # short ones are timed too coarsely to be sure
            self.trust = Trust.REFUTED
        else:
            self.trust = Trust.DOUBTED

    def check_comparisons(self, measured: Mapping[Clocks, Comparison]) -> None:
        """It is refuted by another time at the same setting, or by a longer one at higher clocks."""
        for setting, then in self.comparisons.items():
            for other, now in measured.items():
                is_higher = other.core_mhz >= setting.core_mhz and other.mem_mhz >= setting.mem_mhz
                is_slower = is_higher and now.wall_time.value > then.wall_time.value + SAME_DURATION
                if (other == setting or is_slower) and disagree(now.wall_time, then.wall_time):
                    self.trust = Trust.REFUTED
