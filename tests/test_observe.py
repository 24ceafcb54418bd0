"""Observe mode, which sets nothing and forecasts; and what a report says of who ran what, and of what it knows."""

import getpass
import json
import re
import shlex

import pytest
from support import CLFREQ, ROOT, by_name, cuda_program, eventually, program, run, the_line, wrapped

from clfreq.core.policy import POLICIES
from clfreq.governor.control.decision import Reason
from clfreq.reports import Report, words

WORK = """
    context = Context()
    context.launch(sys.argv[1], 20_000, times=100)
    context.ran()
"""


def test_the_forecast_takes_the_place_of_a_saving(tmp_path, cuda_gpu):
    done, report = wrapped(tmp_path, [*cuda_program(WORK), "stream"], "--mode", "observe", "--summary")
    (gpu,) = report["gpus"]
    assert (report["mode"], report["switches"], gpu["savings_basis"], gpu["vendor"]) == ("observe", 0, "none", "nvidia")
    assert set(gpu["forecast"]) == set(POLICIES)
    assert all(one["interval"][0] <= one["saving"] <= one["interval"][1] < 1 for one in gpu["forecast"].values())
    fastest, balanced, greenest = (gpu["forecast"][name] for name in ("fastest", "balanced", "greenest"))
    assert 0 < fastest["saving"] < balanced["saving"] < greenest["saving"]
    assert fastest["slowdown"] <= 0.01 and balanced["slowdown"] <= 0.05
    assert "Energy saved" not in done.stderr and re.search(r"Would save .* under balanced +predicted", done.stderr)
    assert all(re.search(rf"^{name} +\d+% ", done.stderr, re.MULTILINE) for name in POLICIES)
    assert "Forecast for" in Report(report)._repr_html_()


def test_a_fleets_forecast_is_weighted_by_energy_and_reads_in_kwh():
    def gpu(energy_kwh, saving):
        forecast = {"balanced": {"saving": saving, "interval": [saving - 0.05, saving + 0.1], "slowdown": 0.04}}
        return {"energy_j": energy_kwh * 3.6e6, "simulated": False, "forecast": forecast}

    used, saved, slowed = words.headline({"policy": "mixed", "switches": 0, "gpus": [gpu(300, 0.1), gpu(100, 0.3)]})
    assert (used.value, saved.value, slowed.value) == ("400 kWh", "60 kWh, 15%", "4.0%")
    assert saved.detail == "10% to 25%, under balanced"


@pytest.mark.parametrize("is_preloaded", [False, True], ids=["python", "any program"])
def test_observe_mode_needs_no_policy(tmp_path, cuda_gpu, is_preloaded):
    variables = json.loads(run([*CLFREQ, "env", "--json"]).stdout)["variables"] if is_preloaded else {}
    command = cuda_program("context = Context(); context.launch('spin', 1000); context.ran()")
    run(command, CLFREQ_MODE=" Observe", CLFREQ_REPORT=str(tmp_path / "report.json"), **variables)
    eventually((tmp_path / "report.json").exists)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["mode"], list(by_name(report)), report["command"]) == ("observe", ["spin"], command)


def test_the_variable_wins_over_the_flag_and_a_wrong_mode_is_refused(tmp_path, cuda_gpu):
    assert wrapped(tmp_path, ["true"], "--mode", "control", CLFREQ_MODE="observe")[1]["switches"] == 0
    assert "--mode is 'watch'" in the_line(run([*CLFREQ, "run", "--mode", "watch", "--", "true"], 2).stderr)


def test_a_report_names_the_wrapped_command_and_fixed_clocks(tmp_path, cuda_gpu):
    inner = cuda_program("context = Context(); context.launch('spin', 1000); context.ran()")
    command = ["sh", "-c", shlex.join(inner) + "; true", "\udcff<b>", "x" * 9000, "unseen"]
    _, report = wrapped(tmp_path, command, CLFREQ_CLOCKS="900")
    assert report["command"][:4] == [*command[:3], "\N{REPLACEMENT CHARACTER}<b>"] and len(report["command"]) == 5
    assert report["command"][4].endswith("xxx...") and report["user"] == getpass.getuser()
    assert (report["policy"], report["max_slowdown"]) == ("fixed", None)
    assert "fixed clocks" in str(Report(report)) and "balanced" not in str(Report(report))


def test_a_kernel_from_an_applications_own_cache_is_said_to_be_unknown(tmp_path, gpu):
    build = "open(sys.argv[1], 'wb').write(cl.Program(ctx, SOURCE).build().binaries[0])"
    run([*program(tmp_path, build), tmp_path / "binary"])
    body = """
        binary = cl.Program(ctx, ctx.devices, [open(sys.argv[1], "rb").read()]).build()
        kernels.update({k.function_name: k for k in binary.all_kernels()})
        launch("stream").wait()
    """
    done, report = wrapped(tmp_path, [*program(tmp_path, body), tmp_path / "binary"], "--mode", "observe")
    assert by_name(report)["stream"]["predicted"]["basis"] == "generic" and not done.stderr
    assert "1 of 1 OpenCL kernel came without source" in report["notes"][0]


def test_a_phase_of_kernels_that_began_before_their_analysis_is_analysed(tmp_path, gpu):
    body = """
        for size in range(1024, 1024 + 64 * 8, 64):
            for _ in range(100):
                launch("stream", size=size), launch("spin", size=size, steps=10)
            queue.finish()
    """
    _, report = wrapped(tmp_path, program(tmp_path, body), "--mode", "observe")
    assert report["phases"] and {one["reason"] for one in report["phases"] + report["kernels"]} == {"observing only"}


def test_every_reason_is_documented():
    manual = (ROOT / "docs/reports.md").read_text()
    assert [reason for reason in Reason if f"`{reason.words('POLICY')}`" not in manual] == []
