"""What ``auto`` chooses and learns, on the virtual GPU."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from replayed import BALANCED, Played, loop
from virtual import shapes
from virtual.program import Burst, Conditions, Loop, Program, lasting, serial
from virtual.synthetic import COMPUTE, CORE, MEMORY, TABLE, WORLD

from clfreq.core.policy import Policy


def phased(seconds, phase_s, launch_s=0.01):
    turns = [one for app in (MEMORY, COMPUTE) for one in lasting([shapes.call(app, launch_s)], phase_s)]
    return serial(WORLD, turns * round(seconds / phase_s / 2))


def test_long_kernels_in_a_deep_queue_get_their_own_clocks():
    played = Played(loop(30, (MEMORY, 0.6), (COMPUTE, 0.4)), BALANCED)
    memory, compute = (played.kernels[name]["choice"]["core_mhz"] for name in ("memory", "compute"))
    assert memory < 1100 < compute
    assert played.over_fixed > 0.03


def test_short_kernels_of_alternating_kinds_are_one_phase():
    played = Played(loop(10, (MEMORY, 0.002), (COMPUTE, 0.002)))
    assert len(played.report["phases"]) == 1 and played.switches <= 24
    assert played.share > 0.85


def test_kernels_shorter_than_a_slow_switch_share_a_setting():
    fast, slow = (Played(loop(20, (MEMORY, 0.15), (COMPUTE, 0.15)), BALANCED, cost_s) for cost_s in (0.005, 0.2))
    assert slow.switches < 50 < 100 < fast.switches
    assert slow.saving > 0.05


@pytest.mark.parametrize("switch_s", [0.005, 0.05, 0.2])
def test_the_cost_of_a_switch_is_measured(switch_s):
    assert Played(loop(5, (MEMORY, 0.1)), switch_s=switch_s).gpu["switch_ms"] == pytest.approx(1e3 * switch_s, rel=0.25)


def test_stock_is_left_while_its_last_readings_are_still_to_come():
    turns = [one for app in (MEMORY, COMPUTE) for one in lasting([shapes.call(app, 0.002)], 3)]
    played = Played(serial(WORLD, turns), switch_s=0.2)
    changes = [(at_s, setting) for at_s, setting in played.history if at_s > 3]
    (from_s, stock), (to_s, _) = changes[:2]
    assert stock is None and to_s - from_s < 0.45
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=0.01)


def test_phases_are_found_and_beat_the_best_fixed_clock():
    played = Played(phased(32, 2), BALANCED, 0.05)
    assert {played.kernels[name]["phase"] for name in ("memory", "compute")} == {0, 1}
    assert played.over_fixed > 0.03


def test_the_price_of_time_counts_what_a_slow_switch_spills_into_the_next_phase():
    random = Random(1)
    turns = [lasting([shapes.call(app, 0.002)], random.uniform(0.8, 1.2)) for app in (MEMORY, COMPUTE) * 15]
    played = Played(serial(WORLD, [one for turn in turns for one in turn]), BALANCED, 0.2, seed=1)
    assert played.share > 0.53 and played.excess <= 0


@pytest.mark.parametrize("shares", [None, COMPUTE.shares], ids=["missing", "misleading"])
def test_a_bad_source_is_overruled(shares):
    assert Played(loop(30, (replace(MEMORY, shares=shares), 0.1)), BALANCED).share > 0.85


def test_a_change_of_size_is_learned_anew():
    small, large = shapes.call(COMPUTE, 0.02, "k"), shapes.call(replace(MEMORY, shares=COMPUTE.shares), 0.2, "k")
    played = Played(serial(WORLD, [Loop([small], 500), Loop([large], 100)]), BALANCED)
    assert played.share > 0.75 and played.excess <= 0


def test_stock_is_the_clock_reached_under_a_power_cap():
    world = WORLD.capped(0.75)
    played = Played(loop(20, (world.apps[0], 0.1), world=world))
    reached = TABLE.pairs[world.apps[0].reached[-1]]
    assert played.kernels["memory"]["stock"]["core_mhz"] == reached.core_mhz != TABLE.stock.core_mhz
    assert played.share > 0.8


def test_a_second_run_starts_at_the_answer():
    first = Played(loop(8, (MEMORY, 0.4), (COMPUTE, 0.4)))
    second = first.again()
    assert all("remembered" in kernel["reason"] for kernel in second.kernels.values())
    assert second.share > max(first.share, 0.9)


def test_a_phase_is_remembered():
    first = Played(loop(5, (MEMORY, 0.001), (COMPUTE, 0.003)))
    second = first.again()
    assert "remembered" in second.report["phases"][0]["reason"] and second.saving > first.saving


def test_under_a_limit_the_first_launch_confirms_what_was_remembered():
    second = Played(loop(30, (MEMORY, 1.3)), BALANCED).again()
    assert min(at_s for at_s, setting in second.history if setting and setting.core_mhz < 1100) < 1.5
    assert second.excess <= 0


def test_power_is_still_measured_after_the_counters_moves_are_sought_again():
    turns = [one for app, s in ((COMPUTE, 20), (MEMORY, 10)) for one in lasting([shapes.call(app, 0.002)], s)]
    measured = Played(serial(WORLD, turns)).report["phases"][1]["measured"]
    assert measured["energy"] < 0.9


def test_a_profile_that_no_longer_matches_is_relearned():
    first = Played(loop(10, (MEMORY, 0.1)), BALANCED)
    changed = replace(shapes.call(MEMORY, 0.1), app=replace(COMPUTE, shares=MEMORY.shares))
    second = first.again(shapes.looped(WORLD, [changed], 20))
    assert "remembered" not in second.kernels["memory"]["reason"]
    assert second.slowdown < 0.055 and second.saving > 0.03


def test_fastest_saves_only_what_is_free():
    memory, compute = (Played(loop(20, (app, 0.1)), Policy("fastest")) for app in (MEMORY, COMPUTE))
    assert max(memory.slowdown, compute.slowdown) < 0.015 and memory.saving > 0.1


def test_the_host_makes_slowness_dearer():
    alone, hosted = (Played(replace(loop(15, (COMPUTE, 0.1)), host_w=watts)) for watts in (0, 1000))
    assert alone.slowdown > 0.2 and hosted.slowdown < 0.05 and hosted.saving > -0.01


def test_an_idle_gpu_is_given_back_once():
    one = shapes.call(MEMORY, 0.1)
    played = Played(Program(WORLD, [[Burst([[Loop([one], 30)]]), Burst([[Loop([one], 10)]], 10)]]))
    ended_s, resumed_s = played.run.outcome.ends_s[0], played.run.outcome.starts_s[1]
    ((released_s, setting),) = [change for change in played.history if ended_s < change[0] < resumed_s]
    assert setting is None and released_s < ended_s + 0.6
    assert any(setting for at_s, setting in played.history if at_s > resumed_s)


def test_time_shared_with_another_job_is_not_measured():
    program = replace(loop(30, (MEMORY, 0.1)), conditions=Conditions(shared_s=(0.15, 8)))
    kernel = Played(program).kernels["memory"]
    place = TABLE.pairs.index(tuple(kernel["choice"].values()))
    assert kernel["measured"]["speedup"] == pytest.approx(1 / MEMORY.time_s[place], rel=0.02)
    assert kernel["measured"]["energy"] == pytest.approx(MEMORY.energy_j[place] / MEMORY.energy_j[-1], rel=0.05)


def test_a_single_launch_saves():
    assert Played(loop(5, (MEMORY, 5))).saving > 0.1


def test_a_single_launch_with_a_misleading_source_is_corrected_by_memory_utilisation():
    assert Played(loop(20, (replace(MEMORY, shares=COMPUTE.shares), 20)), BALANCED).share > 0.6


def test_a_single_launch_returns_to_stock_if_its_power_hardly_falls():
    energy_j = np.array(COMPUTE.time_s) * (170 + 80 * CORE)  # as where the voltage is fixed
    played = Played(loop(10, (replace(COMPUTE, energy_j=energy_j.tolist(), memory_utilisation=0), 10)))
    assert played.saving > -0.02


def test_a_trial_goes_on_when_it_makes_a_faint_memory_utilisation_fainter():
    played = Played(loop(25, (replace(COMPUTE, memory_utilisation=0.1), 25)))
    assert played.share > 0.85 and played.switches < 20


def test_long_launches_that_span_several_settings_are_charged_what_they_took():
    played = Played(loop(15, (replace(MEMORY, memory_utilisation=0), 2.4)), BALANCED)
    assert played.saving > 0.15 and played.excess <= 0


@pytest.mark.parametrize("lookahead", ["next", "dcrbm"])
def test_looking_ahead_begins_a_slow_switch_before_its_phase(lookahead):
    def timely_switches(name):
        (gpu,) = Played(phased(60, 1.5, 0.02), BALANCED, 0.2, lookahead=name).run.outcome.gpus
        done_s = np.interp([at_s for at_s, _ in gpu.history], gpu.wall_s, gpu.progress_s)
        return np.sum(np.abs(done_s - 1.5 * np.round(done_s / 1.5)) < 0.12)

    assert timely_switches(lookahead) > timely_switches("none") + 8
