"""The reports that a command names, one at a time, and what becomes of one that cannot be used."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clfreq.core.errors import InputError, say
from clfreq.reports import reader
from clfreq.reports.words import Entry


class Source(NamedTuple):
    path: Path
    is_needed: bool  # or else the command goes on without it

    def fail(self, error: InputError, consequence: str) -> None:
        if self.is_needed:
            raise error
        say(f"{error}; {consequence}")


def _files_in(folder: Path) -> Iterator[Path]:
    """Hidden ones are not reports, but an editor's or a file system's copies."""

    def refuse(error: OSError) -> None:
        failure = InputError(f"cannot read {error.filename}: {error.strerror}")
        Source(folder, is_needed=Path(error.filename) == folder).fail(failure, "skipped")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if name.lower().endswith(".json") and not name.startswith("."):
                yield Path(parent, name)


def _is_same(path: Path, other: Path | None) -> bool:
    return other is not None and path.name == other.name and os.path.realpath(path) == os.path.realpath(other)


def _sources(paths: Sequence[Path], needs_named: bool, output: Path | None) -> Iterator[Source]:
    for path in paths:
        if os.path.isdir(path):
            yield from (Source(found, is_needed=_is_same(found, output)) for found in _files_in(path))
        else:
            yield Source(path, is_needed=needs_named or not os.path.isfile(path))


def read_each(
    paths: Sequence[Path], take: Callable[[Entry, Source], None], needs_named: bool, output: Path | None = None
) -> int:
    """Gives ``take`` each skimmed report, which it may refuse with InputError. Returns how many files were skipped.

    A folder stands for the JSON files in and below it, and a damaged one of those is named and skipped. So is one that
    is named itself, unless ``needs_named``. ``output`` is never skipped, since what it holds would then be lost.
    """
    taken = skipped = 0
    for source in _sources(paths, needs_named, output):
        try:
            if not source.is_needed and not os.path.isfile(source.path):  # reading a pipe could take for ever
                raise InputError(f"{source.path} is not a regular file")
            take(reader.skim(source.path), source)
            taken += 1
        except InputError as error:
            source.fail(error, "skipped")
            skipped += 1
    if not taken:
        raise InputError("no report could be read" if skipped else f"there is no .json file in {paths[0]}")
    return skipped
