"""Baselines that are calculated from the true curves, for a program whose commands run strictly one after another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from clfreq.core.policy import Policy
from clfreq.model import paper, pareto
from clfreq.model.curve import Floats
from clfreq.model.evidence import Evidence
from virtual.gpu import STALL_S
from virtual.outcome import Score
from virtual.program import ENQUEUE_S, PAUSE_S, Burst, Call, Command, Loop, Program
from virtual.truth import GRACE_S
from virtual.world import SLEEP_AFTER_S, App, World

BRIEF_S, BLOCK_S = 0.005, 0.05  # the oracle gives one setting to each block of stretches too brief to repay a stall

Mix = dict[App, float]  # seconds at stock


def is_calculable(program: Program) -> bool:
    """Heat is allowed and left out: it changes the run at stock as much as any other."""
    bursts = [burst for rank in program.ranks for burst in rank]
    is_serial = all(len(one.queues) == 1 and not one.arrives_s and one.enqueue_s <= ENQUEUE_S for one in bursts)
    rounds_are_alike = len(program.ranks) == 1 or all(len(set(rank)) == 1 for rank in program.ranks)
    return is_serial and rounds_are_alike and not program.conditions.host_load


def _runs(world: World, commands: Sequence[Command]) -> list[tuple[App, float]]:
    """Of one application, or of no kernel."""
    runs: list[tuple[App, float]] = []
    for one in commands:
        app, seconds = (one.app, one.stock_s) if isinstance(one, Call) else (world.idle, one.seconds)
        if runs and runs[-1][0] is app:
            seconds += runs.pop()[1]
        runs.append((app, seconds))
    return runs


def _stretches(world: World, asleep: App, bursts: Sequence[Burst]) -> Iterator[Mix]:
    """A loop through one application, or through brief runs only, is one stretch. Otherwise each run is."""
    for burst in bursts:
        if burst.host_s:
            yield {world.idle: min(burst.host_s, SLEEP_AFTER_S)}
        if burst.host_s > SLEEP_AFTER_S:
            yield {asleep: burst.host_s - SLEEP_AFTER_S}
        for loop in burst.queues[0]:
            runs = _runs(world, loop.body)
            if len(runs) == 1 or (loop.body_s < BLOCK_S and all(seconds < BRIEF_S for _, seconds in runs)):
                yield {app: loop.times * sum(s for one, s in runs if one is app) for app, _ in runs}
            else:
                yield from ({app: seconds} for app, seconds in runs * loop.times)


def _blocks(program: Program, rank: int, bursts: Sequence[Burst]) -> tuple[Floats, Floats]:
    """Time and energy, with a row for each block and a column for each pair. Stock's column is for no lock."""
    world = program.world
    asleep_w = [min(world.idle_w) if pair == world.stock else idle_w for pair, idle_w in enumerate(world.idle_w)]
    asleep = App("asleep", world.idle.time_s, asleep_w, world.idle.reached)
    apps = list(dict.fromkeys([asleep, world.idle, *(call.app for call in program.calls(rank))]))
    rows: list[Mix] = []
    filled_s = BLOCK_S
    for mix in _stretches(world, asleep, bursts):
        seconds = sum(mix.values())
        if seconds >= BRIEF_S or filled_s >= BLOCK_S:
            rows.append(dict.fromkeys(apps, 0.0))
            filled_s = BLOCK_S if seconds >= BRIEF_S else 0
        for app, stock_s in mix.items():
            rows[-1][app] += stock_s
        filled_s += seconds
    seconds_by_app = np.array([list(row.values()) for row in rows])
    time_s = seconds_by_app @ np.array([app.time_s for app in apps])
    return time_s, seconds_by_app @ np.array([app.energy_j for app in apps]) + program.host_w * time_s


class Calculated:
    oracle_is_a_bound = True

    def __init__(self, program: Program, switch_s: float) -> None:
        self._program, self._world, self._switch_s = program, program.world, switch_s
        has_ranks = len(program.ranks) > 1
        self._rounds = len(program.ranks[0]) if has_ranks else 1
        self._bursts = [rank[:1] if has_ranks else rank for rank in program.ranks]  # of one round
        self._blocks = [_blocks(program, rank, bursts) for rank, bursts in enumerate(self._bursts)]
        self._time_s = np.array([time_s.sum(axis=0) for time_s, _ in self._blocks])  # by rank and pair
        self._energy_j = np.array([energy_j.sum(axis=0) for _, energy_j in self._blocks])
        self._waiting_w = np.array(self._world.idle_w) + program.host_w
        met_s = self._time_s.max(axis=0)
        self._fixed_j = self._rounds * (self._energy_j + (met_s - self._time_s) * self._waiting_w).sum(axis=0)
        self._fixed_s = self._rounds * met_s
        self.stock_j, self.stock_s = float(self._fixed_j[self._world.stock]), float(self._fixed_s[self._world.stock])
        self._active_s = self.stock_s - sum(burst.host_s for burst in program.ranks[0] if burst.host_s > PAUSE_S)

    def _score(self, energy_j: float, time_s: float) -> Score:
        return Score(float(1 - energy_j / self.stock_j), float((time_s - self.stock_s) / self._active_s))

    def _allowed_s(self, policy: Policy) -> float:
        return np.inf if policy.cap is None else self.stock_s + policy.cap * self._active_s + GRACE_S

    def fixed(self, policy: Policy) -> Score:
        """The best single setting in hindsight, made before the run at no cost."""
        pair = np.where(self._fixed_s <= self._allowed_s(policy), self._fixed_j, np.inf).argmin()
        return self._score(self._fixed_j[pair], self._fixed_s[pair])

    def paper(self, policy: Policy) -> Score:
        """Each launch waits for the clocks that the paper's model picks, unless the one before it had the same."""
        table, ranks = self._world.table, []
        model = paper.nearest(table)
        for rank, bursts in enumerate(self._bursts):
            apps = {call.app for call in self._program.calls(rank)}
            clocks = {app: pareto.choose(model.predict(Evidence(app.shares), table), policy) for app in apps}
            ranks.append(self._switching_at_launches(bursts, {app: table.pairs.index(clocks[app]) for app in apps}))
        energy_j, time_s, waiting_w = np.array(ranks).T
        energy_j += (time_s.max() - time_s) * waiting_w
        return self._score(self._rounds * energy_j.sum(), self._rounds * time_s.max())

    def _switching_at_launches(self, bursts: Sequence[Burst], picks: dict[App, int]) -> tuple[float, float, float]:
        """Energy and time, and the power of waiting afterwards."""
        energy_j = time_s = 0.0
        pair = next(iter(picks.values())) if len(set(picks.values())) == 1 else self._world.stock
        for burst in bursts:
            awake_s = min(burst.host_s, SLEEP_AFTER_S)
            energy_j += awake_s * self._waiting_w[pair] + (burst.host_s - awake_s) * self._waiting_w.min()
            time_s += burst.host_s
            for loop in burst.queues[0]:
                for times in (1, loop.times - 1):  # the first pass begins at other clocks than the rest
                    pass_j, pass_s, pair = self._one_pass(loop, picks, pair)
                    energy_j, time_s = energy_j + times * pass_j, time_s + times * pass_s
        return energy_j, time_s, self._waiting_w[pair]

    def _one_pass(self, loop: Loop, picks: dict[App, int], pair: int) -> tuple[float, float, int]:
        runs, pairs = _runs(self._world, loop.body), [pair]
        energy_j = time_s = 0.0
        for app, stock_s in runs:
            pairs.append(pair := picks.get(app, pair))
            energy_j += stock_s * (app.energy_j[pair] + self._program.host_w * app.time_s[pair])
            time_s += stock_s * app.time_s[pair]
        switched_to = [new for old, new in pairwise(pairs) if old != new]
        waiting_j = self._switch_s * self._waiting_w[switched_to].sum()
        return energy_j + waiting_j, time_s + self._switch_s * len(switched_to), pair

    def _least(self, prices_w: Floats) -> Floats:
        """For each price of time, the least of energy + price × time that any schedule reaches."""
        prices = prices_w[:, None]
        if len(self._blocks) > 1:  # every round is the same, so each rank keeps the setting that suits the barrier
            met_s = np.unique(self._time_s)
            slack_s = met_s[:, None, None] - self._time_s
            energy_j = np.where(slack_s >= 0, self._energy_j + slack_s * self._waiting_w, np.inf)
            return np.asarray((energy_j.min(axis=2).sum(axis=1) + prices * met_s).min(axis=1) * self._rounds)
        time_s, energy_j = (np.vstack((0 * part[0], part.cumsum(axis=0))) for part in self._blocks[0])
        stock_s, stall_j = time_s[:, self._world.stock], STALL_S * (self._waiting_w + prices)
        # A setting holds for a switch's cost at least, so one that holds until block i began by block latest[i].
        latest = np.searchsorted(stock_s, stock_s - self._switch_s, "right") - 1
        best, lead = np.zeros((len(time_s), len(prices), 1)), np.zeros_like(stall_j)
        for i in range(1, len(time_s)):  # lead: the least cost of ending on each pair, less that of never leaving it
            if (j := latest[i]) > 0:
                np.minimum(lead, best[j] + stall_j - energy_j[j] - prices * time_s[j], out=lead)
            best[i] = (lead + energy_j[i] + prices * time_s[i]).min(axis=1, keepdims=True)
        return best[-1, :, 0]

    def oracle(self, policy: Policy) -> float:
        """The saving of a schedule that knows the curves and the future, and begins each switch ahead of time.

        Under a limit it is the Lagrangian bound, which no schedule beats, and which spends all of the limit.
        """
        if policy.cap is None:
            return float(1 - self._least(np.zeros(1))[0] / self.stock_j)
        prices_w = np.append(0, np.geomspace(0.03, 8, 9)) * self.stock_j / self._active_s
        for _ in range(3):
            bounds_j = self._least(prices_w) - prices_w * self._allowed_s(policy)
            top = int(bounds_j.argmax())
            prices_w = np.linspace(prices_w[max(top - 1, 0)], prices_w[min(top + 1, len(prices_w) - 1)], 7)
        return float(1 - bounds_j.max() / self.stock_j)
