"""What was learned about each kind of launch on each model of GPU, kept for the next run."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clfreq.core.errors import InputError
from clfreq.governor.auto import Auto
from clfreq.governor.kinds import Kind
from clfreq.governor.subject import Cell
from clfreq.system.files import MB, check_format, read_json, write_atomically
from clfreq.system.folders import cache_dir

FORMAT = 1
MAX_PROFILES, PHASES_PER_KIND = 4096, 4
Profile = dict[str, Any]


def learned(auto: Auto) -> dict[Kind, Profile]:
    """The profiles of a run so far. What the run did not come across again is kept as it was."""
    auto.phases.flush()
    found: dict[Kind, Profile] = {}

    def of(kind: Kind) -> Profile:
        return found.setdefault(kind, {**({} if kind.era else kind.profile), "phases": []})

    for kind, subject in auto.kernels.items():
        if (alone := subject.to_profile())["cells"]:
            of(kind)["alone"] = alone
    for kind, phase in auto.phases.profiles():
        of(kind)["phases"].append(phase)
    for member in {kind for phase in auto.phases.known if phase.to_profile()["cells"] for kind in phase.mix}:
        of(member)
    for kind, profile in found.items():
        profile["phases"] = profile["phases"][:PHASES_PER_KIND] or ([] if kind.era else kind.profile.get("phases", []))
        profile["stock_s"] = kind.at_stock.total_s / (kind.at_stock.launches or 1)
    return {kind: profile for kind, profile in found.items() if profile["stock_s"] > 0}


def recall(kind: Kind, profile: Profile) -> None:
    kind.profile = profile
    kind.at_stock.add(profile["stock_s"], 1)


def _check(profile: Profile) -> None:
    """Raises unless every number that the state machine will use is there and makes sense."""
    numbers = [profile["stock_s"]]
    for subject in [*profile["phases"], *filter(None, [profile.get("alone")])]:
        (_, _), mix = subject["stock"], subject["mix"] if subject in profile["phases"] else {}
        numbers += [*subject["stock"], *mix.values()]
        for cell in subject["cells"]:
            (_, _), optional = map(int, cell["setting"]), ("power_w", "reached_mhz")
            numbers += [cell[name] for name in asdict(Cell()) if name not in optional or cell[name] is not None]
    if not all(0 < number < math.inf for number in numbers):
        raise ValueError("a number is out of range")


def _folder() -> Path:
    return cache_dir() / "profiles"


def _read(path: Path) -> Profile:
    profile = read_json(path, MB)
    check_format(profile.get("format"), FORMAT, path)
    try:
        _check(profile)
        return {**profile, "gpu": str(profile["gpu"]), "kernel": str(profile["kernel"])}
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InputError(f"{path} is damaged") from None


class Profiles:
    """One file for each kind, replaced whole, so that of two jobs at once the later one's stands."""

    def __init__(self, gpu: str) -> None:
        self._gpu = gpu
        self._newer: set[Kind] = set()

    def _path(self, kind: Kind) -> Path:
        return _folder() / (hashlib.sha256(f"{self._gpu} {kind.key}".encode()).hexdigest()[:32] + ".json")

    def load(self, kind: Kind) -> None:
        """A profile that cannot be read is learned again, but one from a newer release is left alone."""
        try:
            recall(kind, _read(self._path(kind)))
        except InputError as error:
            if "upgrade clfreq" in str(error):
                self._newer.add(kind)

    def save(self, auto: Auto) -> None:
        """Raises OSError."""
        profiles = {kind: profile for kind, profile in learned(auto).items() if kind not in self._newer}
        for kind, profile in profiles.items():
            _folder().mkdir(parents=True, exist_ok=True)
            stored = {**profile, "format": FORMAT, "gpu": self._gpu, "kernel": kind.name, "kind": kind.key}
            write_atomically(self._path(kind), json.dumps(stored).encode())
        if profiles and len(paths := list(_folder().glob("*.json"))) > MAX_PROFILES:
            with contextlib.suppress(OSError):  # another job may be pruning too
                remove(sorted(paths, key=os.path.getmtime)[:-MAX_PROFILES])


def stored() -> Iterator[tuple[Path, Profile | None]]:
    for path in sorted(_folder().glob("*.json")):
        try:
            yield path, _read(path)
        except InputError:
            yield path, None


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
