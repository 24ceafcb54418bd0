"""A job's own keeper, through its client and the commands."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import CLFREQ, ROOT, eventually, helpers, run, simulate, start

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.system.folders import state_dir

A100, A10G, TITAN = "a100-sxm4-80gb", "a10g", "gtx-titan-x"
HOLDER = """
import sys; from clfreq.gpu import open_gpus; from clfreq.keeper.client import KeeperClient
keeper, gpu = KeeperClient(), open_gpus()[0]
print(keeper.lease(gpu, gpu.table.nearest(int(sys.argv[1]))).clocks.core_mhz, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(KeeperClient()))


@pytest.fixture
def one(monkeypatch):
    def one(name):
        (simulated,) = simulate(monkeypatch, name)
        return simulated, open_gpus()[0]

    return one


def journals():
    return list(state_dir().glob("journal-*"))


def kill_keeper():
    (keeper,) = helpers("keeper")
    os.kill(keeper, signal.SIGKILL)
    eventually(lambda: not helpers("keeper"))


def reset(*options, status=0, **variables):
    done = run([*CLFREQ, "reset", "--json", *options], status, **variables)
    return [gpu["outcome"] for gpu in json.loads(done.stdout)["gpus"]], done.stderr


@pytest.mark.parametrize(
    ("name", "clocks", "setters"),
    [
        (A100, (900, 1593), "SetGpuLockedClocks ResetGpuLockedClocks"),
        (A10G, (300, 405), "SetGpuLockedClocks SetMemoryLockedClocks ResetMemoryLockedClocks ResetGpuLockedClocks"),
        (TITAN, (595, 810), "SetGpuLockedClocks SetApplicationsClocks ResetApplicationsClocks"),
    ],
)
def test_a_lease_sets_the_clocks_and_its_end_restores_them(one, connect, name, clocks, setters):
    (simulated, gpu), keeper = one(name), connect()
    found = simulated.settings()
    assert keeper.open(gpu).allows(Clocks(*clocks)) and not simulated.calls()
    for _ in range(2):
        assert keeper.lease(gpu, Clocks(*clocks)).clocks == clocks == (simulated.core_mhz, simulated.mem_mhz)
    keeper.close()
    assert simulated.settings() == found and not journals()
    assert [call.name for call in simulated.calls()] == setters.split()
    eventually(lambda: not helpers("keeper"))


def test_only_the_leased_gpu_is_touched(monkeypatch, connect):
    other, leased = simulate(monkeypatch, f"{A100},{A100}")
    connect().lease(open_gpus()[1], Clocks(900, 1593))
    assert leased.core_mhz == 900 and not other.calls()


@pytest.mark.parametrize(("name", "lowered"), [(TITAN, (861, 3505)), (A100, (1005, 1593))])
def test_what_the_site_has_lowered_stays_lowered(one, connect, name, lowered):
    (simulated, gpu), keeper = one(name), connect()
    keeper.open(gpu)
    simulated.application_core_mhz, simulated.application_mem_mhz = lowered
    found = simulated.settings()
    with pytest.raises(ControlError, match="outside"):
        keeper.lease(gpu, gpu.table.nearest(lowered[0] + 80))
    assert keeper.lease(gpu, gpu.table.nearest(600)).high == lowered
    assert keeper.lease(gpu, Clocks(*lowered)).clocks == lowered
    keeper.release(gpu)
    assert simulated.settings() == found


def test_a_sites_lock_is_a_ceiling_and_comes_back_even_after_a_crash(one, connect, monkeypatch):
    simulated, gpu = one(A100)
    monkeypatch.setenv("CLFREQ_SITE_LOCK", "fast")
    with pytest.raises(ControlError, match="CLFREQ_SITE_LOCK"):
        connect()
    monkeypatch.setenv("CLFREQ_SITE_LOCK", "600,1200")
    keeper = connect()
    assert keeper.lease(gpu, Clocks(900, 1593)).high.core_mhz == 1200
    keeper.release(gpu)
    assert simulated.settings()[:2] == (600, 1200)
    keeper.lease(gpu, Clocks(900, 1593))
    kill_keeper()
    assert reset(CLFREQ_SITE_LOCK="")[0] == ["restored"] and simulated.settings()[:2] == (600, 1200)


def test_auto_boost_is_put_back(one, connect):
    (simulated, gpu), keeper = one(TITAN), connect()
    keeper.lease(gpu, Clocks(595, 3505))
    assert simulated.auto_boost
    keeper.lease(gpu, Clocks(595, 3505), auto_boost=False)
    assert not simulated.auto_boost
    keeper.release(gpu)
    assert simulated.auto_boost


def test_hoppers_memory_clock_is_left_alone(one, connect):
    simulated, gpu = one("h200")
    with pytest.raises(ControlError, match="outside"):
        connect().lease(gpu, Clocks(900, 2201))
    assert not simulated.calls()


def test_a_memory_lock_that_fails_is_tried_once(one, connect):
    (simulated, gpu), keeper = one("rtx-3090"), connect()
    simulated.refuse("SetMemoryLockedClocks")
    top_mhz = gpu.table.top.mem_mhz
    grant = keeper.lease(gpu, Clocks(900, 810))
    assert grant.clocks == (900, top_mhz) and grant.low.mem_mhz == top_mhz
    keeper.reset(gpu)
    assert [call.name for call in simulated.calls()] == ["SetGpuLockedClocks", "SetMemoryLockedClocks"]
    assert simulated.core_mhz == 900


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        (A100, lambda gpu: setattr(gpu, "no_permission", 1), "needs root"),
        (A100, lambda gpu: setattr(gpu, "mig", 1), "MIG"),
        (A100, lambda gpu: gpu.refuse("SetGpuLockedClocks", "SetApplicationsClocks"), "supports neither"),
        (A100, lambda gpu: gpu.refuse("SetGpuLockedClocks", "GetApplicationsClock", status=26), "supports neither"),
        (A100, lambda gpu: gpu.refuse("GetSupportedMemoryClocks", "GetMaxClockInfo"), "lists no clocks"),
        (TITAN, lambda gpu: setattr(gpu, "ignores_application_clocks", 1), "ignores application clocks"),
    ],
)
def test_a_gpu_that_refuses_keeps_someone_elses_lock(one, connect, name, fault, cause):
    simulated, gpu = one(name)
    clocks, simulated.lock_high_mhz = gpu.table.nearest(600), 1100
    found = simulated.settings()
    fault(simulated)
    with pytest.raises(ControlError, match=cause):
        connect().lease(gpu, clocks)
    assert simulated.settings() == found and not journals()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_pascal_card_boosts_again_afterwards(one, connect, is_killed):
    (simulated, gpu), keeper = one("quadro-p2000"), connect()
    found, boosted_mhz = simulated.settings(), simulated.core_mhz
    keeper.lease(gpu, gpu.table.nearest(900))
    if is_killed:
        kill_keeper()
        assert reset()[0] == ["restored"]
    keeper.close()
    assert simulated.settings() == found and simulated.core_mhz == boosted_mhz > simulated.default_core_mhz


def test_application_clocks_serve_where_only_they_are_allowed(one, connect):
    (simulated, gpu), keeper = one(A100), connect()
    simulated.no_permission = simulated.anyone_sets_application_clocks = 1
    found = simulated.settings()
    for core_mhz in (900, 600):
        assert keeper.lease(gpu, Clocks(core_mhz, 1593)).clocks.core_mhz == simulated.core_mhz == core_mhz
    keeper.release(gpu)
    assert simulated.settings() == found and simulated.core_mhz == 1410 and not journals()


def test_a_forbidden_memory_lock_leaves_the_core_clock_to_be_set(one, connect):
    simulated, gpu = one(A10G)
    simulated.refuse("SetMemoryLockedClocks", status=4)
    assert connect().lease(gpu, Clocks(300, 405)).clocks == (300, 6251) == (simulated.core_mhz, simulated.mem_mhz)


def test_even_a_reset_that_is_unsupported_has_failed_and_the_keeper_stays_to_try_again(one, connect):
    (simulated, gpu), keeper = one(A100), connect()
    keeper.lease(gpu, Clocks(900, 1593))
    simulated.refuse("ResetGpuLockedClocks")
    with pytest.raises(ControlError, match="cannot set the clocks"):
        keeper.release(gpu)
    keeper.close()
    assert journals()
    simulated.refused = b""
    eventually(lambda: not simulated.lock_high_mhz and not journals() and not helpers("keeper"))


def test_a_busy_graphics_process_is_a_stranger(gpu, connect):
    (real,) = open_gpus()
    with real.device_file.open() as node, subprocess.Popen(["sleep", "100"], stdin=node) as game:
        try:
            gpu.add_process(game.pid, 80, is_graphics=True)
            assert str(game.pid) in connect().lease(real, Clocks(900, 1593)).standing_down and not gpu.calls()
        finally:
            game.kill()


def test_unlisted_clocks_are_refused(one, connect):
    (simulated, gpu), keeper = one(A10G), connect()
    for clocks in ((901, 6251), (900, 405), (900, 1)):
        with pytest.raises(ControlError, match="does not list"):
            keeper.lease(gpu, Clocks(*clocks))
    assert not simulated.calls()


def test_a_gpu_that_was_lost_is_restored_when_it_returns(one, connect):
    (simulated, gpu), keeper = one(A100), connect()
    keeper.lease(gpu, Clocks(900, 1593))
    simulated.lost = 1
    with pytest.raises(ControlError, match="lost"):
        keeper.lease(gpu, Clocks(600, 1593))
    assert journals()
    simulated.lost = 0
    eventually(lambda: not simulated.lock_high_mhz and not journals())


def test_the_journal_is_written_before_the_setter_is_called(one):
    simulated, _ = one(A100)
    simulated.blocks_s = 100
    with start([sys.executable, "-c", HOLDER, 900]) as holder:
        eventually(simulated.calls)
        assert json.loads(journals()[0].read_text())["core_lock"] and not simulated.lock_high_mhz
        holder.kill()
        kill_keeper()


def test_reset_undoes_what_a_killed_keeper_left_on_the_named_gpus(monkeypatch, connect):
    simulated = simulate(monkeypatch, f"{A10G},{TITAN},{A100}")
    found, gpus, keeper = [gpu.settings() for gpu in simulated], open_gpus(), connect()
    for gpu in gpus:
        keeper.lease(gpu, gpu.table.pairs[0], auto_boost=False)
    assert reset()[0] == ["in use"] * 3
    kill_keeper()
    with pytest.raises(KeeperGone):
        keeper.release(gpus[0])
    assert "observe" in reset(status=1, CLFREQ_MODE="observe")[1]
    assert "does not list" in run([*CLFREQ, "reset", "--gpus", "7"], 2).stderr
    assert reset("--gpus", f"1,{gpus[0].uuid}")[0] == ["restored"] * 2
    assert [gpu.settings() == before for gpu, before in zip(simulated, found, strict=True)] == [True, True, False]
    simulated[2].no_permission = 1
    assert reset(status=1)[0] == ["failed"]
    simulated[2].no_permission = 0
    connect()  # the next keeper does the same
    assert simulated[2].settings() == found[2] and reset()[0] == []


def plant(gpu, **changes):
    entry = json.loads((ROOT / "tests/samples/journal-1.json").read_text())
    entry |= {"boot_id": Path("/proc/sys/kernel/random/boot_id").read_text().strip(), **changes}
    (path := state_dir() / f"journal-{gpu.uuid}.json").write_text(json.dumps(entry))
    return path


def test_a_journal_of_the_first_format_is_undone(one):
    simulated, gpu = one(A10G)
    simulated.lock_mem_mhz = 405
    plant(gpu)
    assert reset()[0] == ["restored"] and simulated.settings()[:5] == (210, 1200, 0, 1500, 6251)


def test_the_journal_is_still_written_in_the_first_format(one, connect, monkeypatch):
    _, gpu = one(A10G)
    monkeypatch.setenv("CLFREQ_SITE_LOCK", "210,1200")
    connect().lease(gpu, Clocks(300, 405))
    written = journals()[0].read_text()
    assert written == plant(gpu, application_clocks=None).read_text()


def test_a_journal_from_another_boot_is_void(one, connect):
    simulated, gpu = one(A10G)
    plant(gpu, boot_id="another")
    connect().close()
    eventually(lambda: not helpers("keeper"))
    assert reset()[0] == ["left over from another boot"] and not simulated.calls() and not journals()


@pytest.mark.parametrize("damage", [None, {"site_lock": [-1, 1e999]}, {"format": "one"}])
def test_a_damaged_journal_still_undoes_locks(one, damage):
    simulated, gpu = one(A10G)
    simulated.lock_high_mhz = simulated.lock_mem_mhz = 405
    path = plant(gpu, **damage or {})
    if not damage:
        path.write_bytes(path.read_bytes()[:40])
    outcomes, said = reset()
    assert outcomes == ["restored"] and "damaged" in said and simulated.settings()[:3] == (0, 0, 0)


def test_a_newer_journal_is_left_to_its_own_release(monkeypatch, connect):
    simulated, gpus = simulate(monkeypatch, f"{A10G},{A100}"), open_gpus()
    plant(gpus[0], format=2)
    assert "newer" in reset(status=1)[1]
    keeper = connect()
    with pytest.raises(ControlError, match="newer"):
        keeper.lease(gpus[0], Clocks(900, 6251))
    assert not simulated[0].calls() and journals()
    assert keeper.lease(gpus[1], Clocks(900, 1593)).clocks


def test_a_full_disk_changes_no_clock(one, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    simulated, _ = one(A100)
    (tmp_path / "small").mkdir()
    script = """mount -t tmpfs -o size=64k,mode=755 small "$0" && mkdir "$0/${1##*/}" && ln -s "$1"/* "$0/${1##*/}"
    cat /dev/zero > "$0/ballast"; shift; CLFREQ_STATE_DIR=$0 exec "$@" """
    full = ["unshare", "--mount", "sh", "-c", script, tmp_path / "small", state_dir()]
    done = run([*full, sys.executable, "-c", HOLDER, 900], 1)
    assert "cannot write the journal" in done.stderr and not simulated.calls()


def test_jobs_that_start_at_once_share_one_keeper_and_the_last_restores(gpu):
    wishes = [1200, 1050, 900, 600]
    holders = [start([sys.executable, "-c", HOLDER, mhz]) for mhz in wishes]
    assert all(int(holder.stdout.readline()) >= mhz for holder, mhz in zip(holders, wishes, strict=True))
    assert len(helpers("keeper")) == 1
    for holder, mhz in zip(holders, wishes, strict=True):
        eventually(lambda mhz=mhz: gpu.lock_high_mhz == mhz)
        holder.kill()
        holder.communicate()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signalled_keeper_restores(gpu, connect, number):
    connect().lease(open_gpus()[0], Clocks(900, 1593))
    os.kill(helpers("keeper")[0], number)
    eventually(lambda: not gpu.lock_high_mhz and not journals())


def test_a_lease_that_is_not_renewed_lapses(gpu, connect):
    connect().lease(open_gpus()[0], Clocks(900, 1593), lasts_s=0.05)
    eventually(lambda: gpu.calls()[-1].name == "ResetGpuLockedClocks")


def test_a_stranger_suspends_the_leases_while_it_computes(gpu, connect):
    (real,), keeper = open_gpus(), connect()
    with real.device_file.open() as node, subprocess.Popen(["sleep", "100"], stdin=node) as stranger:
        try:
            for pid, utilisation in ((stranger.pid, 0), (os.getpid(), 50), (2**22 + 1, 50)):  # idle, ours, unmapped
                gpu.add_process(pid, utilisation)
            assert keeper.lease(real, Clocks(900, 1593)).clocks
            gpu.processes[0][1] = 50
            eventually(lambda: not gpu.lock_high_mhz)
            assert str(stranger.pid) in keeper.lease(real, Clocks(600, 1593)).standing_down
        finally:
            stranger.kill()
    eventually(lambda: gpu.lock_high_mhz == 600)


@pytest.mark.parametrize("seed", range(2))
def test_each_gpu_is_always_at_the_slowest_clocks_that_satisfy_every_lease(monkeypatch, connect, seed):
    simulated, gpus = simulate(monkeypatch, f"{A100},rtx-3090,quadro-p2000"), open_gpus()
    for gpu in simulated:
        gpu.blocks_s = 0
    found, chance = [gpu.settings() for gpu in simulated], random.Random(seed)
    clients, held = [connect() for _ in range(4)], {}
    for _ in range(400):
        who, where, action = chance.randrange(4), chance.randrange(3), chance.random()
        if action < 0.6:
            held[who, where] = chance.choice(gpus[where].table.pairs) if action > 0.05 else None
            clients[who].lease(gpus[where], held[who, where])
        elif action < 0.9:
            held.pop((who, where), None)
            clients[who].release(gpus[where])
        else:
            held = {key: wish for key, wish in held.items() if key[0] != who}
            clients[who].close()
            clients[who] = connect()
        for index, gpu in enumerate(simulated):
            wishes = [wish for (_, where), wish in held.items() if where == index]
            if not wishes or None in wishes:
                assert gpu.settings() == found[index]
                continue
            core_mhz, mem_mhz = map(max, zip(*wishes, strict=True))
            listed = gpus[index].table.cores[mem_mhz]
            expected = min((mhz for mhz in listed if mhz >= core_mhz), default=max(listed))
            assert (gpu.lock_high_mhz or gpu.application_core_mhz, gpu.mem_mhz) == (expected, mem_mhz)


def test_a_folder_that_others_can_write_holds_no_journal(gpu, connect):
    state_dir().chmod(0o777)
    connect().lease(open_gpus()[0], Clocks(900, 1593))
    assert not journals() and list(state_dir().glob(f"user-{os.geteuid()}/journal-*"))
