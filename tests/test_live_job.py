"""Jobs of several processes and several GPUs, and what they log and report, on real processes."""

import re
import shlex
import socket
import sys

import pytest
from support import (
    CLFREQ,
    REJECTED,
    ROOT,
    TWO_DEVICES,
    by_name,
    eventually,
    helpers,
    program,
    run,
    simulate,
    start,
    the_line,
    wrapped,
)
from test_log import records

from clfreq.core.policy import Policy
from clfreq.governor import trace
from clfreq.governor.measure.events import Configured, Declared
from clfreq.model import library

INSTALL = "import clfreq; clfreq.install()"
ONCE = "launch('spin').wait(); print(clocks_seen(1))"
AT_900 = {"CLFREQ_SWITCH": "launch", "CLFREQ_CLOCKS": "900"}


def settings_held(path):
    events = (event for line in trace.read(path) if isinstance(line, trace.Turn) for event in line.events)
    return [event.settings for event in events if isinstance(event, Configured) and event.settings.mode != "off"]


# The log.


def test_all_helpers_share_one_log(tmp_path, gpu):
    command = program(tmp_path, "launch('spin').wait(); print(os.getpid())")
    place = {"CLFREQ_LOG": f"{tmp_path}/%r-%h-%p-%j.log", "SLURM_PROCID": "3", "SLURM_JOB_ID": "77"}
    done, _ = wrapped(tmp_path, command, **place, **AT_900)
    eventually(lambda: not helpers("governor") and not helpers("keeper"))
    (path,) = tmp_path.glob("*.log")
    assert path.name == f"3-{socket.gethostname()}-{done.stdout.strip()}-77.log" and not done.stderr
    for helper, words in (("governor", "900/1593 MHz for spin"), ("keeper", "is restored"), ("analysis", "spin")):
        assert any(name == helper and words in text for name, _, text in records(path)), helper


def test_a_log_that_cannot_be_written_costs_only_a_line(tmp_path, gpu):
    done = run(program(tmp_path, ONCE, INSTALL), CLFREQ_LOG=f"{tmp_path}/missing/log", **AT_900)
    assert done.stdout == "[900]\n" and "cannot write the log" in the_line(done.stderr)


def test_an_exception_in_the_governor_is_logged_with_its_traceback(tmp_path, gpu):
    with_a_fault = """
        import clfreq
        from clfreq.system import spawn
        fault = "from clfreq.governor.job import Job; Job._slot = lambda *_: 1 / 0; main()"
        spawn._START = spawn._START.removesuffix("main()") + fault
        clfreq.install()
    """
    done = run(program(tmp_path, ONCE, with_a_fault), CLFREQ_LOG=str(tmp_path / "log"), **AT_900)
    assert done.stdout == "[1410]\n" and "the governor failed: ZeroDivisionError" in the_line(done.stderr)
    (text,) = (text for _, level, text in records(tmp_path / "log") if level == "ERROR")
    assert re.search(r"Traceback.*job\.py.*ZeroDivisionError", text)


# Each process's settings are its own.


def beside(folder, odd_one, body=ONCE):
    """A process launches before and after another, which has these variables. Each prints the clock that it saw."""
    child = shlex.join(program(folder, body, name="child.py"))
    parent = f"""
        import subprocess
        def once():
            launch("spin").wait()
            print(clocks_seen(1), flush=True)
        once()
        print(subprocess.call({f"{odd_one} {child}"!r}, shell=True), flush=True)
        once()
    """
    done, report = wrapped(folder, program(folder, parent), **AT_900)
    before, *printed, status, after = done.stdout.splitlines()
    assert before == after == "[900]"
    assert (report["mode"], report["gpus"][0]["controlled"]) == ("control", True)
    return printed, int(status), done.stderr


def test_one_childs_wrong_policy(tmp_path, gpu):
    printed, status, stderr = beside(tmp_path, "CLFREQ_POLICY=turbo")
    assert (printed, status) == (["[1410]"], 0) and "turbo" in the_line(stderr)


def test_one_strict_childs_rejected_kernel(tmp_path, gpu):
    printed, status, stderr = beside(tmp_path, "CLFREQ_STRICT=1", REJECTED + ONCE)
    assert (printed, status) == ([], 1) and "(CLFREQ_STRICT=1)" in stderr


def test_one_child_that_observes(tmp_path, gpu):
    assert beside(tmp_path, "CLFREQ_MODE=observe") == (["[1410]"], 0, "")


def test_a_strict_observer_does_not_fail_for_want_of_control(tmp_path, gpu):
    gpu.no_permission = 1
    body = f"""
        import subprocess
        launch("spin").wait()
        env = os.environ | {{"CLFREQ_MODE": "control", "CLFREQ_STRICT": ""}}
        time.sleep(1.2)  # an observer that has been busy within a second holds the GPU at stock
        subprocess.run({program(tmp_path, ONCE, name="child.py")!r}, env=env)
        launch("spin").wait()
    """
    done, _ = wrapped(tmp_path, program(tmp_path, body), CLFREQ_MODE="observe", CLFREQ_STRICT="1", **AT_900)
    assert "no permission" in the_line(done.stderr) and "STRICT" not in done.stderr


def test_of_two_policies_the_more_cautious_holds_while_both_are_busy(tmp_path, gpu):
    child = """
        launch("stream").wait()
        clfreq.report()  # by now the governor has heard of it, and the clocks are as it wants them
        print(flush=True)
        while not select.select([0], [], [], 0)[0]:
            launch("stream").wait()
    """
    parent = f"""
        def work_until(condition):
            while not condition():
                launch("stream").wait()

        work_until(lambda: clock[0] < 1410)
        command = {program(tmp_path, child, "import clfreq, select", "child.py")!r}
        env = os.environ | {{"CLFREQ_POLICY": "balanced", "CLFREQ_MAX_SLOWDOWN": "0"}}
        with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
            work_until(lambda: select.select([child.stdout], [], [], 0)[0])
            for _ in range(100):
                launch("stream").wait()
        for _ in range(10):
            launch("stream").wait()
    """
    command = program(tmp_path, parent, "import select, subprocess")
    wrapped(tmp_path, command, "--policy", "energy", CLFREQ_TRACE=f"{tmp_path}/trace")
    policies = [settings.policy for settings in settings_held(tmp_path / "trace")]
    assert policies == [Policy("greenest"), Policy("balanced", 0), Policy("greenest")]


# Faults that a job outlives.


def test_a_damaged_calibrated_model_costs_only_a_line(tmp_path, gpu):
    path = library.fitted_path(gpu.name.decode(), "default", simulated=True)
    path.parent.mkdir(parents=True)
    path.write_bytes((ROOT / "tests/samples/model-default-1.npz").read_bytes()[:1000])
    command = program(tmp_path, "launch('stream').wait(); print(*clocks_seen(1))", INSTALL)
    done = run(command, CLFREQ_SWITCH="launch", CLFREQ_POLICY="energy")
    assert int(done.stdout) < 1410
    assert str(path) in the_line(done.stderr) and done.stderr.endswith("using the embedded model\n")


def test_a_slow_setter_holds_up_neither_the_other_gpu_nor_the_application(tmp_path, monkeypatch):
    slow, quick = simulate(monkeypatch, "a100-sxm4-80gb,a100-sxm4-80gb")
    slow.blocks_s = 8
    body = """
    import select
    for busy in (queues[:1], queues):
        while not select.select([0], [], [], 0)[0]:
            for one in busy:
                launch("spin", on=one).wait()
        os.read(0, 1)
        print(flush=True)
    """
    command = program(tmp_path, TWO_DEVICES + body, INSTALL)
    with start(command, CLFREQ_CLOCKS="900", POCL_DEVICES="pthread pthread") as process:

        def go_on():
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        eventually(lambda: slow.log_count)
        go_on()
        eventually(lambda: quick.lock_high_mhz == 900)
        assert slow.log_count == 1 and not slow.lock_high_mhz  # its first call has yet to return
        slow.blocks_s = 0
        go_on()
        assert process.communicate() == ("", "") and process.returncode == 0
    assert not slow.lock_high_mhz and not quick.lock_high_mhz


# Figures.


def test_the_figures_stand_still_while_nothing_is_launched(tmp_path, gpu):
    body = """
        while clock[0] == 1410:
            launch("stream").wait()
        for _ in range(200):
            launch("stream").wait()
        for wait_s in (0, 1.5, 1.5):
            time.sleep(wait_s)
            (found,) = clfreq.report().to_dict()["gpus"]
            print(found["saved_j"], found["slowdown"])
    """
    done = run(program(tmp_path, body, INSTALL), CLFREQ_POLICY="energy")
    first, second, third = (list(map(float, line.split())) for line in done.stdout.splitlines())
    assert first[0] != 0 and second == third
    assert first == pytest.approx(second, rel=0.1, abs=0.01)  # the energy counter's last window may come in after it


def test_the_example_reports_no_negative_slowdown(tmp_path, gpu):
    _, report = wrapped(tmp_path, [sys.executable, ROOT / "examples/two_kernels.py", 3])
    assert set(by_name(report)) == {"triad", "logistic"} and report["switches"]
    assert report["gpus"][0]["slowdown"] >= 0


# What the limit is on.


@pytest.mark.parametrize(
    ("options", "variable", "wanted"),
    [([], "", "wall"), ([], "gpu", "gpu"), (["--limit-on", "GPU"], "wall", "gpu")],
)
def test_what_the_limit_is_on_reaches_the_controller(tmp_path, gpu, options, variable, wanted):
    wrapped(tmp_path, program(tmp_path, ONCE), *options, CLFREQ_LIMIT_ON=variable, CLFREQ_TRACE=f"{tmp_path}/trace")
    assert {settings.limit_on for settings in settings_held(tmp_path / "trace")} == {wanted}


def test_compare_passes_it_on(gpu):
    done = run([*CLFREQ, "compare", "--limit-on", "gpu", "--", "sh", "-c", "echo on $CLFREQ_LIMIT_ON"], status=1)
    assert "on gpu" in done.stderr.splitlines()


@pytest.mark.parametrize("command", ["run", "compare"])
def test_a_wrong_flag_runs_nothing(command):
    done = run([*CLFREQ, command, "--limit-on", "cpu", "--", "echo", "ran"], status=2)
    assert not done.stdout and the_line(done.stderr).endswith("--limit-on is 'cpu': use wall or gpu")


def test_a_wrong_variable_leaves_the_job_at_stock(tmp_path, gpu):
    for command in (program(tmp_path, ONCE, INSTALL), [*CLFREQ, "run", "--", *program(tmp_path, ONCE, name="b.py")]):
        done = run(command, CLFREQ_LIMIT_ON="cpu", **AT_900)
        assert done.stdout == "[1410]\n" and "CLFREQ_LIMIT_ON is 'cpu': use wall or gpu" in the_line(done.stderr)


def test_an_unknown_lookahead_is_one_line(tmp_path, gpu):
    done, _ = wrapped(
        tmp_path,
        program(tmp_path, "launch('stream').wait()", "import clfreq; clfreq.install()"),
        CLFREQ_LOOKAHEAD="oracle",
    )
    assert done.stderr.count("\n") == 1 and "CLFREQ_LOOKAHEAD is 'oracle'" in done.stderr


@pytest.mark.parametrize("padding", [0, 200])
def test_a_structures_member_tells_launches_apart_and_bounds_their_loops(tmp_path, gpu, padding):
    job = f"typedef struct {{ float gain[{padding + 1}]; int steps; }} Job;"
    body = f"""
        source = "{job} kernel void relax(global float *a, Job p) {{ while (p.steps--) *a = sin(*a) * *p.gain; }}"
        kernel = cl.Program(ctx, source).build().relax
        for gain, steps in (0.5, 10), (0.7, 10), (0.5, 4096), (0.9, 4096):
            job = np.float32([gain] * {padding + 1}).tobytes() + np.int32(steps).tobytes()
            kernel(queue, (1,), None, data, job).wait()
    """
    wrapped(tmp_path, program(tmp_path, body), CLFREQ_SWITCH="launch", CLFREQ_TRACE=f"{tmp_path}/trace")
    turns = (line for line in trace.read(tmp_path / "trace") if isinstance(line, trace.Turn))
    declared = {event.slot: event for turn in turns for event in turn.events if isinstance(event, Declared)}
    assert [event.evidence.work.sf_ops for event in declared.values()] == [10, 4096]


def test_the_report_names_a_guessed_loop_bound(tmp_path, gpu):
    body = """
        source = "kernel void chase(global int *a) { while (a[a[0]]) a[0]++; }"
        cl.Program(ctx, source).build().chase(queue, (1,), None, seen).wait()
        launch("spin").wait()
    """
    kernels = wrapped(tmp_path, program(tmp_path, body))[1]["kernels"]
    assert {k["name"]: k["guessed_bounds"] for k in kernels} == {"chase": {"data in memory": 16}, "spin": {}}
