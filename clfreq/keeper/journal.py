"""What must be undone, one file for each GPU, written before anything is set."""

from __future__ import annotations

import json
import logging
import os
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from clfreq.core.errors import ControlError, InputError
from clfreq.keeper.home import Home
from clfreq.system.files import MB, check_format, read_json

FORMAT = 1
_DRAFT = "draft"

log = logging.getLogger("clfreq")


@dataclass(frozen=True)
class Undo:
    core_lock: bool = False
    memory_lock: bool = False
    site_lock: tuple[int, int] | None = None  # the core lock to go back to, in place of none
    application_clocks: tuple[int, int] | None = None  # core and memory, as found
    auto_boost: bool | None = None  # as found


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _pair(value: list[int] | None) -> tuple[int, int] | None:
    if value is not None and not all(type(mhz) is int and 0 < mhz < 1 << 20 for mhz in value):
        raise ValueError
    return None if value is None else (value[0], value[1])


class Journal:
    """Needs no fsync: a crash of the machine resets the GPUs too."""

    def __init__(self, home: Home) -> None:
        self._home = home

    @staticmethod
    def _name(uuid: str) -> str:
        return "journal-" + re.sub(r"[^\w-]", "_", uuid) + ".json"

    def uuids(self) -> list[str]:
        return sorted(path.stem.removeprefix("journal-") for path in self._home.path.glob("journal-*.json"))

    def left_behind(self) -> list[str]:
        """The GPUs with something to undo, whether or not a keeper is looking after them."""
        return [uuid for uuid in self.uuids() if self.read(uuid) != Undo()]

    def write(self, uuid: str, undo: Undo) -> None:
        """For the holder of the lock, so one draft serves all. A launch may be waiting for this."""
        folder = self._home.fd
        try:
            if undo == Undo():
                return self._home.remove(self._name(uuid))
            data = json.dumps({"format": FORMAT, "boot_id": _boot_id(), "uuid": uuid, **vars(undo)}).encode()
            draft = os.open(_DRAFT, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644, dir_fd=folder)
            try:
                while data:
                    data = data[os.write(draft, data) :]
            finally:
                os.close(draft)
            os.replace(_DRAFT, self._name(uuid), src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            raise ControlError(f"cannot write the journal in {self._home.name}: {error.strerror}") from None

    def read(self, uuid: str, site_lock: tuple[int, int] | None = None) -> Undo:
        """An entry from another boot is void. A damaged one still shows that locks may have been set."""
        path = self._home.path / self._name(uuid)
        try:
            entry = read_json(path, MB)
            if isinstance(entry["format"], int) and entry["format"] > FORMAT:
                raise ControlError(f"a newer clfreq wrote the journal in {self._home.name}: run its `clfreq reset`")
            check_format(entry["format"], FORMAT, path)
            if entry["boot_id"] != _boot_id():
                return Undo()
            locks = bool(entry["core_lock"]), bool(entry["memory_lock"])
            return Undo(*locks, _pair(entry["site_lock"]), _pair(entry["application_clocks"]), entry["auto_boost"])
        except (InputError, LookupError, TypeError, ValueError):
            if not path.exists():  # a keeper has just restored the GPU
                return Undo()
            log.warning("the journal of %s is damaged: locks can be undone, but application clocks cannot", uuid)
            return Undo(core_lock=True, memory_lock=True, site_lock=site_lock)
