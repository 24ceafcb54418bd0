"""The first byte on a connection to the governor, which says who is calling and in which version of the protocol."""

from __future__ import annotations

import json
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

SHIM = b"\x03"  # also the version of the messages in wire.shim
WRAPPER = b"w"  # keeps the governor alive between the job's processes
FINISH = b"f"  # from the wrapper: write the report, and send it
REPORT = b"r"
MARK = b"m"  # the running totals, in place of a report
MARKED_REPORT = b"M"  # a report with those as its key "mark"
COMMAND = "_CLFREQ_COMMAND"  # the variable in which a wrapper tells the governor what it runs, as JSON
LONGEST_COMMAND = 4096  # characters
PATIENCE_S = 5  # the governor sends a space every second to a wrapper, and to whoever waits for a report
LEAST_PATIENCE_S = 0.5  # with a governor that may only have been frozen along with the asker


class Reply(NamedTuple):
    """To a request for a report, as a JSON object."""

    report: dict[str, Any]
    untold: list[str]  # notes that no process was there to print
    failed: bool  # whether a strict process has met a fault


def abridged(command: Iterable[str]) -> list[str]:
    """As a report names it. Bytes that are not text become U+FFFD."""
    words, room = list[str](), LONGEST_COMMAND
    for word in command:
        text = word.encode(errors="surrogateescape").decode(errors="replace")
        if len(text) >= room:
            return [*words, text[:room] + "..."]
        words.append(text)
        room -= len(text) + 1
    return words


def connect(job: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{job}")
    except OSError:
        connection.close()
        raise
    return connection


def ask(connection: socket.socket, request: bytes, silent_s: float = 0.0) -> Reply | None:
    """None from a governor that has died or fallen silent. It has been silent for ``silent_s`` already."""
    try:
        with connection, connection.makefile("rb") as answer:
            connection.settimeout(max(PATIENCE_S - silent_s, LEAST_PATIENCE_S))
            connection.sendall(request)
            connection.recv(1, socket.MSG_PEEK)
            connection.settimeout(PATIENCE_S)
            return Reply(**json.loads(answer.read()))
    except (OSError, ValueError, TypeError):
        return None
