"""The file that ``CLFREQ_LOG`` names, to which all of a job's helper processes append."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from datetime import datetime
from types import TracebackType

from clfreq.core.errors import printable
from clfreq.system import ranks
from clfreq.system.files import MB

VARIABLE = "CLFREQ_LOG"
MAX_BYTES = 64 * MB
MAX_TEXT_CHARACTERS = 8000  # of a message, and of a traceback

_logger = logging.getLogger("clfreq")


def _on_one_line(text: str) -> str:
    """Line ends and other control characters become escapes, as in a Python string."""
    if len(text) > MAX_TEXT_CHARACTERS:
        half = MAX_TEXT_CHARACTERS // 2
        text = f"{text[:half]} ... {text[-half:]}"
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class _SharedFile(logging.Handler):
    """Each record is a single write, so that the lines of several processes do not mix."""

    def __init__(self, path: str, helper: str) -> None:
        # Without O_NONBLOCK, a pipe that nobody reads would stop the helper.
        self._fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
        self._helper = helper
        super().__init__()

    def _line(self, time_s: float, level: str, text: str) -> bytes:
        when = datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="milliseconds")
        return f"{when} {self._helper}[{os.getpid()}] {level} {text}\n".encode()

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(Exception):  # neither a full disk nor a faulty message may stop a helper
            room_bytes = MAX_BYTES - os.fstat(self._fd).st_size
            if room_bytes <= 0:
                return
            text = _on_one_line(record.getMessage())
            if record.exc_info:
                text += ": " + _on_one_line(logging.Formatter().formatException(record.exc_info))
            data = self._line(record.created, record.levelname, text)
            if len(data) >= room_bytes:
                data += self._line(record.created, "WARNING", f"the log ends here, at {MAX_BYTES // MB} MB")
            os.write(self._fd, data)


def _log_uncaught_exceptions() -> None:
    in_main_thread, in_other_threads = sys.excepthook, threading.excepthook

    def main_hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        _logger.critical("uncaught exception", exc_info=(kind, error, traceback))
        in_main_thread(kind, error, traceback)

    def thread_hook(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            name = failure.thread.name if failure.thread else "?"
            _logger.critical("uncaught exception in the thread %s", name, exc_info=failure.exc_value)
        in_other_threads(failure)

    sys.excepthook, threading.excepthook = main_hook, thread_hook


def start(helper: str, pid: int | None = None) -> str | None:
    """Send the "clfreq" logger to the file, or else silence it. Returns the problem if the file cannot be opened.

    ``%p`` in the name is ``pid``, by default this process's. Helpers that are started afterwards inherit the expanded
    name, and so share the file.
    """
    if any(isinstance(handler, _SharedFile) for handler in _logger.handlers):
        return None
    _logger.addHandler(logging.NullHandler())  # with no handler at all, warnings would go to standard error
    path = os.environ.get(VARIABLE, "")
    if not path.strip():
        return None
    try:
        path = ranks.expand(path, os.getpid() if pid is None else pid)
        if not os.path.isabs(path):
            path = os.path.join(os.getcwd(), path)
        os.environ[VARIABLE] = path.replace("%", "%%")
        _logger.addHandler(_SharedFile(path, helper))
    except OSError as error:
        return printable(f"cannot write the log to {path}: {error.strerror}")
    _logger.setLevel(logging.DEBUG)
    _log_uncaught_exceptions()
    return None
