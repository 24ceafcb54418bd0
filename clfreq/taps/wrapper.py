"""``clfreq run``: starts a command with the shim, stands in for it, and waits for the job's report."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import json
import os
import select
import signal
import socket
import stat
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from clfreq.core.errors import ControlError, say
from clfreq.system import spawn
from clfreq.taps import jobs
from clfreq.wire import hello

_PR_SET_PDEATHSIG = 1
_FORWARDED = {
    *(
        getattr(signal, f"SIG{name}")
        for name in ["HUP", "INT", "QUIT", "ABRT", "USR1", "USR2", "ALRM", "TERM", "URG", "XCPU", "PWR"]
    ),
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_CAUGHT = {*_FORWARDED, signal.SIGCHLD}
_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)  # the last wait
_GROUP_DELIVERY_S = 0.02


def become(command: Sequence[str], env: Mapping[str, str]) -> NoReturn:
    """Replace this process, or end it with the status that a shell would give."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as original:  # and replaces a C locale
        found = [entry[9:] for entry in original.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        env = {name: value for name, value in env.items() if name != "LC_CTYPE"}
        env |= {"LC_CTYPE": os.fsdecode(found[0])} if found else {}
    try:
        try:
            os.execvpe(command[0], list(command), env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execve("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], env)  # a script with no #! line
    except (OSError, ValueError) as error:
        missing = isinstance(error, (FileNotFoundError, ValueError))
        say(f"{command[0]}: {'command not found' if missing else getattr(error, 'strerror', error)}")
        os._exit(127 if missing else 126)


def is_wrapped_already(env: Mapping[str, str]) -> bool:
    """Whether an outer wrapper's job will do for this command too."""
    return (jobs.inherited(env) or "").startswith("clfreq-run-") and "%" not in env.get("CLFREQ_REPORT", "")


def _inherited_fds() -> list[int]:
    """Those that the command gets, but for standard error and any beyond the limit, which no call accepts."""
    found = []
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # the listing's own is closed by now
                if fd != 2 and fd < os.sysconf("SC_OPEN_MAX") and os.get_inheritable(fd):
                    found.append(fd)
    return found


def _let_go_of_the_commands_files() -> None:
    """So that when the command closes a pipe, its other end hears of that. Closing a file would end its locks."""
    with contextlib.suppress(OSError), open(os.devnull, "r+b", buffering=0) as nothing:
        for fd in _inherited_fds():
            if not stat.S_ISREG(os.fstat(fd).st_mode):
                os.dup2(nothing.fileno(), fd, inheritable=False)


def _readable(fds: Sequence[int], timeout_ms: int | None = None) -> set[int]:
    """``select`` would fail for a caller that has handed down a thousand descriptors."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    return {fd for fd, _ in poller.poll(timeout_ms)}


class _Witness:
    """A process in our group that blocks every signal. One that it got too has reached the command without us."""

    def __init__(self) -> None:
        source, self._pipe = os.pipe()
        files: list[Any] = [(os.POSIX_SPAWN_DUP2, source, 0)]
        files += [(os.POSIX_SPAWN_CLOSE, fd) for fd in {2, *_inherited_fds()} - {0}]
        self._pid = os.posix_spawn("/bin/sh", ["sh", "-c", "read _"], {}, file_actions=files, setsigmask=_FORWARDED)
        os.close(source)

    def pending(self) -> set[int]:
        with contextlib.suppress(OSError), open(f"/proc/{self._pid}/status") as status:
            for line in status:
                if line.startswith("ShdPnd:"):
                    return {number for number in _FORWARDED if int(line.split()[1], 16) >> (number - 1) & 1}
        return set()

    def dismiss(self) -> None:
        os.close(self._pipe)
        os.waitpid(self._pid, 0)


class Wrapper:
    """Starts the command, or raises ControlError and leaves this process fit to ``become`` it."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        job = jobs.name(f"run-{os.getpid()}-{os.urandom(8).hex()}", env)
        self.env = {**env, jobs.VARIABLE: job}
        self._command = hello.abridged(command)
        self.governor: socket.socket | None = None
        self._heard_s = 0.0  # from the governor
        self._ignored = {number for number in _CAUGHT if signal.getsignal(number) is signal.SIG_IGN}
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CAUGHT)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, the command's status is lost
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(self._restore_signals)
                self._listener = undo.enter_context(socket.socket(socket.AF_UNIX))
                self._listener.bind(f"\0{job}")
                self._listener.listen(1024)
                self._caught, self._catcher = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                self._witness = _Witness()
                undo.callback(self._witness.dismiss)
                self._child = self._start(command)
                undo.pop_all()
        except OSError as error:
            raise ControlError(f"cannot start clfreq's processes: {error.strerror}") from None

    def _restore_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN if number in self._ignored else signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def _start(self, command: Sequence[str]) -> int:
        parent = os.getpid()
        if child := os.fork():
            return child
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on
        if os.getppid() != parent:
            os._exit(1)
        self._restore_signals()
        become(command, self.env)

    def _start_governor(self) -> socket.socket:
        """At the job's first use of a GPU, so that a command without any costs nothing."""
        self.governor, self._heard_s = hello.connect(self.env[jobs.VARIABLE]), time.monotonic()
        self.governor.sendall(hello.WRAPPER)
        with self._listener, contextlib.suppress(OSError):  # whoever has connected then finds that the governor is gone
            spawn.start_governor(self._listener.fileno(), {**self.env, hello.COMMAND: json.dumps(self._command)})
        return self.governor

    def _hear(self, source: socket.socket) -> socket.socket | None:
        """A first caller, or the governor's heartbeat. Returns what to listen to next."""
        if source is self._listener:
            return self._start_governor()
        self._heard_s = time.monotonic()
        with contextlib.suppress(OSError):
            return source if source.recv(4096) else None
        return None

    def _take_signals(self) -> list[int]:
        with contextlib.suppress(BlockingIOError):
            return [number for number in os.read(self._caught, 256) if number != signal.SIGCHLD]
        return []

    def _forward(self) -> None:
        if not (numbers := self._take_signals()):
            return
        time.sleep(_GROUP_DELIVERY_S)
        if shared := self._witness.pending():
            with contextlib.suppress(OSError):  # with no process to spare, the old witness stays
                self._witness, dismissed = _Witness(), self._witness
                dismissed.dismiss()
            numbers += self._take_signals()
        for number in numbers:
            if number not in shared:
                os.kill(self._child, number)

    def wait(self) -> int:
        """The command's exit status, or minus the signal that ended it."""
        _let_go_of_the_commands_files()
        signal.set_wakeup_fd(self._catcher)
        for number in _CAUGHT:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _CAUGHT)
        source: socket.socket | None = self._listener
        while not (ended := os.waitpid(self._child, os.WNOHANG))[0]:
            ready = _readable([self._caught, source.fileno()] if source else [self._caught])
            if source and source.fileno() in ready:
                source = self._hear(source)
            if self._caught in ready:
                self._forward()
        self._witness.dismiss()
        return os.waitstatus_to_exitcode(ended[1])

    def finish(self) -> hello.Reply | None:
        """The governor's last word, once the clocks are back and the report is written. It does both without us."""
        for number in _ENDING:
            if number not in self._ignored:
                signal.signal(number, signal.SIG_DFL)
        if not self.governor and (self.env.get("CLFREQ_REPORT") or _readable([self._listener.fileno()], 0)):
            self._start_governor()
        return hello.ask(self.governor, hello.FINISH, time.monotonic() - self._heard_s) if self.governor else None


def end_like(status: int) -> int:
    """Die by the signal that the command died by, so that our parent sees what it would have seen."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status if status >= 0 else 128 - status
