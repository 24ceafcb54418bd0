"""Weighs the prior's curves by how like this kernel's features their kernels' were.

No feature can rule a curve out, so a few measurements overturn features that mislead.
"""

from __future__ import annotations

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.core.features import FEATURES
from clfreq.model import roofline
from clfreq.model.chip import TRAITS, UNKNOWN, traits
from clfreq.model.curve import Floats
from clfreq.model.evidence import MEMORY_OVER_DRAM, MEMORY_UTIL, Evidence, Work
from clfreq.model.prior import Prior, Singles

FP64_SHARE_WIDTH = 0.25  # these widths are distances between square roots, which tell small fractions apart
COUNTER_WIDTH = 0.5  # SM and floating-point activity add little to DRAM's, and say much the same as each other
DRAM_WIDTH = 0.04
MEMORY_WIDTH = 0.05
TIMED_WIDTH = 0.06
ROOFLINE_WIDTH = 0.1
DOUBT = 0.01  # the part of the weight that stays as it was
COUNTER_DOUBT = 0.1
SHARES_DOUBT = 0.05
SHARES_DOUBT_WITH_WORK = 0.7  # the work says more, and says it for this launch
SHORTFALL = 0.2  # the chance that latency or work not counted holds a kernel anywhere below its roofline
STREAM_CORE_PART, STREAM_UTIL = 0.3, 0.6  # a stream: every access was counted, and the cores have little to do
STREAM_WIDTH, STREAM_SHORTFALL = 0.05, 0.05
BANDS = 4  # of DRAM utilisation

_DRAM = TRAITS.index("dram_util")


def _blend(weights: Floats, likelihood: Singles | Floats, doubt: float) -> Floats:
    weighted = weights * (likelihood + 1e-6)
    blended: Floats = weighted * ((1 - doubt) / weighted.sum()) + doubt * weights
    return blended


def _by_shares(weights: Floats, prior: Prior, ours: Singles, doubt: float) -> Floats:
    """Each box that holds these shares spreads an equal weight over its kernels.

    Kernels whose shares nobody recorded gain or lose as did the others that kept the memory as busy.
    """
    likelihood = np.ones(len(weights))
    if not prior.forests:
        return weights
    for forest in prior.forests:
        held = weights[forest.rows]
        members = forest.holding(ours).astype(float)
        likelihood[forest.rows] = held.sum() / np.maximum(members @ held, 1e-12) @ members / max(len(members), 1)
    known = prior.traits[0] != UNKNOWN
    band = (np.minimum(prior.dram_util, 0.79) * (BANDS / 0.8)).astype(np.intp)
    before, after = (np.bincount(band, w * known, BANDS) + 1e-9 for w in (weights, weights * likelihood))
    return _blend(weights, np.where(known, likelihood, (after / before)[band]), doubt)


def _by_counter(weights: Floats, theirs: Singles, ours: float, width: float) -> Floats:
    """Kernels that lack this trait keep their weight, and the others share theirs anew."""
    known = theirs != UNKNOWN
    if not known.any():
        return weights
    likelihood = np.exp(-0.5 * np.square((np.sqrt(np.abs(theirs)) - min(ours, 1) ** 0.5) / width))
    held = weights * known
    return _blend(weights, np.where(known, likelihood, held @ likelihood / held.sum()), COUNTER_DOUBT)


def _by_dram(weights: Floats, theirs: Singles, ours: float, width: float, shortfall: float = 0) -> Floats:
    gap = (np.sqrt(theirs) - min(ours, roofline.DRAM_EFFICIENCY) ** 0.5) / width
    near = _blend(weights, np.exp(np.maximum(-0.5 * gap * gap, -30)), DOUBT)
    return near + shortfall * (_blend(weights, theirs * (theirs < ours), DOUBT) - near) if shortfall else near


def _by_memory(weights: Floats, theirs: Singles, memory_util: float) -> Floats:
    """NVML's figure stops at one, which all kernels near the memory's peak would show."""
    most = 1 / MEMORY_OVER_DRAM
    return _by_dram(weights, np.minimum(theirs, most), min(memory_util, 1) * most, MEMORY_WIDTH)


def _by_work(weights: Floats, prior: Prior, work: Work, table: ClockTable, stock_ms: float | None) -> Floats:
    core_ms, memory_ms = roofline.bounds_ms(work, table)
    if not core_ms + memory_ms:
        return weights
    timed = stock_ms if roofline.peaks(table).known else None
    util = roofline.utilisations(work, table, timed)["dram_util"]
    width, shortfall = (TIMED_WIDTH, 0.0) if timed else (ROOFLINE_WIDTH, SHORTFALL)
    if work.global_ops and core_ms < STREAM_CORE_PART * memory_ms and util > STREAM_UTIL:
        weights = _blend(weights, prior.stream_like, DOUBT)
        width, shortfall = STREAM_WIDTH, min(shortfall, STREAM_SHORTFALL)
    return _by_dram(weights, prior.dram_util, util, width, shortfall)


def weigh(prior: Prior, evidence: Evidence, table: ClockTable, stock_ms: float | None) -> Floats:
    """``stock_ms`` is the measured time at or near stock, which turns a launch's bytes into a utilisation."""
    weights = prior.kernel_weights if evidence.shares or evidence.work else prior.weights
    ours = [value if 0 <= value < np.inf else UNKNOWN for value in traits(evidence)]
    if evidence.shares:
        shares: Singles = np.maximum(np.array(ours[: len(FEATURES)], np.float32), 0)
        shares /= max(shares.sum(), 1e-30)
        doubt = SHARES_DOUBT_WITH_WORK if evidence.work else SHARES_DOUBT
        weights = _by_shares(weights, prior, shares, doubt)
    for index in range(len(FEATURES), len(TRAITS)):
        if index != _DRAM and ours[index] != UNKNOWN:
            width = FP64_SHARE_WIDTH if TRAITS[index] == "fp64_share" else COUNTER_WIDTH
            weights = _by_counter(weights, prior.traits[index], ours[index], width)
    if ours[_DRAM] != UNKNOWN:
        return _by_dram(weights, prior.dram_util, ours[_DRAM], DRAM_WIDTH)
    if 0 <= (memory_util := (evidence.utilisation or {}).get(MEMORY_UTIL, UNKNOWN)) < np.inf:
        return _by_memory(weights, prior.dram_util, memory_util)
    return _by_work(weights, prior, evidence.work, table, stock_ms) if evidence.work else weights
