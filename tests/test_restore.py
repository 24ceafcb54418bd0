"""However a job ends, the clocks end as they were found. The gpu fixture checks that too."""

import json
import os
import signal

import pytest
from support import CLFREQ, eventually, helpers, program, run, start

INSTALL = "import clfreq; clfreq.install()"
UNTIL_LOCKED = """
import ctypes, signal
while clock[0] != int(os.environ["CLFREQ_CLOCKS"]):
    launch("spin").wait()
"""
UNTIL_TOLD = """
import select
print("running", flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    launch("spin").wait()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("pass", 0),
        ("raise KeyError", 1),
        ("os._exit(3)", 3),
        ("os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", -signal.SIGINT),
        ("os.kill(os.getpid(), signal.SIGTERM); time.sleep(9)", -signal.SIGTERM),
        ("os.kill(os.getpid(), signal.SIGKILL)", -signal.SIGKILL),
        ("ctypes.string_at(0)", -signal.SIGSEGV),
        ("os.execv('/bin/true', ['true'])", 0),
    ],
)
def test_every_ending_restores_and_reports(tmp_path, gpu, ending, status):
    path = tmp_path / "report.json"
    run(program(tmp_path, UNTIL_LOCKED + ending, INSTALL), status, CLFREQ_CLOCKS="900", CLFREQ_REPORT=str(path))
    assert status or ending != "pass" or (gpu.lock_high_mhz == 0 and path.exists())
    eventually(lambda: not helpers("governor") and not helpers("keeper"))
    assert [call[:3] for call in gpu.calls()][-2:] == [("SetGpuLockedClocks", 900, 900), ("ResetGpuLockedClocks", 0, 0)]
    assert json.loads(path.read_text())["kernels"][0]["launches"] > 0


def test_a_forked_child_neither_ends_the_lease_nor_keeps_it(tmp_path, gpu):
    body = """
if not os.fork():
    clfreq.uninstall()
    os._exit(0)
os.wait()
launch("spin").wait()
print(clocks_seen(1), flush=True)
if not os.fork():
    input()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""
    with start(program(tmp_path, UNTIL_LOCKED + body, INSTALL), CLFREQ_CLOCKS="900") as process:
        assert process.stdout.readline() == "[900]\n"
        process.wait()
        eventually(lambda: gpu.lock_high_mhz == 0 and not helpers("governor"))
        process.stdin.write("\n")


def test_two_jobs_get_the_faster_clock_and_the_last_one_restores(tmp_path, gpu):
    command = program(tmp_path, UNTIL_TOLD, INSTALL)
    with start(command, CLFREQ_CLOCKS="900") as slow, start(command, CLFREQ_CLOCKS="1200") as fast:
        eventually(lambda: gpu.lock_high_mhz == 1200 and len(helpers("governor")) == 2)
        fast.communicate("\n")
        eventually(lambda: gpu.lock_high_mhz == 900)
        slow.communicate("\n")
    assert (slow.returncode, fast.returncode, gpu.lock_high_mhz) == (0, 0, 0)


def test_reset_undoes_what_is_left_when_everything_is_killed(tmp_path, gpu):
    with start(program(tmp_path, UNTIL_TOLD, INSTALL), CLFREQ_CLOCKS="900") as process:
        eventually(lambda: gpu.lock_high_mhz == 900)
        everyone = [*helpers("keeper"), *helpers("governor"), process.pid]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in everyone:
                os.kill(pid, number)
    eventually(lambda: not helpers("keeper"))
    assert gpu.lock_high_mhz == 900
    assert "restored" in run([*CLFREQ, "reset"]).stdout
    assert gpu.lock_high_mhz == 0


def test_a_killed_keepers_lock_is_undone_while_the_job_runs_on(tmp_path, gpu):
    with start(program(tmp_path, UNTIL_TOLD, INSTALL), CLFREQ_CLOCKS="900") as process:
        eventually(lambda: gpu.lock_high_mhz == 900)
        os.kill(*helpers("keeper"), signal.SIGKILL)
        eventually(lambda: gpu.lock_high_mhz == 0)
        assert process.poll() is None
        assert "the keeper died" in process.communicate("\n")[1]
