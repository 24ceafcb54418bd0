"""The order in which workloads take turns, how long each turn lasts, and who has had the GPU of late."""

from __future__ import annotations

import math
from dataclasses import dataclass

from clfreq.governor.measure.workload import Workload

MEMORY_S = 12.0  # over which ``recent`` fades
FADE_EVERY_S = 0.6
NEWCOMER = 0.25  # of the turn before it, for which a workload that was never seen is expected to stay
ERROR_KEPT = 0.6  # from one turn to the next
LEADING = 0.3  # of the largest share in a crowd
MAX_HABITS, MAX_RECENT = 1024, 16


@dataclass
class Habit:
    """Times are seconds at stock."""

    successor: Workload
    length_s: float
    # The most by which the end of its turn was mistaken of late. A wrong successor counts as the whole length.
    error_s: float = math.inf


class TurnHistory:
    def __init__(self) -> None:
        self.habits: dict[Workload, Habit] = {}
        self.recent: dict[Workload, float] = {}  # fading seconds of work at stock, the latest workload last
        self.recent_gaps_s = 0.0
        self.present: Workload | None = None
        self.age_s = 0.0  # of the present turn
        self._turns: list[float] = [0.0]  # the lengths of the latest, the last one last
        self._unfaded_s = 0.0

    def ran(self, workload: Workload, stock_s: float) -> None:
        if workload is not self.present:
            if self.present:
                self._close(self.present, workload)
            self.present, self.age_s = workload, 0.0
        self.recent[workload] = self.recent.pop(workload, 0) + stock_s
        if len(self.recent) > MAX_RECENT:
            del self.recent[min(list(self.recent)[:-1], key=self.recent.__getitem__)]
        self._passed(stock_s)

    def waited(self, gap_s: float) -> None:
        self.recent_gaps_s += gap_s
        self._passed(gap_s)

    def _passed(self, seconds: float) -> None:
        self.age_s += seconds
        self._unfaded_s += seconds
        if self._unfaded_s > FADE_EVERY_S:
            keep = math.exp(-min(self._unfaded_s / MEMORY_S, 1))
            self.recent = {one: keep * s for one, s in self.recent.items() if s > 1e-4 or one is self.present}
            self.recent_gaps_s *= keep
            self._unfaded_s = 0.0

    def _close(self, workload: Workload, successor: Workload) -> None:
        self._turns = [*self._turns[-MAX_RECENT:], self.age_s]
        if habit := self.habits.pop(workload, None):
            error_s = abs(self.age_s - habit.length_s) if successor is habit.successor else self.age_s
            habit.error_s = error_s if math.isinf(habit.error_s) else max(ERROR_KEPT * habit.error_s, error_s)
            habit.successor, habit.length_s = successor, (habit.length_s + self.age_s) / 2
        self.habits[workload] = habit or Habit(successor, self.age_s)
        if len(self.habits) > MAX_HABITS:
            del self.habits[next(iter(self.habits))]

    def lasted_s(self, workload: Workload) -> float:
        return self.age_s if workload is self.present else 0.0

    def usual_s(self, workload: Workload) -> float:
        if habit := self.habits.get(workload):
            return habit.length_s
        return NEWCOMER * (self._turns[-1] if workload is self.present else self.age_s)

    def brief_turns_s(self, brief_s: float) -> float:
        """The time since the last turn that was not shorter than this."""
        total_s = 0.0
        for length_s in reversed(self._turns):
            if length_s >= brief_s:
                return total_s
            total_s += length_s
        return math.inf if len(self._turns) > MAX_RECENT else total_s

    def crowd(self, brief_s: float) -> dict[Workload, float]:
        """The shares of the workloads whose turns are shorter than this, and who are still taking them.

        The first is the oldest of the large ones, so that it stays the same from turn to turn.
        """
        crowd: dict[Workload, float] = {}
        workload = self.present
        while workload in self.recent and workload not in crowd and self.usual_s(workload) < brief_s:
            crowd[workload] = self.recent[workload] + 1e-9
            workload = habit.successor if (habit := self.habits.get(workload)) else None
        most_s, total_s = max(crowd.values(), default=0), sum(crowd.values())
        order = sorted(crowd, key=lambda one: (crowd[one] < LEADING * most_s, one.number))
        return {one: crowd[one] / total_s for one in order}
