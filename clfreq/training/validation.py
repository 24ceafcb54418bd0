"""Predicts each application of some sweeps with models that have not seen its family."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clfreq.core.errors import InputError
from clfreq.gpu.catalog import plain_name
from clfreq.model import default
from clfreq.model.chip import Chip
from clfreq.model.curve import Curve
from clfreq.model.default import DefaultModel
from clfreq.model.evidence import Evidence
from clfreq.model.library import Model
from clfreq.training.default import family, fit
from clfreq.training.scoring import Case, Trial
from clfreq.training.sweeps import Sweep

SHARES, FEATURES, PROBED, NEW_GPU = "shares", "features", "probed", "probed, GPU left out"
BLIND = "nothing"


def _silicon(name: str) -> str:
    """The boards of one chip, such as a V100's SXM2 and PCIe, are one GPU."""
    return re.split("sxm|pcie", plain_name(name))[0]


class HeldOut:
    """Default models as they would be shipped or trained, had one family of workloads never been measured."""

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        self._sweeps = {plain_name(sweep.table.name): sweep for sweep in sweeps}
        self._fitted: dict[tuple[int, str], Chip | None] = {}

    def _refit(self, sweep: Sweep, left_out: str) -> Chip | None:
        kept = [workload for workload in sweep.workloads if family(workload.name) != left_out]
        key = id(sweep), left_out if len(kept) < len(sweep.workloads) else ""
        if key not in self._fitted:
            try:
                self._fitted[key] = fit(replace(sweep, workloads=kept))
            except InputError:  # nothing is left
                self._fitted[key] = None
        return self._fitted[key]

    def _donors(self, left_out: str) -> Iterator[Chip]:
        """The embedded GPUs. One that knows the family is fitted again from its sweep, or dropped for lack of it."""
        for chip in default.embedded().chips:
            if left_out not in chip.families:
                yield chip
            elif (sweep := self._sweeps.get(plain_name(chip.name))) and (refitted := self._refit(sweep, left_out)):
                yield refitted

    def with_gpu(self, sweep: Sweep, workload: str) -> DefaultModel:
        own, name = self._refit(sweep, family(workload)), plain_name(sweep.table.name)
        others = [chip for chip in self._donors(family(workload)) if plain_name(chip.name) != name]
        return DefaultModel((own, *others) if own else tuple(others))

    def without_gpu(self, sweep: Sweep, workload: str) -> DefaultModel:
        silicon = _silicon(sweep.table.name)
        return DefaultModel(tuple(chip for chip in self._donors(family(workload)) if _silicon(chip.name) != silicon))


def trial(model: Model, case: Case, given: str) -> Trial:
    if given in (PROBED, NEW_GPU):
        return Trial(case, model.predict(case.probed(), case.sweep.table), case.probes())
    evidence = Evidence(shares=case.features.shares) if given == SHARES else case.features
    return Trial(case, model.predict(evidence, case.sweep.table))


def cross_validate(cases: Sequence[Case], held_out: HeldOut) -> dict[str, list[Trial]]:
    """The default model's trials, by what it was given."""
    trials: dict[str, list[Trial]] = {given: [] for given in (SHARES, FEATURES, PROBED, NEW_GPU)}
    for case in cases:
        model = held_out.with_gpu(case.sweep, case.name)
        for given in (SHARES, FEATURES, PROBED):
            if given != SHARES or case.features.shares:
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
