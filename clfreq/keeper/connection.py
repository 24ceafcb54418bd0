"""The keeper's end of one client's socket, and the limits on what may come through it."""

from __future__ import annotations

import contextlib
import os
import socket

from clfreq.gpu import ErrorKind
from clfreq.keeper.allowance import Allowance
from clfreq.keeper.callers import Caller
from clfreq.keeper.leases import Client
from clfreq.wire import keeper as wire

SLACK_REQUESTS = 20


class Offence(Exception):
    """What a client is dropped for."""


class Connection:
    """For the server's thread alone. Reading and answering raise Offence, or OSError once the client has gone."""

    def __init__(self, endpoint: socket.socket, requests_per_second: int, turn: int) -> None:
        endpoint.setblocking(False)
        self.socket = endpoint
        self.client = Client(Caller.of(endpoint))
        self.turn = turn  # in which it was last read
        self.proof: int | None = None  # the descriptor that came with the present request
        self.gpus: set[str] = set()  # those that it has asked about, and on which it may therefore hold a lease
        self.open_tasks = 0  # that the GPUs' threads have yet to finish for it
        self.is_ending = False
        self.offence: str | None = None
        self._requests_per_second = requests_per_second
        self._allowance = Allowance(requests_per_second, SLACK_REQUESTS)
        self._unread = b""

    @property
    def is_half_sent(self) -> bool:
        return bool(self._unread)

    def read(self) -> wire.Request | None:
        """None while the request is incomplete."""
        *lines, self._unread = (self._unread + self._receive()).split(b"\n")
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

    def _receive(self) -> bytes:
        data, fds, _, _ = socket.recv_fds(self.socket, wire.MAX_REQUEST_BYTES, 1)
        for fd in fds:
            if self.open_tasks:  # a GPU's thread may be looking at the present one
                os.close(fd)
            else:
                self._keep_proof(fd)
        if not data:
            raise ConnectionError
        if self.open_tasks:  # or one connection could queue any number of switches
            raise Offence("a request before the last one's answer")
        return data

    def _keep_proof(self, fd: int | None) -> None:
        if self.proof is not None:
            os.close(self.proof)
        self.proof = fd

    def answer(self, reply: wire.Reply) -> None:
        self._keep_proof(None)  # an open device file would keep the GPU from being reset
        line = wire.encode(reply)
        with contextlib.suppress(BlockingIOError):
            if self.socket.send(line) == len(line):
                return
        raise Offence("answers that are never read")

    def close(self) -> None:
        self._keep_proof(None)
        if self.offence:
            with contextlib.suppress(Offence, OSError):
                self.answer(wire.Refusal(f"the keeper refused: {self.offence}", ErrorKind.DROPPED.value))
        self.socket.close()
