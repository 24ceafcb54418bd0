"""Predicts each application of some sweeps with models that have not seen its family."""

from __future__ import annotations

import re
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np

from clfreq.core.errors import InputError
from clfreq.gpu.catalog import board
from clfreq.model import default
from clfreq.model.chip import Chip
from clfreq.model.curve import Curve
from clfreq.model.default import DefaultModel
from clfreq.model.evidence import MEMORY_OVER_DRAM, MEMORY_UTIL, UTILISATIONS, Evidence, Observation
from clfreq.model.library import Model
from clfreq.training.default import fit
from clfreq.training.families import family
from clfreq.training.scoring import Case, Trial
from clfreq.training.sweeps import Sweep

SHARES, FEATURES, PROBED, NEW_GPU = "shares", "features", "probed", "probed, GPU left out"
BLIND = "nothing"
# What a running job can read at stock: which utilisations, and whether the power.
READINGS = {
    "no reading": ((), False),
    "power": ((), True),
    "NVML's memory figure, power": ((MEMORY_UTIL,), True),
    "DRAM": (("dram_util",), False),
    "DRAM, power": (("dram_util",), True),
    "all counters, power": (UTILISATIONS, True),
}


def _silicon(name: str) -> str:
    """The boards of one chip, such as a V100's SXM2 and PCIe or an H100 and an H200, are one GPU."""
    return re.split("sxm|pcie|nvl", board(name))[0].replace("h200", "h100")


def _is_fitted_to(chip: Chip, sweep: Sweep) -> bool:
    """A chip that lends only its supply goes with either kind of sweep."""
    is_of_kind = chip.is_of_programs == sweep.is_of_programs or not chip.weights.size
    return is_of_kind and board(chip.name) == board(sweep.table.name)


class HeldOut:
    """Default models as they would be shipped or trained, had some families of workloads never been measured."""

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        self._sweeps = sweeps
        self._fitted: dict[tuple[Sweep, tuple[str, ...]], Chip | None] = {}

    def _refit(self, sweep: Sweep, left_out: Set[str]) -> Chip | None:
        kept = [workload for workload in sweep.workloads if family(workload.name) not in left_out]
        key = sweep, tuple(workload.name for workload in kept)
        if key not in self._fitted:
            try:
                self._fitted[key] = fit(replace(sweep, workloads=kept))
            except InputError:  # nothing is left
                self._fitted[key] = None
        return self._fitted[key]

    def embedded(self, left_out: Set[str]) -> DefaultModel:
        """A chip that knows one of the families is fitted again from its sweep, or dropped for lack of it."""
        chips = []
        for chip in default.embedded().chips:
            sweep = next((sweep for sweep in self._sweeps if _is_fitted_to(chip, sweep)), None)
            if left_out.isdisjoint(chip.families):
                chips.append(chip)
            elif sweep and (refitted := self._refit(sweep, left_out)):
                chips.append(refitted)
        return DefaultModel(tuple(chips))

    def _with_others(self, own: Chip | None, sweep: Sweep, left_out: Set[str]) -> DefaultModel:
        others = [chip for chip in self.embedded(left_out).chips if not _is_fitted_to(chip, sweep)]
        return DefaultModel((own, *others) if own else tuple(others))

    def with_gpu(self, sweep: Sweep, workload: str) -> DefaultModel:
        left_out = {family(workload)}
        return self._with_others(self._refit(sweep, left_out), sweep, left_out)

    def trained(self, sweep: Sweep, left_out: Set[str]) -> DefaultModel | None:
        """None where too little of the sweep is left to fit anything to."""
        own = self._refit(sweep, left_out)
        return self._with_others(own, sweep, left_out) if own else None

    def without_gpu(self, sweep: Sweep, workload: str) -> DefaultModel:
        silicon, chips = _silicon(sweep.table.name), self.embedded({family(workload)}).chips
        return DefaultModel(tuple(chip for chip in chips if _silicon(chip.name) != silicon))


def _read_at_stock(case: Case, names: Sequence[str], with_power: bool) -> Evidence:
    """No sweep has NVML's own figure, so it is worked out from the DRAM's counter."""
    counters = dict(case.features.utilisation or {})
    counters[MEMORY_UTIL] = min(round(MEMORY_OVER_DRAM * counters["dram_util"], 2), 1)
    rows = [row for row in case.sweep.measurements[case.name] if with_power and row.clocks == case.sweep.table.stock]
    return Evidence(
        utilisation={name: counters[name] for name in names if name in counters},
        observations=[Observation(row.clocks, power_w=row.observation.power_w) for row in rows],
    )


def trial(model: Model, case: Case, given: str) -> Trial:
    if given in READINGS:
        return Trial(case, model.predict(_read_at_stock(case, *READINGS[given]), case.sweep.table))
    if given in (PROBED, NEW_GPU):
        return Trial(case, model.predict(case.probed(), case.sweep.table), case.probes())
    evidence = Evidence(shares=case.features.shares) if given == SHARES else case.features
    return Trial(case, model.predict(evidence, case.sweep.table))


def cross_validate(cases: Sequence[Case], held_out: HeldOut) -> dict[str, list[Trial]]:
    """The default model's trials, by what it was given."""
    trials: dict[str, list[Trial]] = {given: [] for given in (SHARES, FEATURES, PROBED, NEW_GPU, *READINGS)}
    for case in cases:
        model = held_out.with_gpu(case.sweep, case.name)
        for given in (SHARES, FEATURES, PROBED):
            if given != SHARES or case.features.shares:
                trials[given].append(trial(model, case, given))
        for given in READINGS if "dram_util" in (case.features.utilisation or {}) else ():
            trials[given].append(trial(model, case, given))
        trials[NEW_GPU].append(trial(held_out.without_gpu(case.sweep, case.name), case, NEW_GPU))
    return trials


def blind(cases: Sequence[Case]) -> list[Trial]:
    """Each application gets the mean curve of the other families on its GPU, and stock's values where there is none."""
    trials = []
    for case in cases:
        others = [other for other in cases if other.sweep is case.sweep and family(other.name) != family(case.name)]
        values = np.array([(other.speedup, other.energy) for other in others]).reshape(-1, 2, len(case.speedup))
        count = np.isfinite(values).sum(axis=0)
        speedup, energy = np.where(count, np.nansum(values, axis=0) / np.maximum(count, 1), 1)
        trials.append(Trial(case, Curve(case.sweep.table, speedup, energy, "trained")))
    return trials


def unseen_by(model: Model, cases: Sequence[Case]) -> list[Case]:
    """The cases whose family a fitted model has not met on any GPU. The paper's meets no application."""
    met = {name for chip in model.chips for name in chip.families} if isinstance(model, DefaultModel) else set()
    return [case for case in cases if family(case.name) not in met]
