"""The socket to one process's shim, and the memory in which that counts its launches."""

from __future__ import annotations

import contextlib
import mmap
import socket
import threading

from clfreq.wire import shim

MAX_UNSENT_BYTES = 1 << 20  # a process that has stopped reading misses the rest


class Connection:
    def __init__(self, endpoint: socket.socket, counts_fd: int) -> None:
        self.socket = endpoint
        self.is_gone = False
        self.counts = memoryview(mmap.mmap(counts_fd, 0, prot=mmap.PROT_READ)).cast("Q")  # by slot
        self._reader = shim.Reader()
        self._unsent = b""
        self._sending = threading.Lock()  # heartbeats come from another thread while a report is made

    def send(self, answer: shim.Answer, rest: object = "") -> None:
        with self._sending, contextlib.suppress(OSError):
            if len(self._unsent) < MAX_UNSENT_BYTES:
                self._unsent += answer.line(rest)
            self._unsent = self._unsent[self.socket.send(self._unsent) :]

    def receive(self) -> list[tuple[shim.Message, bytes]]:
        """What has arrived. Sets ``is_gone`` at the end."""
        try:
            data = self.socket.recv(1 << 16)
        except BlockingIOError:
            return []
        except OSError:
            data = b""
        self.is_gone = not data
        return self._reader.feed(data)
