"""``CLFREQ_TRACE`` and ``clfreq explain``."""

import json
import os
import socket

import pytest
from replay import governed
from support import CLFREQ, ROOT, TWO_DEVICES, program, run, simulate, wrapped
from virtual import shapes
from virtual.synthetic import MEMORY, WORLD

from clfreq.core.policy import Policy
from clfreq.governor import trace

SAMPLE = ROOT / "tests/samples/trace-1.jsonl"
INSTALL = "import clfreq; clfreq.install(policy='energy')"
WORK = """
    def work(seconds, name="stream"):
        until = time.monotonic() + seconds
        launch(name).wait()
        while time.monotonic() < until:
            launch(name).wait()

    def work_until_switched():
        while clock[0] == 1410:
            work(0.05)
        work(0.5)
"""


def explain(path, *options, status=0):
    return run([*CLFREQ, "explain", path, *options], status)


def checked_decisions(path):
    """Which must be the same when they are made again."""
    checked = json.loads(explain(path, "--check", "--json", status=None).stdout)
    assert checked["difference"] is None and checked["turns"] > 0
    return json.loads(explain(path, "--json").stdout)["decisions"]


def live(folder, body, before=INSTALL, **variables):
    """Under the wrapper, which returns only when the trace is whole."""
    path = folder / "trace.jsonl"
    done, _ = wrapped(folder, program(folder, WORK + body, before), CLFREQ_TRACE=str(path), **variables)
    assert not done.stderr
    return done, checked_decisions(path)


def cores(decisions):
    return {one["clocks"]["core_mhz"] for one in decisions if isinstance(one["clocks"], dict)}


def test_auto_with_reports_on_the_way_and_again_from_its_profiles(tmp_path, gpu):
    body = """
    work_until_switched()
    for name in ("stream", "spin", "stream"):
        clfreq.report()
        work(0.7, name)
    """
    _, first = live(tmp_path, body)
    assert cores(first) and {call.second for call in gpu.calls()} - {0} <= cores(first)
    assert "measuring at stock" in {one["reason"] for one in first}
    assert first[-1]["clocks"] is None and [one["at_s"] for one in first] == sorted(one["at_s"] for one in first)
    _, second = live(tmp_path, "    work_until_switched()")
    assert cores(second) and '"profile":' in (tmp_path / "trace.jsonl").read_text()


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"CLFREQ_SWITCH": "launch"}, "predicted"),
        ({"CLFREQ_CLOCKS": "900"}, "CLFREQ_CLOCKS"),
        ({"CLFREQ_MODE": "observe"}, "observing only"),
    ],
    ids=["launch", "fixed", "observe"],
)
def test_the_other_controllers(tmp_path, gpu, variables, reason):
    _, decisions = live(tmp_path, "    work(0.1); clfreq.report(); work(0.5); work(0.2, 'spin')", **variables)
    assert reason in {one["reason"] for one in decisions}
    assert bool(cores(decisions)) == (reason != "observing only")


def test_managed_blocks(tmp_path, gpu):
    body = """
    with clfreq.managed(policy="energy"):
        work_until_switched()
        with clfreq.managed(mode="observe"):
            work(0.1); clfreq.report(); work(0.3)
    with clfreq.managed(mode="off"):
        work(0.1)
    with clfreq.managed(policy="edp"):
        work(0.5)
    """
    _, decisions = live(tmp_path, body, before="import clfreq")
    assert cores(decisions) and "observing only" in {one["reason"] for one in decisions}


def test_two_gpus(tmp_path, monkeypatch):
    gpus = simulate(monkeypatch, "a100-sxm4-80gb,v100-sxm2")
    body = """
    for round in range(60):
        for one in queues:
            launch("stream", on=one).wait()
        if round % 20 == 5:
            clfreq.report()
    """
    _, decisions = live(tmp_path, TWO_DEVICES + body, POCL_DEVICES="pthread pthread")
    shown = explain(tmp_path / "trace.jsonl").stdout
    assert {one["gpu"] for one in decisions} == {0, 1}
    assert all(f"GPU {number}: {gpu.name.decode()}\n" in shown for number, gpu in enumerate(gpus))


def test_the_name_is_expanded(tmp_path, gpu):
    command = program(tmp_path, "launch('spin').wait(); print(os.getpid())")
    done, _ = wrapped(tmp_path, command, CLFREQ_TRACE=f"{tmp_path}/%r-%h-%p-%j", SLURM_PROCID="3", SLURM_JOB_ID="77")
    assert explain(tmp_path / f"3-{socket.gethostname()}-{done.stdout.strip()}-77").stdout.startswith("GPU 0: NVIDIA")


@pytest.mark.parametrize("name", ["missing/trace", "pipe", "/dev/full"])
def test_a_trace_that_cannot_be_written_costs_only_a_line(tmp_path, gpu, name):
    os.mkfifo(tmp_path / "pipe")
    command = program(tmp_path, "launch('spin').wait(); print(clocks_seen(1))", INSTALL)
    done = run(command, CLFREQ_TRACE=str(tmp_path / name), CLFREQ_CLOCKS="900", CLFREQ_SWITCH="launch")
    assert done.stdout == "[900]\n"
    assert done.stderr.startswith("clfreq: cannot write the trace") and done.stderr.count("\n") == 1


# In virtual time.


def record(path, kernel="memory"):
    played = shapes.looped(WORLD, [shapes.call(MEMORY, 0.01, kernel)], 8)
    governed.run(played, Policy("greenest"), 0.005, 0, trace=path)
    return path


def test_a_changed_decision_is_found(tmp_path):
    path = record(tmp_path / "trace.jsonl")
    assert explain(path, "--check").stdout.startswith("The same decisions in all ")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    lines[0]["clfreq"] = "0.0.1"
    [line["decided"] for line in lines if "decided" in line][2]["wish"] = [601, 1200]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    done = explain(path, "--check", status=1)
    assert 'the trace has "601/1200 MHz: ' in done.stdout and "clfreq 0.0.1" in done.stderr
    assert "601/1200" in json.loads(explain(path, "--check", "--json", status=1).stdout)["difference"]


def test_at_the_size_limit_first_the_inputs_end_and_then_the_decisions(tmp_path, monkeypatch):
    whole = checked_decisions(record(tmp_path / "whole"))
    monkeypatch.setattr(trace, "INPUTS_UNTIL_BYTES", 10_000)
    path = record(tmp_path / "no inputs")
    assert checked_decisions(path) == whole
    assert not explain(path).stderr and "size limit" in explain(path, "--check").stderr
    monkeypatch.setattr(trace, "MAX_BYTES", most := (10_000 + path.stat().st_size) // 2)
    some = checked_decisions(path := record(tmp_path / "cut"))
    assert path.stat().st_size <= most and 0 < len(some) < len(whole) and some == whole[: len(some)]
    assert "lacks the later decisions" in explain(path).stderr


def test_users_names_stay_text(tmp_path):
    path = record(tmp_path / "trace.jsonl", name := "[red]{policy}%s\x1b[2J\nend")
    path.write_text(path.read_text().replace("Synthetic", r"GPU\u001b[1m").replace("greenest", r"\u001b[1m"))
    shown = explain(path).stdout
    assert "[[red]{policy}%s?[2J end]" in shown and "\x1b" not in shown
    assert [name] in [one["for"] for one in json.loads(explain(path, "--json").stdout)["decisions"]]


# The stored format. A later controller may decide otherwise, but must still be able to play it.


def test_the_sample_is_explained():
    title, *lines = explain(SAMPLE).stdout.splitlines()
    assert title == "GPU 0: NVIDIA A100-SXM4-80GB"
    assert any("[stream] stock: measuring at stock" in line for line in lines)
    assert any("[stream] 855/1593 MHz: predicted (time +12.3% ± 24.1%" in line for line in lines)
    assert lines[-1].endswith("no lease: nothing is running")
    assert json.loads(explain(SAMPLE, "--check", "--json", status=None).stdout)["turns"] > 0


@pytest.mark.parametrize(
    "change",
    [
        lambda text: (text + '{"line":"turn","gpu":0,"at').encode(),
        lambda text: text.rstrip().encode(),
        lambda text: ("\n" + text).replace("\n", "\r\n").encode("utf-8-sig"),
    ],
    ids=["cut short by a kill", "no last line end", "saved on Windows"],
)
def test_it_is_explained_the_same(tmp_path, change):
    (path := tmp_path / "trace.jsonl").write_bytes(change(SAMPLE.read_text()))
    assert explain(path).stdout == explain(SAMPLE).stdout


def after_the_loop(line):
    return lambda text: "".join(text.splitlines(keepends=True)[:2]) + line + "\n"


FAULTS = {
    "newer": (lambda text: text.replace('"format":1', '"format":2', 1), "upgrade clfreq"),
    "empty": (lambda text: "", "is not a trace"),
    "a report": (lambda text: SAMPLE.with_name("report-1.json").read_text(), "is not a trace"),
    "torn": (after_the_loop('{"line":"turn","gpu":0,"at'), "is damaged in line 3"),
    "nested": (after_the_loop('{"line":"turn","x":' + "[" * 100_000), "is damaged in line 3"),
    "unknown GPU": (after_the_loop('{"line":"turn","gpu":1,"at_s":0}'), "GPU 1 is unknown"),
    "two jobs": (lambda text: "".join(text.splitlines(keepends=True)[:2]) + text, "a second trace from line 3"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_file_is_one_line(tmp_path, fault):
    change, cause = FAULTS[fault]
    (path := tmp_path / "trace.jsonl").write_text(change(SAMPLE.read_text()))
    for options in ([], ["--check", "--json"]):
        done = explain(path, *options, status=2)
        assert not done.stdout and cause in done.stderr and done.stderr.count("\n") == 1


def test_nothing_is_printed_before_late_damage(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text(SAMPLE.read_text() + "nonsense\n")
    assert not explain(path, status=2).stdout


def test_events_that_no_job_could_send_are_damage(tmp_path):
    turn = {"line": "turn", "gpu": 0, "at_s": 1, "events": [{"is": "gated", "process": 9, "slot": 9, "ticket": 1}]}
    (path := tmp_path / "trace.jsonl").write_text(after_the_loop(json.dumps(turn))(SAMPLE.read_text()))
    assert "is damaged after 0 turns" in explain(path, "--check", status=2).stderr
