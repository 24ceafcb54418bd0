"""A process that answers one line of JSON with another, within limits. It may crash, and can be ended at any time."""

from __future__ import annotations

import contextlib
import json
import os
import resource
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from clfreq.analysis.types import MAX_MEMORY_BYTES, MAX_SECONDS
from clfreq.core.errors import InputError
from clfreq.system import log, spawn
from clfreq.system.files import MB


class Worker:
    """The asking side. The process runs ``module.main()``, and lives from a question until ``close``."""

    def __init__(self, module: str, seconds: float = MAX_SECONDS, keep_fds: Sequence[int] = ()) -> None:
        self.served = 0  # by the present process
        self._module, self._seconds, self._keep_fds = module, seconds, keep_fds
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, question: object) -> dict[str, Any]:
        """Raises InputError with the cause."""
        if self._process and self._process.poll() is not None:
            self.close()
        process = self._process = self._process or subprocess.Popen(
            spawn.command(self._module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=spawn.environment(),
            pass_fds=self._keep_fds,
            start_new_session=True,
        )
        assert process.stdin and process.stdout
        self.served += 1
        try:
            process.stdin.write(json.dumps(question).encode() + b"\n")
            process.stdin.flush()
            if select.select([process.stdout], [], [], self._seconds)[0]:
                reply: dict[str, Any] = json.loads(process.stdout.readline())
                return reply
            cause = f"the analysis took longer than the limit of {self._seconds:g} s"
        except (OSError, ValueError):
            cause = f"the analysis crashed, or needed more than the limit of {MAX_MEMORY_BYTES // MB} MB"
        self.close()
        raise InputError(cause)

    def close(self) -> None:
        """End the process and its children. The next question starts another."""
        process, self._process, self.served = self._process, None, 0
        if process:
            with contextlib.suppress(OSError), process:
                os.killpg(process.pid, signal.SIGKILL)


def serve(answer: Callable[[Any], dict[str, Any]], niceness: int) -> None:
    """The answering side."""
    log.start("analysis")
    os.nice(niceness)
    for limit, value in ((resource.RLIMIT_AS, MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (value if hard < 0 else min(value, hard),) * 2)

    for line in sys.stdin:
        signal.alarm(MAX_SECONDS + 5)  # ends a worker whose parent is no longer there to stop it
        reply = answer(json.loads(line))
        signal.alarm(0)
        print(json.dumps(reply), flush=True)
