"""The keeper's process. A job starts it and it leaves after the last job; as a service it stays."""

from __future__ import annotations

import contextlib
import logging
import os
import selectors
import signal
import socket
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from clfreq.errors import ControlError, InputError, printable
from clfreq.gpu import open_gpus
from clfreq.keeper import protocol, site
from clfreq.keeper.callers import Caller
from clfreq.keeper.home import SOCKET, Home
from clfreq.keeper.journal import Journal
from clfreq.keeper.leases import CHECK_EVERY_S, Client, Lease, Leases, log
from clfreq.keeper.protocol import BadMessage, Request

CONNECTIONS_PER_USER = 256
HALF_SENT_S = 2.0
FIRST_JOB_S = 5.0
COMPLAINTS_PER_MINUTE = 60


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    client: Client
    allowance: float  # requests that it may still make at once
    heard_s: float = field(default_factory=time.monotonic)
    unread: bytes = b""
    unread_since_s: float = 0
    proof: int | None = None  # the last descriptor that it sent


class Keeper:
    def __init__(self, home: Home, rules: site.Site) -> None:
        self._home, self._rules = home, rules
        self._selector = selectors.DefaultSelector()
        self._connections: set[Connection] = set()
        self._clients: set[Client] = set()
        self._per_user: Counter[int] = Counter()
        self._complaints: Counter[int] = Counter()
        self._gpus: dict[str, Leases] = {}
        self._broken: str | None = None
        try:
            journal = Journal(home)
            self._gpus = {gpu.uuid: Leases(gpu, journal, rules, self._clients) for gpu in open_gpus()}
        except ControlError as error:
            self._broken = str(error)
        for leases in self._gpus.values():
            leases.check()  # undoes what the journal holds

    def serve(self, listener: socket.socket, stay: bool) -> None:
        """Until a signal, or until nobody is connected unless it is to ``stay``. Ends every lease."""
        if stay and self._broken:
            raise ControlError(self._broken)
        signalled, wake = socket.socketpair()
        for endpoint in (listener, signalled, wake):
            endpoint.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(signalled, selectors.EVENT_READ)
        check_s = None if stay else time.monotonic() + FIRST_JOB_S
        try:
            while True:
                for key, _ in self._selector.select(None if check_s is None else max(0, check_s - time.monotonic())):
                    if key.fileobj is signalled:
                        return
                    if key.fileobj is listener:
                        self._accept(listener)
                    elif key.data in self._connections:
                        self._read(key.data)
                if not stay and not self._connections:
                    return
                if check_s is not None and time.monotonic() >= check_s:
                    self._check()
                    check_s = None
                if check_s is None and self._needs_checks():  # otherwise it sleeps until someone speaks
                    check_s = time.monotonic() + CHECK_EVERY_S
        finally:
            self._home.remove(SOCKET)
            for leases in self._gpus.values():
                leases.held.clear()
                leases.check()

    def _needs_checks(self) -> bool:
        return any(g.held or not g.control.is_clean for g in self._gpus.values()) or any(
            connection.unread for connection in self._connections
        )

    def _check(self) -> None:
        for leases in self._gpus.values():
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
        connection = Connection(endpoint, Client(Caller.of(endpoint)), self._rules.requests_per_second)
        self._connections.add(connection)
        self._clients.add(connection.client)
        self._selector.register(endpoint, selectors.EVENT_READ, connection)
        self._per_user[connection.client.caller.uid] += 1
        if self._per_user[connection.client.caller.uid] > CONNECTIONS_PER_USER:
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
                self._charge(connection)
                reply = protocol.encode(**self._answer(connection, protocol.parse_request(lines[0])))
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

    def _charge(self, connection: Connection) -> None:
        now, rate = time.monotonic(), self._rules.requests_per_second
        connection.allowance = min(rate, connection.allowance + (now - connection.heard_s) * rate) - 1
        connection.heard_s = now
        if connection.allowance < 0:
            raise BadMessage(f"more than this site's {rate} requests a second")

    def _answer(self, connection: Connection, request: Request) -> dict[str, Any]:
        client = connection.client
        client.pids = client.pids if request.pids is None else request.pids
        if request.op == "status":
            return {"gpus": {uuid: leases.status() for uuid, leases in self._gpus.items()}}
        try:
            leases = self._gpus.get(request.gpu)
            if not leases:
                raise ControlError(self._broken or f"the keeper does not see the GPU {request.gpu[:64]}")
            if request.gpu not in client.admitted:
                leases.admit(client, connection.proof)
            if request.op == "lease":
                leases.take(client, Lease(request.clocks, request.auto_boost, time.monotonic() + request.lasts_s))
            elif request.op == "release":
                leases.give_back(client)
            elif request.op == "reset":  # live leases stay: this only tries a failed restore again
                leases.check()
                return {"clean": leases.control.is_clean, "leases": len(leases.held)}
            return {**leases.grant(), "requests_per_second": self._rules.requests_per_second}
        except ControlError as error:
            self._complain(client, f"refused: {error}")
            return {"error": str(error), "kind": getattr(error, "kind", "refused")}
        finally:
            self._keep_proof(connection, None)  # an open device file would keep the GPU from being reset

    def _drop(self, connection: Connection, offence: str | None = None) -> None:
        client = connection.client
        self._selector.unregister(connection.socket)
        self._connections.remove(connection)
        self._clients.remove(client)
        self._per_user[client.caller.uid] -= 1
        self._keep_proof(connection, None)
        for leases in self._gpus.values():
            leases.give_back(client)
        if offence:
            self._complain(client, f"dropped: {offence}")
            with contextlib.suppress(OSError):
                connection.socket.send(protocol.encode(error=f"the keeper refused: {offence}", kind="dropped"))
        connection.socket.close()

    def _complain(self, client: Client, what: str) -> None:
        minute = int(time.monotonic() / 60)
        self._complaints = Counter({minute: self._complaints[minute] + 1})
        if self._complaints[minute] <= COMPLAINTS_PER_MINUTE:
            log.warning("user %d, process %d %s", client.caller.uid, client.caller.pid, printable(what))


def main() -> None:
    """Started by a job, which hands over the folder, the listening socket and the lock."""
    log.addHandler(logging.NullHandler())
    home_fd, listener_fd = map(int, sys.argv[1:])
    with contextlib.suppress(InputError):  # the job has read the same variable, and said what is wrong with it
        Keeper(Home(home_fd), site.from_environment()).serve(socket.socket(fileno=listener_fd), stay=False)
