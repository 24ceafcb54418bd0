"""What the operating system says of the job's processes, and of their namespace."""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path

from clfreq.core.errors import ControlError
from clfreq.keeper.callers import Caller
from clfreq.keeper.client import KeeperClient


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger."""
    try:
        is_our_proc = os.readlink("/proc/self") == str(os.getpid())  # another namespace's has other PIDs
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2][:1]
    except OSError:
        return False
    return is_our_proc and state in (b"T", b"t")


def has_service_outside_namespace() -> bool:
    """Whether the keeper will outlive this PID namespace. A process outside it has no PID here."""
    try:
        with (
            contextlib.closing(KeeperClient(start=False)) as keeper,
            socket.socket(fileno=os.dup(keeper.fileno())) as connection,
        ):
            return keeper.is_service and not Caller.of(connection).pid
    except (ControlError, OSError):
        return False
