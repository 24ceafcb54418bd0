"""A GPU in virtual time, with a slow switch, a noisy energy counter, and a driver that it wakes when asked to."""

from __future__ import annotations

import math
import random
from collections import deque
from collections.abc import Sequence

from clfreq.core.clocks import Clocks
from clfreq.governor.card import STOCK
from replay.stream import Outcome, Step, Stream
from replay.world import SLEEP_AFTER_S, App, World

STALL_S = 0.001  # no work is done for this long when a switch takes effect
COUNTER_S = 0.10001  # the GPU's clock drifts against the host's
TIME_NOISE, POWER_NOISE = 0.01, 0.015  # of each step's length, and of each move of the counter
WANDER, WANDER_S = 0.005, 5.0  # a slow error of the counter, as temperature would cause


class Driver:
    """Whatever sets the clocks. This one leaves them at stock."""

    wake_s = math.inf

    def wake(self, device: Device) -> None:
        """Called at ``wake_s``, which it must move on."""

    def started(self, device: Device, step: Step) -> None:
        """The step's watched launch has begun."""

    def ended(self, device: Device, step: Step) -> None:
        """It is over."""


class Device:
    def __init__(self, world: World, switch_s: float, driver: Driver, seed: int) -> None:
        self.world, self.switch_s, self.driver, self.random = world, switch_s, driver, random.Random(seed)
        self.now_s = self.energy_j = self.counter_j = self.busy_s = self.queued_s = 0.0
        self.asked = self.setting = STOCK
        self.history: list[tuple[float, Clocks]] = []  # when each switch took effect
        self.stranger_s = (math.inf, math.inf)  # between these times, another job takes half of the GPU
        self._index, self._app = world.stock, world.asleep
        self._pending: deque[tuple[float, Clocks]] = deque()
        self._count_s, self._counted_j, self._wander = self.random.random() * COUNTER_S, 0.0, 0.0

    @property
    def reached(self) -> Clocks:
        return self.world.table.pairs[self._app.reached[self._index]]

    @property
    def is_shared(self) -> bool:
        return self.stranger_s[0] <= self.now_s < self.stranger_s[1]

    def ask(self, setting: Clocks) -> None:
        """Takes effect after the switch's cost, which begins when the one before it is done."""
        self.asked = setting
        self._pending.append(((self._pending[-1][0] if self._pending else self.now_s) + self.switch_s, setting))

    def _attend(self) -> None:
        if self.now_s >= self._count_s:
            self._wander += self.random.gauss(0, WANDER * (2 * COUNTER_S / WANDER_S) ** 0.5)
            self._wander *= 1 - COUNTER_S / WANDER_S
            error = self.random.gauss(self._wander, POWER_NOISE)
            self.counter_j += (self.energy_j - self._counted_j) * (1 + error)
            self._counted_j, self._count_s = self.energy_j, self._count_s + COUNTER_S
        if self._pending and self.now_s >= self._pending[0][0]:
            self.setting = self._pending.popleft()[1]
            self._index = self.world.stock if self.setting == STOCK else self.world.table.pairs.index(self.setting)
            self.history.append((self.now_s, self.setting))
            if self._app not in (self.world.idle, self.world.asleep):
                self.now_s += STALL_S
                self.energy_j += STALL_S * self.world.idle_w[self._index]
        if self.now_s >= self.driver.wake_s:
            self.driver.wake(self)

    def _go(self, parts: Sequence[tuple[App, float]], left: float, busy: float = 1.0) -> None:
        """Do ``left`` times this mixture of applications and their seconds at stock."""
        self._app = parts[0][0]
        while left > 0:
            time_s = energy_j = 0.0
            for app, stock_s in parts:
                if app is self.world.asleep and self.setting != STOCK:
                    app = self._app = self.world.idle
                time_s += stock_s * app.time_s[self._index]
                energy_j += stock_s * app.energy_j[self._index]
            if busy and self.is_shared:
                time_s, energy_j = 2 * time_s, 2.6 * energy_j
            stop_s = min(self._count_s, self.driver.wake_s, self._pending[0][0] if self._pending else math.inf)
            done = min(left, max(stop_s - self.now_s, 0) / time_s)
            self.energy_j += done * energy_j
            self.busy_s += done * time_s * busy
            self.now_s += done * time_s
            if (left := left - done) > 0:
                self.now_s = max(self.now_s, stop_s)
                self._attend()

    def pause(self, seconds: float) -> None:
        if seconds > 0:
            self._go([(self.world.idle, 1)], min(seconds, SLEEP_AFTER_S), 0)
            if seconds > SLEEP_AFTER_S:
                self._go([(self.world.asleep, 1)], seconds - SLEEP_AFTER_S, 0)
            self.queued_s = self.now_s

    def run(self, step: Step, stretch: float) -> None:
        if step.bag:
            parts = [(call.app, call.stock_s * count) for call, count in step.bag]
            work_s = sum(seconds for _, seconds in parts)
            self._go([*parts, (self.world.idle, step.bag_pauses_s)], stretch, work_s / (work_s + step.bag_pauses_s))
            if step.bag_pauses_s:
                self.queued_s = self.now_s
        self.pause(step.pause_s)
        self.driver.started(self, step)
        self._go([(step.call.app, step.call.stock_s)], stretch)
        self.driver.ended(self, step)


def play(stream: Stream, devices: Sequence[Device]) -> Outcome:
    """The noise in a rank's durations sums to nothing, so the outcome compares with those that are calculated."""
    stretches = []
    for device, steps in zip(devices, stream.steps, strict=True):
        weights = [step.stock_s for step in steps] * stream.rounds
        noise = [device.random.gauss(1, TIME_NOISE) for _ in weights]
        mean = sum(w * n for w, n in zip(weights, noise, strict=True)) / sum(weights)
        stretches.append(iter([n / mean for n in noise]))
    for _ in range(stream.rounds):
        for device, steps, stretch in zip(devices, stream.steps, stretches, strict=True):
            for step in steps:
                device.run(step, next(stretch))
        met_s = max(device.now_s for device in devices)
        for device in devices:
            device.pause(met_s - device.now_s)
    energy_j = sum(device.energy_j + stream.host_w * met_s for device in devices)
    return Outcome(energy_j, met_s, sum(len(device.history) for device in devices))
