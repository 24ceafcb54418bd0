"""What is learned about one long kernel, or one phase of short ones, and which clocks it should get next."""

from __future__ import annotations

import math
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from clfreq.clocks import Clocks
from clfreq.features import FEATURES
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind
from clfreq.model import pareto
from clfreq.model.curve import INTERVAL_90, Curve, Floats, Mask, grid, least_speedup
from clfreq.model.evidence import Evidence, Observation, Work
from clfreq.policy import Policy
from clfreq.settings import Settings

SCATTER = 0.02  # of one duration, until there are several
LEAST_ERROR = 0.002
POWER_IS_KNOWN = 0.04  # a standard error below this
TRIAL_S, LONGEST_TRIAL_S = 0.2, 1.0  # a trial ends between these, once its power is known
OPTIMISM = 1.0  # standard deviations by which an untried setting is given the benefit of the doubt
WORTH_A_TRIAL, WORTH_A_MOVE, WORTH_LEAVING_STOCK = 0.01, 0.004, 0.008  # shares of the cost
MISMATCH = 0.06
CLAMPED = 0.03


@dataclass(eq=False)
class Cell:
    """Measurements at one setting. Time is in proportion to the same launches' time at stock."""

    stock_s: float = 0.0  # the weights' sum
    actual_s: float = 0.0
    squares: float = 0.0
    pieces: float = 0.0
    power_w: float | None = None
    power_error: float = 1.0
    reached_mhz: float | None = None
    recent: float = 1.0

    @property
    def ratio(self) -> float:
        return self.actual_s / self.stock_s

    @property
    def scatter(self) -> float:
        spread = max(self.squares / self.stock_s / self.ratio**2 - 1, 0)
        return math.sqrt((spread * self.pieces + SCATTER**2) / max(self.pieces, 1))

    @property
    def time_error(self) -> float:
        return max(self.scatter / math.sqrt(self.pieces), LEAST_ERROR)

    @property
    def is_measured(self) -> bool:
        return self.actual_s >= (TRIAL_S if self.power_error < POWER_IS_KNOWN else LONGEST_TRIAL_S)


@dataclass(frozen=True)
class Budget:
    """The slowdown that a choice may bring: ``steady`` as it is expected, ``worst`` if the model is wrong."""

    steady: float = math.inf
    worst: float = math.inf


def blend(mix: dict[Kind, float]) -> tuple[Evidence, float]:
    """The evidence and the stock time of the average launch, from each kind's share of the time."""
    units = {kind: kind.at_stock.total_s / kind.at_stock.launches for kind in mix if kind.at_stock.total_s}
    launches = {kind: mix[kind] / units[kind] for kind in units} or mix
    count = sum(launches.values())
    stock_s = sum(mix[kind] for kind in units) / count
    known = {kind: weight for kind, weight in mix.items() if kind.evidence.shares}
    if len(mix) == 1 or sum(known.values()) < 0.7 * sum(mix.values()):
        return next(iter(mix)).evidence if len(mix) == 1 else Evidence(), stock_s
    rows = np.array([[(kind.evidence.shares or {})[name] for name in FEATURES] for kind in known])
    shares = dict(zip(FEATURES, np.average(rows, axis=0, weights=list(known.values())).tolist(), strict=True))
    works = [np.multiply(astuple(k.evidence.work), n / count) for k, n in launches.items() if k.evidence.work]
    return Evidence(shares, work=Work(*np.sum(works, axis=0).tolist()) if works else None), stock_s


class Subject:
    def __init__(self, card: Card, mix: dict[Kind, float], is_phase: bool) -> None:
        self.card = card
        self.mix = mix  # seconds at stock, by kind
        self.is_phase = is_phase
        self.cells: dict[Clocks, Cell] = {}
        self.target = STOCK
        self.reason = "measuring at stock"
        self.spent: dict[Clocks, float] = {}  # seconds in this run, by setting
        self.trials = 0
        self.remembered = False
        self._stock: Clocks | None = None
        self._tolerance = MISMATCH
        self._curve: tuple[object, Curve] | None = None

    def cell(self, setting: Clocks) -> Cell:
        return self.cells.setdefault(setting, Cell())

    def reached(self, setting: Clocks, core_mhz: int, mem_mhz: int | None) -> None:
        cell = self.cell(setting)
        cell.reached_mhz = core_mhz if cell.reached_mhz is None else 0.9 * cell.reached_mhz + 0.1 * core_mhz
        if setting == STOCK and (not self._stock or abs(self._stock.core_mhz / cell.reached_mhz - 1) > CLAMPED):
            self._stock = self.card.stock = self.card.stock_near(cell.reached_mhz, mem_mhz)
            self.card.stock_is_known = True

    def timed(self, setting: Clocks, actual_s: float, stock_s: float) -> None:
        """One more duration. If the recent ones disagree with those before them, everything is learned anew."""
        cell, ratio = self.cell(setting), actual_s / stock_s
        weight = min(0.5, max(stock_s, actual_s) / 0.4)
        cell.recent += weight * (ratio - cell.recent) if cell.pieces else ratio - cell.recent
        if cell.pieces >= 3 and cell.actual_s >= 2 * TRIAL_S:
            noise = 4 * cell.scatter * math.sqrt(weight / 2 + 1 / cell.pieces)
            if abs(cell.recent / cell.ratio - 1) > max(self._tolerance, noise):
                return self._relearn()
        cell.stock_s += stock_s
        cell.actual_s += actual_s
        cell.squares += stock_s * ratio**2
        cell.pieces += 1

    def _relearn(self) -> None:
        for kind in self.mix:
            kind.forget()
        self.cells, self.target, self.trials, self.remembered = {}, STOCK, 0, False
        self._tolerance *= 1.3  # or a kernel whose time drifts would never be left in peace

    @property
    def stock(self) -> Clocks:
        return self._stock or self.card.stock

    def curve(self, host_w: float) -> Curve:
        """Computed again only when a measurement has become markedly surer."""
        cells = self.cells.items()
        state = [(s, int(math.log(c.pieces + 1, 1.6)), int(math.log(c.power_error, 1.3))) for s, c in cells]
        if not self._curve or self._curve[0] != (state, self.stock, host_w):
            evidence, stock_s = blend(self.mix)
            seen = []
            for setting, cell in cells:
                at = self.stock if setting == STOCK else Clocks(round(cell.reached_mhz or setting[0]), setting.mem_mhz)
                if cell.pieces and stock_s:
                    ratio = 1 if setting == STOCK else cell.ratio
                    seen.append(Observation(at, time_ms=1e3 * stock_s * ratio, noise=cell.time_error))
                if cell.power_w and cell.power_error < 3 * POWER_IS_KNOWN:
                    seen.append(Observation(at, power_w=cell.power_w, noise=cell.power_error))
            curve = self.card.predict(replace(evidence, observations=seen), self.stock, host_w)
            self._curve = (state, self.stock, host_w), curve
        return self._curve[1]

    def index(self, setting: Clocks) -> int:
        return self.card.index[self.stock if setting == STOCK else setting]

    def _wish(self, pair: Clocks) -> Clocks:
        return STOCK if pair == self.stock else pair

    def _reachable(self) -> Mask:
        """A clock that a power cap or the driver did not let the GPU reach is not asked for again."""
        allowed, cores = self.card.allowed.copy(), grid(self.card.table)[:, 0]
        for setting, cell in self.cells.items():
            if setting != STOCK and cell.reached_mhz and cell.is_measured:
                if cell.reached_mhz < (1 - CLAMPED) * setting.core_mhz:
                    allowed &= cores <= cell.reached_mhz
                elif cell.reached_mhz > (1 + CLAMPED) * setting.core_mhz:
                    allowed &= cores >= cell.reached_mhz
        return allowed

    def best(self, settings: Settings) -> Clocks:
        """The policy's choice on what is known now, with no trial and no slowdown saved up."""
        if settings.clocks:
            return self.card.fixed(*settings.clocks)
        return self._wish(pareto.choose(self.curve(settings.host_w), settings.policy, self._reachable()))

    def fits(self, settings: Settings, budget: Budget) -> Mask:
        curve = self.curve(settings.host_w)
        expected = 1 / curve.speedup - 1
        physical = np.maximum(least_speedup(curve.table) ** -pareto.STEEPEST - 1, expected)
        worst = np.minimum(np.exp(INTERVAL_90 * curve.speedup_sd) / curve.speedup - 1, physical)
        fit: Mask = self._reachable() & (expected <= budget.steady) & (worst <= budget.worst)
        fit[self.index(STOCK)] = True
        return fit

    def costs(self, settings: Settings) -> Floats:
        """What the policy wants least of, relative to stock."""
        curve = self.curve(settings.host_w)
        cost: Floats = curve.energy / curve.speedup ** pareto.TIME_EXPONENT.get(settings.policy.name, 0)
        return cost

    def plan(self, settings: Settings, budget: Budget) -> None:
        """Set ``target``: stock until that is measured, then the best setting, or one that may turn out better."""
        if not self.cell(STOCK).is_measured:
            self.target, self.reason = STOCK, "measuring at stock"
            return
        fit, held = self.fits(settings, budget), self.index(self.target)
        if fit[held] and not self.cell(self.target).is_measured:
            return
        curve, cost, pairs = self.curve(settings.host_w), self.costs(settings), self.card.table.pairs
        if settings.policy.name == "fastest":
            self.target, self.reason = self._wish(pareto.choose(curve, Policy("fastest"), fit)), "as fast as any"
            return
        best = int(np.argmin(np.where(fit, cost, np.inf)))
        if cost[best] > 1 - WORTH_LEAVING_STOCK:
            best = self.index(STOCK)
        elif fit[held] and cost[held] - cost[best] < WORTH_A_MOVE:
            best = held
        hope = np.where(fit, cost * np.exp(-OPTIMISM * curve.energy_sd), np.inf)
        hope[[self.index(setting) for setting, cell in self.cells.items() if cell.is_measured]] = np.inf
        trial = int(np.argmin(hope))
        if self._trial_pays(cost[best] - hope[trial], cost[trial] - cost[best]):
            self.target, self.reason = self._wish(pairs[trial]), "trying these clocks"
            self.trials += 1
            return
        self.target = self._wish(pairs[best])
        limited = cost[np.where(self._reachable())].min(initial=np.inf) < cost[best] - WORTH_A_TRIAL
        if limited:
            self.reason = "held by the slowdown limit"
        else:
            self.reason = "nothing to gain" if self.target == STOCK else f"least cost under {settings.policy.name}"

    def _trial_pays(self, hoped_gain: float, expected_loss: float) -> bool:
        """Work that has gone on for long is expected to go on for as long again."""
        so_far_s = sum(cell.actual_s for cell in self.cells.values())
        trial_s = max(2 * TRIAL_S, min(cell.actual_s for cell in self.cells.values() if cell.is_measured) / 2)
        chance = 0.2  # that the hope comes true
        return (
            hoped_gain > WORTH_A_TRIAL
            and self.trials < 1 + math.log2(1 + so_far_s / trial_s)
            and chance * hoped_gain * (so_far_s + 5) > expected_loss * trial_s
        )

    def to_profile(self) -> dict[str, Any]:
        cells = [{"setting": list(s), **asdict(cell)} for s, cell in self.cells.items() if cell.is_measured]
        return {"stock": list(self.stock), "cells": sorted(cells, key=lambda cell: -cell["actual_s"])[:16]}

    def recall(self, profile: dict[str, Any]) -> None:
        """Earlier runs count for no more than a few seconds, so that this one can overrule them."""
        self._stock = self.card.stock_near(*profile["stock"])
        for stored in profile["cells"]:
            setting, cell = Clocks(*stored["setting"]), Cell(**{k: stored[k] for k in asdict(Cell())})
            if setting == STOCK or setting in self.card.index:
                keep = min(1, max(4 / cell.actual_s, 4 / cell.pieces))
                sums = {name: getattr(cell, name) * keep for name in ("stock_s", "actual_s", "squares", "pieces")}
                self.cells[setting] = replace(cell, **sums, recent=cell.ratio)
        self.remembered, self.trials = True, len(self.cells) - 1
