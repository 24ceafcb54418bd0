"""CSV tables, as programs write them and as people save them from a spreadsheet."""

from __future__ import annotations

import csv
import io
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.system.files import MB, decode, read_bytes

MAX_BYTES = 64 * MB
HEADER_WITHIN_LINES = 30
MAX_COLUMNS = 1000
# By the end of a column's name: what a title or a cell may end in, and the factor to the column's own unit.
UNITS: dict[str, dict[str, float]] = {
    "mhz": {"mhz": 1, "ghz": 1e3},
    "ms": {"ms": 1, "msec": 1, "s": 1e3, "sec": 1e3, "seconds": 1e3, "us": 1e-3, "μs": 1e-3, "ns": 1e-6},
    "w": {"w": 1, "watts": 1, "mw": 1e-3, "kw": 1e3},
    "mj": {"mj": 1, "j": 1e3, "joules": 1e3, "kj": 1e6, "uj": 1e-3},
    "bytes": {"b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2**10, "mib": 2**20, "gib": 2**30},
}
FRACTION = {"%": 0.01}
OTHER_TITLES = {  # less the unit; nvidia-smi's among them
    "workload": r"workload_name|kernel(_name)?",
    "core_mhz": r"(core|sm|graphics)(_clock)?|clocks_(current_)?(sm|gr|graphics)|pclk",
    "mem_mhz": r"mem(ory)?(_clock)?|clocks_(current_)?mem(ory)?|mclk",
    "time_ms": r"time|duration",
    "power_w": r"power(_draw(_average|_instant)?)?|pwr",
    "energy_mj": r"energy",
    "sm_util": r"sm_util|utilization_gpu",
    "dram_util": r"dram_util|utilization_memory",
}
# What these titles mean in the table of nvidia-smi dmon. Elsewhere they are clocks.
DMON_TITLES = {"sm": "sm_util %", "mem": "dram_util %"}
_PERCENTAGE = re.compile(r"(100|\d\d?)([.,]\d+)? ?%?|[(\[]?%[)\]]?")
_MISSING = {"", "-", "na", "n/a", "[n/a]", "#n/a", "nan", "null", "none", "[not supported]"}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\0\u200b\ufeff]")
_NOT_DATA = re.compile(r"#.*|```.*|(Grand )?(Totals?|TOTALS?):?|:?-{3,}:?", re.DOTALL)  # a kernel may be named "total"
_NUMBER = re.compile(r"([-+]?[\d.,]+(?:e[-+]?\d+)?)([a-zμ%]*)")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    columns: dict[str, float]  # each one's factor from the unit in its title to its own
    header_line: int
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
            value = _parse_number(cell, {**_units(column), "": self.columns[column]}, self.decimal_comma)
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


def _units(column: str) -> Mapping[str, float]:
    return UNITS.get(column.rpartition("_")[2], FRACTION)


def _parse_number(cell: str, units: dict[str, float], decimal_comma: bool) -> float:
    match = _NUMBER.fullmatch(re.sub(r"[\s'’]", "", cell.lower()).replace("−", "-"))  # noqa: RUF001
    if not match:
        raise ValueError(cell)
    digits, unit = match.groups()
    group, point = ".," if digits.count(".") > 1 or (decimal_comma and digits.count(",") < 2) else ",."
    if re.match(rf"[-+]?[1-9]\d{{0,2}}(\{group}\d{{3}})+(\{point}|$)", digits):
        digits = digits.replace(group, "")
    value = float(digits.replace(",", ".")) * units[unit]
    if not math.isfinite(value):
        raise ValueError(cell)
    return value


def _column(title: str) -> tuple[str, float]:
    """The name and the factor of a column: ``"Core MHz"`` is ``core_mhz``, and ``"Time [s]"`` 1000 × ``time_ms``."""
    words = re.findall(r"[^\W_]+|%", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", title).lower())
    name, stem, unit = "_".join(words), "_".join(words[:-1]), "".join(words[-1:])
    for column, pattern in OTHER_TITLES.items():
        if re.fullmatch(pattern, name):
            return column, 1
        if unit in _units(column) and (stem == column or re.fullmatch(pattern, stem)):
            return column, _units(column)[unit]
    return (stem, _units(stem)[unit]) if stem and unit in _units(stem) else (name, 1)


def _find_header(lines: list[str], required: Sequence[str], path: Path) -> tuple[int, str]:
    """The header's index and separator: the widest line of those that name the most of the required columns."""
    best, found, width = (0, ","), set[str](), 0
    for index, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for separator in [one for one in ",;\t|" if one in line] or " ":
            titles = {_column(title)[0] for title in line.split(separator)[:MAX_COLUMNS]}.intersection(required)
            if titles and (len(titles), line.count(separator)) > (len(found), width):
                width = line.count(separator)
                best, found = (index, separator), titles
    if missing := [name for name in required if name not in found]:
        raise InputError(f"{path}, line {best[0] + 1}: no column named {', '.join(missing)}")
    return best


def _uses_decimal_comma(cells: list[str], separator: str) -> bool:
    """Settles ``1,234`` and ``1.234``: by a number that can be read in one way only, else by semicolons."""

    def proved(point: str, group: str) -> bool:
        digits, dot = rf"[\d{group} ]", re.escape(point)
        forms = rf"0{dot}\d+|{digits}+{dot}(\d{{1,2}}|\d{{4,}})|{digits}{{4,}}{dot}\d+|\d{dot}\d+e[-+]?\d+"
        proof = re.compile(rf"[-+]?({forms})\s*[a-zμ%]*", re.IGNORECASE)
        return any(point in cell and len(cell) < 40 and proof.fullmatch(cell) for cell in cells)

    return proved(",", ".") or (separator == ";" and any("," in cell for cell in cells) and not proved(".", ","))


def _unit_row(cells: dict[str, str]) -> dict[str, float] | None:
    """The factors that a row of nothing but units gives, as below the header of some exports."""
    units = {column: cell.strip("[]()").lower() for column, cell in cells.items() if cell.strip("[]()-")}
    factors = {column: _units(column)[unit] for column, unit in units.items() if unit in _units(column)}
    has_number = any(re.search(r"\d", unit) for unit in units.values())
    is_among_other_units = len(factors) > 1 and not has_number  # such as dmon's C for a temperature
    return factors if len(factors) == len(units) or is_among_other_units else None


def _is_data(cells: list[str], titles: list[str]) -> bool:
    return any(cells) and not _NOT_DATA.fullmatch(cells[0]) and cells != titles


def _spell_out(title: str, index: int, records: list[tuple[int, list[str]]]) -> str:
    """``sm`` and ``mem`` are utilisations if all their cells can be: no clock is as low as 100 MHz."""
    if not (utilisation := DMON_TITLES.get(title.lstrip("# ").lower())):
        return title
    given = [cells[index] for _, cells in records if index < len(cells) and cells[index].lower() not in _MISSING]
    return utilisation if given and all(map(_PERCENTAGE.fullmatch, given)) else title


def _name_columns(titles: list[str], where: str) -> tuple[list[str], dict[str, float]]:
    """Of titles that mean the same, such as nvidia-smi's graphics and SM clocks, the plainest or the first counts."""
    if len(titles) > MAX_COLUMNS:
        raise InputError(f"{where}: more than {MAX_COLUMNS} columns")
    lowered = [title.lower() for title in titles]
    if twice := [title for title in lowered if title and lowered.count(title) > 1]:
        raise InputError(f"{where}: two columns are named {twice[0]}")
    columns, factors, meanings = [""] * len(titles), {}, list(map(_column, titles))
    for index in sorted(range(len(titles)), key=lambda i: meanings[i][0] != lowered[i]):
        name, factor = meanings[index]
        if name not in factors:
            columns[index], factors[name] = name, factor
    return columns, factors


def read_table(path: Path, required: Sequence[str]) -> list[Row]:
    return parse_table(decode(read_bytes(path, MAX_BYTES)), required, path)


def parse_table(text: str, required: Sequence[str], path: Path) -> list[Row]:
    """The rows below the header, by lower-case column name. Titles, blank rows, comments and totals are passed over.

    ``path`` only names the text in messages.
    """
    lines = io.StringIO(_INVISIBLE.sub("", unicodedata.normalize("NFKC", text))).readlines()
    start, separator = _find_header(lines, required, path)
    if separator == " ":  # columns that are aligned under a comment, as nvidia-smi dmon prints them
        lines[start] = lines[start].lstrip("# ")
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        titles = [title.strip() for title in next(reader)]
        records = [(start + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None
    comma = _uses_decimal_comma([cell for _, cells in records for cell in cells], separator)
    records = [(line, cells) for line, cells in records if _is_data(cells, titles)]
    titles = [_spell_out(title, index, records) for index, title in enumerate(titles)]
    columns, factors = _name_columns(titles, f"{path}, line {start + 1}")
    if missing := [name for name in required if name not in factors]:
        cause = "sm and mem hold utilisations here; nvidia-smi dmon has the clocks in pclk and mclk"
        raise InputError(f"{path}, line {start + 1}: no column named {', '.join(missing)} ({cause})")
    rows: list[Row] = []
    for line, cells in records:
        row = Row(path, line, dict(zip(columns, cells, strict=False)), factors, start + 1, comma)
        if any(cells[len(columns) :]):
            raise row.error(f"{len(cells)} cells, but the header has {len(columns)}")
        if not rows and (units := _unit_row(row.cells)) is not None:
            factors.update(units)
        else:
            rows.append(row)
    if not rows:
        raise InputError(f"{path} has no rows below its header")
    return rows
