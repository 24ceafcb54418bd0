"""The one door of a controller, and the words for its reasons."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from clfreq.core.clocks import Clocks
from clfreq.governor.measure.events import Event
from clfreq.governor.measure.ledger import Booking
from clfreq.governor.measure.workload import Workload
from clfreq.reports import words


class NoLease(Enum):
    """The wish of a job that has no say in the clocks. A wish for ``STOCK`` keeps other jobs from lowering them."""

    NO_LEASE = "no lease"


NO_LEASE = NoLease.NO_LEASE
Wish = Clocks | NoLease


class Reason(Enum):
    # On the way to a choice.
    IDLE = "idle"
    STARTING = "starting"
    MEASURING = "measuring"
    CHECKING = "checking"
    TRYING = "trying"
    MEETING = "meeting"
    # For a choice.
    LEAST_COST = "least cost"
    LIMITED = "limited"
    NO_GAIN = "no gain"
    AS_FAST = "as fast"
    PREDICTED = "predicted"
    FIXED = "fixed"
    NOT_ANALYSED = "not analysed"
    FINDING_STOCK = "finding stock"
    # For a choice that is not in force.
    OBSERVING = "observing"
    NOT_CONTROLLED = "not controlled"
    STILL_LEARNING = "still learning"
    TOO_BRIEF = "too brief"

    @property
    def is_passing(self) -> bool:
        return self in (Reason.IDLE, Reason.STARTING, Reason.MEASURING, Reason.CHECKING, Reason.TRYING, Reason.MEETING)

    def words(self, policy: str) -> str:
        """As reports and ``clfreq explain`` show it."""
        return _WORDS[self].format(policy=policy)


_WORDS = {
    Reason.IDLE: "nothing is running",
    Reason.STARTING: "work has begun",
    Reason.MEASURING: "measuring at stock",
    Reason.CHECKING: "measuring stock again",
    Reason.TRYING: "trying these clocks",
    Reason.MEETING: "at full speed with all other ranks",
    Reason.LEAST_COST: "least cost under {policy}",
    Reason.LIMITED: "held by the slowdown limit",
    Reason.NO_GAIN: "nothing to gain",
    Reason.AS_FAST: "as fast as any",
    Reason.PREDICTED: "predicted",
    Reason.FIXED: "CLFREQ_CLOCKS",
    Reason.NOT_ANALYSED: "not analysed",
    Reason.FINDING_STOCK: "finding the stock clock",
    Reason.OBSERVING: "observing only",
    Reason.NOT_CONTROLLED: "not controlled",
    Reason.STILL_LEARNING: "still learning",
    Reason.TOO_BRIEF: words.TOO_BRIEF,
}


@dataclass(frozen=True, slots=True)
class Decision:
    wish: Wish
    reason: Reason
    wake_s: float = math.inf  # when to call again, even with no news
    serves: tuple[Workload, ...] = ()  # whom the clocks are for, the main one first
    advice: Clocks | None = None  # what would be wished for, by a controller that may not
    in_hand_s: float | None = None  # of the slowdown that the limit allows
    nap_s: float = 0.0  # for which even news of other work may go unheard


class Controller(Protocol):
    def step(self, now_s: float, news: Sequence[Event | Booking]) -> Decision:
        """``news`` is the events since the last call, which the meter has taken, and then the time that it booked."""
