"""What a governor is compared with: one clock for all programs, the best fixed clock for each, and an oracle."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.policy import Policy
from clfreq.model.curve import stock_index
from virtual.calculated import Calculated, is_calculable
from virtual.gpu import VirtualGpu
from virtual.outcome import Outcome, Score
from virtual.player import play
from virtual.program import Call, Program
from virtual.truth import GRACE_S, Truth
from virtual.world import App

# The clocks that are played: the best with the kernels no more than this much slower.
KERNEL_SLOWDOWNS = (0.005, 0.02, 0.035, 0.05, 0.08, 0.15, 0.25, 0.4, 0.7, np.inf)


def play_fixed(program: Program, clocks: Clocks, seed: int = 0) -> Outcome:
    """With these clocks set beforehand, at no cost."""
    return play(program, 0.0, seed, lambda gpu: gpu.lock(clocks))


def single_clock(table: ClockTable, apps: Sequence[App], limit: float | None) -> Clocks:
    """What a site sets after sweeping these applications: the best on average, with the mean slowdown in limits."""
    time_s, energy_j = np.array([app.time_s for app in apps]), np.array([app.energy_j for app in apps])
    stock = stock_index(table)
    slowdowns = (time_s / time_s[:, [stock]]).mean(axis=0) - 1
    energies = (energy_j / energy_j[:, [stock]]).mean(axis=0)
    return table.pairs[np.where(slowdowns <= (np.inf if limit is None else limit), energies, np.inf).argmin()]


def play_single_clock(program: Program, clocks: Clocks, seed: int) -> Outcome:
    """A site sets application clocks, under which an idle GPU still sleeps."""

    def set_up(gpu: VirtualGpu) -> None:
        gpu.sleeps_when_set = True
        gpu.lock(clocks)

    return play(program, 0.0, seed, set_up)


def _promising_clocks(program: Program, stock_s: float) -> set[Clocks]:
    """By the sum of the first rank's kernels, as if the time that they leave free at stock were there to be used."""
    world = program.world
    time_s, energy_j = np.zeros((2, len(world.table.pairs)))
    for loop in (loop for burst in program.ranks[0] for queue in burst.queues for loop in queue):
        for call in (one for one in loop.body if isinstance(one, Call)):
            time_s += loop.times * call.stock_s * np.array(call.app.time_s)
            energy_j += loop.times * call.stock_s * np.array(call.app.energy_j)
    energy_j += np.maximum(stock_s - time_s, 0) * world.idle_w + program.host_w * np.maximum(stock_s, time_s)
    slowdowns = time_s / time_s[world.stock] - 1
    return {world.table.pairs[np.where(slowdowns <= most, energy_j, np.inf).argmin()] for most in KERNEL_SLOWDOWNS}


class Played:
    """For overlapping queues, requests and a host that sets the pace: up to ten fixed clocks, played.

    The oracle is the best mix of two of them. That is no bound: a governor may beat it.
    """

    oracle_is_a_bound = False

    def __init__(self, program: Program) -> None:
        stock = play(program, 0.0, 0, None)
        outcomes = [stock, *(play_fixed(program, clocks) for clocks in _promising_clocks(program, stock.time_s))]
        truths = [Truth(outcome, stock) for outcome in outcomes]
        self._scores = [Score(truth.saving, truth.slowdown) for truth in truths]
        self._grace = GRACE_S / truths[0].active_s

    def _allowed(self, policy: Policy) -> float:
        return np.inf if policy.cap is None else policy.cap + self._grace

    def fixed(self, policy: Policy) -> Score:
        return max(score for score in self._scores if score.slowdown <= self._allowed(policy))

    def oracle(self, policy: Policy) -> float:
        allowed, savings = self._allowed(policy), [self.fixed(policy).saving]
        for fast, slow in product(self._scores, repeat=2):
            if fast.slowdown <= allowed < slow.slowdown:
                share = (allowed - fast.slowdown) / (slow.slowdown - fast.slowdown)
                savings.append(fast.saving + share * (slow.saving - fast.saving))
        return max(savings)


def baselines(program: Program, switch_s: float) -> Calculated | Played:
    """Either has ``fixed(policy)`` and ``oracle(policy)``. They keep the limit on wall time, over the whole run."""
    return Calculated(program, switch_s) if is_calculable(program) else Played(program)
