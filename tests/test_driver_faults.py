"""A driver that misbehaves under a real job: the clocks come back, or the user is told, and the report is true."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from cluster.machine import Service, scratch
from support import CLFREQ, eventually, helpers, program, simulate, start, the_line

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient
from clfreq.reports import Report
from clfreq.system.folders import cache_dir, state_dir

UNTIL_TOLD = """
    import select
    launch("spin").wait()
    print(flush=True)
    while not select.select([0], [], [], 0.005)[0]:
        launch("spin").wait()
"""


class Job:
    """Keeps the GPU busy, under the wrapper, until it is finished."""

    def __init__(self, process, report_path):
        self.process, self.report_path = process, report_path
        process.stdout.readline()

    def line(self):
        return the_line(self.process.stderr.readline())

    def finish(self, status=0):
        """What else it said, and its report's GPU."""
        self.process.stdin.close()
        said = self.process.stderr.read()
        assert self.process.wait() == status, said
        self.report = json.loads(self.report_path.read_text())
        return said, self.report["gpus"][0]


@pytest.fixture(scope="module")
def analyses(tmp_path_factory):
    """The jobs share a cache, so that their program is analysed once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def begin(tmp_path, analyses, monkeypatch):
    monkeypatch.setenv("CLFREQ_CACHE_DIR", str(analyses))
    shutil.rmtree(analyses / "profiles", ignore_errors=True)
    with contextlib.ExitStack() as stack:

        def begin(**variables):
            path = tmp_path / "report.json"
            command = [*CLFREQ, "run", "--report", path, "--", *program(tmp_path, UNTIL_TOLD)]
            process = stack.enter_context(start(command, CLFREQ_POLICY="energy", **variables))
            stack.callback(process.kill)
            return Job(process, path)

        yield begin


def journals():
    return list(state_dir().glob("journal-*"))


def profiles():
    return list(cache_dir().glob("profiles/*"))


def table(job):
    return str(Report(job.report))


def test_a_container_that_loses_its_gpus_is_told_so_and_fails_a_strict_job(gpu, begin):
    job = begin(CLFREQ_CLOCKS="900", CLFREQ_STRICT="1")
    eventually(lambda: gpu.lock_high_mhz == 900)
    gpu.failure = 999
    said, reported = job.finish(status=1)
    assert said.count("unknown error): run `clfreq reset`") == 1
    assert reported["restored"] is False and not reported["controlled"] and journals()
    assert "NOT RESTORED" in table(job) and not profiles()
    gpu.failure = 0  # the fixture waits for the keeper's next try


def test_a_lost_gpu_that_returns_during_the_job_is_restored(gpu, begin):
    job = begin(CLFREQ_CLOCKS="900")
    eventually(lambda: gpu.lock_high_mhz == 900)
    gpu.lost = 1
    assert "lost): run `clfreq reset`" in job.line() and journals()
    gpu.lost = 0
    eventually(lambda: not gpu.lock_high_mhz and not journals())
    eventually(lambda: not helpers("keeper"))  # which the job lets go once it has learned of that
    said, reported = job.finish()
    assert not said and reported["restored"] and not reported["controlled"] and reported["energy_j"] is None


@pytest.mark.parametrize(("kind", "variables"), [("core", {}), ("memory", {"CLFREQ_CLOCKS": "1200,5001"})])
def test_an_ignored_lock_is_noticed_and_nothing_is_claimed_or_learned(monkeypatch, begin, kind, variables):
    (gpu,) = simulate(monkeypatch, "rtx-3090")
    found = gpu.settings()
    setattr(gpu, f"ignores_{kind}_lock", 1)
    job = begin(**variables)
    assert f"ignores the {kind} clock" in job.line() and gpu.settings() == found
    said, reported = job.finish()
    assert not said and not reported["controlled"] and f"ignores the {kind} clock" in reported["why_not"]
    assert (reported["saved_j"], reported["savings_basis"], reported["restored"]) == (0, "none", True)
    assert not any(kernel["saving"] for kernel in job.report["kernels"]) and not profiles()
    assert "Energy saved  unknown" in table(job)


def test_a_geforce_in_p2_with_a_late_clock_a_power_cap_and_a_stuck_counter_is_controlled(monkeypatch, begin):
    """Another job raises the clock for a while, too. None of it is an ignored lock."""
    (gpu,) = simulate(monkeypatch, "rtx-3090")
    gpu.p2_mem_mhz, gpu.settles_s, gpu.cap_mhz = 9501, 0.5, 1800
    gpu.counter_is_stuck, gpu.draw_w, gpu.counter_read_us = 1, 200, 3000
    job = begin(CLFREQ_CLOCKS="1200")
    eventually(lambda: gpu.core_mhz == 1200)
    with contextlib.closing(KeeperClient()) as other:
        other.lease(open_gpus()[0], Clocks(1950, 9751))
        eventually(lambda: gpu.core_mhz == 1800)
    eventually(lambda: gpu.core_mhz == 1200)
    said, reported = job.finish()
    assert "has stopped; sampled power stands in" in the_line(said) and reported["energy_from"] == "power"
    assert reported["energy_j"] == pytest.approx(200 * reported["time_s"], rel=0.05)
    assert reported["controlled"] and reported["restored"] and reported["savings_basis"] != "none"
    assert reported["stock"]["mem_mhz"] == job.report["kernels"][0]["choice"]["mem_mhz"] == 9501
    assert not any("Memory" in call.name for call in gpu.calls())


def test_sensors_that_disagree_give_no_figure(gpu, begin):
    gpu.power_error = -0.6
    job = begin(CLFREQ_CLOCKS="900")
    assert "is unknown: its counter gives" in job.line()
    _, reported = job.finish()
    assert (reported["energy_j"], reported["savings_basis"]) == (None, "none") and not profiles()


def test_an_idle_service_lets_go_of_the_driver_and_takes_it_up_again(monkeypatch):
    service = Service(scratch(), "t4").start()
    (simulated,), low = service.gpus, Clocks(900, 5001)

    def has_driver():
        return service.variables["SIMULATION_FILE"] in Path(f"/proc/{service.process.pid}/maps").read_text()

    try:
        for name, value in service.variables.items():
            monkeypatch.setenv(name, value)
        (gpu,) = open_gpus()
        with contextlib.closing(KeeperClient()) as keeper:
            eventually(lambda: not has_driver())
            assert list(keeper.status()) == [gpu.uuid] and not has_driver()
            simulated.lost = 1
            with pytest.raises(ControlError, match="lost"):
                keeper.lease(gpu, low)
            assert not has_driver()
            simulated.lost = 0
            assert keeper.lease(gpu, low).clocks == low and has_driver()
        eventually(lambda: not has_driver())
        assert service.is_as_found()
    finally:
        assert service.stop() == os.EX_OK
