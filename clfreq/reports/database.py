"""The ranks of many reports and their uses of GPUs, sorted in a temporary file so that memory stays flat."""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.msgpack import decode, encode

from clfreq.core.errors import InputError
from clfreq.reports import sharing
from clfreq.reports.parts import Part, Use
from clfreq.reports.sharing import Claim, Share
from clfreq.reports.words import Entry

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE ranks (key INTEGER PRIMARY KEY, job, rank, host, pid, entry);
CREATE TABLE rows (key INTEGER PRIMARY KEY, job, rank, host, pid, rank_key, uuid, began_unix_s, claim, entries);
CREATE TABLE shares (key INTEGER PRIMARY KEY, time_s, energy_j, is_void);
CREATE INDEX ranks_by_name ON ranks (job, rank, host, pid);
CREATE INDEX rows_by_gpu ON rows (uuid, began_unix_s);
"""
_ROWS = "SELECT rank_key, entries, key, time_s, energy_j, is_void FROM rows LEFT JOIN shares USING (key)"


class Row(NamedTuple):
    """One rank on one GPU. Where a rank has used none, the last three are empty."""

    rank_key: int | None
    who: Entry
    gpu: Entry
    window: Entry  # as the rank reported it
    own: Entry  # the same, cut down to the rank's share of a GPU that it did not have to itself


def _name(rank: Entry) -> list[Any]:
    return [rank.get(key) for key in ("job", "rank", "host", "pid")]


@contextlib.contextmanager
def needing_space() -> Iterator[None]:
    """Around all use of a database."""
    try:
        yield
    except sqlite3.OperationalError as error:
        mend = "set TMPDIR to a folder with room"
        raise InputError(f"cannot sort the reports in a temporary file ({error}): {mend}") from None


class Database:
    """Add all the parts, share out, and then read."""

    def __init__(self) -> None:
        self._connection = sqlite3.connect("")  # a file that has no name, and is made only when the cache overflows
        weakref.finalize(self, self._connection.close)
        self._connection.executescript(_SCHEMA)
        self._execute = self._connection.execute
        self._keys = itertools.count()
        self.rank_count = 0

    def _has(self, table_and_condition: str, values: Sequence[object]) -> bool:
        return bool(self._execute(f"SELECT 1 FROM {table_and_condition} LIMIT 1", values).fetchone())

    def is_repeat(self, part: Part, path: Path) -> bool:
        """As where a folder holds the ranks' files and also an earlier merge of them."""
        ranks = [self._has("ranks WHERE (job, rank, host, pid) = (?, ?, ?, ?)", _name(rank)) for rank in part.ranks]
        if not any(ranks):
            return False
        starts = [(gpu["uuid"], Claim.of(0, window).began_unix_s) for gpu, window in part.uses]
        uses = [self._has("rows WHERE uuid = ? AND began_unix_s IS ?", start) for start in starts]
        if all(ranks) and all(uses):
            return True
        if any(uses):
            raise partial_repeat(path)
        return False

    def add(self, part: Part) -> None:
        keys = [next(self._keys) for _ in part.ranks]
        for key, rank in zip(keys, part.ranks, strict=True):
            self._execute("INSERT INTO ranks VALUES (?, ?, ?, ?, ?, ?)", (key, *_name(rank), encode(rank)))
        self.rank_count += len(keys)
        whose = (*_name(part.who), keys[0] if len(keys) == 1 else None)
        for gpu, window in part.uses or [Use({}, {})]:
            claim = Claim.of(key := next(self._keys), window or {"energy_j": None})
            values = (key, *whose, gpu.get("uuid"), claim.began_unix_s, encode(claim), encode((part.who, gpu, window)))
            self._execute("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    def share_out(self) -> None:
        found = self._execute("SELECT uuid, claim FROM rows WHERE uuid NOT NULL ORDER BY uuid, began_unix_s")
        for _, on_one_gpu in itertools.groupby(found, key=lambda row: row[0]):
            claims = (Claim(*decode(claim)) for _, claim in on_one_gpu)
            self._connection.executemany("INSERT INTO shares VALUES (?, ?, ?, ?)", sharing.shares(claims))

    def _rows(self, clauses: str, *values: object) -> Iterator[Row]:
        for rank_key, entries, *share in self._execute(f"{_ROWS} {clauses}", values):
            who, gpu, window = decode(entries)
            yield Row(rank_key, who, gpu, window, window and Share(*share).of(window))

    def rows(self) -> Iterator[Row]:
        """By job and rank, whatever the order of the files. A shorter number is a smaller one."""
        return self._rows("ORDER BY length(job), job, rank, began_unix_s, host, pid, uuid")

    def rows_of(self, uuid: str) -> Iterator[Row]:
        return self._rows("WHERE uuid = ? ORDER BY began_unix_s", uuid)

    def ranks(self) -> Iterator[tuple[int, Entry]]:
        """Each with its key."""
        for key, entry in self._execute("SELECT key, entry FROM ranks ORDER BY job, rank, host, pid"):
            yield key, decode(entry)


def partial_repeat(path: Path) -> InputError:
    return InputError(f"{path} repeats some ranks of an earlier file: leave one of them out")
