"""Real jobs on the simulated AMD and Intel cards, through the real shim, governor and keeper.

Most jobs use a group of cards at once, with a PoCL device for each, and ask for a fixed clock that all of them have.
"""

import contextlib
import json
import os
import platform
import signal
import subprocess
import time

import cards
import pytest
from cards.amd import CORE_LEVELS, LEVEL, OVERDRIVE
from closed_loop import on_cards
from cluster.machine import as_user, holding, needs_root, public, scratch
from support import CLFREQ, SLOW, eventually, helpers, program, run, simulate, start

from clfreq.core.policy import BALANCED_SLOWDOWN
from clfreq.system.folders import state_dir

POINT = 0.01
GROUPS = {1600: ("rdna3", "apu", "instinct", "rdna4", "i915", "xe"), 900: ("polaris", "integrated")}  # by that clock
FIXED_MHZ = {kind: mhz for mhz, kinds in GROUPS.items() for kind in kinds}
# Follows the prelude. It keeps every device at work until it reads a line.
ON_EVERY_DEVICE = """
    import select
    ctx = cl.Context(ctx.devices[0].platform.get_devices())
    queues = [cl.CommandQueue(ctx, device) for device in ctx.devices]
    gpu, seen, data = (cl.Buffer(ctx, flags.READ_WRITE, 1 << 14) for _ in range(3))
    while not select.select([sys.stdin], [], [], 0.01)[0]:
        for one in queues:
            launch("spin", on=one, size=256).wait()
"""
IN_SPELLS = """
    import select
    cl.Program(ctx, SOURCE).build()
    while (word := input()) != "end":
        print(flush=True)
        while word == "work" and not select.select([sys.stdin], [], [], 0.01)[0]:
            launch("spin", size=256).wait()
"""
AUTOSUSPEND_S = 5
IDLE_S = 2.5  # in which an idle governor would look at its GPU twice


class Watched:
    """A card at work, and how it was found."""

    def __init__(self, card):
        card.draw(card.model.full_w, True)
        self.card, self.kind = card, card.kind
        self.found_as_it_is()

    def found_as_it_is(self):
        self.found, self._tuning, self.stock_mhz = self.card.state(), self.card.tuning(), self.card.clocks()[0]
        self._earlier = len(self.card.writes())

    def is_lowered(self):
        return self.card.clocks()[0] < self.stock_mhz

    def writes(self):
        return self.card.writes()[self._earlier :]

    def trespasses(self):
        return on_cards.trespasses(self.card, self.stock_mhz, self._tuning, self.writes())

    def changes(self):
        return {name: (self.found[name], now) for name, now in self.card.state().items() if now != self.found[name]}


@pytest.fixture
def mount(monkeypatch):
    with contextlib.ExitStack() as stack:

        def mount(*kinds):
            try:
                machine = stack.enter_context(cards.mounted(*kinds))
            except cards.CannotMount as error:
                pytest.skip(str(error))
            monkeypatch.setenv("CLFREQ_SYSFS", str(machine.folder))
            monkeypatch.delenv("CLFREQ_MODE", raising=False)
            return machine

        yield mount


@pytest.fixture(params=GROUPS.values(), ids="+".join)
def group(mount, request):
    return [Watched(card) for card in mount(*request.param).cards]


@contextlib.contextmanager
def lowering(folder, watched, other_gpus=0):
    """A job, once it has lowered each of these cards."""
    options = "--no-summary", "--report", folder / "report.json"
    command = [*CLFREQ, "run", *options, "--", *program(folder, ON_EVERY_DEVICE)]
    devices = " ".join(["pthread"] * (len(watched) + other_gpus))
    clocks = str(FIXED_MHZ[watched[0].kind])
    with start(command, CLFREQ_CLOCKS=clocks, POCL_DEVICES=devices, POCL_MAX_PTHREAD_COUNT="1") as job:
        try:
            eventually(lambda: job.poll() is not None or all(one.is_lowered() for one in watched))
            assert job.poll() is None, job.stderr.read()
            yield job
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)


def finish(job, folder):
    _, said = job.communicate("\n")
    assert job.returncode == 0, said
    return json.loads((folder / "report.json").read_text())


def wait_for_helpers():
    eventually(lambda: not helpers("governor") and not helpers("keeper"))


def kill_everything(job):
    everyone = [*helpers("keeper"), *helpers("governor")]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        os.killpg(job.pid, number)
        for pid in everyone:
            os.kill(pid, number)
    wait_for_helpers()


def assert_as_found(watched):
    assert {one.kind: one.changes() for one in watched if one.changes()} == {}
    assert {one.kind: one.trespasses() for one in watched if one.trespasses()} == {}


# However a job ends.


def test_every_card_is_in_a_group():
    assert set(FIXED_MHZ) == set(cards.KINDS)


def test_an_exit_leaves_every_card_as_found_beside_an_nvidia_gpu(tmp_path, monkeypatch, group):
    (nvidia,) = simulate(monkeypatch, "a10g")
    found = nvidia.settings()
    with lowering(tmp_path, group, other_gpus=1) as job:
        eventually(lambda: nvidia.lock_high_mhz)
        report = finish(job, tmp_path)
    assert_as_found(group)
    assert nvidia.settings() == found
    assert not [write for one in group for write in one.writes() if write.error]
    assert len(report["gpus"]) == len(group) + 1
    assert {gpu["vendor"] for gpu in report["gpus"]} == {"amd", "intel", "nvidia"}
    assert all(gpu["simulated"] and gpu["controlled"] and gpu["restored"] for gpu in report["gpus"])


def test_a_killed_job_leaves_every_card_as_found(tmp_path, group):
    with lowering(tmp_path, group) as job:
        os.killpg(job.pid, signal.SIGKILL)
    wait_for_helpers()
    assert_as_found(group)


@pytest.mark.parametrize("have_slept", [False, True])
def test_reset_undoes_what_is_left_when_everything_is_killed(tmp_path, group, have_slept):
    with lowering(tmp_path, group) as job:
        kill_everything(job)
    assert all(one.is_lowered() for one in group)
    for one in group if have_slept else ():
        one.card.sleep()
    assert run([*CLFREQ, "reset"]).stdout.count("restored") == len(group)
    for one in group:
        one.card.draw(one.card.model.full_w, True)
    assert_as_found(group)


# The owner.

XE_MAX, XE_MIN = (f"device/tile0/gt0/freq0/{end}_freq" for end in ("max", "min"))
BEFORE_THE_JOB = {
    "rdna3": [(LEVEL, "manual"), (OVERDRIVE, "s 0 600", "s 1 2410", "c")],
    "apu": [(LEVEL, "manual"), (OVERDRIVE, "s 1 2210", "c")],
    "instinct": [(LEVEL, "manual"), (OVERDRIVE, "s 1 1710", "c")],
    "rdna4": [(OVERDRIVE, "s -210", "c")],
    "polaris": [],
    "i915": [("gt_max_freq_mhz", 2010), ("gt_boost_freq_mhz", 1500), ("gt_min_freq_mhz", 1200)],
    "xe": [(XE_MAX, 2010), (XE_MIN, 1200)],
    "integrated": [("gt_max_freq_mhz", 1110), ("gt_boost_freq_mhz", 1210)],
}
# The owner's own cap, and the clock that it gives once the job has gone.
DURING_THE_JOB = {
    "rdna3": ([(OVERDRIVE, "s 1 2010", "c")], 2010),
    "apu": ([(OVERDRIVE, "s 1 2010", "c")], 2010),
    "instinct": ([(OVERDRIVE, "s 1 1810", "c")], 1810),
    "rdna4": ([(OVERDRIVE, "s -210", "c")], cards.amd.Rdna4.zero_mhz - 210),
    "polaris": ([(LEVEL, "low")], 300),
    "i915": ([("gt_max_freq_mhz", 2000), ("gt_boost_freq_mhz", 2000)], 2000),
    "xe": ([(XE_MAX, 2000)], 2000),
    "integrated": ([("gt_max_freq_mhz", 1100), ("gt_boost_freq_mhz", 1100)], 1100),
}


def as_owner(card, writes):
    for path, *commands in writes:
        card.write(path, *commands)


def test_the_owners_own_caps_and_floors_are_kept_and_never_exceeded(tmp_path, group):
    for one in group:
        as_owner(one.card, BEFORE_THE_JOB[one.kind])
        one.found_as_it_is()
    with lowering(tmp_path, group) as job:
        finish(job, tmp_path)
    assert_as_found(group)


def test_a_cap_that_the_owner_sets_during_the_job_stays(tmp_path, group):
    with lowering(tmp_path, group) as job:
        settle(group)
        for one in group:
            as_owner(one.card, DURING_THE_JOB[one.kind][0])
            one.found_as_it_is()
        eventually(lambda: not any(gpu["set"] for gpu in status()))
        report = finish(job, tmp_path)
    assert_as_found(group)
    assert [one.card.clocks()[0] for one in group] == [DURING_THE_JOB[one.kind][1] for one in group]
    assert any("someone else" in note for note in report["notes"])


def test_tuning_that_the_owner_changes_during_the_job_stays_and_the_cap_goes(tmp_path, mount):
    watched = [Watched(card) for card in mount("rdna3", "rdna4", "xe").cards]
    rdna3, rdna4, xe = (one.card for one in watched)
    with lowering(tmp_path, watched) as job:
        settle(watched)
        rdna3.write(OVERDRIVE, "vo -50", "m 1 1350", "c")
        rdna4.write(OVERDRIVE, "vo -60", "c")
        xe.write(XE_MIN, 600)
        tunings = [one.card.tuning() for one in watched]
        finish(job, tmp_path)
    assert [one.card.tuning() for one in watched] == tunings
    assert [one.card.clocks()[0] for one in watched] == [one.stock_mhz for one in watched]


def test_a_minimum_that_was_left_staged_is_not_committed(tmp_path, mount):
    (card,) = mount("instinct").cards
    as_owner(card, [(LEVEL, "manual"), (OVERDRIVE, "s 0 1200", "c"), (LEVEL, "auto")])
    watched = Watched(card)
    with lowering(tmp_path, [watched]) as job:
        settle([watched])
        finish(job, tmp_path)
    assert set(watched.changes()) <= {"staged"}


def test_a_mask_of_the_owners_is_not_touched(tmp_path, mount):
    polaris, other = mount("polaris", "integrated").cards
    as_owner(polaris, [(LEVEL, "manual"), (CORE_LEVELS, "0 1 2 3 4")])
    masked = Watched(polaris)
    with lowering(tmp_path, [Watched(other)], other_gpus=1) as job:
        report = finish(job, tmp_path)
    assert not masked.writes()
    assert [LEVEL in (gpu["why_not"] or "") for gpu in report["gpus"] if gpu["vendor"] == "amd"] == [True]


# Sleep.


def put_to_sleep(card):
    """With its render node where clfreq looks for a simulated card's."""
    state_dir().mkdir(0o700, parents=True, exist_ok=True)
    (state_dir() / card.node).symlink_to(card.device_file)
    card.sleep()


def status():
    return json.loads(run([*CLFREQ, "status", "--json"]).stdout)["gpus"]


def settle(watched):
    """The keeper says that it has set a card only after its last write."""
    eventually(lambda: sum(bool(gpu["set"]) for gpu in status()) == len(watched))


def test_listing_and_a_job_on_another_card_wake_no_card(tmp_path, monkeypatch, mount):
    *sleeping, working = mount(*cards.KINDS, "rdna3").cards
    for card in sleeping:
        put_to_sleep(card)
    assert [gpu["asleep"] for gpu in status()] == [True] * len(sleeping) + [False]
    run([*CLFREQ, "reset"])
    monkeypatch.setenv("CLFREQ_GPU", working.address)
    with lowering(tmp_path, [Watched(working)]) as job:
        finish(job, tmp_path)
    wait_for_helpers()
    assert {card.kind: card.wakings() for card in sleeping if card.wakings()} == {}


def tell(job, word):
    print(word, file=job.stdin, flush=True)
    assert job.stdout.readline() == "\n"


def in_spells(folder, card):
    return start([*CLFREQ, "run", "--", *program(folder, IN_SPELLS)], CLFREQ_CLOCKS=str(FIXED_MHZ[card.kind]))


@SLOW
@pytest.mark.parametrize("kind", ["rdna4", "xe"])
def test_a_card_that_sleeps_until_the_first_launch_is_lowered(tmp_path, mount, kind):
    (card,) = mount(kind).cards
    watched = Watched(card)
    put_to_sleep(card)
    with in_spells(tmp_path, card) as job:
        tell(job, "rest")
        time.sleep(IDLE_S)
        card.draw(card.model.full_w, True)
        tell(job, "work")
        eventually(watched.is_lowered, 10)
        job.communicate("end\n")
    assert_as_found([watched])


@SLOW
@pytest.mark.parametrize("kind", ["rdna3", "rdna4", "xe"])
def test_a_card_may_sleep_in_a_pause_and_is_lowered_again(tmp_path, mount, kind):
    (card,) = mount(kind).cards
    watched = Watched(card)
    with in_spells(tmp_path, card) as job:
        tell(job, "work")
        eventually(watched.is_lowered)
        tell(job, "rest")
        eventually(lambda: not watched.is_lowered())
        time.sleep(AUTOSUSPEND_S)
        put_to_sleep(card)
        time.sleep(IDLE_S)
        wakings = card.wakings()
        card.draw(card.model.full_w, True)
        tell(job, "work")
        eventually(watched.is_lowered, 10)
        job.communicate("end\n")
    assert_as_found([watched])
    assert not wakings


# The service.


@contextlib.contextmanager
def serving(log):
    with (
        log.open("w") as errors,
        subprocess.Popen([*CLFREQ, "serve", "--config", os.devnull], stderr=errors) as service,
    ):
        try:
            eventually(lambda: "serving" in log.read_text() or service.poll() is not None, 60)
            assert service.poll() is None, log.read_text()
            yield
        finally:
            service.terminate()
    assert service.returncode == 0, log.read_text()


@needs_root
@pytest.mark.parametrize("kind", ["rdna3", *(pytest.param(kind, marks=SLOW) for kind in ("polaris", "i915", "xe"))])
def test_the_service_lowers_a_card_for_a_user_who_can_open_it_and_for_no_other(tmp_path, monkeypatch, mount, kind):
    (card,) = mount(kind).cards
    watched, (python, job_file, variables) = Watched(card), public()
    monkeypatch.setenv("CLFREQ_STATE_DIR", str(scratch() / "state"))
    card.clock_file.chmod(0o666)
    variables = variables | {"SIMULATION_FILE": str(card.clock_file), "CLFREQ_SWITCH": "launch"}
    variables["CLFREQ_CLOCKS"] = str(FIXED_MHZ[kind])
    command = [*as_user(), python, "-m", "clfreq", "run", "--", python, job_file]
    with serving(tmp_path / "log"):
        (state_dir() / card.node).touch(0o600)
        refused = run(command, cwd="/", **variables)
        assert "not this job's GPU" in refused.stderr and not watched.writes()
        (state_dir() / card.node).chmod(0o666)
        with holding([*command, "hold"], **variables) as (job, held):
            pid, core_mhz = held()
            os.kill(pid, signal.SIGCONT)
            assert (core_mhz, job.wait()) == (FIXED_MHZ[kind], 0)
        eventually(lambda: not watched.changes())
    assert_as_found([watched])


# The closed loop, judged by the kernels' own accounts.

QUICK = {("rdna3", "memory"), ("i915", "compute"), ("integrated", "memory")}
LOOPS = [
    pytest.param(kind, app, marks=() if (kind, app) in QUICK else SLOW)
    for kind in cards.KINDS
    for app in on_cards.SLOWS_BELOW
]


@pytest.mark.alone
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels read x86's cycle counter")
@pytest.mark.parametrize(("kind", "app"), LOOPS)
def test_energy_is_saved_within_the_limit(tmp_path, mount, kind, app):
    machine = mount(kind)
    (card,) = machine.cards
    steady = on_cards.steady(on_cards.world_of(card), app, 6)
    done = on_cards.run(machine, card, steady, "balanced", tmp_path)
    assert not done.changed and not done.trespasses and not done.refused
    assert done.truth.excess(BALANCED_SLOWDOWN) <= POINT
    assert done.reported["slowdown"] == pytest.approx(done.truth.slowdown, abs=3 * POINT)
    # How much is saved depends on how quiet the host is, so `benchmarks/closed_loop` judges that.
    assert done.truth.saving >= (5 * POINT if app == "memory" else -POINT / 2)
    if card.model.has_power_reading:
        assert done.reported_saving == pytest.approx(done.truth.saving, abs=5 * POINT)
    else:
        assert (done.reported["energy_j"], done.reported["savings_basis"]) == (None, "predicted")
