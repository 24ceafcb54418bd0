"""The keeper's process. A job starts it and it leaves after the last job; as a service it stays."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import resource
import selectors
import signal
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from clfreq.core.errors import ControlError, printable
from clfreq.gpu import open_gpus
from clfreq.keeper import protocol, site
from clfreq.keeper.callers import Caller
from clfreq.keeper.journal import Journal
from clfreq.keeper.leases import CHECK_EVERY_S, Client, Lease, Leases
from clfreq.keeper.protocol import BadMessage, Request
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.system.log import start as start_log

CONNECTIONS_PER_USER, CONNECTIONS = 1024, 4096
HALF_SENT_S = 2.0
FIRST_JOB_S = 5.0
SLACK = 20  # requests
COMPLAINTS_PER_MINUTE = 60  # about each user
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

logger = logging.getLogger("clfreq")


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    client: Client
    allowance: protocol.Allowance
    turn: int = 0  # when it was last read
    unread: bytes = b""
    unread_since_s: float = 0
    proof: int | None = None  # the last descriptor that it sent


def _room_for_connections() -> int:
    """Each may hold two descriptors, and the journal must never lack one."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return min(CONNECTIONS, (most - 128) // 2)


class Keeper:
    """For the holder of the folder's lock. Undoes what the journal holds."""

    def __init__(self, folder: StateFolder, rules: site.SiteRules, is_service: bool) -> None:
        self._folder, self._rules, self._is_service = folder, rules, is_service
        self._selector = selectors.DefaultSelector()
        self._connections: set[Connection] = set()
        self._clients: set[Client] = set()
        self._per_user: Counter[int] = Counter()
        self._complaints: Counter[int] = Counter()
        self._minute = self._turn = 0
        self._room = _room_for_connections()
        self.gpus: dict[str, Leases] = {}
        self._unusable: dict[str, str] = {}
        self._broken: str | None = None
        journal = Journal(folder)
        try:
            gpus = open_gpus()
        except ControlError as error:
            if is_service:
                raise
            gpus, self._broken = [], str(error)
        for gpu in gpus:
            try:
                leases = self.gpus[gpu.uuid] = Leases(gpu, journal, rules, self._clients)
            except ControlError as error:
                self._unusable[gpu.uuid] = str(error)
                logger.error("%s: %s", gpu.uuid, error)
                continue
            if not leases.control.is_as_found:
                logger.info("undoing what was left behind on %s", gpu.uuid)
                leases.check()

    def serve(self, listener: socket.socket) -> None:
        """Until a signal or, unless it is the service, until nobody is connected. Ends every lease."""
        signalled, wake = socket.socketpair()
        for endpoint in (listener, signalled, wake):
            endpoint.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        for number in _ENDING:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(signalled, selectors.EVENT_READ)
        check_s = time.monotonic() + (CHECK_EVERY_S if self._is_service else FIRST_JOB_S)
        try:
            while True:
                ready = self._selector.select(None if check_s == math.inf else max(0, check_s - time.monotonic()))
                for key, _ in ready:
                    if key.fileobj is signalled:
                        return
                    if key.fileobj is listener:
                        self._accept(listener)
                self._take_turns([key.data for key, _ in ready if key.data])
                if not self._is_service and not self._connections:
                    return
                if time.monotonic() >= check_s:
                    self._check()
                    check_s = math.inf
                if (
                    check_s > time.monotonic() + CHECK_EVERY_S and self._needs_checks()
                ):  # else it sleeps until spoken to
                    check_s = time.monotonic() + CHECK_EVERY_S
        finally:
            self._folder.remove(SOCKET)
            for leases in self.gpus.values():
                leases.held.clear()
                leases.check()
            signal.set_wakeup_fd(-1)

    def _take_turns(self, ready: list[Connection]) -> None:
        """One request of each user, so that opening many connections does not hold up the others."""
        self._turn += 1
        longest_waiting = {c.client.caller.uid: c for c in sorted(ready, key=lambda c: -c.turn)}
        for connection in longest_waiting.values():
            connection.turn = self._turn
            self._read(connection)

    def _needs_checks(self) -> bool:
        return any(g.held or not g.control.is_as_found for g in self.gpus.values()) or any(
            connection.unread for connection in self._connections
        )

    def _check(self) -> None:
        for leases in self.gpus.values():
            leases.check()
        for connection in list(self._connections):
            if connection.unread and time.monotonic() - connection.unread_since_s > HALF_SENT_S:
                self._drop(connection, "a half-sent message")

    def _accept(self, listener: socket.socket) -> None:
        try:
            endpoint = listener.accept()[0]
        except OSError:
            return
        endpoint.setblocking(False)
        client = Client(Caller.of(endpoint))
        connection = Connection(
            endpoint, client, protocol.Allowance(self._rules.requests_per_second, SLACK), self._turn
        )
        self._connections.add(connection)
        self._clients.add(client)
        self._selector.register(endpoint, selectors.EVENT_READ, connection)
        self._per_user[client.caller.uid] += 1
        if self._per_user[client.caller.uid] > CONNECTIONS_PER_USER or len(self._connections) > self._room:
            self._drop(connection, "too many connections")

    def _read(self, connection: Connection) -> None:
        try:
            data, fds, _, _ = socket.recv_fds(connection.socket, protocol.MAX_LINE_BYTES, 1)
            for fd in fds:
                self._keep_proof(connection, fd)
            if not data:
                return self._drop(connection)
            *lines, rest = (connection.unread + data).split(b"\n")
            if lines or not connection.unread:
                connection.unread_since_s = time.monotonic()
            connection.unread = rest
            if max(map(len, (rest, *lines))) > protocol.MAX_LINE_BYTES:
                raise BadMessage("an oversized message")
            if len(lines) > 1:  # or one caller could queue a second's worth of switches ahead of all others
                raise BadMessage("a request before the last one's answer")
            if lines:
                if connection.allowance.take():
                    raise BadMessage(f"more than this site's {self._rules.requests_per_second} requests a second")
                reply = protocol.encode(**self._answer(connection, protocol.parse_request(lines[0])))
                self._keep_proof(connection, None)  # an open device file would keep the GPU from being reset
                if connection.socket.send(reply) < len(reply):
                    raise BlockingIOError
        except BadMessage as error:
            self._drop(connection, str(error))
        except BlockingIOError:
            self._drop(connection, "answers that are never read")
        except OSError:
            self._drop(connection)

    @staticmethod
    def _keep_proof(connection: Connection, fd: int | None) -> None:
        if connection.proof is not None:
            os.close(connection.proof)
        connection.proof = fd

    def _answer(self, connection: Connection, request: Request) -> dict[str, Any]:
        client = connection.client
        client.pids = client.pids if request.pids is None else request.pids
        if request.op == "hello":
            return {"service": self._is_service, "requests_per_second": self._rules.requests_per_second}
        if request.op == "status":
            return {"gpus": {uuid: leases.status() for uuid, leases in self.gpus.items()}}
        try:
            leases = self.gpus.get(request.gpu)
            if not leases:
                cause = self._broken or self._unusable.get(request.gpu)
                raise ControlError(cause or f"the keeper does not see the GPU {request.gpu[:64]}")
            if request.gpu not in client.admitted:
                leases.admit(client, connection.proof)
            if request.op == "lease":
                leases.take(client, Lease(request.clocks, request.auto_boost, time.monotonic() + request.lasts_s))
            elif request.op == "release":
                leases.give_back(client)
            elif request.op == "reset":  # live leases stay: this only tries a failed restore again
                leases.check()
                return {"clean": leases.control.is_as_found, "leases": len(leases.held)}
            return leases.grant()
        except ControlError as error:
            self._complain(client, f"refused: {error}")
            return {"error": str(error), "kind": getattr(error, "kind", "refused")}

    def _drop(self, connection: Connection, offence: str | None = None) -> None:
        client = connection.client
        self._selector.unregister(connection.socket)
        self._connections.remove(connection)
        self._clients.remove(client)
        self._per_user[client.caller.uid] -= 1
        self._keep_proof(connection, None)
        for leases in self.gpus.values():
            leases.give_back(client)
        if offence:
            self._complain(client, f"dropped: {offence}")
            with contextlib.suppress(OSError):
                connection.socket.send(protocol.encode(error=f"the keeper refused: {offence}", kind="dropped"))
        connection.socket.close()

    def _complain(self, client: Client, what: str) -> None:
        if (minute := int(time.monotonic() / 60)) != self._minute:
            self._minute, self._complaints = minute, Counter()
        self._complaints[client.caller.uid] += 1
        if self._complaints[client.caller.uid] <= COMPLAINTS_PER_MINUTE:
            logger.warning("user %d, process %d %s", client.caller.uid, client.caller.pid, printable(what))


def main() -> None:
    """Started by a job, which has checked the site's variable and hands over the folder, the socket and the lock."""
    start_log("keeper")
    folder_fd, listener_fd = map(int, sys.argv[1:])
    keeper = Keeper(StateFolder(folder_fd), site.from_environment(), is_service=False)
    os.chdir("/")  # it may outlive the job, whose folder must not stay busy
    keeper.serve(socket.socket(fileno=listener_fd))
