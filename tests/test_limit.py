"""The slowdown limit and the report's account of it, on programs of every shape on the virtual GPU."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from replayed import BALANCED, Played, loop
from virtual import shapes
from virtual.program import Burst, Conditions, Gap, Loop, Program, Transfer, lasting, serial
from virtual.synthetic import COMPUTE, CORE, MEMORY, WORLD
from virtual.world import App

from clfreq.core.policy import Policy

POINT = 0.01


def assert_kept_and_reported(played, within=POINT):
    assert played.excess <= POINT / 2
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=within)
    assert played.saving > 0.03


@pytest.mark.parametrize("pause_s", [25, 600])
def test_a_pause_earns_nothing(pause_s):
    played = Played(shapes.after_a_pause(replace(WORLD, apps=[COMPUTE]), Random(0), 15, pause_s), BALANCED)
    outcome = played.run.outcome
    assert 12.3 < outcome.ends_s[1] - outcome.starts_s[1] < 12 * 1.05 + 0.1
    assert played.excess <= 0 and played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=0.003)


def test_time_saved_up_before_a_pause_is_not_spent_after_it():
    bursts = [
        Burst([lasting([shapes.call(app, 0.1)], s)], host_s) for app, s, host_s in ((MEMORY, 30, 0), (COMPUTE, 5, 2))
    ]
    outcome = Played(Program(WORLD, [bursts]), BALANCED).run.outcome
    assert outcome.ends_s[1] - outcome.starts_s[1] < 5 * 1.05 + 0.1


def test_other_work_after_a_pause_does_not_begin_at_the_last_works_clocks():
    cells = [Burst([lasting([shapes.call(app, 0.04)], 3)], host_s=2) for app in (MEMORY, COMPUTE, MEMORY, COMPUTE)]
    played = Played(Program(WORLD, [cells]), BALANCED)
    starts_s = played.run.outcome.starts_s

    def lowest_mhz(cell):
        soon = [clocks for at_s, clocks in played.history if clocks and 0 <= at_s - starts_s[cell] < 0.15]
        return min((clocks.core_mhz for clocks in soon), default=WORLD.table.stock.core_mhz)

    assert lowest_mhz(2) < 1150 < min(lowest_mhz(1), lowest_mhz(3))


def test_brief_bursts_do_not_each_overdraw_the_limit():
    saving_up = Burst([lasting([shapes.call(MEMORY, 0.1)], 20)])
    brief = Burst([lasting([shapes.call(COMPUTE, 0.01)], 0.6)], host_s=2)
    assert Played(Program(WORLD, [[saving_up, *[brief] * 12]]), BALANCED).excess <= 0


@pytest.mark.parametrize("side_by_side", [False, True])
def test_two_queues_that_are_joined(side_by_side):
    queues = [[Loop([shapes.call(MEMORY, 0.34)])], lasting([shapes.call(COMPUTE, 0.0005)], 0.34)]
    played = Played(Program(WORLD, [[Burst(queues, side_by_side=side_by_side)] * 40]), BALANCED)
    assert_kept_and_reported(played, within=1.5 * POINT if side_by_side else POINT)  # only one queue sets the pace


def test_a_kernel_between_transfers():
    body = [Transfer(0.0003), shapes.call(COMPUTE, 0.0005), Transfer(0.0002)]
    assert_kept_and_reported(Played(shapes.looped(WORLD, body, 20), BALANCED))


def test_bursts_that_begin_at_stock_do_not_make_stock_look_faster():
    """The clocks go back in each gap, so stock runs just after a gap, and hardly ever before one."""
    chance, one = Random(1), shapes.call(MEMORY, 0.08)
    bursts = [Burst([lasting([one], chance.uniform(0.5, 1.5))], chance.uniform(0.45, 0.7)) for _ in range(200)]
    played = Played(Program(WORLD, [bursts]), switch_s=0.2, seed=1)
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=POINT)


def started_cold(stock_s, cold_s, cold_launches):
    warm = shapes.call(COMPUTE, stock_s)
    program = serial(WORLD, [Loop([replace(warm, stock_s=cold_s)], cold_launches), *lasting([warm], 6)])
    return Played(program, BALANCED, switch_s=0.05)


@pytest.mark.parametrize(
    ("stock_s", "cold_s", "cold_launches"),
    [(0.002, 0.03, 1), (0.05, 0.13, 1), (0.3, 0.4, 1), (0.3, 1.3, 1), (0.01, 0.015, 15), (0.05, 0.15, 5)],
)
def test_a_cold_start_does_not_make_lower_clocks_look_free(stock_s, cold_s, cold_launches):
    played = started_cold(stock_s, cold_s, cold_launches)
    assert played.excess <= 0 and played.saving > 0
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=1.5 * POINT)


@pytest.mark.parametrize(
    ("stock_s", "cold_s", "cold_launches"), [(0.002, 0.00208, 240), (0.02, 0.022, 14), (0.5, 0.7, 2)]
)
def test_a_warm_up_that_outlasts_the_first_visit_to_stock(stock_s, cold_s, cold_launches):
    played = started_cold(stock_s, cold_s, cold_launches)
    assert played.excess <= POINT / 2
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=1.5 * POINT)


def test_a_kernel_that_now_and_then_takes_twenty_times_as_long():
    usual = shapes.call(COMPUTE, 0.035)
    body = [*[usual] * 3, replace(usual, stock_s=0.7), *[usual] * 40]
    assert Played(shapes.looped(WORLD, body, 8), BALANCED, switch_s=0.05).excess <= 0


def test_a_busy_host():
    program = shapes.looped(WORLD, [Gap(0.002), shapes.call(COMPUTE, 0.01)], 20)
    assert_kept_and_reported(Played(replace(program, conditions=Conditions(host_load=1)), BALANCED))


@pytest.mark.parametrize("seed", range(4))
def test_a_round_of_launches_of_which_only_the_first_is_watched(seed):
    calls = [shapes.call(COMPUTE, stock_s, f"k{i}") for i, stock_s in enumerate((0.0007, 0.0023, 0.0019))]
    program = replace(shapes.looped(WORLD, [Gap(0.005), *calls], 8), conditions=Conditions(host_load=1.3))
    played = Played(program, BALANCED, seed=seed)
    assert sum(phase["time_s"] for phase in played.report["phases"]) > 0.9 * played.run.outcome.gpus[0].busy_s[-1]
    assert played.excess <= POINT


def test_kernels_of_five_microseconds():
    assert_kept_and_reported(Played(loop(20, (COMPUTE, 5e-6)), BALANCED))


def test_gaps_earn_time_unless_the_limit_is_on_the_gpu():
    program = shapes.looped(WORLD, [Gap(0.05), shapes.call(COMPUTE, 0.05)], 30)
    wall, gpu = (Played(program, BALANCED, limit_on=limit_on) for limit_on in ("wall", "gpu"))
    assert wall.excess <= 0 and wall.truth.gpu_slowdown > 0.07
    assert gpu.truth.excess(0.05, "gpu") <= 0 and gpu.truth.gpu_slowdown > 0.03


@pytest.mark.parametrize("cap", [0, 0.02, 0.1])
@pytest.mark.parametrize("switch_s", [0.005, 0.2])
def test_a_source_that_lies(cap, switch_s):
    played = Played(loop(15, (replace(COMPUTE, shares=MEMORY.shares), 0.1)), Policy("greenest", cap), switch_s)
    assert played.excess <= 0 and played.slowdown >= 0.5 * cap
    assert played.gpu["slowdown"] == pytest.approx(played.slowdown, abs=POINT)


def test_a_limit_of_nothing_sets_no_lower_clock():
    assert Played(loop(10, (COMPUTE, 0.1)), Policy("balanced", 0)).switches == 0


def test_a_new_phase_that_suffers_from_the_last_ones_clocks_is_not_waited_out():
    turns = [one for app, s in ((MEMORY, 1.5), (COMPUTE, 3)) for one in lasting([shapes.call(app, 0.002)], s)]
    assert Played(serial(WORLD, turns), Policy("balanced", 0.15), 0.2).excess <= 0


def test_ranks_that_wait_for_each_other():
    played = Played(shapes.barriers(replace(WORLD, apps=[COMPUTE]), Random(1), 15), BALANCED, 0.05)
    assert played.excess <= 0 and played.saving > 0.03


def any_app(random, name):
    """Its time rises as the clock falls, by any amount up to that fall. Its power and its source follow no rule."""
    rises = np.diff(-np.log(CORE[::-1])) * [random.choice([0, 1, random.random()]) for _ in CORE[1:]]
    time_s = np.exp(np.append(0, np.cumsum(rises)))[::-1]
    power_w = 50 + 200 * CORE ** random.uniform(0, 4) * [random.uniform(0.9, 1.1) for _ in CORE]
    shares = random.choice([None, MEMORY.shares, COMPUTE.shares])
    return App(name, time_s.tolist(), (time_s * power_w).tolist(), list(range(len(CORE))), shares, random.random())


@pytest.mark.parametrize("seed", range(len(shapes.SHAPES)))
def test_for_any_stream_and_any_curves_the_limit_holds_and_the_lease_ends(seed):
    random = Random(seed)
    world = replace(WORLD, apps=[any_app(random, name) for name in "abcd"])
    program = list(shapes.SHAPES.values())[seed](world, random, 8)
    idle = Burst([[Loop([shapes.call(world.apps[0], 1e-3, "last")])]], host_s=5)
    program = replace(program, ranks=[[*bursts, idle] for bursts in program.ranks])
    limit, limit_on = random.choice([0.02, 0.05, 0.15]), random.choice(["wall", "wall", "gpu"])
    played = Played(program, Policy("balanced", limit), random.choice([0.005, 0.05, 0.2]), seed, limit_on=limit_on)
    assert played.truth.excess(limit, limit_on) <= POINT
    idle_from_s = played.run.outcome.ends_s[-2] + 1
    for gpu in played.run.outcome.gpus:
        changes = [(at_s, setting) for at_s, setting in gpu.history if at_s < played.run.outcome.starts_s[-1]]
        assert not changes or (changes[-1][0] < idle_from_s and changes[-1][1] is None)
