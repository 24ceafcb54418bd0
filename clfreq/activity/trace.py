"""Traces: tables with one row for each time step, gzipped or not.

Plain numbers are read by numpy. A block of lines that holds anything else goes through the reader of the other tables.
"""

from __future__ import annotations

import csv
import gzip
import io
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clfreq.activity.estimators import MAX_VALUE
from clfreq.activity.machine import Array
from clfreq.core.errors import InputError
from clfreq.system import tables
from clfreq.system.files import MB, decode, read_bytes

MAX_BYTES = 128 * MB  # unpacked
MAX_LINES = 2_000_000
MAX_COLUMNS = 1000
HEADER_WITHIN_LINES = 30
BLOCK_LINES = 8192
_NUMERIC = re.compile(r"[-+]?[\d.,]*\d[\d.,]*(e[-+]?\d+)?(\s*%|\s+\w+)?", re.IGNORECASE)


def column_name(title: str) -> str:
    """``"Miss DC-read"`` and ``"missDcRead"`` are both ``miss_dc_read``."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", title).lower()))


@dataclass(frozen=True)
class Trace:
    path: Path
    columns: list[str]
    separator: str
    rows: list[str]
    lines: Array  # each row's line in the file

    def __len__(self) -> int:
        return len(self.rows)

    def error(self, row: int, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {cause}")

    def index(self, name: str) -> int:
        if not name or name not in self.columns:
            known = ", ".join(filter(None, self.columns[:40])) + (", …" if len(self.columns) > 40 else "")
            raise InputError(f"{self.path} has no column named {name!r}; it has {known[:600]}")
        return self.columns.index(name)

    def texts(self, name: str) -> list[str]:
        index = self.index(name)
        return ["".join(_cells(row, self.separator)[index : index + 1]) for row in self.rows]

    def numbers(self, names: Sequence[str]) -> Array:
        """These columns, none of whose numbers is negative."""
        indices, values = list(map(self.index, names)), np.empty((len(self), len(names)))
        for start in range(0, len(self), BLOCK_LINES):
            try:
                block = self._plain(start, indices)
            except ValueError:
                block = self._as_people_write(start, indices)
            values[start : start + BLOCK_LINES] = block
        self.refuse(values, values < 0, names, "which is negative")
        self.refuse(values, values > MAX_VALUE, names, f"above the limit of {MAX_VALUE:g}")
        return values

    def refuse(self, values: Array, bad: Array, names: Sequence[str], why: str) -> None:
        if bad.any():
            row, column = divmod(int(bad.argmax()), len(names))
            raise self.error(row, f"{names[column]} is {values[row, column]:.12g}, {why}")

    def _plain(self, start: int, indices: list[int]) -> Array:
        rows = self.rows[start : start + BLOCK_LINES]
        if any(row.count(self.separator) != len(self.columns) - 1 for row in rows):
            raise ValueError("a row's width is not the header's")
        block = np.loadtxt(rows, delimiter=self.separator, usecols=indices, quotechar='"', comments=None, ndmin=2)
        if len(block) != len(rows) or not np.isfinite(block).all():
            raise ValueError("a number is missing")
        return block

    def _as_people_write(self, start: int, indices: list[int]) -> Array:
        """Columns go by number, since that reader has meanings of its own for titles such as ``time``."""
        units = [name.rpartition("_")[2] for name in self.columns]
        keys = [f"column{index}" + (f"_{unit}" if unit in tables.UNITS else "") for index, unit in enumerate(units)]
        rows = self.rows[start : start + BLOCK_LINES]
        try:
            table = tables.parse_table("\n".join([self.separator.join(keys), *rows]), keys[:1], self.path)
            values = np.array([[_number(row, keys[index]) for index in indices] for row in table])
        except InputError as error:
            if not (found := re.match(rf"{re.escape(str(self.path))}, line (\d+): (.*)", str(error))):
                raise
            cause = re.sub(r"^column(\d+)\w*", lambda key: self.columns[int(key[1])], found[2])
            raise self.error(start + max(0, int(found[1]) - 2), cause) from None
        if len(values) != len(rows):
            raise self.error(start, "a quoted cell here or below runs over the end of its line")
        return values


def _number(row: tables.Row, key: str) -> float:
    cell = row.text(key)
    value = float(cell) if cell.isdecimal() else {"true": 1.0, "false": 0.0}.get(cell.lower())
    if value is None and (value := row.optional(key)) is None:
        raise row.error(f"{key} is {cell!r}, which is not a number")
    return value


def _cells(line: str, separator: str) -> list[str]:
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator, MAX_COLUMNS)]
    line = line[: csv.field_size_limit()].replace("\0", "")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _text(path: Path) -> str:
    data = read_bytes(path, MAX_BYTES)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is a damaged gzip file: {error}") from None
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} unpacks to more than the limit of {MAX_BYTES // MB} MB")
    text = decode(data)
    if "\0" in text[:4096]:
        raise InputError(f"{path} is not a text file: save the trace as CSV")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path} has more than the limit of {MAX_LINES:,} lines")
    return text


def _has_number(cells: list[str]) -> bool:
    return any(_NUMERIC.fullmatch(cell[:40]) for cell in cells)


def _find_header(lines: list[str], path: Path) -> tuple[int, str]:
    """The line with the most titles, by preference one with numbers just below it; and its separator."""
    best, found = (False, 0), None
    for separator in ",;\t|":
        top = [(index, _cells(line, separator)) for index, line in enumerate(lines[:HEADER_WITHIN_LINES])]
        filled = [(index, cells) for index, cells in top if any(cells)]
        for place, (index, cells) in enumerate(filled):
            titles = len({column_name(cell[:200]) for cell in cells if not _has_number([cell])} - {""})
            fits = any(len(under) >= titles and _has_number(under) for _, under in filled[place + 1 : place + 3])
            if titles >= 2 and (fits, titles) > best:
                best, found = (fits, titles), (index, separator)
    if found is None:
        raise InputError(f"{path} has no header: a line with the names of two or more columns")
    return found


def read_trace(path: Path) -> Trace:
    lines = _text(path).split("\n")
    start, separator = _find_header(lines, path)
    header, blank = lines[start], ' \t,;|"\x1a\xa0'
    columns = list(map(column_name, _cells(header, separator)))
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"{path}, line {start + 1}: more than {MAX_COLUMNS} columns")
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise InputError(f"{path}, line {start + 1}: two columns are named {twice[0]}")
    kept = [
        index
        for index in range(start + 1, len(lines))
        if lines[index].lstrip(blank)[:1] not in ("", "#", "`") and lines[index] != header
    ]
    if kept and not _has_number(_cells(lines[kept[0]], separator)) and not re.search("(?i)true|false", lines[kept[0]]):
        del kept[0]  # a row of units
    if not kept:
        raise InputError(f"{path} has no rows below its header")
    return Trace(path, columns, separator, [lines[index] for index in kept], np.array(kept) + 1)
