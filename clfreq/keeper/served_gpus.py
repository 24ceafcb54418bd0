"""The keeper's GPUs, each with its thread.

An open driver keeps a laptop's GPU awake and cannot be reloaded, so they can be closed, and open again when needed.
"""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from clfreq.core.errors import ControlError
from clfreq.gpu import Gpu, close_gpus, open_gpus
from clfreq.keeper.gpu_thread import GpuThread
from clfreq.keeper.journal import Journal
from clfreq.keeper.leases import Leases
from clfreq.keeper.sensor import Sensor
from clfreq.keeper.site import SiteRules
from clfreq.keeper.tally import Tally
from clfreq.wire import keeper as wire

logger = logging.getLogger("clfreq")


class ServedGpus:
    """For the server's thread, but for the two attributes. Iterating gives the UUIDs of those that were last opened."""

    def __init__(self, journal: Journal, rules: SiteRules, on_crash: Callable[[Exception], None]) -> None:
        self.tallies: Sequence[Tally] = ()  # of every GPU that was ever opened; replaced whole
        self.has_changed = threading.Event()  # set by each of them
        self._journal, self._rules, self._on_crash = journal, rules, on_crash
        self._threads: dict[str, GpuThread] = {}  # by UUID
        self._sensors: list[Sensor] = []
        self._uuids: list[str] = []
        self._why_unusable: dict[str, str] = {}  # by UUID

    def __iter__(self) -> Iterator[str]:
        return iter(self._uuids)

    def __len__(self) -> int:
        return len(self._uuids)

    @property
    def are_open(self) -> bool:
        return bool(self._threads)

    @property
    def are_at_rest(self) -> bool:
        """Whether none has a lease or anything to undo, or is being read."""
        needs_checks = any(thread.leases.needs_checks for thread in self._threads.values())
        return not needs_checks and not any(sensor.is_following for sensor in self._sensors)

    def opened(self) -> list[Gpu]:
        """For their identities alone, since each belongs to its thread."""
        return [thread.leases.gpu for thread in self._threads.values()]

    def status(self) -> dict[str, wire.GpuStatus]:
        known = {uuid: thread.leases.status for uuid, thread in self._threads.items()}
        return dict.fromkeys(self._uuids, wire.GpuStatus()) | known

    def thread_of(self, uuid: str) -> GpuThread:
        """Opens the GPUs if they are closed. Raises ControlError."""
        if not self.are_open:
            self.open()
        if uuid not in self._threads:
            raise ControlError(self._why_unusable.get(uuid, f"the keeper does not see the GPU {uuid[:64]}"))
        return self._threads[uuid]

    def tally_of(self, uuid: str) -> Tally | None:
        return next((tally for tally in self.tallies if tally.uuid == uuid), None)

    def open(self) -> None:
        """Each thread begins by undoing what the journal holds. Raises ControlError."""
        # The threads inherit this, so no signal interrupts a setter.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._start_threads()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if not self.are_open:
                close_gpus()

    def _start_threads(self) -> None:
        self._why_unusable = {}
        for gpu in open_gpus(self._journal.read):
            if not (tally := self.tally_of(gpu.uuid)):
                self.tallies = [*self.tallies, tally := Tally(gpu, self.has_changed)]
            try:
                self._threads[gpu.uuid] = GpuThread(Leases(gpu, self._journal, self._rules, tally), self._on_crash)
            except ControlError as error:
                self._why_unusable[gpu.uuid] = str(error)
                logger.error("%s: %s", gpu.uuid, error)
            else:
                self._sensors += [Sensor(gpu, tally)] if self._rules.metrics else []
        self._uuids = list(self._threads)

    def await_recovery(self, for_s: float) -> None:
        deadline_s = time.monotonic() + for_s
        for thread in self._threads.values():
            thread.has_recovered.wait(max(0, deadline_s - time.monotonic()))

    def close(self) -> None:
        """Ends every lease, on all GPUs at once, and returns when they are restored."""
        threads, self._threads = self._threads.values(), {}
        sensors, self._sensors = self._sensors, []
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.join()
        have_stopped = [sensor.stop() for sensor in sensors]
        if threads and all(have_stopped):
            close_gpus()
