"""Analyses on disk, by source, options and included files. A cache that fails is passed over."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from clfreq.analysis import clang
from clfreq.analysis.types import MAX_SOURCE_BYTES, Analysis, Unit
from clfreq.core.errors import InputError
from clfreq.system.files import read_bytes, read_json, write_atomically

ENTRIES_PER_FOLDER = 100  # in each of 256


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint(path: str) -> str | None:
    """Of a file's content; None where there is no plain file."""
    with contextlib.suppress(InputError):
        if os.path.isfile(path):
            return hashlib.sha256(read_bytes(Path(path), MAX_SOURCE_BYTES)).hexdigest()
    return None


@functools.cache
def own_code() -> str:
    """Any change to this package starts a new cache, so that entries need no migration."""
    return _digest([fingerprint(str(path)) for path in sorted(Path(__file__).parent.glob("*.*"))])


def key(units: list[Unit]) -> str:
    return _digest([[u.source, clang.known_options(u.options), u.headers, u.extensions, u.language] for u in units])


def analysis_of(key: str, entry: dict[str, Any]) -> Analysis:
    contents = [sorted(filter(None, files.values())) for files in entry["included"]]
    return Analysis.of(_digest([key, contents]), entry["kernels"])


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.problem: str | None = None  # the last one, for whoever tells the user

    def _path(self, key: str) -> Path:
        compiler = clang.command()[0]
        name = _digest([key, own_code(), compiler, os.path.getsize(compiler)])
        return self.folder / "analyses" / name[:2] / f"{name[2:40]}.json"

    def load(self, key: str, units: list[Unit]) -> Analysis | None:
        path = self._path(key)
        if not os.path.lexists(path):
            return None
        try:
            entry = read_json(path, MAX_SOURCE_BYTES)
            if entry.pop("check") != _digest(entry):
                raise ValueError
        except (ValueError, KeyError):
            self.problem = f"the cache in {self.folder} is damaged; kernels are analysed again"
            return None
        for unit, files in zip(units, entry["included"], strict=True):
            if any(fingerprint(os.path.join(unit.folder, file)) != files[file] for file in files):
                return None
        return analysis_of(key, entry)

    def save(self, key: str, entry: dict[str, Any]) -> None:
        path = self._path(key)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps({**entry, "check": _digest(entry)}).encode())
        except OSError as error:
            self.problem = f"cannot write the cache in {self.folder} ({error.strerror}); every run analyses again"
            return
        with contextlib.suppress(OSError):  # another job may be pruning too
            for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-ENTRIES_PER_FOLDER]:
                old.unlink()
