"""Refines the prior's curves by measurements.

The kernel's curve is one of the prior's plus a Gaussian process, for time and for power. Measurements weigh the
curves, and the process bends each through the measured points. All curves share one covariance, so this is a few
small products of matrices whatever their number.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.model.curve import Floats, Mask
from clfreq.model.evidence import Observation
from clfreq.model.prior import RANK, Prior, Singles

# Standard deviations of the process, in log time and log power, by the prior's support.
BEND = {"trained": (0.012, 0.025), "sparse": (0.02, 0.05), "extrapolated": (0.025, 0.06)}
LENGTHS = (0.5, 0.7)  # the distances in log core and log memory clock over which a bend holds
BEYOND = 0.3  # for each unit of Prior.beyond
MODES = 0.3  # of the GPU's own modes, beyond what its kernels' curves hold of them
POWER_LEVEL = {"swept": 0.1, "limit": 0.2, "unknown": 0.8}
TIME_LEVEL = 10.0  # any time at all: the measured ones are centred first
TAILS = 3.0  # degrees of freedom: measurements that no curve explains widen the interval
ENERGY_FOLLOWS_TIME = 0.6  # an unforeseen delay lowers the power too


@dataclass(frozen=True)
class Readings:
    """Measurements, one for each distinct pair of clocks, and where they lie between the table's pairs."""

    clocks: Floats
    values: Floats  # log time and log power
    variances: Floats  # vast where there is no value
    lower: np.typing.NDArray[np.intp]
    upper: np.typing.NDArray[np.intp]
    fraction: Floats

    @property
    def present(self) -> Mask:
        return self.variances < 1e9

    def at(self, rows: Floats | Singles) -> Floats:
        """Values along the table's pairs, at the measured clocks."""
        below = rows[..., self.lower]
        between: Floats = below + (rows[..., self.upper] - below) * self.fraction
        return between


@dataclass(frozen=True)
class Posterior:
    log_time: Floats  # relative to stock, as is log_power
    log_power: Floats
    time_sd: Floats
    energy_sd: Floats
    at_stock: Floats  # log time in ms, which means nothing until a time is measured, and log power in W
    log_evidence: float = 0.0  # how likely the measurements were, up to a constant
    drawn: Floats | None = None  # log time and log power again, each with a row for every curve that was asked for


@lru_cache(maxsize=4096)
def _locate(table: ClockTable, clocks: Clocks) -> tuple[int, int, float, float]:
    """The neighbouring pairs, the way from one to the other, and the variance that a stand-in for the clocks adds."""
    clocks = Clocks(*clocks)
    core, mem = nearest = table.nearest(*clocks)
    cores, index = table.cores[mem], table.pairs.index(nearest)
    doubt = math.log(clocks.mem_mhz / mem) ** 2 / 4
    if core == clocks.core_mhz or len(cores) == 1:
        return index, index, 0.0, doubt + math.log(clocks.core_mhz / core) ** 2
    above = bisect_left(cores, clocks.core_mhz)
    low, high = max(above - 1, 0), min(above, len(cores) - 1)
    if low == high:  # outside of the table: extend a chord that is long enough to be steady
        doubt += math.log(clocks.core_mhz / core) ** 2 / 25
        reach = max(1, len(cores) // 6)
        low, high = (0, reach) if above == 0 else (high - reach, high)
    first = index - cores.index(core)
    return first + low, first + high, math.log(clocks.core_mhz / cores[low]) / math.log(cores[high] / cores[low]), doubt


def gather(
    observations: Sequence[Observation], table: ClockTable, reached: Mapping[Clocks, Clocks] | None = None
) -> Readings | None:
    """Pools repeats by their precision. Values that are not positive numbers are no measurements.

    ``reached`` gives the clocks that some of them really ran at.
    """
    pooled: dict[Clocks, list[float]] = {}
    for seen in observations:
        if min(seen.clocks) > 0 and abs(seen.noise) < math.inf:
            precision = max(seen.noise, 1e-4) ** -2
            for output, value in ((0, seen.time_ms), (1, seen.power_w)):
                if value is not None and 0 < value < math.inf:
                    sums = pooled.setdefault(seen.clocks, [0.0, 0.0, 0.0, 0.0])
                    sums[output] += precision * math.log(value)
                    sums[output + 2] += precision
    if not pooled:
        return None
    places = [reached.get(clocks, clocks) for clocks in pooled] if reached else pooled
    cells = [(*clocks, *sums, *_locate(table, clocks)) for clocks, sums in zip(places, pooled.values(), strict=True)]
    rows = np.fromiter(chain.from_iterable(cells), float).reshape(len(cells), -1).T
    variances = 1 / np.maximum(rows[4:6], 1e-12)
    lower, upper = rows[6:8].astype(np.intp)
    return Readings(rows[:2].T, rows[2:4] * variances, variances + rows[9], lower, upper, rows[8])


def _smooth(here: Floats, there: Floats) -> Singles:
    """The Matérn 3/2 correlation between two lists of places."""
    a, b = ((places * (3**0.5 / np.array(LENGTHS))).astype(np.float32) for places in (here, there))
    core, mem = b.T.copy()
    distance = np.square(a[:, :1] - core)
    distance += np.square(a[:, 1:] - mem)
    np.sqrt(distance, out=distance)
    correlation: Singles = np.exp(-distance)
    correlation += correlation * distance
    return correlation


@dataclass(frozen=True, eq=False)
class _Process:
    """The Gaussian process on one table."""

    bend: Singles  # variances, for time and for power
    level: Floats
    noise: Floats
    factors: Singles  # the part of the covariance that has low rank
    from_stock: Floats  # the variance of each pair's difference from stock


@lru_cache(maxsize=64)
def _process(prior: Prior, table: ClockTable, stock: int) -> _Process:
    swept = prior.support == "trained"
    bend, noise = np.square(BEND[prior.support])[:, None], np.square(prior.noise)[:, None]
    level = POWER_LEVEL["swept" if swept else "limit" if table.power_limit_w else "unknown"]
    factors = np.concatenate((MODES * prior.modes, BEYOND * np.tile(prior.beyond, (2, 1, 1))), axis=1)
    from_stock = 2 * bend * (1 - _smooth(prior.place[stock : stock + 1], prior.place)) + 2 * noise
    from_stock += np.square(factors - factors[..., stock : stock + 1]).sum(axis=1)
    levels = np.square([TIME_LEVEL, level])[:, None, None]
    return _Process(bend[..., None].astype(np.float32), levels, noise, factors.astype(np.float32), from_stock)


def _gains(prior: Prior, process: _Process, stock: int, readings: Readings) -> tuple[Floats, Floats, Singles]:
    """The matrix that whitens the readings, and the whitened ones' covariance with stock and with each pair less it."""
    count = len(readings.clocks)
    place, factors = np.log(readings.clocks / prior.top), readings.at(process.factors).transpose(0, 2, 1)
    among = process.bend * _smooth(place, place) + factors @ factors.transpose(0, 2, 1) + process.level
    among += (readings.variances + process.noise)[..., None] * np.eye(count)
    whiten = np.linalg.inv(np.linalg.cholesky(among))
    # The covariance of readings and pairs is [bend, factors] @ right, so one product whitens all of it.
    left: Floats = np.concatenate((whiten * process.bend, whiten @ factors), axis=2)
    right: Singles = np.empty((2, left.shape[2], len(prior.place)), np.float32)
    right[:, :count], right[:, count:] = _smooth(place, prior.place), process.factors
    listed = np.flatnonzero(readings.lower == readings.upper)
    right[:, listed, readings.lower[listed]] += process.noise / process.bend[:, 0]
    with_stock = right[..., stock : stock + 1].copy()
    right -= with_stock
    at_stock = left @ with_stock + whiten.sum(axis=2, keepdims=True) * process.level
    return whiten, at_stock, left.astype(np.float32) @ right


def _evenly(weights: Singles, order: Singles, count: int) -> np.typing.NDArray[np.intp]:
    """Places that are equally likely, at even steps along ``order``."""
    ranked = np.argsort(order)
    reached = np.cumsum(weights[ranked])
    places: np.typing.NDArray[np.intp] = ranked[reached.searchsorted((np.arange(count) + 0.5) / count * reached[-1])]
    return places


def refine(
    prior: Prior, table: ClockTable, weights: Floats, readings: Readings | None, stock: int, draws: int = 0
) -> Posterior:
    """``stock`` is the index of the pair that the result is relative to."""
    process, log_evidence = _process(prior, table, stock), 0.0
    mean, basis, coordinates, variance = prior.mean, prior.basis, prior.coordinates, process.from_stock
    if readings:
        whiten, at_stock, gain = _gains(prior, process, stock, readings)
        gap = readings.values - readings.at(mean)
        present = readings.present
        offset = gap[0] @ present[0] / max(present[0].sum(), 1)
        gap[0] -= offset
        surprise = whiten @ (gap * present)[..., None]
        seen = (whiten @ readings.at(basis).transpose(0, 2, 1)).astype(np.float32)
        misfit = seen @ coordinates
        misfit -= surprise.astype(np.float32)
        chi2 = np.einsum("onk,onk->ok", misfit, misfit)
        freedom = TAILS + np.maximum(present.sum(axis=1) - (1, 0), 0)
        log_likelihood = (-0.5 * freedom).astype(np.float32) @ np.log(TAILS + chi2)
        likeliest = log_likelihood.max()
        weights = weights * np.exp(np.maximum(log_likelihood - likeliest, -60))
        total = weights.sum()
        weights /= total
        log_evidence = float(likeliest + math.log(total) + np.log(whiten.diagonal(axis1=1, axis2=2)).sum())

        scale = (TAILS + chi2 @ weights) / freedom
        variance = np.maximum(variance - np.einsum("onj,onj->oj", gain, gain), 0) * scale[:, None]
        pulls = np.concatenate((surprise, seen), axis=2).astype(np.float32).transpose(0, 2, 1)
        moves = pulls @ gain + (pulls @ at_stock).astype(np.float32)
        mean, basis = mean + moves[:, 0] + [[offset], [0]], basis - moves[:, 1:]

    heavy = np.flatnonzero(weights > 1e-6)
    share, flat = weights[heavy].astype(np.float32), coordinates.reshape(2 * RANK, -1).take(heavy, axis=1)
    centre = flat @ share
    flat -= centre[:, None]
    covariance = (flat * share) @ flat.T
    curves = mean + (centre.reshape(2, 1, RANK) @ basis)[:, 0]
    relative = (basis - basis[..., stock : stock + 1]).reshape(2 * RANK, -1)
    time_variance = np.einsum("ij,ij->j", covariance[:RANK, :RANK] @ relative[:RANK], relative[:RANK]) + variance[0]
    energy_variance = np.einsum("ij,ij->j", covariance @ relative, relative)
    energy_variance = energy_variance + ENERGY_FOLLOWS_TIME**2 * variance[0] + variance[1]
    time_variance[stock] = energy_variance[stock] = 0
    log_time, log_power = curves - curves[:, stock : stock + 1]
    time_sd, energy_sd = np.sqrt(np.maximum((time_variance, energy_variance), 0))
    drawn = None
    if draws:
        chosen = flat[:, _evenly(share, relative[:RANK].sum(axis=1) @ flat[:RANK], draws)].reshape(2, RANK, -1)
        drawn = np.array([log_time, log_power])[:, None] + chosen.transpose(0, 2, 1) @ relative.reshape(2, RANK, -1)
    return Posterior(log_time, log_power, time_sd, energy_sd, curves[:, stock], log_evidence, drawn)
