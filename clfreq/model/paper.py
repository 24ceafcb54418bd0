"""The models of Fan, Cosenza and Juurlink: a linear SVR for speedup and an RBF SVR for energy, on numpy alone."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from clfreq.catalog import DATA
from clfreq.clocks import ClockTable
from clfreq.errors import InputError
from clfreq.features import FEATURES
from clfreq.model import store
from clfreq.model.curve import Curve, Floats, grid, stock_index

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
    def load(cls, path: Path) -> PaperModel:
        kind, arrays = store.load(path)
        width = len(FEATURES) + 2
        try:
            if kind != KIND:
                raise ValueError(f"it is of the kind {kind!r}")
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
        except (KeyError, ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged or is not a paper model: {error}") from None

    def fitted_for(self, table: ClockTable) -> bool:
        """NVML's names add a vendor and a memory size: ``Tesla V100-SXM2-16GB`` is a ``Tesla V100-SXM2``."""
        return _plain_name(self.gpu) == _plain_name(table.name)

    def regress(self, shares: Floats, table: ClockTable) -> tuple[Floats, Floats]:
        """The two SVRs' own outputs at each of the table's pairs."""
        layout = _layout(self, table)
        speedup = self.weights[:-2] @ shares + layout.scaled @ self.weights[-2:] + self.speedup_bias
        # The RBF kernel is a product of a part for the shares and parts for the clocks, which are computed once.
        by_shares = np.exp(-self.gamma * np.square(self.support[:, :-2] - shares).sum(axis=1))
        by_clocks = np.einsum(
            "ck,mk->cm", layout.by_core, layout.by_mem * np.bincount(layout.group, by_shares * self.duals)
        )
        return speedup, by_clocks[layout.core_index, layout.mem_index] + self.energy_bias

    def predict(self, shares: Mapping[str, float], table: ClockTable) -> Curve:
        speedup, energy = self.regress(np.array([shares[name] for name in FEATURES]), table)
        stock, layout = stock_index(table), _layout(self, table)
        speedup = speedup / max(speedup[stock], 0.1) * layout.shortfall / layout.shortfall[stock]
        energy = energy / max(energy[stock], 0.1) / layout.shortfall * layout.shortfall[stock]
        # No kernel gains or loses more speed than the clock that changed the most.
        speedup = np.clip(speedup, layout.least_speedup, layout.most_speedup)
        energy = np.maximum(energy, LEAST_POWER / speedup)
        speedup[stock] = energy[stock] = 1
        return Curve(table, speedup, energy, "trained" if self.fitted_for(table) else "extrapolated")


@dataclass(frozen=True)
class _Layout:
    """All that a prediction needs which depends on the GPU and not on the kernel."""

    scaled: Floats
    shortfall: Floats  # below the trained range a kernel is taken to slow down with the clock, at the same power
    least_speedup: Floats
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
    ratio = pairs / table.stock
    return _Layout(
        scaled=scaled,
        shortfall=np.minimum(own / inside, 1).min(axis=1),
        least_speedup=np.minimum(ratio.min(axis=1), 1),
        most_speedup=np.maximum(ratio.max(axis=1), 1),
        group=group.ravel(),
        by_core=np.exp(-model.gamma * np.square(cores[:, None] - centres[:, 0])),
        by_mem=np.exp(-model.gamma * np.square(mems[:, None] - centres[:, 1])),
        core_index=core_index,
        mem_index=mem_index,
    )


@cache
def _plain_name(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|\d+ ?gb|[^a-z0-9]", "", name.lower())


@cache
def embedded() -> tuple[PaperModel, ...]:
    return tuple(PaperModel.load(path) for path in sorted((DATA / "paper").glob("*.npz")))


@lru_cache(maxsize=16)
def nearest(table: ClockTable) -> PaperModel:
    """The GPU's own embedded model, else the one whose range of clocks, relative to the top, is most alike."""
    reach = grid(table).min(axis=0) / table.top
    return min(embedded(), key=lambda m: (not m.fitted_for(table), np.abs(m.low / m.high - reach).sum()))
