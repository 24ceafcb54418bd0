"""A GPU's energy over the job, and a thinned record of its clocks and power."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from clfreq.governor.energy import UNKNOWN, Count, Energy
from clfreq.governor.measure.workload import Workload
from clfreq.gpu import Gpu, GpuError, Sample

MAX_POINTS, FINEST_S = 2000, 0.02
ASLEEP = Sample(0, None, 0.0)


class Point(NamedTuple):
    at_s: float
    sample: Sample
    workload: Workload | None


class Recorder:
    def __init__(self, gpu: Gpu, now_s: Callable[[], float], note: Callable[[str], None]) -> None:
        self._gpu, self._now_s = gpu, now_s
        self.began_s, self.began_unix_s = now_s(), time.time()
        self.points: list[Point] = []
        self.energy = Energy(gpu.name, gpu.table.power_limit_w, self.read_counter(), note)
        self.energy.sampled(self.began_s, gpu.sample().power_w)
        self._every_s = FINEST_S

    def read_counter(self) -> Count:
        """From any thread."""
        began_s, energy_j = self._now_s(), self._gpu.energy_j()
        return Count(began_s, self._now_s(), energy_j)

    def sample(self, now_s: float, workload: Workload | None) -> Sample:
        if self._gpu.capabilities.may_sleep and self._gpu.is_asleep():
            sample = ASLEEP
            self.energy.slept(now_s)
        else:
            sample = self._gpu.sample()
            self.energy.sampled(now_s, sample.power_w)
        if not self.points or now_s - self.began_s - self.points[-1].at_s >= self._every_s:
            self.points.append(Point(now_s - self.began_s, sample, workload))
        if len(self.points) > MAX_POINTS:
            self.points, self._every_s = self.points[::2], (now_s - self.began_s) / MAX_POINTS * 2
        return sample

    def totals(self, now_s: float, is_lost: bool) -> dict[str, object]:
        """The report's keys, with fresh readings. What a GPU drew after it was lost is unknown."""
        energy = UNKNOWN
        with contextlib.suppress(GpuError):
            if not is_lost:
                self.sample(now_s, None)
                self.energy.counted(self.read_counter())
                energy = self.energy.totals()
        return {"began_unix_s": self.began_unix_s, "time_s": now_s - self.began_s, **energy}
