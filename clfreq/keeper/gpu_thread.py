"""A thread for each GPU, so that a setter that blocks holds up that GPU alone."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Callable

from clfreq.keeper.leases import CHECK_EVERY_S, Leases

Task = Callable[[], None]


class GpuThread:
    """Owns one GPU's leases. It begins by undoing what was left behind, and however it ends, it ends every lease."""

    def __init__(self, leases: Leases, on_crash: Callable[[Exception], None]) -> None:
        self.leases = leases  # other threads may only read its ``status``
        self.has_recovered = threading.Event()
        self._on_crash = on_crash
        self._changed = threading.Condition()
        self._waiting: dict[int, deque[Task]] = {}  # by user, in the order of their turns
        self._is_stopping = False
        self._check_at_s = math.inf
        self._thread = threading.Thread(target=self._run, name=leases.gpu.uuid)
        self._thread.start()

    def submit(self, uid: int, task: Task) -> None:
        """A user's tasks run in order. Users take turns, so that one with many connections holds up no other."""
        with self._changed:
            self._waiting.setdefault(uid, deque()).append(task)
            self._changed.notify()

    def stop(self) -> None:
        """Tasks that have not begun never will."""
        with self._changed:
            self._is_stopping = True
            self._changed.notify()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            self.leases.recover()
            self.has_recovered.set()
            while task := self._next_task():
                task()
        except Exception as error:
            self._on_crash(error)
        finally:
            self.leases.end_all()

    def _next_task(self) -> Task | None:
        """Waits for it, and with no timeout while there is nothing to check. None once the thread is to stop."""
        if not self.leases.needs_checks:
            self._check_at_s = math.inf
        elif self._check_at_s == math.inf:
            self._check_at_s = time.monotonic() + CHECK_EVERY_S
        with self._changed:
            while not self._is_stopping:
                left_s = self._check_at_s - time.monotonic()
                if left_s <= 0:
                    self._check_at_s = math.inf
                    return self.leases.check
                if self._waiting:
                    return self._take_turn()
                self._changed.wait(None if left_s == math.inf else left_s)
        return None

    def _take_turn(self) -> Task:
        uid = next(iter(self._waiting))
        tasks = self._waiting.pop(uid)
        task = tasks.popleft()
        if tasks:
            self._waiting[uid] = tasks
        return task
