"""When a process's collectives were on the GPU. Such a kernel mostly waits for other ranks, which is not work."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

from clfreq.governor.measure.events import Finished
from clfreq.governor.measure.launches import Launch

REMEMBERED = 64  # waits; the work that one held up is heard of right after it


class Collectives:
    def __init__(self) -> None:
        self.are_used = False
        self._waits: deque[tuple[int, float, float]] = deque(maxlen=REMEMBERED)  # process, from, until

    def note(self, event: Finished, launch: Launch, bag: Sequence[tuple[Launch, int]]) -> list[tuple[Launch, int]]:
        """Returns the rest of the bag. Those in it were not timed, so they count as they usually do."""
        if usual_s := sum(number * one.recent_s for one, number in bag if one.is_collective):
            self._waits.append((event.process, event.start_s - usual_s, event.start_s))
        if launch.is_collective:
            self._waits.append((event.process, event.start_s, event.end_s))
        return [(one, number) for one, number in bag if not one.is_collective]

    def waited_s(self, process: int, from_s: float, until_s: float) -> float:
        """For how much of this time at least one was waiting."""
        total_s, counted_s = 0.0, -math.inf
        for start_s, end_s in sorted(wait[1:] for wait in self._waits if wait[0] == process and wait[2] > from_s):
            total_s += max(min(end_s, until_s) - max(start_s, from_s, counted_s), 0)
            counted_s = max(counted_s, end_s)
        return total_s
