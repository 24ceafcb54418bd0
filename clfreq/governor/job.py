"""All that the governor knows of a job, and what it does at each message from a shim."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

from clfreq.core import settings
from clfreq.core.errors import ControlError, InputError, printable
from clfreq.core.settings import Settings
from clfreq.governor.programs import Program, Programs
from clfreq.governor.slots import Slot
from clfreq.governor.station import Station
from clfreq.governor.tap import Message, Tap, text
from clfreq.gpu import Device, Gpu, match, open_gpus
from clfreq.keeper.client import KeeperClient

REJECTED_HOLDS_STOCK_S = 1.0
REJECTIONS_TOLD = 3


@dataclass(frozen=True)
class Deferred:
    tap: Tap | None
    is_ready: Callable[[], bool]
    act: Callable[[], object]


class Job:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.programs = Programs(wake)
        self.taps: list[Tap] = []
        self.slots: list[Slot] = []
        self.stations: dict[str, Station] = {}
        self.settings = Settings()  # the latest
        self.keeper: KeeperClient | None = None
        self.notes: list[str] = []
        self.has_failed = False  # under CLFREQ_STRICT=1
        self.deferred: list[Deferred] = []
        self.untold: list[str] = []  # notes that no process was there to print
        self._parsed: dict[tuple[str, ...], Settings] = {}
        self._rejected: set[Program] = set()
        self._gpus: list[Gpu] | str
        try:
            self._gpus = open_gpus()
        except ControlError as error:
            self._gpus = str(error)

    # Telling the user.

    def note(self, message: str) -> None:
        """Once for the whole job."""
        if (message := printable(message)) in self.notes:
            return
        self.notes.append(message)
        if listener := next((tap for tap in self.taps if not tap.is_gone), None):
            listener.send(f"say {message}")
        else:
            self.untold.append(message)

    def complain(self, cause: str, outcome: str = "running on at stock clocks") -> None:
        self.note(f"{cause} (CLFREQ_STRICT=1)" if self.settings.strict else f"{cause}; {outcome}")
        if self.settings.strict:
            self.has_failed = True
            for tap in self.taps:
                tap.send("fail")

    def _tell_of(self, program: Program, name: str) -> None:
        if program.error and program not in self._rejected:
            self._rejected.add(program)
            if len(self._rejected) <= REJECTIONS_TOLD:
                self.complain(f"cannot analyse the kernel {name} ({program.error})", "it runs at stock clocks")

    def collect_analyses(self) -> None:
        finished = self.programs.collect()
        for tap in self.taps:
            for station, slot in tap.running.items():
                if slot.program in finished:  # it started as a stand-in
                    station.auto.started(slot.launch(station), time.monotonic())
        if any(program.error for program in finished):
            for slot in self.slots:
                self._tell_of(slot.program, slot.name)
        if problem := self.programs.analyser.cache.problem:
            self.complain(problem, "running on")

    # The keeper.

    def _keeper(self) -> KeeperClient:
        self.keeper = self.keeper or KeeperClient()
        self.keeper.pids = [tap.pid for tap in self.taps if tap.pid]
        return self.keeper

    def lose_keeper(self, cause: str) -> None:
        """The next keeper undoes what the journal holds as it starts. This job asks nothing more of it."""
        for station in self.stations.values():
            station.fail(cause)
            station.drop_lease()
        self.close_keeper()
        with contextlib.suppress(ControlError):
            KeeperClient().close()

    def close_keeper(self) -> None:
        keeper, self.keeper = self.keeper, None
        if keeper:
            keeper.close()

    # Messages.

    def _settings(self, tap: Tap, message: Message) -> Settings:
        values = tuple(message["settings"])
        try:
            if values not in self._parsed:
                self._parsed[values] = settings.parse(*map(text, values))
        except InputError as error:
            self.settings = Settings(mode="off", strict=settings.is_strict(values[-1]))
            self.complain(str(error))
            tap.send("off")
            return self.settings
        return self._parsed[values]

    def _station(self, device: Device) -> Station | None:
        try:
            if isinstance(self._gpus, str):
                raise ControlError(self._gpus)
            gpu, matched_by = match(device, self._gpus, os.environ.get("CLFREQ_GPU", "").strip())
            if gpu.uuid not in self.stations:
                self.stations[gpu.uuid] = Station(gpu, matched_by, self._keeper, self.complain)
                for station in self.stations.values() if len(self.stations) > 1 else ():
                    station.auto.idle_earns = False
        except (ControlError, InputError) as error:
            self.complain(str(error))
            return None
        self.stations[gpu.uuid].open(self.settings)
        return self.stations[gpu.uuid]

    def handle(self, tap: Tap, message: Message, blob: bytes) -> None:
        match message["op"]:
            case "end":
                self._ended(tap, tap.slots[message["slot"]], message)
            case "start":
                self._started(tap, tap.slots[message["slot"]], message)
            case "slot":
                self._declared(tap, message)
            case "settings":
                self.settings, tap.is_governed = self._settings(tap, message), True
                if self.settings.mode != "control":
                    self.stop_governing(tap)
                if self.settings.strict and isinstance(self._gpus, str):
                    self.complain(self._gpus)
            case "device":
                device = Device(text(message["name"]), message.get("uuid"), message.get("pci"), message["index"])
                tap.extensions[message["id"]] = message["extensions"]
                tap.stations[message["id"]] = self._station(device) if self.settings.mode != "off" else None
            case "build" | "compile" | "link" | "binary":
                tap.add_program(message, blob, self.programs)
            case "saved" if message["id"] in tap.programs:
                self.programs.saved(tap.programs[message["id"]], message["hash"])
            case "analysed":
                pending = [program for program in tap.programs.values() if program.is_pending]
                self.answer(tap, message, lambda: not any(program.is_pending for program in pending))
            case "pause":
                self.stop_governing(tap)
                self.answer(tap, message)
            case "sync":
                self.answer(tap, message)

    def answer(self, tap: Tap, message: Message, is_ready: Callable[[], bool] = lambda: True) -> None:
        self.deferred.append(Deferred(tap, is_ready, lambda: tap.send(f"go {message['ticket']}")))

    def _declared(self, tap: Tap, message: Message) -> None:
        program, station = tap.programs.get(message["program"]) or Program(""), tap.stations.get(message["device"])
        slot = Slot(program, text(message["name"]), station, self._settings(tap, message), message)
        tap.slots.append(slot)
        self.slots.append(slot)
        self.programs.hurry(program)
        self._tell_of(program, slot.name)
        if station:
            station.open(slot.settings)

    def _use(self, tap: Tap, slot: Slot, station: Station) -> None:
        station.auto.settings = slot.settings
        if tap.is_governed:
            station.users.add(tap)
        if slot.program.error and not slot.settings.clocks:
            station.stock_until_s = time.monotonic() + REJECTED_HOLDS_STOCK_S

    def _started(self, tap: Tap, slot: Slot, message: Message) -> None:
        if message["ticket"]:
            self.deferred.append(
                Deferred(tap, lambda: not slot.program.is_pending, lambda: self._gate(tap, slot, message))
            )
        elif station := slot.station:
            self._use(tap, slot, station)
            tap.running[station] = slot
            launch = slot.launch(station)
            station.auto.started(launch, message["at"] / 1e9)
            if not station.auto.wish or not launch.has_baseline or launch.stock_s > 0.01:
                station.due_s = 0

    def _gate(self, tap: Tap, slot: Slot, message: Message) -> None:
        try:
            if (station := slot.station) and tap.is_governed and not station.failure:
                self._use(tap, slot, station)
                for _ in range(2):  # the first lease may show that the memory clock cannot be set
                    key, kind = (tap, message["ticket"]), slot.launch(station).kind
                    station.each.started(key, kind, slot.settings, time.monotonic())
                    station.act()
                station.await_clock()
        finally:
            tap.send(f"go {message['ticket']}")

    def _ended(self, tap: Tap, slot: Slot, message: Message) -> None:
        times_s = [nanoseconds / 1e9 for nanoseconds in message["times"]]
        slot.timed += message["ok"]
        slot.timed_s += (times_s[2] - times_s[1]) * message["ok"]
        if not (station := slot.station):
            return
        if message["ticket"]:
            station.each.ended((tap, message["ticket"]), times_s[2] - times_s[1], station.auto.timeline.asked)
            station.act()
            return
        self._use(tap, slot, station)
        if tap.running.get(station) is slot:
            del tap.running[station]
        if message["ok"]:
            before = [(tap.slots[number].launch(station), count) for number, count in message["bag"]]
            station.auto.ended(slot.launch(station), times_s, before)
        else:
            station.auto.abandon()
        if station.auto.has_news:
            station.due_s = 0

    def stop_governing(self, tap: Tap) -> None:
        tap.is_governed = False
        for station in self.stations.values():
            station.users.discard(tap)
            for key in [key for key in station.each.running if isinstance(key, tuple) and key[0] is tap]:
                del station.each.running[key]
            if tap.running.pop(station, None):
                station.auto.abandon()
            station.act()

    def save_profiles(self) -> None:
        for station in self.stations.values():
            try:
                station.profiles.save(station.auto)
            except OSError as error:
                if not self.programs.analyser.cache.problem:
                    self.note(f"cannot keep what was learned: {error.strerror}")
