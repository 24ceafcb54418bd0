"""All that a job reaches outside itself: the time, the GPUs, the keeper, the models and the profiles."""

from __future__ import annotations

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError, InputError
from clfreq.governor.profiles import ProfileFolder, Profiles
from clfreq.gpu import Gpu, open_gpus
from clfreq.keeper import journal
from clfreq.keeper.client import Grant, KeeperClient
from clfreq.model import library
from clfreq.system import ranks

T = TypeVar("T")
log = logging.getLogger(__name__)


class Errands(Protocol):
    def run(self, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        """Returns at once. Errands are done in order, and ``then`` gets each one's outcome in the job's own thread."""

    def finish(self) -> None:
        """Waits for those that are left."""


class Keeper(Protocol):
    """As ``KeeperClient``."""

    pids: Sequence[int]

    def open(self, gpu: Gpu) -> Grant: ...

    def lease(self, gpu: Gpu, clocks: Clocks | None, *, lasts_s: float | None = None) -> Grant: ...

    def release(self, gpu: Gpu) -> Grant: ...

    def close(self) -> None: ...


class Machine(Protocol):
    is_one_of_several_ranks: bool
    to_wall_s: float  # added to ``now_s``, it gives the wall clock's time

    def now_s(self) -> float: ...

    def gpus(self) -> Sequence[Gpu]:
        """Raises ControlError."""

    def keeper(self) -> Keeper:
        """A new connection, which may take long. Raises ControlError."""

    def errands(self) -> Errands: ...

    def model(self, gpu: Gpu, complain: Callable[[str], None]) -> tuple[library.Model, str]:
        """The GPU's model, and its file unless it is the embedded one."""

    def profiles(self, gpu: Gpu) -> Profiles: ...


class ErrandThread:
    def __init__(self, hand_back: Callable[[Callable[[], None]], None]) -> None:
        self._hand_back = hand_back
        self._errands: queue.Queue[tuple[Callable[[], Any], Callable[[Any], None]]] = queue.Queue()
        threading.Thread(target=self._work, daemon=True).start()

    def run(self, work: Callable[[], T], then: Callable[[T | Exception], None]) -> None:
        self._errands.put((work, then))

    def finish(self) -> None:
        self._errands.join()

    def _work(self) -> None:
        while True:
            work, then = self._errands.get()
            try:
                outcome = work()
            except Exception as error:
                outcome = error
                if not isinstance(error, ControlError | OSError):
                    log.exception("an errand failed")
            self._hand_back(partial(then, outcome))
            self._errands.task_done()


class ThisMachine:
    """``wake`` is called from other threads, after which ``collect`` has something to do."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self.is_one_of_several_ranks = ranks.size() > 1
        self.to_wall_s = time.time() - time.monotonic()
        self._wake = wake
        self._done: deque[Callable[[], None]] = deque()

    def now_s(self) -> float:
        return time.monotonic()

    @cached_property
    def _gpus(self) -> Sequence[Gpu] | str:
        try:
            return open_gpus(journal.look_up)
        except ControlError as error:
            return str(error)

    def gpus(self) -> Sequence[Gpu]:
        if isinstance(self._gpus, str):
            raise ControlError(self._gpus)
        return self._gpus

    def keeper(self) -> Keeper:
        return KeeperClient()

    def errands(self) -> Errands:
        return ErrandThread(self._hand_back)

    def _hand_back(self, then: Callable[[], None]) -> None:
        self._done.append(then)
        self._wake()

    def collect(self) -> None:
        while self._done:
            self._done.popleft()()

    def model(self, gpu: Gpu, complain: Callable[[str], None]) -> tuple[library.Model, str]:
        if path := library.fitted(gpu.table):
            try:
                return library.load(path), str(path)
            except InputError as error:
                complain(f"{error}; using the embedded model")
        return library.embedded(gpu.table), ""

    def profiles(self, gpu: Gpu) -> Profiles:
        return ProfileFolder(("simulated " if gpu.simulated else "") + gpu.name)
