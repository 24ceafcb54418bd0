"""Finds clfreq's helper processes, and reads what a process costs."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path


def helpers(name: str, state_folder: object) -> list[int]:
    """The PIDs of the governors or keepers that were given this state folder."""
    mark, found = f"CLFREQ_STATE_DIR={state_folder}\0".encode(), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            program, _, rest = (process / "cmdline").read_bytes().partition(b"\0")
            is_named = not program.endswith(b"sh") and f"from clfreq.{name}.server".encode() in rest
            if is_named and mark in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def cpu_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
