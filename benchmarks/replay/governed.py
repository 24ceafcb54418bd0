"""Puts the real state machine on a virtual GPU, and tells it only what the shim and NVML would."""

from __future__ import annotations

import json
import math
import time
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from clfreq.core.policy import Policy
from clfreq.core.settings import Settings
from clfreq.governor import profiles
from clfreq.governor.auto import Auto
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind, Launch, classify
from clfreq.model.evidence import Evidence, Work
from replay.device import Device, Driver, play
from replay.stream import Call, Outcome, Step, Stream

# As in shim/watcher.c and shim/link.c.
POLL_S, SLOWEST_POLL_S, ANNOUNCED_S, BATCH_S = 0.0005, 0.004, 0.02, 0.01
SETTER_S = 0.0045  # the call returns after this; the rest of a switch's cost passes unannounced

Store = dict[str, Any]  # profiles by the key of their kind


def scaled(evidence: Evidence, factor: float) -> Evidence:
    return replace(evidence, work=Work(*(factor * n for n in astuple(evidence.work)))) if evidence.work else evidence


class Governor(Driver):
    def __init__(self, auto: Auto, store: Store) -> None:
        self.auto, self.store = auto, store
        self.kinds: dict[str, Kind] = {}
        self.cpu_s = 0.0
        self._launches: dict[Call, Launch] = {}
        self._outbox: list[tuple[Any, ...]] = []
        self._poll_s = self._stamp_s = self._start_s = 0.0
        self._send_s = math.inf

    def _launch(self, call: Call) -> Launch:
        if call not in self._launches:
            group, size = classify(call.evidence, call.items, self.auto.card.table)
            if (key := f"{call.kernel}:{group}") not in self.kinds:
                kind = self.kinds[key] = Kind(key, call.kernel, scaled(call.evidence, 1 / size))
                if key in self.store:
                    profiles.recall(kind, self.store[key])
            self._launches[call] = Launch(self.kinds[key], size)
        return self._launches[call]

    def _seen(self, device: Device) -> float:
        """The time that the watcher gives to what happens now: halfway between two of its polls."""
        if (quiet_s := device.now_s - self._poll_s) > 0:
            period_s = min(max(quiet_s / 64, POLL_S), SLOWEST_POLL_S)
            self._poll_s += period_s if quiet_s < period_s else quiet_s + device.random.random() * period_s
            self._stamp_s = self._poll_s - period_s / 2
        return self._stamp_s

    def _post(self, message: tuple[Any, ...], is_urgent: bool) -> None:
        self._outbox.append((self._poll_s, *message))
        self._send_s = min(self._send_s, self._poll_s + (0 if is_urgent else BATCH_S))
        self.wake_s = min(self.wake_s, self._send_s)

    def started(self, device: Device, step: Step) -> None:
        is_urgent = step.call not in self._launches or step.call.stock_s >= ANNOUNCED_S
        self._start_s = max(self._seen(device), (device.queued_s + self._poll_s) / 2 if step.pause_s else 0)
        if device.now_s + step.call.stock_s > self._poll_s:
            self._post((self.auto.started, self._launch(step.call), self._start_s), is_urgent)

    def ended(self, device: Device, step: Step) -> None:
        times_s = device.queued_s, self._start_s, max(self._seen(device), self._start_s)
        bag = [(self._launch(call), count) for call, count in step.bag]
        self._post((self.auto.ended, self._launch(step.call), times_s, bag), False)

    def wake(self, device: Device) -> None:
        auto, now_s, began = self.auto, device.now_s, time.thread_time()
        auto.is_shared = device.is_shared
        if now_s >= self._send_s:
            while self._outbox and self._outbox[0][0] <= now_s:
                _, event, *arguments = self._outbox.pop(0)
                event(*arguments)
            self._send_s = self._outbox[0][0] + BATCH_S if self._outbox else math.inf
        auto.sampled(now_s, device.reached)
        if now_s >= auto.counter.read_at_s:
            auto.counted(now_s, device.counter_j)
        due_s = auto.decide(now_s)
        if (wish := auto.wish or STOCK) != device.asked and auto.settings.mode == "control":
            device.ask(wish)
            auto.timeline.switched(now_s, due_s := now_s + min(SETTER_S, device.switch_s), wish)
        self.wake_s = min(
            max(min(due_s, auto.counter.read_at_s if auto.wish else math.inf), now_s + 1e-4), self._send_s
        )
        self.cpu_s += time.thread_time() - began

    def profiles(self) -> Store:
        return {kind.key: json.loads(json.dumps(profile)) for kind, profile in profiles.learned(self.auto).items()}


@dataclass
class Run:
    """One run of a program under the governor, with a state machine and a GPU for each rank."""

    stream: Stream
    policy: Policy
    switch_s: float
    seed: int = 0
    store: Store = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # keywords of Auto

    def __post_init__(self) -> None:
        world, ranks = self.stream.world, len(self.stream.ranks)
        settings = Settings(self.policy, host_w=self.stream.host_w)
        autos = [Auto(Card(world.table, world.model), settings, ranks == 1, **self.options) for _ in range(ranks)]
        self.governors = [Governor(auto, self.store) for auto in autos]
        self.devices = [Device(world, self.switch_s, one, 64 * self.seed + i) for i, one in enumerate(self.governors)]

    def play(self) -> Outcome:
        return play(self.stream, self.devices)

    def again(self, stream: Stream | None = None) -> Run:
        """The next run, with other noise, which starts from the profiles that this one leaves."""
        store = {key: profile for governor in self.governors for key, profile in governor.profiles().items()}
        return replace(self, stream=stream or self.stream, seed=self.seed + 1_000_003, store=store)
