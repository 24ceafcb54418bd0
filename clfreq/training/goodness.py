"""How well a freshly trained model fits its sweep, judged only on families of workloads that were held out of a fit."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

from clfreq.model.library import Model
from clfreq.model.paper import PaperModel
from clfreq.training import paper, scoring, validation
from clfreq.training.families import family
from clfreq.training.scoring import Case, Trial
from clfreq.training.sweeps import Sweep

FOLDS = 5  # each costs one more fit
Refit = Callable[[Set[str]], Model | None]  # without these families; None where nothing is left


@dataclass(frozen=True)
class Fit:
    """From the workloads' features alone, as before a job has measured anything. See ``scoring.summary``."""

    workloads: int
    speedup_error: float
    energy_error: float
    captured: float | None  # of the most that could be saved; None where that is nothing


def _cross_validated(cases: Sequence[Case], refit: Refit) -> list[Trial]:
    families = sorted({family(case.name) for case in cases})
    trials = []
    for fold in range(min(FOLDS, len(families))):
        left_out = set(families[fold::FOLDS])
        if model := refit(left_out):
            unseen = [case for case in cases if family(case.name) in left_out]
            trials += [validation.trial(model, case, validation.FEATURES) for case in unseen]
    return trials


def _scored(trials: Sequence[Trial]) -> Fit | None:
    if not trials:
        return None
    figures = scoring.summary(trials)
    return Fit(len(trials), figures["speedup_error"] or 0.0, figures["energy_error"] or 0.0, figures["captured"])


def of_default(sweep: Sweep) -> Fit | None:
    """None where no workload can be held out."""
    held_out = validation.HeldOut([sweep])
    cases = [*scoring.cases(sweep, "app"), *scoring.cases(sweep, "micro")]
    return _scored(_cross_validated(cases, lambda left_out: held_out.trained(sweep, left_out)))


def of_paper(sweep: Sweep, model: PaperModel, smote: bool) -> Fit | None:
    """It is fitted to micro-benchmarks alone, so applications are held out already."""

    def refit(left_out: Set[str]) -> PaperModel | None:
        rest = replace(sweep, workloads=[one for one in sweep.workloads if family(one.name) not in left_out])
        return paper.fit(rest, smote) if paper.can_fit(rest) else None

    apps, micro = ([case for case in scoring.cases(sweep, role) if case.features.shares] for role in ("app", "micro"))
    if apps:
        return _scored([validation.trial(model, case, validation.SHARES) for case in apps])
    return _scored(_cross_validated(micro, refit))
