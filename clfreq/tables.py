"""CSV tables, as programs write them and as people save them from a spreadsheet."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from clfreq.errors import InputError
from clfreq.files import MB, decode, read_bytes

MAX_BYTES = 64 * MB
HEADER_WITHIN_LINES = 30
UNITS = {  # by the end of a column's name: what a cell may end in, and the factor to the column's own unit
    "mhz": {"mhz": 1, "ghz": 1e3},
    "ms": {"ms": 1, "s": 1e3, "us": 1e-3, "µs": 1e-3, "ns": 1e-6},
    "w": {"w": 1, "mw": 1e-3, "kw": 1e3},
    "mj": {"mj": 1, "j": 1e3, "kj": 1e6},
}
_MISSING = {"", "-", "na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "[not supported]"}
_NUMBER = re.compile(r"([-+]?[\d.,]+(?:e[-+]?\d+)?)([a-zµ%]*)")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    decimal_comma: bool

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise self.error(f"{column} is empty")
        return self.cells[column]

    def optional(self, column: str) -> float | None:
        """A number that is not negative, or None for an empty cell or an absent column."""
        cell = self.cells.get(column, "")
        if cell.lower() in _MISSING:
            return None
        try:
            value = _parse_number(cell, UNITS.get(column.rpartition("_")[2], {"%": 0.01}), self.decimal_comma)
        except (ValueError, KeyError):
            raise self.error(f"{column} is {cell[:40]!r}, which is not a number") from None
        if value < 0:
            raise self.error(f"{column} is negative ({cell})")
        return value

    def positive(self, column: str) -> float:
        value = self.optional(column)
        if not value:
            raise self.error(f"{column} is {'empty' if value is None else 'zero'}")
        return value


def _parse_number(cell: str, units: dict[str, float], decimal_comma: bool) -> float:
    match = _NUMBER.fullmatch(re.sub(r"[\s'’]", "", cell.lower()).replace("−", "-"))  # noqa: RUF001
    if not match:
        raise ValueError(cell)
    digits, unit = match.groups()
    group, point = ".," if decimal_comma else ",."
    if re.match(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}|$)", digits):
        digits = digits.replace(group, "")
    value = float(digits.replace(",", ".")) * (units[unit] if unit else 1)
    if not math.isfinite(value):
        raise ValueError(cell)
    return value


def _column(title: str) -> str:
    """``"Core MHz"`` and ``"core [MHz]"`` are both ``core_mhz``."""
    return re.sub(r"[\W_]+", "_", title.lower()).strip("_")


def _find_header(lines: list[str], required: Sequence[str], path: Path) -> tuple[int, str]:
    """The header's index and separator: the first line that names the most of the required columns."""
    best, found = (0, ","), set[str]()
    for index, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for separator in ",;\t|":
            titles = set(map(_column, line.split(separator))).intersection(required)
            if len(titles) > len(found):
                best, found = (index, separator), titles
    if missing := [name for name in required if name not in found]:
        raise InputError(f"{path}, line {best[0] + 1}: no column named {', '.join(missing)}")
    return best


def _uses_decimal_comma(cells: Iterator[str]) -> bool:
    """Whether some number can only be read with a decimal comma; that settles ``1,234`` and ``1.234``."""
    proof = re.compile(
        r"[-+]?(0,\d+|[\d. ]+,(\d{1,2}|\d{4,})|[\d. ]{4,},\d+|\d,\d+e[-+]?\d+)\s*[a-zµ%]*", re.IGNORECASE
    )
    return any("," in cell and proof.fullmatch(cell) for cell in cells)


def read_table(path: Path, required: Sequence[str]) -> list[Row]:
    """The rows below the header, by lower-case column name. Titles, blank rows and comments are passed over."""
    lines = io.StringIO(decode(read_bytes(path, MAX_BYTES))).readlines()
    start, separator = _find_header(lines, required, path)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        titles = [title.strip() for title in next(reader)]
        records = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None
    columns = list(map(_column, titles))
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise InputError(f"{path}, line {start + 1}: two columns are named {twice[0]}")
    comma = _uses_decimal_comma(cell for _, cells in records for cell in cells)
    rows = []
    for line, cells in records:
        if not any(cells) or cells[0].startswith("#") or cells == titles:
            continue
        row = Row(path, line, dict(zip(columns, cells, strict=False)), comma)
        if any(cells[len(columns) :]):
            raise row.error(f"{len(cells)} cells, but the header has {len(columns)}")
        rows.append(row)
    if not rows:
        raise InputError(f"{path} has no rows below its header")
    return rows
