"""The slowdown promise: time lost against time allowed, over the whole run so far."""

from __future__ import annotations

from clfreq.core.policy import Policy
from clfreq.model.pareto import TOP_SPEED_MARGIN

AIM = 0.98  # of the cap
OVERDRAFT = 0.002  # of the run so far, which a wrong prediction may cost beyond the cap


def cap_of(policy: Policy) -> float | None:
    return min(policy.cap or 1, TOP_SPEED_MARGIN) if policy.name == "fastest" and policy.cap != 0 else policy.cap


class Ledger:
    """A run can end at any moment, so nothing is borrowed from its future."""

    def __init__(self) -> None:
        self.stock_s = 0.0  # what the run so far would have taken at stock
        self.lost_s = 0.0  # measured
        self._expected_s = 0.0  # the loss that the model expects; it guards against a stale baseline
        self._allowed_s = 0.0

    def add(
        self, policy: Policy, stock_s: float, lost_s: float = 0.0, expected_s: float = 0.0, doubt_s: float = 0.0
    ) -> None:
        """``doubt_s`` may have been lost too, since the time at stock is not known exactly."""
        before_s = max(self.lost_s, self._expected_s)
        self.stock_s += stock_s
        self.lost_s += lost_s
        self._expected_s += expected_s
        if (cap := cap_of(policy)) is None:
            self._allowed_s += max(self.lost_s, self._expected_s) - before_s
        else:
            self._allowed_s += AIM * cap * stock_s - doubt_s

    @property
    def in_hand_s(self) -> float:
        return self._allowed_s - max(self.lost_s, self._expected_s)

    def room(self, cap: float, commit_s: float) -> float:
        """The slowdown that a choice may bring, if it cannot be checked or undone for ``commit_s``."""
        return cap + (self.in_hand_s + OVERDRAFT * self.stock_s) / commit_s
