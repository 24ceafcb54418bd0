"""A GPU's energy over the job, and a thinned record of its clocks and power."""

from __future__ import annotations

import time

from clfreq.gpu import Gpu, Sample

MAX_POINTS = 2000


class Recorder:
    def __init__(self, gpu: Gpu, now_s: float) -> None:
        self.began_s, self.began_unix_s = now_s, time.time()
        self.points: list[tuple[float, Sample, object]] = []  # with whom the clocks were for
        self.integral_j = 0.0  # of the sampled power, for a GPU that has no energy counter
        self._gpu = gpu
        self._first_j = self._last_j = gpu.energy_j()
        self._sampled_s, self._power_w = now_s, gpu.sample().power_w
        self._every_s = 0.02

    @property
    def has_counter(self) -> bool:
        return self._first_j is not None

    def sample(self, now_s: float, subject: object) -> Sample:
        sample = self._gpu.sample()
        self.integral_j += (self._power_w or 0) * (now_s - self._sampled_s)
        self._sampled_s, self._power_w = now_s, sample.power_w
        if not self.points or now_s - self.began_s - self.points[-1][0] >= self._every_s:
            self.points.append((now_s - self.began_s, sample, subject))
        if len(self.points) > MAX_POINTS:
            self.points, self._every_s = self.points[::2], (now_s - self.began_s) / MAX_POINTS * 2
        return sample

    def read_energy_j(self) -> float:
        """From an arbitrary zero."""
        if self.has_counter:
            self._last_j = self._gpu.energy_j() or self._last_j
        return self.integral_j if self._last_j is None else self._last_j

    def totals(self) -> dict[str, object]:
        """As of the last readings. A counter that has not moved is no measurement."""
        window = {"began_unix_s": self.began_unix_s, "time_s": self._sampled_s - self.began_s}
        if self._first_j is not None and self._last_j is not None and self._last_j > self._first_j:
            counted = {"energy_j": self._last_j - self._first_j, "counter_j": [self._first_j, self._last_j]}
            return {**window, **counted, "energy_from": "counter"}
        sampled = {"energy_j": self.integral_j or None, "counter_j": None}
        return {**window, **sampled, "energy_from": "power" if self.integral_j else None}
