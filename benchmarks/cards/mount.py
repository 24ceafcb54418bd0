"""Mounts simulated cards, and looks into them from outside their files."""

from __future__ import annotations

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from cards import server
from cards.card import Write
from cards.kinds import KINDS

START_S = 60


class CannotMount(Exception):
    """This machine has no FUSE, or this user may not use it."""


class MountedCard:
    """Stands for the ``Card`` in the file system's process. Only ``read`` and ``write`` go through its files."""

    def __init__(self, kind: str, number: int, folder: Path, connection: Connection) -> None:
        self.kind, self.model, self._number, self._connection = kind, KINDS[kind], number, connection
        self.folder, self.clock_file = folder / f"card{number}", server.clock_file(folder, number)
        self.address: str = self._ask("address")
        self.node: str = self._ask("node")
        self.device_file = folder / server.NODES / self.node  # it can only be opened
        self.hwmon: str = self._ask("hwmon")

    def _ask(self, name: str, *arguments: object) -> Any:
        self._connection.send((self._number, name, arguments))
        return self._connection.recv()

    def read(self, path: str) -> str:
        return (self.folder / path).read_text().replace("\0", "").strip()

    def write(self, path: str, *commands: object) -> None:
        for command in commands:
            (self.folder / path).write_text(f"{command}\n")

    def clocks(self) -> tuple[int, int]:
        return self._ask("clocks")

    def state(self) -> dict[str, Any]:
        return self._ask("state")

    def tuning(self) -> dict[str, Any]:
        return self._ask("tuning")

    def writes(self) -> list[Write]:
        return self._ask("writes")

    def wakings(self) -> list[str]:
        return self._ask("wakings")

    def draw(self, power_w: float, is_working: bool) -> None:
        self._ask("draw", power_w, is_working)

    def sleep(self) -> None:
        self._ask("sleep")


@dataclass(frozen=True)
class Machine:
    folder: Path  # for CLFREQ_SYSFS
    cards: list[MountedCard]


@contextlib.contextmanager
def mounted(*kinds: str) -> Iterator[Machine]:
    """Raises CannotMount. Under root, any user can read the cards, and root alone write to them."""
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="clfreq-cards-")))
        scratch.chmod(0o755)
        folder, log = scratch / "drm", scratch / "log"
        folder.mkdir()
        stack.callback(server.unmount, folder)
        ours, theirs = multiprocessing.Pipe()
        with theirs, log.open("w") as errors:
            # In a session of its own, it outlives a kill of this process's group, and can still unmount.
            process = subprocess.Popen(
                [sys.executable, "-c", "from cards.server import main; main()", folder, str(theirs.fileno()), *kinds],
                cwd=Path(__file__).parent.parent,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=errors,
                stderr=errors,
                start_new_session=True,
            )
        stack.enter_context(process)
        stack.callback(process.kill)
        stack.enter_context(ours)
        if not ours.poll(START_S):
            raise TimeoutError(f"the simulated cards were not mounted in {START_S} s")
        try:
            ours.recv()
        except EOFError:
            process.wait()
            raise _why_not(log.read_text()) from None
        yield Machine(folder, [MountedCard(kind, number, folder, ours) for number, kind in enumerate(kinds)])


def _why_not(log: str) -> Exception:
    """A fault in the cards' own code must not pass for a lack of FUSE."""
    lacks = "fuse: ", "fusermount", "No module named 'mfusepy'", "Unable to find libfuse"
    lines = [line for line in log.splitlines() if any(lack in line for lack in lacks)]
    return CannotMount(f"cannot mount a FUSE file system: {lines[0]}") if lines else RuntimeError(log)
