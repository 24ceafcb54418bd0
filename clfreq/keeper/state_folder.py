"""The keeper's folder: its lock, its socket and its journal."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
from pathlib import Path

from clfreq.core.errors import ControlError
from clfreq.system.folders import state_dir

SOCKET = "keeper.sock"
SERVICE_MARK = "service"  # tells other users' jobs to come here


def is_guarded(status: os.stat_result) -> bool:
    """Whether only its owner can put things into the folder."""
    return not status.st_mode & 0o002 and (not status.st_mode & 0o020 or status.st_gid == status.st_uid)


class StateFolder:
    """Reached through an open descriptor, so that the folder cannot be swapped and its path can be of any length."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.path = Path(f"/proc/self/fd/{fd}")
        self.name = os.readlink(self.path)
        self.owner = os.fstat(fd).st_uid

    @classmethod
    def open(cls, service: bool = False) -> StateFolder:
        """In a folder that others can write to, jobs get a subfolder of their own and the service refuses."""
        path = state_dir()
        try:
            path.parent.mkdir(0o755, parents=True, exist_ok=True)
            path.mkdir(0o755, exist_ok=True)
            if not service and not is_guarded(path.stat()):
                path /= f"user-{os.geteuid()}"
                path.mkdir(0o755, exist_ok=True)
            opened = cls(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        except OSError as error:
            raise ControlError(f"cannot use the state folder {path}: {error.strerror}") from None
        chosen = "CLFREQ_STATE_DIR" in os.environ and path == state_dir()
        owned = opened.owner == os.geteuid() or (not service and (opened.owner == 0 or chosen))
        if not owned or not is_guarded(os.fstat(opened.fd)):
            opened.close()
            raise ControlError(f"another user owns or can write to the state folder {path}")
        return opened

    def close(self) -> None:
        os.close(self.fd)

    def try_lock(self, wait: bool = False) -> int | None:
        """A descriptor that makes its holder the keeper, or None while a keeper lives."""
        if self.owner != os.geteuid():
            raise ControlError(f"the state folder {self.name} belongs to another user, and no service runs there")
        try:
            lock = os.open(self.path / "keeper.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except OSError as error:
            raise ControlError(f"cannot use the state folder {self.name}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def listen(self, mode: int) -> socket.socket:
        """For the holder of the lock."""
        listener = socket.socket(socket.AF_UNIX)
        try:
            self.remove(SOCKET)
            listener.bind(str(self.path / SOCKET))
            os.chmod(self.path / SOCKET, mode)
            listener.listen(1024)
        except OSError as error:
            listener.close()
            raise ControlError(f"cannot listen in {self.name}: {error.strerror}") from None
        return listener

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self.fd)
