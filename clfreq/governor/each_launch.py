"""``CLFREQ_SWITCH=launch``: the predicted clocks while a kernel runs, and none when it has finished."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from clfreq.core.clocks import Clocks
from clfreq.core.settings import Settings
from clfreq.governor.card import STOCK, Card
from clfreq.governor.kinds import Kind
from clfreq.governor.subject import Subject

BUSY_AFTER_S = 0.02  # by then a GPU has left its idle clock


@dataclass(frozen=True)
class Running:
    subject: Subject
    wish: Clocks
    start_s: float


class EachLaunch:
    def __init__(self, card: Card, resting_mhz: int | None) -> None:
        """``resting_mhz`` is a clock that the GPU showed before any kernel, and may or may not boost from."""
        self.card = card
        self.kernels: dict[Kind, Subject] = {}
        self.running: dict[Hashable, Running] = {}
        self._resting_mhz = resting_mhz
        self._chosen: dict[Subject, object] = {}

    def choose(self, kind: Kind, settings: Settings) -> Subject:
        subject = self.kernels.get(kind) or self.kernels.setdefault(kind, Subject(self.card, {kind: 1.0}, False))
        state = (settings, self.card.stock, self.card.stock_is_known, self.card.allowed.tobytes())
        if self._chosen.get(subject) != state:
            self._chosen[subject] = state
            subject.target, subject.reason = subject.best(settings), "CLFREQ_CLOCKS" if settings.clocks else "predicted"
            unsure = self._resting_mhz and not self.card.stock_is_known and not settings.clocks
            if not kind.evidence.shares and not settings.clocks:
                subject.target, subject.reason = STOCK, "not analysed"
            elif unsure and subject.target.core_mhz >= (self._resting_mhz or 0):  # the lock might raise the clock
                subject.target, subject.reason = STOCK, "finding the stock clock"
        return subject

    def started(self, key: Hashable, kind: Kind, settings: Settings, now_s: float) -> None:
        subject = self.choose(kind, settings)
        self.running[key] = Running(subject, subject.target, now_s)

    def ended(self, key: Hashable, took_s: float, in_force: Clocks) -> None:
        if running := self.running.pop(key, None):
            running.subject.spent[in_force] = running.subject.spent.get(in_force, 0) + took_s

    def sampled(self, now_s: float, reached: Clocks | None, in_force: Clocks) -> None:
        for running in self.running.values():
            is_busy = reached and now_s - running.start_s > BUSY_AFTER_S
            if reached and is_busy and (in_force != STOCK or self.card.is_busy_reading(reached.core_mhz)):
                running.subject.reached(in_force, *reached)

    @property
    def wish(self) -> Clocks | None:
        """Kernels that run side by side get the fastest of their clocks."""
        wishes = [running.wish for running in self.running.values()]
        if not wishes or STOCK in wishes:
            return STOCK if wishes else None
        return self.card.table.nearest(*map(max, zip(*wishes, strict=True)))
