"""What was learned about each kind of launch on each model of GPU, kept for the next run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from clfreq.core.errors import InputError
from clfreq.governor.measure.profile import Profile
from clfreq.system.files import MB, read_json, write_atomically
from clfreq.system.folders import cache_dir

FORMAT = 1
MAX_PROFILES = 4096


class Stored(NamedTuple):
    kind: str
    kernel: str
    profile: Profile
    gpu: str = ""


class Profiles(Protocol):
    """Of one model of GPU."""

    def load(self, kind: str) -> Profile | None: ...

    def save(self, profiles: Sequence[Stored]) -> None:
        """Raises OSError."""


def _folder() -> Path:
    return cache_dir() / "profiles"


def _read(path: Path) -> Stored | None:
    try:
        found = read_json(path, MB)
        if found["format"] != FORMAT:
            return None
        return Stored(str(found["kind"]), str(found["kernel"]), msgspec.convert(found, Profile), str(found["gpu"]))
    except (ValueError, KeyError):
        return None


def _is_newer(path: Path) -> bool:
    try:
        found = read_json(path, MB).get("format")
    except InputError:
        return False
    return isinstance(found, int) and found > FORMAT


class ProfileFolder:
    """One file for each kind, replaced whole, so that of two jobs at once the later one's stands."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu

    def _path(self, kind: str) -> Path:
        return _folder() / (hashlib.sha256(f"{self._gpu} {kind}".encode()).hexdigest()[:32] + ".json")

    def load(self, kind: str) -> Profile | None:
        found = _read(self._path(kind))
        return found.profile if found else None

    def save(self, profiles: Sequence[Stored]) -> None:
        """A profile that could not be read has been learned again, but one from a newer release is left alone."""
        for kind, kernel, profile, _ in profiles:
            if not _is_newer(path := self._path(kind)):
                _folder().mkdir(parents=True, exist_ok=True)
                about = {"format": FORMAT, "gpu": self._gpu, "kernel": kernel, "kind": kind}
                write_atomically(path, json.dumps(msgspec.to_builtins(profile) | about).encode())
        if profiles and len(paths := list(_folder().glob("*.json"))) > MAX_PROFILES:
            with contextlib.suppress(OSError):  # another job may be pruning too
                remove(sorted(paths, key=os.path.getmtime)[:-MAX_PROFILES])


class Guarded:
    """Keeps nothing of a run whose measurements have turned out to be false."""

    def __init__(self, profiles: Profiles, is_trusted: Callable[[], bool]) -> None:
        self._profiles, self._is_trusted = profiles, is_trusted

    def load(self, kind: str) -> Profile | None:
        return self._profiles.load(kind)

    def save(self, profiles: Sequence[Stored]) -> None:
        if self._is_trusted():
            self._profiles.save(profiles)


def stored() -> Iterator[tuple[Path, Stored | None]]:
    return ((path, _read(path)) for path in sorted(_folder().glob("*.json")))


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
