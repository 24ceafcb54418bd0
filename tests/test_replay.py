"""The replay benchmark: its runs of the real governor, and its figures."""

import json
from dataclasses import replace

import pytest
from replay import show, suite
from replay.figures import figures, promises
from replay.results import FIRST, OTHER_LIMITS, POLICIES, RUNS, Result, Run
from virtual import Truth, play, shapes
from virtual.baselines import play_fixed
from virtual.synthetic import COMPUTE, TABLE, WORLD

BALANCED = POLICIES[1]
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
                assert max(run.saving, result.rivals["fixed"].saving) <= result.oracle + 0.002, which


def test_every_stream_saves_under_greenest(results):
    for result in (result for result in results["streams"] if result.request.name == "greenest"):
        assert min(run.saving for run in result.runs.values()) > 0.5 * result.oracle > 0, result.shape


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
    for words in (*SHAPES, "balanced, 15%", "dcrbm", "of a core", f"{found['all']['balanced'][FIRST]['saving']:.1%}"):
        assert words in printed
    show.tables(figures({"single": results["single"]}))
    assert "single launches" in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    show.plot(found, tmp_path / "replay.png")
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
