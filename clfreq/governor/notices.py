"""Telling the user: each line once for the whole job, and a failure only in the strict processes that it concerns."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from clfreq.core.errors import printable
from clfreq.governor.process import Process
from clfreq.wire.shim import Answer

log = logging.getLogger(__name__)

MAX_NOTES = 100


class Notices:
    def __init__(self, processes: Sequence[Process]) -> None:
        """``processes`` is the job's own list of those that are alive."""
        self.notes: list[str] = []
        self.only_for_the_report: list[str] = []  # what holds for every such job is not worth a line each time
        self.untold: list[str] = []  # those that no process was there to print
        self.has_failed = False  # a strict process has
        self._processes = processes

    @property
    def all(self) -> list[str]:
        return [*self.notes, *self.only_for_the_report]

    def note(self, message: str, to: Sequence[Process] = ()) -> None:
        message = printable(message)
        if message in self.notes or len(self.notes) >= MAX_NOTES:
            return
        log.warning("%s", message)
        self.notes.append(message)
        if listener := next((one for one in (*to, *self._processes) if one in self._processes), None):
            listener.link.send(Answer.SAY, message)
        else:
            self.untold.append(message)

    def complain(self, cause: str, concerned: Sequence[Process], outcome: str = "running on at stock clocks") -> None:
        strict = [process for process in concerned if process.settings.strict]
        others = [process for process in concerned if not process.settings.strict]
        if others or not strict:
            self.note(f"{cause}; {outcome}", others)
        if strict:
            self.has_failed = True
            self.note(f"{cause} (CLFREQ_STRICT=1)", strict)
        for process in strict:
            process.link.send(Answer.FAIL)
