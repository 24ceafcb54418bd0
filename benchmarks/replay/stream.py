"""A program as a list of launches, and the same cut into the steps that the shim reports."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from clfreq.model.evidence import Evidence
from replay.world import App, World

# As in shim/launches.c.
TIMED_S, WATCH_EVERY_S, WATCH_AFTER_PAUSE_S, LEAST_COST_S, MAX_BAG = 0.002, 0.004, 0.02, 2e-5, 32


@dataclass(frozen=True, eq=False)
class Call:
    """Launches of one kernel with the same arguments. It follows the curves of ``app``, whatever its source says."""

    kernel: str
    app: App
    stock_s: float
    items: float
    evidence: Evidence


Entry = tuple[Call, float]  # with the time that the host takes before it, having waited for the GPU; 0 if it did not


class Step(NamedTuple):
    """The unwatched launches with the pauses among them, then a pause, then the watched launch."""

    bag: tuple[tuple[Call, int], ...]
    bag_pauses_s: float
    pause_s: float
    call: Call

    @property
    def stock_s(self) -> float:
        return sum(call.stock_s * count for call, count in self.bag) + self.bag_pauses_s + self.call.stock_s


def watched(entries: list[Entry]) -> list[Step]:
    steps: list[Step] = []
    bag: dict[Call, int] = {}
    timed: set[Call] = set()
    unwatched_s = pauses_s = 0.0
    for place, (call, pause_s) in enumerate(entries, 1):
        unwatched_s += max(call.stock_s, LEAST_COST_S)
        is_due = call.stock_s >= TIMED_S or unwatched_s >= WATCH_EVERY_S or pauses_s + pause_s >= WATCH_AFTER_PAUSE_S
        if is_due or call not in timed or (len(bag) == MAX_BAG and call not in bag) or place == len(entries):
            steps.append(Step(tuple(bag.items()), pauses_s, pause_s, call))
            timed.add(call)
            bag, unwatched_s, pauses_s = {}, 0.0, 0.0
        else:
            bag[call] = bag.get(call, 0) + 1
            pauses_s += pause_s
    return steps


def lasting(entries: Iterable[Entry], seconds: float) -> list[Entry]:
    """As many of them as take this long at stock."""
    taken = []
    for entry in entries:
        taken.append(entry)
        if (seconds := seconds - entry[0].stock_s - entry[1]) <= 1e-9:
            break
    return taken


@dataclass(frozen=True, eq=False)
class Stream:
    """Each rank has a GPU of its own, and goes through its entries ``rounds`` times. They meet after each round."""

    world: World
    ranks: list[list[Entry]]
    rounds: int = 1
    host_w: float = 0.0

    @cached_property
    def steps(self) -> list[list[Step]]:
        return [watched(entries) for entries in self.ranks]


class Outcome(NamedTuple):
    energy_j: float  # of the GPUs and their share of the host
    time_s: float
    switches: int = 0
