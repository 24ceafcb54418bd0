import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from made_up import write_programs, write_sweep
from support import SLOW

from clfreq.cli import main
from clfreq.model import default
from clfreq.model.curve import Curve
from clfreq.training import evaluation, scoring, validation
from clfreq.training.sweeps import read_sweep, read_sweeps

SWEEPS = Path(__file__).parents[2] / "shared" / "sweeps"


@pytest.fixture
def folder(tmp_path):
    return write_sweep(tmp_path / "sweep", micro=5, apps=4)


def test_every_table_and_the_plot(folder, tmp_path, capsys):
    pytest.importorskip("imblearn")
    pytest.importorskip("matplotlib")
    assert main(["evaluate", str(folder), "--json", "--plot", str(tmp_path / "fronts.svg")]) == 0
    tables = json.loads(capsys.readouterr().out)
    results = {(row["model"], row["given"]): row for row in tables["results"]}
    assert results["default", "probed"]["speedup_error"] < results["blind", "nothing"]["speedup_error"] / 4
    assert results["paper", "shares"]["speedup_held"] is None
    assert {row["mem_mhz"] for row in tables["by_memory_clock"]} == {1000, 3000}
    assert [row["regressor"] for row in tables["alternatives"]] == ["SVR", "OLS", "LASSO", "polynomial"]
    assert len({(row["smote"], row["rule"]) for row in tables["lowest_memory_clock"]}) == 4
    assert "measured front" in (tmp_path / "fronts.svg").read_text()


def test_without_the_extras(folder, tmp_path, monkeypatch, capfd):
    for module in ("sklearn.svm", "sklearn.linear_model", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["evaluate", str(folder), "--model", "paper"]) == 0
    out, err = capfd.readouterr()
    assert "captured" in out and "clfreq[train]" in err
    assert main(["evaluate", str(folder), "--plot", str(tmp_path / "fronts.png")]) == 2
    assert capfd.readouterr().err == "clfreq: this needs matplotlib: pip install 'clfreq[plot]'\n"


def test_a_model_file_is_scored_only_on_what_it_has_not_seen(folder, tmp_path, capfd):
    model = str(tmp_path / "m.npz")
    main(["train", str(folder), "--output", model])
    assert main(["evaluate", str(folder), "--model", model]) == 2
    assert "was fitted to every one" in capfd.readouterr().err
    assert main(["evaluate", str(write_sweep(tmp_path / "more", apps=6)), "--model", model, "--json"]) == 0
    assert {row["applications"] for row in json.loads(capfd.readouterr().out)["results"]} == {2}


def test_an_applications_own_rows_do_not_reach_its_model(folder):
    sweep = read_sweep(folder)
    spoiled = [replace(row, time_ms=row.time_ms * (1 + i)) for i, row in enumerate(sweep.measurements["app-b"])]
    other = replace(sweep, measurements={**sweep.measurements, "app-b": spoiled})

    def speedups(data, name):
        return validation.HeldOut([data]).with_gpu(data, name).predict(sweep.workloads[0].evidence, data.table).speedup

    assert np.array_equal(speedups(sweep, "app-b"), speedups(other, "app-b"))
    assert not np.array_equal(speedups(sweep, "app-a"), speedups(other, "app-a"))
    assert not any("hotspot" in chip.families for chip in validation.HeldOut([sweep]).with_gpu(sweep, "hotspot").chips)


def test_whole_programs_are_scored_apart(folder, tmp_path, capsys):
    programs = write_programs(tmp_path / "programs", apps=3)
    assert main(["evaluate", str(programs), "--json"]) == 0
    rows = {(row["workloads"], row["given"]): row for row in json.loads(capsys.readouterr().out)["results"]}
    assert rows["programs", "probed"]["speedup_error"] < rows["programs", "nothing"]["speedup_error"] / 2
    sweeps = read_sweeps([folder, programs])
    probed = [run for run in evaluation.runs(sweeps, "default") if run.given == "probed"]
    assert [(run.labels["workloads"], len(run.trials)) for run in probed] == [("kernels", 4), ("programs", 3)]


def test_no_embedded_gpu_keeps_a_family_that_is_left_out():
    def families(model):
        return {name for chip in model.chips for name in chip.families}

    left_out = {"amber", "blackscholes"}
    assert left_out <= families(default.embedded())
    assert left_out.isdisjoint(families(validation.HeldOut([]).embedded(left_out)))


def test_the_terms_at_their_extremes(folder):
    cases = scoring.cases(read_sweep(folder))
    table = cases[0].sweep.table
    perfect = [scoring.Trial(case, Curve(table, case.speedup, case.energy, "trained")) for case in cases]
    scores = scoring.summary(perfect)
    assert [scores[key] for key in ("speedup_error", "captured", "balanced", "wasted", "too_slow")] == [0, 1, 1, 0, 0]
    assert scoring.front_summary(perfect)["coverage_difference"] == 0
    assert [table.pairs[i] for i in cases[0].probes()] == [(1500, 1000), (1100, 3000), (1500, 3000)]
    stream = cases[-1]
    wrong = [scoring.Trial(stream, Curve(table, np.ones(20), np.linspace(0.5, 1, 20), "trained"))]
    assert (scoring.summary(wrong)["wasted"], scoring.summary(wrong)["too_slow"]) == (1, 1)
    assert scoring.front_summary(wrong)["coverage_difference"] > 0.5


@pytest.mark.skipif(not SWEEPS.is_dir(), reason="needs the measured sweeps in ../shared")
@SLOW
def test_accuracy_on_measured_sweeps():
    runs = evaluation.runs(read_sweeps([SWEEPS]), "default")
    scores = {(run.model, run.given): scoring.summary(run.trials) for run in runs}
    unrun, probed, new_gpu = (scores["default", given] for given in ("shares", "probed", "probed, GPU left out"))
    assert unrun["captured"] > 0.45 > scores["paper", "shares"]["captured"] and unrun["wasted"] < 0.1
    assert probed["speedup_error"] <= 0.03 and probed["energy_error"] <= 0.04
    assert probed["captured"] >= 0.88 and probed["balanced"] >= 0.85 and probed["too_slow"] <= 0.03
    assert new_gpu["captured"] >= 0.8 and new_gpu["too_slow"] <= 0.05
    assert all(0.85 <= row[key] <= 0.95 for row in (probed, new_gpu) for key in ("speedup_held", "energy_held"))
    blank, counted = (scores["default", given] for given in ("no reading", "DRAM, power"))
    assert counted["speedup_error"] < 0.8 * blank["speedup_error"] and 0.85 <= counted["speedup_held"] <= 0.95


@pytest.mark.skipif(not SWEEPS.is_dir(), reason="needs the measured sweeps in ../shared")
def test_accuracy_on_whole_programs():
    sweeps = read_sweeps([SWEEPS.with_name("programs")])
    held_out, cases = validation.HeldOut(sweeps), [case for sweep in sweeps for case in scoring.cases(sweep)]
    scores = scoring.summary([validation.trial(held_out.with_gpu(c.sweep, c.name), c, "probed") for c in cases])
    assert scores["captured"] >= 0.9 and scores["balanced"] >= 0.84 and scores["energy_error"] <= 0.04


@pytest.mark.skipif(not SWEEPS.is_dir(), reason="needs the measured sweeps in ../shared")
def test_the_energy_interval_holds_before_any_measurement():
    sweeps = read_sweeps([SWEEPS / "a100-sxm4", SWEEPS / "gtx-1080-ti"])
    held_out, cases = validation.HeldOut(sweeps), [case for sweep in sweeps for case in scoring.cases(sweep)]
    trials = [validation.trial(held_out.with_gpu(case.sweep, case.name), case, validation.FEATURES) for case in cases]
    assert 0.83 <= scoring.summary(trials)["energy_held"] <= 0.95
