"""The first byte on a connection to the governor, which says who is calling and in which version of the protocol."""

from __future__ import annotations

import json
import socket
from typing import Any, NamedTuple

SHIM = b"\x02"  # also the version of the messages in wire.shim
WRAPPER = b"w"  # keeps the governor alive between the job's processes
FINISH = b"f"  # from the wrapper: write the report, and send it
REPORT = b"r"
PATIENCE_S = 5  # a governor that is still analysing sends a space every second


class Reply(NamedTuple):
    """To REPORT or FINISH, as a JSON object."""

    report: dict[str, Any]
    untold: list[str]  # notes that no process was there to print
    failed: bool  # whether a strict process has met a fault


def connect(job: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{job}")
    except OSError:
        connection.close()
        raise
    return connection


def ask(connection: socket.socket, request: bytes) -> Reply | None:
    """None from a governor that has died or fallen silent."""
    try:
        with connection, connection.makefile("rb") as answer:
            connection.settimeout(PATIENCE_S)
            connection.sendall(request)
            return Reply(**json.loads(answer.read()))
    except (OSError, ValueError, TypeError):
        return None
