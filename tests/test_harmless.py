"""The application behaves as it does bare, under the wrapper and under the variables of ``clfreq env``."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from cluster.machine import needs_root, scratch
from support import CLFREQ, eventually, helpers, program, run, start, the_line
from test_native import NEEDS_POCL, build

from clfreq.taps import routes
from clfreq.wire import hello

pytestmark = NEEDS_POCL
RUN = [*CLFREQ, "run", "--"]
AT_900 = {"CLFREQ_SWITCH": "launch", "CLFREQ_CLOCKS": "900"}
INSTALL = "import clfreq; clfreq.install()"


def exported():
    return ["env", *(f"{name}={value}" for name, value in routes.variables().items()), "CLFREQ_POLICY=energy"]


@pytest.fixture(params=["wrapper", "variables"])
def route(request):
    """What to put before a command."""
    return RUN if request.param == "wrapper" else exported()


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return build(tmp_path_factory.mktemp("harmless") / "app", "-lOpenCL", "-pthread")


@pytest.fixture(scope="module")
def binary(app):
    """Its program, which the driver can then load without writing large files."""
    for scenario in ("save", "load"):
        run([app, scenario, path := app.with_name("program.bin")])
    return path


def as_stranger(uid):
    """A user with no passwd entry and no other process, who may still read this checkout."""
    rights = [f"--{which}-caps=+dac_override" for which in ("inh", "ambient")]
    command = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", *rights]
    if run([*command, "true"], status=None).returncode:
        pytest.skip("needs the right to pass on a capability")
    return command


# Descriptors.


@pytest.mark.parametrize(("route", "switch"), [("wrapper", "auto"), ("variables", "launch")], indirect=["route"])
def test_descriptors_that_the_application_closes_and_reuses_are_left_alone(gpu, app, route, switch):
    done = run([*route, app, "reuse-descriptors", 3], CLFREQ_SWITCH=switch)
    assert "closed clfreq's socket" in the_line(done.stderr)


def test_no_message_goes_to_a_socket_that_has_taken_the_place_of_standard_error(gpu, app):
    assert run([*exported(), app, "reuse-descriptors", 0]).stderr == ""


def test_a_message_that_nobody_reads_kills_nobody(app):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as unread:
        command = ["prlimit", "--nofile=60", *exported(), app, "ways"]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=unread)
    assert (done.returncode, done.stdout) == (0, b"7\n")


def test_a_pipe_that_the_command_closes_is_closed():
    with start([*RUN, "sh", "-c", "exec >&-; read line; exit 3"]) as process:
        assert process.stdout.read() == ""
        process.stdin.close()
    assert process.returncode == 3


# Programs that are particular about what is preloaded.


def test_a_program_with_the_address_sanitizer_is_governed(tmp_path, gpu):
    checked = build(tmp_path / "checked", "-O0", "-fsanitize=address", "-lOpenCL", "-pthread")
    done = run([*RUN, "env", "ASAN_OPTIONS=detect_leaks=0", checked, "look", 1], **AT_900)
    assert (done.stdout, done.stderr) == ("900\n", "")


def test_a_program_with_the_thread_sanitizer_is_governed(tmp_path, gpu):
    checked = build(tmp_path / "checked", "-O0", "-fsanitize=thread", "-lOpenCL", "-pthread")
    done = run(["setarch", "-R", *exported(), checked, "look", 3], TSAN_OPTIONS="detect_deadlocks=0", **AT_900)
    assert (done.stdout, done.stderr) == ("900\n" * 3, "")


@pytest.mark.parametrize("compiler", [["musl-gcc"], ["cc", "-fsanitize=address"]], ids=["musl", "own ASan options"])
def test_an_unusual_program_starts(tmp_path, route, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip("needs the package musl-tools")
    source = 'const char *__asan_default_options(void) { return "detect_leaks=0"; } int main(void) { return 9; }'
    subprocess.run([*compiler, "-x", "c", "-", "-o", tmp_path / "nine"], input=source, text=True, check=True)
    assert run([*route, tmp_path / "nine"], 9).stderr == ""


# Limits, and a bare environment.


@pytest.mark.parametrize(("limit", "flag"), [("--nproc=40", "-u"), ("--nofile=20", "-n"), ("--fsize=400000", "-f")])
def test_under_a_tight_limit_clfreq_stands_aside(gpu, app, binary, route, limit, flag):
    if limit.startswith("--nproc") and os.geteuid():
        pytest.skip("this user's other processes would count")
    done = run(["prlimit", limit, *route, app, "load", binary], **AT_900)
    assert gpu.calls() == []
    assert f"(ulimit {flag})" in the_line(done.stderr)


@needs_root
@pytest.mark.parametrize("room", [0, 1])
def test_the_command_runs_where_no_process_can_be_added(room):
    crowd = f"""if True:
        import os, signal, sys, ctypes
        for _ in range({63 - room}):
            if not os.fork():
                ctypes.CDLL(None).prctl(1, signal.SIGKILL)
                signal.pause()
        os.execv(sys.argv[1], sys.argv[1:])
    """
    command = [*as_stranger(54310 + room), "prlimit", "--nproc=64", sys.executable, "-c", crowd, *RUN]
    done = run([*command, "grep", "-E", "^SigBlk", "/proc/self/status"], CLFREQ_POLICY="")
    assert int(done.stdout.split()[1], 16) == 0
    assert "cannot start clfreq's processes" in the_line(done.stderr)


@needs_root
def test_without_a_home_the_cache_is_not_in_the_working_directory(tmp_path, gpu, app, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "CLFREQ_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    empty, cache = scratch(0o777), Path("/tmp/clfreq-cache-54321")
    variables = {"POCL_CACHE_DIR": str(scratch(0o777)), "CLFREQ_MODE": "observe", "CLFREQ_REPORT": f"{tmp_path}/r.json"}
    try:
        done = run([*as_stranger(54321), *exported(), app, "look", 1], cwd=empty, **variables)
        assert (done.stderr, list(empty.iterdir())) == ("", [])
        assert (cache / "analyses").is_dir()
    finally:
        shutil.rmtree(cache, ignore_errors=True)


# clfreq's own processes.


@pytest.mark.parametrize("role", ["as-subreaper", "ordinary"])
def test_the_application_has_no_child_and_gets_no_signal(gpu, app, role):
    assert run([*exported(), app, "reap", role], **AT_900).stdout == "0 children, 0 signals\n"


def test_the_status_survives_a_caller_that_ignores_its_children():
    ignoring = ["env", "--ignore-signal=CHLD"]
    show = ["grep", "^SigIgn", "/proc/self/status", "/no/such/file"]
    assert run([*ignoring, *RUN, *show], 2).stdout == run([*ignoring, *show], 2).stdout


# The last wait.


@pytest.fixture
def endless_analysis(tmp_path, monkeypatch):
    """Makes clang wait for as long as the test lasts."""
    (tmp_path / "clang").write_text('#!/bin/sh\nwhile [ -e "$0" ]; do sleep 0.1; done\n')
    (tmp_path / "clang").chmod(0o755)
    monkeypatch.setenv("CLFREQ_CLANG", str(tmp_path / "clang"))
    monkeypatch.setenv("CLFREQ_REPORT", str(tmp_path / "r.json"))
    yield
    (tmp_path / "clang").unlink()


def test_a_backlog_of_analyses_is_left_out_of_the_report(tmp_path, gpu, app, endless_analysis):
    done = run([*RUN, app, "programs", 5])
    assert "lacks the analysis of 5 programs" in the_line(done.stderr)
    report = json.loads((tmp_path / "r.json").read_text())
    assert [(kernel["launches"], kernel["analysed"]) for kernel in report["kernels"]] == [(1, False)] * 5


@pytest.mark.parametrize(("prefix", "before", "status"), [(RUN, "", -signal.SIGINT), ([], INSTALL, 0)])
def test_ctrl_c_ends_the_last_wait(tmp_path, gpu, endless_analysis, prefix, before, status):
    command = [*prefix, *program(tmp_path, "launch('spin').wait()", before)]
    with start(command, CLFREQ_LOG=str(log := tmp_path / "log")) as process:
        eventually(lambda: log.exists() and "the end waits for" in log.read_text())
        os.killpg(process.pid, signal.SIGINT)
        assert process.communicate(timeout=30) == ("", "")
    assert process.returncode == status


def test_a_stopped_governor_is_waited_for_once(tmp_path, gpu):
    body = """
        launch("spin").wait()
        print(flush=True)
        input()
        launch("spin").wait()
        print(*clocks_seen(1), time.monotonic())
        clfreq.report()
    """
    with start([*RUN, *program(tmp_path, body, "import clfreq")], **AT_900) as process:
        process.stdout.readline()
        eventually(lambda: gpu.lock_high_mhz == 0)
        (governor,) = helpers("governor")
        os.kill(governor, signal.SIGSTOP)
        try:
            stdout, stderr = process.communicate("\n")
            core_mhz, given_up_s = stdout.split()
            assert time.monotonic() - float(given_up_s) < hello.PATIENCE_S
        finally:
            os.kill(governor, signal.SIGCONT)
    assert (process.returncode, core_mhz) == (0, "1410")
    assert "the governor does not answer" in the_line(stderr)


# The specification.


def test_no_object_is_released_while_a_gate_is_closed(tmp_path, gpu):
    checker = build(tmp_path / "checker.so", "-shared", "-fPIC", "-ldl", source="tests/native/user_events.c")
    checked = build(tmp_path / "checked", "-Wl,--no-as-needed", checker, "-lOpenCL", "-pthread")
    done = run([*RUN, checked, "release"], **AT_900)
    assert (done.stdout, done.stderr) == ("900\n" * 7, "")


def test_a_release_does_not_wait_for_ever_for_a_gate(gpu, app):
    assert run([*RUN, app, "release-early"], **AT_900).stdout == "300\n"


def test_a_handler_may_exit_during_the_last_wait(gpu, app):
    with start([*exported(), app, "handle-term"], CLFREQ_CLOCKS="900") as process:
        eventually(lambda: gpu.lock_high_mhz == 900)
        gpu.blocks_s = 1
        process.stdin.close()
        assert process.stdout.readline() == "right\n"
        time.sleep(0.2)
        process.terminate()
        try:
            assert process.wait(20) == 5
        finally:
            process.kill()


def test_a_file_that_was_locked_for_the_command_stays_locked(tmp_path):
    locking = "import fcntl, os, sys; f = os.open('lock', os.O_RDWR | os.O_CREAT); fcntl.lockf(f, fcntl.LOCK_EX); "
    locking += "os.set_inheritable(f, True); os.execv(sys.argv[1], sys.argv[1:])"
    done = run([sys.executable, "-c", locking, *RUN, "sh", "-c", "sleep 0.2; cat /proc/locks"], cwd=tmp_path)
    assert f":{(tmp_path / 'lock').stat().st_ino} " in done.stdout


# The clocks come back.


@pytest.fixture
def namespace():
    """Runs a command as PID 1 of a new namespace."""
    command = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or run([*command, "true"], status=None).returncode:
        pytest.skip("needs the right to make a PID namespace")
    return command


def test_pid_1_sets_nothing_that_nobody_would_restore(gpu, app, namespace):
    done = run([*namespace, *exported(), app, "reap"], **AT_900)
    assert (done.stdout, gpu.calls()) == ("0 children, 0 signals\n", [])
    assert "PID 1" in the_line(done.stderr)


def test_a_namespace_that_ends_with_a_kernel_queued_leaves_no_lock(gpu, app, namespace):
    done = run([*namespace, "sh", "-c", '"$@"; exit', "sh", *exported(), app, "leave-locked"], CLFREQ_CLOCKS="900")
    assert (done.stderr, gpu.lock_high_mhz) == ("", 0)


def test_pid_1_is_governed_through_a_service_outside(tmp_path, gpu, app, namespace):
    (tmp_path / "rules").touch()
    with start([*CLFREQ, "serve", "--config", tmp_path / "rules"]) as service:
        try:
            assert "serving" in service.stderr.readline()
            assert run([*namespace, *exported(), app, "leave-locked"], CLFREQ_CLOCKS="900").stderr == ""
            eventually(lambda: gpu.lock_high_mhz == 0)
        finally:
            service.terminate()


def test_a_strict_program_that_leaves_a_kernel_queued_hears_of_a_failed_reset(gpu, app):
    with start([*exported(), app, "leave-locked-when-told"], CLFREQ_CLOCKS="900", CLFREQ_STRICT="1") as process:
        assert process.stdout.readline() == "locked\n"
        gpu.failure = 999
        said = process.communicate("\n")[1]
    gpu.failure = 0
    assert process.returncode == 1 and "clfreq reset" in the_line(said)


@pytest.mark.parametrize(
    ("prefix", "before", "switch"),
    [(RUN, "", "auto"), ([], INSTALL, "launch"), (["unshare", "--pid", "--kill-child", *RUN], "", "auto")],
)
def test_a_job_that_is_stopped_in_mid_kernel_holds_no_lock(request, tmp_path, gpu, prefix, before, switch):
    if "unshare" in prefix:  # which here keeps the /proc of the namespace outside
        request.getfixturevalue("namespace")
    body = """
        is_held = np.frombuffer(mmap.mmap(-1, 4096), np.int32)
        is_held[0] = 1
        (hold,) = cl.Program(ctx, "kernel void hold(global volatile int *a) { while (*a); }").build().all_kernels()
        event = hold(queue, (1,), None, flag := cl.Buffer(ctx, flags.USE_HOST_PTR, hostbuf=is_held))
        input()
        is_held[0] = 0
        event.wait()
    """
    with start([*prefix, *program(tmp_path, body, before)], CLFREQ_SWITCH=switch, CLFREQ_CLOCKS="900") as process:
        try:
            eventually(lambda: gpu.lock_high_mhz == 900)
            os.killpg(process.pid, signal.SIGSTOP)
            eventually(lambda: gpu.lock_high_mhz == 0)
        finally:
            os.killpg(process.pid, signal.SIGCONT)
        eventually(lambda: gpu.lock_high_mhz == 900)
        assert process.communicate("\n") == ("", "")
    assert (process.returncode, gpu.lock_high_mhz) == (0, 0)
