"""``clfreq serve``: its rules, bad clients, and the jobs of users without rights."""

import contextlib
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cluster.machine import AT_900, NOBODY, Service, as_user, holding, needs_root, public, scratch
from support import CLFREQ, ROOT, eventually, run

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.governor.host import is_stopped
from clfreq.gpu import open_gpus, simulated_cuda
from clfreq.gpu.simulated import Simulation
from clfreq.keeper.client import KeeperClient
from clfreq.keeper.porters import THREADS_PER_USER
from clfreq.keeper.state_folder import SERVICE_MARK, SOCKET
from clfreq.wire import keeper as wire

A100, GROUP = "a100-sxm4-80gb", 4242
A10G_UUID = "GPU-6561bc12-4b7f-54eb-bb42-9f8e7224e16d"
LOW = Clocks(900, 1593)


@pytest.fixture
def serve(monkeypatch):
    """The test fails unless the service stops cleanly, with every GPU as it was found."""
    started = []

    def serve(rules="", names=A100, start=True, command=CLFREQ):
        service = Service(scratch(), names, rules, command)
        for name, value in service.variables.items():
            monkeypatch.setenv(name, value)
        started.append(service)
        return service.start() if start else service

    yield serve
    for service in started:
        assert not hasattr(service, "process") or service.stop() == 0, service.log()
        assert service.is_as_found()


def client():
    return contextlib.closing(KeeperClient(start=False))


def connect(service):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    connection.connect(str(service.state / SOCKET))
    return connection


def status():
    return json.loads(run([*CLFREQ, "status", "--json"]).stdout)


def job(*groups, words=(), inside=()):
    """The command and the variables for a job of the user nobody."""
    python, path, variables = public()
    command = [*inside, *as_user(*groups), python, "-m", "clfreq", "run", "--", python, path, *words]
    return command, {**variables, **AT_900}


def run_job(*groups, inside=(), **more):
    """The clock that its kernel saw, and what it was told."""
    command, variables = job(*groups, inside=inside)
    done = run(command, cwd="/", **variables | more)
    return int(done.stdout.split()[1]), [line for line in done.stderr.splitlines() if line.startswith("clfreq:")]


def pid_of(start_of_command):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_bytes().startswith("\0".join(start_of_command).encode()):
                return int(process.name)
    return None


def test_status_shows_leases_and_what_a_crash_left_and_a_restart_undoes_it(serve):
    service = serve()
    with client() as keeper:
        keeper.lease(open_gpus()[0], LOW)
        shown = status()
        (gpu,) = shown["gpus"]
        assert (shown["keeper"], gpu["core_mhz"], gpu["set"], gpu["left_behind"]) == ("service", 900, LOW._asdict(), 0)
        assert gpu["leases"] == [{"uid": os.geteuid(), "pids": [os.getpid()], "clocks": LOW._asdict()}]
        assert "lease for 900/1593 MHz" in run([*CLFREQ, "status"]).stdout
        service.stop(signal.SIGKILL)
    shown = status()
    assert shown["keeper"] is None and shown["gpus"][0]["left_behind"] and not service.is_as_found()
    assert service.start().is_as_found() and "left behind" in service.log()
    maps = run(["cat", f"/proc/{service.process.pid}/maps"]).stdout
    assert "numpy" not in maps and "llvm" not in maps


def test_it_takes_over_once_a_jobs_keeper_has_left(serve):
    service = serve(start=False)
    with contextlib.closing(KeeperClient()) as keeper:
        keeper.lease(open_gpus()[0], LOW)
        service.start(wait=False)
        eventually(lambda: "waiting" in service.log())
        assert service.gpus[0].core_mhz == 900 and not keeper.is_service
    eventually(lambda: "serving" in service.log())
    assert "already runs" in run([*CLFREQ, "serve"], 1).stderr and (service.state / SERVICE_MARK).exists()
    service.stop()
    assert not (service.state / SERVICE_MARK).exists() and not (service.state / SOCKET).exists()


def test_it_refuses_to_start_where_it_must_not_or_cannot(serve, tmp_path):
    service = serve(start=False)
    assert "observe" in run([*CLFREQ, "serve"], 1, CLFREQ_MODE="observe").stderr
    assert "cannot read" in run([*CLFREQ, "serve", "--config", tmp_path / "none"], 2).stderr
    assert "cannot load NVML" in run([*CLFREQ, "serve"], 1, CLFREQ_NVML="/none.so").stderr
    service.state.chmod(0o1777)
    assert "another user" in run([*CLFREQ, "serve"], 1).stderr


def test_the_sites_gpus_and_bounds_hold(serve):
    service = serve(
        f"gpus = {A10G_UUID}, GPU-1\nmin_core_mhz = 300\nmax_core_mhz = 1200\nmin_mem_mhz = 800",
        f"a10g,{A100}",
    )
    allowed, other = open_gpus()
    with client() as keeper:
        for clocks in ((285, 6251), (1215, 6251), (300, 405)):
            with pytest.raises(ControlError, match="outside"):
                keeper.lease(allowed, Clocks(*clocks))
        with pytest.raises(ControlError, match="does not let"):
            keeper.lease(other, LOW)
        assert not any(gpu.calls() for gpu in service.gpus) and "names gpu-1" in service.log()
        assert keeper.lease(allowed, Clocks(1200, 6251)).clocks


def test_a_job_keeps_to_the_rate_and_a_flood_is_dropped(serve):
    service = serve("requests_per_second = 40")
    with client() as keeper:
        for _ in range(70):
            keeper.status()
    with connect(service) as flood:
        for _ in range(100_000):
            flood.sendall(wire.encode(wire.Hello()))
            if "error" in (reply := json.loads(flood.recv(1000))):
                break
    assert "40 requests a second" in reply["error"]


def test_stalled_clients_are_dropped_and_hold_nobody_up(serve):
    service, (gpu,) = serve("requests_per_second = 100000"), open_gpus()
    with connect(service) as half, connect(service) as deaf, connect(service), client() as keeper:
        half.sendall(b'{"v": 1, "op"')
        with pytest.raises(ConnectionError):
            for _ in range(100_000):
                deaf.sendall(wire.encode(wire.Status()))
                keeper.lease(gpu, LOW)  # by whose answer the keeper has read the other request
                keeper.status()
        assert b"half-sent" in half.recv(1000)
        assert keeper.lease(gpu, LOW).clocks == LOW
    assert "never read" in service.log()


@pytest.fixture
def send_lingering():
    """Sends the only descriptors of sockets whose close waits until the test ends, for data that nobody reads."""
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)

        def lingering():
            endpoint = socket.create_connection(listener.getsockname())
            stack.enter_context(listener.accept()[0])
            endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 600))
            endpoint.send(bytes(1 << 16), socket.MSG_DONTWAIT)
            return endpoint.detach()

        def send(connection, data, count=1, flags=0):
            fds = [lingering() for _ in range(count)]
            connection.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{count}i", *fds))], flags)
            for fd in fds:
                os.close(fd)

        yield send


@contextlib.contextmanager
def paused(service):
    """The service reads nothing until all is sent, and the sender has closed its own descriptors."""
    service.process.send_signal(signal.SIGSTOP)
    eventually(lambda: is_stopped(service.process.pid))
    try:
        yield
    finally:
        service.process.send_signal(signal.SIGCONT)


def test_descriptors_whose_close_blocks_hold_up_no_other_client_nor_a_restore_nor_the_exit(serve, send_lingering):
    service, (gpu,), hello = serve(), open_gpus(), wire.encode(wire.Hello())
    with contextlib.ExitStack() as stack:
        leasing, several, unread, urgent, late = (stack.enter_context(connect(service)) for _ in range(5))
        with gpu.device_file.open("r+b") as proof:
            socket.send_fds(leasing, [wire.encode(wire.Lease(gpu.uuid, LOW))], [proof.fileno()])
        assert wire.decode_reply(leasing.recv(1000), wire.Grant).clocks == LOW
        with paused(service):
            send_lingering(leasing, hello)
            send_lingering(several, hello, count=3)
            socket.send_fds(unread, [b"nonsense\n"], [late.fileno()])
            send_lingering(unread, hello)
            with contextlib.suppress(OSError):  # older kernels have no urgent data on these sockets
                send_lingering(urgent, b"!", flags=socket.MSG_OOB)
        leasing.close()
        assert b"refused" in unread.recv(1000)
        with contextlib.suppress(ConnectionResetError):  # which is how a hang-up with something unread may show
            assert not unread.recv(1000)
        with client() as keeper:
            assert keeper.lease(gpu, LOW).clocks == LOW
        eventually(service.is_as_found)
        keeper = stack.enter_context(client())
        keeper.lease(gpu, LOW)
        with paused(service):
            send_lingering(late, hello)
            send_lingering(stack.enter_context(connect(service)), hello)
            service.process.terminate()
        assert service.process.wait(30) == 0 and service.is_as_found()


@needs_root
def test_one_users_blocked_closes_use_up_neither_threads_nor_descriptors(serve, send_lingering):
    """The service has room for one connection, and refuses the others with their descriptors unread."""
    service, (gpu,) = serve(command=["sh", "-c", 'ulimit -n 130; exec "$@"', "sh", *CLFREQ]), open_gpus()
    process = Path(f"/proc/{service.process.pid}")
    with client() as keeper, contextlib.ExitStack() as stack:
        files = len(os.listdir(process / "fd"))
        with paused(service):
            os.seteuid(NOBODY)
            try:
                crowd = [stack.enter_context(connect(service)) for _ in range(2 * THREADS_PER_USER)]
            finally:
                os.seteuid(0)
            for connection in crowd:
                send_lingering(connection, b"!")
        assert all(b"too many connections" in connection.recv(1000) for connection in crowd)
        assert keeper.lease(gpu, LOW).clocks == LOW
        others = 3  # the main thread, the GPU's, and the porter of that lease
        assert others < len(os.listdir(process / "task")) <= others + THREADS_PER_USER
        assert len(os.listdir(process / "fd")) <= files + 1


def test_connections_never_use_up_the_descriptors_that_the_journal_needs(serve):
    serve(command=["sh", "-c", 'ulimit -n 140; exec "$@"', "sh", *CLFREQ])
    with contextlib.ExitStack() as stack:
        keeper = stack.enter_context(client())
        with pytest.raises(ControlError, match="too many connections"):
            for _ in range(140):
                stack.enter_context(client())
        assert keeper.lease(open_gpus()[0], LOW).clocks == LOW


@needs_root
def test_one_users_many_connections_take_one_turn(serve):
    service, (gpu,) = serve(), open_gpus()
    with contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(connect(service)) for _ in range(20)]
        os.seteuid(NOBODY)
        try:
            other = stack.enter_context(connect(service))
        finally:
            os.seteuid(0)
        other.sendall(wire.encode(wire.Hello()))
        other.recv(1000)  # so all have been accepted
        with paused(service):
            for connection in (*crowd, other):
                connection.sendall(wire.encode(wire.Open(gpu.uuid)))  # refused, and so logged, for lack of proof
        for connection in (*crowd, other):
            connection.recv(1000)
    assert [f"user {NOBODY}," in line for line in service.log().splitlines() if "refused" in line].index(True) <= 1


def test_only_the_opened_device_file_is_proof(serve):
    service, (gpu, other) = serve(names=f"{A100},{A100}"), open_gpus()
    for path, flags in ((gpu.device_file, os.O_PATH), (gpu.device_file, os.O_RDONLY), (other.device_file, os.O_RDWR)):
        with connect(service) as connection:
            socket.send_fds(connection, [wire.encode(wire.Lease(gpu.uuid, LOW))], [fd := os.open(path, flags)])
            os.close(fd)
            assert b"not this job's GPU" in connection.recv(1000)


def test_a_job_of_another_version_is_told_the_services(serve):
    with connect(serve()) as connection:
        connection.sendall(json.dumps({"v": wire.VERSION + 1, "op": "hello"}).encode() + b"\n")
        reply = json.loads(connection.recv(1000))
    assert reply["v"] == wire.VERSION and "version" in reply["error"]


@pytest.mark.parametrize(("row", "scale"), [("kills", 0.02), ("messages", 0.02), ("cost", 0.15)])
def test_kills_and_bad_messages_leave_no_clock_changed_and_an_idle_service_sleeps(row, scale):
    done = run([sys.executable, ROOT / "benchmarks/keeper.py", row, "--scale", scale], None)
    assert done.returncode == 0 and json.loads(done.stdout)["ok"], done


@needs_root
def test_a_member_is_served_and_others_run_on_at_stock(serve):
    service = serve(f"group = {GROUP}")
    core_mhz, (said,) = run_job()
    assert core_mhz == 1410 and "not in the group" in said
    (service.state / "nvidia0").chmod(0o600)  # as the devices cgroup would
    core_mhz, (said,) = run_job(GROUP)
    assert core_mhz == 1410 and "not this job's GPU" in said
    assert not service.gpus[0].calls() and service.log().count(f"user {NOBODY}, ") == 2
    (service.state / "nvidia0").chmod(0o666)
    assert run_job(GROUP) == (900, [])


@needs_root
def test_jobs_share_a_gpu_and_a_user_sees_the_leases(serve):
    service, (command, variables) = serve(), job(words=["hold"])
    with holding(command, **variables | {"CLFREQ_CLOCKS": "1200"}) as (fast, fast_held):
        fast_pid, _ = fast_held()
        service.gpus[0].add_process(fast_pid, 100)
        with holding(command, **variables) as (slow, slow_held):
            slow_pid, core_mhz = slow_held()
            shown = run([*as_user(), public()[0], "-m", "clfreq", "status"], cwd="/", **variables).stdout
            assert core_mhz == 1200 and shown.count(f"user {NOBODY}") == 2
            os.kill(fast_pid, signal.SIGCONT)
            assert fast.wait() == 0
            eventually(lambda: service.gpus[0].core_mhz == 900)
            os.kill(slow_pid, signal.SIGCONT)
            assert slow.wait() == 0 and service.is_as_found()


@needs_root
def test_a_users_cuda_job_gets_its_clocks_from_the_service(serve):
    service, folder, (python, _, variables) = serve(), scratch(), public()
    for file in (simulated_cuda.LIBRARY, *ROOT.glob("tests/native/cuda_*")):
        shutil.copy(file, folder)
    library = folder / simulated_cuda.LIBRARY.name
    variables = variables | simulated_cuda.variables(Simulation(A100, service.state), {}, library)
    code = (
        "from cuda_driver import *; context = Context(); context.launch('spin', 20000, times=100); print(context.ran())"
    )
    command = [*as_user(), python, "-m", "clfreq", "run", "--", python, "-c", code]
    done = run(command, cwd=folder, CLFREQ_CLOCKS="900", **variables)
    assert (done.stdout, done.stderr) == ("100\n", "")
    assert 900 in [call.second for call in service.gpus[0].calls()]


@needs_root
@pytest.mark.parametrize("cause", ["does not govern", "MIG", "--gpu-freq"])
def test_a_job_stands_down_and_says_why(serve, cause):
    service = serve()
    service.gpus[0].mig = cause == "MIG"
    with (service.state / "nvidia0").open():
        service.gpus[0].add_process(os.getpid(), 50 * (cause == "does not govern"))
        core_mhz, (said,) = run_job(SLURMD_TRES_FREQ="gpu:low" * (cause == "--gpu-freq"))
    assert core_mhz == 1410 and cause in said and not service.gpus[0].calls()


@needs_root
def test_the_default_of_a_sites_slurm_does_not_turn_a_job_off(serve):
    serve()
    (config := scratch() / "slurm.conf").write_text("GpuFreqDef=high,memory=high\n")
    config.chmod(0o644)
    assert run_job(SLURM_CONF=str(config), SLURMD_TRES_FREQ="gpu:high,memory=high") == (900, [])


@needs_root
@pytest.mark.parametrize("keeper", ["the host's service", "its own"])
def test_a_job_in_a_container_is_no_stranger_to_itself(serve, keeper):
    container = ["unshare", "--pid", "--kill-child", "--mount-proc", "sh", "-c", '"$@"; :', "sh"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    service = serve(start=keeper != "its own")
    if keeper == "its own":
        service.state.chmod(0o777)
        service.gpus[0].add_process(1, 100)  # the host's PID for the job may be anyone's in here
        assert run_job(inside=container) == (900, [])
        return
    command, variables = job(inside=container)
    # The application waits until NVML lists it, by the PID that the host sees.
    command[-2:-2] = ["sh", "-c", 'read _; exec "$@"', str(service.state)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={**os.environ, **variables}, cwd="/", text=True, **pipes) as outside:
        pid = eventually(lambda: pid_of(command[-6:-2]))
        service.gpus[0].add_process(pid, 100)
        own_pid, core_mhz = map(int, outside.communicate("\n")[0].split())
    assert own_pid != pid and core_mhz == 900


@needs_root
@pytest.mark.parametrize("version", [wire.VERSION - 1, wire.VERSION + 1])
def test_a_job_runs_on_beside_a_service_of_another_version(serve, version):
    service = serve(start=False)

    def answer():
        with listener.accept()[0] as connection:
            connection.recv(1 << 16)
            connection.sendall(json.dumps({"v": version}).encode() + b"\n")

    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(service.state / SOCKET))
        (service.state / SOCKET).chmod(0o666)
        listener.listen()
        threading.Thread(target=answer, daemon=True).start()
        core_mhz, (said,) = run_job()
    assert core_mhz == 1410 and f"version {version}" in said


@needs_root
def test_a_job_finds_the_service_with_no_configuration(tmp_path):
    """In a mount namespace with an empty /run, and a umask that would shut users out."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    command, variables = job()
    script = f"""mount -t tmpfs -o mode=755 run /run || exit; unset CLFREQ_STATE_DIR; umask 077
    "$0" -m clfreq serve --config /dev/null & trap "kill $!; wait" EXIT
    until [ -e /run/clfreq/sim-{A100}/service ]; do kill -0 $! || exit; sleep 0.02; done
    umask 022; SIMULATION_FILE=/run/clfreq/sim-{A100}/simulated-gpus "$@" """
    variables |= {"CLFREQ_NVML": f"sim:{A100}", "CLFREQ_MODE": "control"}
    done = run(["unshare", "--mount", "sh", "-c", script, sys.executable, *command], cwd="/", **variables)
    assert done.stdout.split()[1] == "900"
