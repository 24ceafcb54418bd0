"""The models of Fan, Cosenza and Juurlink: a linear SVR for speedup and an RBF SVR for energy, on numpy alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.core.features import FEATURES, shares
from clfreq.gpu.catalog import DATA, plain_name
from clfreq.model import store
from clfreq.model.curve import Curve, Floats, Mask, grid, least_speedup, stock_index
from clfreq.model.evidence import Evidence
from clfreq.model.pareto import pareto_set

KIND = "paper"
LEAST_POWER = 0.1  # of the power at stock; the RBF can stray below zero far from its training data


def scale_clocks(pairs: Floats, low: Floats, high: Floats) -> Floats:
    """Core and memory clocks mapped linearly onto [0, 1]."""
    return (pairs - low) / np.maximum(high - low, 1)


@dataclass(frozen=True, eq=False)
class PaperModel:
    """Both SVRs take the ten shares followed by the two scaled clocks."""

    gpu: str
    low: Floats  # the lowest and highest core and memory clocks of the training data
    high: Floats
    weights: Floats
    speedup_bias: float
    support: Floats
    duals: Floats
    energy_bias: float
    gamma: float

    def save(self, path: Path) -> None:
        store.save(path, KIND, {field.name: getattr(self, field.name) for field in fields(self)})

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> PaperModel:
        width = len(FEATURES) + 2
        return cls(
            gpu=str(arrays["gpu"]),
            low=arrays["low"].astype(float).reshape(2),
            high=arrays["high"].astype(float).reshape(2),
            weights=arrays["weights"].astype(float).reshape(width),
            speedup_bias=float(arrays["speedup_bias"]),
            support=arrays["support"].astype(float).reshape(arrays["duals"].size, width),
            duals=arrays["duals"].astype(float).ravel(),
            energy_bias=float(arrays["energy_bias"]),
            gamma=float(arrays["gamma"]),
        )

    def fitted_for(self, table: ClockTable) -> bool:
        return plain_name(self.gpu) == plain_name(table.name)

    def regress(self, features: Floats, table: ClockTable) -> tuple[Floats, Floats]:
        """The two SVRs' own outputs at each of the table's pairs."""
        layout = _layout(self, table)
        speedup = self.weights[:-2] @ features + layout.scaled @ self.weights[-2:] + self.speedup_bias
        # The RBF kernel is a product of a part for the shares and parts for the clocks, which are computed once.
        by_shares = np.exp(-self.gamma * np.square(self.support[:, :-2] - features).sum(axis=1))
        by_clocks = np.einsum(
            "ck,mk->cm", layout.by_core, layout.by_mem * np.bincount(layout.group, by_shares * self.duals)
        )
        return speedup, by_clocks[layout.core_index, layout.mem_index] + self.energy_bias

    def predict(self, evidence: Evidence, table: ClockTable, draws: int = 0) -> Curve:
        """From the ten shares alone, taken as equal where they are unknown. The method states no uncertainty."""
        counts = shares(evidence.shares or dict.fromkeys(FEATURES, 1))
        speedup, energy = self.regress(np.array(list(counts.values())), table)
        stock, layout = stock_index(table), _layout(self, table)
        speedup = speedup / max(speedup[stock], 0.1) * layout.shortfall / layout.shortfall[stock]
        energy = energy / max(energy[stock], 0.1) / layout.shortfall * layout.shortfall[stock]
        # No kernel gains or loses more speed than the clock that changed the most.
        speedup = np.clip(speedup, least_speedup(table), layout.most_speedup)
        energy = np.maximum(energy, LEAST_POWER / speedup)
        speedup[stock] = energy[stock] = 1
        basis = "trained" if self.fitted_for(table) else "extrapolated"
        return Curve(table, speedup, energy, basis, front=_front(speedup, energy, table))


def sparse_memory(table: ClockTable) -> int | None:
    """The lowest memory clock, if it has under two thirds of the core clocks of the best covered one."""
    lowest = min(table.cores)
    return lowest if 3 * len(table.cores[lowest]) < 2 * max(map(len, table.cores.values())) else None


def _front(speedup: Floats, energy: Floats, table: ClockTable) -> Mask | None:
    """The paper's rule: a sparse lowest memory clock is not modelled, and its top core clock is in the Pareto set."""
    lowest = sparse_memory(table)
    if lowest is None or lowest == table.stock.mem_mhz:
        return None
    count = len(table.cores[lowest])
    return np.concatenate((np.arange(count) == count - 1, pareto_set(speedup[count:], energy[count:])))


@dataclass(frozen=True)
class _Layout:
    """All that a prediction needs which depends on the GPU and not on the kernel."""

    scaled: Floats
    shortfall: Floats  # below the trained range a kernel is taken to slow down with the clock, at the same power
    most_speedup: Floats
    group: np.typing.NDArray[np.intp]  # support vectors with the same clocks share a column of by_core and by_mem
    by_core: Floats
    by_mem: Floats
    core_index: np.typing.NDArray[np.intp]
    mem_index: np.typing.NDArray[np.intp]


@lru_cache(maxsize=16)
def _layout(model: PaperModel, table: ClockTable) -> _Layout:
    pairs = grid(table)
    own = pairs if model.fitted_for(table) else pairs / table.top * model.high
    inside = np.clip(own, model.low, model.high)
    scaled = scale_clocks(inside, model.low, model.high)
    centres, group = np.unique(model.support[:, -2:], axis=0, return_inverse=True)
    cores, core_index = np.unique(scaled[:, 0], return_inverse=True)
    mems, mem_index = np.unique(scaled[:, 1], return_inverse=True)
    return _Layout(
        scaled=scaled,
        shortfall=np.minimum(own / inside, 1).min(axis=1),
        most_speedup=np.maximum((pairs / table.stock).max(axis=1), 1),
        group=group.ravel(),
        by_core=np.exp(-model.gamma * np.square(cores[:, None] - centres[:, 0])),
        by_mem=np.exp(-model.gamma * np.square(mems[:, None] - centres[:, 1])),
        core_index=core_index,
        mem_index=mem_index,
    )


@cache
def embedded() -> tuple[PaperModel, ...]:
    return tuple(PaperModel.of(store.load(path)[1]) for path in sorted((DATA / "paper").glob("*.npz")))


@lru_cache(maxsize=16)
def nearest(table: ClockTable) -> PaperModel:
    """The GPU's own embedded model, else the one whose range of clocks, relative to the top, is most alike."""
    reach = grid(table).min(axis=0) / table.top
    return min(embedded(), key=lambda m: (not m.fitted_for(table), np.abs(m.low / m.high - reach).sum()))
