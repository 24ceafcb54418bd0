"""Keeps the metrics' file up to date, from a thread of its own, so that a full or hanging disk holds up nothing."""

from __future__ import annotations

import errno
import logging
import os
import threading
from pathlib import Path

from clfreq.core.errors import InputError
from clfreq.keeper import metrics
from clfreq.keeper.served_gpus import ServedGpus
from clfreq.system.files import replacing

SOONEST_S = 2.0  # after the last write
LATEST_S = 60.0  # so that the file's age shows whether the service lives
LAST_WRITE_S = 1.0  # for which the exit waits

logger = logging.getLogger("clfreq")


def check(path: Path) -> None:
    """Raises InputError for what must not be replaced. A failure to write is no reason not to serve."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file: name one for the metrics, such as clfreq.prom")


class MetricsFile:
    """Must be closed, and after the GPUs, so that it ends with their last state."""

    def __init__(self, path: Path, gpus: ServedGpus) -> None:
        self._path, self._gpus = path, gpus
        self._is_closing = threading.Event()
        self._failure: int | None = None  # the error number of the last write
        self._thread = threading.Thread(target=self._run, name="metrics", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_closing.set()
        self._gpus.has_changed.set()
        self._thread.join(LAST_WRITE_S)

    def _run(self) -> None:
        while not self._is_closing.is_set():
            self._write(is_up=True)
            if not self._is_closing.wait(SOONEST_S) and not self._failure:
                self._gpus.has_changed.wait(LATEST_S - SOONEST_S)
                self._gpus.has_changed.clear()
        self._write(is_up=False)

    def _write(self, is_up: bool) -> None:
        text = metrics.render(self._gpus.tallies, is_up)
        try:
            with replacing(self._path) as file:
                file.write(text.encode())
        except OSError as error:
            if error.errno != self._failure:
                mend = "; after a change of `metrics`, run `clfreq serve --install`" * (error.errno == errno.EROFS)
                logger.warning("cannot write the metrics %s: %s%s", self._path, error.strerror, mend)
            self._failure = error.errno
        else:
            if self._failure:
                logger.info("the metrics %s are written again", self._path)
            self._failure = None
