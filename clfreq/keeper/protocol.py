"""What jobs and the keeper say to each other: a line of JSON, answered by a line of JSON."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass

from clfreq.core.clocks import Clocks

VERSION = 1
MAX_LINE_BYTES = 16384
MAX_PIDS = 1024
OPERATIONS = ("hello", "open", "lease", "release", "reset", "status")


class BadMessage(ValueError):
    pass


@dataclass(frozen=True)
class Request:
    op: str
    gpu: str
    clocks: Clocks | None
    auto_boost: bool
    lasts_s: float
    pids: list[int] | None


class Allowance:
    """The requests that a connection may make: ``rate`` a second, saved up for about a second.

    The keeper has more slack than its client, so that a client which keeps to its own count is never dropped.
    """

    def __init__(self, rate: int, slack: int) -> None:
        self._rate, self._most = rate, rate + slack
        self._left: float = self._most
        self._used_s = time.monotonic()

    def take(self) -> float:
        """How many seconds too early this request is."""
        now_s = time.monotonic()
        self._left = min(self._most, self._left + (now_s - self._used_s) * self._rate) - 1
        self._used_s = now_s
        return max(0, -self._left / self._rate)


def encode(**message: object) -> bytes:
    return json.dumps({"v": VERSION, **message}).encode() + b"\n"


def _whole_numbers(value: object, most: int) -> bool:
    return isinstance(value, list) and len(value) <= most and all(type(n) is int and 0 < n < 1 << 31 for n in value)


def parse_request(line: bytes) -> Request:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        raise BadMessage("a message that is not JSON") from None
    if not isinstance(message, dict):
        raise BadMessage("a message that is not an object")
    if type(message.get("v")) is not int or message["v"] != VERSION:
        raise BadMessage(f"the keeper speaks version {VERSION} of the protocol, and this job another")
    op, gpu, clocks, pids = message.get("op"), message.get("gpu", ""), message.get("clocks"), message.get("pids")
    auto_boost, lasts_s = message.get("auto_boost", True), message.get("lasts_s")
    if not (
        op in OPERATIONS
        and isinstance(gpu, str)
        and isinstance(auto_boost, bool)
        and (clocks is None or (_whole_numbers(clocks, 2) and len(clocks) == 2))
        and (pids is None or _whole_numbers(pids, MAX_PIDS))
        and (lasts_s is None or (type(lasts_s) in (int, float) and 0 < lasts_s < 1e9))
    ):
        raise BadMessage("a malformed message")
    return Request(op, gpu, Clocks(*clocks) if clocks else None, auto_boost, lasts_s or math.inf, pids)
