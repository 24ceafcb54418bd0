"""The forecast, on curves whose best choice is known, and against what the governor then saves."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest
from replay import governed
from replayed import BALANCED, Played, loop
from virtual import shapes, unlike
from virtual.synthetic import COMPUTE, MEMORY, TABLE, WORLD

from clfreq.model.curve import Curve
from clfreq.model.forecast import REACHED, REACHED_UNDER_A_LIMIT, Goal, Part, forecast

HOURS = 1e4


def part(app, **more):
    curve = Curve(TABLE, 1 / np.array(app.time_s), np.array(app.energy_j) / app.energy_j[-1], "trained")
    return Part(
        curve, np.ones(len(TABLE.pairs), bool), **{"busy_s": HOURS, "gaps_s": 0, "busy_w": 100, "idle_w": 0} | more
    )


def test_with_no_doubt_it_is_most_of_the_best_saving():
    found, best = forecast([part(MEMORY)], Goal(None)), 1 - min(MEMORY.energy_j) / MEMORY.energy_j[-1]
    assert found.saved_j == pytest.approx(REACHED * best * 100 * HOURS, rel=0.01)
    assert found.least_j < found.saved_j < found.most_j
    assert forecast([part(MEMORY, busy_s=0.1)], Goal(None)).saved_j < 0.1 * best * 100 * 0.1


def test_a_limit_is_shared_and_gaps_and_a_waiting_gpu_add_to_it():
    def saved_j(*parts, **goal):
        return forecast(parts, Goal(0.05, **goal)).saved_j

    alone = forecast([part(COMPUTE)], Goal(0.05))
    assert alone.slowdown == pytest.approx(0.05 * REACHED_UNDER_A_LIMIT, rel=0.01)
    assert saved_j(part(COMPUTE), part(MEMORY)) > 1.02 * (alone.saved_j + saved_j(part(MEMORY)))
    assert saved_j(part(COMPUTE, gaps_s=HOURS)) > 1.5 * alone.saved_j
    assert saved_j(part(COMPUTE, gaps_s=HOURS), limits_gpu_alone=True) == pytest.approx(alone.saved_j, rel=0.05)
    assert saved_j(part(COMPUTE, duty=0.5)) > 3 * alone.saved_j
    assert saved_j(part(COMPUTE), host_w=1000) == 0


def test_it_tells_a_memory_bound_job_from_a_compute_bound_one_and_counts_a_pause():
    def expected(program):
        return governed.run(program, BALANCED, 0.005, 1, mode="observe").reports[0]["gpus"][0]["forecast"]["balanced"]

    memory, compute = (expected(loop(5, (app, 0.01))) for app in (MEMORY, COMPUTE))
    assert memory["saving"] > compute["saving"] > 0 and memory["interval"][0] <= 0  # no sweep has this GPU
    paused = shapes.after_a_pause(replace(WORLD, apps=[MEMORY]), Random(0), 5, pause_s=100)
    assert 0 < expected(paused)["saving"] < 0.6 * memory["saving"]


@pytest.mark.parametrize("world", unlike.worlds()[:-1], ids=lambda world: world.name)
def test_a_gpu_unlike_any_in_training_is_learned_within_the_limit(world):
    played = Played(shapes.looped(world, [shapes.call(world.apps[1], 0.02)], 20), BALANCED, 0.05)
    assert played.excess <= 0.01 and played.saving > max(0.5 * played.baselines.oracle(BALANCED) - 0.01, -0.01)
    assert played.kernels["stencil"]["predicted"]["basis"] == "extrapolated"
    if world.sensor == "none":
        assert (played.gpu["energy_j"], played.gpu["saved_j"], played.gpu["saving"]["basis"]) == (None, 0, "predicted")
