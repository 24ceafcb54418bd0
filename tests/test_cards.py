"""The simulated AMD and Intel cards take, round and refuse writes as the drivers' source says."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cards
import pytest
from cards.amd import CORE_LEVELS, LEVEL, OVERDRIVE
from support import ROOT, eventually

XE_MAX, XE_MIN = (f"device/tile0/gt0/freq0/{end}_freq" for end in ("max", "min"))
I915_MAX, I915_MIN, I915_BOOST = (f"gt/gt0/rps_{name}_freq_mhz" for name in ("max", "min", "boost"))


def made(kind):
    return cards.KINDS[kind](0)


def write(card, path, *commands):
    for command in commands:
        card.write(path, f"{command}\n")
    return card.clocks()[0]


def refuses(card, path, *commands):
    for command in commands:
        with pytest.raises(OSError) as refused:
            write(card, path, command)
        assert refused.value.errno == card.writes[-1].error == errno.EINVAL
    return True


def test_a_range_shows_at_once_and_holds_from_the_commit_which_keeps_the_tuning():
    card = made("rdna3")
    found, tuning = card.state(), card.tuning()
    assert write(card, OVERDRIVE, "s 1 1800") == card.sustained_mhz and "1: 1800Mhz" in card.read(OVERDRIVE)
    assert write(card, OVERDRIVE, "c") == 1800 and card.tuning() == tuning
    write(card, OVERDRIVE, "s 1 2735")
    assert card.read(OVERDRIVE).strip() == found[OVERDRIVE] and card.state() != found
    write(card, OVERDRIVE, "c")
    assert card.state() == found


@pytest.mark.parametrize("kind", ["rdna3", "rdna4"])
def test_a_reset_erases_the_owners_tuning_with_no_commit(kind):
    card = made(kind)
    assert card.committed.offset_mv < 0
    write(card, OVERDRIVE, "r")
    assert card.committed == card.staged == card.boot


def test_a_range_refuses_nonsense_and_keeps_crossed_ends_staged():
    card = made("rdna3")
    found = card.state()
    assert refuses(card, OVERDRIVE, "s 1 499", "s 1 5001", "s 2 900", "s 900", "s 1 900MHz", "x", "vc 0 1 2", "vo 1")
    assert refuses(card, OVERDRIVE, "s 1 900" + " " * 127) and refuses(card, LEVEL, "fast")
    assert card.state() == found
    write(card, OVERDRIVE, "s 0 1500")
    assert refuses(card, OVERDRIVE, "s 1 1000") and card.staged.core_mhz == [1500, 1000]


def test_an_offset_is_one_number_and_the_first_part_of_it_does_nothing():
    card = made("rdna4")
    assert refuses(card, OVERDRIVE, "s 1 2000", "s -501", "s 1001")
    assert write(card, OVERDRIVE, "s -50", "c") == card.sustained_mhz
    assert write(card, OVERDRIVE, "s -500", "c") == card.zero_mhz - 500
    assert card.read(OVERDRIVE).startswith("OD_SCLK_OFFSET:\n-500Mhz\n")


@pytest.mark.parametrize("kind", ["apu", "instinct"])
def test_some_ranges_need_manual_and_auto_resets_them(kind):
    card = made(kind)
    top_mhz = card.clocks()[0]
    assert refuses(card, OVERDRIVE, "s 1 1200", "c", "r")
    write(card, LEVEL, "manual")
    assert refuses(card, OVERDRIVE, f"s 1 {top_mhz + 1}", "s 0 100", "c 1")
    assert write(card, OVERDRIVE, "s 1 100") == top_mhz and refuses(card, OVERDRIVE, "c")
    assert write(card, OVERDRIVE, "s 1 1200", "c") == write(card, LEVEL, "manual") == 1200
    assert write(card, LEVEL, "auto") == top_mhz and f"{top_mhz}Mhz" in card.read(OVERDRIVE)


def test_an_instinct_card_hides_what_is_staged_and_keeps_it_through_auto():
    card = made("instinct")
    write(card, LEVEL, "manual")
    write(card, OVERDRIVE, "s 1 500")
    assert "1: 2100Mhz" in card.read(OVERDRIVE) and refuses(card, OVERDRIVE, "c")
    write(card, OVERDRIVE, "s 1 1200", "c")
    write(card, LEVEL, "auto", "manual")
    assert write(card, OVERDRIVE, "c") == 1200


def test_a_mask_needs_manual_shows_in_no_file_and_ends_with_auto():
    card = made("polaris")
    found, listed = card.state(), card.read(CORE_LEVELS)
    assert refuses(card, CORE_LEVELS, "0 1")
    write(card, LEVEL, "manual")
    assert refuses(card, CORE_LEVELS, "", "32", "0,1")
    assert write(card, CORE_LEVELS, "0 1 2 9") == 900 and card.read(CORE_LEVELS) == listed
    assert write(card, CORE_LEVELS, "0 1  7") == 600
    write(card, LEVEL, "auto")
    assert card.state() == found


@pytest.mark.parametrize(("kind", "shown"), [("i915", "1010\n"), ("integrated", "1017\n")])
def test_i915_boosts_past_its_maximum_and_keeps_that_above_the_minimum(kind, shown):
    card = made(kind)
    assert write(card, I915_MAX, 1010) == card.highest_mhz
    assert card.read(I915_MAX) == card.read("gt_max_freq_mhz") == shown
    assert write(card, I915_BOOST, 500) == 1017
    write(card, I915_MIN, 800)
    assert refuses(card, I915_MAX, 750, card.highest_mhz + 50, "900 ", "-900") and refuses(card, I915_MIN, 1100)
    assert refuses(card, I915_BOOST, card.lowest_mhz - 50)


def test_xe_rounds_and_takes_a_maximum_below_the_minimum_which_wins():
    card = made("xe")
    assert refuses(card, XE_MAX, 399, 2851)
    assert write(card, XE_MAX, 1010) == 1017 and card.read(XE_MAX) == "1017\n"
    assert write(card, XE_MIN, 1500) == write(card, XE_MAX, 900) == 1500
    assert write(card, "device/tile0/gt1/freq0/max_freq", 1300) == 1500


def test_sensors_follow_the_work():
    xe, apu = made("xe"), made("apu")
    counters = [f"{xe.hwmon}/energy{number}_input" for number in (1, 2)]
    assert xe.read("device/tile0/gt0/freq0/act_freq") == "0\n"
    for card in (xe, apu):
        card.draw(40, True)
    began_s, before = time.monotonic(), [int(xe.read(path)) for path in counters]
    time.sleep(0.02)
    whole_uj, package_uj = (int(xe.read(path)) - then for path, then in zip(counters, before, strict=True))
    assert whole_uj == 0 and 0.02 <= package_uj / 1e6 / xe.package_share / 40 <= time.monotonic() - began_s
    assert xe.read("device/tile0/gt0/freq0/act_freq") == "2850\n"
    assert int(apu.read(f"{apu.hwmon}/power1_average")) <= int(apu.read(f"{apu.hwmon}/power1_input")) == 40 * 10**6
    assert not any("hwmon" in path for path in made("integrated").files)


@pytest.mark.parametrize(("kind", "path"), [("rdna3", LEVEL), ("i915", "gt/gt0/rc6_residency_ms"), ("xe", XE_MAX)])
def test_the_drivers_files_wake_a_card_and_its_identity_does_not(kind, path):
    card = made(kind)
    card.sleep()
    card.state()
    assert "PCI_ID" in card.read("device/uevent") and card.read("device/power/runtime_status") == "suspended\n"
    card.read(path)
    assert card.wakings == [path] and card.read("device/power/runtime_status") == "active\n"


def test_a_newer_amdgpu_wakes_for_a_write_alone():
    card = made("rdna4")
    card.sleep()
    with pytest.raises(OSError, match="busy"):
        card.read(OVERDRIVE)
    write(card, OVERDRIVE, "c")
    assert card.wakings == [OVERDRIVE] and card.read(OVERDRIVE)


def is_mounted(folder):
    return f" {folder} " in Path("/proc/self/mounts").read_text()


@pytest.fixture
def machine():
    try:
        with cards.mounted(*cards.KINDS) as machine:
            yield machine
    except cards.CannotMount as error:
        pytest.skip(str(error))
    assert not is_mounted(machine.folder) and not machine.folder.exists()


def test_the_files_behave_as_sysfs_does(machine):
    for path in machine.folder.glob("card*/**/*"):
        assert path.is_dir() or path.read_bytes().endswith(b"\n")
    card = machine.cards[0]
    card.write(OVERDRIVE, "s 1 1800", "c")
    assert int.from_bytes(card.clock_file.read_bytes()[:4], sys.byteorder) == 1800
    with pytest.raises(OSError, match="Invalid argument"):
        card.write(OVERDRIVE, "s 1 1")
    with pytest.raises(PermissionError):
        card.write("device/gpu_busy_percent", 1)
    assert [(one.text, one.error) for one in card.writes()][:3] == [("s 1 1800", 0), ("c", 0), ("s 1 1", errno.EINVAL)]
    with (card.folder / LEVEL).open("rb", buffering=0) as file:
        assert file.read(2) == b"au"
        card.write(LEVEL, "manual")
        assert file.read() == b"to\n" and os.pread(file.fileno(), 99, 0) == b"manual\n"


def test_opening_the_render_node_wakes_a_card(machine):
    card = machine.cards[0]
    card.sleep()
    card.device_file.open("rb").close()
    assert card.wakings() == [card.node] and card.read("device/power/runtime_status") == "active"


def test_a_killed_user_of_the_cards_leaves_no_mount(machine, tmp_path):
    script = "import cards\nwith cards.mounted('xe') as machine: print(machine.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "TMPDIR": str(tmp_path)}}
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT / "benchmarks", text=True, start_new_session=True, **pipes) as process:
        folder = process.stdout.readline().strip()
        assert is_mounted(folder)
        os.killpg(process.pid, signal.SIGKILL)
    eventually(lambda: not is_mounted(folder))
