"""Puts the real job on a virtual GPU. Only the machine around it is stood in for: time, NVML, the keeper and clang."""

from __future__ import annotations

import heapq
import json
import math
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import msgspec
from virtual import Outcome, Program, VirtualGpu, play, settings_for
from virtual.shim import Delivery

from clfreq.analysis import Analysis, Kernel
from clfreq.analysis.cache import Cache
from clfreq.core.clocks import Clocks
from clfreq.core.policy import Policy
from clfreq.governor import programs
from clfreq.governor.job import Job
from clfreq.governor.measure.profile import Profile
from clfreq.governor.profiles import Stored
from clfreq.governor.summary import summarise
from clfreq.gpu import Capabilities, Sample, Utilisation
from clfreq.gpu.amd import POWER_LAGS_S
from clfreq.gpu.base import MEMORY_LAG_S
from clfreq.keeper.client import Grant
from clfreq.model.library import Model
from clfreq.wire import shim

ANALYSIS_S = 0.3
ERRAND_S = 0.0003  # a round trip to the keeper that sets nothing
COUNTER_READ_S = 0.003
POWER_NOISE = 0.03  # of each reading of hwmon's sensor
CLOCKS_DIFFER_S = 0.005  # between ranks, as a standard deviation
OPERATIONS = 100_000  # in a kernel, so that its counts give its shares

Store = dict[str, bytes]  # profiles as they are stored, by kind


class Nvml:
    """The readings of ``clfreq.gpu.Gpu``."""

    vendor, uuid, pci, simulated = "virtual", "GPU-virtual", None, True

    def __init__(self, gpu: VirtualGpu, take: Callable[[float], None]) -> None:
        self.name, self.table = gpu.table.name, gpu.table
        self.capabilities = Capabilities(gpu.table, len(gpu.table.cores) == 1, None, None)
        self._gpu, self._take = gpu, take

    def sample(self) -> Sample:
        return Sample(*self._gpu.reached, self._gpu.power_w)

    def energy_j(self) -> float | None:
        self._take(COUNTER_READ_S)
        return self._gpu.counter_j

    def memory_utilisation(self) -> float | None:
        return self._gpu.memory_utilisation

    def utilisation(self) -> Utilisation | None:
        """As a GPU without GPM gives it. One that was made up from a curve would give that curve away."""
        if not self._gpu.world.has_utilisations:
            return None
        return Utilisation(MEMORY_LAG_S, self._gpu.busy_share, {"dram_util": self._gpu.memory_utilisation})


class Hwmon(Nvml):
    """Those of a card in sysfs: a power sensor in whole watts, or a counter that moves all the time, or neither."""

    def __init__(self, gpu: VirtualGpu, take: Callable[[float], None]) -> None:
        super().__init__(gpu, take)
        self.capabilities = Capabilities(gpu.table, True, gpu.table.top, None, energy_moves_in_steps=False)
        if gpu.world.sensor == "power":
            self.capabilities = replace(self.capabilities, power_lag_s=POWER_LAGS_S["power1_input"])
        self._sensor, self._random = gpu.world.sensor, Random(gpu.due_s)

    def sample(self) -> Sample:
        power_w = round(self._gpu.power_w * self._random.gauss(1, POWER_NOISE))
        return Sample(self._gpu.reached.core_mhz, None, None if self._sensor == "none" else power_w)

    def energy_j(self) -> float | None:
        return self._gpu.energy_j if self._sensor == "counter" else None

    def memory_utilisation(self) -> None:
        return None


class Keeper:
    pids: Sequence[int] = ()

    def __init__(self, gpu: VirtualGpu, take: Callable[[float], None]) -> None:
        self._gpu, self._take = gpu, take

    def open(self, _: Nvml) -> Grant:
        table = self._gpu.table
        high = Clocks(max(table.pairs).core_mhz, table.top.mem_mhz)
        return Grant(self._gpu.asked, Clocks(0, 0), high, self._gpu.is_shared, None)

    def lease(self, nvml: Nvml, clocks: Clocks | None, *, lasts_s: float | None = None) -> Grant:
        if clocks != self._gpu.asked:
            self._take(self._gpu.ask(clocks) - self._gpu.now_s)
        return self.open(nvml)

    def release(self, nvml: Nvml) -> Grant:
        return self.lease(nvml, None)

    def close(self) -> None:
        self._gpu.ask(None)


class Profiles:
    def __init__(self, earlier: Store, learned: Store) -> None:
        self._earlier, self._learned = earlier, learned

    def load(self, kind: str) -> Profile | None:
        return msgspec.json.decode(self._earlier[kind], type=Profile) if kind in self._earlier else None

    def save(self, profiles: Sequence[Stored]) -> None:
        self._learned.update({one.kind: msgspec.json.encode(one.profile) for one in profiles})


class VirtualMachine:
    """A ``clfreq.governor.machine.Machine``, its errands, and its analyst."""

    def __init__(
        self, gpu: VirtualGpu, is_one_of_several_ranks: bool, profiles: Profiles, to_wall_s: float = 0
    ) -> None:
        self.is_one_of_several_ranks, self.to_wall_s = is_one_of_several_ranks, to_wall_s
        self.cache = Cache(Path(os.devnull))  # only binaries would use it
        self._gpu, self._profiles = gpu, profiles
        self._nvml = (Nvml if gpu.world.sensor == "nvml" else Hwmon)(gpu, self._take)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._errand_s = 0.0
        self._analysed: list[tuple[programs.Program, Analysis | str]] = []

    @property
    def due_s(self) -> float:
        return self._agenda[0][0] if self._agenda else math.inf

    def collect(self) -> None:
        while self.due_s <= self._gpu.now_s:
            heapq.heappop(self._agenda)[2]()

    def _later(self, in_s: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._gpu.now_s + in_s, next(self._order), act))

    def now_s(self) -> float:
        return self._gpu.now_s

    def gpus(self) -> list[Nvml]:
        return [self._nvml]

    def keeper(self) -> Keeper:
        return Keeper(self._gpu, self._take)

    def model(self, gpu: Nvml, complain: Callable[[str], None]) -> tuple[Model, str]:
        return self._gpu.world.model, ""

    def profiles(self, gpu: Nvml) -> Profiles:
        return self._profiles

    # Errands are done at once, and their outcome comes back after the time that they say they took.

    def errands(self) -> VirtualMachine:
        return self

    def _take(self, seconds: float) -> None:
        self._errand_s += seconds

    def run(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        self._errand_s = ERRAND_S
        outcome = work()
        self._later(self._errand_s, lambda: then(outcome))

    def finish(self) -> None:
        return None

    # A program's source is the JSON of its kernels' shares.

    def submit(self, program: programs.Program) -> None:
        shares: Mapping[str, Mapping[str, float]] = json.loads(program.units[0].source)
        counts = {name: {key: round(OPERATIONS * share) for key, share in one.items()} for name, one in shares.items()}
        analysis = Analysis("analysed", [Kernel(name, one, 0) for name, one in counts.items()])
        self._later(ANALYSIS_S, lambda: self._analysed.append((program, analysis)))

    def hurry(self, program: programs.Program) -> None:
        return None

    def finished(self) -> list[tuple[programs.Program, Analysis | str]]:
        analysed, self._analysed = self._analysed, []
        return analysed

    def close(self) -> None:
        return None


class Governor:
    """Does for the job what its server does, and is its one process's link."""

    def __init__(self, machine: VirtualMachine, env: Mapping[str, str]) -> None:
        self.machine = machine
        self.job = Job(machine, programs.Programs(machine), env)
        self.counts: list[int] = []
        self._unread: Delivery = []
        self._naps_until_s = -math.inf
        self._process = self.job.join(1, self)

    @property
    def wake_s(self) -> float:
        return min(self.job.due_s, max(self._naps_until_s, -math.inf if self._unread else self.machine.due_s))

    def hear(self, messages: Delivery) -> None:
        self._unread += messages
        if self.machine.now_s() >= self._naps_until_s:
            self.wake()

    def wake(self) -> None:
        messages, self._unread = self._unread, []
        for message, following in messages:
            if isinstance(message, shim.End):
                for slot, launches in ((message.slot, 1), *message.bag):
                    self.counts[slot] += launches
            elif isinstance(message, shim.Slot):
                self.counts.append(0)
            self.job.handle(self._process, message, following)
        self.machine.collect()
        self.job.collect_analyses()
        self.job.turn()
        self._naps_until_s = self.machine.now_s() + self.job.nap_s

    def send(self, answer: shim.Answer, rest: object = "") -> None:
        if answer is shim.Answer.SAY:  # the job goes on, as a live one does
            warnings.warn(f"the governor said: {rest}", stacklevel=1)
        elif answer is not shim.Answer.GO:
            raise RuntimeError(f"the governor answered {answer.value} {rest}")

    def report(self) -> dict[str, Any]:
        self.wake()
        report = summarise(self.job, self.machine.now_s())
        self.job.save_profiles(wait=True)
        return report


@dataclass(frozen=True)
class Governed:
    outcome: Outcome
    reports: list[dict[str, Any]]  # one for each rank
    profiles: Store
    governors: list[Governor]


def run(
    program: Program,
    policy: Policy,
    switch_s: float,
    seed: int,
    profiles: Store | None = None,
    limit_on: str = "wall",
    lookahead: str = "next",
    trace: Path | None = None,
    clocks_differ_s: float = CLOCKS_DIFFER_S,
    mode: str = "",
) -> Governed:
    """``profiles`` are those that an earlier run left."""
    learned, governors = dict(profiles or {}), []
    env = {"CLFREQ_LOOKAHEAD": lookahead, "CLFREQ_TRACE": str(trace or "")}
    random = Random(f"wall clocks {seed}")
    began_s = random.uniform(1e3, 1e6)

    def governor_for(gpu: VirtualGpu) -> Governor:
        stored, to_wall_s = Profiles(profiles or {}, learned), random.gauss(began_s, clocks_differ_s)
        governors.append(Governor(VirtualMachine(gpu, len(program.ranks) > 1, stored, to_wall_s), env))
        return governors[-1]

    outcome = play(program, switch_s, seed, governor_for, settings_for(policy, program.host_w, limit_on, mode))
    return Governed(outcome, [governor.report() for governor in governors], learned, governors)
