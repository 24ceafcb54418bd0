"""Threads that receive and close clients' descriptors, which can take as long as the sender likes.

Closing a socket can linger, and a user's own FUSE mount answers ``fstat`` and ``close`` when it pleases. Closing a
connection closes the descriptors that lie unread in it, too.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

THREADS_PER_USER = 64

Task = Callable[[], None]


@dataclass
class _Backlog:
    """Of one user."""

    threads: int = 0
    tasks: deque[Task] = field(default_factory=deque)
    to_close: socket.socket | None = None


def _bundle(*endpoints: socket.socket) -> socket.socket:
    """One socket that keeps these open until it is closed itself. Their descriptors are freed without a wait."""
    sender, bundle = socket.socketpair()
    with sender:
        socket.send_fds(sender, [b"!"], [endpoint.fileno() for endpoint in endpoints])
    for endpoint in endpoints:
        endpoint.close()
    return bundle


class Porters:
    """No method waits. A thread lives only while its user has work, and the keeper's exit waits for none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backlogs: dict[int, _Backlog] = defaultdict(_Backlog)  # by user

    def submit(self, uid: int, task: Task) -> None:
        """Raises RuntimeError where no thread can be started."""
        with self._lock:
            self._add_thread(uid)
            self._backlogs[uid].tasks.append(task)

    def discard(self, uid: int, endpoint: socket.socket) -> None:
        """Closes it in time. However many of a user's sockets wait for that, they take up one descriptor."""
        with self._lock:
            backlog = self._backlogs[uid]
            try:
                backlog.to_close = _bundle(backlog.to_close, endpoint) if backlog.to_close else endpoint
            except OSError:  # the kernel limits the descriptors that are under way
                backlog.tasks.append(endpoint.close)
            with contextlib.suppress(RuntimeError):  # the user's next thread closes it
                self._add_thread(uid)

    def abandon(self) -> None:
        """Leaves what is still to be closed to the process's exit, which does not linger."""
        with self._lock:
            for backlog in self._backlogs.values():
                if backlog.to_close:
                    backlog.to_close.detach()

    def _add_thread(self, uid: int) -> None:
        backlog = self._backlogs[uid]
        if backlog.threads < THREADS_PER_USER:
            threading.Thread(target=self._run, args=[backlog], name=f"porter of {uid}", daemon=True).start()
            backlog.threads += 1

    def _run(self, backlog: _Backlog) -> None:
        while task := self._next_task(backlog):
            task()

    def _next_task(self, backlog: _Backlog) -> Task | None:
        with self._lock:
            if backlog.tasks:
                return backlog.tasks.popleft()
            if endpoint := backlog.to_close:
                backlog.to_close = None
                return endpoint.close
            backlog.threads -= 1
            return None
