"""The governor's process: sockets, timers, and the end of a job."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import select
import selectors
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from clfreq.core.errors import InputError
from clfreq.governor import host, patience
from clfreq.governor.connection import Connection
from clfreq.governor.job import Deferred, Job
from clfreq.governor.machine import ThisMachine
from clfreq.governor.process import Process
from clfreq.governor.programs import AnalysisThread, Programs
from clfreq.governor.summary import mark, summarise
from clfreq.keeper.callers import Caller
from clfreq.reports import Report
from clfreq.system import log as log_file
from clfreq.system import ranks
from clfreq.wire import hello, shim
from clfreq.wire.shim import Answer

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
LOOK_EVERY_S = 0.5  # for processes that are stopped; one counts as that at the second look
SAVE_EVERY_S = 60.0
DRAIN_READS = 100  # of each process; one that lives on may never fall silent
_IS_INIT = (
    "the program is PID 1 of its namespace, so nothing would be left to restore the clocks when it ends "
    "(start it with `clfreq run`, or use the host's `clfreq serve`)"
)


class Server:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._woken, self._waker = socket.socketpair()
        self._machine = ThisMachine(self._wake)
        self._job = Job(self._machine, Programs(AnalysisThread(self._wake), self._wake), os.environ)
        self._job.command = json.loads(os.environ.pop(hello.COMMAND, "[]"))
        self._selector = selectors.DefaultSelector()
        self._shims: dict[Process, Connection] = {}
        self._others: set[socket.socket] = set()  # connections that are not, or not yet, a shim's
        self._listening: set[socket.socket] = set()  # those of them that are a wrapper's, or wait for a report
        self._seen_stopped: set[Process] = set()  # at the last look
        self._report_name = os.environ.get("CLFREQ_REPORT", "").strip()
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
        job, beat_s, look_s, save_s = self._job, 0.0, 0.0, time.monotonic() + SAVE_EVERY_S
        self._accept()
        try:
            while job.processes or self._others or job.deferred or self._accept():
                self._turn(min(beat_s, look_s, job.due_s))
                if (now_s := time.monotonic()) >= beat_s:
                    beat_s = now_s + HEARTBEAT_S
                    self._beat({waiting.process for waiting in job.deferred if waiting.process})
                if now_s >= look_s:
                    look_s = now_s + LOOK_EVERY_S
                    self._look_for_stops()
                if now_s >= save_s:
                    save_s = now_s + SAVE_EVERY_S
                    job.save_profiles(wait=False)
        except Exception as error:
            log.exception("the governor failed")
            job.notices.complain(f"the governor failed: {error!r}", job.processes)
            for process in job.processes:
                process.link.send(Answer.OFF)
        finally:
            self._listener.close()
            job.close()
            log.info("the job has ended")

    def _look_for_stops(self) -> None:
        """By the second look, all that a process had sent has been read, and a tracer's brief stop is over."""
        stopped = {process for process in self._job.processes if process.gpus and host.is_stopped(process.pid)}
        for process in self._job.processes:
            if process.is_suspended and process not in stopped:
                self._job.resume(process)
            elif not process.is_suspended and process in stopped and process in self._seen_stopped:
                self._job.suspend(process)
        self._seen_stopped = stopped

    def _beat(self, processes: Iterable[Process]) -> None:
        """Those who wait for an answer give up on a governor that is silent."""
        for process in processes:
            process.link.send(Answer.WAIT)
        for connection in self._listening:
            with contextlib.suppress(OSError):
                connection.send(b" ")

    @contextlib.contextmanager
    def _beating(self) -> Iterator[None]:
        """Through work that keeps this thread from the sockets, such as a report of thousands of kernels."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT_S):
                self._beat(self._job.processes)

        thread = threading.Thread(target=beat)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def _turn(self, until_s: float) -> None:
        self._nap(min(until_s - time.monotonic(), self._job.nap_s))
        for key, _ in self._selector.select(max(until_s - time.monotonic(), 0)):
            if self._selector.get_map().get(key.fd) is key:
                key.data()
        if self._is_stopping:
            self._is_stopping = False
            for gpu in self._job.gpus.values():
                gpu.fail("the governor was told to stop")
        self._job.turn()

    def _nap(self, seconds: float) -> None:
        """Only a process's end or a connection cuts it short. A process that needs an answer makes one for that."""
        if seconds > 0:
            connections = select.poll()
            for endpoint in (self._listener, *self._others):
                connections.register(endpoint, select.POLLIN)
            for connection in self._shims.values():
                connections.register(connection.socket, select.POLLRDHUP)
            if connections.poll(1e3 * seconds):
                self._job.rouse()

    def _collect(self) -> None:
        self._woken.recv(4096)
        self._machine.collect()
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
                self._selector.register(connection, selectors.EVENT_READ, partial(self._greet, connection))
        return bool(self._others)

    def _close(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)
        self._others.discard(connection)
        self._listening.discard(connection)
        connection.close()

    def _greet(self, connection: socket.socket) -> None:
        try:
            first, fds, _, _ = socket.recv_fds(connection, 1, 1)
        except BlockingIOError:
            return
        except OSError:
            first, fds = b"", []
        if first == hello.SHIM and fds:
            self._join(connection, fds[0])
        elif first == hello.WRAPPER:
            self._is_wrapped = True
            self._listening.add(connection)
        elif first in (hello.REPORT, hello.MARKED_REPORT, hello.FINISH):
            self._listening.add(connection)
            self._drain()
            is_analysed = self._last_analyses() if first == hello.FINISH else patience.for_a_report(self._job)
            self._once(None, is_analysed, partial(self._answer, connection, first))
        elif first == hello.MARK:
            self._drain()
            self._send(connection, hello.Reply(mark(self._job, time.monotonic()), [], False))
        else:
            if first:
                with contextlib.suppress(OSError):
                    cause = "the governor is of another release; running on at stock clocks"
                    connection.send(Answer.SAY.line(cause) + Answer.OFF.line())
            self._close(connection)
        for fd in fds:
            os.close(fd)

    def _join(self, endpoint: socket.socket, counts_fd: int) -> None:
        pid, connection = Caller.of(endpoint).pid, Connection(endpoint, counts_fd)
        problem = None if self._job.first_pid else log_file.start("governor", pid)
        process = self._job.join(pid, connection)
        self._job.command = self._job.command or host.command_of(pid)
        if pid == 1 and not host.has_service_outside_namespace():
            self._job.refusal = _IS_INIT
        self._shims[process] = connection
        self._others.remove(endpoint)
        self._selector.modify(endpoint, selectors.EVENT_READ, partial(self._read, process))
        if problem:
            self._job.notices.note(problem)

    def _read(self, process: Process) -> None:
        job, connection = self._job, self._shims[process]
        for message, following in connection.receive():
            if isinstance(message, shim.Leave):
                self._leave(process, message.ticket)
            else:
                job.handle(process, message, following)
        if connection.is_gone:
            del self._shims[process]
            self._close(connection.socket)
            job.remove(process)
            if not job.processes and not process.has_reported and (not self._is_wrapped or not self._others):
                self._once(None, self._last_analyses(), self._write_report)

    def _drain(self) -> None:
        """Hear out the processes that have ended, so that a report counts them."""
        self._accept()
        for other in list(self._others):
            with contextlib.suppress(OSError):
                if other.recv(1, socket.MSG_PEEK) == hello.SHIM:
                    self._greet(other)
        for process, connection in list(self._shims.items()):
            for _ in range(DRAIN_READS):
                if not connection.is_gone and select.select([connection.socket], [], [], 0)[0]:
                    self._read(process)

    # The end.

    def _last_analyses(self) -> Callable[[], bool]:
        return patience.at_the_end(self._job, bool(self._report_name))

    def _once(self, process: Process | None, is_analysed: Callable[[], bool], act: Callable[[], None]) -> None:
        """And once the clocks are as the job now wants them."""
        job = self._job

        def is_ready() -> bool:
            gpus = process.used_gpus if process else job.gpus.values()
            return all(gpu.is_at_rest for gpu in gpus) and is_analysed()

        job.deferred.append(Deferred(process, is_ready, act))

    def _leave(self, process: Process, ticket: int) -> None:
        job = self._job

        def finish() -> None:
            if not self._is_wrapped and (process.pid == job.first_pid or job.processes == [process]):
                self._write_report()
                process.has_reported = job.processes == [process]
            process.link.send(Answer.GO, ticket)

        job.stop_governing(process)
        # A wrapper waits for the analyses in its place, but the next command may delete the files that they include.
        can_go = self._is_wrapped and not any(program.may_read_files for program in process.programs.values())
        self._once(process, (lambda: True) if can_go else self._last_analyses(), finish)

    def _summary(self) -> dict[str, Any]:
        with self._beating():
            return summarise(self._job, time.monotonic())

    def _write_report(self, summary: dict[str, Any] | None = None) -> None:
        with self._beating():
            self._job.save_profiles(wait=True)
        self._machine.collect()
        if self._report_name:
            if left := len(patience.launched_and_pending(self._job)):
                self._job.notices.note(f"the report lacks the analysis of {left} programs, which would hold up the end")
            report = Report((summary or self._summary()) | {"notes": self._job.notices.all})
            try:
                with self._beating():
                    report.save(Path(ranks.expand(self._report_name, self._job.first_pid or os.getpid())))
            except InputError as error:
                self._job.notices.note(str(error))

    def _answer(self, connection: socket.socket, request: bytes) -> None:
        notices, summary = self._job.notices, self._summary()
        if request == hello.FINISH:
            self._is_wrapped = False
            self._write_report(summary)
        elif request == hello.MARKED_REPORT:
            summary["mark"] = mark(self._job, time.monotonic())
        is_left_set = self._job.settings.strict and not all(gpu["restored"] for gpu in summary["gpus"])
        reply = hello.Reply(summary | {"notes": notices.all}, notices.untold, notices.has_failed or is_left_set)
        notices.untold = []
        self._send(connection, reply)

    def _send(self, connection: socket.socket, reply: hello.Reply) -> None:
        with contextlib.suppress(OSError):
            connection.settimeout(hello.PATIENCE_S)
            connection.sendall(json.dumps(reply._asdict()).encode())
        if connection in self._others:
            self._close(connection)


def main() -> None:
    """Whoever starts the governor hands it the listening socket as descriptor 3."""
    Server(socket.socket(fileno=3)).serve()
