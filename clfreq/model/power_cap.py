"""A GPU at its power cap runs below the core clock that was asked for, so its curves are flat from there up."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.model import posterior
from clfreq.model.curve import Floats, grid, stock_index
from clfreq.model.evidence import Observation
from clfreq.model.posterior import Posterior
from clfreq.model.prior import Prior

SAME_POWER = 0.05  # a capped GPU's mean power lies within this share of its cap
CHANCE_AT_LIMIT = 0.85  # that a workload which draws the table's power limit is held back by it
CHANCE_OF_OTHER_CAP = 0.25  # that one which draws less, or more, meets a cap that the table does not know
LOWEST_CAP = 0.6  # of the table's limit: sites seldom set less
LOWEST_REACHED = 0.5  # of the clock asked for
HELD_SD = 0.01  # of log time and log energy: the clock that a cap leaves wanders with the temperature
GUESSES = 8  # of the clock that was reached


def _within(table: ClockTable, log_power: Floats, cap_w: float) -> NDArray[np.intp]:
    """For each pair, the one that it runs at: the fastest up to it, at its memory clock, that keeps the cap."""
    is_kept = (log_power <= math.log(cap_w) + 1e-9) | (np.diff(grid(table)[:, 1], prepend=0) > 0)
    return np.maximum.accumulate(np.where(is_kept, np.arange(len(log_power)), 0))


def _held(found: Posterior, table: ClockTable, reached: int, cap_w: float) -> Posterior:
    """``found`` is relative to the pair that stock reaches, so all of that memory clock up to it keeps the cap."""
    pairs = grid(table)
    is_below = (pairs[:, 1] == pairs[reached, 1]) & (pairs[:, 0] <= pairs[reached, 0])
    at = _within(table, np.where(is_below, -np.inf, found.log_power + found.at_stock[1]), cap_w)
    if reached != stock_index(table):
        at[(pairs[:, 1] == pairs[reached, 1]) & ~is_below] = reached
    is_held = at != np.arange(len(at))
    is_held[reached] = True
    is_held[stock_index(table)] = False
    return replace(
        found,
        log_time=found.log_time[at],
        log_power=found.log_power[at],
        time_sd=np.maximum(found.time_sd[at], is_held * HELD_SD),
        energy_sd=np.maximum(found.energy_sd[at], is_held * HELD_SD),
    )


def under_limit(found: Posterior, table: ClockTable) -> Posterior:
    """Flattens the curve where it passes the table's limit, unless stock itself is well beyond that."""
    limit_w, stock_w = table.power_limit_w, math.exp(found.at_stock[1])
    if not limit_w or stock_w > limit_w * (1 + SAME_POWER) or stock_w * math.exp(found.log_power.max()) <= limit_w:
        return found
    return _held(found, table, stock_index(table), max(limit_w, stock_w))


def _chance(table: ClockTable, power_w: float) -> float:
    if not table.power_limit_w:
        return CHANCE_OF_OTHER_CAP
    load = power_w / table.power_limit_w
    return CHANCE_AT_LIMIT if abs(load - 1) < SAME_POWER else CHANCE_OF_OTHER_CAP * (load > LOWEST_CAP)


def _guesses(table: ClockTable, least_mhz: float) -> list[Clocks]:
    """Pairs below stock, evenly spread over those that it may have reached."""
    core_mhz, mem_mhz = table.stock
    cores = [core for core in table.cores[mem_mhz] if max(least_mhz, LOWEST_REACHED * core_mhz) <= core < core_mhz]
    return [Clocks(core, mem_mhz) for core in cores[:: math.ceil(len(cores) / GUESSES) or 1]]


def _mixed(parts: Sequence[Posterior], chances: Floats) -> Posterior:
    times, powers = np.array([part.log_time for part in parts]), np.array([part.log_power for part in parts])

    def spread(values: Floats, sds: list[Floats]) -> Floats:
        sd: Floats = np.sqrt(chances @ (np.square(sds) + np.square(values - chances @ values)))
        return sd

    return Posterior(
        log_time=chances @ times,
        log_power=chances @ powers,
        time_sd=spread(times, [part.time_sd for part in parts]),
        energy_sd=spread(times + powers, [part.energy_sd for part in parts]),
        at_stock=chances @ np.array([part.at_stock for part in parts]),
    )


def with_missed_clocks(
    free: Posterior, prior: Prior, table: ClockTable, weights: Floats, observations: Sequence[Observation]
) -> Posterior:
    """Mixes ``free``, which takes each row's clocks as reached, with the curves that a cap would give.

    The rows at the greatest power may all have run at one lower clock. Each guess of it counts by how well it
    explains the measurements.
    """
    powers = {seen: seen.power_w for seen in observations if seen.power_w and 0 < seen.power_w < math.inf}
    cap_w = max(powers.values(), default=0.0)
    at_cap = {seen.clocks for seen, watts in powers.items() if watts > cap_w * (1 - SAME_POWER) and not seen.is_reached}
    if not at_cap or not (chance := _chance(table, cap_w)):
        return free
    kept = [seen.clocks for seen in powers if seen.clocks not in at_cap and seen.clocks.mem_mhz == table.stock.mem_mhz]
    guesses = _guesses(table, max((clocks.core_mhz for clocks in kept), default=0))
    guesses = [guess for guess in guesses if guess.core_mhz < max(at_cap).core_mhz]
    if not guesses:
        return free
    parts, scores = [free], [free.log_evidence + math.log(1 - chance)]
    for guess in guesses:
        moved = {clocks: Clocks(min(clocks.core_mhz, guess.core_mhz), clocks.mem_mhz) for clocks in at_cap}
        reached = table.pairs.index(guess)
        readings = posterior.gather(observations, table, moved)
        found = posterior.refine(prior, table, weights, readings, reached)
        parts.append(_held(found, table, reached, cap_w))
        scores.append(found.log_evidence + math.log(chance / len(guesses)))
    chances = np.exp(np.array(scores) - max(scores))
    return _mixed(parts, chances / chances.sum())
