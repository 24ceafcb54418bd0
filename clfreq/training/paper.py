"""Fits the paper's two SVRs to the micro-benchmarks of a sweep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES
from clfreq.model.curve import Floats
from clfreq.model.paper import PaperModel, scale_clocks, sparse_memory
from clfreq.system.extras import need
from clfreq.training.sweeps import Sweep

C, EPSILON, GAMMA = 1000, 0.1, 0.1  # section 3.4
SAMPLED_PAIRS = 40  # section 3.3


@dataclass(frozen=True)
class TrainingSet:
    inputs: Floats  # the ten shares and the two scaled clocks
    speedup: Floats
    energy: Floats
    low: Floats
    high: Floats


def sample_pairs(table: ClockTable, count: int = SAMPLED_PAIRS) -> list[Clocks]:
    """About ``count`` pairs and stock, shared evenly between the memory clocks and spread over each one's range."""
    sampled, left = {table.stock}, count
    by_size = sorted(table.cores.items(), key=lambda item: len(item[1]))
    for done, (mem, cores) in enumerate(by_size):
        take = min(len(cores), max(2, left // (len(by_size) - done)))
        sampled.update(Clocks(cores[round(i)], mem) for i in np.linspace(0, len(cores) - 1, take))
        left -= take
    return [pair for pair in table.pairs if pair in sampled]


def _oversample(rows: Floats) -> Floats:
    """SMOTE, until every memory clock has as many rows as the best covered. It interpolates the targets too."""
    memory = np.unique(rows[:, len(FEATURES) + 1], return_inverse=True)[1]
    sizes = np.bincount(memory)
    if sizes.min() == sizes.max() or sizes.min() < 2:
        return rows
    smote = need("imblearn.over_sampling").SMOTE(k_neighbors=min(5, sizes.min() - 1), random_state=0)
    balanced: Floats = smote.fit_resample(rows, memory)[0]
    return balanced


def training_set(sweep: Sweep, smote: bool = True) -> TrainingSet:
    """The micro-benchmarks at the sampled pairs. SMOTE acts only where the lowest memory clock has few core clocks."""
    measured: dict[int, set[int]] = {}
    for name in sweep.measurements:
        for measurement in sweep.measurements[name]:
            measured.setdefault(measurement.clocks.mem_mhz, set()).add(measurement.clocks.core_mhz)
    swept = ClockTable.of(sweep.table.name, "", measured, sweep.table.stock)
    wanted = {*sample_pairs(swept), swept.stock}
    records = []
    for workload in sweep.workloads:
        at = {m.clocks: m for m in sweep.measurements.get(workload.name, []) if m.clocks in wanted}
        if workload.role == "micro" and (shares := workload.evidence.shares) and (stock := at.get(sweep.table.stock)):
            records += [
                [*shares.values(), *m.clocks, stock.time_ms / m.time_ms, m.energy_mj / stock.energy_mj]
                for m in at.values()
            ]
    if not records:
        raise InputError(f"{sweep.name} has no micro-benchmark with the ten shares and a row at stock clocks")
    rows = np.array(records)
    clocks = rows[:, -4:-2]
    low, high = clocks.min(axis=0), clocks.max(axis=0)
    clocks[:] = scale_clocks(clocks, low, high)
    if smote and sparse_memory(swept):
        rows = _oversample(rows)
    return TrainingSet(rows[:, :-2], rows[:, -2], rows[:, -1], low, high)


def fit_svrs(data: TrainingSet) -> tuple[Any, Any]:
    svr = need("sklearn.svm").SVR
    speedup = svr(kernel="linear", C=C, epsilon=EPSILON).fit(data.inputs, data.speedup)
    energy = svr(kernel="rbf", C=C, epsilon=EPSILON, gamma=GAMMA).fit(data.inputs, data.energy)
    return speedup, energy


def export(gpu: str, data: TrainingSet, speedup: Any, energy: Any) -> PaperModel:
    return PaperModel(
        gpu=gpu,
        low=data.low,
        high=data.high,
        weights=np.array(speedup.coef_[0]),
        speedup_bias=float(speedup.intercept_[0]),
        support=energy.support_vectors_,
        duals=energy.dual_coef_[0],
        energy_bias=float(energy.intercept_[0]),
        gamma=GAMMA,
    )


def fit(sweep: Sweep, smote: bool = True) -> PaperModel:
    data = training_set(sweep, smote)
    return export(sweep.table.name, data, *fit_svrs(data))


def can_fit(sweep: Sweep) -> bool:
    return any(
        workload.role == "micro" and workload.evidence.shares and row.clocks == sweep.table.stock
        for workload in sweep.workloads
        for row in sweep.measurements.get(workload.name, ())
    )
