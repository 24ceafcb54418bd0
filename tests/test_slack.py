"""Ranks on virtual GPUs: those that wait for others run slower, and the job keeps its limit."""

from random import Random

import pytest
from replayed import BALANCED, Played
from virtual import shapes
from virtual.program import Burst, Loop, Program
from virtual.synthetic import COMPUTE, WORLD

from clfreq.governor.measure.meetings import LONGEST_PERIOD_S, Calendar
from clfreq.governor.measure.rounds import Beat, rounds_in

POINT, ROUND_S = 0.01, 0.08


def ranks(*loads, host_s=0.001, seconds=24):
    """Each rank's loads are its shares of the parts of a round, after each of which they all meet."""
    parts = [[Burst([[Loop([shapes.call(COMPUTE, 0.004)], round(20 * one))]], host_s) for one in own] for own in loads]
    round_s = sum(ROUND_S * max(part) + host_s for part in zip(*loads, strict=True))
    return Program(WORLD, [own * round(seconds / round_s) for own in parts])


def gpu_slowdowns(played):
    pairs = zip(played.run.outcome.gpus, played.truth.stock.gpus, strict=True)
    return [gpu.busy_s[-1] / stock.busy_s[-1] - 1 for gpu, stock in pairs]


@pytest.mark.parametrize("host_s", [0.001, 0.008])
def test_a_light_rank_gives_up_its_slack_and_the_reports_are_true(host_s):
    played = Played(ranks([1], [0.75], host_s=host_s), BALANCED)
    heavy, light = gpu_slowdowns(played)
    assert played.excess <= 0 and heavy < 0.05 and light > 0.07  # which is beyond the limit
    found = [report["gpus"][0] for report in played.run.reports]
    assert max(gpu["slowdown"] for gpu in found) == pytest.approx(played.slowdown, abs=POINT)
    assert sum(gpu["saved_j"] for gpu in found) == pytest.approx(played.truth.saved_j, rel=0.15)


@pytest.mark.parametrize(
    ("loads", "host_s"),
    [
        pytest.param([[1], [1]], 0.03, id="equal ranks that communicate"),
        pytest.param([[1, 0.05], [0.05, 1]], 0.001, id="ranks that take turns"),
        pytest.param([[1, 0.5], [0.5, 1]], 0.001, id="ranks that are the slowest in turn"),
    ],
)
def test_gaps_that_are_no_slack_are_not_spent(loads, host_s):
    played = Played(ranks(*loads, host_s=host_s), BALANCED)
    assert played.excess <= POINT / 2 and played.saving > 0.02


def test_slack_is_given_back_when_the_heavy_rank_gets_lighter():
    before, after = ranks([1], [0.75], seconds=20), ranks([0.75], [0.75], seconds=30)
    program = Program(WORLD, [[*first, *then] for first, then in zip(before.ranks, after.ranks, strict=True)])
    played = Played(program, BALANCED)
    assert played.slowdown < 0.05 and played.excess <= 0


def test_ranks_whose_clocks_disagree_miss_each_other_and_keep_the_limit():
    assert Played(ranks([1], [0.9], seconds=40), BALANCED, clocks_differ_s=1.5).excess < POINT


def test_a_limit_on_the_gpu_leaves_slack_alone():
    assert max(gpu_slowdowns(Played(ranks([1], [0.75], seconds=12), BALANCED, limit_on="gpu"))) < 0.05


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_comes_to_every_meeting_of_one_that_began_earlier(seed):
    random = Random(seed)
    wall_s, age_s = random.uniform(0, 2e9), 10 ** random.uniform(0, 4)
    one, other = Calendar(50, wall_s - 50), Calendar(7 + random.uniform(0, age_s / 2), wall_s - 7)
    meeting = one.meeting(50 + age_s)
    assert age_s < meeting.end_s - 50 <= age_s + LONGEST_PERIOD_S + 2
    assert other.meeting(meeting.start_s - 43).end_s == pytest.approx(meeting.end_s - 43)


def test_two_barriers_close_together_are_not_taken_for_a_whole_round():
    assert rounds_in([Beat(0.3, 0.02, 0.32), Beat(0.01, 0.02, 0.35)], 0, 0.8) == []
    assert rounds_in([Beat(0.1, 0.02, 0.12), Beat(0.2, 0.001, 0.32), Beat(0.2, 0.02, 0.54)], 0, 0.8) == [(0.4, 0.021)]
