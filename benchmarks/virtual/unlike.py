"""Made-up GPUs whose curves break what the model has learned from NVIDIA's, each in its own way.

They have the sensors of AMD's and Intel's cards, and none has counters of utilisation.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from clfreq.core.clocks import NO_MEMORY_CLOCK, ClockTable
from clfreq.core.features import shares
from clfreq.model import default
from clfreq.model.curve import Floats
from virtual.world import App, Sensor, World

# The share of the stock clock below which each follows the core clock, and what its source shows.
KERNELS = {
    "copy": (0.35, {"gl_access": 4, "int_add": 2}),
    "stencil": (0.6, {"gl_access": 6, "int_add": 8, "float_add": 6, "float_mul": 2}),
    "sparse": (0.8, {"gl_access": 5, "int_add": 9, "int_mul": 2, "float_mul": 2, "float_add": 2}),
    "tiles": (1.1, {"gl_access": 1, "loc_access": 16, "float_add": 16, "float_mul": 16}),
    "hash": (3.0, {"gl_access": 1, "int_add": 60, "int_bw": 120}),
}


@dataclass(frozen=True)
class Chip:
    clocks_mhz: range | tuple[int, ...]
    sensor: Sensor
    fixed_w: float  # whatever the clock
    core_w: float  # at stock
    least_volts: float  # as a share of those at stock
    volts_rise_from: float  # this share of the stock clock
    reaches_mhz: int | None = None  # under load, where that is below its highest setting
    bandwidth_follows_core: float = 0.0  # as a power of the clock
    cliff: float = 0.0  # below this share of the stock clock, everything takes half as long again

    def power_w(self, core: Floats, busy: Floats | float) -> Floats:
        rise = np.maximum(core - self.volts_rise_from, 0) / (1 - self.volts_rise_from)
        volts = self.least_volts + (1 - self.least_volts) * rise**2
        return self.fixed_w + self.core_w * volts**2 * (0.4 * core + 0.6 * busy)


CHIPS = {
    "steep voltage, and a maximum that it never reaches": Chip(
        range(500, 2951, 50), "power", 70, 260, 0.62, 0.55, 2450
    ),
    "flat voltage, so that stock is best": Chip(range(300, 2001, 50), "counter", 150, 70, 0.98, 0.5),
    "bandwidth that follows the core clock": Chip(range(300, 2451, 50), "counter", 18, 45, 0.7, 0.4, None, 0.7),
    "a cliff in speed": Chip(range(500, 2101, 50), "power", 120, 380, 0.75, 0.5, cliff=0.78),
    "eight levels": Chip((300, 600, 900, 1145, 1215, 1257, 1300, 1366), "power", 45, 120, 0.7, 0.6),
    "no power reading": Chip(range(100, 1301, 50), "none", 5, 14, 0.62, 0.3),
    "no power reading, and flat voltage": Chip(range(100, 1301, 50), "none", 12, 7, 0.98, 0.5),
}


def _world(name: str, chip: Chip) -> World:
    table = ClockTable.of(name, "unknown", {NO_MEMORY_CLOCK: chip.clocks_mhz})
    cores_mhz = np.array(table.cores[NO_MEMORY_CLOCK])
    reached = np.minimum(np.arange(len(cores_mhz)), np.searchsorted(cores_mhz, chip.reaches_mhz or cores_mhz[-1]))
    core = cores_mhz[reached] / cores_mhz[reached[-1]]
    apps = []
    for kernel, (slows_below, counts) in KERNELS.items():
        time_s = (core ** (-8 * chip.bandwidth_follows_core) + (slows_below / core) ** 8) ** (1 / 8)
        time_s *= np.where(core < chip.cliff, 1.5, 1) / time_s[-1]
        energy_j = time_s * chip.power_w(core, min(slows_below, 1) / time_s)
        apps.append(App(kernel, time_s.tolist(), energy_j.tolist(), reached.tolist(), shares(counts)))
    return World(name, table, apps, (0.6 * chip.power_w(core, 0)).tolist(), default.embedded(), sensor=chip.sensor)


def worlds() -> list[World]:
    return [_world(name, chip) for name, chip in CHIPS.items()]
