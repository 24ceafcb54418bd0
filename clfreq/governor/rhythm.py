"""The order in which subjects take turns, how long each turn lasts, and who has had the GPU of late."""

from __future__ import annotations

import math
from dataclasses import dataclass

from clfreq.governor.subject import Subject

MEMORY_S = 12.0
NEWCOMER = 0.25
MAX_HABITS, MAX_RECENT = 1024, 16


@dataclass
class Habit:
    """Times are seconds at stock."""

    successor: Subject
    length_s: float
    error_s: float = (
        math.inf
    )  # the most by which its end was mistaken of late; a wrong successor counts as the whole length


class Rhythm:
    def __init__(self) -> None:
        self.habits: dict[Subject, Habit] = {}
        self.recent: dict[Subject, float] = {}  # fading seconds, the latest subject last
        self.idle_s = 0.0  # fades likewise
        self.age_s = 0.0  # of the present turn
        self.brief_s = 0.0  # since the last turn that was long enough for clocks of its own
        self.own_s = 0.0
        self._present: Subject | None = None
        self._unfaded_s = self._last_s = 0.0

    def ran(self, subject: Subject, stock_s: float) -> None:
        if subject is not self._present:
            if self._present:
                self._close(self._present, subject)
            self._present, self.age_s = subject, 0
        self.age_s += stock_s
        self.recent[subject] = self.recent.pop(subject, 0) + stock_s
        if len(self.recent) > MAX_RECENT:
            del self.recent[min(list(self.recent)[:-1], key=self.recent.__getitem__)]
        self._fade(stock_s)

    def idled(self, seconds: float) -> None:
        self.idle_s += min(seconds, MEMORY_S)
        self._fade(min(seconds, MEMORY_S))

    def _fade(self, seconds: float) -> None:
        self._unfaded_s += seconds
        if self._unfaded_s > MEMORY_S / 20:
            keep, self._unfaded_s = math.exp(-min(self._unfaded_s / MEMORY_S, 1)), 0
            self.recent = {subject: keep * s for subject, s in self.recent.items() if s > 1e-4}
            self.idle_s *= keep

    def _close(self, subject: Subject, successor: Subject) -> None:
        self._last_s = self.age_s
        self.brief_s = self.brief_s + self.age_s if self.age_s < self.own_s else 0
        if habit := self.habits.pop(subject, None):
            error_s = abs(self.age_s - habit.length_s) if successor is habit.successor else self.age_s
            habit.error_s = error_s if math.isinf(habit.error_s) else max(0.6 * habit.error_s, error_s)
            habit.successor, habit.length_s = successor, (habit.length_s + self.age_s) / 2
        self.habits[subject] = habit or Habit(successor, self.age_s)
        if len(self.habits) > MAX_HABITS:
            del self.habits[next(iter(self.habits))]

    def lasted_s(self, subject: Subject) -> float:
        return self.age_s if subject is self._present else 0

    def usual_s(self, subject: Subject) -> float:
        """A newcomer is expected to stay for a fair part of the turn before it."""
        if habit := self.habits.get(subject):
            return habit.length_s
        return NEWCOMER * (self._last_s if subject is self._present else self.age_s)

    def crowd(self) -> dict[Subject, float]:
        """The shares of the subjects whose turns are brief, and who are still taking them."""
        crowd: dict[Subject, float] = {}
        subject = self._present
        while subject in self.recent and subject not in crowd and self.usual_s(subject) < self.own_s:
            crowd[subject] = self.recent[subject]
            subject = habit.successor if (habit := self.habits.get(subject)) else None
        return {subject: seconds / sum(crowd.values()) for subject, seconds in crowd.items()}
