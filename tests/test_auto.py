"""The state machine's behaviour, replayed on synthetic curves."""

import sys
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from random import Random

import pytest

from clfreq.core.policy import Policy
from clfreq.governor.card import STOCK
from clfreq.model.evidence import Evidence

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from replay import shapes
from replay.baselines import Baselines
from replay.governed import Run
from replay.stream import Stream, lasting
from replay.synthetic import COMPUTE, MEMORY, TABLE, WORLD

GREENEST, BALANCED = Policy("greenest"), Policy("balanced")


def loop(seconds, *launches, world=WORLD):
    return shapes.looped(world, [(shapes.call(app, stock_s), 0) for app, stock_s in launches], seconds)


def phased(seconds, phase_s, launch_s=0.01):
    turns = [lasting(cycle([(shapes.call(app, launch_s), 0)]), phase_s) for app in (MEMORY, COMPUTE)]
    return shapes.looped(WORLD, turns[0] + turns[1], seconds)


class Played:
    def __init__(self, run):
        self.run, self.outcome, self.baselines = run, run.play(), Baselines(run.stream, run.switch_s)
        self.auto, self.history, stock = run.governors[0].auto, run.devices[0].history, self.baselines.stock
        self.saving = 1 - self.outcome.energy_j / stock.energy_j
        self.slowdown = self.outcome.time_s / stock.time_s - 1
        self.subjects = [*self.auto.kernels.values(), *self.auto.phases.known]

    @property
    def share(self):
        return self.saving / (1 - self.baselines.oracle_j(self.run.policy) / self.baselines.stock.energy_j)

    def usual(self, name):
        """The setting at which this application spent most of its time."""
        homes = [s for s in self.subjects if max(s.mix, key=s.mix.get).name == name]
        spent = max(homes, key=lambda subject: sum(subject.spent.values())).spent
        setting = max(spent, key=spent.get)
        return TABLE.stock if setting == STOCK else setting


def play(stream, policy=GREENEST, switch_s=0.005, **options):
    return Played(Run(stream, policy, switch_s, options=options))


def test_long_kernels_in_a_deep_queue_get_their_own_clocks():
    played = play(loop(30, (MEMORY, 0.6), (COMPUTE, 0.4)), BALANCED)
    assert played.usual("memory").core_mhz < 1100 < played.usual("compute").core_mhz
    assert played.outcome.energy_j < played.baselines.fixed(BALANCED).energy_j


def test_short_kernels_of_alternating_kinds_are_one_phase():
    played = play(loop(10, (MEMORY, 0.002), (COMPUTE, 0.002)))
    assert len(played.subjects) == 1 and played.outcome.switches <= 24
    assert played.share > 0.85


def test_kernels_shorter_than_a_slow_switch_share_a_setting():
    fast, slow = (play(loop(20, (MEMORY, 0.15), (COMPUTE, 0.15)), BALANCED, cost_s) for cost_s in (0.005, 0.2))
    assert slow.outcome.switches < 50 < 100 < fast.outcome.switches
    assert slow.saving > 0.05


@pytest.mark.parametrize("switch_s", [0.005, 0.05, 0.2])
def test_the_cost_of_a_switch_is_measured(switch_s):
    assert play(loop(5, (MEMORY, 0.1)), switch_s=switch_s).auto.timeline.switch_s == pytest.approx(switch_s, rel=0.25)


def test_phases_are_found_and_beat_the_best_fixed_clock():
    played = play(phased(30, 2), BALANCED, 0.05)
    assert len(played.auto.phases.known) == 2
    assert played.outcome.energy_j < 0.97 * played.baselines.fixed(BALANCED).energy_j


@pytest.mark.parametrize("evidence", [Evidence(), COMPUTE.evidence], ids=["missing", "misleading"])
def test_a_bad_source_is_overruled(evidence):
    assert play(loop(30, (replace(MEMORY, evidence=evidence), 0.1)), BALANCED).share > 0.85


def test_a_change_of_size_is_learned_anew():
    small, large = shapes.call(COMPUTE, 0.02, "k"), shapes.call(MEMORY, 0.2, "k")
    played = play(Stream(WORLD, [[(small, 0)] * 500 + [(large, 0)] * 100]), BALANCED)
    assert played.share > 0.75 and played.slowdown < 0.055


def test_stock_is_the_clock_reached_under_a_power_cap():
    world = WORLD.capped(0.75)
    played = play(loop(20, (world.apps[0], 0.1), world=world))
    assert played.subjects[0].stock == TABLE.pairs[world.apps[0].reached[-1]] != TABLE.stock
    assert played.share > 0.8


def test_a_second_run_starts_at_the_answer():
    first = play(loop(8, (MEMORY, 0.4), (COMPUTE, 0.4)))
    second = Played(first.run.again())
    assert all(subject.remembered and subject.spent.get(STOCK, 0) < 0.05 for subject in second.subjects)
    assert second.share > max(first.share, 0.93)


def test_a_phase_is_remembered():
    first = play(loop(5, (MEMORY, 0.001), (COMPUTE, 0.003)))
    second = Played(first.run.again())
    assert second.history[0][0] < 0.1 < first.history[0][0]


def test_a_profile_that_no_longer_matches_is_relearned():
    first = play(loop(10, (MEMORY, 0.1)), BALANCED)
    changed = replace(shapes.call(MEMORY, 0.1), app=COMPUTE)
    second = Played(first.run.again(shapes.looped(WORLD, [(changed, 0)], 20)))
    assert not second.subjects[0].remembered and second.slowdown < 0.055 and second.saving > 0.03


@pytest.mark.parametrize("cap", [0, 0.02, 0.1])
@pytest.mark.parametrize("switch_s", [0.005, 0.2])
def test_the_promise_holds_against_a_source_that_lies(cap, switch_s):
    liar = replace(COMPUTE, evidence=replace(MEMORY.evidence, utilisation={"dram_util": 0.85}))
    played = play(loop(15, (liar, 0.1)), Policy("greenest", cap), switch_s)
    assert 0.5 * cap - 0.001 < played.slowdown < cap + 0.005
    assert played.auto.ledger.lost_s / played.auto.ledger.stock_s == pytest.approx(played.slowdown, abs=0.015)


def test_ranks_that_wait_for_each_other_keep_the_promise():
    played = play(shapes.barriers(replace(WORLD, apps=[COMPUTE]), Random(1), 15), BALANCED, 0.05)
    assert played.slowdown < 0.06 and played.saving > 0.03


def test_fastest_saves_only_what_is_free():
    memory, compute = (play(loop(20, (app, 0.1)), Policy("fastest")) for app in (MEMORY, COMPUTE))
    assert max(memory.slowdown, compute.slowdown) < 0.012 and memory.saving > 0.1


def test_the_host_makes_slowness_dearer():
    alone, hosted = (play(replace(loop(15, (COMPUTE, 0.1)), host_w=watts)) for watts in (0, 1000))
    assert alone.slowdown > 0.2 and hosted.slowdown < 0.05 and hosted.saving > -0.01


def test_an_idle_gpu_is_given_back_once():
    one = shapes.call(MEMORY, 0.1)
    played = play(Stream(WORLD, [[(one, 0)] * 30 + [(one, 10)] + [(one, 0)] * 10]))
    (released_s, setting), *others = [change for change in played.history if 3.2 < change[0] < 13]
    assert setting == STOCK and released_s < 4 and not others
    assert played.history[-1][1] != STOCK


def test_windows_shared_with_another_job_are_discarded():
    run = Run(loop(12, (MEMORY, 0.1)), GREENEST, 0.005)
    run.devices[0].stranger_s = (0.15, 8)
    (subject,) = Played(run).subjects
    measured = {subject.index(setting): cell for setting, cell in subject.cells.items() if cell.is_measured}
    assert len(measured) > 1
    for index, cell in measured.items():
        assert cell.ratio == pytest.approx(MEMORY.time_s[index], rel=0.04)
        assert cell.power_w == pytest.approx(MEMORY.energy_j[index] / MEMORY.time_s[index], rel=0.06)


def test_a_single_launch_gets_the_predicted_clocks():
    played = play(loop(5, (MEMORY, 5)))
    assert played.subjects[0].reason == "predicted" and played.saving > 0.1


def test_observing_measures_stock():
    run = Run(loop(3, (MEMORY, 0.1)), GREENEST, 0.005)
    auto = run.governors[0].auto
    auto.settings = auto.settings._replace(mode="observe")
    (subject,) = Played(run).subjects
    assert set(subject.spent) == {STOCK} and auto.ledger.lost_s == 0
    assert subject.cells[STOCK].power_w == pytest.approx(MEMORY.energy_j[-1], rel=0.02)


@pytest.mark.parametrize("lookahead", ["next", "dcrbm"])
def test_looking_ahead_begins_a_slow_switch_before_its_phase(lookahead):
    stream = phased(60, 1.5, 0.02)
    ahead, behind = (play(stream, BALANCED, 0.2, lookahead=name) for name in (lookahead, "none"))
    assert ahead.saving > behind.saving + 0.002
