"""Reports of many jobs: the CSV, folders, and sums that count no joule twice."""

import csv
import json
import os
import shlex
import sqlite3
import sys

import pytest
import reports as benchmark
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SLOW, cuda_program, wrapped
from test_report import LEAST, SAMPLE, rank, write

from clfreq import cli
from clfreq.reports import merge, sharing


def job(number, *window, **gpu):
    report = rank(0, *window, **{"saved_j": 100, "saved_interval_j": [50, 150], **gpu})
    report["ranks"][0]["job"] = str(number)
    return report | {"command": ["./app", f"case {number}"], "user": f"user{number}"}


def forecast(saving, slowdown=0.04):
    return {"balanced": {"saving": saving, "interval": [saving / 2, saving * 2], "slowdown": slowdown}}


def report(*arguments, status=0):
    assert cli.main(["report", *map(str, arguments)]) == status


def rows_of(*paths):
    report(*paths, "--output", output := paths[0].with_suffix(".csv"))
    with output.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def column(rows, name):
    return [float(row[name]) if row[name] else None for row in rows]


def test_a_row_names_its_job_and_its_gpu(tmp_path):
    (row,) = rows_of(*write(tmp_path, job(4711, forecast=forecast(0.1), slowdown=-0.01, why_not="no permission")))
    expected = {
        **{"job": "4711", "rank": "0", "host": "node1", "user": "user4711", "command": "./app 'case 4711'"},
        **{"policy": "greenest", "gpu": "GPU-1", "simulated": "true", "start_utc": "1970-01-01 00:16:40"},
        **{"time_s": "10", "energy_j": "1000", "saved_j": "100", "saving": "0.090909", "slowdown": "-0.01"},
        **{"why_not": "no permission", "forecast_balanced_j": "100", "forecast_balanced_high": "0.2"},
        "forecast_edp_saving": "",
    }
    assert {key: row[key] for key in expected} == expected
    assert (tmp_path / "0.csv").read_text().splitlines()[1].startswith('4711,0,"node1",')


@pytest.mark.parametrize(
    ("windows", "energies_j"),
    [
        ([(0, 10, (0, 1000)), (0, 10, (0, 1000))], [500, 500]),
        ([(0, 10, (0, 1000)), (5, 10, (200, 1500)), (20, 5, (0, 70))], [600, 900, 70]),
        ([(0, 10, (0, 1200)), (2, 4, (300, 900)), (3, 1, (400, 700))], [850, 250, 100]),
    ],
)
def test_jobs_on_one_gpu_split_its_energy_and_the_saving(tmp_path, windows, energies_j):
    paths = write(tmp_path, *(job(number, *window) for number, window in enumerate(windows, 1)))
    rows, (gpu,) = rows_of(*paths), merge.merge(paths)["gpus"]
    claims_j = [last - first for _, _, (first, last) in windows]
    assert (column(rows, "energy_j"), column(rows, "whole_gpu_j")) == (energies_j, claims_j)
    savings_j = [100 * own / claim for own, claim in zip(energies_j, claims_j, strict=True)]
    assert column(rows, "saved_j") == pytest.approx(savings_j)
    assert (gpu["energy_j"], gpu["saved_j"]) == (sum(energies_j), pytest.approx(sum(savings_j)))


def test_without_a_counter_a_job_that_spans_another_gives_the_total(tmp_path):
    jobs = job(1, 0, 10, None, energy_j=4000), job(2, 0, 2, None, energy_j=200)
    long_j, short_j = column(rows_of(*write(tmp_path, *jobs)), "energy_j")
    assert long_j + short_j == pytest.approx(4000) and 100 <= short_j <= 200


@settings(max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 12), st.booleans()), min_size=1, max_size=8))
def test_each_second_and_each_joule_is_split_equally_among_those_who_were_there(windows):
    claims = [
        sharing.Claim(key, start, length, 100 * length, 100 * start * counts, 100 * (start + length) * counts, False)
        for key, (start, length, counts) in enumerate(sorted(windows))
    ]
    seconds = [range(claim.began_unix_s, claim.began_unix_s + claim.time_s) for claim in claims]
    for share, own in zip(sharing.shares(claims), seconds, strict=True):
        alone_s = sum(1 / sum(second in other for other in seconds) for second in own)
        assert (share.time_s, share.energy_j) == pytest.approx((alone_s, 100 * alone_s))


def test_a_void_saving_reaches_only_the_jobs_that_ran_beside_it(tmp_path):
    void = job(2, 5, 10, (500, 1500), saved_j=0, saved_interval_j=[0, 0], savings_basis="none")
    paths = write(tmp_path, job(1), void, job(3, 100))
    (gpu,) = merge.merge(paths)["gpus"]
    assert column(rows_of(*paths), "saved_j") == [None, None, 100]
    assert (gpu["saved_j"], gpu["savings_basis"]) == (100, "measured")


def test_a_job_that_only_observes_voids_no_other_jobs_saving(tmp_path):
    observed = job(2, saved_j=0, saved_interval_j=[0, 0], savings_basis="none", switches=0)
    assert column(rows_of(*write(tmp_path, job(1), observed)), "saved_j") == [50, None]


def test_a_real_observed_job_gives_its_command_and_its_user(tmp_path, cuda_gpu):
    command = [*cuda_program("Context().launch('stream', times=3)"), os.fsdecode(b"caf\xe9")]
    _, found = wrapped(tmp_path, command, CLFREQ_MODE="observe")
    (row,) = rows_of(tmp_path / "report.json")
    assert row["command"].startswith(sys.executable) and row["command"].endswith("caf\N{REPLACEMENT CHARACTER}'")
    assert (row["user"], row["mode"], row["saved_j"]) == (found["user"], "observe", "")


def test_a_shared_gpus_forecast_is_weighted_by_energy(tmp_path):
    jobs = [job(1, forecast=forecast(0.1, 0.01)), job(2, 20, 10, (2000, 5000), forecast=forecast(0.3, 0.05))]
    found = merge.merge(write(tmp_path, *jobs))["gpus"][0]["forecast"]["balanced"]
    assert [found["saving"], *found["interval"], found["slowdown"]] == pytest.approx([0.25, 0.125, 0.5, 0.04])
    paths = write(tmp_path, *jobs, job(3, 25, 10, (4000, 9000)))  # which has no forecast
    (gpu,) = merge.merge(paths)["gpus"]
    forecast_j = sum(filter(None, column(rows_of(*paths), "forecast_balanced_j")))
    assert gpu["forecast"]["balanced"]["saving"] * gpu["energy_j"] == pytest.approx(forecast_j) == 100 + 0.3 * 2500


def test_without_a_power_reading_shares_are_weighted_by_time(tmp_path):
    def unread(number, began_s, time_s, share):
        saving = {"share": share, "interval": [0, share * 2], "basis": "predicted"}
        return job(number, began_s, time_s, None, saved_j=0, saving=saving, forecast=forecast(share))

    paths = write(tmp_path, unread(1, 0, 10, 0.1), unread(2, 50, 30, 0.3))
    rows, (gpu,) = rows_of(*paths), merge.merge(paths)["gpus"]
    assert (gpu["saving"]["share"], gpu["forecast"]["balanced"]["saving"]) == pytest.approx((0.25, 0.25))
    assert column(rows, "saving") == [0.1, 0.3]
    assert {row[key] for row in rows for key in ("energy_j", "saved_j", "forecast_balanced_j")} == {""}


def test_a_merged_report_gives_the_rows_of_its_parts(tmp_path):
    two_gpus, nameless = job(9, 5, 10, (500, 1500), restored=False), job(11, 7, uuid="GPU-3")
    two_gpus["gpus"] += job(9, uuid="GPU-2", controlled=False, why_not="MIG")["gpus"]
    del nameless["command"], nameless["user"]
    observed = job(10, forecast=forecast(0.1)) | {"mode": "observe", "policy": "balanced", "max_slowdown": None}
    paths = write(tmp_path, observed, two_gpus, nameless, job(8) | {"gpus": [], "kernels": []})
    rows = rows_of(*paths)
    assert [row["job"] + row["gpu"] for row in rows] == ["8", "9GPU-2", "9GPU-1", "10GPU-1", "11GPU-3"]
    report(*paths[:2], "--output", half := tmp_path / "half.json")
    report(paths[3], half, paths[2], "--output", whole := tmp_path / "whole.json")
    assert rows_of(whole) == rows_of(paths[1], half, *paths[2:]) == rows_of(tmp_path) == rows
    assert not {"command", "user"} & set(json.loads(whole.read_text()))


def test_ranks_that_agree_keep_the_command_and_the_user(tmp_path):
    first, second = (rank(number) | {"command": ["./app", str(number)], "user": "ada"} for number in range(2))
    merged = merge.merge(write(tmp_path, first, second))
    assert (merged["user"], merged.get("command"), merged["ranks"][1]["command"]) == ("ada", None, ["./app", "1"])


def test_earlier_releases_reports_and_merges_give_rows(tmp_path):
    window = {"began_unix_s": 1000, "time_s": 10, "energy_j": 1000, "counter_j": [0, 1000]}
    earlier = rank(0, windows=[window, window])
    earlier["ranks"] = [{"rank": number, "host": "n1", "pid": 5 + number, "job": "7"} for number in range(2)]
    least = LEAST | {"gpus": [LEAST["gpus"][0] | {"uuid": "GPU-2"}]}
    rows = rows_of(*write(tmp_path, earlier, least), SAMPLE)
    found = [(row["job"], row["rank"], row["host"], row["energy_j"], row["controlled"]) for row in rows]
    assert found == [("", "", "", "512", "true"), ("0", "0", "node1", "6064.194", "true")] + 2 * [
        ("7", "", "n1", "500", "true")
    ]


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        ("=1+1", "'=1+1"),
        (" \n@SUM(A1)", "' \n@SUM(A1)"),
        ("-2", "'-2"),
        ("\N{FULLWIDTH EQUALS SIGN}1", "'\N{FULLWIDTH EQUALS SIGN}1"),
        ('a "b",c;\nd\té 🙂', 'a "b",c;\nd\té 🙂'),
        ("\r\0\x1b[2J\u202e", r"\r\x00\x1b[2J\u202e"),
        (os.fsdecode(b"caf\xe9 \\udce9") + "🙂", r"caf\xe9 \udce9🙂"),
        ("a\xa0b\u3000👩\u200d🔬", "a\xa0b\u3000👩\u200d🔬"),
        ("x" * 200_000, "x" * 32_000 + "..."),
    ],
    ids=range(9),
)
def test_users_text_stays_text(tmp_path, text, cell):
    odd = job(1, name=text) | {"user": text}
    odd["ranks"][0] |= {"host": text, "job": text}
    (row,) = rows_of(*write(tmp_path, odd))
    assert {row[key] for key in ("user", "host", "job", "gpu_name")} == {cell}


def test_a_command_can_be_pasted_into_a_shell_and_is_no_formula(tmp_path):
    commands = ["sh", "-c", 'echo "it\'s"\nexit', ""], ["=cmd", "+1"]
    rows = rows_of(*write(tmp_path, *(job(n) | {"command": command} for n, command in enumerate(commands))))
    assert (shlex.split(rows[0]["command"]), rows[1]["command"]) == (commands[0], "'=cmd +1")


@pytest.fixture
def folder(tmp_path):
    """Two jobs, one of which has a damaged curve, among files that are not reports."""
    (month := tmp_path / "reports/2026-11").mkdir(parents=True)
    flawed = job(2, 100)
    flawed["kernels"][0] |= {"name": "flawed", "curve": [[1]]}
    write(month, job(1), flawed, {"format": 2})
    (month / "cut\n.json").write_text(SAMPLE.read_text()[:99])
    (month / "._0.json").write_bytes(b"\0\5\26\7")
    (month / "notes.txt").touch()
    os.mkfifo(month / "pipe.json")
    return month.parent


def test_in_a_folder_a_damaged_file_is_named_and_skipped(folder, capfd):
    assert [row["job"] for row in rows_of(folder)] == ["1", "2"]
    newer, cut, pipe = capfd.readouterr().err.splitlines()
    assert "2.json has format 2" in newer and "cut .json" in cut and "pipe.json" in pipe and cut.endswith("; skipped")
    report(folder)
    shown, said = capfd.readouterr()
    assert "2 ranks" in shown and "leaves out 3 files" in shown and "1.json has a damaged timeline or curve" in said
    report(folder, "--json")
    assert json.loads(capfd.readouterr().out)["gpus"][0]["energy_j"] == 2000
    assert len(rows_of(*sorted(folder.glob("*/[0-9].json")))) == 2


def test_a_merge_in_the_folder_is_never_skipped_and_then_overwritten(tmp_path, capfd):
    first, _ = write(tmp_path, job(1), job(2, 100))
    for _ in range(2):
        report(tmp_path, "--output", total := tmp_path / "total.json")
    first.unlink()
    before = total.read_text()
    report(tmp_path, "--output", total, status=2)
    assert "repeats some ranks" in capfd.readouterr().err and total.read_text() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["empty"], "no .json file in empty"),
        (["0.json", "missing.json"], "cannot read missing.json"),
        (["1.json"], "names a rank that is not there"),
        (["2.json"], "began_unix_s"),
        (["0.json", "--json"], "does not go with"),
        (["0.json", "--output", "0.json/jobs.csv"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_and_the_old_file_stays(tmp_path, monkeypatch, capfd, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, job(1), job(2, rank_index=1), job(3, 1e17))
    (tmp_path / "empty").mkdir()
    (tmp_path / "jobs.csv").write_text("last month")
    report("--output", "jobs.csv", *arguments, status=2)
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line and (tmp_path / "jobs.csv").read_text() == "last month"


def test_a_full_temporary_folder_gets_one_line(tmp_path, monkeypatch, capfd):
    def cramped(name, connect=sqlite3.connect):
        (connection := connect(name)).execute("PRAGMA max_page_count = 8")
        return connection

    monkeypatch.setattr(sqlite3, "connect", cramped)
    report(*write(tmp_path, *map(job, range(40))), status=2)
    (line,) = capfd.readouterr().err.splitlines()
    assert "disk is full" in line and "TMPDIR" in line


def test_a_table_of_too_many_kernels_keeps_the_busiest_and_all_the_launches(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "MOST_FOR_SHOWING", 4)
    jobs = [job(number, 100 * number) for number in range(12)]
    for number, one in enumerate(jobs):
        one["phases"] = [{"name": f"phase {number}", "time_s": 1 + (number == 3)}]
        launches = 1000 if number == 3 else 10
        one["kernels"] = [one["kernels"][0] | {"name": f"kernel {number}", "launches": launches, "phase": 0}]
    paths = write(tmp_path, *jobs)
    merged = merge.merge(paths, is_whole=False)
    kernels = {kernel["name"]: kernel for kernel in merged["kernels"]}
    assert len(kernels) <= 5 and sum(kernel["launches"] for kernel in kernels.values()) == 1110
    assert merged["phases"][kernels["kernel 3"]["phase"]]["name"] == "phase 3" and "(other kernels)" in kernels
    whole = merge.merge(paths)
    assert len(whole["kernels"]) == 12 and list(merged["ranks"]) == whole["ranks"]


@SLOW
@pytest.mark.parametrize("output", [[], ["--output", "jobs.csv"]], ids=["table", "csv"])
def test_memory_does_not_grow_with_the_number_of_reports(tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    peaks_mb = []
    for count in (10_000, 30_000):
        benchmark.write_jobs(jobs := tmp_path / str(count), count, gpus=64)
        peaks_mb.append(benchmark.measure("-m", "clfreq", "report", jobs, *output)[2])
    assert peaks_mb[1] < peaks_mb[0] + 15
