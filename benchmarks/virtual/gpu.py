"""A GPU in virtual time: a slow switch, the readings that NVML gives, and exact accounts that no governor sees."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping
from random import Random
from typing import NamedTuple

from clfreq.core.clocks import Clocks
from virtual.world import SLEEP_AFTER_S, App, World

SETTER_S = 0.0045  # the call returns after this; the rest of a switch's cost passes unannounced
STALL_S = 0.001  # no work is done for this long when a switch takes effect
COUNTER_S, UTILISATION_S = 0.10001, 0.20002  # the GPU's clock drifts against the host's
SENSOR_S = 0.025  # over which even NVML's instant power is a mean
COUNTER_NOISE = 0.015  # of each move
WANDER, WANDER_S = 0.005, 5.0  # a slow error of the counter
UTILISATION_NOISE = 0.003  # rounding to whole percents adds up to 1.5% at a third, and 8% at 6%
SHARED_TIME, SHARED_ENERGY = 2.0, 2.6  # factors on a kernel while another job has half of the GPU


class Work(NamedTuple):
    """What a queue does next: kernels, a transfer, or nothing."""

    parts: tuple[tuple[App, float], ...]  # applications with their seconds at stock; none unless it is kernels
    stock_s: float  # the progress that it makes
    traffic_s: float = 0.0  # memory utilisation times seconds
    power_factor: float = 1.0

    @classmethod
    def of(cls, seconds: Mapping[App, float], time_factor: float = 1.0, power_factor: float = 1.0) -> Work:
        parts = tuple((app, stock_s * time_factor) for app, stock_s in seconds.items())
        traffic_s = sum(app.memory_utilisation * stock_s for app, stock_s in seconds.items())
        return cls(parts, sum(seconds.values()), traffic_s, power_factor)


TRANSFER, NOTHING = Work((), 1.0), Work((), 0.0)  # a second of each


class VirtualGpu:
    def __init__(
        self, world: World, switch_s: float, seed: int = 0, shared_s: tuple[float, float] = (math.inf, math.inf)
    ) -> None:
        self.world, self.table, self.switch_s = world, world.table, switch_s
        self.now_s = self.counter_j = self.memory_utilisation = self.busy_share = 0.0
        self.power_w = min(world.idle_w)
        self.asked: Clocks | None = None
        self.setting: Clocks | None = None  # what is in force
        self.sleeps_when_set = False  # as under application clocks; a lock keeps an idle GPU awake
        self.history: list[tuple[float, Clocks | None]] = []  # when each switch took effect
        # The exact accounts.
        self.energy_j = self.busy_s = self.progress_s = self.traffic_s = 0.0
        self.running = NOTHING
        self._shared_s, self._random = shared_s, Random(f"readings {seed}")
        self._pair = world.stock
        self._worked_s = -math.inf
        self._switches: deque[tuple[float, Clocks | None]] = deque()
        self._count_s, self._counted_j, self._wander = self._random.random() * COUNTER_S, 0.0, 0.0
        self._refreshed_busy_s = 0.0
        self._refresh_s, self._fresh_traffic_s = self._random.random() * UTILISATION_S, 0.0

    # What a governor may use.

    @property
    def reached(self) -> Clocks:
        if self.running.parts:
            return self.table.pairs[self.running.parts[0][0].reached[self._pair]]
        return self.table.pairs[0 if self._is_asleep() else self._pair]

    @property
    def is_shared(self) -> bool:
        return self._shared_s[0] <= self.now_s < self._shared_s[1]

    def ask(self, clocks: Clocks | None) -> float:
        """None is stock. Returns when the setter does. The switch's cost begins when the one before it is done."""
        begins_s = self._switches[-1][0] if self._switches else self.now_s
        self.asked = clocks
        self._switches.append((begins_s + self.switch_s, clocks))
        return self.now_s + min(SETTER_S, self.switch_s)

    # What the player uses.

    def lock(self, clocks: Clocks | None) -> None:
        """At once, and for free."""
        self._pair = self.world.stock if clocks is None else self.table.pairs.index(clocks)
        self.setting = clocks

    def _is_asleep(self) -> bool:
        if self.running.stock_s or self.now_s < self._worked_s + SLEEP_AFTER_S:
            return False
        return self.setting is None or self.sleeps_when_set

    @property
    def idle_w(self) -> float:
        return min(self.world.idle_w) if self._is_asleep() else self.world.idle_w[self._pair]

    def cost(self, work: Work) -> tuple[float, float]:
        """The seconds and joules that it would take now, with the GPU to itself."""
        if not work.parts:
            return 1.0, self.idle_w
        pair, time_s, energy_j = self._pair, 0.0, 0.0
        for app, stock_s in work.parts:
            time_s += stock_s * app.time_s[pair]
            energy_j += stock_s * app.energy_j[pair]
        if self._shared_s[0] <= self.now_s < self._shared_s[1]:
            return SHARED_TIME * time_s, SHARED_ENERGY * energy_j * work.power_factor
        return time_s, energy_j * work.power_factor

    def pass_time(self, until_s: float, power_w: float, progress_s: float, traffic_s: float) -> None:
        seconds = until_s - self.now_s
        self.now_s = until_s
        self.power_w += (power_w - self.power_w) * (seconds / SENSOR_S if seconds < SENSOR_S else 1)
        self.energy_j += seconds * power_w
        if self.running.stock_s:
            self.busy_s += seconds
            self.progress_s += progress_s
            self.traffic_s += traffic_s
            self._fresh_traffic_s += traffic_s
            self._worked_s = until_s

    @property
    def due_s(self) -> float:
        """When something next changes by itself."""
        due_s = min(self._count_s, self._refresh_s, self._switches[0][0] if self._switches else math.inf)
        if self.now_s < (sleeps_s := self._worked_s + SLEEP_AFTER_S) < due_s:
            return sleeps_s
        return due_s

    def attend(self) -> None:
        """Make the changes that are due."""
        if self._switches and self.now_s >= self._switches[0][0]:
            self.lock(self._switches.popleft()[1])
            self.history.append((self.now_s, self.setting))
            if self.running.parts:
                self.pass_time(self.now_s + STALL_S, self.idle_w, 0.0, 0.0)
        if self.now_s >= self._count_s:
            self._wander += self._random.gauss(0, WANDER * (2 * COUNTER_S / WANDER_S) ** 0.5)
            self._wander *= 1 - COUNTER_S / WANDER_S
            error = self._random.gauss(self._wander, COUNTER_NOISE)
            self.counter_j += (self.energy_j - self._counted_j) * (1 + error)
            self._counted_j, self._count_s = self.energy_j, self._count_s + COUNTER_S
        if self.now_s >= self._refresh_s:
            level = self._fresh_traffic_s / UTILISATION_S * self._random.gauss(1, UTILISATION_NOISE)
            self.memory_utilisation = min(round(level, 2), 1.0)
            self.busy_share = min(round((self.busy_s - self._refreshed_busy_s) / UTILISATION_S, 2), 1.0)
            self._refreshed_busy_s = self.busy_s
            self._fresh_traffic_s, self._refresh_s = 0.0, self._refresh_s + UTILISATION_S
