"""What the benchmark keeps of each run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from virtual import Truth
from virtual.outcome import Score

from clfreq.core.policy import Policy

FIRST, SECOND = RUNS = ("first run", "second run")
GEEPAFS = {"geepafs": False, "geepafs, exact": True}  # whether its readings are exact
POINT = 0.01


class Request(NamedTuple):
    """What a user asks for."""

    name: str
    policy: Policy
    limit_on: str = "wall"


class Forecast(NamedTuple):
    """Of a run in observe mode."""

    saving: float
    low: float
    high: float
    is_informed: bool  # whether the model has a sweep of the GPU

    @classmethod
    def of(cls, reports: Sequence[Mapping[str, Any]], policy: str, is_informed: bool) -> Forecast:
        gpus = [report["gpus"][0] for report in reports]
        rows = [(gpu["forecast"][policy]["saving"], *gpu["forecast"][policy]["interval"]) for gpu in gpus]
        saving, low, high = np.average(rows, axis=0, weights=[gpu["energy_j"] for gpu in gpus]).tolist()
        return cls(saving, low, high, is_informed)


POLICIES = (Request("greenest", Policy("greenest")), Request("balanced", Policy("balanced")))
OTHER_LIMITS = (
    Request("balanced, 2%", Policy("balanced", 0.02)),
    Request("balanced, 15%", Policy("balanced", 0.15)),
    Request("balanced, on the GPU", Policy("balanced"), "gpu"),
)


@dataclass(frozen=True)
class Run:
    """One run under the governor: the truth, and then what its reports say, if they say it."""

    saving: float
    saved_j: float
    slowdown: float
    gpu_slowdown: float
    excess: float | None  # None without a limit
    switches: int
    reported_slowdown: float | None  # the worst rank's
    reported_saved_j: float | None  # summed over the ranks, as the interval's ends are
    reported_interval_j: tuple[float, float] | None

    @classmethod
    def of(cls, truth: Truth, reports: Sequence[Mapping[str, Any]], request: Request) -> Run:
        def of_all_ranks(key: str) -> list[Any]:
            values = [report["gpus"][0].get(key) for report in reports]
            return [] if None in values else values

        limit, saved_j, intervals_j = request.policy.cap, of_all_ranks("saved_j"), of_all_ranks("saved_interval_j")
        lows_j, highs_j = ([interval[end] for interval in intervals_j] for end in (0, 1))
        return cls(
            saving=truth.saving,
            saved_j=truth.saved_j,
            slowdown=truth.slowdown,
            gpu_slowdown=truth.gpu_slowdown,
            excess=None if limit is None else truth.excess(limit, request.limit_on),
            switches=truth.governed.switches,
            reported_slowdown=max(of_all_ranks("slowdown"), default=None),
            reported_saved_j=sum(saved_j) if saved_j else None,
            reported_interval_j=(sum(lows_j), sum(highs_j)) if intervals_j else None,
        )

    @property
    def is_over_limit(self) -> bool:
        return self.excess is not None and self.excess > POINT

    @property
    def slowdown_is_right(self) -> bool:
        return self.reported_slowdown is not None and abs(self.reported_slowdown - self.slowdown) <= POINT

    @property
    def interval_holds(self) -> bool:
        """A millijoule absorbs the rounding of a run that never left stock."""
        interval_j = self.reported_interval_j
        return interval_j is not None and interval_j[0] - 1e-3 <= self.saved_j <= interval_j[1] + 1e-3


@dataclass(frozen=True)
class Result:
    """One program under one request."""

    shape: str
    gpu: str
    has_shares: bool
    switch_s: float
    seed: int
    request: Request
    runs: dict[str, Run]  # by RUNS, or by look-ahead
    rivals: dict[str, Score]
    oracle: float | None  # its saving; None for a limit on the GPU's work
    memory_clocks: int = 1  # that the GPU offers
    grace: float = 0.0  # the limit's 0.1 s, as a share of the time at stock
    forecast: Forecast | None = None

    def score(self, contender: str) -> Score:
        run = self.runs.get(contender)
        return Score(run.saving, run.slowdown) if run else self.rivals[contender]

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each run, as ``--runs`` writes them."""
        program = {"shape": self.shape, "gpu": self.gpu, "switch_s": self.switch_s, "seed": self.seed}
        policy, fixed = self.request.policy, self.rivals.get("fixed")
        asked = {"policy": policy.name, "limit": policy.cap, "limit_on": self.request.limit_on}
        possible = {"oracle_saving": self.oracle, "fixed_saving": fixed.saving if fixed else None}
        rivals = {name: score._asdict() for name, score in self.rivals.items()}
        for name, run in self.runs.items():
            yield {
                **program,
                **asked,
                "run": name,
                **asdict(run),
                **possible,
                "rivals": rivals,
                "forecast": self.forecast,
            }
