"""The shim's slots: launches of one kernel, on one device, with about the same sizes and arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from clfreq.analysis.launch import describe_live
from clfreq.core.settings import Settings
from clfreq.governor.kinds import Launch, classify
from clfreq.governor.programs import Program
from clfreq.governor.station import Station
from clfreq.model.evidence import Evidence, Work

TIMED_S, POLL_S = 0.002, 0.0005  # as in the shim


@dataclass(eq=False)
class Slot:
    program: Program
    name: str
    station: Station | None  # None on a device that matches no GPU
    settings: Settings
    declared: dict[str, Any]  # the first launch's sizes and arguments
    launches: int = 0
    timed: int = 0
    timed_s: float = 0.0
    _launch: Launch | None = None
    _is_final: bool = False

    @property
    def mean_s(self) -> float:
        """Polling cannot time a short launch. The state machine's time for a run of them can, gaps included."""
        polled_s = self.timed_s / self.timed if self.timed else 0.0
        if polled_s < TIMED_S and self._launch and self._launch.has_baseline:
            return min(self._launch.stock_s, polled_s + POLL_S)
        return polled_s

    def launch(self, station: Station) -> Launch:
        """What the state machines know it as. While its program is being analysed, a stand-in without features."""
        if self._launch and (self._is_final or self.program.is_pending):
            return self._launch
        sizes, evidence = self.declared["global"], Evidence()
        if kernel := self.program.kernel(self.name):
            arguments = dict(enumerate(self.declared["arguments"]))
            scalars = {index: bytes.fromhex(value) for index, value in arguments.items() if isinstance(value, str)}
            buffers = {index: value for index, value in arguments.items() if isinstance(value, int)}
            shares, fp64_share, work = describe_live(kernel, sizes, self.declared["local"] or None, scalars, buffers)
            evidence = Evidence(shares, fp64_share, Work(**work) if kernel.plan else None)
        group, size = classify(evidence, math.prod(sizes), station.card.table)
        kind = station.kind(f"{self.program.digest[:24]} {self.name} {group}", self.name, evidence)
        self._launch, self._is_final = Launch(kind, size), not self.program.is_pending
        if self._is_final:
            self.declared = {}
        return self._launch
