"""AMD's and Intel's cards as their files show them: what is read, how they would be capped, and odd files."""

import contextlib
import json
import os
import random
import shutil

import pytest
from made_up_cards import CARDS, RANGE, contents, lay_out, make
from support import CLFREQ, ROOT, program, run, simulate, the_line, wrapped

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import Device, GpuError, match, open_gpus
from clfreq.gpu.amd import parse_overdrive
from clfreq.keeper import journal
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.site import read_site
from clfreq.system.folders import boot_id, state_dir

SHARED = ROOT.parent / "shared/sysfs"
ODD = ["", "\n", "N/A\n", "-1\n", "9" * 40, "\0" * 50, "0: Mhz\n1:\n", "é" * 70_000]
# Of real cards: the clock, the power, whether there is a counter, and how 100 MHz below the ceiling would be set.
REAL = {
    "amd-hd7870": (300, None, False, "the radeon driver"),
    "amd-phoenix": (800, 3, False, {"level": "manual", "maximum": 2600}),
    "amd-r7-240": (400, None, False, "pp_dpm_sclk is empty"),
    "amd-rx5500xt": (31, 16, False, {"maximum": 1800}),
    "amd-rx580": (798, 41, False, {"level": "manual", "top level": 5}),
    "amd-rx6600xt": (0, 3, False, "without overdrive"),
    "amd-rx6900xt": (500, 36, False, {"maximum": 2399}),
    "amd-rx7600s": (0, 1, False, "without overdrive"),
    "amd-rx7800xt": (2011, 32, False, {"maximum": 2560}),
    "amd-rx7900xtx": (31, 68, False, {"maximum": 2635}),
    "amd-rx9070": (900, 49, False, {"offset": -100}),
    "amd-vangogh": (200, 4, False, "only in the level manual"),
    "intel-a380-i915": (600, None, True, {"gt0 max": 2350, "gt0 boost": 2350}),
    "intel-a380-xe": (0, None, True, {"gt0 max": 2350}),
    "intel-b580": (0, None, True, {"gt0 max": 2750}),
    "intel-tigerlake": (0, None, False, {"gt0 max": 1200}),
}


def way_of_control(gpu):
    if why_not := gpu.capabilities.why_unsettable:
        return why_not
    return gpu.control({}).capped_at(gpu.capabilities.ceiling.core_mhz - 100)


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs real cards' files in ../shared/sysfs")
@pytest.mark.parametrize("name", REAL)
def test_a_real_cards_files(tmp_path, monkeypatch, name):
    lay_out(tmp_path / "drm", json.loads((SHARED / f"{name}.json").read_text()))
    monkeypatch.setenv("CLFREQ_SYSFS", str(tmp_path / "drm"))
    (gpu,), (core_mhz, power_w, has_counter, way) = open_gpus(), REAL[name]
    sample = gpu.sample()
    assert (gpu.vendor, sample.core_mhz, sample.power_w and round(sample.power_w)) == (
        name[: name.index("-")],
        core_mhz,
        power_w,
    )
    assert (gpu.energy_j() is not None) == has_counter
    assert way in way_of_control(gpu) if isinstance(way, str) else way == way_of_control(gpu)


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        ("range", {"maximum": 2300}),
        ("levels", {"level": "manual", "top level": 3}),
        ("i915", {"gt0 max": 1900, "gt0 boost": 1900}),
        ("xe", {"gt0 max": 2500}),
    ],
)
def test_each_way_of_control(tmp_path, monkeypatch, kind, way):
    make(monkeypatch, tmp_path, kind)
    assert way_of_control(*open_gpus()) == way


def test_a_mixed_machine_is_listed_and_matched_by_address(tmp_path, monkeypatch):
    range_card, *_ = make(monkeypatch, tmp_path, "range", "i915", "xe")
    lay_out(
        tmp_path / "drm",
        {"card0-DP-1/device/uevent": CARDS["xe"]["device/uevent"], "card7/device/uevent": "DRIVER=ast"},
    )
    lay_out(range_card, {"device/power/runtime_status": "suspended\n"})
    simulate(monkeypatch, "t4")
    listed = json.loads(run([*CLFREQ, "status", "--json"]).stdout)["gpus"]
    assert [(gpu["vendor"], gpu["asleep"], gpu["core_mhz"]) for gpu in listed[1:]] == [
        ("amd", True, None),
        ("intel", False, 0),
        ("intel", False, 900),
    ]
    gpus = open_gpus()
    assert match(Device("", "0" * 32, "0000:09:00"), gpus) == (gpus[2], "pci")
    for address in ("0001:0b:00.0", "00000001:0B:00.0", " 0001:0b:00"):
        assert match(Device(""), gpus, address)[0] is gpus[3]
    assert match(Device(""), gpus, "03:00.0")[0] is gpus[1]
    with pytest.raises(ControlError, match=r"names 0000:04:00.0, but this machine has .*0000:03:00"):
        match(Device(""), gpus, "0000:04:00.0")
    (tmp_path / "rules").write_text(f"gpus = 0000:03:00.0, {gpus[0].uuid}")
    assert [read_site(tmp_path / "rules").serves(gpu) for gpu in gpus] == [True, True, False, False]


def test_a_folder_without_cards_gives_one_line(tmp_path):
    assert "holds no card" in the_line(run([*CLFREQ, "status"], 1, CLFREQ_SYSFS=str(tmp_path)).stderr)


def test_the_owners_maximum_is_the_ceiling_even_while_another_job_has_lowered_it(tmp_path, monkeypatch):
    (card,) = make(monkeypatch, tmp_path, "i915")
    found = contents(card)
    with contextlib.closing(KeeperClient()) as keeper:
        grant = keeper.lease(gpu := open_gpus()[0], Clocks(1000, 1))
        assert (grant.low.core_mhz, grant.high.core_mhz, (card / "gt_boost_freq_mhz").read_text()) == (
            400,
            2000,
            "1000\n",
        )
        assert open_gpus(journal.look_up)[0].capabilities.ceiling.core_mhz == 2000
        with pytest.raises(ControlError, match="outside"):
            keeper.lease(gpu, Clocks(2100, 1))
        keeper.release(gpu)
    assert contents(card) == found


@pytest.mark.parametrize("is_of_this_boot", [True, False])
def test_a_stored_journal_is_undone_unless_it_is_of_another_boot(tmp_path, monkeypatch, is_of_this_boot):
    (card,) = make(monkeypatch, tmp_path, "i915")
    found, entry = contents(card), json.loads((ROOT / "tests/samples/journal-card-1.json").read_text())
    if is_of_this_boot:
        entry |= {"boot_id": boot_id(), "uuid": open_gpus()[0].uuid}
        lay_out(card, {"gt_max_freq_mhz": "1000\n", "gt_boost_freq_mhz": "1000\n"})
    lay_out(state_dir(), {f"journal-{entry['uuid']}.json": json.dumps(entry)})
    (outcome,) = json.loads(run([*CLFREQ, "reset", "--json"]).stdout)["gpus"]
    assert outcome["outcome"] == ("restored" if is_of_this_boot else "left over from another boot")
    assert contents(card) == found and not list(state_dir().glob("journal-*"))


@pytest.mark.parametrize("kind", CARDS)
def test_no_odd_or_missing_file_crashes_a_reading_or_lets_a_clock_be_raised(tmp_path, monkeypatch, kind):
    (card,) = make(monkeypatch, tmp_path, kind)
    sound = open_gpus()[0].capabilities
    for name in set(CARDS[kind]) - {"device/uevent"}:
        for text in (*ODD, None, os.mkdir, os.mkfifo):
            path = card / name
            path.unlink()
            text(path) if callable(text) else text is None or path.write_text(text)
            (gpu,) = open_gpus()
            gpu.sample(), gpu.energy_j(), gpu.is_partitioned(), gpu.computing_pids()
            found = gpu.capabilities
            if found.why_unsettable:
                assert "\n" not in found.why_unsettable and len(found.why_unsettable) < 400
            else:
                assert found.ceiling.core_mhz == sound.ceiling.core_mhz
            path.rmdir() if path.is_dir() else path.unlink(missing_ok=True)
            path.write_text(CARDS[kind][name])


def test_a_mangled_overdrive_table_is_parsed_or_refused(tmp_path, monkeypatch):
    (card,) = make(monkeypatch, tmp_path, "range")
    assert parse_overdrive(RANGE)["OD_RANGE"] == {"SCLK": [500, 3000]}
    draw, usable = random.Random(0), 0
    for _ in range(300):
        text = list(RANGE)
        for _ in range(draw.randint(1, 4)):
            text[draw.randrange(len(text))] = draw.choice(["", "\n", ":", "-", "0", "99999", " ", "M"])
        (card / "device/pp_od_clk_voltage").write_text("".join(text))
        with contextlib.suppress(GpuError):
            control = open_gpus()[0].control({})
            assert (
                0 <= control.floor_mhz < control.ceiling_mhz == control.found["maximum"] == control.table.top.core_mhz
            )
            usable += 1
    assert 30 < usable < 270


@pytest.mark.parametrize(
    ("kind", "spoilt", "cause", "mend"),
    [
        ("no overdrive", {}, "pp_od_clk_voltage is missing", "ppfeaturemask"),
        ("levels", {"device/power_dpm_force_performance_level": "manual\n"}, "is set to manual", "echo auto"),
        ("i915", {"gt_max_freq_mhz": ""}, "max_freq_mhz is empty", "CLFREQ_MODE=observe"),
    ],
)
def test_a_card_that_cannot_be_capped_is_observed_and_doctor_says_why(tmp_path, monkeypatch, kind, spoilt, cause, mend):
    (card,) = make(monkeypatch, tmp_path, kind)
    lay_out(card, spoilt)
    found = contents(card)
    done, report = wrapped(tmp_path, program(tmp_path, "[launch('stream').wait() for _ in range(30)]"))
    assert cause in the_line(done.stderr) and contents(card) == found
    (gpu,) = report["gpus"]
    assert not gpu["controlled"] and report["kernels"][0]["predicted"]["basis"] == "extrapolated"
    checks = json.loads(run([*CLFREQ, "doctor", "--json"], 1).stdout)["checks"]
    (check,) = (one for one in checks if one["name"] == "permission")
    assert cause in check["detail"] and mend in json.dumps(check)


def test_a_card_that_is_unplugged_is_lost(tmp_path, monkeypatch):
    (card,) = make(monkeypatch, tmp_path, "range")
    (gpu,) = open_gpus()
    assert (*gpu.sample(), gpu.load()) == (1234, 1100, 88, 0.4)
    shutil.rmtree(card)
    with pytest.raises(GpuError, match="has gone"):
        gpu.sample()


def test_only_a_process_whose_engine_time_grows_is_computing(tmp_path, monkeypatch):
    make(monkeypatch, tmp_path, "i915")
    monkeypatch.setattr("clfreq.gpu.drm_clients.SHORTEST_S", 0)

    def client(pid, address, engine, used_ns):
        text = f"drm-pdev:\t{address}\ndrm-engine-{engine}:\t{used_ns} ns\n"
        lay_out(tmp_path / f"drm/proc/{pid}", {"fdinfo/5": text, "fd/0": ""})
        with contextlib.suppress(FileExistsError):
            (tmp_path / f"drm/proc/{pid}/fd/5").symlink_to("/dev/dri/renderD128")

    (gpu,), here = open_gpus(), "0001:0b:00.0"
    for used_ns, busy in ((0, []), (10**10, [11])):
        client(11, here, "compute", used_ns)
        client(12, here, "render", 7)
        client(13, here, "video", used_ns)
        client(14, "0000:03:00.0", "compute", used_ns)
        assert gpu.computing_pids() == busy
