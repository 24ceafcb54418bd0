"""The FUSE file system, in a process of its own. It unmounts when its parent closes the connection, or dies."""

from __future__ import annotations

import ctypes
import errno
import itertools
import mmap
import os
import signal
import stat
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path, PurePosixPath
from typing import Any

from cards.card import Card, refusal
from cards.kinds import KINDS

PAGE = 4096
CACHED_S = 3600  # names and modes, which never change
MNT_DETACH = 2
NODES = "dri"  # stands in for /dev/dri


def clock_file(folder: Path, number: int) -> Path:
    """Its first two words are the card's core and memory clocks under load, for kernels to read."""
    return folder.with_name(f"clocks{number}")


def unmount(folder: Path) -> None:
    """Does nothing if it is not mounted."""
    if os.geteuid() == 0:
        ctypes.CDLL(None).umount2(bytes(folder), MNT_DETACH)
    elif f" {folder} " in Path("/proc/self/mounts").read_text():
        subprocess.run(["fusermount3", "-uz", folder], check=False)


class FileSystem:
    """As in sysfs, a write is one command, a read from the start asks the driver, and not even root writes a sensor."""

    use_ns = True

    def __init__(self, cards: Sequence[Card], folder: Path, parent: Connection) -> None:
        self._cards, self._folder, self._parent, self._lock = cards, folder, parent, threading.Lock()
        self._files = {f"/card{card.number}/{path}": (card, path) for card in cards for path in card.files}
        self._nodes = {f"/{NODES}/{card.node}": card for card in cards}
        self._folders: dict[str, set[str]] = {}
        beside = [f"/{name}" for card in cards for name in (card.node, f"card{card.number}-DP-1")]
        for path in map(PurePosixPath, [*self._files, *self._nodes, *beside]):
            for below, above in itertools.pairwise([path, *path.parents]):
                self._folders.setdefault(str(above), set()).add(below.name)
        self._folders |= {path: set() for path in beside}
        self._handles, self._texts = itertools.count(1), dict[int, bytes]()
        self._clocks = [self._mapped(clock_file(folder, card.number)) for card in cards]
        self._show_clocks()

    @staticmethod
    def _mapped(path: Path) -> mmap.mmap:
        path.write_bytes(bytes(PAGE))
        with path.open("r+b") as file:
            return mmap.mmap(file.fileno(), PAGE)

    def _show_clocks(self) -> None:
        for card, memory in zip(self._cards, self._clocks, strict=True):
            memory[:8] = struct.pack("II", *card.clocks())

    def _answer(self) -> None:
        """Each request names a card's attribute, and has the arguments if that is a method."""
        try:
            self._parent.send(None)
            while True:
                number, name, arguments = self._parent.recv()
                with self._lock:
                    found = getattr(self._cards[number], name)
                    self._parent.send(found(*arguments) if callable(found) else found)
        except (EOFError, ConnectionError):
            pass
        finally:
            unmount(self._folder)
            os.kill(os.getpid(), signal.SIGKILL)  # a file that is still open would keep the loop running

    # What FUSE calls.

    def init(self, path: str) -> None:
        threading.Thread(target=self._answer, daemon=True).start()

    def getattr(self, path: str, handle: int | None = None) -> dict[str, Any]:
        owner = {"st_uid": os.geteuid(), "st_gid": os.getegid(), "st_nlink": 1}
        if path in self._folders:
            return {"st_mode": stat.S_IFDIR | 0o755, **owner}
        if path in self._nodes:
            return {"st_mode": stat.S_IFREG | 0o666, **owner}
        if path not in self._files:
            raise refusal(errno.ENOENT)
        card, name = self._files[path]
        return {"st_mode": stat.S_IFREG | (0o644 if card.files[name].store else 0o444), "st_size": PAGE, **owner}

    def readdir(self, path: str, handle: int) -> list[str]:
        return [".", "..", *self._folders[path]]

    def open(self, path: str, flags: int) -> int:
        if path in self._nodes:
            with self._lock:
                self._nodes[path].open_node()
            return 0
        card, name = self._files[path]
        if flags & os.O_ACCMODE != os.O_RDONLY and not card.files[name].store:
            with self._lock:
                card.write(name, "")  # which logs it, and refuses
        return next(self._handles)

    def truncate(self, path: str, length: int, handle: int | None = None) -> None:
        pass

    def read(self, path: str, size: int, offset: int, handle: int) -> bytes:
        card, name = self._files[path]
        if offset == 0 or handle not in self._texts:
            with self._lock:
                self._texts[handle] = card.read(name).encode()
        return self._texts[handle][offset : offset + size]

    def write(self, path: str, data: bytes, offset: int, handle: int) -> int:
        card, name = self._files[path]
        with self._lock:
            card.write(name, data.decode(errors="replace"))
            self._show_clocks()
        return len(data)

    def release(self, path: str, handle: int) -> None:
        self._texts.pop(handle, None)


def main() -> None:
    """The arguments are the folder, the connection's descriptor, and the kinds of card."""
    import mfusepy  # fails where libfuse is missing

    folder, descriptor, *kinds = sys.argv[1:]
    cards = [KINDS[kind](number) for number, kind in enumerate(kinds)]
    mfusepy.FUSE(
        FileSystem(cards, Path(folder), Connection(int(descriptor))),
        folder,
        foreground=True,
        nothreads=True,
        direct_io=True,
        default_permissions=True,
        allow_other=os.geteuid() == 0,
        entry_timeout=CACHED_S,
        negative_timeout=CACHED_S,
        attr_timeout=CACHED_S,
    )
