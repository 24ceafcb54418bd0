"""A GPU whose setter blocks holds up nothing else. The keeper is a real process."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster.machine import NOBODY, Service, needs_root, scratch
from support import CLFREQ, eventually, helpers, run, simulate

from clfreq.core.clocks import Clocks
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.wire import keeper as wire

TWO = "a100-sxm4-80gb,a100-sxm4-80gb"
LOW = Clocks(900, 1593)
BLOCKS_S = 3


@pytest.fixture
def gpus(monkeypatch):
    """Two simulated GPUs, then the same through NVML. The test fails unless they end as they were found."""
    simulated = simulate(monkeypatch, TWO)
    found = [gpu.settings() for gpu in simulated]
    yield *simulated, *open_gpus()
    eventually(lambda: not helpers("keeper"))
    assert [gpu.settings() for gpu in simulated] == found


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def client():
    return contextlib.closing(KeeperClient())


def block_once(simulated, begin, seconds=BLOCKS_S):
    """Returns what ``begin`` does, once the setter that it leads to is blocking."""
    before, simulated.blocks_s = simulated.log_count, seconds
    result = begin()
    eventually(lambda: simulated.log_count > before)
    threading.Timer(seconds / 2, setattr, (simulated, "blocks_s", 0)).start()
    return result


def connect():
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(60)
    with contextlib.closing(StateFolder.open()) as folder:
        connection.connect(str(folder.path / SOCKET))
    return connection


def send_lease(connection, gpu, clocks=LOW):
    with gpu.device_file.open("r+b") as proof:
        socket.send_fds(connection, [wire.encode(wire.Lease(gpu.uuid, clocks))], [proof.fileno()])


def test_hello_status_and_another_gpus_lease_and_release_go_on(gpus, pool):
    slow, quick, slow_gpu, quick_gpu = gpus
    with client() as waiting:
        granted = block_once(slow, lambda: pool.submit(waiting.lease, slow_gpu, LOW))
        with client() as other:
            assert other.lease(quick_gpu, LOW).clocks == LOW and quick.lock_high_mhz == 900
            assert not other.release(quick_gpu).clocks and not quick.lock_high_mhz
            other.lease(quick_gpu, LOW)
        shown = json.loads(run([*CLFREQ, "status", "--json"]).stdout)["gpus"][0]
        assert not quick.lock_high_mhz and not granted.done()
        assert shown["leases"] and not shown["left_behind"]
        assert granted.result().clocks == LOW


def test_close_waits_for_its_slow_gpu_and_its_other_gpu_does_not(gpus, pool):
    slow, quick, slow_gpu, quick_gpu = gpus
    keeper = KeeperClient()
    keeper.lease(slow_gpu, LOW)
    keeper.lease(quick_gpu, LOW)
    closed = block_once(slow, lambda: pool.submit(keeper.close))
    eventually(lambda: not quick.lock_high_mhz)
    assert slow.lock_high_mhz and not closed.done()
    closed.result()
    assert not slow.lock_high_mhz


@pytest.mark.parametrize("how", ["hangs up", "asks again"])
def test_a_client_that_ends_in_the_middle_of_a_setter_leaves_nothing(gpus, how):
    slow, quick, slow_gpu, quick_gpu = gpus
    with client(), connect() as connection:
        send_lease(connection, quick_gpu)
        assert wire.decode_reply(connection.recv(1000), wire.Grant).clocks == LOW
        block_once(slow, lambda: send_lease(connection, slow_gpu))
        if how == "hangs up":
            connection.close()
        else:
            send_lease(connection, slow_gpu)
        eventually(lambda: not quick.lock_high_mhz)
        assert len(slow.calls()) == 1
        if how == "asks again":
            assert "before the last one's answer" in wire.decode_reply(connection.recv(1000), wire.Grant).error
        eventually(lambda: len(slow.calls()) > 1)
        assert [call.name for call in slow.calls()] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]


def test_a_signal_restores_the_other_gpu_at_once_and_the_slow_one_after_its_setter(gpus, pool):
    slow, quick, slow_gpu, quick_gpu = gpus
    with client() as waiting, client() as other:
        other.lease(quick_gpu, LOW)
        granted = block_once(slow, lambda: pool.submit(waiting.lease, slow_gpu, LOW))
        (keeper,) = helpers("keeper")
        os.kill(keeper, signal.SIGTERM)
        eventually(lambda: not quick.lock_high_mhz)
        os.kill(keeper, signal.SIGTERM)
        assert len(slow.calls()) == 1 and isinstance(granted.exception(), KeeperGone)
        first, second = slow.calls()
        assert second.time_s - first.time_s >= BLOCKS_S and not slow.lock_high_mhz


def test_undoing_what_was_left_on_a_slow_gpu_holds_up_no_other(gpus, pool):
    slow, _, slow_gpu, quick_gpu = gpus
    with client() as first:
        first.lease(slow_gpu, LOW)
        os.kill(*helpers("keeper"), signal.SIGKILL)
        eventually(lambda: not helpers("keeper"))
    with contextlib.closing(block_once(slow, lambda: pool.submit(KeeperClient)).result()) as second:
        assert second.lease(quick_gpu, LOW).clocks == LOW and slow.lock_high_mhz
        second.open(slow_gpu)
        assert not slow.lock_high_mhz


def test_threads_that_connect_at_once_share_one_keeper(gpus, pool):
    together = threading.Barrier(8)

    def lease(gpu):
        together.wait(30)
        keeper = KeeperClient()
        keeper.lease(gpu, LOW)
        return keeper

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(contextlib.closing(keeper)) for keeper in pool.map(lease, gpus[2:] * 4)]
        assert len(helpers("keeper")) == 1 and [len(gpu.leases) for gpu in clients[0].status().values()] == [4, 4]


def serve(monkeypatch, command=CLFREQ):
    service = Service(scratch(), TWO, command=command)
    for name, value in service.variables.items():
        monkeypatch.setenv(name, value)
    return service.start()


@needs_root
def test_users_take_turns_at_a_slow_gpu(monkeypatch):
    service, gpu = serve(monkeypatch), open_gpus()[0]
    with contextlib.ExitStack() as stack:
        stack.callback(service.stop)
        crowd = [stack.enter_context(connect()) for _ in range(10)]
        os.seteuid(NOBODY)
        try:
            other = stack.enter_context(connect())
        finally:
            os.seteuid(0)
        block_once(service.gpus[0], lambda: send_lease(crowd[0], gpu), seconds=1)
        for step, connection in enumerate(crowd[1:], start=1):
            send_lease(connection, gpu, Clocks(900 + 15 * step, 1593))
        with client():  # whose hello is read after the crowd's requests
            send_lease(other, gpu, Clocks(1200, 1593))
        other.recv(1000)
        assert [call.first for call in service.gpus[0].calls()].index(1200) <= 2


def test_a_fault_in_one_gpus_thread_ends_the_service_with_every_gpu_restored(monkeypatch):
    faulty = "import clfreq.cli, clfreq.keeper.leases as m; m.Leases.dismiss = lambda *_: 1 / 0; clfreq.cli.main()"
    service, (first, second) = serve(monkeypatch, [sys.executable, "-c", faulty]), open_gpus()
    try:
        with client() as staying, client() as leaving:
            staying.lease(first, LOW)
            leaving.lease(second, LOW)
            leaving.close()
            assert service.is_as_found() and service.process.wait(30) == 1 and "ZeroDivisionError" in service.log()
    finally:
        service.process.kill()
