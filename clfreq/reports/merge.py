"""One report from many, read one at a time. A merged report can be merged again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.reports import FORMAT, reader, sharing
from clfreq.reports.words import Entry, busy_s

MAX_TIMELINES = 8
_WINDOW_KEYS = tuple(reader.Window.__annotations__)


@dataclass
class _Tally:
    """A kernel or phase over all ranks. Its decision is that of the rank which spent the longest on it."""

    entry: Entry
    path: Path
    longest_s: float
    time_s: float = 0.0
    launches: int = 0
    timed_launches: int = 0
    launches_with_time: int = 0

    def add(self, entry: Entry, path: Path, time_s: float) -> None:
        if time_s > self.longest_s:
            self.entry, self.path, self.longest_s = entry, path, time_s
        self.time_s += time_s
        self.launches += entry.get("launches", 0)
        self.launches_with_time += entry.get("launches", 0) if time_s else 0
        self.timed_launches += (entry.get("measured") or {}).get("timed_launches", 0)

    def as_kernel(self, all_kernels_s: float) -> Entry:
        kernel: Entry = reader.unpack(self.entry, self.path) | {"launches": self.launches}
        if "time_share" in kernel:
            kernel["time_share"] = self.time_s / (all_kernels_s or 1)
        if self.time_s:
            times = {"time_ms": 1e3 * self.time_s / self.launches_with_time, "timed_launches": self.timed_launches}
            kernel["measured"] = kernel["measured"] | times
        return kernel


def _windows(gpu: Entry) -> list[Entry]:
    return gpu.get("windows") or [{key: gpu[key] for key in _WINDOW_KEYS if key in gpu}]


class _Merger:
    def __init__(self) -> None:
        self._job: Entry = {"format": FORMAT}
        self._switches = 0
        self._ranks: list[Entry] = []
        self._notes: dict[str, None] = {}
        self._gpus: dict[str, Entry] = {}
        self._windows: dict[str, list[Entry]] = {}
        self._kernels: dict[Hashable, _Tally] = {}
        self._phases: dict[Hashable, _Tally] = {}
        self._phase_numbers: dict[Hashable, int] = {}
        self._seen: set[Hashable] = set()

    def _is_repeat(self, report: Entry, path: Path) -> bool:
        """As where a pattern matches the ranks' files and also an earlier merge of them."""
        ranks = {(rank["job"], rank["rank"], rank["host"], rank["pid"]) for rank in report.get("ranks", ())}
        windows = {(gpu["uuid"], window.get("began_unix_s")) for gpu in report["gpus"] for window in _windows(gpu)}
        if ranks and ranks <= self._seen and windows <= self._seen:
            return True
        if ranks & self._seen and windows & self._seen:
            raise InputError(f"{path} repeats some ranks of an earlier file: leave one of them out")
        self._seen |= ranks
        self._seen |= windows
        return False

    def add(self, report: Entry, path: Path) -> None:
        if self._is_repeat(report, path):
            return
        for key in ("clfreq", "policy", "max_slowdown", "mode", "switch"):
            if key in report and self._job.setdefault(key, report[key]) != report[key]:
                self._job[key] = None if key == "max_slowdown" else "mixed"
        self._switches += report["switches"]
        self._ranks += report.get("ranks", ())
        self._notes |= dict.fromkeys(report.get("notes", ()))
        for gpu in report["gpus"]:
            self._add_gpu(gpu, path)
        self._add_kernels(report, path)

    def _add_gpu(self, gpu: Entry, path: Path) -> None:
        self._windows.setdefault(gpu["uuid"], []).extend(_windows(gpu))
        if first := self._gpus.get(gpu["uuid"]):
            first["controlled"] |= gpu["controlled"]
            first["why_not"] = first.get("why_not") or gpu.get("why_not")
            if not gpu.get("restored", True):
                first["restored"] = False
        elif len(self._gpus) < MAX_TIMELINES:
            self._gpus[gpu["uuid"]] = reader.unpack(gpu, path)
        else:
            self._gpus[gpu["uuid"]] = gpu | {"timeline": []}

    def _add_kernels(self, report: Entry, path: Path) -> None:
        """Clocks mean nothing on another model of GPU, so each model keeps its own entries."""
        models, repeats = {gpu["uuid"]: gpu["name"] for gpu in report["gpus"]}, Counter[Hashable]()

        def count(tallies: dict[Hashable, _Tally], entry: Entry, program: str | None, time_s: float) -> Hashable:
            alike = (entry.get("symbol") or entry["name"], program, models.get(entry.get("gpu")))
            repeats[alike] += 1
            if (key := (alike, repeats[alike])) not in tallies:
                tallies[key] = _Tally(entry, path, time_s)
            tallies[key].add(entry, path, time_s)
            return key

        phases = [count(self._phases, phase, None, phase["time_s"]) for phase in report.get("phases", ())]
        numbers = [self._phase_numbers.setdefault(key, len(self._phase_numbers)) for key in phases]
        for kernel in report["kernels"]:
            if kernel.get("phase") is not None:
                kernel["phase"] = numbers[kernel["phase"]]
            count(self._kernels, kernel, kernel.get("program") or str(kernel.get("features")), busy_s(kernel))

    def result(self) -> Entry:
        for uuid, windows in self._windows.items():
            if len(windows) > 1:
                gpu, totals = self._gpus[uuid], sharing.totals(windows)
                later_s = gpu.get("began_unix_s", 0) - totals.get("began_unix_s", gpu.get("began_unix_s", 0))
                timeline = [[round(max(at_s + later_s, 0), 3), *rest] for at_s, *rest in gpu.get("timeline") or ()]
                gpu |= {**totals, "windows": windows, "timeline": timeline}
        all_kernels_s = sum(tally.time_s for tally in self._kernels.values())
        return {
            **self._job,
            "ranks": sorted(self._ranks, key=lambda rank: (rank["job"], rank["rank"])),
            "switches": self._switches,
            "gpus": list(self._gpus.values()),
            "kernels": [tally.as_kernel(all_kernels_s) for tally in self._kernels.values()],
            "phases": [reader.unpack(one.entry, one.path) | {"time_s": one.time_s} for one in self._phases.values()],
            "notes": list(self._notes),
        }


def merge(paths: Sequence[Path]) -> Entry:
    if len(paths) == 1:
        return reader.read(paths[0])
    merger = _Merger()
    for path in paths:
        merger.add(reader.skim(path), path)
    return merger.result()
