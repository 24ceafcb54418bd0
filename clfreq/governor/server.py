"""The governor's process: sockets, timers, and the end of a job."""

from __future__ import annotations

import contextlib
import json
import os
import select
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from clfreq.core.errors import InputError
from clfreq.governor.job import Deferred, Job
from clfreq.governor.summary import summarise
from clfreq.governor.tap import Message, Tap
from clfreq.keeper.callers import Caller
from clfreq.keeper.client import KeeperClient, KeeperGone
from clfreq.reports import Report
from clfreq.system import ranks
from clfreq.wire import hello

HEARTBEAT_S = 1.0
LAST_ANALYSES_S = 2.0  # that a process waits for at its exit, where no report needs them
SAVE_EVERY_S = 60.0


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._woken, self._waker = socket.socketpair()
        self._job = Job(self._wake)
        self._selector = selectors.DefaultSelector()
        self._others: set[socket.socket] = set()  # connections that are not, or not yet, a shim's
        self._asking: set[socket.socket] = set()  # those of them that wait for a report
        self._watched_keeper: tuple[KeeperClient, int] | None = None
        self._report_name = os.environ.get("CLFREQ_REPORT", "").strip()
        self._first_pid = 0
        self._is_wrapped = self._is_stopping = False
        for endpoint, handler in ((listener, self._accept), (self._woken, self._collect)):
            endpoint.setblocking(False)
            self._selector.register(endpoint, selectors.EVENT_READ, handler)
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._stop)

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b".")

    def _stop(self, *_: object) -> None:
        """Schedulers signal every process of a job. The clocks go back now; the report waits for the application."""
        self._is_stopping = True

    def serve(self) -> None:
        job, beat_s, save_s = self._job, 0.0, time.monotonic() + SAVE_EVERY_S
        self._accept()
        try:
            while job.taps or self._others or job.deferred or self._accept():
                due_s = min([beat_s if job.deferred else save_s, *(s.due_s for s in job.stations.values())])
                try:
                    self._turn(max(0, due_s - time.monotonic()))
                except KeeperGone as error:
                    self._lose_keeper(str(error))
                if (now_s := time.monotonic()) >= beat_s:
                    beat_s = now_s + HEARTBEAT_S
                    self._beat({waiting.tap for waiting in job.deferred if waiting.tap})
                if now_s >= save_s:
                    save_s = now_s + SAVE_EVERY_S
                    job.save_profiles()
        except Exception as error:
            job.complain(f"the governor failed: {error!r}")
            for tap in job.taps:
                tap.send("off")
        finally:
            self._listener.close()
            job.close_keeper()
            job.programs.analyser.close()

    def _beat(self, taps: Iterable[Tap]) -> None:
        """Those who wait for an answer give up on a governor that is silent."""
        for tap in taps:
            tap.send("wait")
        for connection in self._asking:
            with contextlib.suppress(OSError):
                connection.send(b" ")

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        """Through work that keeps this thread from the sockets, such as a report of thousands of kernels."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_S):
                self._beat(self._job.taps)

        thread = threading.Thread(target=beat)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _turn(self, timeout_s: float) -> None:
        job = self._job
        self._watch_keeper()
        for key, _ in self._selector.select(timeout_s):
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        if self._is_stopping:
            self._is_stopping = False
            for station in job.stations.values():
                station.fail("the governor was told to stop")
                station.act()
        for station in job.stations.values():
            if time.monotonic() >= station.due_s:
                station.step()
        self._run_deferred()

    def _run_deferred(self) -> None:
        job = self._job
        while ready := next((waiting for waiting in job.deferred if waiting.is_ready()), None):
            job.deferred.remove(ready)
            ready.act()

    def _watch_keeper(self) -> None:
        keeper = self._job.keeper
        if keeper and keeper.fileno() < 0:
            self._lose_keeper("the keeper died")
        elif keeper and not self._watched_keeper:
            self._watched_keeper = keeper, keeper.fileno()
            self._selector.register(keeper.fileno(), selectors.EVENT_READ, lambda: self._lose_keeper("the keeper died"))

    def _lose_keeper(self, cause: str) -> None:
        if self._watched_keeper:
            self._selector.unregister(self._watched_keeper[1])
        self._watched_keeper = None
        self._job.lose_keeper(cause)

    def _collect(self) -> None:
        self._woken.recv(4096)
        self._job.collect_analyses()

    # Connections.

    def _accept(self) -> bool:
        """Anyone can reach an abstract socket, so only this user's processes are let in."""
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                if Caller.of(connection).uid != os.geteuid():
                    connection.close()
                    continue
                connection.setblocking(False)
                self._others.add(connection)
                self._selector.register(connection, selectors.EVENT_READ, lambda c=connection: self._greet(c))
        return bool(self._others)

    def _close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._others.discard(connection)
        self._asking.discard(connection)
        connection.close()

    def _greet(self, connection: socket.socket) -> None:
        try:
            first, fds, _, _ = socket.recv_fds(connection, 1, 1)
        except BlockingIOError:
            return
        except OSError:
            first, fds = b"", []
        if first == hello.SHIM and fds:
            tap = Tap(connection, Caller.of(connection).pid, fds[0])
            self._first_pid = self._first_pid or tap.pid
            self._others.remove(connection)
            self._job.taps.append(tap)
            self._selector.modify(connection, selectors.EVENT_READ, lambda: self._read(tap))
        elif first == hello.WRAPPER:
            self._is_wrapped = True
        elif first in (hello.REPORT, hello.FINISH):
            self._asking.add(connection)
            self._drain()
            self._once_analysed(None, lambda: self._answer(connection, first == hello.FINISH), first == hello.REPORT)
        else:
            with contextlib.suppress(OSError):
                connection.send(
                    b"say the governor is of another release; running on at stock clocks\noff\n" * bool(first)
                )
            self._close(connection)
        for fd in fds:
            os.close(fd)

    def _read(self, tap: Tap) -> None:
        for message, blob in tap.receive():
            if message["op"] == "leave":
                self._leave(tap, message)
            else:
                self._job.handle(tap, message, blob)
        if tap.is_gone:
            job = self._job
            tap.count_launches()
            job.taps.remove(tap)
            job.deferred = [waiting for waiting in job.deferred if waiting.tap is not tap]
            self._close(tap.socket)
            job.stop_governing(tap)
            if not job.taps and not tap.has_reported and (not self._is_wrapped or not self._others):
                self._once_analysed(None, self._write_report)

    def _drain(self) -> None:
        """Hear out the processes that have ended, so that a report counts them."""
        self._accept()
        for connection in list(self._others):
            with contextlib.suppress(OSError):
                if connection.recv(1, socket.MSG_PEEK) == hello.SHIM:
                    self._greet(connection)
        for tap in list(self._job.taps):
            for _ in range(100):  # one that lives on may never fall silent
                if not tap.is_gone and select.select([tap.socket], [], [], 0)[0]:
                    self._read(tap)

    # The end.

    def _once_analysed(self, tap: Tap | None, act: Callable[[], None], for_report: bool = False) -> None:
        job = self._job
        needed = {slot.program for slot in job.slots if slot.program.is_pending}
        saved = {program for one in job.taps for program in one.programs.values() if program.saved_as}
        deadline_s = time.monotonic() + LAST_ANALYSES_S

        def is_ready() -> bool:
            waits = for_report or self._report_name or time.monotonic() < deadline_s
            return not any(program.is_pending for program in (needed | saved if waits else saved))

        job.deferred.append(Deferred(tap, is_ready, act))

    def _leave(self, tap: Tap, message: Message) -> None:
        def finish() -> None:
            if not self._is_wrapped and (tap.pid == self._first_pid or self._job.taps == [tap]):
                self._write_report()
                tap.has_reported = self._job.taps == [tap]
            tap.send(f"go {message['ticket']}")

        self._job.stop_governing(tap)
        self._once_analysed(tap, finish)

    def _summary(self) -> dict[str, Any]:
        with self._beating():
            return summarise(self._job, self._first_pid)

    def _write_report(self, summary: dict[str, Any] | None = None) -> None:
        self._job.save_profiles()
        if self._report_name:
            report = Report(summary or self._summary())
            try:
                with self._beating():
                    report.save(Path(ranks.expand(self._report_name, self._first_pid or os.getpid())))
            except InputError as error:
                self._job.note(str(error))

    def _answer(self, connection: socket.socket, is_final: bool) -> None:
        job, summary = self._job, self._summary()
        if is_final:
            self._is_wrapped = False
            self._write_report(summary)
        reply = {"report": summary, "untold": job.untold, "failed": job.has_failed}
        job.untold = []
        with contextlib.suppress(OSError):
            connection.settimeout(5)
            connection.sendall(json.dumps(reply).encode())
        if connection in self._others:
            self._close(connection)


def main() -> None:
    """Whoever starts the governor hands it the listening socket as descriptor 3."""
    Server(socket.socket(fileno=3)).serve()
