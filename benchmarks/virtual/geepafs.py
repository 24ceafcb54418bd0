"""The method of GEEPAFS (Zhang and co-authors), written from its description. It knows nothing of kernels or phases.

Every 15 s it steps through four core clocks and back, takes memory utilisation for speed, fits two lines, and sets the
most efficient clock within its limit. Where the description is silent, the choice is the one that serves it better.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.model.curve import Floats
from virtual.gpu import STALL_S, VirtualGpu
from virtual.outcome import Outcome
from virtual.player import play
from virtual.program import Program
from virtual.shim import Delivery

PERIOD_S, STEP_S = 15.0, 0.2  # between two probes, and at each clock of one
LOWEST, CLOCKS = 0.62, 4  # the first clock of a probe as a share of the top one, and how many it has
POLL_S = 0.05  # while a probe waits for the GPU to have work
KNEES = 9  # places tried for the two lines to meet, from the second clock to the last but one


class Reading(NamedTuple):
    memory_utilisation: float
    busy_share: float
    power_w: float


class NvmlReadings:
    """Utilisations are in whole percents and lag, and power is that of the moment."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def begin(self) -> None:
        """NVML's periods are its own."""

    def read(self) -> Reading:
        return Reading(self._gpu.memory_utilisation, self._gpu.busy_share, self._gpu.power_w)


class ExactReadings:
    """The true means since ``begin``, which no real GPU gives."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self.begin()

    def _totals(self) -> Floats:
        return np.array([self._gpu.now_s, self._gpu.traffic_s, self._gpu.busy_s, self._gpu.energy_j])

    def begin(self) -> None:
        self._began = self._totals()

    def read(self) -> Reading:
        seconds, *totals = self._totals() - self._began
        return Reading(*(total / seconds for total in totals))


def _two_lines(probed_mhz: Floats, speeds: Floats, at_mhz: Floats) -> Floats:
    """The fit's values at these clocks. The upper line is never the steeper one."""

    def terms(mhz: Floats, knee_mhz: float) -> Floats:
        return np.column_stack((np.ones_like(mhz), mhz - at_mhz[-1], np.maximum(mhz - knee_mhz, 0)))

    inner_mhz = np.unique(probed_mhz)[1:-1]
    knees_mhz = np.linspace(inner_mhz[0], inner_mhz[-1], KNEES).tolist() if len(inner_mhz) else []
    fits = []
    for knee_mhz in (np.inf, *knees_mhz):  # the first is a single line
        weights = np.linalg.lstsq(terms(probed_mhz, knee_mhz), speeds, rcond=None)[0]
        if knee_mhz == np.inf or weights[-1] < 0:
            scatter = float(np.std(terms(probed_mhz, knee_mhz) @ weights - speeds))
            fits.append((terms(at_mhz, knee_mhz) @ weights, scatter))
    return min(fits, key=lambda fit: fit[1])[0]


class Geepafs:
    """For one GPU. Its probes end at stock, since the limit is against that, and it knows how long a switch takes."""

    def __init__(self, gpu: VirtualGpu, limit: float | None, host_w: float, is_exact: bool) -> None:
        self._gpu, self._limit, self._host_w = gpu, limit, host_w
        self._readings = ExactReadings(gpu) if is_exact else NvmlReadings(gpu)
        table, stock = gpu.table, gpu.table.stock
        cores = table.cores[stock.mem_mhz]
        lowest_mhz = max(LOWEST * cores[-1], cores[0])
        probed = [table.nearest(round(mhz)).core_mhz for mhz in np.linspace(lowest_mhz, stock.core_mhz, CLOCKS)]
        self._probed_mhz = np.array(probed + probed[::-1], float)
        self._cores_mhz = np.array([mhz for mhz in cores if probed[0] <= mhz <= stock.core_mhz], float)
        self._wakes_s = self._life()
        self.wake_s = 0.0

    def hear(self, messages: Delivery) -> None:
        """It is told nothing."""

    def wake(self) -> None:
        self.wake_s = next(self._wakes_s)

    def _life(self) -> Iterator[float]:
        """Each time is slept until."""
        while True:
            yield from self._wait_for_work()
            began_s = self._gpu.now_s
            yield from self._probe()
            yield began_s + PERIOD_S - POLL_S

    def _wait_for_work(self) -> Iterator[float]:
        while True:
            self._readings.begin()
            yield self._gpu.now_s + POLL_S
            if self._readings.read().busy_share:
                return

    def _probe(self) -> Iterator[float]:
        """Each clock is read while it is in force, though the next may have been asked for by then."""
        gpu, readings = self._gpu, []
        step_s, agenda = max(STEP_S, gpu.switch_s), []
        for step, mhz in enumerate(self._probed_mhz):
            asks_s = gpu.now_s + step * step_s
            holds_s = asks_s + gpu.switch_s
            agenda += [(asks_s, "ask", mhz), (holds_s + 2 * STALL_S, "begin", mhz)]
            agenda += [(holds_s + step_s - STALL_S, "read", mhz)]
        for at_s, act, mhz in sorted(agenda):
            yield at_s
            if act == "ask":
                self._ask(mhz)
            elif act == "begin":
                self._readings.begin()
            else:
                readings.append(self._readings.read())
        self._ask(self._choice_mhz(readings))

    def _ask(self, core_mhz: float) -> None:
        stock = self._gpu.table.stock
        wish = None if core_mhz == stock.core_mhz else Clocks(int(core_mhz), stock.mem_mhz)
        if wish != self._gpu.asked:
            self._gpu.ask(wish)

    def _speeds(self, utilisations: Floats, busy_shares: Floats) -> Floats:
        """At each core clock, against stock. Without traffic, the busy time is taken to follow the clock in full."""
        fitted = _two_lines(self._probed_mhz, utilisations, self._cores_mhz)
        if fitted.min() > 0:
            return np.asarray(fitted / fitted[-1])
        return np.asarray(1 / (1 + busy_shares.max() * (self._cores_mhz[-1] / self._cores_mhz - 1)))

    def _choice_mhz(self, readings: Sequence[Reading]) -> float:
        utilisations, busy_shares, powers_w = np.array(readings).T
        speeds, probed_mhz = self._speeds(utilisations, busy_shares), np.unique(self._probed_mhz)
        means_w = [powers_w[self._probed_mhz == mhz].mean() for mhz in probed_mhz]
        efficiencies = speeds / (np.interp(self._cores_mhz, probed_mhz, means_w) + self._host_w)
        least_speed = 0 if self._limit is None else 1 / (1 + self._limit)
        return float(self._cores_mhz[np.where(speeds >= least_speed, efficiencies, 0).argmax()])


def play_geepafs(program: Program, limit: float | None, switch_s: float, seed: int, is_exact: bool) -> Outcome:
    def daemon_for(gpu: VirtualGpu) -> Geepafs:
        gpu.sleeps_when_set = True
        return Geepafs(gpu, limit, program.host_w, is_exact)

    return play(program, switch_s, seed, daemon_for, has_shim=False)
