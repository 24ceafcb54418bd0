"""Installing the service into a scratch root, and reading the site's rules."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from cluster.machine import NOBODY, Service, as_user, needs_root, public, scratch
from made_up_cards import make
from support import CLFREQ, ROOT, run

from clfreq.core.clocks import Clocks
from clfreq.core.errors import InputError
from clfreq.gpu import open_gpus
from clfreq.keeper import install
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.site import SiteRules, read_site

SAMPLE = ROOT / "tests/samples/clfreq-1.conf"
SHIPPED = install.PACKAGE / "keeper/clfreq.conf"


def set_up(root, *options, status=0):
    done = run([*CLFREQ, "serve", "--root", root, *options], None)
    if "needs a Python" in done.stderr:
        pytest.skip("needs a system Python")
    assert done.returncode == status and done.stderr.count("\n") == 1, done.stderr
    return done.stderr


@needs_root
def test_the_installed_copy_is_roots_serves_on_its_own_and_goes_away(monkeypatch):
    root = scratch()
    set_up(root, "--install")
    copy = root / install.COPY
    for path in root.rglob("*"):
        assert path.is_symlink() or (path.stat().st_uid == 0 and path.stat().st_mode & 0o026 == 0o004), path
    assert os.readlink(root / install.WANTED) == f"/{install.UNIT}"
    assert f"ExecStart=/{install.COPY}/clfreq-keeper serve\n" in (root / install.UNIT).read_text()

    (planted := scratch()).joinpath("json.py").write_text("raise SystemExit(9)")
    service = Service(scratch(), "t4,t4", command=[copy / "clfreq-keeper"])
    for name, value in {**service.variables, "PYTHONPATH": str(planted)}.items():
        monkeypatch.setenv(name, value)
    service.start()
    try:
        keeper, maps = KeeperClient(start=False), Path(f"/proc/{service.process.pid}/maps").read_text()
        for gpu in open_gpus():
            keeper.lease(gpu, Clocks(900, 5001))
        run([copy / "epilog"], SLURM_JOB_GPUS="0,1")
        while_leased = [gpu.lock_high_mhz for gpu in service.gpus]
    finally:
        service.stop(9)
    keeper.close()
    mapped = {Path(name) for name in re.findall(r" r.xp .* (/.*)", maps)}
    assert mapped and not any(install.weak_link(path) or path.is_relative_to(ROOT) for path in mapped)
    assert while_leased == [900, 900]
    run([copy / "epilog"], SLURM_JOB_GPUS="7")  # Slurm's numbers are its own
    assert service.is_as_found()

    monkeypatch.delenv("PYTHONPATH")
    assert "is removed" in set_up(root, "--uninstall") and "not installed" in set_up(root, "--uninstall")
    assert all(path.is_dir() and "clfreq" not in path.name for path in root.rglob("*"))


@needs_root
def test_the_sites_rules_outlive_an_upgrade_and_removal(tmp_path):
    root = scratch()
    (tmp_path / "bad.conf").write_text("grup = 1")
    assert "grup" in set_up(root, "--install", "--config", tmp_path / "bad.conf", status=2)
    assert not list(root.iterdir())
    set_up(root, "--install", "--config", SAMPLE)
    (stale := root / install.COPY / "stale.py").touch()
    set_up(root, "--install")
    assert not stale.exists() and "is kept" in set_up(root, "--uninstall")
    assert (root / install.CONFIG).read_bytes() == SAMPLE.read_bytes()


@needs_root
@pytest.mark.parametrize("flaw", ["writable", "sticky", "owned", "linked"])
def test_nothing_is_installed_where_a_user_can_write(flaw):
    root = scratch()
    if flaw == "linked":
        (inner := scratch(0o777) / "inner").mkdir()
        (root / "usr").symlink_to(inner)
    else:
        (root / "usr").mkdir()
        (root / "usr").chmod({"writable": 0o777, "sticky": 0o1777, "owned": 0o755}[flaw])
        os.chown(root / "usr", NOBODY * (flaw == "owned"), 0)
    assert "other than root" in set_up(root, "--install", status=1)
    assert not list((root / "usr").iterdir()) and not (root / "etc").exists()


@needs_root
def test_a_python_that_a_user_can_change_is_not_trusted():
    prefix = scratch()
    for name in ("bin/python3", "lib/python3.12/json/__init__.py"):
        (prefix / name).parent.mkdir(parents=True)
        (prefix / name).touch(0o755)
    for path in (prefix, *prefix.rglob("*")):
        assert install.is_trusted(prefix / "bin/python3")
        os.chown(path, NOBODY, 0)
        assert not install.is_trusted(prefix / "bin/python3"), path
        os.chown(path, 0, 0)


def test_only_root_installs():
    user, variables = ([*as_user(), public()[0]], public()[2]) if os.geteuid() == 0 else ([sys.executable], {})
    assert "sudo" in run([*user, "-m", "clfreq", "serve", "--install", "--root", scratch()], 1, "/", **variables).stderr


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit_and_finds_it_confined(tmp_path):
    text = (install.PACKAGE / "keeper/clfreq.service").read_text()
    (unit := tmp_path / "clfreq.service").write_text(text.replace(f"/{install.COPY}/clfreq-keeper", "/bin/true"))
    assert "clfreq.service" not in run(["systemd-analyze", "verify", "--man=no", unit]).stderr
    if "--offline" in run(["systemd-analyze", "--help"]).stdout:
        run(["systemd-analyze", "security", "--offline=true", "--threshold=20", unit])


def test_the_unit_may_make_device_files_and_the_keeper_may_not():
    lines = (install.PACKAGE / "keeper/clfreq.service").read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if re.match(r"\w+=", line))
    assert "+" in unit["ExecStartPre"][:2] and "m" in unit["DeviceAllow"].split()[1]
    assert "CAP_MKNOD" not in unit["CapabilityBoundingSet"]


def test_rules_of_the_first_format_are_read():
    uuids = {"gpu-6561bc12-4b7f-54eb-bb42-9f8e7224e16d", "gpu-0a1b2c3d-0000-1111-2222-333344445555"}
    assert read_site(SAMPLE) == SiteRules(4242, uuids, 600, 1410, 800, 200, (210, 1200))
    assert read_site(SHIPPED) == SiteRules()


def test_every_example_in_the_shipped_rules_works(tmp_path):
    (tmp_path / "c").write_text(re.sub(r"(?m)^#(?=\w)", "", SHIPPED.read_text()).replace("video", "root"))
    metrics = Path("/var/lib/prometheus/node-exporter/clfreq.prom")
    assert read_site(tmp_path / "c") == SiteRules(0, None, 600, 1410, 800, 500, (210, 1200), metrics)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_rules_are_read_as_people_write_them(tmp_path, encoding):
    (tmp_path / "c").write_text('[clfreq]\r\n  Max-Core-MHz : "1200\xa0MHz" # 80 °C\r\n; old\rgroup=root', encoding)
    assert read_site(tmp_path / "c") == SiteRules(group=0, max_core_mhz=1200)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("group = no-such-group", "not a group"),
        ("group =", "not a group"),
        ("gpus =", "UUIDs"),
        ("gpus = 0,1", "UUIDs"),
        ("max_core_mhz = 1,200", "whole number"),
        ("site_lock = 1200,900", "range"),
        ("[site] group = 1", "line 1"),
        ("group = 1\ngroup = 2", "line 2: group is set twice"),
        ("min_core_mhz = 900\nmax_core_mhz = 600", "no request"),
        ("metrics = clfreq.prom", "whole path"),
        ("metrics = /var/lib/prometheus/", "whole path"),
        ("format = 2", "format 2"),
    ],
)
def test_a_wrong_rule_is_named(tmp_path, text, cause):
    (tmp_path / "c").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_site(tmp_path / "c")


@needs_root
def test_the_unit_may_write_only_the_files_of_the_cards_that_it_serves(tmp_path, monkeypatch):
    amd, _, xe = make(monkeypatch, tmp_path, "range", "i915", "xe")
    (tmp_path / "rules").write_text("gpus = 03:00.0 09:00.0")
    set_up(root := scratch(), "--install", "--config", tmp_path / "rules")
    (rights,) = (root / install.UNIT.with_suffix(".service.d")).iterdir()
    files = "power_dpm_force_performance_level", "pp_dpm_sclk", "pp_od_clk_voltage"
    expected = [*(amd / "device" / name for name in files), xe / "device/tile0/gt0/freq0/max_freq"]
    assert re.findall(r'ReadWritePaths="-(.*)"', rights.read_text()) == list(map(str, expected))
    set_up(root, "--uninstall")
    assert not rights.parent.exists()
