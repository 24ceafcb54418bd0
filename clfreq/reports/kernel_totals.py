"""The kernels and phases of many reports, with an entry for each on each model of GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from clfreq.core.errors import InputError
from clfreq.reports import reader
from clfreq.reports.sources import Source
from clfreq.reports.words import Entry, busy_s

OTHERS = "(other kernels)"
MAX_CURVES = 200  # where not all is kept: unpacked, a curve takes several times the memory of the rest


@dataclass
class _Tally:
    """A kernel or phase over all ranks. Its decision is that of the rank which spent the longest on it."""

    entry: Entry
    source: Source
    longest_s: float
    time_s: float = 0.0
    launches: int = 0
    timed_launches: int = 0
    launches_with_time: int = 0

    def add(self, entry: Entry, source: Source, time_s: float) -> None:
        if time_s > self.longest_s:
            self.entry, self.source, self.longest_s = reader.detach(entry), source, time_s
        self.time_s += time_s
        self.launches += entry.get("launches", 0)
        self.launches_with_time += entry.get("launches", 0) if time_s else 0
        self.timed_launches += (entry.get("measured") or {}).get("timed_launches", 0)

    def absorb(self, other: _Tally) -> None:
        self.time_s += other.time_s
        self.launches += other.launches
        self.launches_with_time += other.launches
        self.timed_launches += other.timed_launches

    def unpacked(self, with_curve: bool) -> Entry:
        try:
            if with_curve:
                return reader.unpack(self.entry, self.source.path)
        except InputError as error:
            self.source.fail(error, "left out")
        return reader.without_plots(self.entry)

    def as_kernel(self, all_kernels_s: float, with_curve: bool) -> Entry:
        kernel: Entry = self.unpacked(with_curve) | {"launches": self.launches}
        if "time_share" in kernel:
            kernel["time_share"] = self.time_s / (all_kernels_s or 1)
        if self.time_s:
            times = {"time_ms": 1e3 * self.time_s / self.launches_with_time, "timed_launches": self.timed_launches}
            kernel["measured"] = kernel["measured"] | times
        return kernel


def _busiest_first(tallies: dict[Hashable, _Tally]) -> list[Hashable]:
    return sorted(tallies, key=lambda key: (-tallies[key].time_s, -tallies[key].launches))


class KernelTotals:
    """With more than ``most`` of either kind, the half that has run least gives way."""

    def __init__(self, most: int | None) -> None:
        self._most = most
        self._kernels: dict[Hashable, _Tally] = {}
        self._phases: dict[Hashable, _Tally] = {}
        self._others: _Tally | None = None

    def add(self, report: Entry, source: Source) -> None:
        """Clocks mean nothing on another model of GPU, so each model keeps its own entries."""
        models, repeats = {gpu["uuid"]: gpu["name"] for gpu in report["gpus"]}, Counter[Hashable]()

        def count(tallies: dict[Hashable, _Tally], entry: Entry, program: str | None, time_s: float) -> Hashable:
            alike = (entry.get("symbol") or entry["name"], program, models.get(entry.get("gpu")))
            repeats[alike] += 1
            if (key := (alike, repeats[alike])) not in tallies:
                tallies[key] = _Tally(reader.detach(entry), source, time_s)
            tallies[key].add(entry, source, time_s)
            return key

        phases = [count(self._phases, phase, None, phase["time_s"]) for phase in report.get("phases", ())]
        for kernel in report["kernels"]:
            if kernel.get("phase") is not None:
                kernel["phase"] = phases[kernel["phase"]]  # its number is known only at the end
            count(self._kernels, kernel, kernel.get("program") or str(kernel.get("features")), busy_s(kernel))
        self._make_room(self._phases)
        for tally in self._make_room(self._kernels):
            entry = {"name": OTHERS, "time_share": 0, "measured": {}, "reason": "among the least used"}
            self._others = self._others or _Tally(entry, source, 0)
            self._others.absorb(tally)

    def _make_room(self, tallies: dict[Hashable, _Tally]) -> list[_Tally]:
        if self._most is None or len(tallies) <= self._most:
            return []
        return [tallies.pop(key) for key in _busiest_first(tallies)[self._most // 2 :]]

    def kernels(self) -> list[Entry]:
        tallies = self._kernels | ({OTHERS: self._others} if self._others else {})
        all_kernels_s = sum(tally.time_s for tally in tallies.values())
        with_curves = set(_busiest_first(tallies)[: self._most and MAX_CURVES])
        kernels = [tally.as_kernel(all_kernels_s, key in with_curves) for key, tally in tallies.items()]
        numbers = {key: number for number, key in enumerate(self._phases)}
        for kernel in kernels:
            if "phase" in kernel:
                kernel["phase"] = numbers.get(kernel["phase"])
        return kernels

    def phases(self) -> list[Entry]:
        return [tally.unpacked(with_curve=True) | {"time_s": tally.time_s} for tally in self._phases.values()]
