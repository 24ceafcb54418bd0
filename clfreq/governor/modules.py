"""The job's CUDA modules. The kernels that are launched get their features in the background, at a small cost.

Nothing waits for those: a module is known by its id from the start, so its profiles are found without them.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from clfreq.analysis import Kernel
from clfreq.analysis.cache import Cache
from clfreq.analysis.modules import ModuleAnalyser
from clfreq.analysis.types import PackedPtx
from clfreq.core.errors import InputError
from clfreq.wire import shim

log = logging.getLogger(__name__)

MAX_MODULES = 16_384
BURST_S = 1.5  # of processor time, which covers most programs at once
CORE_SHARE = 0.02  # after that
WORKER_IDLE_S = 10.0


@dataclass(eq=False)
class Module:
    hash: str
    ptx: PackedPtx
    kernels: dict[str, Kernel] = field(default_factory=dict)
    asked: set[str] = field(default_factory=set)


class Allowance:
    """Of processor time."""

    def __init__(self, now_s: float) -> None:
        self._paid_off_s = now_s

    def spend(self, cpu_s: float, now_s: float) -> None:
        self._paid_off_s = max(self._paid_off_s, now_s) + cpu_s / CORE_SHARE

    def rest_s(self, now_s: float) -> float:
        return max(self._paid_off_s - BURST_S / CORE_SHARE - now_s, 0)


class Modules:
    """``wake`` is called from another thread, after which ``collect`` may have something to give."""

    def __init__(self, cache: Cache, wake: Callable[[], object]) -> None:
        self._cache, self._wake = cache, wake
        self._analyser: ModuleAnalyser | None = None  # and its thread, from the first module on
        self._by_hash: dict[str, Module] = {}
        self._done: deque[tuple[Module, dict[str, Kernel]]] = deque()
        self._changed = threading.Condition()  # of the three below
        self._asked: dict[Module, list[str]] = {}
        self._is_working = self._is_closed = False
        # The thread's own.
        self._uncounted: dict[Module, list[str]] = {}
        self._allowance = Allowance(time.monotonic())

    def add(self, message: shim.Binary, packed: bytes) -> Module | None:
        """None for one whose PTX is not there, or cannot be kept."""
        if packed and message.hash not in self._by_hash and len(self._by_hash) < MAX_MODULES:
            try:
                if ptx := self._started().keep(packed, message.packing, message.unpacked_bytes):
                    self._by_hash[message.hash] = Module(message.hash, ptx)
            except OSError as error:
                log.warning("cannot keep a module's PTX: %s", error)
        return self._by_hash.get(message.hash)

    def _started(self) -> ModuleAnalyser:
        if not self._analyser:
            self._analyser = ModuleAnalyser(self._cache)
            threading.Thread(target=self._work, args=[self._analyser], daemon=True).start()
        return self._analyser

    def ask(self, module: Module, name: str) -> None:
        if name not in module.asked and name not in module.kernels:
            module.asked.add(name)
            with self._changed:
                self._asked.setdefault(module, []).append(name)
                self._changed.notify()

    @property
    def is_busy(self) -> bool:
        """Whether more features are about to come. They are not while the thread rests."""
        with self._changed:
            return bool(self._asked or self._is_working or self._done)

    def collect(self) -> set[Module]:
        """Those that have more kernels than at the last call."""
        done = [self._done.popleft() for _ in range(len(self._done))]
        for module, kernels in done:
            module.kernels |= {name: kernel for name, kernel in kernels.items() if kernel.counts}
        return {module for module, _ in done}

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        if self._analyser:
            self._analyser.close()

    # The thread.

    def _work(self, analyser: ModuleAnalyser) -> None:
        while (asked := self._wait(analyser)) is not None:
            try:
                self._look_up(analyser, asked)
                if self._uncounted and not self._allowance.rest_s(time.monotonic()):
                    self._count_next(analyser)
            except InputError as error:  # its kernels are governed like those that have no PTX
                log.warning("could not analyse a module: %s", error)
            except Exception:
                log.exception("the analysis of a module failed")

    def _wait(self, analyser: ModuleAnalyser) -> dict[Module, list[str]] | None:
        """Until something is asked or may be counted. Returns what has been asked, or None at the end."""
        rest_s = self._allowance.rest_s(time.monotonic()) if self._uncounted else WORKER_IDLE_S
        with self._changed:
            self._is_working = not rest_s
            self._wake()
            is_asked = self._changed.wait_for(lambda: self._asked or self._is_closed, rest_s)
            if not is_asked and not self._uncounted:
                analyser.end_worker()
                self._changed.wait_for(lambda: self._asked or self._is_closed)
            asked, self._asked, self._is_working = self._asked, {}, True
            return None if self._is_closed else asked

    def _look_up(self, analyser: ModuleAnalyser, asked: dict[Module, list[str]]) -> None:
        for module, names in asked.items():
            if stored := analyser.stored(module.hash):
                self._done.append((module, stored))
            if missing := [name for name in names if name not in stored]:
                self._uncounted.setdefault(module, []).extend(missing)

    def _count_next(self, analyser: ModuleAnalyser) -> None:
        """The smallest module goes first, which gives the most kernels their features soonest."""
        module = min(self._uncounted, key=lambda module: module.ptx.unpacked_bytes or module.ptx.length)
        before_s = analyser.cpu_s + time.thread_time()
        try:
            self._done.append((module, analyser.count(module.hash, module.ptx, self._uncounted.pop(module))))
        finally:
            self._allowance.spend(analyser.cpu_s + time.thread_time() - before_s, time.monotonic())
