"""The paper's side studies: the regressors that it rejected, SMOTE, and its rule for the lowest memory clock."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from clfreq.model.curve import Curve, grid
from clfreq.model.paper import PaperModel, scale_clocks, sparse_memory
from clfreq.system.extras import need
from clfreq.training import paper, scoring
from clfreq.training.scoring import Case, Trial
from clfreq.training.sweeps import Sweep
from clfreq.training.validation import SHARES, trial

THINNED_TO = 6  # the core clocks of the Titan X at its lowest memory clock
LASSO_ALPHA = 0.001
DEGREE, RIDGE_ALPHA = 2, 0.001  # the shares sum to one, so their products are collinear

Row = dict[str, Any]


def _cases(sweep: Sweep) -> list[Case]:
    return [case for case in scoring.cases(sweep) if case.features.shares]


def _svr_trial(case: Case, svrs: PaperModel) -> Trial:
    features = np.array(list((case.features.shares or {}).values()))
    return Trial(case, Curve(case.sweep.table, *svrs.regress(features, case.sweep.table), "trained"))


def _other_trial(case: Case, data: paper.TrainingSet, regressor: Any) -> Trial:
    clocks = scale_clocks(grid(case.sweep.table), data.low, data.high)
    features = np.tile(list((case.features.shares or {}).values()), (len(clocks), 1))
    speedup, energy = regressor.predict(np.column_stack((features, clocks))).T
    return Trial(case, Curve(case.sweep.table, speedup, energy, "trained"))


def alternatives(sweep: Sweep, svrs: PaperModel) -> Iterator[Row]:
    """Each regressor's own outputs, fitted to the micro-benchmarks and scored on the applications."""
    linear, polynomial = need("sklearn.linear_model"), need("sklearn.preprocessing").PolynomialFeatures
    data, cases = paper.training_set(sweep), _cases(sweep)
    yield {"gpu": sweep.name, "regressor": "SVR", **scoring.errors([_svr_trial(case, svrs) for case in cases])}
    for name, regressor in {
        "OLS": linear.LinearRegression(),
        "LASSO": linear.Lasso(LASSO_ALPHA, max_iter=100_000),
        "polynomial": need("sklearn.pipeline").make_pipeline(polynomial(DEGREE), linear.Ridge(RIDGE_ALPHA)),
    }.items():
        regressor.fit(data.inputs, np.column_stack((data.speedup, data.energy)))
        trials = [_other_trial(case, data, regressor) for case in cases]
        yield {"gpu": sweep.name, "regressor": name, **scoring.errors(trials)}


def thinned(sweep: Sweep) -> Sweep:
    """The sweep with THINNED_TO core clocks, evenly spread, left at its lowest memory clock."""
    mem, cores = min(sweep.table.cores.items())
    kept = {cores[round(i)] for i in np.linspace(0, len(cores) - 1, THINNED_TO)}
    pairs = tuple(pair for pair in sweep.table.pairs if pair.mem_mhz != mem or pair.core_mhz in kept)
    rows = {name: [row for row in rows if row.clocks in pairs] for name, rows in sweep.measurements.items()}
    return replace(sweep, table=replace(sweep.table, pairs=pairs), measurements=rows)


def lowest_memory(sweep: Sweep) -> Iterator[Row]:
    """SMOTE and the rule, each on and off, where the lowest memory clock is sparse or can be thinned until it is.

    Errors are over the rows that thinning removed, or else those of that memory clock. D is of the thinned sweep.
    """
    lowest = min(sweep.table.cores)
    if lowest == sweep.table.stock.mem_mhz or not sparse_memory((thin := thinned(sweep)).table):
        return
    scored = np.array([pair not in thin.table.pairs for pair in sweep.table.pairs])
    if not scored.any():
        scored = grid(sweep.table)[:, 1] == lowest
    for smote in (False, True):
        model = paper.fit(thin, smote)
        errors = scoring.errors([trial(model, case, SHARES) for case in _cases(sweep)], scored)
        ruled = [trial(model, case, SHARES) for case in _cases(thin)]
        for rule in (False, True):
            trials = ruled if rule else [Trial(t.case, replace(t.curve, front=None)) for t in ruled]
            fronts = scoring.front_summary(trials)
            sizes = {key: fronts[key] for key in ("coverage_difference", "predicted_size", "measured_size")}
            yield {"gpu": sweep.name, "mem_mhz": lowest, "smote": smote, "rule": rule, **errors, **sizes}
