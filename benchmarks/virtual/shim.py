"""An imitation of the shim's watcher and link: what a governor is told, with which times, and when."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from random import Random

from clfreq.core.policy import Policy
from clfreq.core.settings import VARIABLES
from clfreq.wire import shim as wire
from virtual.program import Program

Delivery = list[tuple[wire.Message, bytes]]

DEFAULT_SETTINGS = ("",) * len(VARIABLES)
DEVICE, WITH_SOURCE, WITHOUT_SOURCE = 1, 1, 2  # the ids of the device and of the two builds
EVENTS_S, EVENTS_NOISE_S = 3e-6, 1e-6  # that two CUDA events add to the launch between them
MEAN_LATE_S, MOST_LATE_S = 0.001, 0.008  # of a thread's wake-up, at a host load of 1


@dataclass(frozen=True)
class ShimRules:
    always_watched_ns: int = wire.ALWAYS_WATCHED_NS
    watch_every_ns: int = wire.WATCH_EVERY_NS  # of work
    watch_after_ns: int = wire.WATCH_EVERY_NS  # of time
    watch_spread: float = 0.5  # those two are drawn anew for each bag, within this share
    least_cost_ns: int = wire.LEAST_COST_NS
    max_bag: int = wire.MAX_BAG
    poll_ns: int = wire.POLL_NS
    slowest_poll_ns: int = wire.SLOWEST_POLL_NS
    announced_ns: int = wire.ANNOUNCED_NS
    batch_ns: int = wire.BATCH_NS
    sends_every_start: bool = False  # a short launch's too, with the next batch


def settings_for(policy: Policy, host_w: float = 0.0, limit_on: str = "wall", mode: str = "") -> tuple[str, ...]:
    """The values of ``settings.VARIABLES`` that ask for this."""
    values = {
        "CLFREQ_POLICY": policy.name,
        "CLFREQ_MAX_SLOWDOWN": "" if policy.max_slowdown is None else f"{100 * policy.max_slowdown:.10g}%",
        "CLFREQ_HOST_WATTS": f"{host_w:g}" if host_w else "",
        "CLFREQ_LIMIT_ON": limit_on,
        "CLFREQ_MODE": mode,
    }
    return tuple(values.get(name, "") for name in VARIABLES)


def lateness_s(load: float, random: Random) -> float:
    return min(load * random.expovariate(1 / MEAN_LATE_S), MOST_LATE_S) if load else 0.0


class Shim:
    """Of one process. ``take`` has something to do at ``due_s``."""

    def __init__(self, program: Program, rank: int, settings: tuple[str, ...], rules: ShimRules, seed: int) -> None:
        self._conditions, self._settings, self._rules = program.conditions, settings, rules
        self._api = program.api
        self._started_s: dict[int, float] = {}  # by queue
        self._random = Random(f"watcher {seed}")
        self._poll_s, self._slowest_poll_s = rules.poll_ns / 1e9, rules.slowest_poll_ns / 1e9
        self._announced_s, self._batch_s = rules.announced_ns / 1e9, rules.batch_ns / 1e9
        self._looked_s, self._stamp_ns = 0.0, 0  # the look that saw the latest change, and the time that it gave
        self._slots = program.slots(rank)
        self._costs_ns: list[int | None] = []  # of the slots that are declared
        self._running: dict[int, tuple[int, int]] = {}  # by queue: when its watched launch was queued, and started
        self._unannounced: dict[int, tuple[float, int, bool]] = {}  # by queue: when its start is due, slot, urgency
        self._outbox: list[tuple[float, wire.Message, bytes]] = []  # each with the time at which it is written
        self.due_s = self._send_s = math.inf
        self._introduce(program, rank)

    def _introduce(self, program: Program, rank: int) -> None:
        shares = {call.kernel: call.app.shares for call in program.calls(rank)}
        self._with_source = {kernel: dict(some) for kernel, some in shares.items() if some}
        self._post(0.0, wire.Configure(self._settings), 0.0)
        self._post(0.0, wire.Device(DEVICE, program.world.table.name, 0), 0.0)
        if self._with_source:
            source = json.dumps(self._with_source, sort_keys=True).encode()
            self._post(0.0, wire.Build(WITH_SOURCE, DEVICE, bytes=len(source)), 0.0, source)
        if len(self._with_source) < len(shares):
            self._post(0.0, wire.Build(WITHOUT_SOURCE, DEVICE), 0.0)

    def _post(self, at_s: float, message: wire.Message, may_wait_s: float, following: bytes = b"") -> None:
        self._outbox.append((at_s, message, following))
        if at_s + may_wait_s < self._send_s:
            self._send_s = at_s + may_wait_s
            self.due_s = min(self.due_s, self._send_s)

    def _look(self, now_s: float, queued_s: float) -> int:
        """The time that the watcher gives to what happens now: halfway between two of its looks."""
        if now_s > self._looked_s:
            period_s = (now_s - max(self._looked_s, queued_s)) / 64
            if period_s <= self._poll_s and not self._conditions.host_load:
                looks_s = math.ceil(now_s / self._poll_s) * self._poll_s
                before_s = max(looks_s - self._poll_s, self._looked_s)
            else:
                period_s = min(max(period_s, self._poll_s), self._slowest_poll_s)
                before_s, looks_s = self._uneven_looks(now_s, period_s)
            self._looked_s, self._stamp_ns = looks_s, int((before_s + looks_s) * 5e8)
        return self._stamp_ns

    def _uneven_looks(self, now_s: float, period_s: float) -> tuple[float, float]:
        """The looks on either side of this moment, when each follows the last by a period and its own lateness."""
        load = self._conditions.load(now_s)
        earliest_s = now_s - (period_s + MOST_LATE_S * bool(load)) * (1 + self._random.random())
        before_s = looks_s = max(self._looked_s, earliest_s)
        while looks_s < now_s:
            before_s, looks_s = looks_s, looks_s + period_s + lateness_s(load, self._random)
        return before_s, looks_s

    def started(self, now_s: float, queue: int, slot: int, queued_s: float) -> None:
        if slot >= len(self._costs_ns):
            self._declare_up_to(slot, now_s)
        self._running[queue] = int(queued_s * 1e9), self._look(now_s, queued_s)
        self._started_s[queue] = now_s
        cost_ns = self._costs_ns[slot]
        is_long = cost_ns is None or cost_ns >= self._rules.announced_ns
        if is_long or self._rules.sends_every_start:
            due_s, is_urgent = self._looked_s, is_long
        else:
            due_s, is_urgent = self._looked_s + self._announced_s, True
        self._unannounced[queue] = due_s, slot, is_urgent
        if due_s < self.due_s:
            self.due_s = due_s

    def _declare_up_to(self, last: int, now_s: float) -> None:
        for slot in range(len(self._costs_ns), last + 1):
            kernel, items = self._slots[slot]
            build = WITH_SOURCE if kernel in self._with_source else WITHOUT_SOURCE
            self._post(now_s, wire.Slot(slot, build, DEVICE, kernel, self._settings, (items,), api=self._api), 0.0)
            self._costs_ns.append(None)

    def ended(self, now_s: float, queue: int, slot: int, bag: tuple[tuple[int, int], ...], more: bool) -> None:
        (queued_ns, start_ns), end_ns = self._running.pop(queue), self._look(now_s, 0.0)
        self._unannounced.pop(queue, None)
        if bag and len(self._costs_ns) < len(self._slots):
            self._declare_up_to(max(bag)[0], now_s)
        if self._api == "cuda":
            exact_s = now_s - self._started_s[queue] + abs(self._random.gauss(EVENTS_S, EVENTS_NOISE_S))
            start_ns = end_ns - round(exact_s * 1e9)
        took_ns, cost_ns = end_ns - start_ns, self._costs_ns[slot] or 0
        self._costs_ns[slot] = took_ns if took_ns > cost_ns else (3 * cost_ns + took_ns) // 4
        self._post(self._looked_s, wire.End(slot, queue, queued_ns, start_ns, end_ns, bag, more), self._batch_s)

    def leave(self, now_s: float) -> None:
        self._post(max(now_s, self._looked_s), wire.Leave(1), 0.0)

    def take(self, now_s: float) -> Delivery:
        """What reaches the governor now."""
        for queue, (due_s, slot, is_urgent) in list(self._unannounced.items()):
            if due_s <= now_s:
                del self._unannounced[queue]
                self._post(due_s, wire.Start(slot, queue, self._running[queue][1]), 0.0 if is_urgent else self._batch_s)
        sent: Delivery = []
        if now_s >= self._send_s:
            sent = [(message, following) for at_s, message, following in self._outbox if at_s <= now_s]
            unwritten = [one for one in self._outbox if one[0] > now_s]
            self._outbox, self._send_s = [], math.inf
            for at_s, message, following in unwritten:
                self._post(at_s, message, self._batch_s if isinstance(message, wire.End) else 0.0, following)
        self.due_s = min([self._send_s, *(due_s for due_s, _, _ in self._unannounced.values())])
        return sent
