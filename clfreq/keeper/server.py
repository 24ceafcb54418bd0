"""The keeper's process. A job starts it and it leaves after the last job; as a service it stays.

The main thread owns the sockets and never waits for a GPU or a client. It gives tasks to the GPUs' threads and to
porters, whose results come back through its inbox.
"""

from __future__ import annotations

import contextlib
import logging
import os
import resource
import selectors
import signal
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from clfreq.core.errors import ControlError, printable
from clfreq.gpu import ErrorKind
from clfreq.keeper import site
from clfreq.keeper.callers import Caller, Proof
from clfreq.keeper.connection import Connection, Offence
from clfreq.keeper.gpu_thread import GpuThread
from clfreq.keeper.inbox import Inbox
from clfreq.keeper.journal import Journal
from clfreq.keeper.leases import CHECK_EVERY_S
from clfreq.keeper.porters import Porters
from clfreq.keeper.served_gpus import ServedGpus
from clfreq.keeper.state_folder import SOCKET, StateFolder
from clfreq.system import log
from clfreq.wire import keeper as wire

CONNECTIONS_PER_USER, CONNECTIONS = 1024, 4096
SPARE_DESCRIPTORS = 128  # for the driver, the journal and /proc
HALF_SENT_S = 2.0
FIRST_JOB_S = 5.0  # after which a job's keeper takes it that the job has died
RECOVERY_S = 0.5  # for which serving waits until what was left behind is undone, which takes some 10 ms
IDLE_S = 2.0  # without a job, after which the service lets go of the driver
RETRY_FOR_S = 10.0  # after the last job, for which a job's keeper stays to try a failed restore again
COMPLAINTS_PER_MINUTE = 60  # about each user
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

logger = logging.getLogger("clfreq")


def _room_for_connections() -> int:
    """Each may hold two descriptors, and the journal must never lack one."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return min(CONNECTIONS, (most - SPARE_DESCRIPTORS) // 2)


@contextlib.contextmanager
def _ending_signals() -> Iterator[socket.socket]:
    """A socket that such a signal makes readable. It does nothing else, so it cannot cut a restore short."""
    signalled, wake = socket.socketpair()
    with signalled, wake:
        wake.setblocking(False)
        signal.set_wakeup_fd(wake.fileno())
        for number in _ENDING:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING)
        try:
            yield signalled
        finally:
            signal.set_wakeup_fd(-1)


class Keeper:
    """For the holder of the folder's lock. Undoes what the journal holds. Must be closed."""

    def __init__(self, folder: StateFolder, rules: site.SiteRules, is_service: bool) -> None:
        self._folder, self._rules, self._is_service = folder, rules, is_service
        self._selector = selectors.DefaultSelector()
        self._inbox = Inbox()
        self._porters = Porters()
        self._connections: set[Connection] = set()
        self._room = _room_for_connections()
        self._connections_of: Counter[int] = Counter()  # by user; one counts until its leases have ended
        self._half_sent: dict[Connection, float] = {}  # when each is to be dropped, the earliest first
        self._complaints: Counter[int] = Counter()  # by user, in this minute
        self._minute = self._turn = 0
        self._users: set[Connection] = set()  # those that have asked about a GPU
        self.gpus = ServedGpus(Journal(folder), rules, self._crash)
        try:
            self._recover()
        except BaseException:
            self.close()
            raise
        self._used_s = time.monotonic()

    def _recover(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)  # until it serves, so that none cuts a restore short
        try:
            self.gpus.open()
        except ControlError:
            if self._is_service:  # a job's keeper tries again at each request, and gives the cause in its answer
                raise
        self.gpus.await_recovery(RECOVERY_S)

    def _crash(self, error: Exception) -> None:
        """From a GPU's thread. Ends the keeper, since that GPU's clients would otherwise wait for ever."""

        def raise_it() -> None:
            raise error

        self._inbox.post(raise_it)

    def close(self) -> None:
        """Ends every lease, and returns when the GPUs are restored."""
        self.gpus.close()
        self._inbox.close()
        self._porters.abandon()
        for connection in self._connections:
            connection.socket.detach()  # the process's exit closes it, and does not linger over what lies unread

    def serve(self, listener: socket.socket) -> None:
        """Until a signal or, unless it is the service, until nobody is connected and a restore has had its time.

        The listener is then left to the process's exit, since it may hold descriptors that clients have sent.
        """
        listener.setblocking(False)
        try:
            with _ending_signals() as signalled:
                for source in (listener, signalled, self._inbox):
                    self._selector.register(source, selectors.EVENT_READ)
                self._loop(listener, signalled)
        finally:
            self._folder.remove(SOCKET)
            listener.detach()

    def _loop(self, listener: socket.socket, signalled: socket.socket) -> None:
        timeout_s: float | None = IDLE_S if self._is_service else FIRST_JOB_S
        while True:
            ready = {key.fileobj: key.data for key, _ in self._selector.select(timeout_s)}
            if signalled in ready:
                return
            if self._inbox in ready:
                self._inbox.run_calls()
            if listener in ready:
                self._accept(listener)
            self._take_turns([connection for connection in ready.values() if connection and not connection.is_ending])
            timeouts_s = (self._drop_half_sent(), self._rest())
            timeout_s = min((one for one in timeouts_s if one is not None), default=None)
            if not self._is_service and self._may_leave():
                return

    def _may_leave(self) -> bool:
        has_given_up = time.monotonic() - self._used_s > RETRY_FOR_S
        return not self._connections_of.total() and (self.gpus.are_at_rest or has_given_up)

    def _rest(self) -> float | None:
        """A service closes GPUs that nobody has needed for a while. Returns the seconds until the next look."""
        if self._users or not self.gpus.are_open:
            return None
        if not self.gpus.are_at_rest:
            return CHECK_EVERY_S
        if not self._is_service:
            return None
        if (left_s := self._used_s + IDLE_S - time.monotonic()) > 0:
            return left_s
        self.gpus.close()
        return None

    def _accept(self, listener: socket.socket) -> None:
        try:
            endpoint = listener.accept()[0]
        except OSError:
            return
        connection = Connection(endpoint, self._rules.requests_per_second, self._turn)
        self._selector.register(endpoint, selectors.EVENT_READ, connection)
        self._connections.add(connection)
        uid = connection.client.caller.uid
        self._connections_of[uid] += 1
        if self._connections_of[uid] > CONNECTIONS_PER_USER or self._connections_of.total() > self._room:
            self._end(connection, "too many connections")

    def _take_turns(self, ready: list[Connection]) -> None:
        """One request of each user, so that opening many connections does not hold up the others."""
        self._turn += 1
        longest_waiting = {c.client.caller.uid: c for c in sorted(ready, key=lambda c: -c.turn)}
        for connection in longest_waiting.values():
            connection.turn = self._turn
            self._read(connection)

    def _drop_half_sent(self) -> float | None:
        """Returns the seconds until the next is due."""
        while self._half_sent:
            connection, due_s = next(iter(self._half_sent.items()))
            if (left_s := due_s - time.monotonic()) > 0:
                return left_s
            self._end(connection, "a half-sent message")
        return None

    @contextlib.contextmanager
    def _ending_on_failure(self, connection: Connection) -> Iterator[None]:
        try:
            yield
        except Offence as offence:
            self._end(connection, str(offence))
        except OSError:
            self._end(connection)

    def _read(self, connection: Connection) -> None:
        with self._ending_on_failure(connection):
            if (data := connection.receive()) is None:
                self._send_porter(connection)
            else:
                self._take(connection, data)

    def _send_porter(self, connection: Connection) -> None:
        """Until it is back the message counts as half sent, so that leases end even if it never is."""

        def task() -> None:
            data, proof = connection.receive_with_proof()
            self._inbox.post(partial(self._take_from_porter, connection, data, proof))

        try:
            self._porters.submit(connection.client.caller.uid, task)
        except RuntimeError:
            raise Offence("it cannot start another thread") from None
        connection.open_tasks += 1
        self._selector.unregister(connection.socket)
        self._half_sent.setdefault(connection, time.monotonic() + HALF_SENT_S)

    def _take_from_porter(self, connection: Connection, data: bytes, proof: Proof | None) -> None:
        connection.open_tasks -= 1
        if connection.is_ending:
            return self._close_if_ended(connection)
        connection.proof = proof
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)
        with self._ending_on_failure(connection):
            self._take(connection, data)

    def _take(self, connection: Connection, data: bytes) -> None:
        if request := connection.parse(data):
            self._half_sent.pop(connection, None)
            self._handle(connection, request)
        else:
            self._half_sent.setdefault(connection, time.monotonic() + HALF_SENT_S)

    def _handle(self, connection: Connection, request: wire.Request) -> None:
        client = connection.client
        if request.pids is not None:
            client.pids = request.pids
        if isinstance(request, wire.Hello):
            self._answer(connection, wire.Welcome(self._is_service, self._rules.requests_per_second))
        elif not isinstance(request, wire.GpuRequest):
            self._answer(connection, wire.Overview(self.gpus.status()))
        else:
            self._pass_on(connection, request)

    def _pass_on(self, connection: Connection, request: wire.GpuRequest) -> None:
        self._used_s = time.monotonic()  # or requests that are refused would open and close the driver each time
        try:
            thread = self.gpus.thread_of(request.gpu)
        except ControlError as error:
            if tally := self.gpus.tally_of(request.gpu):
                tally.count_refusal()
            return self._answer(connection, wire.Refusal(str(error), ErrorKind.REFUSED.value))
        self._users.add(connection)
        connection.gpus.add(request.gpu)
        work = partial(thread.leases.answer, connection.client, request, connection.proof)
        return self._delegate(connection, thread, work)

    def _delegate(self, connection: Connection, thread: GpuThread, work: Callable[[], wire.Reply | None]) -> None:
        def task() -> None:
            reply = work()
            self._inbox.post(partial(self._finish, connection, reply))

        connection.open_tasks += 1
        thread.submit(connection.client.caller.uid, task)

    def _finish(self, connection: Connection, reply: wire.Reply | None) -> None:
        if reply and not connection.offence:
            with self._ending_on_failure(connection):
                self._answer(connection, reply)
        connection.open_tasks -= 1
        self._close_if_ended(connection)

    def _answer(self, connection: Connection, reply: wire.Reply) -> None:
        if isinstance(reply, wire.Refusal):
            self._complain(connection.client.caller, f"refused: {reply.error}")
        connection.answer(reply)

    def _end(self, connection: Connection, offence: str | None = None) -> None:
        """The socket stays open until the leases have ended, which is how a client learns that they have."""
        if connection.is_ending:
            return
        connection.is_ending, connection.offence = True, offence
        with contextlib.suppress(KeyError):  # a porter has it
            self._selector.unregister(connection.socket)
        self._half_sent.pop(connection, None)
        for uuid in connection.gpus:
            thread = self.gpus.thread_of(uuid)
            self._delegate(connection, thread, partial(thread.leases.dismiss, connection.client))
        if offence:
            self._complain(connection.client.caller, f"dropped: {offence}")
        self._close_if_ended(connection)

    def _close_if_ended(self, connection: Connection) -> None:
        if connection.is_ending and not connection.open_tasks:
            self._connections_of[connection.client.caller.uid] -= 1
            self._connections.remove(connection)
            connection.close(self._porters)
            if connection in self._users:
                self._users.remove(connection)
                self._used_s = time.monotonic()

    def _complain(self, caller: Caller, what: str) -> None:
        if (minute := int(time.monotonic() / 60)) != self._minute:
            self._minute, self._complaints = minute, Counter()
        self._complaints[caller.uid] += 1
        if self._complaints[caller.uid] <= COMPLAINTS_PER_MINUTE:
            logger.warning("user %d, process %d %s", caller.uid, caller.pid, printable(what))


def main() -> None:
    """Started by a job, which has checked the site's variable and hands over the folder, the socket and the lock."""
    log.start("keeper")
    folder_fd, listener_fd = map(int, sys.argv[1:])
    folder = StateFolder(folder_fd)
    with contextlib.closing(Keeper(folder, site.from_environment(), is_service=False)) as keeper:
        for name in ("CLFREQ_STATE_DIR", "CLFREQ_SYSFS"):  # simulated GPUs live there, and may be opened later
            if chosen := os.environ.get(name):
                os.environ[name] = os.path.abspath(chosen)
        os.chdir("/")  # it may outlive the job, whose folder must not stay busy
        logger.info("serving %s in %s", ", ".join(keeper.gpus) or "no GPU", folder.name)
        keeper.serve(socket.socket(fileno=listener_fd))
    logger.info("stopped")
