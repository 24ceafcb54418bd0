"""What a job and the keeper say to each other: a line of JSON, answered by a line of JSON.

A request is tagged by its ``op``. The reply is a ``Refusal``, or else of the class that the request names. Services
stay installed for longer than jobs' packages, so within a version no field may go or change, and unknown ones are
passed over. The service runs this file, which therefore needs only the standard library.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeVar

from clfreq.core.clocks import Clocks

VERSION = 1
MAX_REQUEST_BYTES = 16384
MAX_PIDS = 1024

Json = dict[str, Any]


class BadMessage(ValueError):
    """Its text says what was wrong."""


@dataclass(frozen=True, kw_only=True)
class Request:
    op: ClassVar[str]
    pids: Sequence[int] | None = None  # the processes whose use of a GPU is this client's; None changes nothing


@dataclass(frozen=True)
class Hello(Request):
    """Answered by ``Welcome``."""

    op = "hello"


@dataclass(frozen=True)
class Status(Request):
    """Answered by ``Overview``."""

    op = "status"


@dataclass(frozen=True)
class GpuRequest(Request):
    """A client's first one about a GPU carries that GPU's open device file, as proof that the job may use it."""

    gpu: str  # its UUID


@dataclass(frozen=True)
class Open(GpuRequest):
    """Sets nothing. Answered by ``Grant``."""

    op = "open"


@dataclass(frozen=True)
class Lease(GpuRequest):
    """Takes, changes or renews the client's lease. Answered by ``Grant``, once the clocks are set."""

    op = "lease"
    clocks: Clocks | None  # None asks for stock, which is faster than any clocks
    auto_boost: bool = True
    lasts_s: float | None = None  # None is as long as the connection


@dataclass(frozen=True)
class Release(GpuRequest):
    """Answered by ``Grant``."""

    op = "release"


@dataclass(frozen=True)
class Reset(GpuRequest):
    """Tries a failed restore again; live leases stay. Answered by ``ResetOutcome``."""

    op = "reset"


@dataclass(frozen=True)
class Reply:
    def to_json(self) -> Json:
        return dict(vars(self))

    @classmethod
    def from_json(cls: type[R], message: Json) -> R:
        return cls(**{field.name: message[field.name] for field in fields(cls)})


R = TypeVar("R", bound=Reply)


@dataclass(frozen=True)
class Refusal(Reply):
    error: str
    kind: str  # the value of a clfreq.gpu.ErrorKind


@dataclass(frozen=True)
class Welcome(Reply):
    service: bool  # False for a keeper that a job started
    requests_per_second: int


@dataclass(frozen=True)
class Grant(Reply):
    clocks: Clocks | None  # in force, which another job's faster wish can decide; None is stock
    low: Clocks  # the bounds of what may be asked for
    high: Clocks
    shared: bool
    standing_down: str | None

    def allows(self, clocks: Clocks) -> bool:
        return all(self.low[i] <= clocks[i] <= self.high[i] for i in (0, 1))

    @classmethod
    def from_json(cls, message: Json) -> Grant:
        clocks = Clocks(*message["clocks"]) if message["clocks"] else None
        return cls(
            clocks, Clocks(*message["low"]), Clocks(*message["high"]), message["shared"], message["standing_down"]
        )


@dataclass(frozen=True)
class ResetOutcome(Reply):
    clean: bool  # whether the GPU is as it was found
    leases: int
    cause: str | None = None  # of a failed restore; earlier releases give none

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if value is not None}

    @classmethod
    def from_json(cls, message: Json) -> ResetOutcome:
        return cls(message["clean"], message["leases"], message.get("cause"))


def _by_name(clocks: Clocks | None) -> Json | None:
    return clocks._asdict() if clocks else None


def _from_names(clocks: Json | None) -> Clocks | None:
    return Clocks(clocks["core_mhz"], clocks["mem_mhz"]) if clocks else None


@dataclass(frozen=True)
class LeaseStatus:
    uid: int
    pids: Sequence[int]
    clocks: Clocks | None


@dataclass(frozen=True)
class GpuStatus:
    clocks: Clocks | None = None  # in force
    leases: Sequence[LeaseStatus] = ()
    standing_down: str | None = None

    def to_json(self) -> Json:
        leases = [{"uid": lease.uid, "pids": lease.pids, "clocks": _by_name(lease.clocks)} for lease in self.leases]
        return {"set": _by_name(self.clocks), "leases": leases, "standing_down": self.standing_down}

    @classmethod
    def from_json(cls, message: Json) -> GpuStatus:
        leases = [LeaseStatus(lease["uid"], lease["pids"], _from_names(lease["clocks"])) for lease in message["leases"]]
        return cls(_from_names(message["set"]), leases, message["standing_down"])


@dataclass(frozen=True)
class Overview(Reply):
    gpus: dict[str, GpuStatus]  # by UUID

    def to_json(self) -> Json:
        return {"gpus": {uuid: gpu.to_json() for uuid, gpu in self.gpus.items()}}

    @classmethod
    def from_json(cls, message: Json) -> Overview:
        return cls({uuid: GpuStatus.from_json(gpu) for uuid, gpu in message["gpus"].items()})


_REQUESTS: dict[str, type[Request]] = {kind.op: kind for kind in (Hello, Status, Open, Lease, Release, Reset)}


def encode(message: Request | Reply) -> bytes:
    content = {"op": message.op, **vars(message)} if isinstance(message, Request) else message.to_json()
    return json.dumps({"v": VERSION, **content}).encode() + b"\n"


def _are_whole_numbers(value: object, most: int) -> bool:
    return isinstance(value, list) and len(value) <= most and all(type(n) is int and 0 < n < 1 << 31 for n in value)


def decode_request(line: bytes) -> Request:
    """Raises BadMessage. Anyone on the machine can send a request, so every field is checked."""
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
        isinstance(op, str)
        and op in _REQUESTS
        and isinstance(gpu, str)
        and isinstance(auto_boost, bool)
        and (clocks is None or (_are_whole_numbers(clocks, 2) and len(clocks) == 2))
        and (pids is None or _are_whole_numbers(pids, MAX_PIDS))
        and (lasts_s is None or (type(lasts_s) in (int, float) and 0 < lasts_s < 1e9))
    ):
        raise BadMessage("a malformed message")
    kind = _REQUESTS[op]
    if kind is Lease:
        return Lease(gpu, Clocks(*clocks) if clocks else None, auto_boost, lasts_s, pids=pids)
    return kind(gpu, pids=pids) if issubclass(kind, GpuRequest) else kind(pids=pids)


def decode_reply(line: bytes, expected: type[R]) -> R | Refusal:
    """Raises BadMessage."""
    try:
        message = json.loads(line)
        version = message["v"]
    except (ValueError, KeyError, TypeError):
        version = "unknown"
    if version != VERSION:
        raise BadMessage(f"the keeper speaks version {version} of the protocol, and this job {VERSION}")
    try:
        return Refusal.from_json(message) if "error" in message else expected.from_json(message)
    except (AttributeError, KeyError, TypeError):
        raise BadMessage("the keeper's answer is malformed") from None
