"""Reports as CSV, with a row for each rank and GPU. Its joules can be added up: none is in two rows."""

from __future__ import annotations

import re
import shlex
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.core.policy import POLICIES
from clfreq.reports import parts
from clfreq.reports.database import Database, Row, needing_space
from clfreq.reports.sources import Source, read_each
from clfreq.reports.words import NO_BASIS, Entry
from clfreq.system.files import write_atomically

Cell = str | bool | int | float | None
LONGEST_TEXT = 32_000  # Excel's cells end at 32,767 characters
_FORMULA = re.compile(r"[\t\n]|\s*[-+=@\uff0d\uff0b\uff1d\uff20]")  # the last four are the same signs at full width
# All but tab and newline, with those that end a line or turn the text around.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NO_INTERVAL = (None, None)


def _text(text: str) -> str:
    """Always in quotes, unlike ``csv``'s, since a spreadsheet may also split at a semicolon or a tab."""
    text = _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    if len(text) > LONGEST_TEXT:
        text = text[:LONGEST_TEXT] + "..."
    if _FORMULA.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"'


def _written(cell: Cell) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return _text(cell)
    if isinstance(cell, float):
        return f"{round(cell, 6) or 0:.6f}".rstrip("0").removesuffix(".")
    return str(cell).lower()


def _job(name: str | None) -> Cell:
    """A number is written as one, as ``sacct`` does."""
    return int(name) if name and re.fullmatch("0|[1-9][0-9]{0,14}", name) else name


def _utc(unix_s: float | None) -> str | None:
    return None if unix_s is None else time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(unix_s))


def _forecasts(own: Entry) -> Iterator[tuple[str, Cell]]:
    for policy in POLICIES:
        forecast = own.get("forecast", {}).get(policy, {})
        low, high = forecast.get("interval", _NO_INTERVAL)
        has_joules = forecast and own["energy_j"] is not None
        yield f"forecast_{policy}_j", forecast["saving"] * own["energy_j"] if has_joules else None
        yield f"forecast_{policy}_saving", forecast.get("saving")
        yield f"forecast_{policy}_low", low
        yield f"forecast_{policy}_high", high
        yield f"forecast_{policy}_slowdown", forecast.get("slowdown")


def _saving(own: Entry) -> Entry:
    """Joules are unknown where the GPU shows no power, and so is all where the rank could claim nothing."""
    if "saved_j" not in own or own.get("savings_basis") == NO_BASIS:
        return {}
    if predicted := own.get("saving"):
        return {"saving": predicted["share"], "slowdown": own.get("slowdown")}
    stock_j = 0 if own["energy_j"] is None else own["energy_j"] + own["saved_j"]
    low_j, high_j = own["saved_interval_j"]
    joules = {"saved_j": own["saved_j"], "saved_low_j": low_j, "saved_high_j": high_j}
    return {**joules, "saving": own["saved_j"] / stock_j if stock_j > 0 else None, "slowdown": own.get("slowdown")}


def _cells(row: Row) -> dict[str, Cell]:
    _, who, gpu, window, own = row
    saving = _saving(own)
    return {
        "job": _job(who.get("job")),
        **{key: who.get(key) for key in ("rank", "host", "pid", "user")},
        "command": shlex.join(who["command"]) if "command" in who else None,
        **{key: who.get(key) for key in ("mode", "policy", "max_slowdown")},
        "gpu": gpu.get("uuid"),
        "gpu_name": gpu.get("name"),
        "vendor": gpu.get("vendor"),
        "simulated": gpu.get("simulated"),
        "start_utc": _utc(window.get("began_unix_s")),
        "time_s": window.get("time_s"),
        "energy_j": own.get("energy_j"),
        "whole_gpu_j": window.get("energy_j"),
        "energy_from": window.get("energy_from"),
        **{key: saving.get(key) for key in ("saved_j", "saved_low_j", "saved_high_j", "saving", "slowdown")},
        **{key: own.get(key) for key in ("savings_basis", "switches", "controlled", "why_not", "restored")},
        **dict(_forecasts(own)),
    }


def _lines(rows: Iterable[Row]) -> Iterator[bytes]:
    for number, cells in enumerate(map(_cells, rows)):
        if not number:
            yield f"{','.join(cells)}\n".encode()
        yield f"{','.join(map(_written, cells.values()))}\n".encode()


def save(paths: Sequence[Path], output: Path) -> None:
    """Of files and folders. A rank that two of them hold gets its rows once. Raises InputError."""
    with needing_space():
        database = Database()

        def take(report: Entry, source: Source) -> None:
            for part in [part for part in parts.split(report) if not database.is_repeat(part, source.path)]:
                database.add(part)

        read_each(paths, take, needs_named=len(paths) == 1)
        database.share_out()
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(output, _lines(database.rows()))
        except OSError as error:
            raise InputError(f"cannot write {output}: {error.strerror}") from None
