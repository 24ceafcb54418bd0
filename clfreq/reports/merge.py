"""One report from many, read one at a time. A merged report can be merged again."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.reports import FORMAT, gpu_totals, parts, reader, words
from clfreq.reports.database import Database, Row, needing_space, partial_repeat
from clfreq.reports.kernel_totals import KernelTotals
from clfreq.reports.sources import Source, read_each
from clfreq.reports.words import Entry

MAX_TIMELINES = 8
MOST_FOR_SHOWING = 10_000  # of kernels, of phases and of notes


class _StoredRanks:
    """In place of a list, which could be of any length."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __len__(self) -> int:
        return self._database.rank_count

    def __iter__(self) -> Iterator[Entry]:
        return (rank for _, rank in self._database.ranks())


class _Merger:
    def __init__(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        self._job: Entry = {"format": FORMAT}
        self._switches = 0
        self._notes: dict[str, None] = {}
        self._gpus: dict[str, Entry] = {}  # each as it was first reported
        self._kernels = KernelTotals(None if is_whole else MOST_FOR_SHOWING)
        self._database = Database()

    def add(self, report: Entry, source: Source) -> None:
        """If it raises InputError, nothing was added."""
        found = parts.split(report)
        repeats = [self._database.is_repeat(part, source.path) for part in found]
        if all(repeats):
            return
        if any(repeats):
            raise partial_repeat(source.path)
        for gpu in report["gpus"]:
            self._gpus[gpu["uuid"]] = self._gpus.get(gpu["uuid"]) or self._unpacked(gpu, source)
        for part in found:
            self._database.add(part)
        self._add_settings(report)
        self._switches += report["switches"]
        if self._is_whole or len(self._notes) < MOST_FOR_SHOWING:
            self._notes |= dict.fromkeys(report.get("notes", ()))
        self._kernels.add(report, source)

    def _unpacked(self, gpu: Entry, source: Source) -> Entry:
        gpu = {key: value for key, value in gpu.items() if key not in ("windows", "rank_index")}
        try:
            if len(self._gpus) < MAX_TIMELINES:
                return reader.unpack(gpu, source.path)
        except InputError as error:
            source.fail(error, "left out")
        return reader.without_plots(gpu)

    def _add_settings(self, report: Entry) -> None:
        job, is_first = self._job, "policy" not in self._job
        for key in ("clfreq", "policy", "max_slowdown", "mode", "switch"):
            if key in report and job.setdefault(key, report[key]) != report[key]:
                job[key] = None if key == "max_slowdown" else "mixed"
        for key in ("command", "user"):  # where these differ, only the ranks have them
            if is_first and key in report:
                job[key] = report[key]
            elif job.get(key) != report.get(key):
                job.pop(key, None)

    def _gpu(self, first: Entry, rank_indexes: dict[int, int]) -> Entry:
        def whose(row: Row) -> Entry:
            return {"rank_index": rank_indexes[row.rank_key]} if row.rank_key in rank_indexes else {}

        uuid, database = first["uuid"], self._database
        row, *more = itertools.islice(database.rows_of(uuid), 2)
        if not more:
            return first | whose(row)
        gpu = first | gpu_totals.add_up(row.own for row in database.rows_of(uuid))
        later_s = first["began_unix_s"] - gpu["began_unix_s"] if "began_unix_s" in first else 0
        gpu["timeline"] = [[round(max(at_s + later_s, 0), 3), *rest] for at_s, *rest in gpu.get("timeline") or ()]
        if self._is_whole:
            gpu["windows"] = [row.window | whose(row) for row in database.rows_of(uuid)]
        return gpu

    def result(self, skipped: int) -> Entry:
        self._database.share_out()
        ranks = dict(self._database.ranks()) if self._is_whole else {}
        rank_indexes = {key: index for index, key in enumerate(ranks)}
        left_out = [f"this merge leaves out {words.count(skipped, 'file')} that could not be used"] if skipped else []
        return {
            **self._job,
            "ranks": list(ranks.values()) if self._is_whole else _StoredRanks(self._database),
            "switches": self._switches,
            "gpus": [self._gpu(first, rank_indexes) for first in self._gpus.values()],
            "kernels": self._kernels.kernels(),
            "phases": self._kernels.phases(),
            "notes": [*left_out, *self._notes],
        }


def merge(paths: Sequence[Path], is_whole: bool = True, output: Path | None = None) -> Entry:
    """Of files and folders, for writing to ``output``. Raises InputError.

    One that is not whole serves for a table or a page, but not for JSON. Its memory grows with the number of GPUs, and
    not with that of the reports: it has no windows, only the busiest kernels, and ``ranks`` that can only be counted
    and iterated.
    """
    if len(paths) == 1 and not os.path.isdir(paths[0]):
        return reader.read(paths[0])
    with needing_space():
        merger = _Merger(is_whole)
        return merger.result(read_each(paths, merger.add, needs_named=True, output=output))
