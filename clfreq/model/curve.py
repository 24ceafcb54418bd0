"""What a model predicts for one kernel on one GPU."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from clfreq.core.clocks import ClockTable

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
INTERVAL_90 = 1.645  # standard deviations to each side


@lru_cache(maxsize=64)
def grid(table: ClockTable) -> Floats:
    """The table's pairs as rows of core and memory MHz."""
    return np.array(table.pairs, dtype=float)


@lru_cache(maxsize=64)
def stock_index(table: ClockTable) -> int:
    return table.pairs.index(table.stock)


@lru_cache(maxsize=64)
def least_speedup(table: ClockTable) -> Floats:
    """That of a kernel which follows whichever clock fell the most."""
    least: Floats = np.minimum((grid(table) / table.stock).min(axis=1), 1)
    return least


@dataclass(frozen=True)
class Curve:
    """Speedup and energy relative to stock, one value for each of ``table.pairs``."""

    table: ClockTable
    speedup: Floats
    energy: Floats
    basis: str  # trained, sparse, extrapolated or measured
    speedup_sd: Floats = field(default_factory=lambda: np.zeros(0))  # of the logarithm; zeros if not given
    energy_sd: Floats = field(default_factory=lambda: np.zeros(0))
    stock_power_w: float | None = None
    stock_time_ms: float | None = None
    drawn: Floats | None = None  # times and energies, with a row for each of some curves that are equally likely
    front: Mask | None = None  # the Pareto set, where a model has a rule of its own for it

    def __post_init__(self) -> None:
        for name in ("speedup_sd", "energy_sd"):
            if not getattr(self, name).size:
                object.__setattr__(self, name, np.zeros(len(self.speedup)))

    def with_host(self, host_share: float) -> Curve:
        """Count in the rest of the node, which draws ``host_share`` times the GPU's power at stock."""
        host = host_share / self.speedup
        total = self.energy + host
        sd = (self.energy * self.energy_sd + host * self.speedup_sd) / total  # the two errors mostly move together
        return replace(self, energy=total / (1 + host_share), energy_sd=sd, front=None)
