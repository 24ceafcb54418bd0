"""A made-up GPU with two made-up applications, for trying the governor where no sweeps are at hand."""

from __future__ import annotations

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.core.features import shares
from clfreq.model import default
from virtual.world import App, World

TABLE = ClockTable.of("Synthetic", "ampere", {1200: range(600, 1501, 60)})
CORE = np.array([pair.core_mhz for pair in TABLE.pairs]) / TABLE.top.core_mhz
VOLTS_SQUARED = (0.75 + 0.25 * np.maximum(CORE - 0.7, 0) / 0.3) ** 2


def app(name: str, slows_below: float, counts: dict[str, float], memory_utilisation: float) -> App:
    """Its time follows the core clock below this share of the top one."""
    time_s = (1 + (slows_below / CORE) ** 24) ** (1 / 24)
    time_s /= time_s[-1]
    power_w = 60 + VOLTS_SQUARED * (80 * CORE + 110 / time_s)
    return App(
        name, time_s.tolist(), (time_s * power_w).tolist(), list(range(len(CORE))), shares(counts), memory_utilisation
    )


MEMORY = app("memory", 0.5, {"gl_access": 3, "int_add": 2, "float_add": 1}, 0.8)
COMPUTE = app("compute", 2.0, {"gl_access": 1, "float_add": 30, "float_mul": 30}, 0.06)
WORLD = World("synthetic", TABLE, (MEMORY, COMPUTE), (25 + 30 * CORE * VOLTS_SQUARED).tolist(), default.embedded())
