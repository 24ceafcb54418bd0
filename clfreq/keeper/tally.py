"""What has happened on one GPU since the keeper started. It outlasts the closing of the GPU."""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from clfreq.core.clocks import Clocks
from clfreq.gpu import Gpu, Sample

NO_SAMPLE = Sample(None, None, None)
FRESH_S = 5.0  # after which a sample says nothing of the present: the next one must be stuck in the driver


@dataclass(frozen=True)
class State:
    leases: int = 0
    clocks: Clocks | None = None  # as set; None is stock
    is_below_stock: bool = False
    is_standing_down: bool = False
    is_stuck: bool = False  # restoring it has failed, and is being tried again


@dataclass(frozen=True)
class Figures:
    state: State = field(default_factory=State)
    sample: Sample = NO_SAMPLE
    energy_j: float | None = 0.0  # None for a GPU that has turned out to show neither energy nor power
    leased_s: float = 0.0
    below_stock_s: float = 0.0
    refusals: int = 0
    failed_restores: int = 0


class Tally:
    """For any thread. Nothing that can block is done under its lock."""

    def __init__(self, gpu: Gpu, has_changed: threading.Event) -> None:
        self.uuid = gpu.uuid
        self.facts = {"name": gpu.name, "vendor": gpu.vendor, "pci": gpu.pci or "", "simulated": f"{gpu.simulated:d}"}
        self.was_leased = threading.Event()  # for the sensor to clear
        self._has_changed = has_changed
        self._lock = threading.RLock()
        self._figures = Figures()
        self._as_of_s = self._sampled_s = time.monotonic()

    def figures(self) -> Figures:
        """As of now."""
        with self._lock:
            before, now_s = self._figures, time.monotonic()
            passed_s, self._as_of_s = now_s - self._as_of_s, now_s
            self._figures = replace(
                before,
                leased_s=before.leased_s + passed_s * bool(before.state.leases),
                below_stock_s=before.below_stock_s + passed_s * before.state.is_below_stock,
                sample=before.sample if now_s - self._sampled_s < FRESH_S else NO_SAMPLE,
            )
            return self._figures

    def _change(self, **changes: Any) -> None:
        self._figures = replace(self.figures(), **changes)
        self._has_changed.set()

    def enter(self, state: State) -> None:
        with self._lock:
            before = self._figures
            if state != before.state:
                has_failed = state.is_stuck and not before.state.is_stuck
                self._change(state=state, failed_restores=before.failed_restores + has_failed)
        if state.leases:
            self.was_leased.set()

    def count_refusal(self) -> None:
        with self._lock:
            self._change(refusals=self._figures.refusals + 1)

    def add_reading(self, sample: Sample, used_j: float | None) -> None:
        """``used_j`` is the energy since the one before, or None if the GPU shows none."""
        with self._lock:
            self._sampled_s, total_j = time.monotonic(), self._figures.energy_j
            if used_j:
                total_j = (total_j or 0) + used_j
            elif used_j is None and not total_j:
                total_j = None
            self._change(sample=sample, energy_j=total_j)
