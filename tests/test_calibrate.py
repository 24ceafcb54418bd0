import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from clfreq.cli import main
from clfreq.gpu.simulated import Simulation
from clfreq.system import terminal
from clfreq.system.folders import state_dir
from clfreq.training import calibration
from clfreq.training.calibration_folder import Folder
from clfreq.training.cases import file_cases, micro_cases
from clfreq.training.sweeps import read_sweep

pytestmark = pytest.mark.skipif(bool(os.environ.get("CLFREQ_MODE")), reason="CLFREQ_MODE may forbid setting clocks")

APPLICATIONS = Path(__file__).parents[1] / "benchmarks" / "applications"
SAMPLE = Path(__file__).with_name("samples") / "calibration-1"
SOURCE = """kernel void relax(global float4 *a, global const int *b, local float *spare, int n, float by) {
    float4 x = a[3 * get_global_id(0)];
    for (int k = 0; k < n; k++) x = x * by + b[k];
    a[3 * get_global_id(0)] = x;
}"""


@pytest.fixture
def simulate(monkeypatch):
    def simulate(name):
        monkeypatch.setenv("CLFREQ_NVML", f"sim:{name}")
        return Simulation(name, state_dir()).gpus[0]

    return simulate


@pytest.fixture
def own(tmp_path, monkeypatch):
    """The arguments that sweep a user's kernel into the folder ``sweep``."""
    monkeypatch.chdir(tmp_path)
    Path("relax.cl").write_text(SOURCE)
    return ["calibrate", "relax.cl", "--global", "4096", "--arg", "n=8", "--arg", "by=0.5", "--quick"]


def clocks_of(folder="sweep"):
    return {name: [tuple(row.clocks) for row in rows] for name, rows in read_sweep(Path(folder)).measurements.items()}


def test_calibrate_train_predict(simulate, own, capsys):
    gpu = simulate("rtx-3090")
    found = gpu.settings()

    def predicted(*more):
        capsys.readouterr()
        assert main(["predict", "relax.cl", "--json", *more]) == 0
        return json.loads(capsys.readouterr().out)["kernels"][0]

    assert predicted()["basis"] == "extrapolated"
    device, real = calibration.find_gpu()
    cases = [case for case in micro_cases(4096) if case.name in ("float_add_128", "gl_access_8")]
    calibration.calibrate(device, real, cases, Folder(Path("sweep"), real.table, True), calibration.Effort(2, 0.05))
    assert gpu.settings() == found

    sweep = read_sweep(Path("sweep"))
    assert len(sweep.table.cores) > 1
    assert [workload.role for workload in sweep.workloads] == ["micro", "micro"]
    assert sweep.workloads[0].evidence.work.fp32_ops == 128 * 4096
    assert sweep.workloads[1].evidence.shares["gl_access"] > 0.9
    for rows in sweep.measurements.values():
        assert rows[0].clocks == sweep.table.stock
        assert min(rows, key=lambda row: row.clocks).observation.power_w < rows[0].observation.power_w
    for model in ("default", "paper"):
        assert main(["train", "sweep", "--model", model]) == 0
        assert predicted("--model", model)["basis"] == "trained"


def test_redirected_progress_is_a_line_now_and_then(monkeypatch, capfd):
    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=iter([0, 5, 20]).__next__))
    with terminal.progress("T4") as show:
        for done in (40, 41, 42):
            show("blur\x1b", done, 100)
    assert capfd.readouterr().err.splitlines() == [
        "clfreq: T4: blur?: 40 of 100 done",
        "clfreq: T4: blur?: 42 of 100 done, about 10 min left",
    ]


def test_an_interrupted_calibration_restores_the_clocks_and_goes_on(simulate, own):
    gpu = simulate("v100-sxm2")
    found, command = gpu.settings(), [sys.executable, "-m", "clfreq", *own, "--pairs", "6", "--json"]
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=interruptible) as process:
        while process.poll() is None and not (gpu.lock_high_mhz and Path("sweep/sweep.csv").exists()):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read().splitlines()
    assert said[0].startswith("clfreq: simulated Tesla V100-SXM2: relax_4096: 0 of ")
    assert "the same command goes on" in said[-1]
    assert process.returncode == 130
    for _ in range(1000):  # the keeper may still be at it
        time.sleep(0.01 * (gpu.settings() != found))
    assert gpu.settings() == found
    before, calls = Path("sweep/sweep.csv").read_text(), len(gpu.calls())
    kept = len(clocks_of()["relax_4096"])

    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["simulated"] is json.loads(Path("sweep/device.json").read_text())["simulated"] is True
    assert kept < result["rows"] == len(set(clocks_of()["relax_4096"])) >= 6
    assert [line.split(",")[:4] for line in Path("sweep/sweep.csv").read_text().splitlines()[: kept + 1]] == [
        line.split(",")[:4] for line in before.splitlines()
    ]
    assert sum(call.name.endswith("SetGpuLockedClocks") for call in gpu.calls()[calls:]) == result["rows"] - kept
    assert gpu.settings() == found


def test_clamped_clocks_are_dropped_and_the_counter_gives_the_power(simulate, own, capsys):
    gpu = simulate("v100-sxm2")
    gpu.cap_mhz, gpu.draw_w, gpu.settles_s = 1200, 150, 0.1
    assert main([*own, "--pairs", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["clamped"] == 1
    assert clocks_of() == {"relax_4096": [(1200, 877), (135, 877)]}
    sweep = read_sweep(Path("sweep"))
    assert (sweep.table.stock, sweep.table.cores) == ((1200, 877), {877: [135, 1200]})
    assert sweep.measurements["relax_4096"][0].observation.power_w == pytest.approx(150, rel=0.3)


def test_an_old_gpu_has_auto_boost_off_meanwhile_and_its_power_sampled(simulate, own):
    gpu = simulate("gtx-titan-x")
    gpu.draw_w, found = 120, gpu.settings()
    shutil.copytree(APPLICATIONS, "apps", ignore=lambda _, names: [name for name in names if "ftle" not in name])
    assert main(["calibrate", "apps", "--size", "1024", "--size", "4096", "--quick", "--pairs", "2"]) == 0
    boosts = [call.first for call in gpu.calls() if "AutoBoost" in call.name]
    assert (boosts, gpu.settings()) == ([0, 1], found)
    sweep = read_sweep(Path("sweep"))
    assert {w.name: w.evidence.work.items for w in sweep.workloads} == {"ftle_1024": 1024, "ftle_4096": 4096}
    assert sweep.measurements["ftle_1024"][0].observation.power_w == pytest.approx(120, rel=1e-3)


def test_a_card_that_computes_below_its_top_memory_clock_keeps_its_rows(simulate, own, monkeypatch):
    monkeypatch.setattr(calibration, "WARM_UP_S", 0)
    gpu = simulate("rtx-3090")
    gpu.p2_mem_mhz = 9501
    gpu.refuse("SetMemoryLockedClocks")  # which also keeps the sweep short
    assert main([*own, "--pairs", "2"]) == 0
    assert clocks_of() == {"relax_4096": [(2100, 9501), (210, 9501)]}
    assert not [call for call in gpu.calls() if call.name == "SetMemoryLockedClocks" and call.second >= 9501]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda gpu: setattr(gpu, "ignores_core_lock", 1), "ignores the core clock"),
        (lambda gpu: setattr(gpu, "counter_error", 1), "is unknown: its counter gives"),
        (lambda gpu: gpu.refuse("ResetGpuLockedClocks"), "`clfreq reset`"),
    ],
)
def test_a_driver_that_misbehaves_is_named(simulate, own, capfd, monkeypatch, fault, cause):
    monkeypatch.setattr(calibration, "WARM_UP_S", 0)
    monkeypatch.setattr(calibration, "AVERAGED_S", 0)
    fault(gpu := simulate("v100-sxm2"))
    assert main([*own, "--pairs", "2"]) == 1
    assert cause in capfd.readouterr().err
    gpu.refused = b""
    assert main(["reset"]) == 0 and not gpu.lock_high_mhz


@pytest.mark.parametrize("mode", ["observe", " OFF "])
def test_a_mode_that_only_observes_refuses(simulate, own, monkeypatch, capfd, mode):
    gpu = simulate("v100-sxm2")
    monkeypatch.setenv("CLFREQ_MODE", mode)
    assert main(own) == 1
    assert "CLFREQ_MODE" in capfd.readouterr().err
    assert not gpu.calls() and not Path("sweep").exists()


@pytest.mark.parametrize(("trouble", "cause"), [("forbidden", "needs root"), ("shared", "the GPU to itself")])
def test_a_gpu_that_cannot_be_had_is_left_alone(simulate, own, capfd, trouble, cause):
    gpu = simulate("v100-sxm2")
    found, gpu.no_permission = gpu.settings(), trouble == "forbidden"
    if trouble == "shared":
        gpu.add_process(os.getppid(), 90)
    assert main(own) == 1
    assert cause in capfd.readouterr().err
    assert gpu.settings() == found and not Path("sweep").exists()


def test_a_folder_of_the_first_format_is_taken_up(simulate, own, capfd):
    gpu = simulate("v100-sxm2")
    shutil.copytree(SAMPLE, "sweep")
    assert main([*own, "--pairs", "2"]) == 0
    assert not gpu.calls() and clocks_of() == clocks_of(SAMPLE)
    assert main([*own, "--arg", "n=9"]) == 2
    assert "another source or arguments" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "upgrade clfreq"),
        ({"format": None}, "did not write it"),
        ({"simulated": False}, "sweep of a real"),
        ({"resume": []}, "damaged"),
    ],
)
def test_another_sweep_is_not_written_over(simulate, own, capfd, change, cause):
    simulate("v100-sxm2")
    device = shutil.copytree(SAMPLE, Path("sweep")) / "device.json"
    device.write_text(json.dumps(json.loads(device.read_text()) | change))
    assert main(own) == 2
    assert cause in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("relax.cl", "--global"),
        ("relax.cl --global 64 --arg n=1", "--arg by=VALUE"),
        ("relax.cl --global 64 --arg n=1 --arg by=1 --arg m=1", "it has a, b, spare, n, by"),
        ("relax.cl --global 64 --arg n=1.5 --arg by=1", "no int"),
        ("relax.cl --global 64 --arg n=1 --arg by=1 --arg a=-1", "--arg a=N"),
        ("gone.cl --global 64", "no gone.cl"),
        (".", "holds no application"),
        ("--global 64", "describe a FILE.cl"),
        ("--pairs 0", "positive"),
    ],
)
def test_bad_input_gets_one_line(simulate, own, capfd, arguments, cause):
    gpu = simulate("v100-sxm2")
    assert main(["calibrate", *arguments.split()]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line
    assert not gpu.calls()


def test_made_up_buffers_hold_all_that_the_kernel_touches(own):
    (case,) = file_cases(Path("relax.cl"), "", [[1 << 18]], {"n": 1 << 20, "by": 1})
    lengths = case.prepare().buffer_bytes
    assert lengths[0] >= 3 * 16 << 18 and lengths[1] >= 4 << 20


def test_a_quick_calibration_is_planned_to_take_under_five_minutes():
    slowest_s = calibration.REACH_S + calibration.SETTLE_S + 0.1 + calibration.QUICK.window_s + 0.05
    assert len(micro_cases(quick=True)) * (calibration.QUICK.pairs + 1) * slowest_s < 300
