"""How much longer a rank's work may take before the job does: the part of its gaps that is spent waiting for others.

A meeting shows its gaps with all ranks at full speed. Some of those are communication and the host's work, which no
clock shortens. Only a gap that has been seen to shrink, while the rank tried running slower, is known to be slack.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from random import Random
from statistics import median

from clfreq.governor.measure.rounds import BARRIER, UNEVEN, Gaps, Round

MEETINGS_KEPT, CHANGED_DEVIATIONS = 6, 3.0
BLOCK_S = 0.25  # of work, at least, over which gaps are measured between meetings
NOTICEABLE = 0.01  # of the work's time: the least that is tried for, that counts as found, and that a rank still waits

# Tries.
TRY_BLOCKS = 4  # one goes on for so many since it last found more
HOPED_SHARE = 0.4  # of what may be slack, so that the rank with the most goes the furthest
HARMED_BLOCKS, HARM_S = 1.5, 0.03  # before one that slows the job has ended; and its cost, beyond what a meeting earns
QUIET_BLOCKS, SPARE_S = 10, 0.1  # between two; and what the job must have left of its limit since a vain one
MOST_VAIN_TRIES = 4  # after so many, a rank takes one chance in as many

# Watching the job.
JUDGED_BLOCKS = 5  # whose median shows its pace, since one may hold a checkpoint
LEAST_DOUBT = 0.003  # of its slowdown
GIVEN_UP = 2.0  # slack, times what it is over its limit
BLIND_BLOCKS = 2  # without waiting, after which a rank hurries for as many, to see whether the others wait for it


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
        self._limit, self._gaps = limit, Gaps.of(rounds)
        self._meetings: deque[list[Round]] = deque(maxlen=MEETINGS_KEPT)
        self._least_gaps = math.inf  # no more than this much is other than slack
        self._is_void = False  # until the next meeting
        self._block, self._recent = Block(), deque[Block](maxlen=JUDGED_BLOCKS)
        self._hope = self._step = 0.0  # for slack beyond the proven, while a try is under way; and the most of that
        self._blocks_to_try = self._quiet_blocks = self._vain_tries = 0
        self._blind_blocks = self._blocks_to_hurry = 0
        self._spare_s = 0.0  # of the job's limit, since the last try
        self._uncredited_s = 0.0  # that turned out to be slack only afterwards
        self._random = Random(self._gaps.share)  # so that ranks differ, and a trace can be run again

    @property
    def _possible(self) -> float:
        return 0.0 if self._is_void else self._gaps.share - self._gaps.error

    @property
    def proven(self) -> float:
        return max(self._possible - self._least_gaps, 0)

    @property
    def usable(self) -> float:
        """The slowdown at which the rank still waits a little. If it did not, it would not see the others speed up."""
        if self._blocks_to_hurry:
            return 0.0
        most = (1 + self._limit) * (1 + self.proven + self._hope)
        return (most if self._hope else min(most, self._pace - self._least_gaps - NOTICEABLE)) - 1

    @property
    def _pace(self) -> float:
        return median(block.pace for block in self._recent) if self._recent else 1 + self._gaps.share

    @property
    def _slowest_pace(self) -> float:
        return (1 + self._limit) * (1 + self._gaps.share)

    @property
    def _block_s(self) -> float:
        return max(BLOCK_S, UNEVEN * self._gaps.round_s)

    # What it is told.

    def met(self, rounds: list[Round], length_s: float) -> None:
        found = Gaps.of(rounds)
        if abs(found.share - self._gaps.share) > CHANGED_DEVIATIONS * math.hypot(found.error, self._gaps.error):
            self._meetings.clear()
            self._recent.clear()
        self._meetings.append(rounds)
        self._gaps = Gaps.of([one for some in self._meetings for one in some])
        self._block, self._is_void = Block(), False
        self._step = (self._limit * length_s + HARM_S) / (HARMED_BLOCKS * self._block_s)
        self._try()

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
        if self._blocks_to_hurry:
            self._hurried(block)
            return
        if self._may_hold_others_up(block):
            self._hope, self._blind_blocks, self._blocks_to_hurry = 0.0, 0, BLIND_BLOCKS
            return
        if self._hope:
            self._prove(block)
            return
        self._recent.append(block)
        self._judge()
        self._quiet_blocks += 1
        self._spare_s = max(self._spare_s + (self._slowest_pace - block.pace) * block.stock_s, 0)
        if self._quiet_blocks >= QUIET_BLOCKS and (not self._vain_tries or self._spare_s >= SPARE_S):
            self._try()

    # Tries.

    def _try(self) -> None:
        """One rank's vain try hides the others' slack, so after one it is left to chance who tries again."""
        self._quiet_blocks, self._spare_s = 0, 0.0
        if self._random.random() * min(self._vain_tries, MOST_VAIN_TRIES) < 1:
            self._vain_tries += 1
            self._hope_for_more()

    def _hope_for_more(self) -> None:
        doubtful = self._possible - self.proven
        more = min(self._step, doubtful, HOPED_SHARE * doubtful + NOTICEABLE)
        self._hope, self._blocks_to_try = (more, TRY_BLOCKS) if more >= NOTICEABLE else (0.0, 0)

    def _prove(self, block: Block) -> None:
        before, gaps, error = self.proven, block.gaps_s / block.stock_s, self._gaps.scatter / math.sqrt(block.stock_s)
        self._least_gaps = min(self._least_gaps, gaps + error)
        found = self.proven - before
        self._uncredited_s += max(min(block.busy_s - (1 + before) * block.stock_s, found * block.stock_s), 0)
        is_anothers_trial = gaps - error > self._gaps.share and self._blocks_to_try == TRY_BLOCKS
        slows_the_job = block.pace - error > self._slowest_pace + NOTICEABLE and not is_anothers_trial
        self._blocks_to_try -= 1
        if found >= NOTICEABLE:
            self._vain_tries = 0
            self._hope_for_more()
        if slows_the_job or not self._blocks_to_try:
            self._hope = 0.0

    # Watching the job.

    def _is_ahead_of_stock(self, block: Block) -> bool:
        """Then the others have less to do than they had."""
        error = math.hypot(self._gaps.scatter / math.sqrt(block.stock_s), self._gaps.error)
        return block.pace + error + NOTICEABLE < 1 + self._gaps.share

    def _may_hold_others_up(self, block: Block) -> bool:
        if block.busy_s <= (1 + self._limit) * block.stock_s or not self.proven:
            return False
        is_blind = not self._hope and block.gaps_s < self._least_gaps * block.stock_s
        self._blind_blocks = self._blind_blocks + 1 if is_blind else 0
        return self._blind_blocks >= BLIND_BLOCKS or self._is_ahead_of_stock(block)

    def _hurried(self, block: Block) -> None:
        self._blocks_to_hurry -= 1
        self._is_void |= not self._blocks_to_hurry and self._is_ahead_of_stock(block)

    def _judge(self) -> None:
        if len(self._recent) < JUDGED_BLOCKS or median(b.busy_s / b.stock_s for b in self._recent) <= 1 + self._limit:
            return
        slowdown, doubt = self._pace / (1 + self._gaps.share) - 1, LEAST_DOUBT + self._gaps.error
        if slowdown > self._limit + doubt:  # ranks that are the slowest in turn all see slack, and cannot all have it
            self._least_gaps += GIVEN_UP * (slowdown - self._limit)
            self._vain_tries += 1
            self._recent.clear()
        elif slowdown < -CHANGED_DEVIATIONS * doubt:  # the others have less to do than they had
            self._is_void = True
