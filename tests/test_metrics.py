"""``clfreq serve --metrics``."""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import cards
import pytest
from cluster.machine import Service, needs_root, scratch
from support import CLFREQ, SLOW, eventually, run, the_line
from test_service_install import set_up

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import Sample, open_gpus
from clfreq.keeper import install, metrics, sensor
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.tally import State, Tally

LOW, TOP = Clocks(900, 1593), Clocks(1410, 1593)
UNKNOWN_ERROR = 999
# The service, with less waiting between its readings and its writes.
HURRIED = """
import sys, time
from clfreq import cli
from clfreq.keeper import metrics_file, sensor, server
metrics_file.SOONEST_S, sensor.EVERY_S, server.IDLE_S, server.CHECK_EVERY_S = 0.02, 0.15, 0.1, 0.1
{}
sys.exit(cli.main())
"""


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """On two GPUs. The test fails unless the service stops cleanly, with both as they were found."""
    started = []

    def serve(fault="", path=tmp_path / "clfreq.prom", names="a100-sxm4-80gb,a100-sxm4-80gb"):
        service = Service(scratch(), names, f"metrics = {path}", [sys.executable, "-c", HURRIED.format(fault)])
        for name, value in service.variables.items():
            monkeypatch.setenv(name, value)
        service.metrics = path
        started.append(service)
        return service.start()

    yield serve
    for service in started:
        assert service.stop() == 0 and service.is_as_found() and "Traceback" not in service.log(), service.log()


def client():
    return contextlib.closing(KeeperClient(start=False))


def shown(service, gpu, when=lambda found: found):
    """The GPU's metrics by their short names, once they meet the condition."""

    def look():
        text = service.metrics.read_text() if service.metrics.exists() else ""
        lines = re.findall(rf'(?m)^clfreq_gpu_(\w+){{gpu="{gpu.uuid}"}} (.*)', text)
        found = {name: float(value) for name, value in lines}
        return found and when(found) and found

    return eventually(look)


def threads_of(service):
    return len(os.listdir(f"/proc/{service.process.pid}/task"))


def test_a_lease_shows_and_the_counts_outlast_the_closing_of_idle_gpus(serve):
    service, (gpu, other) = serve(), open_gpus()
    untouched = shown(service, other)
    assert set(untouched.values()) == {0} and {"leases", "energy_joules_total", "refusals_total"} <= set(untouched)
    service.gpus[0].draw_w = 200
    with client() as keeper:
        keeper.lease(gpu, LOW)
        leased = shown(service, gpu, lambda found: found["energy_joules_total"])
        with pytest.raises(ControlError):
            keeper.lease(gpu, Clocks(901, 1593))
    assert (leased["leases"], leased["set_core_clock_hertz"], leased["core_clock_hertz"]) == (1, 900e6, 900e6)
    assert (leased["set_memory_clock_hertz"], leased["memory_clock_hertz"], leased["power_watts"]) == (1593e6,) * 2 + (
        200,
    )

    eventually(lambda: threads_of(service) == 2)  # the GPUs are closed
    idle = shown(service, gpu, lambda found: "power_watts" not in found and not found["leases"])
    assert set(idle) == set(untouched) and idle["refusals_total"] == 1
    assert idle["below_stock_seconds_total"] > 0 and idle["energy_joules_total"] > leased["energy_joules_total"]
    with client() as keeper:
        keeper.lease(gpu, TOP)
        again = shown(service, gpu, lambda found: "power_watts" in found)
    assert again["below_stock_seconds_total"] == idle["below_stock_seconds_total"]
    assert again["leased_seconds_total"] > idle["leased_seconds_total"] and shown(service, other) == untouched
    assert "clfreq_up 1\n" in service.metrics.read_text() and service.metrics.stat().st_mode & 0o777 == 0o644
    assert service.stop() == 0 and "clfreq_up 0\n" in service.metrics.read_text()
    assert [path.name for path in service.metrics.parent.glob("*clfreq.prom*")] == ["clfreq.prom"]


def test_a_restore_that_fails_counts_once_and_shows_until_it_succeeds(serve):
    service, gpu = serve("import clfreq.keeper.gpu_thread as m; m.CHECK_EVERY_S = 0.02"), open_gpus()[0]
    with client() as keeper:
        keeper.lease(gpu, LOW)
        service.gpus[0].refuse("ResetGpuLockedClocks", status=UNKNOWN_ERROR)
    shown(service, gpu, lambda found: found["restore_failing"])
    eventually(lambda: len(service.gpus[0].calls()) > 20)
    service.gpus[0].refused = b""
    assert shown(service, gpu, lambda found: not found["restore_failing"])["failed_restores_total"] == 1


@pytest.mark.parametrize("stuck", ["nvidia.NvidiaGpu.energy_j", "metrics_file.replacing"])
def test_a_reading_or_a_write_that_hangs_holds_up_no_lease_restore_or_exit(serve, tmp_path, stuck):
    hang = f"lambda _: (open({str(tmp_path / 'hangs')!r}, 'w'), time.sleep(1000))"
    service = serve(f"from clfreq.gpu import nvidia; metrics_file.LAST_WRITE_S = 0.1; {stuck} = {hang}")
    gpu = open_gpus()[0]
    with client() as keeper:
        keeper.lease(gpu, LOW)
        eventually((tmp_path / "hangs").exists)
        keeper.release(gpu)
        assert service.is_as_found()
        keeper.lease(gpu, LOW)
        assert service.gpus[0].lock_high_mhz == 900 and service.stop() == 0


def test_a_file_that_cannot_be_written_gets_one_line_and_is_written_when_it_can(serve, tmp_path):
    service, gpu = serve(path=tmp_path / "later/clfreq.prom"), open_gpus()[0]
    with client() as keeper:
        keeper.lease(gpu, LOW)
        eventually(lambda: "cannot write the metrics" in service.log())
        time.sleep(0.1)
        service.metrics.parent.mkdir()
        assert shown(service, gpu)["leases"] == 1 and service.log().count("cannot write") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--metrics", "."], "not a regular file"), (["--metrics", "m", "--install", "--root", "."], "put `metrics =")],
)
def test_a_wrong_flag_gets_one_line(tmp_path, gpu, options, cause):
    assert cause in the_line(run([*CLFREQ, "serve", *options], 2, cwd=tmp_path).stderr)


def reading(at_s, power_w, counter_j):
    return sensor.Reading(at_s, Sample(None, None, power_w), counter_j)


@pytest.mark.parametrize(
    ("before", "after", "used_j"),
    [
        ((100, 50), (100, 280), 230),
        ((100, None), (200, None), 300),
        ((None, 0), (150, 0), 300),
        ((100, 9000), (100, 3), 200),
        ((100, 0), (100, 1e9), 200),
        ((None, None), (None, None), None),
    ],
    ids=["counter", "no counter", "stands", "goes back", "jumps", "neither"],
)
def test_energy_comes_from_the_counter_or_else_the_power(before, after, used_j):
    assert sensor.used_j(reading(0, *before), reading(2, *after)) == used_j


def made_up_gpu(**more):
    facts = {"uuid": "GPU-1", "name": 'A "card"\n\\', "vendor": "amd", "pci": None, "simulated": False}
    return SimpleNamespace(**facts, **more)


def test_a_card_is_read_only_while_it_is_leased_and_awake(monkeypatch):
    monkeypatch.setattr(sensor, "EVERY_S", 0.002)
    looks, readings, sleeps = [], [], [True]
    gpu = made_up_gpu(
        is_asleep=lambda: looks.append(1) or sleeps[0],
        sample=lambda: readings.append(1) or Sample(800, None, None),
        energy_j=lambda: None,
    )
    follower = sensor.Sensor(gpu, tally := Tally(gpu, threading.Event()))
    time.sleep(0.02)
    assert not looks
    tally.enter(State(leases=1))
    eventually(lambda: len(looks) > 3)
    assert not readings
    sleeps[0] = False
    eventually(lambda: len(readings) > 2)
    text = metrics.render([tally], True)
    assert "clfreq_gpu_core_clock_hertz" in text and not re.search("energy|power|memory", text)
    tally.enter(State())
    eventually(lambda: not follower.is_following)
    assert follower.stop()


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_accepts_every_metric():
    tally = Tally(made_up_gpu(), threading.Event())
    tally.enter(State(1, LOW, True))
    tally.add_reading(Sample(900, 1593, 201.5), 1e17)
    text = metrics.render([tally], True)
    assert text.count("# TYPE") == len(metrics.METRICS) + 2
    subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)


@SLOW
def test_amds_and_intels_cards_show_and_sleep_on(serve, monkeypatch):
    with contextlib.ExitStack() as stack:
        try:
            machine = stack.enter_context(cards.mounted(*cards.KINDS))
        except cards.CannotMount as error:
            pytest.skip(str(error))
        monkeypatch.setenv("CLFREQ_SYSFS", str(machine.folder))
        for card in machine.cards:
            card.sleep()
        service = serve(names="t4")
        gpus = [gpu for gpu in open_gpus() if gpu.vendor != "nvidia"]
        assert all(shown(service, gpu) for gpu in gpus) and not any(card.wakings() for card in machine.cards)
        for gpu, card in zip(gpus, machine.cards, strict=True):
            card.draw(100, True)
            with client() as keeper:
                keeper.lease(gpu, min(gpu.table.pairs))
                found = shown(service, gpu, lambda found: found["leases"] and "core_clock_hertz" in found)
            assert found["below_stock_seconds_total"] and found.get("set_memory_clock_hertz") != 1e6
        assert service.stop() == 0


@needs_root
def test_the_installed_unit_gains_no_right_and_links_the_file_while_it_runs(tmp_path):
    root, link = scratch(), tmp_path / 'a "b" 5% $HOME\\.prom'
    (tmp_path / "rules").write_text(f"metrics = {link}")
    set_up(root, "--install", "--config", tmp_path / "rules")
    text = (root / install.METRICS).read_text()
    settings = dict(re.findall(r"(?m)^(\w+)=(.+)", text))
    assert set(settings) == {"ExecStartPre", "ExecStart", "ExecStopPost"}
    assert settings["ExecStart"].endswith(" serve --metrics /run/clfreq/metrics.prom")

    def as_systemd_would(name):
        run(shlex.split(settings[name].lstrip("-+").replace("%%", "%").replace("$$", "$")))

    as_systemd_would("ExecStartPre")
    assert link.readlink() == install.OWN_METRICS
    as_systemd_would("ExecStopPost")
    assert not link.is_symlink()
    if shutil.which("systemd-analyze"):
        unit = (root / install.UNIT).read_text() + text
        (tmp_path / "clfreq.service").write_text(unit.replace(f"/{install.COPY}/clfreq-keeper", "/bin/true"))
        assert (
            "clfreq.service" not in run(["systemd-analyze", "verify", "--man=no", tmp_path / "clfreq.service"]).stderr
        )
    set_up(root, "--uninstall")
    assert not (root / install.METRICS).parent.exists()
