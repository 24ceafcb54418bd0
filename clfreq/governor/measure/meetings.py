"""When all the ranks of a job run at full speed. They send no message: each reads the moments off the wall clock.

Every release must keep these moments and lengths, or ranks of different releases would miss each other.
"""

from __future__ import annotations

import math
from typing import NamedTuple

LENGTHS_S = {32: 2.0, 8: 0.8, 4: 0.4}  # by the greatest of these that divides the second at which it begins
SHORTEST_PERIOD_S, LONGEST_PERIOD_S = 4, 128
PERIOD_IN_AGES = 1.5  # a job meets ever less often: the period is the longest power of two within this


class Meeting(NamedTuple):
    """Clocks that cost no time are asked for between these times."""

    start_s: float
    end_s: float


def _period_s(age_s: float) -> int:
    fitting_s = 1 << int(math.log2(max(age_s * PERIOD_IN_AGES, SHORTEST_PERIOD_S)))
    return min(fitting_s, LONGEST_PERIOD_S)


class Calendar(NamedTuple):
    began_s: float
    to_wall_s: float  # added to a time, it gives the wall clock's

    def meeting(self, now_s: float) -> Meeting:
        """The one that is going on, or else the next."""
        second = int(now_s + self.to_wall_s) // SHORTEST_PERIOD_S * SHORTEST_PERIOD_S
        while True:
            start_s = second - self.to_wall_s
            end_s = start_s + next(length_s for divisor, length_s in LENGTHS_S.items() if second % divisor == 0)
            age_s = start_s - self.began_s
            if now_s < end_s and age_s > 0 and second % _period_s(age_s) == 0:
                return Meeting(start_s, end_s)
            second += SHORTEST_PERIOD_S
