"""The shim's slots, and the totals of each kernel that they add up to."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from clfreq.analysis.launch import describe_live, guessed_bounds_live
from clfreq.core.settings import Settings
from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.measure.events import Declared
from clfreq.governor.measure.launches import Launch, Mean, classify
from clfreq.governor.programs import Program
from clfreq.model.evidence import Evidence, Work
from clfreq.wire import shim

MAX_KERNELS = 50_000  # of processes that have ended; the rest are added up as one
OTHERS = "(other kernels)"
COLLECTIVE = re.compile(r"nccl\w*Kernel|nvshmem|cross_device_reduce")  # NCCL's, NVSHMEM's, and vLLM's own


def _scalars(slot: shim.Slot) -> dict[int, bytes]:
    return {index: bytes.fromhex(value) for index, value in enumerate(slot.arguments) if isinstance(value, str)}


@dataclass(eq=False)
class Slot:
    """Launches of one kernel by one process, on one device, with about the same sizes and arguments."""

    process: int
    first: shim.Slot
    program: Program
    gpu: GovernedGpu | None  # None on a device that matches no GPU
    settings: Settings
    launches: int = 0
    watched: Mean = field(default_factory=Mean)
    is_declared: bool = False  # to the GPU's loop
    is_provisional: bool = False
    has_features: bool = False  # as declared

    @cached_property
    def name(self) -> str:
        return shim.text(self.first.name)

    @property
    def launch(self) -> Launch | None:
        """As the GPU's meter knows it."""
        return self.gpu.loop.meter.launches.get(self.process, {}).get(self.first.id) if self.gpu else None

    @property
    def busy_s(self) -> float:
        launch = self.launch
        return self.launches * max((launch.duration_s if launch else 0) or self.watched.mean_s, 0)

    def declare(self) -> None:
        """While its program is being analysed, it has no features."""
        has_features = self.has_features or self.program.kernel(self.name) is not None
        is_as_declared = (self.is_provisional, self.has_features) == (self.program.is_pending, has_features)
        if not self.gpu or (self.is_declared and is_as_declared):
            return
        self.is_declared, self.is_provisional, self.has_features = True, self.program.is_pending, has_features
        evidence = self._evidence()
        group, size = classify(evidence, math.prod(self.first.global_size), self.gpu.gpu.table)
        kind = f"{self.program.digest[:24]} {self.name} {group}"
        profile = None if self.is_provisional else self.gpu.profiles.load(kind)
        is_cuda = self.first.api == "cuda"
        if is_collective := is_cuda and bool(COLLECTIVE.search(self.name)):
            self.gpu.couple()
        facts = self.is_provisional, is_cuda, is_collective
        self.gpu.loop.post(Declared(self.process, self.first.id, self.name, kind, size, evidence, profile, *facts))

    def _evidence(self) -> Evidence:
        if not (kernel := self.program.kernel(self.name)):
            return Evidence()
        buffers = {index: value for index, value in enumerate(self.first.arguments) if isinstance(value, int)}
        sizes = self.first.global_size, self.first.local_size or None
        shares, fp64_share, work = describe_live(kernel, *sizes, _scalars(self.first), buffers)
        return Evidence(shares, fp64_share, Work(**work) if kernel.plan else None)


@dataclass(frozen=True)
class KernelTotal:
    name: str
    api: str
    program: Program
    launches: int
    watched: int
    busy_s: float
    # Of the slot that took the most time:
    rank: tuple[bool, bool, float, int]
    gpu: GovernedGpu | None
    launch: Launch | None
    settings: Settings
    first: shim.Slot

    @classmethod
    def of(cls, slot: Slot) -> KernelTotal:
        busy_s, launch = slot.busy_s, slot.launch
        rank = slot.gpu is not None, launch is not None, busy_s, slot.launches
        launches, watched, first = slot.launches, int(slot.watched.count), slot.first
        return cls(
            slot.name, first.api, slot.program, launches, watched, busy_s, rank, slot.gpu, launch, slot.settings, first
        )

    @property
    def guessed_bounds(self) -> dict[str, float]:
        if not (kernel := self.program.kernel(self.name)) or not kernel.plan:
            return {}
        return guessed_bounds_live(kernel, self.first.global_size, self.first.local_size, _scalars(self.first))

    def plus(self, other: KernelTotal) -> KernelTotal:
        return replace(
            other if other.rank >= self.rank else self,
            launches=self.launches + other.launches,
            watched=self.watched + other.watched,
            busy_s=self.busy_s + other.busy_s,
        )


Totals = dict[tuple[str, str], KernelTotal]  # by the program's digest and the kernel's name


def add_up(totals: Totals, slots: Iterable[Slot], most: float = math.inf) -> None:
    for slot in slots:
        if slot.launches:
            key, total = (slot.program.digest, slot.name), KernelTotal.of(slot)
            if key not in totals and len(totals) >= most:
                key, total = ("", OTHERS), replace(total, name=OTHERS, program=Program(""), gpu=None, launch=None)
            totals[key] = totals[key].plus(total) if key in totals else total


def declare_each_kernel(slots: Iterable[Slot]) -> None:
    """A slot is declared when it is first watched. A report also needs the kernels that never were."""
    declared = set()
    for slot in sorted(slots, key=lambda slot: (not slot.is_declared, -slot.launches)):
        key = slot.program, slot.first.name
        if slot.is_declared or (slot.launches and slot.gpu and key not in declared):
            slot.declare()
            declared.add(key)
