"""Weighs the prior's curves by how like this kernel's features their kernels' were.

No feature can rule a curve out, so a few measurements overturn features that mislead.
"""

from __future__ import annotations

import numpy as np

from clfreq.clocks import ClockTable
from clfreq.features import FEATURES
from clfreq.model import roofline
from clfreq.model.chip import TRAITS, UNKNOWN, traits
from clfreq.model.curve import Floats
from clfreq.model.evidence import Evidence
from clfreq.model.prior import Prior, Singles

SHARES_WIDTH = 0.3  # these widths are distances between square roots, which tell small fractions apart
COUNTER_WIDTH = 0.25
DRAM_WIDTH = 0.07
TIMED_WIDTH = 0.08
ROOFLINE_WIDTH = 0.1
SHARES_DOUBT = 0.1  # the part of the weight that stays as it was
DOUBT = 0.01

_DRAM = TRAITS.index("dram_util")


def _blend(weights: Floats, likelihood: Singles | Floats, doubt: float) -> Floats:
    weighted = weights * (likelihood + 1e-6)
    blended: Floats = weighted * ((1 - doubt) / weighted.sum()) + doubt * weights
    return blended


def _by_traits(weights: Floats, theirs: Singles, ours: list[float], width: float, doubt: float) -> Floats:
    """Kernels that lack these traits keep their weight, and the others share theirs anew."""
    known = theirs[0] != UNKNOWN
    if not known.any():
        return weights
    gaps = np.sqrt(np.abs(theirs)) - np.sqrt(np.array(ours, np.float32))[:, None]
    distance = np.einsum("ij,ij->j", gaps, gaps)
    likelihood = np.exp(np.maximum(distance * (-0.5 / width**2), -30)) + 1e-6
    held = weights * known
    return _blend(weights, np.where(known, likelihood, held @ likelihood / held.sum()), doubt)


def _by_dram(weights: Floats, theirs: Singles, ours: float, width: float) -> Floats:
    gap = (np.sqrt(theirs) - min(ours, roofline.DRAM_EFFICIENCY) ** 0.5) / width
    return _blend(weights, np.exp(np.maximum(-0.5 * gap * gap, -30)), DOUBT)


def weigh(prior: Prior, evidence: Evidence, table: ClockTable, stock_ms: float | None) -> Floats:
    """``stock_ms`` is the measured time at or near stock, which turns a launch's bytes into a utilisation."""
    weights, ours = prior.weights, traits(evidence)
    ours = [value if 0 <= value < np.inf else UNKNOWN for value in ours]
    if evidence.shares:
        shares = [max(value, 0) for value in ours[: len(FEATURES)]]
        doubt = 0.7 if evidence.work else SHARES_DOUBT  # the work says more, and says it for this launch
        weights = _by_traits(weights, prior.traits[: len(FEATURES)], shares, SHARES_WIDTH, doubt)
    for index in range(len(FEATURES), len(TRAITS)):
        if index != _DRAM and ours[index] != UNKNOWN:
            weights = _by_traits(weights, prior.traits[index : index + 1], [ours[index]], COUNTER_WIDTH, SHARES_DOUBT)
    if ours[_DRAM] != UNKNOWN:
        return _by_dram(weights, prior.dram_util, ours[_DRAM], DRAM_WIDTH)
    if evidence.work and 0 < sum(roofline.bounds_ms(evidence.work, table)) < np.inf:
        measured = stock_ms if roofline.peaks(table).known else None
        util = roofline.utilisations(evidence.work, table, measured)["dram_util"]
        return _by_dram(weights, prior.dram_util, max(util, 0), TIMED_WIDTH if measured else ROOFLINE_WIDTH)
    return weights
