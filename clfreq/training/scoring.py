"""Scores predicted curves against measured ones, in the terms that docs/models.md defines."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from clfreq.core.policy import BALANCED_SLOWDOWN, Policy
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve, Floats, Mask, grid, stock_index
from clfreq.model.evidence import Evidence
from clfreq.training.sweeps import Sweep

WASTED, TOO_SLOW = 1.03, 1.07
PROBE_AT = 0.72  # of the stock core clock
REFERENCE_ENERGY = 2.0  # the hypervolume is measured from no speed and this energy

Figures = dict[str, float | None]


@dataclass(frozen=True, eq=False)
class Case:
    """A workload and its measured curve, which is NaN where it has no row."""

    sweep: Sweep
    name: str
    features: Evidence
    speedup: Floats
    energy: Floats
    scored: Mask

    def probes(self) -> list[int]:
        """Stock, the core clock nearest 72% of it, and the lowest memory clock, as indexes of measured pairs."""
        table = self.sweep.table
        index = np.flatnonzero(np.isfinite(self.speedup))
        pairs = grid(table)[index]
        core, mem = table.stock
        wanted = (core, mem), (PROBE_AT * core, mem), (core, pairs[:, 1].min())
        return sorted({int(index[(np.abs(pairs - clocks) @ (1, 1e4)).argmin()]) for clocks in wanted})

    def probed(self) -> Evidence:
        clocks = {self.sweep.table.pairs[index] for index in self.probes()}
        rows = self.sweep.measurements[self.name]
        return replace(self.features, observations=[row.observation for row in rows if row.clocks in clocks])


def cases(sweep: Sweep, role: str = "app") -> list[Case]:
    """The workloads that were measured at stock and elsewhere. Repeated rows are averaged."""
    column, stock = {pair: i for i, pair in enumerate(sweep.table.pairs)}, stock_index(sweep.table)
    found = []
    for workload in sweep.workloads:
        if workload.role == role:
            sums = np.zeros((len(column), 3))
            for row in sweep.measurements.get(workload.name, ()):
                sums[column[row.clocks]] += 1, row.time_ms, row.energy_mj
            scored = sums[:, 0] > 0
            if scored[stock] and scored.sum() > 1:
                time, energy = sums[:, 1:].T / np.where(scored, sums[:, 0], np.nan)
                found.append(
                    Case(sweep, workload.name, workload.evidence, time[stock] / time, energy / energy[stock], scored)
                )
    return found


@dataclass(frozen=True)
class Trial:
    case: Case
    curve: Curve
    given: Sequence[int] = ()  # the pairs whose measurements the model saw

    def choice(self, policy: str) -> int:
        allowed = None if self.case.scored.all() else self.case.scored
        return self.curve.table.pairs.index(pareto.choose(self.curve, Policy(policy), allowed))

    def fronts(self) -> tuple[Mask, Mask]:
        """The predicted and the measured Pareto set, among the scored pairs."""
        case, scored = self.case, self.case.scored
        predicted, measured = np.zeros((2, len(scored)), dtype=bool)
        predicted[scored] = pareto.pareto_set(self.curve.speedup[scored], self.curve.energy[scored])
        measured[scored] = pareto.pareto_set(case.speedup[scored], case.energy[scored])
        return pareto.front(self.curve) if scored.all() else predicted, measured


def _mean(values: Iterable[float | np.floating | np.bool_]) -> float | None:
    listed = [float(value) for value in values]
    return float(np.mean(listed)) if listed else None


def errors(trials: Sequence[Trial], where: Mask | None = None) -> Figures:
    """Mean absolute relative errors over each workload's pairs, or those of them in ``where``, then over workloads."""
    masks = [(t, t.case.scored if where is None else t.case.scored & where) for t in trials]
    return {
        f"{name}_error": _mean(
            np.abs(getattr(t.curve, name)[mask] / getattr(t.case, name)[mask] - 1).mean()
            for t, mask in masks
            if mask.any()
        )
        for name in ("speedup", "energy")
    }


def _held(trials: Sequence[Trial], name: str) -> float | None:
    """The share of measurements in the 90% interval, over the pairs that the model was not given."""
    shares = []
    for trial in trials:
        sd = getattr(trial.curve, f"{name}_sd")
        unseen = trial.case.scored.copy()
        unseen[[stock_index(trial.curve.table), *trial.given]] = False
        if sd.any() and unseen.any():
            miss = np.abs(np.log(getattr(trial.curve, name) / getattr(trial.case, name)))
            shares.append((miss <= INTERVAL_90 * sd)[unseen].mean())
    return _mean(shares)


def summary(trials: Sequence[Trial]) -> Figures:
    rows = []
    for trial in trials:
        speedup, energy, scored = trial.case.speedup, trial.case.energy, trial.case.scored
        greenest, balanced = trial.choice("greenest"), trial.choice("balanced")
        best_within_cap = energy[scored & (speedup * (1 + BALANCED_SLOWDOWN) >= 1)].min()
        savings = 1 - np.array([energy[greenest], energy[scored].min(), energy[balanced], best_within_cap])
        rows.append([*savings, energy[greenest] > WASTED, speedup[balanced] * TOO_SLOW < 1])
    saved, possible, saved_capped, possible_capped, wasted, too_slow = np.mean(rows, axis=0).tolist()
    return {
        "applications": len(trials),
        **errors(trials),
        "captured": saved / possible if possible else None,
        "balanced": saved_capped / possible_capped if possible_capped else None,
        "wasted": wasted,
        "too_slow": too_slow,
        "speedup_held": _held(trials, "speedup"),
        "energy_held": _held(trials, "energy"),
    }


def hypervolume(speedup: Floats, energy: Floats) -> float:
    """The area that these points dominate."""
    order = np.argsort(-speedup)
    height = np.maximum(REFERENCE_ENERGY - np.minimum.accumulate(energy[order]), 0)
    return float(height @ -np.diff(speedup[order], append=0))


def front_summary(trials: Sequence[Trial]) -> Figures:
    """The paper's terms: D, the sizes of the sets, and how far the predicted extremes lie from the measured ones."""
    rows = []
    for trial in trials:
        speedup, energy = trial.case.speedup, trial.case.energy
        predicted, measured = trial.fronts()
        row = [hypervolume(speedup[measured], energy[measured]) - hypervolume(speedup[predicted], energy[predicted])]
        row += [predicted.sum(), measured.sum()]
        for guess, truth in ((-trial.curve.speedup, -speedup), (trial.curve.energy, energy)):
            ours, best = np.where(predicted, guess, np.inf).argmin(), np.where(measured, truth, np.inf).argmin()
            row += [abs(speedup[ours] - speedup[best]), abs(energy[ours] - energy[best])]
        rows.append(row)
    extremes = (f"{end}_{axis}_distance" for end in ("fastest", "greenest") for axis in ("speedup", "energy"))
    names = ("coverage_difference", "predicted_size", "measured_size", *extremes)
    return dict(zip(names, np.mean(rows, axis=0).tolist(), strict=True))
