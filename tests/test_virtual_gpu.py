"""The virtual GPU, its imitation of the shim and its truth, against cases worked out by hand."""

import itertools
import json
import math
from collections import Counter
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest
from virtual import ShimRules, Truth, play, player, settings_for
from virtual.baselines import Played, baselines, play_fixed
from virtual.calculated import Calculated
from virtual.gpu import STALL_S
from virtual.program import QUEUE_DEPTH, Burst, Call, Conditions, Gap, Loop, Program, Transfer, serial
from virtual.shapes import SHAPES, call, looped
from virtual.synthetic import COMPUTE, MEMORY, TABLE, WORLD

from clfreq.core import settings
from clfreq.core.policy import Policy
from clfreq.wire import shim as wire

LOW, LOWER = TABLE.nearest(1200), TABLE.nearest(600)  # COMPUTE takes 1.25 and 2.5 times as long
STOCK_IDLE_W, ASLEEP_W = WORLD.idle_w[-1], WORLD.idle_w[0]
STOCK_W = 250  # of either application
GREENEST, BALANCED = Policy("greenest"), Policy("balanced")


def about(value, within=0.001):
    return pytest.approx(value, abs=within)


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(player, "TIME_NOISE", 0)


class Script:
    """Asks for clocks at given times, and notes all that it is told and can read."""

    def __init__(self, *asks, reads_every_s=math.inf):
        self.asks, self.reads_every_s, self.read_s = list(asks), reads_every_s, reads_every_s
        self.heard, self.readings = [], []

    def on(self, gpu):
        self.gpu = gpu
        return self

    @property
    def wake_s(self):
        return min(self.asks[0][0] if self.asks else math.inf, self.read_s)

    def hear(self, messages):
        self.heard += [(self.gpu.now_s, message, following) for message, following in messages]

    def wake(self):
        gpu = self.gpu
        if self.asks and gpu.now_s >= self.asks[0][0]:
            self.returns_s = gpu.ask(self.asks.pop(0)[1])
        if gpu.now_s >= self.read_s:
            names = "now_s", "reached", "power_w", "counter_j", "memory_utilisation", "is_shared"
            self.readings.append({"late_s": gpu.now_s - self.read_s} | {name: getattr(gpu, name) for name in names})
            self.read_s += self.reads_every_s

    def told(self, kind):
        return [(at_s, message) for at_s, message, _ in self.heard if isinstance(message, kind)]

    def read(self, name, from_s=0, to_s=math.inf):
        return [reading[name] for reading in self.readings if from_s <= reading["now_s"] <= to_s]


def watch(program, *asks, switch_s=0.005, rules=ShimRules(), **keys):  # noqa: B008
    script = Script(*asks, **keys)
    script.outcome = play(program, switch_s, 0, script.on, rules=rules)
    script.truth = Truth(script.outcome, play(program, switch_s, 0, None, rules=rules))
    return script


def work(app, seconds, launch_s=0.1):
    return [Loop([call(app, launch_s)], round(seconds / launch_s))]


def at_fixed(clocks, *bursts):
    program = Program(WORLD, [bursts])
    return Truth(play_fixed(program, clocks), play(program, 0, 0, None))


@pytest.mark.usefixtures("no_noise")
class TestPrograms:
    def test_a_switch_takes_effect_after_its_cost_and_stalls(self):
        script = watch(serial(WORLD, work(COMPUTE, 1, 1)), (0, LOWER), switch_s=0.2)
        assert script.outcome.time_s == about(0.2 + STALL_S + 0.8 * 2.5, 1e-4)
        assert script.returns_s == about(0.0045, 1e-9)
        assert script.gpu.history == [(about(0.2), LOWER)]

    def test_switches_wait_for_each_other(self):
        script = watch(serial(WORLD, work(COMPUTE, 1)), (0, LOWER), (0.01, None), switch_s=0.2)
        assert script.gpu.history == [(about(0.2), LOWER), (about(0.4), None)]

    def test_queues_share_the_throughput(self):
        truth = at_fixed(LOW, Burst([work(COMPUTE, 1), work(MEMORY, 2)]))
        assert (truth.stock.time_s, truth.stock.energy_j) == (about(3), about(3 * STOCK_W, 0.1))
        assert truth.governed.time_s == about(3.25)

    def test_queues_side_by_side_each_draw_their_share(self):
        truth = at_fixed(LOW, Burst([work(COMPUTE, 1), work(MEMORY, 2)], side_by_side=True))
        assert truth.stock.energy_j == about(STOCK_W + (STOCK_W + STOCK_IDLE_W) / 2, 0.1)
        assert (truth.stock.time_s, truth.governed.time_s) == (about(2), about(2))

    def test_a_transfer_follows_no_clock(self):
        truth = at_fixed(LOW, Burst([[Loop([Transfer(0.001), call(COMPUTE, 0.001)], 1000)]]))
        assert (truth.stock.time_s, truth.governed.time_s) == (about(2), about(2.25))
        assert truth.stock.energy_j == about(STOCK_W + STOCK_IDLE_W, 0.1)

    def test_a_transfer_on_another_queue_hides_a_slower_kernel(self):
        queues = [work(COMPUTE, 1), [Loop([Transfer(1.5)])]]
        assert at_fixed(LOW, Burst(queues)).slowdown == about(0)
        assert at_fixed(LOWER, Burst(queues)).governed.time_s == about(2.5)

    @pytest.mark.parametrize("launch_s", [0.0005, 0.1])
    def test_gaps_count_in_wall_time_only(self, launch_s):
        truth = at_fixed(LOW, Burst([[Loop([call(COMPUTE, launch_s), Gap(launch_s)], round(2 / launch_s))]]))
        assert (truth.slowdown, truth.gpu_slowdown) == (about(0.125), about(0.25))
        assert truth.stock.energy_j == pytest.approx(2 * (STOCK_W + STOCK_IDLE_W), rel=0.002)
        assert truth.excess(0.05, "gpu") == about((2.5 - 0.1) / 2 - 1.05)

    def test_a_slower_gpu_costs_nothing_until_it_falls_behind_the_host(self):
        burst = Burst([work(COMPUTE, 1, 1e-4)], enqueue_s=2e-4)
        assert at_fixed(LOW, burst).governed.time_s == about(2)
        assert at_fixed(LOWER, burst).governed.time_s == about(2.5, 0.01)

    def test_requests_arrive_on_time_and_wait_their_turn(self):
        bursts = [Burst([work(COMPUTE, 0.4)], arrives_s=at_s) for at_s in (0, 0.45, 1.2)]
        truth = at_fixed(LOW, *bursts)
        assert list(truth.stock.ends_s) == about([0.4, 0.85, 1.6])
        assert list(truth.governed.ends_s) == about([0.5, 1.0, 1.7])

    def test_only_an_unlocked_gpu_falls_asleep(self):
        truth = at_fixed(TABLE.stock, Burst([work(MEMORY, 1)]), Burst([work(MEMORY, 1)], 10))
        assert truth.stock.energy_j == about(2 * STOCK_W + 0.25 * STOCK_IDLE_W + 9.75 * ASLEEP_W, 0.1)
        assert truth.saved_j == about(-9.75 * (STOCK_IDLE_W - ASLEEP_W), 0.1)

    def test_ranks_wait_for_the_slowest(self):
        program = Program(WORLD, [[Burst([work(COMPUTE, seconds)])] * 10 for seconds in (0.2, 0.1)], host_w=100)
        clocks = iter([None, LOW])
        truth = Truth(play(program, 0, 0, lambda gpu: gpu.lock(next(clocks))), play(program, 0, 0, None))
        assert truth.stock.energy_j == about(3 * STOCK_W + STOCK_IDLE_W + 4 * 100, 0.1)
        assert (truth.slowdown, truth.gpu_slowdown) == (about(0), about(0.25))
        assert truth.excess(0) < 0 < truth.excess(0.05, "gpu")
        assert truth.saved_by_gpu_j == [about(0), about(truth.saved_j)]

    def test_heat_raises_power_and_time(self):
        program = replace(serial(WORLD, work(COMPUTE, 200)), conditions=Conditions(heating=1))
        outcome = play(program, 0, 0, None)
        assert outcome.time_s == about(200 * 1.009, 0.1)
        assert outcome.energy_j / outcome.time_s == about(STOCK_W * 1.036, 0.5)

    def test_a_busy_host_stretches_gaps_most_at_first_and_wakes_late(self):
        bursts = [Burst([work(COMPUTE, 0.01, 0.01)], 0.01)] * 2000
        script = watch(Program(WORLD, [bursts], conditions=Conditions(host_load=1)), reads_every_s=0.1)
        gaps_s = script.outcome.starts_s[1:] - script.outcome.ends_s[:-1]
        assert gaps_s[:50].mean() > 0.023
        assert gaps_s[1000:].mean() == about(0.015, 0.002)
        assert 0.002 < max(script.read("late_s")) <= 0.008
        assert script.truth.slowdown == about(0, 1e-9)

    def test_another_job_takes_half_of_the_gpu(self):
        program = replace(serial(WORLD, work(COMPUTE, 3)), conditions=Conditions(shared_s=(1, 3)))
        script = watch(program, reads_every_s=0.8)
        assert script.outcome.time_s == about(4, 0.06)
        assert script.read("is_shared")[:4] == [False, True, True, False]


@pytest.mark.usefixtures("no_noise")
class TestLimit:
    def test_a_pause_earns_nothing_and_voids_what_was_saved_up(self):
        program = Program(WORLD, [[Burst([work(COMPUTE, 30)]), Burst([work(COMPUTE, 4)], 25)]])
        truth = watch(program, (50, LOW)).truth
        assert truth.slowdown == about(1 / 34)
        assert [truth.excess(0.05), truth.excess(0.05, "gpu")] == about([(5 - 0.1) / 4 - 1.05] * 2)

    def test_a_shorter_gap_earns_and_voids_nothing(self):
        program = Program(WORLD, [[Burst([work(COMPUTE, 30)]), Burst([work(COMPUTE, 4)], 0.9)]])
        assert watch(program, (30.5, LOW)).truth.excess(0.05) == about(0.9 / 34.9 - 0.05)

    def test_a_debt_outlives_a_pause(self):
        truth = at_fixed(LOW, *[Burst([work(COMPUTE, 0.4)], 2)] * 10)
        assert truth.excess(0.05) == about((5 - 0.1) / 4 - 1.05)

    def test_the_worst_moment_may_lie_inside_a_launch(self):
        truth = watch(serial(WORLD, work(COMPUTE, 100, 100)), (0, LOW), (2.5, None), switch_s=0).truth
        assert truth.slowdown == about(0.005)
        assert truth.excess(0.05) == about((2.5 - 0.1) / 2 - 1.05, 0.002)


class TestReadings:
    def test_power_the_counter_and_the_clock(self):
        program = Program(WORLD, [[Burst([work(COMPUTE, 10)]), Burst([work(COMPUTE, 1)], 2)]])
        script = watch(program, reads_every_s=0.01)
        assert script.read("power_w", 1, 9) == about([STOCK_W] * len(script.read("power_w", 1, 9)))
        assert (set(script.read("reached", 1, 9)), set(script.read("reached", 11, 11.5))) == ({TABLE.stock}, {LOWER})
        moves_j = [new - old for old, new in itertools.pairwise(script.read("counter_j", 1, 9)) if new != old]
        assert len(moves_j) == about(80, 1)
        assert fmean(moves_j) == about(0.1 * STOCK_W, 0.3)
        assert 0.02 < max(moves_j) / min(moves_j) - 1 < 0.15

    def test_memory_utilisation_follows_speed_late_and_in_whole_percents(self):
        busy = replace(COMPUTE, memory_utilisation=0.5)
        script = watch(serial(WORLD, work(busy, 4, 4)), (2, LOW), reads_every_s=0.01)
        assert set(script.read("memory_utilisation", 0.4, 2.005)) == {0.5}
        assert set(script.read("memory_utilisation", 2.41, 4)) == {0.4}

    def test_a_power_cap_lowers_the_clock_that_is_reached(self):
        world = WORLD.capped(0.8)
        script = watch(serial(world, work(world.apps[1], 1)), reads_every_s=0.3)
        assert script.read("reached")[0].core_mhz < TABLE.stock.core_mhz
        assert script.read("power_w")[0] <= 0.8 * STOCK_W


class TestShim:
    def test_a_process_introduces_itself_and_leaves(self):
        script, asked = Script(), settings_for(Policy("balanced", 0.02), 100, "gpu")
        calls = [call(MEMORY, 0.1), call(replace(COMPUTE, shares=None), 0.1)]
        play(serial(WORLD, [Loop(calls)]), 0, 0, script.on, asked)
        kinds = [type(message).__name__ for _, message, _ in script.heard]
        assert kinds[:4] + kinds[-2:] == ["Configure", "Device", "Build", "Build", "End", "Leave"]
        parsed = settings.parse(*script.heard[0][1].settings)
        assert (parsed.policy.cap, parsed.host_w, parsed.limit_on) == (0.02, 100, "gpu")
        sources = {message.id: following for _, message, following in script.heard if isinstance(message, wire.Build)}
        first, second = (slot for _, slot in script.told(wire.Slot))
        assert (json.loads(sources[first.program]), sources[second.program]) == ({"memory": MEMORY.shares}, b"")

    def test_only_long_and_untimed_launches_are_announced_and_the_rest_waits(self):
        script = watch(looped(WORLD, [call(MEMORY, 0.005), call(COMPUTE, 0.1)], 2.1))
        starts = script.told(wire.Start)
        assert Counter(start.slot for _, start in starts) == {0: 1, 1: 20}
        assert max(at_s - start.at_ns / 1e9 for at_s, start in starts) < 0.001
        waits_s = [at_s - end.end_ns / 1e9 for at_s, end in script.told(wire.End)]
        assert len(waits_s) == 40
        assert max(waits_s) < wire.BATCH_NS / 1e9 + 0.002

    def test_a_launch_that_outlasts_its_slot_is_announced_late(self):
        short = call(MEMORY, 0.005)
        script = watch(serial(WORLD, [Loop([short], 10), Loop([replace(short, stock_s=0.2)])]))
        at_s, start = script.told(wire.Start)[-1]
        assert (start.at_ns / 1e9, at_s) == (about(0.05), about(0.05 + wire.ANNOUNCED_NS / 1e9))
        assert len(script.told(wire.Slot)) == 1

    def test_short_launches_are_sampled_at_random_once_they_are_timed(self):
        ends = [end for _, end in watch(looped(WORLD, [call(MEMORY, 1e-4)], 5)).told(wire.End)]
        untimed = list(itertools.takewhile(lambda end: not end.bag, ends))
        assert len(untimed) == about(1e-4 / 3e-6, 2)
        work_ns = [1e5 * (end.bag[0][1] + 1) for end in ends[len(untimed) :]]
        assert [min(work_ns), fmean(work_ns), max(work_ns)] == pytest.approx(
            [share * wire.WATCH_EVERY_NS for share in (0.5, 1, 1.5)], rel=0.05
        )
        assert (ends[-9].start_ns - ends[-9].queued_ns) / 1e9 == about(QUEUE_DEPTH * 1e-4, 0.016)
        assert [end.more for end in ends[-2:]] == [True, False]

    def test_stamps_are_coarse_but_not_biased(self):
        ends = [end for _, end in watch(looped(WORLD, [Gap(0.001), call(MEMORY, 1e-4)], 20)).told(wire.End)]
        took_ns = [end.end_ns - end.start_ns for end in ends]
        assert {round(ns / wire.POLL_NS, 3) for ns in took_ns} == {0, 1}
        assert fmean(took_ns) == pytest.approx(1e5, rel=0.15)
        assert any(end.start_ns < end.queued_ns for end in ends)
        assert not any(end.more for end in ends)

    def test_launches_after_the_last_watched_one_are_reported_in_the_next_bag(self):
        one = call(MEMORY, 1e-4)
        script = watch(Program(WORLD, [[Burst([[Loop([one], 40)]]), Burst([[Loop([one])]], 2)]]))
        *before, (at_s, last) = script.told(wire.End)
        assert at_s > 2
        assert last.bag == ((0, 40 - len(before)),)

    def test_the_rules_can_be_changed(self):
        rules = ShimRules(always_watched_ns=1_000_000, sends_every_start=True)
        script = watch(looped(WORLD, [call(MEMORY, 0.002)], 1), rules=rules)
        assert len(script.told(wire.Start)) == len(script.told(wire.End)) == 500


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_reported_in_full_and_is_the_same_when_watched(name):
    program, scripts = SHAPES[name](WORLD, Random(0), 4), []
    outcome = play(program, 0.005, 1, lambda gpu: scripts.append(Script()) or scripts[-1].on(gpu))
    truth = Truth(outcome, play(program, 0.005, 1, None))
    assert (truth.saving, truth.slowdown, truth.gpu_slowdown) == about((0, 0, 0), 1e-9)
    assert max(truth.excess(0), truth.excess(0, "gpu")) < 0
    slots, unreported = [], Counter()
    for loop in (loop for burst in program.ranks[0] for queue in burst.queues for loop in queue):
        for one in (one for one in loop.body if isinstance(one, Call)):
            unreported[one.kernel, one.items] += loop.times
    for _, message, _ in scripts[0].heard:
        if isinstance(message, wire.Slot):
            assert message.id == len(slots)
            slots.append((message.name, *message.global_size))
        elif isinstance(message, wire.End):
            unreported.subtract({slots[slot]: count for slot, count in message.bag})
            unreported[slots[message.slot]] -= 1
    assert min(unreported.values()) >= 0
    assert unreported.total() <= 1.5 * wire.WATCH_EVERY_NS / wire.LEAST_COST_NS
    possible = baselines(program, 0.005)
    assert possible.oracle(GREENEST) + 1e-9 >= max(possible.oracle(BALANCED), possible.fixed(GREENEST).saving) - 1e-4
    assert possible.oracle(BALANCED) + 1e-9 >= possible.fixed(BALANCED).saving >= 0
    if isinstance(possible, Calculated):
        assert (outcome.energy_j, outcome.time_s) == pytest.approx((possible.stock_j, possible.stock_s), rel=0.03)


def test_the_oracle_is_the_best_of_all_schedules():
    launches = [(MEMORY, 3), (COMPUTE, 5), (MEMORY, 0.02)]
    program = serial(WORLD, [Loop([call(app, stock_s) for app, stock_s in launches])])

    def saving(schedule):
        stalls_j = sum(STALL_S * WORLD.idle_w[new] for old, new in itertools.pairwise(schedule) if old != new)
        work_j = sum(s * app.energy_j[i] for (app, s), i in zip(launches, schedule, strict=True))
        return 1 - (stalls_j + work_j) / (8.02 * STOCK_W)

    def time_s(schedule):
        work_s = sum(s * app.time_s[i] for (app, s), i in zip(launches, schedule, strict=True))
        return work_s + STALL_S * sum(old != new for old, new in itertools.pairwise(schedule))

    schedules = list(itertools.product(range(len(TABLE.pairs)), repeat=3))
    assert Calculated(program, 0.005).oracle(GREENEST) == pytest.approx(max(map(saving, schedules)))
    held = [one for one in schedules if one[1] == one[2]]  # the last launch is shorter than this switch
    assert Calculated(program, 0.2).oracle(GREENEST) == pytest.approx(max(map(saving, held)))
    within_limit = max(saving(one) for one in schedules if time_s(one) <= 1.05 * 8.02 + 0.1)
    assert within_limit <= Calculated(program, 0.005).oracle(BALANCED) < within_limit + 0.02


@pytest.mark.parametrize("policy", [GREENEST, BALANCED])
def test_played_baselines_agree_with_calculated_ones(policy):
    program = looped(WORLD, [call(MEMORY, 0.002), call(COMPUTE, 0.002), Gap(0.001)], 5)
    played, calculated = Played(program), Calculated(program, 0.005)
    assert played.fixed(policy).saving == about(calculated.fixed(policy).saving, 0.002)
    assert played.oracle(policy) == about(calculated.oracle(policy), 0.005)
