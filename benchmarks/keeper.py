"""The service under kills, bad messages and refusals, and what it costs. All on the simulated NVML.

python benchmarks/keeper.py [kills] [trips] [cost] [messages] [refusals] [--scale 0.1]

Prints a line of JSON for each, and exits 1 if a GPU was left changed or the service misbehaved.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from clfreq.core.errors import ControlError
from clfreq.gpu import Gpu, open_gpus
from clfreq.gpu.simulated import Simulation
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.system.folders import state_dir
from clfreq.wire import keeper as wire

GPUS = "a100-sxm4-80gb,h200,a10g,rtx-3090,t4,v100-sxm2,gtx-titan-x,quadro-p2000"
CLIENTS, GROUP, NOBODY = 64, 4242, 65534
Result = dict[str, Any]


class Service:
    def __init__(self, folder: Path) -> None:
        folder.chmod(0o755)
        os.environ.update(CLFREQ_NVML=f"sim:{GPUS}", CLFREQ_STATE_DIR=str(folder), CLFREQ_MODE="control")
        self.simulated, self.gpus = Simulation(GPUS, state_dir()).gpus, open_gpus()
        self.simulated[6].application_core_mhz = 861  # as a site might have lowered it
        self.found = [gpu.settings() for gpu in self.simulated]
        self.tables = [gpu.table for gpu in self.gpus]
        self.log, self._config = folder / "log", folder / "clfreq.conf"
        self._config.write_text(f"group = {os.getgid() or GROUP}\nrequests_per_second = 100000")
        self.start()

    def start(self) -> None:
        with self.log.open("a") as log:
            command = [sys.executable, "-m", "clfreq", "serve", "--config", str(self._config)]
            self.process = subprocess.Popen(command, stderr=log)
        while self.process.poll() is None:
            with contextlib.suppress(KeeperGone):
                return KeeperClient(start=False).close()
            time.sleep(0.01)
        sys.exit(self.log.read_text())

    def changed(self) -> int:
        return sum(gpu.settings() != found for gpu, found in zip(self.simulated, self.found, strict=True))

    def setter_calls(self) -> int:
        return sum(gpu.log_count for gpu in self.simulated)


def _fork(work: Callable[[], int]) -> int:
    if not (pid := os.fork()):
        try:
            os._exit(work())
        finally:
            os._exit(1)
    return pid


def _client(gpus: list[Gpu], seed: float) -> int:
    chance, parent = random.Random(seed), os.getppid()
    while os.getppid() == parent:
        with contextlib.suppress(ControlError), contextlib.closing(KeeperClient(start=False)) as keeper:
            gpu = chance.choice(gpus)
            while os.getppid() == parent:
                grant = keeper.open(gpu)
                keeper.lease(gpu, chance.choice([*filter(grant.allows, gpu.table.pairs)]), chance.random() < 0.8)
                time.sleep(chance.random() * 0.1)
                keeper.release(gpu)
                time.sleep(chance.random() * 0.3)
        time.sleep(0.05)
    return 0


def kills(service: Service, scale: float) -> Result:
    """In rounds of up to 100, one in ten of them the service. After each round every GPU must be as it was found."""
    chance, total = random.Random(0), round(1000 * scale)
    left_changed = service_kills = with_clocks_set = 0
    for first in range(0, total, 100):
        clients = [_fork(partial(_client, service.gpus, chance.random())) for _ in range(CLIENTS)]
        for number in range(first, min(total, first + 100)):
            time.sleep(chance.random() * 0.05)
            if number % 10 == 9:  # so also the last of a round, when no later lease can put things right
                service.process.kill()
                service.process.wait()
                service_kills, with_clocks_set = service_kills + 1, with_clocks_set + bool(service.changed())
                if number + 1 < min(total, first + 100):
                    service.start()
            else:
                os.kill(victim := clients.pop(chance.randrange(CLIENTS)), signal.SIGKILL)
                os.waitpid(victim, 0)
                clients.append(_fork(partial(_client, service.gpus, chance.random())))
        if first % 200 and service.process.poll() is not None:  # every other round, a live service sees them go
            service.start()
            time.sleep(0.3)
        for pid in clients:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        if service.process.poll() is not None:
            service.start()
        deadline_s = time.monotonic() + 30
        while service.changed() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        left_changed += service.changed()
    counts = {"kills": total, "of_the_service": service_kills, "of_those_with_clocks_set": with_clocks_set}
    ok = not left_changed and with_clocks_set > 0
    return {**counts, "setter_calls": service.setter_calls(), "gpus_left_changed": left_changed, "ok": ok}


def trips(service: Service, scale: float) -> Result:
    """Medians, with the simulated setters' wait turned off. Its few microseconds for each call are still in them."""
    service.simulated[0].blocks_s = 0
    gpu, (slow, fast) = service.gpus[0], service.tables[0].pairs[:2]
    with contextlib.closing(KeeperClient(start=False)) as keeper:
        steps = {
            "first_lease_ms": partial(keeper.lease, gpu, slow),  # writes the journal
            "switch_ms": partial(keeper.lease, gpu, fast),
            "renewal_ms": partial(keeper.lease, gpu, fast),
            "release_ms": partial(keeper.release, gpu),
        }
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(round(2000 * scale)):
            for name, step in steps.items():
                began_s = time.perf_counter()
                step()
                times[name].append(time.perf_counter() - began_s)
    medians = {name: round(statistics.median(taken) * 1e3, 3) for name, taken in times.items()}
    return {**medians, "ok": not service.changed()}


def _vitals(pid: int) -> dict[str, int]:
    return {key: int(value) for key, value in re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())}


def _wakeups(pid: int) -> int:
    """Of all its threads."""
    vitals = [_vitals(int(thread)) for thread in os.listdir(f"/proc/{pid}/task")]
    return sum(thread["voluntary_ctxt_switches"] + thread["nonvoluntary_ctxt_switches"] for thread in vitals)


def cost(service: Service, scale: float) -> Result:
    """Peak memory after 64 clients have leased, and wake-ups while they stay connected with no lease."""
    with contextlib.ExitStack() as stack:
        for number in range(CLIENTS):
            keeper, gpu = stack.enter_context(contextlib.closing(KeeperClient(start=False))), service.gpus[number % 8]
            keeper.lease(gpu, keeper.open(gpu).high if number % 8 in (0, 1, 6) else None)
            keeper.release(gpu)
        time.sleep(2.5)
        before = _wakeups(service.process.pid)
        time.sleep(idle_s := 10 * scale)
        wakeups = _wakeups(service.process.pid) - before
    peak_mb = round(_vitals(service.process.pid)["VmHWM"] / 1024, 1)
    return {"peak_mb": peak_mb, "idle_s": idle_s, "wakeups": wakeups, "ok": not wakeups}


_WRONG: dict[str, list[Any]] = {
    "v": [0, 2, "1", 1.0, True, None, [1]],
    "op": ["", "LEASE", "../lease", 1, None, ["lease"], {}],
    "gpu": ["", "GPU-0", "../../journal", "\0", "\ud800", "\x1b[2J" * 500, 0, None, [], {}],
    "clocks": [
        [],
        [900],
        [900, 1593, 1],
        [-900, 1593],
        [900.0, 1593],
        ["900", "1593"],
        [2**64, 1593],
        [True, 1],
        "x",
        0,
    ],
    "pids": [[0], [-1], ["1"], [[1]], [2**40], [1] * 2000, 5, {}],
    "auto_boost": [0, "no", None, []],
    "lasts_s": [0, -1, float("nan"), float("inf"), 10**400, "1", True, []],
}


def _bad_message(chance: random.Random, uuid: str) -> bytes:
    """Most are a lease that would be granted, but for one flaw."""
    good = {"v": wire.VERSION, "op": "lease", "gpu": uuid, "clocks": [900, 1593], "pids": [1]}
    line, key = json.dumps(good).encode(), chance.choice([*_WRONG])
    makers: list[tuple[int, Callable[[], bytes]]] = [
        (45, lambda: json.dumps({**good, key: chance.choice(_WRONG[key])}).encode() + b"\n"),
        (15, lambda: json.dumps({**good, "clocks": [chance.randrange(300) * 15 + 7, 1593]}).encode() + b"\n"),
        (15, lambda: chance.randbytes(chance.randrange(1, 300)) + b"\n"),
        (10, lambda: line[: chance.randrange(len(line))] + b"\n"),
        (10, lambda: line[: chance.randrange(1, len(line) + 1)]),
        (2, lambda: (line + b"\n") * chance.randrange(2, 50)),
        (2, lambda: line + b" " * chance.randrange(wire.MAX_REQUEST_BYTES, 100_000) + b"\n"),
        (1, lambda: chance.choice([b"[", b'{"a":', b"9"]) * 3000 + b"\n"),
    ]
    return chance.choices([make for _, make in makers], [weight for weight, _ in makers])[0]()


def messages(service: Service, scale: float) -> Result:
    """Each comes with the GPU's device file, from a user who may set clocks. Another job holds a lease meanwhile."""
    chance, gpu, total, granted = random.Random(0), service.gpus[0], round(100_000 * scale), 0
    address = str(StateFolder.open().path / SOCKET)
    with contextlib.closing(KeeperClient(start=False)) as other, open(str(gpu.device_file), "r+b") as proof:
        held = other.lease(service.gpus[1], service.tables[1].nearest(900)).clocks
        calls, files = service.setter_calls(), len(os.listdir(f"/proc/{service.process.pid}/fd"))
        for _ in range(total):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address)
                with contextlib.suppress(ConnectionError):
                    socket.send_fds(connection, [_bad_message(chance, gpu.uuid)], [proof.fileno()])
                    connection.shutdown(socket.SHUT_WR)
                    while reply := connection.recv(1 << 16):
                        granted += "error" not in json.loads(reply.splitlines()[0])
        calls = service.setter_calls() - calls
        is_held = other.open(service.gpus[1]).clocks == held
        leaked = len(os.listdir(f"/proc/{service.process.pid}/fd")) - files
    peak_mb = round(_vitals(service.process.pid)["VmHWM"] / 1024, 1)
    counts = {"messages": total, "granted": granted, "setter_calls": calls, "leaked_descriptors": leaked}
    return {**counts, "peak_mb": peak_mb, "ok": is_held and not granted and not calls and leaked <= 0}


def refusals(service: Service, scale: float) -> Result:
    """A device file that the user cannot open stands in for the devices cgroup."""
    if os.geteuid():
        return {"skipped": "needs root", "ok": True}

    def is_refused(groups: list[int], index: int) -> bool:
        def ask() -> int:
            os.setgroups(groups)
            os.setgid(NOBODY)
            os.setuid(NOBODY)
            with contextlib.suppress(ControlError):
                KeeperClient(start=False).lease(service.gpus[index], service.tables[index].nearest(900))
                return 0
            return 3

        return os.waitstatus_to_exitcode(os.waitpid(_fork(ask), 0)[1]) == 3

    os.chmod(str(service.gpus[1].device_file), 0o600)
    found = {
        "outsider_refused": is_refused([], 0),
        "other_jobs_gpu_refused": is_refused([GROUP], 1),
        "no_setter_called": not service.setter_calls(),
        "both_logged": service.log.read_text().count(f"user {NOBODY}, ") == 2,
        "member_served": not is_refused([GROUP], 0) and service.setter_calls() > 0,
    }
    return {**found, "ok": all(found.values())}


def main() -> int:
    rows = {row.__name__: row for row in (kills, trips, cost, messages, refusals)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=[*rows])
    parser.add_argument("--scale", type=float, default=1, help="of the number of kills, round trips and messages")
    args, is_ok = parser.parse_args(), True
    if unknown := set(args.rows) - set(rows):
        parser.error(f"no such row: {unknown.pop()}")
    for name in args.rows:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:  # in memory, like /run
            service = Service(Path(folder))
            try:
                result = rows[name](service, args.scale)
            finally:
                service.process.terminate()
                status = service.process.wait()
        result["ok"] = result["ok"] and status == 0
        is_ok &= result["ok"]
        print(json.dumps({"row": name, "nvml": "simulated", **result}), flush=True)
    return int(not is_ok)


if __name__ == "__main__":
    sys.exit(main())
