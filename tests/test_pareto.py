import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.policy import POLICIES, Policy
from clfreq.model.curve import Curve
from clfreq.model.pareto import choose, pareto_set
from clfreq.training.scoring import hypervolume

values = st.integers(40, 75).map(lambda n: n / 64)  # few and exact, so that ties are common
points = st.lists(st.tuples(values, values), min_size=1, max_size=12)
caps = st.sampled_from([None, 0.0, 0.03, 0.3])


def undominated(listed):
    return [not any(t >= s and f <= e and (t, f) != (s, e) for t, f in listed) for s, e in listed]


def curve_of(others, sd=0.0):
    """Stock is the last pair."""
    speedup, energy = np.array([*others, (1, 1)]).T
    table = ClockTable.of("test", "", {1000: range(100, 100 * len(speedup) + 1, 100)})
    return Curve(table, speedup, energy, "trained", speedup_sd=np.array([sd] * len(others) + [0.0]))


@given(points)
def test_pareto_set_matches_brute_force(listed):
    assert pareto_set(*np.array(listed).T).tolist() == undominated(listed)


@given(points, st.sampled_from(POLICIES), caps, st.data())
def test_policies_match_brute_force(others, name, cap, data):
    policy, curve, listed = Policy(name, cap), curve_of(others), [*others, (1, 1)]
    allowed = data.draw(st.none() | st.lists(st.booleans(), min_size=len(listed), max_size=len(listed)))
    reachable = [point for point, ok in zip(listed, allowed or listed, strict=True) if ok] + [(1, 1)]
    fit = [(s, e) for s, e in reachable if policy.cap is None or s * (1 + policy.cap) >= 1]
    if name == "fastest":
        fit = [(s, e) for s, e in fit if s >= 0.99 * max(fit)[0]]
    exponent = {"edp": 1, "ed2p": 2}.get(name, 0)
    index = curve.table.pairs.index(choose(curve, policy, allowed and np.array(allowed)))
    speedup, energy = picked = listed[index]
    assert picked in fit
    assert energy / speedup**exponent == pytest.approx(min(e / s**exponent for s, e in fit))
    assert undominated([picked, *reachable])[0]


@given(points, st.sampled_from(POLICIES), caps, st.floats(0, 1))
def test_a_doubtful_choice_is_on_the_front_and_within_the_cap(others, name, cap, sd):
    policy, curve = Policy(name, cap), curve_of(others, sd)
    index = curve.table.pairs.index(choose(curve, policy))
    assert undominated([*others, (1, 1)])[index]
    assert policy.cap is None or curve.speedup[index] * (1 + policy.cap) >= 1
    assert name not in ("greenest", "balanced") or curve.energy[index] <= 1


def test_doubt_moves_a_capped_choice_towards_stock():
    others = [(0.96, 0.8), (0.99, 0.9)]
    assert [choose(curve_of(others, sd), Policy()).core_mhz for sd in (0, 0.03, 0.2)] == [100, 200, 300]
    assert choose(curve_of(others, 0.2), Policy("greenest")).core_mhz == 100


def test_a_step_that_no_kernel_could_suffer_from_needs_no_certainty():
    table = ClockTable.of("test", "", {1000: [970, 1000]})
    curve = Curve(table, np.array([0.98, 1]), np.array([0.95, 1]), "trained", speedup_sd=np.array([0.5, 0]))
    assert choose(curve, Policy()) == Clocks(970, 1000)


def test_the_host_makes_slowness_costly():
    curve = curve_of([(0.5, 0.8)])
    assert curve.with_host(1).energy.tolist() == pytest.approx([1.4, 1])
    assert choose(curve.with_host(1), Policy("greenest")) == curve.table.stock


@given(points)
def test_hypervolume_counts_the_dominated_cells(listed):
    speed, energy = np.meshgrid(np.arange(0.5, 128) / 64, np.arange(0.5, 128) / 64)
    dominated = np.any([(speed < s) & (energy > e) for s, e in listed], axis=0)
    assert hypervolume(*np.array(listed).T) == pytest.approx(dominated.sum() / 64**2)
