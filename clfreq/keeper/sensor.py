"""Reads a GPU for the metrics, in a thread of its own, so that a slow reading holds up no lease.

It reads only while the GPU is leased. Each reading of an idle card would put off its sleep.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import NamedTuple

from clfreq.gpu import Gpu, GpuError, Sample
from clfreq.keeper.tally import NO_SAMPLE, Tally

EVERY_S = 1.0
IMPOSSIBLE_W = 5000.0  # a counter that gains more has jumped


class Reading(NamedTuple):
    at_s: float
    sample: Sample
    counter_j: float | None


def used_j(before: Reading, after: Reading) -> float | None:
    """By the counter. Where that is missing, stands or jumps, by the power."""
    passed_s = after.at_s - before.at_s
    if before.counter_j is not None and after.counter_j is not None:
        counted_j = after.counter_j - before.counter_j
        if 0 < counted_j < IMPOSSIBLE_W * passed_s:
            return counted_j
    powers_w = [one.sample.power_w for one in (before, after) if one.sample.power_w]
    return passed_s * sum(powers_w) / len(powers_w) if powers_w else None


class Sensor:
    def __init__(self, gpu: Gpu, tally: Tally) -> None:
        self.is_following = False  # a lease, up to the first reading after its end
        self._gpu, self._tally = gpu, tally
        self._is_stopping = threading.Event()
        self._in_driver = threading.Lock()
        tally.was_leased.clear()
        threading.Thread(target=self._run, name=f"sensor {gpu.uuid}", daemon=True).start()

    def stop(self) -> bool:
        """Never waits. False if a reading is still under way, from under which the driver must not be closed."""
        self._is_stopping.set()
        self._tally.was_leased.set()
        return not self._in_driver.locked()

    def _run(self) -> None:
        while not self._is_stopping.is_set() and self._tally.was_leased.wait():
            self.is_following = True
            try:
                self._follow()
            finally:
                self.is_following = False

    def _follow(self) -> None:
        before = self._read()
        while not self._is_stopping.wait(EVERY_S):
            after = self._read()
            self._tally.was_leased.clear()
            is_leased = self._tally.figures().state.leases
            sample = after.sample if after and is_leased else NO_SAMPLE
            self._tally.add_reading(sample, used_j(before, after) if before and after else 0.0)
            if not is_leased:
                return
            before = after

    def _read(self) -> Reading | None:
        with self._in_driver, contextlib.suppress(GpuError):
            if not self._is_stopping.is_set() and not self._gpu.is_asleep():
                return Reading(time.monotonic(), self._gpu.sample(), self._gpu.energy_j())
        return None
