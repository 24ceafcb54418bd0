"""``clfreq activity``. In the sample trace, a miss and a rise in power come six cycles after each load."""

import gzip
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from support import SLOW

from clfreq.cli import main
from clfreq.model import store

SAMPLES = Path(__file__).with_name("samples")
TRACE, MODEL = SAMPLES / "activity-trace.csv", SAMPLES / "activity-model-1.npz"
TEXT = TRACE.read_text()
SHARED = Path(__file__).parents[2] / "shared" / "activity"
QUICK = ("--window", 4, "--history", 6, "--epochs", 6, "--objective", "discriminative")


@pytest.fixture
def cli(capfd):
    def call(*args, status=0):
        assert main(["activity", *map(str, args)]) == status
        out, call.err = capfd.readouterr()
        return json.loads(out) if "--json" in args else out

    return call


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "trace.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def by_model(report, **keys):
    return {row["model"]: row for row in report["results"] if keys.items() <= row.items()}


def with_misses(rows, misses):
    return "op_a,miss_x\n" + "".join(f"{row % 2},{int(row in misses)}\n" for row in range(rows))


def test_evaluate_prints_the_papers_table(cli):
    pytest.importorskip("sklearn")
    report = cli("evaluate", TRACE, "--window", 4, "--epochs", 6, "--json")
    assert (report["format"], report["train_rows"], report["test_rows"]) == (1, 280, 400 - 280 - 4 - 4)
    assert report["inputs"] == ["op_add", "op_ld_global", "op_mul"]
    mcc = {(row["model"], row["objective"], row["history"]): row["mcc"] for row in report["results"]}
    assert len(mcc) == 2 * 3 + 2 + 3 + 1
    assert min(mcc["count-dcrbm", "discriminative", 10], mcc["count-dcrbm", "cd", 10], mcc["logistic", None, 10]) > 0.8
    assert max(mcc["count-dcrbm", "discriminative", 1], mcc["svm-rbf", None, 0], mcc["svm-poly", None, 0]) < 0.4
    assert "training: 100%" in cli.err


def test_labels_gap_and_scores_by_hand(cli, saved):
    """Rows 72 to 97 are tested. The miss at 80 makes 78 to 80 true, and the one at 82 adds 81 and 82."""
    trace = saved(with_misses(100, {10, 80, 82}))
    row = by_model(cli("evaluate", trace, *QUICK, "--window", 2, "--json"))["persistence"]  # says 81 to 84
    hits, false_alarms, missed, quiet = 2, 2, 3, 19
    assert row["mcc"] == pytest.approx((hits * quiet - false_alarms * missed) / (4 * 5 * 21 * 22) ** 0.5)
    assert (row["f1"], row["accuracy"]) == pytest.approx((4 / 9, 21 / 26))


def test_the_test_part_does_not_shape_the_model(cli, saved):
    """With the test part's labels turned over, the same predictions have the opposite MCC."""
    lines = TEXT.splitlines()
    turned = lines[:281] + [line[:-1] + str(1 - int(line[-1])) for line in lines[281:]]
    first, second = (
        by_model(cli("evaluate", saved("\n".join(text)), *QUICK, "--window", 0, "--history", 6, "--json"))
        for text in (lines, turned)
    )
    assert first["count-dcrbm"]["mcc"] > 0.5
    for name in first.keys() - {"persistence"}:
        assert first[name]["mcc"] == pytest.approx(-second[name]["mcc"])


def test_each_launch_can_be_split(cli):
    report = cli("evaluate", TRACE, *QUICK, "--split", "kernel", "--json")
    assert (report["train_rows"], report["test_rows"]) == (2 * 140, 2 * 56 - 4)


def test_past_misses_are_reported_apart(cli, saved):
    trace = saved(with_misses(1200, {row for row in range(1200) if row // 50 % 2}))
    report = cli("evaluate", trace, *QUICK, "--past-misses", "--json")
    blind, seeing = (by_model(report, past_misses=past)["count-dcrbm"]["mcc"] for past in (False, True))
    assert blind < 0.2 and 0.7 < seeing < 0.99  # nothing announces the start of a run of misses
    assert "count-dcrbm" in cli("evaluate", trace, *QUICK, "--past-misses").partition("With the target's past")[2]


def test_a_single_class_is_not_scorable(cli, saved):
    trace = saved(with_misses(100, {10}))
    for row in cli("evaluate", trace, *QUICK, "--json")["results"]:
        assert row["mcc"] is row["f1"] is row["accuracy"] is None and "single class" in row["not_scorable"]
    text = cli("evaluate", trace, *QUICK)
    assert "miss_x is not scorable" in text and "MCC" not in text


def test_evaluate_works_without_the_extras(cli, monkeypatch, tmp_path):
    for name in ("sklearn.svm", "matplotlib.figure"):
        monkeypatch.setitem(sys.modules, name, None)
    assert set(by_model(cli("evaluate", TRACE, *QUICK, "--json"))) == {"count-dcrbm", "persistence"}
    assert "clfreq[train]" in cli.err
    cli("evaluate", TRACE, "--plot", tmp_path / "plot.png", status=2)
    assert "clfreq[plot]" in cli.err


def test_plot(cli, tmp_path):
    pytest.importorskip("matplotlib")
    cli("evaluate", TRACE, *QUICK, "--plot", tmp_path / "plot.svg")
    picture = (tmp_path / "plot.svg").read_text()
    assert all(words in picture for words in ("miss_dc_read", "reconstruction error", "truth", "probability"))


def test_train_and_predict_another_event(cli, saved, tmp_path):
    lines, model = TEXT.splitlines(), tmp_path / "model.npz"
    early, outputs = saved("\n".join(lines[:281])), []
    for seed in (1, 1, 2):
        options = ("--target", "Power (W)", "--above", 100, "--past-misses", "--seed", seed, "--output", model)
        assert cli("train", early, *QUICK, *options, "--json")["target"] == "power_w"
        outputs.append(cli("predict", TRACE, "--model", model))
    assert outputs[0] == outputs[1] != outputs[2]
    high = [float(line.split(",")[5]) > 100 for line in lines[1:]]
    said = [line.endswith(",1") for line in outputs[0].splitlines()[1:]]
    assert np.mean([said[row] == any(high[row : row + 5]) for row in range(284, 396)]) > 0.95


def test_a_model_of_format_1_predicts_on_a_trace_without_its_target(cli, saved):
    trace = saved("op_ld_global,op_mul,op_add\n" + "".join(f"{int(row == 10)},0,1\n" for row in range(30)))
    assert np.flatnonzero(cli("predict", trace, "--model", MODEL, "--json")["event"]).tolist() == [12, 13, 14, 15, 16]


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "utf-16": TEXT.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "decimal comma": TEXT.replace(",", ";").replace(".", ",").replace(";1;", ";1,0;"),
    "titles": "Run 7, core 0\n\n" + TEXT.replace("op_ld_global", "Op LD global").replace("\n", "\n,,,,,,\n", 3),
    "units row": TEXT.replace("\n", "\n-,-,count,count,count,W,-\n", 1),
    "quotes and thousands": re.sub(r"(?m)^1(\d{3})", r'"1,\1"', TEXT),
    "fence": f"```csv\n{TEXT}```\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_traces_as_people_save_them(cli, saved, form):
    assert cli("predict", saved(FORMS[form]), "--model", MODEL) == cli("predict", TRACE, "--model", MODEL)


LONG = with_misses(9000, {5})
BAD = {
    "line 9002: op_a is -1, which is negative": (LONG + "-1,0", ()),
    "line 9002: op_a is 0.5, a fractional count": (LONG + "0.5,0", ()),
    "line 9003: op_a is 'many'": (LONG + "\nmany,0", ()),
    "line 9002: miss_x is empty": (LONG + "1", ()),
    "line 9002: 3 cells": (LONG + "1,0,1", ()),
    "power_w is 88.7, a fractional count: --above": (TEXT, ("--target", "power_w")),
    "no column named 'miss_l2'": (TEXT, ("--target", "miss_l2")),
    "has no target": (TEXT.replace("miss_", "hit_"), ()),
    "100 rows, too short for a window of 128": (with_misses(100, {5}), ()),
    "too short to leave a test part": (TEXT, ()),
    "in order of time": (TEXT.replace("\n1300,", "\n7,"), QUICK),
    "both the target and an input": (TEXT, ("--inputs", "op_add,miss_dc_read")),
    "no column named 'kernel'": (LONG, ("--split", "kernel")),
    "history can be 0 to 1364": (TEXT, ("--history", 2000)),
    "not a whole number": (TEXT, ("--window", -1)),
    "two columns are named op_add": (TEXT.replace("op_mul", "Op Add"), ()),
    "damaged gzip": (FORMS["gzip"][:-99], ()),
    "limit of 2,000,000 lines": (gzip.compress(b"\n" * 2_000_001), ()),
    "no header": ("", ()),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_input_gets_one_line(cli, saved, cause):
    content, options = BAD[cause]
    assert cli("evaluate", saved(content), *options, status=2) == ""
    assert cause in cli.err and cli.err.count("\n") == 1


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [("paper", {}, "not an activity model"), ("activity", {"hidden": 9}, "damaged"), ("activity", {"units": 1}, "dam")],
)
def test_a_wrong_model_is_refused(cli, tmp_path, kind, change, cause):
    store.save(tmp_path / "model.npz", kind, {**store.load(MODEL)[1], **change})
    cli("predict", TRACE, "--model", tmp_path / "model.npz", status=2)
    assert cause in cli.err


@SLOW
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the simulator's traces in ../shared/activity")
def test_simulator_traces_score_above_the_paper(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.svm", None)
    mcc = {}
    for name in ("backprop", "bfs", "hotspot", "srad"):
        options = ("--history", 10, "--objective", "discriminative", "--json")
        split = "kernel" if name == "backprop" else "time"
        rows = cli("evaluate", SHARED / f"{name}.csv.gz", "--split", split, *options)["results"]
        mcc |= {(name, row["target"]): row["mcc"] for row in rows if row["model"] == "count-dcrbm"}
    assert mcc["backprop", "miss_dc_read"] >= 0.39 and mcc["backprop", "miss_dc_write"] >= 0.36
    assert mcc["srad", "miss_ic"] >= 0.37
    assert np.mean([value for (_, target), value in mcc.items() if target != "miss_ic"]) >= 0.52
