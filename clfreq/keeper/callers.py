"""Who is on the other end of a socket, and who is on a GPU."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import stat
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_SO_PEERGROUPS = 59
_HOSTS_PID_NAMESPACE = "pid:[4026531836]"


@dataclass(frozen=True)
class Caller:
    pid: int
    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, connection: socket.socket) -> Caller:
        """From the kernel, as they were when the caller connected."""
        pid, uid, gid = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        groups = {gid}
        with contextlib.suppress(OSError):
            groups.update(memoryview(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024)).cast("I"))
        return cls(pid, uid, frozenset(groups))


@dataclass(frozen=True)
class Proof:
    """What a descriptor that a caller sent was. The keeper holds none: that would keep the GPU from being reset."""

    file: os.stat_result
    flags: int

    @classmethod
    def of(cls, fd: int) -> Proof | None:
        """May block, as the file's owner pleases."""
        try:
            return cls(os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL))
        except OSError:  # as for a file on a user's own FUSE mount
            return None

    def shows_access_to(self, device_file: Path) -> bool:
        """Whether it was the GPU's device file, really opened: O_PATH passes the devices cgroup unchecked."""
        try:
            wanted = device_file.stat()
        except OSError:
            return False
        if self.flags & (os.O_PATH | os.O_ACCMODE) != os.O_RDWR:
            return False
        if stat.S_ISCHR(wanted.st_mode):  # a container has its own node for the same device
            return stat.S_ISCHR(self.file.st_mode) and self.file.st_rdev == wanted.st_rdev
        return os.path.samestat(self.file, wanted)


def _open_files(pid: int) -> Iterator[str]:
    """By name alone, since a look at the files themselves may block."""
    for fd in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(fd)


def _is_on_the_gpu(pid: int, device_file: Path | None) -> bool:
    """In a container, NVML's PIDs may be the host's, and name some unrelated process here."""
    if os.readlink("/proc/self/ns/pid") == _HOSTS_PID_NAMESPACE or not device_file or not device_file.exists():
        return True
    return os.path.realpath(device_file) in _open_files(pid)


def first_stranger(computing: list[int], governed: set[tuple[int, int]], device_file: Path | None) -> int | None:
    """The first PID whose process is not among ``governed``: pairs of a user and the PID that the process sees."""
    for pid in computing:
        with contextlib.suppress(OSError):  # a PID that cannot be mapped is no stranger
            lines = Path(f"/proc/{pid}/status").read_text(errors="replace").split("\n")
            status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
            own_pid = int(status.get("NSpid", [pid])[-1])
            if (int(status["Uid"][1]), own_pid) not in governed and _is_on_the_gpu(pid, device_file):
                return pid
    return None
