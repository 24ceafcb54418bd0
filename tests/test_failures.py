"""Whatever goes wrong in clfreq, the application runs on at stock with one line of explanation."""

import os
import signal

import pytest
from support import CLFREQ, REJECTED, eventually, helpers, program, run, start, the_line

INSTALL = "import clfreq; clfreq.install()"
BODY = "launch('spin', 0); launch('spin', 1); print(clocks_seen(2))"
AT_STOCK = "[1410, 1410]\n"


@pytest.fixture(autouse=True)
def every_launch(monkeypatch):
    monkeypatch.setenv("CLFREQ_SWITCH", "launch")
    monkeypatch.setenv("CLFREQ_POLICY", "energy")


FAULTS = {
    "no NVML": ({"CLFREQ_NVML": "/no/such/libnvidia-ml.so"}, {}, "cannot load NVML"),
    "not NVML": ({"CLFREQ_NVML": "libm.so.6"}, {}, "cannot start NVML"),
    "unknown simulation": ({"CLFREQ_NVML": "sim:voodoo"}, {}, "unknown GPU 'voodoo'"),
    "no match": ({"CLFREQ_GPU": "GPU-0123"}, {}, "CLFREQ_GPU names GPU-0123"),
    "no permission": ({}, {"no_permission": 1}, "no permission"),
    "lost": ({}, {"lost": 1}, "lost"),
    "no compiler": ({"CLFREQ_CLANG": "no-such-clang"}, {}, "no-such-clang"),
    "policy": ({"CLFREQ_POLICY": "turbo"}, {}, "use fastest"),
    "slowdown": ({"CLFREQ_MAX_SLOWDOWN": "lots"}, {}, "max_slowdown"),
    "mode": ({"CLFREQ_MODE": "obsreve"}, {}, "control, observe or off"),
    "clocks": ({"CLFREQ_CLOCKS": "9000"}, {}, "CLFREQ_CLOCKS"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_leaves_one_line_or_fails_a_strict_job(tmp_path, gpu, fault):
    variables, state, cause = FAULTS[fault]
    for name, value in state.items():
        setattr(gpu, name, value)
    command = program(tmp_path, BODY, INSTALL)
    done = run(command, **variables)
    assert done.stdout == AT_STOCK
    assert cause in the_line(done.stderr)
    strict = run(command, status=1, CLFREQ_STRICT="1", **variables)
    assert strict.stdout == ""
    assert cause in strict.stderr


def test_a_strict_job_that_can_control_the_clocks_runs(tmp_path, gpu):
    assert run(program(tmp_path, BODY, INSTALL), CLFREQ_STRICT="1", CLFREQ_CLOCKS="900").stdout == "[900, 900]\n"


@pytest.mark.parametrize(
    ("variables", "seen", "outcome"),
    [
        ({}, AT_STOCK, "it runs at stock clocks"),
        ({"CLFREQ_CLOCKS": "900"}, "[900, 900]\n", "it runs at CLFREQ_CLOCKS all the same"),
        ({"CLFREQ_MODE": "observe"}, AT_STOCK, "it is only measured"),
    ],
    ids=["launch", "fixed", "observe"],
)
def test_the_line_says_what_becomes_of_a_kernel_that_clang_rejects(tmp_path, gpu, variables, seen, outcome):
    done = run(program(tmp_path, REJECTED + BODY, INSTALL), CLFREQ_REPORT=str(tmp_path / "r.json"), **variables)
    assert done.stdout == seen
    assert "not for this compiler" in the_line(done.stderr) and done.stderr.endswith(f"; {outcome}\n")


def test_under_auto_a_kernel_that_clang_rejects_is_governed_by_measurement(tmp_path, gpu):
    body = "launch('stream').wait(); clfreq.report()\nwhile clock[0] == 1410: launch('stream').wait()"
    done = run(program(tmp_path, REJECTED + body, INSTALL), CLFREQ_SWITCH="auto")
    assert any(0 < call.second < 1410 for call in gpu.calls())
    assert "not for this compiler" in the_line(done.stderr) and done.stderr.endswith("it is governed by measurement\n")


def test_a_cache_that_cannot_be_written_costs_only_a_line(tmp_path, gpu):
    (tmp_path / "cache").write_text("a file where the folder should be")
    done = run(program(tmp_path, BODY, INSTALL), CLFREQ_CLOCKS="900")
    assert done.stdout == "[900, 900]\n"
    assert "cannot write the cache" in the_line(done.stderr)


def test_the_applications_own_build_error_is_unchanged(tmp_path, gpu):
    body = """
        import re, traceback
        try:
            cl.Program(ctx, "kernel void k() { nonsense }").build()
        except cl.RuntimeError:
            print(re.sub(r"0x\\w+|tempfile\\S+", "", traceback.format_exc()))
        sys.exit(7)
    """
    command = program(tmp_path, body)
    bare, governed = run(command, 7, CLFREQ_POLICY=""), run([*CLFREQ, "run", "--", *command], 7)
    assert (governed.stdout, governed.stderr) == (bare.stdout, bare.stderr)
    assert "nonsense" in bare.stdout


@pytest.mark.parametrize(
    ("helper", "number", "cause"),
    [
        ("governor", signal.SIGKILL, "the governor died"),
        ("keeper", signal.SIGKILL, "the keeper died"),
        ("keeper", signal.SIGTERM, "the keeper died"),
    ],
)
def test_a_helper_that_dies_holds_nothing_up(tmp_path, gpu, helper, number, cause):
    body = """
        launch("spin", 0).wait()
        print(clocks_seen(1), flush=True)
        input()
        launch("spin", 0); launch("spin", 1); print(clocks_seen(2))
    """
    with start(program(tmp_path, body, INSTALL), CLFREQ_CLOCKS="900") as process:
        assert process.stdout.readline() == "[900]\n"
        eventually(lambda: gpu.lock_high_mhz == 0)
        (pid,) = helpers(helper)
        os.kill(pid, number)
        eventually(lambda: pid not in helpers(helper))
        stdout, stderr = process.communicate("\n")
    assert (process.returncode, stdout) == (0, AT_STOCK)
    assert cause in the_line(stderr)


def test_a_gpu_that_is_lost_in_mid_run(tmp_path, gpu):
    body = "launch('spin').wait(); print(flush=True); input(); launch('spin').wait(); print('done')"
    with start(program(tmp_path, body, INSTALL), CLFREQ_CLOCKS="900") as process:
        process.stdout.readline()
        eventually(lambda: gpu.lock_high_mhz == 0)
        gpu.lost = 1
        stdout, stderr = process.communicate("\n")
    assert (process.returncode, stdout) == (0, "done\n")
    assert "lost" in the_line(stderr)
