"""What one run leaves for the next."""

import json
import os
import shutil

import pytest
import support
from support import CLFREQ, ROOT, program, run

SAMPLE = ROOT / "tests/samples/profile-1.json"
# The kernel lasts until the host lets it go, so that its duration depends little on the machine's load.
HELD = """
    from collections import Counter
    flag = np.zeros(1024, np.int32)
    go = cl.Buffer(ctx, flags.READ_ONLY | flags.USE_HOST_PTR, hostbuf=flag)
    held = cl.Program(ctx, "kernel void held(global volatile const int *go) { while (!go[0]); }").build().held

    def hold():
        flag[0] = 0
        event = held(queue, (1,), None, go)
        queue.flush()
        while event.command_execution_status > cl.command_execution_status.RUNNING:
            time.sleep(0.001)
        return event

    def release(event):
        flag[0] = 1
        event.wait()

    def so_far():
        return clfreq.report().to_dict()["kernels"][0]
"""
# A report calls a saving measured sooner than a profile finds the clocks worth keeping, which takes a second at most.
LEARN = """
    measured = Counter()
    while max(measured.values(), default=0) < 8:
        event = hold()
        time.sleep(0.15)
        release(event)
        if (kernel := so_far())["choice"] != kernel["stock"] and kernel["saving"]["basis"] == "measured":
            measured[kernel["choice"]["core_mhz"]] += 1
    print(kernel["reason"])
"""
# Nothing has been timed in this run while its first launch is held.
FIRST_LAUNCH = """
    event = hold()
    until = time.monotonic() + 30
    while not ("remembered" in so_far()["reason"] and clock[0] < 1410) and time.monotonic() < until:
        time.sleep(0.02)
    print(so_far()["reason"], clock[0])
    release(event)
"""


def play(folder, body):
    return run(program(folder, HELD + body, before="import clfreq; clfreq.install(policy='energy')"))


def listed():
    return json.loads(run([*CLFREQ, "profiles", "--json"]).stdout)


@pytest.fixture(scope="module")
def first_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLFREQ_CACHE_DIR", str(folder / "cache"))
        patch.setenv("CLFREQ_STATE_DIR", str(folder / "state"))
        support.simulate(patch)
        assert "remembered" not in play(folder, LEARN).stdout
    return folder / "cache"


@pytest.fixture
def profile(first_cache, tmp_path, gpu):
    """The file that a first run has left, in this test's own cache."""
    shutil.copytree(first_cache, tmp_path / "cache")
    *others, path = sorted((tmp_path / "cache/profiles").iterdir(), key=os.path.getsize)
    for other in others:  # of a launch that ended before its analysis did
        other.unlink()
    return path


@pytest.mark.parametrize("stored", [None, SAMPLE], ids=["just learned", "stored format"])
def test_a_second_run_starts_from_the_profile(tmp_path, profile, stored):
    if stored:
        shutil.copy(stored, profile)
    *reason, core_mhz = play(tmp_path, FIRST_LAUNCH).stdout.split()
    assert "remembered" in reason and int(core_mhz) < 1410


def test_a_damaged_profile_is_learned_again_and_the_oldest_make_room(tmp_path, profile):
    profile.write_text(json.dumps(json.loads(profile.read_text()) | {"stock_s": -1}))
    for number in range(4100):
        (old := profile.with_name(f"{number}.json")).touch()
        os.utime(old, (number, number))
    done = play(tmp_path, LEARN)
    assert "remembered" not in done.stdout and not done.stderr
    assert {entry["kernel"] for entry in listed()["profiles"]} == {"held"}
    left = {path.name for path in profile.parent.iterdir()}
    assert len(left) == 4096 and "0.json" not in left and "4099.json" in left


def test_a_newer_profile_is_left_alone(tmp_path, profile):
    profile.write_text(newer := json.dumps(json.loads(profile.read_text()) | {"format": 99}))
    assert "remembered" not in play(tmp_path, LEARN).stdout
    assert profile.read_text() == newer


def test_they_can_be_listed_and_cleared(profile):
    profile.with_name("torn.json").write_text("{")
    found, shown = listed(), run([*CLFREQ, "profiles"]).stdout
    (entry,) = found["profiles"]
    assert found["unreadable"] == [str(profile.with_name("torn.json"))]
    assert entry["gpu"] == "simulated NVIDIA A100-SXM4-80GB" and "A100-SXM4-80GB" in shown
    assert "held" in shown and str(entry["tried"][0]["core_mhz"]) in shown and "1 file" in shown
    assert run([*CLFREQ, "profiles", "--clear"]).stdout == "Removed 2 profiles.\n"
    assert run([*CLFREQ, "profiles"]).stdout == "No profile is stored.\n"
