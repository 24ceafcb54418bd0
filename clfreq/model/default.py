"""The default model: known kernels' curves, carried to this GPU, weighed by features and refined by measurements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.gpu.catalog import DATA, board
from clfreq.model import likeness, posterior, power_cap, prior, roofline, store
from clfreq.model.chip import Chip
from clfreq.model.curve import Curve, stock_index
from clfreq.model.evidence import Evidence

KIND = "default"
EMBEDDED = DATA / "default.npz"
UNPOWERED_SPREAD = 1.15  # features say less of power than the weighted curves claim: this widens the energy's interval


@dataclass(frozen=True, eq=False)
class DefaultModel:
    chips: tuple[Chip, ...]

    def save(self, path: Path) -> None:
        arrays = {f"{i}.{name}": array for i, chip in enumerate(self.chips) for name, array in chip.arrays().items()}
        store.save(path, KIND, {"chips": len(self.chips), **arrays})

    @classmethod
    def of(cls, arrays: Mapping[str, Any]) -> DefaultModel:
        def chip(prefix: str) -> Chip:
            return Chip.of({name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)})

        return cls(tuple(chip(f"{i}.") for i in range(max(1, int(arrays["chips"])))))

    def over(self, other: DefaultModel) -> DefaultModel:
        """These chips, and those of the other model that are of other GPUs."""
        names = {board(chip.name) for chip in self.chips}
        return DefaultModel((*self.chips, *(chip for chip in other.chips if board(chip.name) not in names)))

    def fitted_for(self, table: ClockTable) -> bool:
        return prior.support(prior.own_chips(self.chips, table)) == "trained"

    def predict(self, evidence: Evidence, table: ClockTable, draws: int = 0) -> Curve:
        """The first call for a table object builds its prior, so keep the table."""
        if evidence.work and not all(0 <= total < math.inf for total in vars(evidence.work).values()):
            evidence = replace(evidence, work=None)
        curves, readings = _prior(self, table), posterior.gather(evidence.observations, table)
        timed, powered = np.any(readings.present, axis=1).tolist() if readings else (False, False)
        timed = timed and not evidence.times_are_relative
        near_stock_ms = _time_near_stock(readings, table) if readings and timed and evidence.work else None
        weights = likeness.weigh(curves, evidence, table, near_stock_ms)
        found = posterior.refine(curves, table, weights, readings, stock_index(table), draws)
        if powered:
            found = power_cap.under_limit(found, table)
            if not all(seen.is_reached for seen in evidence.observations):
                found = power_cap.with_missed_clocks(found, curves, table, weights, evidence.observations)
        time_ms, power_w = np.exp(found.at_stock).tolist()
        if not timed:
            time_ms = roofline.time_ms(evidence.work, table) if evidence.work and roofline.peaks(table).known else None
        return Curve(
            table,
            speedup=np.exp(-found.log_time),
            energy=np.exp(found.log_time + found.log_power + np.square(found.energy_sd) / 2),  # the expected one
            basis="measured" if readings else curves.support,
            speedup_sd=found.time_sd,
            energy_sd=found.energy_sd * (1 if powered else UNPOWERED_SPREAD),
            stock_power_w=power_w if powered or curves.support != "extrapolated" or table.power_limit_w else None,
            stock_time_ms=time_ms,
            drawn=None if found.drawn is None else np.exp(np.cumsum(found.drawn, axis=0)),
        )


def _time_near_stock(readings: posterior.Readings, table: ClockTable) -> float | None:
    distance = np.abs(np.log(readings.clocks / table.stock)).sum(axis=1) + ~readings.present[0]
    return math.exp(readings.values[0, distance.argmin()]) if distance.min() < 0.15 else None


@lru_cache(maxsize=16)
def _prior(model: DefaultModel, table: ClockTable) -> prior.Prior:
    return prior.build(model.chips, table)


@cache
def embedded() -> DefaultModel:
    return DefaultModel.of(store.load(EMBEDDED)[1])
