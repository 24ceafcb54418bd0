"""The replay benchmark itself: its GPU, its imitation of the shim, and its baselines."""

import itertools
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from clfreq.core.policy import Policy

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from replay import shapes, show, suite
from replay.baselines import Baselines
from replay.device import STALL_S, Device, Driver, play
from replay.stream import Stream
from replay.synthetic import COMPUTE, MEMORY, TABLE, WORLD

GREENEST = Policy("greenest")


@pytest.mark.parametrize("name", shapes.SHAPES)
def test_a_played_stream_agrees_with_the_calculated_one(name):
    stream = shapes.SHAPES[name](WORLD, Random(0), 4)
    played = play(stream, [Device(stream.world, 0.005, Driver(), 0) for _ in stream.ranks])
    assert played == pytest.approx(Baselines(stream, 0.005).stock, rel=0.005)
    reported = Counter()
    for step in stream.steps[0]:
        reported.update(dict(step.bag))
        reported[step.call] += 1
        assert all(call.stock_s < 0.002 for call, _ in step.bag)
    assert reported == Counter(call for call, _ in stream.ranks[0])


def test_a_switch_takes_effect_after_its_cost_and_stalls():
    device = Device(WORLD, 0.2, Driver(), 0)
    device.ask(TABLE.pairs[0])
    outcome = play(Stream(WORLD, [[(shapes.call(COMPUTE, 1), 0)]]), [device])
    assert outcome.time_s == pytest.approx(0.2 + STALL_S + 0.8 * COMPUTE.time_s[0])


def test_the_oracle_is_the_best_of_all_schedules():
    launches = [(MEMORY, 0.3), (COMPUTE, 0.5), (MEMORY, 0.02)]
    stream = Stream(WORLD, [[(shapes.call(app, stock_s), 0) for app, stock_s in launches]])

    def energy_j(schedule):
        stalls_j = sum(STALL_S * WORLD.idle_w[new] for old, new in itertools.pairwise(schedule) if old != new)
        return stalls_j + sum(s * app.energy_j[i] for (app, s), i in zip(launches, schedule, strict=True))

    def time_s(schedule):
        work_s = sum(s * app.time_s[i] for (app, s), i in zip(launches, schedule, strict=True))
        return work_s + STALL_S * sum(old != new for old, new in itertools.pairwise(schedule))

    schedules = list(itertools.product(range(len(TABLE.pairs)), repeat=3))
    assert Baselines(stream, 0.005).oracle_j(GREENEST) == pytest.approx(min(map(energy_j, schedules)))
    held = [one for one in schedules if one[1] == one[2]]  # the last launch is shorter than this switch
    assert Baselines(stream, 0.2).oracle_j(GREENEST) == pytest.approx(min(map(energy_j, held)))
    capped_j = min(energy_j(one) for one in schedules if time_s(one) <= 1.05 * 0.82)
    assert 0.98 * capped_j < Baselines(stream, 0.005).oracle_j(Policy("balanced")) <= capped_j


def test_figures_are_shown_and_plotted(tmp_path, capsys):
    stream = shapes.looped(WORLD, [(shapes.call(app, 0.2), 0) for app in WORLD.apps], 4)
    results = list(suite.compare("a shape", stream, 0.05, 0))
    assert all(max(result.saving, key=result.saving.get) == "oracle" for result in results[:1])
    lookahead = list(suite.compare_lookaheads("a shape", stream, 0.05, 0))
    figures = suite.figures({"streams": results, "single": results, "lookahead": lookahead})
    show.tables({**figures, "quick_kernels": suite.quick_kernels([WORLD], 0)})
    assert f"{results[0].saving['first run']:.1%}" in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    show.plot(figures, tmp_path / "replay.png")
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
