"""For each GPU that is not as it was found, a file with its back end's snapshot."""

from __future__ import annotations

import contextlib
import json
import os
import re

from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import Snapshot
from clfreq.keeper.state_folder import StateFolder
from clfreq.system.files import MB, check_format, read_json
from clfreq.system.folders import boot_id

FORMAT = 1
_OWN_FIELDS = ("format", "boot_id", "uuid")  # the snapshot's fields stand beside these


def _file_name(uuid: str) -> str:
    return "journal-" + re.sub(r"[^\w-]", "_", uuid) + ".json"


class Journal:
    """Needs no fsync: a crash of the machine resets the GPUs too."""

    def __init__(self, folder: StateFolder) -> None:
        self._folder = folder

    def uuids(self) -> list[str]:
        return sorted(path.stem.removeprefix("journal-") for path in self._folder.path.glob("journal-*.json"))

    def has_entry(self, uuid: str) -> bool:
        return (self._folder.path / _file_name(uuid)).exists()

    def left_behind(self) -> list[str]:
        """The GPUs with something to undo, whether or not a keeper is looking after them."""
        return [uuid for uuid in self.uuids() if self.read(uuid) is not None]

    def write(self, uuid: str, snapshot: Snapshot | None) -> None:
        """For the holder of the lock, and one thread for each GPU. A launch may be waiting for this."""
        name = _file_name(uuid)
        try:
            if snapshot is None:
                self._folder.remove(name)
            else:
                entry = {"format": FORMAT, "boot_id": boot_id(), "uuid": uuid, **snapshot}
                self._replace(name, json.dumps(entry).encode())
        except OSError as error:
            raise ControlError(f"cannot write the journal in {self._folder.name}: {error.strerror}") from None

    def _replace(self, name: str, data: bytes) -> None:
        folder_fd, draft = self._folder.fd, f"draft-{name}"
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644, dir_fd=folder_fd)
        try:
            while data:
                data = data[os.write(fd, data) :]
        finally:
            os.close(fd)
        os.replace(draft, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)

    def read(self, uuid: str) -> Snapshot | None:
        """An entry from another boot is void. A damaged one is empty, and still shows that something was set."""
        path = self._folder.path / _file_name(uuid)
        try:
            entry = read_json(path, MB)
            if isinstance(entry["format"], int) and entry["format"] > FORMAT:
                raise ControlError(f"a newer clfreq wrote the journal in {self._folder.name}: run its `clfreq reset`")
            check_format(entry["format"], FORMAT, path)
            if entry["boot_id"] != boot_id():
                return None
        except (InputError, KeyError, ValueError):
            return {} if path.exists() else None
        return {name: value for name, value in entry.items() if name not in _OWN_FIELDS}


def look_up(uuid: str) -> Snapshot | None:
    """For anyone but the keeper. None also where the journal cannot be read."""
    with contextlib.suppress(ControlError, OSError), contextlib.closing(StateFolder.open()) as folder:
        return Journal(folder).read(uuid)
    return None
