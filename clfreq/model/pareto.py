"""The Pareto set of speedup against energy, and the point of it that a policy picks."""

import numpy as np

from clfreq.core.clocks import Clocks
from clfreq.core.policy import Policy
from clfreq.model.curve import Curve, Floats, Mask, least_speedup, stock_index

TOP_SPEED_MARGIN = 0.01
CAUTION = 0.6  # standard deviations of speedup that are kept in hand under a cap
STEEPEST = 1.15  # measured speed falls with up to this power of a clock
TIME_EXPONENT = {"edp": 1, "ed2p": 2}


def pareto_set(speedup: Floats, energy: Floats) -> Mask:
    """Marks the points that no other beats in one objective while matching it in the other."""
    order = np.lexsort((energy, -speedup))
    falling, cost = -speedup[order], energy[order]
    first_as_fast = np.searchsorted(falling, falling)
    least_among_faster = np.concatenate(([np.inf], np.minimum.accumulate(cost)))[first_as_fast]
    optimal = np.empty(len(order), dtype=bool)
    optimal[order] = (cost < least_among_faster) & (cost == cost[first_as_fast])
    return optimal


def front(curve: Curve) -> Mask:
    return pareto_set(curve.speedup, curve.energy) if curve.front is None else curve.front


def assured_speedup(curve: Curve) -> Floats:
    """The speedup that a cap is checked against. Doubt alone makes no kernel much slower than its clocks."""
    cautious = curve.speedup * np.exp(-CAUTION * curve.speedup_sd)
    assured: Floats = np.maximum(cautious, np.minimum(curve.speedup, least_speedup(curve.table) ** STEEPEST))
    return assured


def choose(curve: Curve, policy: Policy, allowed: Mask | None = None) -> Clocks:
    """The policy's pick from the Pareto set of the ``allowed`` pairs and stock, which is always within reach.

    Under a cap, a pair must meet it with a margin for the uncertainty of its speedup. The surest of the pairs that
    are at least as good as stock always qualifies, so there is a pick, and it is stock unless that is dominated.
    """
    stock = stock_index(curve.table)
    speedup, energy = curve.speedup, curve.energy
    if allowed is None:
        fit = front(curve).copy()
    else:
        fit = allowed.copy()
        fit[stock] = True
        fit[fit] = pareto_set(speedup[fit], energy[fit])
    if policy.cap is not None:
        assured = assured_speedup(curve)
        no_worse = fit & (speedup >= speedup[stock]) & (energy <= energy[stock])
        fit &= assured * (1 + policy.cap) >= 1
        if not (fit & no_worse).any():
            fit[np.argmax(np.where(no_worse, assured, 0))] = True
    if policy.name == "fastest":
        fit &= speedup >= (1 - TOP_SPEED_MARGIN) * speedup[fit].max()
    index = np.flatnonzero(fit)
    speedup, energy = speedup[index], energy[index]
    cost = energy / speedup ** TIME_EXPONENT.get(policy.name, 0)
    return curve.table.pairs[int(index[np.lexsort((index != stock, energy, -speedup, cost))[0]])]
