import json
import math
import os
import signal
import sys

import pytest
from support import CLFREQ, eventually, program, run, start

from clfreq.reports import comparison

COMPARE = [*CLFREQ, "compare", "--runs", "2"]


def runs(times_s, energy_j=100.0):
    report = {"policy": "balanced", "switches": 0, "gpus": [{"energy_j": energy_j, "simulated": False}]}
    return [(time_s, report) for time_s in times_s]


def test_it_alternates_and_measures(tmp_path, gpu):
    body = """
        launch("stream").wait()
        print("ran at", *clocks_seen(1))
        time.sleep(0.3)
    """
    command = [*COMPARE, "--json", "--policy", "energy", "--", *program(tmp_path, body)]
    done = run(command, CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900")
    seen = [int(line.split()[-1]) for line in done.stderr.splitlines() if line.startswith("ran at")]
    assert seen == [900, 1410, 900, 900, 1410]
    result = json.loads(done.stdout)
    assert (result["policy"], result["simulated"], result["switches"]) == ("greenest", True, [2, 2])
    for figure in (result["time_s"], result["energy_j"]):
        assert figure["change"] == pytest.approx((math.prod(figure["policy"]) / math.prod(figure["stock"])) ** 0.5 - 1)
        assert figure["interval"][0] < figure["change"] < figure["interval"][1]


@pytest.mark.parametrize(("pairs", "t"), [(2, 12.706), (3, 4.303), (4, 3.182), (5, 2.776), (10, 2.262), (121, 1.980)])
def test_intervals_are_paired_and_follow_the_published_table(pairs, t):
    """The runs drift far more than they differ. The logarithms of their ratios have a standard error of 0.01."""
    stock, logs = [1.0 + n for n in range(pairs)], [0.01 * pairs] + [0] * (pairs - 1)
    policy = [time_s * math.exp(log) for time_s, log in zip(stock, logs, strict=True)]
    low, high = comparison.compare(runs(stock), runs(policy))["time_s"]["interval"]
    assert (math.log1p(low), math.log1p(high)) == pytest.approx((0.01 - 0.01 * t, 0.01 + 0.01 * t), abs=1e-5)


def test_the_table_says_what_is_clear_and_what_is_unknown():
    shown = comparison.render(comparison.compare(runs([10, 10.2, 9.8]), runs([10.2, 10, 9.8], 80)))
    assert "no clear change GPU energy 100 J +/- 0 J 80 J +/- 0 J -20.0% -20.0% to -20.0% less" in " ".join(
        shown.split()
    )
    result = comparison.compare(runs([1, 2]), runs([1]) + runs([2], None))
    assert result["energy_j"] is None and "Energy is unknown" in comparison.render(result)


@pytest.mark.parametrize(
    ("script", "status", "cause"),
    [("exit 7", 7, "exited with status 7"), ("kill -9 $$", 137, "ended by signal 9"), ("true", 1, "no kernel launch")],
)
def test_a_failing_command_ends_it(gpu, script, status, cause):
    done = run([*COMPARE, "--", "sh", "-c", script], status)
    assert cause in done.stderr.splitlines()[-1] and not done.stdout


def test_without_control_there_is_nothing_to_compare(tmp_path, gpu):
    gpu.no_permission = 1
    done = run([*COMPARE, "--", *program(tmp_path, "launch('stream').wait()")], 1, CLFREQ_SWITCH="launch")
    assert "could not be controlled in the warm-up" in done.stderr


@pytest.mark.parametrize(
    ("options", "mode", "cause"),
    [([], "observe", "CLFREQ_MODE=observe"), (["--runs", "1"], "", "at least 2"), (["--policy", "x"], "", "greenest")],
)
def test_bad_settings_run_nothing(tmp_path, options, mode, cause):
    done = run([*COMPARE, *options, "--", "touch", tmp_path / "ran"], 2, CLFREQ_MODE=mode)
    assert cause in done.stderr and done.stderr.count("\n") == 1 and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_a_signal_ends_it_and_the_command(tmp_path, gpu, send, number):
    mark = tmp_path / "pid"
    script = f"import os, time; print(os.getpid(), file=open({str(mark)!r}, 'w'), flush=True); time.sleep(200)"
    with start([*COMPARE, "--", sys.executable, "-c", script]) as process:
        pid = int(eventually(lambda: mark.exists() and mark.read_text()))
        send(process.pid, number)
        assert "interrupted" in process.communicate()[1].splitlines()[-1]
    assert process.returncode == 128 + number and not os.path.exists(f"/proc/{pid}")
