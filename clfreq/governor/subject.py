"""What is learned about one long kernel, or one phase of short ones, from its measurements and the model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.features import FEATURES
from clfreq.core.settings import Settings
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind
from clfreq.model import pareto
from clfreq.model.curve import Curve, Mask, grid
from clfreq.model.evidence import Evidence, Observation, Work

SCATTER = 0.02  # of one duration, until there are several
LEAST_ERROR = 0.002
POWER_IS_KNOWN = 0.04  # a standard error below this
TRIAL_S, LONGEST_TRIAL_S = 0.2, 1.0  # a trial ends between these, once its power is known
LEAST_PART = 0.15  # of a launch's time, for a setting's speed to be told from it
LEAST_LEFT = 0.01  # of its work; a setting that seems to have done less has at least been tried
MAX_CELLS = 16  # that the model is given, and that a profile keeps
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
        return self.has_lasted(TRIAL_S)

    def has_lasted(self, trial_s: float) -> bool:
        return self.actual_s >= (trial_s if self.power_error < POWER_IS_KNOWN else max(trial_s, LONGEST_TRIAL_S))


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
        self.trial_s = TRIAL_S
        self.remembered = False
        self._stock: Clocks | None = None
        self._tolerance = MISMATCH
        self._curve: tuple[object, Curve] | None = None

    def cell(self, setting: Clocks) -> Cell:
        return self.cells.get(setting) or self.cells.setdefault(setting, Cell())

    def has_measured(self, setting: Clocks) -> bool:
        return setting in self.cells and self.cells[setting].has_lasted(self.trial_s)

    @property
    def has_baseline(self) -> bool:
        return all(kind.at_stock.launches for kind in self.mix)

    @property
    def baseline_error(self) -> float:
        """The relative standard error of the time at stock, from the scatter of the best known setting."""
        stock, best = self.cells.get(STOCK), max(self.cells.values(), key=lambda cell: cell.pieces, default=None)
        return min(best.scatter / math.sqrt(stock.pieces), SCATTER) if best and stock and stock.pieces else SCATTER

    def reached(self, setting: Clocks, core_mhz: int, mem_mhz: int | None) -> None:
        cell = self.cell(setting)
        before_mhz = cell.reached_mhz or core_mhz
        cell.reached_mhz = before_mhz + (core_mhz - before_mhz) * (0.02 if cell.pieces else 0.2)
        if setting == STOCK and (not self._stock or abs(self._stock.core_mhz / cell.reached_mhz - 1) > CLAMPED):
            self._stock = self.card.stock = self.card.stock_near(cell.reached_mhz, mem_mhz)
            self.card.stock_is_known = True

    def timed(self, parts: Sequence[tuple[Clocks, float, float]], stock_s: float) -> None:
        """Work that takes ``stock_s`` at stock ran at these settings, from and to these times.

        Of several settings, the least known one is measured, by what the others leave over.
        """
        spent: dict[Clocks, float] = {}
        for setting, from_s, to_s in parts:
            spent[setting] = spent.get(setting, 0) + to_s - from_s
        if len(spent) == 1:
            return self._add(setting, spent[setting], stock_s, 1)
        doubts = self._latest.speedup_sd
        told = [one for one in spent if spent[one] >= min(LEAST_PART, 1 / len(spent)) * sum(spent.values()) * 0.99]
        setting = max(told, key=lambda one: (not self.cell(one).pieces, spent[one] * doubts[self.index(one)]))
        if not self.has_measured(STOCK) and spent.get(STOCK, 0) > 0.6 * sum(spent.values()):
            setting = STOCK
        left_s = stock_s - sum(spent[other] * self.speedup(other) for other in spent if other != setting)
        left_s = min(max(left_s, LEAST_LEFT * stock_s), stock_s)
        return self._add(setting, spent[setting], left_s, (left_s / stock_s) ** 2)

    def _add(self, setting: Clocks, actual_s: float, stock_s: float, pieces: float) -> None:
        """If the recent durations disagree with those before them, everything is learned anew."""
        cell, ratio = self.cell(setting), actual_s / stock_s
        weight = min(0.5, max(stock_s, actual_s) / (2 * self.trial_s)) * pieces
        cell.recent += weight * (ratio - cell.recent) if cell.pieces else ratio - cell.recent
        if cell.pieces >= 3 and cell.actual_s >= 2 * self.trial_s:
            noise = 4 * cell.scatter * math.sqrt(weight / 2 + 1 / cell.pieces)
            if len(self.mix) > 1:  # its parts differ, and each lasts for a while
                noise = max(noise, 2 * cell.scatter, 2 * self._tolerance)
            if abs(cell.recent / cell.ratio - 1) > max(self._tolerance, noise):
                return self._relearn()
        cell.stock_s += stock_s
        cell.actual_s += actual_s
        cell.squares += stock_s * ratio**2
        cell.pieces += pieces
        return None

    def _relearn(self) -> None:
        for kind in self.mix:
            kind.forget()
        self.restart()
        self._tolerance *= 1.3  # or a kernel whose time drifts would never be left in peace

    def restart(self) -> None:
        self.cells, self.target, self.trials, self.remembered, self._curve = {}, STOCK, 0, False, None

    @property
    def stock(self) -> Clocks:
        return self._stock or self.card.stock

    def curve(self, host_w: float) -> Curve:
        """Computed again only when a measurement has become markedly surer."""
        cells = sorted(sorted(self.cells.items(), key=lambda item: (item[0] != STOCK, -item[1].actual_s))[:MAX_CELLS])
        state = [
            (s, c.pieces and int(math.log(c.pieces, 1.6)) + 99, int(math.log(c.power_error, 1.3))) for s, c in cells
        ]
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

    @property
    def _latest(self) -> Curve:
        return self._curve[1] if self._curve else self.curve(0)

    def speedup(self, setting: Clocks) -> float:
        """By the curve as it was last computed, which is cheap enough for every launch."""
        return 1.0 if setting == STOCK else float(self._latest.speedup[self.index(setting)])

    def index(self, setting: Clocks) -> int:
        pair = self.stock if setting == STOCK else setting
        return self.card.index[pair if pair in self.card.index else self.card.table.nearest(*pair)]

    def reachable(self) -> Mask:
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
        pair = pareto.choose(self.curve(settings.host_w), settings.policy, self.reachable())
        return STOCK if pair == self.stock else pair

    def to_profile(self) -> dict[str, Any]:
        cells = [{"setting": list(s), **asdict(cell)} for s, cell in self.cells.items() if cell.is_measured]
        return {"stock": list(self.stock), "cells": sorted(cells, key=lambda cell: -cell["actual_s"])[:MAX_CELLS]}

    def recall(self, profile: dict[str, Any]) -> None:
        """Earlier runs count for no more than a few seconds, so that this one can overrule them."""
        self._stock = self.card.stock_near(*profile["stock"])
        for stored in profile["cells"]:
            setting, cell = Clocks(*stored["setting"]), Cell(**{k: stored[k] for k in asdict(Cell())})
            if setting == STOCK or setting in self.card.index:
                keep = min(1, max(4 / cell.actual_s, 4 / cell.pieces))
                sums = {name: getattr(cell, name) * keep for name in ("stock_s", "actual_s", "squares", "pieces")}
                self.cells[setting] = replace(cell, **sums, recent=cell.ratio)
        self.remembered, self.trials, self._curve = True, len(self.cells) - 1, None
