"""The replay benchmark: its runs of the real governor, and its figures."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from replay import page, show, suite
from replay.figures import figures, over_seeds, promises
from replay.results import FIRST, GEEPAFS, OTHER_LIMITS, POLICIES, RUNS, Result, Run
from virtual import Truth, play, shapes
from virtual.baselines import baselines, play_fixed, play_single_clock, single_clock
from virtual.geepafs import play_geepafs
from virtual.synthetic import COMPUTE, MEMORY, TABLE, WORLD

GREENEST, BALANCED = POLICIES
SHAPES = ("alternating, long", "barriers", "two queues, sharing", "25 s pause")


@pytest.fixture(scope="module")
def results():
    found = {}
    for job in suite.jobs([WORLD], 0, seconds=10, names=SHAPES):
        if job.part != "lookahead" or job.name == "alternating, long":
            found.setdefault(job.part, []).extend(job.results())
    return found


def test_each_stream_is_run_under_every_request(results):
    made = [(result.shape, result.request, tuple(result.runs)) for result in results["streams"]]
    wanted = [(request, RUNS) for request in POLICIES] + [(request, (FIRST,)) for request in OTHER_LIMITS]
    assert made == [(shape, *one) for shape in SHAPES for one in wanted]


def test_every_run_keeps_its_limit_and_lies_between_stock_and_the_oracle(results):
    for result in (result for part in results.values() for result in part):
        for name, run in result.runs.items():
            which = f"{result.shape}, {result.request.name}, {name}"
            assert not run.is_over_limit, which
            assert run.saving > -0.01, which
            if result.oracle is not None and result.shape != "two queues, sharing":  # there it is no bound
                fixed = result.rivals.get("fixed", run)  # not run against GEEPAFS
                assert max(run.saving, fixed.saving) <= result.oracle + 0.002, which


def test_every_stream_saves_under_greenest(results):
    for result in (result for result in results["streams"] if result.request.name == "greenest"):
        assert min(run.saving for run in result.runs.values()) > 0.5 * result.oracle > 0, result.shape


def test_the_best_fixed_clock_is_within_the_limit_of_a_short_run():
    (job,) = suite.jobs([replace(WORLD, apps=[COMPUTE])], 0, seconds=2, parts=["streams"], names=["short kernels"])
    fixed = figures({"streams": job.results()})["all"]["balanced"]["fixed"]
    assert fixed["slowdown"] > 0.06
    assert fixed["over_cap"] == 0


def test_a_job_is_the_same_whatever_is_run_beside_it():
    (alone,) = suite.jobs([WORLD], 3, parts=["streams"], names=["requests"])
    assert replace(alone, requests=POLICIES + OTHER_LIMITS) in suite.jobs([WORLD], 3)


def test_reports_are_judged_over_all_ranks():
    one_rank = shapes.looped(WORLD, [shapes.call(COMPUTE, 0.1)], 10)
    program = replace(one_rank, ranks=one_rank.ranks * 2)
    truth = Truth(play_fixed(program, TABLE.nearest(1200)), play(program, 0, 0, None))
    half_j = truth.saved_j / 2

    def judged(*ranks):
        keys = "slowdown", "saved_interval_j"
        return Run.of(truth, [{"gpus": [dict(zip(keys, rank, strict=True))]} for rank in ranks], BALANCED)

    runs = {
        "right": judged((0.1, [half_j - 9, half_j - 3]), (0.245, [half_j + 1, half_j + 4])),
        "too fast": judged((0.1, [half_j - 1, half_j + 1]), (0.235, [half_j - 1, half_j + 1])),
        "too thrifty": judged((0.25, [half_j + 1, half_j + 2]), (0.25, [half_j, half_j + 2])),
        "silent": judged((0.25, [0, 1e9]), (None, None)),
    }
    assert [run.slowdown_is_right for run in runs.values()] == [True, False, True, False]
    assert [run.interval_holds for run in runs.values()] == [True, True, False, False]
    shares = promises([Result("a shape", "a GPU", True, 0.005, 0, BALANCED, runs, {}, None)])
    assert [shares[key] for key in ("over_limit", "slowdown_is_right", "interval_holds", "both")] == [1, 0.5, 0.5, 0.25]
    assert shares["worst_excess"] == pytest.approx(0.25 - 0.01 - 0.05, abs=0.001)


def test_figures_agree_with_the_records_of_the_runs(results):
    records = json.loads(json.dumps([record for result in results["streams"] for record in result.records()]))
    found = figures(results)
    assert found["promises"]["all"]["runs"] == len(records) == 7 * len(SHAPES)
    for key, names in (("all", SHAPES), ("basic", SHAPES[:2])):
        for run in RUNS:
            chosen = [r for r in records if r["shape"] in names and (r["policy"], r["run"]) == ("greenest", run)]
            assert found[key]["greenest"][run]["saving"] == pytest.approx(sum(r["saving"] for r in chosen) / len(names))


def test_figures_are_shown_and_plotted(results, tmp_path, capsys):
    found = figures(results)
    show.tables({**found, "quick_kernels": suite.cost([WORLD], 0)})
    printed = capsys.readouterr().out
    for words in (
        *SHAPES,
        "balanced, 15%",
        "dcrbm",
        "of a core",
        "Ratio of savings",
        f"{found['all']['balanced'][FIRST]['saving']:.1%}",
    ):
        assert words in printed
    show.tables(figures({"single": results["single"]}))
    assert "single launches" in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    show.plot(found, tmp_path / "replay.png")
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")


def against_stock(program, outcome):
    return Truth(outcome, play(program, 0, 0, None))


def geepafs(program, limit, is_exact, switch_s=0.005):
    return against_stock(program, play_geepafs(program, limit, switch_s, 0, is_exact))


@pytest.mark.parametrize("switch_s", suite.SWITCHES_S)
def test_geepafs_probes_four_clocks_and_back_every_15_s(switch_s):
    program = shapes.looped(WORLD, [shapes.call(MEMORY, 0.1)], 20)
    history = geepafs(program, 0.05, True, switch_s).governed.gpus[0].history
    assert [clocks and clocks.core_mhz for _, clocks in history[:7]] == [960, 1140, 1320, None, 1320, 1140, 960]
    assert [at_s - history[0][0] for at_s, _ in history[1:7]] == pytest.approx([0.2, 0.4, 0.6, 1, 1.2, 1.4], abs=0.003)
    assert next(at_s for at_s, _ in history if at_s > 3) == pytest.approx(15.25 + switch_s, abs=0.003)


@pytest.mark.parametrize("is_exact", [False, True])
def test_geepafs_nearly_matches_the_oracle_on_a_steady_memory_bound_program(is_exact):
    program = shapes.looped(WORLD, [shapes.call(MEMORY, 0.1)], 25)
    truth = geepafs(program, 0.05, is_exact)
    assert truth.saving > 0.85 * baselines(program, 0.005).oracle(BALANCED.policy)
    assert truth.slowdown < 0.05


@pytest.mark.parametrize("memory_utilisation", [0.0, 0.3])
def test_geepafs_chooses_within_its_limit_and_pays_for_its_probes_on_top(memory_utilisation):
    program = shapes.looped(WORLD, [shapes.call(replace(COMPUTE, memory_utilisation=memory_utilisation), 0.1)], 25)
    truth = geepafs(program, 0.05, True)
    assert truth.governed.gpus[0].history[-1][1].core_mhz == 1440  # 4.2% slower; the next is 8.7%
    assert 0.05 < truth.slowdown < 0.07
    assert geepafs(program, None, True).saving > truth.saving > 0


def test_the_single_clock_keeps_the_limit_on_average_and_lets_an_idle_gpu_sleep():
    assert single_clock(TABLE, [COMPUTE], 0.05).core_mhz == 1440
    clocks = single_clock(TABLE, WORLD.apps, 0.05)
    assert clocks.core_mhz == 1380  # 8.7% for one, and nothing for the other
    program = shapes.SHAPES["600 s pause"](WORLD, Random(0), 15)
    slept, locked = (against_stock(program, run(program, clocks, 0)) for run in (play_single_clock, play_fixed))
    assert slept.saving > 0 > locked.saving


def test_against_geepafs_the_limit_is_the_slowdown_that_it_caused(results):
    assert [result.request.name for result in results["peer"]] == list(GEEPAFS)
    for result in results["peer"]:
        peer, row = result.rivals[result.request.name], figures(results)["peer"]["phased"][result.request.name]
        assert result.request.policy.cap == peer.slowdown > 0
        assert row["ratio"] == pytest.approx(result.runs[FIRST].saving / peer.saving)
        assert row["slowdown"] == result.runs[FIRST].slowdown


def test_seeds_are_averaged_counted_and_ranged(results):
    one, other = (figures({"streams": some}) for some in (results["streams"][:5], results["streams"][5:10]))
    found = over_seeds({"1": one, "2": other})
    mean, *each = (some["basic"]["balanced"][FIRST] for some in (found, one, other))
    shares = sorted(some["share"] for some in each)
    assert mean["share"] == pytest.approx(sum(shares) / 2)
    assert mean["worst_slowdown"] == max(some["worst_slowdown"] for some in each)
    assert found["basic"]["balanced"]["runs"] == 2
    row = f"`balanced`, first run, basic shapes | {mean['share']:.1%} | {shares[0]:.1%} | {shares[1]:.1%} |"
    assert row in page.markdown(found)


def test_the_command_prints_the_tables_of_the_page_from_kept_figures(results, tmp_path):
    def replay(*files):
        command = [sys.executable, Path(suite.__file__).parent, "--markdown", "--load", *files]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)

    for part, some in results.items():
        (tmp_path / part).write_text(json.dumps(over_seeds({"0": figures({part: some})})))
    printed = replay(*results).stdout
    assert printed == page.markdown(over_seeds({"0": figures(results)})) + "\n"
    for words in ("| GEEPAFS's method, exact readings |", "| Paper's model", "| phased | exact | 1 |", "| `dcrbm` |"):
        assert words in printed
    (tmp_path / "other").write_text("[]")
    assert replay("other").stderr == "replay: other is not what --json prints\n"
