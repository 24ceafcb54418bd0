import json
import math
import os
import re
import signal
import sys

import pytest
from support import CLFREQ, SLOW, cuda_program, eventually, program, run, start, the_line

from clfreq.cli import main
from clfreq.core.policy import Policy
from clfreq.reports import comparison, fixed_clock

COMPARE = [*CLFREQ, "compare", "--runs", "2"]


def runs(times_s, energy_j=100.0):
    report = {"policy": "balanced", "switches": 0, "kernels": [], "gpus": [{"energy_j": energy_j, "simulated": False}]}
    return [comparison.Run(time_s, report) for time_s in times_s]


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
    assert (result["policy"], result["simulated"], result["switches"]) == ("fixed", True, [2, 2])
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


def curved(time_share, slows_below_mhz, choice_mhz=1000, power_w=None):
    """Stock is 1000 MHz, and power follows the square of the clock. A lower memory clock would halve the energy."""
    times = {mhz: max(slows_below_mhz / mhz, 1) for mhz in range(500, 1001, 50)}
    curve = [(mhz, 877, 1 / time, time * (mhz / 1000) ** 2, 1) for mhz, time in times.items()]
    return {
        "time_share": time_share,
        "stock": {"core_mhz": 1000, "mem_mhz": 877},
        "choice": {"core_mhz": choice_mhz, "mem_mhz": 877},
        "measured": {"power_w": power_w, "energy": 1, "speedup": 1},
        "curve": [(500, 405, 1, 0.1, 1), *curve],
    }


@pytest.mark.parametrize(
    ("kernels", "policy", "best_mhz"),
    [
        ([curved(1, 600)], Policy(), 600),
        ([curved(1, 1000)], Policy(), 1000),
        ([curved(0.88, 600), curved(0.12, 1000)], Policy(), 750),
        ([curved(0.88, 600), curved(0.24, 1000, choice_mhz=500)], Policy(), 750),
        ([curved(0.88, 600), curved(0.12, 1000)], Policy("balanced", 0.01), 950),
        ([curved(0.88, 600), curved(0.12, 1000)], Policy("greenest"), 500),
        ([curved(0.5, 500, power_w=300), curved(0.5, 1000, power_w=30)], Policy("ed2p"), 500),
        ([curved(0.5, 500, power_w=30), curved(0.5, 1000, power_w=300)], Policy("ed2p"), 850),
        ([{"time_share": 1, "curve": None}], Policy(), None),
    ],
)
def test_the_best_fixed_clock_is_the_policys_choice_for_the_whole_job(kernels, policy, best_mhz):
    assert fixed_clock.best_mhz({"kernels": kernels}, policy) == best_mhz


def test_a_fixed_clock_is_set_against_stock_and_the_policy_against_it():
    rival = comparison.FixedArm(1200, True, runs([11, 11], 90))
    result = comparison.compare(runs([10, 10]), runs([10.5, 10.5], 81), [rival])
    shown = " ".join(comparison.render(result).split())
    assert "At stock At 1200 MHz (best)" in shown and "At 1200 MHz (best) Under balanced" in shown
    assert "In 2 runs, 1200 MHz was never set" in shown
    (arm,) = result["fixed"]
    changes = arm["time_s"]["change"], arm["energy_j"]["change"], arm["policy"]["energy_j"]["change"]
    assert changes == pytest.approx((0.1, -0.1, -0.1))


@SLOW
def test_fixed_clocks_are_further_arms(cuda_gpu):
    body = """
        context = Context()
        for _ in range(100):
            context.launch("stream", 20_000)
            context.ran()
    """
    command = [*COMPARE, "--json", "--fixed", "701, 701MHz", "--fixed", "Best", "--", *cuda_program(body)]
    done = run(command, CLFREQ_STRICT="1")  # so that no run is over before its governor has started
    low, best = json.loads(done.stdout)["fixed"]
    assert (low["core_mhz"], low["best"], best["best"]) == (705, False, True)
    assert {705, best["core_mhz"]} <= {call.first for call in cuda_gpu.calls()} and all(low["switches"])
    arms = ["at stock", "under the policy", "at 701 MHz", f"at {best['core_mhz']} MHz"]
    assert re.findall(r"run \d of 2 (.*):", done.stderr) == [*arms, *reversed(arms)]


@SLOW
def test_a_fixed_clock_that_the_gpu_lacks_ends_it(cuda_gpu):
    done = run([*COMPARE, "--fixed", "5000", "--", *cuda_program("Context().launch('stream', 200_000)")], 1)
    assert "at 5000 MHz (CLFREQ_CLOCKS is not near any clocks" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("clocks", ["", "fast", "1200,0", "1.2"])
def test_a_bad_fixed_clock_gets_one_line(capfd, clocks):
    assert main(["compare", "--fixed", clocks, "--", "true"]) == 2
    assert "like 1200,1005" in the_line(capfd.readouterr().err)
