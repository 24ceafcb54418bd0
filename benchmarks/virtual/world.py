"""What the virtual GPU runs on: each application's measured time and power at every clock of a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from typing import Literal

import numpy as np

from clfreq.core.clocks import ClockTable
from clfreq.model.curve import Floats, grid, stock_index
from clfreq.model.library import Model
from clfreq.training.families import family
from clfreq.training.scoring import Case, cases
from clfreq.training.sweeps import Sweep
from clfreq.training.validation import HeldOut

TUNING_FOLD, REPORTED_FOLDS = 0, (1, 2)
ERRATIC = ("Sobel5", "Sobel7")  # their rows show less energy at 135 MHz than at any other clock
DENSE_CLOCKS, NEIGHBOURS = 100, 4
IDLE_SHARE = 0.6  # of the least power that an application draws at the same clocks; the sweeps have no idle rows
SLEEP_AFTER_S = 0.25  # of idling, after which a GPU that is not locked falls to its lowest clocks

Sensor = Literal["nvml", "power", "counter", "none"]  # NVML has both of those, and memory utilisation


@dataclass(frozen=True, eq=False)
class App:
    """The lists hold a value for each pair of clocks that may be asked for, and for one second of work at stock."""

    name: str
    time_s: list[float]
    energy_j: list[float]
    reached: list[int]  # the pair that it runs at
    shares: Mapping[str, float] | None = None  # the ten that its source shows, if it has one
    memory_utilisation: float = 0.0  # at stock


@dataclass(frozen=True, eq=False)
class World:
    name: str
    table: ClockTable
    apps: Sequence[App]
    idle_w: list[float]
    model: Model
    has_utilisations: bool = False  # measured ones
    sensor: Sensor = "nvml"

    @cached_property
    def stock(self) -> int:
        return stock_index(self.table)

    @cached_property
    def idle(self) -> App:
        """A second in which no kernel runs."""
        return App("idle", [1.0] * len(self.idle_w), self.idle_w, list(range(len(self.idle_w))))

    def capped(self, share: float) -> World:
        """Under a power limit at this share of the hungriest application's draw, the core clock gives way."""
        limit_w, memory = share * max(app.energy_j[self.stock] for app in self.apps), grid(self.table)[:, 1]

        def held(app: App) -> App:
            time_s, energy_j = np.array(app.time_s), np.array(app.energy_j)
            is_stable = (energy_j / time_s <= limit_w) | (np.diff(memory, prepend=0) > 0)
            at = np.maximum.accumulate(np.where(is_stable, np.arange(len(memory)), 0))
            time_s, energy_j = np.array([time_s[at], energy_j[at]]) / time_s[at[self.stock]]
            return replace(app, time_s=time_s.tolist(), energy_j=energy_j.tolist(), reached=at.tolist())

        return replace(self, apps=[held(app) for app in self.apps])


def _smoothed(values: Floats) -> Floats:
    """A running mean of logarithms. Without it, an oracle would collect the luckiest of 187 noisy measurements."""
    padded = np.pad(np.log(values), NEIGHBOURS, "reflect", reflect_type="odd")
    return np.exp(np.lib.stride_tricks.sliding_window_view(padded, 2 * NEIGHBOURS + 1).mean(axis=1))


def slowed_by_core(table: ClockTable, time_s: Sequence[float]) -> float:
    """From 0 for a kernel that ignores the core clock, to 1 for one whose speed is in proportion to it."""
    lower = table.nearest(round(0.7 * table.stock.core_mhz))
    return (time_s[table.pairs.index(lower)] - 1) / (table.stock.core_mhz / lower.core_mhz - 1)


def _memory_utilisation(case: Case, time_s: Sequence[float]) -> float:
    """Where the sweep has none, it is made up: the less a kernel follows the core clock, the higher it tends to be."""
    if (measured := (case.features.utilisation or {}).get("dram_util")) is not None:
        return measured
    memory_bound = min(max(1 - slowed_by_core(case.sweep.table, time_s), 0), 1)
    return (0.1 + 0.8 * memory_bound) * Random(case.name).uniform(0.3, 1)


def app_of(case: Case, is_raw: bool) -> App:
    table = case.sweep.table
    row = next(row for row in case.sweep.measurements[case.name] if row.clocks == table.stock)
    time_s, energy_j = 1 / case.speedup, case.energy * row.energy_mj / row.time_ms
    if len(time_s) > DENSE_CLOCKS and not is_raw:
        time_s, energy_j = np.array([_smoothed(time_s), _smoothed(energy_j)]) / _smoothed(time_s)[stock_index(table)]
    utilisation = _memory_utilisation(case, time_s.tolist())
    return App(
        case.name, time_s.tolist(), energy_j.tolist(), list(range(len(time_s))), case.features.shares, utilisation
    )


def idle_w_of(apps: Sequence[App]) -> list[float]:
    return (IDLE_SHARE * np.min([np.divide(app.energy_j, app.time_s) for app in apps], axis=0)).tolist()


def worlds(sweeps: Sequence[Sweep], fold: int, is_raw: bool = False, programs: Sequence[Sweep] = ()) -> list[World]:
    """Each GPU with its applications of one fold, and a model that has seen none of that fold.

    Without the sweeps of whole ``programs``, the model loses every one of them that holds a family of the fold.
    """
    apps = {
        sweep: [app_of(case, is_raw) for case in cases(sweep) if case.scored.all() and case.name not in ERRATIC]
        for sweep in sweeps
    }
    families = set(
        sorted({family(app.name) for some in apps.values() for app in some})[fold :: 1 + len(REPORTED_FOLDS)]
    )
    model = HeldOut([*sweeps, *programs]).embedded(families)
    found = []
    for sweep, every in apps.items():
        if len(chosen := [app for app in every if family(app.name) in families]) > 1:
            is_measured = all(workload.evidence.utilisation for workload in sweep.workloads)
            found.append(World(sweep.name, sweep.table, chosen, idle_w_of(every), model, is_measured))
    return found
