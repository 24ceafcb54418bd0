"""The Pareto set of speedup against energy, and the point of it that a policy picks."""

import numpy as np

from clfreq.clocks import Clocks
from clfreq.model.curve import Curve, Floats, Mask, stock_index
from clfreq.policy import Policy

TOP_SPEED_MARGIN = 0.01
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


def choose(curve: Curve, policy: Policy, allowed: Mask | None = None) -> Clocks:
    """The policy's pick among the ``allowed`` pairs and stock, which is always within reach.

    Every policy's cost rises with time and with energy, and ties go to the faster point, so the pick is
    Pareto-optimal among those pairs.
    """
    stock = stock_index(curve.table)
    fit = np.ones(len(curve.speedup), dtype=bool) if allowed is None else allowed.copy()
    if policy.cap is not None:
        fit &= curve.speedup * (1 + policy.cap) >= 1
    fit[stock] = True
    if policy.name == "fastest":
        fit &= curve.speedup >= (1 - TOP_SPEED_MARGIN) * curve.speedup[fit].max()
    index = np.flatnonzero(fit)
    speedup, energy = curve.speedup[index], curve.energy[index]
    cost = energy / speedup ** TIME_EXPONENT.get(policy.name, 0)
    return curve.table.pairs[int(index[np.lexsort((index != stock, energy, -speedup, cost))[0]])]
