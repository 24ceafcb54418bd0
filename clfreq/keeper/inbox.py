"""Calls that other threads leave for the thread that waits on sockets."""

from __future__ import annotations

import contextlib
import socket
from collections import deque
from collections.abc import Callable


class Inbox:
    """Readable while a call waits."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque()
        self._ringer, self._bell = socket.socketpair()
        self._ringer.setblocking(False)

    def fileno(self) -> int:
        return self._bell.fileno()

    def post(self, call: Callable[[], None]) -> None:
        """From any thread. Never blocks."""
        self._calls.append(call)
        with contextlib.suppress(OSError):  # it is readable already, or closed
            self._ringer.send(b"!")

    def run_calls(self) -> None:
        """Only when it is readable."""
        self._bell.recv(1 << 16)
        while self._calls:
            self._calls.popleft()()

    def close(self) -> None:
        self._ringer.close()
        self._bell.close()
