"""One process of the application, as its shim describes it. shim/link.c has the other end."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import socket
from collections.abc import Iterator
from typing import Any

from clfreq.analysis import Unit
from clfreq.analysis.types import MAX_SOURCE_BYTES
from clfreq.governor.programs import Program, Programs
from clfreq.governor.slots import Slot
from clfreq.governor.station import Station
from clfreq.system.files import MB

Message = dict[str, Any]


def text(latin: str) -> str:
    """The shim sends each byte as one character."""
    return latin.encode("latin-1").decode(errors="replace")


class Tap:
    def __init__(self, connection: socket.socket, pid: int, counts_fd: int) -> None:
        self.socket, self.pid = connection, pid
        self.is_governed = True
        self.is_gone = self.has_reported = False
        self.extensions: dict[int, str] = {}
        self.stations: dict[int, Station | None] = {}  # by device
        self.programs: dict[int, Program] = {}
        self.slots: list[Slot] = []
        self.running: dict[Station, Slot] = {}  # the latest launch that has started and not ended
        self._counts = memoryview(mmap.mmap(counts_fd, 0, prot=mmap.PROT_READ)).cast("Q")
        self._unread = bytearray()
        self._header: Message | None = None
        self._unsent = b""

    def send(self, line: str) -> None:
        self._unsent += line.encode()[:2000] + b"\n"
        with contextlib.suppress(OSError):
            self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> Iterator[tuple[Message, bytes]]:
        """What has arrived, each message with the bytes that follow it. Sets ``is_gone`` at the end."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.is_gone = not data
        self._unread += data
        while True:
            if self._header is None:
                if (end := self._unread.find(b"\n")) < 0:
                    return
                self._header = json.loads(self._unread[:end])
                del self._unread[: end + 1]
            assert self._header is not None
            if (size := self._header.get("bytes", 0)) > len(self._unread):
                return
            message, blob, self._header = self._header, bytes(self._unread[:size]), None
            del self._unread[:size]
            yield message, blob

    def count_launches(self) -> None:
        for slot, count in zip(self.slots, self._counts, strict=False):
            slot.launches = count

    def add_program(self, message: Message, blob: bytes, programs: Programs) -> None:
        """For a build, a compile, a link or a binary. The same number always means the same program."""
        op, number, source = message["op"], message["id"], blob.decode("latin-1")
        if number in self.programs:
            return
        if op == "binary":
            self.programs[number] = programs.from_binary(message["hash"], source)
            return
        program = self.programs[number] = Program(f"{number:016x}")
        if op == "link":
            parts = [self.programs.get(unit) for unit in message["units"]]
            program.units = [unit for part in parts if part for unit in part.units]
            program.error = next((part.error for part in parts if part and part.error), None)
            if not all(part and part.units for part in parts):
                program.units = []
        elif message["too_large"]:
            program.error = f"the source is larger than the limit of {MAX_SOURCE_BYTES // MB} MB"
        elif source:
            source = source.partition("\n\n__constant int pyopencl_defeat_cache_")[0]
            folder, extensions = os.fsdecode(message["folder"].encode("latin-1")), self.extensions[message["device"]]
            program.units = [Unit(source, message["options"], folder, message.get("headers", {}), extensions)]
        if program.units and op != "compile" and not message.get("library"):
            programs.analyse(program)
