"""Fits the default model's physical form to one GPU's sweep. It needs numpy alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES
from clfreq.model import physics, roofline
from clfreq.model.chip import TRAITS, UNKNOWN, Chip, traits
from clfreq.model.curve import Floats, Mask
from clfreq.model.prior import FORM_HOLDS_FROM, KNEE_MHZ, TYPICAL_NOISE
from clfreq.training import capped, forest
from clfreq.training.families import family
from clfreq.training.sweeps import Sweep, Workload

CANDIDATE_SHAPES = 3000
DRAWS = {"app": 8, "micro": 1}  # shapes kept for each workload
PROGRAM_DRAWS = 4  # fewer, since each shape costs every prediction time
LEAST_ROWS = 3
INDEPENDENT_ROWS = 10  # the form's errors are smooth, so further rows of one workload say little that is new
MODES = 5
HALF_TRUSTED = 2  # families
TIME_ERROR, POWER_ERROR = 0.003, 0.015
MEMORY_GAINS = (1.0, 0.95, 1.05, 1.1, 1.15)
KNEES, RISES = np.arange(0.45, 0.9, 0.04), np.array([0, 0.08, 0.16, 0.25, 0.34, 0.43, 0.52, 0.62, 0.74, 0.88])
USUAL_KNEE, KNEE_SD, USUAL_RISE, RISE_SD = 0.69, 0.08, 0.42, 0.15
KNOWN_KNEE_SD = 0.02  # where the idle power shows it
# Means and standard deviations of static, memory, leakage and clock-tree power, then of a kernel's two activities.
USUAL_SUPPLY, SUPPLY_SD = np.array([0.07, 0.12, 0.06, 0.08]), 0.02
USUAL_CORE, DRAM_PER_UTIL, ACTIVITY_SD = 0.3, 0.3, np.array([0.3, 0.06])


@dataclass(frozen=True)
class _Curves:
    """A row for each workload and a column for each swept pair."""

    workloads: list[Workload]
    top: Floats  # the highest clocks that were asked for
    pairs: Floats
    time: Floats  # logarithms
    power: Floats
    present: Mask


def _curves(sweep: Sweep) -> _Curves:
    rows = capped.rows_that_kept_their_clocks(sweep, LEAST_ROWS)
    workloads = [w for w in sweep.workloads if len({m.clocks for m in rows.get(w.name, ())}) >= LEAST_ROWS]
    if not workloads:
        raise InputError(f"{sweep.name} has no workload that was measured at {LEAST_ROWS} or more clock pairs")
    swept = {m.clocks for workload in workloads for m in rows[workload.name]}
    column = {pair: i for i, pair in enumerate(pair for pair in sweep.table.pairs if pair in swept)}
    cells = [(i, column[m.clocks], m.time_ms, m.energy_mj) for i, w in enumerate(workloads) for m in rows[w.name]]
    row, col, time, energy = np.array(cells).T
    index, size = (row * len(column) + col).astype(int), len(workloads) * len(column)
    count, times, powers = (
        np.bincount(index, values, size).reshape(len(workloads), -1)
        for values in (None, np.log(time), np.log(energy / time))
    )
    repeats = np.maximum(count, 1)
    top = np.array([m.clocks for w in workloads for m in sweep.measurements[w.name]], dtype=float).max(axis=0)
    return _Curves(workloads, top, np.array(list(column), dtype=float), times / repeats, powers / repeats, count > 0)


@cache
def _candidates() -> Floats:
    return physics.draw_shapes(CANDIDATE_SHAPES, np.random.RandomState(1))


def _misfit(time: Floats, used: Floats, forms: Floats) -> Floats:
    """The mean square error of each candidate shape on each workload's times."""
    count = used.sum(axis=1, keepdims=True)
    centred = (time - (time * used).sum(axis=1, keepdims=True) / count) * used
    spread = used @ np.square(forms).T - np.square(used @ forms.T) / count
    error: Floats = (np.square(centred).sum(axis=1, keepdims=True) - 2 * centred @ forms.T + spread) / count
    return error


def _fit_memory_gain(time: Floats, used: Floats, core: Floats, mem: Floats, weights: Floats) -> float:
    def loss(gain: float) -> float:
        least = _misfit(time, used, physics.log_time(_candidates(), core, mem**gain)).min(axis=1)
        return float(weights @ np.sqrt(least + TIME_ERROR**2))

    return min(MEMORY_GAINS, key=loss) if mem.min() < 0.9 else 1.0


def _shape_chances(error: Floats, count: Floats, dram_util: Floats) -> Floats:
    """For each workload, the chance of each candidate shape, given its times and its DRAM utilisation."""
    score = -0.5 * np.minimum(count, INDEPENDENT_ROWS) * error / (error.min(axis=1, keepdims=True) + TIME_ERROR**2)
    gap = np.sqrt(np.abs(dram_util))[:, None] - np.sqrt(physics.dram_util(_candidates()))
    score -= (dram_util != UNKNOWN)[:, None] * 0.5 * np.square(gap / 0.1)
    chances: Floats = np.exp(np.maximum(score - score.max(axis=1, keepdims=True), -50))
    chances /= chances.sum(axis=1, keepdims=True)
    return chances


def _likely_curve(table: ClockTable) -> Floats:
    if knee_mhz := KNEE_MHZ.get(table.architecture):
        return np.array([[knee_mhz / table.top.core_mhz, USUAL_RISE], [KNOWN_KNEE_SD, RISE_SD]])
    return np.array([[USUAL_KNEE, USUAL_RISE], [KNEE_SD, RISE_SD]])


def _fit_power(
    power: Floats, used: Floats, speed: Floats, clocks: Floats, dram_util: Floats, weights: Floats, likely: Floats
) -> tuple[Floats, Floats]:
    """The supply and each workload's activities: ridge regression for each voltage curve, and the best of those.

    ``likely`` holds the means, then the standard deviations, of the knee and the rise.
    """
    core, mem = clocks.T
    count = used.sum(axis=1, keepdims=True)
    scale = used * np.sqrt(np.minimum(count, INDEPENDENT_ROWS) / count) / (power * POWER_ERROR)
    usual = np.column_stack((np.full(len(power), USUAL_CORE), 0.02 + DRAM_PER_UTIL * dram_util))
    say = weights / weights.sum() * min(len(weights), 10)  # workloads share the form's errors too
    dram, freedom = speed * scale, say @ np.minimum(count[:, 0], INDEPENDENT_ROWS) / 2
    best: tuple[float, Floats, Floats] | None = None
    for curve in np.array([(knee, rise) for knee in KNEES for rise in RISES]):
        volts = physics.volts_squared(curve[None], core)[0]
        shared = np.stack((np.ones_like(core), mem, volts, volts * core))
        left = (power - USUAL_SUPPLY @ shared) * scale - dram * (volts * usual[:, :1] + usual[:, 1:])
        columns = np.concatenate((np.stack((dram * volts, dram, left), axis=1), shared * scale[:, None]), axis=1)
        gram = columns @ columns.transpose(0, 2, 1)
        solved = np.linalg.solve(gram[:, :2, :2] + np.diag(ACTIVITY_SD**-2), gram[:, :2, 2:])
        reduced = np.tensordot(say, gram[:, 2:, 2:] - gram[:, 2:, :2] @ solved, 1)
        change = np.linalg.solve(reduced[1:, 1:] + np.eye(4) / SUPPLY_SD**2, reduced[1:, 0])
        change = np.maximum(change, 0.005 - USUAL_SUPPLY)
        step = np.array([1, *-change])
        misfit = step @ reduced @ step + change @ change / SUPPLY_SD**2
        # A form that fits badly says little, so the misfit counts by its logarithm.
        loss = freedom * np.log(freedom + misfit) + np.square((curve - likely[0]) / likely[1]).sum()
        if best is None or loss < best[0]:
            best = loss, np.concatenate((curve, USUAL_SUPPLY + change)), usual + solved @ step
    assert best is not None
    _, supply, activities = best
    # No activity is negative: what one would lack is taken from the other, which keeps the power's level.
    rail = ((scale * speed) ** 2 @ physics.volts_squared(supply[None], core)[0]) / ((scale * speed) ** 2).sum(axis=1)
    total = np.maximum(activities[:, 0] * rail + activities[:, 1], 0)
    on_dram = np.clip(activities[:, 1], 0, total)
    return supply, np.column_stack(((total - on_dram) / rail, on_dram))


def _trust(present: Mask, groups: list[tuple[str, str]]) -> Floats:
    """For each pair, how much of the mean departure there is the GPU's, and not that of its few families."""
    families = np.array([len(set(compress(groups, column))) for column in present.T])
    trust: Floats = families**2 / (families**2 + HALF_TRUSTED**2)
    return trust


def _departures(
    residual: Floats, present: Mask, weights: Floats, trust: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Splits residuals into a mean, MODES modes and their loadings, and what is left over."""
    share = weights[:, None] * present
    bias = (share * residual).sum(axis=0) / share.sum(axis=0) * trust
    centred = (residual - bias) * present
    rank = min(MODES, len(residual) // 3, residual.shape[1] // 3)
    _, strength, directions = np.linalg.svd(centred * np.sqrt(weights / weights.sum())[:, None], full_matrices=False)
    modes, loadings = np.zeros((MODES, residual.shape[1])), np.zeros((len(residual), MODES))
    modes[:rank] = strength[:rank, None] * directions[:rank]
    loadings[:, :rank] = centred @ directions[:rank].T / np.maximum(strength[:rank], 1e-9)
    return bias, modes, loadings, centred - loadings @ modes


def _traits(workload: Workload, sweep: Sweep) -> list[float]:
    """Bytes over the measured time stand in for a DRAM counter."""
    evidence, table = workload.evidence, sweep.table
    stock_ms = next((m.time_ms for m in sweep.measurements[workload.name] if m.clocks == table.stock), None)
    if evidence.work and stock_ms and roofline.peaks(table).known:
        timed = {"dram_util": roofline.utilisations(evidence.work, table, stock_ms)["dram_util"]}
        evidence = replace(evidence, utilisation={**timed, **(evidence.utilisation or {})})
    return traits(evidence)


def _boxes(shares: Floats, time: Floats, power: Floats, stock: int, columns: Mask, weights: Floats) -> Floats:
    """Groups the workloads that have shares by their energy, relative to stock, at a dozen or so of the columns."""
    if not (has := shares[:, 0] != UNKNOWN).any():
        return np.zeros((0, 2, len(FEATURES)))
    energy = np.exp(time + power - (time + power)[:, stock : stock + 1])[:, columns]
    return forest.grow(shares[has], energy[has, :: max(1, energy.shape[1] // 12)], weights[has])


def fit(sweep: Sweep) -> Chip:
    data = _curves(sweep)
    top = data.top
    core, mem = (clocks := data.pairs / top).T
    regular = data.present & (core >= FORM_HOLDS_FROM)
    used = np.where(regular.sum(axis=1, keepdims=True) >= LEAST_ROWS, regular, data.present).astype(float)
    known = np.array([_traits(workload, sweep) for workload in data.workloads])
    groups = [(workload.role, family(workload.name)) for workload in data.workloads]
    members = Counter(groups)
    weights = np.array([members[group] ** -0.5 for group in groups])
    is_app = np.array([role == "app" for role, _ in groups])
    for role in (is_app, ~is_app):  # each role weighs one in all, unless it has too few workloads to speak for it
        weights[role] /= max(weights[role].sum(), 8)

    gain = _fit_memory_gain(data.time, used, core, mem, weights)
    forms = physics.log_time(_candidates(), core, mem**gain)
    counters = known[:, TRAITS.index("dram_util")]
    chances = _shape_chances(_misfit(data.time, used, forms), used.sum(axis=1, keepdims=True), counters)
    rng = np.random.RandomState(2)
    draws = np.array([PROGRAM_DRAWS if sweep.is_of_programs else DRAWS[role] for role, _ in groups])
    picks = [
        np.searchsorted(np.cumsum(p), (np.arange(n) + rng.rand()) / n) for p, n in zip(chances, draws, strict=True)
    ]
    picks = [np.minimum(pick, CANDIDATE_SHAPES - 1) for pick in picks]
    time = np.array([forms[pick].mean(axis=0) for pick in picks])
    time_left = data.time - time
    time_left -= (time_left * used).sum(axis=1, keepdims=True) / used.sum(axis=1, keepdims=True)

    watts = float(np.exp(np.quantile(np.where(data.present, data.power, -np.inf).max(axis=1), 0.98)))
    power, speed = np.exp(data.power) / watts, np.exp(-time)
    dram_util = chances @ physics.dram_util(_candidates())
    supply, activities = _fit_power(power, used, speed, clocks, dram_util, weights, _likely_curve(sweep.table))
    formed = physics.log_power(supply[None], activities, core, mem, speed)
    power_left = np.log(power) - formed

    parts = [_departures(left, data.present, weights, _trust(data.present, groups)) for left in (time_left, power_left)]
    bias, modes, loadings, rest = map(np.stack, zip(*parts, strict=True))
    spread = np.sqrt((np.square(rest) * used).sum(axis=2) / used.sum(axis=1)) @ weights / weights.sum()
    smoothed_time, smoothed_power = np.stack((time, formed)) + bias[:, None] + loadings @ modes
    stock = int(np.abs(data.pairs - sweep.table.stock).sum(axis=1).argmin())
    rows = np.repeat(np.arange(len(draws)), draws)
    return Chip(
        name=sweep.table.name,
        architecture=sweep.table.architecture,
        top=top,
        watts=watts,
        memory_gain=gain,
        supply=supply,
        pairs=data.pairs,
        bias=bias,
        modes=modes,
        noise=np.maximum(spread, np.array(TYPICAL_NOISE) / 2),
        families=np.array([name for _, name in groups])[rows],
        is_app=is_app[rows].astype(float),
        weights=(weights / draws)[rows],
        shapes=_candidates()[np.concatenate(picks)],
        activities=activities[rows],
        loadings=loadings[:, rows],
        traits=known[rows],
        boxes=_boxes(known[:, : len(FEATURES)], smoothed_time, smoothed_power, stock, core >= FORM_HOLDS_FROM, weights),
    )


def fit_supply(sweep: Sweep) -> Chip:
    """For sweeps of whole programs with no features: the chip lends its voltage curve to its kin, and no kernels."""
    chip = fit(sweep)
    empty = {name: getattr(chip, name)[:0] for name in ("families", "is_app", "weights", "shapes", "activities")}
    return replace(chip, loadings=chip.loadings[:, :0], traits=chip.traits[:0], boxes=chip.boxes[:0], **empty)
