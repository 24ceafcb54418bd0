"""The memory in which live kernels find their curves and keep their accounts, and the power that follows from it."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import time
from pathlib import Path
from typing import Protocol

import numpy as np
import pyopencl as cl
from virtual.gpu import UTILISATION_S
from virtual.world import SLEEP_AFTER_S

from clfreq.gpu.simulated import LIBRARY, Simulation
from closed_loop.plan import KERNELS, Plan

# As in kernels.cl.
QUEUES, PAIRS, APPS = 4, 1024, 64
LAUNCH = np.dtype([(name, float) for name in ("app", "stock_cycles", "start", "end", "alone", "watt_cycles")])
HEADER = [
    ("side_by_side", float),
    ("pair_count", float),
    ("running", float, QUEUES),
    ("next", float, QUEUES),
    ("pairs", float, (PAIRS, 2)),
    ("curves", float, (APPS, PAIRS, 2)),
]


@functools.cache
def cycles_per_second() -> float:
    context = cl.create_some_context(interactive=False)
    queue, now = cl.CommandQueue(context), np.zeros(1, np.uint64)
    kernel = cl.Program(context, KERNELS.read_text()).build().cycles
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, 8)

    def reading() -> tuple[float, int, float]:
        """How long it took, the cycles, and the time."""
        before_s = time.monotonic()
        kernel(queue, (1,), None, buffer)
        cl.enqueue_copy(queue, now, buffer)
        after_s = time.monotonic()
        return after_s - before_s, int(now[0]), (before_s + after_s) / 2

    _, first, first_s = min(reading() for _ in range(20))
    time.sleep(0.3)
    _, last, last_s = min(reading() for _ in range(20))
    return (last - first) / (last_s - first_s)


class Wiring(Protocol):
    """How the board reaches a simulated GPU."""

    path: Path  # of a file whose first two words are the core and memory clocks under load

    def clocks(self) -> tuple[int, int]: ...

    def is_locked(self) -> bool:
        """So that it keeps its clocks while idle."""

    def draw(self, power_w: float, is_working: bool) -> None: ...

    def show_memory_utilisation(self, share: float) -> None: ...


class NvmlWiring:
    def __init__(self, simulation: Simulation) -> None:
        self.path, self._gpu = simulation.path, simulation.gpus[0]
        os.environ["_CLFREQ_SIMULATION"] = str(simulation.path)
        self._nvml = ctypes.CDLL(str(LIBRARY))
        if self._nvml.nvmlInit_v2():
            raise OSError(f"the simulated NVML cannot open {simulation.path}")

    def clocks(self) -> tuple[int, int]:
        return self._gpu.core_mhz, self._gpu.mem_mhz

    def is_locked(self) -> bool:
        return bool(self._gpu.lock_high_mhz)

    def draw(self, power_w: float, is_working: bool) -> None:
        self._nvml.clfreqSimulatedDraw(0, ctypes.c_double(power_w))

    def show_memory_utilisation(self, share: float) -> None:
        self._gpu.memory_utilisation_percent = round(100 * share)


class Board:
    """Call ``tick`` every few milliseconds while the program runs."""

    def __init__(self, plan: Plan, gpu: Wiring, path: Path) -> None:
        self._plan, self._world, self._gpu = plan, plan.program.world, gpu
        self._apps = list(dict.fromkeys(launch.call.app for launch in plan.launches))
        self._memory = np.memmap(path, np.dtype([*HEADER, ("launches", LAUNCH, len(plan.launches))]), "w+", shape=1)[0]
        self._fill()
        # From the first launch to the last one so far.
        self.energy_j = self.idle_j = self.idle_s = 0.0
        self._power_w = self._utilisation = self._traffic_s = 0.0
        self._ticked_s = self._refreshed_s = time.monotonic()
        self._worked_s, self._was_working = -math.inf, False
        self._resting_j = self._resting_s = 0.0  # since the last launch
        self._nearest = functools.cache(lambda *mhz: self._world.table.pairs.index(self._world.table.nearest(*mhz)))

    def _fill(self) -> None:
        memory, launches, pairs = self._memory, self._plan.launches, self._world.table.pairs
        memory["side_by_side"], memory["pair_count"] = self._plan.bursts[0].side_by_side, len(pairs)
        memory["next"] = np.searchsorted([launch.queue for launch in launches], range(QUEUES))
        memory["pairs"][: len(pairs)] = pairs
        for curve, app in zip(memory["curves"], self._apps, strict=False):
            curve[: len(pairs)] = np.column_stack((app.time_s, np.divide(app.energy_j, app.time_s)))
        memory["launches"]["app"] = [self._apps.index(launch.call.app) for launch in launches]
        memory["launches"]["stock_cycles"] = [launch.call.stock_s * cycles_per_second() for launch in launches]

    def read(self, name: str) -> np.ndarray:
        """One of the launches' accounts, in seconds or joules."""
        return np.array(self._memory["launches"][name]) / cycles_per_second()

    def tick(self) -> None:
        now_s = time.monotonic()
        self._count(now_s - self._ticked_s)
        self._ticked_s = now_s
        if now_s - self._refreshed_s >= UTILISATION_S:
            self._gpu.show_memory_utilisation(self._traffic_s / (now_s - self._refreshed_s))
            self._traffic_s, self._refreshed_s = 0.0, now_s
        apps = [self._apps[int(number) - 1] for number in self._memory["running"].tolist() if number]
        self._was_working = bool(apps)
        self._worked_s = now_s if apps else self._worked_s
        pair = self._nearest(*self._gpu.clocks())
        is_locked = self._gpu.is_locked() or pair != self._world.stock
        is_asleep = not is_locked and now_s - self._worked_s > SLEEP_AFTER_S
        idle_w = min(self._world.idle_w) if is_asleep else self._world.idle_w[pair]
        sharers = self._plan.queue_count if self._plan.bursts[0].side_by_side else len(apps)
        self._power_w = idle_w + sum((app.energy_j[pair] / app.time_s[pair] - idle_w) / sharers for app in apps)
        self._utilisation = sum(app.memory_utilisation / app.time_s[pair] / sharers for app in apps)
        self._gpu.draw(self._power_w, bool(apps))

    def _count(self, seconds: float) -> None:
        self._traffic_s += seconds * self._utilisation
        if self._was_working:
            self.energy_j += seconds * self._power_w + self._resting_j
            self.idle_j, self.idle_s = self.idle_j + self._resting_j, self.idle_s + self._resting_s
            self._resting_j = self._resting_s = 0.0
        elif self.energy_j:
            self._resting_j += seconds * self._power_w
            self._resting_s += seconds
