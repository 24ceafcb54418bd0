"""OpenCL C to LLVM IR to the ten features. LLVM itself is loaded only by the worker process."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clfreq.analysis import cache
from clfreq.analysis.types import MAX_MEMORY_BYTES, MAX_SECONDS, MAX_SOURCE_BYTES, Analysis, Kernel, Unit
from clfreq.core.errors import InputError, say
from clfreq.system import spawn
from clfreq.system.files import MB, decode, read_bytes
from clfreq.system.folders import cache_dir

__all__ = ["Analyser", "Analysis", "Kernel", "Unit", "analyse_file", "analyse_source"]

_LANGUAGES = {".ll": "ir", ".bc": "ir", ".ptx": "ptx"}
PROGRAMS_PER_WORKER = 50  # LLVM does not give all of its memory back


class Analyser:
    """Answers from the cache where it can, else from a worker that it keeps until ``close``."""

    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self.cache = cache.Cache(cache_dir())
        self._seconds = seconds
        self._worker: subprocess.Popen[bytes] | None = None
        self._served = 0

    def analyse(self, units: list[Unit]) -> Analysis:
        """The kernels of the program that these units link to. Raises InputError with the cause."""
        if sum(len(text) for unit in units for text in (unit.source, *unit.headers.values())) > MAX_SOURCE_BYTES:
            raise InputError(f"the source is larger than the limit of {MAX_SOURCE_BYTES // MB} MB")
        key = cache.key(units)
        if found := self.cache.load(key, units):
            return found
        entry = self._ask(units)
        if "error" in entry:
            raise InputError(entry["error"])
        self.cache.save(key, entry)
        return cache.analysis_of(key, entry)

    def _ask(self, units: list[Unit]) -> dict[str, Any]:
        if self._worker and (self._served >= PROGRAMS_PER_WORKER or self._worker.poll() is not None):
            self.close()
        worker = self._worker = self._worker or subprocess.Popen(
            spawn.command("clfreq.analysis.worker"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=spawn.environment(),
            start_new_session=True,
        )
        assert worker.stdin and worker.stdout
        self._served += 1
        try:
            worker.stdin.write(json.dumps([asdict(unit) for unit in units]).encode() + b"\n")
            worker.stdin.flush()
            if select.select([worker.stdout], [], [], self._seconds)[0]:
                reply: dict[str, Any] = json.loads(worker.stdout.readline())
                return reply
            cause = f"the analysis took longer than the limit of {self._seconds:g} s"
        except (OSError, ValueError):
            cause = f"the analysis crashed, or needed more than the limit of {MAX_MEMORY_BYTES // MB} MB"
        self.close()
        raise InputError(cause)

    def close(self) -> None:
        """End the worker and its clang. The next analysis starts another."""
        worker, self._worker, self._served = self._worker, None, 0
        if worker:
            with contextlib.suppress(OSError), worker:
                os.killpg(worker.pid, signal.SIGKILL)


def _analyse_once(data: bytes, options: str, language: str = "cl", folder: Path | None = None) -> list[Kernel]:
    if folder:
        options += ' -I "{}"'.format(str(folder.absolute()).replace("\\", "\\\\").replace('"', '\\"'))
    unit = Unit(data.decode("latin-1"), os.fsencode(options).decode("latin-1"), os.getcwd(), language=language)
    with contextlib.closing(Analyser()) as analyser:
        kernels = analyser.analyse([unit]).kernels
    if analyser.cache.problem:
        say(analyser.cache.problem)
    if not kernels:
        raise InputError("the program has no kernel")
    return kernels


def analyse_source(source: str | bytes, options: str = "", folder: Path | None = None) -> list[Kernel]:
    """``folder`` is searched for included files, after the options' folders."""
    return _analyse_once(source.encode() if isinstance(source, str) else source, options, folder=folder)


def analyse_file(path: Path, options: str = "") -> list[Kernel]:
    """OpenCL C, or a build's ``.ll``, ``.bc`` or ``.ptx``."""
    data, suffix = read_bytes(path, MAX_SOURCE_BYTES), path.suffix.lower()
    try:
        if suffix != ".bc":
            data = decode(data).encode()
        return _analyse_once(data, options, _LANGUAGES.get(suffix, "cl"), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
