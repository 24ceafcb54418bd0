"""All that the governor knows of a job, and what it does at each message from a shim."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import count
from pathlib import Path

from clfreq.core import settings as variables
from clfreq.core.errors import ControlError, InputError
from clfreq.core.settings import Settings
from clfreq.governor import kernels
from clfreq.governor.control.lookahead import Lookahead
from clfreq.governor.governed_gpu import Context, GovernedGpu
from clfreq.governor.kernels import Slot
from clfreq.governor.machine import Machine
from clfreq.governor.measure import events
from clfreq.governor.notices import Notices
from clfreq.governor.process import Link, Process
from clfreq.governor.profiles import Stored
from clfreq.governor.programs import Program, Programs
from clfreq.governor.relay import Relay
from clfreq.governor.trace import Tracer
from clfreq.gpu import Device, match
from clfreq.system import ranks
from clfreq.wire import shim
from clfreq.wire.shim import Answer

log = logging.getLogger(__name__)

REJECTIONS_TOLD = 3
ATTENTIVE_S = 1.0  # after anything other than launches


@dataclass(frozen=True)
class Deferred:
    process: Process | None  # that waits for it
    is_ready: Callable[[], bool]
    act: Callable[[], object]


@lru_cache(maxsize=64)
def _parse(values: tuple[str, ...]) -> Settings:
    return variables.parse(*map(shim.text, values))


def _without_analysis(settings: Settings) -> str:
    """What becomes of a kernel that has none."""
    if settings.mode != "control":
        return "it is only measured"
    if settings.clocks:
        return "it runs at CLFREQ_CLOCKS all the same"
    return "it runs at stock clocks" if settings.switch == "launch" else "it is governed by measurement"


def _after_failure(gpu: GovernedGpu) -> str:
    return "running on at stock clocks" if gpu.is_restored else "running on"


class Job:
    def __init__(self, machine: Machine, programs: Programs, env: Mapping[str, str]) -> None:
        self.programs = programs
        self.processes: list[Process] = []
        self.gpus: dict[str, GovernedGpu] = {}  # by UUID
        self.settings = Settings()  # for the report's title
        self.first_pid = 0
        self.command: list[str] = []
        self.refusal: str | None = None  # why no process of the job may set clocks
        self.notices = Notices(self.processes)
        self.deferred: list[Deferred] = []
        self._machine, self._env = machine, env
        self._numbers = count()
        self._ended: list[Process] = []  # whose programs are still being analysed
        self._totals: kernels.Totals = {}  # of the other processes that have ended
        self._titled_by: int | None = None  # the process whose settings those are
        self._rejected: set[str] = set()  # the programs that the user has been told of
        self._shared_by: dict[GovernedGpu, str] = {}
        self._tracer = Tracer(None, self.notices.note)
        self._relay = Relay(machine.now_s, self._defer)
        self._saving = machine.errands()
        self._attentive_until_s = -math.inf

    # Time.

    @property
    def due_s(self) -> float:
        return min((gpu.loop.due_s for gpu in self.gpus.values()), default=math.inf)

    @property
    def nap_s(self) -> float:
        """For how long after a turn the messages may lie unread, unless the next turn is due sooner."""
        if self.deferred or self._machine.now_s() < self._attentive_until_s:
            return 0.0
        return min((gpu.loop.nap_s for gpu in self.gpus.values()), default=0.0)

    def rouse(self) -> None:
        self._attentive_until_s = self._machine.now_s() + ATTENTIVE_S

    def turn(self) -> None:
        """Call it at ``due_s``, and after anything has happened."""
        while True:
            for gpu in self.gpus.values():
                if (now_s := self._machine.now_s()) >= gpu.loop.due_s:
                    gpu.loop.turn(now_s)
            if not (ready := next((waiting for waiting in self.deferred if waiting.is_ready()), None)):
                return
            self.deferred.remove(ready)
            ready.act()

    def _flush(self) -> None:
        for gpu in self.gpus.values():
            gpu.loop.post(events.Flushed())
            gpu.loop.turn(self._machine.now_s())
        self._tracer.flush()

    # Processes.

    def join(self, pid: int, link: Link) -> Process:
        process = Process(next(self._numbers), pid, link)
        if not process.number:
            self.first_pid = pid
            if name := self._env.get("CLFREQ_TRACE", "").strip():
                self._tracer = Tracer(Path(ranks.expand(name, pid)), self.notices.note)
        log.info("process %d has joined", pid)
        self.processes.append(process)
        return process

    def stop_governing(self, process: Process) -> None:
        process.is_governed = False
        process.running.clear()
        for gpu in process.used_gpus:
            gpu.stop(process.number)

    def suspend(self, process: Process) -> None:
        """A stopped process cannot say that its launches have ended, so they no longer count."""
        log.info("process %d is stopped", process.pid)
        process.is_suspended = True
        for gpu in process.used_gpus:
            gpu.stop(process.number)

    def resume(self, process: Process) -> None:
        log.info("process %d goes on", process.pid)
        process.is_suspended, process.continued_s = False, self._machine.now_s()
        self._relay.resume(process)

    @staticmethod
    def _is_at_rest(process: Process) -> bool:
        return all(gpu.is_at_rest for gpu in process.used_gpus)

    def remove(self, process: Process) -> None:
        log.info("process %d has gone", process.pid)
        process.count_launches()
        self.processes.remove(process)
        self.deferred = [waiting for waiting in self.deferred if waiting.process is not process]
        self.stop_governing(process)
        self._ended.append(process)
        self._retire()

    def _retire(self) -> None:
        """Of a process that has ended, only each kernel's totals are kept."""
        for process in [one for one in self._ended if not any(slot.program.is_pending for slot in one.slots)]:
            self._ended.remove(process)
            kernels.declare_each_kernel(process.slots)
            for gpu in process.used_gpus:
                gpu.loop.turn(self._machine.now_s())
            kernels.add_up(self._totals, process.slots, kernels.MAX_KERNELS)
            for gpu in process.used_gpus:
                gpu.loop.post(events.Stopped(process.number, for_good=True))

    @property
    def slots(self) -> list[Slot]:
        return [slot for process in (*self._ended, *self.processes) for slot in process.slots]

    # Messages.

    def handle(self, process: Process, message: shim.Message, following: bytes = b"") -> None:
        if process.is_suspended:
            self.resume(process)
        if not isinstance(message, shim.End | shim.Start | shim.Slot):
            self.rouse()
        match message:
            case shim.End():
                self._relay.end(process, message)
            case shim.Start():
                self._relay.start(process, message)
            case shim.Slot():
                self._slot(process, message)
            case shim.Configure():
                self._configure(process, message)
            case shim.Device():
                process.extensions[message.id] = message.extensions
                process.gpus[message.id] = self._gpu(process, message) if process.settings.mode != "off" else None
            case shim.Build() | shim.Link() | shim.Binary():
                process.add_program(message, following, self.programs)
            case shim.Saved() if message.id in process.programs:
                self.programs.saved(process.programs[message.id], message.hash)
            case shim.Analysed():
                pending = [program for program in process.programs.values() if program.is_pending]
                self.answer(process, message.ticket, partial(self._is_prepared, process, pending))
            case shim.Sync():
                self.answer(process, message.ticket, partial(self._is_at_rest, process))
            case shim.Pause() | shim.Leave():
                self.stop_governing(process)
                self.answer(process, message.ticket, partial(self._is_at_rest, process))

    def answer(self, process: Process, ticket: int, is_ready: Callable[[], bool]) -> None:
        self._defer(process, is_ready, partial(process.link.send, Answer.GO, ticket))

    def _defer(self, process: Process, is_ready: Callable[[], bool], act: Callable[[], object]) -> None:
        self.deferred.append(Deferred(process, is_ready, act))

    @staticmethod
    def _is_prepared(process: Process, pending: list[Program]) -> bool:
        is_opening = process.settings.strict and any(gpu.is_opening for gpu in process.used_gpus)
        return not is_opening and not any(program.is_pending for program in pending)

    def _settings(self, process: Process, values: tuple[str, ...]) -> Settings:
        """Wrong ones end the governing of this process, and of no other."""
        try:
            return _parse(values)
        except InputError as error:
            is_strict = variables.is_strict(values[variables.VARIABLES.index("CLFREQ_STRICT")])
            process.settings = Settings(mode="off", strict=is_strict)
            self.notices.complain(str(error), [process])
            process.link.send(Answer.OFF)
            return process.settings

    def _configure(self, process: Process, message: shim.Configure) -> None:
        process.settings = self._settings(process, message.settings)
        self._take_title(process)
        if process.settings.mode != "control":
            self.stop_governing(process)
        process.is_governed = process.settings.mode != "off"
        if process.settings.strict and process.is_governed:
            try:
                self._machine.gpus()
            except ControlError as error:
                self.notices.complain(str(error), [process])

    def _take_title(self, process: Process) -> None:
        """The latest settings name the job, but one process that stands aside does not speak for another."""
        mode, before = (variables.MODES.index(one.mode) for one in (process.settings, self.settings))
        if process.settings.mode == "off" and self.gpus:
            return
        if mode <= before or self._titled_by in (None, process.number):
            self.settings, self._titled_by = process.settings, process.number

    def _gpu(self, process: Process, message: shim.Device) -> GovernedGpu | None:
        device = Device(shim.text(message.name), message.uuid, message.pci, message.index)
        try:
            gpu, matched_by = match(device, self._machine.gpus(), self._env.get("CLFREQ_GPU", "").strip())
            if gpu.uuid not in self.gpus:
                self.gpus[gpu.uuid] = GovernedGpu(gpu, matched_by, self._context())
                log.info("the device %s is %s, %s, by its %s", device.name, gpu.name, gpu.uuid, matched_by)
                for governed in self.gpus.values() if len(self.gpus) > 1 else ():
                    governed.couple()
        except (ControlError, InputError) as error:
            self.notices.complain(str(error), [process])
            return None
        if message.shared_by:
            self._shared_by[self.gpus[gpu.uuid]] = message.shared_by
        self._admit(process, self.gpus[gpu.uuid], process.settings)
        return self.gpus[gpu.uuid]

    def _context(self) -> Context:
        words = tuple(one.value for one in Lookahead)
        lookahead = Lookahead(variables.parse_word("CLFREQ_LOOKAHEAD", self._env.get("CLFREQ_LOOKAHEAD", ""), words))

        def complain(gpu: GovernedGpu, cause: str) -> None:
            users = [process for process in self.processes if gpu in process.used_gpus]
            concerned = [one for one in users if one.settings.mode == "control" or gpu.is_lost]
            self.notices.complain(cause, concerned, _after_failure(gpu))

        def pids() -> list[int]:
            return [process.pid for process in self.processes if process.pid]

        return Context(self._machine, lookahead, self._tracer, pids, self.notices.note, complain)

    def _refusal_of(self, gpu: GovernedGpu) -> str | None:
        if way := self._shared_by.get(gpu):
            return f"the {gpu.gpu.name} is shared through {way}, so its clocks are other jobs' too"
        return self.refusal

    def _admit(self, process: Process, gpu: GovernedGpu, settings: Settings) -> Settings:
        """The settings that the process gets on this GPU."""
        if fault := (settings.mode == "control" and self._refusal_of(gpu)) or gpu.fault_in(settings):
            self.notices.complain(fault, [process])
            gpu.refusal = fault
            return settings._replace(mode="observe", clocks=None)
        if gpu.failure and settings.mode == "control":
            self.notices.complain(gpu.failure, [process], _after_failure(gpu))
        gpu.open(settings)
        return settings

    def _slot(self, process: Process, message: shim.Slot) -> None:
        program = process.programs.get(message.program) or Program.unknown(message.program)
        gpu, settings = process.gpus.get(message.device), self._settings(process, message.settings)
        if message.api == "cuda" and settings.switch == "launch":
            settings, self.settings = settings._replace(switch="auto"), self.settings._replace(switch="auto")
            if settings.mode == "control":
                self.notices.note("CLFREQ_SWITCH=launch cannot hold CUDA's launches back; using auto", [process])
        slot = Slot(process.number, message, program, gpu, self._admit(process, gpu, settings) if gpu else settings)
        process.slots.append(slot)
        self.programs.launched(program, slot.name)
        self._tell_of_rejection(process, slot)

    def _tell_of_rejection(self, process: Process, slot: Slot) -> None:
        program = slot.program
        if not program.error:
            return
        if not process.settings.strict:
            if program.digest in self._rejected or len(self._rejected) >= REJECTIONS_TOLD:
                return
            self._rejected.add(program.digest)
        cause = f"cannot analyse the kernel {slot.name} ({program.error})"
        self.notices.complain(cause, [process], _without_analysis(slot.settings))

    def collect_analyses(self) -> None:
        if not (finished := set(self.programs.collect())):
            return
        for process in (*self._ended, *self.processes):
            for slot in process.slots:
                if slot.program in finished:
                    self._tell_of_rejection(process, slot)
                    if slot.is_declared:
                        slot.declare()
        if problem := self.programs.cache_problem:
            self.notices.complain(problem, self.processes, "running on")
        self._retire()

    # The end.

    def kernel_totals(self) -> kernels.Totals:
        """With all that has been heard so far in the meters."""
        for process in self.processes:
            process.count_launches()
        kernels.declare_each_kernel(slots := self.slots)
        self._flush()
        totals = dict(self._totals)
        kernels.add_up(totals, slots)
        return totals

    def save_profiles(self, wait: bool) -> None:
        def then(outcome: Exception | None) -> None:
            if isinstance(outcome, OSError) and not self.programs.cache_problem:
                self.notices.note(f"cannot keep what was learned: {outcome.strerror}")

        if wait:
            self._flush()
        for gpu in self.gpus.values():
            learned = [Stored(kind.key, kind.name, profile) for kind, profile in gpu.loop.meter.profiles()]
            self._saving.run(partial(gpu.profiles.save, learned), then)
        if wait:
            self._saving.finish()

    def close(self) -> None:
        for gpu in self.gpus.values():
            gpu.close()
        self._tracer.flush()
        self.programs.close()
