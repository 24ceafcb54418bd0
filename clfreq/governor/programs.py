"""The job's programs, analysed one at a time in the background. Those that have been launched go first."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol
from weakref import WeakValueDictionary

from clfreq.analysis import Analyser, Analysis, Kernel, Unit
from clfreq.analysis.binaries import Binaries
from clfreq.analysis.cache import Cache
from clfreq.core.errors import InputError
from clfreq.governor.modules import Module, Modules
from clfreq.system.files import MB
from clfreq.wire import shim

log = logging.getLogger(__name__)

MAX_WAITING_BYTES = 64 * MB
WORKER_IDLE_S = 1.0


@dataclass(eq=False)
class Program:
    identity: str  # stands in for the analysis's digest where there is none
    units: list[Unit] = field(default_factory=list)  # until it is analysed; an object file keeps them for linking
    is_pending: bool = False
    analysis: Analysis | None = None
    error: str | None = None  # why its source was not analysed; a program with no source has none
    saved_as: list[str] = field(default_factory=list)  # hashes of binaries still to be remembered
    module: Module | None = None  # CUDA's, if it has PTX; such a program is never pending

    @classmethod
    def unknown(cls, shims_id: int) -> Program:
        return cls(f"{shims_id:016x}")

    @property
    def digest(self) -> str:
        return self.analysis.digest if self.analysis else self.identity

    @property
    def may_read_files(self) -> bool:
        return self.is_pending and any("include" in unit.source for unit in self.units)

    def kernel(self, name: str) -> Kernel | None:
        if self.module:
            return self.module.kernels.get(name)
        return self.analysis.by_name.get(name) if self.analysis else None


def _size(program: Program) -> int:
    return sum(len(unit.source) for unit in program.units)


class Analyst(Protocol):
    """Analyses programs one at a time, in the background."""

    cache: Cache

    def submit(self, program: Program) -> None: ...

    def hurry(self, program: Program) -> None: ...

    def finished(self) -> list[tuple[Program, Analysis | str]]:
        """Since the last call, each with its analysis or why there is none."""

    def close(self) -> None: ...


class AnalysisThread:
    """``wake`` is called from that thread, after which ``finished`` has something to give."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._analyser = Analyser()
        self.cache = self._analyser.cache
        self._wake = wake
        self._waiting: deque[Program] = deque()
        self._done: deque[tuple[Program, Analysis | str]] = deque()
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, program: Program) -> None:
        with self._changed:
            self._waiting.append(program)
            self._changed.notify()

    def hurry(self, program: Program) -> None:
        with self._changed:
            if program in self._waiting:
                self._waiting.remove(program)
                self._waiting.appendleft(program)

    def finished(self) -> list[tuple[Program, Analysis | str]]:
        return [self._done.popleft() for _ in range(len(self._done))]

    def close(self) -> None:
        self._analyser.close()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, WORKER_IDLE_S)
                if not self._waiting:
                    self._analyser.close()
                    self._changed.wait_for(lambda: self._waiting)
                program = self._waiting.popleft()
            try:
                self._done.append((program, self._analyser.analyse(program.units)))
            except InputError as error:
                self._done.append((program, str(error)))
            except Exception as error:  # whatever went wrong, somebody may be waiting for this program
                log.exception("an analysis failed")
                self._done.append((program, repr(error)))
            self._wake()


class Programs:
    """``wake`` is called from another thread when ``collect`` may have modules to give."""

    def __init__(self, analyst: Analyst, wake: Callable[[], object] = lambda: None) -> None:
        self._analyst = analyst
        self.modules = Modules(analyst.cache, wake)
        self._of_modules: dict[Module, Program] = {}
        self._binaries = Binaries(analyst.cache)
        self._waiting_bytes = 0
        self.pending: set[Program] = set()
        # What no process and no report needs any more is let go.
        self._by_digest: WeakValueDictionary[str, Analysis] = WeakValueDictionary()
        self._by_binary: WeakValueDictionary[str, Program] = WeakValueDictionary()

    @property
    def cache_problem(self) -> str | None:
        return self._analyst.cache.problem

    def analyse(self, program: Program) -> None:
        if self._waiting_bytes + _size(program) > MAX_WAITING_BYTES:
            program.units, program.error = [], f"more than {MAX_WAITING_BYTES // MB} MB of source awaits analysis"
            return
        program.is_pending = True
        self.pending.add(program)
        self._waiting_bytes += _size(program)
        self._analyst.submit(program)

    def hurry(self, program: Program) -> None:
        if program.is_pending:
            self._analyst.hurry(program)

    def launched(self, program: Program, kernel_name: str) -> None:
        if program.module:
            self.modules.ask(program.module, kernel_name)
        self.hurry(program)

    def from_module(self, message: shim.Binary, packed: bytes) -> Program:
        """Its digest is the same with its PTX and without, and so are its profiles."""
        program = Program.unknown(message.id)
        program.module = self.modules.add(message, packed)
        return self._of_modules.setdefault(program.module, program) if program.module else program

    def from_binary(self, binary_hash: str, ptx: str) -> Program:
        if not (program := self._by_binary.get(binary_hash)):
            program = self._by_binary[binary_hash] = Program(binary_hash, analysis=self._binaries.load(binary_hash))
            if ptx and not program.analysis:
                program.units = [Unit(ptx, language="ptx")]
                self.analyse(program)
        return program

    def saved(self, program: Program, binary_hash: str) -> None:
        self._by_binary[binary_hash] = program
        program.saved_as.append(binary_hash)
        self.hurry(program)
        self._remember(program)

    def _remember(self, program: Program) -> None:
        while program.analysis and program.saved_as:
            self._binaries.save(program.saved_as.pop(), program.analysis)

    def collect(self) -> list[Program]:
        finished = self._analyst.finished()
        for program, result in finished:
            if isinstance(result, Analysis):
                program.analysis = self._by_digest.setdefault(result.digest, result)
            elif program.units[0].language != "ptx":  # such a binary is governed like any other
                program.error = result
            self._waiting_bytes -= _size(program)
            program.units, program.is_pending = [], False
            self.pending.remove(program)
            self._remember(program)
        return [program for program, _ in finished] + [self._of_modules[module] for module in self.modules.collect()]

    def close(self) -> None:
        self._analyst.close()
        self.modules.close()
