"""clfreq run."""

import os
import signal
import sys
import sysconfig
import time
import venv

import pytest
from support import CLFREQ, by_name, eventually, program, run, start, wrapped

RUN = [*CLFREQ, "run", "--"]


def test_streams_arguments_and_status_pass_through():
    script = 'read line; echo "$line $1"; echo err >&2; exit 42'
    with start([*RUN, "sh", "-c", script, "sh", "--policy  x"]) as process:
        assert process.communicate("in\n") == ("in --policy  x\n", "err\n")
    assert process.returncode == 42


def test_signals_are_left_as_they_were():
    show = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    for prefix in ([], ["nohup"]):
        assert run([*prefix, *RUN, *show]).stdout == run([*prefix, *show]).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGSEGV])
def test_the_wrapper_dies_as_the_command_did(number):
    run([*RUN, "sh", "-c", f"kill -{int(number)} $$; sleep 9"], status=-number)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send):
    script = """if True:
        import signal, sys
        signal.signal(signal.SIGINT, lambda *_: print("interrupt", flush=True))
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
        print("ready", flush=True)
        while True: signal.pause()
    """
    with start([*RUN, sys.executable, "-c", script]) as process:
        assert process.stdout.readline() == "ready\n"
        send(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "interrupt\n"
        time.sleep(0.3)
        os.kill(process.pid, signal.SIGUSR1)
        assert process.stdout.read() == ""
    assert process.returncode == 5


def test_killing_the_wrapper_kills_the_command():
    with start([*RUN, "sh", "-c", "echo ready; exec sleep 100"]) as process:
        process.stdout.readline()
        process.kill()
        assert process.stdout.read() == ""


def test_a_missing_command_exits_127(tmp_path):
    assert run([*RUN, "no-such-command"], 127).stderr == "clfreq: no-such-command: command not found\n"
    (tmp_path / "data").touch()
    assert "Permission denied" in run([*RUN, tmp_path / "data"], 126).stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "turbo", "--", "true"], "use fastest (or performance), greenest"),
        (["--max-slowdown", "5", "--", "true"], "max_slowdown"),
        (["--report", "r.txt", "--", "true"], ".json or .html"),
        (["--report", "/no/such/r.json", "--", "true"], "/no/such"),
        (["--"], "name a command"),
    ],
)
def test_a_usage_error_exits_2_with_one_line(arguments, cause):
    (line,) = run([*CLFREQ, "run", *arguments], 2).stderr.splitlines()
    assert cause in line


def test_a_wrong_variable_warns_once_and_runs_at_stock(tmp_path, gpu):
    done = run([*RUN, *program(tmp_path, "launch('spin'); print(clocks_seen(1))")], CLFREQ_POLICY="turbo")
    assert done.stdout == "[1410]\n"
    assert done.stderr.count("\n") == done.stderr.count("unknown policy") == 1


def test_a_run_without_launches_says_why(tmp_path, gpu):
    done, report = wrapped(tmp_path, ["true"])
    assert "no kernel launch was seen: it made no OpenCL or CUDA call" in done.stderr
    assert report["kernels"] == []
    assert "used OpenCL or CUDA but launched no kernel" in run([*RUN, *program(tmp_path, "")]).stderr


def test_child_processes_share_one_report_however_they_end(tmp_path, gpu):
    quick = program(tmp_path, "launch('spin'); launch('spin').wait(); os._exit(0)", name="quick.py")
    installing = program(tmp_path, "launch('spin'); launch('stream').wait()", "import clfreq; clfreq.install()")
    script = " ".join([*quick, "&", *quick, "; wait;", *installing])
    done, report = wrapped(tmp_path, ["sh", "-c", script], "--policy", "EDP", "--max-slowdown", "3%")
    assert {name: kernel["launches"] for name, kernel in by_name(report).items()} == {"spin": 5, "stream": 1}
    assert all(kernel["analysed"] for kernel in report["kernels"])
    assert (report["policy"], report["max_slowdown"], done.stderr) == ("edp", pytest.approx(0.03), "")


def test_another_virtual_environment_keeps_its_sitecustomize(tmp_path, gpu):
    venv.create(tmp_path / "venv")
    packages = next((tmp_path / "venv").glob("lib/*/site-packages"))
    (packages / "sitecustomize.py").write_text(
        f"import sys; print('mine'); sys.path.append({sysconfig.get_path('purelib')!r})"
    )
    script = program(tmp_path, "launch('spin'); print(clocks_seen(1), 'clfreq' in sys.modules)")[1]
    done, _ = wrapped(
        tmp_path, [tmp_path / "venv/bin/python", "-E", script], CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900"
    )
    assert done.stdout == "mine\n[900] False\n"


def test_the_report_is_complete_after_a_kill(tmp_path, gpu):
    body = "for _ in range(1000): launch('spin', size=1, steps=1)\nos.kill(os.getpid(), 9)"
    _, report = wrapped(tmp_path, program(tmp_path, body), status=-9)
    assert [(kernel["launches"], kernel["analysed"]) for kernel in report["kernels"]] == [(1000, True)]


def test_a_strict_wrapper_fails_where_the_command_would_not(tmp_path):
    body = "try: launch('spin')\nexcept cl.Error: pass"
    done = run([*RUN, *program(tmp_path, body)], 1, CLFREQ_STRICT="1", CLFREQ_NVML="/no/such.so")
    assert "cannot load NVML" in done.stderr


def test_the_wrapper_does_not_wait_for_a_background_process(tmp_path, gpu):
    waiting = " ".join(program(tmp_path, f"launch('spin').wait(); open({str(tmp_path / 'up')!r}, 'w'); input()"))
    script = f"exec 3<&0; {waiting} <&3 & until [ -e {tmp_path}/up ]; do sleep 0.05; done"
    with start([*RUN, "sh", "-c", script]) as process:
        eventually(lambda: process.poll() is not None)
        assert process.communicate("\n") == ("", "")


def test_the_command_keeps_a_c_locale(monkeypatch):
    for name in ("LC_ALL", "LC_CTYPE"):
        monkeypatch.delenv(name, raising=False)
    assert run([*RUN, "sh", "-c", "echo [$LC_CTYPE]"], LANG="C").stdout == "[]\n"
    assert run([*RUN, "sh", "-c", "echo [$LC_CTYPE]"], LC_CTYPE="C").stdout == "[C]\n"


def test_a_script_without_an_interpreter_line_runs(tmp_path):
    (tmp_path / "script").write_text('echo "$1"')
    (tmp_path / "script").chmod(0o755)
    assert run([*RUN, tmp_path / "script", "a b"]).stdout == "a b\n"


@pytest.mark.parametrize(("prefix", "before"), [(RUN, ""), ([], "import clfreq; clfreq.install()")])
def test_with_closed_streams_no_message_lands_in_the_applications_files(tmp_path, prefix, before):
    opens = f"files = [open({str(tmp_path / 'data')!r}, 'a') for _ in range(3)]\n"
    command = [*prefix, *program(tmp_path, "launch('spin').wait()", opens + before)]
    run(["sh", "-c", '"$@" >&- 2>&-', "sh", *command], CLFREQ_NVML="/no/such.so")
    assert (tmp_path / "data").read_text() == ""


def test_a_nested_wrapper_joins_the_job(tmp_path, gpu):
    inner = [*CLFREQ, "run", "--policy", "edp", "--", *program(tmp_path, "launch('spin').wait()")]
    done, report = wrapped(tmp_path, inner)
    assert (done.stderr, report["policy"], list(by_name(report))) == ("", "edp", ["spin"])


@pytest.mark.parametrize(
    ("before", "clock"),
    [("clfreq.install(mode='off')", 1410), ("clfreq.uninstall()", 1410), ("with clfreq.managed(): pass", 900)],
)
def test_code_before_the_import_of_pyopencl_has_its_say(tmp_path, gpu, before, clock):
    command = program(tmp_path, "launch('spin'); print(clocks_seen(1)[0])", f"import clfreq\n{before}")
    for prefix in (RUN, []):
        done = run([*prefix, *command], CLFREQ_POLICY="energy", CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900")
        assert int(done.stdout) == clock
