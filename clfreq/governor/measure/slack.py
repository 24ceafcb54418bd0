"""How much longer a rank's work may take before the job does: the part of its gaps that is spent waiting for others.

A meeting shows its gaps with all ranks at stock. Some of those are communication and the host's work, which no clock
shortens. Only a gap that has been seen to shrink, while the rank ran slower, is known to be slack.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from statistics import median
from typing import NamedTuple

BARRIER = 0.5  # of the longest gap nearby; a shorter one does not end a round
UNEVEN = 1.25  # a round may be this many times the longest that was seen
MEETINGS_KEPT, CHANGED_DEVIATIONS = 6, 3.0
GUESSED_ROUNDS, GUESSED_SCATTER, GUESSED_GAP_SCATTER = 1, 0.005, 0.05  # of a round's work, and of its gaps
BLOCK_S = 0.25  # of work, at least, over which gaps are measured between meetings
HOPE_BLOCKS = 4  # a try goes on for so many after a meeting, or after one that has shown more slack
HOPED_SHARE = 0.4
HARMED_BLOCKS = 1.5  # before a try that slows the job has ended
HOPE_LOSS_S = 0.03  # that a hope may cost the job, beyond what the meeting has earned
JUDGED_BLOCKS = 5  # whose median shows the job's slowdown, since one may hold a checkpoint
LEAST_HOPE = STILL_WAITS = 0.01  # of the work's time
LEAST_DOUBT = 0.003  # of the job's slowdown
GIVEN_UP, FORGIVEN = 2.0, 0.02  # slack: times what the job is over its limit, and again at each meeting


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
    """The whole ones between these times. None if a round may be too long to fit, and only its parts are seen."""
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
        squares += GUESSED_ROUNDS * (mean_s * (GUESSED_SCATTER + GUESSED_GAP_SCATTER * share)) ** 2
        variance = squares / (len(rounds) - 1 + GUESSED_ROUNDS)
        return cls(share, math.sqrt(variance / mean_s), work_s, max(one.work_s for one in rounds))

    @property
    def error(self) -> float:
        return self.scatter / math.sqrt(self.work_s)


@dataclass
class Block:
    """Whole rounds, at any clocks."""

    stock_s: float = 0.0
    busy_s: float = 0.0
    gaps_s: float = 0.0
    longest_gap_s: float = 0.0

    @property
    def pace(self) -> float:
        """The job's time for each second of this rank's work at stock."""
        return (self.busy_s + self.gaps_s) / self.stock_s


class Slack:
    """Of the work that one run of meetings has seen. Figures are shares of that work's time at stock."""

    def __init__(self, limit: float, rounds: list[Round]) -> None:
        self.hope = 0.0  # beyond what is proven, while a try is under way
        self._limit, self._gaps = limit, Gaps.of(rounds)
        self._meetings: deque[list[Round]] = deque(maxlen=MEETINGS_KEPT)
        self._least_gaps = self._ceiling = math.inf
        self._block, self._paces = Block(), deque[float](maxlen=JUDGED_BLOCKS)
        self._hopeful_blocks, self._step, self._was_in_vain = 0, 0.0, False
        self._uncredited_s = 0.0  # that turned out to be slack only afterwards
        self._is_void = False  # until the next meeting

    @property
    def _possible(self) -> float:
        return 0.0 if self._is_void else min(self._gaps.share - self._gaps.error, self._ceiling)

    @property
    def proven(self) -> float:
        return max(min(self._gaps.share - self._gaps.error - self._least_gaps, self._possible), 0)

    @property
    def usable(self) -> float:
        """The slowdown at which the rank still waits a little. If it did not, it would not see the others speed up."""
        if self.hope:
            return (1 + self._limit) * (1 + self.proven + self.hope) - 1
        pace = median(self._paces) if self._paces else 1 + self._gaps.share
        return min((1 + self._limit) * (1 + self.proven), pace - self._least_gaps - STILL_WAITS) - 1

    @property
    def _block_s(self) -> float:
        return max(BLOCK_S, UNEVEN * self._gaps.round_s)

    def met(self, rounds: list[Round], length_s: float) -> None:
        found = Gaps.of(rounds)
        if abs(found.share - self._gaps.share) > CHANGED_DEVIATIONS * math.hypot(found.error, self._gaps.error):
            self._meetings.clear()
            self._paces.clear()
        self._meetings.append(rounds)
        self._gaps = Gaps.of([one for some in self._meetings for one in some])
        self._ceiling += FORGIVEN
        self._block, self._is_void = Block(), False
        self._step = (self._limit * length_s + HOPE_LOSS_S) / (HARMED_BLOCKS * self._block_s)
        # One rank's vain try hides the others' slack, so after one it is left to chance who tries again.
        if not self._was_in_vain or Random(found.share).random() < 1 / 2:
            self._hope_for_more()

    def _hope_for_more(self) -> None:
        """For a part of what may be slack, so that the rank with the most goes the furthest."""
        doubtful = self._possible - self.proven
        more = min(self._step, doubtful, HOPED_SHARE * doubtful + LEAST_HOPE)
        self.hope, self._hopeful_blocks = (more, HOPE_BLOCKS) if more >= LEAST_HOPE else (0.0, 0)

    def worked(self, busy_s: float, stock_s: float) -> float:
        """Returns the seconds that the work has lost and the job has not."""
        absorbed_s = max(min(busy_s - stock_s, self.proven * stock_s), 0) + self._uncredited_s
        self._uncredited_s = 0.0
        self._block.busy_s += busy_s
        self._block.stock_s += stock_s
        if self._block.stock_s > 2 * self._block_s + self._gaps.round_s:  # it no longer waits
            self._close_block()
        return absorbed_s

    def waited(self, gap_s: float) -> None:
        block = self._block
        block.gaps_s += gap_s
        block.longest_gap_s = max(block.longest_gap_s, gap_s)
        if block.stock_s >= self._block_s and gap_s >= BARRIER * block.longest_gap_s:
            self._close_block()

    def interrupted(self) -> None:
        self._block = Block()

    def _close_block(self) -> None:
        block, self._block = self._block, Block()
        if self.hope:
            self._prove(block)
        else:
            self._paces.append(block.pace)
            self._judge()

    def _prove(self, block: Block) -> None:
        before, error = self.proven, self._gaps.scatter / math.sqrt(block.stock_s)
        gaps = block.gaps_s / block.stock_s
        self._least_gaps = min(self._least_gaps, gaps + error)
        gained = self.proven - before
        self._uncredited_s += max(min(block.busy_s - (1 + before) * block.stock_s, gained * block.stock_s), 0)
        is_too_slow = block.pace - error > (1 + self._limit) * (1 + self._gaps.share) + LEAST_HOPE
        if is_too_slow and gaps - error > self._gaps.share and self._hopeful_blocks == HOPE_BLOCKS:
            is_too_slow = False  # another rank was slower still, as in a trial
        self._was_in_vain = is_too_slow and not gained
        self._hopeful_blocks -= 1
        if gained >= LEAST_HOPE and not is_too_slow:
            self._hope_for_more()
        elif is_too_slow or not self._hopeful_blocks:
            self.hope = 0.0

    def _judge(self) -> None:
        if len(self._paces) < JUDGED_BLOCKS or not self.proven:
            return
        slowdown, doubt = median(self._paces) / (1 + self._gaps.share) - 1, LEAST_DOUBT + self._gaps.error
        if slowdown > self._limit + doubt:  # ranks that are the slowest in turn all see slack, and cannot all have it
            self._ceiling = max(self.proven - GIVEN_UP * (slowdown - self._limit), 0)
            self._paces.clear()
        elif slowdown < -CHANGED_DEVIATIONS * doubt:  # the others have less to do than they had
            self._is_void = True
