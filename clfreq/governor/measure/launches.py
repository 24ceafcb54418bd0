"""A slot's launches, the kind that they are of, and how long one takes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from clfreq.core.clocks import ClockTable
from clfreq.governor.measure.profile import Profile
from clfreq.model import roofline
from clfreq.model.evidence import Evidence
from clfreq.wire import shim

POLL_S = shim.POLL_NS / 1e9
POLLING_ERROR_S = POLL_S / math.sqrt(6)  # of a duration between two stamps
LEAST_S = 5e-6  # that any launch is taken to last
TIMEABLE_S = 1e-4  # a shorter launch is lost in its own overhead, and in the polling
TIMEABLE_SHARE = 0.7  # so is one that takes less of the time between looks, which a busy host draws out
LONG_S = 0.05  # the energy counter can tell a launch of this length from its neighbours
LONG_FROM, SHORT_FROM = 3.0, 0.5  # times LONG_S; in between a launch stays what it was, whatever the clocks do to it
RECENT_WATCHES = 64
OVERLOOKED_BAGS = 40  # in which a launch may go unwatched, for each watch that it has had of late, up to three
JUMP, JUMP_S = 3.0, 0.005  # a duration that differs from the usual by this factor and this much replaces it
PACE_PRIOR_S = 2 * POLL_S  # of launches at their usual pace, which steady a new setting's first few
PACE_KEPT = 0.97  # from one watched launch to the next
MOST_IMBALANCE = 3  # doublings of core time over memory time that make kinds of their own


@dataclass(eq=False)
class Kind:
    """Launches of one kernel that do about the same work, and so want the same clocks."""

    key: str  # the same from run to run
    name: str
    evidence: Evidence  # of the first of them
    profile: Profile | None = None  # what an earlier run learned
    is_provisional: bool = False
    has_run: bool = False


@dataclass
class Mean:
    total_s: float = 0.0
    count: float = 0.0

    @property
    def mean_s(self) -> float:
        return self.total_s / self.count if self.count else 0.0

    def add(self, seconds: float, count: float = 1) -> None:
        self.total_s += seconds
        self.count += count

    def halved(self) -> Mean:
        return Mean(self.total_s / 2, self.count / 2)


@dataclass
class Pace:
    """How much longer launches take at the present clocks than their recent means, which span earlier clocks too."""

    since_s: float = -math.inf
    _took_s: float = 0.0
    _expected_s: float = 0.0

    @property
    def factor(self) -> float:
        return (self._took_s + PACE_PRIOR_S) / (self._expected_s + PACE_PRIOR_S)

    def watched(self, took_s: float, expected_s: float) -> None:
        self._took_s = PACE_KEPT * self._took_s + took_s
        self._expected_s = PACE_KEPT * self._expected_s + expected_s


@dataclass(eq=False)
class Launch:
    """Launches with the same sizes and arguments."""

    kind: Kind
    size: float
    evidence: Evidence
    is_exact: bool = False  # timed by the driver
    is_collective: bool = False
    recent_s: float = LEAST_S  # its duration of late, at whatever clocks
    is_long: bool | None = None  # None until one has ended
    is_gated: bool = False  # then it counts as long, since it has clocks of its own
    had_company: bool = False  # whether another queue was busy during the last one
    alone: Mean = field(default_factory=Mean)  # watched, with nothing else in flight
    overlapped: Mean = field(default_factory=Mean)  # watched, in company
    in_runs: Mean = field(default_factory=Mean)  # its share of a busy queue that had the GPU to itself
    unwatched_bags: int = 0  # that it has been in since it was last watched
    _recent: Mean = field(default_factory=Mean)
    _between_looks: Mean = field(default_factory=Mean)  # a launch that is seen at all seems to last at least this long

    def watched(self, took_s: float) -> None:
        self.unwatched_bags = 0
        low_s, high_s = sorted((took_s, self.recent_s))
        if high_s > JUMP * low_s + JUMP_S:
            self._recent, self._between_looks = Mean(), Mean()
        elif self._recent.count >= RECENT_WATCHES:
            self._recent, self._between_looks = self._recent.halved(), self._between_looks.halved()
        self._recent.add(took_s)
        self._between_looks.add(took_s**2, abs(took_s))
        self.recent_s = max(self._recent.mean_s, LEAST_S)
        if self.is_long is None or not SHORT_FROM * LONG_S < self.recent_s < LONG_FROM * LONG_S:
            self.is_long = self.is_gated or self.recent_s >= LONG_S

    @property
    def is_overlooked(self) -> bool:
        """Where the host waits for each round of launches, it is always the round's first that is watched."""
        return self.unwatched_bags > OVERLOOKED_BAGS * min(self._recent.count - 1, 3) / 2

    @property
    def timeable_from_s(self) -> float:
        return max(TIMEABLE_S, TIMEABLE_SHARE * (self._between_looks.mean_s - 2 * POLL_S))

    @property
    def duration_s(self) -> float:
        """The mean over the job. A run of launches is timed more finely than one, but may hold transfers too."""
        if not self.alone.count:
            return max(self.overlapped.mean_s, 0)
        error_s = 0.0 if self.is_exact else POLLING_ERROR_S / math.sqrt(self.alone.count)
        at_most_s = self.alone.mean_s + 2 * LEAST_S + 3 * error_s
        if self.in_runs.count > self.alone.count and self.in_runs.mean_s <= at_most_s:
            return self.in_runs.mean_s
        return max(self.alone.mean_s, 0)


def classify(evidence: Evidence, items: float, table: ClockTable) -> tuple[str, float]:
    """A launch's class, the same from run to run, and its size within the class, which spans one doubling."""
    amount, balance = max(items, 1.0), ""
    if evidence.work:
        core_ms, memory_ms = roofline.bounds_ms(evidence.work, table)
        amount = roofline.time_ms(evidence.work, table)
        imbalance = math.log2((core_ms + 1e-9) / (memory_ms + 1e-9))
        balance = f",{round(max(-MOST_IMBALANCE, min(MOST_IMBALANCE, imbalance)))}"
    doubling = round(math.log2(amount))
    return f"{doubling}{balance}", amount / 2.0**doubling
