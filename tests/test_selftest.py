"""The self-test passes on sound simulated GPUs, and fails at the step that a simulated fault belongs to."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import cards
import pytest
from cluster.machine import Service, scratch
from support import CLFREQ, SLOW, eventually, helpers, run, simulate, simulate_cuda, start, the_line

from clfreq.cli import main
from clfreq.gpu import catalog, open_gpus, simulated_cuda
from clfreq.gpu.simulated import Simulation
from clfreq.keeper.client import KeeperClient
from clfreq.selftest import kernels, steps
from clfreq.selftest.session import Pace
from clfreq.system.folders import cache_dir, state_dir

SELFTEST = [*CLFREQ, "selftest"]
NAMES = [step.name for step in steps.STEPS]
READING = NAMES[: NAMES.index("keeper")]
QUICK = Pace(warm_up_s=0.1, clock_s=0.15, power_s=0.9, patience_s=0.7)
GPUS = list(json.loads((catalog.DATA / "gpus.json").read_text())["gpus"])


def selftest(*names, pace=QUICK, before=None):
    """Runs these steps, or all, and those that they need. ``before`` has a function for some of them."""
    wanted = set(names or NAMES)
    for step in reversed(steps.STEPS):
        wanted.update(step.needs if step.name in wanted else ())
    chosen = [step for step in steps.STEPS if step.name in wanted]
    return steps.run(lambda step: (before or {}).get(step.name, lambda: None)(), pace, chosen)


def verdicts(result, passed):
    return [step.name for step in result.steps if step.passed is passed]


def detail(result, name):
    return next(step.detail for step in result.steps if step.name == name)


def setting(**fields):
    def inflict(gpu):
        for name, value in fields.items():
            setattr(gpu, name, value)

    return inflict


def refusing(*calls, status=3):
    return lambda gpu: gpu.refuse(*calls, status=status)


def test_in_observe_mode_it_reads_sets_nothing_and_says_so(cuda_gpu, monkeypatch):
    monkeypatch.setenv("CLFREQ_MODE", "observe")
    monkeypatch.setenv("CLFREQ_CLOCKS", "900")
    (state_dir() / f"journal-{cuda_gpu.uuid.decode()}.json").write_text("damaged, which a keeper would undo")
    result = selftest()
    assert (verdicts(result, True), result.failed, result.set_clocks) == (READING, [], False), str(result)
    assert "It set nothing" in str(result) and "CLFREQ_MODE=observe" in detail(result, "saving")
    assert not cuda_gpu.calls() and not list(cache_dir().glob("*"))
    assert max(map(len, str(result).splitlines()[1:])) <= 100


def test_on_opencl_it_sets_core_and_memory_and_restores_them(monkeypatch):
    (gpu,) = simulate(monkeypatch, "rtx-3090")
    gpu.p2_mem_mhz, gpu.cap_mhz, found = 9501, 1800, gpu.settings()
    result = selftest("switch time", "restored")
    assert all(step.passed for step in result.steps) and result.set_clocks, str(result)
    assert "core set to 1530, 1260, 990 MHz, read 1530, 1260, 990; memory set to 5001" in detail(
        result, "clock reached"
    )
    assert gpu.settings() == found


# The GPU, the fault, the one step that fails, and words of its detail.
FAULTS = {
    "lost": ("a100-sxm4-80gb", setting(lost=1), "gpu found", "lost"),
    "every call fails": ("a100-sxm4-80gb", setting(failure=999), "gpu found", "unknown error"),
    "a stranger computes": ("a100-sxm4-80gb", lambda gpu: gpu.add_process(1, 80), "gpu free", "process 1 is using"),
    "a stranger draws": ("rtx-3090", lambda gpu: gpu.add_process(1, 15, True), "gpu free", "process 1 is using"),
    "an unlisted stranger": (
        "a100-sxm4-80gb",
        lambda gpu: (gpu.add_process(1, 80), gpu.refuse("GetComputeRunningProcesses_v3")),
        "gpu free",
        "busy for 80%",
    ),
    "no clock is shown": ("a100-sxm4-80gb", refusing("GetClockInfo"), "stock clocks", "no core clock"),
    "stuck counter": ("a100-sxm4-80gb", setting(counter_is_stuck=1), "energy counter", "stood still"),
    "wrong counter": ("a100-sxm4-80gb", setting(counter_error=0.5), "energy counter", "one of them is wrong"),
    "wrong power": ("a100-sxm4-80gb", setting(power_error=-0.4), "energy counter", "one of them is wrong"),
    "power reads zero": ("a100-sxm4-80gb", setting(power_error=-1), "energy counter", "power sensor 0 W"),
    "impossible counter": (
        "a100-sxm4-80gb",
        lambda gpu: (gpu.refuse("GetPowerUsage", "GetFieldValues"), setattr(gpu, "counter_error", 9)),
        "energy counter",
        "cannot draw",
    ),
    "MIG": ("a100-sxm4-80gb", setting(mig=1), "keeper", "MIG"),
    "MPS": ("a100-sxm4-80gb", setting(mps=1), "keeper", "MPS"),
    "no way to set": ("gt-1030", refusing("GetApplicationsClock"), "keeper", "supports neither"),
    "no permission": ("a100-sxm4-80gb", setting(no_permission=1), "clock reached", "needs root"),
    "failing setter": ("a100-sxm4-80gb", refusing("SetGpuLockedClocks", status=999), "clock reached", "unknown error"),
    "ignored core lock": ("a100-sxm4-80gb", setting(ignores_core_lock=1), "clock reached", "ignores the core"),
    "ignored memory lock": ("rtx-3090", setting(ignores_memory_lock=1), "clock reached", "ignores the memory"),
    "ignored application clocks": (
        "quadro-p2000",
        setting(ignores_application_clocks=1),
        "clock reached",
        "ignores application",
    ),
    "late clock": ("a100-sxm4-80gb", setting(settles_s=1.0), "switch time", "counts on"),
    "slow setter": ("a100-sxm4-80gb", setting(blocks_s=0.8), "switch time", "counts on"),
    "failing reset": ("a100-sxm4-80gb", refusing("ResetGpuLockedClocks", status=999), "restored", "clfreq reset"),
}
QUICK_FAULTS = ("lost", "wrong counter", "ignored core lock", "failing reset")


def inflicted(monkeypatch, fault):
    name, inflict, step, cause = FAULTS[fault]
    (gpu,) = simulate_cuda(monkeypatch, name)
    found = gpu.settings()
    inflict(gpu)
    return gpu, found, step, cause


def is_mended(gpu, found):
    gpu.refused = gpu.refused.replace(b" ResetGpuLockedClocks ", b" ")
    return run([*CLFREQ, "reset"]) and gpu.settings() == found


@pytest.mark.parametrize("fault", QUICK_FAULTS)
def test_a_fault_fails_its_step(monkeypatch, fault):
    gpu, found, step, cause = inflicted(monkeypatch, fault)
    result = selftest(step, "clock reached" if step == "restored" else step)
    assert result.failed == [step] and cause in detail(result, step), str(result)
    assert gpu.settings() == found or (fault == "failing reset" and is_mended(gpu, found))


@SLOW
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_fails_no_other_step_of_the_command(monkeypatch, fault):
    gpu, found, step, cause = inflicted(monkeypatch, fault)
    printed = json.loads(run([*SELFTEST, "--json"], 1).stdout)
    failed = {one["name"]: one["detail"] for one in printed["steps"] if one["passed"] is False}
    assert list(failed) == [step] and cause in failed[step], failed
    assert gpu.settings() == found or (fault == "failing reset" and is_mended(gpu, found))
    assert NAMES.index(step) > NAMES.index("keeper") or step == "energy counter" or not gpu.calls()


@SLOW
@pytest.mark.parametrize(
    ("step", "cap_mhz", "cause"),
    [
        ("clock reached", 900, "a power cap or heat"),
        ("restored", 780, "accepted the restore, but"),
        ("restored after kill", 780, "accepted the restore, but"),
    ],
)
def test_a_clock_that_stays_down_is_noticed(cuda_gpu, step, cap_mhz, cause):
    result = selftest("clock reached", step, before={step: lambda: setattr(cuda_gpu, "cap_mhz", cap_mhz)})
    assert result.failed == [step] and cause in detail(result, step), str(result)


def with_curves(gpu, **curves):
    sound = {"stream": simulated_cuda.made_up_curve(gpu, 0.7), "spin": simulated_cuda.made_up_curve(gpu, 2)}
    simulated_cuda.variables(Simulation("", state_dir()), sound | curves)


@SLOW
def test_a_clock_that_only_the_sensor_follows_is_noticed(cuda_gpu):
    with_curves(cuda_gpu, spin=simulated_cuda.made_up_curve(cuda_gpu, 0.1))
    result = selftest("clock reached")
    assert result.failed == ["clock reached"] and "shown as set, but" in detail(result, "clock reached")


def at_one_energy(gpu, slows_below):
    return [point._replace(power_w=300 / point.time) for point in simulated_cuda.made_up_curve(gpu, slows_below)]


@SLOW
def test_a_saving_on_one_of_the_kernels_is_enough(cuda_gpu):
    with_curves(cuda_gpu, stream=at_one_energy(cuda_gpu, 0.3))
    result = selftest("energy counter", "saving", pace=replace(Pace(), policy_s=4))
    assert not result.failed and "compute-bound" in detail(result, "saving"), str(result)


@SLOW
def test_a_gpu_on_which_nothing_can_be_saved_fails_there(cuda_gpu):
    with_curves(cuda_gpu, stream=at_one_energy(cuda_gpu, 0.3), spin=at_one_energy(cuda_gpu, 2))
    result = selftest("energy counter", "saving", pace=replace(Pace(), policy_s=4))
    assert result.failed == ["saving"] and "saved nothing" in detail(result, "saving"), str(result)


@SLOW
def test_a_broken_slowdown_limit_is_noticed(cuda_gpu):
    """The GPU is slow for just as long as a job runs, whatever its clocks."""
    done = threading.Event()

    def throttle():
        while not done.wait(0.1):
            cuda_gpu.cap_mhz = 600 if helpers("governor") else 0

    thread = threading.Thread(target=throttle)
    try:
        result = selftest("energy counter", "saving", pace=replace(Pace(), policy_s=4), before={"saving": thread.start})
    finally:
        done.set()
    assert result.failed == ["saving"] and "broke its limit" in detail(result, "saving"), str(result)


def test_a_gpu_with_a_lease_is_refused_and_the_json_lists_every_step(gpu, capfd, monkeypatch):
    monkeypatch.setattr("clfreq.cli.selftest.Pace", lambda: QUICK)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with contextlib.closing(KeeperClient()) as other:
        other.lease(open_gpus()[0], None)
        assert main(["selftest", "--json"]) == 1
    out, err = capfd.readouterr()
    printed = json.loads(out)
    assert (printed["format"], printed["gpu"], printed["simulated"]) == (1, "NVIDIA A100-SXM4-80GB", True)
    assert [(one["name"], one["passed"]) for one in printed["steps"]] == [
        ("gpu found", True),
        ("gpu free", False),
        *((name, None) for name in NAMES[2:]),
    ]
    assert err.splitlines() == ["clfreq: step 1 of 12: gpu found", "clfreq: step 2 of 12: gpu free"]


@SLOW
def test_a_stranger_who_comes_later_ends_it(cuda_gpu):
    result = selftest(before={"clock reached": lambda: cuda_gpu.add_process(1, 80)})
    assert result.failed == ["clock reached"] and verdicts(result, None) == NAMES[NAMES.index("switch time") :]
    assert not cuda_gpu.calls()


def test_the_named_gpu_is_tested_and_no_other_stands_in_for_it(monkeypatch):
    _, second = simulate_cuda(monkeypatch, "t4,h200")
    monkeypatch.setenv("CLFREQ_APIS", "cuda")
    monkeypatch.setenv("CLFREQ_GPU", second.uuid.decode())
    assert "CUDA device NVIDIA H200, matched by uuid" in detail(selftest("gpu found"), "gpu found")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert "CUDA lists no device that is NVIDIA H200" in detail(selftest("gpu found"), "gpu found")


def test_a_driver_that_crashes_fails_a_step_and_not_the_command(gpu, tmp_path, monkeypatch):
    (tmp_path / "crash.c").write_text("int cuDriverGetVersion(int *version) { return *(volatile int *)0; }")
    run(["cc", "-shared", "-fPIC", tmp_path / "crash.c", "-o", tmp_path / "libcuda.so.1"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv("CLFREQ_APIS", "cuda")
    assert "ended by signal 11" in detail(selftest("gpu found"), "gpu found")


@pytest.mark.parametrize("variable", ["CLFREQ_MODE", "CLFREQ_APIS"])
def test_a_wrong_variable_gets_one_line(gpu, capfd, monkeypatch, variable):
    monkeypatch.setenv(variable, "obsrve")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert main(["selftest"]) == 2 and variable in the_line(capfd.readouterr().err)


def workers():
    mark, found = f"CLFREQ_STATE_DIR={os.environ['CLFREQ_STATE_DIR']}\0".encode(), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b'"Repeat"' in (process / "cmdline").read_bytes() and mark in (process / "environ").read_bytes():
                found.append(int(process.name))
    return found


@SLOW
@pytest.mark.parametrize("step", ["clock reached", "saving"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_however_it_ends_the_clocks_come_back_and_the_kernels_stop(cuda_gpu, step, number):
    found = cuda_gpu.settings()
    interruptible = "import signal, sys, clfreq.cli; signal.signal(2, signal.default_int_handler); "
    with start([sys.executable, "-c", f"{interruptible}sys.exit(clfreq.cli.main(['selftest']))"]) as process:
        assert any(line.endswith(f": {step}\n") for line in process.stderr)
        eventually(lambda: cuda_gpu.lock_high_mhz)
        os.killpg(process.pid, number)
        said = process.stderr.read()
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number and "no clock is left set" in the_line(said)
        assert cuda_gpu.settings() == found and not workers()
    eventually(lambda: cuda_gpu.settings() == found and not workers())


def passes(may_not_run=(), command=SELFTEST):
    done = run([*command, "--json"], None)
    printed = json.loads(done.stdout)
    print(*(f"{one['name']}: {one['passed']}: {one['detail']}" for one in printed["steps"]), sep="\n")
    assert {one["name"] for one in printed["steps"] if not one["passed"]} <= set(may_not_run)
    assert done.returncode == 0 and printed["set_clocks"] and printed["simulated"]
    return {one["name"]: one["detail"] for one in printed["steps"]}


@SLOW
@pytest.mark.parametrize("name", GPUS)
@pytest.mark.parametrize("driver", [simulate_cuda, simulate], ids=["cuda", "pocl"])
def test_it_passes_on_each_sound_gpu(monkeypatch, driver, name):
    (gpu,) = driver(monkeypatch, name)
    found = gpu.settings()
    passes(["energy counter"] if b"GetTotalEnergyConsumption" in gpu.refused else [])
    assert gpu.settings() == found


QUIRKS = {
    "a late clock and slow calls": setting(settles_s=0.3, counter_read_us=3000, queues_calls=1),
    "a power cap and P2": setting(cap_mhz=1800, p2_mem_mhz=9501),
    "application clocks alone": setting(no_permission=1, anyone_sets_application_clocks=1),
    "averaged power": lambda gpu: (gpu.refuse("GetFieldValues"), setattr(gpu, "average_over_s", 1)),
    "an idle context and a desktop": lambda gpu: (gpu.add_process(1, 0), gpu.add_process(2, 3, True)),
}


@SLOW
@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_quirk_is_no_fault(monkeypatch, quirk):
    (gpu,) = simulate_cuda(monkeypatch, "rtx-3090")
    QUIRKS[quirk](gpu)
    passes()


@SLOW
def test_it_passes_through_the_service(monkeypatch):
    service = Service(scratch(), "t4").start()
    try:
        for name, value in service.variables.items():
            monkeypatch.setenv(name, value)
        simulate_cuda(monkeypatch, "t4")
        assert passes()["keeper"].startswith("the service") and service.is_as_found()
    finally:
        assert service.stop() == os.EX_OK


@contextlib.contextmanager
def drawing_power(card):
    """A simulated card knows nothing of the kernels, so it is told whenever a worker runs."""
    stock_mhz, done = card.clocks()[0], threading.Event()

    def follow():
        while not done.wait(0.02):
            is_working = bool(workers())
            share = 0.3 + 0.7 * (card.clocks()[0] / stock_mhz) ** 2 if is_working else 0.1
            card.draw(share * card.model.full_w, is_working)

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@SLOW
@pytest.mark.parametrize("kind", cards.KINDS)
def test_it_passes_on_each_amd_and_intel_card(monkeypatch, kind):
    with contextlib.ExitStack() as stack:
        try:
            machine = stack.enter_context(cards.mounted(kind))
        except cards.CannotMount as error:
            pytest.skip(str(error))
        (card,) = machine.cards
        monkeypatch.setenv("CLFREQ_SYSFS", str(machine.folder))
        monkeypatch.delenv("CLFREQ_MODE", raising=False)
        found = card.state()
        lacks = ["energy counter"] * (kind not in ("i915", "xe")) + ["saving"] * (not card.model.has_power_reading)
        with drawing_power(card):
            passes(lacks)
        assert card.state() == found


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_ptx_assembles(tmp_path, architecture):
    if not (ptxas := shutil.which("ptxas")):
        pytest.skip("needs ptxas, from CUDA's toolkit or PyPI's nvidia-cuda-nvcc-cu12")
    (tmp_path / "kernels.ptx").write_text(kernels.PTX)
    subprocess.run([ptxas, "--warning-as-error", "-arch", architecture, "kernels.ptx"], cwd=tmp_path, check=True)
