"""The table, the reader and the merge."""

import copy
import json
import re
import sys

import pytest
from support import CLFREQ, ROOT, by_name, program, run, wrapped

SAMPLE = ROOT / "tests/samples/report-1.json"
LEAST = {
    "format": 1,
    "policy": "balanced",
    "mode": "control",
    "switches": 3,
    "gpus": [{"uuid": "GPU-1", "name": "V100", "simulated": False, "controlled": True, "energy_j": 512.0}],
    "kernels": [
        {"name": "k", "launches": launches, "analysed": True, "features": {"int_add": 1.0}, "measured": None}
        | {"choice": {"core_mhz": 900, "mem_mhz": 877}, "predicted": {}}
        for launches in (100, 7)
    ],
}


def sample():
    return json.loads(SAMPLE.read_text())


def rank(number, began_s=0, time_s=10, counter_j=(0, 1000), uuid="GPU-1", **gpu):
    report = sample()
    report["ranks"][0]["rank"] = number
    window = {"began_unix_s": 1000 + began_s, "time_s": time_s, "counter_j": counter_j, "uuid": uuid}
    report["gpus"][0] |= {**window, "energy_j": counter_j and counter_j[1] - counter_j[0], **gpu}
    return report


def write(folder, *reports):
    paths = [folder / f"{number}.json" for number in range(len(reports))]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(json.dumps(report))
    return paths


def table(folder, *reports):
    return run([*CLFREQ, "report", *write(folder, *reports)]).stdout


def merged(folder, *reports):
    return json.loads(run([*CLFREQ, "report", "--json", *write(folder, *reports)]).stdout)


def line(text, start):
    return next(line for line in text.splitlines() if line.startswith(start))


def test_a_program_prints_its_report_without_heavy_imports(tmp_path, gpu):
    body = """
        for _ in range(3):
            launch("stream").wait()
        print(report := clfreq.report())
        report.save("report.json")
        assert not {"rich", "plotly", "msgspec"} & set(sys.modules)
    """
    command = program(tmp_path, body, before="import clfreq; clfreq.install(policy='energy')")
    path = tmp_path / "report.json"
    shown = run(command, cwd=tmp_path, CLFREQ_SWITCH="launch").stdout
    report = json.loads(path.read_text())
    assert "{core_mhz}/{mem_mhz}".format(**report["kernels"][0]["choice"]) in line(shown, "stream")
    assert line(shown, "Energy saved").endswith("predicted")
    assert "measured" not in shown and "SIMULATED" in shown and "did not happen" in shown
    (found,) = report["gpus"]
    assert found["saved_interval_j"][0] < found["saved_j"] < found["saved_interval_j"][1]
    assert json.loads(run([*CLFREQ, "report", "--json", path]).stdout) == report  # the reader knows every key


def test_an_observed_run_claims_no_saving(tmp_path, gpu):
    command = program(tmp_path, "launch('stream').wait()")
    done, report = wrapped(tmp_path, command, "--summary", CLFREQ_MODE="observe")
    assert "Energy saved" not in done.stderr and "would choose" in done.stderr
    assert report["gpus"][0]["saved_j"] == 0
    assert by_name(report)["stream"]["reason"] == "observing only"


def test_the_table_tells_readings_from_predictions(tmp_path):
    report = rank(0, counter_j=(0, 3000), simulated=False, saved_j=1000, saved_interval_j=[800, 1200], slowdown=0.021)
    report["gpus"][0]["savings_basis"] = "measured"
    report["kernels"][0] |= {
        "name": "mine",
        "launches": 1200,
        "choice": {"core_mhz": 900, "mem_mhz": 877},
        "saving": {"share": 0.2, "interval": [0.15, 0.26], "basis": "predicted"},
        "measured": {"time_ms": 2.5, "speedup": 0.97, "energy": 0.81},
        "predicted": {"speedup": 0.9, "energy": 0.7, "basis": "extrapolated"},
    }
    shown = " ".join(table(tmp_path, report).split())
    assert "Energy used 3 kJ in 10 s measured" in shown
    assert "Energy saved 1 kJ, 25% 800 J to 1.2 kJ estimated from measurements Slowdown 2.1%" in shown
    assert "mine 20% 900/877 20% (15 to 26) predicted" in shown
    assert "| measured | first guess" in shown and "mine 1,200 2.5 ms | 97% 81% | 90% 70% extrapolated" in shown
    assert "set against stretches at stock in this same run" in shown and "did not happen" not in shown
    assert "simulated" not in shown.lower()


def test_thousands_of_odd_names_stay_readable(tmp_path):
    report = sample()
    kernel = report["kernels"][0] | {"curve": None, "reason": "held by the slowdown limit, remembered" * 2}
    report["kernels"] = [
        kernel | {"name": f"[red]\x1b[2J\né{'x' * 200}{n}", "launches": n, "measured": {"time_ms": 1}}
        for n in range(3000)
    ]
    paths = write(tmp_path, report)
    shown = run([*CLFREQ, "report", *paths], PYTHONIOENCODING="ascii").stdout
    assert len(shown.splitlines()) < 120 and max(map(len, shown.splitlines())) <= 100
    assert re.match(r"\[red\]\?\[2J .*x2999 ", line(shown, "[red]"))
    assert "2,980 more kernels, with 99% of the kernels' time" in shown


def test_the_least_keys_are_enough(tmp_path):
    shown = table(tmp_path, LEAST)
    assert "512 J" in line(shown, "Energy used") and "unknown" in line(shown, "Energy saved")
    other = copy.deepcopy(LEAST)
    other["gpus"][0]["uuid"] = "GPU-2"
    report = merged(tmp_path, LEAST, LEAST, other)
    assert [gpu["energy_j"] for gpu in report["gpus"]] == [512, 512]
    assert [kernel["launches"] for kernel in report["kernels"]] == [300, 21]
    assert "1.02 kJ" in table(tmp_path, report, LEAST)


def test_the_stored_format_opens_in_any_encoding(tmp_path):
    (tmp_path / "wide.json").write_text(SAMPLE.read_text(), encoding="utf-16", newline="\r\n")
    assert json.loads(run([*CLFREQ, "report", "--json", tmp_path / "wide.json"]).stdout) == sample()


@pytest.mark.parametrize(
    ("windows", "energy_j", "time_s"),
    [
        ([(0, 10, (0, 1000)), (5, 10, (200, 1500)), (6, 1, (300, 400))], 1500, 15),
        ([(0, 10, (0, 1000)), (20, 10, (5000, 5500))], 1500, 20),
        ([(0, 10, (0, 1000)), (60, 10, (100, 600))], 1500, 20),  # the counter began again
    ],
)
def test_a_shared_gpu_is_counted_once(tmp_path, windows, energy_j, time_s):
    (gpu,) = merged(tmp_path, *(rank(number, *window) for number, window in enumerate(windows)))["gpus"]
    assert (gpu["energy_j"], gpu["time_s"]) == (energy_j, time_s)


def test_without_a_counter_the_overlap_in_time_is_counted_once(tmp_path):
    ranks = [rank(n, 5 * n, counter_j=None, energy_j=1000, saved_j=200, energy_from="power") for n in range(2)]
    (gpu,) = merged(tmp_path, *ranks)["gpus"]
    assert (gpu["energy_j"], gpu["saved_j"], gpu["energy_from"]) == (1500, 300, "power")


def test_merged_reports_merge_again(tmp_path):
    ranks = [rank(0), rank(1, 20, 10, (2000, 3000)), rank(2, 5, 20, (500, 2500)), rank(3, uuid="GPU-2")]
    at_once = merged(tmp_path, *ranks)
    first = merged(tmp_path, *ranks[:2])
    in_steps = merged(tmp_path, first, merged(tmp_path, *ranks[2:]), ranks[0])  # the last one is a repeat
    for report in (at_once, in_steps):
        assert [gpu["energy_j"] for gpu in report["gpus"]] == [3000, 1000]
        assert [one["rank"] for one in report["ranks"]] == [0, 1, 2, 3]
        assert report["switches"] == 4 * sample()["switches"]
        for kernel, alone in zip(report["kernels"], sample()["kernels"], strict=True):
            assert kernel["launches"] == 4 * alone["launches"] and kernel["curve"] == alone["curve"]
            assert kernel["measured"]["time_ms"] == pytest.approx(alone["measured"]["time_ms"])
    assert "repeats some ranks" in run([*CLFREQ, "report", *write(tmp_path, ranks[0], first)], 2).stderr


def test_kernels_keep_their_phase_and_their_model_of_gpu(tmp_path):
    ranks = [rank(0), rank(1), rank(2, uuid="GPU-2", name="another model")]
    for report, names, launches in zip(ranks, (["a"], ["b", "a"], ["a"]), (1, 5, 9), strict=True):
        uuid = report["gpus"][0]["uuid"]
        report["phases"] = [{"name": name, "time_s": 1, "gpu": uuid} for name in names]
        report["kernels"] = [report["kernels"][0] | {"phase": 0, "gpu": uuid, "launches": launches}]
    report = merged(tmp_path, *ranks)
    assert [(phase["name"], phase["time_s"]) for phase in report["phases"]] == [("a", 2), ("b", 1), ("a", 1)]
    assert [(kernel["launches"], kernel["phase"]) for kernel in report["kernels"]] == [(6, 1), (9, 2)]


def test_real_ranks_on_one_gpu(tmp_path, gpu):
    inner = [*CLFREQ, "run", "--report", str(tmp_path / "rank-%r.json"), "--"]
    body = """
        launch("stream").wait()
        open(f"ready-{os.environ['PMI_RANK']}", "w").close()
        while not (os.path.exists("ready-0") and os.path.exists("ready-1")):
            time.sleep(0.01)
        time.sleep(0.5)
    """
    both = 'PMI_RANK=0 "$@" & PMI_RANK=1 "$@" && wait $!'
    run(["sh", "-c", both, "sh", *inner, *program(tmp_path, body)], cwd=tmp_path)
    paths = sorted(tmp_path.glob("rank-*.json"))
    run([*CLFREQ, "report", *paths, "--output", tmp_path / "all.json"])
    firsts, lasts = zip(*(json.loads(path.read_text())["gpus"][0]["counter_j"] for path in paths), strict=True)
    report = json.loads((tmp_path / "all.json").read_text())
    assert [one["energy_j"] for one in report["gpus"]] == [pytest.approx(max(lasts) - min(firsts))]
    assert by_name(report)["stream"]["launches"] == 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot read"),
        (json.dumps(LEAST)[:-9], "not valid JSON"),
        ("<!doctype html>", "is a page"),
        (json.dumps({"format": 2}), "upgrade clfreq"),
        (json.dumps({"format": 1, "gpu": "v100", "kernels": []}), "not a report"),
        (json.dumps(LEAST).replace("512.0", '"512"'), "gpus[0].energy_j"),
        (json.dumps(LEAST).replace('"launches": 7', '"launches": 7, "phase": 0'), "a phase that is not there"),
        (json.dumps(LEAST).replace("512.0", '1, "timeline": [[1]]'), "damaged timeline"),
    ],
    ids=range(8),
)
def test_a_bad_file_gets_one_line(tmp_path, content, cause):
    if content:
        (tmp_path / "bad.json").write_text(content)
    done = run([*CLFREQ, "report", SAMPLE, tmp_path / "bad.json"], 2)
    assert cause in done.stderr and "bad.json" in done.stderr and done.stderr.count("\n") == 1 and not done.stdout


@pytest.mark.parametrize(("output", "cause"), [("out.pdf", ".json or .html"), (f"{sys.executable}/a.json", "cannot")])
def test_a_bad_output_gets_one_line(tmp_path, output, cause):
    assert cause in run([*CLFREQ, "report", SAMPLE, "--output", output], 2, cwd=tmp_path).stderr
