"""The keeper's end of one client's socket, and the limits on what may come through it."""

from __future__ import annotations

import contextlib
import os
import socket

from clfreq.gpu import ErrorKind
from clfreq.keeper.allowance import Allowance
from clfreq.keeper.callers import Caller, Proof
from clfreq.keeper.leases import Client
from clfreq.keeper.porters import Porters
from clfreq.wire import keeper as wire

SLACK_REQUESTS = 20


class Offence(Exception):
    """What a client is dropped for."""


class Connection:
    """For the server's thread, which must never receive or close a client's descriptor: a porter does that.

    Reading and answering raise Offence, or OSError once the client has gone.
    """

    def __init__(self, endpoint: socket.socket, requests_per_second: int, turn: int) -> None:
        endpoint.setblocking(False)
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)  # or a read would drop it, descriptors and all
        self.socket = endpoint
        self.client = Client(Caller.of(endpoint))
        self.turn = turn  # in which it was last read
        self.proof: Proof | None = None  # of the descriptor that came with the present request
        self.gpus: set[str] = set()  # those that it has asked about, and on which it may therefore hold a lease
        self.open_tasks = 0  # that other threads have yet to finish for it
        self.is_ending = False
        self.offence: str | None = None
        self._requests_per_second = requests_per_second
        self._allowance = Allowance(requests_per_second, SLACK_REQUESTS)
        self._unread = b""

    def receive(self) -> bytes | None:
        """None if a descriptor is among what has arrived, and then nothing has been taken."""
        data, _, flags, _ = self.socket.recvmsg(wire.MAX_REQUEST_BYTES, 0, socket.MSG_PEEK)
        if not data:
            raise ConnectionError
        if self.open_tasks:  # or one connection could queue any number of switches
            raise Offence("a request before the last one's answer")
        return None if flags & socket.MSG_CTRUNC else self.socket.recv(len(data))

    def receive_with_proof(self) -> tuple[bytes, Proof | None]:
        """For a porter, while the server's thread does not read. Raises nothing."""
        data, proof = b"", None
        with contextlib.suppress(OSError):
            data, fds, _, _ = socket.recv_fds(self.socket, wire.MAX_REQUEST_BYTES, 1)
            for fd in fds:
                proof = Proof.of(fd)
                os.close(fd)
        return data, proof

    def parse(self, data: bytes) -> wire.Request | None:
        """None while the request is incomplete."""
        *lines, self._unread = (self._unread + data).split(b"\n")
        if max(map(len, (self._unread, *lines))) > wire.MAX_REQUEST_BYTES:
            raise Offence("an oversized message")
        if not lines:
            return None
        if len(lines) > 1 or self._unread:
            raise Offence("a request before the last one's answer")
        if self._allowance.take():
            raise Offence(f"more than this site's {self._requests_per_second} requests a second")
        try:
            return wire.decode_request(lines[0])
        except wire.BadMessage as error:
            raise Offence(str(error)) from None

    def answer(self, reply: wire.Reply) -> None:
        self.proof = None
        line = wire.encode(reply)
        with contextlib.suppress(BlockingIOError):
            if self.socket.send(line) == len(line):
                return
        raise Offence("answers that are never read")

    def close(self, porters: Porters) -> None:
        if self.offence:
            with contextlib.suppress(Offence, OSError):
                self.answer(wire.Refusal(f"the keeper refused: {self.offence}", ErrorKind.DROPPED.value))
        if self._hang_up():
            porters.discard(self.client.caller.uid, self.socket)
        else:
            self.socket.close()

    def _hang_up(self) -> bool:
        """Nothing more can arrive. Returns whether anything may lie unread."""
        try:
            self.socket.shutdown(socket.SHUT_RDWR)
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return True
