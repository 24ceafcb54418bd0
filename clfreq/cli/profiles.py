"""``clfreq profiles``."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
from pathlib import Path
from typing import Any

from clfreq.cli.report import show
from clfreq.core.errors import InputError
from clfreq.governor import profiles
from clfreq.reports import symbols, words
from clfreq.system import terminal

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove them all, so that the next run learns anew")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _entry(path: Path, stored: profiles.Stored) -> dict[str, Any]:
    profile = stored.profile
    settings = {cell.setting for learned in (*profile.phases, profile.alone) if learned for cell in learned.cells}
    return {
        "kernel": stored.kernel,
        "gpu": stored.gpu,
        "time_ms": 1e3 * profile.stock_s,
        "tried": [{"core_mhz": core, "mem_mhz": memory} for core, memory in sorted(settings) if core],
        "saved_unix_s": path.stat().st_mtime,
        "file": str(path),
    }


def _row(entry: dict[str, Any]) -> list[str]:
    tried = " ".join(str(core) for core in dict.fromkeys(pair["core_mhz"] for pair in entry["tried"]))
    day = time.strftime("%Y-%m-%d", time.localtime(entry["saved_unix_s"]))
    time_each = words.seconds(entry["time_ms"] / 1e3)
    return [words.shorten(symbols.readable(entry["kernel"]), 60), entry["gpu"], time_each, tried or words.NONE, day]


def run(args: argparse.Namespace) -> int:
    found = list(profiles.stored())
    if args.clear:
        try:
            profiles.remove(path for path, _ in found)
        except OSError as error:
            raise InputError(f"cannot remove {error.filename}: {error.strerror}") from None
        removed = {"format": FORMAT, "removed": len(found)}
        print(json.dumps(removed) if args.json else f"Removed {words.count(len(found), 'profile')}.")
        return 0
    entries, unreadable = [], [str(path) for path, profile in found if not profile]
    for path, profile in found:
        with contextlib.suppress(OSError):  # a job has pruned it since
            entries += [_entry(path, profile)] if profile else []
    entries.sort(key=lambda entry: (entry["gpu"], entry["kernel"], entry["time_ms"]))
    if args.json:
        print(json.dumps({"format": FORMAT, "profiles": entries, "unreadable": unreadable}))
        return 0
    columns = ["Kernel", "GPU", ">Time at stock", "Core MHz tried", "Saved"]
    show(terminal.table(columns, map(_row, entries)) if entries else "No profile is stored.")
    if unreadable:
        print(f"Damaged, or from a newer clfreq: {words.count(len(unreadable), 'file')}, which --json names.")
    return 0
