"""The two things that can go wrong, and how a user hears of them."""

import contextlib
import os
import sys


class InputError(ValueError):
    """A name, value or file that clfreq cannot use. The message is one line that names the cause."""


class ControlError(RuntimeError):
    """Clocks cannot be controlled. An application sees it only under ``CLFREQ_STRICT=1``."""


def printable(text: object) -> str:
    """One line with no control characters, so that users' text cannot drive a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(str(text).split()))


def say(message: object) -> None:
    """Print one line on standard error. A closed stream is no reason to fail."""
    with contextlib.suppress(OSError):
        if sys.__stderr__:  # or descriptor 2 may be some file of the application's
            os.write(2, f"clfreq: {printable(message)}\n".encode())
