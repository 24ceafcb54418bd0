"""The model's algebra, against brute force on a machine small enough to enumerate."""

import copy
import itertools
import math

import numpy as np
import pytest

from clfreq.activity.machine import UNITS, Machine

INPUTS, HISTORY, HIDDEN, LABELS = 2, 2, 3, 3
HIDDENS = np.array(list(itertools.product((0.0, 1.0), repeat=HIDDEN)))
STEPS = {
    "real": [[0.3, -1.2], [1.1, 0.4], [-0.7, 0.9]],
    "binary": [[1, 0], [1, 1], [0, 1]],
    "count": [[2, 0], [1, 1], [1, 3]],
}


@pytest.fixture(params=UNITS)
def machine(request):
    machine = Machine(request.param, INPUTS, HISTORY, HIDDEN, LABELS, float)
    machine.theta.flat[:] = np.random.default_rng(0).normal(0, 0.5, machine.theta.flat.shape)
    machine.mean[:], machine.scale[:] = (0.2, 0.6), (0.7, 1.3)
    return machine


def energy(machine, v, h, y):
    theta, v = machine.theta, np.array(v, float)
    past = ((np.array(STEPS[machine.units][:-1]) - machine.mean) / machine.scale).ravel()
    z, c, d = (v - machine.mean) / machine.scale, theta.a + past @ theta.A, theta.b + past @ theta.BW[: len(past)]
    own = z @ z / 2 - z @ c if machine.units == "real" else sum(math.log(math.factorial(int(n))) for n in v) - v @ c
    return own - h @ (d + z @ theta.W + theta.U[y]) - theta.s[y]


def boltzmann(energies):
    weights = np.exp(-np.array(energies))
    return weights / weights.sum()


def states(machine):
    """Every v; for counts, those with the observed total; for real units, a fine grid."""
    if machine.units == "real":
        return np.array(list(itertools.product(np.arange(-12, 12, 0.5), repeat=2)))
    return np.array([(n, 4 - n) for n in range(5)] if machine.units == "count" else [(0, 0), (0, 1), (1, 0), (1, 1)])


def last_window(machine):
    return machine.windows(np.array(STEPS[machine.units]))[-1:]


def test_free_energy_sums_over_the_hidden_states(machine):
    v = STEPS[machine.units][-1]
    expected = [-math.log(sum(math.exp(-energy(machine, v, h, y)) for h in HIDDENS)) for y in range(LABELS)]
    assert machine.free_energies(last_window(machine))[:, 0] == pytest.approx(expected)


def test_conditionals_follow_from_the_energy(machine):
    v, h, window = STEPS[machine.units][-1], HIDDENS[5], last_window(machine)
    hidden = boltzmann([energy(machine, v, each, 1) for each in HIDDENS]) @ HIDDENS
    assert machine.hidden_given(machine.drive(window), np.array([1]))[0] == pytest.approx(hidden)
    labels = boltzmann([energy(machine, v, h, y) for y in range(LABELS)])
    assert machine.label_given(h[None])[:, 0] == pytest.approx(labels)
    visible = boltzmann([energy(machine, each, h, 0) for each in states(machine)]) @ states(machine)
    assert machine.visible_given(window, h[None])[0] == pytest.approx(visible)


def test_a_gibbs_step_draws_from_the_conditionals(machine):
    h, draws = HIDDENS[5], 40_000
    windows = last_window(machine).repeat(draws, axis=0)
    v, labels = machine.reconstruct(windows, np.tile(h, (draws, 1)), np.random.default_rng(0))
    chances = boltzmann([energy(machine, each, h, 0) for each in states(machine)])
    mean = chances @ states(machine)
    assert v.mean(axis=0) == pytest.approx(mean, abs=0.03)
    assert v.var(axis=0) == pytest.approx(chances @ (states(machine) - mean) ** 2, rel=0.05)
    assert np.bincount(labels) / draws == pytest.approx(machine.label_given(h[None])[:, 0], abs=0.01)


@pytest.mark.parametrize(("discriminative", "generative"), [(1, 0), (0, 1), (1, 0.3)])
def test_gradients_match_finite_differences(machine, discriminative, generative):
    windows = machine.windows(np.array(STEPS[machine.units] * 4))
    rows = np.arange(len(windows))
    labels = rows * 7 // 5 % LABELS
    hidden = machine.hidden_given(machine.drive(windows), labels)
    v, drawn_labels = machine.reconstruct(windows, hidden, np.random.default_rng(1))
    drawn = np.column_stack((windows[:, :-INPUTS], machine.standardise(v)))

    def loss(index, change):
        moved = copy.deepcopy(machine)
        moved.theta.flat[index] += change
        free = moved.free_energies(windows)
        surprise = free[labels, rows] + np.log(np.exp(-free).sum(axis=0))
        contrast = free[labels, rows] - moved.free_energies(drawn)[drawn_labels, rows]
        return np.mean(discriminative * surprise + generative * contrast)

    expected = [(loss(index, 1e-6) - loss(index, -1e-6)) / 2e-6 for index in range(len(machine.theta.flat))]
    gradient = machine.differentiate(windows, labels, discriminative, generative, np.random.default_rng(1))
    assert gradient == pytest.approx(expected, abs=1e-6)
