"""OpenCL C to LLVM IR to the ten features. LLVM itself is loaded only by the worker process.

``modules`` gives the same features to CUDA's kernels, from their PTX, and ``spirv`` to a SPIR-V module's.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import asdict
from pathlib import Path

from clfreq.analysis import cache, spirv
from clfreq.analysis.disposable import Worker
from clfreq.analysis.types import MAX_SECONDS, MAX_SOURCE_BYTES, Analysis, Kernel, Unit
from clfreq.core.errors import InputError, say
from clfreq.system.files import MB, decode, read_bytes
from clfreq.system.folders import cache_dir

__all__ = ["Analyser", "Analysis", "Kernel", "Unit", "analyse_file", "analyse_source"]

_LANGUAGES = {".ll": "ir", ".bc": "ir", ".ptx": "ptx"}
PROGRAMS_PER_WORKER = 50  # LLVM does not give all of its memory back


class Analyser:
    """Answers from the cache where it can, else from a worker that it keeps until ``close``."""

    def __init__(self, seconds: float = MAX_SECONDS) -> None:
        self.cache = cache.Cache(cache_dir())
        self._worker = Worker("clfreq.analysis.worker", seconds)

    def analyse(self, units: list[Unit]) -> Analysis:
        """The kernels of the program that these units link to. Raises InputError with the cause."""
        if sum(len(text) for unit in units for text in (unit.source, *unit.headers.values())) > MAX_SOURCE_BYTES:
            raise InputError(f"the source is larger than the limit of {MAX_SOURCE_BYTES // MB} MB")
        key = cache.key(units)
        if found := self.cache.load(key, units):
            return found
        if self._worker.served >= PROGRAMS_PER_WORKER:
            self.close()
        entry = self._worker.ask([asdict(unit) for unit in units])
        if "error" in entry:
            raise InputError(entry["error"])
        self.cache.save(key, entry)
        return cache.analysis_of(key, entry)

    def close(self) -> None:
        """End the worker and its clang. The next analysis starts another."""
        self._worker.close()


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
    """OpenCL C, C++ for OpenCL, or a build's ``.ll``, ``.bc``, ``.ptx`` or ``.spv``."""
    data, suffix = read_bytes(path, MAX_SOURCE_BYTES), path.suffix.lower()
    if suffix == ".clcpp":
        options = f"-cl-std=CLC++ {options}"
    try:
        is_spirv = spirv.is_spirv(data[:4].decode("latin-1"))
        if suffix == ".spv" and not is_spirv:
            raise InputError("this is no SPIR-V binary: it does not start with the magic number")
        if suffix != ".bc" and not is_spirv:
            data = decode(data).encode()
        return _analyse_once(data, options, _LANGUAGES.get(suffix, "cl"), path.parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
