"""One process of the application, as its shim has described it."""

from __future__ import annotations

import math
import os
from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from clfreq.analysis import Unit
from clfreq.analysis.types import MAX_SOURCE_BYTES
from clfreq.core.settings import Settings
from clfreq.governor.governed_gpu import GovernedGpu
from clfreq.governor.kernels import Slot
from clfreq.governor.programs import Program, Programs
from clfreq.system.files import MB
from clfreq.wire import shim

MAX_UNUSED_PROGRAMS = 4096
_PYOPENCL_SUFFIX = "\n\n__constant int pyopencl_defeat_cache_"  # random, so it would defeat the analysis cache too


class Link(Protocol):
    """The way back to a process's shim."""

    @property
    def counts(self) -> Sequence[int]: ...

    def send(self, answer: shim.Answer, rest: object = "") -> None: ...


class Process:
    def __init__(self, number: int, pid: int, link: Link) -> None:
        self.number, self.pid, self.link = number, pid, link
        self.settings = Settings()  # the latest
        self.is_governed = True
        self.has_reported = False
        self.extensions: dict[int, str] = {}  # by device
        self.gpus: dict[int, GovernedGpu | None] = {}  # by device; None for one that matches no GPU
        # Each is kept while it is among the latest, has a slot, or awaits analysis.
        self.programs: WeakValueDictionary[int, Program] = WeakValueDictionary()
        self._latest_programs: OrderedDict[int, Program] = OrderedDict()
        self.slots: list[Slot] = []
        self.running: dict[tuple[int, int], shim.Start] = {}  # by queue and ticket
        self.is_suspended = False  # as by Ctrl-Z
        self.continued_s = -math.inf

    @property
    def used_gpus(self) -> list[GovernedGpu]:
        return list(dict.fromkeys(gpu for gpu in self.gpus.values() if gpu))

    def count_launches(self) -> None:
        for slot, count in zip(self.slots, self.link.counts, strict=False):
            slot.launches = count

    def add_program(self, message: shim.Source, following: bytes, programs: Programs) -> None:
        program = self.programs.get(message.id) or self._new_program(message, following, programs)
        self.programs[message.id] = program
        self._latest_programs[message.id] = program
        self._latest_programs.move_to_end(message.id)
        if len(self._latest_programs) > MAX_UNUSED_PROGRAMS:
            self._latest_programs.popitem(last=False)

    def _new_program(self, message: shim.Source, following: bytes, programs: Programs) -> Program:
        if isinstance(message, shim.Binary) and message.is_module:
            return programs.from_module(message, following)
        source = following.decode("latin-1")
        if isinstance(message, shim.Binary):
            return programs.from_binary(message.hash, source)
        program = Program.unknown(message.id)
        if isinstance(message, shim.Link):
            self._link(program, message)
            is_executable = not message.library
        else:
            self._compile(program, message, source)
            is_executable = not isinstance(message, shim.Compile)
        if program.units and is_executable:
            programs.analyse(program)
        return program

    def _link(self, program: Program, message: shim.Link) -> None:
        parts = [self.programs.get(unit) for unit in message.units]
        program.error = next((part.error for part in parts if part and part.error), None)
        if all(part and part.units for part in parts):
            program.units = [unit for part in parts if part for unit in part.units]

    def _compile(self, program: Program, message: shim.Build, source: str) -> None:
        if message.too_large:
            program.error = f"the source is larger than the limit of {MAX_SOURCE_BYTES // MB} MB"
        elif source:
            folder, extensions = os.fsdecode(message.folder.encode("latin-1")), self.extensions[message.device]
            source = source.partition(_PYOPENCL_SUFFIX)[0]
            program.units = [Unit(source, message.options, folder, message.headers, extensions)]
