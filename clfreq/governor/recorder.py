"""A GPU's energy over the job, and a thinned record of its clocks and power."""

from __future__ import annotations

import time
from typing import NamedTuple

from clfreq.governor.measure.workload import Workload
from clfreq.gpu import Gpu, Sample

MAX_POINTS, FINEST_S = 2000, 0.02


class Point(NamedTuple):
    at_s: float
    sample: Sample
    workload: Workload | None


class Recorder:
    def __init__(self, gpu: Gpu, now_s: float) -> None:
        self.began_s, self.began_unix_s = now_s, time.time()
        self.points: list[Point] = []
        self.integral_j = 0.0  # of the sampled power, for a GPU that has no energy counter
        self._gpu = gpu
        self._first_j = self._last_j = gpu.energy_j()
        self._sampled_s, self._power_w = now_s, gpu.sample().power_w
        self._every_s = FINEST_S

    @property
    def has_counter(self) -> bool:
        return self._first_j is not None

    def sample(self, now_s: float, workload: Workload | None) -> Sample:
        sample = self._gpu.sample()
        self.integral_j += (self._power_w or 0) * (now_s - self._sampled_s)
        self._sampled_s, self._power_w = now_s, sample.power_w
        if not self.points or now_s - self.began_s - self.points[-1].at_s >= self._every_s:
            self.points.append(Point(now_s - self.began_s, sample, workload))
        if len(self.points) > MAX_POINTS:
            self.points, self._every_s = self.points[::2], (now_s - self.began_s) / MAX_POINTS * 2
        return sample

    def counted(self, energy_j: float | None) -> float:
        """Takes a reading of the counter. Returns the energy, from an arbitrary zero, by the best source."""
        if self.has_counter:
            self._last_j = energy_j or self._last_j
        return self.integral_j if self._last_j is None else self._last_j

    def totals(self) -> dict[str, object]:
        """As of the last readings. A counter that has not moved is no measurement."""
        window = {"began_unix_s": self.began_unix_s, "time_s": self._sampled_s - self.began_s}
        if self._first_j is not None and self._last_j is not None and self._last_j > self._first_j:
            counted = {"energy_j": self._last_j - self._first_j, "counter_j": [self._first_j, self._last_j]}
            return {**window, **counted, "energy_from": "counter"}
        sampled = {"energy_j": self.integral_j or None, "counter_j": None}
        return {**window, **sampled, "energy_from": "power" if self.integral_j else None}
