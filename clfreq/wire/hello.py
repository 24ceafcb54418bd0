"""The first byte on a connection to the governor, which says who is calling and in which version of the protocol."""

from __future__ import annotations

import json
import socket
from typing import Any

SHIM = b"\x02"  # also the version of the messages in wire.shim
WRAPPER = b"w"  # keeps the governor alive between the job's processes
FINISH = b"f"  # from the wrapper: write the report, and send it
REPORT = b"r"
PATIENCE_S = 5  # a governor that is still analysing sends a space every second


def connect(job: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(f"\0{job}")
    except OSError:
        connection.close()
        raise
    return connection


def ask(connection: socket.socket, request: bytes) -> dict[str, Any] | None:
    """The answer to REPORT or FINISH, or None from a governor that has died or fallen silent."""
    try:
        with connection, connection.makefile("rb") as answer:
            connection.settimeout(PATIENCE_S)
            connection.sendall(request)
            reply: dict[str, Any] = json.loads(answer.read())
            return reply
    except (OSError, ValueError):
        return None
