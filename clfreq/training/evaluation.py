"""Gathers every score of the models on some sweeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from clfreq.core.errors import InputError, say
from clfreq.model import library
from clfreq.model import paper as paper_model
from clfreq.model.curve import grid
from clfreq.system.extras import MissingExtra
from clfreq.training import paper, scoring, studies, validation
from clfreq.training.scoring import Case, Trial
from clfreq.training.studies import Row
from clfreq.training.sweeps import Sweep
from clfreq.training.validation import BLIND, FEATURES, PROBED, SHARES


@dataclass(frozen=True)
class Run:
    model: str
    given: str
    trials: list[Trial]

    @property
    def labels(self) -> Row:
        workloads = "programs" if self.trials[0].case.sweep.is_of_programs else "kernels"
        return {"workloads": workloads, "model": self.model, "given": self.given}


@lru_cache(maxsize=16)
def _paper_model(sweep: Sweep) -> paper_model.PaperModel:
    """The GPU's embedded model, else one fitted to its micro-benchmarks, else another GPU's. None saw an app."""
    model = paper_model.nearest(sweep.table)
    if not model.fitted_for(sweep.table) and paper.can_fit(sweep):
        try:
            return paper.fit(sweep)
        except MissingExtra:
            say(f"scoring the paper's model of the {model.gpu} on {sweep.name}, for want of clfreq[train]")
    return model


def _runs(cases: Sequence[Case], choice: str, held_out: validation.HeldOut) -> list[Run]:
    """The chosen model's trials, first for the applications with shares and then for all, each beside baselines."""
    blind, kind = validation.blind(cases), choice.strip().lower()
    trials: dict[str, list[Trial]] = {}
    if kind == "default":
        trials = validation.cross_validate(cases, held_out)
    elif kind != "paper":
        model, kind = library.find(cases[0].sweep.table, choice), choice
        cases = validation.unseen_by(model, cases)
        trials = {SHARES: [validation.trial(model, case, SHARES) for case in cases if case.features.shares]}
        if not isinstance(model, paper_model.PaperModel):
            trials |= {given: [validation.trial(model, case, given) for case in cases] for given in (FEATURES, PROBED)}
    with_shares = [case for case in cases if case.features.shares]
    found = [
        Run(kind, SHARES, trials.pop(SHARES, [])),
        Run("paper", SHARES, [validation.trial(_paper_model(case.sweep), case, SHARES) for case in with_shares]),
        Run("blind", BLIND, [trial for trial in blind if trial.case in with_shares]),
        *(Run(kind, given, some) for given, some in trials.items()),
    ]
    if trials and len(with_shares) < len(cases):
        found.append(Run("blind", BLIND, [trial for trial in blind if trial.case in cases]))
    return [run for run in found if run.trials]


def runs(sweeps: Sequence[Sweep], choice: str) -> list[Run]:
    """Kernels and whole programs are scored apart, by models that were fitted to both."""
    cases = [case for sweep in sweeps for case in scoring.cases(sweep)]
    if not cases:
        raise InputError("no workload has the role app, a row at stock clocks and a row at others")
    held_out = validation.HeldOut(sweeps)
    groups = ([case for case in cases if case.sweep.is_of_programs == whole] for whole in (False, True))
    if found := [run for some in groups if some for run in _runs(some, choice, held_out)]:
        return found
    if not validation.unseen_by(library.find(sweeps[0].table, choice), cases):
        raise InputError(f"{choice} was fitted to every one of these applications: leave --model out to hold each out")
    raise InputError("the paper's model needs the ten shares, which no application has")


def _by_gpu(found: Sequence[Run], sweeps: Sequence[Sweep]) -> Iterator[tuple[Sweep, Row, list[Trial]]]:
    for sweep in sweeps:
        own = {
            (run.model, run.given): (run, trials)
            for run in found
            if (trials := [trial for trial in run.trials if trial.case.sweep is sweep])
        }
        for run, trials in own.values():
            yield sweep, {"gpu": sweep.name, **run.labels}, trials


def tables(found: Sequence[Run], sweeps: Sequence[Sweep], with_studies: bool) -> dict[str, list[Row]]:
    at_stock = [run for run in found if run.given in validation.READINGS]
    found = [run for run in found if run.given not in validation.READINGS]
    by_gpu = list(_by_gpu(found, sweeps))
    results: dict[str, list[Row]] = {
        "results": [{**run.labels, **scoring.summary(run.trials)} for run in found],
        "at_stock": [{"given": run.given, **scoring.summary(run.trials)} for run in at_stock],
        "by_gpu": [{**labels, **scoring.summary(trials)} for _, labels, trials in by_gpu],
        "by_memory_clock": [
            {**labels, "mem_mhz": mem, **scoring.errors(trials, grid(sweep.table)[:, 1] == mem)}
            for sweep, labels, trials in by_gpu
            if labels["given"] in (SHARES, PROBED)
            for mem in sweep.table.cores
        ],
        "fronts": [
            {**run.labels, "applications": len(run.trials), **scoring.front_summary(run.trials)} for run in found
        ],
        "lowest_memory_clock": [],
        "alternatives": [],
    }
    studied = [s for s in sweeps if paper.can_fit(s) and any(case.features.shares for case in scoring.cases(s))]
    try:
        for sweep in studied if with_studies else ():
            results["alternatives"] += studies.alternatives(sweep, _paper_model(sweep))
            results["lowest_memory_clock"] += studies.lowest_memory(sweep)
    except MissingExtra as error:
        say(f"leaving out SMOTE and the other regressors: {error}")
    return results
