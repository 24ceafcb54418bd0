"""What the governor is compared with. All but the utilisation governor are calculated from the true curves."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from clfreq.core.policy import Policy
from clfreq.governor.card import STOCK
from clfreq.model import paper, pareto
from clfreq.model.curve import Floats
from replay.device import STALL_S, Device, Driver, play
from replay.stream import Entry, Outcome, Stream
from replay.world import SLEEP_AFTER_S, App, World

BRIEF_S, BLOCK_S = 0.005, 0.05  # the oracle gives one setting to each block of stretches too brief to repay a stall


def _stretches(world: World, entries: list[Entry]) -> Iterator[tuple[App, float]]:
    """Runs of one application, and of idling, with their seconds at stock."""
    app, seconds = entries[0][0].app, 0.0
    for call, pause_s in entries:
        if pause_s or call.app is not app:
            yield app, seconds
            if pause_s:
                yield world.idle, min(pause_s, SLEEP_AFTER_S)
            if pause_s > SLEEP_AFTER_S:
                yield world.asleep, pause_s - SLEEP_AFTER_S
            app, seconds = call.app, 0.0
        seconds += call.stock_s
    yield app, seconds


def _blocks(stream: Stream, entries: list[Entry]) -> tuple[Floats, Floats]:
    """Time and energy, with a row for each block and a column for each pair. Stock's column is for no lock."""
    world = stream.world
    column = {app: i for i, app in enumerate({world.asleep: 0, world.idle: 0} | {call.app: 0 for call, _ in entries})}
    rows: list[list[float]] = []
    filled_s = BLOCK_S
    for app, seconds in _stretches(world, entries):
        if seconds >= BRIEF_S or filled_s >= BLOCK_S:
            rows.append([0.0] * len(column))
            filled_s = BLOCK_S if seconds >= BRIEF_S else 0
        rows[-1][column[app]] += seconds
        filled_s += seconds
    energy_j = np.array([app.energy_j for app in column])
    energy_j[0] = np.where(np.arange(len(world.idle_w)) == world.stock, energy_j[0], world.idle_w)
    time_s = np.array(rows) @ np.array([app.time_s for app in column])
    return time_s, np.array(rows) @ energy_j + stream.host_w * time_s


class Utilisation(Driver):
    """Like Linux's ondemand: stock when the GPU is busy, and else a core clock in proportion to the load."""

    PERIOD_S, BUSY = 0.1, 0.9

    def __init__(self) -> None:
        self.wake_s, self._busy_s = self.PERIOD_S, 0.0

    def wake(self, device: Device) -> None:
        period_s, table = max(self.PERIOD_S, device.switch_s), device.world.table
        load, self._busy_s = (device.busy_s - self._busy_s) / period_s, device.busy_s
        pair = table.nearest(round(table.stock.core_mhz * min(load / self.BUSY, 1)))
        if (wish := STOCK if pair == table.stock else pair) != device.asked:
            device.ask(wish)
        self.wake_s = device.now_s + period_s


class Baselines:
    def __init__(self, stream: Stream, switch_s: float) -> None:
        self._stream, self._world, self._switch_s = stream, stream.world, switch_s
        self._blocks = [_blocks(stream, entries) for entries in stream.ranks]
        self._time_s, self._energy_j = np.array([np.sum(rank, axis=1) for rank in self._blocks]).transpose(1, 0, 2)
        self._waiting_w = np.array(self._world.idle_w) + stream.host_w
        met_s = self._time_s.max(axis=0)
        fixed_j = (self._energy_j + (met_s - self._time_s) * self._waiting_w).sum(axis=0)
        self._fixed = [Outcome(*row) for row in (np.column_stack((fixed_j, met_s)) * stream.rounds).tolist()]
        self.stock = self._fixed[self._world.stock]

    def fixed(self, policy: Policy) -> Outcome:
        """The best single setting in hindsight, made before the run at no cost."""
        return min(
            one for one in self._fixed if policy.cap is None or one.time_s <= self.stock.time_s * (1 + policy.cap)
        )

    @cached_property
    def utilisation(self) -> Outcome:
        return play(self._stream, [Device(self._world, self._switch_s, Utilisation(), 0) for _ in self._stream.ranks])

    def paper(self, policy: Policy) -> Outcome:
        """Each launch waits for the clocks that the paper's model picks, unless the one before it had the same."""
        table, ranks = self._world.table, []
        model, waiting_w = paper.nearest(table), self._waiting_w
        for entries in self._stream.ranks:
            counts = Counter(call for call, _ in entries)
            picks = {
                call: table.pairs.index(pareto.choose(model.predict(call.evidence, table), policy)) for call in counts
            }
            order = np.array([picks[call] for call, _ in entries])
            switches = order != np.roll(order, 1)
            pauses_s = np.array([pause_s for _, pause_s in entries])
            waits_s = switches * self._switch_s + np.minimum(pauses_s, SLEEP_AFTER_S)
            asleep_s = np.maximum(pauses_s - SLEEP_AFTER_S, 0).sum()
            work_s = sum(n * call.stock_s * call.app.time_s[picks[call]] for call, n in counts.items())
            work_j = sum(n * call.stock_s * call.app.energy_j[picks[call]] for call, n in counts.items())
            energy_j = work_j + self._stream.host_w * work_s + waits_s @ waiting_w[order] + asleep_s * waiting_w.min()
            ranks.append((energy_j, work_s + waits_s.sum() + asleep_s, waiting_w[order[-1]], switches.sum()))
        energy_j, time_s, idle_w, switched = np.array(ranks).T
        energy_j, rounds = energy_j + (time_s.max() - time_s) * idle_w, self._stream.rounds
        return Outcome(float(energy_j.sum() * rounds), float(time_s.max() * rounds), int(switched.sum() * rounds))

    def _least(self, prices_w: Floats) -> Floats:
        """For each price of time, the least of energy + price × time that any schedule reaches."""
        prices = prices_w[:, None]
        if self._stream.rounds > 1:  # every round is the same, so each rank keeps the setting that suits the barrier
            met_s = np.unique(self._time_s)
            slack_s = met_s[:, None, None] - self._time_s
            energy_j = (
                np.where(slack_s >= 0, self._energy_j + slack_s * self._waiting_w, np.inf).min(axis=2).sum(axis=1)
            )
            return np.asarray((energy_j + prices * met_s).min(axis=1) * self._stream.rounds)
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

    def oracle_j(self, policy: Policy) -> float:
        """The energy of a schedule that knows the curves and the future, and begins each switch ahead of time.

        Under a cap it is the Lagrangian bound, which no schedule beats, and which spends the cap to the last second.
        """
        if policy.cap is None:
            return float(self._least(np.zeros(1))[0])
        allowed_s = self.stock.time_s * (1 + policy.cap)
        prices_w = np.append(0, np.geomspace(0.03, 8, 9)) * self.stock.energy_j / self.stock.time_s
        for _ in range(3):
            bounds_j = self._least(prices_w) - prices_w * allowed_s
            top = int(bounds_j.argmax())
            prices_w = np.linspace(prices_w[max(top - 1, 0)], prices_w[min(top + 1, len(prices_w) - 1)], 7)
        return float(bounds_j.max())
