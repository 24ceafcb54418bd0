"""The slowdown promise: time lost against time allowed, over the whole run so far."""

from __future__ import annotations

from clfreq.governor.subject import Budget
from clfreq.model.pareto import TOP_SPEED_MARGIN
from clfreq.policy import Policy

AIM = 0.97  # of the cap
SPEND_OVER_S = 3.0  # at least; time in hand is spent, and a debt repaid, over this long
OVERDRAFT = 0.004  # of the run so far, which a wrong prediction may cost beyond the cap


def _cap(policy: Policy) -> float | None:
    return min(policy.cap or 1, TOP_SPEED_MARGIN) if policy.name == "fastest" and policy.cap != 0 else policy.cap


class Ledger:
    """A run can end at any moment, so nothing is borrowed from its future."""

    def __init__(self) -> None:
        self.stock_s = 0.0  # what the run so far would have taken at stock
        self.lost_s = 0.0  # measured
        self._expected_s = 0.0  # the loss that the model expects; it guards against a stale baseline
        self._allowed_s = 0.0

    def add(self, policy: Policy, stock_s: float, lost_s: float = 0.0, expected_s: float = 0.0) -> None:
        cap = _cap(policy)
        self.stock_s += stock_s
        self.lost_s += lost_s
        self._expected_s += expected_s
        self._allowed_s += max(lost_s, expected_s) if cap is None else AIM * cap * stock_s

    def budget(self, policy: Policy, commit_s: float) -> Budget:
        """For a choice that cannot be checked or undone for ``commit_s``."""
        if (cap := _cap(policy)) is None:
            return Budget()
        in_hand_s = self._allowed_s - max(self.lost_s, self._expected_s)
        steady = AIM * cap + in_hand_s / max(SPEND_OVER_S, self.stock_s / 5, 2 * commit_s)
        return Budget(steady, cap + (in_hand_s + OVERDRAFT * self.stock_s) / commit_s)
