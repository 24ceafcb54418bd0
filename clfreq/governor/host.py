"""What the operating system says of the job's processes, and of their namespace."""

from __future__ import annotations

import contextlib
import os
import pwd
import socket
from functools import cache
from pathlib import Path

from clfreq.core.errors import ControlError
from clfreq.keeper.callers import Caller
from clfreq.keeper.client import KeeperClient
from clfreq.wire import hello


def _as_proc_names_it(pid: int) -> str:
    """A PID namespace may have kept the /proc of the one outside it, where its processes have other numbers."""
    if os.readlink("/proc/self") == str(os.getpid()):
        return str(pid)
    descriptor = os.pidfd_open(pid)
    try:
        return Path(f"/proc/self/fdinfo/{descriptor}").read_text().partition("\nPid:")[2].partition("\n")[0].strip()
    finally:
        os.close(descriptor)


def is_stopped(pid: int) -> bool:
    """By a signal or a debugger."""
    try:
        state = Path(f"/proc/{_as_proc_names_it(pid)}/stat").read_bytes().rpartition(b") ")[2][:1]
    except (OSError, AttributeError):  # it has gone, or this Python or kernel lacks pidfd_open
        return False
    return state in (b"T", b"t")


def command_of(pid: int) -> list[str]:
    """Empty if it has gone."""
    try:
        words = Path(f"/proc/{_as_proc_names_it(pid)}/cmdline").read_bytes().removesuffix(b"\0")
    except (OSError, AttributeError):
        return []
    return hello.abridged(map(os.fsdecode, words.split(b"\0"))) if words else []


@cache
def user() -> str:
    """A container may have no name for it."""
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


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
