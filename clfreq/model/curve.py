"""What a model predicts for one kernel on one GPU."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from clfreq.clocks import ClockTable

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]


@lru_cache(maxsize=64)
def grid(table: ClockTable) -> Floats:
    """The table's pairs as rows of core and memory MHz."""
    return np.array(table.pairs, dtype=float)


@lru_cache(maxsize=64)
def stock_index(table: ClockTable) -> int:
    return table.pairs.index(table.stock)


@dataclass(frozen=True)
class Curve:
    """Speedup and energy relative to stock, one value for each of ``table.pairs``."""

    table: ClockTable
    speedup: Floats
    energy: Floats
    basis: str  # trained, extrapolated or measured

    def with_host(self, host_share: float) -> Curve:
        """Count in the rest of the node, which draws ``host_share`` times the GPU's power at stock."""
        return replace(self, energy=(self.energy + host_share / self.speedup) / (1 + host_share))
