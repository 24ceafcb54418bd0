"""A worker process, as the self-test sees it: alone, or as a job under the wrapper."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import IO, TypeVar

import msgspec

from clfreq.core import settings
from clfreq.reports import words
from clfreq.selftest import worker
from clfreq.selftest.result import Failed
from clfreq.system import spawn
from clfreq.taps import jobs

PATIENCE_S = 60.0  # for any answer; a driver's first start and first build are slow
ENDS_WITHIN_S = 10.0  # once its input is closed
_USERS_SETTINGS = {*settings.VARIABLES, "CLFREQ_REPORT", "CLFREQ_TRACE", jobs.VARIABLE}
Answer = TypeVar("Answer")


class Load:
    """Raises Failed where the worker fails, crashes or hangs."""

    def __init__(self, process: subprocess.Popen[bytes], errors: IO[bytes]) -> None:
        assert process.stdin and process.stdout
        self._process, self._input, self._output, self._errors = process, process.stdin, process.stdout, errors

    def answer(self, kind: type[Answer]) -> Answer:
        if not select.select([self._output], [], [], PATIENCE_S)[0]:
            raise Failed(f"the driver has not answered for {PATIENCE_S:.0f} s")
        if line := self._output.readline():
            return msgspec.json.decode(line, type=kind)
        self._wait()
        raise Failed(self._why_ended())

    def lap(self) -> worker.Lap:
        with contextlib.suppress(BrokenPipeError):  # the missing answer says why
            self._input.write(b"\n")
        return self.answer(worker.Lap)

    def finish(self) -> worker.Lap:
        """Returns once it has ended, and a job's report is written."""
        self._input.close()
        last = self.answer(worker.Lap)
        if self._wait():
            raise Failed(self._why_ended())
        return last

    def kill(self) -> None:
        """The wrapper too. The governor and the keeper are in sessions of their own."""
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._input.close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(ENDS_WITHIN_S)
        finally:
            self.kill()
            self._output.close()

    def _wait(self) -> int:
        try:
            return self._process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            raise Failed(f"the kernels' process has not ended in {PATIENCE_S:.0f} s") from None

    def _why_ended(self) -> str:
        if (status := self._process.returncode) < 0:
            return f"the kernels' process was ended by signal {-status} ({signal.strsignal(-status)})"
        self._errors.seek(0)
        said = self._errors.read().decode(errors="replace").strip().splitlines()
        return words.shorten(said[-1]) if said else f"the kernels' process exited with status {status}"


@contextlib.contextmanager
def started(order: worker.ListDevices | worker.Repeat, job: Mapping[str, str] | None = None) -> Iterator[Load]:
    """With the variables of a ``job``, it runs under the wrapper. The user's own settings never reach it."""
    command = [*spawn.command(worker.__name__), msgspec.json.encode(order).decode()]
    if job:
        command = [sys.executable, "-m", "clfreq", "run", "--no-summary", "--", *command]
    env = {name: value for name, value in spawn.environment().items() if name not in _USERS_SETTINGS}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**env, **(job or {"CLFREQ_MODE": "off"})},
            start_new_session=True,  # Ctrl-C is for the self-test, which then ends it in good order
        )
        with contextlib.closing(Load(process, errors)) as load:
            yield load
