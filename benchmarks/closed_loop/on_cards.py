"""The closed loop on a simulated AMD or Intel card, whose clock sets the kernels' speed and its own sensors' power."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from cards import Machine, MountedCard
from cards.card import Write
from virtual import Program, Truth
from virtual.shapes import call, looped
from virtual.world import App, World

from clfreq.core.clocks import ClockTable
from clfreq.model import default
from closed_loop import accounts, loop

STEP_MHZ = 10  # of the curves; the kernels take the nearest point
LAUNCH_S = 0.05
# For each application, the share of the stock clock below which its time follows the clock.
SLOWS_BELOW = {"memory": 0.6, "compute": 2.0}


class CardWiring:
    def __init__(self, card: MountedCard) -> None:
        self.path, self._card = card.clock_file, card
        self._words = np.memmap(self.path, np.uint32, "r", shape=2)
        self._drawn: tuple[float, bool] | None = None

    def clocks(self) -> tuple[int, int]:
        core_mhz, mem_mhz = self._words.tolist()
        return core_mhz, mem_mhz

    def is_locked(self) -> bool:
        """A maximum does not keep an idle card's clocks up."""
        return False

    def draw(self, power_w: float, is_working: bool) -> None:
        if (power_w, is_working) != self._drawn:
            self._drawn = power_w, is_working
            self._card.draw(power_w, is_working)

    def show_memory_utilisation(self, share: float) -> None:
        """These cards show none."""


def world_of(card: MountedCard) -> World:
    """Made-up curves, since nobody has swept these cards. The voltage rises over the upper half of the clocks."""
    stock_mhz, mem_mhz = card.clocks()
    cores_mhz = card.model.levels_mhz or range(stock_mhz, card.model.lowest_mhz - 1, -STEP_MHZ)
    table = ClockTable.of(card.kind, card.model.driver, {mem_mhz or 1: cores_mhz})
    core = np.array([pair.core_mhz for pair in table.pairs]) / stock_mhz
    volts_squared = (0.65 + 0.35 * np.maximum(2 * core - 1, 0)) ** 2

    def app(name: str) -> App:
        time_s = (1 + (SLOWS_BELOW[name] / core) ** 24) ** (1 / 24)
        time_s /= time_s[-1]
        power_w = card.model.full_w * (0.3 + volts_squared * (0.3 * core + 0.4 / time_s))
        return App(name, time_s.tolist(), (time_s * power_w).tolist(), list(range(len(core))))

    idle_w = [0.1 * card.model.full_w] * len(core)
    return World(card.kind, table, [app(name) for name in SLOWS_BELOW], idle_w, default.embedded())


def steady(world: World, app_name: str, seconds: float) -> Program:
    (app,) = (app for app in world.apps if app.name == app_name)
    return replace(looped(world, [call(app, LAUNCH_S)], seconds), host_w=0.0)


def trespasses(card: MountedCard, stock_mhz: int, tuning: dict[str, Any], writes: list[Write]) -> list[Write]:
    """The writes that raised the clock, went to a file that is no cap on it, or changed the owner's tuning."""
    return [
        write
        for write in writes
        if write.core_mhz > stock_mhz or write.path not in card.model.clock_files or write.tuning != tuning
    ]


@dataclass(frozen=True)
class CardRun:
    truth: Truth  # by the kernels' own accounts
    reported: dict[str, Any]  # of this card
    notes: list[str]
    changed: list[str]  # the files and hidden settings that are not as they were found
    trespasses: list[Write]
    refused: list[Write]

    @property
    def reported_saving(self) -> float | None:
        """A card with no power reading has the model's share, and no joules."""
        if "saving" in self.reported:
            return self.reported["saving"]["share"]
        used_j, saved_j = self.reported["energy_j"], self.reported["saved_j"]
        return saved_j / (used_j + saved_j) if used_j else None


def run(machine: Machine, card: MountedCard, program: Program, policy: str, scratch: Path) -> CardRun:
    """What is learned stays in ``scratch``."""
    wiring = CardWiring(card)
    wiring.draw(program.world.idle_w[-1], False)
    found, tuning, stock_mhz, earlier = card.state(), card.tuning(), card.clocks()[0], len(card.writes())
    variables = {"CLFREQ_STATE_DIR": str(scratch / "state"), "CLFREQ_CACHE_DIR": str(scratch / "cache")}
    with mock.patch.dict(os.environ, variables, CLFREQ_SYSFS=str(machine.folder), CLFREQ_GPU=card.address):
        os.environ.pop("CLFREQ_NVML", None)
        live = loop.run(loop.host("pyopencl", scratch), program, policy, scratch, wiring)
    assert live.report
    left, writes = card.state(), card.writes()[earlier:]
    return CardRun(
        accounts.accounted(live, with_delays=True),
        live.report["gpus"][0],
        live.report["notes"],
        [name for name in found if left[name] != found[name]],
        trespasses(card, stock_mhz, tuning, writes),
        [write for write in writes if write.error],
    )
