"""The file that ``CLFREQ_TRACE`` names: all that each device loop was told, and what it decided, as JSON Lines."""

from __future__ import annotations

import contextlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from clfreq import __version__
from clfreq.core.clocks import Clocks
from clfreq.core.errors import InputError
from clfreq.governor.control.decision import NO_LEASE, Decision, Reason, Wish
from clfreq.governor.device_loop import DeviceLoop, Listener, Setup
from clfreq.governor.measure.clock_space import STOCK
from clfreq.governor.measure.comparison import Signal
from clfreq.governor.measure.events import Event
from clfreq.governor.measure.rates import Ratio
from clfreq.system.files import MB, check_format, decode, read_bytes

log = logging.getLogger(__name__)

FORMAT = 1
INPUTS_UNTIL_BYTES, MAX_BYTES = 48 * MB, 64 * MB  # between the two, only decisions are written
FLUSH_EVERY_S = 1.0
Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]


class _Line(msgspec.Struct, tag_field="line", tag=str.lower, frozen=True, omit_defaults=True):
    pass


class Head(_Line, frozen=True):
    format: int
    clfreq: str


class Loop(_Line, frozen=True):
    """A GPU joins the job. They are numbered from zero, in this order."""

    name: str
    setup: Setup
    model: str = ""  # its file, unless it is the embedded one


class Grounds(msgspec.Struct, frozen=True, omit_defaults=True):
    """What was known of the clocks that were chosen. Ratios are to stock."""

    time: Ratio | None = None
    energy: Ratio | None = None
    signal: Signal | None = None  # None for a prediction
    launches_per_s: float | None = None  # at stock
    in_hand_s: float | None = None


class Decided(msgspec.Struct, frozen=True, omit_defaults=True):
    wish: Wish
    reason: Reason
    policy: str
    workloads: tuple[str, ...] = ()
    advice: Clocks | None = None
    grounds: Grounds = Grounds()

    def is_like(self, other: Decision) -> bool:
        return (self.wish, self.reason, self.advice) == (other.wish, other.reason, other.advice)


class Turn(_Line, frozen=True):
    gpu: Annotated[int, msgspec.Meta(ge=0)]
    at_s: Seconds
    events: tuple[Event, ...] = ()
    decided: Decided | None = None  # where it differs from the one before


class Cut(_Line, frozen=True):
    """The size limit was reached: no events follow, or with ``is_last`` nothing at all."""

    is_last: bool = False


Line = Head | Loop | Turn | Cut


def describe(loop: DeviceLoop) -> Decided:
    decision, settings, grounds = loop.decision, loop.configured.settings, Grounds()
    if decision.serves:
        record, setting = decision.serves[0].record, decision.advice or decision.wish
        time = energy = signal = None
        if setting is not NO_LEASE and setting != STOCK:
            on_gpu_alone = settings.limit_on == "gpu"
            found = record.comparisons.get(setting)
            if found and found.time(on_gpu_alone):
                time, energy, signal = found.time(on_gpu_alone), found.energy, found.signal
            else:
                time, energy = record.estimate.ratios(setting, on_gpu_alone)
        grounds = Grounds(time, energy, signal, record.launches_per_s(STOCK), decision.in_hand_s)
    labels = tuple(workload.label for workload in decision.serves)
    return Decided(decision.wish, decision.reason, settings.policy.name, labels, decision.advice, grounds)


def _create(path: Path) -> BinaryIO:
    """Without O_NONBLOCK, a pipe that nobody reads would stop the governor here."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    os.set_blocking(fd, True)
    return os.fdopen(fd, "wb")


class Tracer:
    """Also puts each new decision into the log. Without a path, that is all that it does."""

    def __init__(self, path: Path | None, complain: Callable[[str], None]) -> None:
        self._path, self._complain = path, complain
        self._file: BinaryIO | None = None
        self._encoder = msgspec.json.Encoder()
        self._loops = self._bytes = 0
        self._flushed_s = 0.0
        self._has_inputs = True

    def follow(self, name: str, setup: Setup, model: str) -> Listener | None:
        if not self._path and not log.isEnabledFor(logging.INFO):
            return None
        if self._path and not self._loops:
            with self._failing():
                self._file = _create(self._path)
            self._write(Head(FORMAT, __version__))
        self._write(Loop(name, setup, model))
        number, last = self._loops, Decision(NO_LEASE, Reason.IDLE)
        self._loops += 1

        def listen(loop: DeviceLoop, now_s: float, news: Sequence[Event]) -> None:
            nonlocal last
            decision, decided = loop.decision, None
            if _essence(decision) != _essence(last):
                last, decided = decision, describe(loop)
                served = f" for {', '.join(decided.workloads)}" if decided.workloads else ""
                reason = decided.reason.words(decided.policy)
                log.info("GPU %d: %s%s: %s", number, wish_in_words(decided.wish), served, reason)
            if self._has_inputs or decided:
                self._write(Turn(number, now_s, tuple(news) if self._has_inputs else (), decided))
            if now_s - self._flushed_s > FLUSH_EVERY_S:
                self._flushed_s = now_s
                self.flush()

        return listen

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._file = None
            self._complain(f"cannot write the trace {self._path}: {error.strerror}")

    def _write(self, line: Line) -> None:
        if not self._file:
            return
        data = self._encoder.encode(line) + b"\n"
        is_last = self._bytes + len(data) > MAX_BYTES - 100
        if is_last or (self._has_inputs and self._bytes + len(data) > INPUTS_UNTIL_BYTES):
            self._has_inputs = False
            data = self._encoder.encode(Cut(is_last)) + b"\n" + (data if not is_last else b"")
        self._bytes += len(data)
        with self._failing():
            self._file.write(data)
        if is_last:
            self.flush()
            self._file = None

    def flush(self) -> None:
        if self._file:
            with self._failing():
                self._file.flush()


def _essence(decision: Decision) -> object:
    return decision.wish, decision.reason, decision.advice, decision.serves


def wish_in_words(wish: Wish) -> str:
    return "no lease" if wish is NO_LEASE else "stock" if wish == STOCK else f"{wish} MHz"


def _check_head(text: str, path: Path) -> None:
    try:
        head = msgspec.json.decode(text.lstrip().partition("\n")[0], type=dict)
    except (ValueError, RecursionError):
        head = {}
    if head.get("line") != "head":
        raise InputError(f"{path} is not a trace, which CLFREQ_TRACE=FILE writes")
    check_format(head.get("format"), FORMAT, path)


def _line_number(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1


def read(path: Path) -> Iterator[Line]:
    """Raises InputError, on reaching the fault. A last line that a kill has cut short is passed over."""
    text = decode(read_bytes(path, 2 * MAX_BYTES))
    _check_head(text[:MB], path)
    decoder: msgspec.json.Decoder[Line] = msgspec.json.Decoder(Line)
    heads = loops = 0
    for found in re.finditer(r"\S.*\n?", text):
        try:
            line = decoder.decode(found[0])
        except (ValueError, RecursionError) as error:
            if not found[0].endswith("\n"):
                return
            raise InputError(f"{path} is damaged in line {_line_number(found)}: {error}") from None
        heads += isinstance(line, Head)
        loops += isinstance(line, Loop)
        if heads > 1:
            raise InputError(f"{path} holds a second trace from line {_line_number(found)}: give each job its own")
        if isinstance(line, Turn) and line.gpu >= loops:
            raise InputError(f"{path} is damaged in line {_line_number(found)}: GPU {line.gpu} is unknown")
        yield line
