"""The rounds of a rank's work between barriers, and the share of gaps in them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

BARRIER = 0.5  # of the longest gap nearby; a shorter one does not end a round
UNEVEN = 1.25  # a round may be this many times the longest that was seen
GUESSED_SCATTER, GUESSED_GAP_SCATTER = 0.005, 0.05  # of a round's work, and of its gaps; it counts as one round


class Round(NamedTuple):
    """Work, and the gaps up to a barrier."""

    work_s: float
    gaps_s: float


class Beat(NamedTuple):
    """The same up to any gap."""

    work_s: float
    gap_s: float
    end_s: float


def rounds_in(beats: Sequence[Beat], start_s: float, end_s: float) -> list[Round]:
    """The whole ones between these times. There are none if a round may be longer, and only its parts are seen."""
    longest_s = max((beat.gap_s for beat in beats[1:]), default=0)
    cuts = [i + 1 for i, beat in enumerate(beats) if beat.gap_s >= BARRIER * longest_s]
    parts = [beats[first:last] for first, last in pairwise(cuts)]
    rounds = [Round(sum(one.work_s for one in part), sum(one.gap_s for one in part)) for part in parts]
    if not rounds:
        return []
    left_over_s = max(beats[cuts[0] - 1].end_s - start_s, end_s - beats[cuts[-1] - 1].end_s)
    return rounds if left_over_s <= UNEVEN * max(map(sum, rounds)) else []


class Gaps(NamedTuple):
    """For each second of work at stock."""

    share: float
    scatter: float  # of that share over one second of work
    work_s: float
    round_s: float  # the longest

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> Gaps:
        work_s = sum(one.work_s for one in rounds)
        share, mean_s = sum(one.gaps_s for one in rounds) / work_s, work_s / len(rounds)
        squares = sum((one.gaps_s - share * one.work_s) ** 2 for one in rounds)
        squares += (mean_s * (GUESSED_SCATTER + GUESSED_GAP_SCATTER * share)) ** 2
        variance = squares / len(rounds)
        return cls(share, math.sqrt(variance / mean_s), work_s, max(one.work_s for one in rounds))

    @property
    def error(self) -> float:
        return self.scatter / math.sqrt(self.work_s)
