"""What the shim tells the governor, and the answers.

A message is a line of JSON, tagged by ``op``. One with a ``bytes`` field is followed by that many raw bytes. Strings
hold one character for each of the application's bytes. Times are nanoseconds of the monotonic clock.
"""

from __future__ import annotations

from enum import Enum
from typing import Literal

import msgspec

# Which launches the shim watches, and how. docs/shim.md gives the reasons.
ALWAYS_WATCHED_NS = 4_000_000  # every launch of a kernel that takes this long
WATCH_EVERY_NS = 10_000_000  # otherwise, on average, one in this much work or time on each queue
LEAST_COST_NS = 20_000  # the work that a launch counts for, however short it is, where only polling times it
MAX_BAG = 255  # different slots that may go unwatched between two watched launches
POLL_NS = 487_000  # not round, so that no program's own timer keeps step with it
SLOWEST_POLL_NS = 4_000_000
ANNOUNCED_NS = 20_000_000  # the start of a launch that takes this long, or was never timed, is sent at once
BATCH_NS = 25_000_000  # how long any other report of a launch may wait for company
MAX_SLOTS = 65_536


class _Message(msgspec.Struct, tag_field="op", tag=str.lower, frozen=True):
    pass


class Configure(_Message, frozen=True):
    """The process is governed from now on, with these values of ``settings.VARIABLES``."""

    settings: tuple[str, ...]


class Device(_Message, frozen=True):
    id: int
    name: str
    index: int  # in its API's own order
    extensions: str = ""
    uuid: str | None = None
    pci: str | None = None
    shared_by: Literal["", "MIG", "MPS"] = ""


class Build(_Message, frozen=True):
    """A program was built from the source that follows. The same id always means the same program."""

    id: int
    device: int
    options: str = ""
    folder: str = ""
    headers: dict[str, str] = {}
    too_large: bool = False
    bytes: int = 0


class Compile(Build, frozen=True):
    """As ``Build``, for an object file."""


class Link(_Message, frozen=True):
    id: int
    units: tuple[int, ...]
    library: bool = False


class Binary(_Message, frozen=True):
    """A program was made from a binary, or a CUDA module was loaded. If it is or holds PTX, that follows."""

    id: int
    hash: str
    bytes: int = 0
    is_module: bool = False  # CUDA's: it may hold thousands of kernels, of which few are ever launched
    packing: str = ""  # "lz4" for a block, "zstd" for a frame; none for plain text
    unpacked_bytes: int = 0


class Saved(_Message, frozen=True):
    """The application has fetched a program's binary, which may come back in this run or a later one."""

    id: int
    hash: str


class Slot(_Message, frozen=True):
    """The first launch of a kernel with about these sizes and arguments. A process's ids count up from zero."""

    id: int
    program: int
    device: int
    name: str
    settings: tuple[str, ...]
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] = ()
    arguments: tuple[int | str, ...] = ()  # a buffer's size, or a value's bytes in hexadecimal
    api: str = "opencl"


class Start(_Message, frozen=True):
    """A watched launch is running. With a ticket, it is ready and waits at its gate for ``GO``."""

    slot: int
    queue: int  # any number that tells the process's queues apart
    at_ns: int
    ticket: int = 0


class End(_Message, frozen=True):
    """A watched launch is over, and so are those in its bag: the queue has got this far.

    Polling makes ``start_ns`` and ``end_ns`` coarse but not biased. For a short launch the end may therefore seem to
    come before the start, or the start before the launch was queued.
    """

    slot: int
    queue: int
    queued_ns: int
    start_ns: int  # when what it waited for was done, its gate included
    end_ns: int
    bag: tuple[tuple[int, int], ...] = ()  # slots and counts of the queue's unwatched launches since its last End
    more: bool = False  # whether the queue's next watched launch is waiting already, behind a bag of its own
    ticket: int = 0
    held_ns: int = 0  # at its gate
    ok: bool = True


class _Question(_Message, frozen=True):
    """The process waits for ``GO`` with this ticket."""

    ticket: int


class Analysed(_Question, frozen=True):
    """Answered once the process's programs are analysed, and its GPUs known to be controllable or not."""


class Sync(_Question, frozen=True):
    """Answered once all that came before it has taken effect."""


class Pause(_Question, frozen=True):
    """The process is no longer governed. Answered once its clocks are back."""


class Leave(_Question, frozen=True):
    """The process is ending. Answered once its clocks are back and the report is written."""


Source = Build | Compile | Link | Binary
Question = Analysed | Sync | Pause | Leave
Message = Configure | Device | Source | Saved | Slot | Start | End | Question


class Answer(Enum):
    """The first word of a line from the governor."""

    GO = "go"  # then a ticket
    SAY = "say"  # then a line for standard error
    WAIT = "wait"  # the governor is alive, and still owes its answer
    FAIL = "fail"  # a strict process refuses its launches from now on
    OFF = "off"  # the process is to run on ungoverned

    def line(self, rest: object = "") -> bytes:
        return f"{self.value} {rest}".rstrip().encode()[:2000] + b"\n"


_DECODER: msgspec.json.Decoder[Message] = msgspec.json.Decoder(Message)


class Reader:
    """Cuts a stream of bytes into messages. Raises ValueError for one that is malformed."""

    def __init__(self) -> None:
        self._unread = bytearray()
        self._awaiting_bytes: Message | None = None

    def feed(self, data: bytes) -> list[tuple[Message, bytes]]:
        """The messages that are now complete, each with the bytes that follow it."""
        found: list[tuple[Message, bytes]] = []
        unread = self._unread
        unread += data
        while True:
            message = self._awaiting_bytes
            if message is None:
                if (end := unread.find(b"\n")) < 0:
                    return found
                message = _DECODER.decode(unread[:end])
                del unread[: end + 1]
            size = message.bytes if isinstance(message, Build | Binary) else 0
            if size > len(unread):
                self._awaiting_bytes = message
                return found
            found.append((message, bytes(unread[:size])))
            del unread[:size]
            self._awaiting_bytes = None


def text(characters: str) -> str:
    """A message's string, as the UTF-8 that the application most likely meant."""
    return characters.encode("latin-1").decode(errors="replace")
